"""The built-in kernels between sparse rows, at a cost that follows their non-zeros."""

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

_STRIP = 32  # rows that are made dense at once
_BATCH = 512  # pieces that meet a strip at once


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
        left, right = (self.left, X), (self.right, Z)

        def products() -> Array:
            return _sums(jnp.multiply, *left, *right) if len(X) > len(Z) else _sums(jnp.multiply, *right, *left).T

        if not isinstance(self.kernel, RBF):
            return self.kernel._of_products(products())
        x_squares, z_squares = take(self.squares[0], X), take(self.squares[1], Z)

        def by_product() -> Array:
            return x_squares[:, None] + z_squares - 2 * products()

        def by_differences() -> Array:
            where_x_is_set = _sums(lambda x, z: (x - z) ** 2, *left, *right)
            return where_x_is_set + _sums(lambda z, x: jnp.where(x == 0, z**2, 0), *right, *left).T

        cancels = self.kernel._cancels(x_squares, z_squares)
        return jnp.exp(-self.kernel.gamma * lax.cond(cancels, by_differences, by_product))


def _sums(term: Callable[[Array, Array], Array], X: Sparse, rows: Array, Z: Sparse, columns: Array) -> Array:
    """``Σ term(x[k], z[k])`` over the non-zeros of ``x``, for each ``x`` in ``X[rows]`` and ``z`` in ``Z[columns]``."""
    counts = take(X.counts, rows)
    ends = jnp.cumsum(counts, dtype=jnp.int32)  # of each row, among the pieces of these rows
    shifts = take(X.starts, rows) - (ends - counts)

    def with_strip(strip: Array) -> Array:
        slots, table = _by_feature(Z, strip)

        def add(batch: Array, total: Array) -> Array:
            places = batch * _BATCH + jnp.arange(_BATCH, dtype=jnp.int32)
            row = jnp.searchsorted(ends, places, side="right")  # past the last piece it is a spare row of the total
            _, features, x = take(X.pieces, take(shifts, row) + places)
            z = gather(table, jnp.where(x == 0, len(table) - 1, gather(slots, features)))
            by_piece = functools.reduce(jnp.add, (term(x[:, k, None], z[:, k]) for k in range(x.shape[1])))
            return scatter_add(total, row, by_piece)

        zeros = jnp.zeros((len(rows) + 1, len(strip)), table.dtype)
        return lax.fori_loop(0, tiles_for(ends[-1], _BATCH), add, zeros)[:-1]

    by_strip = lax.map(with_strip, tiled(columns, _STRIP, 0))
    return jnp.moveaxis(by_strip, 0, 1).reshape(len(rows), -1)[:, : len(columns)]


def _by_feature(Z: Sparse, strip: Array) -> tuple[Array, Array]:
    """``Z[strip].T`` as ``table[slots]``. The features that these rows lack share the table's last row, of zeros."""
    _, features, values = Z.padded_rows(strip)
    features, room = jnp.where(values == 0, Z.width, features), min(values.size, Z.width)
    if room == Z.width:
        slots = jnp.arange(Z.width + 1, dtype=jnp.int32)
    else:  # each feature takes the place of any one of its entries
        places = jnp.arange(room, dtype=jnp.int32).reshape(features.shape)
        slots = jnp.full(Z.width + 1, room, jnp.int32).at[features].set(jnp.where(values == 0, room, places))
    table = jnp.zeros((room + 1, len(strip)), values.dtype)
    return slots, table.at[gather(slots, features), jnp.arange(len(strip))[:, None, None]].set(values)
