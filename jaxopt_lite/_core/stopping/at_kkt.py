"""The rule for constraints with ``tol=None``. It is blind to the units of the objective and of each row."""

import jax
import jax.numpy as jnp
from jax import Array

from ..._data.arrays import finite_part, inner, largest, normalised
from ..._jax.backend import dot, one_at_a_time
from ..constrained import Constrained
from ..kkt import Sizes, rounding_share
from ..problem import Point
from ..result import Status, status_if
from .certificate import accuracy, resolution
from .rules import Iterate, Rule, Termination

_SPARE_DIGITS = 1e-2  # of the accuracy: where the error is known at every step, the last digits cost only one
_ROUNDINGS = 8  # but no error is asked for that is below so many times eps
_STALLED_FACTOR = 10  # on the accuracy, once rounding has stopped the solver
_REDUCTION = 2  # of the optimality, after a failed check and before the next
_CURVATURE_SIZE = 512  # up to this many variables, the curvature along the constraints is checked
_NEGATIVE_POWER = 1 / 3  # of eps: a negative curvature that counts, relative to the largest
_GOOD_PART = 0.01  # of the descent
_ESCAPE = 0.1  # the move away from a saddle, relative to the variables


class AtKKT(Rule[Constrained]):
    """Converged when every residual of the KKT conditions is negligible, and the point is no saddle."""

    def may_have_converged(self, problem: Constrained, iterate: Iterate) -> Array:
        if problem.tracks_error:
            return iterate.point.details.error <= max(_SPARE_DIGITS * accuracy(problem), _ROUNDINGS * problem.eps)
        return (iterate.distance <= resolution(problem, iterate.point)) | (iterate.optimality == 0)

    def checks_once(self, problem: Constrained) -> bool:
        return problem.tracks_error

    def may_pass_if_stalled(self, problem: Constrained, iterate: Iterate) -> Array | bool:
        return False if problem.tracks_error else jnp.bool_(True)  # the merit of the others depends on their units

    def check_convergence(self, problem: Constrained, iterate: Iterate, stalled: Array) -> Termination:
        point, most = iterate.point, accuracy(problem) * jnp.where(stalled, _STALLED_FACTOR, 1)
        if problem.tracks_error:
            return Termination(status_if(point.details.error <= most, Status.CONVERGED))
        point = _without_needless_multipliers(problem, point)
        sizes = problem.sizes_at(point.x, point.details.reach)
        has_settled = stalled | self.may_have_converged(problem, iterate)
        is_stationary = (
            has_settled & (problem.error(point, sizes) <= most) & ~_is_on_a_long_slope(problem, point, sizes)
        )
        is_level, move = _along_constraints(problem, point, sizes, most)
        status = status_if(is_stationary & is_level & ~jnp.any(move != 0), Status.CONVERGED)
        return Termination(status, reduction=_REDUCTION, escape=jnp.where(is_stationary, move, 0))


def _without_needless_multipliers(problem: Constrained, point: Point) -> Point:
    """Where the objective is level they are zero, and nothing gives a scale to what a solver has left of them."""
    (x, y), (slopes, rows) = problem.split(point.x), problem.split(point.gradient)
    is_needed = jnp.any(jax.grad(problem.objective.smooth)(x) != 0) | (problem.bounds(x) is None)
    return point._replace(x=jnp.concatenate([x, is_needed * y]), gradient=jnp.concatenate([is_needed * slopes, rows]))


def _is_on_a_long_slope(problem: Constrained, point: Point, sizes: Sizes) -> Array:
    """Whether going as far again would gain a good part of the descent so far.

    Far along a valley, the curvature across it makes any slope look small, and rounding can hide it altogether.
    """
    (x, _), (slopes, _) = problem.split(point.x), problem.split(point.gradient)
    gain = inner(abs(problem.stationarity(x, slopes, sizes.step)), abs(x))
    descent, is_far = problem.scales.value - point.value, point.x_norm > 2 * jnp.maximum(problem.scales.x_norm, 1)
    return is_far & (descent > 0) & (gain > _GOOD_PART * descent)


def _along_constraints(problem: Constrained, point: Point, sizes: Sizes, most: Array) -> tuple[Array, Array]:
    """Whether the Lagrangian is level along the active ones, and a move on which it curves downwards, or else zero.

    The slope along each axis of the Hessian is set against that axis's own curvature, so a steep one cannot excuse it.
    """
    (x, _), (slopes, rows) = problem.split(point.x), problem.split(point.gradient)
    if x.size > _CURVATURE_SIZE or (bounds := problem.bounds(x)) is None:
        return jnp.bool_(True), jnp.zeros_like(x)

    def is_near(values: Array, lower: Array, upper: Array, sizes: Array) -> Array:
        return jnp.minimum(values - lower, upper - values) <= accuracy(problem) ** 0.5 * sizes

    hessian, jacobian = problem.matrices(point.x)
    # A variable that has always been zero is the likeliest way down, so it takes the size of the others.
    units = ~is_near(x, *bounds, sizes.variables) * problem.variable_sizes(x, largest(point.details.reach))
    normals = (is_near(rows, problem.lower, problem.upper, sizes.rows) / sizes.rows)[:, None] * jacobian * units
    normals = normalised(normals, axis=1)

    eigh, eps = one_at_a_time(lambda matrix: jnp.linalg.eigh(finite_part(matrix))), problem.objective.hessian_eps
    squares, basis = eigh(dot(normals.T, normals))
    tangents = units[:, None] * basis * (squares <= x.size * _ROUNDINGS * problem.eps)
    curvatures, directions = eigh(dot(tangents.T, dot(hessian, tangents)))
    is_saddle = curvatures[0] < -(eps**_NEGATIVE_POWER) * jnp.maximum(sizes.lagrangian, largest(curvatures))
    move = jnp.where(is_saddle, _ESCAPE * dot(tangents, directions[:, 0]), 0)

    of_fun = inner(abs(jax.grad(problem.objective.smooth)(x)), sizes.variables)
    allowed = most**0.5 * abs(curvatures) + most * (of_fun + rounding_share(problem.eps) * sizes.lagrangian)
    return jnp.all(abs(dot(dot(slopes, tangents), directions)) <= allowed), move
