"""A pytree of data, rows first."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import _inputs
from ._core.module import PyTree, is_array
from ._core.sharding import devices

_WORKING_BYTES = 2**28  # what a gradient on the whole data may store on a device, beyond a copy of the data


def checked(data: PyTree, dtype: Any) -> PyTree:
    """The data with its tables and its lists of numbers as arrays."""

    def is_table(node: Any) -> bool:
        """Whether this is a list of numbers or of such lists, or something sparse that must not be taken apart."""
        if isinstance(node, list):
            return bool(node) and (np.isscalar(node[0]) or (isinstance(node[0], list) and is_table(node[0])))
        return hasattr(node, "todense")

    def convert(leaf: Any) -> Any:
        if hasattr(leaf, "todense"):
            raise TypeError("data cannot hold a sparse matrix. Make it dense, or pass its rows' indices and values.")
        if isinstance(leaf, list):
            try:
                leaf = np.asarray(leaf)
            except ValueError:
                raise ValueError("A list in data has rows of unequal lengths. Put its parts in a tuple.") from None
            leaf = leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf
        leaf = _inputs.arguments(leaf, dtype)
        if not is_array(leaf) or not leaf.ndim or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SUMm"):
            raise TypeError(f"data must hold numeric arrays, rows first, but holds {leaf!r}. Pass constants in args.")
        return leaf

    data = jax.tree.map(convert, data, is_leaf=is_table)
    lengths = {f"data{jax.tree_util.keystr(path)}": len(leaf) for path, leaf in jax.tree.leaves_with_path(data)}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"The arrays of data must have the same number of rows, but {found}. Pass the rest in args.")
    if not any(lengths.values()):
        raise ValueError("data is empty. It needs at least one row.")
    return data


def count(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def take(data: PyTree, indices: Array) -> PyTree:
    return jax.tree.map(lambda a: a.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False), data)


def within_memory(objective: _inputs.Objective, x0: PyTree, data: PyTree, least: int) -> _inputs.Objective:
    """The loss on all the rows. If its gradient would store too much, it is summed in chunks of ``least`` or more."""
    rows = count(data)

    def value(x: PyTree, batch: PyTree) -> Array:
        output = objective.fun(x, batch, *objective.args)
        return output[0] if objective.has_aux else output

    def size_of(tree: PyTree) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    stored = size_of(jax.eval_shape(lambda x: jax.vjp(lambda x: value(x, data), x)[1], x0)) - size_of(data)
    shards = math.gcd(rows, devices(data))
    height, size = rows // shards, max(-(-least // shards), rows * _WORKING_BYTES // max(stored, 1))
    if size >= height:
        return objective._replace(args=(data, *objective.args))

    def part(x: PyTree, start: Any, length: int) -> Array:
        def cut(array: Array) -> Array:
            """The same rows of every device's shard, so that none has to move."""
            each = lax.dynamic_slice_in_dim(array.reshape(shards, height, *array.shape[1:]), start, length, axis=1)
            return each.reshape(shards * length, *array.shape[1:])

        return value(x, jax.tree.map(cut, data)) * (length / height)

    def chunked(x: PyTree) -> Any:
        left = height % size
        total = jnp.sum(lax.map(jax.checkpoint(lambda i: part(x, i, size)), jnp.arange(0, height - left, size)))
        total += jax.checkpoint(lambda: part(x, height - left, left))() if left else 0
        return (total, objective.fun(x, data, *objective.args)[1]) if objective.has_aux else total

    return objective._replace(fun=chunked, args=())
