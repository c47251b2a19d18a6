"""Padding of the data to a few sizes, so that folds and class pairs share compiled code."""

from typing import Any

import numpy as np

from .._data.padding import power_of_two, rounded_up

DENSE_OR_CSR: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}

_MIN_ROWS = 256
_MIN_COLUMNS = 16

# The sizes that rows are padded to, as long as compiling costs more than the padding.
DOUBLING = tuple(_MIN_ROWS << k for k in range(6))
TO_FIT = (*DOUBLING[:4], DOUBLING[-1])  # beyond one tile of rows, a fit skips the tiles of padding
TO_PREDICT = DOUBLING[0], DOUBLING[3], DOUBLING[-1]  # a kernel expansion skips them too


def padded_size(rows: int, sizes: tuple[int, ...] = DOUBLING) -> int:
    return next((size for size in sizes if size >= rows), rounded_up(rows))


def padded_rows(rows: np.ndarray, sizes: tuple[int, ...] = DOUBLING) -> np.ndarray:
    """Repeat these indices up to their `padded_size`."""
    return np.resize(rows, padded_size(len(rows), sizes))


def widened(X: np.ndarray, training_rows: int) -> np.ndarray:
    """Pad small data with columns of zeros, which change no inner product and no distance."""
    if training_rows > _MIN_ROWS:
        return X
    width = power_of_two(max(X.shape[1], _MIN_COLUMNS))
    return np.pad(X, [(0, 0), (0, width - X.shape[1])])
