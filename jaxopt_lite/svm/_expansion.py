"""The kernel expansion ``Σⱼ vⱼ·k(x, zⱼ)``, in tiles and with derivatives."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import take
from .._data.sparse import Sparse
from .._jax.control import batch_any
from .._jax.module import PyTree
from .._jax.sharding import devices
from .._linalg.tiles import Tiles, tiles_of
from ..kernels import RBF, Kernel
from ._sizes import sharded_width, sizes
from ._sparse_kernels import OnSparse

# Tiles here are twice as wide and half as tall as the solver's: a derivative has a fixed cost for each tile of columns.
_WIDENING = 2


def prepared(kernel: Kernel, X: Any, Z: Any) -> tuple[Kernel, PyTree, PyTree]:
    """Return the kernel's quickest form between rows ``X`` and training rows ``Z``, and both prepared for that form."""
    if isinstance(X, Sparse):
        form: Kernel = OnSparse.of(cast(RBF, kernel), X, Z)
    else:
        Z = Z.dense() if isinstance(Z, Sparse) else Z
        X, Z = (a.astype(jnp.result_type(X, Z)) for a in (X, Z))
        form = kernel._for_data(Z)
    return form, form._prepared(X), form._prepared(Z)


def matrix(kernel: Kernel, X: Any, Z: Any) -> Array:
    """Return the matrix ``k(X, Z)``."""
    form, left, right = prepared(kernel, X, Z)
    return form._matrix(left, right)


def scores(kernel: Kernel, X: Any, Z: Any, v: Array, wanted: Array, used: Array) -> Array:
    """Return the `expansion` for new rows ``X`` and training rows ``Z``."""
    return expansion(*prepared(kernel, X, Z), v.astype(jnp.result_type(X.dtype, Z.dtype)), wanted, used)


def expansion(kernel: Kernel, X: PyTree, Z: PyTree, v: Array, wanted: Array, used: Array) -> Array:
    """Return ``k(X[wanted], Z[used]) @ v[used]``, for rows that the kernel has prepared, and zero in the other rows.

    Scans that skip the empty tiles can be differentiated in reverse, which loops of unknown length cannot.
    """
    shards = devices((X, Z))
    if shards > 1:
        return _sharded_expansion(kernel, X, Z, v, wanted, tiles_of(used, sharded_width(len(wanted), shards)))
    height, width, *_ = sizes()
    rows = tiles_of(wanted, height // _WIDENING)
    columns = tiles_of(used, width * _WIDENING)
    column_tiles = take(Z, columns.places), _take_or_zero(v, columns.places)
    zeros = jnp.zeros(rows.places.shape[1], v.dtype)

    def strip(left: PyTree) -> Array:
        products = _map_first(columns.used, lambda tile: kernel._times(left, *tile), column_tiles, zeros)
        return jnp.sum(products, axis=0)

    strips = _map_first(rows.used, strip, take(X, rows.places), zeros)
    return jnp.zeros(len(wanted), v.dtype).at[rows.places].add(strips, mode="drop")


def _sharded_expansion(kernel: Kernel, X: PyTree, Z: PyTree, v: Array, wanted: Array, tiles: Tiles) -> Array:
    """Compute `expansion` with each device keeping its rows of ``X``, and receiving ``Z`` a tile at a time."""
    columns, count = tiles
    zeros = jnp.zeros(len(wanted), v.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def part(needed: Array, tile: Array) -> Array:
        def product() -> Array:
            return kernel._times(X, kernel._tile(Z, tile), _take_or_zero(v, tile))

        return lax.cond(batch_any(needed), product, lambda: zeros)

    is_needed = jnp.arange(len(columns)) < count
    total, _ = lax.scan(lambda total, item: (total + part(*item), None), zeros, (is_needed, columns))
    return jnp.where(wanted, total, 0)


def _map_first(count: Any, function: Callable[[PyTree], Array], items: PyTree, zeros: Array) -> Array:
    """Map over the first ``count`` items, and give zeros for the rest. A derivative stores no intermediate values."""
    length = len(jax.tree.leaves(items)[0])
    if length == 1:
        return function(jax.tree.map(lambda a: a[0], items))[None]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def apply(pair: tuple[Array, PyTree]) -> Array:
        needed, item = pair
        return lax.cond(batch_any(needed), function, lambda _: zeros, item)

    return lax.map(apply, (jnp.arange(length) < count, items))


def _take_or_zero(v: Array, index: Array) -> Array:
    return jnp.take(v, index, axis=0, mode="fill", fill_value=0)
