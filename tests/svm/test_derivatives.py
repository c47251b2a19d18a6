import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

import jaxopt_lite as jl
from benchmarks import bilevel, data
from tests.common import central_difference
from tests.svm.test_fit import blobs


def exact_scores(X, y, new, C, gamma):
    """LIBSVM finds the free support vectors. Its cache is float32, so solve their KKT equations again in float64."""
    svc = SVC(C=C, gamma=gamma, tol=1e-9).fit(X, y)
    rows = X[svc.support_]
    labels = y[svc.support_]
    coef = svc.dual_coef_[0].copy()
    K = rbf_kernel(rows, gamma=gamma)
    free = np.abs(coef) < C * (1 - 1e-9)
    intercept = svc.intercept_[0]
    if free.any():
        system = np.pad(K[np.ix_(free, free)], (0, 1), constant_values=1)
        system[-1, -1] = 0
        right = np.append(labels[free] - K[np.ix_(free, ~free)] @ coef[~free], -coef[~free].sum())
        *coef[free], intercept = np.linalg.lstsq(system, right, rcond=1e-13)[0]
    return rbf_kernel(new, rows, gamma=gamma) @ coef + intercept


@pytest.mark.slow(keep=["duplicated"])
@pytest.mark.parametrize("repeated", [0, 150], ids=["distinct", "duplicated"])
def test_validation_loss_in_c_and_gamma_at_default_settings(repeated):
    (X, y), (new, labels) = bilevel.split(data.breast_cancer())
    X = np.concatenate([X, X[:repeated]])
    y = np.concatenate([y, y[:repeated]])

    def loss(scores):
        return jnp.mean(jnp.logaddexp(0, -labels * scores))

    @jax.jit
    @jax.grad
    def gradient(logs):
        C, gamma = jnp.exp(logs)
        return loss(jl.svm.fit(X, y, C=C, kernel=jl.kernels.RBF(gamma)).decision_function(new))

    for logs in np.log(list(itertools.product([0.1, 1, 10, 100, 1000], [0.001, 0.003, 0.01, 0.1]))):
        expected = central_difference(lambda t: loss(exact_scores(X, y, new, *np.exp(t))), logs, 1e-5)
        assert np.linalg.norm(gradient(logs) - expected) <= 1e-3 * np.linalg.norm(expected), np.exp(logs)


@pytest.mark.slow
@pytest.mark.parametrize(("C", "apart"), [(0.5, 1.0), (math.inf, 3.5)], ids=["soft", "hard"])
def test_every_output_in_the_data_and_the_weights(C, apart):
    X, y = blobs(apart=apart)
    ramp = np.linspace(-1, 1, 40)

    def outputs(theta):
        model = jl.svm.fit(X + theta[0] * ramp[:, None] ** 2, y, C=C, sample_weight=1 + theta[1] * ramp, tol=1e-11)
        return jnp.hstack([model.alpha, model.coef, model.intercept, model.dual_value])

    theta = np.array([0.1, 0.2])
    np.testing.assert_allclose(jax.jacfwd(outputs)(theta), central_difference(outputs, theta, 1e-5), atol=1e-5)


@pytest.mark.slow
def test_a_member_with_one_class_can_be_masked_out():
    X, y = blobs()

    @jax.jit
    @jax.grad
    def gradient(gamma, labels):
        models = jax.vmap(lambda y: jl.svm.fit(X, y, kernel=jl.kernels.RBF(gamma)))(labels)
        return jnp.sum(jnp.where(models.result.converged, models.dual_value, 0))

    assert float(gradient(0.3, np.stack([y, 0 * y]))) == pytest.approx(float(gradient(0.3, np.stack([y, y]))) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, jl.ProjectedGradient()], ids=["default", "named"])
def test_the_derivatives_at_an_epsilon_of_zero_are_the_one_sided_ones(solver):
    X, _ = blobs()
    y = np.sin(3 * X[:, 0]) + np.arange(len(X)) % 2

    @jax.jit
    def outputs(theta):
        epsilon, C, gamma = theta
        model = jl.svm.fit_regression(
            X, y, epsilon=epsilon, C=C, kernel=jl.kernels.RBF(gamma), solver=solver, tol=1e-11
        )
        return jnp.append(model.predict(-X[:3]), model.dual_value)

    theta = np.array([0, 3, 0.3])
    expected = np.transpose([(outputs(theta + step) - outputs(theta)) / 1e-6 for step in 1e-6 * np.eye(3)])
    np.testing.assert_allclose(jax.jit(jax.jacrev(outputs))(theta), expected, rtol=1e-4, atol=1e-4)
