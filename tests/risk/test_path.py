import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model

import jaxopt_lite as jl
from jaxopt_lite.losses import Logistic, Multinomial, Squared
from jaxopt_lite.terms import L1, ElasticNet, GroupLasso, SquaredL2
from tests.common import each
from tests.risk.common import bundled


@pytest.mark.slow(keep=["dense"])
@each({"dense": np.asarray, "sparse": scipy.sparse.csr_array})
def test_the_lasso_path_is_scikit_learns(hold):
    X, y = bundled(Squared())
    scales, coef, _ = linear_model.lasso_path(X, y - y.mean(), alphas=50, tol=1e-14, max_iter=10**5)

    models = jl.risk.path(hold(X + 1), y, loss=Squared(), penalty=L1())

    np.testing.assert_allclose(models.scales, scales)
    np.testing.assert_allclose(models.coef, coef.T, atol=1e-7)
    np.testing.assert_allclose(models.predict(X + 1), (X @ coef).T + y.mean(), atol=1e-7)
    assert not models.coef[0].any() and models.gap.max() < 1e-8


def test_a_lasso_path_takes_no_step_between_its_kinks():
    X, y = bundled(Squared())

    models = jl.risk.path(X, y, penalty=L1(), tol=1e-7)

    is_straight = (np.diff(np.sign(models.coef), axis=0) == 0).all(axis=1)
    assert np.median(models.result.steps[2:][is_straight[1:] & is_straight[:-1]]) == 0


@pytest.mark.slow
@each(
    {
        "logistic": (Logistic(), ElasticNet(2.0, 1.0)),
        "groups": (Multinomial(), GroupLasso()),
        "one feature free": (Squared(), L1(np.arange(10.0))),
    }
)
def test_lambda_max_is_the_least_scale_that_zeroes(problem):
    loss, penalty = problem
    X, y = bundled(loss)
    options = {"loss": loss, "penalty": penalty}

    scale = jl.risk.lambda_max(X, y, **options)

    at, below = jl.risk.path(X, y, scales=[scale, 0.999 * scale], **options).coef[:, 1:]
    assert not at.any() and below.any()


@pytest.mark.slow
def test_a_budget_that_was_asked_for_hides_no_other_failure():
    X, y = [[-1], [1]], [0, 1]
    keywords = {"loss": jl.losses.Logistic(), "tol": 0, "max_steps": 2}

    with pytest.warns(jl.ConvergenceWarning, match="UNBOUNDED"):
        models = jl.risk.path(X, y, penalty=jl.terms.SquaredL2(), scales=[0.01, 0], **keywords)

    assert models.result.status.tolist() == [jl.Status.MAX_STEPS, jl.Status.UNBOUNDED]


def test_a_ridge_path_is_the_closed_form_and_compiles_once(compilations):
    X, y = bundled(Squared())
    jl.risk.path(X, y, penalty=SquaredL2(), scales=[3, 2, 0])
    compilations.clear()

    models = jl.risk.path(X, y, penalty=SquaredL2(2), scales=[0.01, 1, 0])

    assert not compilations
    expected = [np.linalg.solve(X.T @ X + weight * len(y) * np.eye(10), X.T @ y) for weight in (0.02, 2, 0)]
    np.testing.assert_allclose(models.coef, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"penalty": SquaredL2()}, "Pass scales"), ({"scales": [1, -1]}, "scales"), ({"scales": []}, "list of scales")],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jl.risk.path([[0], [1]], [0, 1], **{"penalty": L1()} | options)
