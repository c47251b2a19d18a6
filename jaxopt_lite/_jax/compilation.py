"""Compiling functions of pytrees that hold static leaves."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from .explicit import automatic, on_mesh
from .module import Skeleton, split


def compiled(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)`` under ``jit``, with the arrays in ``args`` traced and all other leaves static."""
    arrays, skeleton = split(args)
    return _jitted(function, skeleton)(on_mesh(arrays))


@functools.lru_cache(maxsize=256)  # bounded, because it keeps users' functions and all they close over alive
def _jitted(function: Callable[..., Any], skeleton: Skeleton) -> Callable[[list[Any]], Any]:
    def jaxopt_lite(arrays: list[Any]) -> Any:
        return automatic(lambda arrays: function(*skeleton.fill(arrays)), arrays, skeleton.fill(arrays))

    return jax.jit(jaxopt_lite)
