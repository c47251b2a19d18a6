"""Penalties."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._core import checks
from .._core.arrays import clip, divide
from .._core.term import Term, as_array, like


class _Penalty(Term):
    """A term that is finite everywhere, and whose parameters are weights."""

    def _check(self, x: Array) -> None:
        self._check_shapes(x)

    def _enter(self, x: Array) -> Array:
        return x

    def _penalty(self, x: Array) -> Array:
        return self.value(x)


class L1(_Penalty):
    """The lasso penalty, ``Σ weight·|x|``.

    >>> print(jl.terms.L1(2).prox(jnp.array([3.0, -1.0]), step=1))
    [1. 0.]
    """

    weight: Any = 1.0

    def __post_init__(self) -> None:
        checks.assign(self, weight=checks.non_negative("L1's weight", self.weight))

    def value(self, x: Array) -> Array:
        x = as_array(x)
        return jnp.sum(like(x, self.weight) * jnp.abs(x))

    def prox(self, x: Array, step: ArrayLike) -> Array:
        x = as_array(x)
        threshold = like(x, step * self.weight)
        sign = divide(x, jnp.abs(x)) if jnp.iscomplexobj(x) else jnp.where(x < 0, -1, 1)
        # With no weight the prox is the identity, at zero too.
        return jnp.where((jnp.abs(x) <= threshold) & (threshold > 0), 0, x - sign * threshold)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        if jnp.iscomplexobj(x):
            return super()._gradient_mapping(x, gradient, step)
        return clip(x / step, gradient - self.weight, gradient + self.weight)
