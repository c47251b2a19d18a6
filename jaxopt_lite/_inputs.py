"""From what the user passed to a `Problem`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from ._core.layout import Layout
from ._core.module import PyTree, is_array
from ._core.problem import Problem, Traced
from ._core.sharding import as_given, joined
from .terms._tree import blocks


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
            return array.astype(array.dtype) if getattr(array, "weak_type", False) else array
        return array.astype(np.result_type(dtype, np.complex64) if array.dtype.kind == "c" else dtype)

    return jax.tree.unflatten(treedef, map(convert, arrays, inexact, untyped)), dtype


def arguments(tree: PyTree, dtype: Any) -> PyTree:
    """The tree with its floats and tables as arrays. A float and an array of the same value then compile once."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            if not (jax.typeof(leaf).weak_type and leaf.dtype.kind == "f"):
                return leaf
            # A cast on the device costs as much as a small solve.
            return leaf.astype(dtype) if leaf.ndim or isinstance(leaf, Tracer) else np.asarray(leaf, dtype)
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


class Objective(NamedTuple):
    """The user's function with its arguments."""

    fun: Callable[..., Any]
    args: tuple[Any, ...]
    has_aux: bool = False
    least_squares: bool = False

    @staticmethod
    def checked(fun: Any, args: Any, dtype: Any, has_aux: bool, least_squares: bool) -> "Objective":
        if not callable(fun):
            raise TypeError(f"fun must be a function, but got {type(fun).__name__}.")
        if not isinstance(args, tuple):
            raise TypeError(
                f"args must be a tuple, but got {type(args).__name__}. For one argument write args=(value,)."
            )
        return Objective(arguments(fun, dtype), arguments(args, dtype), bool(has_aux), least_squares)

    def called_on(self, *leading: PyTree) -> "Objective":
        """The objective for calls on pytrees that are sharded as these are, followed by ``args``."""
        return self._replace(fun=as_given(self.fun, *leading, *self.args))

    def problem(self, x0: PyTree, term: PyTree, unrolled: bool = False) -> Problem:
        """The problem on the vector ``Layout.of(x0).ravel(x0)``. ``fun`` is traced here, once."""
        layout = Layout.of(x0)
        dtypes = list(layout.dtypes)

        def flat(vector: Array) -> tuple[Array, PyTree]:
            output, aux = self.fun(layout.unravel(vector), *self.args), None
            if self.has_aux:
                if not isinstance(output, tuple | list) or len(output) != 2:
                    raise TypeError("With has_aux=True, fun must return a pair (value, aux).")
                output, aux = output
            output = _residuals(output) if self.least_squares else _scalar(output)
            dtypes.extend(leaf.dtype for leaf in jax.tree.leaves(output))
            if self.least_squares:
                output = joined([Layout.of(leaf).ravel(leaf) for leaf in output])
            return output.astype(layout.dtype), aux

        function = Traced.of(flat, jax.ShapeDtypeStruct((sum(layout.sizes),), layout.dtype))
        eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        return Problem(function, blocks(term, x0), eps, self.least_squares, unrolled, layout)


def _scalar(output: Any) -> Array:
    if not (is_array(output) or isinstance(output, float)):
        hint = " If it returns (value, aux), pass has_aux=True." if isinstance(output, tuple) else ""
        raise TypeError(f"fun must return a scalar, but returned a {type(output).__name__}.{hint}")
    output = jnp.asarray(output)
    if output.ndim:
        raise TypeError(
            f"fun must return a scalar, but returned shape {output.shape}. Sum it, or use least_squares for residuals."
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"fun must return a real floating-point scalar, but returned {output.dtype}.")
    return output


def _residuals(output: Any) -> list[Array]:
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(output)]
    if not any(leaf.size for leaf in leaves) or not all(jnp.issubdtype(a.dtype, jnp.inexact) for a in leaves):
        raise TypeError(f"residual must return floating-point arrays with at least one entry, but returned {output}.")
    return leaves
