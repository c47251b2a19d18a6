"""Data as the estimators hand it to JAX: in a few sizes, so that folds and class pairs share compiled code."""

from typing import Any

import numpy as np

from .._data.padding import power_of_two, rounded_up

DENSE_OR_CSR: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}

_FEWEST_ROWS = 256
_FEWEST_COLUMNS = 16

# The sizes that rows are padded to, as long as compiling costs more than the padding.
DOUBLING = tuple(_FEWEST_ROWS << k for k in range(6))
TO_FIT = (*DOUBLING[:4], DOUBLING[-1])  # beyond one tile of rows, a fit skips the tiles of padding
TO_PREDICT = DOUBLING[0], DOUBLING[3], DOUBLING[-1]  # and so does a single expansion


def padded_size(rows: int, ladder: tuple[int, ...] = DOUBLING) -> int:
    return next((size for size in ladder if size >= rows), rounded_up(rows))


def padded_rows(rows: np.ndarray, ladder: tuple[int, ...] = DOUBLING) -> np.ndarray:
    """The indices, then repeats of them."""
    return np.resize(rows, padded_size(len(rows), ladder))


def widened(X: np.ndarray, training_rows: int) -> np.ndarray:
    """Small data with columns of zeros, which change no inner product and no distance."""
    if training_rows > _FEWEST_ROWS:
        return X
    return np.pad(X, [(0, 0), (0, power_of_two(max(X.shape[1], _FEWEST_COLUMNS)) - X.shape[1])])
