"""Problems and references that several test files use."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

import jaxopt_lite as jl
from benchmarks.data import DEFAULT_FOLDER as DATA

ON_REAL_DATA = [
    pytest.mark.skipif(not DATA.is_dir(), reason="the folder ../shared/data is absent"),
    pytest.mark.default_compiler,
]


def needs_data(test):
    return functools.reduce(lambda test, mark: mark(test), ON_REAL_DATA, test)


SOLVERS = {
    "wolfe": jl.GradientDescent(),
    "backtracking": jl.GradientDescent(jl.line_search.Backtracking()),
    "exact": jl.GradientDescent(jl.line_search.Exact()),
    "proximal": jl.ProximalGradient(),
    "lbfgs": jl.LBFGS(),
    "bfgs": jl.BFGS(),
    "newton": jl.Newton(),
    "newton_cg": jl.NewtonCG(),
    "mirror": jl.MirrorDescent(jl.mirror.Euclidean()),
}


def each(table, *names):
    """Parametrise a test's first argument over a table, or over the named part of it."""

    def decorate(test):
        chosen = names or list(table)
        return pytest.mark.parametrize(test.__code__.co_varnames[0], [table[n] for n in chosen], ids=chosen)(test)

    return decorate


def libsvm(name, features):
    X, y = load_svmlight_file(str(DATA / f"{name}.bz2"), n_features=features, zero_based=False)
    return X.toarray(), y


def quadratic(x, H, b):
    return x @ H @ x / 2 - b @ x


class Quadratic(NamedTuple):
    H: np.ndarray
    b: np.ndarray

    @staticmethod
    def random(seed, n=6, condition=30.0):
        """Its eigenvalues run from 1/condition to 1."""
        rng = np.random.default_rng(seed)
        basis = np.linalg.qr(rng.normal(size=(n, n)))[0]
        return Quadratic(basis * np.geomspace(1 / condition, 1, n) @ basis.T, rng.normal(size=n))

    @property
    def solution(self):
        return np.linalg.solve(self.H, self.b)

    @property
    def minimum(self):
        return -self.b @ self.solution / 2


def softplus_sum(x, A, b):
    """Smooth, strongly convex and not quadratic."""
    return jnp.sum(jnp.logaddexp(0, A @ x - b)) + jnp.sum(x**2) / 10


def softplus_data(seed, n=5):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(3 * n, n)), rng.normal(size=3 * n)


def central_difference(function, theta, h):
    """The Jacobian in a vector ``theta``, with that as its last axis."""
    theta = np.asarray(theta, float)
    columns = [np.asarray(function(theta + e)) - np.asarray(function(theta - e)) for e in h * np.eye(theta.size)]
    return np.stack(columns, -1) / (2 * h)
