"""Conversion and checking of the numbers that users pass in."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from .._jax.compilation import compiled
from .._jax.tracing import concrete, known_value


def nonfinite_rows(X: Any) -> Any:
    """The first row of a matrix that holds NaN or inf, as a list of at most one. Only that index leaves the device."""
    X = concrete(X)
    if X is None or not len(X):
        return []
    if not isinstance(X, jax.Array) or [device.platform for device in X.devices()] == ["cpu"]:
        return np.flatnonzero(~np.isfinite(np.asarray(X)).all(axis=1))[:1]
    first = known_value(compiled(_first_nonfinite, X))
    return [] if first is None or first == len(X) else [int(first)]


def _first_nonfinite(X: jax.Array) -> jax.Array:
    return jnp.min(jnp.where(jnp.isfinite(X).all(axis=1), len(X), jnp.arange(len(X))))


def real(name: str, value: Any) -> Any:
    """A Python float or an array of floats, so that a new value never compiles anything."""
    if type(value) is float:
        return value
    try:
        if isinstance(value, jax.Array):
            return value if value.dtype.kind == "f" else value.astype(float)
        if isinstance(value, list | tuple) and any(isinstance(v, Tracer) for v in jax.tree.leaves(value)):
            return jnp.asarray(value, float)
        if value is None or isinstance(value, str):
            raise TypeError
        array = np.asarray(value, float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or an array of numbers, but got {value!r}.") from None
    return array if array.ndim else float(array)


def require(name: str, value: Any, holds: Callable[[np.ndarray], Any], wanted: str) -> Any:
    """``real(name, value)``, refused if it is known and any entry fails the test."""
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


def assign(module: Any, **fields: Any) -> None:
    """Store converted fields on a frozen dataclass, from its ``__post_init__``."""
    vars(module).update(fields)


def fits(entries: int, dtype: Any) -> bool:
    """Whether a dense matrix and its working copies fit on the device. A CPU reports no limit: assume 16 GiB."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 16 * 2**30)
    return 4 * entries * np.dtype(dtype).itemsize <= limit


def room_for(who: str, shape: tuple[int, int], dtype: Any, remedy: str) -> None:
    if not fits(shape[0] * shape[1], dtype):
        size = shape[0] * shape[1] * np.dtype(dtype).itemsize / 2**30
        raise ValueError(
            f"{who} needs a dense {shape[0]} × {shape[1]} matrix of {size:.1f} GiB, and several copies of it, "
            f"which will not fit in memory. {remedy}"
        )
