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

    def _to_boundary(self, x: Array, radius: Array) -> Array:
        raise NotImplementedError

    def project(self, x: Array) -> Array:
        x = as_array(x)
        radius = like(x, self.radius)
        x = jnp.where(radius > 0, x, lax.stop_gradient(x))  # onto a single point, the projection is constant
        is_inside = self._norm(x) <= radius
        on_boundary = jnp.where(radius >= 0, self._to_boundary(x, radius), jnp.nan)
        return jnp.where(is_inside, x, on_boundary)

    def _contains(self, x: Array, rtol: Any) -> Array:
        return self._norm(x) <= like(x, self.radius) * (1 + rtol)


class L1Ball(_Ball):
    """The set ``Σ|x| <= radius``.

    >>> print(jl.terms.L1Ball(2).project(jnp.array([3.0, -2.0, 0.5])))
    [ 1.5 -0.5  0. ]
    """

    def _norm(self, x: Array) -> Array:
        return jnp.sum(jnp.abs(x))

    def _to_boundary(self, x: Array, radius: Array) -> Array:
        sign = like(x, jnp.where(x < 0, -1, 1))
        return sign * Simplex(radius).project(sign * x)


class L2Ball(_Ball):
    """The set ``‖x‖₂ <= radius``.

    >>> print(jl.terms.L2Ball(1).project(jnp.array([3.0, 4.0])))
    [0.6 0.8]
    """

    def _norm(self, x: Array) -> Array:
        return norm(x)

    def _to_boundary(self, x: Array, radius: Array) -> Array:
        return radius * normalised(x)
