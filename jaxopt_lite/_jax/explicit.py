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

    A part of it takes the sharding of an argument of the same form, as ``x`` does that of ``x0``, or else that of any
    sharded array of its shape, or else, as a matrix, that of the rows of one of its height. The rest is replicated.
    """
    sharded = [array for array in arrays if any(spec(array))]
    if not sharded:
        return function(arrays)
    whole = [arg for arg in args if all(isinstance(leaf, Array) for leaf in jax.tree.leaves(arg))]
    models = {form(model): jax.tree.map(spec, model) for model in sharded + whole}
    by_height = {len(array): PartitionSpec(spec(array)[0]) for array in sharded if array.ndim == 2}

    def spec_for(part: Any) -> Any:
        of_rows = by_height.get(part.shape[0]) if getattr(part, "ndim", 0) == 2 else None
        return models.get(form(part), of_rows or PartitionSpec())

    mesh, traced = jax.typeof(sharded[0]).sharding.mesh, jax.jit(function)
    with use_abstract_mesh(mesh):
        shapes = jax.eval_shape(auto_axes(traced, axes=mesh.explicit_axes, out_sharding=PartitionSpec()), arrays)
        specs = jax.tree.map(spec_for, shapes, is_leaf=lambda part: form(part) in models)
        return auto_axes(traced, axes=mesh.explicit_axes, out_sharding=specs)(arrays)
