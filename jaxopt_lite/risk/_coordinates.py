"""Cyclic coordinate descent on a quadratic plus `BoundedL1` (Friedman, Hastie and Tibshirani, 2010), as one kernel."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import entry, or_one, with_entry
from .._jax.control import while_loop
from ._bounded_l1 import BoundedL1


def coordinate_step(x: Array, slope: Array, step: Array, l1: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return ``clip(soft_threshold(x − step·slope, step·l1), lower, upper)``, and the move from ``x`` to it."""
    moved = x - step * slope
    thresholded = moved - jnp.clip(moved, -step * l1, step * l1)
    new = jnp.clip(thresholded, lower, upper)
    # Without the barrier XLA reads the old arrays again while it updates them, and so has to copy them.
    return lax.optimization_barrier((new, new - x))


class _State(NamedTuple):
    x: Array
    gradient: Array
    updates: Array


def coordinate_descent(
    matrix: Array, nonsmooth: BoundedL1, x: Array, gradient: Array, count: Any, sweeps: Any
) -> tuple[Array, Array]:
    """Sweep over the first ``count`` variables ``sweeps`` times, and return ``x`` and the gradient."""
    table = jnp.stack([1 / or_one(jnp.diagonal(matrix)), *nonsmooth], axis=1)

    def update(old: _State) -> _State:
        j = lax.rem(old.updates, jnp.int32(count))
        x_j, move = coordinate_step(entry(old.x, j), entry(old.gradient, j), *entry(table, j))
        return _State(with_entry(old.x, j, x_j), old.gradient + move * entry(matrix, j), old.updates + 1)

    end = while_loop(lambda state: state.updates < sweeps * count, update, _State(x, gradient, jnp.int32(0)))
    return end.x, end.gradient
