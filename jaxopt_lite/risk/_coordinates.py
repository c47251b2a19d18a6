"""Cyclic coordinate descent on a quadratic with kinks (Friedman, Hastie and Tibshirani, 2010), as one kernel."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import entry, or_one, with_entry
from .._jax.control import while_loop


def minimiser(here: Array, slope: Array, step: Array, l1: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Along one coordinate, and the move to it."""
    free = here - step * slope
    there = jnp.clip(free - jnp.clip(free, -step * l1, step * l1), lower, upper)
    # The barrier keeps XLA from reading the old arrays again while it updates them, for which it would copy them.
    return lax.optimization_barrier((there, there - here))


class _Cycle(NamedTuple):
    x: Array
    gradient: Array
    visits: Array


def descend(matrix: Array, kinks: Any, x: Array, gradient: Array, count: Any, sweeps: Any) -> tuple[Array, Array]:
    """``x`` and the gradient after so many sweeps over the first ``count`` variables."""
    table = jnp.stack([1 / or_one(jnp.diagonal(matrix)), *kinks], axis=1)

    def visit(old: _Cycle) -> _Cycle:
        j = lax.rem(old.visits, jnp.int32(count))
        there, move = minimiser(entry(old.x, j), entry(old.gradient, j), *entry(table, j))
        return _Cycle(with_entry(old.x, j, there), old.gradient + move * entry(matrix, j), old.visits + 1)

    end = while_loop(lambda cycle: cycle.visits < sweeps * count, visit, _Cycle(x, gradient, jnp.int32(0)))
    return end.x, end.gradient
