"""The dual's stopping rule: a tolerance on the KKT violation of the maximal violating pair."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._core.result import RUNNING, Status, status_if
from .._core.stopping.rules import Iterate, Rule, Termination
from .._data.arrays import divide, norm, or_one, reductions
from .._jax.autodiff import is_differentiated
from .._jax.module import frozen
from ._dual import Dual, DualForm

DEFAULT_TOL = 1e-3
MAX_ROUNDING = 0.05  # a violation above this fraction of the targets' scale is never put down to rounding

_TIGHT_TOL = 1e-8  # at 1e-3 the set of free support vectors can be wrong, and the derivative with it
_MAX_SCALE_OVER_MEDIAN = 8  # caps the targets' scale, so that an outlier in y cannot loosen the test for the other rows
_ROUNDING_FACTOR = 4  # the expected error of a sum is this·eps·‖terms‖
_STALLED_FACTOR = 4  # multiplies that error once the solver has stalled
_SAMPLED_ROWS = 16

# The two classes' convex hulls touch if their squared distance is below this·eps·max Kᵢᵢ.
_TOUCHING = 4
_TOUCHING_IF_STALLED = 256


class Thresholds(NamedTuple):
    """The quantities that the rule compares at one point, on the scale of the gradient."""

    tolerance: Array  # the largest violation that counts as solved
    rounding: Array  # the expected rounding error of the gradient
    gradient_scale: Array  # the scale of the linear term, or with none, of the scores on the margin
    squared_hull_distance: Array  # 4αᵀQα/(Σα)², between the points that α picks in the two classes' convex hulls


class ViolationRule(Rule[DualForm]):
    """Stop at a violation of ``tol``, or when a margin proves impossible."""

    tol: Array
    is_tight: Array  # whether to go on to the accuracy that a derivative needs, as far as rounding allows
    diagonal: Array  # Kᵢᵢ, or 0 for a row of weight 0
    max_diagonal: Array
    linear_scale: Array  # the scale of the linear term
    score_scale: Array  # an estimate of the spread of the scores; NaN for a hard margin
    is_hard_margin: Array
    is_default: bool  # whether tol was None. The gradient's rounding error then replaces a smaller tolerance
    finds_margin: bool  # see `Machine`. If so, tol is relative to the margin

    @staticmethod
    def of(dual: Dual, tol: Array | None, implicit: bool, is_relative: bool = False) -> "ViolationRule":
        """Scale ``tol`` to the problem. With ``is_relative``, a number shrinks with the scores as the default does."""
        machine = dual.machine
        is_default = tol is None
        has_weight = dual.upper > 0
        diagonal = jnp.abs(dual.diagonal()) * has_weight
        max_diagonal, linear_scale, max_upper = reductions(
            [], [diagonal, jnp.abs(dual.linear * has_weight), dual.upper]
        )
        if machine.is_regression:
            magnitudes = lax.stop_gradient(jnp.abs(dual.linear))
            median = jnp.nanmedian(jnp.where(has_weight & (magnitudes > 0), magnitudes, jnp.nan))
            linear_scale = jnp.fmin(linear_scale, _MAX_SCALE_OVER_MEDIAN * median)
        # With no labels to set their scale, the scores shrink with the weights.
        target_scale = linear_scale if machine.has_linear_term else max_upper
        score_scale = jnp.full_like(linear_scale, jnp.nan) if machine.finds_margin else _score_scale(dual, diagonal)
        scale = 1 if machine.finds_margin else or_one(jnp.fmin(target_scale, score_scale))
        if tol is None:
            # This is LIBSVM's tolerance of 1e-3, clipped to the range from 1e-6·scale to 1e-3·scale.
            tol = DEFAULT_TOL * jnp.clip(1, DEFAULT_TOL * scale, scale)
        elif is_relative:
            tol *= jnp.minimum(scale, 1)
        elif not machine.has_labels:
            tol *= jnp.minimum(max_upper, 1)
        return ViolationRule(
            tol=lax.stop_gradient(jnp.asarray(tol, dual.signs.dtype)),
            is_tight=(is_differentiated(dual) & implicit) | dual.tight,
            diagonal=diagonal,
            max_diagonal=max_diagonal,
            linear_scale=linear_scale,
            score_scale=score_scale,
            is_hard_margin=max_upper == jnp.inf,
            is_default=is_default,
            finds_margin=machine.finds_margin,
        )

    def product_rounding(self, squares: Array) -> Array:
        """Return the expected rounding error of ``Kv``, ``4·eps·√(max Kᵢᵢ·squares)``, given ``squares = Σvᵢ²Kᵢᵢ``."""
        return _ROUNDING_FACTOR * jnp.finfo(squares.dtype).eps * jnp.sqrt(self.max_diagonal) * jnp.sqrt(squares)

    def thresholds(self, problem: DualForm, point: Point, stalled: Any = False) -> Thresholds:
        alpha = problem.alpha(point)
        scale = self.linear_scale + problem.margin_score(point)
        terms = [alpha * (alpha * self.diagonal), problem.quadratic_terms(point), point.x]
        squares, quadratic, total = reductions(terms, [])
        rounding = self.product_rounding(squares) + _ROUNDING_FACTOR * jnp.finfo(alpha.dtype).eps * scale

        requested = self.tol * scale if self.finds_margin else self.tol
        tightened = jnp.where(
            self.is_tight & ~jnp.bool_(stalled), jnp.minimum(requested, _TIGHT_TOL * scale), requested
        )
        attainable = jnp.minimum(rounding * jnp.where(stalled, _STALLED_FACTOR, 1), MAX_ROUNDING * scale)
        # Rounding may loosen the default tolerance, but never one that the user gave.
        tolerance = jnp.maximum(tightened, attainable if self.is_default else jnp.minimum(attainable, requested))
        squared_hull_distance = jnp.where(total > 0, 4 * quadratic / total / total, jnp.inf)
        return Thresholds(tolerance, rounding, scale, squared_hull_distance)

    def may_have_converged(self, problem: DualForm, iterate: Iterate) -> Array:
        return self.check_convergence(problem, iterate, jnp.bool_(False)).status != RUNNING

    def check_convergence(self, problem: DualForm, iterate: Iterate, stalled: Array) -> Termination:
        tolerance, rounding, scale, squared_hull_distance = self.thresholds(problem, iterate.point, stalled)
        if self.finds_margin:  # the scale is then the margin, and the optimality is relative to it
            violation = iterate.optimality * scale
            is_unresolved = jnp.maximum(violation, rounding) > jnp.maximum(tolerance, MAX_ROUNDING * scale)
            no_margin = jnp.where(stalled, is_unresolved, jnp.maximum(scale, violation) <= rounding)
        else:
            violation = iterate.optimality
            touching = jnp.where(stalled, _TOUCHING_IF_STALLED, _TOUCHING) * problem.eps * self.max_diagonal
            no_margin = self.is_hard_margin & (squared_hull_distance <= touching)
        return Termination(status_if(no_margin, Status.UNBOUNDED, status_if(violation <= tolerance, Status.CONVERGED)))

    def checks_once(self, problem: DualForm) -> bool:
        return True

    @property
    def uses_whole_budget(self) -> Any:
        return self.tol == 0


def _score_scale(dual: Dual, diagonal: Array) -> Array:
    """Estimate the spread of ``Kβ`` with every variable at its upper bound and random signs. NaN for a hard margin."""
    dual, diagonal = frozen((dual, diagonal))
    scale = jnp.sqrt(jnp.max(diagonal)) * norm(dual.upper * jnp.sqrt(diagonal))
    if not dual.machine.starts_at_zero:
        scale = jnp.minimum(scale, jnp.max(diagonal) * jnp.sum(abs(dual.totals)))
    # A constant in K only moves the intercept, and with a small gamma K is nearly constant. So only its range counts.
    sampled_rows = jnp.arange(_SAMPLED_ROWS, dtype=jnp.int32) * dual.unpadded_rows // _SAMPLED_ROWS
    sample = dual.gram.block(sampled_rows)
    highest, minus_lowest = reductions([], [sample, -sample])
    relative_range = or_one(divide(highest + minus_lowest, highest))
    return scale * jnp.minimum(relative_range, 1)
