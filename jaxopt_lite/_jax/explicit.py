"""Explicit mesh axes. The library works with them made automatic, so that no operation of its own names a sharding."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.core import Tracer
from jax.sharding import PartitionSpec, auto_axes, get_abstract_mesh, reshard, use_abstract_mesh

from .module import form


def spec(leaf: Any) -> PartitionSpec:
    """The explicit axes over which each dimension is sharded."""
    return jax.typeof(leaf).sharding.spec if isinstance(leaf, Array) else PartitionSpec()


def on_mesh(arrays: list[Any]) -> list[Any]:
    """Put tracers on the mesh in force. Otherwise an eager derivative would come back with automatic axes."""
    if not get_abstract_mesh().explicit_axes:
        return arrays
    return [reshard(a, spec(a)) if isinstance(a, Tracer) else a for a in arrays]


def automatic(function: Callable[[list[Array]], Any], arrays: list[Array], args: tuple[Any, ...]) -> Any:
    """``function(arrays)`` with automatic axes. The output is sharded after ``args``, the pytrees that hold the arrays.

    Each part of the output takes the first of these shardings that applies, and is otherwise replicated:

    1. that of an argument with the same structure and shapes, as ``x`` takes that of ``x0``;
    2. that of a sharded array of the same shape;
    3. for a matrix, the row sharding of a matrix of the same height.
    """
    sharded = [array for array in arrays if any(spec(array))]
    if not sharded:
        return function(arrays)
    array_trees = [arg for arg in args if all(isinstance(leaf, Array) for leaf in jax.tree.leaves(arg))]
    by_form = {form(tree): jax.tree.map(spec, tree) for tree in sharded + array_trees}
    by_height = {len(array): PartitionSpec(spec(array)[0]) for array in sharded if array.ndim == 2}

    def spec_for(part: Any) -> Any:
        row_spec = by_height.get(part.shape[0]) if getattr(part, "ndim", 0) == 2 else None
        return by_form.get(form(part), row_spec or PartitionSpec())

    mesh = jax.typeof(sharded[0]).sharding.mesh
    traced = jax.jit(function)
    with use_abstract_mesh(mesh):
        shapes = jax.eval_shape(auto_axes(traced, axes=mesh.explicit_axes, out_sharding=PartitionSpec()), arrays)
        specs = jax.tree.map(spec_for, shapes, is_leaf=lambda part: form(part) in by_form)
        return auto_axes(traced, axes=mesh.explicit_axes, out_sharding=specs)(arrays)
