"""One object of every kind that users store, and what each is asked after it is opened.

A release writes its file with ``python -m tests.stored tests/stored/format_N.pickle``.
"""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

import jaxopt_lite as jl
from jaxopt_lite import kernels, line_search, losses, mirror, terms

X = np.sin(np.arange(48.0).reshape(16, 3) ** 2)
TARGET = X @ [1.0, -2.0, 0.5] + np.cos(np.arange(16.0))
LABELS, CLASSES = (TARGET > 0).astype(int), np.arange(16) % 3
MATRIX = np.array([[0.7, -1.2], [0.4, 2.0]])

STEPPED = {
    "default": (None, None),
    "LBFGS": (jl.LBFGS(), terms.Box(-1, 2)),
    "BFGS": (jl.BFGS(), None),
    "Newton": (jl.Newton(), None),
    "NewtonCG": (jl.NewtonCG(), None),
    "LevenbergMarquardt": (jl.LevenbergMarquardt(), None),
    "GradientDescent": (jl.GradientDescent(), None),
    "fixed_step": (jl.GradientDescent(0.3), None),
    "ProximalGradient": (jl.ProximalGradient(), terms.L1(0.1)),
    "MirrorDescent": (jl.MirrorDescent(mirror.Entropy()), terms.Simplex(3)),
    "adam": (optax.adam(optax.exponential_decay(0.1, 100, 0.9)), None),
    "momentum": (optax.sgd(0.1, momentum=0.5), terms.L1(0.1)),
}


def loss(w, rows=(X, TARGET)):
    return jnp.mean((rows[0] @ w - rows[1]) ** 2)


def residual(w):
    return X @ w - TARGET


def stepper(name):
    solver, term = STEPPED[name]
    is_least_squares = isinstance(solver, jl.LevenbergMarquardt)
    return jl.Stepper(residual if is_least_squares else loss, solver=solver, term=term, least_squares=is_least_squares)


def paused(name, steps):
    return stepper(name).update(stepper(name).init(np.ones(3)), steps=steps)


def build():
    """The objects, by kind and name."""
    budget = jl.Constraint(np.sum, 1, 1)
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
        | by_class(losses.SquaredHinge(), losses.Multinomial(2), losses.SoftL1(0.5), losses.Cauchy(0.5)),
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
            "nu_svm": jl.svm.fit(X, LABELS, nu=0.4, kernel=kernels.RBF(0.5)),
            "nu_svr": jl.svm.fit_regression(X, TARGET, nu=0.4),
            "one_class": jl.svm.fit_one_class(X, kernel=kernels.RBF(0.5)),
            "NuSVC": jl.estimators.NuSVC().fit(X, CLASSES),
            "NuSVR": jl.estimators.NuSVR().fit(X, TARGET),
            "OneClassSVM": jl.estimators.OneClassSVM().fit(X),
            "LinearClassifierCV": jl.estimators.LinearClassifierCV(cv=2).fit(X, LABELS),
            "LinearRegressorCV": jl.estimators.LinearRegressorCV(cv=2).fit(X, TARGET),
        },
        "root_solver": by_class(jl.Anderson(2), jl.NewtonKrylov()),
        "constrained_solver": by_class(jl.InteriorPoint(), jl.AugmentedLagrangian(jl.BFGS())),
        "constraint": by_class(budget),
        "stepper": by_class(jl.Stepper(loss, solver=jl.LBFGS(4), tol=1e-9)),
        "state": {name: (name, paused(name, 1)) for name in STEPPED} | {"done": ("BFGS", paused("BFGS", 100))},
        "precomputed": {"svm": jl.svm.fit(X @ X.T, LABELS, kernel=kernels.Precomputed())},
        "dual": {"svm": jl.svm.dual(X, LABELS)},
        "record": by_class(solved, jl.covariance(loss, solved), jl.Implicit(1e-6, 9), jl.Unrolled(), jl.Status.STALLED)
        | {"multipliers": jl.minimize(loss, np.zeros(3), constraints={"budget": budget})},
        "error": by_class(jl.ConvergenceError("failed", failed)),
    }


def by_class(*things):
    return {type(thing).__name__: thing for thing in things}


def resumed(name, state):
    """Where the state stands, and where it leads. An optax optimiser must also take the same next steps."""
    now, later, end = (stepper(name).update(state, steps=steps) for steps in (0, 3, 10_000))
    is_optax = isinstance(STEPPED[name][0], optax.GradientTransformation)
    return now.x, now.steps, now.done, later.x if is_optax else None, stepper(name).result(end).value


TIGHT = {"tol": 1e-11}
TWO_STEPS = {"tol": 0, "max_steps": 2}
QUESTIONS = {
    "solver": lambda solver: jl.least_squares(residual, np.ones(3), solver=solver, **TWO_STEPS).x,
    "mirror": lambda solver: jl.minimize(loss, np.ones(3), solver=solver, term=terms.NonNegative(), **TWO_STEPS).x,
    "stochastic": lambda solver: (
        jl.minimize_stochastic(loss, np.ones(3), (X, TARGET), key=jax.random.key(0), solver=solver, max_epochs=2).x
    ),
    "root_solver": lambda solver: jl.fixed_point(jnp.cos, np.ones(2), solver=solver, **TIGHT).x,
    "constrained_solver": lambda solver: jl.qp(np.eye(2), [1, 2], [[1, 1]], 1, 1, solver=solver, **TIGHT).x,
    "constraint": lambda constraint: jl.minimize(loss, np.zeros(3), constraints=constraint, **TIGHT).x,
    "stepper": lambda stepper: stepper.update(stepper.init(np.ones(3)), steps=2).x,
    "state": lambda stored: resumed(*stored),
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
