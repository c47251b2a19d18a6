"""Data for each loss, and the problem as cvxpy states it."""

import cvxpy as cp
import numpy as np
from sklearn import datasets
from sklearn.preprocessing import scale

from jaxopt_lite import losses, terms

LOSSES = {
    "squared": losses.Squared(),
    "huber": losses.Huber(0.5),
    "poisson": losses.Poisson(),
    "logistic": losses.Logistic(),
    "squared_hinge": losses.SquaredHinge(),
    "hinge": losses.Hinge(),
    "multinomial": losses.Multinomial(),
}


def bundled(loss):
    """One of scikit-learn's data sets that suits the loss, standardised."""
    if isinstance(loss, losses.Multinomial):
        X, y = datasets.load_wine(return_X_y=True)
    elif isinstance(loss, losses.Squared | losses.Huber | losses.Poisson):
        X, y = datasets.load_diabetes(return_X_y=True)
        y = y // 50 if isinstance(loss, losses.Poisson) else scale(y) + 3
    else:
        X, y = datasets.load_breast_cancer(return_X_y=True)
    return scale(X), y


def random(loss, seed, rows=40, features=5):
    """Columns of mixed scales and origins, labels that no plane separates, and weights with a zero."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    X[rows // 2 :, 1:] = X[: rows // 2, 1:]
    z = X[:, 0] - X[:, 1] + 2 * rng.normal(size=rows)
    ranks = np.argsort(np.argsort(z))
    if isinstance(loss, losses.Squared | losses.Huber):
        y = z
    else:
        y = ranks * {losses.Poisson: 5, losses.Multinomial: 3}.get(type(loss), 2) // rows
    X = (X + rng.normal(size=features)) * 10 ** rng.uniform(-1, 1, features)
    return X, y, rng.uniform(0.5, 2, rows) * (np.arange(rows) > 0)


def _loss(loss, z, y):
    signs = np.where(y == y.max(), 1, -1)
    return {
        losses.Squared: lambda: cp.square(z - y) / 2,
        losses.Huber: lambda: cp.huber(z - y, float(loss.delta)) / 2,
        losses.Poisson: lambda: cp.exp(z) - cp.multiply(y, z),
        losses.Logistic: lambda: cp.logistic(-cp.multiply(signs, z)),
        losses.Hinge: lambda: cp.pos(1 - cp.multiply(signs, z)),
        losses.SquaredHinge: lambda: cp.square(cp.pos(1 - cp.multiply(signs, z))),
        losses.Multinomial: lambda: cp.log_sum_exp(z, axis=1) - cp.sum(cp.multiply(np.eye(z.shape[1])[y], z), axis=1),
    }[type(loss)]()


def _penalty(term, w):
    """The term's value and its constraints, for cvxpy."""
    return {
        type(None): lambda: (0, []),
        terms.L1: lambda: (cp.sum(cp.multiply(term.weight, cp.abs(w))), []),
        terms.SquaredL2: lambda: (cp.sum(cp.multiply(term.weight, cp.square(w))) / 2, []),
        terms.ElasticNet: lambda: (term.l1 * cp.sum(cp.abs(w)) + term.l2 * cp.sum_squares(w) / 2, []),
        terms.GroupLasso: lambda: (term.weight * cp.sum(cp.norm(w, 2, axis=w.ndim - 1 or None)), []),
        terms.NuclearNorm: lambda: (term.weight * cp.normNuc(w), []),
        terms.Box: lambda: (0, [w >= term.lower, w <= term.upper]),
        terms.Simplex: lambda: (0, [w >= 0, cp.sum(w) == term.total]),
    }[type(term)]()


class Reference:
    """The objective, evaluated in float64 by cvxpy alone."""

    def __init__(self, X, y, loss, penalty, intercept=True, sample_weight=None, offset=0):
        outputs = (int(y.max()) + 1,) if isinstance(loss, losses.Multinomial) else y.shape[1:]
        weights = np.ones(len(y)) if sample_weight is None else sample_weight
        self.coef, self.intercept = cp.Variable((X.shape[1], *outputs)), cp.Variable((1, *outputs))
        scores = X @ self.coef + intercept * np.ones((len(y), 1)) @ self.intercept + offset
        cost, constraints = _penalty(penalty, self.coef)
        self.problem = cp.Problem(
            cp.Minimize(cp.sum(weights / weights.sum() @ _loss(loss, scores, y)) + cost), constraints
        )

    def at(self, coef, intercept):
        self.coef.value = np.asarray(coef, float)
        self.intercept.value = np.asarray(intercept, float).reshape(self.intercept.shape)
        return self.problem.objective.value

    def minimum(self):
        """The value at Clarabel's solution, so never below the true one."""
        self.problem.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
        return self.problem.objective.value
