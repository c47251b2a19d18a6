"""The default rule of `minimize`, on stalls, plateaus, valleys and saddles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from benchmarks import mgh
from jaxopt_lite._linalg.factor import Structure, factor
from jaxopt_lite._linalg.operators import Dense
from tests.common import Quadratic, quadratic


def solve(fun, x0, args=(), solver=None, dtype=np.float64, **keywords):
    args = tuple(np.asarray(arg, dtype) for arg in args)
    return jl.minimize(fun, np.asarray(x0, dtype), args, solver=solver, on_failure="ignore", **keywords)


def bowl(x, curvatures, centre):
    return jnp.sum(curvatures * (x - centre) ** 2) / 2


@pytest.mark.slow
def test_a_short_run_may_pause_where_the_value_shows_nothing():
    problem = Quadratic.random(0, condition=100)
    start = problem.solution + 1e-3 * np.linalg.solve(problem.H, np.ones(6))

    result = solve(lambda x, H, b: 1e8 + quadratic(x, H, b), start, problem, jl.LBFGS(), np.float32, tol=1e-5)

    assert result.converged


@pytest.mark.slow
def test_momentum_may_swing_for_longer_as_the_run_grows():
    problem = Quadratic.random(1, n=20, condition=1e3)

    result = solve(quadratic, np.zeros(20), problem, jl.ProximalGradient(1.0), np.float32)

    assert result.converged
    np.testing.assert_allclose(result.x, problem.solution, atol=1e-4 * abs(problem.solution).max())


@pytest.mark.slow
def test_a_periodic_check_hands_a_slow_solver_the_newton_step():
    H, _ = Quadratic.random(0, n=20, condition=1e6)

    result = solve(quadratic, np.zeros(20), (H, H.sum(axis=1)), jl.ProximalGradient())

    assert result.converged
    assert result.steps < 2500


@pytest.mark.slow
def test_a_slow_approach_to_zero_ends_in_time_and_is_seldom_checked():
    result = solve(bowl, np.ones(20), (np.geomspace(1 / 30, 1, 20), 0), jl.GradientDescent(1.0))

    assert result.converged
    assert result.evaluations < 2 * result.steps < 2000


@pytest.mark.slow
def test_a_tiny_variable_that_is_not_heading_for_zero_keeps_its_digits():
    result = solve(bowl, [1, 1.01e-12], ([1, 0.1], [0, 1e-12]), jl.GradientDescent(1.0))

    assert result.converged
    assert result.x[1] == pytest.approx(1e-12, rel=1e-6, abs=0)


@pytest.mark.slow
def test_a_plateau_is_not_claimed():
    result = solve(lambda x: (x[0] - 1) ** 2 + 1 + jnp.exp(-x[1]), [0, 50], solver=jl.GradientDescent(0.5))

    assert result.status == jl.Status.STALLED


@pytest.mark.slow
def test_a_singular_minimum_is_recognised_in_float32():
    problem = mgh.PROBLEMS["powell_singular"]

    assert solve(lambda x: jnp.sum(problem.residual(x) ** 2), problem.x0, dtype=np.float32).converged


def share_recognised(n):
    problems = (Quadratic.random(seed, n, condition=1e4) for seed in range(4000))
    H, b = map(np.float32, zip(*problems, strict=True))
    results = jax.vmap(lambda *args: jl.minimize(quadratic, np.zeros(n, np.float32), args, solver=jl.LBFGS()))(H, b)
    return results.converged.mean()


@pytest.mark.default_compiler
@pytest.mark.slow
def test_minima_that_rounding_blurs_are_nearly_always_recognised():
    assert share_recognised(2) > 0.985
    assert share_recognised(6) > 0.968


@pytest.mark.slow
def test_a_valley_that_falls_only_far_away_is_followed():
    assert solve(lambda x: 1 + x[0] ** 2 + (x[1] - 1) ** 11, [1, 1], solver=jl.LBFGS()).value < 0.999


@pytest.mark.slow
def test_a_quartic_maximum_is_left():
    assert solve(lambda x: 1 - (x - 1) ** 4 + 8 * (x - 1) ** 6, 1.0, solver=jl.LBFGS()).value == pytest.approx(
        431 / 432
    )


@pytest.mark.slow
def test_a_long_newton_step_leads_off_a_plateau():
    problem = mgh.PROBLEMS["box_3d"]

    assert solve(lambda x: jnp.sum(problem.residual(x) ** 2), 100 * problem.x0, solver=jl.LBFGS()).value < 1e-12


@pytest.mark.slow
def test_a_curve_whose_height_is_zero_and_whose_shape_has_saturated_is_no_fit():
    t = np.arange(27, dtype=np.float32)
    y = (t > 16) * (1 + np.linspace(0, 0.1, 6)[:, None] * np.random.default_rng(0).normal(size=(6, 27)))

    def fit(y):
        return jl.least_squares(lambda p: p[0] * jax.nn.sigmoid(p[1] + p[2] * t) - y, np.ones(3, np.float32))

    results = jax.vmap(fit)(np.float32(y))

    assert np.all((results.value < 0.1) | (results.status == jl.Status.STALLED))


@pytest.mark.slow
def test_a_curved_valley_that_runs_to_infinity_is_not_claimed():
    problem = mgh.PROBLEMS["powell_badly_scaled"]

    result = jl.least_squares(problem.residual, 100 * problem.x0, on_failure="ignore")

    assert result.status == jl.Status.STALLED
    assert result.value > 1e-9  # the minimum is 0


@pytest.mark.slow
def test_a_large_problem_is_not_claimed_after_one_short_step():
    is_slow = np.arange(200) < 100

    result = solve(bowl, 1 + 1e-6 * is_slow, (np.where(is_slow, 1e-3, 1), 1), jl.GradientDescent(1.0))

    assert result.converged
    np.testing.assert_allclose(result.x, 1, rtol=2e-8)


@pytest.mark.slow
def test_a_problem_that_was_slow_to_solve_gets_a_longer_check():
    result = solve(bowl, np.zeros(200), (np.geomspace(1e-6, 1, 200), 1), jl.LBFGS())

    assert result.converged
    np.testing.assert_allclose(result.x, 1, rtol=5e-8)


@pytest.mark.slow
def test_a_large_saddle_that_symmetry_hides_from_the_gradient():
    def fun(x):
        return x[0] ** 4 - x[0] ** 2 + jnp.sum(np.linspace(1, 2, 199) * jnp.cosh(x[1:] - 1))

    assert abs(solve(fun, np.zeros(200), solver=jl.LBFGS()).x[0]) == pytest.approx(0.5**0.5)


def among_many(fun, x0, dtype, solver, n=48):
    """Solve with a bowl in enough further variables that a check tries a Cholesky factor. Also returns fun's own."""
    own = len(x0)

    def padded(x):
        return fun(x[:own]) + bowl(x[own:], jnp.linspace(1, 3, n - own, dtype=dtype), 1)

    result = solve(padded, np.append(x0, np.zeros(n - own)), solver=solver, dtype=dtype)
    return result, result.x[:own]


@pytest.mark.slow(keep=["singular-float32", "definite-float64"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("fun", "x0", "minimum"),
    [
        pytest.param(lambda x: (x[0] - x[1]) ** 2 + 0.01 * (x[0] + x[1] - 2) ** 2, [0, 0], 0, id="definite"),
        pytest.param(lambda x: (x[0] + x[1] - 2) ** 2, [0, 5], 0, id="singular"),
        pytest.param(lambda x: x[0] ** 4 - x[0] ** 2, [0], -1 / 4, id="saddle"),
        pytest.param(lambda x: 1 - (x[0] - 1) ** 4 + 8 * (x[0] - 1) ** 6, [1], 431 / 432, id="quartic maximum"),
    ],
)
def test_a_medium_problem_is_solved_whether_or_not_its_hessian_has_a_cholesky_factor(fun, x0, minimum, dtype):
    result, _ = among_many(fun, x0, dtype, jl.LBFGS())

    assert result.converged
    assert result.value == pytest.approx(minimum, abs=1e-6)


def test_a_medium_problem_is_not_claimed_while_a_slow_direction_is_unsolved():
    def valley(x):
        return (x[0] - x[1]) ** 2 / 2 + 1e-3 * (x[0] + x[1] - 2) ** 2

    result, x = among_many(valley, [1 + 1e-6, 1 + 1e-6], np.float64, jl.GradientDescent(0.3))

    assert result.converged
    np.testing.assert_allclose(x, 1, rtol=2e-8)


@pytest.mark.slow(keep=["48-float32"])
@pytest.mark.parametrize(("n", "dtype"), [(3, np.float32), (3, np.float64), (48, np.float32)])
def test_an_inflection_in_one_variable_alone_is_left(n, dtype):
    def fun(x):
        return x[-1] ** 3 + x[-1] ** 4 + jnp.sum(x[:-1] ** 2)

    starts = np.random.default_rng(0).uniform(0.1, 2, (24, n)).astype(dtype)

    results = jax.vmap(lambda x0: jl.minimize(fun, x0, solver=jl.LBFGS()))(starts)

    assert results.converged.all()
    np.testing.assert_allclose(results.value, -27 / 256, rtol=1e-5)


def test_a_batch_of_medium_hessians_is_judged_as_their_eigenvalues_say():
    rng, least = np.random.default_rng(0), np.array([1e-2, 1e-5, 1e-10, 5e-16, 0, -1e-2])
    Q, _ = np.linalg.qr(rng.normal(size=(48, 48)))
    H = np.stack([Q * np.append(value, np.linspace(1, 2, 47)) @ Q.T for value in least])
    rhs = rng.normal(size=48)

    def judged(H):
        found = factor(Dense(H), Structure.SEMIDEFINITE, np.finfo(float).eps)
        return found.is_singular, found.solve(rhs).x, found.least_curved(rhs).direction

    is_flat, solutions, least_curved = jax.vmap(judged)(H)

    np.testing.assert_array_equal(is_flat, abs(least) < 1e-15)
    np.testing.assert_allclose(solutions[:3], np.linalg.solve(H[:3], rhs), rtol=1e-4)
    assert np.all(abs(least_curved @ Q[:, 0]) > 0.999 * np.linalg.norm(least_curved, axis=1))
