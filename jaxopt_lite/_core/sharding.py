"""Arrays on several devices. XLA's partitioner does all the communication; this only helps it to move less."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.sharding import NamedSharding


def devices(tree: Any) -> int:
    """How many devices the compiler may split these arrays over."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array))
    mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
    return math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def joined(vectors: list[Array]) -> Array:
    """All their entries, in an order that leaves each on its device. Zeros are added to make the shards equal."""
    shards = devices(vectors)
    if shards == 1:
        return jnp.concatenate(vectors)
    return jnp.hstack([jnp.pad(v, (0, -len(v) % shards)).reshape(shards, -1) for v in vectors]).ravel()


def placed_like(x0: Any, x: Any) -> Any:
    """``x`` on the devices of ``x0``. With automatic axes the compiler is free to have left it otherwise."""

    def is_on_mesh(leaf: Any) -> bool:
        return not isinstance(leaf, Tracer) and isinstance(getattr(leaf, "sharding", None), NamedSharding)

    if not any(map(is_on_mesh, jax.tree.leaves(x0))):
        return x
    return jax.tree.map(lambda old, new: jax.device_put(new, old.sharding) if is_on_mesh(old) else new, x0, x)
