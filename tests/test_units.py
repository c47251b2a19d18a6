"""The default stopping rule makes no false claim, whatever the units of each variable and of the objective."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from sklearn.linear_model import Lasso

import jaxopt_lite as jl
from jaxopt_lite.terms import L1, Box

WEIGHT = 0.3


def residual(z, A, b):
    """Its sum of squares is strictly convex, and not quadratic."""
    return jnp.concatenate([A @ z - b, jnp.logaddexp(0, z) / 2])


def solve(A, b, z0, units, factor, solver, term):
    """In the variables ``units·z``, with the objective times the factor. It returns ``z`` and the status."""

    def scaled(x):
        return jnp.sqrt(factor) * residual(x / units, A, b)

    terms = {"free": None, "box": Box(-units / 2, units), "lasso": L1(factor * WEIGHT / units)}
    settings = {"solver": getattr(jl, solver)(), "term": terms[term], "max_steps": 2000, "on_failure": "ignore"}
    if solver == "LevenbergMarquardt":
        result = jl.least_squares(scaled, units * z0, **settings)
    else:
        result = jl.minimize(lambda x: jnp.sum(scaled(x) ** 2) / 2, units * z0, **settings)
    return result.x / units, result.converged


def excess(A, b, z, term):
    """How far the value at ``z`` is above the least, relative to that. Proximal gradient in NumPy finds the least."""

    def value(z):
        smooth = np.sum((np.matvec(A, z) - b) ** 2, 1) / 2 + np.sum(np.logaddexp(0, z) ** 2, 1) / 8
        return smooth + (term == "lasso") * WEIGHT * np.sum(abs(z), 1)

    best, step = np.zeros_like(z), 1 / (np.linalg.norm(A, 2, (1, 2))[:, None] ** 2 + 1)
    for _ in range(1500):
        gradient = np.vecmat(np.matvec(A, best) - b, A) + np.logaddexp(0, best) / (1 + np.exp(-best)) / 4
        best -= step * gradient
        best = {"free": best, "box": best.clip(-0.5, 1), "lasso": best - best.clip(-step * WEIGHT, step * WEIGHT)}[term]
    return value(z) / value(best) - 1


def trial(solver, term, n, dtype, count):
    rng = np.random.default_rng(0)
    A, b = (rng.normal(size=(count, 2 * n, n)) + 2 * n**-0.5) / n**0.5, rng.normal(size=(count, 2 * n))
    z0 = rng.normal(size=(count, n)) * (rng.random((count, 1)) < 0.7) * (rng.random((count, n)) < 0.9)
    powers = np.where(
        rng.random((count, 1)) < 0.5, rng.uniform(-12, 12, (count, n)), rng.choice([-12, 0, 12], (count, n))
    )
    powers *= rng.random((count, n)) < rng.choice([1 / n, 0.5, 1], (count, 1))
    inputs = (a.astype(dtype) for a in (A, b, z0, 10.0**powers, 10.0 ** rng.choice([-10, 0, 10], count)))
    z, converged = jax.jit(lambda *a: jax.lax.map(lambda a: solve(*a, solver, term), a))(*inputs)
    return excess(A, b, np.float64(z), term), np.asarray(converged)


@pytest.mark.slow(keep=["LBFGS-box-4-float32"])
@pytest.mark.parametrize(
    ("solver", "term", "n", "dtype"),
    [
        ("Newton", "free", 4, np.float32),
        ("LBFGS", "box", 4, np.float32),
        ("LBFGS", "box", 4, np.float64),
        ("LevenbergMarquardt", "box", 4, np.float32),
        ("ProximalGradient", "lasso", 4, np.float32),
        ("LBFGS", "free", 40, np.float32),
        ("LBFGS", "free", 130, np.float64),
    ],
)
def test_no_false_claim_in_any_units(solver, term, n, dtype):
    errors, converged = trial(solver, term, n, dtype, count=200 if n < 10 else 8)

    assert np.all(errors[converged] < (1e-4 if dtype is np.float32 else 1e-9))
    assert converged.mean() > 0.5


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_rate_whose_curvature_overflows():
    t = np.linspace(0, 1, 50)
    y = 2000 + 3000 * np.exp(-3 * t) + 20 * np.random.default_rng(0).normal(size=50)
    (*_, rate), _ = scipy.optimize.curve_fit(lambda t, a, b, k: b + a * np.exp(-t * k), t, y, [2500, 1500, 2.5])

    result = jl.minimize(lambda p: jnp.sum((p[1] + p[0] * jnp.exp(-t * p[2] / 1.6e-16) - y) ** 2), [2500, 1500, 4e-16])

    assert result.x[2] == pytest.approx(1.6e-16 * rate, rel=1e-4, abs=0)


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_lasso_on_columns_of_very_different_scales():
    rng, scales = np.random.default_rng(0), np.geomspace(0.1, 300, 40)
    X = rng.normal(size=(200, 40)) * scales
    y = X @ (rng.normal(size=40) / scales) + rng.normal(size=200)
    best = Lasso(0.01, fit_intercept=False, tol=1e-12).fit(X, y).coef_

    result = jl.minimize(lambda w: jnp.mean((X @ w - y) ** 2) / 2, np.zeros(40), term=L1(0.01))

    np.testing.assert_allclose(result.x * scales, best * scales, atol=1e-4)
