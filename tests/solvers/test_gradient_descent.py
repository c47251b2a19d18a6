import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from benchmarks.objectives import chained_rosenbrock
from jaxopt_lite.line_search import Backtracking, Exact, Wolfe
from tests.common import Quadratic, quadratic

seeds = st.integers(0, 10**6)
values_and_gradients = jax.jit(jax.vmap(jax.value_and_grad(chained_rosenbrock)))


def identity(x):
    return x


def path(step, seed):
    """The step sizes, values and gradients along 15 steps on Rosenbrock's function."""
    x0 = np.random.default_rng(seed).uniform(-3, 3, size=4)
    solver = jl.GradientDescent(step)
    history = jl.minimize(chained_rosenbrock, x0, solver=solver, tol=0, max_steps=15, history=identity).history
    sizes, (values, gradients) = history.step_size[1:], values_and_gradients(history.recorded)
    np.testing.assert_allclose(np.diff(history.recorded, axis=0), -sizes[:, None] * gradients[:-1], atol=1e-13)
    return sizes, values, gradients


@pytest.mark.parametrize("strong", [True, False])
@given(seed=seeds, constants=st.sampled_from([(1e-4, 0.9), (1e-4, 0.01), (0.3, 0.4), (0.7, 0.8)]))
def test_every_wolfe_step_satisfies_both_conditions(strong, seed, constants):
    c1, c2 = constants
    sizes, values, gradients = path(Wolfe(c1, c2, strong), seed)

    start, end = -np.sum(gradients[:-1] ** 2, 1), -np.sum(gradients[1:] * gradients[:-1], 1)
    assert np.all(values[1:] <= values[:-1] + c1 * sizes * start)
    assert np.all(end >= c2 * start)
    assert not strong or np.all(end <= -c2 * start)


@given(seed=seeds)
def test_backtracking_satisfies_armijo(seed):
    sizes, values, gradients = path(Backtracking(), seed)

    assert np.all(values[1:] <= values[:-1] - sizes * np.sum(gradients[:-1] ** 2, 1) / 4)


@given(seed=seeds)
def test_exact_steps_leave_successive_gradients_orthogonal(seed):
    _, values, gradients = path(Exact(), seed)

    directions = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
    np.testing.assert_allclose(np.sum(directions[1:] * directions[:-1], 1), 0, atol=1e-8)
    assert np.all(np.diff(values) < 0)


@given(seed=seeds)
def test_fixed_step_meets_the_linear_rate(seed):
    problem = Quadratic.random(seed, condition=30)
    result = jl.minimize(
        quadratic, jnp.zeros(6), tuple(problem), solver=jl.GradientDescent(1), tol=0, max_steps=50, history=True
    )

    gaps = result.history.value - problem.minimum
    assert np.all(gaps <= gaps[0] * (1 - 1 / 30) ** np.arange(51))
    closed_form = problem.solution - np.linalg.matrix_power(np.eye(6) - problem.H, 50) @ problem.solution
    np.testing.assert_allclose(result.x, closed_form, rtol=1e-10)


def test_a_diverging_step_returns_the_best_point_or_with_tol_zero_the_last():
    def run(**keywords):
        return jl.minimize(jnp.square, 1.0, solver=jl.GradientDescent(1.5), **keywords)

    with pytest.warns(jl.ConvergenceWarning, match="smaller step"):
        result = run(tol=1e-6)

    assert (result.status, result.x) == (jl.Status.NONFINITE, 1)
    assert run(tol=0, max_steps=3).x == -8


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Wolfe(c1=0.9, c2=0.5), "c1 < c2"),
        (lambda: Wolfe(c1=0), "c1 must be between"),
        (lambda: jl.GradientDescent(-1), "step must be positive"),
        (lambda: jl.GradientDescent(Wolfe), "with brackets"),
        (lambda: jl.GradientDescent("wolfe"), "step must be a number"),
        (lambda: jl.ProximalGradient(0), "step must be positive"),
        (lambda: jl.LBFGS(0), "memory must be at least 1"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_line_search_comes_back_from_a_plateau_just_beyond_the_minimum():
    def fun(x):
        return (1 / (1 + 1e8 * x[0]) - 1e-3) ** 2

    result = jl.minimize(fun, np.zeros(1), solver=jl.GradientDescent(), tol=0, max_steps=1)

    assert result.steps == 1
    assert result.evaluations < 20


def test_a_line_search_comes_back_from_far_beyond_a_bound():
    term = jl.terms.Box(-np.inf, 5e-6)
    result = jl.minimize(lambda x: jnp.sum((1e6 * x - 1) ** 2), np.zeros(2), solver=jl.LBFGS(), term=term, tol=1e-3)

    np.testing.assert_allclose(result.x, 1e-6)
