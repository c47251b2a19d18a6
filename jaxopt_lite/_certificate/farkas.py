"""Certificates that a convex program has no solution.

- A ray ``d`` proves it unbounded: ``Pd = 0`` and ``qᵀd < 0``, and no bound stops ``x + t·d`` from a feasible ``x``.
- Weights ``y`` prove it infeasible (Farkas's lemma): ``yᵀAx > yᵀb`` for every ``x`` within its bounds, where ``b``
  holds the bound of each row that the sign of ``y`` selects.

The steps of an interior point tend to such a certificate (Banjac and others, 2019). A step is projected until each sum
that must vanish is within the rounding error of its own terms, which makes the proof independent of the scaling.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._core.result import RUNNING, Status, status_if
from .._data.arrays import divide, finite_part, inner, largest, reductions
from .._jax.backend import dot
from .._jax.control import when
from .._linalg.krylov import least_squares, step_budget
from .._linalg.operators import Operator
from .._linalg.spectrum import EPS_MARGIN
from .._problems.constrained import KKTPoint
from .._problems.quadratic import Quadratic

_PROMISING = 100  # a step is projected only if its residual as a certificate is under this times its margin
_PROJECTIONS = 5
_MAX_STEPS = 100  # of conjugate gradients, in one projection

_VectorFunction = Callable[[Array], Array]


def infeasibility_status(problem: Quadratic, point: KKTPoint, move: Array) -> Array:
    """INFEASIBLE or UNBOUNDED if the move to this point leads to a certificate of that, and otherwise RUNNING."""
    dx, dy = problem.split(move)
    status = status_if(is_ray(problem, point, dx), Status.UNBOUNDED, RUNNING)
    return status_if(_proves_infeasible(problem, point, dy), Status.INFEASIBLE, status)


def is_ray(problem: Quadratic, point: KKTPoint, d: Array) -> Array:
    """Whether the point is feasible, and the objective is unbounded below from it in a direction near ``d``."""
    P, q, A = problem.coefficients
    x, y = point.variables, point.multipliers
    lower, upper = problem.objective.box(d)
    d = jnp.where(jnp.isinf(jnp.where(d > 0, upper, lower)), d, 0)

    def meets_bound(Ad: Array) -> Array:
        return jnp.isfinite(problem.bounds_by_sign(Ad))

    def must_vanish(products: Array) -> Array:
        """All of ``Pd``, and the entries of ``Ad`` that head for a bound."""
        return jnp.concatenate([jnp.ones(d.size, bool), meets_bound(products[d.size :])])

    def proves(_: Array) -> Array:
        ray, is_exact = _projected(jnp.vstack([P, A]), d, must_vanish, q, lambda ray: inner(q, ray), problem.eps)
        return _is_feasible(problem, x) & is_exact & _has_negative_sum(q * ray, problem.eps)

    # A cheap test of whether d is near enough to a ray to be worth projecting.
    Ad = dot(A, d)
    descent = -inner(q, d)
    # dᵀPd, less an allowance for the error of d.
    curvature = inner(d, dot(P, d)) - problem.eps**0.5 * inner(jnp.diagonal(P) * d, d)
    # The rate at which the rows head for their bounds. The multipliers put it in the units of the objective.
    residual = inner(abs(y), meets_bound(Ad) * abs(Ad))
    is_promising = (descent > 0) & (curvature < descent) & (residual < _PROMISING * descent)
    return when(is_promising, proves, jnp.bool_(False))


def _is_feasible(problem: Quadratic, x: Array) -> Array:
    """Whether each row is clearly within its bounds, or is on a bound that rounding does not hide."""
    A = problem.function.A
    rows = dot(A, x)
    terms = dot(abs(A), abs(x))
    bounds = finite_part(problem.bounds_by_sign(problem.nearest_sides(rows)))
    worst_violation = problem.eps * terms - jnp.minimum(rows - problem.lower, problem.upper - rows)
    tolerance = jnp.where(bounds == 0, problem.eps**0.75 * terms, problem.accuracy**0.5 * abs(bounds))
    return jnp.all(worst_violation <= tolerance)


def _proves_infeasible(problem: Quadratic, point: KKTPoint, y: Array) -> Array:
    """Whether the rows, added with weights near ``y``, give an inequality that no ``x`` within its bounds meets."""
    A = problem.function.A
    x, rows = point.variables, point.rows
    bounds = problem.bounds_by_sign(y)
    y = jnp.where(jnp.isinf(bounds), 0, y)
    bounds = finite_part(bounds)

    def corner(At_y: Array) -> Array:
        """The ``x`` within its bounds that minimises ``yᵀAx``."""
        return jnp.where(At_y > 0, *problem.objective.box(x))

    def must_vanish(At_y: Array) -> Array:
        return jnp.isinf(corner(At_y))

    def margin_terms(y: Array) -> Array:
        """The terms of ``yᵀb − min yᵀAx``, leaving out those of infinite bounds. A certificate has a negative sum."""
        At_y = dot(y, A)
        return jnp.concatenate([y * bounds, -At_y * finite_part(corner(At_y))])

    def proves(_: Array) -> Array:
        weights, is_exact = _projected(A.T, y, must_vanish, bounds, lambda y: jnp.sum(margin_terms(y)), problem.eps)
        minimiser = finite_part(corner(dot(weights, A)))
        rounding = problem.eps**0.75 * inner(dot(abs(weights), abs(A)), abs(minimiser))
        return is_exact & _has_negative_sum(jnp.append(margin_terms(weights), rounding), problem.eps)

    At_y = dot(y, A)
    margin = -jnp.sum(margin_terms(y))
    # With exact weights, every point violates the rows by the margin or more.
    is_violated = _PROMISING * inner(abs(y), abs(problem.excess(rows))) > margin
    residual = inner(must_vanish(At_y) * abs(At_y), abs(x))
    return when(is_violated & (residual < _PROMISING * margin), proves, jnp.bool_(False))


def _has_negative_sum(terms: Array, eps: float) -> Array:
    total, magnitude = reductions([terms, abs(terms)], [])
    return total < -(eps**0.75) * magnitude


def _projected(
    B: Array, v: Array, must_vanish: _VectorFunction, costs: Array, objective: _VectorFunction, eps: float
) -> tuple[Array, Array]:
    """Project ``v`` onto ``(Bv)ᵢ = 0`` wherever ``must_vanish(Bv)``, keeping its signs. Also return a success flag.

    An entry of ``v`` that is negligible in all of those sums is dropped, since their rounding error would hide its
    effect. For the same reason, the entries with nonzero ``costs`` must not be negligible in any sum.
    The search gives up once ``objective(v)`` is no longer negative, as soon happens if the program has a solution.
    """

    def continues(carry: tuple[Array, Array, Array]) -> Array:
        v, _, count = carry
        return (count < _PROJECTIONS) & (objective(v) < 0)

    def project(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Multiply each entry of ``v`` by the factor nearest to 1 for which the sums vanish."""
        v, is_constrained, count = carry
        v = divide(v, largest(v))
        is_constrained |= must_vanish(dot(B, v))
        fractions = divide(is_constrained, dot(abs(B), abs(v)))[:, None] * B * v  # of each term in its sum
        max_fractions = jnp.max(abs(fractions), axis=0)
        kept = ((max_fractions > eps**0.5) | (max_fractions == 0)).astype(v.dtype)
        matrix = Operator(lambda c: dot(fractions, kept * c), lambda r: kept * dot(r, fractions))
        budget = min(step_budget(v.size), _MAX_STEPS)
        correction, _ = least_squares(matrix, dot(fractions, kept), 0, eps**0.5, budget, eps)
        factors = kept - correction
        return v * jnp.where(factors > eps**0.25, factors, 0), is_constrained, count + 1

    v, _, _ = lax.while_loop(continues, project, (v, jnp.zeros(len(B), bool), jnp.int32(0)))
    products = dot(B, v)
    terms = dot(abs(B), abs(v))
    terms_with_cost = dot(abs(B), abs(v) * (costs != 0))
    is_resolved = (terms_with_cost == 0) | (terms_with_cost > eps**0.75 * terms)
    vanishes = is_resolved & (abs(products) <= EPS_MARGIN * eps * terms)
    return v, jnp.all(~must_vanish(products) | vanishes)
