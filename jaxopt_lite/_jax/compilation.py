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
from .module import Module, PyTree, Skeleton, split, static
from .tracing import is_traced

_MAX_PROGRAMS, _MIN_PROGRAMS = 512, 16
# A compiled program takes hundreds of memory maps, and Linux kills a process that has 65,530.
_MAX_MAPS, _MAPS = 20_000, Path("/proc/self/maps")

_programs: dict[Hashable, "_Program"] = {}  # the most recently used comes last


class _Program:
    """A jitted function of the arrays in some arguments."""

    def __init__(self, body: Callable[..., Any], function: Callable[..., Any]) -> None:
        @standard_promotion()
        def jaxopt_lite(arrays: list[Any]) -> Any:
            return body(function, latest[0], arrays)

        # Equal skeletons can hold different functions, and only the latest is known to act as its key says.
        latest: list[Any] = [None]
        self.latest = latest
        self.jitted = jax.jit(jaxopt_lite)


def _run(
    body: Callable[..., Any], function: Callable[..., Any], skeleton: Skeleton, arrays: list[Any], key: Hashable = None
) -> Any:
    key = key, body, function, skeleton, *((array.shape, array.dtype) for array in arrays)
    if (program := _programs.pop(key, None)) is None:
        _make_room()
        program = _Program(body, function)
    _programs[key], program.latest[0] = program, skeleton
    return program.jitted(arrays)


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

    Another ``key`` gets another program.
    """
    arrays, skeleton = split(args)
    return _run(_call, function, skeleton, on_mesh(arrays), key)


def _call(function: Callable[..., Any], skeleton: Skeleton, arrays: list[Any]) -> Any:
    return automatic(lambda arrays: function(*skeleton.fill(arrays)), arrays, skeleton.fill(arrays))


def compiled_setup(function: Callable[..., Any], *args: Any) -> Any:
    """`compiled`, for a function whose output is the input of other compiled functions.

    That output may hold static leaves. Arrays that it merely passes on, such as the user's data, are not copied.
    """
    arrays, skeleton = split(args)
    arrays = [_on_device(array) for array in arrays]
    output = _run(_set_up, function, skeleton, arrays)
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


def _set_up(function: Callable[..., Any], skeleton: Skeleton, inputs: list[Any]) -> _Setup:
    leaves, treedef = jax.tree.flatten(function(*skeleton.fill(inputs)))
    given = set(map(id, inputs))
    new = {id(leaf): leaf for leaf in leaves if id(leaf) not in given}.values()
    constants = [leaf for leaf in new if not is_traced(leaf)]
    computed = [leaf for leaf in new if is_traced(leaf)]
    places = {id(leaf): place for place, leaf in enumerate(inputs + constants + computed)}
    # Copies, since the program itself keeps the values that it was traced with.
    with jax.ensure_compile_time_eval():
        constants = [jax.device_put(np.array(leaf)) if _is_on_host(leaf) else leaf for leaf in constants]
    return _Setup(computed, _Recipe(treedef, constants, [places[id(leaf)] for leaf in leaves]))
