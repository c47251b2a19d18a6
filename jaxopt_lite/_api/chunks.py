"""The loss on all the rows of the data, within a bounded memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.pytrees import NOTHING_HELD
from .._data.rows import count_rows
from .._jax.compilation import compiled_setup
from .._jax.module import PyTree
from .._jax.sharding import devices, is_distributed
from .._jax.tracing import attempt
from .._problems.objective import Objective

_WORKING_BYTES = 2**28  # the most that a gradient on the whole data may store on a device, beyond a copy of the data


def traced_for_batches(objective: Objective, x0: PyTree, data: PyTree, size: int) -> tuple[Objective, int | None]:
    """Trace the objective for all the rows and for batches of this size. Also return `_stored_bytes`.

    Bytes within the limit are given as 0, so that they make no small solve compile again.
    Sharded inputs give None: `within_memory` measures those inside the solve.
    """
    stored = None
    if not is_distributed((x0, data)):
        traced = objective.traced_for(x0, data, batch_sizes={size, count_rows(data) % size} - {0})
        stored = compiled_setup(_stored_bytes, traced, x0, data)  # so that a later call traces no gradient
        if stored <= _WORKING_BYTES:
            return traced, 0
    return objective.traced_for(x0, data), stored  # The sizes of the chunks are known only inside the solve.


def _stored_bytes(objective: Objective, x0: PyTree, data: PyTree) -> int:
    """The bytes that a gradient on all the rows stores, beyond a copy of the data. Forward mode stores none."""

    def size_of(tree: PyTree) -> int:
        return sum(leaf.size * jax.typeof(leaf).dtype.itemsize for leaf in jax.tree.leaves(tree))

    pullback = attempt(lambda x, data: jax.vjp(lambda x: _value(objective, x, data), x)[1], x0, data)
    return 0 if pullback is None else size_of(pullback.shapes) - size_of(data)


def _value(objective: Objective, x: PyTree, batch: PyTree) -> Array:
    output, _ = objective.on_batch(batch).output_and_aux(x)
    return output


def within_memory(objective: Objective, x0: PyTree, data: PyTree, min_rows: int, stored: int | None) -> Objective:
    """The loss on all the rows. If its gradient would store too much, it is summed in chunks of ``min_rows`` or more.

    ``stored`` comes from `traced_for_batches`.
    """
    if stored is None:
        stored = _stored_bytes(objective, x0, data)
    rows = count_rows(data)
    shards = math.gcd(rows, devices(data))
    shard_rows = rows // shards
    rows_that_fit = rows * _WORKING_BYTES // max(stored, 1)
    chunk_rows = max(math.ceil(min_rows / shards), rows_that_fit)  # from each shard
    if chunk_rows >= shard_rows:
        return objective.on_batch(data)

    def part(x: PyTree, start: Any, length: int) -> Array:
        def cut(array: Array) -> Array:
            """Take the same rows of every device's shard, so that none has to move."""
            by_shard = array.reshape(shards, shard_rows, *array.shape[1:])
            chunk = lax.dynamic_slice_in_dim(by_shard, start, length, axis=1)
            return chunk.reshape(shards * length, *array.shape[1:])

        return _value(objective, x, jax.tree.map(cut, data)) * (length / shard_rows)

    def chunked(x: PyTree) -> Any:
        remainder = shard_rows % chunk_rows
        starts = jnp.arange(0, shard_rows - remainder, chunk_rows)
        total = jnp.sum(lax.map(jax.checkpoint(lambda start: part(x, start, chunk_rows)), starts))
        total += jax.checkpoint(lambda: part(x, shard_rows - remainder, remainder))() if remainder else 0
        if not objective.has_aux:
            return total
        _, aux = objective.on_batch(data).output_and_aux(x)
        return total, aux

    return objective._replace(fun=chunked, args=(), held=NOTHING_HELD)
