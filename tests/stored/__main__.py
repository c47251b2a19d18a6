"""Write the file of a release."""

import pickle
import sys
from pathlib import Path

import jax

from .cases import answer, build

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    # Each object is pickled by itself, so that one that fails to open hides no other.
    stored = {
        (kind, name): (pickle.dumps(thing), answer(kind, thing))
        for kind, things in build().items()
        for name, thing in things.items()
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
