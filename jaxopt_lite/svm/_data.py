"""Checking and converting training data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from .. import _inputs
from .._core import checks
from ..kernels import Kernel, Precomputed, _Function


class Data(NamedTuple):
    X: Array
    y: Array
    weights: Array
    C: Any
    kernel: Kernel

    @property
    def classes(self) -> Array:
        return jnp.stack([jnp.min(self.y), jnp.max(self.y)])

    @property
    def signs(self) -> Array:
        """The labels as ±1."""
        return jnp.where(self.y == self.classes[1], 1, -1).astype(self.X.dtype)

    @property
    def fault(self) -> Array:
        """0, or NaN if something is wrong with data that was traced, and so could not be refused."""
        negative, positive = (self.y == label for label in self.classes)
        weighed = self.weights > 0
        sound = jnp.all(negative ^ positive) & jnp.any(negative & weighed) & jnp.any(positive & weighed)
        return jnp.where(sound & jnp.all(self.weights >= 0) & (self.C > 0), 0, jnp.nan).astype(self.X.dtype)

    @property
    def upper(self) -> Array:
        """The bound on each alpha."""
        soft = jnp.isfinite(self.C)  # inf·0 must appear neither here nor in the derivative
        return jnp.where(soft | (self.weights == 0), jnp.where(soft, self.C, 0) * self.weights, jnp.inf)


def _array(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    try:
        array = np.asarray(value.toarray() if scipy.sparse.issparse(value) else value)
        return array if array.dtype.kind in "biuf" else array.astype(object).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of real numbers. Encode it as numbers first: {error}"
        ) from None


def rows(X: Any) -> Any:
    """A table as a matrix of floats."""
    X = _array("X", X)
    if X.ndim != 2 or not X.shape[1]:
        raise ValueError(f"X must be rows × features, but has shape {X.shape}. For one feature use X.reshape(-1, 1).")
    floating = jnp.issubdtype(X.dtype, jnp.floating)
    X = X.astype(jax.dtypes.canonicalize_dtype(jnp.promote_types(X.dtype, jnp.float32) if floating else float))
    known = checks.known(X)
    if known is not None and not np.isfinite(known).all():
        raise ValueError(
            f"X holds NaN or inf, first in row {np.argwhere(~np.isfinite(known))[0, 0]}. Drop or impute those."
        )
    return X


def checked(X: Any, y: Any, sample_weight: Any, C: Any, kernel: Any) -> Data:
    X, y = rows(X), _array("y", y)
    weights = np.ones(len(X)) if sample_weight is None else _array("sample_weight", sample_weight)
    for name, column in ("y", y), ("sample_weight", weights):
        if column.shape != (len(X),):
            raise ValueError(
                f"X has {len(X)} rows, so {name} must be a vector of that length, but has shape {column.shape}."
            )
    weights = checks.non_negative("sample_weight", weights)
    _check_labels(checks.known(y), checks.known(weights))
    C = checks.scalar("C", C, lambda c: c > 0, "positive (math.inf for a hard margin)")

    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel must be a kernel object, such as jl.kernels.RBF(0.1), or a function, but got {kernel!r}."
        )
    if isinstance(kernel, Precomputed) and X.shape[0] != X.shape[1]:
        raise ValueError(f"With Precomputed, X must be the square kernel matrix, but has shape {X.shape}.")
    checks.room_for("The SVM's kernel", (len(X), len(X)), X.dtype, "Fit a subsample of the rows.")
    kernel = kernel if isinstance(kernel, Kernel) else _Function(kernel)
    return Data(X, y, *_inputs.settings((weights, C, kernel), X.dtype))


def _check_labels(y: np.ndarray | None, weights: np.ndarray | None) -> None:
    if y is None:
        return
    if not np.isfinite(y).all():
        raise ValueError("y holds NaN or inf. Drop those rows.")
    classes = np.unique(y)
    if len(classes) != 2:
        found = "only one class" if len(classes) == 1 else f"{len(classes)} classes"
        raise ValueError(
            f"The SVM needs exactly two classes, but y has {found}: {classes[:5]}. Fit one pair at a time."
        )
    for label in classes:
        if weights is not None and not weights[y == label].any():
            raise ValueError(
                f"Every sample_weight of class {label} is 0, which leaves one class. Give both some weight."
            )
