import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso

import jaxopt_lite as jl
from benchmarks import data
from tests.common import Quadratic, quadratic


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_fixed_step_is_the_textbook_method(accelerate):
    H, b = Quadratic.random(0)
    x = y = np.zeros(6)
    t = 1.0
    for _ in range(25):
        z = y - 0.9 * (H @ y - b)
        x, previous = np.sign(z) * np.maximum(np.abs(z) - 0.9 * 0.3, 0), x
        t, last = (1 + np.sqrt(1 + 4 * t * t)) / 2, t
        y = x + accelerate * (last - 1) / t * (x - previous)

    solver = jl.ProximalGradient(0.9, accelerate)
    result = jl.minimize(quadratic, np.zeros(6), (H, b), solver=solver, term=jl.terms.L1(0.3), tol=0, max_steps=25)

    np.testing.assert_allclose(result.x, x, atol=1e-12)


@given(seed=st.integers(0, 10**6))
def test_acceleration_meets_its_bound(seed):
    problem = Quadratic.random(seed, condition=1e4)
    solver = jl.ProximalGradient(1)
    result = jl.minimize(quadratic, np.zeros(6), tuple(problem), solver=solver, tol=0, max_steps=200, history=True)

    assert np.all(result.history.value - problem.minimum <= 2 * np.sum(problem.solution**2) / np.arange(1, 202) ** 2)


def test_adaptive_momentum_takes_about_the_square_root_of_the_steps():
    problem = Quadratic.random(0, n=50, condition=1e3)

    def gap(x):
        """The value less the minimum, without the cancellation that rounds the value itself."""
        return quadratic(x - problem.solution, problem.H, np.zeros(50))

    fast, slow = (
        jl.minimize(quadratic, np.zeros(50), problem, solver=jl.ProximalGradient(accelerate=on), tol=1e-8, history=gap)
        for on in (True, False)
    )

    assert fast.evaluations < 30 * np.sqrt(1e3) < slow.evaluations / 5
    assert np.nanmax(np.diff(fast.history.recorded)) <= 1e-14 * abs(fast.value)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-7), (np.float32, 1e-4)])
def test_lasso_matches_coordinate_descent_with_exact_zeros(dtype, atol):
    X, y = data.diabetes()
    reference = Lasso(0.03, fit_intercept=False, tol=1e-14).fit(X, y).coef_

    def fun(w):
        return jnp.mean((X.astype(dtype) @ w - y.astype(dtype)) ** 2) / 2

    result = jl.minimize(fun, np.zeros(10, dtype), term=jl.terms.L1(0.03))

    np.testing.assert_allclose(result.x, reference, atol=atol)
    np.testing.assert_array_equal(result.x == 0, reference == 0)


@pytest.mark.parametrize("step", [None, 0.005])
def test_momentum_that_leaves_the_domain_restarts(step):
    def fun(x):
        return jnp.sum(10 * x + x**1.5)  # NaN below 0, where momentum carries it

    result = jl.minimize(fun, jnp.array([3.0, 7.0]), solver=jl.ProximalGradient(step), term=jl.terms.NonNegative())

    assert result.converged
    np.testing.assert_array_equal(result.x, 0)


@pytest.mark.default_precision
@pytest.mark.parametrize("solver", [jl.ProjectedGradient(), jl.LBFGS()], ids=["projected", "lbfgs"])
def test_a_gradient_that_is_tiny_relative_to_x_is_not_zero(solver):
    result = jl.minimize(lambda x: 1e-10 * (x - 5) ** 2, 1.0, solver=solver, term=jl.terms.NonNegative())

    assert result.converged
    assert result.x == pytest.approx(5, rel=1e-5)


def test_a_linear_objective_reaches_a_vertex():
    result = jl.minimize(lambda x: x @ jnp.array([3.0, 1.0, 2.0]), jnp.ones(3), term=jl.terms.Simplex())

    np.testing.assert_allclose(result.x, [0, 1, 0], atol=1e-15)
