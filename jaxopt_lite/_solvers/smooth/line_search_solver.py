"""The base of the line-search methods. With bounds, the search follows the projected path."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import MAX_TRIALS, Proposal, Solver, Update
from ..._data.arrays import clip, divide, largest
from ..._jax.backend import computed_once
from ..._jax.control import select
from ..._problems.composite import Composite
from ...line_search import Wolfe, _Bracket, _LineSearch, _Sample
from ..bounds import projected_gradient, zero_where_blocked

_TRIALS_PER_SEARCH = MAX_TRIALS // 2 - 2  # a step may need two searches, and a last trial for each
_MIN_FIRST_STEP = 1e-3  # relative to x


class Direction(NamedTuple):
    vector: Array  # scaled so that a step of 1 is the first to try
    memory: Any  # for the next direction
    step_size: Any = 1.0  # recorded in the history for a step of 1
    evaluations: Any = 0  # spent on finding the direction


class StepLengthSearch(NamedTuple):
    """The state of the search along one direction."""

    direction: Array
    step_size: Array  # see `Direction`
    bracket: _Bracket
    step: Array  # to try next
    trials: Array
    is_steepest: Array  # whether the direction is minus the gradient, so that there is none left to fall back on
    is_returning: Array  # whether the search has failed, and is going back to its best step

    @staticmethod
    def along(
        problem: Composite, point: Point, direction: Array, step_size: Any, is_steepest: bool
    ) -> "StepLengthSearch":
        direction = zero_where_blocked(problem, point.x, direction, direction)
        one = jnp.ones_like(point.value)
        return StepLengthSearch(
            direction=direction,
            step_size=one * step_size,
            bracket=_Bracket.empty(one),
            step=one,
            trials=jnp.int32(0),
            is_steepest=jnp.bool_(is_steepest),
            is_returning=jnp.bool_(False),
        )

    @staticmethod
    def steepest(problem: Composite, point: Point) -> "StepLengthSearch":
        """Start from a gradient step of about unit length. A longer one could land on a plateau."""
        gradient = projected_gradient(problem, point)
        length = jnp.maximum(point.x.size**-0.5, _MIN_FIRST_STEP * point.x_norm)
        step_size = divide(length, point.grad_norm if problem.term is None else largest(gradient))
        return StepLengthSearch.along(problem, point, -step_size * gradient, step_size, is_steepest=True)

    def is_blocked_at(self, problem: Composite, x: Array) -> Array:
        """Whether the path has met a bound by this point."""
        if problem.term is None:
            return jnp.bool_(False)
        return jnp.any(zero_where_blocked(problem, x, self.direction, self.direction) != self.direction)


class LineSearchState(NamedTuple):
    search: StepLengthSearch
    memory: Any


class _Conditions(NamedTuple):
    sample: _Sample  # the trial, as a point of φ
    slope_init: Array  # φ′(0)
    decreases: Array  # whether the sufficient-decrease condition holds
    is_last: Array  # whether further trials along this direction are of no use


class LineSearchSolver(Solver[Composite]):
    """A method that picks a direction and searches along it. A subclass defines `_direction`.

    The first step follows the gradient. So does the next after any direction that fails or leads uphill.
    """

    @property
    def _line_search(self) -> _LineSearch:
        return Wolfe()

    def _init_memory(self, problem: Composite, point: Point, step_size: Array) -> Any:
        """The memory before the first step. ``step_size`` is a guess at the inverse curvature."""
        return None

    @abstractmethod
    def _direction(self, problem: Composite, memory: Any, trial: Trial) -> Direction:
        """The direction from ``trial.point``, which a step from ``trial.origin`` has just reached.

        A warm start calls this with the old memory and a step of zero.
        """

    def _init(self, problem: Composite, point: Point, warm: LineSearchState | None) -> LineSearchState:
        if warm is None:
            search = StepLengthSearch.steepest(problem, point)
            return LineSearchState(search, self._init_memory(problem, point, search.step_size))
        zero_step = problem.compare(point, point.x, point.value, point.gradient)
        return self._update(problem, warm, zero_step).state

    def _propose(self, problem: Composite, point: Point, state: LineSearchState) -> Proposal:
        x = point.x + state.search.step * state.search.direction
        bounds = problem.bounds(point.x)
        return Proposal(x if bounds is None else clip(x, *bounds), state)

    def _accepts(self, problem: Composite, state: LineSearchState, trial: Trial) -> Array:
        search = state.search
        sample, slope_init, decreases, is_last = self._conditions(problem, search, trial)
        # The curvature condition may have no solution if φ starts level or is unbounded below, or beyond a bound.
        waived = search.is_returning | (slope_init == 0) | (trial.distance > problem.divergence_radius)
        waived |= search.is_blocked_at(problem, trial.point.x)
        meets_conditions = decreases & (self._line_search._curvature_condition(sample, slope_init, is_last) | waived)
        # An escape move along a curved valley can start uphill, and still end lower.
        has_crossed_a_rise = (slope_init > 0) & (trial.change < -trial.rounding) & trial.point.finite
        return meets_conditions | has_crossed_a_rise

    def _update(self, problem: Composite, state: LineSearchState, trial: Trial) -> Update:
        direction = self._direction(problem, state.memory, trial)
        search = StepLengthSearch.along(problem, trial.point, direction.vector, direction.step_size, is_steepest=False)
        step_size = state.search.step * state.search.step_size
        return Update(LineSearchState(search, direction.memory), step_size, evaluations=direction.evaluations)

    def _backtrack(self, problem: Composite, state: LineSearchState, trial: Trial) -> Update:
        search = state.search
        sample, slope_init, decreases, is_last = self._conditions(problem, search, trial)
        is_last = computed_once(is_last)
        too_short = computed_once((decreases & (sample.slope < 0)) | (trial.distance == 0))
        bracket = search.bracket.narrowed(sample, slope_init, too_short)

        # A search that fails returns to its best step if that decrease exceeds rounding. Otherwise it restarts along
        # the gradient.
        returns = is_last & ~search.is_returning & (bracket.low.change < -trial.rounding)
        failed = (is_last | search.is_returning) & ~returns
        step = jnp.where(returns, bracket.low.step, self._line_search._next_step(bracket, slope_init, search.trials))
        continued = search._replace(bracket=bracket, step=step, trials=search.trials + 1, is_returning=returns)
        next_search = select(failed, StepLengthSearch.steepest(problem, trial.origin), continued)
        status = status_if(failed & search.is_steepest, Status.STALLED)
        return Update(state._replace(search=next_search), status=status)

    def _escape(self, problem: Composite, point: Point, state: LineSearchState, move: Array) -> LineSearchState | None:
        return state._replace(search=StepLengthSearch.along(problem, point, move, 1.0, is_steepest=False))

    def _conditions(self, problem: Composite, search: StepLengthSearch, trial: Trial) -> _Conditions:
        # Slopes are taken along the actual step, after rounding and after projection.
        per_step = 1 / search.step
        slope_init = trial.slope_init * per_step
        sample = _Sample(search.step, trial.change, trial.slope * per_step)
        decreases = self._line_search._sufficient_decrease(sample, slope_init) & (sample.change < 0) & (slope_init <= 0)
        # Beyond a bound, steps of many lengths are projected to one point.
        repeats = search.bracket.repeats(sample) & ~search.is_blocked_at(problem, trial.point.x)
        at_rounding = search.bracket.closed & ((trial.distance == 0) | repeats)
        uphill = (slope_init > 0) & (problem.term is None)  # a projected path may still descend for a shorter step
        out_of_trials = (search.trials >= _TRIALS_PER_SEARCH) & ~search.is_returning
        is_last = at_rounding | uphill | out_of_trials
        return _Conditions(sample, slope_init, decreases, is_last)


class Secant(NamedTuple):
    """A secant pair. All its fields are zero unless the curvature condition ``sᵀy > 0`` holds."""

    s: Array  # the change in x
    y: Array  # the change in the gradient
    sy: Array

    @staticmethod
    def of(trial: Trial) -> "Secant":
        sy = trial.slope - trial.slope_init
        is_curved = (sy > jnp.finfo(sy.dtype).tiny) & (sy < jnp.inf)
        s = trial.point.x - trial.origin.x
        y = trial.point.gradient - trial.origin.gradient
        return Secant(*(jnp.where(is_curved, part, 0) for part in (s, y, sy)))
