"""A fit by the working-set solver. An eager one goes a step at a time, and compiles only the steps that it needs."""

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
from ._dual import Dual, DualSolution
from ._plan import Plan
from ._stopping import KKT
from ._working_set import WorkingSet


class Outlook(NamedTuple):
    """What the host needs to know between two steps."""

    running: Array
    wants_interior_point: Array
    rounding: Array  # of the gradient, relative to the targets or the scores


class Search(NamedTuple):
    dual: Dual
    solver: WorkingSet
    state: LoopState

    @staticmethod
    def of(data: Data, start: Array | None, tol: Array | None, options: Options, entries: int) -> "Search":
        dual = Dual.of(data)
        rule = KKT.of(dual, tol, implicit=True, is_relative=data.has_relative_tol)
        dual, solver = frozen((dual, WorkingSet(rule, Plan.of(dual, entries))))
        loop = options.loop(dual, solver, solver.rule)
        if start is not None:
            point = loop.start_point(dual.warm_start(start))
        else:
            point = dual.at_zero() if data.machine.starts_at_zero else dual.evaluate(dual.first_vertex())
        return Search(dual, solver, loop.init(point))

    def loop(self, options: Options) -> Loop:
        return options.loop(self.dual, self.solver, self.solver.rule)

    def advanced(self, options: Options, steps: int | None) -> tuple[LoopState, Outlook]:
        state = self.loop(options).run(self.state, steps)
        return state, self._replace(state=state).outlook()

    def outlook(self) -> Outlook:
        limits = self.solver.rule.limits(self.dual, self.state.iterate.point)
        size = or_one(jnp.fmin(limits.unit, self.solver.rule.score_size))
        return Outlook(self.state.running, self.state.solver.blocks_left <= 0, limits.rounding / size)

    def with_steps_by(self, interior_point: bool) -> "Search":
        return self._replace(solver=updated(self.solver, use_interior_point=interior_point))

    def solution(self, dual: Dual, options: Options) -> DualSolution:
        """With derivatives in the leaves of ``dual``."""
        result = options.result(self._replace(dual=dual).loop(options), self.state)
        return dual.read(result, self.state.iterate.point.gradient)


def run(
    data: Data, start: Array | None, tol: Array | None, options: Options, entries: int, max_rounding: float
) -> tuple[Search, bool]:
    """The search at its end, and whether an eager one was cut short because its rounding passed the limit."""
    search = compiled(Search.of, data, start, tol, options, entries)
    if not is_eager():
        state, _ = compiled(Search.advanced, search, options, None, key=data.captures)
        return search._replace(state=state), False
    interior_point = False
    while True:
        state, outlook = compiled(Search.advanced, search.with_steps_by(interior_point), options, 1, key=data.captures)
        search, (running, interior_point, rounding) = search._replace(state=state), (a.item() for a in outlook)
        if rounding > max_rounding or not running:
            return search, rounding > max_rounding
