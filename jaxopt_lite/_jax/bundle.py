"""A pytree packed into a few arrays. Each array that a compiled function returns costs as much as a small step.

Unpacked, the loop's state adds 0.13 ms to an eager solve of 0.9 ms.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .module import PyTree, split

SMALL_ARRAY = 4096  # up to this many entries, sending an array to the device again costs less than keeping it there


class Bundle(NamedTuple):
    small: list[Array]  # the small leaves of each dtype, joined
    others: dict[int, Array]  # the large leaves, by their index in the tree


class Bundler:
    """Packs trees of the given shapes in compiled code, and unpacks them on the host."""

    def __init__(self, shapes: PyTree) -> None:
        self.treedef: Any
        self.shapes, self.treedef = jax.tree.flatten(shapes)
        small = [i for i, leaf in enumerate(self.shapes) if _is_small(leaf)]
        dtypes = dict.fromkeys(self.shapes[i].dtype for i in small)
        self.groups = [[i for i in small if self.shapes[i].dtype == dtype] for dtype in dtypes]

    def zeros(self, inputs: PyTree) -> list[Any]:
        """Make placeholder leaves. Large ones go on the inputs' device, so that real leaves need no new compilation."""

        def zeros_like(leaf: jax.ShapeDtypeStruct) -> Any:
            if _is_small(leaf):
                return np.zeros(leaf.shape, leaf.dtype)
            zeros, _ = lax.optimization_barrier((jnp.zeros_like(leaf), arrays))  # JAX ignores where unused inputs are
            return zeros

        arrays, _ = split(inputs)
        return list(map(zeros_like, self.shapes))

    def tree(self, leaves: list[Array]) -> PyTree:
        return self.treedef.unflatten(leaves)

    def bundle(self, tree: PyTree) -> Bundle:
        others = dict(enumerate(jax.tree.leaves(tree)))
        small = [jnp.concatenate([jnp.ravel(others.pop(i)) for i in group]) for group in self.groups]
        return Bundle(small, others)

    def leaves(self, bundle: Bundle) -> list[Any]:
        leaves: dict[int, Any] = dict(bundle.others)
        for group, joined in zip(self.groups, bundle.small, strict=True):
            *pieces, _ = np.split(np.asarray(joined), np.cumsum([self.shapes[i].size for i in group]))
            leaves |= {i: piece.reshape(self.shapes[i].shape) for i, piece in zip(group, pieces, strict=True)}
        return [leaves[i] for i in range(len(self.shapes))]


def _is_small(leaf: jax.ShapeDtypeStruct) -> bool:
    return leaf.size <= SMALL_ARRAY and isinstance(leaf.dtype, np.dtype)  # a random key has no NumPy form
