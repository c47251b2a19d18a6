"""The interface between a solver and the loop."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data import checks
from .._jax.module import Module, PyTree
from .problem import Point, Problem, Trial
from .result import RUNNING, Status

MAX_TRIALS = 60  # trips that a solver may spend on one step


class Update(NamedTuple):
    state: Any
    step_size: Any = 0.0  # of an accepted step
    halt: Any = RUNNING  # or the reason why the solver cannot go on
    evaluations: Any = 0  # beyond the trial's own


class Solver(Module):
    """A method's settings. It proposes points; the loop decides when to stop."""

    _max_steps: ClassVar[int] = 10_000  # the default budget
    _takes: ClassVar[str] = "none"  # which terms: "none", "box" or "all"

    @property
    def _descends(self) -> bool:
        """Whether every step lowers the value, up to rounding, so that the last point is the best."""
        return True

    def _check_inputs(self, x0: PyTree, term: PyTree) -> None:
        """Refuse a start or a term by its values, which are known only before the solve is traced."""

    def _check(self, problem: Problem, x: Array) -> None:
        """Refuse a problem that this solver cannot solve."""

    def _enter(self, problem: Problem, x: Array) -> Array:
        """The start, moved into the term's domain."""
        return problem.enter(x)

    def _start(self, problem: Problem, point: Point) -> Any:
        """The first state."""
        raise NotImplementedError

    def _try(self, problem: Problem, point: Point, state: Any) -> tuple[Trial, Any]:
        """The next trial, and the state after making it. A solver whose trial is a long computation overrides this."""
        return problem.attempt(self._ask(problem, point, state), point), state

    def _ask(self, problem: Problem, point: Point, state: Any) -> Array:
        """Where to evaluate next. With one trial a trip, no ``vmap`` member waits for another's line search."""
        raise NotImplementedError

    def _accepts(self, problem: Problem, state: Any, trial: Trial) -> Array:
        """Whether the trial becomes the next point. Its value and gradient may not be finite."""
        raise NotImplementedError

    def _advance(self, problem: Problem, point: Point, state: Any, trial: Trial) -> Update:
        """Move from ``point`` to an accepted trial."""
        raise NotImplementedError

    def _retry(self, problem: Problem, point: Point, state: Any, trial: Trial) -> Update:
        """Stay at ``point`` after a rejected trial."""
        raise NotImplementedError

    def _redirect(self, problem: Problem, point: Point, state: Any, move: Array) -> Any:
        """The state that tries ``point.x + move`` next, or None if this method takes no such advice."""
        return None


def checked_step(step: Any) -> Any:
    """A step size, or a schedule of them."""
    return step if callable(step) else checks.positive("step", step)


def step_at(step: Any, count: Array, like: Array) -> Array:
    """The step size after ``count`` steps. A schedule that turns negative gives NaN."""
    size = jnp.asarray(step(count) if callable(step) else step, like.dtype)
    if size.ndim:
        raise ValueError(f"A schedule must return a single number, but returned shape {size.shape}.")
    return jnp.where(size >= 0, size, jnp.nan) if callable(step) else size


def stalled_if(stuck: Array) -> Array:
    return jnp.where(stuck, jnp.int32(Status.STALLED), jnp.int32(RUNNING))


def moves(problem: Problem, trial: Trial) -> Array:
    """Whether a method with a fixed step can take the trial."""
    # The derivative of an unrolled run can still be converging when its iterates have stopped moving.
    return trial.point.finite & ((trial.distance > 0) | problem.unrolled)


def cannot_move(trial: Trial) -> Array:
    """Why it cannot."""
    return jnp.where(trial.point.finite, jnp.int32(Status.STALLED), jnp.int32(Status.NONFINITE))
