"""Data sets, as dense float64 arrays."""

from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.preprocessing import scale

DEFAULT_FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data"

Rows = tuple[np.ndarray, np.ndarray]


def repeated(rows: Rows, times: int) -> Rows:
    """A larger data set, on which a mean loss has the same minimum. X may be sparse."""
    index = np.tile(np.arange(len(rows[1])), times)
    return rows if times == 1 else (rows[0][index], rows[1][index])


def breast_cancer() -> Rows:
    """Standardised, with labels ±1."""
    X, y = datasets.load_breast_cancer(return_X_y=True)
    return scale(X), 2.0 * y - 1


def diabetes() -> Rows:
    """Features and target standardised."""
    X, y = datasets.load_diabetes(return_X_y=True)
    return scale(X), scale(y)


def digits() -> Rows:
    """Pixels in [0, 1], with one-hot labels."""
    X, y = datasets.load_digits(return_X_y=True)
    return X / 16, np.eye(10)[y]


def a9a(folder: Path) -> Rows:
    X, y = datasets.load_svmlight_file(str(folder / "a9a.bz2"), n_features=123, zero_based=False)
    return X.toarray(), y
