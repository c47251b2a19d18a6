import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model

import jaxopt_lite as jl
from jaxopt_lite.losses import Hinge, Huber, Logistic, Multinomial, Squared
from jaxopt_lite.terms import L1, GroupLasso, SquaredL2
from tests.common import central_difference, each
from tests.risk.common import bundled, random


def lasso(X, y, weights):
    """Fit a weighted lasso as a plain one on rescaled columns."""
    model = linear_model.Lasso(1, tol=1e-15, max_iter=10**5).fit(X / weights, y)
    return model.coef_ / weights, model.intercept_


def logistic(X, y, weights):
    model = linear_model.LogisticRegression(C=1 / len(y), solver="newton-cholesky", tol=1e-13).fit(X / weights**0.5, y)
    return model.coef_[0] / weights**0.5, model.intercept_[0]


@pytest.mark.slow(keep=["lasso-float64"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@each({"lasso": (Squared(), L1, lasso), "logistic": (Logistic(), SquaredL2, logistic)})
def test_validation_loss_in_a_weight_for_each_feature(problem, dtype):
    loss, penalty, independent = problem
    X, y = bundled(loss)
    X = X[:, :10] * np.geomspace(0.3, 3, 10) + 1
    start = np.log(np.linspace(0.01, 0.05, 10))

    def validation(coef, intercept):
        return jnp.mean(loss(X[300:] @ coef + intercept, y[300:]))

    def ours(logs):
        return validation(*jl.risk.fit(dtype(X[:300]), y[:300], loss=loss, penalty=penalty(jnp.exp(logs))).result.x)

    expected = central_difference(lambda logs: validation(*independent(X[:300], y[:300], np.exp(logs))), start, 1e-4)
    tolerance = 1e-6 if dtype is np.float64 else 1e-3
    np.testing.assert_allclose(jax.grad(ours)(start), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.slow
@each(
    {
        "huber": lambda t: (Huber(t[3]), L1(t[4] / 20)),
        "hinge": lambda t: (Hinge(), SquaredL2(t[4] / 20)),
        "groups": lambda t: (Multinomial(), GroupLasso(t[4] / 20)),
    }
)
def test_data_weights_and_parameters_in_both_modes(problem):
    start = np.ones(5)
    X, y, weights = random(problem(start)[0], 3)

    @jax.jit
    def outputs(t):
        loss, penalty = problem(t)
        data = (X + t[0] * np.sin(X)) * t[1]
        model = jl.risk.fit(data, y, loss=loss, penalty=penalty, sample_weight=weights + (weights > 1) * t[2])
        return jnp.append(model.decision_function(X[:3]), model.result.value)

    expected = central_difference(outputs, start, 1e-5)
    for mode in jax.jacfwd, jax.jacrev:
        np.testing.assert_allclose(mode(outputs)(start), expected, atol=1e-5)


@pytest.mark.slow
def test_second_order_along_a_sparse_ridge_path():
    X, y, _ = random(Squared(), 4)
    centred = X - X.mean(axis=0)

    def ours(weight):
        return jl.risk.path(scipy.sparse.csr_array(X), y, penalty=SquaredL2(weight), scales=[2, 1]).coef

    def exact(weight):
        matrices = centred.T @ centred + len(y) * weight * np.array([2, 1])[:, None, None] * np.eye(5)
        return jnp.linalg.solve(matrices, centred.T @ y)

    np.testing.assert_allclose(jax.hessian(ours)(0.3), jax.hessian(exact)(0.3), rtol=1e-6)


@pytest.mark.slow
def test_a_failed_fit_has_no_derivative_unless_it_is_unrolled():
    X, y, _ = random(Logistic(), 5)

    def total(weight, **options):
        return jl.risk.fit(X, y, loss=Logistic(), penalty=SquaredL2(weight), max_steps=2, tol=0, **options).coef.sum()

    def unrolled(weight):
        return total(weight, solver=jl.GradientDescent(0.01), diff=jl.Unrolled())

    assert np.isnan(jax.grad(total)(0.1))
    np.testing.assert_allclose(jax.grad(unrolled)(0.1), (unrolled(0.2) - unrolled(0.0)) / 0.2, rtol=1e-8)
