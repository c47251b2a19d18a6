"""Data as the estimators hand it to JAX: in a few sizes, so that folds and class pairs share compiled code."""

from typing import Any

import numpy as np

from .._data.padding import power_of_two, rounded_up

DENSE_OR_CSR: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}

_FEWEST_ROWS = 256
_FEWEST_COLUMNS = 16
_QUICK_ROWS = 8192  # up to here, compiling costs more than fitting twice the rows


def padded_size(rows: int) -> int:
    return power_of_two(max(rows, _FEWEST_ROWS)) if rows <= _QUICK_ROWS else rounded_up(rows)


def padded_rows(rows: np.ndarray) -> np.ndarray:
    """The indices, then repeats of them."""
    return np.resize(rows, padded_size(len(rows)))


def widened(X: np.ndarray, training_rows: int) -> np.ndarray:
    """Small data with columns of zeros, which change no inner product and no distance."""
    if training_rows > _FEWEST_ROWS:
        return X
    return np.pad(X, [(0, 0), (0, power_of_two(max(X.shape[1], _FEWEST_COLUMNS)) - X.shape[1])])
