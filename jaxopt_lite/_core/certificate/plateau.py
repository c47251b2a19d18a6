"""Whether a function is constant along its null space only because it has faded into rounding, as ``exp(−x)`` does."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._data.arrays import finite_part
from ..._jax.control import while_loop

_BISECTIONS = 12
_PAST_EDGE = 0.25  # of the way from the edge of the plateau to the end of the line
_FADED = _PAST_EDGE**5  # of the change at that end. A hinge, or a low power of one, has changed by more


class _Search(NamedTuple):
    """Lengths along the line, at which the function is constant and at which it is not."""

    inside: Array
    outside: Array
    end: Array  # −1 or 1
    change_at_end: Array
    is_running: Array
    has_faded: Array
    trials: Array


def has_faded(change_at: Callable[[Array], Array], noise: Array, is_wanted: Array) -> tuple[Array, Array]:
    """A plateau with one edge is false if the function leaves it more slowly than a fifth power.

    ``change_at(t)`` is the change in each value, along a line from ``t = −1`` to 1. Also return the evaluations.
    """

    def trial(last: _Search) -> _Search:
        """Try both ends, bisect for the edge, and then look past it."""
        is_end, is_last = last.trials < 2, last.trials == 2 + _BISECTIONS
        past_edge = last.outside + _PAST_EDGE * (last.end - last.outside)
        t = jnp.select([is_end, is_last], [2 * last.trials - 1, past_edge], (last.inside + last.outside) / 2)
        change = abs(change_at(t))
        differs = ~jnp.all(change <= noise)
        end = last.end + is_end * differs * t  # 0 if both ends differ, or neither
        return _Search(
            inside=jnp.where(is_end | differs, last.inside, t),
            outside=jnp.where(differs, t, last.outside),
            end=end,
            change_at_end=jnp.where(is_end & differs, finite_part(change), last.change_at_end),
            is_running=~is_last & ((last.trials == 0) | (end != 0)),
            has_faded=is_last & jnp.all(change <= jnp.maximum(_FADED * last.change_at_end, noise)),
            trials=last.trials + 1,
        )

    zero = jnp.zeros((), noise.dtype)
    start = _Search(zero, zero, zero, jnp.zeros_like(noise), is_wanted, jnp.bool_(False), jnp.int32(0))
    found = while_loop(lambda search: search.is_running, trial, start)
    return found.has_faded, found.trials
