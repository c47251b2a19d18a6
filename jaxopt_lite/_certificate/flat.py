"""A search among the directions of zero curvature, where terms of higher order decide.

If there are several such directions, the rise along some can hide the fall along others from any one line.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, inner, largest, or_one, uniform_pattern
from .._jax.control import select, while_loop
from .._linalg.operators import LinearMap
from .regular import LinearityTest
from .system import StationarySystem

_STARTS = 8  # in pairs of opposite directions, on spheres of two radii
_STEPS = 12  # from each start
_SPREAD = 16  # the largest ratio between the scales of two faint variables


class FlatDescent(NamedTuple):
    move: Array  # in the scaled variables
    slope: Array  # ``moveᵀ∇f`` at its end. For a homogeneous function that is the degree times the change in value
    evaluations: Array


def faint_variables(system: StationarySystem, linearity: LinearityTest) -> Array:
    """The mask of the free variables whose curvature may be rounding error, which the equilibration has scaled up.

    Such a curvature is below eps of another's. Or it fails the linearity test, and is below ``√eps`` of another's
    when each variable is measured by its own size.
    """

    def is_below(fraction: float, sizes: Array) -> Array:
        root_curvatures = system.is_primal * system.has_curvature * sizes
        return root_curvatures <= fraction**0.5 * largest(root_curvatures)

    eps = system.problem.eps
    own_sizes = abs(system.u) + system.start_scale
    own_sizes = jnp.where(own_sizes > 0, own_sizes, system.largest_size)
    is_doubtful = ~linearity.holds_on_both_sides & is_below(eps**0.5, own_sizes)
    is_faint = system.is_primal & system.is_binding & (is_doubtful | is_below(eps, system.largest_size))
    # Only the faintest are kept, since a rise due to the others would end a search.
    scales = is_faint * system.has_curvature * system.column_scale
    return is_faint & (~system.has_curvature | (_SPREAD * scales >= largest(scales)))


def flat_descent(system: StationarySystem, is_faint: Array) -> FlatDescent:
    """Minimise the outward slope on a small sphere of flat directions, from several starts, until it is negative."""
    scale = or_one(system.total_scale)

    def flat_part(v: Array) -> Array:
        """Project onto the null space of the reduced Hessian, or with no factorisation onto the faint variables."""
        v = system.face.tangent(system.is_primal * v)
        flat = system.factor.null_part(v) if system.is_stored else is_faint * v
        return system.is_primal * system.face.tangent(flat)

    has_flat_part = jnp.any(flat_part(uniform_pattern(scale, 0)) != 0)

    def try_start(best: FlatDescent) -> FlatDescent:
        k = best.evaluations // _STEPS
        radii = scale * jnp.where(k < _STARTS // 2, system.problem.accuracy**0.5, system.problem.accuracy**0.25)
        start = jnp.where(k % 2 == 0, radii, -radii) * uniform_pattern(scale, k // 2)
        move, slope = _descend_on_sphere(system, flat_part, radii, start)
        return FlatDescent(jnp.where(slope < 0, move, 0), slope, best.evaluations + _STEPS)

    def is_unfinished(best: FlatDescent) -> Array:
        return has_flat_part & ~(best.slope < 0) & (best.evaluations < _STARTS * _STEPS)

    return while_loop(is_unfinished, try_start, FlatDescent(0 * scale, 0 * scale[0], jnp.int32(0)))


def _descend_on_sphere(
    system: StationarySystem, flat_part: LinearMap, radii: Array, start: Array
) -> tuple[Array, Array]:
    """Projected gradient steps, with an angle that halves at each failure. Return the best move, and its slope."""

    def step(_: Array, state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        best, best_slope, turn, angle = state
        move = flat_part(best + angle * turn)
        if system.has_active_set:
            move = jnp.where(system.open_sides * move < 0, 0, move)
        move = divide(move, largest(move / radii))
        gradient = flat_part(system.residual(system.point_after(move)))
        slope = jnp.where(jnp.any(move != 0), inner(move, gradient), jnp.inf)
        # In the variables ``move / radii``, the turn is the part of the steepest descent that is tangent to the sphere.
        tangential = divide(slope, inner(move / radii, move / radii)) * move / radii - radii * gradient
        next_turn = radii * divide(tangential, largest(tangential))
        return select(slope < best_slope, (move, slope, next_turn, angle), (best, best_slope, turn, angle / 2))

    one = jnp.ones_like(radii[0])
    move, slope, _, _ = lax.fori_loop(0, _STEPS, step, (start, jnp.inf * one, 0 * start, one))
    return move, slope
