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
from .._data.centring import centre, clipped_to_sample, sampled_rows
from .._data.sparse import Sparse
from .._jax.backend import dot
from .._jax.control import when
from .._jax.module import Module, updated
from .._linalg.tiles import Tiles, tiles_of
from ._strips import sum_over_rows

_MOMENT_WIDTH = 8  # shortens the strips for the moments: so little work is quickest in a core's own cache
_MAX_MEAN = 4  # times the geometric mean of a column's non-zeros. A larger mean is due to outliers
_DENSE_TILE = 64  # columns that a restricted product takes at once
_SPARSE_TILE = 512  # the same, in pieces of columns


class Scaling(NamedTuple):
    """The change to the standardised variables ``theta = (scale·coef, intercept + origin·coef)``."""

    scale: Array  # powers of two, so that zeros and bounds survive the change exactly
    origin: Array | None  # None without an intercept

    def columns(self, X: Array) -> Array:
        """Standardise and transpose dense rows, and append the intercept's ones."""
        if self.origin is None:
            return (X / self.scale).T
        return jnp.pad(((X - self.origin) / self.scale).T, [(0, 1), (0, 0)], constant_values=1)

    def standardise(self, coef: Array, intercept: Array) -> Array:
        scaled = by_row(self.scale, coef)
        if self.origin is None:
            return scaled
        return jnp.concatenate([scaled, (intercept + dot(self.origin, coef))[None]])

    def unstandardise(self, theta: Array) -> tuple[Array, Array]:
        coef = by_row(1 / self.scale, theta[: len(self.scale)])
        intercept = jnp.zeros_like(theta[0]) if self.origin is None else theta[-1] - dot(self.origin, coef)
        return coef, intercept

    def unstandardise_gradient(self, gradient: Array) -> Array:
        """Convert a gradient in ``theta`` to one in ``(coef, intercept)``."""
        if self.origin is None:
            return by_row(self.scale, gradient)
        scaled = by_row(jnp.append(self.scale, 1), gradient)
        return scaled + jnp.multiply.outer(jnp.append(self.origin, 0), gradient[-1])


class Design(Module):
    """A matrix held in pieces, each within one column, so that a product can skip the columns that are not in use."""

    tiles: Tiles | None = dataclasses.field(default=None, kw_only=True)  # of the pieces in use

    def standardised(
        self, weights: Array, intercept: bool, ridge: Any, centres: bool, scales: bool
    ) -> tuple[Self, Scaling]:
        raise NotImplementedError

    def restricted(self, columns: Array | None) -> Self:
        """Restrict products to a mask of columns. They are valid there, for vectors that are zero elsewhere."""
        raise NotImplementedError

    def times(self, theta: Array) -> Array:
        raise NotImplementedError

    def transposed_times(self, u: Array) -> Array:
        raise NotImplementedError

    def squares(self, h: Array) -> Array:
        """``transposed_times`` with every entry squared."""
        raise NotImplementedError

    def absolute(self) -> Self:
        """``|X|``, whose product with ``|theta|`` is the sum of the magnitudes of each score's terms."""
        raise NotImplementedError

    def _sum(self, add: Callable[..., Array], total: Array, *pieces: Array) -> Array:
        """``add(total, *pieces)``, a tile at a time if only some are in use. The last array is padded with zeros."""
        if self.tiles is None:
            return add(total, *pieces)
        index, count = self.tiles

        def add_tile(i: Array, total: Array) -> Array:
            *tile, values = (piece.at[index[i]].get(mode="clip", wrap_negative_indices=False) for piece in pieces)
            return add(total, *tile, by_row(index[i] < len(pieces[0]), values))

        return lax.fori_loop(0, count, add_tile, total)


class Dense(Design):
    columns: Array  # the transposed matrix, on which products are twice as fast

    def standardised(self, weights: Array, intercept: bool, ridge: Any, centres: bool, scales: bool) -> Any:
        X = self.columns.T
        fixed = lax.stop_gradient(self.columns.T)
        origin = centre(fixed, weights) if centres else jnp.zeros_like(fixed[0])

        def moments(part: Array, weights: Array) -> list[Array]:
            return [dot(weights, abs(part - origin) ** k) for k in (1, 2)]

        mean_deviation, variance = sum_over_rows(moments, fixed, 0, weights, _MOMENT_WIDTH * len(origin))
        scaling = Scaling(_power_of_two_scale(mean_deviation, variance + ridge, scales), origin if intercept else None)
        return Dense(scaling.columns(X)), scaling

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
        count = len(self.columns)
        zeros = jnp.zeros((count, *like.shape[1:]), like.dtype)

        def add(total: Array, indices: Array, columns: Array, is_used: Array) -> Array:
            return total.at[indices].add(by_row(is_used, product(columns)))

        return self._sum(add, zeros, jnp.arange(count), self.columns, jnp.ones(count, like.dtype))


class SparseColumns(Design):
    """A sparse matrix less ``shift`` in every row, which centres it without filling it in."""

    transposed: sparse.Pieces  # whose rows are the columns
    shift: Array
    starts: Array  # each column's first piece, then the end of the last piece twice: the intercept's span is empty
    height: int

    @staticmethod
    def of(matrix: Any) -> "SparseColumns":
        height, width = matrix.shape
        transposed = Sparse.of(matrix.T)
        starts = np.append(transposed.starts, np.full(2, np.sum(transposed.counts), np.int32))
        pieces, shift, starts = jax.device_put((transposed.pieces, np.zeros(width, matrix.dtype), starts))
        return SparseColumns(pieces, shift, starts, height)

    def standardised(self, weights: Array, intercept: bool, ridge: Any, centres: bool, scales: bool) -> Any:
        design, subtracted, is_shifted = self, jnp.zeros_like(self.shift), jnp.bool_(False)
        if centres:
            is_full = self._full_columns(jnp.ones_like(weights))
            design, subtracted = self._with_columns_centred(weights, is_full)
            is_shifted = ~is_full & self._has_typical_mean(weights)
        average = design._sums(weights, 1)
        squares = design._sums(weights, 2)
        mean = is_shifted * average
        variance = jnp.maximum(squares - mean**2, jnp.finfo(mean.dtype).eps ** 0.5 * squares)
        scale = _power_of_two_scale(abs(average + subtracted), variance + ridge, scales)
        scaling = Scaling(scale, subtracted + mean if intercept else None)
        design = design._with_values(design.transposed.values / scale[self.transposed.rows, None])
        if intercept:
            design = updated(design, shift=jnp.append(mean / scale, -1))
        return design, scaling

    def _has_typical_mean(self, weights: Array) -> Array:
        """Whether each column's mean is safe to subtract. One that outliers set would round the other entries away."""
        design, means = lax.stop_gradient((self, abs(self._sums(weights, 1))))
        magnitudes = abs(design.transposed.values)

        def by_geometric_mean(_: Array) -> Array:
            density = design._with_values(jnp.sign(magnitudes))._sums(weights, 1)
            logarithms = design._with_values(jnp.log(or_one(magnitudes)))._sums(weights, 1)
            return means <= _MAX_MEAN * jnp.exp(divide(logarithms, density))

        # The least non-zero is a lower bound on every geometric mean, and needs no logarithms.
        is_typical = means <= _MAX_MEAN * jnp.min(magnitudes, where=magnitudes > 0, initial=jnp.inf)
        return when(~jnp.all(is_typical), by_geometric_mean, is_typical)

    def _full_columns(self, ones: Array) -> Array:
        is_set = (self.transposed.values != 0).astype(ones.dtype)
        return self._with_values(is_set)._sums(ones, 1) == self.height

    def _with_columns_centred(self, weights: Array, is_full: Array) -> tuple[Self, Array]:
        """Centre the stored entries of the columns that have no zero, and return the centres that were subtracted.

        Only such a column can lie so far from the origin that an implicit shift would lose its digits.
        """
        columns, _, values = self.transposed
        piece_size = values.shape[1]

        def clipped(means: Array) -> Array:
            (full,) = jnp.nonzero(is_full, size=min(len(means), values.size // self.height))
            # A full column stores every row in order, so a row's number gives its piece and its place there.
            pieces, places = jnp.divmod(sampled_rows(self.height, weights)[:, None], piece_size)
            sample = values.at[self.starts[full] + pieces, places].get(mode="clip")
            return means.at[full].set(clipped_to_sample(means[full], lax.stop_gradient(sample)))

        centres = is_full * when(jnp.any(is_full), clipped, lax.stop_gradient(self._sums(weights, 1)))
        return self._with_values(values - (values != 0) * centres[columns, None]), centres

    def _with_values(self, values: Array) -> Self:
        return updated(self, transposed=self.transposed._replace(values=values))

    def restricted(self, columns: Array | None) -> Any:
        if columns is None:
            return self
        return dataclasses.replace(self, tiles=tiles_of(gather(columns, self.transposed.rows), _SPARSE_TILE))

    def times(self, theta: Array) -> Array:
        offset = jnp.broadcast_to(-dot(self.shift, theta), (self.height, *theta.shape[1:]))

        def add(scores: Array, *pieces: Array) -> Array:
            return sparse.Pieces(*pieces).add_transposed_product(scores, theta)

        return self._sum(add, offset, *self.transposed)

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


def _power_of_two_scale(fallback: Array, variance: Array, wanted: bool) -> Array:
    """The power of two nearest to ``√variance``, or to ``fallback`` where the variance is 0 or overflows."""
    if not wanted:
        return jnp.ones_like(variance)
    fallback, variance = lax.stop_gradient((fallback, variance))
    deviation = jnp.where((variance > 0) & (variance < jnp.inf), jnp.sqrt(variance), fallback)
    _, exponent = jnp.frexp(deviation / 2**0.5)
    return jnp.ldexp(jnp.ones_like(variance), exponent)
