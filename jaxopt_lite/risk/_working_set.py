"""Working sets: the free variables, and those at a kink that are likeliest to leave it.

`working_mask` has no limit on its size and needs no sort. `WorkingSet` ranks the variables, because its Gram matrix
has a fixed capacity. It admits fewer, since its cost grows as their square, but also those that are about to violate.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import gather
from .._jax.backend import dot
from .._jax.control import batch_max
from .._linalg.tiles import least
from ._bounded_l1 import BoundedL1

MIN_ADMITTED = 32  # variables that a working set adds to the free ones
_BISECTIONS = 8  # for the threshold on the violation that admits the right number of variables
_SMALLEST_BUCKET = 64
_BUCKET_RATIO = 2


def working_mask(nonsmooth: BoundedL1, x: Array, gradient: Array) -> Array:
    """Select the free variables, and about as many of the others: those with the largest KKT violations."""
    is_free = nonsmooth.is_free(x)
    violations = jnp.abs(nonsmooth.residual(x, gradient)) * ~is_free
    admitted = jnp.maximum(jnp.sum(is_free), MIN_ADMITTED)
    worst = jnp.max(violations)

    def bisect(i: Array, threshold: Array) -> Array:
        higher = threshold + worst * 0.5 ** jnp.asarray(i + 1, x.dtype)
        return jnp.where(jnp.sum(violations > higher) >= admitted, higher, threshold)

    threshold = lax.fori_loop(0, _BISECTIONS, bisect, jnp.zeros_like(worst))
    return is_free | (violations > threshold)


class WorkingSet(NamedTuple):
    indices: Array  # by falling priority
    size: Array  # the number of leading indices that are in use

    @staticmethod
    def of(nonsmooth: BoundedL1, x: Array, gradient: Array, capacity: int) -> "WorkingSet":
        """Select the free variables, and half as many of the others: those with the least slack."""
        is_free = nonsmooth.is_free(x)
        slack = nonsmooth.slack(x, gradient)
        free_count = jnp.sum(is_free, dtype=jnp.int32)
        size = jnp.minimum(free_count + jnp.maximum(free_count // 2, MIN_ADMITTED), capacity)
        return WorkingSet(least(jnp.where(is_free, -jnp.inf, slack), capacity), size)

    @property
    def used(self) -> Array:
        return jnp.arange(len(self.indices)) < self.size

    def gram(self, columns: Array, curvatures: Array) -> Array:
        """``Xᵀ·diag(curvatures)·X`` on the variables that are in use. The other entries are arbitrary."""
        capacity = len(self.indices)
        roots = jnp.sqrt(curvatures)

        def leading_block(size: int) -> Array:
            factors = gather(columns, self.indices[:size]) * roots
            return jnp.pad(dot(factors, factors.T), (0, capacity - size))

        return bucketed(leading_block, self.size, capacity)


def bucketed(function: Callable[[int], Array], count: Array, capacity: int) -> Array:
    """Call ``function(size)`` with the least of a few static sizes, up to ``capacity``, that holds ``count``."""
    sizes = [3 * capacity // 4, capacity] if capacity > 4 * _SMALLEST_BUCKET else [capacity]
    while sizes[0] // _BUCKET_RATIO >= _SMALLEST_BUCKET:
        sizes.insert(0, -(-sizes[0] // _BUCKET_RATIO))
    choice = sum(batch_max(count) > size for size in sizes[:-1])
    return lax.switch(jnp.int32(choice), [lambda size=size: function(size) for size in sizes])
