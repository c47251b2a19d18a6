"""Data sets, as dense float64 arrays."""

from pathlib import Path

import numpy as np
import scipy.signal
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


def correlated(rows: int, features: int, seed: int = 0) -> np.ndarray:
    """Standard normal columns, of which neighbours have a correlation of ½."""
    noise = np.random.default_rng(seed).normal(size=(rows, features))
    return np.ascontiguousarray(scipy.signal.lfilter([0.75**0.5], [1, -0.5], noise))


def wide_regression() -> Rows:
    """300 × 8,000, with 20 coefficients that are not zero."""
    X, rng = correlated(300, 8000), np.random.default_rng(1)
    return X, X[:, rng.choice(8000, 20, replace=False)] @ rng.normal(size=20) + rng.normal(size=300)


def wide_counts(seed: int = 0) -> Rows:
    """200 × 5,000, with counts from 0 to many millions."""
    X = correlated(200, 5000, seed)
    return X, np.random.default_rng(seed).poisson(np.exp(X[:, :3] @ [5, 3, -2])).astype(float)
