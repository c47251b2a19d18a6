"""Many fits of one shape, from the host and with no derivatives: the pairs of classes of an estimator."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._api.options import Options
from .._core.result import Result, Status
from .._jax.compilation import compiled
from .._jax.module import updated
from .._jax.platform import is_cpu
from . import _search
from ._data import Data
from ._search import Search
from ._sizes import LOCKSTEP_VARIABLES, sizes

_BATCH_ENTRIES = 2**18, 2**24  # of the kernel matrices in a batch, on a CPU and on an accelerator
SMALL = 2048  # up to so many variables, pair steps use up their allowance too soon for Ctrl-C to matter


class Fit(NamedTuple):
    dual_coef: Any
    intercept: Any
    scores: Any  # the decision value of every row, also of those with no weight
    rounding: Any  # see `Outlook`
    result: Result  # with no x


class Settings(NamedTuple):
    tol: Any
    options: Options
    entries: int  # of the kernel matrix, that may be held
    max_rounding: float  # at which a fit is given up


def batch_size(variables: int) -> int:
    """How many problems of this size to fit together."""
    if variables > (LOCKSTEP_VARIABLES if is_cpu() else sizes().block):
        return 1
    on_cpu, on_accelerator = _BATCH_ENTRIES
    return (on_cpu if is_cpu() else on_accelerator) // variables**2


def fit_one(data: Data, settings: Settings) -> Fit:
    """A small problem is first tried by pair steps alone, in one call."""
    if data.variables <= SMALL:
        fit = jax.device_get(compiled(_by_pair_steps, data, settings))
        if not _gave_up(fit):
            return fit
    return _by_any_steps(data, settings)


def fit_stack(stack: Data, settings: Settings) -> Fit:
    """For problems whose ``X``, ``y`` and ``weights`` are stacked."""
    fits = jax.tree.map(np.array, compiled(_stack_by_pair_steps, stack, settings))
    for i in np.flatnonzero(_gave_up(fits)):
        again = _by_any_steps(stack._replace(X=stack.X[i], y=stack.y[i], weights=stack.weights[i]), settings)
        for column, value in zip(*map(jax.tree.leaves, (fits, again)), strict=True):
            column[i] = value
    return fits


def _gave_up(fit: Fit) -> np.ndarray:
    """Whether pair steps stalled, which the stopping rule may take for the lack of a margin."""
    return np.isin(fit.result.status, [Status.STALLED, Status.UNBOUNDED])


def _by_any_steps(data: Data, settings: Settings) -> Fit:
    search, _ = _search.run(data, None, *settings)
    return jax.device_get(compiled(_read, data, search, settings.options))


def _by_pair_steps(data: Data, settings: Settings) -> Fit:
    """It stalls if an interior-point step is due."""
    tol, options, entries, _ = settings
    search = Search.of(data, None, tol, options, entries).with_steps_by(interior_point=False)
    return _read(data, search._replace(state=search.loop(options).run(search.state)), options)


def _stack_by_pair_steps(stack: Data, settings: Settings) -> Fit:
    def one(X: Array, y: Array, weights: Array) -> Fit:
        return _by_pair_steps(stack._replace(X=X, y=y, weights=weights), settings)

    return jax.vmap(one)(stack.X, stack.y, stack.weights)


def _read(data: Data, search: Search, options: Options) -> Fit:
    dual, centred, solution = search.dual, data.centred(), search.solution(search.dual, options)
    dual_coef = dual.by_row(dual.signs * solution.result.x)
    expansion = (dual.signs * (search.state.iterate.point.gradient - dual.linear))[: dual.rows] / solution.margin
    return Fit(
        dual_coef=dual_coef,
        intercept=centred.intercept(solution.intercept, dual_coef),
        scores=expansion + solution.intercept + centred.level,
        rounding=search.outlook().rounding,
        result=updated(solution.result, x=None),
    )
