"""The entry point for quadratic and linear programs."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from .._core import failure
from .._core.blocks import blocks
from .._core.derivative import Implicit
from .._core.result import Result, Status
from .._core.solver import Solver
from .._core.stopping.rules import Rule
from .._data import checks, pytrees, tables
from .._data.layout import Layout
from .._data.pytrees import NOTHING_HELD
from .._jax.backend import dot
from .._jax.module import PyTree, frozen
from .._jax.tracing import known_value
from .._problems.quadratic import Linear, Quadratic, QuadraticForm, is_definite, is_semidefinite
from .._solvers.choice import takes_dense_solver, tries_active_set
from .._solvers.constrained.active_set import ActiveSet
from .._solvers.constrained.mehrotra import Mehrotra
from .._solvers.constrained.warm_newton import WarmNewton
from ..terms import _bounds
from . import constrained
from .keywords import naming_foreign_keywords
from .minimize import minimize
from .options import Options
from .solve import Solve, solve


@naming_foreign_keywords
def qp(
    P: Any,
    q: Any,
    A: Any = None,
    lower: Any = -math.inf,
    upper: Any = math.inf,
    *,
    term: PyTree = None,
    x0: Any = None,
    multipliers: Any = None,
    solver: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | None = None,
) -> Result:
    """Minimise ``½xᵀPx + qᵀx + term(x)`` subject to ``lower <= Ax <= upper``.

    The result is differentiable in all of those. The keywords that are not listed here are those of `minimize`.

    Args:
        P: A positive semidefinite matrix, whole and not a triangle, or None for a linear program.
        A: A row for each constraint, or None. Both matrices may be sparse.
        lower: A number, or one for each row. None and infinity are no bound. Equal bounds make an equation.
        upper: The same.
        x0: A start, for `AugmentedLagrangian` or for a warm start. None is zero.
        multipliers: One for each row, from the result of a nearby program. With ``x0`` they make a warm start.
        solver: `ActiveSet`, `InteriorPoint` or `AugmentedLagrangian`. None picks from ``P``, the term and the size.

    >>> result = jl.qp(jnp.eye(2), [-3, 0], [[1, 1]], upper=1)
    >>> print(result.x.round(3), result.multipliers.round(3))
    [ 2. -1.] [1.]
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    tol = checks.tolerance(tol)
    has_start = x0 is not None
    P, q, A, x0, dtype = _checked_arrays(P, q, A, x0)
    rows = Layout.of(None if A is None else jax.ShapeDtypeStruct(A.shape[:1], dtype))
    multipliers = constrained.checked_multipliers(multipliers, rows)
    lower, upper = _checked_bounds(_dense(lower), _dense(upper), A)
    is_box = term is None or jax.eval_shape(lambda x: _box_of(term, x), x0) is not None

    if not takes_dense_solver(options.solver, q.size, 0 if A is None else A.shape[0], dtype, is_box):
        _check_semidefinite(P)
        P, A = (None if matrix is None else _for_products(matrix.astype(dtype)) for matrix in (P, A))
        # An omitted bound is an explicit infinity by now, which Constraint allows even on both sides.
        constraint = None if A is None else constrained.Constraint(_rows, lower, upper)
        keywords = {"solver": solver, "tol": tol, "max_steps": max_steps, "history": history, "progress": progress}
        keywords |= {"term": term, "multipliers": multipliers, "on_failure": on_failure, "diff": diff}
        return minimize(_value, x0, (P, q, A), constraint, **keywords)

    P, A = (None if matrix is None else _dense(matrix).astype(dtype) for matrix in (P, A))
    if A is None and has_start:  # which shows the whole active set
        multipliers = np.zeros(0, dtype)
    rule = constrained.checked_rule(tol, options)
    lower, upper, term, rule, options = pytrees.settings((lower, upper, term, rule, options), dtype)
    options = options.prepared(x0, NOTHING_HELD, term)
    is_known_convex = _check_semidefinite(P)
    methods = _methods(options.solver, P)
    arguments = P, q, A, x0, multipliers, lower, upper, term, rule, options, is_known_convex, methods
    result = solve(_set_up, constrained.users_result, *arguments)
    return failure.report(result, on_failure, tol, _explain)


def _set_up(
    P: Any,
    q: Array,
    A: Any,
    x0: Array,
    multipliers: Array | None,
    lower: Any,
    upper: Any,
    term: PyTree,
    rule: Rule[Any],
    options: Options,
    is_known_convex: bool,
    methods: tuple[type[Solver[Any]], ...],
) -> Solve:
    rows = Layout.of(None if A is None else A[:, 0])
    if A is None or not len(A):  # add a free row, so that no array is empty
        A = jnp.zeros((1, q.size), q.dtype)
        lower, upper = -math.inf, math.inf
    P = jnp.zeros((q.size, q.size), q.dtype) if P is None else (P + P.T) / 2
    eps = float(jnp.finfo(q.dtype).eps)
    objective = QuadraticForm(blocks(term, x0), Layout.of(x0), P, q, eps=eps)
    lower, upper = (jnp.full(len(A), bound, q.dtype) for bound in (lower, upper))
    problem = Quadratic(objective, Linear(A), lower, upper, rows, is_known_convex=is_known_convex, eps=eps)
    if multipliers is None:
        first, *successors = methods
        loop = options.loop(problem, first._default_for(frozen(problem)), rule, *successors)
    else:
        loop = options.loop(problem, WarmNewton(constrained.warm_start(problem, x0, multipliers)), rule, *methods)
    # A cold start is from zero. These methods gain nothing from x0, and a distant one would cost them digits.
    return Solve(loop, jnp.zeros(q.size + len(A), q.dtype), options)


def _methods(solver: Any, P: Any) -> tuple[type[Solver[Any]], ...]:
    """The methods of a cold start, in the order in which they are tried. `ActiveSet` tests a traced ``P`` itself."""
    is_asked_for = isinstance(solver, ActiveSet)
    if not (is_asked_for or (solver is None and P is not None and tries_active_set(len(P)))):
        return (Mehrotra,)
    known = None if P is None else known_value(P)
    is_singular = P is None or (known is not None and not is_definite((known + known.T) / 2))
    if is_asked_for and is_singular:
        raise ValueError(
            "ActiveSet needs a positive definite P, but P is singular to working precision, or None. "
            "Use InteriorPoint(), or leave solver as None."
        )
    if is_singular:
        return (Mehrotra,)
    return (ActiveSet,) if is_asked_for else (ActiveSet, Mehrotra)


def _box_of(term: PyTree, x: Array) -> Any:
    """Return None if the term is not a box."""
    joined = blocks(term, x)
    return x if joined is None else joined._bounds(x)


def _is_sparse(matrix: Any) -> bool:
    """Whether the matrix is in a sparse format of SciPy or of JAX."""
    return hasattr(matrix, "todense")


def _times(matrix: Any, x: Array) -> Array:
    return matrix @ x if _is_sparse(matrix) else dot(matrix, x)


def _value(x: Array, P: Any, q: Array, A: Any) -> Array:
    return dot(x, q if P is None else _times(P, x) / 2 + q)


def _rows(x: Array, P: Any, q: Array, A: Any) -> Array:
    return _times(A, x)


def _dense(matrix: Any) -> Any:
    return matrix.todense() if _is_sparse(matrix) else matrix


def _for_products(matrix: Any) -> Any:
    from jax.experimental.sparse import BCOO  # which is slow to import

    return BCOO.from_scipy_sparse(matrix) if scipy.sparse.issparse(matrix) else matrix


def _checked_arrays(P: Any, q: Any, A: Any, x0: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Return ``P``, ``q``, ``A`` and ``x0``, and then the widest float dtype among them. A list has no dtype."""
    given = {"P": P, "q": _dense(q), "A": A, "x0": _dense(x0)}
    arrays = {name: _finite(name, value) for name, value in given.items() if value is not None or name == "q"}
    dtypes = [array.dtype for name, array in arrays.items() if not isinstance(given[name], list | tuple)]
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *floats) if floats else float)

    q = arrays["q"]
    if q.ndim != 1 or not q.size:
        raise ValueError(
            f"q must be a vector with an entry for each variable, but has shape {q.shape}. Use vmap for several."
        )
    n = q.size
    rows = arrays["A"].shape[:1] if "A" in arrays else ()
    for name, shape in {"P": (n, n), "A": (*rows, n), "x0": (n,)}.items():
        if name in arrays and arrays[name].shape != shape:
            wanted = f"be a matrix with {n} columns" if name == "A" else f"have shape {shape}"
            raise ValueError(f"{name} must {wanted}, since q has {n} entries, but has shape {arrays[name].shape}.")
    x0 = arrays.get("x0", np.zeros(n))
    return arrays.get("P"), q.astype(dtype), arrays.get("A"), x0.astype(dtype), dtype


def _finite(name: str, value: Any) -> Any:
    if scipy.sparse.issparse(value):
        value = scipy.sparse.coo_array(value)
    elif not _is_sparse(value):
        value = checks.real(name, value) if isinstance(value, list | tuple | None) else tables.numbers(name, value)
    entries = known_value(value.data if _is_sparse(value) else value)
    if entries is not None and not np.isfinite(entries).all():
        raise ValueError(f"{name} holds NaN or inf. Only lower and upper may be infinite.")
    return value


def _checked_bounds(lower: Any, upper: Any, A: Any) -> list[Any]:
    bounds = {"lower": _bounds.checked("qp", "lower", lower), "upper": _bounds.checked("qp", "upper", upper)}
    for side, bound in bounds.items():
        if A is None and not (isinstance(bound, float) and math.isinf(bound)):
            raise ValueError(
                f"{side} bounds the rows of A, but A is None. For bounds on x, pass term=jl.terms.Box(...)."
            )
        if A is not None and (not _bounds.is_one_array(bound) or np.shape(bound) not in [(), (1,), A.shape[:1]]):
            raise ValueError(
                f"{side} must be a number or have an entry for each of the {A.shape[0]} rows of A, "
                f"but has shape {np.shape(bound)}."
            )
    _bounds.check_order("range of Ax", *bounds.values())
    return list(bounds.values())


def _check_semidefinite(P: Any) -> bool:
    """Refuse a ``P`` that is not semidefinite. Return False if it is traced or sparse, and so could not be checked."""
    if P is None:
        return True
    known = None if _is_sparse(P) else known_value(P)
    if known is None:
        return False
    if not is_semidefinite((known + known.T) / 2):
        raise ValueError(
            "P is not positive semidefinite, so the program is not convex. Pass the whole of P, not a triangle. "
            "For a local minimum of an indefinite one, use minimize with constraints=."
        )
    return True


def _explain(status: Status, result: Result) -> str:
    return {
        Status.INFEASIBLE: "No x meets all the constraints. Check A, lower, upper and the term.",
        Status.UNBOUNDED: "The objective falls for ever along a ray. Check the sign of q, or add bounds.",
        Status.STALLED: (
            "If rounding is the limit, loosen tol or use float64. "
            "Also check that P is semidefinite, or for ActiveSet, definite."
        ),
        Status.NONFINITE: "Check P, q, A and the bounds for NaN.",
    }.get(status) or failure.explain(status, result)
