"""A sparse matrix as a pytree, with the few products that the models need."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from .._jax.backend import dot
from .._jax.module import Module, updated
from .arrays import by_row, gather, scatter_add, take
from .padding import power_of_two, rounded_up

_PIECE = 8  # the entries in a piece, which fill a vector register


class Pieces(NamedTuple):
    """Runs of entries, all of one length and each within one row. A row's last piece is padded with zeros."""

    rows: Array  # each piece's row
    columns: Array  # each entry's column
    values: Array

    def add_product(self, total: Array, w: Array) -> Array:
        """Return ``total + A @ w``, where ``A`` has just these entries."""
        terms = jnp.unstack(by_row(self.values, gather(w, self.columns)), axis=1)
        return scatter_add(total, self.rows, functools.reduce(jnp.add, terms))  # XLA fuses this, but not a sum

    def add_transposed_product(self, total: Array, v: Array) -> Array:
        """Return ``total + A.T @ v``."""
        return scatter_add(total, self.columns, jnp.einsum("ij,i...->ij...", self.values, gather(v, self.rows)))


class Sparse(Module):
    """Compressed rows. Empty pieces are added at the end, so that matrices of one shape seldom compile anew."""

    pieces: Pieces
    starts: Array  # each row's first piece
    counts: Array  # each row's number of pieces
    width: int
    most_pieces: int  # an upper bound on the counts

    ndim = 2

    @staticmethod
    def of(matrix: Any, rounded: Callable[[int], int] = rounded_up) -> "Sparse":
        csr = scipy.sparse.csr_array(matrix, copy=not matrix.has_canonical_format)
        csr.sum_duplicates()
        lengths = np.diff(csr.indptr)
        counts = (-(-lengths // _PIECE)).astype(np.int32)
        starts = np.cumsum(counts, dtype=np.int32) - counts
        size = rounded(int(counts.sum()))
        rows = np.full(size, len(counts) - 1, np.int32)
        rows[: counts.sum()] = np.repeat(np.arange(len(counts)), counts)
        padding_before = _PIECE * starts.astype(int) - csr.indptr[:-1]
        positions = np.arange(csr.nnz) + np.repeat(padding_before, lengths)
        columns = np.zeros((size, _PIECE), np.int32)
        columns.ravel()[positions] = csr.indices
        values = np.zeros((size, _PIECE), csr.dtype)
        values.ravel()[positions] = csr.data
        most_pieces = power_of_two(int(counts.max(initial=1)))
        fields: Any = Pieces._make([rows, columns, values]), starts, counts
        return Sparse(*fields, width=csr.shape[1], most_pieces=most_pieces)  # type: ignore[misc]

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

    def padded_rows(self, index: Array) -> Pieces:
        """Return these rows, each padded with zeros to `most_pieces` pieces."""
        offsets = jnp.arange(self.most_pieces)
        pieces = take(self.pieces, take(self.starts, index)[:, None] + offsets)
        is_given = offsets < take(self.counts, index)[:, None]
        return pieces._replace(values=jnp.where(is_given[..., None], pieces.values, 0))

    def dense(self) -> Array:
        rows, columns, values = self.pieces
        return jnp.zeros(self.shape, self.dtype).at[rows[:, None], columns].add(values)


def as_pytree(X: Any) -> Any:
    """Convert a SciPy sparse matrix to a `Sparse`, and leave a dense one as it is."""
    return Sparse.of(X) if scipy.sparse.issparse(X) else X


def squared(X: Any) -> Any:
    """Return ``X * X``, entry by entry."""
    return X.with_values(X.pieces.values**2) if isinstance(X, Sparse) else X**2


def squared_norms(X: Any) -> Array:
    """Return the squared norm of each row."""
    return times(squared(X), jnp.ones(X.shape[1], X.dtype))


def scaled(X: Any, factors: Array) -> Any:
    """Return ``X * factors``, with a factor for each column."""
    return X.with_values(X.pieces.values * factors[X.pieces.columns]) if isinstance(X, Sparse) else X * factors


def stack_with_negative(X: Any) -> Any:
    """Stack ``X`` on top of ``−X``."""
    if not isinstance(X, Sparse):
        return jnp.concatenate([X, -X])
    rows, columns, values = X.pieces
    below = updated(X, pieces=Pieces(rows + len(X), columns, -values), starts=X.starts + len(rows))
    return jax.tree.map(lambda top, bottom: jnp.concatenate([top, bottom]), X, below)


def rows_times(X: Any, index: Array, w: Array) -> Array:
    """Return ``X[index] @ w``."""
    if not isinstance(X, Sparse):
        return dot(X[index], w)
    _, columns, values = X.padded_rows(index)
    return jnp.einsum("ijk,ijk...->i...", values, w[columns], precision="highest")


def times(X: Array | Sparse, w: Array) -> Array:
    """Return ``X @ w``."""
    if not isinstance(X, Sparse):
        return dot(X, w)
    return X.pieces.add_product(jnp.zeros((len(X), *w.shape[1:]), jnp.result_type(X.dtype, w)), w)


def transposed_times(X: Array | Sparse, v: Array) -> Array:
    """Return ``X.T @ v``."""
    if not isinstance(X, Sparse):
        return dot(v.T, X).T
    return X.pieces.add_transposed_product(jnp.zeros((X.width, *v.shape[1:]), jnp.result_type(X.dtype, v)), v)
