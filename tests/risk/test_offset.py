import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model

import jaxopt_lite as jl
from jaxopt_lite.losses import Hinge, Logistic, Multinomial, Poisson, Squared
from jaxopt_lite.terms import L1, SquaredL2
from tests.common import central_difference, each
from tests.risk.common import Reference, random

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


@pytest.mark.slow(keep=["dense-float32"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@each({"dense": np.asarray, "sparse": scipy.sparse.csr_array})
def test_log_exposures_give_scikit_learns_weighted_fit_of_the_rates(hold, dtype):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    exposure = 10 ** rng.uniform(-2, 3, 300)
    counts = rng.poisson(exposure * np.exp(X @ [0.5, -0.3, 0, 0.1] - 1))
    expected = linear_model.PoissonRegressor(alpha=0.01, solver="newton-cholesky", tol=1e-12)
    expected.fit(X, counts / exposure, exposure)

    penalty = SquaredL2(0.01 * exposure.mean())
    offset = np.log(exposure)
    model = jl.risk.fit(hold(dtype(X)), counts, loss=Poisson(), penalty=penalty, offset=offset)

    tolerance = 1e-8 if dtype is np.float64 else 1e-4
    np.testing.assert_allclose(model.coef, expected.coef_, atol=tolerance)
    np.testing.assert_allclose(model.predict(X, offset=offset), exposure * expected.predict(X), rtol=tolerance)
    np.testing.assert_allclose(model.predict(X), expected.predict(X), rtol=tolerance)


@pytest.mark.slow(keep=["hinge"])
@each(
    {
        "lasso": (Squared(), L1(0.02), {}),
        "hinge": (Hinge(), SquaredL2(0.05), {}),
        "hinge through the origin": (Hinge(), SquaredL2(0.05), {"intercept": False}),
        "multinomial": (Multinomial(), L1(0.02), {}),
        "svrg": (Logistic(), SquaredL2(0.05), {"solver": jl.SVRG()}),
    }
)
def test_the_value_is_cvxpys_and_is_certified(problem):
    loss, penalty, options = problem
    X, y, weights = random(loss, 0)
    offset = np.random.default_rng(1).normal(size=(len(y), 3) if isinstance(loss, Multinomial) else len(y))

    model = jl.risk.fit(X, y, loss=loss, penalty=penalty, sample_weight=weights, offset=offset, **options)

    reference = Reference(X, y, loss, penalty, options.get("intercept", True), weights, offset)
    assert model.result.value == pytest.approx(reference.minimum(), abs=1e-8) and 0 <= model.gap < 1e-7
    assert model.result.value == pytest.approx(reference.at(model.coef, model.intercept), abs=1e-12)


def test_a_path_of_the_squared_loss_is_that_of_the_targets_less_the_offset():
    X, y, offset = random(Squared(), 0)
    scales, coef, _ = linear_model.lasso_path(X - X.mean(0), y - offset, alphas=50, tol=1e-14, max_iter=10**5)

    models = jl.risk.path(X, y, penalty=L1(), offset=list(offset))

    np.testing.assert_allclose(models.coef, coef.T, atol=1e-7)
    assert jl.risk.lambda_max(X, y, penalty=L1(), offset=offset) == pytest.approx(scales[0])
    np.testing.assert_allclose(models.predict(X, offset=offset) - offset, models.predict(X), atol=1e-12)


@pytest.mark.slow
def test_the_derivative_in_the_offset():
    X, y, offset = random(Poisson(), 0)

    def total(t):
        return jnp.sum(jl.risk.fit(X, y, loss=Poisson(), penalty=L1(0.01), offset=t[0] * offset).coef)

    np.testing.assert_allclose(jax.grad(total)(np.ones(1)), central_difference(total, np.ones(1), 1e-4), rtol=1e-5)


def test_an_offset_that_separates_the_classes_is_not_taken_for_an_unbounded_fit():
    X, y, _ = random(Logistic(), 0)

    assert jl.risk.fit(X, y, loss=Logistic(), offset=5 * (2 * y - 1)).result.converged


@pytest.mark.parametrize("offset", [[0, 1], np.zeros((3, 2)), [0, -np.inf, 0], ["a", "b", "c"]])
def test_a_bad_offset_is_named(offset):
    X, y = [[0], [1], [2]], [0, 1, 0]
    with pytest.raises(ValueError, match="offset"):
        jl.risk.fit(X, y, offset=offset)
    with pytest.raises(ValueError, match="offset"):
        jl.risk.fit(X, y).predict(X, offset=offset)
