"""The sizes of tiles, blocks and the cache on each platform."""

from typing import Any, NamedTuple

from .._data import checks
from .._jax.platform import is_cpu
from .._jax.tracing import known_value

MAX_LOCKSTEP_VARIABLES = 64  # on larger problems, a CPU is quicker to take the members of a vmap in turn

_DEFAULT_MEGABYTES = 200


class Sizes(NamedTuple):
    height: int  # the rows in a tile of the kernel matrix
    width: int  # its columns, in float32
    max_block_size: int  # the most variables in a working set
    iterations_per_check: int  # SMO iterations between convergence checks, at each of which a GPU waits for the host


_ON_CPU = Sizes(height=2048, width=128, max_block_size=1024, iterations_per_check=1)
_ON_ACCELERATOR = Sizes(height=32768, width=1024, max_block_size=1024, iterations_per_check=128)


def sizes() -> Sizes:
    """Return this platform's sizes. A CPU needs tiles that stay in its cache, and an accelerator few large ones."""
    return _ON_CPU if is_cpu() else _ON_ACCELERATOR


def tile_width(dtype: Any) -> int:
    """Halve the width in float64, which reaches full speed on fewer columns. A narrower tile has less padding."""
    return sizes().width * 4 // dtype.itemsize


def sharded_width(rows: int, shards: int) -> int:
    """Return the width of a tile that spans all the rows. Selecting some would move them between devices."""
    height, width, *_ = sizes()
    return min(max(height * width * shards // rows, _ON_CPU.width), width)


def cache_entries(cache_mb: float | None, dtype: Any) -> int:
    """Return how many entries of the kernel matrix a fit may hold."""
    megabytes = _DEFAULT_MEGABYTES if cache_mb is None else known_value(checks.positive("cache_mb", cache_mb))
    if megabytes is None:
        raise ValueError("cache_mb sets the size of arrays, so it must be concrete. Make it a static argument of jit.")
    return int(megabytes * 1e6 / dtype.itemsize)
