"""Singular minima whose value is zero but for rounding, and sloping valleys whose steep walls make them look so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from benchmarks import mgh


def reflected_valley(size):
    """A solver for Rosenbrock's valley in a bowl, reflected so that it involves every variable, and the reflection."""
    normal = np.random.default_rng(size).normal(size=size)

    def reflect(x):
        return x - 2 * normal * (normal @ x) / (normal @ normal)

    @jax.jit
    def solve(x0, wall_weight, floor_weight):
        def fun(reflected):
            x = reflect(reflected)
            rosenbrock = wall_weight * (x[1] - x[0] ** 2) ** 2 + floor_weight * (1 - x[0]) ** 2
            return rosenbrock + jnp.sum((x[2:] - 1) ** 2)

        return jl.minimize(fun, reflect(jnp.pad(x0, (0, size - 2))))

    return solve, reflect


@pytest.mark.slow
@pytest.mark.default_precision
@pytest.mark.parametrize("size", [6, 300], ids=["dense", "matrix-free"])
def test_a_level_valley_along_no_axis_is_an_exact_fit(size):
    solve, _ = reflected_valley(size)
    for x0 in np.array([[-1.2, 1], [2, 2]]):
        assert solve(x0, 100.0, 0.0).converged


@pytest.mark.slow
@pytest.mark.default_precision
@pytest.mark.parametrize("size", [6, 300, 1000], ids=["dense", "matrix-free", "more variables than Lanczos steps"])
def test_a_sloping_valley_along_no_axis_is_no_exact_fit_however_steep_its_walls(size):
    solve, reflect = reflected_valley(size)
    for x0 in np.array([[-1.2, 1], [2, 2]]):
        for result in (solve(x0, weight, 1.0) for weight in np.geomspace(1e9, 1e11, 5).tolist()):
            assert not result.converged or np.allclose(reflect(result.x), 1, atol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "quartic"), [((20, 3, 5), 0.01), ((500, 100, 200), 0)], ids=["dense", "matrix-free"])
def test_a_level_floor_just_above_zero_is_a_set_of_minima(shape, quartic):
    rows, rank, columns = shape
    rng = np.random.default_rng(0)
    A = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))
    exact, noise = A @ rng.normal(size=columns), rng.normal(size=rows)

    def fun(x, b):
        squares = (A @ x - b) ** 2
        return jnp.sum(squares + quartic * squares**2)

    for level in np.geomspace(1e-16, 1e-6, 11):
        result = jl.minimize(fun, np.zeros(columns), args=(exact + level * noise,))
        assert result.converged
        np.testing.assert_allclose(A @ result.x, exact, atol=1e-8 + 5 * level)


@pytest.mark.default_precision
@pytest.mark.parametrize("size", [6, 300], ids=["dense", "matrix-free"])
def test_a_floor_far_below_the_rounding_error_of_its_wall_is_seen(size):
    solve, reflect = reflected_valley(size)
    starts = np.random.default_rng(0).normal(size=(4, 2))
    for weight in np.geomspace(1e12, 1e16, 9).tolist():
        for result in (solve(x0, weight, 1.0) for x0 in starts):
            assert not result.converged or np.allclose(reflect(result.x), 1, atol=3e-3)


@pytest.mark.slow(keep=["float32-*"])
@pytest.mark.parametrize(("dtype", "powers"), [(np.float32, (9, 15)), (np.float64, (26, 38))])
def test_several_steep_walls_hide_no_floor(dtype, powers):
    def chain(x, weights):
        return weights @ (x[1:] - 1.3 * jnp.sin(x[:-1]) - 0.2) ** 2 + (x[0] - 1) ** 2

    solve = jax.jit(lambda x0, weights: jl.minimize(chain, x0, (weights,)))
    rng = np.random.default_rng(0)
    for power in np.linspace(*powers, 1000):
        result = solve(dtype(rng.normal(size=5)), np.full(4, 10**power, dtype))

        assert not result.converged or abs(result.x[0] - 1) < 1e-2


@pytest.mark.slow(keep=["dense"])
@pytest.mark.parametrize("shape", [(8, 6, 2), (40, 30, 3)], ids=["dense", "matrix-free"])
def test_the_rounding_errors_of_an_exact_factorisation_are_no_floor(shape):
    rows, columns, rank = shape

    @jax.jit
    def solve(x0, M):
        return jl.minimize(lambda factors: jnp.sum((factors[:rows] @ factors[rows:].T - M) ** 2), x0)

    rng = np.random.default_rng(0)
    for _ in range(10):
        M = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))

        assert solve(np.float32(rng.normal(size=(rows + columns, rank))), np.float32(M)).converged


@pytest.mark.default_precision
def test_a_steep_penalty_on_one_side_or_both_hides_no_slope():
    def fun(x, weight, target, least_excess):
        return jnp.sum((x - target) ** 2) + weight * jnp.maximum(jnp.sum(x) - 1, least_excess) ** 2

    solve = jax.jit(lambda x0, *args: jl.minimize(fun, x0, args))
    rng = np.random.default_rng(0)
    for least_excess in (0.0, -np.inf):
        for weight in np.geomspace(1e2, 1e16, 200).tolist():
            target = rng.normal(size=4) + 1
            result = solve(rng.normal(size=4), weight, target, least_excess)

            assert result.converged or weight > 1e4
            if result.converged:
                np.testing.assert_allclose(result.x, target - max(target.sum() - 1, least_excess) / 4, atol=2e-2)


@pytest.mark.default_precision
def test_a_derivative_that_the_rounding_of_the_residuals_decides_is_nan():
    times = np.linspace(0, 4, 40)

    def residual(x, y):
        return x[0] * jnp.exp(-x[1] * times) + x[2] * jnp.exp(-x[3] * times) - y

    @jax.jit
    def derivative(x0, y, change):
        return jax.jvp(lambda y: jl.least_squares(residual, x0, (y,)).x, (y,), (change,))[1]

    change = np.random.default_rng(0).normal(size=40)
    for gap in np.geomspace(0.1, 3, 40):  # over which the Jacobian has full numerical rank
        x = np.array([1, 1, 2, 1 + gap])
        decays = np.exp(-np.outer(times, x[1::2]))
        truth = np.linalg.pinv(np.c_[decays, -x[::2] * times[:, None] * decays][:, [0, 2, 1, 3]]) @ change
        found = derivative(x, decays @ x[::2], change)

        assert np.isfinite(found).all() or gap < 1
        assert np.isnan(found).all() or np.linalg.norm(found - truth) < 0.2 * np.linalg.norm(truth)


@pytest.mark.default_precision
def test_a_derivative_that_the_last_digits_of_the_minimum_decide_is_nan():
    times = np.linspace(0, 4, 40, dtype=np.float32)

    def misfit(x, y):
        return jnp.sum((x[0] * jnp.exp(-x[1] * times) + x[2] * jnp.exp(-x[3] * times) - y) ** 2) / 2

    @jax.jit
    def derivative(x0, y, change):
        return jax.jvp(lambda y: jl.minimize(misfit, x0, (y,)).x, (y,), (change,))[1]

    rng = np.random.default_rng(0)
    finite = 0
    for amplitude in np.geomspace(0.005, 0.2, 300):
        x = np.array([amplitude, 2.1, 3.6, 1.36])
        decays = np.exp(-np.outer(times, x[1::2]))
        change = rng.normal(size=40)
        truth = np.linalg.pinv(np.c_[decays, -x[::2] * times[:, None] * decays][:, [0, 2, 1, 3]]) @ change
        found = derivative(x * rng.uniform(0.9, 1.1, 4), decays @ x[::2], change)
        finite += np.isfinite(found).all()

        assert np.isnan(found).all() or np.linalg.norm(found - truth) < 0.2 * np.linalg.norm(truth)
    assert finite >= 30


def test_several_quartic_valleys_that_end_at_the_origin_are_claimed():
    powell = mgh.PROBLEMS["extended_powell_singular"]
    solve = jax.jit(lambda x0: jl.least_squares(powell.residual, x0))
    for factor in (1, 10, 100):
        result = solve(factor * powell.x0)

        assert result.converged
        np.testing.assert_allclose(result.x, 0, atol=1e-8)


@pytest.mark.default_precision
def test_a_heavy_column_does_not_hide_the_slope_of_the_others_in_its_group():
    weight = 0.3

    @jax.jit
    def solve(A, b):
        return jl.minimize(lambda x: jnp.sum((A @ x - b) ** 2) / 2, jnp.zeros(4), term=jl.terms.GroupLasso(weight))

    claims = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        A = rng.normal(size=(10, 4)) / 3
        b = A @ rng.normal(size=4)
        result = solve(A * [1e6, 1, 1, 1], b)
        claims += result.converged
        # The heavy column's coefficient is all but free of the penalty. Majorisation by ridges solves for the others.
        x = np.ones(4)
        for _ in range(2000):
            x = np.linalg.solve(A.T @ A + np.diag([0, 1, 1, 1]) * weight / max(np.linalg.norm(x[1:]), 1e-12), A.T @ b)
        least = np.sum((A @ x - b) ** 2) / 2 + weight * np.linalg.norm(x[1:])

        assert not result.converged or result.value <= least * (1 + 2e-3)
    assert claims >= 10
