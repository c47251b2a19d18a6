"""A sparse matrix as a pytree, with the few products that the models need."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from .._jax.module import Module
from .arrays import dot

_COLUMNS_AT_ONCE = 1024


class Sparse(Module):
    """Compressed rows. The entries are padded with zeros, so that matrices of one shape seldom compile anew."""

    values: Array
    rows: Array
    columns: Array
    starts: Array  # of each row among the entries, and then their end
    width: int
    longest: int  # no row has more entries

    ndim = 2

    @staticmethod
    def of(matrix: Any) -> "Sparse":
        csr = scipy.sparse.csr_array(matrix, copy=True)
        csr.sum_duplicates()
        lengths, padding = np.diff(csr.indptr), (0, rounded_up(csr.nnz) - csr.nnz)
        rows = np.pad(np.repeat(np.arange(len(lengths)), lengths), padding, constant_values=len(lengths) - 1)
        indices = (np.asarray(a, np.int32) for a in (rows, np.pad(csr.indices, padding), csr.indptr))
        longest = 1 << int(lengths.max(initial=1)).bit_length()
        return Sparse(np.pad(csr.data, padding), *indices, csr.shape[1], longest)  # type: ignore[call-arg, arg-type]

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def squared(self) -> "Sparse":
        return dataclasses.replace(self, values=self.values**2)

    def inner_products(self, index: Array) -> Array:
        """``X[index] @ X[index].T`` off the diagonal, from dense slabs of the columns that those rows share."""
        lengths = self.starts[index + 1] - self.starts[index]
        room = min(len(index) * self.longest, 2 * len(self.values))  # a row appears at most twice
        row = jnp.repeat(jnp.arange(len(index)), lengths, total_repeat_length=room)
        entry = (self.starts[index] - jnp.cumsum(lengths) + lengths)[row] + jnp.arange(room)
        column = jnp.where(jnp.arange(room) < jnp.sum(lengths), self.columns[entry], self.width)
        shared = jnp.zeros(self.width + 1, jnp.int32).at[column].add(column < self.width) > 1
        slab, place = jnp.divmod(jnp.where(shared, jnp.cumsum(shared) - 1, -1)[column], _COLUMNS_AT_ONCE)
        zeros = jnp.zeros((len(index), min(_COLUMNS_AT_ONCE, self.width)), self.dtype)

        def add(i: Array, total: Array) -> Array:
            dense = zeros.at[row, jnp.where(slab == i, place, _COLUMNS_AT_ONCE)].set(self.values[entry], mode="drop")
            return total + dot(dense, dense.T)

        return lax.fori_loop(0, jnp.max(slab) + 1, add, jnp.zeros((len(index), len(index)), self.dtype))


def held(X: Any) -> Any:
    """A matrix as a pytree."""
    return Sparse.of(X) if scipy.sparse.issparse(X) else X


def scaled(X: Any, factors: Array) -> Any:
    """``X * factors``."""
    return dataclasses.replace(X, values=X.values * factors[X.columns]) if isinstance(X, Sparse) else X * factors


def mirrored(X: Any) -> Any:
    """The rows of ``X``, then those of ``−X``."""
    if not isinstance(X, Sparse):
        return jnp.concatenate([X, -X])
    # The padding moves from the middle to the end.
    place, end = jnp.arange(2 * len(X.values)), X.starts[-1]
    source, sign = jnp.where(place < end, place, place - end), jnp.where(place < end, 1, -1) * (place < 2 * end)
    values, rows, columns = (a.at[source].get(mode="clip") for a in (X.values, X.rows, X.columns))
    rows, starts = rows + len(X) * (place >= end), jnp.append(X.starts, X.starts[1:] + end)
    return Sparse(sign * values, rows.astype(jnp.int32), columns, starts, X.width, X.longest)


def rows_times(X: Any, index: Array, w: Array) -> Array:
    """``X[index] @ w``."""
    if not isinstance(X, Sparse):
        return dot(X[index], w)
    entries = X.starts[index, None] + jnp.arange(X.longest)
    values = jnp.where(entries < X.starts[index + 1, None], X.values.at[entries].get(mode="clip"), 0)
    return jnp.einsum("ij,ij...->i...", values, w[X.columns.at[entries].get(mode="clip")], precision="highest")


def times(X: Array | Sparse, w: Array) -> Array:
    """``X @ w``."""
    if not isinstance(X, Sparse):
        return dot(X, w)
    return jax.ops.segment_sum((X.values * w[X.columns].T).T, X.rows, len(X), indices_are_sorted=True)


def transposed_times(X: Array | Sparse, v: Array) -> Array:
    """``X.T @ v``."""
    if not isinstance(X, Sparse):
        return dot(v.T, X).T
    return jax.ops.segment_sum((X.values * v[X.rows].T).T, X.columns, X.width)


def rounded_up(size: int) -> int:
    """The size with only its three leading bits, rounded up. Padding to it wastes at most a quarter."""
    unit = 1 << max(size.bit_length() - 3, 4)
    return max(-(-size // unit), 1) * unit
