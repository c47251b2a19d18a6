"""Fits with kinks on uncentred columns. A change that is negligible beside x can flip the sign of every multiplier."""

import numpy as np
import pytest
from scipy.optimize import nnls
from sklearn.linear_model import lars_path

import jaxopt_lite as jl

# The column means run from a problem that must be claimed to one that is singular to working precision.
MEANS = {np.float32: [3, 30, 300], np.float64: [100, 1e4, 1e6]}

pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def squares(w, X, y):
    return ((X @ w - y) ** 2).mean() / 2


def problems(columns, dtype):
    for mean in MEANS[dtype]:
        for seed in range(3):
            rng = np.random.default_rng(seed)
            X = (rng.normal(size=(2 * columns + 60, columns)) + mean).astype(dtype)
            y = (X[:, :5] @ abs(rng.normal(size=5)) + rng.normal(size=len(X)) / 2).astype(dtype)
            yield mean == MEANS[dtype][0], X, y


@pytest.mark.slow(keep=["20-float32"])
@pytest.mark.parametrize("columns", [20, 150])
def test_a_nonnegative_fit_is_right_or_not_claimed(columns, dtype):
    for is_easy, X, y in problems(columns, dtype):
        start = np.zeros(columns, dtype)
        result = jl.minimize(squares, start, (X, y), term=jl.terms.NonNegative(), max_steps=1100, on_failure="ignore")
        X, y = X.astype(float), y.astype(float)
        least = squares(nnls(X, y)[0], X, y)

        assert result.converged or not is_easy
        assert not result.converged or squares(np.float64(result.x), X, y) == pytest.approx(least, rel=1e-4)


@pytest.mark.slow(keep=["150-*-float32"])
@pytest.mark.parametrize(("columns", "mean", "seed"), [(20, 100, 2), (150, 1000, 0), (150, 1000, 1)])
def test_a_descent_that_the_rounding_of_the_gradient_could_hide_is_not_claimed(columns, mean, seed, dtype):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(max(100, 2 * columns), columns)) + mean * (1 if dtype is np.float32 else 1e4)
    X = X.astype(dtype)
    y = (X[:, :5] @ abs(2 * rng.normal(size=5)) + rng.normal(size=len(X)) / 2).astype(dtype)
    start = np.zeros(columns, dtype)
    result = jl.minimize(squares, start, (X, y), term=jl.terms.NonNegative(), max_steps=1100, on_failure="ignore")
    X, y = X.astype(float), y.astype(float)
    least = squares(nnls(X, y)[0], X, y)

    assert not result.converged or squares(np.float64(result.x), X, y) == pytest.approx(least, rel=1e-3)


@pytest.mark.slow(keep=["float32"])
def test_a_fit_in_a_ball_is_right_or_not_claimed(dtype):
    for is_easy, X, y in problems(20, dtype):
        start = np.zeros(20, dtype)
        result = jl.minimize(squares, start, (X, y), term=jl.terms.L1Ball(2), max_steps=5000, on_failure="ignore")

        assert result.converged or not is_easy
        if result.converged:
            X, y = X.astype(float), y.astype(float)
            *_, path = lars_path(X, y, method="lasso")
            # The lasso's path is piecewise linear in its norm.
            truth = np.array([np.interp(2, abs(path).sum(axis=0), row) for row in path])

            assert squares(np.float64(result.x), X, y) == pytest.approx(squares(truth, X, y), rel=1e-3)


@pytest.mark.slow(keep=["float32"])
def test_a_lasso_is_right_or_not_claimed(dtype):
    def value(w, X, y):
        return squares(w, X, y) + abs(w).sum() / 16

    for is_easy, X, y in problems(20, dtype):
        start = np.zeros(20, dtype)
        result = jl.minimize(squares, start, (X, y), term=jl.terms.L1(1 / 16), max_steps=20000, on_failure="ignore")

        assert result.converged or not is_easy
        if result.converged:
            X, y = X.astype(float), y.astype(float)
            *_, path = lars_path(X, y, method="lasso", alpha_min=1 / 16)

            assert value(np.float64(result.x), X, y) <= (1 + 1e-4) * value(path[:, -1], X, y)
