"""Explicit mesh axes. The library works with them made automatic, so that no operation of its own names a sharding."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.core import Tracer
from jax.sharding import PartitionSpec, auto_axes, explicit_axes, get_abstract_mesh, reshard, use_abstract_mesh

# While the axes are automatic: the caller's mesh, and the sharding that the caller gave to each form of pytree.
_caller: contextvars.ContextVar[tuple[Any, dict[Any, Any]] | None] = contextvars.ContextVar("caller", default=None)


class _Sharded(Exception):
    """Carries an array that a function closes over, when it is the first sign that anything is sharded."""


def on_mesh(arrays: list[Any]) -> list[Any]:
    """Put tracers on the mesh in force. Otherwise an eager derivative would come back with automatic axes."""
    if not get_abstract_mesh().explicit_axes:
        return arrays
    return [reshard(a, _spec(a)) if isinstance(a, Tracer) else a for a in arrays]


def partitioned(function: Callable[[list[Array]], Any], arrays: list[Array], args: tuple[Any, ...]) -> Any:
    """``function(arrays)``, under ``jit``. The output is sharded after ``args``, the pytrees that hold the arrays."""
    sharded = [array for array in arrays if any(_spec(array))]
    if not sharded:
        try:
            return function(arrays)
        except _Sharded as found:
            sharded = list(found.args)

    # A part takes the sharding of the argument of its form, as x does that of x0, or else of any array of its shape.
    whole = [arg for arg in args if all(isinstance(leaf, Array) for leaf in jax.tree.leaves(arg))]
    models = {_form(model): jax.tree.map(_spec, model) for model in sharded + whole}
    mesh, traced = jax.typeof(sharded[0]).sharding.mesh, jax.jit(function)
    token = _caller.set((mesh, models))
    try:
        with use_abstract_mesh(mesh):
            shapes = jax.eval_shape(auto_axes(traced, axes=mesh.explicit_axes, out_sharding=PartitionSpec()), arrays)
            return auto_axes(traced, axes=mesh.explicit_axes, out_sharding=_specs(shapes, models))(arrays)
    finally:
        _caller.reset(token)


def as_written(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function. One that names an axis, or closes over an array that has some, gets them back."""
    if (caller := _caller.get()) is None:
        return function(*args)
    try:
        return function(*args)
    except Exception:  # JAX has no one type for this, and a fault of another kind will only recur
        (mesh, models), (leaves, treedef) = caller, jax.tree.flatten(args)
    specs = jax.tree.leaves(_specs(args, models))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Array)}

    def call(arrays: dict[int, Array]) -> Any:
        return function(*treedef.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves)))

    return explicit_axes(call, axes=mesh.explicit_axes, in_sharding=({i: specs[i] for i in arrays},))(arrays)


def adopted(constants: list[Array]) -> Callable[[], list[Array]] | None:
    """Give automatic axes to any constants that have explicit ones, and return a function that changes them back."""
    foreign = {i: c for i, c in enumerate(constants) if jax.typeof(c).sharding.mesh.explicit_axes}
    if (caller := _caller.get()) is None:
        if sharded := [c for c in foreign.values() if any(_spec(c))]:
            raise _Sharded(*sharded)
        return None
    if not foreign or get_abstract_mesh().explicit_axes:
        return None
    ours = [reshard(c, PartitionSpec()) if i in foreign else c for i, c in enumerate(constants)]

    def restored() -> list[Array]:
        with use_abstract_mesh(caller[0]):
            return [reshard(c, _spec(foreign[i])) if i in foreign else c for i, c in enumerate(ours)]

    return restored


def _spec(array: Array) -> PartitionSpec:
    return jax.typeof(array).sharding.spec


def _form(tree: Any) -> Any:
    return jax.tree.structure(tree), tuple(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(tree))


def _specs(tree: Any, models: dict[Any, Any]) -> Any:
    return jax.tree.map(lambda part: models.get(_form(part), PartitionSpec()), tree, is_leaf=lambda p: _form(p) in models)
