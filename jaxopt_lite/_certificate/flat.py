"""The choice of a direction to search among those of zero curvature, where terms of higher order decide.

If there are several such directions, the rise along some can hide the fall along others from any one line.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, largest, or_one, reductions, uniform_pattern
from .._jax.control import select
from .._linalg.factor import DenseSolver
from .descent import Line
from .regular import LinearityTest
from .stationary import StationarySystem
from .valley import can_follow_valley

_STARTS = 8  # in pairs of opposite directions, half of them on a larger sphere
_STEPS = 12  # from each start
_SPREAD = 16  # the largest ratio between the scales of two variables that `has_negligible_curvature` keeps


def has_negligible_curvature(system: StationarySystem, linearity: LinearityTest) -> Array:
    """The mask of the free variables whose curvature is zero, or may be rounding error that equilibration scaled up.

    That is a curvature below eps of another variable's. If it fails the linearity test, ``√eps`` is enough, with each
    variable measured by its own size.
    """
    eps = system.problem.eps
    is_curved = system.is_primal & system.has_curvature
    # The scaled Hessian has a unit diagonal, so a size in the scaled variables is √Hⱼⱼ times that size.
    by_common_size = is_curved * system.largest_size
    own_size = abs(system.u) + system.start_scale
    by_own_size = jnp.where(own_size > 0, is_curved * own_size, by_common_size)
    common_limit, own_limit = reductions([], [eps**0.5 * by_common_size, eps**0.25 * by_own_size])
    is_negligible = (by_common_size <= common_limit) | (~linearity.holds_on_both_sides & (by_own_size <= own_limit))
    is_negligible &= system.is_primal & system.is_binding

    # Only the least curved are kept, since a rise due to the others would end a search.
    scales = is_negligible * is_curved * system.column_scale
    return is_negligible & (~is_curved | (_SPREAD * scales >= largest(scales)))


class _SphereDescent(NamedTuple):
    move: Array  # the best from the current start
    slope: Array  # ``moveᵀ∇f`` at its end. For a homogeneous function, that is the degree times the change in value
    turn: Array  # the steepest descent along the sphere
    step_size: Array
    best_move: Array  # from any start
    best_slope: Array


def flat_line(system: StationarySystem, is_flat: Array) -> tuple[Line, Array]:
    """Minimise the outward slope over a small sphere of flat directions, by projected gradient from several starts.

    The flat directions have a curvature below ``eps^(3/4)``. If no null space is known, they are those of the
    variables in ``is_flat``. Return the line along the best, and the number of evaluations.
    """
    scale = jnp.minimum(or_one(system.total_scale), system.largest_size)
    accuracy = system.problem.accuracy

    def flat_part(v: Array) -> Array:
        v = system.face.tangent(system.is_primal * v)
        flat = is_flat * v
        if isinstance(system.factor, DenseSolver):
            # The error of the point lends a little curvature to a direction that has none at the solution.
            flat = jnp.where(system.factor.is_singular, system.factor.null_part(v, system.face.eps**0.75), flat)
        flat = system.is_primal * system.face.tangent(flat)
        return system.along_constraints(flat) if system.is_stored else flat  # since a Krylov solve would cost too much

    def step(count: Array, state: _SphereDescent) -> _SphereDescent:
        start = count // _STEPS
        is_first = count == start * _STEPS
        radii = scale * jnp.where(start < _STARTS // 2, accuracy**0.5, accuracy**0.25)
        first_move = jnp.where(start % 2 == 0, radii, -radii) * uniform_pattern(scale, start // 2)
        move = flat_part(jnp.where(is_first, first_move, state.move + state.step_size * state.turn))
        if system.has_active_set:
            # A step is projected onto the cone. A start is reflected into it, since each face has a search of its own.
            inside = jnp.where(is_first, -move, 0)
            move = jnp.where(system.open_sides * move < 0, inside, move)
        move = divide(move, largest(move / radii))
        point = system.point_after(move)
        gradient = system.is_primal * system.residual(point)
        projected_move = (point.x - system.point.x) / system.column_scale if system.has_active_set else move

        # The sphere is round in the variables ``move / radii``.
        flat_gradient = radii * flat_part(gradient)
        slope, squared_norm, steepest = reductions(
            [projected_move * gradient, (move / radii) ** 2], [abs(flat_gradient)]
        )
        turn = divide(slope, squared_norm) * move / radii - flat_gradient
        slope = jnp.where(squared_norm > 0, slope, jnp.inf)
        step_size = jnp.where(is_first, 1, state.step_size)
        accepted = _SphereDescent(
            move,
            slope,
            radii * divide(turn, steepest),
            step_size,
            *select(slope < state.best_slope, (projected_move, slope), (state.best_move, state.best_slope)),
        )
        return select(is_first | (slope < state.slope), accepted, state._replace(step_size=step_size / 2))

    has_flat_part = system.factor.is_singular | jnp.any(is_flat)
    evaluations = jnp.int32(_STARTS * _STEPS) * has_flat_part
    zeros, inf = jnp.zeros_like(scale), jnp.array(jnp.inf, scale.dtype)
    end = lax.fori_loop(jnp.int32(0), evaluations, step, _SphereDescent(zeros, inf, zeros, zeros[0], zeros, inf))
    return Line(end.best_move, follows_valley=can_follow_valley(system), is_uncurved=end.best_slope < 0), evaluations
