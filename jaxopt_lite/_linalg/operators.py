"""Matrices, stored or known by their products. Both kinds have the same methods."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import finite_part, uniform_pattern
from .._jax.backend import dot
from .._jax.tracing import Traced, attempt

LinearMap = Callable[[Array], Array]


COLUMNS_AT_ONCE = 128
_PROBES = 4  # the number of products that estimate |A|·|v|


def transposed(function: LinearMap, at: Array) -> LinearMap:
    """Products with the transposed Jacobian of a function at a point, by reverse mode."""
    _, pullback = jax.vjp(function, at)

    def product(v: Array) -> Array:
        (result,) = pullback(v)
        return result

    return product


def columns(matvec: Callable[[Array], Array], like: Array) -> Array:
    """The matrix of a linear map, built a block of columns at a time to bound the memory."""
    n = like.size
    matvec = Traced.of(matvec, like)
    blocks = math.ceil(n / COLUMNS_AT_ONCE)
    indices = jnp.arange(blocks * math.ceil(n / blocks)).reshape(blocks, -1)

    def column(i: Array) -> Array:
        return matvec((jnp.arange(n) == i).astype(like.dtype))

    block = jax.vmap(column)
    # A callback with no rule for vmap is harmless if the vector does not reach it, as with a check for errors.
    if not matvec.takes_vmap and (matvec.may_deadlock or attempt(block, indices[0]) is None):
        return lax.map(column, jnp.arange(n)).T
    if blocks == 1:
        return block(indices[0]).T
    return lax.map(block, indices).reshape(indices.size, -1)[:n].T


class Operator(NamedTuple):
    """A square matrix that is known by its products."""

    times: LinearMap
    transposed_times: LinearMap

    @staticmethod
    def of(function: LinearMap, x: Array) -> "Operator":
        """The Jacobian of the function at ``x``."""
        _, product = jax.linearize(function, x)
        return Operator(product, lambda u: jax.linear_transpose(product, x)(u)[0])

    @staticmethod
    def symmetric(product: LinearMap) -> "Operator":
        return Operator(product, product)

    @property
    def T(self) -> "Operator":
        return Operator(self.transposed_times, self.times)

    def finite(self) -> "Operator":
        """Replace NaN and inf in each product by zero."""
        return Operator(lambda v: finite_part(self.times(v)), lambda u: finite_part(self.transposed_times(u)))

    def scaled(self, left: Array, right: Array) -> "Operator":
        """``diag(left)·A·diag(right)``."""
        return Operator(lambda v: left * self.times(right * v), lambda u: right * self.transposed_times(left * u))

    def magnitudes(self, v: Array) -> Array:
        """Estimate ``|A|·|v|``, from products with random signs."""

        def add_probe(seed: Array, total: Array) -> Array:
            return total + abs(self.times(v * uniform_pattern(v, seed)))

        return lax.fori_loop(0, _PROBES, add_probe, jnp.zeros_like(v)) * (2 / _PROBES)


class Dense(NamedTuple):
    entries: Array

    def times(self, v: Array) -> Array:
        return dot(self.entries, v)

    @property
    def T(self) -> "Dense":
        return Dense(self.entries.T)

    def scaled(self, left: Array, right: Array) -> "Dense":
        return Dense(self.entries * right * left[:, None])

    def magnitudes(self, v: Array) -> Array:
        return dot(abs(self.entries), abs(v))


Matrix = Dense | Operator
