"""The entry points for smooth and composite problems."""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jax.core import Tracer
from jax.sharding import NamedSharding

from .._core.derivative import Implicit, Unrolled
from .._core.failure import report
from .._core.objective import Objective
from .._core.result import Result
from .._core.solver import Solver
from .._core.stopping import Automatic, Tolerance
from .._data import pytrees
from .._jax.compilation import compiled
from .._jax.module import PyTree, updated
from .solve import Options, checked_tol, solve


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    args: tuple[Any, ...] = (),
    *,
    solver: Solver | None = None,
    term: PyTree = None,
    tol: Any = None,
    max_steps: Any = None,
    has_aux: bool = False,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Result:
    """Minimise ``fun(x, *args) + term(x)``.

    It works eagerly and under ``jit``, ``vmap``, ``scan`` and ``grad``, and compiles once per function and shapes.

    Args:
        fun: A smooth JAX function that returns a real scalar.
        x0: The start: any pytree of arrays or numbers. One outside the term's set is projected onto it.
        args: A tuple of further arguments. Arrays and floats are traced; other leaves are static.
        solver: The method. None picks one from the term and the number of variables.
        term: A penalty or a set from `jaxopt_lite.terms`, or a pytree of them that matches ``x0``.
        tol: Converge exactly when ``optimality <= tol``. 0 runs the whole budget without a warning. None solves
            to about 1e-8 in float64 and 1e-5 in float32, whatever the scale of ``fun``.
        max_steps: The budget of accepted steps. None leaves it to the solver.
        has_aux: Whether ``fun`` returns ``(value, aux)``.
        history: True keeps a record of every step. A function ``f`` also keeps ``f(x)``.
        progress: Whether to show a progress bar.
        on_failure: ``"warn"`` (eagerly only), ``"raise"`` or ``"ignore"``. Unless it is ``"ignore"``, the implicit
            derivative of a failed solve is NaN.
        diff: How to differentiate the result: `Implicit`, the default, or `Unrolled`.

    >>> def fun(x, target):
    ...     return jnp.sum((x - target) ** 2)
    >>> result = jl.minimize(fun, jnp.zeros(2), args=(jnp.array([1.0, -2.0]),), term=jl.terms.NonNegative())
    >>> print(result.x.round(3), result.converged)
    [1. 0.] True
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    return _solved(fun, x0, args, term, tol, options, has_aux=has_aux, least_squares=False)


def least_squares(
    residual: Callable[..., Any],
    x0: PyTree,
    args: tuple[Any, ...] = (),
    *,
    solver: Solver | None = None,
    term: PyTree = None,
    tol: Any = None,
    max_steps: Any = None,
    has_aux: bool = False,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Result:
    """Minimise ``½‖residual(x, *args)‖² + term(x)``, by `LevenbergMarquardt` unless the size or the term forbids.

    ``residual`` returns an array or any pytree of arrays. The keywords are those of `minimize`.

    >>> t, y = jnp.array([0.0, 1.0, 2.0]), jnp.array([2.0, 1.0, 0.5])
    >>> result = jl.least_squares(lambda p: p[0] * p[1] ** t - y, jnp.ones(2))
    >>> print(result.x.round(3))
    [2.  0.5]
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    return _solved(residual, x0, args, term, tol, options, has_aux=has_aux, least_squares=True)


def _solved(
    fun: Any,
    x0: PyTree,
    args: Any,
    term: PyTree,
    tol: Any,
    options: Options,
    *,
    has_aux: bool,
    least_squares: bool,
) -> Result:
    x0, dtype = pytrees.variables(x0)
    tol = checked_tol(tol)
    objective = Objective.checked(fun, args, dtype, has_aux, least_squares).called_on(x0)
    if options.solver is not None:
        options.solver._check_inputs(x0, term)
    rule = Automatic() if tol is None else Tolerance(tol)
    result = compiled(solve, objective, x0, *pytrees.settings((term, rule, options), dtype))
    result = placed_like(x0, result)
    report(result, options.on_failure, tol)
    return result


def placed_like(x0: PyTree, result: Result) -> Result:
    """The result with ``x`` sharded as ``x0`` is. With automatic axes the compiler is free to leave it otherwise."""

    def is_on_mesh(leaf: Any) -> bool:
        return not isinstance(leaf, Tracer) and isinstance(getattr(leaf, "sharding", None), NamedSharding)

    if not any(map(is_on_mesh, jax.tree.leaves(x0))):
        return result
    x = jax.tree.map(lambda old, new: jax.device_put(new, old.sharding) if is_on_mesh(old) else new, x0, result.x)
    return updated(result, x=x)
