"""A penalty, as a ridge that joins the smooth part and a term that is left over."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._core.term import Term
from .._data.arrays import divide, largest, norm
from .._jax.module import Module, updated
from ..terms import L1, Box, ElasticNet, GroupLasso, NonNegative, NuclearNorm, SquaredL2
from ..terms._sets import _Set
from ._design import by_row

NORMS = L1, GroupLasso, NuclearNorm


class _Multiple(Term):
    term: Term
    factor: Array

    def value(self, x: Array) -> Array:
        return self.factor * self.term.value(x)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return self.term.prox(x, self.factor * step)


class Penalty(Module):
    """Terms are known by their exact types, since a subclass may mean something else."""

    ridge: Array | None  # shaped like coef
    term: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # of coef

    @staticmethod
    def of(term: Any, coef: Array) -> "Penalty":
        if coef.ndim == 2 and type(term) in (L1, SquaredL2, ElasticNet, Box):  # a vector has an entry for each feature
            term = jax.tree.map(lambda a: a[:, None] if jnp.ndim(a) == 1 else a, term)
        if term is not None:
            term._check(coef)
        if type(term) is SquaredL2:
            return Penalty(jnp.full_like(coef, term.weight), None, coef.shape)
        if type(term) is ElasticNet:
            return Penalty(jnp.full_like(coef, term.l2), updated(L1(), weight=term.l1), coef.shape)
        return Penalty(None, term, coef.shape)

    @property
    def separable(self) -> bool:
        return self.term is None or type(self.term) in (L1, Box, NonNegative)

    @property
    def scalable(self) -> bool:
        """Whether it keeps its form when each feature gets a unit of its own."""
        by_feature = type(self.term) is GroupLasso and len(self.shape) == 2 and self.term.axis in (1, -1)
        return self.separable or by_feature

    def in_units(self, scale: Array) -> "Penalty":
        """The penalty on ``scale·coef``. Unless it is scalable, ``scale`` must be 1."""
        term, each = self.term, by_row(scale, jnp.ones(self.shape, scale.dtype))
        if type(term) is Box:
            term = updated(term, lower=term.lower * each, upper=term.upper * each)
        elif type(term) in NORMS and self.scalable:
            term = updated(term, weight=term.weight / (each if self.separable else scale))
        return Penalty(None if self.ridge is None else self.ridge / each / each, term, self.shape)

    def times(self, factor: Array) -> "Penalty":
        term = self.term
        if type(term) in NORMS:
            term = updated(term, weight=factor * term.weight)
        elif not isinstance(term, _Set | None):
            term = _Multiple(term, factor)
        return Penalty(None if self.ridge is None else factor * self.ridge, term, self.shape)

    def smooth(self, coef: Array) -> Any:
        return 0 if self.ridge is None else jnp.sum(self.ridge * coef**2) / 2

    def value(self, coef: Array) -> Any:
        return self.smooth(coef) + (0 if self.term is None else self.term._penalty(coef))

    def parts(self, like: Array) -> tuple[Array, Array, Array, Array]:
        """The ridge, the L1 weights and the bounds of a separable penalty, shaped like ``like``, a ``coef``."""
        zeros, bounds = jnp.zeros_like(like), None if self.term is None else self.term._bounds(like)
        l1 = zeros + self.term.weight if type(self.term) is L1 else zeros
        lower, upper = bounds or (zeros - jnp.inf, zeros + jnp.inf)
        return zeros if self.ridge is None else self.ridge, l1, lower, upper

    def resists(self, move: Array) -> Array:
        """The largest entry of a move of ``coef`` that cannot go on for ever at no cost."""
        if not self.separable:
            return jnp.full((), jnp.inf, move.dtype)
        ridge, l1, lower, upper = self.parts(move)
        return largest(move * ((ridge > 0) | (l1 > 0) | jnp.isfinite(jnp.where(move > 0, upper, lower))))

    def dual_norm(self, gradient: Array) -> Array:
        """The least multiple of the term that holds the penalised entries at zero against this gradient."""
        if type(self.term) is NuclearNorm:
            sizes = jnp.linalg.svd(gradient, compute_uv=False)[0]
        else:
            sizes = norm(gradient, self.term.axis) if type(self.term) is GroupLasso else jnp.abs(gradient)
        return jnp.max(divide(sizes, self.term.weight))

    def conjugate(self, v: Array) -> tuple[Array, Array] | None:
        """A ``c <= 1`` at which the conjugate of ``c·v`` is finite, and its value there.

        They are NaN if an entry is not penalised, since rounding then leaves no such ``c`` but 0.
        """
        if type(self.term) in (GroupLasso, NuclearNorm):
            c = 1 / jnp.maximum(self.dual_norm(v), 1)
            return jnp.where(jnp.all(self.term.weight > 0), c, jnp.nan), jnp.zeros_like(c)
        if type(self.term) is not L1 and self.ridge is None:
            return None
        ridge, l1, *_ = self.parts(v)
        c = 1 / jnp.maximum(jnp.max(divide(jnp.abs(v), l1) * (ridge == 0)), 1)
        value = jnp.sum(divide(jnp.maximum(c * jnp.abs(v) - l1, 0) ** 2, 2 * ridge))
        return jnp.where(jnp.all((ridge > 0) | (l1 > 0)), c, jnp.nan), value
