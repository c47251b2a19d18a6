"""What one fit of a path hands to the next."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide

_FARTHEST = 2  # times the last change of scale, that a path is extrapolated


class Path(NamedTuple):
    start: Array  # the last fit's standardised variables; for the hinge loss, its slopes
    unit: Any  # of the scales; negative until lambda_max is known
    scale: Any  # of the last fit
    move: Array  # to it from the fit before...
    span: Any  # ...and the change of scale that caused that

    @staticmethod
    def first(start: Array, unit: float) -> "Path":
        number = start.dtype.type
        return Path(start, number(unit), number(jnp.inf), jnp.zeros_like(start), number(0))

    def after(self, x: Array, scale: Array, unit: Array) -> "Path":
        return Path(x, unit, scale, x - self.start, scale - self.scale)

    def extrapolated(self, scale: Array, coefficients: int) -> Array:
        """A lasso's path is straight until a coefficient meets zero or leaves it (Efron and others, 2004)."""
        share = divide(scale - self.scale, self.span)
        guess = self.start + jnp.where(abs(share) <= _FARTHEST, share, 0) * self.move
        meets_zero = (jnp.arange(guess.size) < coefficients) & (jnp.sign(guess) != jnp.sign(self.start))
        return jnp.where(meets_zero, 0, guess)
