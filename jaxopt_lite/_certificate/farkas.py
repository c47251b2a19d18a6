"""Proofs that a convex program has no solution: a ray, or the weights of Farkas's lemma.

The steps of an interior point tend to one (Banjac and others, 2019). A step is projected until each sum that must
vanish is within the rounding of its own terms, which makes the proof the same in any units.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Trial
from .._core.result import RUNNING, Status, status_if
from .._data.arrays import divide, finite_part, inner, largest, reductions
from .._jax.backend import dot
from .._jax.control import when
from .._linalg.krylov import least_squares, step_budget
from .._linalg.operators import Operator
from .._linalg.spectrum import FLAT
from .._problems.quadratic import Quadratic

_PROMISING = 100  # a step is projected only if its residual as a proof is under this times its margin
_PROJECTIONS, _MAX_STEPS = 5, 100

_OfVector = Callable[[Array], Array]


def verdict(problem: Quadratic, trial: Trial) -> Array:
    """What the step proves: INFEASIBLE, UNBOUNDED or nothing."""
    dx, dy = problem.split(trial.point.x - trial.origin.x)
    status = status_if(is_ray(problem, trial.point, dx), Status.UNBOUNDED, RUNNING)
    return status_if(_separates(problem, trial.point, dy), Status.INFEASIBLE, status)


def is_ray(problem: Quadratic, point: Point, d: Array) -> Array:
    """Whether the point is feasible, and the objective falls for ever from it, in a direction near ``d``."""
    P, q, A = problem.objective.P, problem.objective.q, problem.function.A
    x, y = problem.split(point.x)
    lower, upper = problem.objective.box(d)
    d = jnp.where(jnp.isinf(jnp.where(d > 0, upper, lower)), d, 0)

    def is_blocked(rows: Array) -> Array:
        return jnp.isfinite(problem.pressed_bounds(rows))

    def must_vanish(products: Array) -> Array:
        return jnp.concatenate([jnp.ones(d.size, bool), is_blocked(products[d.size :])])

    def proves(_: Array) -> Array:
        ray, is_exact = _projected(jnp.vstack([P, A]), d, must_vanish, q, lambda ray: inner(q, ray), problem.eps)
        return _is_feasible(problem, x) & is_exact & _is_negative(q * ray, problem.eps)

    rows, descent = dot(A, d), -inner(q, d)
    curvature = inner(d, dot(P, d)) - problem.eps**0.5 * inner(jnp.diagonal(P) * d, d)
    is_promising = (
        (descent > 0) & (curvature < descent) & (inner(abs(y), is_blocked(rows) * abs(rows)) < _PROMISING * descent)
    )
    return when(is_promising, proves, jnp.bool_(False))


def _is_feasible(problem: Quadratic, x: Array) -> Array:
    """Each row is clearly within its bounds, or is at one that rounding does not hide."""
    rows, terms = dot(problem.function.A, x), dot(abs(problem.function.A), abs(x))
    bounds = finite_part(problem.pressed_bounds(problem.nearest_sides(rows)))
    doubt = problem.eps * terms - jnp.minimum(rows - problem.lower, problem.upper - rows)
    return jnp.all(doubt <= jnp.where(bounds == 0, problem.eps**0.75 * terms, problem.accuracy**0.5 * abs(bounds)))


def _separates(problem: Quadratic, point: Point, y: Array) -> Array:
    """Whether the rows, added with weights near ``y``, give an inequality that no ``x`` within its bounds meets."""
    A, bounds = problem.function.A, problem.pressed_bounds(y)
    (x, _), (_, rows) = problem.split(point.x), problem.split(point.gradient)
    y, bounds = jnp.where(jnp.isinf(bounds), 0, y), finite_part(bounds)

    def corner(slopes: Array) -> Array:
        return jnp.where(slopes > 0, *problem.objective.box(x))

    def is_unlimited(slopes: Array) -> Array:
        return jnp.isinf(corner(slopes))

    def margins(y: Array) -> Array:
        """Their sum is negative if the inequality cannot hold, as long as no slope meets an infinite bound."""
        slopes = dot(y, A)
        return jnp.concatenate([y * bounds, -slopes * finite_part(corner(slopes))])

    def proves(_: Array) -> Array:
        weights, is_exact = _projected(A.T, y, is_unlimited, bounds, lambda y: jnp.sum(margins(y)), problem.eps)
        rounding = problem.eps**0.75 * inner(dot(abs(weights), abs(A)), abs(finite_part(corner(dot(weights, A)))))
        return is_exact & _is_negative(jnp.append(margins(weights), rounding), problem.eps)

    slopes = dot(y, A)
    margin = -jnp.sum(margins(y))
    # With exact weights, every point violates the rows by the margin or more.
    is_violated = _PROMISING * inner(abs(y), abs(problem.excess(rows))) > margin
    is_promising = is_violated & (inner(is_unlimited(slopes) * abs(slopes), abs(x)) < _PROMISING * margin)
    return when(is_promising, proves, jnp.bool_(False))


def _is_negative(terms: Array, eps: float) -> Array:
    total, size = reductions([terms, abs(terms)], [])
    return total < -(eps**0.75) * size


def _projected(
    B: Array, v: Array, must_vanish: _OfVector, gains: Array, margin: _OfVector, eps: float
) -> tuple[Array, Array]:
    """Project ``v`` onto ``(Bv)ᵢ = 0`` for the entries that must vanish, keeping its signs. Say whether that worked.

    ``must_vanish`` says which those are, from that product. An entry of ``v`` that is lost in all of those
    sums is dropped, since their rounding error would hide what it does to them. For the same reason,
    the entries that have a nonzero coefficient in ``gains`` must not be lost in any sum.
    It gives up once ``margin(v)`` is no longer negative, as soon happens if the program has a solution.
    """

    def going(carry: tuple[Array, Array, Array]) -> Array:
        v, _, count = carry
        return (count < _PROJECTIONS) & (margin(v) < 0)

    def project(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        v, is_held, count = carry
        v = divide(v, largest(v))
        is_held |= must_vanish(dot(B, v))
        fractions = divide(is_held, dot(abs(B), abs(v)))[:, None] * B * v
        weights = jnp.max(abs(fractions), axis=0)
        kept = ((weights > eps**0.5) | (weights == 0)).astype(v.dtype)
        matrix = Operator(lambda c: dot(fractions, kept * c), lambda r: kept * dot(r, fractions))
        excess, _ = least_squares(matrix, dot(fractions, kept), 0, eps**0.5, min(step_budget(v.size), _MAX_STEPS), eps)
        return v * jnp.where(kept - excess > eps**0.25, kept - excess, 0), is_held, count + 1

    v, *_ = lax.while_loop(going, project, (v, jnp.zeros(len(B), bool), jnp.int32(0)))
    products, terms = dot(B, v), dot(abs(B), abs(v))
    gaining = dot(abs(B), abs(v) * (gains != 0))
    is_seen = (gaining == 0) | (gaining > eps**0.75 * terms)
    return v, jnp.all(~must_vanish(products) | (is_seen & (abs(products) <= FLAT * eps * terms)))
