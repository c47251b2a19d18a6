"""The nu and one-class estimators, probabilities, many classes, and scikit-learn's meta-estimators."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import sklearn.exceptions
import sklearn.svm
from sklearn import datasets
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import scale

import jaxopt_lite as jl
from jaxopt_lite.estimators import SVC, LinearClassifier, LinearRegressor, NuSVC, _probability
from tests.svm.test_raw_data import text
from tests.test_estimators import wine

pytestmark = pytest.mark.default_precision


@pytest.mark.parametrize(("name", "classes"), [("NuSVC", 2), ("NuSVC", 3), ("NuSVR", 3), ("OneClassSVM", 3)])
def test_the_attributes_and_values_are_scikit_learns(name, classes):
    X, y = wine(classes)
    weights = np.linspace(0.5, 2, 120)
    y = X[:, 0] ** 2 if name == "NuSVR" else y
    kinds = getattr(jl.estimators, name), getattr(sklearn.svm, name)
    ours, theirs = (kind(nu=0.3, tol=1e-8).fit(X[:120], y[:120], weights) for kind in kinds)

    for field in {"support_", "n_support_", "dual_coef_", "intercept_", "offset_"} & set(dir(theirs)):
        np.testing.assert_allclose(getattr(ours, field), getattr(theirs, field), atol=1e-4, err_msg=field)
    restored = pickle.loads(pickle.dumps(ours))
    for method in {"decision_function", "score_samples"} & set(dir(theirs)) or ["predict"]:
        np.testing.assert_allclose(*(getattr(model, method)(X[120:]) for model in (restored, theirs)), atol=1e-4)


@pytest.mark.parametrize("name", ["SVC", "SVR", "NuSVC", "NuSVR", "OneClassSVM"])
def test_scikit_learns_own_parameters_are_accepted(name):
    X, y = wine(2)
    theirs = getattr(sklearn.svm, name)()
    ours = getattr(jl.estimators, name)(**theirs.get_params())

    found, expected = (model.fit(X, y == "red").predict(X + 0.1) for model in (ours, theirs))

    np.testing.assert_allclose(1.0 * found, 1.0 * expected, atol=5e-3)
    assert ours.get_params() == theirs.get_params() and not hasattr(ours, "predict_proba")


def clusters(classes, rows):
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(classes), rows)
    return 2 * rng.normal(size=(classes, 8))[y] + rng.normal(size=(len(y), 8)), y


@pytest.mark.slow(keep=["unequal"])
@pytest.mark.parametrize("case", ["unequal", "sparse", "hard"])
def test_many_classes_have_libsvms_scores(case):
    X, y = clusters(20, [3] * 8 + [10] * 11 + [70] if case == "unequal" else 10)
    settings = {"tol": 1e-7, "decision_function_shape": "ovo"}
    if case == "hard":  # SMO alone cannot finish the pairs that overlap
        X = X[:, :3] * [1, 1, 30]
        settings = settings | {"kernel": "linear", "tol": 1e-5}
    held, X = text(200)[:2] if case == "sparse" else (X, X)
    settings |= {"gamma": 0.05}

    ours = SVC(**settings).fit(held, y)
    theirs = sklearn.svm.SVC(**settings).fit(X, y)

    atol = 0.1 if case == "hard" else 1e-4  # LIBSVM keeps its kernel matrix in float32
    np.testing.assert_allclose(ours.decision_function(held), theirs.decision_function(X), atol=atol, rtol=atol)


@pytest.mark.slow
def test_a_prediction_holds_no_matrix_of_support_vectors_by_pairs():
    X, y = clusters(200, 3)
    model = SVC().fit(X, y)
    model.predict(X)

    tracemalloc.start()
    right = np.mean(model.predict(X) == y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert right > 0.9 and peak < 8 * len(model.support_) * len(model.intercept_)


@pytest.mark.slow(keep=["SVC-breast_cancer", "SVC-wine"])
@pytest.mark.parametrize(
    ("name", "data"), [("SVC", "breast_cancer"), ("SVC", "wine"), ("SVC", "digits"), ("NuSVC", "wine")]
)
def test_probabilities_are_as_good_as_calibrated_ones(name, data):
    X, y = getattr(datasets, f"load_{data}")(return_X_y=True)
    X, new, y, labels = train_test_split(scale(X), y, test_size=0.4, random_state=0, stratify=y)
    calibrated = CalibratedClassifierCV(getattr(sklearn.svm, name)(), ensemble=False).fit(X, y)

    model = getattr(jl.estimators, name)(probability=True, random_state=0).fit(X, y)

    assert log_loss(labels, model.predict_proba(new)) <= 1.1 * log_loss(labels, calibrated.predict_proba(new))
    np.testing.assert_allclose(np.exp(model.predict_log_proba(new)).sum(axis=1), 1)


def test_probabilities_do_not_depend_on_the_scale_of_the_weights():
    X, y = wine()

    plain, scaled = (SVC(C=C, probability=True, random_state=0).fit(X, y, np.ones(len(y)) / C) for C in (1, 200))

    np.testing.assert_allclose(scaled.predict_proba(X), plain.predict_proba(X), atol=1e-3)


@pytest.mark.slow
def test_a_fold_with_no_margin_is_reported_and_left_out_of_the_calibration():
    X, y = (a[50:] for a in datasets.load_iris(return_X_y=True))

    with pytest.warns(jl.ConvergenceWarning, match="Raise nu"):
        model = NuSVC(nu=0.065, kernel="linear", probability=True, random_state=0).fit(X, y)

    assert log_loss(y, model.predict_proba(X)) < 0.2


def test_coupling_recovers_the_probabilities_that_the_pairs_agree_on():
    p = np.random.default_rng(0).dirichlet(np.ones(5), size=7)
    first, second = np.triu_indices(5, 1)

    np.testing.assert_allclose(_probability.coupled(p[:, first] / (p[:, first] + p[:, second]), np.ones(5, bool)), p)


def test_platts_fit_is_a_logistic_regression_on_smoothed_labels():
    rng = np.random.default_rng(0)
    labels = (rng.random(90) < 0.3).astype(int)
    scores = 5 * (1 - labels + rng.normal(size=90))
    first, second = np.bincount(labels)
    targets = np.where(labels == 0, (first + 1) / (first + 2), 1 / (second + 2))
    twice = np.tile(scores, 2)[:, None], np.repeat([1, 0], 90), np.append(targets, 1 - targets)
    expected = LogisticRegression(C=1e12, solver="newton-cg", tol=1e-12).fit(*twice)

    found = _probability.platt(scores[None], labels, np.ones(90))

    np.testing.assert_allclose(found, [-expected.coef_[0], -expected.intercept_], rtol=1e-5)


@pytest.mark.parametrize("model", [SVC(), SVC(probability=True), LinearClassifier()], ids=repr)
@pytest.mark.parametrize(("classes", "absent"), [(3, ["pink"]), (3, ["red"]), (3, ["red", "white"]), (2, ["white"])])
def test_a_class_with_no_weight_is_never_predicted(model, classes, absent):
    X, y = wine(classes)
    kept = ~np.isin(y, absent)

    predicted = model.fit(X, y, kept).predict(X)

    assert np.mean(predicted[kept] == y[kept]) > 0.95 and not np.isin(predicted, absent).any()
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(model.predict_proba(X)[:, ~np.isin(model.classes_, absent)].sum(axis=1), 1)


@pytest.mark.parametrize("model", [SVC(), LinearClassifier()], ids=repr)
def test_bagging_with_a_class_that_resamples_miss(model):
    X, y = wine(2)
    y[0] = "odd"

    assert BaggingClassifier(model, n_estimators=6, random_state=0).fit(X, y).score(X, y) > 0.95


def test_a_kernel_function_on_strings():
    words = ["aab", "aaab", "abb", "bbb", "cc", "acc"]
    y = [0, 0, 1, 1, 2, 2]
    new = ["a", "bb", "ccca"]

    def shared_letters(left, right):
        return np.array([[sum(map(b.count, a)) for b in right] for a in left])

    ours, theirs = (kind(kernel=shared_letters, tol=1e-8).fit(words, y) for kind in (SVC, sklearn.svm.SVC))

    np.testing.assert_allclose(ours.decision_function(new), theirs.decision_function(new), atol=1e-6)


@pytest.mark.parametrize("category", [jl.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning])
@pytest.mark.parametrize("model", [SVC(max_iter=0), LinearClassifier(max_iter=0)], ids=repr)
def test_a_filter_on_either_warning_catches_a_failure(model, category):
    with pytest.warns(category, match="MAX_STEPS"):
        model.fit(*wine())


def test_the_fields_of_a_penalty_or_a_kernel_are_nested_parameters():
    X, y = datasets.load_diabetes(return_X_y=True)
    weights = [1, 0.1]
    theirs = GridSearchCV(Lasso(tol=1e-12, max_iter=10**5), {"alpha": weights}).fit(X, y)

    ours = GridSearchCV(LinearRegressor(penalty=jl.terms.L1()), {"penalty__weight": weights}).fit(X, y)

    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert SVC().set_params(kernel=jl.kernels.RBF(), kernel__gamma=3).get_params()["kernel__gamma"] == 3
    with pytest.raises(ValueError, match="penalty__size"):
        ours.estimator.set_params(penalty__size=1)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"kernel": "linear"}, {"kernel": "poly", "degree": 1, "gamma": 1}], ids=str)
def test_unscaled_float32_is_fitted_as_float64_would_be(settings):
    X, y = datasets.load_breast_cancer(return_X_y=True)

    model = SVC(**settings).fit(np.float32(X), y)

    w = (model.dual_coef_ @ model.support_vectors_)[0]
    primal = w @ w / 2 + np.maximum(1 - (2 * y - 1) * model.decision_function(np.float32(X)), 0).sum()
    assert primal == pytest.approx(48.88, abs=0.02)


def test_sparse_rows_stay_sparse_and_predict_dense_ones():
    X, dense, y = text(200)

    ours = SVC(gamma=0.1, tol=1e-8).fit(X, y)
    theirs = sklearn.svm.SVC(gamma=0.1, tol=1e-8).fit(dense, y)

    assert scipy.sparse.issparse(ours.support_vectors_)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(dense), atol=1e-5)
    np.testing.assert_allclose(ours.decision_function(X[:1].toarray()), theirs.decision_function(dense[:1]), atol=1e-5)


def test_an_infeasible_nu_is_named_unless_the_classes_are_balanced():
    X, y = wine(2)

    with pytest.raises(ValueError, match=r"nu=0\.9 is infeasible"):
        NuSVC(nu=0.9).fit(X, y)
    assert NuSVC(nu=0.9, class_weight="balanced").fit(X, y).score(X, y) > 0.85
