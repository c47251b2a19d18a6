"""The pytrees that users pass in, as arrays of the right dtypes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.module import PyTree, is_array, is_weakly_typed
from .._jax.tracing import is_traced


def variables(x0: PyTree) -> tuple[PyTree, Any]:
    """``x0`` as arrays of floats, and the real dtype that Python numbers take beside them."""
    leaves, treedef = jax.tree.flatten(x0)
    untyped = [isinstance(leaf, int | float | complex) and not is_array(leaf) for leaf in leaves]
    arrays = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
    for array in arrays:
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise TypeError(f"x0 must be a pytree of arrays or numbers, but holds {array!r}.")
    if not any(array.size for array in arrays):
        raise ValueError("x0 is empty. It needs at least one number to optimise.")

    inexact = [jnp.issubdtype(array.dtype, jnp.inexact) for array in arrays]
    typed = [a.dtype for a, floats, free in zip(arrays, inexact, untyped, strict=True) if floats and not free]
    widest = functools.reduce(jnp.promote_types, typed, np.dtype("float32")) if typed else float
    dtype = jnp.finfo(jax.dtypes.canonicalize_dtype(widest)).dtype

    def convert(array: Any, floats: bool, free: bool) -> Any:
        if floats and not free:
            return array.astype(array.dtype) if is_weakly_typed(array) else array
        return array.astype(np.result_type(dtype, np.complex64) if array.dtype.kind == "c" else dtype)

    return jax.tree.unflatten(treedef, map(convert, arrays, inexact, untyped)), dtype


def arguments(tree: PyTree, dtype: Any) -> PyTree:
    """The tree with its floats and tables as arrays. A float and an array of the same value then compile once."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            if not (is_weakly_typed(leaf) and leaf.dtype.kind == "f"):
                return leaf
            # A cast on the device costs as much as a small solve.
            return leaf.astype(dtype) if leaf.ndim or is_traced(leaf) else np.asarray(leaf, dtype)
        if isinstance(leaf, float):
            return dtype.type(leaf)
        if hasattr(leaf, "__array__") and not isinstance(leaf, type | str):
            array = np.asarray(leaf)
            return array.astype(float) if array.dtype == object else array
        try:
            hash(leaf)
        except TypeError:
            raise TypeError(
                f"A {type(leaf).__name__} can be neither traced nor hashed, so it cannot be fun or be in args. "
                "Pass arrays or a registered pytree (for sparse data, a jax.experimental.sparse.BCOO)."
            ) from None
        return leaf

    return jax.tree.map(convert, tree)


def settings(tree: PyTree, dtype: Any) -> PyTree:
    """The floats of terms, solvers and rules, in the precision of the variables."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float):
            return dtype.type(leaf)
        return leaf.astype(dtype) if is_array(leaf) and leaf.dtype.kind == "f" else leaf

    return jax.tree.map(convert, tree)
