"""Newton's method, and the quasi-Newton methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from benchmarks.objectives import chained_rosenbrock, logistic
from tests.common import SOLVERS, Quadratic, each, libsvm, needs_data, quadratic, softplus_data, softplus_sum


def errors(solver):
    """The distance to the solution at each step, while it is above rounding."""
    args = softplus_data(1)
    solution = scipy.optimize.root(jax.grad(softplus_sum), np.zeros(5), args, tol=1e-14).x
    result = jl.minimize(softplus_sum, np.ones(5), args, solver=solver, tol=0, max_steps=60, history=lambda x: x)
    distances = np.linalg.norm(result.history.recorded - solution, axis=1)
    return distances[: np.argmax(distances < 1e-13)]


def test_newton_converges_quadratically():
    e = errors(jl.Newton())

    assert e[-4] > 1e-3
    assert np.all(e[-3:] <= e[-4:-1] ** 2)


@each(SOLVERS, "bfgs", "newton_cg")
def test_convergence_is_superlinear(solver):
    e = errors(solver)

    # A linear rate would gain no more digits in the last third of the steps than in the first.
    third = len(e) // 3
    assert np.log(e[-1 - third] / e[-1]) > 2 * np.log(e[0] / e[third])
    assert np.min(e[-3:] / e[-4:-1]) < 0.02


def test_newton_solves_a_badly_scaled_quadratic_in_one_step():
    H, b = Quadratic.random(0)
    scales = np.geomspace(1e-6, 1e6, 6)
    result = jl.minimize(lambda x: quadratic(scales * x, H, b), np.zeros(6), solver=jl.Newton(), tol=0, max_steps=1)

    np.testing.assert_allclose(scales * result.x, np.linalg.solve(H, b), rtol=1e-10)


@pytest.mark.slow(keep=["newton"])
@each(SOLVERS, "newton", "lbfgs")
def test_a_saddle_is_left(solver):
    result = jl.minimize(lambda x: x[0] ** 4 - x[0] ** 2 + x[1] ** 2, np.zeros(2), solver=solver)

    assert result.value == pytest.approx(-0.25)


@pytest.mark.slow(keep=["newton"])
@each(SOLVERS, "newton", "lbfgs")
def test_a_valley_of_minimisers_is_not_wandered_along(solver):
    result = jl.minimize(lambda x: jnp.cosh(0.3 * x[0] + 0.7 * x[1] - 1), np.zeros(2), solver=solver)

    assert result.x @ np.array([0.3, 0.7]) == pytest.approx(1, abs=1e-8)
    assert np.abs(result.x).max() < 3


@each(SOLVERS, "newton", "bfgs")
def test_a_dense_matrix_that_cannot_fit_is_refused(solver):
    with pytest.raises(ValueError, match=r"will not fit.*(LBFGS or NewtonCG|NewtonCG or LBFGS)"):
        jl.minimize(jnp.sum, jnp.zeros(10**6), solver=solver)


@pytest.mark.slow
@each(SOLVERS, "lbfgs", "newton_cg")
def test_large_problems_need_no_matrix(solver):
    weights = np.geomspace(1e-2, 1, 100_000)
    result = jl.minimize(lambda x, w: jnp.sum(w * jnp.cosh(x - 1)), np.zeros(weights.size), (weights,), solver=solver)

    np.testing.assert_allclose(result.x, 1, atol=1e-7)


@needs_data
def test_logistic_regression_on_a9a_reaches_scipys_optimum():
    X, y = libsvm("a9a", 123)

    def gradient(w):
        return 1e-4 * w - X.T @ (y * scipy.special.expit(-y * (X @ w))) / len(y)

    def hessian(w):
        p = scipy.special.expit(X @ w)
        return (X.T * p * (1 - p)) @ X / len(y) + 1e-4 * np.eye(123)

    def value(w):
        return np.mean(np.logaddexp(0, -y * (X @ w))) + 1e-4 * w @ w / 2

    reference = scipy.optimize.minimize(value, np.zeros(123), (), "trust-exact", gradient, hessian, tol=1e-11)
    result = jl.minimize(logistic, np.zeros(123), (X, y, 1e-4))

    assert result.value == pytest.approx(reference.fun, abs=1e-13)
    np.testing.assert_allclose(result.x, reference.x, atol=1e-6)


@given(seed=st.integers(0, 10**6))
def test_bounded_lbfgs_matches_scipys_active_set_method(seed):
    rng = np.random.default_rng(seed)
    H, b = Quadratic.random(seed, n=12, condition=1e3)
    lower, upper = rng.choice([-np.inf, -2, 0], 12), rng.choice([np.inf, 0.5, 3], 12)
    root = np.linalg.cholesky(H).T
    reference = scipy.optimize.lsq_linear(root, np.linalg.solve(root.T, b), (lower, upper), "bvls", tol=1e-14)

    result = jl.minimize(quadratic, rng.normal(size=12), (H, b), solver=jl.LBFGS(), term=jl.terms.Box(lower, upper))

    np.testing.assert_allclose(result.x, reference.x, atol=1e-7)


def test_lbfgs_never_evaluates_outside_its_box():
    seen = []

    def fun(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x)
        return (x + 1) ** 2 + x**1.5

    result = jl.minimize(fun, 5.0, solver=jl.LBFGS(), term=jl.terms.Box(0, 2))

    assert result.x == 0
    assert (min(seen), max(seen)) == (0, 2)


def test_lbfgs_takes_a_tree_of_bounds():
    term = {"free": None, "positive": jl.terms.NonNegative(), "boxed": jl.terms.Box(-1, [0.5, 2])}
    x0 = {"free": 0.0, "positive": 1.0, "boxed": jnp.zeros(2)}

    def fun(p):
        return (p["free"] + 3) ** 2 + (p["positive"] + 3) ** 2 + chained_rosenbrock(p["boxed"])

    x = jl.minimize(fun, x0, solver=jl.LBFGS(memory=3), term=term).x

    np.testing.assert_allclose([x["free"], x["positive"], *x["boxed"]], [-3, 0, 0.5, 0.25], atol=1e-8)
