"""Cyclic coordinate descent on a quadratic with kinks (Friedman, Hastie and Tibshirani, 2010), as one kernel."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import or_one
from .._jax.control import while_loop


class _Cycle(NamedTuple):
    x: Array
    gradient: Array
    visits: Array


def descend(matrix: Array, kinks: Any, x: Array, gradient: Array, count: Any, sweeps: Any) -> tuple[Array, Array]:
    """``x`` and the gradient after so many sweeps over the first ``count`` variables."""
    table = jnp.stack([1 / or_one(jnp.diagonal(matrix)), *kinks], axis=1)

    def visit(old: _Cycle) -> _Cycle:
        j = lax.rem(old.visits, jnp.int32(count))
        (step, l1, lower, upper), here, slope, row = (
            lax.dynamic_index_in_dim(array, j, keepdims=False, allow_negative_indices=False)
            for array in (table, old.x, old.gradient, matrix)
        )
        free = here - step * slope
        there = jnp.clip(free - jnp.clip(free, -step * l1, step * l1), lower, upper)
        # The barrier keeps XLA from reading the old arrays again while it updates them, for which it would copy them.
        there, move = lax.optimization_barrier((there, there - here))
        x = lax.dynamic_update_index_in_dim(old.x, there, j, 0, allow_negative_indices=False)
        return _Cycle(x, old.gradient + move * row, old.visits + 1)

    end = while_loop(lambda cycle: cycle.visits < sweeps * count, visit, _Cycle(x, gradient, jnp.int32(0)))
    return end.x, end.gradient
