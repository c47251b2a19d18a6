"""The Hessian of a wide problem on the few variables that matter, in a few fixed sizes."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import gather
from .._jax.backend import dot
from .._jax.control import most
from .._linalg.tiles import least

_SMALLEST = 64
_RATIO = 2  # between one size and the next
FEWEST_ADMITTED = 32


def in_least_size(function: Callable[[int], Array], count: Array, room: int) -> Array:
    """``function(size)``, for the least of a few sizes up to ``room`` that holds ``count``."""
    sizes = [3 * room // 4, room] if room > 4 * _SMALLEST else [room]
    while sizes[0] // _RATIO >= _SMALLEST:
        sizes.insert(0, -(-sizes[0] // _RATIO))
    choice = sum(most(count) > size for size in sizes[:-1])
    return lax.switch(jnp.int32(choice), [lambda size=size: function(size) for size in sizes])


class WorkingSet(NamedTuple):
    places: Array  # of the variables, by falling priority
    size: Array  # how many of them are in use

    @staticmethod
    def of(inside: Array, slack: Array, room: int) -> "WorkingSet":
        """The variables that are off their kinks, and half as many of those that are nearest to leaving one."""
        held = jnp.sum(inside, dtype=jnp.int32)
        count = jnp.minimum(held + jnp.maximum(held // 2, FEWEST_ADMITTED), room)
        return WorkingSet(least(jnp.where(inside, -jnp.inf, slack), room), count)

    @property
    def used(self) -> Array:
        return jnp.arange(len(self.places)) < self.size

    def gram(self, columns: Array, curvatures: Array) -> Array:
        """The Hessian of the risk on the variables that are in use. Its other entries mean nothing."""
        room, roots = len(self.places), jnp.sqrt(curvatures)

        def leading(side: int) -> Array:
            factors = gather(columns, self.places[:side]) * roots
            return jnp.pad(dot(factors, factors.T), (0, room - side))

        return in_least_size(leading, self.size, room)
