"""Checking and conversion of the models' input: arrays, lists, DataFrames and sparse matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # loads scipy.sparse on first use, since that takes longer than importing all of this package

from .._jax.compilation import compiled
from .._jax.tracing import concrete, is_traced, known_value
from . import checks, host


def numbers(name: str, value: Any) -> Any:
    """Convert to a dense array of real numbers."""
    if isinstance(value, jax.Array) and value.dtype.kind != "c":
        return value
    host.check_unmasked(name, value)
    try:
        array = host.as_numpy(name, value.toarray() if scipy.sparse.issparse(value) else value)
        return array if array.dtype.kind in "biuf" else array.astype(object).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of real numbers. Encode it as numbers first: {error}"
        ) from None


def from_jax_sparse(X: Any) -> Any:
    """Convert a ``BCOO`` or a ``BCSR`` matrix to SciPy's, and leave any other table as it is."""
    if not type(X).__module__.startswith("jax.experimental.sparse"):
        return X
    if is_traced(X) or not hasattr(X, "n_batch") or X.ndim != 2:
        raise TypeError(f"X is a {type(X).__name__} that is traced or no matrix. Pass a SciPy matrix or X.todense().")
    if X.n_batch or X.n_dense:
        return X.todense()
    X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
    values = np.asarray(X.data)
    indices = np.asarray(X.indices)
    is_entry = np.all(indices < X.shape, axis=1)  # the others are padding
    return scipy.sparse.csr_array((values[is_entry], indices[is_entry].T), X.shape)


def _is_arrow(X: Any) -> bool:
    return hasattr(type(X), "column_names")


def column_names(X: Any) -> tuple[Any, ...] | None:
    """Return the column names of a DataFrame or an Arrow table. In Arrow, ``columns`` is the data itself."""
    names = X.column_names if _is_arrow(X) else getattr(X, "columns", None)
    return None if names is None else tuple(names)


def reorder_columns(X: Any, names: tuple[Any, ...] | None) -> Any:
    """Reorder a DataFrame's columns to match those that a model was fitted on."""
    found = column_names(X)
    if names is None or found is None or found == names:
        return X
    if set(found) == set(names) and len(set(names)) == len(names) == len(found):
        return X.select(list(names)) if _is_arrow(X) else X[list(names)]
    if all(isinstance(name, str) for name in (*names, *found)):  # numeric names may be mere positions
        raise ValueError(
            f"The model was fitted on the columns {list(names)}, but X has {list(found)}. "
            "Select those columns, or pass a plain array to go by position."
        )
    return X


def features(X: Any, to_fit: bool = False) -> Any:
    """Convert to a matrix of finite floats. A sparse one stays SciPy's, in compressed rows or columns."""
    X = from_jax_sparse(X)
    is_sparse = scipy.sparse.issparse(X) and X.ndim == 2 and X.dtype.kind != "c"
    X = (X if X.format == "csc" else X.tocsr()) if is_sparse else numbers("X", X)
    if X.ndim != 2 or not X.shape[1]:
        raise ValueError(f"X must be rows × features, but has shape {X.shape}. For one feature use X.reshape(-1, 1).")
    if to_fit and isinstance(X, np.ndarray):
        host.check_digits("X", X)
    floating = jnp.issubdtype(X.dtype, jnp.floating)
    dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(X.dtype, jnp.float32) if floating else float)
    X = X if X.dtype == dtype else X.astype(dtype)
    bad_row = _first_nonfinite_row(X)
    if bad_row is not None:
        raise ValueError(f"X holds NaN or inf, first in row {bad_row}. Drop or impute those.")
    return X


def same_width(X: Any, width: int) -> None:
    if X.shape[1] != width:
        raise ValueError(f"The model was fitted on {width} features, but X has {X.shape[1]} columns.")


def targets(y: Any, rows: int, several: bool = False) -> Any:
    """Check and convert ``y``: a finite number for each row, or with ``several``, a row of them."""
    y = _one_per_row("y", y, rows, several)
    known = known_value(y)
    if known is not None and not np.isfinite(known).all():
        raise ValueError("y holds NaN or inf. Drop those rows.")
    if not isinstance(y, np.ndarray):
        return y
    host.check_digits("y", y)
    return y.astype(float) if host.wraps(y) else y


def weights(sample_weight: Any, rows: int) -> Any:
    """Return a weight for each row. A single number stands for all of them."""
    given = numbers("sample_weight", 1.0 if sample_weight is None else sample_weight)
    given = given if given.ndim else given * np.ones(rows)
    given = checks.non_negative("sample_weight", _one_per_row("sample_weight", given, rows, False))
    known = known_value(given)
    if known is not None and not known.any():
        raise ValueError("There is nothing to fit: X has no rows, or every sample_weight is zero.")
    return given


def two_classes(y: Any, weights: Any, who: str, remedy: str) -> None:
    """Refuse labels that are not of exactly two classes, both with some weight."""
    y = known_value(y)
    weights = known_value(weights)
    if y is None:
        return
    members = y == y.min(), y == y.max()
    if not np.logical_xor(*members).all():
        classes = np.unique(y)
        found = "only one class" if len(classes) == 1 else f"{len(classes)} classes"
        raise ValueError(f"{who} needs exactly two classes, but y has {found}: {classes[:5]}. {remedy}")
    for member in members:
        if weights is not None and not np.any(member.T & (weights > 0)):
            raise ValueError(
                f"Every sample_weight of class {y[member][0]} is 0, which leaves one class. Give both some weight."
            )


def _one_per_row(name: str, value: Any, rows: int, several: bool) -> Any:
    value = numbers(name, value)
    if value.shape[:1] != (rows,) or value.ndim > 1 + several or 0 in value.shape[1:]:
        wanted = "a vector of that length" + several * ", or a matrix of that height"
        raise ValueError(f"X has {rows} rows, so {name} must be {wanted}, but has shape {value.shape}.")
    return value


def _first_nonfinite_row(X: Any) -> int | None:
    """Return the first row that is known to hold NaN or inf, or None. Only that index leaves the device."""
    if scipy.sparse.issparse(X):
        finite = np.isfinite(X.data)
        return None if finite.all() else int(X.tocoo().row[~finite].min())
    X = concrete(X)
    if X is None or not len(X):
        return None
    if not isinstance(X, jax.Array) or [device.platform for device in X.devices()] == ["cpu"]:
        finite = np.isfinite(np.asarray(X))
        return None if finite.all() else int(np.flatnonzero(~finite.all(axis=1))[0])
    first = known_value(compiled(_first_nonfinite_on_device, X))
    return None if first is None or first == len(X) else int(first)


def _first_nonfinite_on_device(X: jax.Array) -> jax.Array:
    return jnp.min(jnp.where(jnp.isfinite(X).all(axis=1), len(X), jnp.arange(len(X))))
