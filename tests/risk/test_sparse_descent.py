"""Coordinate descent on sparse columns, and the conjugate gradients that take over from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model

import jaxopt_lite as jl
from jaxopt_lite._core.problem import Point
from jaxopt_lite._jax.module import updated
from jaxopt_lite.losses import Logistic, Squared
from jaxopt_lite.risk._bounded_l1 import BoundedL1
from jaxopt_lite.risk._design import SparseColumns
from jaxopt_lite.risk._sparse_descent import descend_on_columns
from jaxopt_lite.terms import L1, Box, ElasticNet
from tests.common import central_difference, each
from tests.risk.common import Reference

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


def words(seed, rows=30, features=90):
    """Sparse data with an empty column, a repeated one, and two full ones that are nearly the same."""
    rng = np.random.default_rng(seed)
    X = rng.random((rows, features)) * (rng.permutation(rows * features).reshape(rows, -1) % 8 == 0)
    X[:, 0] = 0
    X[:, 1] = X[:, 2]
    X[:, 3:5] = 5 + rng.normal(size=(rows, 1)) + 0.01 * rng.normal(size=(rows, 2))
    z = X[:, :10] @ rng.normal(size=10) + rng.normal(size=rows) / 3
    return X, z, rng.uniform(0.5, 2, rows) * (np.arange(rows) > 0)


@pytest.mark.slow(keep=["logistic"])
@each(
    {
        "logistic": lambda weight: (Logistic(), L1(weight)),
        "more variables than there is room for": lambda weight: (Squared(), ElasticNet(weight / 100, weight)),
        "bounds": lambda weight: (Squared(), Box(-weight, 10 * weight)),
    }
)
@given(seed=st.integers(0, 10**6), strength=st.floats(-3, -1))
def test_the_value_is_cvxpys(make, seed, strength):
    X, z, weights = words(seed)
    loss, penalty = make(10**strength)
    y = z > np.median(z) if isinstance(loss, Logistic) else z

    model = jl.risk.fit(scipy.sparse.csr_array(X), y, loss=loss, penalty=penalty, sample_weight=weights)

    reference = Reference(X, 1.0 * y, loss, penalty, sample_weight=weights)
    assert reference.at(model.coef, model.intercept) == pytest.approx(reference.minimum(), abs=1e-8)


@pytest.mark.skipif(jax.device_count() > 1, reason="needs a single device")
def test_sweeps_alone_solve_a_shifted_ridge_regression_if_they_have_room():
    X, _, curvatures = words(0, features=20)
    rng = np.random.default_rng(0)
    shift = X.mean(axis=0)
    gradient = rng.normal(size=20)
    ones = np.ones(20)

    def descend(rows):
        design = updated(SparseColumns.of(scipy.sparse.csr_array(X[:rows])), shift=shift)
        no_penalty = BoundedL1(0 * ones, -np.inf * ones, np.inf * ones)
        start = Point.of(ones, 0.0, gradient)
        return descend_on_columns(design, curvatures[:rows], ones, 0.1, no_penalty, start, jnp.float64(1e-9))

    (x, is_found), (_, is_found_without_room) = jax.jit(lambda: (descend(30), descend(9)))()

    hessian = (X - shift).T * curvatures @ (X - shift)
    np.testing.assert_allclose(x, 1 - np.linalg.solve(hessian + np.diag(1 + 0.1 * hessian.diagonal()), gradient))
    assert is_found and not is_found_without_room


@pytest.mark.default_precision
def test_a_full_column_far_from_zero_in_float32():
    rng = np.random.default_rng(0)
    X = np.float32(rng.normal(size=(200, 3)) + np.array([1e5, 0, 0]))
    y = (X - X.mean(axis=0)) @ [1, 2, 3] + rng.normal(size=200) / 10

    model = jl.risk.fit(scipy.sparse.csr_array(X), y, penalty=Box(0, None))

    np.testing.assert_allclose(model.coef, linear_model.LinearRegression().fit(np.float64(X), y).coef_, rtol=1e-4)


@pytest.mark.slow(keep=["sparse"])
@each({"sparse": scipy.sparse.csr_array, "wide": np.asarray})
def test_a_batch_of_derivatives_in_the_penalty(hold):
    X, y, _ = words(0, features=600)
    weights = np.array([0.03, 0.01])

    def ours(weight):
        return jnp.sum(jl.risk.fit(hold(X), y, penalty=L1(weight)).predict(X[:3]))

    def theirs(weights):
        models = (linear_model.Lasso(weight, tol=1e-14, max_iter=10**6).fit(X, y) for weight in weights)
        return sum(model.predict(X[:3]).sum() for model in models)

    np.testing.assert_allclose(jax.vmap(jax.grad(ours))(weights), central_difference(theirs, weights, 1e-7), rtol=1e-5)
