"""The kernel matrix as an operator, which computes only the entries that are asked for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data import sparse
from .._data.sparse import Sparse
from .._jax.backend import dot, is_cpu
from .._jax.control import anywhere
from .._jax.module import Module, PyTree
from .._jax.sharding import devices
from .._jax.tracing import Traced
from .._linalg.tiles import Tiles, tiles_of
from ..kernels import Kernel, Linear, Precomputed, _Function

_STORED_WIDTH = 32  # columns of a stored matrix that a product reads at once


class Sizes(NamedTuple):
    height: int  # of a tile
    width: int
    block: int  # the variables in a working set


_ON_CPU = Sizes(height=2048, width=64, block=512)
_ON_ACCELERATOR = Sizes(height=32768, width=1024, block=1024)
_WIDER_TO_DIFFERENTIATE = 4  # times: a derivative's scans have a fixed cost for each tile


def sizes() -> Sizes:
    """A CPU wants pieces that stay in its cache; an accelerator, few and large ones."""
    return _ON_CPU if is_cpu() else _ON_ACCELERATOR


def _sharded_width(rows: int, shards: int) -> int:
    """The width of a tile that spans all the rows. Picking some would move them between devices."""
    height, width, _ = sizes()
    return min(max(height * width * shards // rows, _ON_CPU.width), width)


class Gram(Module):
    """A kernel matrix ``K``."""

    def diagonal(self) -> Array:
        raise NotImplementedError

    def block(self, index: Array) -> Array:
        """``K[index][:, index]``."""
        raise NotImplementedError

    def times(self, v: Array, wanted: Array) -> Array:
        """``K @ v``, at least in the wanted rows. It may skip the zeros of ``v``, and then has no derivative."""
        return self.between(v, wanted, v != 0)

    def between(self, v: Array, wanted: Array, used: Array) -> Array:
        """``times`` with derivatives, for a ``v`` that is zero outside ``used``."""
        raise NotImplementedError


def gram(kernel: Kernel, X: Any) -> Gram:
    if isinstance(kernel, Precomputed):
        return _Stored((X + X.T) / 2)
    if isinstance(kernel, _Function):  # what it closes over must be a leaf, to be differentiated or frozen
        row = jax.ShapeDtypeStruct(X.shape[1:], X.dtype)
        kernel = _Closed(Traced.of(kernel.function, row, row))
    if isinstance(kernel, Linear):
        return _Factored(X)
    kernel = kernel._for_data(X)
    return _Tiled(kernel, kernel._prepared(X))


class _Closed(Kernel):
    function: Traced

    def __call__(self, x: Array, z: Array) -> Array:
        return self.function(x, z)


class _Stored(Gram):
    matrix: Array

    def diagonal(self) -> Array:
        return jnp.diagonal(self.matrix)

    def block(self, index: Array) -> Array:
        return self.matrix[index][:, index]

    def times(self, v: Array, wanted: Array) -> Array:
        columns, count = tiles_of(v != 0, _STORED_WIDTH)

        def add(j: Array, total: Array) -> Array:
            return total + dot(_padded(v, columns[j]), _take(self.matrix, columns[j]))

        return lax.fori_loop(0, count, add, jnp.zeros_like(v))

    def between(self, v: Array, wanted: Array, used: Array) -> Array:
        return dot(self.matrix, v)


class _Factored(Gram):
    """``XXᵀ``, whose products go through ``w = Xᵀv``."""

    X: Any

    def diagonal(self) -> Array:
        squares = sparse.squared(self.X)
        return sparse.times(squares, jnp.ones(self.X.shape[1], self.X.dtype))

    def block(self, index: Array) -> Array:
        if not isinstance(self.X, Sparse):
            return dot(self.X[index], self.X[index].T)
        return jnp.where(jnp.eye(len(index), dtype=bool), self.diagonal()[index], self.X.inner_products(index))

    def between(self, v: Array, wanted: Array, used: Array) -> Array:
        return sparse.times(self.X, sparse.transposed_times(self.X, v))


class _Tiled(Gram):
    kernel: Kernel
    rows: PyTree  # as the kernel prepared them

    def diagonal(self) -> Array:
        return self.kernel._diagonal(self.rows)

    def block(self, index: Array) -> Array:
        rows = _take(self.rows, index)
        return self.kernel._matrix(rows, rows)

    def times(self, v: Array, wanted: Array) -> Array:
        (height, width, _), shards = sizes(), devices(self.rows)
        columns, column_tiles = tiles_of(v != 0, width if shards == 1 else _sharded_width(len(v), shards))

        def strip(left: PyTree, length: int) -> Array:
            def add(j: Array, sums: Array) -> Array:
                # Kahan's summation: with a large C the partial sums are far larger than their total.
                total, error = sums
                part = self.kernel._times(left, _take(self.rows, columns[j]), _padded(v, columns[j])) - error
                return jnp.stack([total + part, (total + part - total) - part])

            total, _ = lax.fori_loop(0, column_tiles, add, jnp.zeros((2, length), v.dtype))
            return total

        if shards > 1:
            return strip(self.rows, len(v))
        rows, row_tiles = tiles_of(wanted, height)

        def write(i: Array, product: Array) -> Array:
            return product.at[rows[i]].set(strip(_take(self.rows, rows[i]), rows.shape[1]), mode="drop")

        return lax.fori_loop(0, row_tiles, write, jnp.zeros_like(v))

    def between(self, v: Array, wanted: Array, used: Array) -> Array:
        return _expansion(self.kernel, self.rows, self.rows, v, wanted, used)


def scores(kernel: Kernel, X: Array, Z: Array, v: Array, wanted: Array, used: Array) -> Array:
    """`_expansion` for new rows ``X`` and training rows ``Z``."""
    X, Z = (a.astype(jnp.result_type(X, Z)) for a in (X, Z))
    kernel = kernel._for_data(Z)
    return _expansion(kernel, kernel._prepared(X), kernel._prepared(Z), v.astype(X.dtype), wanted, used)


def _expansion(kernel: Kernel, X: PyTree, Z: PyTree, v: Array, wanted: Array, used: Array) -> Array:
    """``k(X[wanted], Z[used]) @ v[used]``, for rows that the kernel has prepared, and zero in the other rows.

    Scans that skip the empty tiles can be differentiated in reverse, which loops of unknown length cannot.
    """
    if (shards := devices((X, Z))) > 1:
        return _sharded_expansion(kernel, X, Z, v, wanted, tiles_of(used, _sharded_width(len(wanted), shards)))
    height, width, _ = sizes()
    (rows, row_tiles), (columns, column_tiles) = (
        tiles_of(wanted, height // 2),
        tiles_of(used, _WIDER_TO_DIFFERENTIATE * width),
    )
    tiles, zeros = (_take(Z, columns), _padded(v, columns)), jnp.zeros((rows.shape[1], *v.shape[1:]), v.dtype)

    def strip(left: PyTree) -> Array:
        each = _first(column_tiles, lambda tile: kernel._times(left, *tile), tiles, zeros)
        return jnp.sum(each, axis=0)

    strips = _first(row_tiles, strip, _take(X, rows), zeros)
    return jnp.zeros((len(wanted), *v.shape[1:]), v.dtype).at[rows].set(strips, mode="drop")


def _sharded_expansion(kernel: Kernel, X: PyTree, Z: PyTree, v: Array, wanted: Array, tiles: Tiles) -> Array:
    """Each device keeps its rows of ``X``, and the rows of ``Z`` visit them a tile at a time."""
    (columns, count), zeros = tiles, jnp.zeros((len(wanted), *v.shape[1:]), v.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def part(needed: Array, tile: Array) -> Array:
        return lax.cond(anywhere(needed), lambda: kernel._times(X, _take(Z, tile), _padded(v, tile)), lambda: zeros)

    total, _ = lax.scan(lambda t, item: (t + part(*item), None), zeros, (jnp.arange(len(columns)) < count, columns))
    return jnp.where(wanted, total.T, 0).T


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


def _take(rows: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda a: jnp.take(a, index, axis=0, mode="clip"), rows)


def _padded(v: Array, index: Array) -> Array:
    return jnp.take(v, index, axis=0, mode="fill", fill_value=0)
