"""The construction of `Equations` from the user's function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from .._core.blocks import blocks
from .._data.layout import Layout
from .._jax.module import PyTree, is_array
from .._jax.tracing import Traced
from .equations import Equations
from .objective import Objective


def system(objective: Objective, x0: PyTree, term: PyTree, is_map: bool) -> Equations:
    """The problem on the vector ``Layout.of(x0).ravel(x0)``."""
    layout = Layout.of(x0)
    dtypes = list(layout.dtypes)
    size = sum(layout.sizes)

    def of_vector(vector: Array) -> tuple[Array, PyTree]:
        x = layout.unravel(vector)
        output, aux = objective.output_and_aux(x)
        leaves = _image(output, x) if is_map else _residuals(output, size)
        dtypes.extend(leaf.dtype for leaf in leaves)
        return Layout.of(leaves).ravel(leaves).astype(layout.dtype), aux

    vector = jax.ShapeDtypeStruct((size,), layout.dtype)
    function = Traced.of(of_vector, vector)  # which adds the output's dtypes to the list
    eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
    problem = Equations(blocks(term, x0), layout, function, is_map, eps=eps).with_its_modes(vector)
    if problem.term is not None and problem.bounds(layout.ravel(x0)) is None:
        raise ValueError(
            f"Equations take only Box and NonNegative as a term, but got {problem.term}. Write any other constraint "
            "as an equation, or use least_squares."
        )
    return problem


def on_variables(objective: Objective) -> Objective:
    """A map with the held leaves taken out of its image, since JAX cannot trace a function or a string."""
    fun = objective.fun
    held = objective.held

    def image(*inputs: Any) -> Any:
        output = fun(*inputs)
        is_pair = objective.has_aux and isinstance(output, tuple | list) and len(output) == 2
        return (held.remove(output[0]), output[1]) if is_pair else held.remove(output)

    return objective._replace(fun=image) if held.leaves else objective


def _floats(leaf: Any) -> Array:
    if not (is_array(leaf) or isinstance(leaf, float)) or not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
        raise TypeError(f"fun must return floating-point arrays, but returned {getattr(leaf, 'dtype', repr(leaf))}.")
    return jnp.asarray(leaf)


def _residuals(output: PyTree, unknowns: int) -> list[Array]:
    leaves = list(map(_floats, jax.tree.leaves(output)))
    equations = sum(Layout.of(leaves).sizes)
    if equations != unknowns:
        hint = " For a fun that returns (residual, aux), root takes has_aux=True." if isinstance(output, tuple) else ""
        raise ValueError(
            f"There must be as many equations as unknowns, but there are {equations} for {unknowns}, counting a "
            f"complex number as two. Use least_squares for such a system.{hint}"
        )
    return leaves


def _image(output: PyTree, x: PyTree) -> list[Array]:
    structure: Any
    given, structure = jax.tree.flatten_with_path(x)
    if jax.tree.structure(output) != structure:
        hint = " If it returns (image, aux), pass has_aux=True." if isinstance(output, tuple) else ""
        raise ValueError(
            f"A map must return the structure that it takes, {structure}, but fun returned "
            f"{jax.tree.structure(output)}.{hint}"
        )

    def checked(path: Any, old: Array, new: Array) -> Array:
        if new.shape != old.shape:
            raise ValueError(
                f"A map must keep the shape of x{keystr(path)}, but fun changed it from {old.shape} to {new.shape}. "
                "Start with the shape that fun returns."
            )
        if np.iscomplexobj(new) and not np.iscomplexobj(old):
            raise TypeError(f"fun makes x{keystr(path)} complex. Give it a complex start.")
        return new + 0j if np.iscomplexobj(old) else new

    return [checked(path, old, _floats(new)) for (path, old), new in zip(given, jax.tree.leaves(output), strict=True)]
