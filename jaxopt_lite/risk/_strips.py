"""Sums over the rows of dense data, in strips that stay in a CPU's cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._jax.module import PyTree
from .._jax.platform import is_cpu
from .._jax.sharding import devices

_CPU_STRIP = 2**18  # entries
_ACCELERATOR_STRIP = 2**26
_MIN_ROWS = 256


def sum_over_rows(
    summed: Callable[[Array, Array], PyTree], data: Array, axis: int, factors: Array, width: int
) -> PyTree:
    """Compute ``summed(data, factors)`` in strips. It must be a sum over the rows to which a zero factor adds nothing.

    The rows lie along ``axis`` of the data, and along the last axis of the factors. ``width`` is the number of
    intermediate values that ``summed`` makes for each row.
    """
    rows = data.shape[axis]
    entries = _CPU_STRIP if is_cpu() else _ACCELERATOR_STRIP
    count = -(-rows // max(entries // width, _MIN_ROWS))
    if count == 1 or devices(data) > 1:
        return summed(data, factors)
    size = -(-rows // count)

    def add(i: Array, total: PyTree) -> PyTree:
        start = jnp.minimum(i * size, rows - size)  # so the last strip may overlap the one before
        strip = lax.dynamic_slice_in_dim(data, start, size, axis)
        strip_factors = lax.dynamic_slice_in_dim(factors, start, size, -1)
        is_new = start + jnp.arange(size) >= i * size
        return jax.tree.map(jnp.add, total, summed(strip, strip_factors * is_new))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(summed, data, factors))
    return lax.fori_loop(0, count, add, zeros)
