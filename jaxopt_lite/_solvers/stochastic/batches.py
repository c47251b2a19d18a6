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
_MAX_PROBED_BATCHES = 32  # whose curvature sets a safe step
_POWER_STEPS = 4  # of the power method, on each such batch


class Batch(NamedTuple):
    loss: Callable[[Array], Array]
    fraction: float  # of a full batch. Scaling by it gives the rows of a short last batch the same weight as others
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

        def swap(indices: Array, round_key: tuple[Array, Array]) -> tuple[Array, None]:
            pivot, salt = round_key
            partners = jnp.where(indices <= pivot, pivot, pivot + rows) - indices  # (pivot − index) mod rows
            swaps = hash_words(jnp.maximum(indices, partners) ^ salt) >> 31  # the same bit for both of a pair
            return jnp.where(swaps, partners, indices), None

        indices, _ = lax.scan(swap, jnp.arange(self.rows, dtype=jnp.uint32), (pivots % rows, salts))
        return indices.astype(jnp.int32)

    def fold(self, order: Array, update: Callable[[T, Batch], T], state: T) -> T:
        """Apply ``update`` to each batch in turn."""
        full_batches, remainder = divmod(self.rows, self.size)

        def step(state: T, number: Array) -> tuple[T, None]:
            indices = lax.dynamic_slice_in_dim(order, number * self.size, self.size, allow_negative_indices=False)
            return update(state, Batch(lambda x: self.full(x, indices), 1.0, number)), None

        state, _ = lax.scan(step, state, jnp.arange(full_batches, dtype=jnp.int32))
        short = self.short
        if short is None:
            return state
        last = Batch(lambda x: short(x, order[-remainder:]), remainder / self.size, jnp.int32(full_batches))
        return update(state, last)

    @property
    def _probed_batches(self) -> int:
        return min(max(self.rows // self.size // _POWER_STEPS, 1), _MAX_PROBED_BATCHES)

    @property
    def probing_passes(self) -> float:
        """The cost of `safe_step`, in passes over the data."""
        return self._probed_batches * _POWER_STEPS * self.size / self.rows

    def safe_step(self, order: Array, point: Point) -> Array:
        """``1/L`` for a typical batch, capped so that a gradient step moves ``x`` by at most ``max(‖x‖∞, 1)``."""

        def largest_curvature(indices: Array) -> Array:
            product = transposed(jax.grad(lambda x: self.full(x, indices)), point.x)
            perturbation = sign_pattern(point.x, seed=1) / jnp.arange(2, point.x.size + 2, dtype=point.x.dtype)
            start = sign_pattern(point.x) * (1 + perturbation)
            return norm(lax.fori_loop(0, _POWER_STEPS, lambda _, v: product(normalised(v)), start))

        probed = order[: self._probed_batches * self.size].reshape(-1, self.size)
        curvatures = finite_part(lax.map(largest_curvature, probed))
        # A batch adds noise in proportion to its curvature, so that is its weight in the mean.
        typical = jnp.sum(divide(curvatures, jnp.sum(curvatures)) * curvatures)
        return 1 / or_one(jnp.maximum(typical, point.grad_norm / jnp.maximum(point.x_norm, 1)))
