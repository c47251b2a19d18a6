"""Checking and converting training data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from .. import _inputs
from .._core import checks
from .._sparse import Sparse
from ..kernels import Kernel, Linear, Precomputed, _Function


class Data(NamedTuple):
    """A training set with its settings. Regression has two variables a row: for a fit below ``y``, then above."""

    X: Any
    y: Array
    weights: Array
    C: Any
    kernel: Kernel
    epsilon: Any = None  # None for classification

    @property
    def classes(self) -> Array | None:
        return jnp.stack([jnp.min(self.y), jnp.max(self.y)]) if self.epsilon is None else None

    @property
    def signs(self) -> Array:
        """The ±1 of each variable."""
        if self.epsilon is None:
            return jnp.where(self.y == jnp.max(self.y), 1, -1).astype(self.X.dtype)
        return jnp.repeat(jnp.array([1, -1], self.X.dtype), len(self.y))

    @property
    def linear(self) -> Array:
        """The linear term of the negated dual. NaN if traced data, which could not be refused, is unsound."""
        weighed, signs = self.weights > 0, self.signs
        sound = jnp.all(self.weights >= 0) & jnp.any(weighed) & (self.C > 0)
        if self.epsilon is None:
            negative, positive = self.y == jnp.min(self.y), signs > 0
            sound &= jnp.all(negative ^ positive) & jnp.any(negative & weighed) & jnp.any(positive & weighed)
            linear = -jnp.ones_like(signs)
        else:
            sound &= (self.epsilon >= 0) & (jnp.inf > self.C)
            linear = self.epsilon - signs * jnp.tile(self.y, 2)
        return linear + jnp.where(sound, 0, jnp.nan).astype(signs.dtype)

    @property
    def upper(self) -> Array:
        """The bound on each variable."""
        soft = jnp.isfinite(self.C)  # inf·0 must appear neither here nor in the derivative
        upper = jnp.where(soft | (self.weights == 0), jnp.where(soft, self.C, 0) * self.weights, jnp.inf)
        return upper if self.epsilon is None else jnp.tile(upper, 2)

    def centred(self) -> tuple["Data", Any, Any]:
        """The data with the origins of ``X`` and ``y`` moved where that changes only the intercept, to keep digits."""

        def mean(values: Array) -> Array:
            return jax.lax.stop_gradient(jnp.average(values, axis=0, weights=self.weights))

        origin = mean(self.X) if isinstance(self.kernel, Linear) and not isinstance(self.X, Sparse) else None
        level = 0 if self.epsilon is None else mean(self.y)
        return self._replace(X=self.X if origin is None else self.X - origin, y=self.y - level), origin, level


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


def rows(X: Any, keep_sparse: bool) -> Any:
    """A table as a matrix of floats."""
    sparse = scipy.sparse.issparse(X) and X.ndim == 2
    if sparse and not keep_sparse:
        checks.room_for("A kernel other than Linear", X.shape, X.dtype, "Use Linear, or fewer features.")
    X = X.tocoo() if sparse and keep_sparse else _array("X", X)
    if X.ndim != 2 or not X.shape[1]:
        raise ValueError(f"X must be rows × features, but has shape {X.shape}. For one feature use X.reshape(-1, 1).")
    floating = jnp.issubdtype(X.dtype, jnp.floating)
    dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(X.dtype, jnp.float32) if floating else float)
    if scipy.sparse.issparse(X):
        X = Sparse.of(X, dtype)
        bad = X.rows[~np.isfinite(X.values)]
    else:
        X = X if X.dtype == dtype else X.astype(dtype)
        bad = checks.nonfinite_rows(X)
    if len(bad):
        raise ValueError(f"X holds NaN or inf, first in row {bad[0]}. Drop or impute those.")
    return X


def checked(X: Any, y: Any, sample_weight: Any, C: Any, kernel: Any, epsilon: Any = None) -> Data:
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel must be a kernel object, such as jl.kernels.RBF(0.1), or a function, but got {kernel!r}."
        )
    kernel = kernel if isinstance(kernel, Kernel) else _Function(kernel)
    X, y = rows(X, keep_sparse=isinstance(kernel, Linear)), _array("y", y)
    if isinstance(kernel, Precomputed) and X.shape[0] != X.shape[1]:
        raise ValueError(f"With Precomputed, X must be the square kernel matrix, but has shape {X.shape}.")
    weights = np.ones(len(X)) if sample_weight is None else _array("sample_weight", sample_weight)
    for name, column in ("y", y), ("sample_weight", weights):
        if column.shape != (len(X),):
            raise ValueError(
                f"X has {len(X)} rows, so {name} must be a vector of that length, but has shape {column.shape}."
            )
    weights = checks.non_negative("sample_weight", weights)
    known_y, known_weights = checks.known(y), checks.known(weights)
    if known_y is not None and not np.isfinite(known_y).all():
        raise ValueError("y holds NaN or inf. Drop those rows.")
    if epsilon is None:
        _check_labels(known_y, known_weights)
        C = checks.scalar("C", C, lambda c: c > 0, "positive (math.inf for a hard margin)")
    else:
        if known_weights is not None and not known_weights.any():
            raise ValueError("There is nothing to fit: X has no rows, or every sample_weight is zero.")
        y, C = y.astype(X.dtype), checks.positive("C", C)
        epsilon = checks.scalar("epsilon", epsilon, lambda e: (e >= 0) & (e < np.inf), "finite and at least 0")
    return Data(X, y, *_inputs.settings((weights, C, kernel, epsilon), X.dtype))


def _check_labels(y: np.ndarray | None, weights: np.ndarray | None) -> None:
    if y is None:
        return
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
