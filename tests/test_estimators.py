import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.svm
from sklearn import linear_model
from sklearn.datasets import load_diabetes, load_wine
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxopt_lite as jl
from jaxopt_lite.estimators import SVC, SVR, LinearClassifier, LinearRegressor, NuSVC, NuSVR, OneClassSVM
from tests.common import libsvm, needs_data

pytestmark = pytest.mark.default_precision

UNWEIGHTED = 'As in scikit-learn, gamma="scale" ignores the weights, and tol=1e-3 is coarser than this check.'
CROSS_VALIDATED = jl.estimators.LinearClassifierCV(cv=2), jl.estimators.LinearRegressorCV(cv=2)


def exceptions(estimator):
    if isinstance(estimator, LinearClassifier | LinearRegressor):
        return {}
    infeasible = {"check_class_weight_classifiers": "Its class weights make nu infeasible."}
    unweighted = {f"check_sample_weight_equivalence_on_{kind}_data": UNWEIGHTED for kind in ("dense", "sparse")}
    return unweighted | infeasible if isinstance(estimator, NuSVC) else unweighted


@pytest.mark.slow(keep=["SV[CR]*", "LinearRegressor(*", "LinearClassifier(*"])
@parametrize_with_checks(
    [SVC(), SVR(), NuSVC(), NuSVR(), OneClassSVM(), LinearClassifier(), LinearRegressor(), *CROSS_VALIDATED],
    expected_failed_checks=exceptions,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def wine(classes=3):
    X, y = load_wine(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return scale(X)[order], np.array(["red", "white", "pink"])[np.minimum(y, classes - 1)][order]


@pytest.mark.slow(keep=["binary", "balanced", "ovo"])
@pytest.mark.parametrize(
    ("classes", "settings"),
    [
        (2, {"gamma": "auto"}),
        (3, {"class_weight": "balanced"}),
        (3, {"decision_function_shape": "ovo", "class_weight": {"red": 3}}),
        (3, {"kernel": "linear", "C": 0.1}),
        (3, {"kernel": "poly", "coef0": 1}),
        (3, {"kernel": laplacian_kernel}),
    ],
    ids=["binary", "balanced", "ovo", "linear", "poly", "function"],
)
def test_svc_has_scikit_learns_attributes_and_scores(classes, settings):
    X, y = wine(classes)
    weights = np.linspace(0.5, 2, 120)
    settings = settings | {"tol": 1e-7, "break_ties": "decision_function_shape" not in settings}
    ours, theirs = (kind(**settings).fit(X[:120], y[:120], weights) for kind in (SVC, sklearn.svm.SVC))

    for name in ["support_", "n_support_", "dual_coef_", "intercept_", *["coef_"] * hasattr(theirs, "coef_")]:
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4, err_msg=name)
    np.testing.assert_array_equal(ours.support_vectors_, X[theirs.support_])
    restored = pickle.loads(pickle.dumps(ours))
    np.testing.assert_allclose(restored.decision_function(X[120:]), theirs.decision_function(X[120:]), atol=1e-5)
    np.testing.assert_array_equal(restored.predict(X[120:]), theirs.predict(X[120:]))


@pytest.mark.parametrize("hold", [np.asarray, pd.DataFrame, scipy.sparse.csr_array])
def test_svr_matches_scikit_learn(hold):
    X, y = (a[:200] for a in load_diabetes(return_X_y=True))
    ours = SVR(C=100, epsilon=5, tol=1e-6).fit(hold(X), y)
    theirs = sklearn.svm.SVR(C=100, epsilon=5, tol=1e-6).fit(X, y)

    np.testing.assert_array_equal(ours.support_, theirs.support_)
    np.testing.assert_allclose(ours.predict(hold(-X)), theirs.predict(-X), atol=1e-3)


def test_svr_with_no_support_vector_predicts_its_intercept():
    assert SVR(epsilon=5).fit([[0], [1]], [0, 2]).predict([[7]]) == pytest.approx(1)


def test_predict_follows_the_scores_where_the_votes_tie():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    new = rng.normal(size=(200, 2))
    model = SVC(C=10).fit(X, np.arange(100) % 4)

    scores = model.decision_function(new)
    assert (np.sort(scores.round())[:, -1] == np.sort(scores.round())[:, -2]).any()
    np.testing.assert_array_equal(model.predict(new), scores.argmax(axis=1))


def test_folds_and_pairs_of_other_sizes_compile_nothing(compilations):
    X, y = wine()
    SVC().fit(X, y).predict(X)
    compilations.clear()

    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": [1, 3], "svc__gamma": [0.1, 0.3]})

    assert search.fit(X[:151], y[:151]).best_score_ > 0.95
    assert not compilations


@pytest.mark.slow(keep=["float32"])
@needs_data
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pendigits(dtype):
    X, y = libsvm("pendigits", 16)
    tests, labels = libsvm("pendigits.t", 16)

    model = SVC(C=10, gamma=1).fit(dtype(X / 100), y)

    assert abs(np.sum(model.predict(tests / 100) == labels) - 3442) <= 3


@pytest.mark.parametrize(
    "settings", [{"probability": "yes"}, {"kernel": "sigmoid"}, {"gamma": -1}, {"C": 0}, {"cache_size": 0}], ids=str
)
def test_an_unsupported_parameter_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        SVC(**settings).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize("classes", [2, 3])
def test_the_default_linear_classifier_is_scikit_learns_logistic_regression(classes):
    X, y = wine(classes)
    settings = {"class_weight": {"red": 3}}
    theirs = linear_model.LogisticRegression(solver="newton-cg", tol=1e-12, **settings).fit(X, y)

    ours = pickle.loads(pickle.dumps(LinearClassifier(**settings).fit(X, y)))

    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-7)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-7)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))


@pytest.mark.slow
def test_hinge_is_one_linear_svm_against_the_rest_with_no_probabilities():
    X, y = wine()

    model = LinearClassifier(loss=jl.losses.Hinge()).fit(X, y)

    theirs = [sklearn.svm.SVC(kernel="linear", tol=1e-9).fit(X, y == label) for label in model.classes_]
    np.testing.assert_allclose(model.decision_function(X).T, [svm.decision_function(X) for svm in theirs], atol=1e-4)
    assert not hasattr(model, "predict_proba")


def test_a_search_over_penalties_finds_scikit_learns_lasso():
    X, y = load_diabetes(return_X_y=True)
    weights = [1, 0.1, 0.01]
    theirs = GridSearchCV(linear_model.Lasso(tol=1e-12, max_iter=10**5), {"alpha": weights}).fit(X, y)

    ours = GridSearchCV(LinearRegressor(), {"penalty": [jl.terms.L1(weight) for weight in weights]}).fit(X, y)

    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    np.testing.assert_allclose(ours.best_estimator_.coef_, theirs.best_estimator_.coef_, rtol=1e-6)


def test_poisson_predicts_the_mean():
    X, y = load_diabetes(return_X_y=True)
    theirs = linear_model.PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-10).fit(X, y)

    ours = LinearRegressor(loss=jl.losses.Poisson(), penalty=jl.terms.SquaredL2(0.1)).fit(X, y)

    np.testing.assert_allclose(ours.predict(X), theirs.predict(X))


def test_a_loss_of_the_wrong_kind_names_the_other_estimator():
    with pytest.raises(ValueError, match="LinearClassifier"):
        LinearRegressor(loss=jl.losses.Logistic()).fit([[0], [1]], [0, 1])
    with pytest.raises(ValueError, match="LinearRegressor"):
        LinearClassifier(loss=jl.losses.Poisson()).fit([[0], [1]], [0, 1])


@pytest.mark.slow
def test_without_scikit_learn_the_extra_is_named():
    program = "import sys; sys.modules['sklearn'] = None; import jaxopt_lite as jl; print('imported'); jl.estimators"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert "imported" in ended.stdout and "jaxopt-lite[estimators]" in ended.stderr


def test_an_outlier_and_an_offset_in_the_target_leave_float32_regression_right():
    X = np.random.default_rng(0).normal(size=(120, 5))
    y = np.sin(X[:, 0]) + 1e7 * (np.arange(120) == 0)

    found = SVR().fit(np.float32(X), y + 1e8).predict(X) - 1e8

    np.testing.assert_allclose(found, sklearn.svm.SVR(tol=1e-6).fit(X, y).predict(X), atol=3e-3)


def test_balanced_classes_count_the_sample_weights_as_in_logistic_regression():
    X, y = load_wine(return_X_y=True)
    problem = scale(X), y == 0, 1 + np.arange(len(y)) / 20

    expected = linear_model.LogisticRegression(class_weight="balanced", solver="newton-cg", tol=1e-10).fit(*problem)

    np.testing.assert_allclose(LinearClassifier(class_weight="balanced").fit(*problem).coef_, expected.coef_, atol=1e-6)


def test_a_kernel_function_must_take_matrices():
    with pytest.raises(ValueError, match="takes two matrices"):
        SVC(kernel=lambda x, z: np.sum(x * z)).fit(np.eye(4), [0, 0, 1, 1])
