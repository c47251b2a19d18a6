"""A search for a lower value, along the directions that a quadratic model cannot judge."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import divide, finite_part, inner, largest, reductions, sign_pattern
from ..._jax.control import while_loop
from .system import StationarySystem

_GROWTH = 4  # of the length, from one trial to the next
_NOISE_MARGIN = 4  # on the value's rounding error, which is only sampled
_CORRECTIONS = 3  # Newton steps back to the floor of a valley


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


def walk(system: StationarySystem, direction: Array, gradient: Array, is_jump: Array, bends: Array) -> Walk:
    """Go out in growing steps, until the value rises or the variables have changed by their own size.

    A value that falls at its slope is followed further, until that is lost in rounding. A jump is one whole step.
    If it ``bends``, it follows the floor of a valley, by Newton steps across it (the Lyapunov–Schmidt reduction).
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
        """All seeds but 0 also move each variable by a few of its own roundings."""
        move += system.is_x * system.face.tangent(seed * eps * (system.u + move) * sign_pattern(move, seed))
        return system.change_in_value(problem.evaluate(system.projected(system.point.x + system.columns * move)))

    def across(v: Array) -> Array:
        return v - divide(inner(v, direction), squares) * direction

    def towards_floor(_: Array, move: Array) -> Array:
        residual = system.residual(problem.evaluate(system.projected(system.point.x + system.columns * move)))
        return move - finite_part(across(system.solve(across(residual)).move))

    def trial(state: Walk) -> Walk:
        length = state.length
        move = length * direction
        if can_follow_valley(system):
            move = lax.fori_loop(0, bends * _CORRECTIONS, towards_floor, move)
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
