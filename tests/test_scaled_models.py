"""At default settings a model is the same in any units of the targets, the columns and the weights."""

import functools
import warnings

import jax
import numpy as np
import pyarrow
import pytest
import scipy.sparse
import sklearn.datasets
import sklearn.svm

import jaxopt_lite as jl
from jaxopt_lite import estimators, losses
from jaxopt_lite.kernels import RBF
from jaxopt_lite.terms import L1, NonNegative, SquaredL2
from tests.common import each

FITS = 100  # of each model, in each precision


def by_model(fit, **settings):
    return lambda X, y, weights: fit(X, y, sample_weight=weights, **settings).decision_function(X)


def by_estimator(estimator, **settings):
    def scores(X, y, weights):
        model = estimator(**settings).fit(X, y, sample_weight=weights)
        return getattr(model, "decision_function", model.predict)(X)

    return scores


def fit_one_class(X, y, **settings):
    return jl.svm.fit_one_class(X, **settings)


# From the factors on the columns, the targets and the weights, to the fit with parameters that match.
REGRESSORS = {
    "lasso": lambda x, y, w: by_model(jl.risk.fit, penalty=L1(0.1 * x * y)),
    "huber": lambda x, y, w: by_model(jl.risk.fit, loss=losses.Huber(y), penalty=SquaredL2(0.1 * x**2)),
    "svr": lambda x, y, w: by_model(jl.svm.fit_regression, C=y / w, epsilon=0.1 * y, kernel=RBF(0.3 / x**2)),
    "linear svr": lambda x, y, w: by_model(jl.svm.fit_regression, C=y / w / x**2, epsilon=0.1 * y),
    "nu svr": lambda x, y, w: by_model(jl.svm.fit_regression, C=y / w, nu=0.43, kernel=RBF(0.3 / x**2)),
    "SVR": lambda x, y, w: by_estimator(estimators.SVR, C=y / w, epsilon=0.1 * y),
    "NuSVR": lambda x, y, w: by_estimator(estimators.NuSVR, C=y / w),
    "LinearRegressor": lambda x, y, w: by_estimator(estimators.LinearRegressor),
    "lasso CV": lambda x, y, w: by_estimator(estimators.LinearRegressorCV, penalty=L1() + NonNegative(), cv=2),
    "ridge CV": lambda x, y, w: by_estimator(estimators.LinearRegressorCV, penalty=SquaredL2(), cv=2),
}
CLASSIFIERS = {
    "logistic": lambda x, y, w: by_model(jl.risk.fit, loss=losses.Logistic(), penalty=L1(0.02 * x)),
    "hinge": lambda x, y, w: by_model(jl.risk.fit, loss=losses.Hinge(), penalty=SquaredL2(0.1 * x**2)),
    "svm": lambda x, y, w: by_model(jl.svm.fit, C=1 / w / x**2),
    "nu svm": lambda x, y, w: by_model(jl.svm.fit, nu=0.43, kernel=RBF(0.3 / x**2)),
    "SVC": lambda x, y, w: by_estimator(estimators.SVC, C=1 / w),
    "NuSVC": lambda x, y, w: by_estimator(estimators.NuSVC),
    "LinearClassifier": lambda x, y, w: by_estimator(estimators.LinearClassifier, penalty=SquaredL2(0.1 * x**2)),
    "LinearClassifierCV": lambda x, y, w: by_estimator(estimators.LinearClassifierCV, cv=2),
}
DETECTORS = {
    "one class": lambda x, y, w: by_model(fit_one_class, nu=0.23, kernel=RBF(0.3 / x**2)),
    "OneClassSVM": lambda x, y, w: by_estimator(estimators.OneClassSVM),
}
MODELS = REGRESSORS | CLASSIFIERS | DETECTORS


@pytest.mark.slow(keep=["svr-float32", "lasso-float32", "logistic-float64"])
@pytest.mark.default_compiler
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", MODELS)
def test_predictions_scale_with_the_data(name, dtype):
    rng, failures = np.random.default_rng(0), 0
    for _ in range(FITS // 10):
        X, weights = rng.normal(size=(48, 3)), rng.uniform(0.5, 2, 48)
        targets = X @ [1, 0.5, 0] + rng.normal(size=48)
        targets = np.sign(targets - np.median(targets)) if name in CLASSIFIERS else targets

        def scores(x, y, w, X=X, targets=targets, weights=weights):
            y = y if name in REGRESSORS else 1.0
            with jax.enable_x64(dtype == "float64"):
                found = MODELS[name](x, y, w)((x * X).astype(dtype), (y * targets).astype(dtype), w * weights)
            return np.asarray(found) / (w if name in DETECTORS else y)

        expected = scores(1.0, 1.0, 1.0)
        for factors in 10.0 ** rng.choice([-6, 0, 6], (10, 3)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", jl.ConvergenceWarning)
                found = scores(*factors)
            failures += bool(caught)
            assert caught or abs(found - expected).max() < 0.02 * abs(expected).max(), factors

    assert failures <= FITS / 100


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_tiny_nu_leaves_no_row_outside():
    X = np.random.default_rng(0).normal(size=(200, 2))

    model = estimators.OneClassSVM(nu=1e-5).fit(X)

    reference = sklearn.svm.OneClassSVM(nu=1e-5, tol=1e-12).fit(X)
    np.testing.assert_allclose(model.decision_function(X), reference.decision_function(X), atol=0.01 * model.offset_[0])


@pytest.mark.slow
def test_a_tiny_cost_still_gives_the_right_plane():
    X = np.random.default_rng(0).normal(size=(60, 2))
    y = X[:, 0] + X[:, 1] ** 2 > 1.5

    coef = jl.svm.fit(X, y, C=1e-6).coef

    np.testing.assert_allclose(coef, sklearn.svm.SVC(C=1e-6, kernel="linear", tol=1e-14).fit(X, y).coef_[0], rtol=0.01)


@pytest.mark.slow(keep=["dense"])
@pytest.mark.default_precision
@each({"dense": np.asarray, "sparse": scipy.sparse.csr_array})
def test_an_outlier_on_its_own_side_of_the_plane_is_no_ray(hold):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    y = np.sign(X @ [1, -1, 0.5, 0] + rng.logistic(size=300))
    fit = functools.partial(jl.risk.fit, y=y, loss=losses.Logistic())

    def with_cell(size):
        return hold(np.where(np.arange(X.size).reshape(X.shape) == 0, size * y[0], X))

    expected = fit(hold(X), sample_weight=np.arange(300) > 0).coef
    for size in 1e5, 1e6, 1e12:
        np.testing.assert_allclose(fit(with_cell(size)).coef, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_fit_goes_on_in_float64_while_a_jitted_function_holds_its_labels():
    X, y = sklearn.datasets.load_breast_cancer(return_X_y=True)
    holder = jax.jit(lambda scores: scores * y)
    holder(1.0)

    assert np.mean(jl.svm.fit(X.astype(np.float32), y).predict(X) == y) > 0.95


def test_an_arrow_table_is_read_by_its_names():
    table = pyarrow.table({"a": [0.0, 1, 2, 3], "b": [1.0, 0, 0, 2]})

    model = jl.risk.fit(table, [1, 2, 4, 8])

    np.testing.assert_allclose(model.predict(table.select(["b", "a"])), [1, 2, 4, 8])


def test_a_program_takes_a_sparse_vector():
    assert jl.qp(np.eye(2), scipy.sparse.coo_array(np.array([0.0, -2])), tol=1e-9).x == pytest.approx([0, 2])


@pytest.mark.slow
def test_a_large_nu_is_libsvms_up_to_a_margin_that_is_not_unique():
    """If ``nu·n/2`` is whole, a class may have no free support vector. Its margin can then lie anywhere in a range."""
    for seed in range(100):
        rng, rows = np.random.default_rng(seed), 30 + seed % 2
        X = rng.normal(size=(rows, 3))
        scores = X[:, 0] + rng.normal(size=rows)
        y = np.where(scores > np.median(scores), 1, -1)
        ours, theirs = (library.NuSVC(nu=0.8, tol=1e-10).fit(X, y) for library in (estimators, sklearn.svm))

        found, expected = ours.decision_function(X), theirs.decision_function(X)

        line = np.polyfit(expected, found, 1) if rows == 30 else [1, 0]
        np.testing.assert_allclose(found, np.polyval(line, expected), atol=1e-5)
        alpha = np.zeros(rows)
        alpha[ours.support_] = abs(ours.dual_coef_[0])
        margins = y * found
        assert margins[alpha > 0].max() < 1 + 1e-6 and margins[alpha < alpha.max() * (1 - 1e-9)].min() > 1 - 1e-6


@pytest.mark.slow
def test_a_kernel_that_is_nearly_constant_leaves_out_the_right_rows():
    X = np.random.default_rng(0).normal(size=(120, 4)) / 1000

    scores = jl.svm.fit_one_class(X, nu=0.33, kernel=RBF()).decision_function(X)

    distances = np.sum((X - X.mean(axis=0)) ** 2, axis=1)
    assert np.mean(scores < 0) == pytest.approx(0.33, abs=0.03) and np.corrcoef(scores, distances)[0, 1] < -0.9


@pytest.mark.slow
@pytest.mark.default_precision
def test_an_outlier_among_three_classes_is_no_ray():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 4)), rng.integers(0, 3, 120)
    X[0, 0] = 1e6

    assert jl.risk.fit(X, y, loss=losses.Multinomial()).result.value == pytest.approx(1.015338, rel=1e-5)
