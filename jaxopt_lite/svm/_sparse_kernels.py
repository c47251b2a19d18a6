"""The built-in kernels between sparse rows, at a cost proportional to their non-zeros."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._data import sparse
from .._data.arrays import gather, scatter_add, take
from .._data.sparse import Sparse
from .._linalg.tiles import tiled, tiles_for
from ..kernels import RBF, Kernel, Linear, Polynomial

TAKES_SPARSE = Linear | Polynomial | RBF

_STRIP = 32  # how many rows are made dense at once
_BATCH = 512  # how many `sparse.Pieces` are combined with a strip at once


class OnSparse(Kernel):
    """A kernel between the rows of two sparse matrices. A prepared row is its index."""

    kernel: Linear | Polynomial | RBF
    left: Sparse
    right: Sparse
    squares: tuple[Array, Array]  # the squared norms of the rows of each

    @staticmethod
    def of(kernel: Linear | Polynomial | RBF, left: Sparse, right: Sparse) -> "OnSparse":
        return OnSparse(kernel, left, right, (sparse.squared_norms(left), sparse.squared_norms(right)))

    def __call__(self, x: Array, z: Array) -> Array:
        return self._matrix(x[None], z[None])[0, 0]

    def _prepared(self, X: Array) -> Array:
        return jnp.arange(len(X), dtype=jnp.int32)

    def _diagonal(self, X: Array) -> Array:
        squares = take(self.squares[0], X)
        return 1 + 0 * squares if isinstance(self.kernel, RBF) else self.kernel._of_products(squares)

    def _matrix(self, X: Array, Z: Array) -> Array:
        left = self.left, X
        right = self.right, Z

        def products() -> Array:
            return _sums(jnp.multiply, *left, *right) if len(X) > len(Z) else _sums(jnp.multiply, *right, *left).T

        if not isinstance(self.kernel, RBF):
            return self.kernel._of_products(products())
        x_squares = take(self.squares[0], X)
        z_squares = take(self.squares[1], Z)

        def by_product() -> Array:
            return x_squares[:, None] + z_squares - 2 * products()

        def by_differences() -> Array:
            where_x_is_nonzero = _sums(lambda x, z: (x - z) ** 2, *left, *right)
            where_x_is_zero = _sums(lambda z, x: jnp.where(x == 0, z**2, 0), *right, *left).T
            return where_x_is_nonzero + where_x_is_zero

        cancels = self.kernel._cancels(x_squares, z_squares)
        return jnp.exp(-self.kernel.gamma * lax.cond(cancels, by_differences, by_product))


def _sums(term: Callable[[Array, Array], Array], X: Sparse, rows: Array, Z: Sparse, columns: Array) -> Array:
    """Sum ``term(x[k], z[k])`` over the non-zeros of ``x``, for all ``x`` in ``X[rows]``, ``z`` in ``Z[columns]``."""
    counts = take(X.counts, rows)
    ends = jnp.cumsum(counts, dtype=jnp.int32)  # where each row ends, in a list of only these rows' pieces
    shifts = take(X.starts, rows) - (ends - counts)  # from a position in that list to one in X.pieces

    def with_strip(strip: Array) -> Array:
        slots, table = _by_feature(Z, strip)

        def add(batch: Array, total: Array) -> Array:
            positions = batch * _BATCH + jnp.arange(_BATCH, dtype=jnp.int32)
            row = jnp.searchsorted(ends, positions, side="right")  # padding goes to the spare last row of the total
            _, features, x = take(X.pieces, take(shifts, row) + positions)
            z = gather(table, jnp.where(x == 0, len(table) - 1, gather(slots, features)))
            by_piece = functools.reduce(jnp.add, (term(x[:, k, None], z[:, k]) for k in range(x.shape[1])))
            return scatter_add(total, row, by_piece)

        zeros = jnp.zeros((len(rows) + 1, len(strip)), table.dtype)
        return lax.fori_loop(0, tiles_for(ends[-1], _BATCH), add, zeros)[:-1]

    by_strip = lax.map(with_strip, tiled(columns, _STRIP, 0))
    return jnp.moveaxis(by_strip, 0, 1).reshape(len(rows), -1)[:, : len(columns)]


def _by_feature(Z: Sparse, strip: Array) -> tuple[Array, Array]:
    """Return ``slots`` and ``table`` with ``table[slots] == Z[strip].T``. Absent features share a last row of zeros."""
    _, features, values = Z.padded_rows(strip)
    features = jnp.where(values == 0, Z.width, features)
    capacity = min(values.size, Z.width)
    if capacity == Z.width:
        slots = jnp.arange(Z.width + 1, dtype=jnp.int32)
    else:  # a feature's slot is the position of any one of its entries
        positions = jnp.arange(capacity, dtype=jnp.int32).reshape(features.shape)
        slots = jnp.full(Z.width + 1, capacity, jnp.int32).at[features].set(jnp.where(values == 0, capacity, positions))
    table = jnp.zeros((capacity + 1, len(strip)), values.dtype)
    return slots, table.at[gather(slots, features), jnp.arange(len(strip))[:, None, None]].set(values)
