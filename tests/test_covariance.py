import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxopt_lite as jl
from tests.common import Quadratic, quadratic


def test_a_normal_likelihood_has_the_textbook_errors():
    sample = np.random.default_rng(0).normal(3, 2, size=50)

    def fun(p, sample):
        return jnp.sum(jnp.log(p["sigma"]) + (sample - p["mu"]) ** 2 / (2 * p["sigma"] ** 2))

    term = {"mu": None, "sigma": jl.terms.Box(1e-3)}
    result = jl.minimize(fun, {"mu": 0, "sigma": 1}, (sample,), term=term)
    errors = jl.covariance(fun, result, (sample,), term=term).standard_errors

    assert errors == pytest.approx({"mu": sample.std() / np.sqrt(50), "sigma": sample.std() / np.sqrt(100)})


def test_an_active_bound_has_zero_rows_and_no_standard_error():
    H = Quadratic.random(0, n=3).H
    args = H, H @ [1, 0, 1] - [0, 1, 0]
    term = jl.terms.NonNegative()
    found = jl.covariance(quadratic, jl.minimize(quadratic, np.ones(3), args, term=term), args, term=term)

    expected = np.zeros((3, 3))
    expected[::2, ::2] = np.linalg.inv(H[::2, ::2])
    np.testing.assert_allclose(found.matrix, expected, rtol=1e-10)
    np.testing.assert_array_equal(np.isnan(found.standard_errors), [False, True, False])


@pytest.mark.slow
def test_on_the_simplex_it_is_the_multinomial_covariance():
    counts = np.array([20, 30, 50])

    def fun(p):
        return -counts @ jnp.log(p)

    term = jl.terms.Simplex()
    matrix = jl.covariance(fun, jl.minimize(fun, np.ones(3), term=term), term=term).matrix

    np.testing.assert_allclose(matrix, (np.diag(counts / 100) - np.outer(counts, counts) / 1e4) / 100, rtol=1e-6)


@pytest.mark.parametrize("upper", [np.inf, -5.0], ids=["free", "bounded"])
def test_least_squares_is_ordinary_regression_on_the_free_columns(upper):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(20, 3)) * [1e-4, 1e4, 1], rng.normal(size=20)
    term = jl.terms.Box(upper=[np.inf, np.inf, upper])
    free = 3 if upper > 0 else 2
    result = jl.least_squares(residual, np.zeros(3), (A, b), term=term)

    matrix = jl.covariance(residual, result, (A, b), term=term).matrix

    inverse = np.linalg.inv(A[:, :free].T @ A[:, :free]) * 2 * result.value / (20 - free)
    np.testing.assert_allclose(matrix, scipy.linalg.block_diag(inverse, np.zeros((3 - free,) * 2)), rtol=1e-9)


def residual(x, A, b):
    return A @ x - b


@pytest.mark.parametrize("H", [np.ones((2, 2)), np.diag([1.0, -1.0])], ids=["singular", "saddle"])
def test_no_strict_minimum_gives_nan(H):
    args = H, np.zeros(2)
    result = jl.minimize(quadratic, np.zeros(2), args, tol=1e-8)

    with pytest.warns(RuntimeWarning, match="singular, indefinite"):
        assert np.isnan(jl.covariance(quadratic, result, args).matrix).all()


def test_collinear_columns_and_failed_solves_give_nan():
    A, b = np.array([[1.0, 2], [2, 4], [3, 6]]), np.array([1.0, 0, 2])

    for args, max_steps in ((A, b), 100), ((A + np.eye(3, 2), b), 0):
        result = jl.least_squares(residual, np.zeros(2), args, max_steps=max_steps, on_failure="ignore")
        assert result.converged == (max_steps > 0)
        with pytest.warns(RuntimeWarning, match="singular" if max_steps else "ended MAX_STEPS"):
            assert np.isnan(jl.covariance(residual, result, args).matrix).all()


def test_it_is_differentiable_under_vmap():
    def fun(x, t):
        return jnp.exp(x) - t * x

    def variance(t):
        return jl.covariance(fun, jl.minimize(fun, 0.0, (t,)), (t,)).matrix[0, 0]

    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(variance)))(jnp.array([2.0, 4.0])), [-1 / 4, -1 / 16])


def test_the_dummy_variable_trap_is_singular_with_many_rows_too():
    rng = np.random.default_rng(0)
    args = (
        np.float32(np.column_stack([np.ones(10_000), np.eye(3)[rng.integers(3, size=10_000)]])),
        rng.random(10_000, np.float32),
    )

    result = jl.least_squares(residual, np.zeros(4, np.float32), args)

    with pytest.warns(RuntimeWarning, match="singular"):
        assert np.isnan(jl.covariance(residual, result, args).matrix).all()


COUNTS = np.array([20, 30, 50])


def multinomial(p):
    return -COUNTS @ jnp.log(p)


@pytest.mark.slow(keep=["None-float64"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("tol", [None, 1e-3])
def test_under_an_equation_it_is_the_multinomial_covariance(tol, dtype):
    problem = {"constraints": [jl.Constraint(jnp.sum, 1, 1), jl.Constraint(lambda p: p, upper=0.9)]}
    result = jl.minimize(multinomial, np.ones(3, dtype) / 3, tol=tol, **problem)

    matrix = jl.covariance(multinomial, result, **problem).matrix

    np.testing.assert_allclose(matrix, (np.diag(COUNTS / 100) - np.outer(COUNTS, COUNTS) / 1e4) / 100, rtol=1e-3)
    with pytest.raises(ValueError, match="same constraints="):
        jl.covariance(multinomial, result)


@pytest.mark.slow
def test_a_curved_row_adds_its_curvature_in_any_scaling():
    """On the unit circle, −5·cos(angle) has a curvature of 5."""
    scale = np.array([1e-6, 1e5])
    disc = jl.Constraint(lambda x: jnp.sum((x / scale) ** 2), upper=1)

    def fun(x):
        return -jnp.array([3, 4]) @ (x / scale)

    matrix = jl.covariance(fun, jl.minimize(fun, np.zeros(2), constraints=disc), constraints=disc).matrix

    np.testing.assert_allclose(matrix, np.outer(*[scale * [0.8, -0.6]] * 2) / 5, rtol=1e-6)


@pytest.mark.slow
def test_least_squares_under_an_equation_and_a_bound_is_regression_on_what_is_left():
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(20, 4)), rng.normal(size=20)
    rows = jl.Constraint(lambda x, *_: x[0] - x[1] + x[3], 0, 0)
    problem = {"constraints": rows, "term": jl.terms.Box(upper=[np.inf, np.inf, np.inf, -5])}
    result = jl.least_squares(residual, np.zeros(4), (A, b), **problem)

    matrix = jl.covariance(residual, result, (A, b), **problem).matrix

    Z = np.array([[1, 0], [1, 0], [0, 1], [0, 0]])
    np.testing.assert_allclose(matrix, Z @ np.linalg.inv(Z.T @ A.T @ A @ Z) @ Z.T * 2 * result.value / 18, rtol=1e-8)


@pytest.mark.slow(keep=["0.01"])
@pytest.mark.parametrize("tol", [0.01, None])
def test_a_term_that_is_left_out_is_refused_or_gives_nan(tol):
    term = jl.terms.Simplex()
    result = jl.minimize(multinomial, np.ones(3), term=term, tol=tol)

    with pytest.raises(ValueError, match="same term="):
        jl.covariance(multinomial, result)
    assert np.isnan(jax.jit(lambda result: jl.covariance(multinomial, result).matrix)(result)).all()
    assert jl.covariance(multinomial, result, term=term).standard_errors == pytest.approx([0.04, 0.0458, 0.05], 0.01)
