"""Objectives that more than one suite uses."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def rosenbrock_start(n: int) -> np.ndarray:
    return np.tile([-1.2, 1.0], n // 2)


def chained_rosenbrock(x: Array) -> Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rosenbrock_pairs(x: Array) -> Array:
    a, b = x.reshape(-1, 2).T
    return jnp.sum(100 * (b - a**2) ** 2 + (1 - a) ** 2)


def beale(x: Array) -> Array:
    a, b = x
    return (1.5 - a + a * b) ** 2 + (2.25 - a + a * b**2) ** 2 + (2.625 - a + a * b**3) ** 2


def logistic(w: Array, X: Array, y: Array, weight: ArrayLike) -> Array:
    """The mean logistic loss for labels ±1, plus ``½ weight ‖w‖²``."""
    return jnp.mean(jnp.logaddexp(0, -y * (X @ w))) + weight * jnp.sum(w**2) / 2
