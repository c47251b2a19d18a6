"""Arrays on several devices. XLA's partitioner does all the communication; this only helps it to move less."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec, explicit_axes

from .explicit import spec
from .module import Module, PyTree, split, static


def devices(tree: PyTree) -> int:
    """The number of devices over which the compiler may split these arrays."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array))
    mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def is_distributed(tree: PyTree) -> bool:
    """Whether a mesh is in force, or any of these arrays lives on one."""
    return not jax.sharding.get_abstract_mesh().empty or any(map(_is_on_a_mesh, jax.tree.leaves(tree)))


def _is_on_a_mesh(leaf: Any) -> bool:
    if isinstance(leaf, Tracer):
        return not jax.typeof(leaf).sharding.mesh.empty
    return isinstance(getattr(leaf, "sharding", None), NamedSharding)


def placed_like(x0: PyTree, x: PyTree) -> PyTree:
    """``x``, sharded as ``x0`` is. With automatic axes the compiler is free to leave it otherwise."""

    def place(old: Any, new: Any) -> Any:
        return jax.device_put(new, old.sharding) if not isinstance(old, Tracer) and _is_on_a_mesh(old) else new

    return jax.tree.map(place, x0, x)


def joined(vectors: list[Array]) -> Array:
    """Concatenate the vectors in an order that leaves each entry on its device. Zeros pad the shards to equal size."""
    shards = devices(vectors)
    if shards == 1:
        return jnp.concatenate(vectors)
    return jnp.hstack([jnp.pad(v, (0, -len(v) % shards)).reshape(shards, -1) for v in vectors]).ravel()


def as_given(function: Callable[..., Any], *args: PyTree) -> Callable[..., Any]:
    """Wrap a user's function so that its arguments have the explicit axes of ``args``, which it may then name."""
    if not is_distributed((function, args)):
        return function
    arrays, _ = split((function, args))
    mesh = next((jax.typeof(array).sharding.mesh for array in arrays if any(spec(array))), None)
    return function if mesh is None else _WithAxes(function, mesh, tuple(map(spec, arrays)))


class _WithAxes(Module):
    function: Callable[..., Any]
    mesh: Any = static()
    specs: tuple[PartitionSpec, ...] = static()

    def __call__(self, *args: PyTree) -> Any:
        arrays, skeleton = split((self.function, args))

        def call(*arrays: Array) -> Any:
            function, args = skeleton.fill(arrays)
            return function(*args)

        def fitting(given: PartitionSpec, array: Array) -> PartitionSpec:
            """Replicate the rows of a batch if they do not divide among the devices."""
            is_uneven = any(given) and len(array) % self._shards(given[0])
            return PartitionSpec(None, *given[1:]) if is_uneven else given

        specs = tuple(map(fitting, self.specs, arrays))
        return explicit_axes(call, axes=self.mesh.explicit_axes, in_sharding=specs)(*arrays)

    def _shards(self, axes: Any) -> int:
        return math.prod(self.mesh.shape[axis] for axis in jax.tree.leaves(axes))
