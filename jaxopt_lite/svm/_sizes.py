"""The sizes of the pieces that a fit works in."""

from typing import Any, NamedTuple

from .._data import checks
from .._jax.backend import is_cpu
from .._jax.tracing import known_value

LOCKSTEP_VARIABLES = 64  # on larger problems, a CPU is quicker to take the members of a vmap in turn

_DEFAULT_MEGABYTES = 200
_LARGEST_BLOCK = 2000  # whose factorisation takes under a tenth of a second
_SMALLEST_BLOCK = 64
_BLOCK_COPIES = 4  # that the interior-point method holds at once


class Sizes(NamedTuple):
    height: int  # of a tile of the kernel matrix
    width: int
    block: int  # the most variables in a working set


_ON_CPU = Sizes(height=2048, width=128, block=1024)
_ON_ACCELERATOR = Sizes(height=32768, width=1024, block=1024)


def sizes() -> Sizes:
    """A CPU wants pieces that stay in its cache; an accelerator, few and large ones."""
    return _ON_CPU if is_cpu() else _ON_ACCELERATOR


def sharded_width(rows: int, shards: int) -> int:
    """The width of a tile that spans all the rows. Picking some would move them between devices."""
    height, width, _ = sizes()
    return min(max(height * width * shards // rows, _ON_CPU.width), width)


class Memory(NamedTuple):
    """What ``cache_mb`` allows. A step uses the cache or a large block, never both."""

    entries: int  # of the kernel matrix

    @staticmethod
    def of(cache_mb: float | None, dtype: Any) -> "Memory":
        megabytes = _DEFAULT_MEGABYTES if cache_mb is None else known_value(checks.positive("cache_mb", cache_mb))
        if megabytes is None:
            raise ValueError(
                "cache_mb sets the size of arrays, so it must be concrete. Make it a static argument of jit."
            )
        return Memory(int(megabytes * 1e6 / dtype.itemsize))

    @property
    def large_block(self) -> int:
        """The side of the largest block that there is room to factor."""
        return min(_LARGEST_BLOCK, max(int((self.entries / _BLOCK_COPIES) ** 0.5), _SMALLEST_BLOCK))
