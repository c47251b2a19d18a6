"""What all line-search methods share: the search, along a path projected onto the bounds if there are any."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem, Trial
from .._core.solver import MAX_TRIALS, Solver, Update, stalled_if
from .._data.arrays import clip, divide, largest
from .._jax.control import select
from ..line_search import Wolfe, _Bracket, _LineSearch, _Sample


class Search(NamedTuple):
    direction: Array
    scale: Array  # turns a step along the direction into the step size that is reported
    bracket: _Bracket
    step: Array  # to try next
    trials: Array
    steepest: Array  # whether the direction owes nothing to the method's memory

    @property
    def settling(self) -> Array:
        """Whether the search has failed, and is going back to its best step."""
        return self.trials < 0

    @staticmethod
    def along(problem: Problem, point: Point, direction: Array, scale: Any, steepest: Any) -> "Search":
        direction = without_blocked(problem, point.x, direction, direction)
        one = jnp.ones_like(point.value)
        return Search(direction, one * scale, _Bracket.empty(one), one, jnp.int32(0), jnp.bool_(steepest))


class Advice(NamedTuple):
    memory: Any
    direction: Array  # scaled so that a step of 1 is the first to try
    scale: Any = 1.0
    evaluations: Any = 0


class Descent(Solver):
    """A method that picks a direction and searches along it."""

    @property
    def _line_search(self) -> _LineSearch:
        return Wolfe()

    def _remember(self, point: Point, scale: Array) -> Any:
        """The first memory. ``scale`` is a guess at one over the curvature."""
        return None

    def _advise(self, problem: Problem, memory: Any, old: Point, trial: Trial) -> Advice:
        """The direction from an accepted trial."""
        raise NotImplementedError

    def _start(self, problem: Problem, point: Point) -> tuple[Search, Any]:
        direction, scale = _steepest(problem, point)
        return Search.along(problem, point, direction, scale, True), self._remember(point, scale)

    def _redirect(self, problem: Problem, point: Point, state: Any, move: Array) -> tuple[Search, Any] | None:
        return Search.along(problem, point, move, 1.0, False), state[1]

    def _ask(self, problem: Problem, point: Point, state: tuple[Search, Any]) -> Array:
        x, bounds = point.x + state[0].step * state[0].direction, problem.bounds(point.x)
        return x if bounds is None else clip(x, *bounds)

    def _accepts(self, problem: Problem, state: tuple[Search, Any], trial: Trial) -> Array:
        search = state[0]
        sample, slope, decreased, last = self._read(problem, search, trial)
        # No step need flatten the slope if there is no minimum, or once the path has met a bound.
        waived = search.settling | (trial.distance > problem.horizon)
        if problem.term is not None:
            direction = search.direction
            waived |= jnp.any(without_blocked(problem, trial.point.x, direction, direction) != direction)
        return decreased & (self._line_search._long_enough(sample, slope, last) | waived)

    def _advance(self, problem: Problem, point: Point, state: tuple[Search, Any], trial: Trial) -> Update:
        search, memory = state
        advice = self._advise(problem, memory, point, trial)
        following = Search.along(problem, trial.point, advice.direction, advice.scale, False)
        return Update((following, advice.memory), search.step * search.scale, evaluations=advice.evaluations)

    def _retry(self, problem: Problem, point: Point, state: tuple[Search, Any], trial: Trial) -> Update:
        search, memory = state
        sample, slope, decreased, last = self._read(problem, search, trial)
        bracket = search.bracket.narrowed(sample, slope, (decreased & (sample.slope < 0)) | (trial.distance == 0))
        # A search that fails settles for its best step if that is a real gain, or else starts again downhill.
        settle = last & ~search.settling & (bracket.low.change < -trial.rounding)
        failed = (last | search.settling) & ~settle
        going_on = search._replace(
            bracket=bracket,
            step=jnp.where(settle, bracket.low.step, self._line_search._next_step(bracket, slope, search.trials)),
            trials=jnp.where(settle, -1, search.trials + 1),
        )
        following = select(failed, Search.along(problem, point, *_steepest(problem, point), True), going_on)
        return Update((following, memory), halt=stalled_if(failed & search.steepest))

    def _read(self, problem: Problem, search: Search, trial: Trial) -> tuple[_Sample, Array, Array, Array]:
        """The trial as a point of ``φ``, ``φ′(0)``, whether it is low enough, and whether it must be the last."""
        # Slopes are taken along the move that was really made, after rounding and after projection.
        reach = 1 / search.step
        slope, sample = trial.before * reach, _Sample(search.step, trial.change, trial.after * reach)
        decreased = self._line_search._decreases(sample, slope) & (sample.change < 0) & (slope <= 0)
        in_vain = search.bracket.closed & ((trial.distance == 0) | search.bracket.repeats(sample))
        in_vain |= (slope > 0) & (problem.term is None)  # uphill, though a projected path may turn so further out
        return sample, slope, decreased, in_vain | (search.trials >= MAX_TRIALS // 2 - 2)


def without_blocked(problem: Problem, x: Array, direction: Array, vector: Array) -> Array:
    """``vector``, with zeros where a bound keeps ``x`` from moving in the direction."""
    bounds = problem.bounds(x)
    return vector if bounds is None else jnp.where(jnp.where(direction < 0, x <= bounds[0], x >= bounds[1]), 0, vector)


def free_gradient(problem: Problem, point: Point) -> Array:
    return without_blocked(problem, point.x, -point.gradient, point.gradient)


def secant(old: Point, trial: Trial) -> tuple[Array, Array, Array]:
    """The step ``s``, the change ``y`` in the gradient, and ``s·y``. All are 0 unless they show positive curvature."""
    sy = trial.after - trial.before
    curved = (sy > jnp.finfo(sy.dtype).tiny) & (sy < jnp.inf)
    s, y = trial.point.x - old.x, trial.point.gradient - old.gradient
    return jnp.where(curved, s, 0), jnp.where(curved, y, 0), jnp.where(curved, sy, 0)


def _steepest(problem: Problem, point: Point) -> tuple[Array, Array]:
    """A gradient step of about unit length, and its step size. A bolder one could land on a plateau."""
    gradient, reach = free_gradient(problem, point), jnp.maximum(point.x.size**-0.5, 1e-3 * point.extent)
    scale = divide(reach, point.steepness if problem.term is None else largest(gradient))
    return -scale * gradient, scale
