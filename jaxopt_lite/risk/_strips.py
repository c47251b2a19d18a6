"""Sums over the rows of dense data, in strips that stay in a CPU's cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._jax.module import PyTree
from .._jax.platform import is_cpu
from .._jax.sharding import devices

_CPU_STRIP, _ACCELERATOR_STRIP = 2**18, 2**26  # entries
_FEWEST_ROWS = 256


def over_rows(summed: Callable[[Array, Array], PyTree], data: Array, axis: int, factors: Array, width: int) -> PyTree:
    """``summed(data, factors)``, a sum over the rows to which a zero factor adds nothing.

    The rows lie along this axis of the data, and along the last of the factors. It makes ``width`` numbers of each.
    """
    rows, room = data.shape[axis], _CPU_STRIP if is_cpu() else _ACCELERATOR_STRIP
    count = -(-rows // max(room // width, _FEWEST_ROWS))
    if count == 1 or devices(data) > 1:
        return summed(data, factors)
    size = -(-rows // count)

    def add(i: Array, total: PyTree) -> PyTree:
        start = jnp.minimum(i * size, rows - size)
        part, own = (lax.dynamic_slice_in_dim(array, start, size, k) for array, k in [(data, axis), (factors, -1)])
        return jax.tree.map(jnp.add, total, summed(part, own * (start + jnp.arange(size) >= i * size)))

    return lax.fori_loop(0, count, add, jax.tree.map(jnp.zeros_like, jax.eval_shape(summed, data, factors)))
