"""The pytrees that users pass in, as arrays of the right dtypes."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from .._jax.module import Module, PyTree, is_array, is_weakly_typed, static
from .._jax.tracing import is_traced
from . import host


class Held(Module):
    """The leaves of ``x0`` that cannot be optimised. The variables have None in their places."""

    leaves: dict[int, Any]
    treedef: Any = static()

    def restore(self, x: PyTree) -> PyTree:
        if not self.leaves:
            return x
        free = iter(jax.tree.leaves(x))
        places = range(self.treedef.num_leaves)
        return self.treedef.unflatten([self.leaves[i] if i in self.leaves else next(free) for i in places])

    def remove(self, tree: PyTree) -> PyTree:
        """Undo `restore`. A tree of another structure is left as it is."""
        leaves, treedef = jax.tree.flatten(tree)
        free = [None if i in self.leaves else leaf for i, leaf in enumerate(leaves)]
        return jax.tree.unflatten(treedef, free) if treedef == self.treedef else tree


NOTHING_HELD = Held({}, None)


def variables(x0: PyTree) -> tuple[PyTree, Any, Held]:
    """Return ``x0`` as arrays of floats, the real dtype for Python numbers used with them, and the held leaves."""
    with_paths, treedef = jax.tree.flatten_with_path(x0)
    leaves = [leaf for _, leaf in with_paths]
    converted = [_optimisable(path, leaf) for path, leaf in with_paths]
    arrays = {i: array for i, array in enumerate(converted) if array is not None}
    if not leaves or (arrays and not any(array.size for array in arrays.values())):
        raise ValueError("x0 is empty. It needs at least one number to optimise.")
    if not arrays:
        raise TypeError(f"x0 must be a pytree with some arrays or numbers to optimise, but holds only {leaves}.")

    # Floating-point arrays keep their dtypes. Python numbers and integer arrays take the widest of those.
    typed = {i for i, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.inexact) and hasattr(leaves[i], "__array__")}
    widest = functools.reduce(jnp.promote_types, {arrays[i].dtype for i in typed}, np.dtype("float32"))
    dtype = jnp.finfo(jax.dtypes.canonicalize_dtype(widest if typed else float)).dtype

    def convert(i: int) -> Any:
        array = arrays.get(i)
        if array is None:
            return None
        if i in typed:
            return array.astype(array.dtype) if is_weakly_typed(array) else array
        return array.astype(np.result_type(dtype, np.complex64) if array.dtype.kind == "c" else dtype)

    held = {i: leaf for i, leaf in enumerate(leaves) if i not in arrays}
    x = jax.tree.unflatten(treedef, map(convert, range(len(leaves))))
    return x, dtype, Held(held, treedef) if held else NOTHING_HELD


def _optimisable(path: Any, leaf: Any) -> Any:
    """Return the leaf as an array, or None if it is to be held fixed."""
    if isinstance(leaf, jax.Array):
        array: Any = leaf
    elif callable(leaf) or isinstance(leaf, str | bytes):
        return None
    else:
        array = host.as_numpy(f"x0{keystr(path)}", leaf)
    if array.dtype == object and _hides_numbers(leaf):
        raise TypeError(
            f"x0{keystr(path)} is a {type(leaf).__name__}, whose numbers JAX cannot see. "
            "Convert it to an array of floats, or register its class as a pytree."
        )
    is_raw_key = array.dtype == np.uint32 and array.shape[-1:] == (2,)  # as jax.random.PRNGKey makes them
    return array if jnp.issubdtype(array.dtype, jnp.number) and not is_raw_key else None


def _hides_numbers(leaf: Any) -> bool:
    parts = getattr(leaf, "__dict__", {}).values()
    return isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__") or any(map(is_array, parts))


def arguments(name: str, tree: PyTree, dtype: Any) -> PyTree:
    """Convert the tree's floats and tables to arrays. A float and an array of the same value then compile once."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            if not (is_weakly_typed(leaf) and leaf.dtype.kind == "f"):
                return leaf
            # A cast on the device costs as much as a small solve.
            return leaf.astype(dtype) if leaf.ndim or is_traced(leaf) else np.asarray(leaf, dtype)
        if isinstance(leaf, float):
            return dtype.type(leaf)
        if hasattr(leaf, "__array__") and not isinstance(leaf, type | str):
            return _table(name + keystr(path), leaf)
        try:
            hash(leaf)
        except TypeError:
            if callable(leaf):
                return functools.partial(leaf)
            raise TypeError(
                f"{name}{keystr(path)} is a {type(leaf).__name__}, which can be neither traced nor hashed. "
                "Pass arrays or a registered pytree (for sparse data, a jax.experimental.sparse.BCOO)."
            ) from None
        return leaf

    with_paths, treedef = jax.tree.flatten_with_path(tree)
    return jax.tree.unflatten(treedef, [convert(*pair) for pair in with_paths])


def _table(name: str, value: Any) -> np.ndarray:
    array = host.as_numpy(name, value)
    if array.dtype.kind in "SUMm":
        raise TypeError(f"{name} holds {array.dtype}, but JAX takes only numbers. Encode it as numbers first.")
    array = array.astype(float) if array.dtype == object else array
    host.check_integers(name, array)
    if array.dtype.kind == "f":
        host.check_digits(name, array, host.LARGEST_WHOLE)  # smaller numbers may be settings that nearly agree
    return array


def settings(tree: PyTree, dtype: Any) -> PyTree:
    """Cast the floats of terms, solvers and rules to the dtype of the variables."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return dtype.type(leaf)
        return leaf.astype(dtype) if is_array(leaf) and leaf.dtype.kind == "f" else leaf

    leaves, treedef = jax.tree.flatten(tree)
    return jax.tree.unflatten(treedef, map(convert, leaves))
