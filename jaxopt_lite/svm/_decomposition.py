"""The sizes of the working sets, of the active set and of the cache, from a problem's shape and its memory limit."""

import math
from typing import NamedTuple

from .._data.padding import power_of_two
from .._jax.platform import is_cpu
from .._jax.sharding import devices
from ._dual import Dual
from ._gram import Tiled
from ._sizes import sizes

_MAX_INTERIOR_POINT_SIZE = 2000  # a factorisation of this order takes under a tenth of a second
_MIN_BLOCK_SIZE = 128
_BLOCK_COPIES = 5  # the most copies of a block's matrix that its solver holds at once
_STORED_FRACTION = 0.75  # a stored kernel matrix may take this much of the memory. The interior point gets the rest
_BLOCKS_PER_PASS = 16  # a block holds about a sixteenth of the variables
_ACTIVE_DIVISOR = 5  # about a fifth of the rows stay active


class Decomposition(NamedTuple):
    block_size: int  # the variables in a block for SMO
    interior_point_size: int  # the variables in a block for the interior-point method
    is_one_block: bool  # whether each step stores the kernel matrix, and runs SMO on all of it
    active_rows: int  # the usual number of active rows, or 0 for no shrinking
    cache_entries: int  # 0 for no cache

    @property
    def shrinks(self) -> bool:
        return self.active_rows > 0

    @staticmethod
    def of(dual: Dual, max_entries: int) -> "Decomposition":
        """Choose sizes that hold at most ``max_entries`` of the kernel matrix at once, or else the least block."""
        tile_height, max_block_size = sizes().height, sizes().max_block_size
        n = len(dual.signs)
        gram = dual.gram
        # Selecting rows would move sharded ones between devices, and saves nothing in a product that takes them all.
        can_shrink = isinstance(gram, Tiled) and devices(gram.rows) == 1
        is_worth_caching = can_shrink and isinstance(gram, Tiled) and gram.is_costly and is_cpu()

        # Regression's block repeats the matrix for both variables of each row.
        stored_entries = dual.rows**2 + (n**2 if n > dual.rows else 0)
        can_store = stored_entries <= _STORED_FRACTION * max_entries
        is_one_block = n <= _MIN_BLOCK_SIZE or (can_store and (n <= max_block_size or is_worth_caching))

        block_entries = max(max_entries - is_one_block * stored_entries, 0) // _BLOCK_COPIES
        interior_point_size = min(max(math.isqrt(block_entries), _MIN_BLOCK_SIZE), _MAX_INTERIOR_POINT_SIZE)
        preferred_size = max(power_of_two(n // _BLOCKS_PER_PASS), _MIN_BLOCK_SIZE)
        block_size = min(preferred_size, max_block_size, interior_point_size)

        shrinks = can_shrink and not is_one_block and dual.rows > tile_height
        active_rows = math.ceil(dual.rows / (_ACTIVE_DIVISOR * tile_height)) * tile_height if shrinks else 0
        # Each step pays to clear the cache, so it has room for the active rows' own columns and no more.
        spare_entries = max(max_entries - _BLOCK_COPIES * block_size**2, 0)
        cache_entries = min(active_rows**2, spare_entries) if is_worth_caching else 0
        return Decomposition(block_size, interior_point_size, is_one_block, active_rows, cache_entries)
