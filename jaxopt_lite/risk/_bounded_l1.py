"""The nonsmooth part of a separable penalty, as the inner solvers see it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import or_one

_ZERO_ROUNDINGS = 32  # a variable leaves zero only if |gradient| > l1·(1 + this·eps), so that rounding cannot move it


class BoundedL1(NamedTuple):
    """``Σ l1·|x|`` subject to ``lower <= x <= upper``. Its kinks are at the bounds, and at zero where ``l1 > 0``."""

    l1: Array
    lower: Array
    upper: Array

    def _one_sided_derivatives(self, x: Array, gradient: Array) -> tuple[Array, Array]:
        """The right and left derivatives of the objective whose smooth part has this gradient."""
        right = gradient + jnp.where(x < 0, -self.l1, self.l1)
        left = gradient + jnp.where(x > 0, self.l1, -self.l1)
        return right, left

    def residual(self, x: Array, gradient: Array) -> Array:
        """The subgradient of least norm."""
        right, left = self._one_sided_derivatives(x, gradient)
        rounding = _ZERO_ROUNDINGS * jnp.finfo(x.dtype).eps * self.l1 * (x == 0)
        should_rise = (right < -rounding) & (x < self.upper)
        should_fall = (left > rounding) & (x > self.lower)
        return jnp.where(should_rise, right, jnp.where(should_fall, left, 0))

    def is_free(self, x: Array) -> Array:
        """A mask of the variables that are not at a kink."""
        return ((x != 0) | (self.l1 == 0)) & (self.lower < x) & (x < self.upper)

    def slack(self, x: Array, gradient: Array) -> Array:
        """The least feasible directional derivative of each variable, over ``l1``. At a kink, it is optimal if >= 0."""
        right, left = self._one_sided_derivatives(x, gradient)
        upward = jnp.where(x < self.upper, right, jnp.inf)
        downward = jnp.where(x > self.lower, -left, jnp.inf)
        return jnp.minimum(upward, downward) / or_one(self.l1)

    def linear_piece(self, x: Array, residual: Array) -> tuple[Array, Array]:
        """The interval around ``x`` on which the penalty is linear. At zero, take the side that leads downhill."""
        side = jnp.where(x == 0, -residual, x) * (self.l1 > 0)
        lower = jnp.where(side > 0, jnp.maximum(self.lower, 0), self.lower)
        upper = jnp.where(side < 0, jnp.minimum(self.upper, 0), self.upper)
        return lower, upper
