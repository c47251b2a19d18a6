"""The map between a user's pytree and the one real vector that solvers work on."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._jax.module import PyTree


class Layout(NamedTuple):
    """The structure, shapes and dtypes of a pytree. A complex entry takes two entries of the vector."""

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]

    @staticmethod
    def of(tree: PyTree) -> "Layout":
        leaves, treedef = jax.tree.flatten(tree)
        return Layout(treedef, tuple(leaf.shape for leaf in leaves), tuple(leaf.dtype for leaf in leaves))

    @property
    def dtype(self) -> Any:
        """The vector's dtype: the widest of the leaves', and at least float32."""
        return jnp.finfo(jnp.result_type(jnp.float32, *self.dtypes)).dtype

    @property
    def sizes(self) -> list[int]:
        return [math.prod(s) * (2 if d.kind == "c" else 1) for s, d in zip(self.shapes, self.dtypes, strict=True)]

    def zeros(self) -> PyTree:
        return self.treedef.unflatten(map(jnp.zeros, self.shapes, self.dtypes))

    def ravel(self, tree: PyTree) -> Array:
        def piece(leaf: Array, dtype: Any) -> Array:
            parts = jnp.stack([leaf.real, leaf.imag], -1) if dtype.kind == "c" else leaf
            return jnp.ravel(parts).astype(self.dtype)

        return jnp.concatenate(list(map(piece, jax.tree.leaves(tree), self.dtypes)))

    def unravel(self, vector: Array) -> PyTree:
        def leaf(piece: Array, shape: tuple[int, ...], dtype: Any) -> Array:
            entries = jax.lax.complex(piece[0::2], piece[1::2]) if dtype.kind == "c" else piece
            return entries.reshape(shape).astype(dtype)

        return self.treedef.unflatten(map(leaf, jax.lax.split(vector, self.sizes), self.shapes, self.dtypes))
