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
from ._gram import Gram, Nonzeros, gram
from ._groups import Groups, GroupSums
from ._machines import Machine
from ._margin import OnMargin

_BOUND_ROUNDINGS = 4  # a variable within this·eps·Σα of a bound may be off it by rounding alone


class DualForm(Problem):
    """The dual in some choice of variables, with what its stopping rule needs to know."""

    def alpha(self, point: Point) -> Array:
        return point.x

    def quadratic_terms(self, point: Point) -> Array:
        """Return ``x * Qx``, whose sum is ``xᵀQx``."""
        raise NotImplementedError

    def margin_score(self, point: Point) -> Array:
        """Estimate the score on the margin, ``ρ``, for a machine with no linear term to set it. Otherwise return 0."""
        raise NotImplementedError


class Dual(DualForm):
    """A machine's `Program` on a kernel matrix."""

    gram: Gram
    signs: Array
    linear: Array
    upper: Array
    totals: Array
    unpadded_rows: Array  # see `Data`. The gradient is not kept up to date in the rows beyond
    machine: type[Machine] = static()
    tight: bool  # whether to solve as tightly as for a derivative

    @staticmethod
    def of(data: Data) -> "Dual":
        eps = float(jnp.finfo(data.X.dtype).eps)
        data = data.centred().data
        signs, linear, upper, totals, _ = data.program()
        matrix = gram(data.kernel, data.X)
        unpadded_rows = jnp.int32(len(data.y) if data.unpadded_rows is None else data.unpadded_rows)
        return Dual(matrix, signs, linear, upper, totals, unpadded_rows, type(data.machine), data.tight, eps=eps)

    def stored(self) -> "Dual":
        """Return this dual, with its kernel matrix computed once."""
        return updated(self, gram=self.gram.stored())

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        gradient = self.at_zero().gradient + self.signs * self.times(self.signs * x)
        return jnp.sum(self.value_terms(x, gradient)), gradient

    def at_zero(self) -> Point:
        """Evaluate ``α = 0`` with no product by the kernel matrix. The result is NaN if the kernel is not finite."""
        alpha = jnp.zeros_like(self.signs)
        gradient = self.linear + 0 * self.diagonal()
        point = Point.of(alpha, jnp.zeros((), alpha.dtype), gradient)
        return point._replace(value=0 * point.grad_norm)

    def first_vertex(self) -> Array:
        """Return a feasible point with few non-zeros: each group's first variables take all they can, as in LIBSVM."""
        if self.machine.starts_at_zero:
            return jnp.zeros_like(self.signs)
        groups, upper, totals = lax.stop_gradient((self.groups, self.upper, abs(self.totals)))
        taken_before = groups.broadcast(jnp.cumsum(groups.members * upper, axis=1)) - upper
        return clip(groups.broadcast(totals) - taken_before, 0, upper)

    def warm_start(self, dual_coef: Array) -> Array:
        """Return a starting alpha from an earlier model's coefficients. It need not be feasible."""
        alpha = self.alpha_of(dual_coef)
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
            (_, positive_down), (negative_up, _) = self.max_rates(self.signs * point.x, -self.signs * point.gradient)
            score = jnp.fmax(score, (negative_up + positive_down) / 2)
        rounding = self.eps * largest(self.diagonal()) * largest(point.x)
        return jnp.maximum(score, rounding + jnp.finfo(score.dtype).tiny ** 0.5)

    def condition(self, point: Point) -> tuple[Condition, Array]:
        # With epsilon = 0, both of a row's variables can be positive at no cost. Keep only their difference.
        alpha = self.alpha_of(self.dual_coef(point.x)) if self.groups.count == 1 else point.x
        free, alpha = self.free(alpha)
        multipliers, on_margin = self.multipliers(alpha, free, point.gradient)
        # A row of weight 0 inside the margin would follow its weight.
        slack = self._margin_slack(point.gradient, multipliers)
        at_upper = ~free & jnp.where(self.upper > 0, alpha > 0, slack < 0)
        return OnMargin(self, free, at_upper, on_margin), jnp.append(alpha, multipliers)

    def feasible(self, x: Array) -> Array:
        return self.constraints._into_domain(x)

    def solution(self, x: Array) -> Array:
        """Return the alpha that users see, with one entry for each row."""
        if self.machine.variables_per_row == 1:
            return x
        dual_coef = self.dual_coef(x)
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
        """The lower and the upper bounds on ``β``."""
        return jnp.where(self.signs < 0, -self.upper, 0), jnp.where(self.signs > 0, self.upper, 0)

    @property
    def rows(self) -> int:
        return len(self.signs) // self.machine.variables_per_row

    def by_row(self, v: Array) -> Array:
        """Sum over each row's variables. For a mask, return whether any is set."""
        return v.reshape(-1, self.rows).sum(axis=0).astype(v.dtype) if len(v) > self.rows else v

    def by_variable(self, v: Array) -> Array:
        """Give each variable its row's entry."""
        return jnp.tile(v, self.machine.variables_per_row) if self.machine.variables_per_row > 1 else v

    def row_of(self, index: Array) -> Array:
        return index % self.rows if self.machine.variables_per_row > 1 else index

    def dual_coef(self, alpha: Array) -> Array:
        """Return each row's coefficient in the kernel expansion: the sum of its ``β``."""
        return self.by_row(self.signs * alpha)

    def alpha_of(self, dual_coef: Array) -> Array:
        """Invert `dual_coef`, with at most one positive variable in each row."""
        alpha = self.signs * self.by_variable(dual_coef)
        return jnp.where(alpha < 0, 0, alpha)

    def diagonal(self) -> Array:
        return self.by_variable(self.gram.diagonal())

    def block(self, index: Array | None) -> Array:
        """Return the kernel matrix between these variables. None means all of them."""
        if index is None:
            matrix = self.gram.block(None)
            copies = self.machine.variables_per_row
            return jnp.tile(matrix[: self.rows], (copies, copies)) if copies > 1 else matrix
        return self.gram.block(self.row_of(index))

    def times(self, v: Array, rows: Tiles | None = None) -> Array:
        return self.by_variable(self.gram.times(Nonzeros.of(self.by_row(v)), rows))

    def differentiable_times(self, v: Array, wanted: Array, used: Array) -> Array:
        return self.by_variable(self.gram.differentiable_times(*map(self.by_row, (v, wanted, used))))

    def value_terms(self, alpha: Array, gradient: Array) -> Array:
        return alpha * (gradient + self.linear) / 2

    def descent_rates(self, beta: Array, residual: Array, active: Any = True) -> tuple[Array, Array]:
        """Return how fast the objective decreases as each ``β`` goes up, and down. It is ``-inf`` at a bound."""
        lower, upper = self.bounds
        can_rise = active & (beta < upper)
        can_fall = active & (beta > lower)
        return jnp.where(can_rise, residual, -jnp.inf), jnp.where(can_fall, -residual, -jnp.inf)

    def max_rates(self, beta: Array, residual: Array, active: Any = True) -> Array:
        """Return the largest `descent_rates` up and down, with a row for each group. They are NaN if a residual is.

        The two variables that attain them are the group's maximal violating pair.
        """
        rates = [rate + 0 * residual for rate in self.descent_rates(beta, residual, active)]
        masked = [jnp.where(member, rate, -jnp.inf) for member in self.groups.members for rate in rates]
        return jnp.stack(reductions([], masked)).reshape(-1, 2)

    def violation(self, alpha: Array, gradient: Array) -> Array:
        return max_violation(self.max_rates(self.signs * alpha, -self.signs * gradient))

    def free(self, alpha: Array) -> tuple[Array, Array]:
        """Return the mask of the variables strictly inside their bounds, and alpha.

        If all of a group's variables are within rounding error of a bound, they are first moved onto it.
        """
        rounding = jnp.minimum(_BOUND_ROUNDINGS * self.eps * jnp.sum(alpha), self.upper / _BOUND_ROUNDINGS)
        is_clearly_free = (alpha > rounding) & (alpha < self.upper - rounding)
        is_kept = self.groups.broadcast(self.groups.any(is_clearly_free)) | jnp.isnan(alpha)
        nearest_bound = jnp.where(alpha >= self.upper - rounding, self.upper, 0)
        alpha = jnp.where(is_kept, alpha, nearest_bound)
        return (alpha > 0) & (alpha < self.upper), alpha

    def multipliers(self, alpha: Array, free: Array, gradient: Array) -> tuple[Array, Array]:
        """Return the multiplier of each group's sum, and the mask of the variables whose mean residual it is.

        Those are the group's free variables, or with none, its maximal violating pair, which bounds the multiplier.
        """
        groups = self.groups
        residual = -self.signs * gradient
        rates = jnp.stack(self.descent_rates(self.signs * alpha, residual))
        rates = jnp.where(groups.members[:, None], rates, -jnp.inf)  # groups × directions × variables
        is_in_pair = (jnp.argmax(rates, axis=2, keepdims=True) == jnp.arange(len(alpha))) & (rates != -jnp.inf)
        on_margin = jnp.where(groups.broadcast(groups.any(free)), free, jnp.any(is_in_pair, axis=(0, 1)))
        return groups.mean(residual, on_margin), on_margin

    def _margin_slack(self, gradient: Array, multipliers: Array) -> Array:
        """Return how far each row is outside its margin: ``y·score − 1`` in classification."""
        return gradient + self.signs * self.groups.broadcast(multipliers)

    def gap(self, alpha: Array, gradient: Array, multipliers: Array) -> Array:
        """Return the duality gap at the primal point ``(w, b)``. For a hard margin, that is scaled to be feasible."""
        slack = self._margin_slack(gradient, multipliers)
        complementarity = alpha * slack + finite_part(self.upper) * jnp.maximum(-slack, 0)
        soft_gap, w_squared, alpha_sum, max_shortfall, max_upper = reductions(
            [complementarity, alpha * (gradient + 1), alpha],
            [jnp.where(self.upper > 0, -slack, -jnp.inf), self.upper],
        )
        feasible_w_squared = divide(w_squared, (1 - max_shortfall) ** 2)
        hard_gap = jnp.where(max_shortfall < 1, (w_squared + feasible_w_squared) / 2 - alpha_sum, jnp.inf)
        return jnp.maximum(jnp.where(max_upper == jnp.inf, hard_gap, soft_gap), 0)

    def read(self, result: Result, gradient: Array) -> "DualSolution":
        """Read the solution from a result whose ``x`` is the unknowns of `OnMargin`."""
        alpha, multipliers = jnp.split(result.x, [len(self.signs)])
        gap = Dual.gap(*frozen((self, alpha, gradient, multipliers)))
        margin = jnp.ones_like(gap)
        if self.machine.finds_margin:
            min_margin = lax.stop_gradient(self.margin_score(Point.of(alpha, result.value, gradient))) * self.eps
            margin = jnp.maximum((multipliers[1] - multipliers[0]) / 2, min_margin)
        return DualSolution(
            result=updated(result, x=alpha / margin),
            intercept=jnp.mean(multipliers) / margin,
            margin=margin,
            gap=gap,
            is_degenerate=~jnp.all(self.groups.any((alpha > 0) & (alpha < self.upper))),
        )


def max_violation(max_rates: Array) -> Array:
    """Return the KKT violation of the maximal violating pair, which is LIBSVM's measure, from `Dual.max_rates`."""
    by_group = [up + down for up, down in max_rates]
    return functools.reduce(jnp.maximum, by_group, jnp.zeros((), max_rates.dtype))


class DualSolution(NamedTuple):
    """The parts of a solution from which a model is built."""

    result: Result  # its x is the dual variables, divided by the margin
    intercept: Array
    margin: Array
    gap: Array
    is_degenerate: Array  # whether some group has no free variable
