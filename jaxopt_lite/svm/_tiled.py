"""A fit by the working-set solver. An eager one goes a step at a time, and compiles only the steps that it needs."""

from typing import NamedTuple

from jax import Array

from .._api.options import Options
from .._api.solve import burst
from .._core.loop import Loop, LoopState
from .._jax.compilation import compiled
from .._jax.module import frozen, updated
from .._jax.tracing import is_eager
from ._data import Data
from ._dual import Dual, DualSolution
from ._margin import split_unknowns
from ._stopping import KKT
from ._working_set import WorkingSet


class Search(NamedTuple):
    dual: Dual
    solver: WorkingSet
    state: LoopState

    def loop(self, options: Options) -> Loop:
        return options.loop(self.dual, self.solver, self.solver.rule)


def search(data: Data, start: Array | None, tol: Array | None, options: Options, large_block: int) -> Search:
    search = compiled(_set_up, data, start, tol, options, large_block)
    if not is_eager():
        state, _ = compiled(_burst, search, options, None)
        return search._replace(state=state)
    running = True
    while running:
        solver = updated(search.solver, use_interior_point=int(search.state.solver.blocks_left) <= 0)
        state, running = compiled(_burst, search._replace(solver=solver), options, 1)
        search = search._replace(state=state)
    return search


def _set_up(data: Data, start: Array | None, tol: Array | None, options: Options, large_block: int) -> Search:
    dual = Dual.of(data)
    dual, solver = frozen((dual, WorkingSet(KKT.of(dual, tol, implicit=True), large_block)))
    loop = options.loop(dual, solver, solver.rule)
    return Search(dual, solver, loop.init(dual.at_zero() if start is None else loop.start_point(dual.unfolded(start))))


def _burst(search: Search, options: Options, steps: int | None) -> tuple[LoopState, Array]:
    return burst(search.loop(options), search.state, steps)


def solution(dual: Dual, search: Search, options: Options) -> DualSolution:
    """With derivatives in the leaves of ``dual``."""
    result = options.result(search._replace(dual=dual).loop(options), search.state)
    alpha, intercept = split_unknowns(result.x)
    gap = Dual.gap(*frozen((dual, alpha, search.state.iterate.point.gradient, intercept)))
    return DualSolution(updated(result, x=alpha), intercept, gap)
