"""The data matrix in standardised variables, with a last column of ones if there is an intercept."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._data.arrays import dot
from .._data.sparse import rounded_up
from .._jax.module import Module
from .._linalg.tiles import tiles_of

_SAMPLE = 32
_PIECE = 8  # entries of one sparse column


class Units(NamedTuple):
    """The solver's variables are ``scale·coef``, then ``intercept + origin·coef``."""

    scale: Array  # powers of two, so that zeros and bounds survive the change exactly
    origin: Array | None  # None without an intercept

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

    tiles: tuple[Array, Array] | None = dataclasses.field(default=None, kw_only=True)  # of the pieces in use

    def standardised(
        self, weights: Array, intercept: bool, ridge: Any, centre: bool, scale: bool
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

    def _sum(self, add: Callable[[Array, Any], Array], total: Array, *pieces: Array) -> Array:
        """``add(total, pieces)``, a tile at a time if only some are in use. A tile is padded with zeros."""
        if self.tiles is None:
            return add(total, pieces)
        index, count = self.tiles

        def add_tile(i: Array, total: Array) -> Array:
            *taken, values = (piece.at[index[i]].get(mode="clip", wrap_negative_indices=False) for piece in pieces)
            return add(total, (*taken, by_row(index[i] < len(pieces[0]), values)))

        return lax.fori_loop(0, count, add_tile, total)


class Dense(Design):
    columns: Array  # the transposed matrix, on which products are twice as fast

    def standardised(self, weights: Array, intercept: bool, ridge: Any, centre: bool, scale: bool) -> Any:
        X, fixed = self.columns.T, lax.stop_gradient(self.columns.T)
        origin = _centre(fixed, weights) if centre else jnp.zeros_like(fixed[0])
        variance = jnp.sum((fixed - origin) ** 2 * weights[:, None], axis=0)
        units = Units(_power_of_two(variance + ridge, scale), origin if intercept else None)
        return Dense(jnp.pad(((X - origin) / units.scale).T, [(0, int(intercept)), (0, 0)], constant_values=1)), units

    def restricted(self, columns: Array | None) -> Any:
        return dataclasses.replace(self, tiles=None if columns is None else tiles_of(columns, 64))

    def times(self, theta: Array) -> Array:
        zeros = jnp.zeros((self.columns.shape[1], *theta.shape[1:]), theta.dtype)
        return self._sum(lambda z, part: z + dot(part[1].T, part[0]).T, zeros, self.columns, theta)

    def transposed_times(self, u: Array) -> Array:
        return self._by_column(lambda columns: dot(columns, u), u)

    def squares(self, h: Array) -> Array:
        return self._by_column(lambda columns: dot(columns**2, h), h)

    def _by_column(self, product: Callable[[Array], Array], like: Array) -> Array:
        if self.tiles is None:
            return product(self.columns)
        count, zeros = len(self.columns), jnp.zeros((len(self.columns), *like.shape[1:]), like.dtype)

        def add(total: Array, part: Any) -> Array:
            return total.at[part[0]].add(by_row(part[2], product(part[1])))

        return self._sum(add, zeros, jnp.arange(count), self.columns, jnp.ones(count, like.dtype))


class Pieces(Design):
    """A sparse matrix less ``shift`` in every row, which centres it without filling it in."""

    owners: Array  # the column of each piece
    rows: Array
    values: Array
    shift: Array
    height: int

    @staticmethod
    def of(matrix: Any) -> "Pieces":
        csc = matrix.tocsc()
        lengths = np.diff(csc.indptr)
        counts = -(-lengths // _PIECE)
        total = rounded_up(int(counts.sum()))
        places = np.arange(csc.nnz) + np.repeat(_PIECE * (np.cumsum(counts) - counts) - csc.indptr[:-1], lengths)
        rows, values = np.zeros(total * _PIECE, np.int32), np.zeros(total * _PIECE, csc.dtype)
        rows[places], values[places] = csc.indices, csc.data
        owners = np.full(total, len(lengths) - 1, np.int32)
        owners[: counts.sum()] = np.repeat(np.arange(len(lengths)), counts)
        fields: Any = owners, rows.reshape(total, -1), values.reshape(total, -1), np.zeros(len(lengths), csc.dtype)
        return Pieces(*fields, csc.shape[0])  # type: ignore[call-arg]

    def standardised(self, weights: Array, intercept: bool, ridge: Any, centre: bool, scale: bool) -> Any:
        mean, squares = (self._sums(weights, power) for power in (1, 2))
        mean *= centre
        variance = jnp.maximum(squares - mean**2, jnp.finfo(mean.dtype).eps ** 0.5 * squares)
        units = Units(_power_of_two(variance + ridge, scale), mean if intercept else None)
        shift = jnp.append(mean / units.scale, -1) if intercept else self.shift
        return dataclasses.replace(self, values=self.values / units.scale[self.owners, None], shift=shift), units

    def restricted(self, columns: Array | None) -> Any:
        return dataclasses.replace(
            self, tiles=None if columns is None else tiles_of(_gather(columns, self.owners), 512)
        )

    def times(self, theta: Array) -> Array:
        def add(z: Array, part: Any) -> Array:
            owners, rows, values = part
            terms = jnp.einsum("ij,i...->ij...", values, _gather(theta, owners))
            return z.at[rows].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

        level = jnp.broadcast_to(-dot(self.shift, theta), (self.height, *theta.shape[1:]))
        return self._sum(add, level, self.owners, self.rows, self.values)

    def transposed_times(self, u: Array) -> Array:
        return self._sums(u, 1) - jnp.multiply.outer(self.shift, jnp.sum(u, axis=0))

    def squares(self, h: Array) -> Array:
        plain = self._sums(h, 2) + jnp.multiply.outer(self.shift**2, jnp.sum(h, axis=0))
        return jnp.maximum(plain - 2 * by_row(self.shift, self._sums(h, 1)), jnp.finfo(h.dtype).eps ** 0.5 * plain)

    def _sums(self, u: Array, power: int) -> Array:
        def add(total: Array, part: Any) -> Array:
            owners, rows, values = part
            terms = jnp.sum(by_row(values**power, _gather(u, rows)), axis=1)
            return total.at[owners].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

        zeros = jnp.zeros((len(self.shift), *u.shape[1:]), u.dtype)
        return self._sum(add, zeros, self.owners, self.rows, self.values)


def by_row(factors: Array, array: Array) -> Array:
    """Their product, with the leading axes matched."""
    return factors.reshape(factors.shape + (1,) * (array.ndim - factors.ndim)) * array


def _gather(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _centre(X: Array, weights: Array) -> Array:
    """The mean, kept near the range of each of two samples of rows.

    A constant column then becomes exactly zero, and an outlier cannot cost the other rows their digits.
    """
    rows = jnp.append(np.random.default_rng(0).choice(len(X), min(8 * _SAMPLE, len(X)), False), jnp.argmax(weights))
    counts, first = lax.top_k((weights[rows] > 0).astype(jnp.float32), min(_SAMPLE, len(rows)))
    samples = X[rows[first[jnp.arange(_SAMPLE).reshape(2, -1) % jnp.count_nonzero(counts)]]]
    lows, highs = samples.min(axis=1), samples.max(axis=1)
    reach = 4 * jnp.min(highs - lows, axis=0)
    return jnp.clip(dot(weights, X), lows.max(axis=0) - reach, highs.min(axis=0) + reach)


def _power_of_two(variance: Array, wanted: bool) -> Array:
    """The one that is nearest to the square root."""
    if not wanted:
        return jnp.ones_like(variance)
    exponent = jnp.frexp(jnp.minimum(lax.stop_gradient(variance), jnp.finfo(variance.dtype).max))[1]
    return jnp.ldexp(jnp.ones_like(variance), exponent >> 1)
