"""Problems too large to factor, whose verdict depends on one direction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl

SIZE = 200
ALONG_THE_DIRECTION = {"square": 0, "cube": 1, "fourth power": 2, "asymptote": 3}

pytestmark = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def fun(x, rotation, centre, curvatures, weights):
    z = rotation @ (x - centre)
    t = z[0]
    return curvatures @ z[1:] ** 2 + weights @ jnp.stack([t**2, t**3, t**4, jnp.exp(-jnp.maximum(t, -50))])


def solves(shape, dtype):
    """Yield each result with its coordinate along the direction, which is an axis in every other problem."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rotation = np.linalg.qr(rng.normal(size=(SIZE, SIZE))).Q if seed % 2 else np.eye(SIZE)
        centre, start = rng.normal(size=(2, SIZE))
        start[0] = 10 ** rng.uniform(-4, 0)
        weights = 10 ** rng.uniform(-1, 1) * np.eye(4)[ALONG_THE_DIRECTION[shape]]
        args = tuple(arg.astype(dtype) for arg in (rotation, centre, rng.uniform(0.1, 1, SIZE - 1), weights))
        x0 = (centre + rotation.T @ start).astype(dtype)
        result = jl.minimize(fun, x0, args, max_steps=1100, on_failure="ignore")
        yield result, rotation[0] @ (result.x - centre)


@pytest.mark.slow(keep=["float32"])
def test_a_regular_minimum_is_claimed(dtype):
    for result, t in solves("square", dtype):
        assert result.converged
        assert abs(t) < (1e-8 if dtype is np.float64 else 1e-4)


@pytest.mark.slow(keep=["float64"])
def test_a_minimum_of_higher_order_is_mostly_claimed(dtype):
    claimed = [t for result, t in solves("fourth power", dtype) if result.converged]

    assert len(claimed) >= 9
    assert max(np.abs(claimed)) < np.finfo(dtype).eps ** 0.2


@pytest.mark.slow(keep=["*-float32"])
@pytest.mark.parametrize("shape", ["cube", "asymptote"])
def test_a_point_with_lower_values_beyond_is_not_claimed(shape, dtype):
    assert not any(result.converged for result, _ in solves(shape, dtype))


def design(dtype):
    """An intercept and 149 random columns."""
    X = np.random.default_rng(0).normal(size=(600, 150))
    X[:, 0] = 1
    return X.astype(dtype)


def logistic(w, X, y):
    return jnp.mean(jnp.logaddexp(0, (1 - 2 * y) * (X @ w)))


def squares(w, X, y):
    return jnp.sum((X @ w - y) ** 2)


@pytest.mark.slow(keep=["float64"])
def test_nearly_collinear_columns_hide_no_slope(dtype):
    for column in range(2, 8):
        X = design(dtype)
        X[:, column] = X[:, 1] + np.finfo(dtype).eps ** 0.5 * X[:, column]
        noise = np.random.default_rng(column).normal(size=600)
        y = (X.sum(axis=1) + noise).astype(dtype)
        _, least, *_ = np.linalg.lstsq(X.astype(float), y.astype(float))
        result = jl.minimize(squares, np.zeros(150, dtype), (X, y), on_failure="ignore")

        assert not result.converged or result.value == pytest.approx(least[0], rel=3e-5)


@pytest.mark.slow(keep=["float32"])
def test_a_logistic_fit_with_no_minimum_is_not_claimed(dtype):
    X = design(dtype)
    labels = np.random.default_rng(1).integers(0, 2, 600).astype(dtype)
    dummy = np.arange(600) >= 20
    with_dummy = X.copy()
    with_dummy[:, 1] = dummy

    def fit(X, y):
        return jl.minimize(logistic, np.zeros(150, dtype), (X, y), max_steps=1100, on_failure="ignore")

    assert fit(with_dummy, labels).converged
    assert not fit(with_dummy, dummy * labels).converged  # The reference category has no success.
    assert not fit(X, (X.sum(axis=1) > 0).astype(dtype)).converged  # The classes are separable.


def test_a_quadratic_trend_in_calendar_years_is_right_or_not_claimed(dtype):
    X = design(float)
    years = np.random.default_rng(1).integers(1990, 2021, 600)
    y = (X[:, 3:].sum(axis=1) + ((years - 2005) / 10) ** 2).astype(dtype)
    X[:, 1], X[:, 2] = years, years**2
    result = jl.minimize(squares, np.zeros(150, dtype), (X.astype(dtype), y), on_failure="ignore")

    assert result.converged or dtype is np.float32
    assert not result.converged or result.x[2] == pytest.approx(0.01, rel=1e-4)


@pytest.mark.slow(keep=["20-float32"])
@pytest.mark.parametrize("columns", [20, 150])
def test_full_one_hot_coding_is_claimed_unless_a_category_has_no_success(columns, dtype):
    def likelihood(w, X, y):
        return jnp.mean(jnp.logaddexp(0, X @ w) - y * (X @ w))  # whose rounding error grows with w

    def fit(X, y):
        return jl.minimize(likelihood, np.zeros(columns, dtype), (X, y), max_steps=1100, on_failure="ignore")

    for seed in (0, 1, 2, 3, 4, 11):
        rng = np.random.default_rng(seed)
        category = np.where(np.arange(600) < 20, 0, rng.integers(1, 5, 600))
        X = design(dtype)[:, :columns]
        X[:, 1:6] = np.eye(5)[category]
        labels = rng.integers(0, 2, 600).astype(dtype)

        assert fit(X, labels).converged
        assert fit(X, (category > 0) * labels).status in (jl.Status.STALLED, jl.Status.MAX_STEPS)


@pytest.mark.slow(keep=["float64"])
def test_a_difference_stencil_is_claimed_only_at_its_minimum(dtype):
    tolerance = 1e-6 if dtype == np.float64 else 1e-4
    size = 400
    hessian = 2 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1)
    solve = jax.jit(lambda y: jl.minimize(lambda x: jnp.sum(jnp.diff(jnp.pad(x, 1)) ** 2) / 2 - x @ y, 0 * y))

    for seed in range(6):
        y = (np.random.default_rng(seed).normal(size=size) + seed % 2).astype(dtype)
        expected = np.linalg.solve(hessian, y.astype(float))

        result = solve(y)

        assert result.converged
        np.testing.assert_allclose(result.x, expected, rtol=0, atol=tolerance * abs(expected).max())
