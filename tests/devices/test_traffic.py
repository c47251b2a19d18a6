"""The compiled programs exchange what the formulas in docs/devices.md say."""

import jax
import pytest

from benchmarks.scaling import BATCH, CASES, program

pytestmark = pytest.mark.several_devices

n, d, p, m = 40_000, 7, 4, 10

NUMBERS = {
    "LBFGS": [d + 1],
    "NewtonCG": [d + 1, d],
    "ProximalGradient": [d + 1],
    "least_squares": [p * (d + 1) ** 2 + 3 * d + 1],
    "SVRG": [(2 * n + 32 * BATCH + 1) * (d + 1)],
    "risk.fit": [(d + 1) * (d + 2) + 3, 1],
    "LBFGS on Rosenbrock": [2 * m + 8 + 2],  # the function itself needs a neighbour on each side
}


@pytest.mark.slow(keep=["LBFGS"])
@pytest.mark.parametrize("name", NUMBERS)
def test_the_numbers_that_a_device_receives_in_a_step(name):
    case = CASES[name]._replace(rows=n, variables=d, steps=1) if CASES[name].rows else CASES[name]

    assert program(case, tuple(jax.devices("cpu")[:p])).traffic == [4 * count for count in NUMBERS[name]]
