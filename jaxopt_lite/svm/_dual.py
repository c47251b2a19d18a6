"""The dual problem.

In the signed variables ``β = y·α``, minus the gradient is each row's residual: its target less its score without the
intercept. At a solution the residual of every free variable equals the intercept.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Condition, Point, Problem
from .._core.result import Result
from .._data.arrays import divide, inner, largest
from .._jax.module import frozen
from ..terms import BoxHyperplane
from ._data import Data
from ._gram import Gram, gram
from ._margin import OnMargin

_BOUND_ROUNDINGS = 4  # a variable within this·eps·Σα of a bound may be off it by rounding alone


class DualForm(Problem):
    """The dual in some choice of variables, with what its stopping rule needs to know."""

    def alpha(self, point: Point) -> Array:
        return point.x

    def squared_norm(self, point: Point) -> Array:
        """``xᵀQx``, for a classifier."""
        return inner(point.x, point.gradient + 1)


class Dual(DualForm):
    """Minimise ``½βᵀKβ + linear·α``, where ``β = signs·α``, with ``0 <= α <= upper`` and ``Σβ = 0``."""

    gram: Gram
    signs: Array
    linear: Array
    upper: Array
    copies: int  # variables a row
    tight: bool  # whether to solve as tightly as for a derivative

    @staticmethod
    def of(data: Data) -> "Dual":
        data, eps = data.centred().data, float(jnp.finfo(data.X.dtype).eps)
        copies = len(data.signs) // len(data.y)
        return Dual(gram(data.kernel, data.X), data.signs, data.linear, data.upper, copies, data.tight, eps=eps)

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        gradient = self.at_zero().gradient + self.signs * self.times(self.signs * x, jnp.ones_like(x, bool))
        return self.value(x, gradient), gradient

    def at_zero(self) -> Point:
        """The point ``α = 0``, which takes no product with the kernel matrix. It is NaN if the kernel is not finite."""
        alpha, gradient = jnp.zeros_like(self.signs), self.linear + 0 * self.diagonal()
        return Point.of(alpha, self.value(alpha, gradient), gradient)

    def optimality(self, point: Point) -> Array:
        return self.violation(point.x, point.gradient)

    def condition(self, point: Point) -> tuple[Condition, Array]:
        fixed, point = frozen((self, point))
        # With epsilon = 0, both of a row's variables can be positive at no cost. Keep only their difference.
        free, alpha = fixed.free(fixed.unfolded(fixed.by_row(fixed.signs * point.x)))
        intercept, on_margin = fixed.intercept(alpha, free, point.gradient)
        # A row of weight 0 inside the margin would follow its weight.
        capped = ~free & jnp.where(fixed.upper > 0, alpha > 0, point.gradient + fixed.signs * intercept < 0)
        return OnMargin(self, free, capped, on_margin), jnp.append(alpha, intercept)

    def feasible(self, x: Array) -> Array:
        return self.constraints.project(x)

    def solution(self, x: Array) -> Array:
        """The one alpha a row that users see."""
        if self.copies == 1:
            return x
        dual_coef = self.by_row(self.signs * x)
        return jnp.where(dual_coef < 0, -dual_coef, dual_coef)

    @property
    def constraints(self) -> BoxHyperplane:
        return BoxHyperplane(0, self.upper, self.signs, 0)

    @property
    def bounds(self) -> tuple[Array, Array]:
        """On ``β``."""
        return jnp.where(self.signs < 0, -self.upper, 0), jnp.where(self.signs > 0, self.upper, 0)

    def by_row(self, v: Array) -> Array:
        """The sum over each row's variables; of a mask, whether any is set."""
        return v.reshape(self.copies, -1).sum(axis=0).astype(v.dtype)

    def unfolded(self, dual_coef: Array) -> Array:
        """The variables that give these coefficients."""
        return jnp.maximum(self.signs * jnp.tile(dual_coef, self.copies), 0)

    def diagonal(self) -> Array:
        return jnp.tile(self.gram.diagonal(), self.copies)

    def block(self, index: Array) -> Array:
        return self.gram.block(index % (len(self.signs) // self.copies))

    def times(self, v: Array, wanted: Array) -> Array:
        return jnp.tile(self.gram.times(self.by_row(v), self.by_row(wanted)), self.copies)

    def between(self, v: Array, wanted: Array, used: Array) -> Array:
        return jnp.tile(self.gram.between(*map(self.by_row, (v, wanted, used))), self.copies)

    def value(self, alpha: Array, gradient: Array) -> Array:
        return jnp.sum(alpha * (gradient + self.linear)) / 2

    def descents(self, beta: Array, residual: Array) -> Array:
        """How fast the value falls as each ``β`` rises, and in a second row as it falls. ``-inf`` where it cannot."""
        lower, upper = self.bounds
        return jnp.stack([jnp.where(beta < upper, residual, -jnp.inf), jnp.where(beta > lower, -residual, -jnp.inf)])

    def violation(self, alpha: Array, gradient: Array) -> Array:
        """The largest KKT violation by a pair, LIBSVM's measure."""
        worst = jnp.max(self.descents(self.signs * alpha, -self.signs * gradient), axis=1)
        return jnp.maximum(jnp.sum(worst), 0 * largest(gradient))

    def free(self, alpha: Array) -> tuple[Array, Array]:
        """The variables strictly inside their bounds, and alpha. If all are there by rounding alone, none is."""
        rounding = jnp.minimum(_BOUND_ROUNDINGS * self.eps * jnp.sum(alpha), self.upper / _BOUND_ROUNDINGS)
        some = jnp.any((alpha > rounding) & (alpha < self.upper - rounding)) | jnp.isnan(alpha)
        alpha = jnp.where(some, alpha, jnp.where(alpha >= self.upper - rounding, self.upper, 0 * alpha))
        return (alpha > 0) & (alpha < self.upper), alpha

    def intercept(self, alpha: Array, free: Array, gradient: Array) -> tuple[Array, Array]:
        """The intercept, and the variables whose mean residual it is: the free ones, or else the two that limit it."""
        residual = -self.signs * gradient
        limits = jnp.argmax(self.descents(self.signs * alpha, residual), axis=1)
        on_margin = jnp.where(jnp.any(free), free, jnp.zeros_like(free).at[limits].set(True))
        return jnp.mean(residual, where=on_margin), on_margin

    def gap(self, alpha: Array, gradient: Array, intercept: Array) -> Array:
        """The primal point is ``(w, b)``. For a hard margin it is scaled until every row is outside the margin."""
        slack, hard = gradient + self.signs * intercept, jnp.any(self.upper == jnp.inf)
        soft_gap = inner(alpha, slack) + inner(jnp.where(hard, 0, self.upper), jnp.maximum(-slack, 0))
        margin, ww = 1 + jnp.min(jnp.where(self.upper > 0, slack, jnp.inf)), inner(alpha, gradient + 1)
        hard_gap = jnp.where(margin > 0, (ww + divide(ww, margin**2)) / 2 - jnp.sum(alpha), jnp.inf)
        return jnp.maximum(jnp.where(hard, hard_gap, soft_gap), 0)


class DualSolution(NamedTuple):
    """What a model is read off."""

    result: Result  # whose x is the variables of the dual
    intercept: Array
    gap: Array
