"""Curved valleys. A straight line climbs their walls, so each trial is corrected back to the floor."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, inner, largest, norm, reductions, uniform_pattern
from .._jax.control import select, while_loop
from .._linalg.krylov import conjugate_gradients
from .system import StationarySystem

NOISE_MARGIN = 4  # a safety factor on a rounding error that is only sampled
_CORRECTIONS = 12  # the most evaluations on the way back to the floor, with a step between
_KRYLOV_STEPS = 10  # the most iterations for such a step
_DAMPING_RATIO = 16  # divides the damping after a step that did not halve the gradient
_SLOPE_SAMPLES = 8  # at each point of `valley_falls`, with different rounding errors
_SLOPE_PERTURBATION = 2  # the largest relative change in a variable for such a sample, in multiples of eps
VALLEY_EVALUATIONS = 2 * _SLOPE_SAMPLES + _CORRECTIONS  # the most that `valley_falls` takes


class Floor(NamedTuple):
    """The point nearest to the floor that the corrections reached."""

    move: Array
    value: Array
    wall_slope: Array  # the norm of the gradient there, without its part along the valley
    decrement: Array  # the squared Newton decrement: about twice the height that is left above the floor
    evaluations: Array


class _Correcting(NamedTuple):
    floor: Floor
    trial: Array
    damping: Array
    is_running: Array


def can_follow_valley(system: StationarySystem) -> bool:
    """Whether trials may be corrected by Newton steps. With constraints, those would change the multipliers."""
    return not system.has_constraints


def valley_floor(system: StationarySystem, direction: Array, move: Array, is_wanted: Array) -> Floor:
    """Minimise across the direction from the end of the move (the Lyapunov–Schmidt reduction).

    The steps are those of Levenberg and Marquardt, damped by the size of the gradient (Fan and Yuan, 2005), so they do
    not run along the valley's other flat directions. Angles and lengths are relative to the size of each variable:
    equilibration would give long steps to a variable that has little curvature only because it runs along the valley.
    """
    zero = jnp.zeros_like(move[0])
    uncorrected = Floor(move, value=zero, wall_slope=zero, decrement=zero, evaluations=jnp.int32(0))
    if not can_follow_valley(system):
        return uncorrected
    eps = system.problem.eps
    sizes = system.variable_sizes
    largest_size = largest(system.has_curvature * sizes)
    metric = jnp.minimum(divide(largest_size, sizes) ** 2, eps**-3)
    normal = system.face.tangent(metric * direction)  # of the hyperplane that the steps stay in
    normal = divide(normal, inner(normal, direction))

    def step_across(v: Array) -> Array:
        return v - inner(v, normal) * direction

    def gradient_across(g: Array) -> Array:
        return g - inner(g, direction) * normal

    def correct(state: _Correcting) -> _Correcting:
        point = system.point_after(state.trial)
        gradient = gradient_across(system.face.tangent(system.residual(point)))
        wall_slope = norm(gradient)
        is_first = state.floor.evaluations == 0
        is_slow = 2 * wall_slope > state.floor.wall_slope
        first_damping = divide(largest(sizes * gradient), largest_size**2)
        damping = jnp.where(is_first, first_damping, state.damping / jnp.where(is_slow, _DAMPING_RATIO, 1))
        face = system.face_at(point)

        def damped_hessian(v: Array) -> Array:
            return gradient_across(face.reduced(step_across(v))) + damping * metric * v

        solved = conjugate_gradients(
            damped_hessian, gradient, eps**0.25, _KRYLOV_STEPS, eps, precondition=lambda r: r / (1 + damping * metric)
        )
        step = finite_part(system.face.tangent(step_across(solved.x)))
        is_better = is_first | (point.value < state.floor.value) | (wall_slope < state.floor.wall_slope)
        floor = select(is_better, Floor(state.trial, point.value, wall_slope, inner(step, gradient), 0), state.floor)
        floor = floor._replace(evaluations=state.floor.evaluations + 1)
        return _Correcting(floor, state.trial - step, damping, is_better & (floor.evaluations < _CORRECTIONS))

    start = _Correcting(uncorrected, trial=move, damping=zero, is_running=is_wanted)
    return while_loop(lambda state: state.is_running, correct, start).floor


def valley_falls(system: StationarySystem, residual: Array, least_curved: Array) -> Array:
    """Whether the slope along the valley is significant, and keeps its sign downhill out to the step tolerance.

    A slope is significant if perturbing the last digits of the point hardly changes it (Vignes, 1993).
    """
    if system.is_stored:
        null_part = system.face.tangent(system.factor.null_part(system.face.tangent(residual)))
        direction = jnp.where(system.factor.is_singular, null_part, least_curved)
    else:  # One more step of inverse iteration makes the direction accurate.
        direction = system.least_curved(least_curved)
    direction = divide(direction, largest(direction))

    def slope(move: Array, seed: Array) -> Array:
        move = system.perturbed(move, _SLOPE_PERTURBATION * uniform_pattern(move, seed))
        return inner(system.is_primal * direction, system.residual(system.point_after(move)))

    initial_slope, tolerance, squared_norm = reductions(
        [system.is_primal * direction * residual, abs(direction) * system.step_tolerance, direction**2], []
    )
    sign = jnp.sign(initial_slope)
    length = divide(tolerance, squared_norm)
    straight = -sign * length * direction
    floor = valley_floor(system, direction, straight, jnp.bool_(True))
    samples = lax.map(lambda k: slope((k >= _SLOPE_SAMPLES) * floor.move, k), jnp.arange(2 * _SLOPE_SAMPLES))
    here, there = jnp.split(sign * samples, 2)
    is_significant = here[0] > NOISE_MARGIN * jnp.ptp(here)
    # With unit curvature, `wall_slope` is also the distance left to the floor. So `bend` bounds the angle between the
    # valley and the direction, and with it the part of the wall's slope that lies along the direction.
    bend = divide(norm(floor.move - straight) + floor.wall_slope, length)
    if system.has_active_set:  # The move may have left the floor at a bound or a kink, where the valley does end.
        bend = jnp.zeros_like(bend)
    has_turned = jnp.all(there <= -NOISE_MARGIN * bend * floor.wall_slope)
    return is_significant & ~has_turned
