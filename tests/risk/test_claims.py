"""Data on which a small gradient is no proof. The fit is right, or does not report convergence."""

import jax
import numpy as np
import pytest
from sklearn.datasets import make_blobs

import jaxopt_lite as jl
from benchmarks.data import wide_counts
from jaxopt_lite.losses import Huber, Logistic, Multinomial, Poisson, Squared
from jaxopt_lite.terms import L1, SquaredL2
from tests.common import each
from tests.risk.common import Reference, random

pytestmark = [pytest.mark.default_precision, pytest.mark.filterwarnings("ignore:Solution may be inaccurate")]


def poisson_residual(X, y, model):
    """The least subgradient, in float64, for L1(1)."""
    coef = np.asarray(model.coef, float)
    gradient = X.T @ (np.exp(X @ coef + float(model.intercept)) - y) / len(y)
    return np.where(coef == 0, np.maximum(abs(gradient) - 1, 0), abs(gradient + np.sign(coef))).max()


@pytest.mark.slow(keep=["0"])
@pytest.mark.parametrize("seed", [0, 1])
def test_wide_counts_over_many_orders_of_magnitude(seed):
    X, y = wide_counts(seed)
    problem = {"loss": Poisson(), "penalty": L1(1.0)}
    with jax.enable_x64(True):
        exact = jl.risk.fit(X, y, **problem)

    eager = jl.risk.fit(X, y, **problem)
    jitted = jax.jit(lambda X: jl.risk.fit(X, y, **problem))(X)

    assert poisson_residual(X, y, exact) < 1e-4
    assert eager.result.converged and eager.coef.dtype == np.float32
    np.testing.assert_allclose(eager.coef, exact.coef, atol=1e-2)
    assert not jitted.result.converged or np.allclose(jitted.coef, exact.coef, atol=1e-2)


def with_a_huge_cell(loss, penalty):
    X, y, _ = random(loss, 3, rows=100)
    X[7, 0] = 1e10 * X[:, 0].std()
    return X, y, loss, penalty


def with_huge_targets(penalty):
    X, y, _ = random(Squared(), 3, rows=100)
    return X, 1e6 * y, Huber(), penalty


HARD = {
    "cell, ridge": with_a_huge_cell(Logistic(), SquaredL2(1e-2)),
    "cell, squared": with_a_huge_cell(Squared(), L1(1e-2)),
    "targets": with_huge_targets(None),
    "targets, lasso": with_huge_targets(L1(1e-2)),
}


@pytest.mark.slow(keep=["cell, ridge", "targets"])
@each(HARD)
def test_a_claim_is_right(problem):
    X, y, loss, penalty = problem
    with jax.enable_x64(True):
        tightest = jl.risk.fit(X, y, loss=loss, penalty=penalty, tol=0, on_failure="ignore")
    reference = Reference(X, y, loss, penalty)
    without_the_row = Reference(np.delete(X, 7, 0), np.delete(y, 7), loss, penalty)
    lowest = reference.at(tightest.coef, tightest.intercept)
    if not isinstance(loss, Huber):  # on which Clarabel itself fails
        without_the_row.minimum()
        lowest = min(lowest, reference.at(without_the_row.coef.value, without_the_row.intercept.value))

    def fit(X):
        return jl.risk.fit(X, y, loss=loss, penalty=penalty, on_failure="ignore")

    for model in fit(X), jax.jit(fit)(X):
        assert not model.result.converged or reference.at(model.coef, model.intercept) <= lowest * (1 + 1e-4)


@pytest.mark.parametrize("factor", [1e-24, 1e24])
def test_columns_whose_squares_are_out_of_range(factor):
    X, y, _ = random(Squared(), 0)

    model = jl.risk.fit(X * factor, y)

    expected, *_ = np.linalg.lstsq(X - X.mean(axis=0), y)
    np.testing.assert_allclose(np.float64(model.coef) * factor, expected, rtol=1e-3)


@pytest.mark.slow(keep=["large counts"])
@each(
    {
        "large counts": lambda rng, z: (Poisson(), rng.poisson(1e4 * np.exp(z / 4))),
        "a distant origin": lambda rng, z: (Squared(), 1e4 + z + rng.normal(size=len(z))),
        "no noise": lambda rng, z: (Squared(), z),
        "a constant": lambda rng, z: (Squared(), 0 * z + 0.7),
    }
)
def test_rounding_in_the_gap_fails_no_sound_fit_under_jit(make):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5))
    loss, y = make(rng, X[:, 0] - X[:, 1])

    model = jax.jit(lambda X: jl.risk.fit(X, y, loss=loss, penalty=L1(0.01 * y.std() + 1e-3)))(X)

    assert model.result.converged


def test_a_gap_that_overrules_a_claim_makes_the_derivative_nan():
    X, y, loss, _ = HARD["cell, ridge"]

    def first(weight):
        model = jl.risk.fit(X, y, loss=loss, penalty=SquaredL2(weight))
        return model.coef[1], model

    slope, model = jax.jit(jax.grad(first, has_aux=True))(1e-2)

    assert model.gap > 1e-2 and model.result.status == jl.Status.STALLED and np.isnan(slope)


@pytest.mark.slow
def test_a_tiny_gap_overrules_a_stall():
    X, y = make_blobs(50, centers=3, cluster_std=20, random_state=0)
    problem = {"loss": Multinomial(), "penalty": SquaredL2(1e-5), "sample_weight": np.where(y == 0, 1e7, 1)}

    with jax.enable_x64(True):
        models = jax.device_get(jl.risk.path(X, y, scales=np.geomspace(1e4, 1e-4, 25), **problem))

    assert not models.result.status.any() and np.all(models.gap < 1e-8 * models.result.value)
