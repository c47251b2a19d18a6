"""`SVC` and `SVR`, with the parameters and the fitted attributes of scikit-learn's."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import kernels, svm
from .._core.result import Status
from .._data import checks, pytrees, tables
from .._data.centring import centre
from .._jax.compilation import compiled
from ..svm._gram import scores
from ._labels import encoded
from ._padding import DENSE_OR_CSR, padded_rows, widened

_DEFAULT_TOL = 1e-3


class _Fitted(NamedTuple):
    dual_coef: np.ndarray
    intercept: float
    steps: int
    converged: bool


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class _Machine(BaseEstimator):
    C: float = 1.0
    kernel: Any = "rbf"
    degree: int = 3
    gamma: float | str = "scale"
    coef0: float = 0.0
    tol: float = _DEFAULT_TOL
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
        return (self.support_vectors_.T @ self._coefficients()).T

    def _coefficients(self) -> np.ndarray:
        """A row for each support vector, and a column for each function."""
        return self.dual_coef_.T

    def _training_rows(self, X: Any) -> Any:
        """Settle the kernel, and return ``X`` as it takes it."""
        self.shape_fit_ = X.shape
        self._kernel = self._resolved_kernel(X)
        if self._takes_matrices:
            X = self._called(X, X)
        if isinstance(self._kernel, kernels.Precomputed) and (scipy.sparse.issparse(X) or X.shape[0] != X.shape[1]):
            raise ValueError(f"A precomputed kernel must be a dense, square matrix, but got shape {X.shape}.")
        return X

    def _called(self, X: Any, Z: Any) -> np.ndarray:
        matrix, shape = tables.numbers("The kernel's result", self.kernel(X, Z)), (X.shape[0], Z.shape[0])
        if matrix.shape != shape:
            raise ValueError(
                f"A kernel function here takes two matrices and must return shape {shape}, but returned "
                f"{matrix.shape}. For a function of two rows, subclass jl.kernels.Kernel."
            )
        return np.asarray(matrix, X.dtype)

    @property
    def _precomputed(self) -> bool:
        return self.kernel == "precomputed" or isinstance(self.kernel, kernels.Precomputed)

    @property
    def _takes_matrices(self) -> bool:
        return callable(self.kernel) and not isinstance(self.kernel, kernels.Kernel)

    def _resolved_kernel(self, X: Any) -> kernels.Kernel:
        if isinstance(self.kernel, kernels.Kernel):
            return self.kernel._as_defined()
        if self._takes_matrices or self.kernel == "precomputed":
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

    def _fit_rows(self, fit: Callable[..., svm.Model], X: Any, y: Any, weights: Any, rows: Any, **more: Any) -> _Fitted:
        index = padded_rows(rows)
        X = X[np.ix_(index, index)] if isinstance(self._kernel, kernels.Precomputed) else self._widened(X[index])
        with jax.enable_x64(X.dtype == np.float64):
            model = fit(
                X,
                y[index],
                C=self.C,
                kernel=self._kernel,
                sample_weight=weights[index] * (np.arange(len(index)) < len(rows)),
                tol=None if self.tol == _DEFAULT_TOL else self.tol,
                cache_mb=checks.positive("cache_size", self.cache_size),
                max_steps=None if self.max_iter == -1 else checks.count("max_iter", self.max_iter, 0),
                progress=self.verbose,
                **more,
            )
        dual_coef, result = np.asarray(model.dual_coef, float)[: len(rows)], model.result
        return _Fitted(dual_coef, float(model.intercept), int(result.steps), int(result.status) == Status.CONVERGED)

    def _widened(self, X: Any) -> Any:
        if isinstance(self._kernel, kernels.Linear) and scipy.sparse.issparse(X):
            return X
        X = X.toarray() if scipy.sparse.issparse(X) else X
        return X if isinstance(self.kernel, kernels.Kernel) else widened(X, self.shape_fit_[0])

    def _keep(self, X: Any, support: np.ndarray) -> None:
        self.support_ = support.astype(np.int32)
        self.support_vectors_ = np.empty((0, 0)) if self._precomputed else X[support]

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X, coefficients = validate_data(self, X, reset=False, **DENSE_OR_CSR), self._coefficients()
        if not len(self.support_):
            found = np.zeros((X.shape[0], 1))
        elif isinstance(self._kernel, kernels.Linear):
            found = X @ self.coef_.T
        elif isinstance(self._kernel, kernels.Precomputed):
            found = (
                self._called(X, self.support_vectors_) if self._takes_matrices else X[:, self.support_]
            ) @ coefficients
        else:
            rows, columns = (padded_rows(np.arange(size)) for size in (X.shape[0], len(self.support_)))
            dtype = self.support_vectors_.dtype
            new, old = self._widened(X[rows].astype(dtype)), self._widened(self.support_vectors_[columns])
            v = np.pad(coefficients.astype(dtype), [(0, len(columns) - len(coefficients)), (0, 0)])
            masks = np.arange(len(rows)) < X.shape[0], v.any(axis=1)
            with jax.enable_x64(dtype == np.float64):
                found = np.asarray(compiled(scores, pytrees.settings(self._kernel, dtype), new, old, v, *masks))
        return found[: X.shape[0]] + self.intercept_


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class SVC(ClassifierMixin, _Machine):
    """A drop-in for ``sklearn.svm.SVC``: the soft-margin SVM, one against one for several classes.

    It computes in float32 if ``X`` is float32, and otherwise in float64. ``predict`` always picks the class with
    the largest ``decision_function`` score, as scikit-learn's does with ``break_ties=True``.

    >>> model = jl.estimators.SVC(C=10).fit([[0], [1], [2]], ["a", "b", "c"])
    >>> print(model.predict([[0.9]]), model.n_support_)
    ['b'] [1 1 1]
    """

    class_weight: Any = None
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    probability: bool = False
    random_state: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if self.probability:
            raise ValueError("probability=True is not supported. Wrap the estimator in CalibratedClassifierCV.")
        if self.decision_function_shape not in ("ovr", "ovo"):
            raise ValueError(f'decision_function_shape must be "ovr" or "ovo", not {self.decision_function_shape!r}.')
        X, y = validate_data(self, X, y, **DENSE_OR_CSR)
        labels, weights = encoded(self, y, sample_weight, by_weight=False)
        count = len(self.classes_)

        # LIBSVM's layout: a row's coefficients against each of the other classes, in their order.
        table, training, fits = np.zeros((count - 1, len(y))), self._training_rows(X), []
        for first, second in self._pairs:
            rows = np.flatnonzero((labels == first) | (labels == second))
            positive = labels == (second if count == 2 else first)
            fits.append(fitted := self._fit_rows(svm.fit, training, positive, weights, rows))
            table[np.where(labels[rows] == first, second - 1, first), rows] = fitted.dual_coef

        support = np.flatnonzero(table.any(axis=0))
        self._keep(X, support[np.argsort(labels[support], kind="stable")])
        self.dual_coef_ = table[:, self.support_]
        self.n_support_ = np.bincount(labels[support], minlength=count).astype(np.int32)
        self.intercept_ = np.array([fitted.intercept for fitted in fits])
        self.n_iter_ = np.array([fitted.steps for fitted in fits])
        self.fit_status_ = int(not all(fitted.converged for fitted in fits))
        return self

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(range(len(self.classes_)), 2))

    def _coefficients(self) -> np.ndarray:
        labels, table = np.repeat(np.arange(len(self.classes_)), self.n_support_), self.dual_coef_
        return np.stack([table[j - 1] * (labels == i) + table[i] * (labels == j) for i, j in self._pairs], axis=1)

    def _by_class(self, scores: np.ndarray) -> np.ndarray:
        """The pairs that each class wins, plus its total score squeezed into (−⅓, ⅓) to break ties."""
        first, second = np.eye(len(self.classes_))[np.transpose(self._pairs)]
        total = scores @ (first - second)
        return (scores >= 0) @ first + (scores < 0) @ second + total / (3 * (np.abs(total) + 1))

    def decision_function(self, X: Any) -> np.ndarray:
        """With two classes, a score that is positive for the second; otherwise a score for each class, or pair."""
        scores = self._scores(X)
        if len(self.classes_) == 2:
            return scores[:, 0]
        return scores if self.decision_function_shape == "ovo" else self._by_class(scores)

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        chosen = scores[:, 0] > 0 if len(self.classes_) == 2 else self._by_class(scores).argmax(axis=1)
        return self.classes_[chosen.astype(int)]


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class SVR(RegressorMixin, _Machine):
    """A drop-in for ``sklearn.svm.SVR``: regression that ignores errors below ``epsilon``.

    >>> model = jl.estimators.SVR(kernel="linear", C=10, epsilon=0.5).fit([[0], [1], [2]], [0, 2, 4])
    >>> print(model.coef_.round(2), model.intercept_.round(2))
    [[1.5]] [0.5]
    """

    epsilon: float = 0.1

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = validate_data(self, X, y, y_numeric=True, **DENSE_OR_CSR)
        weights = np.asarray(tables.weights(sample_weight, len(y)))
        level = centre(y, weights)  # taken off before y is rounded to the dtype of X
        training, rows = self._training_rows(X), np.arange(len(y))
        fitted = self._fit_rows(svm.fit_regression, training, y - level, weights, rows, epsilon=self.epsilon)
        self._keep(X, np.flatnonzero(fitted.dual_coef))
        self.dual_coef_, self.intercept_ = fitted.dual_coef[None, self.support_], np.array([fitted.intercept + level])
        self.n_support_ = np.array([len(self.support_)], np.int32)
        self.n_iter_, self.fit_status_ = fitted.steps, int(not fitted.converged)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)[:, 0]
