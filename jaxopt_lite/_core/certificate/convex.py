"""Evidence for a convex program that needs no factor: a duality gap, with residuals at the level of rounding."""

import jax.numpy as jnp
from jax import Array

from ..._data.arrays import inner
from ..._jax.backend import dot
from ..._linalg.checked import MAX_ERROR
from ..problem import Point
from ..quadratic import Quadratic


def has_negligible_gap(problem: Quadratic, point: Point) -> Array:
    """The point must lie exactly on its active set, as it does after the interior point's polish."""
    P, q, A = problem.objective.P, problem.objective.q, problem.function.A
    (x, y), (slopes, rows) = problem.split(point.x), problem.split(point.gradient)
    lower, upper = problem.objective.box(x)
    is_held = jnp.where(slopes > 0, x <= lower, x >= upper)
    dual_residual = jnp.where(is_held, 0, abs(slopes))
    primal_residual = abs(jnp.where(y == 0, problem.excess(rows), rows - problem.pressed_bounds(y)))
    residuals = jnp.concatenate([dual_residual, primal_residual])
    terms = jnp.concatenate([dot(abs(P), abs(x)) + abs(q) + dot(abs(y), abs(A)), dot(abs(A), abs(x))])

    # The rounding error counts against the gap. Far along a ray it could hide the slope.
    gap = inner(abs(point.x), residuals + problem.eps * terms)
    value = inner(abs(x), abs(q) + abs(dot(P, x))) + inner(abs(y), abs(rows))
    # So could that of a row, if its bound is no larger.
    bounds = problem.pressed_bounds(problem.nearest_sides(rows))
    tolerances, of_rows = problem.eps**0.75 * terms, problem.eps * terms[x.size :]
    is_hidden = (abs(rows - bounds) <= tolerances[x.size :]) & (bounds != 0) & (MAX_ERROR**2 * abs(bounds) < of_rows)
    return jnp.all(residuals <= tolerances) & (gap <= problem.accuracy * value) & ~jnp.any(is_hidden)
