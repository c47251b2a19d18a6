"""A penalty, split into a ridge, which joins the smooth part, and the remaining term."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.term import Term
from .._data.arrays import by_row, clip, divide
from .._jax.module import Module, static
from . import _terms


class Separable(NamedTuple):
    """``Σ ½·ridge·x² + l1·|x|``, between bounds."""

    ridge: Array
    l1: Array
    lower: Array
    upper: Array


class Penalty(Module):
    ridge: Array | None  # shaped like coef
    term: Any
    shape: tuple[int, ...] = static()  # of coef

    @staticmethod
    def of(term: Term | None, coef: Array) -> "Penalty":
        if term is None:
            return Penalty(None, None, coef.shape)
        term = _terms.by_feature(term, coef)
        term._check(coef)
        ridge, rest = _terms.split_ridge(term)
        return Penalty(None if ridge is None else jnp.full_like(coef, ridge), rest, coef.shape)

    @property
    def is_separable(self) -> bool:
        return self.term is None or _terms.l1_weight(self.term) is not None

    @property
    def is_piecewise_linear(self) -> bool:
        """Whether the remaining term is an L1 norm, bounds or both."""
        return self.term is not None and self.is_separable

    @property
    def is_scalable(self) -> bool:
        """Whether the penalty keeps its form when each feature is scaled separately."""
        return self.term is None or _terms.rescaled(self.term, jnp.ones(self.shape[:1]), self.shape) is not None

    @property
    def has_conjugate(self) -> bool:
        return self.ridge is not None or _terms.norm_weight(self.term) is not None

    def rescaled(self, scale: Array) -> "Penalty":
        """The penalty as a function of ``scale·coef``. Unless `is_scalable`, ``scale`` must be 1."""
        term = self.term and (_terms.rescaled(self.term, scale, self.shape) or self.term)
        scales = by_row(scale, jnp.ones(self.shape, scale.dtype))
        ridge = None if self.ridge is None else self.ridge / scales / scales
        return Penalty(ridge, term, self.shape)

    def times(self, factor: Array) -> "Penalty":
        ridge = None if self.ridge is None else factor * self.ridge
        return Penalty(ridge, self.term and _terms.multiplied(self.term, factor), self.shape)

    def smooth(self, coef: Array) -> Any:
        return 0 if self.ridge is None else jnp.sum(self.ridge * coef**2) / 2

    def value(self, coef: Array) -> Any:
        return self.smooth(coef) + (0 if self.term is None else self.term._penalty(coef))

    def separable_part(self, like: Array) -> Separable:
        """The ridge, the L1 weights and the bounds, each in the shape of ``like``, which is that of ``coef``."""
        zeros = jnp.zeros_like(like)
        bounds = self.term and _terms.bounds(self.term, like)
        l1 = zeros + _terms.l1_weight(self.term) if self.is_piecewise_linear else zeros
        lower, upper = bounds or (zeros - jnp.inf, zeros + jnp.inf)
        return Separable(zeros if self.ridge is None else self.ridge, l1, lower, upper)

    def resists(self, move: Array) -> Array:
        """The mask of the entries of a move of ``coef`` that are penalised, or head for a finite bound."""
        if not self.is_separable:
            return jnp.ones(move.shape, bool)
        part = self.separable_part(move)
        is_bounded = jnp.isfinite(jnp.where(move > 0, part.upper, part.lower))
        return (part.ridge > 0) | (part.l1 > 0) | is_bounded

    def dual_norm(self, gradient: Array) -> Array:
        return _terms.dual_norm(self.term, gradient)

    def slack(self, coef: Array, gradient: Array) -> tuple[Array, Array]:
        """Return a ``c <= 1`` that makes ``−c·gradient`` dual feasible, and the Fenchel–Young slack there, or NaN."""
        c, conjugate = self._conjugate(-gradient)
        return c, self.value(coef) + conjugate + c * jnp.sum(gradient * coef)

    def _conjugate(self, v: Array) -> tuple[Array, Array]:
        """Return a ``c <= 1`` at which the conjugate of ``c·v`` is finite, and that conjugate.

        ``c`` is NaN if the conjugate is not known, or if an entry is not penalised: rounding then allows only 0.
        """
        if not self.has_conjugate:
            nan = jnp.full((), jnp.nan, v.dtype)
            return nan, nan
        if not self.is_separable:
            c = 1 / jnp.maximum(self.dual_norm(v), 1)
            return jnp.where(jnp.all(_terms.norm_weight(self.term) > 0), c, jnp.nan), jnp.zeros_like(c)
        part = self.separable_part(v)
        c = 1 / jnp.maximum(jnp.max(divide(jnp.abs(v), part.l1) * (part.ridge == 0)), 1)
        thresholded = c * v - clip(c * v, -part.l1, part.l1)
        argmax = clip(divide(thresholded, part.ridge), part.lower, part.upper)
        value = jnp.sum(argmax * (c * v - part.ridge * argmax / 2) - part.l1 * abs(argmax))
        return jnp.where(jnp.all((part.ridge > 0) | (part.l1 > 0)), c, jnp.nan), value
