"""What a GPU or a TPU needs of every solver, as far as that can be checked without one."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jl
from benchmarks.collectives import shapes
from tests.common import SOLVERS, each
from tests.devices import common
from tests.devices.common import WEIGHT, X, Y

SOLVES = {
    **{name: partial(common.minimize, solver=solver) for name, solver in SOLVERS.items()},
    "levenberg_marquardt": common.least_squares,
    "sgd": partial(common.stochastic, solver=jl.SGD(0.1, momentum=0.5)),
    "svrg": common.stochastic,
    "optax": partial(common.stochastic, solver=optax.adam(1e-2)),
    "entropy": common.entropic,
    "ridge": common.risk,
    "lasso": partial(common.risk, term=jl.terms.L1, loss=jl.losses.Squared()),
    "svm": common.svm,
}
INPUTS = np.float32(WEIGHT), X.astype(np.float32), Y.astype(np.float32)


def faults(function, platforms=("cuda", "tpu")):
    """What is wrong with the function's code for a GPU and a TPU. A host callback makes the export itself fail."""
    text = jax.export.export(jax.jit(function), platforms=platforms)(*INPUTS).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    return {
        "float64": "f64>" in text,
        "LAPACK": "lapack" in text,
        "reduced precision": any("HIGHEST, HIGHEST" not in product for product in products),
    }.items() - dict.fromkeys(["float64", "LAPACK", "reduced precision"], False).items()


def test_faults_are_noticed():
    assert faults(lambda _, X, y: np.float64(2) * (y @ X)) == {("float64", True), ("reduced precision", True)}
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        faults(partial(common.minimize, on_failure="raise"), ["cpu"])


@pytest.mark.slow(keep=["lbfgs", "newton", "svrg", "lasso", "svm"])
@pytest.mark.default_precision
@each(SOLVES)
def test_a_solve_and_its_derivative_lower_for_cuda_and_tpu(solve):
    assert not faults(jax.value_and_grad(lambda *inputs: jnp.sum(solve(*inputs))))


@pytest.mark.slow(keep=["lbfgs", "sgd", "ridge"])
@pytest.mark.default_precision
@each(SOLVES)
def test_a_solve_makes_no_transfer(solve):
    inputs = jax.device_put(INPUTS)

    with jax.transfer_guard("disallow"):
        x = jax.jit(solve)(*inputs)

    assert np.isfinite(x).all() and np.any(x)


@pytest.mark.slow
def test_the_svm_takes_larger_pieces_on_an_accelerator_and_finds_the_same_model(monkeypatch):
    def fit_on(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        jax.clear_caches()
        program = jax.jit(partial(common.svm, tol=1e-9)).lower(WEIGHT, X, Y).compile()
        jax.clear_caches()
        return program(WEIGHT, X, Y), shapes(program.as_text())

    (expected, small), (scores, large) = fit_on("cpu"), fit_on("gpu")

    assert (2048, 64) in small - large and (len(X), 512) in large - small
    np.testing.assert_allclose(scores, expected, atol=1e-7, equal_nan=False)
