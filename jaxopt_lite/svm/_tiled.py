"""A fit by the working-set solver, in three compiled parts so that an eager one can be interrupted."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from .._api.solve import Options
from .._core.derivative import differentiable
from .._core.loop import Loop, Run
from .._core.problem import Point, Problem
from .._core.result import RUNNING, Result
from .._jax.compilation import compiled
from .._jax.control import while_loop
from .._jax.module import frozen
from ._data import Data
from ._dual import KKT, Alphas, Dual
from ._margin import OnMargin
from ._working_set import WorkingSet


class _Problem(Problem):
    """Its ``function`` is a `Dual`, which only the solver evaluates."""

    def mapping_step(self, point: Point) -> Array:
        return jnp.ones_like(point.value)


class _Search(NamedTuple):
    dual: Dual
    solver: WorkingSet

    def loop(self, options: Options) -> Loop:
        dual: Any = self.dual
        term, eps = Alphas(0, dual.upper, dual.signs, 0), float(jnp.finfo(dual.signs.dtype).eps)
        problem = _Problem(dual, term, eps, least_squares=False, unrolled=False, start_size=jnp.inf, start_value=0.0)
        return options.loop(problem, self.solver, self.solver.rule, dual.shown)


def search(data: Data, start: Array | None, tol: Array | None, options: Options, large_block: int) -> Run:
    search, run = compiled(_begin, data, start, tol, options, large_block)
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((search, run, options))):
        return compiled(_all_steps, search, options, run)
    while int(run.status) == RUNNING:
        solver = dataclasses.replace(search.solver, drastic=int(run.state.credit) <= 0)
        run = compiled(_step, search._replace(solver=solver), options, run)
    return run


def _begin(data: Data, start: Array | None, tol: Any, options: Options, large_block: int) -> tuple[_Search, Run]:
    dual = Dual.of(data.centred()[0])
    search = frozen(_Search(dual, WorkingSet(KKT.of(dual, tol, implicit=True), large_block)))
    dual, loop = search.dual, search.loop(options)
    alpha, gradient = jnp.zeros_like(dual.signs), dual.linear + 0 * dual.diagonal()
    if start is not None:
        alpha = loop.problem.enter(dual.unfolded(lax.stop_gradient(start)))
        gradient += dual.signs * dual.times(dual.signs * alpha, jnp.ones_like(alpha, bool))
    point = Point(alpha, dual.value(alpha, gradient), gradient, jnp.max(alpha), jnp.max(jnp.abs(gradient)))
    return search, loop.start(point)


def _step(search: _Search, options: Options, run: Run) -> Run:
    return search.loop(options).step(run)


def _all_steps(search: _Search, options: Options, run: Run) -> Run:
    search, run = frozen((search, run))
    return while_loop(lambda run: run.status == RUNNING, search.loop(options).step, run)


def solved(dual: Dual, run: Run, options: Any) -> tuple[Result, Array, Array]:
    """The result in alpha, the intercept and the duality gap, with their derivatives."""
    fixed, (alpha, value, gradient, *_) = frozen((dual, run.at.point))
    # With epsilon = 0, both of a row's variables can be positive at no cost.
    free, alpha = fixed.free(fixed.unfolded(fixed.by_row(fixed.signs * alpha)))
    witnesses = fixed.witnesses(alpha, gradient, free)
    intercept = fixed.intercept(gradient, witnesses)
    # A row of weight 0 inside the margin would follow its weight.
    capped = ~free & jnp.where(fixed.upper > 0, alpha > 0, gradient + fixed.signs * intercept < 0)
    condition, x = OnMargin(dual, free, capped, witnesses), jnp.append(alpha, intercept)
    x, value, _, history = differentiable(condition, options.diff, x, value, run.history, options.trusts(run.status))
    result = Result(x[:-1], value, None, run.at.optimality, run.at.steps, run.at.steps + 1, run.status, history)
    return result, x[-1], fixed.gap(alpha, gradient, intercept)
