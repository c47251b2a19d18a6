"""Compiling functions of pytrees that hold static leaves."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .backend import standard_promotion
from .bundle import SMALL_ARRAY
from .explicit import automatic, on_mesh
from .module import Module, PyTree, Skeleton, split, static
from .tracing import is_traced

_CACHE_SIZE = 512  # bounded, because the cache keeps users' functions and all that they close over alive


def compiled(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)`` under ``jit``, with the arrays in ``args`` traced and all other leaves static."""
    arrays, skeleton = split(args)
    return _jitted(function, skeleton)(on_mesh(arrays))


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _jitted(function: Callable[..., Any], skeleton: Skeleton) -> Callable[[list[Any]], Any]:
    @standard_promotion()
    def jaxopt_lite(arrays: list[Any]) -> Any:
        return automatic(lambda arrays: function(*skeleton.fill(arrays)), arrays, skeleton.fill(arrays))

    return jax.jit(jaxopt_lite)


def compiled_setup(function: Callable[..., Any], *args: Any) -> Any:
    """`compiled`, for a function whose output is the input of other compiled functions.

    That output may hold static leaves. Arrays that it merely passes on, such as the user's data, are not copied.
    """
    arrays, skeleton = split(args)
    arrays = [_on_device(array) for array in arrays]
    output = _jitted_setup(function, skeleton)(arrays)
    return output.recipe.assemble(arrays, output.computed)


def _on_device(array: Any) -> Any:
    return jnp.asarray(array) if isinstance(array, np.ndarray) and array.size > SMALL_ARRAY else array


def _is_on_host(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, Array | type)


@dataclasses.dataclass(eq=False)
class _Recipe:
    """Where each leaf of an output comes from."""

    treedef: Any
    constants: list[Any]  # static leaves, and arrays that the function closes over
    places: list[int]  # of each leaf among the inputs, then the constants, then the computed arrays

    def assemble(self, inputs: list[Any], computed: list[Array]) -> PyTree:
        pool = inputs + self.constants + computed
        return self.treedef.unflatten([pool[place] for place in self.places])


class _Setup(Module):
    computed: list[Array]
    recipe: _Recipe = static()


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _jitted_setup(function: Callable[..., Any], skeleton: Skeleton) -> Callable[[list[Any]], _Setup]:
    @standard_promotion()
    def jaxopt_lite(inputs: list[Any]) -> _Setup:
        leaves, treedef = jax.tree.flatten(function(*skeleton.fill(inputs)))
        given = set(map(id, inputs))
        new = {id(leaf): leaf for leaf in leaves if id(leaf) not in given}.values()
        constants, computed = [leaf for leaf in new if not is_traced(leaf)], [leaf for leaf in new if is_traced(leaf)]
        places = {id(leaf): place for place, leaf in enumerate(inputs + constants + computed)}
        # Copies, since the program itself keeps the values that it was traced with.
        with jax.ensure_compile_time_eval():
            constants = [jax.device_put(np.array(leaf)) if _is_on_host(leaf) else leaf for leaf in constants]
        return _Setup(computed, _Recipe(treedef, constants, [places[id(leaf)] for leaf in leaves]))

    return jax.jit(jaxopt_lite)
