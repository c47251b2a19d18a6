"""The kernel expansion ``Σⱼ vⱼ·k(x, zⱼ)``, in tiles and with derivatives."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import take
from .._data.sparse import Sparse
from .._jax.control import anywhere
from .._jax.module import PyTree
from .._jax.sharding import devices
from .._linalg.tiles import Tiles, tiles_of
from ..kernels import RBF, Kernel
from ._sizes import sharded_width, sizes
from ._sparse_kernels import OnSparse

_SQUARER = 2  # times as wide, and as short, as the solver's tiles: a derivative's scans have a fixed cost a column tile


def prepared(kernel: Kernel, X: Any, Z: Any) -> tuple[Kernel, PyTree, PyTree]:
    """The kernel in its quickest form between rows ``X`` and training rows ``Z``, and both as that form takes them."""
    if isinstance(X, Sparse):
        form: Kernel = OnSparse.of(cast(RBF, kernel), X, Z)
    else:
        Z = Z.dense() if isinstance(Z, Sparse) else Z
        X, Z = (a.astype(jnp.result_type(X, Z)) for a in (X, Z))
        form = kernel._for_data(Z)
    return form, form._prepared(X), form._prepared(Z)


def matrix(kernel: Kernel, X: Any, Z: Any) -> Array:
    """``k(X, Z)``."""
    form, left, right = prepared(kernel, X, Z)
    return form._matrix(left, right)


def scores(kernel: Kernel, X: Any, Z: Any, v: Array, wanted: Array, used: Array) -> Array:
    """`expansion` for new rows ``X`` and training rows ``Z``."""
    return expansion(*prepared(kernel, X, Z), v.astype(jnp.result_type(X.dtype, Z.dtype)), wanted, used)


def expansion(kernel: Kernel, X: PyTree, Z: PyTree, v: Array, wanted: Array, used: Array) -> Array:
    """``k(X[wanted], Z[used]) @ v[used]``, for rows that the kernel has prepared, and zero in the other rows.

    Scans that skip the empty tiles can be differentiated in reverse, which loops of unknown length cannot.
    """
    if (shards := devices((X, Z))) > 1:
        return _sharded_expansion(kernel, X, Z, v, wanted, tiles_of(used, sharded_width(len(wanted), shards)))
    height, width, *_ = sizes()
    rows, columns = tiles_of(wanted, height // _SQUARER), tiles_of(used, width * _SQUARER)
    tiles, zeros = (take(Z, columns.places), _padded(v, columns.places)), jnp.zeros(rows.places.shape[1], v.dtype)

    def strip(left: PyTree) -> Array:
        each = _first(columns.used, lambda tile: kernel._times(left, *tile), tiles, zeros)
        return jnp.sum(each, axis=0)

    strips = _first(rows.used, strip, take(X, rows.places), zeros)
    return jnp.zeros(len(wanted), v.dtype).at[rows.places].add(strips, mode="drop")


def _sharded_expansion(kernel: Kernel, X: PyTree, Z: PyTree, v: Array, wanted: Array, tiles: Tiles) -> Array:
    """Each device keeps its rows of ``X``, and the rows of ``Z`` visit them a tile at a time."""
    (columns, count), zeros = tiles, jnp.zeros(len(wanted), v.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def part(needed: Array, tile: Array) -> Array:
        def product() -> Array:
            return kernel._times(X, kernel._tile(Z, tile), _padded(v, tile))

        return lax.cond(anywhere(needed), product, lambda: zeros)

    total, _ = lax.scan(lambda t, item: (t + part(*item), None), zeros, (jnp.arange(len(columns)) < count, columns))
    return jnp.where(wanted, total, 0)


def _first(count: Any, function: Callable[[PyTree], Array], items: PyTree, zeros: Array) -> Array:
    """``lax.map`` over the first ``count`` items, and zeros for the rest. A derivative stores nothing of them."""
    length = len(jax.tree.leaves(items)[0])
    if length == 1:
        return function(jax.tree.map(lambda a: a[0], items))[None]

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(pair: tuple[Array, PyTree]) -> Array:
        needed, item = pair
        return lax.cond(anywhere(needed), function, lambda _: zeros, item)

    return lax.map(one, (jnp.arange(length) < count, items))


def _padded(v: Array, index: Array) -> Array:
    return jnp.take(v, index, axis=0, mode="fill", fill_value=0)
