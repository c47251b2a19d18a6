"""The dual problem, in the one form that every machine takes.

In the signed variables ``β = y·α``, minus the gradient is each row's residual: its target less its score without the
intercept. At a solution the residual of every free variable equals the multiplier of its group's sum. With one
group that is the intercept; with two, the intercept is their mean.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Condition, Point, Problem
from .._core.result import Result
from .._core.term import Term
from .._data.arrays import clip, divide, finite_part, largest, reductions
from .._jax.module import frozen, static, updated
from .._linalg.tiles import Tiles
from ..terms import BoxHyperplane
from ._data import Data
from ._gram import Columns, Gram, gram
from ._groups import Groups, GroupSums
from ._machines import Machine
from ._margin import OnMargin

_BOUND_ROUNDINGS = 4  # a variable within this·eps·Σα of a bound may be off it by rounding alone


class DualForm(Problem):
    """The dual in some choice of variables, with what its stopping rule needs to know."""

    def alpha(self, point: Point) -> Array:
        return point.x

    def quadratic_terms(self, point: Point) -> Array:
        """``x * Qx``."""
        raise NotImplementedError

    def margin_score(self, point: Point) -> Array:
        """The size of the scores on the margin, where there is no linear term to set it. Otherwise 0."""
        raise NotImplementedError


class Dual(DualForm):
    """A machine's `Program` on a kernel matrix."""

    gram: Gram
    signs: Array
    linear: Array
    upper: Array
    totals: Array
    length: Array  # see `Data`. The gradient is not kept up to date in the rows beyond
    machine: type[Machine] = static()
    tight: bool  # whether to solve as tightly as for a derivative

    @staticmethod
    def of(data: Data) -> "Dual":
        data, eps = data.centred().data, float(jnp.finfo(data.X.dtype).eps)
        signs, linear, upper, totals, _ = data.program()
        matrix, length = gram(data.kernel, data.X), jnp.int32(len(data.y) if data.length is None else data.length)
        return Dual(matrix, signs, linear, upper, totals, length, type(data.machine), data.tight, eps=eps)

    def stored(self) -> "Dual":
        """This dual, with its kernel matrix computed once."""
        return updated(self, gram=self.gram.stored())

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        gradient = self.at_zero().gradient + self.signs * self.times(self.signs * x)
        return jnp.sum(self.value_terms(x, gradient)), gradient

    def at_zero(self) -> Point:
        """The point ``α = 0``, which takes no product with the kernel matrix. It is NaN if the kernel is not finite."""
        alpha, gradient = jnp.zeros_like(self.signs), self.linear + 0 * self.diagonal()
        point = Point.of(alpha, jnp.zeros((), alpha.dtype), gradient)
        return point._replace(value=0 * point.grad_norm)

    def first_vertex(self) -> Array:
        """A feasible point with few non-zeros: each group's first variables take all they can, as in LIBSVM."""
        if self.machine.starts_at_zero:
            return jnp.zeros_like(self.signs)
        groups, upper, totals = lax.stop_gradient((self.groups, self.upper, abs(self.totals)))
        before = groups.spread(jnp.cumsum(groups.members * upper, axis=1)) - upper
        return clip(groups.spread(totals) - before, 0, upper)

    def warm_start(self, dual_coef: Array) -> Array:
        """The variables that an earlier model suggests. They need not be feasible."""
        alpha = self.unfolded(dual_coef)
        return alpha * divide(jnp.sum(abs(self.totals)), jnp.sum(alpha)) if self.machine.finds_margin else alpha

    def optimality(self, point: Point) -> Array:
        violation = self.violation(point.x, point.gradient)
        return violation / self.margin_score(point) if self.machine.finds_margin else violation

    def quadratic_terms(self, point: Point) -> Array:
        return point.x * (point.gradient - self.linear)

    def margin_score(self, point: Point) -> Array:
        if self.machine.has_linear_term:
            return jnp.zeros_like(point.value)
        # No support vector's score is beyond the margin, so their mean, αᵀQα/Σα, is a lower bound.
        score = jnp.divide(*reductions([self.quadratic_terms(point), point.x], []))
        if self.machine.finds_margin:
            (_, falling), (rising, _) = self.steepest(self.signs * point.x, -self.signs * point.gradient)
            score = jnp.fmax(score, (rising + falling) / 2)
        rounding = self.eps * largest(self.diagonal()) * largest(point.x)
        return jnp.maximum(score, rounding + jnp.finfo(score.dtype).tiny ** 0.5)

    def condition(self, point: Point) -> tuple[Condition, Array]:
        # With epsilon = 0, both of a row's variables can be positive at no cost. Keep only their difference.
        alpha = self.unfolded(self.by_row(self.signs * point.x)) if self.groups.count == 1 else point.x
        free, alpha = self.free(alpha)
        multipliers, on_margin = self.multipliers(alpha, free, point.gradient)
        # A row of weight 0 inside the margin would follow its weight.
        slack = self._slack(point.gradient, multipliers)
        capped = ~free & jnp.where(self.upper > 0, alpha > 0, slack < 0)
        return OnMargin(self, free, capped, on_margin), jnp.append(alpha, multipliers)

    def feasible(self, x: Array) -> Array:
        return self.constraints._into_domain(x)

    def solution(self, x: Array) -> Array:
        """The one alpha a row that users see."""
        if self.machine.copies == 1:
            return x
        dual_coef = self.by_row(self.signs * x)
        return jnp.where(dual_coef < 0, -dual_coef, dual_coef)

    @property
    def groups(self) -> Groups:
        return Groups(self.signs, len(self.totals))

    @property
    def constraints(self) -> Term:
        if self.machine.starts_at_zero:
            return BoxHyperplane(0, self.upper, self.signs, 0)
        return GroupSums(self.groups, self.upper, abs(self.totals))

    @property
    def bounds(self) -> tuple[Array, Array]:
        """On ``β``."""
        return jnp.where(self.signs < 0, -self.upper, 0), jnp.where(self.signs > 0, self.upper, 0)

    @property
    def rows(self) -> int:
        return len(self.signs) // self.machine.copies

    def by_row(self, v: Array) -> Array:
        """The sum over each row's variables; of a mask, whether any is set."""
        return v.reshape(-1, self.rows).sum(axis=0).astype(v.dtype) if len(v) > self.rows else v

    def by_variable(self, v: Array) -> Array:
        return jnp.tile(v, self.machine.copies) if self.machine.copies > 1 else v

    def row_of(self, index: Array) -> Array:
        return index % self.rows if self.machine.copies > 1 else index

    def unfolded(self, dual_coef: Array) -> Array:
        """The variables that give these coefficients."""
        beta = self.signs * self.by_variable(dual_coef)
        return jnp.where(beta < 0, 0, beta)

    def diagonal(self) -> Array:
        return self.by_variable(self.gram.diagonal())

    def block(self, index: Array | None) -> Array:
        """None means all the variables."""
        if index is None:
            matrix, copies = self.gram.block(None), self.machine.copies
            return jnp.tile(matrix[: self.rows], (copies, copies)) if copies > 1 else matrix
        return self.gram.block(self.row_of(index))

    def times(self, v: Array, rows: Tiles | None = None) -> Array:
        return self.by_variable(self.gram.times(Columns.of(self.by_row(v)), rows))

    def between(self, v: Array, wanted: Array, used: Array) -> Array:
        return self.by_variable(self.gram.between(*map(self.by_row, (v, wanted, used))))

    def value_terms(self, alpha: Array, gradient: Array) -> Array:
        return alpha * (gradient + self.linear) / 2

    def descents(self, beta: Array, residual: Array, active: Any = True) -> tuple[Array, Array]:
        """How fast the value falls as each ``β`` rises, and as it falls. ``-inf`` where it cannot."""
        lower, upper = self.bounds
        rising, falling = active & (beta < upper), active & (beta > lower)
        return jnp.where(rising, residual, -jnp.inf), jnp.where(falling, -residual, -jnp.inf)

    def steepest(self, beta: Array, residual: Array, active: Any = True) -> Array:
        """The largest of each kind of `descents`, with a row for each group. NaN if a residual is."""
        descents = [descent + 0 * residual for descent in self.descents(beta, residual, active)]
        masked = [jnp.where(member, descent, -jnp.inf) for member in self.groups.members for descent in descents]
        return jnp.stack(reductions([], masked)).reshape(-1, 2)

    def violation(self, alpha: Array, gradient: Array) -> Array:
        return violation(self.steepest(self.signs * alpha, -self.signs * gradient))

    def free(self, alpha: Array) -> tuple[Array, Array]:
        """The variables strictly inside their bounds, and alpha. If all of a group's are so by rounding, none is."""
        rounding = jnp.minimum(_BOUND_ROUNDINGS * self.eps * jnp.sum(alpha), self.upper / _BOUND_ROUNDINGS)
        some = self.groups.spread(self.groups.any((alpha > rounding) & (alpha < self.upper - rounding)))
        alpha = jnp.where(some | jnp.isnan(alpha), alpha, jnp.where(alpha >= self.upper - rounding, self.upper, 0))
        return (alpha > 0) & (alpha < self.upper), alpha

    def multipliers(self, alpha: Array, free: Array, gradient: Array) -> tuple[Array, Array]:
        """Of each group's sum, and the variables whose mean residual it is: the free ones, or the two that limit it."""
        groups, residual = self.groups, -self.signs * gradient
        descents = jnp.where(groups.members[:, None], jnp.stack(self.descents(self.signs * alpha, residual)), -jnp.inf)
        is_limit = (jnp.argmax(descents, axis=2, keepdims=True) == jnp.arange(len(alpha))) & (descents != -jnp.inf)
        on_margin = jnp.where(groups.spread(groups.any(free)), free, jnp.any(is_limit, axis=(0, 1)))
        return groups.mean(residual, on_margin), on_margin

    def _slack(self, gradient: Array, multipliers: Array) -> Array:
        """How far each row is outside its margin."""
        return gradient + self.signs * self.groups.spread(multipliers)

    def gap(self, alpha: Array, gradient: Array, multipliers: Array) -> Array:
        """The primal point is ``(w, b)``. For a hard margin it is scaled until every row is outside the margin."""
        slack = self._slack(gradient, multipliers)
        soft_gap, ww, total, worst, max_upper = reductions(
            [alpha * slack + finite_part(self.upper) * jnp.maximum(-slack, 0), alpha * (gradient + 1), alpha],
            [jnp.where(self.upper > 0, -slack, -jnp.inf), self.upper],
        )
        hard_gap = jnp.where(worst < 1, (ww + divide(ww, (1 - worst) ** 2)) / 2 - total, jnp.inf)
        return jnp.maximum(jnp.where(max_upper == jnp.inf, hard_gap, soft_gap), 0)

    def read(self, result: Result, gradient: Array) -> "DualSolution":
        """From a result whose ``x`` is the unknowns of the condition."""
        alpha, multipliers = jnp.split(result.x, [len(self.signs)])
        gap = Dual.gap(*frozen((self, alpha, gradient, multipliers)))
        margin = jnp.ones_like(gap)
        if self.machine.finds_margin:
            least = lax.stop_gradient(self.margin_score(Point.of(alpha, result.value, gradient))) * self.eps
            margin = jnp.maximum((multipliers[1] - multipliers[0]) / 2, least)
        is_pinned = ~jnp.all(self.groups.any((alpha > 0) & (alpha < self.upper)))
        return DualSolution(updated(result, x=alpha / margin), jnp.mean(multipliers) / margin, margin, gap, is_pinned)


def violation(steepest: Array) -> Array:
    """The largest KKT violation by a pair, LIBSVM's measure."""
    by_group = [rising + falling for rising, falling in steepest]
    return functools.reduce(jnp.maximum, by_group, jnp.zeros((), steepest.dtype))


class DualSolution(NamedTuple):
    """What a model is read off."""

    result: Result  # whose x is the variables of the dual, over the margin
    intercept: Array
    margin: Array
    gap: Array
    is_pinned: Array  # whether some group has no free variable
