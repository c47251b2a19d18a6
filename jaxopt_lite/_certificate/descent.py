"""Searches for a lower value, along the directions in which a quadratic model says nothing."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, inner, largest, or_one, reductions, sign_pattern
from .._jax.control import while_loop
from .._linalg.spectrum import EPS_MARGIN
from .stationary import StationarySystem
from .system import MUCH_LARGER
from .valley import NOISE_MARGIN, Floor, can_follow_valley, valley_floor

_EXPANSION = 4  # the ratio of the lengths of successive trials
_VALUE_SAMPLES = 3  # at each trial, with different rounding errors


class Line(NamedTuple):
    """A direction in the scaled variables, and the way to search it."""

    vector: Array
    sign: Any = 1  # −1 to search backwards
    is_jump: Any = False  # whether to try the whole vector once, with no search
    follows_valley: Any = False  # whether each trial is corrected back to the floor of a valley
    is_uncurved: Any = False  # whether the curvature along it may be rounding error
    may_be_ray: Any = False  # whether that curvature is zero

    @staticmethod
    def stack(lines: Iterable["Line"]) -> "Line":
        return Line(*map(jnp.array, zip(*lines, strict=True)))


class ExpandingSearch(NamedTuple):
    """The state of a search along one direction, in the scaled variables."""

    length: Array  # the step length of the next trial
    best_change: Array  # the lowest change in value, or 0 if no decrease exceeded the noise
    best_length: Array
    best_move: Array
    noise: Array  # the largest rounding error of a value so far
    has_risen: Array
    falls_linearly: Array  # whether each trial gained half of what the initial slope predicts, unless noise hid that
    is_running: Array
    evaluations: Array

    @staticmethod
    def initial(like: Array) -> "ExpandingSearch":
        zero, false = jnp.zeros((), like.dtype), jnp.bool_(False)
        return ExpandingSearch(zero, zero, zero, jnp.zeros_like(like), zero, false, false, false, jnp.int32(0))


def is_indefinite(system: StationarySystem, least_curved: Array) -> Array:
    """Whether the inertia is wrong, or the least curved direction has ``vᵀHv < −√eps·|v|ᵀ|H||v| − rounding``."""
    fraction = system.face.eps**0.5
    curvature, scale = system.curvature_along(least_curved)
    rounding = inner(system.face.rounding(least_curved), least_curved**2)
    return (system.factor.negatives(fraction) > system.active_count) | (curvature < -fraction * scale - rounding)


def expanding_search(system: StationarySystem, gradient: Array, line: Line) -> ExpandingSearch:
    """Try geometrically growing steps, until the value rises or the step reaches the total scale of the variables.

    A value that falls linearly is followed further, until the decrease is lost in rounding. So is a line of variables
    with no curvature. A search along a valley also ends once it cannot get back to the floor.
    """
    is_jump, follows_valley = jnp.bool_(line.is_jump), jnp.bool_(line.follows_valley)
    direction = line.sign * line.vector / jnp.where(is_jump, 1, or_one(largest(line.vector)))
    eps = system.problem.eps
    weights = abs(direction)
    # A variable that is zero, as it was at the start, has no scale. Every length is then tried.
    total_scale = jnp.where(system.total_scale > 0, system.total_scale, 1 / eps)
    # A valley can be level to rounding for far longer than the scale of the variables that it starts along.
    total_scale = jnp.maximum(total_scale, follows_valley * system.largest_size)
    squared_norm, u_projection, total_projection, slope = reductions(
        [weights**2, weights * system.search_scale, weights * total_scale, direction * gradient], []
    )
    max_length = jnp.where(is_jump, 1, divide(total_projection, squared_norm))
    min_length = _EXPANSION * system.problem.accuracy * divide(u_projection, squared_norm)
    if not system.is_stored:
        # Corrections are costly, and a valley is straight over a fraction of the step tolerance.
        # So a search along a valley starts at √δ/4 times the scale, and not at 4δ times it.
        min_length /= jnp.where(follows_valley, MUCH_LARGER * system.problem.accuracy**0.5, 1)
    min_length = jnp.maximum(jnp.maximum(min_length, eps**3 * max_length), jnp.finfo(min_length.dtype).tiny)
    # Variables with no curvature have no scale but their own magnitudes, which can be tiny by chance.
    reach = max_length / jnp.where(jnp.any(system.has_curvature & (direction != 0)), 1, eps)
    rounding = eps * (abs(system.point.value) + inner(~system.is_primal * abs(system.u), system.residual_scale))
    slope_rounding: Any = 0
    if system.objective.term is not None:
        # The term can cancel the slope of the function, but not its rounding error. A projection rounds every entry.
        is_rounded = system.is_primal & (system.is_binding | (not system.objective.is_entrywise))
        slope_errors = eps * is_rounded * abs(system.row_scale * system.point.gradient)
        slope_rounding, point_rounding = reductions([slope_errors * weights, slope_errors * abs(system.u)], [])
        rounding += point_rounding
    # A computed null direction has a small component along curved directions, which makes the value rise.
    # That rise is spurious. So until a lower value is found, it is added to the rise that would end the search.
    curvature = abs(inner(direction, system.face.reduced(direction)))
    is_stray = line.is_uncurved | (curvature <= NOISE_MARGIN * EPS_MARGIN * eps * squared_norm)
    stray_curvature = jnp.where(is_stray, curvature, 0)

    def change_after(move: Array, seed: Array) -> Array:
        """Seed 0 gives the change at the move itself, and the others sample its rounding error."""
        return system.change_in_value(system.point_after(system.perturbed(move, seed * sign_pattern(move, seed))))

    def trial(state: ExpandingSearch) -> ExpandingSearch:
        length = state.length
        floor = Floor.uncorrected(length * direction)
        if can_follow_valley(system) and line.follows_valley is not False:  # known while tracing
            floor = valley_floor(system, direction, floor.move, is_wanted=follows_valley, reuses_factor=False)
        move = floor.move
        samples = lax.map(lambda seed: change_after(move, seed), jnp.arange(_VALUE_SAMPLES, dtype=length.dtype))
        change = samples[0]
        is_finite = jnp.isfinite(change)
        noise = jnp.maximum(
            state.noise, NOISE_MARGIN * (rounding + length * slope_rounding + finite_part(jnp.ptp(samples)))
        )
        is_lower = is_finite & (change < state.best_change - noise)
        stray_rise = jnp.where(state.best_length > 0, 0, stray_curvature * length**2)
        # An unfinished correction leaves the trial above the floor, which is no rise of the floor itself.
        uncertainty = NOISE_MARGIN * (noise + floor.decrement)
        rises = change > state.best_change + uncertainty + stray_rise

        # Along a ray, each trial gains at least half of what the initial slope predicts: Armijo's rule with c = ½.
        predicted_decrease = -slope * length
        # A trial says nothing if noise hides that gain, or if it is not finite at 1/eps times the scale or beyond.
        is_below_noise = jnp.where(is_finite, noise > predicted_decrease / 2, length > max_length / eps)
        falls_linearly = state.falls_linearly & ((is_below_noise & ~rises) | (change < -predicted_decrease / 2))
        # Follow a linear fall for as long as it shows, up to 1/eps² times the scale.
        may_be_ray = falls_linearly & ~is_below_noise & (length < max_length / eps**2)
        # If the corrections could not get back down from this trial, they would not from a longer one.
        is_lost = floor.is_exhausted & (change > state.best_change + noise)
        may_expand = ~rises & ~is_lost & is_finite & (_EXPANSION * length <= reach)
        # A fall and then a rise bracket a minimum, and one last trial interpolates it.
        interpolates = rises & ~state.has_risen & is_finite & (state.best_length > 0)
        vertex = _parabola_vertex(state.best_length, state.best_change, length, change)
        return ExpandingSearch(
            length=jnp.where(interpolates, vertex, _EXPANSION * length),
            best_change=jnp.where(is_lower, change, state.best_change),
            best_length=jnp.where(is_lower, length, state.best_length),
            best_move=jnp.where(is_lower, move, state.best_move),
            noise=noise,
            has_risen=rises | state.has_risen,
            falls_linearly=falls_linearly,
            is_running=~is_jump & (interpolates | (~state.has_risen & (may_expand | may_be_ray))),
            evaluations=state.evaluations + _VALUE_SAMPLES + floor.evaluations,
        )

    start = ExpandingSearch.initial(direction)._replace(
        length=jnp.where(is_jump, 1, min_length), falls_linearly=~is_jump & (slope < 0), is_running=squared_norm > 0
    )
    end = while_loop(lambda state: state.is_running, trial, start)
    has_gone_far = end.best_length >= jnp.minimum(max_length, largest(system.total_scale)) / _EXPANSION
    return end._replace(falls_linearly=end.falls_linearly & has_gone_far)


def _parabola_vertex(a: Array, f_a: Array, b: Array, f_b: Array) -> Array:
    """The stationary point of the parabola through ``(0, 0)``, ``(a, f_a)`` and ``(b, f_b)``."""
    slope = divide(f_a, a)
    return (a - slope * divide(b - a, f_b / b - slope)) / 2
