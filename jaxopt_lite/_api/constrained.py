"""Constraints as users write them, and the solve behind ``constraints=``."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._certificate.rule import stopping_rule
from .._core import failure
from .._core.result import Result, Status
from .._core.stopping.rules import Rule
from .._data import checks, pytrees
from .._data.arrays import finite_part, inner, largest
from .._data.layout import Layout
from .._data.pytrees import Held
from .._jax.module import Module, PyTree, updated
from .._jax.tracing import Traced
from .._problems.composite import Minimization
from .._problems.constrained import Constrained
from .._problems.objective import Objective
from .._solvers.choice import choose_constrained_solver
from .._solvers.constrained.augmented_lagrangian import AugmentedLagrangian
from .._solvers.constrained.interior_point import InteriorPoint
from .._solvers.constrained.warm_newton import WarmNewton
from ..terms import _bounds
from .options import Options
from .solve import Solve, solve

# Sentinels, compared with `is`. An explicit infinite bound is allowed, but omitting both bounds is an error.
_NO_LOWER, _NO_UPPER = float("-inf"), float("inf")


class Constraint(Module):
    """``lower <= fun(x, *args) <= upper``, entry by entry. Where the two are equal, it is an equation.

    Args:
        fun: A smooth JAX function that returns an array, or a pytree of arrays. It gets the ``args`` of the objective.
        lower: A number, or an array or a pytree that matches the output. None and infinity are no bound.
        upper: The same.

    >>> disc = jl.Constraint(lambda x: x @ x, upper=1)
    >>> result = jl.minimize(lambda x: -3 * x[0] - 4 * x[1], jnp.zeros(2), constraints=disc)
    >>> print(result.x.round(3), result.multipliers.round(3))
    [0.6 0.8] 2.5
    """

    fun: Callable[..., Any]
    lower: Any = _NO_LOWER
    upper: Any = _NO_UPPER

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise TypeError(f"A Constraint's fun must be a function, but got {type(self.fun).__name__}.")
        if all(bound is None or bound is _NO_LOWER or bound is _NO_UPPER for bound in (self.lower, self.upper)):
            raise ValueError(
                "A Constraint with neither lower nor upper constrains nothing. Write Constraint(fun, 0, 0) for "
                "fun(x) = 0, or Constraint(fun, lower=0) for fun(x) >= 0."
            )
        lower, upper = (_bounds.checked("Constraint", side, getattr(self, side)) for side in ("lower", "upper"))
        _bounds.check_order("Constraint", lower, upper)
        checks.assign(self, lower=lower, upper=upper)


def _is_constraint(node: Any) -> bool:
    return isinstance(node, Constraint)


def checked(constraints: PyTree, args: Any, x0: PyTree, dtype: Any, held: Held) -> PyTree:
    """Check the constraints, and return them with an `Objective` in place of each function."""

    def check(node: Any) -> Constraint:
        if not _is_constraint(node):
            raise TypeError(
                f"constraints must be a jl.Constraint(fun, lower, upper), or a pytree of them, but holds {node!r}. "
                "A set from jl.terms goes in term=."
            )
        try:
            fun = Objective.checked(node.fun, args, dtype, has_aux=False, least_squares=False, held=held).traced_for(x0)
        except TypeError as error:
            if not args or type(error) is not TypeError:
                error.add_note("This is a Constraint's fun.")
                raise
            raise TypeError(
                f"A Constraint's fun failed: {error}. It is called as fun(x, *args), with the objective's args. "
                "If it does not need them, write it as lambda x, *args: ..."
            ) from error
        lower, upper = pytrees.settings((node.lower, node.upper), dtype)
        return updated(node, fun=fun, lower=lower, upper=upper)

    return jax.tree.map(check, constraints, is_leaf=lambda node: isinstance(node, Module))


def applies(constraints: PyTree, options: Options) -> bool:
    return bool(jax.tree.leaves(constraints)) or isinstance(options.solver, InteriorPoint | AugmentedLagrangian)


def checked_rule(tol: Any, options: Options) -> Rule[Any]:
    if options.unrolled:
        raise ValueError("Unrolled does not take constraints. Use the default, Implicit, which is exact at a solution.")
    return stopping_rule(tol)


def minimize(
    objective: Objective,
    constraints: PyTree,
    x0: PyTree,
    multipliers: PyTree,
    held: Held,
    term: PyTree,
    tol: Any,
    options: Options,
    dtype: Any,
) -> Result:
    rule = checked_rule(tol, options)
    term, rule, options = pytrees.settings((term, rule, options), dtype)
    options = options.prepared(x0, held, term)
    return solve(_set_up, users_result, objective, constraints, x0, multipliers, term, rule, options)


def _set_up(
    objective: Objective,
    constraints: PyTree,
    x0: PyTree,
    multipliers: PyTree,
    term: PyTree,
    rule: Rule[Any],
    options: Options,
) -> Solve:
    unconstrained = objective.problem(x0, term)
    x = unconstrained.layout.ravel(x0)
    problem = with_constraints(unconstrained, constraints, x)
    w = jnp.pad(x, (0, problem.lower.size))
    solver = choose_constrained_solver(options.solver, problem, w)
    if isinstance(solver, InteriorPoint):
        problem = problem.with_x_scale(w)
    if multipliers is None:
        return Solve(options.loop(problem, solver, rule), w, options)
    start = warm_start(problem, x, multipliers)
    if isinstance(solver, InteriorPoint):
        return Solve(options.loop(problem, WarmNewton(start), rule, InteriorPoint), w, options)
    return Solve(options.loop(problem, solver, rule), start, options)


def checked_multipliers(multipliers: PyTree, rows: Layout) -> PyTree:
    """Return them as arrays in the layout of the rows, or None for a cold start."""
    if multipliers is None:
        return None
    remedy = "Pass the multipliers of a result for the same constraints, or None."
    if not rows.shapes:
        raise ValueError(f"multipliers were given, but there are no constraints. A term has none. {remedy}")
    try:
        parts = rows.treedef.flatten_up_to(multipliers)
    except (TypeError, ValueError):
        raise ValueError(f"multipliers must have the structure of the constraints, {rows.treedef}. {remedy}") from None
    arrays = [checks.require("multipliers", part, np.isfinite, "finite") for part in parts]
    for array, shape in zip(arrays, rows.shapes, strict=True):
        if np.shape(array) != shape:
            raise ValueError(
                f"multipliers must have an entry for each row, with shape {shape}, but has {np.shape(array)}. {remedy}"
            )
    return pytrees.settings(rows.treedef.unflatten(arrays), rows.dtype)


def warm_start(problem: Constrained, x: Array, multipliers: PyTree) -> Array:
    """``(x, y)``, with zero for any free row that was added, and for a traced multiplier that is not finite."""
    y = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(multipliers)], dtype=problem.lower.dtype)
    return jnp.concatenate([x, finite_part(y), jnp.zeros(problem.lower.size - y.size, y.dtype)])


def with_constraints(objective: Minimization, constraints: PyTree, x: Array) -> Constrained:
    """Stack the constraints into one vector of rows. If there are none, add a free row, so that no array is empty."""
    outputs = Traced.of(lambda x: _outputs(constraints, objective.solution(x)), x)
    rows = Layout.of(outputs.shapes)
    structure: Any
    leaves, structure = jax.tree.flatten(constraints, is_leaf=_is_constraint)
    zero_outputs = structure.flatten_up_to(rows.zeros())
    free_rows = 0 if sum(rows.sizes) else 1

    def stacked(arrays: list[Array], in_free_row: float) -> Array:
        return jnp.concatenate([*map(jnp.ravel, arrays), jnp.full(free_rows, in_free_row)], dtype=x.dtype)

    def bounds(side: str, absent: float) -> Array:
        arrays = []
        for constraint, output in zip(leaves, zero_outputs, strict=True):
            arrays += _bounds.spread(f"Constraint's {side}", "its output", getattr(constraint, side), output)
        return stacked(arrays, absent)

    function = Traced.of(lambda x: stacked(jax.tree.leaves(outputs(x)), 0), x)
    lower, upper = bounds("lower", -math.inf), bounds("upper", math.inf)
    eps = max([objective.eps, *(float(jnp.finfo(dtype).eps) for dtype in rows.dtypes)])

    w = jnp.pad(x, (0, lower.size))
    coupled = Traced.of(lambda w: (inner(w[x.size :], function(w[: x.size])), None), w)
    coupling = Minimization(None, Layout.of(w), coupled, eps=eps).with_its_modes(w)
    return Constrained(objective, function, lower, upper, rows, None if coupling.has_all_modes else coupling, eps=eps)


def rows_of(constraints: PyTree, x: PyTree) -> Layout:
    return Layout.of(Traced.of(lambda x: _outputs(constraints, x), x).shapes)


def _outputs(constraints: PyTree, x: PyTree) -> PyTree:
    def real(leaf: Any) -> Array:
        dtype = jnp.result_type(leaf)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"A Constraint's fun must return real floating-point arrays, but returned {dtype}. "
                "Return the quantity itself, and give its bounds as lower and upper."
            )
        return jnp.asarray(leaf)

    def output(constraint: Any) -> PyTree:
        value, _ = constraint.fun.output_and_aux(x)
        if value is None:
            raise TypeError("A Constraint's fun returned None. Return the quantity that its bounds apply to.")
        return jax.tree.map(real, value)

    return jax.tree.map(output, constraints, is_leaf=_is_constraint)


def users_result(ready: Solve, result: Result) -> Result:
    problem: Any = ready.loop.problem
    if not problem.rows.shapes:
        return ready.users_result(result)
    _, y = problem.split(result.x)
    _, rows = problem.split(jax.grad(problem.coupled)(result.x))
    multipliers = problem.rows.unravel(y[: sum(problem.rows.sizes)])
    violation = jax.lax.stop_gradient(largest(problem.excess(rows)))  # which stays zero as a solution moves
    return updated(ready.users_result(result), multipliers=multipliers, violation=violation)


def explain(status: Status, result: Result) -> str:
    if status == Status.INFEASIBLE:
        return (
            "No point nearby meets the constraints. Check that they and their bounds agree with each other. "
            "If they are not convex, start elsewhere."
        )
    if status == Status.STALLED:
        return (
            "No step makes progress. If rounding is the limit, loosen tol or use float64; otherwise check that fun and "
            "the constraints are smooth, and that the gradients of the active ones do not vanish, or start elsewhere."
        )
    if status == Status.NONFINITE:
        return "fun, a constraint or one of their gradients is not finite at x0. Start elsewhere, and check the data."
    return failure.explain(status, result)
