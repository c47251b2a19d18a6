"""A run of the working-set solver. An eager run takes one step a call, and compiles only the kinds that it needs."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._api.options import Options
from .._core.loop import Loop, LoopState
from .._data.arrays import or_one
from .._jax.compilation import compiled
from .._jax.module import frozen, updated
from .._jax.tracing import is_eager
from ._data import Data
from ._decomposition import Decomposition
from ._dual import Dual, DualSolution
from ._stopping import ViolationRule
from ._working_set import WorkingSet


class StepReport(NamedTuple):
    """The values that the host reads between two steps."""

    running: Array
    interior_point_is_due: Array
    relative_rounding: Array


class WorkingSetRun(NamedTuple):
    dual: Dual
    solver: WorkingSet
    state: LoopState

    @staticmethod
    def of(data: Data, start: Array | None, tol: Array | None, options: Options, max_entries: int) -> "WorkingSetRun":
        dual = Dual.of(data)
        rule = ViolationRule.of(dual, tol, implicit=True, is_relative=data.has_relative_tol)
        solver = WorkingSet(rule, Decomposition.of(dual, max_entries))
        dual, solver = frozen((dual, solver))
        loop = options.loop(dual, solver, solver.rule)
        if start is not None:
            point = loop.start_point(dual.warm_start(start))
        else:
            point = dual.at_zero() if data.machine.starts_at_zero else dual.evaluate(dual.first_vertex())
        return WorkingSetRun(dual, solver, loop.init(point))

    def loop(self, options: Options) -> Loop:
        return options.loop(self.dual, self.solver, self.solver.rule)

    def advance(self, options: Options, steps: int | None) -> tuple[LoopState, StepReport]:
        state = self.loop(options).run(self.state, steps)
        rounding = self._replace(state=state).relative_rounding()
        return state, StepReport(state.running, state.solver.blocks_left <= 0, rounding)

    def relative_rounding(self) -> Array:
        """Return the gradient's rounding error, over the smaller of the scales of the targets and of the scores."""
        rule = self.solver.rule
        thresholds = rule.thresholds(self.dual, self.state.iterate.point)
        return thresholds.rounding / or_one(jnp.fmin(thresholds.target_scale, rule.score_scale))

    def with_step_kind(self, use_interior_point: bool) -> "WorkingSetRun":
        return self._replace(solver=updated(self.solver, use_interior_point=use_interior_point))

    def solution(self, dual: Dual, options: Options) -> DualSolution:
        """Return the solution, differentiable in the leaves of ``dual``."""
        result = options.result(self._replace(dual=dual).loop(options), self.state)
        return dual.read(result, self.state.iterate.point.gradient)


def run_working_set(
    data: Data, start: Array | None, tol: Array | None, options: Options, max_entries: int, max_rounding: float
) -> tuple[WorkingSetRun, bool]:
    """Return the finished run, and whether it was eager and stopped at a relative rounding above ``max_rounding``."""
    run = compiled(WorkingSetRun.of, data, start, tol, options, max_entries)
    if not is_eager():
        state, _ = compiled(WorkingSetRun.advance, run, options, None, key=data.captures)
        return run._replace(state=state), False
    use_interior_point = False
    while True:
        next_run = run.with_step_kind(use_interior_point)
        state, report = compiled(WorkingSetRun.advance, next_run, options, 1, key=data.captures)
        run = run._replace(state=state)
        running, use_interior_point, rounding = (value.item() for value in report)
        needs_float64 = rounding > max_rounding
        if needs_float64 or not running:
            return run, needs_float64
