"""What the device is, how much it holds, and how JAX is set to use it."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

_CPU_BYTES = 16 * 2**30  # assumed, since a CPU reports no limit
_WORKING_COPIES = 4  # of a dense matrix, while it is factored


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def checks_outputs() -> bool:
    """Whether JAX raises an error for any NaN or inf that a compiled function returns."""
    return bool(jax.config.jax_debug_nans or jax.config.jax_debug_infs)


def fits_in_memory(entries: int, dtype: Any) -> bool:
    """Whether a dense matrix and its working copies fit on the device."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _CPU_BYTES)
    return _WORKING_COPIES * entries * np.dtype(dtype).itemsize <= limit


def contiguous(array: Array) -> Array:
    """The array, stored row by row. XLA would otherwise fuse a transpose into whatever reads it."""
    return lax.optimization_barrier(array.ravel()).reshape(array.shape)


def computed_once(flag: Array) -> Array:
    """A flag on which many outputs depend. XLA would otherwise compile a copy of its logic for each of them."""
    return lax.optimization_barrier(flag)
