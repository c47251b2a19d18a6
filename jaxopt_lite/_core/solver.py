"""The interface between a solver and the loop."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._jax.module import Module, PyTree
from .._jax.tracing import call_releasing_constants
from .problem import AnyPoint, P, Trial
from .result import RUNNING, Status

MAX_TRIALS = 60  # the most trials that a solver may spend on one step


class Proposal(NamedTuple):
    """The next point to try."""

    x: Array
    state: Any
    value_and_gradient: tuple[Array, Array] | None = None  # at x, from a solver that has them as a by-product


class Update(NamedTuple):
    """A solver's answer to a trial."""

    state: Any
    step_size: Any = 0.0  # for the history, if the step was accepted
    status: Any = RUNNING  # or the reason why the solver cannot go on
    evaluations: Any = 0  # in addition to the trial's own
    hidden_progress: Any = False  # whether an accepted step made progress that neither x nor the value shows yet
    point: AnyPoint | None = None  # replaces the current point, if the solver has added to what it records
    is_paused: Any = False  # whether a schedule made the step zero, which is neither progress nor a stall
    steps: Any = 1  # how many the accepted trial counts as: see `Solver._with_budget`
    distance: Array | None = None  # of the last move, if the accepted trial was made of several


class Solver(Module, ABC, Generic[P]):
    """A method with its settings. The solver proposes points; the loop evaluates them, and decides when to stop.

    A method defines `_init`, `_propose` and `_update`. One that can reject a finite trial, as a line search or a trust
    region does, adds `_accepts` and `_backtrack`. Its state is any pytree of arrays with fixed shapes.
    """

    _max_steps: ClassVar[int] = 10_000  # the default budget
    _terms: ClassVar[Literal["none", "bounds", "all"]] = "none"  # the terms that it accepts
    _is_quicker_in_turn: ClassVar[bool] = False  # whether a vmap of one-kernel solves should run them sequentially

    @classmethod
    def _default_for(cls, problem: P) -> "Solver[P]":
        """The method with its default settings, as `Loop.successors` runs it."""
        return cls()

    @property
    def _monotone(self) -> bool:
        """Whether every step lowers the merit, up to rounding. If not, the loop keeps the best point too."""
        return True

    @abstractmethod
    def _init(self, problem: P, point: AnyPoint, warm: Any) -> Any:
        """The first state. ``warm`` is None, or the last state on a nearby problem. Raise to refuse the problem."""

    @abstractmethod
    def _propose(self, problem: P, point: AnyPoint, state: Any) -> Proposal:
        """One trial from the current point. With no inner loop, no ``vmap`` member waits for another's search."""

    def _accepts(self, problem: P, state: Any, trial: Trial) -> Array:
        """Whether the trial becomes the next point. Its value and gradient may not be finite."""
        return trial.point.finite & jnp.isfinite(trial.point.x_norm)

    @abstractmethod
    def _update(self, problem: P, state: Any, trial: Trial) -> Update:
        """Move to an accepted trial."""

    def _backtrack(self, problem: P, state: Any, trial: Trial) -> Update:
        """Stay at the current point after a rejected trial. The number of rejections must be bounded."""
        return Update(state, status=Status.NONFINITE.value)

    def _escape(self, problem: P, point: AnyPoint, state: Any, move: Array) -> Any:
        """The state that tries ``point.x + move`` next, or None if the method must keep to its own steps."""
        return None

    def _needs_fallback(self, state: Any) -> Array | None:
        """Whether `_fall_back` must run before the next trial. None if the method has no fallback."""
        return None

    def _fall_back(self, problem: P, point: AnyPoint, state: Any) -> Update:
        """Do costly work that few solves need. An eager solve compiles it only if it is reached.

        `_needs_fallback` must be false of the new state, even if the run ends, or the driver would repeat this phase.
        Only `_update` and `_backtrack` may ask for it, and it cannot move the point.
        """
        raise NotImplementedError

    def _with_budget(self, state: Any, max_steps: Any, shows_each_step: bool) -> Any:
        """The first state of a method that takes many cheap steps in a trial. It must keep within ``max_steps``.

        If the run ``shows_each_step``, as a history does, a trial must take only one.
        """
        return state

    def _check_start(self, x0: PyTree, term: PyTree) -> None:
        """Refuse a start or a term by its values, which are known only before the solve is traced."""

    def _start(self, problem: P, x: Array) -> AnyPoint:
        """The first point, for a guess that may be outside the domain."""
        return problem.evaluate(problem.feasible(x))


def step_size_at(step: Any, count: Array, like: Array) -> Array:
    """A fixed step size, or that of a schedule after ``count`` steps. A schedule that turns negative gives NaN."""
    size = jnp.asarray(call_releasing_constants(step, count) if callable(step) else step, like.dtype)
    if size.ndim:
        raise ValueError(f"A schedule must return a single number, but returned shape {size.shape}.")
    return jnp.where(size >= 0, size, jnp.nan) if callable(step) else size
