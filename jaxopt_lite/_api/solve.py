"""The solve behind every entry point: the loop, then the derivative rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.derivative import Implicit, OnFace, Unrolled, differentiable
from .._core.loop import Loop
from .._core.objective import Objective
from .._core.problem import Problem
from .._core.record import ProgressBar, Recorder
from .._core.result import Result, Status
from .._core.solver import Solver
from .._core.stopping import Rule
from .._data import checks
from .._jax.module import PyTree, frozen
from .._jax.tracing import known_value
from .._solvers.choice import check_solver, default_solver


class Options(NamedTuple):
    """The keywords that all entry points share."""

    solver: Solver | None
    max_steps: Any  # a Python int where it fixes a shape; otherwise an array, in which -1 asks for the default
    history: bool | Callable[[PyTree], PyTree]
    progress: bool
    on_failure: str
    diff: Implicit | Unrolled

    @staticmethod
    def checked(solver: Any, max_steps: Any, history: Any, progress: Any, on_failure: Any, diff: Any) -> "Options":
        if on_failure not in ("warn", "raise", "ignore"):
            raise ValueError(f'on_failure must be "warn", "raise" or "ignore", but got {on_failure!r}.')
        if not isinstance(solver, Solver | None):
            raise TypeError(f"solver must be a solver object, such as jl.LBFGS(), or None, but got {solver!r}.")
        if not isinstance(diff, Implicit | Unrolled | None):
            raise TypeError(f"diff must be jl.Implicit(), jl.Unrolled() or None, but got {diff!r}.")
        if not (isinstance(history, bool) or callable(history)):
            raise TypeError(f"history must be True, False or a function of x, but got {history!r}.")
        if isinstance(diff, Unrolled) and max_steps is None:
            raise ValueError("Unrolled needs max_steps, since it sets aside room for every step.")
        budget = _budget(max_steps, fixes_shape=bool(history) or isinstance(diff, Unrolled))
        return Options(solver, budget, history, bool(progress), on_failure, diff or Implicit())

    def loop(self, problem: Problem, solver: Solver, rule: Rule, shown: Callable[[Array], PyTree]) -> Loop:
        """``shown`` turns the solver's vector into what a ``history`` function expects."""
        max_steps, keep = self.max_steps + (self.max_steps < 0) * (solver._max_steps + 1), self.history
        recorder = Recorder(max_steps + 1 if keep else None, (lambda x: keep(shown(x))) if callable(keep) else None)
        bar = ProgressBar(type(solver).__name__) if self.progress else None
        return Loop(problem, solver, rule, max_steps, recorder, bar)

    def trusts(self, status: Array) -> Array:
        """Whether the point reached may be differentiated as a solution."""
        return (status == Status.CONVERGED) | (self.on_failure == "ignore")


def _budget(max_steps: Any, fixes_shape: bool) -> Any:
    if max_steps is None:
        return -1 if fixes_shape else np.int32(-1)
    whole = checks.scalar("max_steps", max_steps, lambda m: m >= 0 and m == np.floor(m), "a whole number, at least 0")
    known = known_value(whole)
    if known is not None:
        return (int if fixes_shape else np.int32)(min(float(known), 2**31 - 1))
    if fixes_shape:
        raise ValueError("history and Unrolled need a concrete max_steps. Make it a static argument of your jit.")
    return jnp.maximum(max_steps, 0).astype(jnp.int32)


def checked_tol(tol: Any) -> Any:
    return None if tol is None else checks.scalar("tol", tol, lambda t: t >= 0, "at least 0, or None")


def solve(objective: Objective, x0: PyTree, term: PyTree, rule: Rule, options: Options) -> Result:
    """Solve, from checked inputs and under ``jit``."""
    problem = objective.problem(x0, term, unrolled=isinstance(options.diff, Unrolled))
    return solved(problem, problem.layout.ravel(x0), rule, options)


def solved(
    problem: Problem, x: Array, rule: Rule, options: Options, unbounded: Callable[[Array], Array] | None = None
) -> Result:
    """`solve`, on the vector. ``unbounded`` says whether the last point proves that there is no minimum."""
    layout, diff = problem.layout, options.diff
    solver = options.solver or default_solver(problem, x)
    check_solver(solver, problem, x)

    inputs = problem, x, solver, rule
    searched, x, solver, rule = inputs if problem.unrolled else frozen(inputs)
    searched, start = searched.starting_at(solver._enter(searched, x))
    run = options.loop(searched, solver, rule, layout.unravel).run(start)
    if unbounded is not None:
        run = run._replace(status=jnp.where(unbounded(frozen(run.at.point.x)), Status.UNBOUNDED.value, run.status))

    x, value, history = run.at.point.x, run.at.point.value, run.history
    if isinstance(diff, Unrolled):
        aux = problem.aux(x)
    else:
        x, value, aux, history = differentiable(OnFace(problem), diff, x, value, history, options.trusts(run.status))
    return Result(layout.unravel(x), value, aux, run.at.optimality, run.at.steps, run.evaluations, run.status, history)
