"""Building the dual from data, and reading the model off its solution."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from .. import _inputs
from .._core import checks, failure
from .._core.arrays import divide, dot, inner
from .._core.derivative import Implicit, Unrolled
from .._core.module import PyTree, compiled
from .._core.result import Result, Status
from .._core.solver import Solver
from .._solve import Options, checked_tol, solve
from ..kernels import Kernel, Linear, Precomputed
from ..terms import BoxHyperplane
from . import _data, _dual
from ._data import Data
from ._model import Model

_LINEAR = Linear()
_DEFAULT_TOL = 1e-3
_TIGHT_TOL = 1e-8  # at 1e-3 the set of free support vectors can be wrong, and the derivative with it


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
    fun, signs = compiled(_dual_and_signs, data)
    return fun, jnp.zeros_like(signs), BoxHyperplane(0, data.C, signs, 0)


def _dual_and_signs(data: Data) -> tuple[Partial, Array]:
    return Partial(_dual.negated_dual, _dual.signed_kernel(data), data.fault), data.signs


def fit(
    X: Any,
    y: Any,
    *,
    C: Any = 1.0,
    kernel: Kernel | Callable[[Array, Array], Array] = _LINEAR,
    sample_weight: Any = None,
    init: Model | None = None,
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Model:
    """Fit a two-class SVM: maximise ``Σα − ½ΣΣ yᵢyⱼαᵢαⱼk(xᵢ, xⱼ)`` with ``0 <= α <= C`` and ``y·α = 0``.

    It forms the whole kernel matrix, so it suits up to some thousands of rows. When it is differentiated it
    solves tightly, whatever ``tol`` says. The keywords that are not described here are those of `minimize`.

    Args:
        X: Rows × features, as an array, a list, a DataFrame or a SciPy sparse matrix.
        y: Labels: any two numbers, of which the larger is the positive class.
        C: The cost of a margin violation. ``math.inf`` asks for a hard margin.
        kernel: One of `jaxopt_lite.kernels`, or any JAX function of two rows.
        sample_weight: A factor on ``C`` for each row. 0 leaves the row out.
        init: An earlier model on the same rows, to start from.
        solver: None means `ProjectedGradient`.
        tol: The largest KKT violation by a pair, as in LIBSVM. None means 1e-3, or the dtype's rounding floor
            if that is larger.

    >>> model = jl.svm.fit([[3, 3], [4, 3], [1, 1]], [1, 1, -1], C=math.inf)
    >>> print(model.coef.round(2), round(float(model.intercept), 2))
    [0.5 0.5] -2.0
    """
    data, tol = _data.checked(X, y, sample_weight, C, kernel), checked_tol(tol)
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    if init is not None and not (isinstance(init, Model) and init.alpha.shape == data.y.shape):
        raise ValueError(f"init must be a model that was fitted on the same {len(data.y)} rows.")
    on_hulls = bool(checks.known(data.C) == math.inf)
    model = compiled(_fit, data, *_inputs.settings((init and init.alpha, tol, options), data.X.dtype), on_hulls)
    failure.report(model.result, on_failure, tol, _explain)
    return model


def _fit(given: Data, start: Array | None, tol: Array | None, options: Options, on_hulls: bool) -> Model:
    data, origin = _dual.centred(given)
    Q, signs, upper = _dual.signed_kernel(data), data.signs, data.upper
    start = jnp.zeros_like(signs) if start is None else start

    enough = jnp.asarray(_DEFAULT_TOL if tol is None else tol, Q.dtype)
    tight = _is_differentiated((Q, upper)) & isinstance(options.diff, Implicit)
    aim = jnp.where(tight, jnp.minimum(enough, _TIGHT_TOL), enough)
    rule = _dual.KKT(aim, enough, jnp.diagonal(Q) * (upper > 0), jnp.inf == data.C, tol is None, on_hulls)
    if on_hulls:
        result = _solve_on_hulls(Q, data.fault, start, _dual.Hulls(signs, upper), rule, options)
    else:
        objective = _inputs.Objective(Partial(_dual.negated_dual, Q, data.fault), ())
        result = solve(objective, start, _dual.Alphas(0, upper, signs, 0), rule, options)

    alpha, intercept, gap = _read_off(result.x, Q, signs, upper)
    coef = dot(signs * alpha, data.X) if isinstance(data.kernel, Linear) else None
    return Model(
        alpha=alpha,
        dual_coef=signs * alpha,
        intercept=intercept if coef is None else intercept - inner(coef, origin),
        dual_value=-result.value,
        gap=gap,
        result=dataclasses.replace(result, x=alpha),
        classes=data.classes,
        kernel=data.kernel,
        _rows=None if isinstance(data.kernel, Linear | Precomputed) else data.X,
        _coef=coef,
    )


def _solve_on_hulls(
    Q: Array, fault: Array, start: Array, hulls: _dual.Hulls, rule: _dual.KKT, options: Options
) -> Result:
    """Find the nearest points of the two convex hulls, and express the result in alpha."""
    keep = options.history
    if callable(keep):
        options = options._replace(history=lambda u: keep(u * _dual.stretch(2 * _dual.quadratic(u, Q))))
    objective = _inputs.Objective(Partial(_dual.half_squared_distance, Q, fault), ())
    result = solve(objective, divide(2 * start, jnp.sum(start)), hulls, rule, options)
    # The value there is d²/2, and the dual value of the stretched point is the stretch itself.
    stretch, history = _dual.stretch(2 * result.value), result.history
    history = history and dataclasses.replace(history, value=-_dual.stretch(2 * history.value))
    return dataclasses.replace(result, x=stretch * result.x, value=-stretch, history=history)


def _read_off(alpha: Array, Q: Array, signs: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Alpha without rounding dust, the intercept, and the duality gap."""
    dust = jnp.minimum(4 * jnp.finfo(alpha.dtype).eps * jnp.sum(alpha), upper / 4)
    free = (alpha > dust) & (alpha < upper - dust)
    alpha = jnp.where(jnp.any(free) | jnp.isnan(alpha), alpha, jnp.where(alpha >= upper - dust, upper, 0 * alpha))
    product = dot(Q, alpha)
    gradient = product - 1
    middle = sum(_dual.intercept_range(alpha, gradient, signs, upper)) / 2
    intercept = jnp.where(jnp.any(free), divide(jnp.sum(-signs * gradient, where=free), jnp.sum(free)), middle)

    # The primal point is (w, b) itself. For a hard margin it is stretched until every row is outside the margin.
    slack, hard = gradient + signs * intercept, jnp.any(upper == jnp.inf)
    soft_gap = inner(alpha, slack) + inner(jnp.where(hard, 0, upper), jnp.maximum(-slack, 0))
    margin, energy = 1 + jnp.min(jnp.where(upper > 0, slack, jnp.inf)), inner(alpha, product)
    hard_gap = jnp.where(margin > 0, (energy + divide(energy, margin**2)) / 2 - jnp.sum(alpha), jnp.inf)
    return alpha, intercept.astype(alpha.dtype), jnp.maximum(jnp.where(hard, hard_gap, soft_gap), 0)


@jax.custom_jvp
def _probe(inputs: PyTree) -> Array:
    return jnp.zeros(())


_probe.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())), symbolic_zeros=True)


def _is_differentiated(inputs: PyTree) -> Array:
    """Whether a derivative with respect to the inputs is being taken, which only a derivative rule can know."""
    return _probe(inputs) > 0


def _explain(status: Status, result: Result) -> str:
    if status == Status.UNBOUNDED:
        return "The classes are not separable with this kernel, within rounding. Use a finite C."
    if status == Status.NONFINITE:
        return "The kernel matrix holds inf or NaN. Scale the features, or lower gamma or the degree."
    if status == Status.STALLED:
        return "Rounding keeps tol out of reach. Scale the features, lower C, loosen tol or use float64."
    return "The budget ran out. Scale the features, lower C or raise max_steps."
