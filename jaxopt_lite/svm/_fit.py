"""Building the dual from data, and reading the model off its solution."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .._api.float64 import in_float64
from .._api.options import Options
from .._api.solve import Solve, solve
from .._core import failure
from .._core.derivative import Implicit, Unrolled, without_derivative
from .._core.result import Result
from .._data import checks, pytrees, sparse
from .._data.names import Names
from .._jax.compilation import compiled
from .._jax.module import PyTree, updated
from .._jax.platform import has_float64
from .._jax.tracing import known_value
from ..kernels import Kernel, Linear, Precomputed
from ..terms import BoxHyperplane
from . import _data, _dense
from ._data import Data
from ._dual import Dual, DualSolution
from ._machines import Classification, Machine, NuClassification, NuRegression, OneClass, Regression
from ._model import Model
from ._run import WorkingSetRun, run_working_set
from ._sizes import cache_entries
from ._stopping import DEFAULT_TOL

_LINEAR = Linear()


class _Default(float):
    """A default value, told apart from the same number given by the caller."""


_C = _Default(1.0)
_EPSILON = _Default(0.1)


def dual(
    X: Any, y: Any, *, C: Any = 1.0, kernel: Kernel | Callable[[Array, Array], Array] = _LINEAR
) -> tuple[Callable[[Array], Array], Array, BoxHyperplane]:
    """The SVM's dual as ``(fun, alpha0, term)``, for `minimize`.

    ``fun`` is the negated dual ``½αᵀQα − Σα``, and ``term`` is the set ``0 <= α <= C``, ``y·α = 0``.

    >>> fun, alpha0, term = jl.svm.dual([[0], [2]], [0, 1], C=10)
    >>> print(jl.minimize(fun, alpha0, term=term).x.round(3))
    [0.5 0.5]
    """
    _, y = Names.of(X, y, has_labels=True)
    data = _data.checked(X, y, None, kernel, Classification(C))
    _check_room(data)
    fun, signs = compiled(_dual_and_signs, data)
    return fun, jnp.zeros_like(signs), BoxHyperplane(0, cast(Classification, data.machine).C, signs, 0)


def _dual_and_signs(data: Data) -> tuple[Partial, Array]:
    dual = Dual.of(data)
    return Partial(_dense.negated_dual, _dense.signed_kernel(dual), dual.linear), dual.signs


def _check_room(data: Data) -> None:
    shape = data.variables, data.variables
    checks.require_memory("A general solver", shape, data.X.dtype, "Use jl.svm.fit with its default solver and diff.")


def fit(
    X: Any,
    y: Any,
    *,
    C: Any = _C,
    nu: Any = None,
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

    A differentiated fit solves tightly, whatever ``tol`` says. The keywords that are not described here
    are those of `minimize`.

    Args:
        X: Rows × features, as an array, a list, a DataFrame or a SciPy sparse matrix.
        y: Labels: any two numbers or strings, of which the larger is the positive class.
        C: The cost of a margin violation. ``math.inf`` asks for a hard margin.
        nu: In place of ``C``: an upper bound on the fraction of margin errors, and a lower bound on the
            fraction of support vectors.
        kernel: One of `jaxopt_lite.kernels`, or any JAX function of two rows.
        sample_weight: A factor on ``C`` for each row. 0 leaves the row out.
        init: An earlier model on the same rows, to start from.
        solver: None means a working-set method that never forms the kernel matrix. Any other solver needs it whole.
        tol: The largest KKT violation by a pair, as in LIBSVM. None means 1e-3 for scores of about 1, and
            follows their scale, but is never below the gradient's rounding error.
        cache_mb: The most memory, in MB, for the parts of the kernel matrix that the default solver holds. None
            means 200.

    >>> model = jl.svm.fit([[3, 3], [4, 3], [1, 1]], [1, 1, -1], C=math.inf)
    >>> print(model.coef.round(2), round(float(model.intercept), 2))
    [0.5 0.5] -2.0
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    _check_not_both(nu, "C", C)
    machine = Classification(C) if nu is None else NuClassification(nu)
    return _fit(X, y, sample_weight, kernel, machine, init, tol, cache_mb, options)


def fit_regression(
    X: Any,
    y: Any,
    *,
    epsilon: Any = _EPSILON,
    nu: Any = None,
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

    With ``nu`` in place of ``epsilon``, the fit finds the tube that leaves at most that fraction of the rows outside.
    The other arguments are those of `fit`, and ``C`` must be finite. The model's ``alpha`` is ``abs(dual_coef)``.

    >>> model = jl.svm.fit_regression([[0], [1], [2]], [0, 2, 4], epsilon=0.5, C=10)
    >>> print(model.predict([[0], [2]]).round(2))
    [0.5 3.5]
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    _check_not_both(nu, "epsilon", epsilon)
    machine = Regression(C, epsilon) if nu is None else NuRegression(C, 0.0, nu)
    return _fit(X, y, sample_weight, kernel, machine, init, tol, cache_mb, options)


def fit_one_class(
    X: Any,
    *,
    nu: Any = 0.5,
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
    """Fit a one-class SVM: minimise ``½ΣΣ αᵢαⱼk(xᵢ, xⱼ)`` with ``0 <= α <= 1`` and ``Σα = nu·n``.

    The model is a region that leaves out at most the fraction ``nu`` of the rows. It predicts +1 inside and −1 outside.
    The other arguments are those of `fit`.

    >>> model = jl.svm.fit_one_class([[0], [1], [2]], nu=0.1, kernel=jl.kernels.RBF(0.1))
    >>> print(model.predict([[1], [9]]))
    [ 1 -1]
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    return _fit(X, None, sample_weight, kernel, OneClass(nu), init, tol, cache_mb, options)


def _check_not_both(nu: Any, name: str, value: Any) -> None:
    if nu is not None and not isinstance(value, _Default | None):
        raise ValueError(f"nu takes the place of {name}, but both were given. Pass only one of them.")


def _fit(
    X: Any, y: Any, weights: Any, kernel: Any, machine: Machine, init: Any, tol: Any, cache_mb: Any, options: Options
) -> Model:
    names, y = Names.of(X, y, has_labels=machine.has_labels and not machine.is_regression)
    data = _data.checked(X, y, weights, kernel, machine)
    if init is not None and not (isinstance(init, Model) and init.alpha.shape == data.y.shape):
        raise ValueError(f"init must be a model that was fitted on the same {len(data.y)} rows.")
    start = None if init is None else init.dual_coef
    start, tol, options = pytrees.settings((start, checks.tolerance(tol), options), data.X.dtype)
    alpha = jax.ShapeDtypeStruct(data.weights.shape, data.X.dtype)
    model = fit_checked(data, start, tol, options.with_cache_key(alpha, None), cache_mb)
    failure.report(model.result, options.on_failure, tol, data.machine.explain)
    return names.given_to(model)


def fit_checked(data: Data, start: Array | None, tol: Array | None, options: Options, cache_mb: float | None) -> Model:
    """Fit the model from checked inputs. ``start`` is a ``dual_coef``."""
    max_entries = cache_entries(cache_mb, data.X.dtype)
    if options.solver is not None or options.unrolled:
        _check_room(data)
        on_hulls = isinstance(data.machine, Classification) and bool(known_value(data.machine.C) == math.inf)
        return solve(_dense.set_up, _model_of_solve, data, start, tol, options, on_hulls)

    # Only a linear model gains from float64, since its weights keep the digits that its dual coefficients lose.
    can_refine = isinstance(data.kernel, Linear) and data.X.dtype == jnp.float32 and has_float64(data)
    max_rounding = DEFAULT_TOL if can_refine else math.inf
    run, needs_float64 = run_working_set(data, start, tol, options, max_entries, max_rounding)
    if needs_float64:
        return _refine_in_float64(data, run, tol, cache_mb, options)
    return compiled(_model_of_run, data, run, options)


def _refine_in_float64(
    data: Data, run: WorkingSetRun, tol: Array | None, cache_mb: float | None, options: Options
) -> Model:
    """Continue the run in float64, and round the model to float32."""
    classes, start = compiled(_classes_and_start, data, run)
    model = in_float64(functools.partial(fit_checked, cache_mb=cache_mb), data, start, tol, options)
    return updated(model, classes=classes)


def _classes_and_start(data: Data, run: WorkingSetRun) -> tuple[Array | None, Array]:
    return data.machine.classes(data.y), run.dual.dual_coef(run.state.iterate.point.x)


def _model_of_run(data: Data, run: WorkingSetRun, options: Options) -> Model:
    dual = Dual.of(data)
    return _model(data, dual, run.solution(dual, options))


def _model_of_solve(solve: Solve, result: Result) -> Model:
    problem = cast(_dense.DenseDual, solve.loop.problem)
    return _model(solve.context, problem.dual, problem.read(result))


def _model(data: Data, dual: Dual, solution: DualSolution) -> Model:
    centred = data.centred()
    result = solution.result
    variables = result.x
    intercept = solution.intercept
    nu = getattr(data.machine, "nu", None)
    if nu is not None:
        # With no free variable in a group, its multiplier jumps at the least change in nu.
        jump = jnp.where(solution.is_degenerate, without_derivative(jnp.zeros_like(intercept), nu), 0)
        variables = variables + jump
        intercept = intercept + jump
    dual_coef = dual.dual_coef(variables)
    alpha = dual.solution(variables)
    return Model(
        alpha=alpha,
        dual_coef=dual_coef,
        intercept=centred.original_intercept(intercept, dual_coef),
        dual_value=-result.value,
        gap=solution.gap,
        result=updated(result, x=alpha),
        classes=data.machine.classes(data.y),
        kernel=data.kernel,
        _rows=None if isinstance(data.kernel, Linear | Precomputed) else data.X,
        _coef=sparse.transposed_times(centred.data.X, dual_coef) if isinstance(data.kernel, Linear) else None,
    )
