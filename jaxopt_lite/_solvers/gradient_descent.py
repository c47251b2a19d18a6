"""Steepest descent."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem, Trial
from .._core.solver import Update, cannot_move, moves
from .._data import checks
from .._data.arrays import divide, reductions
from ..line_search import Wolfe, _LineSearch
from .descent import Advice, Descent, secant

_WOLFE = Wolfe()


class GradientDescent(Descent):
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
        if not self._searches:
            checks.assign(self, step=checks.positive("step", self.step))

    @property
    def _searches(self) -> bool:
        return isinstance(self.step, _LineSearch)

    @property
    def _descends(self) -> bool:
        return self._searches

    @property
    def _line_search(self) -> _LineSearch:
        return self.step

    def _start(self, problem: Problem, point: Point) -> Any:
        return super()._start(problem, point) if self._searches else None

    def _ask(self, problem: Problem, point: Point, state: Any) -> Array:
        return super()._ask(problem, point, state) if self._searches else point.x - self.step * point.gradient

    def _accepts(self, problem: Problem, state: Any, trial: Trial) -> Array:
        return super()._accepts(problem, state, trial) if self._searches else moves(problem, trial)

    def _advance(self, problem: Problem, point: Point, state: Any, trial: Trial) -> Update:
        return super()._advance(problem, point, state, trial) if self._searches else Update(None, self.step)

    def _retry(self, problem: Problem, point: Point, state: Any, trial: Trial) -> Update:
        return super()._retry(problem, point, state, trial) if self._searches else Update(None, halt=cannot_move(trial))

    def _advise(self, problem: Problem, memory: None, old: Point, trial: Trial) -> Advice:
        _, y, sy = secant(old, trial)
        unit = divide(1, old.steepness)  # keeps y·y in range
        (yy,) = reductions([unit * y * y], [])
        # One over the curvature (Barzilai and Borwein, 1988), or twice as far as before if there is none.
        step = jnp.where(sy > 0, divide(unit * sy, yy), divide(2 * trial.distance, trial.point.steepness))
        return Advice(None, -step * trial.point.gradient, step)

    def _redirect(self, problem: Problem, point: Point, state: Any, move: Array) -> None:
        return None
