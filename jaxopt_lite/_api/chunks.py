"""The loss on all the rows of the data, within a bounded memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.pytrees import NOTHING_HELD
from .._data.rows import count_rows
from .._jax.module import PyTree
from .._jax.sharding import devices, is_distributed
from .._jax.tracing import attempt
from .._problems.objective import Objective

_WORKING_BYTES = 2**28  # what a gradient on the whole data may store on a device, beyond a copy of the data


def may_need_chunks(objective: Objective, x0: PyTree, data: PyTree) -> bool:
    return is_distributed((x0, data)) or _stored_bytes(objective, x0, data) > _WORKING_BYTES


def _stored_bytes(objective: Objective, x0: PyTree, data: PyTree) -> int:
    """What a gradient on all the rows stores, beyond a copy of the data. Forward mode stores nothing."""

    def size_of(tree: PyTree) -> int:
        return sum(leaf.size * jax.typeof(leaf).dtype.itemsize for leaf in jax.tree.leaves(tree))

    pullback = attempt(lambda x, data: jax.vjp(lambda x: _value(objective, x, data), x)[1], x0, data)
    return 0 if pullback is None else size_of(pullback.shapes) - size_of(data)


def _value(objective: Objective, x: PyTree, batch: PyTree) -> Array:
    output, _ = objective.on_batch(batch).output_and_aux(x)
    return output


def within_memory(objective: Objective, x0: PyTree, data: PyTree, least: int) -> Objective:
    """The loss on all the rows. If its gradient would store too much, it is summed in chunks of ``least`` or more."""
    rows, stored = count_rows(data), _stored_bytes(objective, x0, data)
    shards = math.gcd(rows, devices(data))
    height, size = rows // shards, max(-(-least // shards), rows * _WORKING_BYTES // max(stored, 1))
    if size >= height:
        return objective.on_batch(data)

    def part(x: PyTree, start: Any, length: int) -> Array:
        def cut(array: Array) -> Array:
            """The same rows of every device's shard, so that none has to move."""
            each = lax.dynamic_slice_in_dim(array.reshape(shards, height, *array.shape[1:]), start, length, axis=1)
            return each.reshape(shards * length, *array.shape[1:])

        return _value(objective, x, jax.tree.map(cut, data)) * (length / height)

    def chunked(x: PyTree) -> Any:
        left = height % size
        total = jnp.sum(lax.map(jax.checkpoint(lambda i: part(x, i, size)), jnp.arange(0, height - left, size)))
        total += jax.checkpoint(lambda: part(x, height - left, left))() if left else 0
        if not objective.has_aux:
            return total
        _, aux = objective.on_batch(data).output_and_aux(x)
        return total, aux

    return objective._replace(fun=chunked, args=(), held=NOTHING_HELD)
