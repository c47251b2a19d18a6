"""Whether a function is constant along its null space only because it has faded into rounding, as ``exp(−x)`` does."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._jax.control import select, when

_MAX_BISECTIONS = 40
_LEVELS = 3  # of the change: its first value beyond the noise, and each of the others `_GROWTH` times the last
_GROWTH = 16
_MIN_RATIO = 1.5  # of successive gaps between levels: 16^(1/p) for a power p, and 1 for an exponential. So p < 6.8
_MIN_GAP = 16  # times the resolution of the bisection


def has_faded(change_at: Callable[[Array], Array], noise: Array, is_wanted: Array) -> tuple[Array, Array]:
    """Return whether the function is flat only through underflow or rounding, and the number of evaluations.

    ``change_at(t)`` is the change in each value, along a line from ``t = −1`` to 1. If there is a change at one end
    only, it must grow from the edge of the plateau as a low power does.
    """

    bisections = min(jnp.finfo(noise.dtype).nmant - 3, _MAX_BISECTIONS)

    def size_at(t: Array) -> Array:
        change = abs(change_at(t))
        return jnp.max(jnp.where(change <= noise, 0, jnp.where(jnp.isnan(change), jnp.inf, change)))

    def grows_exponentially(_: Array) -> Array:
        end = jnp.where(at_ends[0] > 0, ends[0], ends[1])

        def crossing(level: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            """The distance at which the change passes the level, and its size there."""

            def bisect(_: Array, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                inside, outside, size = bracket
                middle = (inside + outside) / 2
                found = size_at(end * middle)
                return select(found > level, (inside, middle, found), (middle, outside, size))

            _, distance, size = lax.fori_loop(0, bisections, bisect, (0 * end, abs(end), jnp.max(at_ends)))
            return _GROWTH * size, (distance, size)

        _, (distances, sizes) = lax.scan(crossing, 0 * end, length=_LEVELS)
        first_gap, second_gap = jnp.diff(distances)
        spans_all_levels = (sizes[2] > _GROWTH * sizes[1]) & jnp.isfinite(sizes[2])
        return spans_all_levels & (first_gap > _MIN_GAP * 2.0**-bisections) & (second_gap < _MIN_RATIO * first_gap)

    ends = jnp.array([-1, 1], noise.dtype)
    at_ends = when(is_wanted, lambda _: lax.map(size_at, ends), 0 * ends)
    has_one_edge = (at_ends[0] > 0) != (at_ends[1] > 0)
    evaluations = len(ends) * is_wanted + _LEVELS * bisections * has_one_edge
    return when(has_one_edge, grows_exponentially, jnp.bool_(False)), jnp.int32(evaluations)
