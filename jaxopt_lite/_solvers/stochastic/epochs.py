"""The base of the stochastic solvers, whose trial is a whole epoch."""

import dataclasses
from abc import abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._core.solver import Proposal, Solver, Update
from ..._problems.composite import Composite


class Epoch(NamedTuple):
    """The outcome of an epoch."""

    x: Array
    method: Any  # the subclass's own state
    step_size: Any  # for the history
    passes: float  # over the data


class EpochState(NamedTuple):
    method: Any
    epochs: Array  # tried so far
    step_size: Array  # of the last one
    passes: Array  # over the data, and not yet counted as evaluations


class Stochastic(Solver[Composite]):
    """A method whose step is an epoch. `minimize_stochastic` hands it its batches."""

    _batches: Any = dataclasses.field(default=None, init=False, repr=False)

    _terms = "all"

    @property
    def _monotone(self) -> bool:
        return False

    @abstractmethod
    def _init_method(self, problem: Composite, point: Point) -> Any: ...

    @abstractmethod
    def _epoch(self, problem: Composite, point: Point, state: EpochState, order: Array) -> Epoch:
        """One pass over the rows, in this order."""

    def _init(self, problem: Composite, point: Point, warm: None) -> EpochState:
        if self._batches is None:
            raise TypeError(f"{type(self).__name__} works on batches of data. Use it with minimize_stochastic.")
        zero = jnp.zeros_like(point.value)
        return EpochState(self._init_method(problem, point), jnp.int32(0), zero, zero)

    def _propose(self, problem: Composite, point: Point, state: EpochState) -> Proposal:
        epoch = self._epoch(problem, point, state, self._batches.order(state.epochs))
        uncounted = state.passes % 1 + epoch.passes  # the last trial counted only its whole passes
        return Proposal(epoch.x, EpochState(epoch.method, state.epochs + 1, epoch.step_size, uncounted))

    def _update(self, problem: Composite, state: EpochState, trial: Trial) -> Update:
        passes = state.passes.astype(jnp.int32)
        return Update(state, state.step_size, evaluations=passes, is_paused=state.step_size == 0)

    def _backtrack(self, problem: Composite, state: EpochState, trial: Trial) -> Update:
        return super()._backtrack(problem, state, trial)._replace(evaluations=state.passes.astype(jnp.int32))
