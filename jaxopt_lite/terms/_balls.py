"""Norm balls."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._data import checks
from .._data.arrays import as_array, like, norm, normalised
from ._sets import Simplex, _Set


class _Ball(_Set):
    radius: Any = 1.0

    def __post_init__(self) -> None:
        checks.assign(self, radius=checks.size(f"{type(self).__name__}'s radius", self.radius))

    def _norm(self, x: Array) -> Array:
        raise NotImplementedError

    def _to_surface(self, x: Array, radius: Array) -> Array:
        raise NotImplementedError

    def project(self, x: Array) -> Array:
        x = as_array(x)
        radius = like(x, self.radius)
        x = jnp.where(radius > 0, x, lax.stop_gradient(x))  # a single point has no inside to move in
        return jnp.where(self._norm(x) <= radius, x, jnp.where(radius >= 0, self._to_surface(x, radius), jnp.nan))

    def _contains(self, x: Array, slack: Any) -> Array:
        return self._norm(x) <= like(x, self.radius) * (1 + slack)


class L1Ball(_Ball):
    """The set ``Σ|x| <= radius``.

    >>> print(jl.terms.L1Ball(2).project(jnp.array([3.0, -2.0, 0.5])))
    [ 1.5 -0.5  0. ]
    """

    def _norm(self, x: Array) -> Array:
        return jnp.sum(jnp.abs(x))

    def _to_surface(self, x: Array, radius: Array) -> Array:
        sign = like(x, jnp.where(x < 0, -1, 1))
        return sign * Simplex(radius).project(sign * x)


class L2Ball(_Ball):
    """The set ``‖x‖₂ <= radius``.

    >>> print(jl.terms.L2Ball(1).project(jnp.array([3.0, 4.0])))
    [0.6 0.8]
    """

    def _norm(self, x: Array) -> Array:
        return norm(x)

    def _to_surface(self, x: Array, radius: Array) -> Array:
        return radius * normalised(x)
