"""Hyperparameter problems, each with a reference derivative that owes nothing to the contenders."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special
from jax import Array
from sklearn.linear_model import Lasso

from benchmarks import data
from benchmarks.objectives import logistic


class Problem(NamedTuple):
    """Differentiate ``loss(x, *held_out)`` in ``log weight``, where x minimises ``fun(x, weight, *train)``.

    With ``lasso``, x minimises that plus ``weight * sum(|x|)``. ``exact(weight)`` is x, solved to rounding.
    """

    fun: Callable[..., Array]
    loss: Callable[..., Array]
    size: int
    weight: float
    train: tuple[Any, ...]
    held_out: tuple[Any, ...]
    exact: Callable[[float], np.ndarray]
    lasso: bool = False

    def reference(self, h: float = 1e-4) -> float:
        """A central difference, good to about 1e-8."""
        up, down = (self.loss(self.exact(self.weight * np.exp(step)), *self.held_out) for step in (h, -h))
        return float(up - down) / (2 * h)


def split(rows: data.Rows) -> tuple[data.Rows, data.Rows]:
    """Hold out every third row."""
    X, y = rows
    held = np.arange(len(y)) % 3 == 0
    return (X[~held], y[~held]), (X[held], y[held])


def logistic_regression(weight: float) -> Problem:
    (X, y), held_out = split(data.breast_cancer())

    def fun(w: Array, weight: Array, X: Array, y: Array) -> Array:
        return logistic(w, X, y, weight)

    def newton(weight: float) -> np.ndarray:
        w = np.zeros(X.shape[1])
        for _ in range(50):
            p = scipy.special.expit(-y * (X @ w))
            gradient = weight * w - X.T @ (y * p) / len(y)
            w -= np.linalg.solve((X.T * p * (1 - p)) @ X / len(y) + weight * np.eye(w.size), gradient)
        assert np.max(np.abs(gradient)) < 1e-14
        return w

    return Problem(fun, partial(logistic, weight=0), X.shape[1], weight, (X, y), held_out, newton)


def lasso(weight: float) -> Problem:
    (X, y), held_out = split(data.diabetes())

    def loss(w: Array, X: Array, y: Array) -> Array:
        return jnp.mean((X @ w - y) ** 2) / 2

    def fun(w: Array, weight: Array, X: Array, y: Array) -> Array:
        return loss(w, X, y)

    def coordinate_descent(weight: float) -> np.ndarray:
        return Lasso(weight, fit_intercept=False, tol=1e-14, max_iter=100_000).fit(X, y).coef_

    return Problem(fun, loss, X.shape[1], weight, (X, y), held_out, coordinate_descent, lasso=True)


def denoising(size: int, weight: float) -> Problem:
    """Smoothed total variation on a noisy signal, judged against the clean one."""
    clean = np.sin(np.arange(size) / 50)
    noisy = clean + np.random.default_rng(0).normal(scale=0.5, size=size)

    def fun(x: Array, weight: Array, noisy: Array) -> Array:
        return jnp.sum((x - noisy) ** 2) / 2 + weight * jnp.sum(jnp.sqrt(1 + jnp.diff(x) ** 2) - 1)

    def loss(x: Array, clean: Array) -> Array:
        return jnp.mean((x - clean) ** 2)

    def reweighted_least_squares(weight: float) -> np.ndarray:
        x = noisy
        for _ in range(100):
            coupling = np.pad(weight / np.sqrt(1 + np.diff(x) ** 2), 1)
            bands = [-coupling[:-1], 1 + coupling[:-1] + coupling[1:]]
            x, last = scipy.linalg.solveh_banded(bands, noisy), x
            if np.max(np.abs(x - last)) < 1e-13:
                return x
        raise RuntimeError("The reference solve did not converge.")

    return Problem(fun, loss, size, weight, (noisy,), (clean,), reweighted_least_squares)


def problems(scale: int = 1) -> dict[str, Callable[[], Problem]]:
    return {
        "logistic_breast_cancer_1e-2": partial(logistic_regression, 1e-2),
        "logistic_breast_cancer_1e-4": partial(logistic_regression, 1e-4),
        "lasso_diabetes": partial(lasso, 0.02),
        f"denoising_{100_000 * scale}": partial(denoising, 100_000 * scale, 5.0),
    }
