"""When the dual counts as solved."""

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
MAX_ROUNDING = 0.05  # of the targets' size. A larger violation is never put down to rounding

_TIGHT_TOL = 1e-8  # at 1e-3 the set of free support vectors can be wrong, and the derivative with it
_MAX_UNIT = 8  # times the median of the linear term, so that an outlier in y cannot loosen the test for the other rows
_ROUNDINGS = 4  # the error to expect in a sum, in units of eps times the norm of its terms
_STALLED_MARGIN = 4  # on that error, once the solver can do no more
_SAMPLED_ROWS = 16
_TOUCHING, _TOUCHING_IF_STALLED = 4, 256  # the hulls touch if their squared distance is below this·eps·max Kᵢᵢ


class Limits(NamedTuple):
    """At a point, in the units of the gradient."""

    allowed: Array  # the violation that counts as solved
    rounding: Array  # the error to expect in the gradient
    unit: Array  # the size of the targets
    hull_distance: Array  # squared, between the points of the two classes' convex hulls that alpha stands for


class KKT(Rule[DualForm]):
    """Stop at a violation of ``tol``, or when a margin proves impossible."""

    tol: Array
    is_tight: Array  # whether to go on to the accuracy that a derivative needs, as far as rounding allows
    diagonal: Array  # of the kernel matrix
    max_diagonal: Array
    unit: Array  # the size of the linear term
    score_size: Array  # an estimate of the spread of the scores; NaN for a hard margin
    hard: Array  # whether C is infinite
    is_default: bool  # whether tol was None. The rounding error of the gradient then replaces a smaller one
    finds_margin: bool  # tol is then relative to the margin

    @staticmethod
    def of(dual: Dual, tol: Array | None, implicit: bool, is_relative: bool = False) -> "KKT":
        """A ``tol`` that ``is_relative`` shrinks with the scores, as the default does."""
        kept, is_default = dual.upper > 0, tol is None
        diagonal = jnp.abs(dual.diagonal()) * kept
        max_diagonal, unit, max_upper = reductions([], [diagonal, jnp.abs(dual.linear * kept), dual.upper])
        if dual.machine.is_regression:
            sizes = lax.stop_gradient(jnp.abs(dual.linear))
            unit = jnp.fmin(unit, _MAX_UNIT * jnp.nanmedian(jnp.where(kept & (sizes > 0), sizes, jnp.nan)))
        # With no labels to set their scale, the scores shrink with the weights.
        targets = unit if dual.machine.has_linear_term else max_upper
        score_size = jnp.full_like(unit, jnp.nan) if dual.machine.finds_margin else _score_size(dual, diagonal)
        scale = 1 if dual.machine.finds_margin else or_one(jnp.fmin(targets, score_size))
        if tol is None:
            tol = DEFAULT_TOL * jnp.clip(1, DEFAULT_TOL * scale, scale)
        elif is_relative:
            tol *= jnp.minimum(scale, 1)
        elif not dual.machine.has_labels:
            tol *= jnp.minimum(max_upper, 1)
        return KKT(
            tol=lax.stop_gradient(jnp.asarray(tol, dual.signs.dtype)),
            is_tight=(is_differentiated(dual) & implicit) | dual.tight,
            diagonal=diagonal,
            max_diagonal=max_diagonal,
            unit=unit,
            score_size=score_size,
            hard=max_upper == jnp.inf,
            is_default=is_default,
            finds_margin=dual.machine.finds_margin,
        )

    def product_rounding(self, squares: Array) -> Array:
        """The rounding error to expect in ``Kv``, given ``Σvᵢ²Kᵢᵢ``."""
        return _ROUNDINGS * jnp.finfo(squares.dtype).eps * jnp.sqrt(self.max_diagonal) * jnp.sqrt(squares)

    def limits(self, problem: DualForm, point: Point, stalled: Any = False) -> Limits:
        alpha, unit = problem.alpha(point), self.unit + problem.margin_score(point)
        terms = [alpha * (alpha * self.diagonal), problem.quadratic_terms(point), point.x]
        squares, squared_norm, total = reductions(terms, [])
        rounding = self.product_rounding(squares) + _ROUNDINGS * jnp.finfo(alpha.dtype).eps * unit
        enough = self.tol * unit if self.finds_margin else self.tol
        aim = jnp.where(self.is_tight & ~jnp.bool_(stalled), jnp.minimum(enough, _TIGHT_TOL * unit), enough)
        floor = jnp.minimum(rounding * jnp.where(stalled, _STALLED_MARGIN, 1), MAX_ROUNDING * unit)
        allowed = jnp.maximum(aim, floor if self.is_default else jnp.minimum(floor, enough))
        return Limits(allowed, rounding, unit, jnp.where(total > 0, 4 * squared_norm / total / total, jnp.inf))

    def may_have_converged(self, problem: DualForm, iterate: Iterate) -> Array:
        return self.check_convergence(problem, iterate, jnp.bool_(False)).status != RUNNING

    def check_convergence(self, problem: DualForm, iterate: Iterate, stalled: Array) -> Termination:
        point = iterate.point
        allowed, rounding, unit, hull_distance = self.limits(problem, point, stalled)
        violation = iterate.optimality * unit if self.finds_margin else iterate.optimality
        if self.finds_margin:
            is_lost = jnp.maximum(violation, rounding) > jnp.maximum(allowed, MAX_ROUNDING * unit)
            no_margin = jnp.where(stalled, is_lost, jnp.maximum(unit, violation) <= rounding)
        else:
            least = jnp.where(stalled, _TOUCHING_IF_STALLED, _TOUCHING) * problem.eps * self.max_diagonal
            no_margin = self.hard & (hull_distance <= least)
        return Termination(status_if(no_margin, Status.UNBOUNDED, status_if(violation <= allowed, Status.CONVERGED)))

    def checks_once(self, problem: DualForm) -> bool:
        return True

    @property
    def uses_whole_budget(self) -> Any:
        return self.tol == 0


def _score_size(dual: Dual, diagonal: Array) -> Array:
    """The spread of ``Kβ`` if every variable is at its upper bound, with random signs. NaN for a hard margin."""
    dual, diagonal = frozen((dual, diagonal))
    size = jnp.sqrt(jnp.max(diagonal)) * norm(dual.upper * jnp.sqrt(diagonal))
    if not dual.machine.starts_at_zero:
        size = jnp.minimum(size, jnp.max(diagonal) * jnp.sum(abs(dual.totals)))
    # What all the entries share only moves the intercept. With a small gamma that is nearly all of them.
    sample = dual.gram.block(jnp.arange(_SAMPLED_ROWS, dtype=jnp.int32) * dual.length // _SAMPLED_ROWS)
    highest, minus_lowest = reductions([], [sample, -sample])
    return size * jnp.minimum(or_one(divide(highest + minus_lowest, highest)), 1)
