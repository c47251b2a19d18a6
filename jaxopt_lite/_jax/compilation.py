"""Compiling functions of pytrees that hold static leaves."""

import dataclasses
import gc
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .backend import standard_promotion
from .bundle import SMALL_ARRAY
from .explicit import automatic, on_mesh
from .module import Module, PyTree, Skeleton, split
from .platform import platform, tracing_for
from .tracing import is_traced

_MAX_PROGRAMS = 512
_MIN_PROGRAMS = 16
# A compiled program takes hundreds of memory maps, and Linux kills a process that has 65,530.
_MAX_MAPS = 20_000
_MAPS = Path("/proc/self/maps")

_programs: dict[Hashable, tuple[Callable[..., Any], "_Call"]] = {}  # the most recently used comes last


@dataclasses.dataclass
class _Call:
    """A function with the static leaves of its arguments."""

    function: Callable[..., Any]
    skeleton: Skeleton
    recipes: list["_Recipe"] = dataclasses.field(default_factory=list)  # one for each trace by `set_up`

    def run(self, arrays: list[Any]) -> Any:
        return automatic(lambda arrays: self.function(*self.skeleton.fill(arrays)), arrays, self.skeleton.fill(arrays))

    def set_up(self, inputs: list[Any]) -> "_Setup":
        """Return only the arrays that the function computes, and record how to assemble its whole output."""
        leaves, treedef = jax.tree.flatten(self.function(*self.skeleton.fill(inputs)))
        given = set(map(id, inputs))
        new = {id(leaf): leaf for leaf in leaves if id(leaf) not in given}.values()
        constants = [leaf for leaf in new if not is_traced(leaf)]
        computed = [leaf for leaf in new if is_traced(leaf)]
        places = {id(leaf): place for place, leaf in enumerate(inputs + constants + computed)}
        # Copies, since the program itself keeps the values that it was traced with.
        with jax.ensure_compile_time_eval():
            constants = [jax.device_put(np.array(leaf)) if _is_on_host(leaf) else leaf for leaf in constants]
        self.recipes.append(_Recipe(treedef, constants, [places[id(leaf)] for leaf in leaves]))
        return _Setup(computed, len(self.recipes) - 1)


def _program(
    method: Callable[..., Any], call: _Call, arrays: list[Any], key: Hashable = None
) -> tuple[Callable[..., Any], _Call]:
    """Return the jitted method and the call that it traces, from the cache if possible."""
    key = key, platform(), method, call.function, call.skeleton, *((array.shape, array.dtype) for array in arrays)
    entry = _programs.pop(key, None)
    if entry is None:
        _make_room()

        @standard_promotion()
        def jaxopt_lite(arrays: list[Any]) -> Any:
            return method(call, arrays)

        entry = jax.jit(jaxopt_lite), call
    _programs[key] = entry
    jitted, cached_call = entry
    # Equal skeletons can hold different functions, and only the latest is known to act as its key says.
    cached_call.skeleton = call.skeleton
    return jitted, cached_call


def _make_room() -> None:
    """Forget the older half of the programs if there are too many, or the process has too many memory maps."""
    if len(_programs) <= _MIN_PROGRAMS:
        return
    if len(_programs) >= _MAX_PROGRAMS or (_MAPS.exists() and _MAPS.read_bytes().count(b"\n") > _MAX_MAPS):
        for key in list(_programs)[: len(_programs) // 2]:
            _programs.pop(key, None)
        gc.collect()


def compiled(function: Callable[..., Any], *args: Any, key: Hashable = None) -> Any:
    """``function(*args)`` under ``jit``, with the arrays in ``args`` traced and all other leaves static.

    Each ``key`` has its own program.
    """
    arrays, skeleton = split(args)
    with tracing_for(platform(arrays)):
        jitted, _ = _program(_Call.run, _Call(function, skeleton), arrays, key)
        return jitted(on_mesh(arrays))


def compiled_setup(function: Callable[..., Any], *args: Any) -> Any:
    """`compiled`, for a function whose output is the input of other compiled functions.

    That output may hold static leaves. Arrays that it merely passes on, such as the user's data, are not copied.
    """
    arrays, skeleton = split(args)
    arrays = [_on_device(array) for array in arrays]
    with tracing_for(platform(arrays)):
        jitted, call = _program(_Call.set_up, _Call(function, skeleton), arrays)
        output = jitted(arrays)
    return call.recipes[output.recipe].assemble(arrays, output.computed)


def _on_device(array: Any) -> Any:
    return jnp.asarray(array) if isinstance(array, np.ndarray) and array.size > SMALL_ARRAY else array


def _is_on_host(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, Array | type)


@dataclasses.dataclass(eq=False)
class _Recipe:
    """The source of each leaf of an output."""

    treedef: Any
    constants: list[Any]  # static leaves, and arrays that the function closes over
    places: list[int]  # each leaf's index into the inputs, then the constants, then the computed arrays

    def assemble(self, inputs: list[Any], computed: list[Array]) -> PyTree:
        pool = inputs + self.constants + computed
        return self.treedef.unflatten([pool[place] for place in self.places])


class _Setup(Module):
    computed: list[Array]
    recipe: int  # an index into `_Call.recipes`. JAX's caches would keep a recipe alive, with the programs in it
