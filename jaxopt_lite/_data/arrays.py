"""Small array helpers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MAX_SEQUENTIAL_ERROR = 2**-12  # a limit on n·eps: a CPU adds a joint reduction in sequence, which loses digits


def inner(a: Array, b: Array) -> Array:
    (total,) = reductions([a * b], [])
    return total


def fused_dot(matrix: Array, vector: Array) -> Array:
    """Return ``matrix @ vector`` for a small matrix. Unlike a product, this fuses with the operations around it."""
    return jnp.sum(matrix * vector, axis=1)


def largest(x: Array) -> Array:
    """Return the infinity norm."""
    (maximum,) = reductions([], [jnp.abs(x)])
    return maximum


@jax.custom_jvp
def reductions(sums: list[Array], maxima: list[Array]) -> list[Array]:
    """Return the sum of each array of ``sums``, then the maximum of each of ``maxima``, in one pass."""
    arrays = sums + maxima
    dtype = arrays[0].dtype
    if arrays[0].size * jnp.finfo(dtype).eps > _MAX_SEQUENTIAL_ERROR:
        return _separately(sums, maxima)
    operations = [lax.add] * len(sums) + [lax.max] * len(maxima)
    identities = [dtype.type(0)] * len(sums) + [dtype.type(-np.inf)] * len(maxima)

    def combine(a: Any, b: Any) -> list[Array]:
        return [operation(u, v) for operation, u, v in zip(operations, a, b, strict=True)]

    return lax.reduce(arrays, identities, combine, range(arrays[0].ndim))


def sums(arrays: list[Array], *axes: int) -> list[Array]:
    """Sum several arrays over these axes, in one pass.

    XLA would hand a single sum to a library, which stores its terms, and is slow on short rows.
    """
    return lax.reduce(arrays, [a.dtype.type(0) for a in arrays], lambda a, b: list(map(lax.add, a, b)), axes)


def counts(*masks: Array) -> list[Array]:
    """Count the set entries of each mask, in one pass."""
    return sums([mask.astype(jnp.int32) for mask in masks], *range(masks[0].ndim))


def _separately(sums: list[Array], maxima: list[Array]) -> list[Array]:
    return [*map(jnp.sum, sums), *map(jnp.max, maxima)]


reductions.defjvp(lambda primals, tangents: jax.jvp(_separately, primals, tangents))


def norm(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """Return the Euclidean norm, safe from overflow and underflow, and with a zero derivative at zero."""
    scale = _scale(x, axis)
    squares = jnp.sum(jnp.square(jnp.abs(divide(x, scale))), axis, keepdims=True)
    length = scale * jnp.sqrt(jnp.where(scale == 0, 1, squares))
    return length if keepdims else jnp.squeeze(length, axis)


def normalised(x: Array, axis: Any = None) -> Array:
    """Return ``x / norm(x)``, and 0 at 0, with a finite derivative however large or small ``x`` is."""
    x = divide(x, _scale(x, axis))
    return divide(x, norm(x, axis, keepdims=True))


def _scale(x: Array, axis: Any) -> Array:
    # XLA divides by multiplying with the reciprocal, which must not underflow.
    return lax.stop_gradient(jnp.minimum(jnp.max(jnp.abs(x), axis, keepdims=True), 1 / jnp.finfo(x.dtype).tiny))


def divide(a: Any, b: Any) -> Array:
    """Return ``a / b``, and 0 where ``b`` is 0, with no NaN in its derivative."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def log(x: Array) -> Array:
    """Return the logarithm, and ``-inf`` for ``x <= 0``, with no NaN in its derivative."""
    return jnp.where(x <= 0, -jnp.inf, jnp.log(jnp.where(x <= 0, 1, x)))


def clip(x: Array, lower: Any, upper: Any) -> Array:
    """Clip with one-sided derivatives at the bounds, where ``jnp.clip`` averages the two sides."""
    return jnp.where(x <= lower, lower, jnp.where(x >= upper, upper, x))


def or_one(scale: Array) -> Array:
    """Return the scale where it is positive, and 1 elsewhere."""
    return jnp.where(scale > 0, scale, 1)


def finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def sign_pattern(like: Array, seed: Any = 0) -> Array:
    """Return fixed pseudo-random signs, with no structure that a problem is likely to share."""
    return jnp.where(_pattern(like, seed) >> 31 == 1, 1, -1).astype(like.dtype)


def uniform_pattern(like: Array, seed: Any) -> Array:
    """Return fixed pseudo-random numbers, uniform on [−1, 1]."""
    return (_pattern(like, seed).astype(jnp.float32) / 2.0**31 - 1).astype(like.dtype)


def _pattern(like: Array, seed: Any) -> Array:
    # An integer hash compiles in a fraction of the time of jax.random.
    words = hash_words(jnp.arange(like.size, dtype=jnp.uint32) + jnp.uint32(1 + 7919 * seed))
    # Reading the array makes the pattern share its sharding, where each device would otherwise hold all of it.
    return jnp.where(jnp.isnan(like), 0, words)


def hash_words(words: Array) -> Array:
    """Hash 32-bit words. The top bits of a hash depend on all the bits of its word."""
    words *= jnp.uint32(0x9E3779B1)
    return (words ^ (words >> 15)) * jnp.uint32(0x85EBCA6B)


def by_row(factors: Array, array: Array) -> Array:
    """Return ``factors * array``, broadcast along the trailing axes of ``array``."""
    return factors.reshape(factors.shape + (1,) * (array.ndim - factors.ndim)) * array


def gather(array: Array, index: Any) -> Array:
    """Return ``array[index]``, for indices that are known to be in range and not negative."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def entry(array: Array, index: Any) -> Array:
    """Return ``array[index]`` for one index. Unlike `gather`, this lets a loop compile to a single kernel."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def with_entry(array: Array, index: Any, value: Array) -> Array:
    """Set one entry of the array. Unlike `scatter`, this lets a loop compile to a single kernel."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def take(rows: Any, index: Array) -> Any:
    """Select these rows of every array in a pytree. An index past the end gives the last row."""
    return jax.tree.map(lambda array: array.at[index].get(mode="clip", wrap_negative_indices=False), rows)


def scatter(array: Array, index: Array, values: Any) -> Array:
    """Return ``array.at[index].set(values)``, for the indices that `gather` takes."""
    return array.at[index].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_add(array: Array, index: Array, values: Array) -> Array:
    """Return ``array.at[index].add(values)``, for the indices that `gather` takes."""
    return array.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def as_array(x: Any) -> Array:
    """Convert a list or an integer array to an array of floats."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def like(x: Array, parameter: Any) -> Array:
    """Cast a term's parameter to the real dtype of ``x``."""
    return jnp.asarray(parameter, jnp.finfo(x.dtype).dtype)
