"""Work on the entries of a mask in tiles of a fixed shape, so that its cost follows their number."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._jax.backend import dot


class Tiles(NamedTuple):
    places: Array  # a tile a row, padded with the mask's length
    used: Array  # how many tiles hold any index


def tiles_of(mask: Array, size: int) -> Tiles:
    """The indices at which the mask is set, in tiles of this size."""
    n, size, side = len(mask), min(size, len(mask)), math.isqrt(len(mask)) + 1
    # Two small products count the entries down the columns of a square, quicker than a cumsum would.
    square = jnp.pad(mask, (0, side * side - n)).reshape(side, side)
    within = dot(jnp.tri(side, dtype=jnp.float32), square.astype(jnp.float32))
    before = jnp.sum(jnp.tri(side, k=-1, dtype=jnp.int32) * within[-1].astype(jnp.int32), axis=1, dtype=jnp.int32)
    places = before + within.astype(jnp.int32)
    index = jnp.full(-(-n // size) * size, n, jnp.int32)
    spots = jnp.where(square, places - 1, len(index)).ravel()
    index = index.at[spots].set(jnp.arange(side * side, dtype=jnp.int32), mode="drop").reshape(-1, size)
    # A tile now holds rows from all over the data. Shuffle it too: if the data is sorted by class, long sums of
    # one sign would lose the digits.
    return Tiles(index[:, np.random.default_rng(0).permutation(size)], -(-places[-1, -1] // size))
