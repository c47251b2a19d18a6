"""The entry points for equations."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from .._certificate.neighbours import is_root
from .._certificate.rule import stopping_rule
from .._core.derivative import Implicit, Solution, Unrolled, differentiable
from .._core.failure import report
from .._core.result import Result, Status
from .._core.stopping.rules import Rule, Tolerance
from .._data import checks, pytrees
from .._jax.compilation import compiled
from .._jax.module import PyTree, frozen, updated
from .._jax.sharding import placed_like
from .._jax.tracing import known_value
from .._problems.objective import Objective
from .._problems.square_system import on_variables, system
from .._solvers.choice import choose_root_solver
from .keywords import naming_foreign_keywords
from .options import Options
from .solve import Solve, solve


@naming_foreign_keywords
def root(
    fun: Callable[..., Any],
    x0: PyTree,
    args: tuple[Any, ...] = (),
    *,
    solver: Any = None,
    term: PyTree = None,
    tol: Any = None,
    max_steps: Any = None,
    has_aux: bool = False,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Result:
    """Solve ``fun(x, *args) = 0``.

    The result's ``optimality`` is the largest entry of the residual, and its ``value`` half the squared norm. The
    keywords that are not listed here are those of `minimize`.

    Args:
        fun: Returns any pytree of arrays, with as many entries as ``x`` has.
        solver: `Newton`, `NewtonKrylov` or `Anderson`. None picks by size, and brackets one variable in a `terms.Box`.
        term: Bounds: `terms.Box` or `terms.NonNegative`, or a pytree of them.
        tol: Converge exactly when ``optimality <= tol``. None solves to about 1e-8 in float64 and 1e-5 in float32,
            relative to ``x``, whatever the scale of the equations.

    >>> print(f"{jl.root(lambda x, c: x**2 - c, 1.0, args=(2.0,)).x:.4f}")
    1.4142
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    return _solve_equations(fun, x0, args, term, tol, options, has_aux, is_map=False)


@naming_foreign_keywords
def fixed_point(
    fun: Callable[..., Any],
    x0: PyTree,
    args: tuple[Any, ...] = (),
    *,
    solver: Any = None,
    term: PyTree = None,
    tol: Any = None,
    max_steps: Any = None,
    has_aux: bool = False,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Result:
    """Solve ``fun(x, *args) = x``, by `Anderson` unless it is one variable in a `terms.Box`.

    ``fun`` returns a pytree like ``x``. The residual is ``x − fun(x, *args)``, and the keywords are those of `root`.

    >>> print(f"{jl.fixed_point(jnp.cos, 1.0).x:.4f}")
    0.7391
    """
    options = Options.checked(solver, max_steps, history, progress, on_failure, diff)
    return _solve_equations(fun, x0, args, term, tol, options, has_aux, is_map=True)


def implicit(
    condition: Callable[..., Any],
    x: PyTree,
    args: tuple[Any, ...] = (),
    *,
    tol: Any = None,
    diff: Implicit | None = None,
) -> PyTree:
    """Return ``x``, which any other code found, with the derivative that ``condition(x, *args) = 0`` implies.

    The derivative is NaN if ``x`` does not solve the condition. Any derivative that ``x`` came with is dropped.

    Args:
        tol: The largest residual entry that counts as solved. None asks for about 5 digits of ``x`` in float64 and
            3 in float32, whatever the scale of the condition.
        diff: The settings of the backward solve.

    >>> def square_root(c):
    ...     return jl.implicit(lambda x, c: x**2 - c, 2.0, args=(c,))
    >>> float(jax.grad(square_root)(4.0)), float(jax.grad(square_root)(9.0))
    (0.25, nan)
    """
    if not isinstance(diff, Implicit | None):
        raise TypeError(f"diff must be jl.Implicit() or None, since there are no steps to unroll, but got {diff!r}.")
    x, dtype, held = pytrees.variables(x)
    tol = checks.tolerance(tol)
    objective = Objective.checked(condition, args, dtype, has_aux=False, least_squares=False, held=held).traced_for(x)
    tol, diff = pytrees.settings((tol, diff or Implicit()), dtype)
    return held.restore(placed_like(x, compiled(_with_derivative, objective, x, tol, diff)))


def _with_derivative(objective: Objective, x: PyTree, tol: Any, diff: Implicit) -> PyTree:
    problem = system(objective, frozen(x), None, is_map=False)
    fixed = frozen(problem)
    point = fixed.evaluate(problem.layout.ravel(frozen(x)))
    valid = is_root(fixed, point) if tol is None else point.max_residual <= tol
    condition, unknowns = problem.condition(point)
    solution = differentiable(condition, diff, Solution(unknowns, point.value, None, None), valid)
    return problem.solution(solution.unknowns)


def _solve_equations(
    fun: Any, x0: PyTree, args: Any, term: PyTree, tol: Any, options: Options, has_aux: bool, is_map: bool
) -> Result:
    x0, dtype, held = pytrees.variables(x0)
    tol = checks.tolerance(tol)
    objective = Objective.checked(fun, args, dtype, has_aux, least_squares=False, held=held)
    objective = (on_variables(objective) if is_map else objective).traced_for(x0)
    term, rule, options = pytrees.settings((term, stopping_rule(tol), options), dtype)
    result = solve(_set_up, Solve.users_result, objective, x0, term, rule, options.prepared(x0, held, term), is_map)
    result = updated(result, x=held.restore(placed_like(x0, result.x)))
    return report(result, options.on_failure, tol, _explain)


def _set_up(objective: Objective, x0: PyTree, term: PyTree, rule: Rule[Any], options: Options, is_map: bool) -> Solve:
    goal = rule.tol if isinstance(rule, Tolerance) else 0
    problem = updated(system(objective, x0, term, is_map), target_residual=goal)
    x = problem.layout.ravel(x0)
    solver = choose_root_solver(options.solver, problem, x)
    return Solve(options.loop(problem, solver, rule), x, options)


def _explain(status: Status, result: Result) -> str:
    if status == Status.MAX_STEPS:
        return "The budget ran out. Raise max_steps, loosen tol or try another solver."
    if status == Status.STALLED:
        return (
            "No step lowers the residual. If rounding is the limit, loosen tol or use float64. Otherwise there may be "
            "no solution nearby, or the map may not contract: start elsewhere, give bounds, or try another solver."
        )
    if not np.isfinite(known_value(result.optimality)):
        return "fun is not finite at x0. Start inside its domain, and check x0 and the data for NaN."
    return "A step led to NaN or inf. Give bounds inside which fun is finite, or use Newton."
