"""The entry points for smooth and composite problems."""

from collections.abc import Callable
from typing import Any, Literal

from jax import Array

from .._certificate.rule import stopping_rule
from .._core.derivative import Implicit, Unrolled
from .._core.failure import explain, report
from .._core.result import Result
from .._core.stopping.rules import Rule
from .._data import checks, pytrees
from .._jax.module import PyTree, updated
from .._jax.sharding import placed_like
from .._problems.objective import Objective
from . import constrained
from .keywords import naming_foreign_keywords
from .options import Options
from .solve import Solve, solve


@naming_foreign_keywords
def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    *,
    solver: Any = None,
    term: PyTree = None,
    multipliers: PyTree = None,
    tol: Any = None,
    max_steps: Any = None,
    has_aux: bool = False,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Result:
    """Minimise ``fun(x, *args) + term(x)``.

    It works eagerly and under ``jit``, ``vmap``, ``scan`` and ``grad``, and compiles once for each computation.
    Every call sees what ``fun`` captures at that time.

    Args:
        fun: A smooth JAX function that returns a real scalar.
        x0: The start: any pytree. Its functions, strings, booleans and random keys are held fixed. A start outside the
            term's set is projected onto it.
        args: A tuple of further arguments. Arrays and floats are traced; other leaves are static.
        constraints: A `Constraint`, or a pytree of them. The result then has ``multipliers`` and ``violation``.
        solver: The method: a solver object or any optax optimiser. None picks one from the term and the size.
        term: A penalty or a set from `jaxopt_lite.terms`, or a pytree of them that matches ``x0``.
        multipliers: Those of a result for a nearby problem with constraints. With ``x0`` they make a warm start.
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
    return _minimize(fun, x0, args, constraints, multipliers, term, tol, options, has_aux, least_squares=False)


@naming_foreign_keywords
def least_squares(
    residual: Callable[..., Any],
    x0: PyTree,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    *,
    loss: Callable[[Array, Array], Array] | None = None,
    solver: Any = None,
    term: PyTree = None,
    multipliers: PyTree = None,
    tol: Any = None,
    max_steps: Any = None,
    has_aux: bool = False,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Result:
    """Minimise ``½‖residual(x, *args)‖² + term(x)``, by `LevenbergMarquardt` unless the term forbids.

    ``residual`` returns an array or any pytree of arrays. The other keywords are those of `minimize`.

    Args:
        loss: A robust loss such as `losses.Huber`, `losses.SoftL1` or `losses.Cauchy`. The value is then
            ``Σ loss(residual, 0)``.

    >>> t, y = jnp.array([0.0, 1.0, 2.0]), jnp.array([2.0, 1.0, 0.5])
    >>> result = jl.least_squares(lambda p: p[0] * p[1] ** t - y, jnp.ones(2))
    >>> print(result.x.round(3))
    [2.  0.5]
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    return _minimize(
        residual, x0, args, constraints, multipliers, term, tol, options, has_aux, least_squares=True, loss=loss
    )


def _minimize(
    fun: Any,
    x0: PyTree,
    args: Any,
    constraints: PyTree,
    multipliers: PyTree,
    term: PyTree,
    tol: Any,
    options: Options,
    has_aux: bool,
    **kind: Any,
) -> Result:
    x0, dtype, held = pytrees.variables(x0)
    tol = checks.tolerance(tol)
    objective = Objective.checked(fun, args, dtype, has_aux, held=held, **kind).traced_for(x0)
    if options.solver is not None:
        options.solver._check_start(x0, term)
    constraints = constrained.checked(constraints, args, x0, dtype, held)
    if multipliers is not None:
        multipliers = constrained.checked_multipliers(multipliers, constrained.rows_of(constraints, x0))
    is_constrained = constrained.applies(constraints, options)
    if is_constrained:
        result = constrained.minimize(objective, constraints, x0, multipliers, held, term, tol, options, dtype)
    else:
        term, rule, options = pytrees.settings((term, stopping_rule(tol), options), dtype)
        result = solve(set_up, Solve.users_result, objective, x0, term, rule, options.prepared(x0, held, term))
    result = updated(result, x=held.restore(placed_like(x0, result.x)))
    return report(result, options.on_failure, tol, constrained.explain if is_constrained else explain)


def set_up(objective: Objective, x0: PyTree, term: PyTree, rule: Rule[Any], options: Options) -> Solve:
    problem = objective.problem(x0, term)
    return Solve.of(problem, problem.layout.ravel(x0), rule, options)
