"""The Bregman divergence."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from .._data import pytrees
from .._data.layout import Layout
from .._jax.module import PyTree


def bregman(f: Callable[[PyTree], Array], x: PyTree, z: PyTree) -> Array:
    """``f(x) − f(z) − ⟨x − z, ∇f(z)⟩``: how far ``f`` at ``x`` lies above its tangent at ``z``.

    ``f`` is any differentiable function with a real scalar value. ``x`` and ``z`` are pytrees of the same shapes.

    >>> print(jl.bregman(lambda x: jnp.sum(x**2), jnp.array([1.0, 2.0]), jnp.array([4.0, 6.0])))
    25.0
    """
    (x, z), _, held = pytrees.variables((x, z))
    x_layout = Layout.of(x)
    z_layout = Layout.of(z)
    x_form = (x_layout.treedef, x_layout.shapes)
    z_form = (z_layout.treedef, z_layout.shapes)
    if x_form != z_form:
        raise ValueError(f"x and z must have the same structure and shapes, but got {x_form} and {z_form}.")
    layout = x_layout._replace(dtypes=tuple(map(jnp.promote_types, x_layout.dtypes, z_layout.dtypes)))
    x = layout.ravel(x)
    z = layout.ravel(z)

    def at(vector: Array) -> Array:
        tree, _ = held.restore((layout.unravel(vector),) * 2)  # the held leaves are those of the pair (x, z)
        return f(tree)

    value, gradient = jax.value_and_grad(at)(z)
    # An entry that does not move adds nothing, even on the edge of f's domain, where the slope is infinite.
    gradient = jnp.where((x == z) & ~jnp.isfinite(gradient), 0, gradient)
    return at(x) - value - jnp.sum((x - z) * gradient)
