"""Data as the estimators hand it to JAX: in a few sizes, so that folds and class pairs share compiled code."""

from typing import Any

import numpy as np

from .._data import checks
from .._data.sparse import rounded_up

DENSE_OR_CSR: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}

_FEWEST_ROWS = 256
_QUICK_ROWS = 8192  # up to here, compiling costs more than fitting twice the rows


def padded_rows(rows: np.ndarray) -> np.ndarray:
    """The indices, then repeats of them."""
    size = len(rows)
    return np.resize(rows, _power_of_two(size, _FEWEST_ROWS) if size <= _QUICK_ROWS else rounded_up(size))


def widened(X: np.ndarray, training_rows: int) -> np.ndarray:
    """Small data with columns of zeros, which change no inner product and no distance."""
    if training_rows > _FEWEST_ROWS:
        return X
    return np.pad(X, [(0, 0), (0, _power_of_two(X.shape[1], 16) - X.shape[1])])


def sample_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = np.asarray(checks.non_negative("sample_weight", 1.0 if sample_weight is None else sample_weight))
    if weights.shape not in ((), (rows,)):
        raise ValueError(f"X has {rows} rows, so sample_weight must have that length, but has shape {weights.shape}.")
    return np.broadcast_to(weights, rows)


def _power_of_two(size: int, least: int) -> int:
    return max(1 << (size - 1).bit_length(), least)
