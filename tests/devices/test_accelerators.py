"""What a GPU or a TPU needs of every solver, as far as that can be checked without one."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jl
from jaxopt_lite.svm import _gram
from tests.common import SOLVERS, each
from tests.devices import common
from tests.devices.common import WEIGHT, X, Y

SOLVES = {
    **{name: partial(common.minimize, solver=solver) for name, solver in SOLVERS.items()},
    "levenberg_marquardt": common.least_squares,
    "sgd": partial(common.stochastic, solver=jl.SGD(0.1, momentum=0.5)),
    "svrg": common.stochastic,
    "optax": partial(common.stochastic, solver=optax.adam(1e-2)),
    "svm": common.svm,
}
INPUTS = np.float32(WEIGHT), X.astype(np.float32), Y.astype(np.float32)


def faults(function):
    """What is wrong with the function's code for a GPU and a TPU. A host callback makes the export itself fail."""
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*INPUTS).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    return {
        "float64": "f64>" in text,
        "LAPACK": "lapack" in text,
        "reduced precision": any("HIGHEST, HIGHEST" not in product for product in products),
    }.items() - dict.fromkeys(["float64", "LAPACK", "reduced precision"], False).items()


def test_faults_are_noticed():
    assert faults(lambda _, X, y: np.float64(2) * (y @ X)) == {("float64", True), ("reduced precision", True)}
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        faults(partial(common.minimize, on_failure="raise"))


@pytest.mark.default_precision
@each(SOLVES)
def test_a_solve_and_its_derivative_lower_for_cuda_and_tpu(solve):
    assert not faults(jax.value_and_grad(lambda *inputs: jnp.sum(solve(*inputs))))


@pytest.mark.default_precision
@each(SOLVES)
def test_a_solve_makes_no_transfer(solve):
    inputs = jax.device_put(INPUTS)

    with jax.transfer_guard("disallow"):
        x = jax.jit(solve)(*inputs)

    assert np.isfinite(x).all() and np.any(x)
