"""Evidence for a convex program that needs no factor: a negligible duality gap, with negligible residuals."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, largest, reductions
from .._jax.backend import dot
from .._jax.control import when
from .._linalg.operators import Dense
from .._linalg.spectrum import EPS_MARGIN
from .._problems.constrained import KKTPoint
from .._problems.quadratic import Quadratic

_NOISE = 1e-12  # a residual or a constant below this fraction of the terms nearby is noise, in any precision
_RESIDUAL = 1e-7  # the largest relative residual of a point off its active set, unless rounding is coarser
_NEIGHBOURS = 4  # terms are nearby if they are within this distance in the graph of the KKT matrix
_MIN_BOUND_ROUNDINGS = 400  # a nearly active bound must be this many times the rounding error of its row


class Gap(NamedTuple):
    is_closed: Array  # whether the gap and the residuals are negligible
    is_exact: Array  # whether the point also lies on its active set, and each residual is mere rounding error


def duality_gap(problem: Quadratic, point: KKTPoint) -> Gap:
    """Compare ``Σ |multiplier|·slack`` with the terms of the objective, and each KKT residual with its own terms."""
    P, q, A = problem.coefficients
    eps = problem.eps
    x, y = point.variables, point.multipliers
    gradient, rows = point.primal_gradient, point.rows
    terms = jnp.concatenate([dot(abs(P), abs(x)) + abs(q) + dot(abs(y), abs(A)), dot(abs(A), abs(x))])
    x_terms, row_terms = terms[: x.size], terms[x.size :]

    # The gradient of the Lagrangian is the multiplier of a variable's bound, and its sign says of which.
    lower, upper = problem.objective.box(x)
    multipliers = jnp.concatenate([gradient, y])
    slacks = abs(jnp.concatenate([x - jnp.where(gradient > 0, lower, upper), rows - problem.bounds_by_sign(y)]))
    x_slacks, row_slacks = slacks[: x.size], slacks[x.size :]
    has_multiplier = jnp.isfinite(x_slacks) & (abs(gradient) > problem.accuracy * x_terms)
    residuals = abs(jnp.concatenate([jnp.where(has_multiplier, 0, gradient), problem.excess(rows)]))
    # A gradient entry that is not a multiplier still adds to the gap, over its slack or over |x| if that is less.
    distances = jnp.concatenate([jnp.where(has_multiplier, x_slacks, jnp.minimum(x_slacks, abs(x))), row_slacks])

    # Add the rounding error to the gap. Far along a ray it could hide the slope.
    gaps = jnp.where(multipliers == 0, 0, abs(multipliers) * distances) + eps * abs(point.x) * terms
    values = abs(point.x) * jnp.concatenate([abs(q) + abs(dot(P, x)), abs(rows)])
    # A bound that is nearly active must stand well clear of its row's rounding error.
    bounds = finite_part(problem.bounds_by_sign(problem.nearest_sides(rows)))
    is_nonzero = abs(bounds) > _NOISE * largest(bounds)
    is_nearly_active = abs(rows - bounds) <= problem.accuracy * row_terms
    is_hidden = is_nearly_active & is_nonzero & (abs(bounds) < _MIN_BOUND_ROUNDINGS * eps * row_terms)
    gap, value, any_hidden = reductions([gaps, values], [jnp.pad(is_hidden, (x.size, 0)).astype(x.dtype)])
    has_small_gap = (gap <= problem.accuracy * value) & (any_hidden == 0)

    rounding = max(_NOISE, EPS_MARGIN * eps)
    x_errors = (x_slacks > 0) * abs(gradient)
    row_errors = jnp.where(y == 0, residuals[x.size :], row_slacks)
    is_exact = has_small_gap & jnp.all(jnp.concatenate([x_errors, row_errors]) <= rounding * terms)

    def has_small_residuals(_: Array) -> Array:
        constants = jnp.concatenate([q, bounds])
        noise = jnp.where(constants == 0, rounding, _NOISE) * _terms_nearby(problem, point, terms)
        return jnp.all(residuals <= max(_RESIDUAL, EPS_MARGIN * eps) * terms + noise)

    return Gap(when(has_small_gap & ~is_exact, has_small_residuals, is_exact), is_exact)


def _terms_nearby(problem: Quadratic, point: KKTPoint, terms: Array) -> Any:
    """Estimate each equation's terms if its unknowns were as large as the neighbouring equations allow.

    In a degenerate program all the terms of some equations are noise, so their own relative residuals are not small.
    """
    matrix = problem.kkt_matrix(point.x)
    if not isinstance(matrix, Dense):
        return 0
    # A tiny entry would allow an unknown of any size, so cap the result at the largest terms of its block.
    caps = jnp.concatenate([jnp.full_like(block, largest(block)) for block in problem.split(terms)])

    def propagate(_: Array, terms: Array) -> Array:
        unknowns = jnp.max(divide(terms[:, None], abs(matrix.entries)), axis=0)
        return jnp.fmin(matrix.magnitudes(unknowns), caps)

    return lax.fori_loop(0, _NEIGHBOURS, propagate, terms) + problem.eps * caps
