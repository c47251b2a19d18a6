"""Building the dual from data, and reading the model off its solution."""

import math
from collections.abc import Callable
from typing import Any, Literal, cast

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .._api.options import Options
from .._api.solve import Solve, solve
from .._core import failure
from .._core.derivative import Implicit, Unrolled
from .._core.result import Result, Status
from .._data import checks, pytrees, sparse
from .._jax.backend import dot
from .._jax.compilation import compiled
from .._jax.module import PyTree, updated
from .._jax.tracing import known_value
from ..kernels import Kernel, Linear, Precomputed
from ..terms import BoxHyperplane
from . import _data, _dense, _tiled
from ._data import Data
from ._dual import Dual, DualSolution
from ._model import Model

_LINEAR = Linear()
_LARGEST_BLOCK = 2000  # whose factorisation takes under a tenth of a second
_SMALLEST_BLOCK = 64
_BLOCK_COPIES = 4  # that the interior-point method holds at once


def dual(
    X: Any, y: Any, *, C: Any = 1.0, kernel: Kernel | Callable[[Array, Array], Array] = _LINEAR
) -> tuple[Callable[[Array], Array], Array, BoxHyperplane]:
    """The SVM's dual as ``(fun, alpha0, term)``, for `minimize`.

    ``fun`` is the negated dual ``½αᵀQα − Σα``, and ``term`` is the set ``0 <= α <= C``, ``y·α = 0``.

    >>> fun, alpha0, term = jl.svm.dual([[0], [2]], [0, 1], C=10)
    >>> print(jl.minimize(fun, alpha0, term=term).x.round(3))
    [0.5 0.5]
    """
    data = _data.checked(X, y, None, C, kernel)
    _check_room(data)
    fun, signs = compiled(_dual_and_signs, data)
    return fun, jnp.zeros_like(signs), BoxHyperplane(0, data.C, signs, 0)


def _dual_and_signs(data: Data) -> tuple[Partial, Array]:
    return Partial(_dense.negated_dual, _dense.signed_kernel(Dual.of(data)), data.linear), data.signs


def _check_room(data: Data) -> None:
    size = len(data.y) * (1 if data.epsilon is None else 2)
    checks.room_for("A general solver", (size, size), data.X.dtype, "Use jl.svm.fit with its default solver and diff.")


def fit(
    X: Any,
    y: Any,
    *,
    C: Any = 1.0,
    kernel: Kernel | Callable[[Array, Array], Array] = _LINEAR,
    sample_weight: Any = None,
    init: Model | None = None,
    solver: Any = None,
    tol: Any = None,
    cache_mb: float | None = None,
    max_steps: Any = None,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Model:
    """Fit a two-class SVM: maximise ``Σα − ½ΣΣ yᵢyⱼαᵢαⱼk(xᵢ, xⱼ)`` with ``0 <= α <= C`` and ``y·α = 0``.

    When it is differentiated it solves tightly, whatever ``tol`` says. The keywords that are not described here
    are those of `minimize`.

    Args:
        X: Rows × features, as an array, a list, a DataFrame or a SciPy sparse matrix.
        y: Labels: any two numbers, of which the larger is the positive class.
        C: The cost of a margin violation. ``math.inf`` asks for a hard margin.
        kernel: One of `jaxopt_lite.kernels`, or any JAX function of two rows.
        sample_weight: A factor on ``C`` for each row. 0 leaves the row out.
        init: An earlier model on the same rows, to start from.
        solver: None means a working-set method that never forms the kernel matrix. Any other solver needs it whole.
        tol: The largest KKT violation by a pair, as in LIBSVM. None means 1e-3, or the gradient's rounding error
            if that is larger.
        cache_mb: The most memory, in MB, for the dense blocks of the kernel matrix that the default solver holds.

    >>> model = jl.svm.fit([[3, 3], [4, 3], [1, 1]], [1, 1, -1], C=math.inf)
    >>> print(model.coef.round(2), round(float(model.intercept), 2))
    [0.5 0.5] -2.0
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    return _fit(_data.checked(X, y, sample_weight, C, kernel), init, tol, cache_mb, options)


def fit_regression(
    X: Any,
    y: Any,
    *,
    epsilon: Any = 0.1,
    C: Any = 1.0,
    kernel: Kernel | Callable[[Array, Array], Array] = _LINEAR,
    sample_weight: Any = None,
    init: Model | None = None,
    solver: Any = None,
    tol: Any = None,
    cache_mb: float | None = None,
    max_steps: Any = None,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Model:
    """Fit epsilon-SVR: minimise ``½‖w‖² + C·Σ max(|f(xᵢ) − yᵢ| − epsilon, 0)``, through its dual.

    The other arguments are those of `fit`, and ``C`` must be finite. The model's ``alpha`` is ``abs(dual_coef)``.

    >>> model = jl.svm.fit_regression([[0], [1], [2]], [0, 2, 4], epsilon=0.5, C=10)
    >>> print(model.predict([[0], [2]]).round(2))
    [0.5 3.5]
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    data = _data.checked(X, y, sample_weight, C, kernel, checks.real("epsilon", epsilon))
    return _fit(data, init, tol, cache_mb, options)


def _fit(data: Data, init: Model | None, tol: Any, cache_mb: float | None, options: Options) -> Model:
    if init is not None and not (isinstance(init, Model) and init.alpha.shape == data.y.shape):
        raise ValueError(f"init must be a model that was fitted on the same {len(data.y)} rows.")
    start, tol, options = pytrees.settings((init and init.dual_coef, checks.tolerance(tol), options), data.X.dtype)
    model = fit_checked(data, start, tol, cache_mb, options)
    failure.report(model.result, options.on_failure, tol, _explain)
    return model


def fit_checked(data: Data, start: Array | None, tol: Array | None, cache_mb: float | None, options: Options) -> Model:
    """The model, from checked inputs. ``start`` is a ``dual_coef``."""
    large_block = _large_block(cache_mb, data.X.dtype)
    if options.solver is None and not options.unrolled:
        return compiled(_model_of_search, data, _tiled.search(data, start, tol, options, large_block), options)
    _check_room(data)
    on_hulls = bool(known_value(data.C) == math.inf)
    return solve(_dense.set_up, _model_of_solve, data, start, tol, options, on_hulls)


def _large_block(cache_mb: float | None, dtype: Any) -> int:
    """The side of the largest block that the cache has room for."""
    if cache_mb is None:
        return _LARGEST_BLOCK
    megabytes = known_value(checks.positive("cache_mb", cache_mb))
    if megabytes is None:
        raise ValueError("cache_mb sets the size of arrays, so it must be concrete. Make it a static argument of jit.")
    entries = megabytes * 1e6 / _BLOCK_COPIES / dtype.itemsize
    return min(_LARGEST_BLOCK, max(int(entries**0.5), _SMALLEST_BLOCK))


def _model_of_search(data: Data, search: _tiled.Search, options: Options) -> Model:
    dual = Dual.of(data)
    return _model(data, dual, _tiled.solution(dual, search, options))


def _model_of_solve(solve: Solve, result: Result) -> Model:
    problem = cast(_dense.InAlpha, solve.loop.problem)
    return _model(solve.context, problem.dual, _dense.solution(problem, result))


def _model(given: Data, dual: Dual, solution: DualSolution) -> Model:
    (data, origin, level), result = given.centred(), solution.result
    dual_coef, alpha = dual.by_row(dual.signs * result.x), dual.solution(result.x)
    coef = sparse.transposed_times(data.X, dual_coef) if isinstance(data.kernel, Linear) else None
    return Model(
        alpha=alpha,
        dual_coef=dual_coef,
        intercept=solution.intercept + level - (0 if origin is None or coef is None else dot(coef, origin)),
        dual_value=-result.value,
        gap=solution.gap,
        result=updated(result, x=alpha),
        classes=data.classes,
        kernel=data.kernel,
        _rows=None if isinstance(data.kernel, Linear | Precomputed) else data.X,
        _coef=coef,
    )


def _explain(status: Status, result: Result) -> str:
    if status == Status.UNBOUNDED:
        return "The classes are not separable with this kernel, within rounding. Use a finite C, or scale X."
    if status == Status.NONFINITE:
        return "The kernel matrix holds inf or NaN. Scale the features, or lower gamma or the degree."
    if status == Status.STALLED:
        return "Rounding keeps tol out of reach. Scale the features, lower C, loosen tol or use float64."
    return "The budget ran out. Scale the features, lower C or raise max_steps."
