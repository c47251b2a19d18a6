"""A quick part of the planted problems of ``python -m benchmarks robustness``."""

import numpy as np
import pytest

from benchmarks import planted

LEAST_RIGHT = {np.float64: (0.99, 0.9), np.float32: (0.95, 0.75)}  # of the regular problems, and of each other kind


@pytest.mark.slow(keep=["qp-float32", "constraints-float64", "root-float32", "minimize-float32"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("entry", planted.KINDS)
def test_no_false_verdict_and_no_wrong_derivative_in_any_units(entry, dtype):
    regular, others = LEAST_RIGHT[dtype]

    for kind in planted.KINDS[entry]:
        row = planted.summary(entry, kind, dtype, count=100)

        assert row["false verdict"] == row["wrong derivative"] == row["NaN derivative"] == 0, row
        assert row["right"] >= (regular if kind == "regular" else others), row
