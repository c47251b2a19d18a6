"""What a release stored opens whole, and gives the answers that it gave then.

Format 1 is that of db9050a, and format 2 that of 3428638.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

from .cases import answer

STORED = {
    (file.stem, *key): entry
    for file in sorted(Path(__file__).parent.glob("format_*.pickle"))
    for key, entry in pickle.loads(file.read_bytes()).items()
}


@pytest.mark.parametrize(("version", "kind", "name"), STORED)
def test_a_stored_object_opens_and_answers_as_it_did(version, kind, name):
    pickled, expected = STORED[version, kind, name]

    for found, then in zip(answer(kind, pickle.loads(pickled)), expected, strict=True):
        np.testing.assert_allclose(found, then, rtol=1e-9, atol=1e-12, strict=True)
