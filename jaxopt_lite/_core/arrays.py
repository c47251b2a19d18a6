"""Small array helpers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")

_COLUMNS_AT_ONCE = 128


def dot(a: Array, b: Array) -> Array:
    """A matrix product at the dtype's full precision, which is not the default on GPUs and TPUs."""
    return jnp.matmul(a, b, precision="highest")


def inner(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


def largest(x: Array) -> Array:
    return jnp.max(jnp.abs(x))


@jax.custom_jvp
def reductions(sums: list[Array], magnitudes: list[Array]) -> list[Array]:
    """The sum of each of ``sums``, then the largest absolute entry of each of ``magnitudes``, in one operation."""
    vectors = sums + [jnp.abs(m) for m in magnitudes]
    if vectors[0].size * jnp.finfo(vectors[0].dtype).eps > 2**-12:  # a CPU adds in sequence, which would lose digits
        return _separately(sums, magnitudes)
    operations = [jax.lax.add] * len(sums) + [jax.lax.max] * len(magnitudes)
    zeros = [np.zeros((), vectors[0].dtype)] * len(vectors)
    return jax.lax.reduce(
        vectors, zeros, lambda a, b: [op(u, v) for op, u, v in zip(operations, a, b, strict=True)], [0]
    )


def _separately(sums: list[Array], magnitudes: list[Array]) -> list[Array]:
    return [*map(jnp.sum, sums), *map(largest, magnitudes)]


reductions.defjvp(lambda primals, tangents: jax.jvp(_separately, primals, tangents))


def norm(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """The Euclidean norm, safe from overflow and underflow, and with a zero derivative at zero."""
    scale = jax.lax.stop_gradient(jnp.max(jnp.abs(x), axis, keepdims=True))
    squares = jnp.sum(jnp.square(jnp.abs(divide(x, scale))), axis, keepdims=True)
    length = scale * jnp.sqrt(jnp.where(scale == 0, 1, squares))
    return length if keepdims else jnp.squeeze(length, axis)


def divide(a: Any, b: Any) -> Array:
    """``a / b``, and 0 where ``b`` is 0, with no NaN in its derivative."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def clip(x: Array, lower: Any, upper: Any) -> Array:
    """``jnp.clip`` with one-sided derivatives at the bounds, where JAX's averages the two sides."""
    return jnp.where(x <= lower, lower, jnp.where(x >= upper, upper, x))


def or_one(scale: Array) -> Array:
    """A scale, or 1 where zero leaves none."""
    return jnp.where(scale > 0, scale, 1)


def finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def select(condition: Any, a: T, b: T) -> T:
    return jax.tree.map(lambda u, v: jnp.where(condition, u, v), a, b)


def signs(like: Array, seed: Any = 0) -> Array:
    """A fixed pattern of ±1 with no structure that a problem is likely to share."""
    # An integer hash compiles in a fraction of the time of jax.random.
    bits = (jnp.arange(like.size, dtype=jnp.uint32) + jnp.uint32(1 + 7919 * seed)) * jnp.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x85EBCA6B)
    return jnp.where(bits >> 31, 1, -1).astype(like.dtype)


def columns(matvec: Callable[[Array], Array], like: Array) -> Array:
    """The matrix of a linear map, built a block of columns at a time to bound the memory."""
    n = like.size
    blocks = -(-n // _COLUMNS_AT_ONCE)
    indices = jnp.arange(blocks * -(-n // blocks)).reshape(blocks, -1)
    block = jax.vmap(lambda i: matvec((jnp.arange(n) == i).astype(like.dtype)))
    if blocks == 1:
        return block(indices[0]).T
    return jax.lax.map(block, indices).reshape(indices.size, -1)[:n].T
