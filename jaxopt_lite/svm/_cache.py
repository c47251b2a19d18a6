"""Columns of the kernel matrix that are kept through one step, for the variables that keep moving."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import counts, gather
from .._jax.backend import dot
from .._linalg.tiles import Tiles, in_order
from ._gram import Columns, Tiled
from ._sizes import sizes, tile_width


class Cache(NamedTuple):
    """A ring of columns, of which only the active rows are held. So the fewer those are, the more columns fit."""

    entries: Array  # the column in slot s has its t-th tile of rows in entries[t·capacity + s]
    slots: Array  # of each column, or −1
    head: Array  # the next slot to be written

    @staticmethod
    def empty(columns: int, entries: int, dtype: Any) -> "Cache":
        shape = max(entries // sizes().height, tile_width(dtype)), sizes().height
        return Cache(jnp.zeros(shape, dtype), jnp.full(columns, -1, jnp.int32), jnp.int32(0))

    def times(self, gram: Tiled, index: Array, v: Array, rows: Tiles) -> tuple[Array, "Cache"]:
        """``K[rows, index] @ v``, and the cache with the columns that had to be computed."""
        hits, misses, uncached = self._split(index, v)
        row_tiles, width = rows.used, misses.places.shape[1]
        capacity, needed = len(self.entries) // jnp.maximum(row_tiles, 1), misses.used * width
        head = jnp.where(self.head + needed > capacity, 0, self.head).astype(jnp.int32)

        def add(product: Array, t: Array, strip: Array) -> Array:
            return product.at[rows.places[t]].add(strip, mode="drop")

        def read(t: Array, product: Array) -> Array:
            return add(product, t, hits.times_rows(self.entries, t * capacity))

        def compute(t: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            active_rows = gram.tile(rows.places[t])

            def add_tile(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                (product, entries), tile = state, gram.kernel._matrix(gram.tile(misses.places[j]), active_rows)
                entries = lax.dynamic_update_slice_in_dim(entries, tile, t * capacity + head + j * width, 0)
                return add(product, t, dot(misses.values[j], tile)), entries

            return lax.fori_loop(0, misses.used, add_tile, state)

        product = lax.fori_loop(0, row_tiles, read, jnp.zeros(len(gram), v.dtype))
        product, entries = lax.fori_loop(0, jnp.where(needed > 0, row_tiles, 0), compute, (product, self.entries))

        written, kept = jnp.arange(misses.places.size, dtype=jnp.int32), jnp.minimum(needed, uncached)
        slots = jnp.where((head <= self.slots) & (self.slots < head + needed), -1, self.slots)
        slots = slots.at[jnp.where(written < kept, misses.places.ravel(), len(slots))].set(head + written, mode="drop")
        # With too little room, the tiles of rows have overwritten each other.
        return product, Cache(entries, jnp.where(needed > capacity, -1, slots), head + kept)

    def _split(self, index: Array, v: Array) -> tuple[Columns, Columns, Array]:
        """The non-zeros whose columns are held, by slot; the others, in tiles; and how many columns are not held."""
        slots = gather(self.slots, index)
        missed = jnp.where(slots < 0, v, 0)
        # The last tile is filled up with columns that have not moved yet, but were chosen as likely to.
        order = in_order(jnp.where(slots < 0, v == 0, 2))
        count, uncached = counts(missed != 0, slots < 0)
        misses = Columns(gather(index, order), gather(missed, order), count)
        return Columns.of(v - missed, slots), misses.in_tiles(tile_width(v.dtype)), uncached
