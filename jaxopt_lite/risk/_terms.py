"""The closed forms of the built-in terms that choose a linear model's variables and solver.

Pass each term through ``Term._as_defined`` first. It wraps a user's term, which then matches none of the cases here.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._core.term import Term
from .._data.arrays import by_row, divide, norm
from .._jax.module import updated
from .._jax.tracing import known_value
from ..terms._penalties import L1, ElasticNet, GroupLasso, NuclearNorm, SquaredL2, _Bounded, _Norm
from ..terms._sets import Box, NonNegative, _Bounds, _Intersection, _Set


def split_ridge(term: Term | None) -> tuple[Any, Term | None]:
    """Return ``(ridge, rest)`` with ``term = ½ Σ ridge·x² + rest``. A part that is absent is None."""
    match term:
        case SquaredL2():
            return term.weight, None
        case ElasticNet():
            return term.l2, updated(L1(), weight=term.l1)
        case _Bounded():
            ridge, rest = split_ridge(term.penalty)
            return ridge, term.bounds if rest is None else _Bounded(rest, term.bounds)
    return None, term


def by_feature(term: Term, coef: Any) -> Term:
    """Adapt an entrywise term to a features × outputs matrix, by making each vector of parameters a column."""
    if coef.ndim < 2 or not term._is_entrywise:
        return term
    return jax.tree.map(lambda a: a[:, None] if jnp.ndim(a) == 1 else a, term)


def l1_weight(term: Term | None) -> Any:
    """The weight of a term that is ``Σ weight·|x|`` within bounds: 0 for bounds alone, and None for other terms."""
    match term:
        case L1():
            return term.weight
        case _Bounds():
            return 0
        case _Bounded():
            return l1_weight(term.penalty)
    return None


def norm_weight(term: Term | None) -> Any:
    """The weight of a weighted norm, and None for other terms."""
    return term.weight if isinstance(term, _Norm) else None


def bounds(term: Term, x: Array) -> tuple[Array, Array] | None:
    """The bounds of a box, or of a penalty within a box, shaped like ``x``."""
    return (term.bounds if isinstance(term, _Bounded) else term)._bounds(x)


def has_lambda_max(term: Term | None) -> bool:
    """Whether a large enough multiple of the term zeroes the coefficients. A traced weight counts as positive."""
    _, rest = split_ridge(term)
    weight = rest.weight if isinstance(rest, _Norm) else l1_weight(rest)
    if weight is None:
        return False
    known = known_value(weight)
    return known is None or bool(np.any(known))


def is_coercive(term: Term | None) -> bool:
    """Whether the term is known to grow along every direction. A traced weight may be zero."""
    ridge, rest = split_ridge(term)
    return any(map(is_known_positive, (ridge, l1_weight(rest), norm_weight(rest))))


def is_known_positive(weight: Any) -> bool:
    known = None if weight is None else known_value(weight)
    return known is not None and bool(np.all(known > 0))


def dual_norm(term: Term, gradient: Array) -> Array:
    """The least multiple of a weighted norm at which zero is optimal for the penalised entries, given the gradient."""
    match term:
        case L1():
            return jnp.max(divide(jnp.abs(gradient), term.weight))
        case GroupLasso():
            return jnp.max(divide(norm(gradient, term.axis), term.weight))
        case NuclearNorm():
            return divide(jnp.max(jnp.linalg.svd(gradient, compute_uv=False)), term.weight)
        case _Bounded():
            # Ignore the entries whose descent direction a bound blocks.
            lower, upper = term.bounds._bounds(gradient)
            may_move = (lower < upper) & jnp.where(gradient > 0, lower < 0, upper > 0)
            return dual_norm(term.penalty, may_move * gradient)
    raise NotImplementedError(f"{term._description} has no dual norm.")


def rescaled(term: Term, scale: Array, shape: tuple[int, ...]) -> Term | None:
    """The term ``z ↦ term(z / scale)``, with a scale for each row of ``z``. None if that has no closed form."""
    match term:
        case L1():
            return updated(term, weight=term.weight / by_row(scale, jnp.ones(shape, scale.dtype)))
        case GroupLasso() if len(shape) == 2 and term.axis in (1, -1):  # the groups are the rows
            return updated(term, weight=term.weight / scale)
        case Box():
            scales = by_row(scale, jnp.ones(shape, scale.dtype))
            return updated(term, lower=term.lower * scales, upper=term.upper * scales)
        case NonNegative():
            return term
        case _Intersection():
            return updated(term, first=rescaled(term.first, scale, shape), second=rescaled(term.second, scale, shape))
        case _Bounded():
            return _Bounded(rescaled(term.penalty, scale, shape), rescaled(term.bounds, scale, shape))
    return None


def multiplied(term: Term, factor: Array) -> Term:
    """The term ``factor·term``."""
    match term:
        case _Set():
            return term
        case _Norm():
            return updated(term, weight=factor * term.weight)
        case _Bounded():
            return _Bounded(multiplied(term.penalty, factor), term.bounds)
    return _Multiple(term, factor)


class _Multiple(Term):
    term: Term
    factor: Array

    def value(self, x: Array) -> Array:
        return self.factor * self.term.value(x)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return self.term.prox(x, self.factor * step)
