"""Derivatives of roots, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxopt_lite as jl
from benchmarks import systems
from jaxopt_lite.terms import Box
from tests.common import central_difference, each
from tests.roots.common import PRECISIONS, SOLVERS, layer, layer_data, layer_residual, layer_solution

THETA = np.array([0.9, 1.3])
CASES = {name: (solver, 4, None) for name, solver in SOLVERS.items()}
CASES |= {"bracket": (None, 1, Box(-1, 1)), "lapack": (jl.Newton(), 40, None), "iterative": (None, 300, None)}


def reference(theta, n):
    W, b = layer_data(0, n)
    x = layer_solution(theta[0] * W, theta[1] ** 2 * b)
    return np.array([np.sum(np.sin(x)), theta[1] * x[0] ** 2])


def outputs(theta, case, **keywords):
    """Of a solve that theta enters as an argument and through a closure."""
    solver, n, term = case
    W, b = layer_data(0, n, theta.dtype)

    def image(x, W):
        return layer(x, W, theta[1] ** 2 * b), theta[1] * x[0] ** 2

    result = jl.fixed_point(
        image, jnp.zeros(n, theta.dtype), (theta[0] * W,), solver=solver, term=term, has_aux=True, **keywords
    )
    return jnp.array([jnp.sum(jnp.sin(result.x)), result.aux])


@pytest.mark.slow(keep=["float32-anderson"])
@each(CASES)
@pytest.mark.parametrize("dtype", PRECISIONS.values(), ids=PRECISIONS)
def test_both_modes_and_second_order(case, dtype):
    def first(theta):
        value, pullback = jax.vjp(lambda theta: outputs(theta, case), theta)
        (reverse,) = pullback(jnp.ones_like(value))
        return (value, reverse), reverse

    (forward, second), reverse = jax.jit(jax.jacfwd(first, has_aux=True))(THETA.astype(dtype))

    def slopes(theta):
        return central_difference(lambda t: reference(t, case[1]), theta, 1e-4)

    tol = 2e-4 if dtype == np.float32 else 1e-6
    np.testing.assert_allclose(forward, slopes(THETA), rtol=tol, atol=tol)
    np.testing.assert_allclose(reverse, slopes(THETA).sum(0), rtol=tol, atol=tol)
    np.testing.assert_allclose(second, central_difference(slopes, THETA, 1e-4).sum(0), rtol=10 * tol, atol=10 * tol)


@pytest.mark.slow
@each(CASES, "newton", "krylov", "anderson", "bracket")
def test_unrolled_is_the_derivative_of_the_finite_run(case):
    steps = 1 if case is CASES["bracket"] else 3  # later ones bisect at rounding level, which spoils the differences

    def function(theta):
        return outputs(theta, case, tol=0, max_steps=steps, diff=jl.Unrolled()).sum()

    both = jax.jit(jax.value_and_grad(function))

    # That of NewtonKrylov is only as exact as its linear solves.
    atol = 1e-3 if case[0] == jl.NewtonKrylov() else 1e-7
    np.testing.assert_allclose(both(THETA)[1], central_difference(lambda t: both(t)[0], THETA, 1e-6), atol=atol)


@pytest.mark.slow
def test_a_trial_outside_the_domain_leaves_no_nan_in_an_unrolled_derivative():
    def square(c):  # the bounds make no bracket, and Newton's first step goes below zero
        settings = {"term": Box(-100, np.inf), "max_steps": 15, "diff": jl.Unrolled()}
        return jl.root(lambda x: jnp.sqrt(x) - c, 25.0, **settings).x

    np.testing.assert_allclose(jax.value_and_grad(square)(1.5), [2.25, 3], rtol=1e-6)


def test_implicit_gives_scipys_root_a_derivative_and_a_wrong_one_none():
    W, b = layer_data(1)
    x = scipy.optimize.root(lambda x: x - np.tanh(W @ x + b), np.zeros(6)).x
    slopes = (1 - x**2)[:, None]

    @jax.jit
    def jacobian(x, scale, tol=None):
        return jax.jacrev(lambda b: jl.implicit(layer_residual, x, (W, b, scale), tol=tol))(b)

    np.testing.assert_array_equal(jl.implicit(layer_residual, x + 1, (W, b)), x + 1)
    for scale in 1e-20, 1.0, 1e20:
        np.testing.assert_allclose(
            jacobian(x, scale), np.linalg.solve(np.eye(6) - slopes * W, slopes * np.eye(6)), atol=1e-7
        )
        assert np.isnan(jacobian(x + 1e-3, scale)).all()
    assert np.isfinite(jacobian(x + 1e-3, 1.0, 0.01)).all()
    assert np.isnan(jacobian(x + 1e-3, 1.0, 1e-5)).all()


def test_implicit_takes_a_root_that_is_zero_but_for_rounding():
    slope = jax.jit(jax.grad(lambda c, x: jl.implicit(lambda x: jnp.expm1(x) - c, x)))

    np.testing.assert_allclose([slope(0.0, x) for x in (0.0, 1e-17, -1e-12, 1e-6)], [1, 1, 1, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rotation", "gaussian", "badly_scaled", "laplacian", "contraction"])
def test_large_systems_of_any_spectrum(kind):
    n, rng = 300, np.random.default_rng(0)
    A = {
        "rotation": np.kron(np.eye(n // 2), [[0, 1], [-1, 0]]) * rng.uniform(1, 2, n),
        "gaussian": rng.normal(size=(n, n)),
        "badly_scaled": 10.0 ** rng.uniform(-6, 6, (n, 1))
        * (np.eye(n) - layer_data(0, n)[0])
        * 10.0 ** rng.uniform(-3, 3, n),
        "laplacian": 2 * np.eye(n) - 1.01 * np.eye(n, k=1) - 0.99 * np.eye(n, k=-1),
        "contraction": np.eye(n) - 0.7 * rng.normal(size=(n, n)) / n**0.5,
    }[kind]
    x, c = rng.normal(size=(2, n))

    np.testing.assert_allclose(_through_a_linear_system(A @ x, A, x, c), np.linalg.solve(A.T, c), rtol=1e-5)
    assert np.isnan(_through_a_linear_system(A @ x, A, x, c, 3)).all()


@jax.jit
@jax.grad
def _through_a_linear_system(b, A, x, c, max_steps=3000):
    return c @ jl.implicit(lambda x: A @ x - b, x, diff=jl.Implicit(max_steps=max_steps))


@pytest.mark.slow
@pytest.mark.parametrize("points", [20, 300])
def test_sinkhorn_has_the_derivative_of_what_its_free_constant_does_not_change(points):
    system = systems.sinkhorn(points, epsilon=0.1)

    def potential(scale):
        return jl.fixed_point(system.fun, system.x0, (scale[0] * system.args[0],)).x

    @jax.jit
    def derivatives(scale):
        f, pullback = jax.vjp(potential, scale)
        first, second = jnp.eye(points)[:2]
        return f[0] - f[1], jax.vmap(pullback)(jnp.stack([first - second, first]))[0]

    _, (of_difference, of_entry) = derivatives(np.ones(1))

    np.testing.assert_allclose(of_difference, central_difference(lambda s: derivatives(s)[0], [1], 1e-4), rtol=1e-5)
    assert np.isnan(of_entry)


def _by_a_loop(x):
    return jax.lax.while_loop(lambda state: state[1] < 2, lambda state: (state[0] * x, state[1] + 1), (x, 0))[0]


@jax.custom_vjp
def _by_a_callback(x):
    return jax.pure_callback(lambda x: x**3, x, x)


_by_a_callback.defvjp(
    lambda x: (_by_a_callback(x), x),
    lambda x, u: (jax.pure_callback(lambda x, u: 3 * x**2 * u, x, x, u, vmap_method="sequential"),),
)


@pytest.mark.slow
@each({"forward_only": _by_a_loop, "reverse_only": _by_a_callback})
def test_a_function_with_one_mode_gives_a_root_with_both(cube):
    def solution(c):
        return jl.root(lambda x: cube(c * x) - jnp.array([8, 27]) * x[::-1] / jnp.array([3, 2]), np.array([2.2, 2.9])).x

    forward, reverse = jax.jit(lambda c: (jax.jacfwd(solution)(c), jax.jacrev(solution)(c)))(1.0)

    np.testing.assert_allclose([forward, reverse], [[-3, -4.5]] * 2)  # x is (2, 3) times c to the power −3/2


def test_a_large_map_has_its_derivative_in_any_units():
    rng = np.random.default_rng(0)
    size = 300
    solve = jax.jit(jax.grad(lambda y, A: jl.fixed_point(lambda x: y + A @ x, np.zeros(size)).x[0]))

    for _ in range(20):
        P = rng.random((size, size)) * (rng.random((size, size)) < 0.01) + 0.01 * np.eye(size)
        P *= 0.99 / P.sum(axis=1, keepdims=True)
        units = 10 ** rng.uniform(0, 5, size)

        gradient = solve(units * rng.random(size), P * units[:, None] / units)

        np.testing.assert_allclose(gradient * units / units[0], np.linalg.inv(np.eye(size) - P)[0], atol=1e-6)


@pytest.mark.default_precision
def test_a_large_map_that_barely_contracts_has_its_derivative_in_float32():
    rng = np.random.default_rng(0)
    size = 300
    solve = jax.jit(jax.grad(lambda y, A: jl.fixed_point(lambda x: y + A @ x, np.zeros(size)).x[0]))
    errors = []

    for _ in range(40):
        P = rng.random((size, size)) * (rng.random((size, size)) < 0.01) + 0.01 * np.eye(size)
        P *= 0.997 / P.sum(axis=1, keepdims=True)
        units = 10 ** rng.uniform(0, 5, size)
        A = np.float32(P * units[:, None] / units)
        expected = np.linalg.inv(np.eye(size) - A)[0]
        errors.append(np.max(abs(solve(units * rng.random(size), A) - expected)) / np.max(expected))

    assert np.mean(np.isfinite(errors)) > 0.8
    assert np.nanmax(errors) < 2e-3
