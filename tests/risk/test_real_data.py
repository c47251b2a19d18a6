"""Values within 1e-8 of scikit-learn's, or of cvxpy's where scikit-learn does not get that close."""

import functools

import numpy as np
import pytest
from sklearn import linear_model
from sklearn.datasets import load_svmlight_file

import jaxopt_lite as jl
from jaxopt_lite.losses import Hinge, Logistic, Multinomial, Poisson, Squared
from jaxopt_lite.terms import L1, ElasticNet, SquaredL2
from tests.common import DATA, ON_REAL_DATA, libsvm
from tests.risk.common import Reference

pytestmark = [*ON_REAL_DATA, pytest.mark.filterwarnings("ignore:Solution may be inaccurate")]

WEIGHT = 1e-3


def newton(X):
    return "newton-cholesky" if isinstance(X, np.ndarray) else "newton-cg"


def descent(l1, l2):
    return lambda X: linear_model.ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-10, max_iter=10**5)


MODELS = {
    "ridge": (Squared(), SquaredL2(WEIGHT), lambda X: linear_model.Ridge(WEIGHT * X.shape[0], tol=1e-12)),
    "lasso": (Squared(), L1(WEIGHT), descent(WEIGHT, 0)),
    "elastic_net": (Squared(), ElasticNet(WEIGHT, WEIGHT), descent(WEIGHT, WEIGHT)),
    "logistic_l2": (
        Logistic(),
        SquaredL2(WEIGHT),
        lambda X: linear_model.LogisticRegression(C=1 / WEIGHT / X.shape[0], solver=newton(X), tol=1e-10),
    ),
    "logistic_l1": (
        Logistic(),
        L1(WEIGHT),
        lambda X: linear_model.LogisticRegression(
            C=1 / WEIGHT / X.shape[0], l1_ratio=1, solver="liblinear", intercept_scaling=1e7, tol=1e-13, random_state=0
        ),
    ),
    "poisson": (
        Poisson(),
        SquaredL2(WEIGHT),
        lambda X: linear_model.PoissonRegressor(
            alpha=WEIGHT, solver=newton(X).replace("newton-cg", "lbfgs"), tol=1e-10, max_iter=1000
        ),
    ),
    "svm": (Hinge(), SquaredL2(WEIGHT), None),
}


@functools.cache
def load(name):
    X, y = load_svmlight_file(str(DATA / f"{name}.bz2"))
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    return X if name == "reuters" else X.toarray(), 1.0 * (y > 0)


# Each model runs on the sparse set, and on one of the two dense ones.
RUNS = [(model, "reuters") for model in MODELS]
RUNS += [(model, "a9a" if model in ("lasso", "logistic_l2", "svm") else "spambase") for model in MODELS]


@pytest.mark.slow(keep=["lasso-reuters", "logistic_l2-a9a", "logistic_l1-spambase"])
@pytest.mark.parametrize(("problem", "name"), RUNS)
def test_the_value_agrees(problem, name):
    X, y = load(name)
    loss, penalty, peer = MODELS[problem]

    model = jl.risk.fit(X, y, loss=loss, penalty=penalty)

    reference = Reference(X, y, loss, penalty)
    if peer is None:
        expected = reference.minimum()
    else:
        fitted = peer(X).fit(X, y)
        expected = reference.at(fitted.coef_.ravel(), fitted.intercept_)
    assert reference.at(model.coef, model.intercept) == pytest.approx(expected, abs=1e-8)
    assert model.gap < 1e-8


@pytest.mark.slow
def test_multinomial_on_pendigits():
    X, y = libsvm("pendigits", 16)
    fitted = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, y)
    problem = {"loss": Multinomial(), "penalty": SquaredL2(1 / len(y))}

    model = jl.risk.fit(X, y, **problem)
    reference = Reference(X, y.astype(int), **problem)

    expected = reference.at(fitted.coef_.T, fitted.intercept_)
    assert reference.at(model.coef, model.intercept) == pytest.approx(expected, abs=1e-8)
