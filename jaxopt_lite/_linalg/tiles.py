"""Work on some entries of an array in tiles of a fixed shape, so that its cost follows their number."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._jax.backend import dot

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Tiles(NamedTuple):
    places: Array  # a tile a row, padded with an index that is out of range
    used: Any  # how many tiles hold the entries that were asked for


def tiles_of(mask: Array, size: int) -> Tiles:
    """The indices at which the mask is set, in tiles of this size."""
    n, size, side = len(mask), min(size, len(mask)), math.isqrt(len(mask)) + 1
    # Two small products count the entries down the columns of a square, quicker than a cumsum or a sort would.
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


def in_order(ranks: Array) -> Array:
    """The indices that sort these numbers, none of them negative, by their leading digits. Zeros come first.

    Ties are spread evenly over the array: on data that is sorted by class, long sums of one sign would lose digits.
    The index rides in the last bits of the rank, since a CPU sorts plain integers several times as fast as pairs.
    """
    size = 1 << (len(ranks) - 1).bit_length()
    stride, last_bits = int(_GOLDEN_RATIO * size) | 1, jnp.uint32(size - 1)
    spread = jnp.arange(len(ranks), dtype=jnp.uint32) * jnp.uint32(pow(stride, -1, size)) & last_bits
    keys = lax.bitcast_convert_type(jnp.abs(ranks.astype(jnp.float32)), jnp.uint32) & ~last_bits | spread
    return (lax.sort(keys, is_stable=False) * jnp.uint32(stride) & last_bits).astype(jnp.int32)


def least(scores: Array, count: int) -> Array:
    """The indices of the least scores along the last axis, in order."""
    _, index = lax.top_k(-scores.astype(jnp.float32), count)  # XLA has a fast top_k for float32 only
    return index


def tiled(vector: Array, size: int, padding: Any) -> Array:
    """The vector with a tile a row. One that is shorter than ``size`` is a single tile."""
    size = min(size, len(vector))
    return lax.pad(vector, vector.dtype.type(padding), [(0, -len(vector) % size, 0)]).reshape(-1, size)


def tiles_for(count: Array, size: int) -> Array:
    """How many tiles hold so many entries."""
    return lax.div(count + (size - 1), jnp.full_like(count, size))
