"""A search for a lower value, along the directions that a quadratic model cannot judge."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import divide, finite_part, inner, largest, normalised, or_one, sign_pattern
from ..._jax.control import while_loop
from ..._linalg.spectrum import FLAT
from .regular import extent, nearness
from .system import StationarySystem, Step

_GROWTH = 4  # of the length, from one trial to the next
_NOISE_MARGIN = 4  # on the value's rounding error, which is only sampled
_JUMP = 0.9  # of the way to zero


class Descent(NamedTuple):
    """The outcome along one direction."""

    change: Array  # the lowest, or 0 if none is beyond rounding
    move: Array  # that gave it
    has_risen: Array
    evaluations: Array


def change_after(system: StationarySystem, move: Array) -> Array:
    point = system.problem.evaluate(system.projected(system.point.x + system.columns * move))
    return system.change_in_value(point)


def rounding_of_value(system: StationarySystem) -> Array:
    """Measure it, by moving each variable by a few of its own roundings."""
    u, eps = system.point.x / system.columns, system.problem.eps
    is_x = jnp.arange(u.size) < system.size

    def sample(k: Array) -> Array:
        return change_after(system, is_x * system.face.tangent(eps * (k + 1) * u * sign_pattern(u, k)))

    noise = largest(finite_part(lax.map(sample, jnp.arange(3, dtype=u.dtype))))
    of_rows = inner(~is_x * abs(u), system.terms)
    return _NOISE_MARGIN * (eps * (abs(system.point.value) + of_rows) + noise)


def walk(system: StationarySystem, direction: Array, rounding: Array) -> Descent:
    """Go out in growing steps, until the value rises or the variables have changed by their own size."""
    problem = system.problem
    direction = divide(direction, largest(direction))
    weights = divide(abs(direction), inner(direction, direction))
    first = _GROWTH * problem.accuracy * inner(weights, system.sizes)
    last = inner(weights, extent(system))
    # At a start of zero with no curvature nothing has a size, and every length is tried.
    first = jnp.where(first > 0, first, problem.eps**2 * jnp.where(last > 0, last, 1))
    last = jnp.where(last > 0, last, jnp.any(direction != 0) / problem.eps)
    curvature_error = FLAT * system.face.eps * inner(abs(direction), system.matrix.magnitudes(direction))

    def trial(carry: tuple[Array, Descent]) -> tuple[Array, Descent]:
        length, best = carry
        change = change_after(system, length * direction)
        noise = rounding + curvature_error * length**2
        is_lower = (change < jnp.minimum(best.change, -noise)) & jnp.isfinite(change)
        has_risen = change > best.change + noise
        return jnp.where(has_risen | jnp.isnan(change), jnp.inf, _GROWTH * length), Descent(
            change=jnp.where(is_lower, change, best.change),
            move=jnp.where(is_lower, length * direction, best.move),
            has_risen=has_risen,
            evaluations=best.evaluations + 1,
        )

    none = Descent(jnp.zeros_like(rounding), jnp.zeros_like(direction), jnp.bool_(False), jnp.int32(0))
    _, best = while_loop(lambda carry: (carry[0] <= last) & (carry[0] < jnp.inf), trial, (first, none))
    return best


def jumps_off_plateau(system: StationarySystem, rounding: Array) -> Descent:
    """Send the variables that have no effect towards zero, where a function that has saturated has a slope again."""
    u, is_x = system.point.x / system.columns, jnp.arange(system.point.x.size) < system.size
    visible = _GROWTH * jnp.sqrt(rounding)
    has_effect = (system.value_scale > 0) & (visible <= system.sizes + system.start)
    flat = is_x * system.null_part
    saturated = is_x * jnp.where(has_effect | (rounding == 0), flat, u)
    sideways = is_x * has_effect * jnp.any(saturated != 0) * visible * sign_pattern(u)
    moves = jnp.stack([-_JUMP * flat, sideways - saturated, -sideways - saturated])
    changes = finite_part(lax.map(lambda move: change_after(system, move), moves))
    best = jnp.argmin(changes)
    is_lower = changes[best] < -rounding
    return Descent(is_lower * changes[best], is_lower * moves[best], jnp.bool_(False), jnp.int32(len(moves)))


class _Ray(NamedTuple):
    length: Array
    change: Array  # the last that was seen clearly
    falls: Array  # whether the value has kept to its slope so far
    is_lost: Array  # in rounding, or beyond the horizon


def is_ray(system: StationarySystem, step: Step, direction: Array, is_wanted: Array) -> Array:
    """Whether the value falls at its slope, from a feasible point, for as far as rounding lets it be seen.

    The direction is one without curvature.
    """
    problem, direction = system.problem, normalised(direction)
    slope, size = -inner(step.residual, direction), or_one(largest(system.is_x * extent(system)))
    nudge = 2 * problem.eps * system.is_x * sign_pattern(direction)

    def trial(last: _Ray) -> _Ray:
        move, gain = last.length * direction, last.length * slope
        moves = move + jnp.array([[0], [1], [-1]]) * nudge * (system.u + move)
        changes = lax.map(lambda move: change_after(system, move), moves)
        has_overflowed = last.length > size / problem.eps
        is_lost = jnp.where(jnp.all(jnp.isfinite(changes)), _NOISE_MARGIN * jnp.ptp(changes) > gain, has_overflowed)
        falls = is_lost | (changes[0] < -gain / 2)
        is_beyond = last.length > size / problem.eps**2
        return _Ray(_GROWTH * last.length, jnp.where(is_lost, last.change, changes[0]), falls, is_lost | is_beyond)

    is_feasible = jnp.all(abs(~system.is_x * system.residual(system.point)) <= problem.accuracy * system.terms)
    start = _Ray(size, jnp.zeros_like(slope), is_wanted & is_feasible & (slope > 0), jnp.bool_(False))
    end = while_loop(lambda ray: ray.falls & ~ray.is_lost, trial, start)
    # A loss that cannot be negative never passes this, however slight its curvature.
    return end.falls & (end.change < 0) & (system.point.value + end.change < -_GROWTH * abs(problem.scales.value))


def is_far(system: StationarySystem, move: Array) -> Array:
    """Whether a lower value that lies this far off refutes the point."""
    return jnp.any(abs(move) > nearness(system) + system.problem.accuracy**0.5 * largest(move))
