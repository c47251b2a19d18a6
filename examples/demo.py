"""Fit a logistic regression and an SVM to scikit-learn's breast cancer data."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import jaxopt_lite as jl

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, 2 * y - 1, random_state=0)
X_train, X_test = map(StandardScaler().fit(X_train).transform, (X_train, X_test))


def risk(p: dict[str, Array], X: Array, y: Array, weight: Array) -> Array:
    return jnp.mean(jnp.logaddexp(0, -y * (X @ p["w"] + p["b"]))) + weight * jnp.sum(p["w"] ** 2) / 2


def logistic_regression() -> tuple[jl.Result, Array]:
    result = jl.minimize(risk, {"w": jnp.zeros(30), "b": 0.0}, args=(X_train, y_train, 0.01))
    return result, jnp.sign(X_test @ result.x["w"] + result.x["b"])


def svm() -> tuple[jl.Result, Array]:
    model = jl.svm.fit(X_train, y_train, C=10, kernel=jl.kernels.RBF(0.01))
    return model.result, model.predict(X_test)


def timed(fit: Callable[[], tuple[jl.Result, Array]]) -> tuple[float, jl.Result, Array]:
    start = time.perf_counter()
    result, predictions = jax.block_until_ready(fit())
    return time.perf_counter() - start, result, predictions


if __name__ == "__main__":
    print(f"{'model':<21}{'status':<11}{'optimality':>10}{'test accuracy':>15}{'first call':>12}{'next call':>11}")
    for name, fit in ("logistic regression", logistic_regression), ("RBF SVM", svm):
        first = timed(fit)[0]
        warm, result, predictions = timed(fit)
        status, accuracy = jl.Status(int(result.status)).name, jnp.mean(predictions == y_test)
        print(f"{name:<21}{status:<11}{result.optimality:>10.1e}{accuracy:>15.1%}{first:>10.2f} s{1e3 * warm:>8.1f} ms")
