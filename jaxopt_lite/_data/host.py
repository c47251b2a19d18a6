"""Arrays from outside JAX, checked for what a conversion would silently lose."""

from typing import Any

import jax
import numpy as np

from .._jax.conversions import LARGEST_WHOLE

_MAX_LOSS = 0.01  # the largest rounding error that is accepted, as a fraction of a column's range
_JITTER = 1e-12  # a column whose range is below this fraction of its magnitude is a constant with float64 rounding
_TO_64_BITS = 'compute in float64, with jax.config.update("jax_enable_x64", True)'


def check_unmasked(name: str, value: Any) -> None:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array, and JAX has no masks. Drop or fill the masked entries first.")


def as_numpy(name: str, value: Any) -> np.ndarray:
    """Convert to a NumPy array, with any numbers in a dtype that JAX knows."""
    check_unmasked(name, value)
    array = np.asarray(value)
    if array.dtype in (np.longdouble, np.clongdouble):
        return array.astype(complex if array.dtype.kind == "c" else float)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def wraps(array: np.ndarray) -> bool:
    """Return whether these are integers that JAX's narrower dtype cannot hold."""
    if array.dtype.kind not in "iu":
        return False
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return False
    return bool(array.min(initial=0) < np.iinfo(dtype).min or array.max(initial=0) > np.iinfo(dtype).max)


def rounds_whole_numbers(array: np.ndarray) -> bool:
    """Return whether these are floats so large that JAX's narrower dtype would change their whole parts."""
    is_narrowed = array.dtype == float and not jax.config.jax_enable_x64
    return is_narrowed and bool(LARGEST_WHOLE < abs(array).max(initial=0) < np.inf)


def check_integers(name: str, array: np.ndarray) -> None:
    if wraps(array):
        raise ValueError(
            f"{name} holds integers as large as {np.abs(array).max()}, which would wrap round in JAX's 32 bits. "
            f"Convert them to floats, or {_TO_64_BITS}."
        )


def check_digits(name: str, array: np.ndarray, least_size: float = 0) -> None:
    """Refuse columns above this magnitude whose variation float32 would lose, as it does that of timestamps."""
    if jax.config.jax_enable_x64 or array.dtype.kind not in "iuf" or not array.size or array.dtype == np.float32:
        return
    # Such a column varies little, so three rows rule out most columns without a pass over the rest.
    columns = array.reshape(len(array) if array.ndim else 1, -1)
    first, middle, last = columns[[0, len(columns) // 2, -1]].astype(float)
    limits = np.finfo(np.float32)
    size = abs(first)
    with np.errstate(invalid="ignore", over="ignore"):
        is_nearly_constant = _MAX_LOSS * (abs(first - middle) + abs(first - last)) < limits.eps * size
        underflows = size.max() < limits.tiny and abs(columns).max() < limits.tiny  # one such column may be harmless
        suspects = np.flatnonzero((is_nearly_constant | underflows | (size > limits.max)) & (size > least_size))
        values = columns[:, suspects].astype(float)
        span = np.ptp(values, axis=0)
        loss = abs(values.astype(np.float32) - values).max(axis=0)
        is_lost = (loss > _MAX_LOSS * span) & ((span > _JITTER * size[suspects]) | (loss == np.inf))
    if is_lost.any():
        column = suspects[is_lost][0]
        where = f"Column {column} of {name}" if array.ndim > 1 else name
        raise ValueError(
            f"{where} varies by {span[is_lost][0]:.3g} at a size of {size[column]:.3g}, which float32 cannot hold. "
            f"Subtract its mean or rescale it, or {_TO_64_BITS}."
        )
