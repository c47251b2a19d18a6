"""The entry points for regularised risk."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._api.solve import Options, checked_tol
from .._core import failure
from .._core.derivative import Implicit, Unrolled
from .._core.result import Result, Status
from .._core.term import Term
from .._data import checks, pytrees
from .._jax.compilation import compiled
from .._jax.module import PyTree, frozen
from .._jax.tracing import known_value
from .._solvers.epochs import Stochastic
from .._solvers.optax_adapter import adapted
from .._solvers.svrg import SVRG
from ..losses import Hinge, Squared
from ..terms import ElasticNet
from . import _data, _hinge
from ._data import Data
from ._model import Model
from ._penalty import NORMS, Penalty
from ._task import Task

_SQUARED = Squared()
_DEFAULT_SHARES = np.geomspace(1, 1e-3, 50)  # of lambda_max


def fit(
    X: Any,
    y: Any,
    *,
    loss: Callable[[Array, Array], Array] = _SQUARED,
    penalty: Term | None = None,
    intercept: bool = True,
    sample_weight: Any = None,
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
    """Minimise ``penalty(coef) + mean(loss(X @ coef + intercept, y))``.

    The keywords that are not described here are those of `minimize`.

    Args:
        X: Rows × features, as an array, a list, a DataFrame or a SciPy sparse matrix, which stays sparse.
        y: A target or a label for each row. With a column for each of several outputs, their losses are added.
        loss: One of `jaxopt_lite.losses`, or any smooth JAX function that gives a value for each row.
        penalty: Any term. It acts on ``coef``, and never on the intercept.
        intercept: Whether there is one.
        sample_weight: Makes the mean a weighted one. 0 leaves the row out.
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
    data = _data.checked(X, y, loss, penalty, intercept, sample_weight, options.solver, key, batch_size)
    model = compiled(_fit, data, *pytrees.settings((_start(init, data), checked_tol(tol), options), data.dtype))
    failure.report(model.result, on_failure, tol, _explain)
    return model


def path(
    X: Any,
    y: Any,
    *,
    loss: Callable[[Array, Array], Array] = _SQUARED,
    penalty: Term,
    scales: Any = None,
    intercept: bool = True,
    sample_weight: Any = None,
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
    data = _data.checked(X, y, loss, penalty, intercept, sample_weight, options.solver, key, batch_size)
    if scales is None:
        _check_zeroes(penalty, "Pass scales.")
    elif penalty is None or np.ndim(scales := checks.non_negative("scales", scales)) != 1 or not len(scales):
        raise ValueError(f"path needs a penalty and a list of scales, but got {penalty} and {scales}.")
    elif isinstance(loss, Hinge):
        checks.require("With Hinge, scales", scales, lambda scale: scale > 0, "positive")
    settings = pytrees.settings((scales, _start(init, data), checked_tol(tol), options), data.dtype)
    models, worst = compiled(_path, data, *settings)
    failure.report(worst, on_failure, tol, _explain)
    return models


def lambda_max(
    X: Any,
    y: Any,
    *,
    loss: Callable[[Array, Array], Array] = _SQUARED,
    penalty: Term,
    intercept: bool = True,
    sample_weight: Any = None,
) -> Array:
    """The least multiple of the penalty at which `fit` sets every penalised coefficient to zero.

    It is the penalty's dual norm of the risk's gradient there. The penalty must be `L1`, `ElasticNet`, `GroupLasso`
    or `NuclearNorm`.

    >>> print(jl.risk.lambda_max([[1, 0], [2, 1], [3, 0], [4, 1]], [2, 4, 6, 8], penalty=jl.terms.L1()).round(3))
    2.5
    """
    data = _data.checked(X, y, loss, penalty, intercept, sample_weight)
    _check_zeroes(penalty, "It has no lambda_max.")
    scale, result = compiled(_lambda_max, data, _options(None, None, False, False, "warn", None))
    failure.report(result, "warn", None, _explain)
    return scale


def _options(solver: Any, max_steps: Any, *others: Any) -> Options:
    solver = adapted(solver)
    if isinstance(solver, Stochastic) and max_steps is None:
        max_steps = 1000 if isinstance(solver, SVRG) else 100  # only SVRG can be expected to stop by itself
    return Options.checked(solver, max_steps, *others)


def _check_zeroes(penalty: Any, remedy: str) -> None:
    kind = type(penalty)
    weight = known_value(penalty.l1 if kind is ElasticNet else penalty.weight) if kind in (ElasticNet, *NORMS) else 0
    if weight is not None and not np.any(weight):
        raise ValueError(
            f"Only L1, ElasticNet, GroupLasso and NuclearNorm have a known multiple that zeroes the coefficients, "
            f"and only if they have some weight, but the penalty is {penalty}. {remedy}"
        )


def _start(init: Any, data: Data) -> Any:
    if init is None:
        return None
    outputs = data.y.shape[1:] if data.classes is None else (len(data.classes),)
    if not isinstance(init, Model) or init.coef.shape != (data.width, *outputs):
        raise ValueError(
            f"init must be one risk model whose coef has shape {(data.width, *outputs)}, but got {init!r}."
        )
    same_rows = isinstance(data.loss, Hinge) and init._slopes is not None and init._slopes.shape == data.y.shape
    return init.coef, init.intercept, init._slopes if same_rows else None


def _begin(task: Task, init: Any) -> tuple[Array, Array | None]:
    """The variables to start from, and the dual ones."""
    slopes = jnp.zeros_like(task.risk.y) if isinstance(task.data.loss, Hinge) else None
    return (
        (task.start, slopes) if init is None else (task.units.inward(*init[:2]), slopes if init[2] is None else init[2])
    )


def _solve(task: Task, penalty: Penalty, start: Any, tol: Array | None) -> tuple[Result, Array | None]:
    if isinstance(task.data.loss, Hinge):
        return _hinge.solve(task, penalty, start[1], tol)
    return task.solve(penalty, start[0], tol), None


def _fit(data: Data, init: Any, tol: Array | None, options: Options) -> Model:
    task = Task.of(data, options)
    return task.model(task.penalty, *_solve(task, task.penalty, _begin(task, init), tol))


def _crushing(dtype: Any) -> Array:
    """A multiple of the penalty that leaves only what is not penalised."""
    return jnp.sqrt(jnp.finfo(dtype).max)


def _least_crushing(task: Task, theta: Array) -> Array:
    return task.penalty.dual_norm(task.gradient(theta)[: task.data.width])


def _lambda_max(data: Data, options: Options) -> tuple[Array, Result]:
    task = Task.of(data, options)
    result = task.solve(task.penalty.times(_crushing(data.dtype)), task.start, None)
    return _least_crushing(task, result.x), result


def _path(data: Data, scales: Array | None, init: Any, tol: Array | None, options: Options) -> tuple[Model, Result]:
    task, automatic = Task.of(data, options, path=True), scales is None

    def fit_one(carry: Any, factor: Array) -> tuple[Any, Model]:
        # Without scales, a first trip finds lambda_max, so that the solver is compiled only once.
        start, unit = carry
        scale = jnp.where(unit < 0, _crushing(data.dtype), factor * unit)
        penalty = task.penalty.times(scale)
        result, slopes = _solve(task, penalty, start, tol)
        if automatic:
            unit = lax.cond(unit < 0, lambda: _least_crushing(task, result.x), lambda: unit)
        model = dataclasses.replace(task.model(penalty, result, slopes), scales=scale)
        start = (result.x, slopes) if isinstance(options.diff, Unrolled) else frozen((result.x, slopes))
        return (start, unit), model

    factors: Any = np.append(1, _DEFAULT_SHARES).astype(data.dtype) if scales is None else scales
    models = lax.scan(fit_one, (_begin(task, init), data.dtype.type(-1 if automatic else 1)), factors)[1]
    models = jax.tree.map(lambda stack: stack[int(automatic) :], models)
    return models, jax.tree.map(operator.itemgetter(jnp.argmax(models.result.status)), models.result)


def _explain(status: Status, result: Result) -> str:
    if status == Status.UNBOUNDED:
        return (
            "There is no finite solution: the loss falls for ever as the coefficients grow, as it does where the "
            "classes are separable, even in part, or one is absent. Add a penalty, such as jl.terms.SquaredL2(1e-4). "
            "An extreme outlier in X can look the same."
        )
    if status == Status.NONFINITE:
        return "The loss or its gradient is not finite. Scale the data, shorten a fixed step, or check the loss."
    if status == Status.STALLED:
        return (
            "No step makes progress. Loosen tol, raise the penalty, use float64, or look for extreme outliers in X. "
            "Hinge needs scaled columns, and your own loss must be smooth."
        )
    return "The budget ran out. Raise max_steps, loosen tol, raise the penalty or leave the solver to fit."
