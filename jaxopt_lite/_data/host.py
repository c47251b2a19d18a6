"""Arrays from outside JAX, checked for what a conversion would silently lose."""

from typing import Any

import jax
import numpy as np

LARGEST_WHOLE = 2**24  # up to which float32 holds every whole number

_MAX_LOSS = 0.01  # of a column's range, that rounding may take
_JITTER = 1e-12  # a column whose range is below this share of its size is a constant, computed in float64
_TO_64_BITS = 'compute in float64, with jax.config.update("jax_enable_x64", True)'


def check_unmasked(name: str, value: Any) -> None:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array, and JAX has no masks. Drop or fill the masked entries first.")


def as_numpy(name: str, value: Any) -> np.ndarray:
    """The array, with any numbers in a dtype that JAX knows."""
    check_unmasked(name, value)
    array = np.asarray(value)
    if array.dtype in (np.longdouble, np.clongdouble):
        return array.astype(complex if array.dtype.kind == "c" else float)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def wraps(array: np.ndarray) -> bool:
    """Whether these are integers that JAX's narrower dtype cannot hold."""
    if array.dtype.kind not in "iu" or (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return False
    return bool(array.min(initial=0) < np.iinfo(dtype).min or array.max(initial=0) > np.iinfo(dtype).max)


def rounds_whole_numbers(array: np.ndarray) -> bool:
    """Whether these are floats so large that JAX's narrower dtype would change their whole parts."""
    is_narrowed = array.dtype == float and not jax.config.jax_enable_x64
    return is_narrowed and bool(LARGEST_WHOLE < abs(array).max(initial=0) < np.inf)


def check_integers(name: str, array: np.ndarray) -> None:
    if wraps(array):
        raise ValueError(
            f"{name} holds integers as large as {np.abs(array).max()}, which would wrap round in JAX's 32 bits. "
            f"Convert them to floats, or {_TO_64_BITS}."
        )


def check_digits(name: str, array: np.ndarray, least_size: float = 0) -> None:
    """Refuse columns of at least this size that float32 would flatten, as it does timestamps."""
    if jax.config.jax_enable_x64 or array.dtype.kind not in "iuf" or not array.size or array.dtype == np.float32:
        return
    # Such a column varies little, so any few rows tell most columns apart from it without a pass over the rest.
    columns = array.reshape(len(array) if array.ndim else 1, -1)
    first, middle, last = columns[[0, len(columns) // 2, -1]].astype(float)
    limits, size = np.finfo(np.float32), abs(first)
    with np.errstate(invalid="ignore", over="ignore"):
        is_level = _MAX_LOSS * (abs(first - middle) + abs(first - last)) < limits.eps * size
        underflows = size.max() < limits.tiny and abs(columns).max() < limits.tiny  # one such column may be harmless
        suspects = np.flatnonzero((is_level | underflows | (size > limits.max)) & (size > least_size))
        found = columns[:, suspects].astype(float)
        span, loss = np.ptp(found, axis=0), abs(found.astype(np.float32) - found).max(axis=0)
        is_lost = (loss > _MAX_LOSS * span) & ((span > _JITTER * size[suspects]) | (loss == np.inf))
    if is_lost.any():
        column, its_span = suspects[is_lost][0], span[is_lost][0]
        where = f"Column {column} of {name}" if array.ndim > 1 else name
        raise ValueError(
            f"{where} varies by {its_span:.3g} at a size of {size[column]:.3g}, which float32 cannot hold. "
            f"Subtract its mean or rescale it, or {_TO_64_BITS}."
        )
