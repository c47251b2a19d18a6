"""What the device is, and how much it holds."""

from typing import Any

import jax
import numpy as np

_CPU_BYTES = 16 * 2**30  # assumed, since a CPU reports no limit
_WORKING_COPIES = 4  # of a dense matrix, while it is factored


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def fits_in_memory(entries: int, dtype: Any) -> bool:
    """Whether a dense matrix and its working copies fit on the device."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _CPU_BYTES)
    return _WORKING_COPIES * entries * np.dtype(dtype).itemsize <= limit
