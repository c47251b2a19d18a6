"""Work on some entries of an array in tiles of a fixed shape, so that its cost follows their number."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._jax.backend import dot

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Tiles(NamedTuple):
    places: Array  # the indices, one tile in each row, padded with an index that is out of range
    used: Any  # how many tiles hold the entries that were asked for


def tiles_of(mask: Array, size: int) -> Tiles:
    """The indices at which the mask is set, in tiles of this size."""
    n = len(mask)
    size = min(size, n)
    # Two small products count the entries down the columns of a square, quicker than a cumsum or a sort would.
    side = math.isqrt(n) + 1
    square = jnp.pad(mask, (0, side * side - n)).reshape(side, side)
    within_column = dot(jnp.tri(side, dtype=jnp.float32), square.astype(jnp.float32))
    column_totals = within_column[-1].astype(jnp.int32)
    in_earlier_columns = jnp.sum(jnp.tri(side, k=-1, dtype=jnp.int32) * column_totals, axis=1, dtype=jnp.int32)
    counts = in_earlier_columns + within_column.astype(jnp.int32)

    index = jnp.full(-(-n // size) * size, n, jnp.int32)
    destinations = jnp.where(square, counts - 1, len(index)).ravel()
    index = index.at[destinations].set(jnp.arange(side * side, dtype=jnp.int32), mode="drop").reshape(-1, size)
    # A tile now holds rows from all over the data. Shuffle it too: if the data is sorted by class, long sums of
    # one sign would lose digits.
    shuffle = np.random.default_rng(0).permutation(size)
    return Tiles(index[:, shuffle], used=-(-counts[-1, -1] // size))


def coarse_argsort(ranks: Array) -> Array:
    """An ``argsort`` of non-negative numbers by their leading digits. Zeros come first.

    Ties are spread evenly over the array: on data that is sorted by class, long sums of one sign would lose digits.
    The index is packed into the low bits of the key, since a CPU sorts plain integers several times as fast as pairs.
    """
    size = 1 << (len(ranks) - 1).bit_length()
    low_bits = jnp.uint32(size - 1)
    # An odd stride is invertible modulo the size. Sorting ties by index/stride visits them a stride apart.
    stride = int(_GOLDEN_RATIO * size) | 1
    tie_breakers = (jnp.arange(len(ranks), dtype=jnp.uint32) * jnp.uint32(pow(stride, -1, size))) & low_bits
    bits = lax.bitcast_convert_type(jnp.abs(ranks.astype(jnp.float32)), jnp.uint32)
    keys = lax.sort((bits & ~low_bits) | tie_breakers, is_stable=False)
    return ((keys * jnp.uint32(stride)) & low_bits).astype(jnp.int32)


def least(scores: Array, count: int) -> Array:
    """The indices of the least scores along the last axis, in order."""
    _, index = lax.top_k(-scores.astype(jnp.float32), count)  # XLA has a fast top_k for float32 only
    return index


def tiled(vector: Array, size: int, padding: Any) -> Array:
    """Reshape the vector to one tile in each row. A vector that is shorter than ``size`` is a single tile."""
    size = min(size, len(vector))
    return lax.pad(vector, vector.dtype.type(padding), [(0, -len(vector) % size, 0)]).reshape(-1, size)


def tiles_for(count: Array, size: int) -> Array:
    """``⌈count/size⌉``, the number of tiles for so many entries."""
    return lax.div(count + (size - 1), jnp.full_like(count, size))
