"""A pytree of data, rows first."""

from typing import Any

import jax
import numpy as np
from jax import Array

from .._jax.module import PyTree, is_array
from . import pytrees
from .arrays import gather


def checked_rows(data: PyTree, dtype: Any) -> PyTree:
    """Convert the data's tables and lists of numbers to arrays, and check that they have equally many rows."""

    def is_table(node: Any) -> bool:
        """Return whether this is a nested list of numbers or a sparse matrix, which must not be taken apart."""
        if isinstance(node, list):
            return bool(node) and (np.isscalar(node[0]) or (isinstance(node[0], list) and is_table(node[0])))
        return hasattr(node, "todense")

    def convert(path: Any, leaf: Any) -> Any:
        if hasattr(leaf, "todense"):
            raise TypeError("data cannot hold a sparse matrix. Make it dense, or pass its rows' indices and values.")
        if isinstance(leaf, list):
            try:
                leaf = np.asarray(leaf)
            except ValueError:
                raise ValueError("A list in data has rows of unequal lengths. Put its parts in a tuple.") from None
            leaf = leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf
        leaf = pytrees.arguments(f"data{jax.tree_util.keystr(path)}", leaf, dtype)
        if not is_array(leaf) or not leaf.ndim:
            raise TypeError(f"data must hold numeric arrays, rows first, but holds {leaf!r}. Pass constants in args.")
        return leaf

    data = jax.tree.map_with_path(convert, data, is_leaf=is_table)
    lengths = {f"data{jax.tree_util.keystr(path)}": len(leaf) for path, leaf in jax.tree.leaves_with_path(data)}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"The arrays of data must have the same number of rows, but {found}. Pass the rest in args.")
    if not any(lengths.values()):
        raise ValueError("data is empty. It needs at least one row.")
    return data


def count_rows(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def take_rows(data: PyTree, indices: Array) -> PyTree:
    return jax.tree.map(lambda a: gather(a, indices), data)
