"""One object of every kind that users store, and what each is asked after it is opened.

A release writes its file with ``python -m tests.stored.cases tests/stored/format_N.pickle``.
"""

import operator
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxopt_lite as jl
from jaxopt_lite import kernels, line_search, losses, mirror, terms

X = np.sin(np.arange(48.0).reshape(16, 3) ** 2)
TARGET = X @ [1.0, -2.0, 0.5] + np.cos(np.arange(16.0))
LABELS, CLASSES = (TARGET > 0).astype(int), np.arange(16) % 3
MATRIX = np.array([[0.7, -1.2], [0.4, 2.0]])


def loss(w, rows=(X, TARGET)):
    return jnp.mean((rows[0] @ w - rows[1]) ** 2)


def residual(w):
    return X @ w - TARGET


def build():
    """The objects, by kind and name."""
    solved = jl.minimize(loss, np.zeros(3), max_steps=9, history=jnp.sum)
    failed = jl.minimize(loss, np.zeros(3), solver=jl.LBFGS(), max_steps=1, on_failure="ignore")
    rules = line_search.Wolfe(c2=0.5), line_search.Backtracking(), line_search.Exact()
    maps = mirror.Euclidean(), mirror.Entropy(), mirror.Burg(), mirror.PNorm(1.5)
    return {
        "solver": by_class(jl.LBFGS(4), jl.BFGS(), jl.Newton(), jl.NewtonCG(), jl.LevenbergMarquardt())
        | by_class(jl.ProximalGradient(0.01), jl.GradientDescent(0.01))
        | {name: jl.GradientDescent(rule) for name, rule in by_class(*rules).items()},
        "mirror": {name: jl.MirrorDescent(each, step=0.01) for name, each in by_class(*maps).items()},
        "stochastic": by_class(jl.SGD(0.05, momentum=0.5, average=True), jl.SVRG(0.05)),
        "term": by_class(terms.L1(0.5), terms.SquaredL2(2), terms.ElasticNet(0.5, 2), terms.GroupLasso(0.5, axis=0))
        | by_class(terms.NuclearNorm(0.5), terms.Box(-1, [0.5, 1]), terms.NonNegative(), terms.Simplex(2, axis=1))
        | by_class(terms.L1Ball(2), terms.L2Ball(2), terms.Affine([1, 2, 3, 4], 1), terms.BoxHyperplane(0, 1, 1, 2)),
        "loss": by_class(losses.Squared(), losses.Huber(0.5), losses.Poisson(), losses.Logistic(), losses.Hinge())
        | by_class(losses.SquaredHinge(), losses.Multinomial(2)),
        "model": {
            "svm_linear": jl.svm.fit(X, LABELS),
            "svm_sparse": jl.svm.fit(scipy.sparse.csr_array(X), LABELS),
            "svm_rbf": jl.svm.fit(X, LABELS, kernel=kernels.RBF(0.5), max_steps=9, history=True),
            "svm_function": jl.svm.fit(X, LABELS, kernel=operator.matmul),
            "svr_polynomial": jl.svm.fit_regression(X, TARGET, kernel=kernels.Polynomial(2, 0.5, 1)),
            "lasso_path": jl.risk.path(X, TARGET, penalty=terms.L1(), scales=[0.5, 0.1]),
            "logistic": jl.risk.fit(X, LABELS, loss=losses.Logistic(), penalty=terms.SquaredL2(0.1)),
            "hinge": jl.risk.fit(X, LABELS, loss=losses.Hinge(), penalty=terms.SquaredL2(0.1)),
            "poisson": jl.risk.fit(X, CLASSES, loss=losses.Poisson()),
            "multinomial": jl.risk.fit(X, CLASSES, loss=losses.Multinomial(), penalty=terms.SquaredL2(0.1)),
            "SVC": jl.estimators.SVC().fit(X, CLASSES),
            "SVR": jl.estimators.SVR().fit(X, TARGET),
            "LinearClassifier": jl.estimators.LinearClassifier().fit(X, CLASSES),
            "LinearRegressor": jl.estimators.LinearRegressor(penalty=terms.L1(0.1)).fit(X, TARGET),
        },
        "precomputed": {"svm": jl.svm.fit(X @ X.T, LABELS, kernel=kernels.Precomputed())},
        "dual": {"svm": jl.svm.dual(X, LABELS)},
        "record": by_class(solved, jl.covariance(loss, solved), jl.Implicit(1e-6, 9), jl.Unrolled(), jl.Status.STALLED),
        "error": by_class(jl.ConvergenceError("failed", failed)),
    }


def by_class(*things):
    return {type(thing).__name__: thing for thing in things}


TWO_STEPS = {"tol": 0, "max_steps": 2}
QUESTIONS = {
    "solver": lambda solver: jl.least_squares(residual, np.ones(3), solver=solver, **TWO_STEPS).x,
    "mirror": lambda solver: jl.minimize(loss, np.ones(3), solver=solver, term=terms.NonNegative(), **TWO_STEPS).x,
    "stochastic": lambda solver: (
        jl.minimize_stochastic(loss, np.ones(3), (X, TARGET), key=jax.random.key(0), solver=solver, max_epochs=2).x
    ),
    "term": lambda term: term.prox(MATRIX, 0.5),
    "loss": lambda loss: loss(MATRIX, np.array([0, 1])),
    "model": lambda model: (model.predict(-X), getattr(model, "decision_function", model.predict)(-X)),
    "precomputed": lambda model: model.decision_function(-X @ X.T),
    "dual": lambda dual: (dual[0](LABELS / 2), dual[2].project(TARGET)),
    "record": lambda record: record,
    "error": lambda error: error.result,
}


def answer(kind, thing):
    return [np.array(leaf) for leaf in jax.tree.leaves(QUESTIONS[kind](thing))]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    # Each object is pickled by itself, so that one that fails to open hides no other.
    stored = {
        (kind, name): (pickle.dumps(thing), answer(kind, thing))
        for kind, things in build().items()
        for name, thing in things.items()
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored))
