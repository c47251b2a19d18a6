"""Whether the floor of a curved valley is level, and so a set of minima, or has a slope that line searches miss.

A quantity is significant if perturbing the last digits of the point hardly changes it (Vignes, 1993).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, inner, largest, norm, uniform_pattern
from .._jax.control import when
from .._linalg.spectrum import EPS_MARGIN
from .stationary import StationarySystem
from .system import MUCH_LARGER, Step
from .valley import MAX_CORRECTIONS, NOISE_MARGIN, Floor, valley_floor

_SAMPLES = 8  # at each of two points on the floor
_PERTURBATION = 2  # the largest relative change in a variable for a sample, in multiples of eps
VALLEY_EVALUATIONS = 3 * _SAMPLES + 2 * (MAX_CORRECTIONS + 1)  # the most that `valley_may_fall` takes


class _Samples(NamedTuple):
    """Evaluations at a point on the floor, in entry 0, and at its neighbours, which have other rounding errors."""

    values: Array
    slopes: Array  # along the valley
    gradient_norms: Array

    @staticmethod
    def around(system: StationarySystem, move: Array, direction: Array, removes_walls: bool = False) -> "_Samples":
        def sample(seed: Array) -> _Samples:
            multiples = (seed > 0) * _PERTURBATION * uniform_pattern(move, seed)
            point = system.point_after(system.perturbed(move, multiples))
            value = point.value
            gradient = system.is_primal * system.residual(point)
            if removes_walls:
                value, gradient = _without_walls(system, direction, value, gradient)
            return _Samples(value, inner(direction, gradient), norm(gradient))

        return lax.map(sample, jnp.arange(_SAMPLES))


_Pass = tuple[Floor, _Samples]


def _without_walls(system: StationarySystem, direction: Array, value: Array, gradient: Array) -> tuple[Array, Array]:
    """The value and the gradient after a Newton step across the valley, as the quadratic model predicts them.

    Rounding puts every point some way up a wall. A sample's value and gradient come from the same rounded
    residuals, so the model removes that height far more accurately than a step to another point could.
    """
    step = system.solve_below_rounding(-gradient).move
    step -= divide(inner(step, direction), inner(direction, direction)) * direction
    remainder = gradient + system.face.operator(step)
    return value + inner(gradient + remainder, step) / 2, remainder


def valley_may_fall(system: StationarySystem, step: Step, least_curved: Array, may_hide_slope: Array) -> Array:
    """Whether the slope along the valley is significant, and keeps its sign downhill over a short move.

    If a kink blocks that move, the slope beside the point decides alone.
    The valley may then fall if that slope is significant and above rounding, or if its null part `_could_lower_value`.
    With ``may_hide_slope``, a slope that is not significant counts too, if it matters beside a small value.
    """
    # With no factorisation, what MINRES could not remove from the residual stands for its null part.
    residual = system.face.tangent(step.residual)
    null_slope = system.factor.null_part(residual) if system.is_stored else system.remainder(step)
    direction = _valley_direction(system, null_slope, least_curved)
    length = _short_length(system, direction)

    def downhill(samples: _Samples) -> Array:
        return -jnp.sign(samples.slopes[0]) * length * direction

    def sample_floor(_: Any, passes: tuple[_Pass, _Pass]) -> tuple[_Pass, _Pass]:
        """Sample the slope on the floor, where no wall adds to it: first beside the point, and then downhill."""
        _, (last_floor, last_samples) = passes
        floor = valley_floor(system, direction, downhill(last_samples), is_wanted=jnp.bool_(True), reuses_factor=True)
        return (last_floor, last_samples), (floor, _Samples.around(system, floor.move, direction))

    # A loop, so that both passes are compiled once. The first has zero slopes, and so makes no move.
    zeros = _Samples(*jnp.zeros((3, _SAMPLES), direction.dtype))
    unsampled = Floor.uncorrected(direction), zeros
    (first_floor, here), (floor, there) = lax.fori_loop(0, 2, sample_floor, (unsampled, unsampled))
    slope = here.slopes[0]
    straight = downhill(here)
    # Beside a kink at zero, the slope is the small difference between the gradient and the penalty's slope.
    # Every sample has the same rounding error in that difference, so their spread misses it. Add a bound on it.
    cancelled = EPS_MARGIN * system.problem.eps * inner(abs(direction), abs(system.row_scale * system.point.gradient))
    is_significant = abs(slope) > NOISE_MARGIN * jnp.ptp(here.slopes) + cancelled
    # With unit curvature, `wall_slope` is also the distance left to the floor. So `bend` bounds the angle between the
    # valley and the direction, and with it the part of the wall's slope that lies along the direction.
    distance_left = floor.wall_slope
    if system.has_constraints:  # At an exact fit of higher order, the curvature is far above 1 by the end of the move.
        distance_left *= ~system.is_exact_fit
    bend = divide(norm(floor.move - straight) + distance_left, length)
    has_turned = jnp.all(jnp.sign(slope) * there.slopes <= -NOISE_MARGIN * bend * floor.wall_slope)
    # If a kink cuts the move short, the far samples mean nothing, and another flat direction may still descend.
    is_blocked = system.crosses_kink(system.point, straight)
    # The samples show no noise in a variable that is zero.
    exceeds_rounding = abs(slope) > EPS_MARGIN * system.problem.eps * inner(abs(direction), system.residual_scale)
    may_fall = (is_significant & exceeds_rounding) | (system.has_null_space & _could_lower_value(system, null_slope))
    falls = jnp.where(is_blocked, may_fall, is_significant & ~has_turned)
    # A zero of the value counts as reached if it is within the distance `near`.
    # `length` is too short for that if one variable starts and ends at zero, since its tolerance is then tiny.
    # So allow at least δ times the size of the start along the direction.
    start_length = inner(abs(direction), system.start_scale) / inner(direction, direction)
    near = jnp.fmax(length, system.problem.accuracy * start_length)

    def has_hidden_slope(_: Array) -> Array:
        may_vanish = _small_value_may_fall(system, here, near) & ~_is_quadratic(system)
        floor_may_fall = _sample_on_floor_may_fall(system, here, near)
        on_floor = _Samples.around(system, first_floor.move, direction, removes_walls=True)
        floor_may_fall |= _floor_below_walls_may_fall(system, here, on_floor, direction, near)
        # At a minimum of higher order at the origin, even a move as long as the point is within the accuracy.
        return may_vanish | (floor_may_fall & (_long_length(system) > near))

    return falls | when(may_hide_slope & ~falls, has_hidden_slope, jnp.bool_(False))


def _valley_direction(system: StationarySystem, null_slope: Array, least_curved: Array) -> Array:
    """The gradient's part in the null space if there is one, and else the least curved direction."""
    is_null = system.has_null_space
    if not system.is_stored:  # MINRES leaves a residual that is rounding error as it is, whatever its direction.
        curvature, scale = system.curvature_along(divide(null_slope, largest(null_slope)))
        is_null &= curvature <= system.face.eps**0.25 * scale
    direction = jnp.where(is_null, system.face.tangent(null_slope), least_curved)
    return divide(direction, largest(direction))


def _short_length(system: StationarySystem, direction: Array) -> Array:
    """The longest move along the direction within each tolerance that is not zero.

    The tolerances are those of `step_tolerance`, but with the capped `search_scale` in place of `u_scale`.
    """
    accuracy = system.problem.accuracy
    tolerances = accuracy**0.5 * system.search_scale + accuracy * (system.start_scale + system.value_scale)
    return divide(1, largest(divide(direction, tolerances)))


def _long_length(system: StationarySystem) -> Array:
    """The length of the point itself, in the equilibrated variables that are free to move."""
    return norm(system.is_primal * system.is_binding * system.u)


def _small_value_may_fall(system: StationarySystem, samples: _Samples, near: Array) -> Array:
    """Whether a value that looks like an exact fit is a real height of the floor, which a long move could remove.

    Beside steep walls, any height looks small. One sample that allows such a fall is enough to withhold the claim.
    """
    value = jnp.min(samples.values)
    slopes = abs(samples.slopes)
    is_significant = value > jnp.ptp(samples.values)
    # The equilibrated walls have unit curvature, so at this height on one the gradient would be √(2·value).
    is_off_walls = jnp.sqrt(2 * value) > MUCH_LARGER * samples.gradient_norms
    # A parabola with this value and slope reaches zero after 2·value/slope.
    is_far_from_zero = 2 * value > slopes * near
    # With no factorisation, the direction can miss most of the slope in a null space of several dimensions.
    fraction = 1 if system.is_stored else system.problem.accuracy**0.5
    could_vanish = slopes * _long_length(system) > fraction * value
    return jnp.any((is_significant | is_off_walls) & is_far_from_zero & could_vanish)


def _floor_below_walls_may_fall(
    system: StationarySystem, samples: _Samples, on_floor: _Samples, direction: Array, near: Array
) -> Array:
    """Whether the floor has a real height once the walls are subtracted, which a long move could remove.

    An inaccurate solve also leaves a height, and so do the rounding errors of a large overdetermined fit.
    So a height counts as real only if it is steady to ``√eps`` of the values, or its slope is significant.
    """
    heights, slopes, _ = on_floor
    height = jnp.min(heights)
    slope_lower_bound = jnp.maximum(jnp.min(abs(slopes)) - jnp.ptp(slopes), 0)
    has_significant_height = height > NOISE_MARGIN * jnp.ptp(heights)
    has_significant_slope = slope_lower_bound > NOISE_MARGIN * jnp.ptp(slopes)
    is_steady = jnp.ptp(heights) < system.problem.eps**0.5 * largest(samples.values)
    is_real = has_significant_height & (is_steady | has_significant_slope)

    is_far_from_zero = 2 * height > slope_lower_bound * near
    # A slope below the rounding error of the walls' gradient is lost in the sum.
    slope_upper_bound = largest(slopes) + system.problem.eps * jnp.min(samples.gradient_norms)
    # If the whole slope was lost at the point, there is no direction. The least gradient then bounds the slope.
    slope_upper_bound = jnp.where(jnp.any(direction != 0), slope_upper_bound, jnp.min(samples.gradient_norms))
    return is_real & is_far_from_zero & ~_is_level(system, slope_upper_bound, height)


def _sample_on_floor_may_fall(system: StationarySystem, samples: _Samples, near: Array) -> Array:
    """Whether a sample with no wall in its value, as beside a one-sided penalty, is neither level nor near a zero."""
    slopes = abs(samples.slopes)
    wall_heights = samples.gradient_norms**2 / 2  # at unit curvature
    is_on_floor = wall_heights < system.problem.eps * samples.values
    is_far_from_zero = 2 * samples.values > slopes * near
    return jnp.any(is_on_floor & is_far_from_zero & ~_is_level(system, slopes, samples.values))


def _is_level(system: StationarySystem, slope: Array, height: Array) -> Array:
    return slope * _long_length(system) <= system.problem.accuracy**0.5 * height


def _is_quadratic(system: StationarySystem) -> Array:
    """Whether the gradient is affine over a long move, to a backward error of ``eps^(3/4)``.

    The valley is then straight, and a consistent system shows that it is level, to that same error.
    A term that ties variables can bend it, as a ball does.
    """
    if not system.objective.is_entrywise:
        return jnp.bool_(False)
    start = system.point
    move = system.is_primal * uniform_pattern(start.x, 0) * system.variable_sizes
    move = (system.projected(start.x + system.column_scale * move) - start.x) / system.column_scale
    middle, end = lax.map(lambda part: system.point_after(part * move).gradient, jnp.array([0.5, 1], move.dtype))
    second_difference = system.row_scale * (start.gradient - 2 * middle + end)
    terms = system.residual_scale + abs(system.row_scale * end)
    return largest(second_difference) <= system.problem.eps**0.75 * largest(terms)


def _could_lower_value(system: StationarySystem, slope: Array) -> Array:
    """Whether the slope, kept up over a long move, would lower the value by the fraction ``√δ``.

    A fit that is exact to ``δ`` has nothing left to lose.
    """
    decrease = norm(system.is_primal * slope) * _long_length(system)
    return (decrease > system.problem.accuracy**0.5 * abs(system.point.value)) & ~system.is_exact_fit
