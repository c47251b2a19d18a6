"""A small block beside a large one, in a problem that is solved with no matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from jaxopt_lite.terms import L1, NonNegative

pytestmark = pytest.mark.default_precision

UNITS = [1e-2, 1e-4, 1e-6, 1e-9]
TARGET = np.array([1.0, 1.5, 1.2, 1.9])
DIFFERENCES = np.diff(np.eye(4), axis=0)
SMOOTHED = np.linalg.solve(np.eye(4) + 9 * DIFFERENCES.T @ DIFFERENCES, TARGET)


def smoothing(x, target, weight):
    return jnp.sum((x - target) ** 2) + weight * jnp.sum(jnp.diff(x) ** 2)


def large_block(x):
    return smoothing(x, np.random.default_rng(0).normal(size=x.size), 1)


def test_a_block_of_little_weight_has_its_minimum_and_its_derivative():
    def solve(target, unit):
        def fun(x):
            return unit**2 * smoothing(x[:4], target, 9) + large_block(x[4:] - target[0])

        return jl.minimize(fun, np.zeros(300), term=NonNegative()).x[:4]

    with_derivative = jax.jit(lambda unit: jax.jvp(lambda target: solve(target, unit), (TARGET,), (TARGET,)))

    for unit in UNITS:
        x, derivative = with_derivative(unit)
        np.testing.assert_allclose(x, SMOOTHED, rtol=3e-4)
        np.testing.assert_allclose(derivative, SMOOTHED, rtol=1e-3)


@pytest.mark.slow
def test_a_block_of_little_weight_has_its_minimum_beside_a_constraint():
    @jax.jit
    def solve(unit):
        return jl.minimize(
            lambda x: unit**2 * smoothing(x[:4], TARGET, 9) + large_block(x[4:]),
            np.zeros(3100),
            constraints=jl.Constraint(lambda x: jnp.sum(x[4:]), upper=-100.0),
            solver=jl.AugmentedLagrangian(),
        )

    for result in map(solve, UNITS):
        assert result.converged
        np.testing.assert_allclose(result.x[:4], SMOOTHED, rtol=3e-4)


def test_a_block_in_small_units_has_its_fixed_point_and_leaves_the_others_their_gradient():
    rng = np.random.default_rng(0)
    W = 0.7 * rng.normal(size=(300, 300)) / 300**0.5
    W[:4] = W[:, :4] = 0
    W[:4, :4] = np.diag([0.99, 0.98, 0.97, 0.95])
    b, v = rng.uniform(1, 2, (2, 300))
    b[:4] *= 1 - np.diag(W)[:4]

    def loss(b, units):
        z = jl.fixed_point(lambda x: units * (W @ (x / units) + b), np.zeros(300)).x / units
        return v @ z, z

    solve = jax.jit(jax.grad(loss, has_aux=True))

    for unit in UNITS:
        gradient, z = solve(b, np.r_[np.full(4, unit), np.ones(296)])
        np.testing.assert_allclose(z[:4], np.linalg.solve(np.eye(300) - W, b)[:4], rtol=1e-3)
        np.testing.assert_allclose(gradient, np.linalg.solve(np.eye(300) - W.T, v), rtol=1e-3, atol=2e-4)


def test_a_nonlinear_block_in_small_units_is_solved_or_not_claimed():
    def small_block(y):
        return (jnp.roll(y, 1) + y / 5 + y**3 / 10 - TARGET)[::-1]

    @jax.jit
    def solve(unit):
        def fun(x):
            return jnp.r_[
                unit * small_block(x[:4] / unit), x[4:] + jnp.tanh(jnp.roll(x[4:], 1)) / 3 - np.sin(range(1100))
            ]

        return jl.root(fun, np.zeros(1104))

    results = {unit: solve(unit) for unit in UNITS}

    assert sum(bool(result.converged) for result in results.values()) >= 2
    for unit, result in results.items():
        assert not result.converged or np.allclose(small_block(result.x[:4] / unit), 0, atol=1e-4)


def test_a_small_block_with_no_minimum_is_not_claimed_and_a_tail_that_decays_is():
    @jax.jit
    def solve(kind, weight):
        def fun(x):
            ray = (x[0] - x[1]) ** 2 - (x[0] + x[1]) / 10
            asymptote = jax.nn.softplus(-x[0]) + (x[1] - 1) ** 2
            tail = weight * jnp.sum(jnp.diff(x) ** 2) + jnp.sum(jnp.exp(x) - x) - x[7] / 2
            return jnp.array([weight * ray + large_block(x[2:]), weight * asymptote + large_block(x[2:]), tail])[kind]

        return jl.minimize(fun, np.zeros(200))

    assert not any(solve(kind, weight).converged for kind in (0, 1) for weight in UNITS)
    assert all(solve(2, weight).converged for weight in np.geomspace(0.01, 30, 12).tolist())


def test_newton_steps_do_not_cycle_across_the_kink_of_a_small_block():
    solve = jax.jit(lambda A, b, w: jl.minimize(lambda x: jnp.sum((A @ x - b) ** 2) / 2, np.zeros(8), term=L1(w)))
    expected = np.array([1, 1, 1, 0, 1, -1, 0, 2])
    rng = np.random.default_rng(0)

    for _ in range(20):
        A = np.kron(np.eye(2), np.ones((8, 4))) * rng.normal(size=(16, 8))
        A[:, 1] = A[:, 0] + A[:, 1] / 10
        A[:8] *= 1e-4
        weights = np.sum(A**2, axis=0) / 10
        subgradient = np.where(expected == 0, 0.5, np.sign(expected))
        b = A @ expected + A @ np.linalg.solve(A.T @ A, weights * subgradient)

        result = solve(A, b, weights)

        assert result.converged
        np.testing.assert_allclose(result.x, expected, atol=2e-3)
