"""Evidence for a convex program that needs no factor: a negligible duality gap, with negligible residuals."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._data.arrays import divide, finite_part, largest, reductions
from .._jax.backend import dot
from .._jax.control import when
from .._linalg.operators import Dense
from .._linalg.spectrum import FLAT
from .._problems.quadratic import Quadratic

_NOISE = 1e-12  # a residual or a constant below this fraction of the terms nearby is noise, in any precision
_RESIDUAL = 1e-7  # of its own terms: the most that a residual may be off the active set, unless rounding is coarser
_NEIGHBOURS = 4  # the distance in the graph of the program over which those terms are sought
_MIN_BOUND_ROUNDINGS = 400  # times the rounding error of its row: the least that a bound may be


class Gap(NamedTuple):
    is_closed: Array
    is_sharp: Array  # whether the point also lies on its active set, and each residual is its own rounding error


def duality_gap(problem: Quadratic, point: Point) -> Gap:
    P, q, A, eps = problem.objective.P, problem.objective.q, problem.function.A, problem.eps
    (x, y), (slopes, rows) = problem.split(point.x), problem.split(point.gradient)
    terms = jnp.concatenate([dot(abs(P), abs(x)) + abs(q) + dot(abs(y), abs(A)), dot(abs(A), abs(x))])
    nearest = finite_part(problem.pressed_bounds(problem.nearest_sides(rows)))
    constants = jnp.concatenate([q, nearest])

    # A bound takes up the slope that points to it, as the multiplier of a row does.
    lower, upper = problem.objective.box(x)
    multipliers = jnp.concatenate([slopes, y])
    slacks = abs(jnp.concatenate([x - jnp.where(slopes > 0, lower, upper), rows - problem.pressed_bounds(y)]))
    is_held = jnp.isfinite(slacks[: x.size]) & (abs(slopes) > problem.accuracy * terms[: x.size])
    residuals = abs(jnp.concatenate([jnp.where(is_held, 0, slopes), problem.excess(rows)]))
    distances = jnp.concatenate(
        [jnp.where(is_held, slacks[: x.size], jnp.minimum(slacks[: x.size], abs(x))), slacks[x.size :]]
    )

    # The rounding error counts against the gap. Far along a ray it could hide the slope.
    gaps = jnp.where(multipliers == 0, 0, abs(multipliers) * distances) + eps * abs(point.x) * terms
    values = abs(point.x) * jnp.concatenate([abs(q) + abs(dot(P, x)), abs(rows)])
    # A bound that is nearly active must stand well clear of its row's rounding error.
    is_close = (abs(rows - nearest) <= problem.accuracy * terms[x.size :]) & (abs(nearest) > _NOISE * largest(nearest))
    is_hidden = is_close & (abs(nearest) < _MIN_BOUND_ROUNDINGS * eps * terms[x.size :])
    gap, value, hidden = reductions([gaps, values], [jnp.pad(is_hidden, (x.size, 0)).astype(x.dtype)])
    is_small = (gap <= problem.accuracy * value) & (hidden == 0)

    off_active_set = jnp.concatenate(
        [(slacks[: x.size] > 0) * abs(slopes), jnp.where(y == 0, residuals[x.size :], slacks[x.size :])]
    )
    is_sharp = is_small & jnp.all(off_active_set <= max(_NOISE, FLAT * eps) * terms)

    def has_small_residuals(_: Array) -> Array:
        noise = jnp.where(constants == 0, max(_NOISE, FLAT * eps), _NOISE) * _terms_nearby(problem, point, terms)
        return jnp.all(residuals <= max(_RESIDUAL, FLAT * eps) * terms + noise)

    return Gap(when(is_small & ~is_sharp, has_small_residuals, is_sharp), is_sharp)


def _terms_nearby(problem: Quadratic, point: Point, terms: Array) -> Any:
    """What each equation's terms would be, if its unknowns were as large as the equations round it allow.

    In a degenerate program all the terms of some equations are noise, and their residuals are not small beside that.
    """
    if not isinstance(matrix := problem.kkt_matrix(point.x), Dense):
        return 0

    def spread(_: Array, terms: Array) -> Array:
        return matrix.magnitudes(jnp.max(divide(terms[:, None], abs(matrix.entries)), axis=0))

    # A tiny entry would allow any size, so none is taken beyond the largest terms of its kind.
    most = jnp.concatenate([jnp.full_like(part, largest(part)) for part in problem.split(terms)])
    return lax.fori_loop(0, _NEIGHBOURS, lambda k, terms: jnp.fmin(spread(k, terms), most), terms) + problem.eps * most
