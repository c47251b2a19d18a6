"""How the working-set method divides a problem, given its shape and the memory that it may use."""

import math
from typing import NamedTuple

from .._data.padding import power_of_two
from .._jax.platform import is_cpu
from .._jax.sharding import devices
from ._dual import Dual
from ._gram import Tiled
from ._sizes import sizes

_LARGEST_BLOCK = 2000  # whose factorisation takes under a tenth of a second
_SMALLEST_BLOCK = 128
_BLOCK_COPIES = 5  # that its solver holds at once, at most
_STORED_SHARE = 0.75  # of the memory, that a whole matrix may take. The rest is for the interior-point method
_BLOCKS_A_SWEEP = 16  # a block holds about one variable in so many
_ACTIVE_SHARE = 5  # and a step works on about one row in so many


class Plan(NamedTuple):
    block: int  # the variables in a block for pair steps
    large_block: int  # and for an interior-point solve
    is_one_block: bool  # whether each step stores the kernel matrix, and takes pair steps on all of it
    active: int  # the usual number of rows in a step, or 0 if none are set aside
    cache: int  # its entries, or 0 for no cache

    @staticmethod
    def of(dual: Dual, entries: int) -> "Plan":
        height, _, largest, _ = sizes()
        n, gram = len(dual.signs), dual.gram
        # Picking rows would move sharded ones between devices, and saves nothing in a product that takes them all.
        picks_rows = isinstance(gram, Tiled) and devices(gram.rows) == 1
        is_costly = picks_rows and isinstance(gram, Tiled) and gram.is_costly and is_cpu()

        # Regression's block repeats the matrix for both variables of each row.
        stored = dual.rows**2 + (n**2 if n > dual.rows else 0)
        is_one_block = n <= _SMALLEST_BLOCK or ((n <= largest or is_costly) and stored <= _STORED_SHARE * entries)
        room = max(entries - is_one_block * stored, 0) // _BLOCK_COPIES
        large_block = min(max(math.isqrt(room), _SMALLEST_BLOCK), _LARGEST_BLOCK)
        block = min(max(power_of_two(n // _BLOCKS_A_SWEEP), _SMALLEST_BLOCK), largest, large_block)
        shrinks = picks_rows and not is_one_block and dual.rows > height
        active = -(-dual.rows // _ACTIVE_SHARE // height) * height if shrinks else 0
        # Each step pays to clear its cache, so that has room for the columns of the usual rows and no more.
        cache = max(min(active**2, entries - _BLOCK_COPIES * block**2), 0) if is_costly else 0
        return Plan(block, large_block, is_one_block, active, cache)
