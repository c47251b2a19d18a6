"""Shuffled batches of rows, and the loss on them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Point
from ..._data.arrays import divide, finite_part, hash_words, norm, normalised, or_one, sign_pattern
from ..._jax.module import Module
from ..._jax.tracing import Traced
from ..._linalg.operators import transposed

T = TypeVar("T")
_SHUFFLE_ROUNDS = 24
_PROBED_BATCHES = 32  # whose curvature sets a safe step
_POWER_STEPS = 4  # of the power method, on each


class Batch(NamedTuple):
    loss: Callable[[Array], Array]
    share: float  # of a full batch. Scaling by it gives the rows of a short last batch the same weight as the others
    number: Array  # within the epoch


class Batches(Module):
    """The loss on chosen rows of the data."""

    full: Traced  # (x, the indices of `size` rows) -> their mean loss
    short: Traced | None  # the same for the rows that are left over
    key: Array
    rows: int
    size: int

    @staticmethod
    def of(loss: Callable[[Array, Array], Array], x: Array, key: Array, rows: int, size: int) -> "Batches":
        def traced(size: int) -> Traced:
            return Traced.of(loss, jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct((size,), jnp.int32))

        return Batches(traced(size), traced(rows % size) if rows % size else None, key, rows, size)

    @property
    def count(self) -> int:
        return -(-self.rows // self.size)

    def order(self, epoch: Array) -> Array:
        """A random permutation of the rows, by swap-or-not (Hoang, Morris and Rogaway, 2012), which needs no sort."""
        pivots, salts = jax.random.bits(jax.random.fold_in(self.key, epoch), (2, _SHUFFLE_ROUNDS), jnp.uint32)
        rows = jnp.uint32(self.rows)

        def swap(places: Array, secret: tuple[Array, Array]) -> tuple[Array, None]:
            pivot, salt = secret
            partners = jnp.where(places <= pivot, pivot, pivot + rows) - places
            return jnp.where(hash_words(jnp.maximum(places, partners) ^ salt) >> 31, partners, places), None

        places, _ = lax.scan(swap, jnp.arange(self.rows, dtype=jnp.uint32), (pivots % rows, salts))
        return places.astype(jnp.int32)

    def fold(self, order: Array, update: Callable[[T, Batch], T], state: T) -> T:
        """``update`` on each batch in turn."""
        whole, left = divmod(self.rows, self.size)

        def step(index: Array, state: T) -> T:
            indices = lax.dynamic_slice_in_dim(order, index * self.size, self.size, allow_negative_indices=False)
            return update(state, Batch(lambda x: self.full(x, indices), 1.0, index))

        state, _ = lax.scan(lambda state, index: (step(index, state), None), state, jnp.arange(whole, dtype=jnp.int32))
        if (short := self.short) is None:
            return state
        return update(state, Batch(lambda x: short(x, order[-left:]), left / self.size, jnp.int32(whole)))

    @property
    def _probed(self) -> int:
        return min(max(self.rows // self.size // _POWER_STEPS, 1), _PROBED_BATCHES)

    @property
    def probing_passes(self) -> float:
        """The cost of `safe_step`, in passes over the data."""
        return self._probed * _POWER_STEPS * self.size / self.rows

    def safe_step(self, order: Array, point: Point) -> Array:
        """One over the largest curvature of a typical batch, but moving ``x`` at most its length, or 1."""

        def largest_curvature(indices: Array) -> Array:
            product = transposed(jax.grad(lambda x: self.full(x, indices)), point.x)
            start = sign_pattern(point.x) * (
                1 + sign_pattern(point.x, seed=1) / jnp.arange(2, point.x.size + 2, dtype=point.x.dtype)
            )
            return norm(lax.fori_loop(0, _POWER_STEPS, lambda _, v: product(normalised(v)), start))

        curvatures = finite_part(lax.map(largest_curvature, order[: self._probed * self.size].reshape(-1, self.size)))
        # A batch adds noise in proportion to its curvature, so that is its weight in the mean.
        typical = jnp.sum(divide(curvatures, jnp.sum(curvatures)) * curvatures)
        return 1 / or_one(jnp.maximum(typical, point.grad_norm / jnp.maximum(point.x_norm, 1)))
