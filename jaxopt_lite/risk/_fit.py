"""The entry points for regularised risk."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._api.float64 import in_float64
from .._api.options import Options
from .._api.solve import Solve, solve
from .._core import failure
from .._core.derivative import Implicit, Unrolled
from .._core.result import Result, Status, worst_of
from .._core.term import Term
from .._data import checks, pytrees
from .._data.names import Names
from .._jax.compilation import compiled, compiled_setup
from .._jax.module import PyTree, updated
from .._jax.platform import has_float64
from .._jax.sharding import is_distributed
from .._jax.tracing import is_eager, is_traced, known_value
from .._solvers.stochastic.epochs import Stochastic
from .._solvers.stochastic.optax import StochasticOptax, is_optax
from .._solvers.stochastic.svrg import SVRG
from ..losses import Hinge, Loss, Squared
from . import _data
from ._data import Data
from ._hinge import fit_hinge
from ._model import Model
from ._path import Path
from ._task import Task
from ._terms import has_lambda_max, is_known_positive

_SQUARED = Squared()
_DEFAULT_FRACTIONS = np.geomspace(1, 1e-3, 50)  # of lambda_max
# The default budgets. Only SVRG can be expected to stop by itself.
_EPOCHS = 100
_SVRG_EPOCHS = 1000


def fit(
    X: Any,
    y: Any,
    *,
    loss: Callable[[Array, Array], Array] = _SQUARED,
    penalty: Term | None = None,
    intercept: bool = True,
    sample_weight: Any = None,
    offset: Any = None,
    init: Model | None = None,
    solver: Any = None,
    key: Array | None = None,
    batch_size: int = 32,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Model:
    """Minimise ``penalty(coef) + mean(loss(X @ coef + intercept + offset, y))``.

    The keywords that are not described here are those of `minimize`.

    Args:
        X: Rows × features, as an array, a list, a DataFrame or a SciPy sparse matrix, which stays sparse.
        y: A target or a label for each row. With a column for each of several outputs, their losses are added.
        loss: One of `jaxopt_lite.losses`, or any smooth JAX function that gives a value for each row.
        penalty: Any term. It acts on ``coef``, and never on the intercept.
        intercept: Whether to fit an intercept.
        sample_weight: Makes the mean a weighted one. 0 leaves the row out.
        offset: Added to each row's score, such as the logarithm of an exposure. Give `Model.predict` its own.
        init: An earlier model with the same features, to start from.
        solver: Any solver of `minimize` or `minimize_stochastic`. None picks one from the loss and the penalty.
        key: Orders the rows for a stochastic solver. None means ``jax.random.key(0)``.
        batch_size: The rows in a stochastic solver's batch. Its ``max_steps`` counts epochs.

    >>> X, y = [[1, 0], [2, 1], [3, 0], [4, 1]], [2, 4, 6, 8]
    >>> model = jl.risk.fit(X, y, penalty=jl.terms.L1(0.5))
    >>> print(model.coef.round(3), round(float(model.intercept), 3))
    [1.6 0. ] 1.0
    """
    options = _options(solver, max_steps, history, progress, on_failure, diff)
    names, y = _names(X, y, loss)
    data = _data.checked(X, y, loss, penalty, intercept, sample_weight, offset, options.solver, key, batch_size)
    options = _with_cache_key(options, data)
    model = _fit(data, *pytrees.settings((_start(init, data), checks.tolerance(tol), options), data.dtype))
    if _needs_float64(data, model, tol, options):
        # A fit that can diverge starts again, since it may be so far along a ray that no step would show it.
        start = _start(init if data.loss._has_rays and not data.pins_coef else model, data)
        model = _rounded(in_float64(_fit, data, start, None, options), model)
    failure.report(model.result, on_failure, tol, explain)
    return names.given_to(model)


def path(
    X: Any,
    y: Any,
    *,
    loss: Callable[[Array, Array], Array] = _SQUARED,
    penalty: Term,
    scales: Any = None,
    intercept: bool = True,
    sample_weight: Any = None,
    offset: Any = None,
    init: Model | None = None,
    solver: Any = None,
    key: Array | None = None,
    batch_size: int = 32,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Model:
    """`fit` with the penalty times each scale in turn, each fit starting from the last, in one compiled loop.

    Args:
        scales: Best in falling order. None means 50, evenly on a log scale from `lambda_max` to a thousandth of it.

    Returns:
        The models, stacked along a first axis, with their ``scales``.

    >>> X, y = [[1, 0], [2, 1], [3, 0], [4, 1]], [2, 4, 6, 8]
    >>> print(jl.risk.path(X, y, penalty=jl.terms.L1(), scales=[2.5, 1.25, 0.5]).coef[:, 0].round(3))
    [0.  1.  1.6]
    """
    options = _options(solver, max_steps, history, progress, on_failure, diff)
    names, y = _names(X, y, loss)
    data = _data.checked(X, y, loss, penalty, intercept, sample_weight, offset, options.solver, key, batch_size)
    options = _with_cache_key(options, data)
    if scales is None:
        _check_has_lambda_max(data.penalty, "Pass scales.")
    else:
        scales = _checked_scales(scales, penalty, data.loss)
        data = data._replace(pins_coef=data.pins_coef and is_known_positive(scales))
    # A fit with free coefficients has no gap, so its check needs the rows. Traced weights are taken to be positive.
    may_use_moments = data.pins_coef or is_traced((scales, data.penalty))
    settings = pytrees.settings((scales, _start(init, data), checks.tolerance(tol), options), data.dtype)
    settings += (may_use_moments,)
    models, worst = compiled(_path, data, *settings)
    if _needs_float64(data, models, tol, options):
        refined, worst = in_float64(functools.partial(compiled, _path), data, *settings)
        models = _rounded(refined, models)
    failure.report(worst, on_failure, tol, explain)
    return names.given_to(models)


def lambda_max(
    X: Any,
    y: Any,
    *,
    loss: Callable[[Array, Array], Array] = _SQUARED,
    penalty: Term,
    intercept: bool = True,
    sample_weight: Any = None,
    offset: Any = None,
) -> Array:
    """The least multiple of the penalty at which `fit` sets every penalised coefficient to zero.

    This is the penalty's dual norm of the risk's gradient there. The penalty must be `L1` or `ElasticNet`, which may
    have bounds added, `GroupLasso` or `NuclearNorm`.

    >>> print(jl.risk.lambda_max([[1, 0], [2, 1], [3, 0], [4, 1]], [2, 4, 6, 8], penalty=jl.terms.L1()).round(3))
    2.5
    """
    _, y = _names(X, y, loss)
    data = _data.checked(X, y, loss, penalty, intercept, sample_weight, offset)
    _check_has_lambda_max(data.penalty, "It has no lambda_max.")
    scale, result = compiled(_lambda_max, data, _with_cache_key(Options.checked(), data))
    failure.report(result, "warn", None, explain)
    return scale


def _names(X: Any, y: Any, loss: Any) -> tuple[Names, Any]:
    return Names.of(X, y, has_labels=isinstance(loss, Loss) and loss._takes_any_labels)


def _options(solver: Any, max_steps: Any, *others: Any) -> Options:
    solver = StochasticOptax(solver) if is_optax(solver) else solver
    if isinstance(solver, Stochastic) and max_steps is None:
        max_steps = _SVRG_EPOCHS if isinstance(solver, SVRG) else _EPOCHS
    return Options.checked(solver, max_steps, *others)


def _with_cache_key(options: Options, data: Data) -> Options:
    """Key the compiled fit on the user's code in the penalty, the solver and the history."""
    if isinstance(data.loss, Hinge):  # whose solver and history see the dual
        return options.with_cache_key(jax.ShapeDtypeStruct(data.weights.shape, data.dtype), None)
    coef = jax.ShapeDtypeStruct((data.width, *data.outputs), data.dtype)
    intercept = jax.ShapeDtypeStruct(data.outputs, data.dtype)
    return options.with_cache_key((coef, intercept), (data.penalty, None))


def _check_has_lambda_max(penalty: Term | None, remedy: str) -> None:
    if not has_lambda_max(penalty):
        raise ValueError(
            "Only L1 and ElasticNet (also with bounds), GroupLasso and NuclearNorm have a lambda_max, "
            f"and only if they have some weight, but the penalty is {penalty and penalty._description}. {remedy}"
        )


def _checked_scales(scales: Any, penalty: Term | None, loss: Loss) -> Any:
    if penalty is not None:
        scales = checks.non_negative("scales", scales)
    if penalty is None or np.ndim(scales) != 1 or not len(scales):
        raise ValueError(f"path needs a penalty and a list of scales, but got {penalty} and {scales}.")
    if isinstance(loss, Hinge):
        checks.require("With Hinge, scales", scales, lambda scale: scale > 0, "positive")
    return scales


def _needs_float64(data: Data, models: Model, tol: Any, options: Options) -> bool:
    """Whether this is an eager float32 fit at default settings that has stalled."""
    is_default = tol is None and options.solver is None and not isinstance(data.loss, Hinge)
    if not (is_default and data.dtype == jnp.float32 and is_eager() and has_float64(data)) or is_distributed(data):
        return False
    return bool(np.any(known_value(models.result.status) == Status.STALLED))


def _rounded(refined: Model, original: Model) -> Model:
    """Finish a model that was refined in float64, widening its gap by the rounding of its value to float32."""
    gap = refined.gap + np.finfo(np.float32).eps * abs(refined.result.value)
    return updated(refined, gap=gap, classes=original.classes)


class _Start(NamedTuple):
    """The warm start that a fit takes from an earlier model."""

    coef: Array
    intercept: Array
    slopes: Array | None  # of the hinge loss in each row


def _start(init: Any, data: Data) -> _Start | None:
    if init is None:
        return None
    outputs = data.outputs
    if not isinstance(init, Model) or init.coef.shape != (data.width, *outputs):
        raise ValueError(
            f"init must be one risk model whose coef has shape {(data.width, *outputs)}, but got {init!r}."
        )
    same_rows = isinstance(data.loss, Hinge) and init._slopes is not None and init._slopes.shape == data.y.shape
    return _Start(init.coef, init.intercept, init._slopes if same_rows else None)


def _theta(task: Task, start: _Start | None) -> Array:
    return task.start if start is None else task.scaling.standardise(start.coef, start.intercept)


def _fit(data: Data, start: _Start | None, tol: Array | None, options: Options) -> Model:
    if not isinstance(data.loss, Hinge):
        return solve(_set_up, _model, data, start, tol, options)
    if data.y.ndim > 1 or is_distributed(data):
        return compiled(_fit_hinge, data, start, tol, options)
    return _fit_hinge(data, start, tol, options)


def _fit_hinge(data: Data, start: _Start | None, tol: Array | None, options: Options) -> Model:
    task = compiled_setup(Task.of, data, options)
    return fit_hinge(task, task.penalty, start and start.slopes, tol)


def _set_up(data: Data, start: _Start | None, tol: Array | None, options: Options) -> Solve:
    task = Task.of(data, options)
    return task.set_up(task.penalty, _theta(task, start), tol)


def _model(solve: Solve, result: Result) -> Model:
    task: Task = solve.context
    return task.model(task.penalty, result)


def _prohibitive_scale(dtype: Any) -> Array:
    """A multiple of the penalty so large that every penalised coefficient is zero."""
    return jnp.sqrt(jnp.finfo(dtype).max)


def _lambda_max(data: Data, options: Options) -> tuple[Array, Result]:
    task = Task.of(data, options)
    result = task.set_up(task.penalty.times(_prohibitive_scale(data.dtype)), task.start, None).run()
    return task.lambda_max(result.x), result


def _path(
    data: Data, scales: Array | None, start: _Start | None, tol: Any, options: Options, may_use_moments: bool
) -> tuple[Model, Result]:
    task = Task.of(data, options, path=True, may_use_moments=may_use_moments)
    automatic = scales is None
    extrapolates = isinstance(data.loss, Squared) and task.typical is not None and task.penalty.is_piecewise_linear

    def fit_one(path: Path, factor: Array) -> tuple[Path, Model]:
        # Without scales, a first fit finds lambda_max, so that the solver is compiled only once.
        scale = jnp.where(path.base_scale < 0, _prohibitive_scale(data.dtype), factor * path.base_scale)
        penalty = task.penalty.times(scale)
        if isinstance(data.loss, Hinge):
            model = fit_hinge(task, penalty, path.start, tol)
            return path._replace(start=cast(Array, model._slopes)), updated(model, scales=scale)
        guess = path.extrapolated(scale, math.prod(penalty.shape)) if extrapolates else path.start
        result = task.set_up(penalty, guess, tol).run()
        base_scale = path.base_scale
        if automatic:
            base_scale = lax.cond(base_scale < 0, lambda: task.lambda_max(result.x), lambda: path.base_scale)
        following = path.after(result.x if options.unrolled else lax.stop_gradient(result.x), scale, base_scale)
        return following, updated(task.model(penalty, result), scales=scale)

    if isinstance(data.loss, Hinge):
        first = jnp.zeros_like(task.risk.y) if start is None or start.slopes is None else start.slopes
    else:
        first = _theta(task, start).ravel()
    factors: Any = np.append(1, _DEFAULT_FRACTIONS).astype(data.dtype) if scales is None else scales
    _, models = lax.scan(fit_one, Path.first(first, -1 if automatic else 1), factors)
    models = jax.tree.map(lambda stack: stack[int(automatic) :], models)
    return models, worst_of(models.result)


def explain(status: Status, result: Result) -> str:
    if status == Status.UNBOUNDED:
        return (
            "There is no finite solution: the loss falls for ever as the coefficients grow, as it does where the "
            "classes are separable, even in part, or one is absent. Add a penalty, such as jl.terms.SquaredL2(1e-4)."
        )
    if status == Status.NONFINITE:
        return "The loss or its gradient is not finite. Scale the data, shorten a fixed step, or check the loss."
    if status == Status.STALLED:
        return (
            "No step makes progress, or the gap stays large. Pass a tol, raise the penalty, use float64, or look for "
            "extreme outliers in X, y or the weights. Hinge needs scaled columns, and your own loss must be smooth."
        )
    return "The budget ran out. Raise max_steps, loosen tol, raise the penalty or leave the solver to fit."
