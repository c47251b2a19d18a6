"""The base of the SVM estimators: their kernel, the fits on subsets of their rows, and their kernel expansion."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from sklearn.utils import _safe_indexing, column_or_1d
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from .. import kernels
from .._api.options import Options
from .._core.result import Result, Status
from .._data import checks, pytrees, tables
from .._data.padding import power_of_two
from .._data.sparse import Sparse
from .._jax.compilation import compiled
from ..svm import _batch, _data, _expansion
from ..svm._gram import is_costly
from ..svm._machines import Machine
from ..svm._sizes import cache_entries
from ..svm._stopping import DEFAULT_TOL, MAX_ROUNDING
from ._base import Estimator, report
from ._padding import DENSE_OR_CSR, DOUBLING, TO_FIT, TO_PREDICT, padded_rows, padded_size, widened

_CHUNK_ENTRIES = 2**21  # a prediction holds about this many kernel values and scores at once
_MIN_CHUNK_ROWS = 8  # so that each pass over the coefficients of many classes serves several rows


class _NeedsFloat64Error(Exception):
    """The rounding error of this fit is too large in float32."""


@dataclasses.dataclass
class Training:
    """The training rows as the kernel takes them, with the settings for fits on some of them."""

    X: Any
    kernel: kernels.Kernel
    settings: _batch.Settings

    @property
    def padded_sizes(self) -> tuple[int, ...]:
        """The sizes to pad to. Only products that are computed in tiles, and never stored, can skip the padding."""
        is_tiled = not isinstance(self.kernel, kernels.Linear | kernels.Precomputed)
        return TO_FIT if is_tiled and not is_costly(self.X) else DOUBLING

    def fit(self, machine: Machine, index: np.ndarray, y: Any, weights: np.ndarray, length: int) -> _batch.Fit:
        """Fit a machine for each row of ``index``, which lists rows of ``X`` and, past ``length``, only padding.

        ``y`` and ``weights`` have the shape of ``index``.
        """
        dtype = self.X.dtype
        is_stack = len(index) > 1
        index, y, weights = (a if is_stack else a[0] for a in (index, y, weights))
        settings = pytrees.settings((weights, self.kernel, machine), dtype)
        data = _data.Data(self._rows(index), y.astype(dtype), *settings)
        data = data._replace(unpadded_rows=np.int32(length), has_relative_tol=True)
        with jax.enable_x64(dtype == np.float64):
            data = data._replace(captures=_data.kernel_captures(data.kernel, data.X))
            fits = (_batch.fit_stack if is_stack else _batch.fit_one)(data, self.settings)
        if np.any(fits.relative_rounding > self.settings.max_rounding):
            raise _NeedsFloat64Error
        return fits if is_stack else jax.tree.map(lambda a: a[None], fits)

    def stored(self) -> "Training":
        """Replace sparse rows by their kernel matrix if the cache has room, since only dense rows can be stacked."""
        if not scipy.sparse.issparse(self.X) or self.X.shape[0] ** 2 > self.settings.max_entries:
            return self
        with jax.enable_x64(self.X.dtype == np.float64):
            kernel = pytrees.settings(self.kernel, self.X.dtype)
            rows = Sparse.of(self.X)
            matrix = np.asarray(compiled(_expansion.matrix, kernel, rows, rows))
        return Training(matrix, kernels.Precomputed(), self.settings)

    def _rows(self, index: np.ndarray) -> Any:
        if isinstance(self.kernel, kernels.Precomputed):
            return self.X[index[..., None], index[..., None, :]]
        return _as_pytree(self.X[index])


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class KernelMachine(Estimator):
    kernel: Any = "rbf"
    degree: int = 3
    gamma: float | str = "scale"
    coef0: float = 0.0
    tol: float = DEFAULT_TOL
    shrinking: bool = True
    cache_size: float = 200
    verbose: bool = False
    max_iter: int = -1

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._precomputed
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags

    @property
    def coef_(self) -> np.ndarray:
        """The weights of each linear function."""
        check_is_fitted(self)
        if not isinstance(self._kernel, kernels.Linear):
            raise AttributeError('coef_ needs kernel="linear". Use dual_coef_.')
        return self._expansion_of(self.support_vectors_.T).T

    def _machine(self) -> Machine:
        raise NotImplementedError

    def _fit(self, training: Training, X: Any, y: Any, sample_weight: Any) -> None:
        raise NotImplementedError

    def _expansion_of(self, matrix: Any) -> np.ndarray:
        """Return each decision function less its intercept, from the kernel matrix at the support vectors."""
        return matrix @ self.dual_coef_.T

    def _validate_and_fit(self, X: Any, y: Any, sample_weight: Any, **checks_on_y: Any) -> Self:
        self._machine()  # checks the parameters before anything else is done
        if self._holds_objects(X):
            y = y if y is None else column_or_1d(y)
            check_consistent_length(X, y)
            validate_data(self, X, y, skip_check_array=True)
        elif y is None and not self.__sklearn_tags__().target_tags.required:
            X = validate_data(self, X, **DENSE_OR_CSR)
        else:
            X, y = validate_data(self, X, y, **DENSE_OR_CSR, **checks_on_y)
        self.shape_fit_ = getattr(X, "shape", None) or (len(X),)
        self._kernel = self._resolved_kernel(X)
        try:
            self._fit(self._training(X), X, y, sample_weight)
        except _NeedsFloat64Error:
            X = X.astype(np.float64)
            self._fit(self._training(X), X, y, sample_weight)
        return self

    def _training(self, X: Any) -> Training:
        X = self._call_kernel(X, X) if self._has_kernel_function else X
        if isinstance(self._kernel, kernels.Precomputed):
            if scipy.sparse.issparse(X):
                raise ValueError("A precomputed kernel must be a dense matrix, but got a sparse one.")
            _data.check_precomputed(X)
        else:
            X = self._for_kernel(X, _data.stays_sparse(X, self._kernel))
        # The weights of a linear model are sums that cancel, of coefficients that float32 would round.
        X = X.astype(np.float64, copy=False) if isinstance(self._kernel, kernels.Linear) else X

        max_steps = None if self.max_iter == -1 else checks.count("max_iter", self.max_iter, 0)
        settings = _batch.Settings(
            tol=None if self.tol == DEFAULT_TOL else pytrees.settings(checks.tolerance(self.tol), X.dtype),
            options=Options.checked(max_steps=max_steps, progress=self.verbose),
            max_entries=cache_entries(checks.positive("cache_size", self.cache_size), X.dtype),
            max_rounding=MAX_ROUNDING if X.dtype == np.float32 else math.inf,
        )
        return Training(X, self._kernel, settings)

    def _store_support(self, X: Any, support: np.ndarray, results: list[Result]) -> None:
        """Store the support vectors, and report the worst failure among the fits."""
        self.support_ = support.astype(np.int32)
        self.support_vectors_ = np.empty((0, 0)) if self._precomputed else _safe_indexing(X, support)
        failures = [result for result in results if result.status != Status.CONVERGED]
        self.fit_status_ = int(bool(failures))
        if failures:
            report(max(failures, key=operator.attrgetter("status")), self.tol, self._machine().explain)

    @property
    def _precomputed(self) -> bool:
        return self.kernel == "precomputed" or isinstance(self.kernel, kernels.Precomputed)

    @property
    def _has_kernel_function(self) -> bool:
        """Whether the kernel is a function of two sets of samples, as scikit-learn takes it."""
        return callable(self.kernel) and not isinstance(self.kernel, kernels.Kernel)

    def _holds_objects(self, X: Any) -> bool:
        """Return whether the samples are not rows of numbers. A kernel function allows strings, say, or graphs."""
        if not self._has_kernel_function or scipy.sparse.issparse(X):
            return False
        try:
            return np.asarray(X, float).ndim != 2
        except (TypeError, ValueError):
            return True

    def _call_kernel(self, X: Any, Z: Any) -> np.ndarray:
        matrix = tables.numbers("The kernel's result", self.kernel(X, Z))
        shape = _length(X), _length(Z)
        if matrix.shape != shape:
            raise ValueError(
                f"A kernel function here takes two matrices and must return shape {shape}, but returned "
                f"{matrix.shape}. For a function of two rows, subclass jl.kernels.Kernel."
            )
        if not np.isfinite(matrix).all():
            raise ValueError("The kernel function returned NaN or inf.")
        return np.asarray(matrix, np.float32 if getattr(X, "dtype", None) == np.float32 else np.float64)

    def _resolved_kernel(self, X: Any) -> kernels.Kernel:
        if isinstance(self.kernel, kernels.Kernel | type):
            return _data.checked_kernel(self.kernel)
        if self._has_kernel_function or self.kernel == "precomputed":
            return kernels.Precomputed()
        if self.kernel == "linear":
            return kernels.Linear()
        if self.kernel not in ("rbf", "poly"):
            raise ValueError(
                f'kernel={self.kernel!r} is not supported. Use "rbf", "linear", "poly", "precomputed" or a function.'
            )
        gamma = self.gamma
        if gamma == "scale":
            variance = X.multiply(X).mean() - X.mean() ** 2 if scipy.sparse.issparse(X) else X.var(dtype=float)
            gamma = 1 / (X.shape[1] * variance) if variance > 0 else 1
        elif gamma == "auto":
            gamma = 1 / X.shape[1]
        elif isinstance(gamma, str):
            raise ValueError(f'gamma must be "scale", "auto" or a positive number, but got {gamma!r}.')
        return kernels.RBF(gamma) if self.kernel == "rbf" else kernels.Polynomial(self.degree, gamma, self.coef0)

    def _for_kernel(self, X: Any, as_sparse: bool) -> Any:
        if as_sparse:
            return scipy.sparse.csr_array(X)
        X = _data.dense(X)
        return X if isinstance(self.kernel, kernels.Kernel) else widened(X, self.shape_fit_[0])

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return X if self._holds_objects(X) else validate_data(self, X, reset=False, **DENSE_OR_CSR)

    def _decision_values(self, X: Any) -> np.ndarray:
        """Return the decision values of a machine with a single function."""
        X = self._new_rows(X)
        if not len(self.support_) or isinstance(self._kernel, kernels.Precomputed):
            chunks = [self._expansion_of(matrix) for matrix in self._kernel_chunks(X, 1)]
            return np.concatenate(chunks)[:, 0] + self.intercept_
        if isinstance(self._kernel, kernels.Linear):
            return X @ self.coef_[0] + self.intercept_
        kernel, vectors, convert = self._support_for_jax(TO_PREDICT)
        length = X.shape[0]
        rows = padded_rows(np.arange(length), TO_PREDICT)
        v = np.pad(self.dual_coef_[0].astype(vectors.dtype), (0, len(vectors) - len(self.support_)))
        with jax.enable_x64(vectors.dtype == np.float64):
            is_wanted = np.arange(len(rows)) < length
            values = _call_compiled(_expansion.scores, kernel, convert(X[rows]), vectors, v, is_wanted, v != 0)
        return np.asarray(values)[:length] + self.intercept_

    def _kernel_chunks(self, X: Any, functions: int) -> Iterator[np.ndarray]:
        """Yield the kernel matrix between the rows and the support vectors, a chunk of rows at a time."""
        length = _length(X)
        count = len(self.support_)
        max_size = power_of_two(max(_CHUNK_ENTRIES // (count + functions), _MIN_CHUNK_ROWS))
        size = min(max_size, padded_size(length, DOUBLING))
        is_compiled = count and not isinstance(self._kernel, kernels.Precomputed | kernels.Linear)
        if is_compiled:
            kernel, vectors, convert = self._support_for_jax(DOUBLING)
        for start in range(0, length, size):
            rows = np.arange(start, min(start + size, length))
            if is_compiled:
                with jax.enable_x64(vectors.dtype == np.float64):
                    matrix = _call_compiled(_expansion.matrix, kernel, convert(X[np.resize(rows, size)]), vectors)
                yield np.asarray(matrix)[: len(rows), :count]
            elif self._precomputed or not count:
                yield X[rows][:, self.support_] if count else np.zeros((len(rows), 0))
            elif self._has_kernel_function:
                yield self._call_kernel(_safe_indexing(X, rows), self.support_vectors_)
            else:
                yield safe_sparse_dot(X[rows].astype(float), self.support_vectors_.T, dense_output=True)

    def _support_for_jax(self, padded_sizes: tuple[int, ...]) -> tuple[kernels.Kernel, Any, Any]:
        """Return the kernel, the padded support vectors, and a function that converts new rows to their format."""
        vectors = self.support_vectors_
        as_sparse = _data.stays_sparse(vectors, self._kernel)

        def convert(X: Any) -> Any:
            return _as_pytree(self._for_kernel(X.astype(vectors.dtype), as_sparse))

        index = padded_rows(np.arange(len(self.support_)), padded_sizes)
        return pytrees.settings(self._kernel, vectors.dtype), convert(vectors[index]), convert


def _call_compiled(function: Callable[..., Any], kernel: kernels.Kernel, X: Any, *args: Any) -> Any:
    """Call the function, compiled for the values that the kernel now closes over."""
    return compiled(function, kernel, X, *args, key=_data.kernel_captures(kernel, X))


def _as_pytree(X: Any) -> Any:
    return Sparse.of(X, power_of_two) if scipy.sparse.issparse(X) else X


def _length(X: Any) -> int:
    return X.shape[0] if scipy.sparse.issparse(X) else len(X)
