"""A run of the working-set solver. In an eager run, SMO is `Phase.STEPS` and the interior point `Phase.FALLBACK`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._api.driver import Bursts, burst, drive
from .._api.options import Options
from .._core.loop import Loop, LoopState, Phase
from .._data.arrays import or_one
from .._jax.compilation import compiled
from .._jax.module import frozen, updated
from .._jax.tracing import is_eager
from ._data import Data
from ._decomposition import Decomposition
from ._dual import Dual, DualSolution
from ._stopping import ViolationRule
from ._working_set import WorkingSet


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

    def to_end(self, options: Options) -> LoopState:
        return self.loop(options).run(self.state)

    def one_step(self, options: Options, max_rounding: float) -> tuple[LoopState, Array]:
        """A `burst` of one step, after which an interior-point solve or float64 may be due."""
        state, (phase, steps) = burst(self.loop(options), self.state, 1)
        phase = jnp.where(state.running & (state.solver.blocks_left <= 0), Phase.FALLBACK, phase)
        is_noisy = self._replace(state=state).relative_rounding() > max_rounding
        return state, jnp.stack([jnp.int32(jnp.where(is_noisy, Phase.FLOAT64, phase)), steps])

    def relative_rounding(self) -> Array:
        """Return the gradient's rounding error, over the smaller of the scales of the targets and of the scores."""
        rule = self.solver.rule
        thresholds = rule.thresholds(self.dual, self.state.iterate.point)
        return thresholds.rounding / or_one(jnp.fmin(thresholds.gradient_scale, rule.score_scale))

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
        return run._replace(state=compiled(WorkingSetRun.to_end, run, options, key=data.captures)), False

    def step(run: WorkingSetRun, use_interior_point: bool) -> tuple[WorkingSetRun, Array]:
        run = run.with_step_kind(use_interior_point)
        state, phase_and_steps = compiled(WorkingSetRun.one_step, run, options, max_rounding, key=data.captures)
        return run._replace(state=state), phase_and_steps

    def take_steps(run: WorkingSetRun, _: int) -> tuple[WorkingSetRun, Array]:
        return step(run, use_interior_point=False)  # One step can take seconds, so it is a whole burst.

    def fall_back(run: WorkingSetRun, _: Phase) -> WorkingSetRun:
        run, _phase_and_steps = step(run, use_interior_point=True)
        return run

    run, phase = drive(take_steps, fall_back, run, Bursts())
    return run, phase is Phase.FLOAT64
