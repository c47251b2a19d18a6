"""A sparse matrix as a pytree, with the few products that the models need."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from .._jax.backend import dot
from .._jax.module import Module, updated
from .arrays import by_row, gather, scatter_add
from .padding import power_of_two, rounded_up

_PIECE = 8  # entries, so that a piece fills a vector register
_COLUMNS_AT_ONCE = 1024


class Pieces(NamedTuple):
    """Runs of entries, all of one length and each within one row. A row's last piece is padded with zeros."""

    rows: Array  # of each piece
    columns: Array  # of each entry
    values: Array

    def add_product(self, total: Array, w: Array) -> Array:
        """``total + A @ w``, where ``A`` has just these entries."""
        return scatter_add(total, self.rows, jnp.sum(by_row(self.values, gather(w, self.columns)), axis=1))

    def add_transposed_product(self, total: Array, v: Array) -> Array:
        """``total + A.T @ v``."""
        return scatter_add(total, self.columns, jnp.einsum("ij,i...->ij...", self.values, gather(v, self.rows)))


class Sparse(Module):
    """Compressed rows. Empty pieces are added at the end, so that matrices of one shape seldom compile anew."""

    pieces: Pieces
    starts: Array  # each row's first piece
    counts: Array  # and how many it has
    width: int
    most_pieces: int  # no row has more

    ndim = 2

    @staticmethod
    def of(matrix: Any) -> "Sparse":
        csr = scipy.sparse.csr_array(matrix, copy=not matrix.has_canonical_format)
        csr.sum_duplicates()
        lengths = np.diff(csr.indptr)
        counts = (-(-lengths // _PIECE)).astype(np.int32)
        starts, size = np.cumsum(counts, dtype=np.int32) - counts, rounded_up(int(counts.sum()))
        rows = np.full(size, len(counts) - 1, np.int32)
        rows[: counts.sum()] = np.repeat(np.arange(len(counts)), counts)
        columns, values = np.zeros((size, _PIECE), np.int32), np.zeros((size, _PIECE), csr.dtype)
        places = np.arange(csr.nnz) + np.repeat(_PIECE * starts.astype(int) - csr.indptr[:-1], lengths)
        columns.ravel()[places], values.ravel()[places] = csr.indices, csr.data
        fields: Any = Pieces._make([rows, columns, values]), starts, counts
        return Sparse(*fields, width=csr.shape[1], most_pieces=power_of_two(int(counts.max(initial=1))))  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> Any:
        return self.pieces.values.dtype

    def with_values(self, values: Array) -> "Sparse":
        return updated(self, pieces=self.pieces._replace(values=values))

    def inner_products(self, index: Array) -> Array:
        """``X[index] @ X[index].T`` off the diagonal, from dense slabs of the columns that those rows share."""
        counts = self.counts[index]
        room = min(len(index) * self.most_pieces, 2 * len(self.pieces.rows))  # a row appears at most twice
        row = jnp.repeat(jnp.arange(len(index)), counts, total_repeat_length=room)
        piece = (self.starts[index] - jnp.cumsum(counts) + counts)[row] + jnp.arange(room)
        values = by_row(jnp.arange(room) < jnp.sum(counts), self.pieces.values.at[piece].get(mode="clip"))
        column = jnp.where(values != 0, self.pieces.columns[piece], self.width)
        shared = jnp.zeros(self.width + 1, jnp.int32).at[column].add(column < self.width) > 1
        slab, place = jnp.divmod(jnp.where(shared, jnp.cumsum(shared) - 1, -1)[column], _COLUMNS_AT_ONCE)
        zeros = jnp.zeros((len(index), min(_COLUMNS_AT_ONCE, self.width)), self.dtype)

        def add(i: Array, total: Array) -> Array:
            dense = zeros.at[row[:, None], jnp.where(slab == i, place, _COLUMNS_AT_ONCE)].set(values, mode="drop")
            return total + dot(dense, dense.T)

        return lax.fori_loop(0, jnp.max(slab) + 1, add, jnp.zeros((len(index), len(index)), self.dtype))


def as_pytree(X: Any) -> Any:
    """A SciPy sparse matrix as a `Sparse`, and a dense one as it is."""
    return Sparse.of(X) if scipy.sparse.issparse(X) else X


def squared(X: Any) -> Any:
    """``X * X``, entry by entry."""
    return X.with_values(X.pieces.values**2) if isinstance(X, Sparse) else X**2


def scaled(X: Any, factors: Array) -> Any:
    """``X * factors``, with a factor for each column."""
    return X.with_values(X.pieces.values * factors[X.pieces.columns]) if isinstance(X, Sparse) else X * factors


def mirrored(X: Any) -> Any:
    """The rows of ``X``, then those of ``−X``."""
    if not isinstance(X, Sparse):
        return jnp.concatenate([X, -X])
    rows, columns, values = X.pieces
    below = updated(X, pieces=Pieces(rows + len(X), columns, -values), starts=X.starts + len(rows))
    return jax.tree.map(lambda top, bottom: jnp.concatenate([top, bottom]), X, below)


def rows_times(X: Any, index: Array, w: Array) -> Array:
    """``X[index] @ w``."""
    if not isinstance(X, Sparse):
        return dot(X[index], w)
    offsets = jnp.arange(X.most_pieces)
    pieces = jax.tree.map(lambda a: a.at[X.starts[index, None] + offsets].get(mode="clip"), X.pieces)
    values = by_row(offsets < X.counts[index, None], pieces.values)
    return jnp.einsum("ijk,ijk...->i...", values, w[pieces.columns], precision="highest")


def times(X: Array | Sparse, w: Array) -> Array:
    """``X @ w``."""
    if not isinstance(X, Sparse):
        return dot(X, w)
    return X.pieces.add_product(jnp.zeros((len(X), *w.shape[1:]), jnp.result_type(X.dtype, w)), w)


def transposed_times(X: Array | Sparse, v: Array) -> Array:
    """``X.T @ v``."""
    if not isinstance(X, Sparse):
        return dot(v.T, X).T
    return X.pieces.add_transposed_product(jnp.zeros((X.width, *v.shape[1:]), jnp.result_type(X.dtype, v)), v)
