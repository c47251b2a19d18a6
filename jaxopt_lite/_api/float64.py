"""The float64 retry of an eager float32 call."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._data import pytrees
from .._jax.compilation import compiled, compiled_setup
from .._jax.module import PyTree


def in_float64(function: Callable[..., Any], *args: PyTree) -> Any:
    """Compute ``function(*args)`` in float64, and round its output to float32."""
    # JAX caches its 32-bit copy of a NumPy array that a jitted function holds. A new view is not in that cache.
    args = jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, args)
    with jax.enable_x64(True):
        output = function(*compiled_setup(pytrees.settings, args, np.dtype("float64")))
        return compiled(pytrees.settings, output, np.dtype("float32"))
