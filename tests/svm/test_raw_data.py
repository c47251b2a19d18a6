"""Data that is unscaled, sparse or wide, and the memory that it may take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer
from sklearn.svm import SVC

import jaxopt_lite as jl
from jaxopt_lite.kernels import RBF, Polynomial
from tests.svm.test_working_set import violation


@pytest.mark.default_precision
def test_raw_breast_cancer_in_float32():
    X, y = load_breast_cancer(return_X_y=True)

    model = jl.svm.fit(X, y)

    w = np.float64(model.coef)
    b = float(model.intercept)
    assert w @ w / 2 + np.maximum(1 - (2 * y - 1) * (X @ w + b), 0).sum() == pytest.approx(48.88, abs=0.02)
    assert np.mean(model.predict(X) == y) > 0.95
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float32", "int32"}


def text(rows, words=400, width=10**6):
    """Return sparse rows of very unequal lengths, the same without their empty columns, and labels."""
    rng = np.random.default_rng(0)
    dense = rng.random((rows, words)) * (rng.random((rows, words)) < rng.random((rows, 1)) ** 4 / 4)
    row, word = dense.nonzero()
    X = scipy.sparse.csr_array((dense[row, word], (row, word * (width // words))), (rows, width))
    return X, dense, np.where(dense @ rng.normal(size=words) + rng.normal(size=rows) / 5 > 0, 1, -1)


@pytest.mark.slow(keep=["rbf"])
@pytest.mark.parametrize(
    ("kernel", "settings"),
    [(RBF(0.1), {"gamma": 0.1}), (Polynomial(2, 0.3, 1), {"kernel": "poly", "degree": 2, "gamma": 0.3, "coef0": 1})],
    ids=["rbf", "polynomial"],
)
def test_sparse_rows_match_libsvm(kernel, settings):
    X, dense, y = text(700)  # 5.6 GB if it were dense, which would be refused
    expected = SVC(tol=1e-8, **settings).fit(dense[:600], y[:600]).decision_function(dense[600:])

    model = jl.svm.fit(X[:600], y[:600], kernel=kernel, tol=1e-8)

    np.testing.assert_allclose(model.decision_function(X[600:]), expected, atol=1e-5)
    np.testing.assert_allclose(model.decision_function(X[600:602].toarray()), expected[:2], atol=1e-5)


@pytest.mark.slow
def test_a_sparse_fit_has_the_derivatives_of_a_dense_one():
    X, _, y = text(60, width=800)

    def gradients(X):
        def loss(gamma, new):
            return jnp.sum(jl.svm.fit(X, y, kernel=RBF(gamma)).decision_function(new))

        return jnp.append(*jax.jit(jax.grad(loss, (0, 1)))(0.1, np.full((2, 800), 0.01)))

    np.testing.assert_allclose(gradients(X), gradients(X.toarray()), atol=1e-6, equal_nan=False)


@pytest.mark.default_precision
def test_sparse_rows_with_a_large_column_keep_their_digits():
    _, dense, y = text(200)
    dense[:, 0] = 1e4 * (np.arange(200) % 2)
    dense = np.float32(dense)

    model = jl.svm.fit(scipy.sparse.csr_array(np.pad(dense, [(0, 0), (0, 2000)])), y, kernel=RBF(0.1))

    scores = np.exp(-0.1 * cdist(dense, dense, "sqeuclidean")) @ np.float64(model.dual_coef)
    assert violation(model, scores, y, 1) <= 1.01e-3


@pytest.mark.slow(keep=["dense-20"])
@pytest.mark.parametrize(("hold", "cache_mb"), [("dense", None), ("dense", 20), ("dense", 0.1), ("sparse", 20)])
def test_wide_or_sparse_rows_are_solved_with_any_cache_size(hold, cache_mb):
    X, dense, y = text(2300, words=140, width=5000)

    model = jl.svm.fit(dense if hold == "dense" else X, y, C=3, kernel=RBF(0.3), cache_mb=cache_mb)

    scores = np.exp(-0.3 * cdist(dense, dense, "sqeuclidean")) @ np.asarray(model.dual_coef)
    assert violation(model, scores, y, 3) <= 1e-3


@pytest.mark.slow
def test_the_memory_follows_cache_mb():
    def megabytes(cache_mb):
        fit = jax.jit(lambda X, y: jl.svm.fit(X, y, kernel=RBF(0.1), cache_mb=cache_mb).alpha)
        return fit.lower(np.zeros((12_000, 130)), np.zeros(12_000)).compile().memory_analysis().temp_size_in_bytes / 1e6

    assert 50 < megabytes(100) - megabytes(1) <= 100


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_nu_fit_on_raw_breast_cancer_in_float32():
    X, y = load_breast_cancer(return_X_y=True)

    model = jl.svm.fit(X, y, nu=0.1)

    margins = (2 * y - 1) * (X @ np.float64(model.coef) + float(model.intercept))
    assert np.mean(margins < 0.99) <= 0.1 <= np.mean(model.support)
    assert np.mean(margins > 0) > 0.95
