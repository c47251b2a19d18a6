"""A few rows that hold most of the Hessian must not hide the coefficients that only the other rows determine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxopt_lite as jl

pytestmark = pytest.mark.default_precision


def design(rng):
    X = rng.normal(size=(60, 3))
    X[:, 2] = rng.random(60) < 0.3
    return np.float32(X)


def weighted_least_squares(X, y, weights):
    roots = np.sqrt(np.float64(weights))
    return np.linalg.lstsq(roots[:, None] * np.c_[X, np.ones(len(y))], roots * y, rcond=0)[0]


def heavy_weights(rng, ratio):
    X = design(rng)
    return X, np.float32(X @ [1, -0.5, 0.5] + rng.normal(size=60)), np.float32(np.r_[ratio, ratio, np.ones(58)])


def outlying_row(rng, ratio):
    X = design(rng)
    X[0, :2] *= ratio**0.5
    return X, np.float32(X @ [1, -0.5, 0.5] + rng.normal(size=60)), None


def coefficients(model):
    return jnp.append(model.coef, model.intercept)


@pytest.mark.parametrize(
    ("build", "penalty"), [(heavy_weights, None), (outlying_row, None), (outlying_row, jl.terms.SquaredL2(0.0))]
)
def test_a_traced_least_squares_fit_is_right_or_unclaimed(build, penalty):
    fit = jax.jit(lambda X, y, weights, init=None: jl.risk.fit(X, y, penalty=penalty, sample_weight=weights, init=init))
    rng = np.random.default_rng(0)
    for ratio in np.geomspace(1e2, 1e14, 49):
        X, y, weights = build(rng, ratio)
        model = fit(X, y, weights)

        assert model.result.converged or ratio > 1e4
        truth = weighted_least_squares(X, y, np.ones(60) if weights is None else weights)
        for found in model, fit(X, y, weights, model):
            if found.result.converged:
                np.testing.assert_allclose(coefficients(found), truth, atol=1e-2 * abs(truth).max())


def test_an_outlying_row_does_not_pass_a_ridge_fit_for_an_exact_one():
    ridge = jl.terms.SquaredL2(0.01)
    traced = jax.jit(lambda X, y: jl.risk.fit(X, y, penalty=ridge))
    rng = np.random.default_rng(0)
    for ratio in np.geomspace(1e14, 1e20, 7):
        X, y, _ = outlying_row(rng, ratio)
        rows = np.r_[np.c_[X, np.ones(60)], (60 * ridge.weight) ** 0.5 * np.eye(3, 4)]
        truth = np.linalg.lstsq(rows, np.r_[y, np.zeros(3)], rcond=0)[0]
        for model in traced(X, y), jl.risk.fit(X, y, penalty=ridge, on_failure="ignore"):
            if model.result.converged:
                np.testing.assert_allclose(coefficients(model), truth, atol=1e-2 * abs(truth).max())


@pytest.mark.parametrize("small_rows", [2, 20])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
def test_an_eager_poisson_fit_finds_a_small_mean_beside_a_huge_one(form, small_rows):
    is_large = np.arange(40) >= small_rows
    for mean in np.geomspace(1e5, 1e10, 6):
        counts = 1 + np.random.default_rng(0).poisson(np.where(is_large, mean, 3))
        model = jl.risk.fit(form(np.float32(is_large[:, None])), np.float32(counts), loss=jl.losses.Poisson())

        assert model.result.converged
        assert model.intercept == pytest.approx(np.log(counts[~is_large].mean()), abs=1e-3)


def test_collinear_columns_beside_light_rows_are_still_claimed():
    rng = np.random.default_rng(0)
    levels = np.arange(60) % 4
    X = np.float32(np.eye(4)[levels])
    y = np.float32(levels + rng.normal(size=60))
    weights = np.float32(np.r_[1e-9, np.ones(59)])
    model = jax.jit(lambda X, y, weights: jl.risk.fit(X, y, sample_weight=weights))(X, y, weights)

    assert model.result.converged
    means = np.bincount(levels, weights * y) / np.bincount(levels, weights)
    np.testing.assert_allclose(model.predict(X), means[levels], atol=1e-4)
