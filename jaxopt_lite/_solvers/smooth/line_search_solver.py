"""What all line-search methods share: the search, along a path projected onto the bounds if there are any."""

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

_TRIALS_A_SEARCH = MAX_TRIALS // 2 - 2  # a step may need two, and a last trial for each
_MIN_FIRST_STEP = 1e-3  # relative to x


class Direction(NamedTuple):
    vector: Array  # scaled so that a step of 1 is the first to try
    memory: Any  # for the next direction
    step_size: Any = 1.0  # what the history shows for a step of 1
    evaluations: Any = 0  # spent on finding it


class Search(NamedTuple):
    direction: Array
    step_size: Array  # see `Direction`
    bracket: _Bracket
    step: Array  # to try next
    trials: Array
    is_steepest: Array  # whether the direction is minus the gradient, so that there is none left to fall back on
    is_returning: Array  # whether the search has failed, and is going back to its best step

    @staticmethod
    def along(problem: Composite, point: Point, direction: Array, step_size: Any, is_steepest: bool) -> "Search":
        direction = zero_where_blocked(problem, point.x, direction, direction)
        one = jnp.ones_like(point.value)
        flags = jnp.bool_(is_steepest), jnp.bool_(False)
        return Search(direction, one * step_size, _Bracket.empty(one), one, jnp.int32(0), *flags)

    @staticmethod
    def steepest(problem: Composite, point: Point) -> "Search":
        """A gradient step of about unit length. A longer one could land on a plateau."""
        gradient = projected_gradient(problem, point)
        length = jnp.maximum(point.x.size**-0.5, _MIN_FIRST_STEP * point.x_norm)
        step_size = divide(length, point.grad_norm if problem.term is None else largest(gradient))
        return Search.along(problem, point, -step_size * gradient, step_size, is_steepest=True)


class LineSearchState(NamedTuple):
    search: Search
    memory: Any


class _Judgement(NamedTuple):
    sample: _Sample  # the trial, as a point of φ
    slope_init: Array  # φ′(0)
    decreases: Array  # whether it lowers the value enough
    is_last: Array  # whether further trials along this direction are of no use


class LineSearchSolver(Solver[Composite]):
    """A method that picks a direction and searches along it. A subclass defines `_direction`.

    The first step follows the gradient. So does the next after any direction that fails or leads uphill.
    """

    @property
    def _line_search(self) -> _LineSearch:
        return Wolfe()

    def _init_memory(self, problem: Composite, point: Point, step_size: Array) -> Any:
        """The memory before the first step, whose size is a guess at one over the curvature."""
        return None

    @abstractmethod
    def _direction(self, problem: Composite, memory: Any, trial: Trial) -> Direction:
        """The direction from ``trial.point``, which a step from ``trial.origin`` has just reached.

        A warm start calls this with the old memory and a step of zero.
        """

    def _init(self, problem: Composite, point: Point, warm: LineSearchState | None) -> LineSearchState:
        if warm is None:
            search = Search.steepest(problem, point)
            return LineSearchState(search, self._init_memory(problem, point, search.step_size))
        return self._update(problem, warm, problem.compare(point, point.x, point.value, point.gradient)).state

    def _propose(self, problem: Composite, point: Point, state: LineSearchState) -> Proposal:
        x, bounds = point.x + state.search.step * state.search.direction, problem.bounds(point.x)
        return Proposal(x if bounds is None else clip(x, *bounds), state)

    def _accepts(self, problem: Composite, state: LineSearchState, trial: Trial) -> Array:
        search = state.search
        sample, slope_init, decreases, is_last = self._judge(problem, search, trial)
        # No step need flatten the slope if there is no minimum, or once the path has met a bound.
        waived = search.is_returning | (trial.distance > problem.horizon)
        if problem.term is not None:
            direction = search.direction
            waived |= jnp.any(zero_where_blocked(problem, trial.point.x, direction, direction) != direction)
        return decreases & (self._line_search._curvature_condition(sample, slope_init, is_last) | waived)

    def _update(self, problem: Composite, state: LineSearchState, trial: Trial) -> Update:
        direction = self._direction(problem, state.memory, trial)
        search = Search.along(problem, trial.point, direction.vector, direction.step_size, is_steepest=False)
        step_size = state.search.step * state.search.step_size
        return Update(LineSearchState(search, direction.memory), step_size, evaluations=direction.evaluations)

    def _backtrack(self, problem: Composite, state: LineSearchState, trial: Trial) -> Update:
        search = state.search
        sample, slope_init, decreases, is_last = self._judge(problem, search, trial)
        is_last = computed_once(is_last)
        too_short = computed_once((decreases & (sample.slope < 0)) | (trial.distance == 0))
        bracket = search.bracket.narrowed(sample, slope_init, too_short)

        # A search that fails returns to its best step if that is a real gain, or else starts again downhill.
        returns = is_last & ~search.is_returning & (bracket.low.change < -trial.rounding)
        failed = (is_last | search.is_returning) & ~returns
        step = jnp.where(returns, bracket.low.step, self._line_search._next_step(bracket, slope_init, search.trials))
        continued = search._replace(bracket=bracket, step=step, trials=search.trials + 1, is_returning=returns)
        following = select(failed, Search.steepest(problem, trial.origin), continued)
        return Update(state._replace(search=following), status=status_if(failed & search.is_steepest, Status.STALLED))

    def _escape(self, problem: Composite, point: Point, state: LineSearchState, move: Array) -> LineSearchState | None:
        return state._replace(search=Search.along(problem, point, move, 1.0, is_steepest=False))

    def _judge(self, problem: Composite, search: Search, trial: Trial) -> _Judgement:
        # Slopes are taken along the move that was really made, after rounding and after projection.
        per_step = 1 / search.step
        slope_init, sample = trial.slope_init * per_step, _Sample(search.step, trial.change, trial.slope * per_step)
        decreases = self._line_search._sufficient_decrease(sample, slope_init) & (sample.change < 0) & (slope_init <= 0)
        at_rounding = search.bracket.closed & ((trial.distance == 0) | search.bracket.repeats(sample))
        uphill = (slope_init > 0) & (problem.term is None)  # a projected path may be uphill only this far out
        is_last = at_rounding | uphill | ((search.trials >= _TRIALS_A_SEARCH) & ~search.is_returning)
        return _Judgement(sample, slope_init, decreases, is_last)


class Secant(NamedTuple):
    """A step and its effect. All are zero unless they show positive curvature."""

    s: Array  # the change in x
    y: Array  # the change in the gradient
    sy: Array

    @staticmethod
    def of(trial: Trial) -> "Secant":
        sy = trial.slope - trial.slope_init
        is_curved = (sy > jnp.finfo(sy.dtype).tiny) & (sy < jnp.inf)
        s, y = trial.point.x - trial.origin.x, trial.point.gradient - trial.origin.gradient
        return Secant(*(jnp.where(is_curved, part, 0) for part in (s, y, sy)))
