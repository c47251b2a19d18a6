"""The kernel matrix as an operator, which computes only the entries that are asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data import sparse
from .._data.arrays import gather, take
from .._data.sparse import Sparse
from .._jax.backend import dot
from .._jax.module import Module, PyTree, is_array
from .._jax.platform import is_cpu
from .._jax.sharding import devices
from .._jax.tracing import Traced
from .._linalg.tiles import Tiles, coarse_argsort, tiled, tiles_for, tiles_of
from ..kernels import Kernel, Linear, Precomputed, _Function
from ._expansion import expansion, prepared
from ._sizes import sharded_width, sizes, tile_width
from ._sparse_kernels import OnSparse

_ROWS_PER_PASS = 8  # a CPU adds this many rows of a stored matrix in one pass
_STRIP_HEIGHT = 256
_COSTLY_FEATURES = 128  # with more features, a kernel entry costs more to compute twice than to store


class Nonzeros(NamedTuple):
    """A sparse vector of fixed shape. Its first ``used`` values are the non-zeros, and the later ones are zero."""

    indices: Array
    values: Array
    used: Array

    @staticmethod
    def of(v: Array, indices: Array | None = None) -> "Nonzeros":
        """Collect the non-zeros of ``v``, whose entries have these indices. None means 0, 1, 2 and so on."""
        order = coarse_argsort(v == 0)
        index = order if indices is None else gather(indices, order)
        return Nonzeros(index, gather(v, order), jnp.sum(v != 0, dtype=jnp.int32))

    def in_tiles(self, width: int) -> "Nonzeros":
        """Reshape to one tile in each row. ``used`` then counts tiles."""
        index = tiled(self.indices, width, 0)
        values = tiled(self.values, width, 0)
        return Nonzeros(index, values, tiles_for(self.used, index.shape[1]))

    def sum(self, product: Callable[[Array, Array], Array], width: int, length: int) -> Array:
        """Return ``Σ product(index, values)`` over the tiles.

        This is Kahan's summation: with a large C the partial sums are far larger than their total.
        """
        index, values, count = self.in_tiles(width)

        def add(j: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            total, error = sums
            part = product(gather(index, j), gather(values, j)) - error
            return total + part, (total + part - total) - part

        zeros = jnp.zeros(length, values.dtype)
        total, _ = lax.fori_loop(0, count, add, (zeros, zeros))
        return total

    def times_rows(self, matrix: Array, offset: Any = 0) -> Array:
        """Return ``Σ value·matrix[offset + index]``."""
        if not is_cpu() or devices(matrix) > 1:
            return self.sum(lambda i, v: dot(v, take(matrix, offset + i)), sizes().width, matrix.shape[1])

        def by_slices(index: Array, values: Array) -> Any:
            """Slice each row, since a gather would copy them all first."""
            rows = (lax.dynamic_index_in_dim(matrix, i, 0, False, allow_negative_indices=False) for i in offset + index)
            return sum(value * row for value, row in zip(values, rows, strict=True))

        return self.sum(by_slices, _ROWS_PER_PASS, matrix.shape[1])


class Gram(Module):
    """A kernel matrix ``K``."""

    def diagonal(self) -> Array:
        raise NotImplementedError

    def block(self, index: Array | None) -> Array:
        """Return ``K[index][:, index]``. None means the whole matrix."""
        raise NotImplementedError

    def times(self, v: Nonzeros, rows: Tiles | None = None) -> Array:
        """Return ``K @ v``, at least in these rows; None means all. It has no derivative."""
        raise NotImplementedError

    def differentiable_times(self, v: Array, wanted: Array, used: Array) -> Array:
        """Return a differentiable ``K @ v``, at least in the wanted rows, for a ``v`` that is zero outside ``used``."""
        raise NotImplementedError

    def stored(self) -> "Stored":
        return Stored.of(self.block(None))

    def in_tiles(self, wanted: Array) -> Tiles | None:
        """Convert a mask of rows to the form that `times` takes."""
        return None


def gram(kernel: Kernel, X: Any) -> Gram:
    if isinstance(kernel, Precomputed):
        return Stored.of((X + X.T) / 2)
    if isinstance(kernel, _Function):  # what it closes over must be a leaf, to be differentiated or frozen
        row = jax.ShapeDtypeStruct(X.shape[1:], X.dtype)
        kernel = _TracedFunction(Traced.of(kernel.function, row, row))
    if isinstance(kernel, Linear):
        return _Factored(X)
    kernel, rows, _ = prepared(kernel, X, X)
    return Tiled(kernel, rows, is_costly(X))


def is_costly(X: Any) -> bool:
    """Return whether kernel entries on these rows are worth caching: the rows are sparse, or have many features."""
    return not is_array(X) or X.shape[1] > _COSTLY_FEATURES


class _TracedFunction(Kernel):
    """A kernel function whose closed-over arrays are leaves of the pytree."""

    function: Traced

    def __call__(self, x: Array, z: Array) -> Array:
        return self.function(x, z)


class Stored(Gram):
    matrix: Array
    diagonal_entries: Array

    @staticmethod
    def of(matrix: Array) -> "Stored":
        return Stored(matrix, jnp.diagonal(matrix))

    def diagonal(self) -> Array:
        return self.diagonal_entries

    def block(self, index: Array | None) -> Array:
        return self.matrix if index is None else gather(self.matrix, (index[:, None], index))

    def times(self, v: Nonzeros, rows: Tiles | None = None) -> Array:
        return v.times_rows(self.matrix)

    def differentiable_times(self, v: Array, wanted: Array, used: Array) -> Array:
        return dot(self.matrix, v)


class _Factored(Gram):
    """``XXᵀ``, whose products go through ``w = Xᵀv``."""

    X: Any

    def diagonal(self) -> Array:
        return sparse.squared_norms(self.X)

    def block(self, index: Array | None) -> Array:
        if isinstance(self.X, Sparse):
            index = jnp.arange(len(self.X), dtype=jnp.int32) if index is None else index
            return OnSparse.of(Linear(), self.X, self.X)._matrix(index, index)
        rows = self.X if index is None else take(self.X, index)
        return dot(rows, rows.T)

    def times(self, v: Nonzeros, rows: Tiles | None = None) -> Array:
        return self._times(jnp.zeros(len(self.X), v.values.dtype).at[v.indices].add(v.values))

    def differentiable_times(self, v: Array, wanted: Array, used: Array) -> Array:
        return self._times(v)

    def _times(self, v: Array) -> Array:
        return sparse.times(self.X, sparse.transposed_times(self.X, v))


class Tiled(Gram):
    """A kernel matrix whose entries are computed on demand, a tile at a time."""

    kernel: Kernel
    rows: PyTree  # as the kernel prepared them
    is_costly: bool

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def tile(self, index: Array | None) -> PyTree:
        return self.rows if index is None else self.kernel._tile(self.rows, index)

    def diagonal(self) -> Array:
        return self.kernel._diagonal(self.rows)

    def block(self, index: Array | None) -> Array:
        rows = self.tile(index)
        return self.kernel._matrix(rows, rows)

    def times(self, v: Nonzeros, rows: Tiles | None = None) -> Array:
        n = len(self)
        height = sizes().height
        shards = devices(self.rows)
        width = sharded_width(n, shards) if shards > 1 else tile_width(v.values.dtype)

        def strip(index: Array | None) -> Array:
            left = self.tile(index)
            length = n if index is None else len(index)
            return v.sum(lambda columns, values: self.kernel._times(left, self.tile(columns), values), width, length)

        if shards > 1 or n <= height:
            return strip(None)
        row_tiles, count = rows or Tiles(tiled(jnp.arange(n), height, n), -(-n // height))

        def write(i: Array, product: Array) -> Array:
            return product.at[row_tiles[i]].set(strip(row_tiles[i]), mode="drop", wrap_negative_indices=False)

        return lax.fori_loop(0, count, write, jnp.zeros(n, v.values.dtype))

    def differentiable_times(self, v: Array, wanted: Array, used: Array) -> Array:
        return expansion(self.kernel, self.rows, self.rows, v, wanted, used)

    def stored(self) -> Stored:
        """Compute a large matrix in strips, so that it is never held twice. The last strip leaves rows of padding."""
        if len(self) <= sizes().max_block_size:
            return super().stored()
        strips = tiled(jnp.arange(len(self), dtype=jnp.int32), _STRIP_HEIGHT, 0)
        matrix = lax.map(lambda index: self.kernel._matrix(self.tile(index), self.rows), strips)
        return Stored(matrix.reshape(-1, len(self)), self.diagonal())

    def in_tiles(self, wanted: Array) -> Tiles | None:
        return tiles_of(wanted, sizes().height)
