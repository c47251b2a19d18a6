"""Going on in float64 from an eager float32 call."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._data import pytrees
from .._jax.compilation import compiled, compiled_setup
from .._jax.module import PyTree


def in_float64(function: Callable[..., Any], *args: PyTree) -> Any:
    """``function(*args)``, with its output rounded to float32."""
    # JAX would go on using its 32-bit copy of a NumPy array that a jitted function holds, but knows no new view of it.
    args = jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, args)
    with jax.enable_x64(True):
        output = function(*compiled_setup(pytrees.settings, args, np.dtype("float64")))
        return compiled(pytrees.settings, output, np.dtype("float32"))
