import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn import linear_model
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, scale

import jaxopt_lite as jl
from jaxopt_lite.estimators import LinearClassifier, LinearClassifierCV, LinearRegressorCV
from jaxopt_lite.terms import L1
from tests.common import each

pytestmark = [pytest.mark.default_precision, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.mark.slow(keep=["frame"])
@each({"frame": pd.DataFrame, "sparse": scipy.sparse.csr_array})
def test_the_default_regressor_is_lasso_cv(hold):
    (X, y), folds = load_diabetes(return_X_y=True), KFold(4, shuffle=True, random_state=0)
    rng = np.random.default_rng(0)
    X, weights = np.hstack([X, rng.normal(0, X.std(), X.shape)]), rng.uniform(0.5, 2, len(y))
    theirs = linear_model.LassoCV(alphas=50, cv=folds, tol=1e-12, max_iter=10**5).fit(X, y, weights)

    ours = pickle.loads(pickle.dumps(LinearRegressorCV(cv=folds).fit(hold(X), y, weights)))

    assert ours.scale_ == pytest.approx(theirs.alpha_) and ours.scales_[-1] < ours.scale_ < ours.scales_[0]
    np.testing.assert_allclose(ours.scores_, -theirs.mse_path_.T / 2, rtol=1e-6)
    np.testing.assert_allclose(ours.predict(hold(X)), theirs.predict(X), rtol=1e-6)


def wine():
    X, y = load_wine(return_X_y=True)
    return scale(X), np.array(["red", "white", "pink"])[y]


@pytest.mark.slow(keep=["None"])
@pytest.mark.parametrize("scoring", [None, "accuracy"])
def test_the_default_classifier_has_the_scores_of_a_search_over_c(scoring):
    (X, y), Cs = wine(), [0.01, 1, 100]
    plain = linear_model.LogisticRegression(solver="newton-cg", tol=1e-12)
    theirs = GridSearchCV(plain, {"C": Cs}, scoring=scoring or "neg_log_loss").fit(X, y)

    ours = LinearClassifierCV(scales=[1, 0.01, 100], scoring=scoring).fit(X, y)

    np.testing.assert_allclose(ours.scores_.mean(axis=0), theirs.cv_results_["mean_test_score"], rtol=1e-6)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)


@pytest.mark.slow
def test_another_loss_with_groups_and_a_class_that_one_fold_lacks():
    (X, y), loss = wine(), jl.losses.SquaredHinge()
    groups = np.where(y == "pink", 0, np.arange(len(y)) % 3)

    ours = LinearClassifierCV(loss=loss, penalty=L1(), cv=GroupKFold(3)).fit(X, y, groups=groups)

    assert ours.scores_.shape == (3, 50) and ours.scale_ < ours.scales_[0] and ours.score(X, y) > 0.9
    np.testing.assert_allclose(
        ours.coef_, LinearClassifier(loss=loss, penalty=L1(ours.scale_)).fit(X, y).coef_, atol=1e-6
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cv": [([0, 1], [2, 3]), ([0, 1, 2], [])]}, "Fold 1 of cv is empty.*test on"),
        ({"cv": [([], [0, 1])]}, "Fold 0 of cv is empty.*train on"),
        ({"cv": []}, "cv gives no folds"),
        ({"scales": [1, -1]}, "scales"),
        ({"scales": 10}, "scales must be a list"),
        ({"penalty": None}, "needs a penalty"),
        ({"scoring": "best"}, "scoring"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(settings, message, compilations):
    with pytest.raises(ValueError, match=message):
        LinearRegressorCV(**{"cv": 2} | settings).fit([[0], [1], [2], [3]], [0, 1, 2, 4])

    assert not compilations


def sparse_signal():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 6))
    return X, X @ [2, 1, 0, 0, -1, 0] + rng.normal(size=60)


@pytest.mark.slow
def test_a_positive_lasso_on_tiny_targets_is_scikit_learns():
    X, y = sparse_signal()
    theirs = linear_model.LassoCV(alphas=50, positive=True, tol=1e-12).fit(X, 1e-5 * y)

    ours = LinearRegressorCV(penalty=L1() + jl.terms.NonNegative()).fit(X, 1e-5 * y)

    np.testing.assert_allclose(ours.coef_, theirs.coef_, rtol=1e-6)


def test_weights_of_one_score_as_none_do():
    model = LinearRegressorCV(scales=[1, 0.1], cv=2, scoring="neg_median_absolute_error")

    scores = [model.fit(*sparse_signal(), weights).scores_ for weights in (None, np.ones(60))]

    np.testing.assert_allclose(*scores, equal_nan=False)


def test_groups_are_routed_through_a_pipeline():
    (X, y), groups = sparse_signal(), np.arange(60) % 4
    model = LinearRegressorCV(scales=[1, 0.1], cv=GroupKFold(2))
    expected = model.fit(X, y, groups=groups).scores_

    with sklearn.config_context(enable_metadata_routing=True):
        found = make_pipeline(FunctionTransformer(), sklearn.clone(model)).fit(X, y, groups=groups)[-1].scores_

    np.testing.assert_array_equal(found, expected)
