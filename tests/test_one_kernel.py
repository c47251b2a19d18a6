"""A small loop is one kernel, and no objective makes that abort the process."""

import json
import os
import subprocess
import sys
from itertools import compress
from pathlib import Path

import pytest

from tests.awkward import PLAIN, SOLVES


def test_every_solve_runs_and_the_plain_ones_are_one_kernel():
    command = [sys.executable, "-m", "tests.awkward"]
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=settings, text=True)
    names, errors, is_asked, is_one_kernel = zip(*map(json.loads, output.splitlines()), strict=True)

    assert dict(zip(names, errors, strict=True)) == pytest.approx(dict.fromkeys(SOLVES, 0), abs=1e-3)
    assert set(compress(names, is_one_kernel)) >= PLAIN.keys()
    # The newest XLA finds a small loop itself, but must be asked for a whole solve.
    asked = set(compress(names, is_asked))
    assert asked >= {"elementwise", "much arithmetic", "scan", "cond", "long memory"}
    assert asked.isdisjoint({"row of a computed table", "row of a larger table"})
