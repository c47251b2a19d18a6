"""A test that tells a true plateau, as of a hinge, from an asymptote that rounding has made flat, as of ``exp(−x)``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, inner, largest, or_one
from .._jax.control import select, while_loop
from .._linalg.spectrum import EPS_MARGIN
from .descent import Line
from .stationary import StationarySystem
from .system import NewtonSystem
from .valley import NOISE_MARGIN, Floor, can_follow_valley, valley_floor

_MAX_BISECTIONS = 40
_THRESHOLDS = 3  # the first is the plateau's noise. Each later one is `_GROWTH` times the change at the last crossing
_GROWTH = 16
# The distances at which exp(t) crosses the thresholds are evenly spaced. For tᵖ, each gap is 16^(1/p) times the last.
# A ratio of gaps below this counts as exponential, as does therefore any power p above about 6.8.
_MIN_GAP_RATIO = 1.5
_MIN_GAP = 16  # in multiples of the resolution of the bisection


def is_false_root(system: NewtonSystem, is_wanted: Array) -> tuple[Array, Array]:
    """Apply `has_exponential_edge` to the residual in units of its noise, along the null part of the point."""
    noise = EPS_MARGIN * system.problem.eps * (system.residual_scale / system.row_scale)

    def has_edge(vector: Array) -> tuple[Array, Array]:
        def change_at(t: Array) -> Array:
            return (system.point_after(t * vector).residual - system.point.residual) / or_one(noise)

        # In these units the noise is 1, or 0 for an equation that has none. The largest level is 1/√eps times it.
        return has_exponential_edge(
            change_at, jnp.sign(noise), system.problem.eps**-0.5, is_wanted & jnp.any(vector != 0)
        )

    has_edges, evaluations = lax.map(has_edge, jnp.stack([system.null_part, _extended(system, system.null_part)]))
    return jnp.any(has_edges), jnp.sum(evaluations, dtype=jnp.int32)


def _extended(system: NewtonSystem, null_part: Array) -> Array:
    """The null part, lengthened to the size of the point. With correlated variables it may not reach the edge."""
    direction = divide(null_part, largest(null_part))
    return largest(system.is_primal * system.is_binding * system.u_scale) * direction


def is_false_minimum(
    system: StationarySystem, may_be_on_edge: Array, tests_valley: Array, is_wanted: Array
) -> tuple[Array, Array]:
    """Apply `has_exponential_edge` to the value, along the flat part of the point.

    That part is the variables that have no curvature or ``may_be_on_edge``, first alone and then with the null part.
    The null part is tested `_extended` too.
    With ``tests_valley``, it is also followed along the floor of a curved valley. That is done out to once and twice
    its length, since the corrections shorten the way by an unknown amount.
    """
    eps = system.problem.eps
    rise_from_rounding_x = eps**2 * system.value_magnitude
    noise = EPS_MARGIN * eps * abs(system.point.value) + rise_from_rounding_x

    def has_edge(line: Line) -> tuple[Array, Array]:
        def change_at(t: Array) -> Array:
            floor = Floor.uncorrected(t * line.vector)
            if can_follow_valley(system):
                floor = valley_floor(system, line.vector, floor.move, line.follows_valley, reuses_factor=False)
            change = system.change_in_value(system.point_after(floor.move))
            # Ignore a change that unfinished corrections could explain. At t = −1 it must still start a bisection.
            is_correction_error = abs(change) <= NOISE_MARGIN * floor.decrement
            return jnp.where(is_correction_error & (t > -1), 0, change)

        # A curvature below √eps counts as zero. This is about the rise that it can cause along the line.
        max_level = system.face.eps**0.5 * inner(line.vector, line.vector)
        is_tested = is_wanted & jnp.any(line.vector != 0)
        return has_exponential_edge(change_at, noise, max_level, is_tested, trusts_ends=~line.follows_valley)

    flat_variables = system.face.tangent(system.is_primal * (~system.has_curvature | may_be_on_edge) * system.u)
    if system.is_stored:
        # A huge flat variable would leave its rounding error in the null part of the others.
        curved_part = system.face.tangent(system.u) - flat_variables
        null_direction = null_part = system.is_primal * system.face.tangent(system.factor.null_part(curved_part))
    else:
        null_part = system.is_primal * system.null_part
        null_direction = system.may_be_singular * system.least_curved_direction  # which is the more accurate
    flat_part = jnp.where(flat_variables != 0, flat_variables, null_part)
    straight = [Line(flat_variables), Line(flat_part), Line(_extended(system, null_direction))]
    curved = [Line(tests_valley * length * flat_part, follows_valley=True) for length in (1, 2)]
    has_edges, evaluations = lax.map(has_edge, Line.stack(straight + curved))
    return jnp.any(has_edges), jnp.sum(evaluations, dtype=jnp.int32)


class _Bisection(NamedTuple):
    """The search for the distance at which the change first exceeds a threshold."""

    inside: Array
    outside: Array
    outside_size: Array
    threshold: Array

    @property
    def middle(self) -> Array:
        return (self.inside + self.outside) / 2

    def narrowed(self, size: Array) -> "_Bisection":
        """The half that holds the crossing, given the change at the middle."""
        inner_half = self._replace(outside=self.middle, outside_size=size)
        return select(size > self.threshold, inner_half, self._replace(inside=self.middle))


class _Edge(NamedTuple):
    """The state of `has_exponential_edge`."""

    end_sizes: Array  # of the change at t = −1 and 1
    bisection: _Bisection
    crossings: Array  # a row for each threshold, with the distance and the size
    evaluations: Array

    @property
    def level(self) -> Array:
        """The noise as measured on this line: a multiple of the change at its lower end."""
        return NOISE_MARGIN * jnp.minimum(*self.end_sizes)

    def has_edge(self, max_level: Any) -> Array:
        """Whether one end is nearly level, and the other is beyond the last threshold."""
        return (self.level <= max_level) & (jnp.maximum(*self.end_sizes) > _GROWTH ** (_THRESHOLDS - 1) * self.level)


def has_exponential_edge(
    change_at: Callable[[Array], Array], noise: Array, max_level: Any, is_wanted: Array, trusts_ends: Any = True
) -> tuple[Array, Array]:
    """Return whether the function leaves a plateau faster than any low power, and the number of evaluations.

    ``change_at(t)`` is the change in each output along a line from ``t = −1`` to 1. The plateau has an edge if the
    change at one end is far larger than at the other, where it is within ``max_level``. Bisection then finds where the
    change crosses each threshold. With ``trusts_ends``, a rise too near an end to resolve counts as exponential too.
    One loop evaluates the ends and all the bisections, so that ``change_at`` is compiled once.
    """
    bisections = min(jnp.finfo(noise.dtype).nmant - 3, _MAX_BISECTIONS)
    ends = jnp.array([-1, 1], noise.dtype)
    zero = jnp.zeros((), noise.dtype)

    def size_at(t: Array) -> Array:
        change = abs(change_at(t))
        return jnp.max(jnp.where(change <= noise, 0, jnp.where(jnp.isnan(change), jnp.inf, change)))

    def evaluate(state: _Edge) -> _Edge:
        count = state.evaluations
        is_end = count < len(ends)
        # While the two ends are evaluated, `crossing` is −1, and the updates of the bisection mean nothing.
        # The bisections that follow overwrite them.
        crossing, step = jnp.divmod(count - len(ends), bisections)
        threshold = jnp.where(crossing == 0, state.level, _GROWTH * state.bisection.outside_size)
        whole_line = _Bisection(zero, zero + 1, jnp.maximum(*state.end_sizes), threshold)
        bisection = select(step == 0, whole_line, state.bisection)
        size = size_at(jnp.where(is_end, ends[count % 2], ends[jnp.argmax(state.end_sizes)] * bisection.middle))
        bisection = bisection.narrowed(size)
        return _Edge(
            end_sizes=jnp.where(jnp.arange(len(ends)) == count, size, state.end_sizes),
            bisection=bisection,
            crossings=state.crossings.at[crossing].set(jnp.stack([bisection.outside, bisection.outside_size])),
            evaluations=count + 1,
        )

    def is_unfinished(state: _Edge) -> Array:
        return is_wanted & (state.evaluations < len(ends) + state.has_edge(max_level) * _THRESHOLDS * bisections)

    start = _Edge(0 * ends, _Bisection(zero, zero, zero, zero), jnp.zeros((_THRESHOLDS, 2), zero.dtype), jnp.int32(0))
    end = while_loop(is_unfinished, evaluate, start)
    distances, sizes = end.crossings.T
    first_gap, second_gap = jnp.diff(distances)
    crosses_all = (sizes[2] > _GROWTH * sizes[1]) & jnp.isfinite(sizes[2])
    resolution = _MIN_GAP * 2.0**-bisections
    is_resolved = first_gap > resolution
    is_exponential = crosses_all & is_resolved & (second_gap < _MIN_GAP_RATIO * first_gap)
    # Far along an asymptote, the whole rise lies so near the end of the line that bisection cannot resolve the gaps.
    is_at_end = (1 - distances < _GROWTH * resolution) & jnp.isfinite(sizes)
    first_is_at_end = is_at_end[0] & ~is_resolved
    # The first crossing may be noise. Then the second is at the end, and overshoots its threshold by over `_GROWTH`.
    second_is_at_end = is_at_end[1] & (sizes[1] > _GROWTH**2 * sizes[0])
    rises_at_end = first_is_at_end | second_is_at_end
    return end.has_edge(max_level) & (is_exponential | (trusts_ends & rises_at_end)), end.evaluations
