"""Conversion and checking of the numbers that users pass in."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.backend import fits_in_memory
from .._jax.tracing import is_traced, known_value
from . import host

MAX_STEPS = 2**31 - 1  # steps are counted in 32 bits


def real(name: str, value: Any) -> Any:
    """Convert to a Python float or an array of floats, so that a new value never compiles anything."""
    if isinstance(value, float):
        return float(value)
    host.check_unmasked(name, value)
    try:
        if isinstance(value, jax.Array):
            return value if value.dtype.kind == "f" else value.astype(float)
        if isinstance(value, list | tuple) and is_traced(value):
            return jnp.asarray(value, float)
        if value is None or isinstance(value, str):
            raise TypeError
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or an array of numbers, but got {value!r}.") from None
    return array if array.ndim else float(array)


def require(name: str, value: Any, holds: Callable[[np.ndarray], Any], wanted: str) -> Any:
    """Return ``real(name, value)``, or raise an error if it is concrete and any entry fails the test."""
    value = real(name, value)
    array = known_value(value)
    if array is not None and not np.asarray(holds(array)).all():
        raise ValueError(f"{name} must be {wanted}, but got {array}.")
    return value


def scalar(name: str, value: Any, holds: Callable[[np.ndarray], Any], wanted: str) -> Any:
    value = require(name, value, holds, wanted)
    if getattr(value, "ndim", 0):
        raise ValueError(f"{name} must be a single number, but has shape {value.shape}. Use vmap for several.")
    return value


def positive(name: str, value: Any) -> Any:
    return scalar(name, value, lambda v: (v > 0) & (v < np.inf), "positive and finite")


def non_negative(name: str, value: Any) -> Any:
    return require(name, value, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def size(name: str, value: Any) -> Any:
    return scalar(name, value, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python integer, but got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    return int(value)


def budget(name: str, value: Any) -> Any:
    """Check a number of steps, which may be traced. A concrete one becomes a Python integer that fits in 32 bits."""
    whole = known_value(scalar(name, value, lambda m: m >= 0 and m == np.floor(m), "a whole number, at least 0"))
    return jnp.maximum(value, 0).astype(jnp.int32) if whole is None else int(min(float(whole), MAX_STEPS))


def tolerance(tol: Any) -> Any:
    return None if tol is None else scalar("tol", tol, lambda t: t >= 0, "at least 0, or None")


def step_or_schedule(step: Any) -> Any:
    return step if callable(step) else positive("step", step)


def random_key(key: Any) -> jax.Array:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or key.ndim:
        raise TypeError(f"key must be one random key, such as jax.random.key(0), but got {key!r}.")
    return key


def choice(name: str, value: Any, *allowed: str) -> None:
    if value not in allowed:
        *others, last = (f'"{option}"' for option in allowed)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, but got {value!r}.")


def assign(module: Any, **fields: Any) -> None:
    """Store converted fields on a frozen dataclass, from its ``__post_init__``."""
    vars(module).update(fields)


def require_memory(who: str, shape: tuple[int, int], dtype: Any, remedy: str) -> None:
    """Refuse a dense matrix that would not fit in memory."""
    if not fits_in_memory(math.prod(shape), dtype):
        size = shape[0] * shape[1] * np.dtype(dtype).itemsize / 2**30
        raise ValueError(
            f"{who} needs a dense {shape[0]} × {shape[1]} matrix of {size:.1f} GiB, and several copies of it, "
            f"which will not fit in memory. {remedy}"
        )
