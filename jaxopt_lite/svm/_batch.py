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
from ._data import Data
from ._run import WorkingSetRun, run_working_set
from ._sizes import MAX_LOCKSTEP_VARIABLES, sizes

# The total size of the kernel matrices in a batch.
_BATCH_ENTRIES_ON_CPU = 2**18
_BATCH_ENTRIES_ON_ACCELERATOR = 2**24

MAX_SMALL_VARIABLES = 2048  # up to this size, SMO uses up its budget so soon that Ctrl-C can wait for it


class Fit(NamedTuple):
    dual_coef: Any
    intercept: Any
    scores: Any  # the decision value of every row, including those of weight 0
    relative_rounding: Any  # see `WorkingSetRun.relative_rounding`
    result: Result  # its x is None


class Settings(NamedTuple):
    tol: Any
    options: Options
    max_entries: int  # how much of the kernel matrix a fit may hold
    max_rounding: float  # the relative rounding error at which a fit is abandoned


def batch_size(variables: int) -> int:
    """Return how many problems of this size to fit together."""
    if variables > (MAX_LOCKSTEP_VARIABLES if is_cpu() else sizes().max_block_size):
        return 1
    return (_BATCH_ENTRIES_ON_CPU if is_cpu() else _BATCH_ENTRIES_ON_ACCELERATOR) // variables**2


def fit_one(data: Data, settings: Settings) -> Fit:
    """Fit one problem. A small one is first tried by SMO alone, in one compiled call."""
    if data.variables <= MAX_SMALL_VARIABLES:
        fit = jax.device_get(compiled(_fit_by_smo, data, settings))
        if not _smo_stalled(fit):
            return fit
    return _fit_by_full_method(data, settings)


def fit_stack(stack: Data, settings: Settings) -> Fit:
    """Fit problems whose ``X``, ``y`` and ``weights`` are stacked: together by SMO, then singly where that stalls."""
    fits = jax.tree.map(np.array, compiled(_fit_stack_by_smo, stack, settings))
    for i in np.flatnonzero(_smo_stalled(fits)):
        refit = _fit_by_full_method(stack._replace(X=stack.X[i], y=stack.y[i], weights=stack.weights[i]), settings)
        for stacked, value in zip(jax.tree.leaves(fits), jax.tree.leaves(refit), strict=True):
            stacked[i] = value
    return fits


def _smo_stalled(fit: Fit) -> np.ndarray:
    """Return whether SMO stalled. That includes ``UNBOUNDED``: the stopping rule can take a stall for no margin."""
    return np.isin(fit.result.status, [Status.STALLED, Status.UNBOUNDED])


def _fit_by_full_method(data: Data, settings: Settings) -> Fit:
    run, _ = run_working_set(data, None, *settings)
    return jax.device_get(compiled(_read_fit, data, run, settings.options))


def _fit_by_smo(data: Data, settings: Settings) -> Fit:
    """Fit with no interior-point solves. The run stalls when one is due."""
    tol, options, max_entries, _ = settings
    run = WorkingSetRun.of(data, None, tol, options, max_entries).with_step_kind(use_interior_point=False)
    state = run.to_end(options)
    return _read_fit(data, run._replace(state=state), options)


def _fit_stack_by_smo(stack: Data, settings: Settings) -> Fit:
    def fit_member(X: Array, y: Array, weights: Array) -> Fit:
        return _fit_by_smo(stack._replace(X=X, y=y, weights=weights), settings)

    return jax.vmap(fit_member)(stack.X, stack.y, stack.weights)


def _read_fit(data: Data, run: WorkingSetRun, options: Options) -> Fit:
    dual = run.dual
    centred = data.centred()
    solution = run.solution(dual, options)
    dual_coef = dual.dual_coef(solution.result.x)
    K_beta = dual.signs * (run.state.iterate.point.gradient - dual.linear)
    expansion = K_beta[: dual.rows] / solution.margin
    return Fit(
        dual_coef=dual_coef,
        intercept=centred.original_intercept(solution.intercept, dual_coef),
        scores=expansion + solution.intercept + centred.y_offset,
        relative_rounding=run.relative_rounding(),
        result=updated(solution.result, x=None),
    )
