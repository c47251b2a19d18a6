"""A search for a lower value, along the directions that a quadratic model cannot judge."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, inner, largest, reductions, sign_pattern, uniform_pattern
from .._jax.control import while_loop
from .system import StationarySystem

_GROWTH = 4  # of the length, from one trial to the next
_NOISE_MARGIN = 4  # on the value's rounding error, which is only sampled
_CORRECTIONS = 3  # Newton steps back to the floor of a valley
_SAMPLES = 8  # of a slope, each with other rounding errors
_ROUNDINGS = 2  # the most by which a variable is moved for such a sample


class Walk(NamedTuple):
    """A search along one direction, in the scaled variables."""

    length: Array  # of the next trial
    change: Array  # in value: the lowest, or 0 if none is beyond rounding
    best: Array  # the length that gave it
    move: Array  # and the move
    noise: Array  # the largest rounding error of a value so far
    has_risen: Array
    is_linear: Array  # whether the value has fallen at its first slope, wherever rounding lets that be seen
    is_running: Array
    evaluations: Array


def can_follow_valley(system: StationarySystem) -> bool:
    """The steps across a valley need a stored factor of the Hessian."""
    return system.is_stored and not system.has_rows


def _perturbed(system: StationarySystem, move: Array, roundings: Array) -> Array:
    """Add so many of each variable's own roundings to the move."""
    return move + system.is_x * system.face.tangent(roundings * system.problem.eps * (system.u + move))


def _on_valley_floor(system: StationarySystem, direction: Array, move: Array, steps: Array | int) -> Array:
    """Correct the move by Newton steps at right angles to the direction (the Lyapunov–Schmidt reduction)."""

    def across(v: Array) -> Array:
        return v - divide(inner(v, direction), inner(direction, direction)) * direction

    def correct(_: Array, move: Array) -> Array:
        residual = system.residual(system.point_after(move))
        return move - finite_part(across(system.solve(across(residual)).move))

    return lax.fori_loop(0, steps, correct, move)


def valley_falls(system: StationarySystem, null: Array) -> Array:
    """Whether the value has a true slope along a null direction, with no change of sign within the tolerance.

    A slope is true if rounding the point in other ways hardly changes it (Vignes, 1993).
    """

    def slope(move: Array, seed: Array) -> Array:
        move = _perturbed(system, move, _ROUNDINGS * uniform_pattern(move, seed))
        return inner(system.is_x * null, system.residual(system.point_after(move)))

    def slopes(move: Array) -> Array:
        return lax.map(lambda seed: slope(move, seed), jnp.arange(_SAMPLES))

    null = (
        system.face.tangent(system.factor.null_part(null))
        if system.is_stored
        else system.least_curved(divide(null, largest(null)))
    )
    null = divide(null, largest(null))
    here = slopes(jnp.zeros_like(null))
    is_true = abs(here[0]) > _NOISE_MARGIN * jnp.ptp(here)
    length = -jnp.sign(here[0]) * divide(inner(abs(null), system.tolerance), inner(null, null))
    ahead = slopes(_on_valley_floor(system, null, length * null, is_true * _CORRECTIONS))
    return is_true & jnp.any(jnp.sign(ahead) == jnp.sign(here[0]))


def walk(system: StationarySystem, direction: Array, gradient: Array, is_jump: Array, bends: Array) -> Walk:
    """Go out in growing steps, until the value rises or the variables have changed by their own size.

    A value that falls at its slope is followed further, until that is lost in rounding. A jump is one whole step.
    If it ``bends``, it follows the floor of a valley, by Newton steps across it.
    """
    problem, eps = system.problem, system.problem.eps
    along = abs(direction)
    # A variable that is zero, as it was at the start, has no size. Every length is then tried.
    extents = jnp.where(system.extent > 0, system.extent, 1 / eps)
    squares, size, extent, slope = reductions(
        [along**2, along * system.sizes, along * extents, direction * gradient], []
    )
    max_length = jnp.where(is_jump, 1, divide(extent, squares))
    first = jnp.maximum(_GROWTH * problem.accuracy * divide(size, squares), eps**3 * max_length)
    rounding = eps * (abs(system.point.value) + inner(~system.is_x * abs(system.u), system.terms))

    def change_after(move: Array, seed: Array) -> Array:
        return system.change_in_value(system.point_after(_perturbed(system, move, seed * sign_pattern(move, seed))))

    def trial(state: Walk) -> Walk:
        length = state.length
        move = length * direction
        if can_follow_valley(system):
            move = _on_valley_floor(system, direction, move, bends * _CORRECTIONS)
        changes = lax.map(lambda seed: change_after(move, seed), jnp.arange(3, dtype=length.dtype))
        change, is_finite = changes[0], jnp.isfinite(changes[0])
        noise = jnp.maximum(state.noise, _NOISE_MARGIN * (rounding + finite_part(jnp.ptp(changes))))
        is_lower = is_finite & (change < state.change - noise)
        has_risen = change > state.change + _NOISE_MARGIN * noise

        gain = -slope * length
        is_below_noise = jnp.where(is_finite, noise > gain / 2, length > max_length / eps)
        is_linear = state.is_linear & ((is_below_noise & ~has_risen) | (change < -gain / 2))
        is_ray = is_linear & ~is_below_noise & (length < max_length / eps**2)
        may_extend = ~has_risen & is_finite & (_GROWTH * length <= max_length)
        # After a fall and a rise, one more trial goes to the vertex of the parabola through them.
        first_slope = divide(state.change, state.best)
        vertex = (state.best - first_slope * divide(length - state.best, change / length - first_slope)) / 2
        refines = has_risen & ~state.has_risen & is_finite & (state.best > 0)
        return Walk(
            length=jnp.where(refines, vertex, _GROWTH * length),
            change=jnp.where(is_lower, change, state.change),
            best=jnp.where(is_lower, length, state.best),
            move=jnp.where(is_lower, move, state.move),
            noise=noise,
            has_risen=has_risen | state.has_risen,
            is_linear=is_linear,
            is_running=~is_jump & (refines | (~state.has_risen & (may_extend | is_ray))),
            evaluations=state.evaluations + len(changes) + bends * _CORRECTIONS,
        )

    zero, no = jnp.zeros_like(slope), jnp.bool_(False)
    length = jnp.where(is_jump, 1, jnp.maximum(first, jnp.finfo(first.dtype).tiny))
    start = Walk(length, zero, zero, 0 * direction, zero, no, ~is_jump & (slope < 0), squares > 0, jnp.int32(0))
    end = while_loop(lambda state: state.is_running, trial, start)
    return end._replace(
        is_linear=end.is_linear & (end.best >= jnp.minimum(max_length, largest(system.extent)) / _GROWTH)
    )
