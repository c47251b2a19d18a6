"""Linear maps that are known by their products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._jax.tracing import Traced, attempt

LinearMap = Callable[[Array], Array]


COLUMNS_AT_ONCE = 128


def transposed(function: LinearMap, at: Array) -> LinearMap:
    """Products with the transposed Jacobian of a function at a point, by reverse mode."""
    _, pullback = jax.vjp(function, at)

    def product(v: Array) -> Array:
        (result,) = pullback(v)
        return result

    return product


def columns(matvec: Callable[[Array], Array], like: Array) -> Array:
    """The matrix of a linear map, built a block of columns at a time to bound the memory."""
    n, matvec = like.size, Traced.of(matvec, like)
    blocks = -(-n // COLUMNS_AT_ONCE)
    indices = jnp.arange(blocks * -(-n // blocks)).reshape(blocks, -1)

    def column(i: Array) -> Array:
        return matvec((jnp.arange(n) == i).astype(like.dtype))

    block = jax.vmap(column)
    # A callback with no rule for vmap is harmless if the vector does not reach it, as with a check for errors.
    if not matvec.takes_vmap and (matvec.may_deadlock or attempt(block, indices[0]) is None):
        return lax.map(column, jnp.arange(n)).T
    if blocks == 1:
        return block(indices[0]).T
    return lax.map(block, indices).reshape(indices.size, -1)[:n].T
