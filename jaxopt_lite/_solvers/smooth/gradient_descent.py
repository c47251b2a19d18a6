"""Steepest descent."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._data import checks
from ..._data.arrays import divide, inner
from ..._problems.composite import Composite
from ...line_search import Wolfe, _LineSearch
from .line_search_solver import Direction, LineSearchSolver, Secant

_WOLFE = Wolfe()


class GradientDescent(Solver[Composite]):
    """``x ← x − η·∇fun(x)``, never accelerated. It takes no term.

    Args:
        step: A fixed ``η``, such as ``1/L``, or a rule from `jaxopt_lite.line_search`. A rule's first trial is
            one over the curvature along the previous step.

    >>> result = jl.minimize(jnp.square, 1.0, solver=jl.GradientDescent(0.25), tol=0, max_steps=3)
    >>> print(result.x)
    0.125
    """

    step: Any = _WOLFE

    _max_steps = 100_000

    def __post_init__(self) -> None:
        if isinstance(self.step, type):
            raise TypeError(f"step must be a number or a line search: write {self.step.__name__}(), with brackets.")
        if not isinstance(self.step, _LineSearch):
            checks.assign(self, step=checks.positive("step", self.step))

    @property
    def _monotone(self) -> bool:
        return isinstance(self.step, _LineSearch)

    @property
    def _method(self) -> Solver[Composite]:
        return _SearchedStep(self.step) if isinstance(self.step, _LineSearch) else _FixedStep(self.step)

    def _init(self, problem: Composite, point: Point, warm: Any) -> Any:
        return self._method._init(problem, point, warm)

    def _propose(self, problem: Composite, point: Point, state: Any) -> Proposal:
        return self._method._propose(problem, point, state)

    def _accepts(self, problem: Composite, state: Any, trial: Trial) -> Array:
        return self._method._accepts(problem, state, trial)

    def _update(self, problem: Composite, state: Any, trial: Trial) -> Update:
        return self._method._update(problem, state, trial)

    def _backtrack(self, problem: Composite, state: Any, trial: Trial) -> Update:
        return self._method._backtrack(problem, state, trial)


class _FixedStep(Solver[Composite]):
    step: Array

    def _init(self, problem: Composite, point: Point, warm: None) -> None:
        return None

    def _propose(self, problem: Composite, point: Point, state: None) -> Proposal:
        return Proposal(point.x - self.step * point.gradient, state)

    def _update(self, problem: Composite, state: None, trial: Trial) -> Update:
        return Update(state, self.step, status_if(trial.distance == 0, Status.STALLED))


class _SearchedStep(LineSearchSolver):
    """A line search from the Barzilai–Borwein step size ``sᵀy / yᵀy``. The memory is the last such size."""

    search: _LineSearch

    @property
    def _line_search(self) -> _LineSearch:
        return self.search

    def _init_memory(self, problem: Composite, point: Point, step_size: Array) -> Array:
        return step_size

    def _direction(self, problem: Composite, memory: Array, trial: Trial) -> Direction:
        _, y, sy = Secant.of(trial)
        scale = divide(1, trial.origin.grad_norm)  # keeps yᵀy in range
        barzilai_borwein = divide(scale * sy, inner(scale * y, y))
        twice_as_far = divide(2 * trial.distance, trial.point.grad_norm)
        without_curvature = jnp.where(trial.distance > 0, twice_as_far, memory)
        step_size = jnp.where(sy > 0, barzilai_borwein, without_curvature)
        return Direction(-step_size * trial.point.gradient, memory=step_size, step_size=step_size)
