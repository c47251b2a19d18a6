"""The data matrix in standardised variables, with a last column of ones if there is an intercept."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._data import sparse
from .._data.arrays import by_row, divide, gather, or_one
from .._data.centring import centre
from .._data.sparse import Sparse
from .._jax.backend import dot
from .._jax.control import when
from .._jax.module import Module, updated
from .._linalg.tiles import Tiles, tiles_of
from ._strips import over_rows

_MOMENT_WIDTH = 8  # times the features. Strips for so little work are quickest if they fit a core's own cache
_MAX_MEAN = 128  # times the geometric mean of the non-zeros in a column
_DENSE_TILE, _SPARSE_TILE = 64, 512  # columns, and pieces of columns, that a restricted product takes at once


class Units(NamedTuple):
    """The solver's variables are ``scale·coef``, then ``intercept + origin·coef``."""

    scale: Array  # powers of two, so that zeros and bounds survive the change exactly
    origin: Array | None  # None without an intercept

    def columns(self, X: Array) -> Array:
        """Of dense rows in these units, transposed."""
        if self.origin is None:
            return (X / self.scale).T
        return jnp.pad(((X - self.origin) / self.scale).T, [(0, 1), (0, 0)], constant_values=1)

    def inward(self, coef: Array, intercept: Array) -> Array:
        scaled = by_row(self.scale, coef)
        return scaled if self.origin is None else jnp.concatenate([scaled, (intercept + dot(self.origin, coef))[None]])

    def outward(self, theta: Array) -> tuple[Array, Array]:
        coef = by_row(1 / self.scale, theta[: len(self.scale)])
        return coef, jnp.zeros_like(theta[0]) if self.origin is None else theta[-1] - dot(self.origin, coef)

    def gradient(self, slopes: Array) -> Array:
        """A gradient in the solver's variables, as one in the user's."""
        if self.origin is None:
            return by_row(self.scale, slopes)
        return by_row(jnp.append(self.scale, 1), slopes) + jnp.multiply.outer(jnp.append(self.origin, 0), slopes[-1])


class Design(Module):
    """A matrix held in pieces, each within one column, so that a product can skip the columns that are not in use."""

    tiles: Tiles | None = dataclasses.field(default=None, kw_only=True)  # of the pieces in use

    def standardised(
        self, weights: Array, intercept: bool, ridge: Any, centres: bool, scales: bool
    ) -> tuple[Self, Units]:
        raise NotImplementedError

    def restricted(self, columns: Array | None) -> Self:
        """A matrix whose products are right in these columns, for vectors that are zero in the others."""
        raise NotImplementedError

    def times(self, theta: Array) -> Array:
        raise NotImplementedError

    def transposed_times(self, u: Array) -> Array:
        raise NotImplementedError

    def squares(self, h: Array) -> Array:
        """``transposed_times`` with every entry squared."""
        raise NotImplementedError

    def absolute(self) -> Self:
        """A matrix whose product with ``|theta|`` is the size of the terms of each score."""
        raise NotImplementedError

    def _sum(self, add: Callable[..., Array], total: Array, *pieces: Array) -> Array:
        """``add(total, *pieces)``, a tile at a time if only some are in use. The last array is padded with zeros."""
        if self.tiles is None:
            return add(total, *pieces)
        index, count = self.tiles

        def add_tile(i: Array, total: Array) -> Array:
            *taken, values = (piece.at[index[i]].get(mode="clip", wrap_negative_indices=False) for piece in pieces)
            return add(total, *taken, by_row(index[i] < len(pieces[0]), values))

        return lax.fori_loop(0, count, add_tile, total)


class Dense(Design):
    columns: Array  # the transposed matrix, on which products are twice as fast

    def standardised(self, weights: Array, intercept: bool, ridge: Any, centres: bool, scales: bool) -> Any:
        X, fixed = self.columns.T, lax.stop_gradient(self.columns.T)
        origin = centre(fixed, weights) if centres else jnp.zeros_like(fixed[0])

        def moments(part: Array, weights: Array) -> list[Array]:
            return [dot(weights, abs(part - origin) ** k) for k in (1, 2)]

        mean, variance = over_rows(moments, fixed, 0, weights, _MOMENT_WIDTH * len(origin))
        units = Units(_scale(mean, variance + ridge, scales), origin if intercept else None)
        return Dense(units.columns(X)), units

    def restricted(self, columns: Array | None) -> Any:
        return dataclasses.replace(self, tiles=None if columns is None else tiles_of(columns, _DENSE_TILE))

    def times(self, theta: Array) -> Array:
        zeros = jnp.zeros((self.columns.shape[1], *theta.shape[1:]), theta.dtype)
        return self._sum(lambda z, columns, theta: z + dot(theta.T, columns).T, zeros, self.columns, theta)

    def transposed_times(self, u: Array) -> Array:
        return self._by_column(lambda columns: dot(columns, u), u)

    def squares(self, h: Array) -> Array:
        return self._by_column(lambda columns: dot(columns**2, h), h)

    def absolute(self) -> Any:
        return Dense(abs(self.columns))

    def _by_column(self, product: Callable[[Array], Array], like: Array) -> Array:
        if self.tiles is None:
            return product(self.columns)
        count, zeros = len(self.columns), jnp.zeros((len(self.columns), *like.shape[1:]), like.dtype)

        def add(total: Array, places: Array, columns: Array, is_used: Array) -> Array:
            return total.at[places].add(by_row(is_used, product(columns)))

        return self._sum(add, zeros, jnp.arange(count), self.columns, jnp.ones(count, like.dtype))


class SparseColumns(Design):
    """A sparse matrix less ``shift`` in every row, which centres it without filling it in."""

    transposed: sparse.Pieces  # whose rows are the columns
    shift: Array
    starts: Array  # each column's first piece, then twice the end of the last, since an intercept has none
    height: int

    @staticmethod
    def of(matrix: Any) -> "SparseColumns":
        height, width = matrix.shape
        transposed = Sparse.of(matrix.T)
        starts = np.append(transposed.starts, np.full(2, np.sum(transposed.counts), np.int32))
        pieces, shift, starts = jax.device_put((transposed.pieces, np.zeros(width, matrix.dtype), starts))
        return SparseColumns(pieces, shift, starts, height)

    def standardised(self, weights: Array, intercept: bool, ridge: Any, centres: bool, scales: bool) -> Any:
        is_centred = centres and self._has_typical_mean(weights)
        design, taken = self._with_full_columns_centred(weights, is_centred) if centres else (self, 0)
        average, squares = design._sums(weights, 1), design._sums(weights, 2)
        mean = is_centred * average
        variance = jnp.maximum(squares - mean**2, jnp.finfo(mean.dtype).eps ** 0.5 * squares)
        units = Units(_scale(abs(average + taken), variance + ridge, scales), taken + mean if intercept else None)
        design = design._with_values(design.transposed.values / units.scale[self.transposed.rows, None])
        return updated(design, shift=jnp.append(mean / units.scale, -1)) if intercept else design, units

    def _has_typical_mean(self, weights: Array) -> Array:
        """False where outliers set a column's mean, since subtracting that would round its other entries away."""
        design, means = lax.stop_gradient((self, abs(self._sums(weights, 1))))
        sizes = abs(design.transposed.values)

        def compared(_: Array) -> Array:
            density = design._with_values(jnp.sign(sizes))._sums(weights, 1)
            logarithms = design._with_values(jnp.log(or_one(sizes)))._sums(weights, 1)
            return means <= _MAX_MEAN * jnp.exp(divide(logarithms, density))

        is_typical = means <= _MAX_MEAN * jnp.min(sizes, where=sizes > 0, initial=jnp.inf)
        return when(~jnp.all(is_typical), compared, is_typical)

    def _with_full_columns_centred(self, weights: Array, is_wanted: Any) -> tuple[Self, Array]:
        """And their means. Only a column with no zero can lie so far out that a shift would lose its digits."""
        columns, _, values = self.transposed
        is_set = (values != 0).astype(values.dtype)
        is_full = self._with_values(is_set)._sums(jnp.ones_like(weights), 1) == self.height
        means = (is_full & is_wanted) * self._sums(weights, 1)
        return self._with_values(values - is_set * means[columns, None]), means

    def _with_values(self, values: Array) -> Self:
        return updated(self, transposed=self.transposed._replace(values=values))

    def restricted(self, columns: Array | None) -> Any:
        if columns is None:
            return self
        return dataclasses.replace(self, tiles=tiles_of(gather(columns, self.transposed.rows), _SPARSE_TILE))

    def times(self, theta: Array) -> Array:
        level = jnp.broadcast_to(-dot(self.shift, theta), (self.height, *theta.shape[1:]))
        return self._sum(
            lambda z, *part: sparse.Pieces(*part).add_transposed_product(z, theta), level, *self.transposed
        )

    def transposed_times(self, u: Array) -> Array:
        return self._sums(u, 1) - jnp.multiply.outer(self.shift, jnp.sum(u, axis=0))

    def squares(self, h: Array) -> Array:
        return self.shifted_squares(self.shift, self._sums(h, 1), self._sums(h, 2), jnp.sum(h, axis=0))

    def absolute(self) -> Any:
        return updated(self._with_values(abs(self.transposed.values)), shift=-abs(self.shift))

    @staticmethod
    def shifted_squares(shift: Array, sums: Array, squares: Array, total: Array) -> Array:
        """``Σ h·(entry − shift)²`` for each column, from ``Σ h·entry``, ``Σ h·entry²`` and ``Σ h``."""
        plain = squares + jnp.multiply.outer(shift**2, total)
        return jnp.maximum(plain - 2 * by_row(shift, sums), jnp.finfo(plain.dtype).eps ** 0.5 * plain)

    def _sums(self, u: Array, power: int) -> Array:
        """``transposed_times``, with every entry raised to a power and no shift."""

        def add(total: Array, rows: Array, columns: Array, values: Array) -> Array:
            return sparse.Pieces(rows, columns, values**power).add_product(total, u)

        return self._sum(add, jnp.zeros((len(self.shift), *u.shape[1:]), u.dtype), *self.transposed)


def _scale(size: Array, variance: Array, wanted: bool) -> Array:
    """The power of two that is nearest to the deviation, or where its square is out of range, to this size."""
    if not wanted:
        return jnp.ones_like(variance)
    size, variance = lax.stop_gradient((size, variance))
    _, exponent = jnp.frexp(jnp.where((variance > 0) & (variance < jnp.inf), jnp.sqrt(variance), size) / 2**0.5)
    return jnp.ldexp(jnp.ones_like(variance), exponent)
