"""A cache of kernel columns. It lasts for one step, and serves the variables that move in several of its blocks."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import counts, gather
from .._jax.backend import dot
from .._linalg.tiles import Tiles, coarse_argsort
from ._gram import Nonzeros, Tiled
from ._sizes import sizes, tile_width


class Cache(NamedTuple):
    """A ring buffer of columns. It holds only their active rows, so the fewer those are, the more columns fit."""

    entries: Array  # the column in slot s has its t-th tile of rows in entries[t·capacity + s]
    slots: Array  # each column's slot, or −1 if it is not cached
    head: Array  # the next slot to be written

    @staticmethod
    def empty(columns: int, entries: int, dtype: Any) -> "Cache":
        height = sizes().height
        shape = max(entries // height, tile_width(dtype)), height
        return Cache(jnp.zeros(shape, dtype), jnp.full(columns, -1, jnp.int32), jnp.int32(0))

    def times(self, gram: Tiled, index: Array, v: Array, rows: Tiles) -> tuple[Array, "Cache"]:
        """Return ``K[rows, index] @ v``, and the cache with the columns that had to be computed."""
        hits, misses, uncached_count = self._look_up(index, v)
        width = misses.indices.shape[1]
        capacity = len(self.entries) // jnp.maximum(rows.used, 1)
        needed = misses.used * width
        head = jnp.where(self.head + needed > capacity, 0, self.head).astype(jnp.int32)

        def add(product: Array, t: Array, strip: Array) -> Array:
            return product.at[rows.places[t]].add(strip, mode="drop")

        def add_hits(t: Array, product: Array) -> Array:
            return add(product, t, hits.times_rows(self.entries, t * capacity))

        def add_misses(t: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            active_rows = gram.tile(rows.places[t])

            def add_tile(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                product, entries = state
                tile = gram.kernel._matrix(gram.tile(misses.indices[j]), active_rows)
                entries = lax.dynamic_update_slice_in_dim(entries, tile, t * capacity + head + j * width, 0)
                return add(product, t, dot(misses.values[j], tile)), entries

            return lax.fori_loop(0, misses.used, add_tile, state)

        product = lax.fori_loop(0, rows.used, add_hits, jnp.zeros(len(gram), v.dtype))
        product, entries = lax.fori_loop(0, jnp.where(needed > 0, rows.used, 0), add_misses, (product, self.entries))

        # Evict the columns that were overwritten, and record the slots of the new ones.
        offsets = jnp.arange(misses.indices.size, dtype=jnp.int32)
        new_count = jnp.minimum(needed, uncached_count)
        slots = jnp.where((head <= self.slots) & (self.slots < head + needed), -1, self.slots)
        new_columns = jnp.where(offsets < new_count, misses.indices.ravel(), len(slots))
        slots = slots.at[new_columns].set(head + offsets, mode="drop")
        # If the misses exceed the capacity, their tiles of rows have overwritten each other, so nothing is cached.
        slots = jnp.where(needed > capacity, -1, slots)
        return product, Cache(entries, slots, head + new_count)

    def _look_up(self, index: Array, v: Array) -> tuple[Nonzeros, Nonzeros, Array]:
        """Split the non-zeros of ``v`` into hits, by slot, and misses, in tiles. Also count the uncached columns."""
        slots = gather(self.slots, index)
        missed = jnp.where(slots < 0, v, 0)
        # The last tile is filled up with uncached columns that have not moved yet, but were selected as likely to.
        order = coarse_argsort(jnp.where(slots < 0, v == 0, 2))
        miss_count, uncached_count = counts(missed != 0, slots < 0)
        misses = Nonzeros(gather(index, order), gather(missed, order), miss_count)
        hits = Nonzeros.of(v - missed, slots)
        return hits, misses.in_tiles(tile_width(v.dtype)), uncached_count
