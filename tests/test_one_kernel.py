"""A small loop is one kernel, and no objective makes that abort the process."""

import json
import os
import subprocess
import sys
from itertools import compress
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxopt_lite as jl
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


@pytest.mark.skipif(jax.device_count() > 1, reason="needs a single device")
def test_sweeps_over_large_sparse_data_launch_nothing_for_each_coordinate(tmp_path):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((40_000, 270_000), density=2e-5, rng=rng)
    problem = {"y": rng.normal(size=X.shape[0]), "penalty": jl.terms.L1(4e-5), "max_steps": 9, "tol": 0}
    model = jl.risk.fit(X, **problem)

    with jax.profiler.trace(tmp_path):
        jl.risk.fit(X, **problem)

    planes = jax.profiler.ProfileData.from_file(str(*tmp_path.rglob("*.xplane.pb"))).planes
    launches = sum("fusion" in event.name for plane in planes for line in plane.lines for event in line.events)
    assert 0 < launches < 2 * np.count_nonzero(model.coef)


@pytest.mark.default_precision
@pytest.mark.parametrize("shape", [(1, -1), (-1, 1)], ids=["row", "column"])
def test_a_sparse_matrix_that_needs_no_index_on_one_axis(shape):
    X = np.reshape(np.arange(100) == 7, shape) * 2.0

    model = jl.risk.fit(scipy.sparse.csr_array(X), X.sum(axis=1), penalty=jl.terms.L1(1 / len(X)), intercept=False)

    assert model.predict(X).sum() == pytest.approx(1.5)
