"""The warm start that one fit of a regularisation path hands to the next."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide

_MAX_EXTRAPOLATION = 2  # as a multiple of the last change of scale


class Path(NamedTuple):
    start: Array  # the last fit's standardised variables; for the hinge loss, its slopes
    base_scale: Any  # multiplies the given scales: 1, or lambda_max. Negative until that is known
    scale: Any  # of the last fit
    start_change: Array  # between the last two fits
    scale_change: Any

    @staticmethod
    def first(start: Array, base_scale: float) -> "Path":
        number = start.dtype.type
        return Path(start, number(base_scale), number(jnp.inf), jnp.zeros_like(start), number(0))

    def after(self, x: Array, scale: Array, base_scale: Array) -> "Path":
        return Path(x, base_scale, scale, x - self.start, scale - self.scale)

    def extrapolated(self, scale: Array, coef_size: int) -> Array:
        """Extrapolate linearly, as the lasso path is linear until its support changes (Efron and others, 2004)."""
        ratio = divide(scale - self.scale, self.scale_change)
        guess = self.start + jnp.where(abs(ratio) <= _MAX_EXTRAPOLATION, ratio, 0) * self.start_change
        is_coef = jnp.arange(guess.size) < coef_size
        changes_sign = jnp.sign(guess) != jnp.sign(self.start)
        return jnp.where(is_coef & changes_sign, 0, guess)
