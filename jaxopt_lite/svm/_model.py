"""A fitted SVM."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from .._core.result import Result
from .._data import tables
from .._data.names import Labels
from .._data.sparse import Sparse, times
from .._jax.autodiff import is_differentiated
from .._jax.backend import dot
from .._jax.compilation import compiled
from .._jax.module import Module, static
from .._jax.tracing import is_traced
from ..kernels import Kernel, Precomputed
from ._data import as_matrix, kernel_captures
from ._expansion import scores


class Model(Module):
    """The result of `fit`: a pytree that can be pickled, passed through ``jit`` and stacked by ``vmap``.

    Attributes:
        alpha: The dual variables, at least 0.
        dual_coef: ``y·alpha``, with the labels as ±1.
        intercept: The ``b`` of the decision function.
        dual_value: The maximised dual: with ``C``, ``Σα − ½αᵀQα``.
        gap: The duality gap, which bounds how far ``dual_value`` is from the optimum.
        result: The solver's `Result`. Its ``x`` is alpha, and its ``optimality`` is the largest KKT violation.
        classes: The two labels, the negative class first; None for regression, and −1 and 1 for one class.
        kernel: The kernel.

    >>> model = jl.svm.fit([[0], [2], [3]], [0, 1, 1], C=10)
    >>> print(model.support, model.predict([[0.5], [1.5]]))
    [ True  True False] [0 1]
    """

    alpha: Array
    dual_coef: Array
    intercept: Array
    dual_value: Array
    gap: Array
    result: Result
    classes: Array | None
    kernel: Kernel
    _rows: Array | Sparse | None  # the training rows, where the kernel needs them to predict
    _coef: Array | None
    _columns: tuple[Any, ...] | None = static(default=None)  # the column names, if it was fitted on a DataFrame

    @property
    def support(self) -> Array:
        """The mask of the training rows that are support vectors."""
        return self.alpha > 0

    @property
    def coef(self) -> Array:
        """The weights ``Σ dual_coef·x`` of a linear model."""
        if self._coef is None:
            raise AttributeError(f"coef needs the Linear kernel, not {type(self.kernel).__name__}. Use dual_coef.")
        return self._coef

    def decision_function(self, X: Any) -> Array:
        """``Σ dual_coef·k(row, x) + intercept`` for each row ``x`` of ``X``. It is positive for the larger label."""
        if self.alpha.ndim != 1:
            raise ValueError("This is a stack of models. Predict under vmap: jax.vmap(lambda m: m.predict(X))(models).")
        X = tables.from_jax_sparse(
            X if isinstance(self.kernel, Precomputed) else tables.reorder_columns(X, self._columns)
        )
        if isinstance(self.kernel, Precomputed):
            X = tables.numbers("X", X)
            if X.shape[1:] == self.alpha.shape:
                X = jnp.where(self.support | jnp.isfinite(X), X, 0)  # the other columns need not have been computed
        if isinstance(self._rows, Sparse) and not (scipy.sparse.issparse(X) or is_traced(X)):
            X = scipy.sparse.csr_array(tables.features(X))
        X = as_matrix(X, keep_sparse=self._coef is not None or isinstance(self._rows, Sparse))
        if self._coef is not None:
            tables.same_width(X, len(self.coef))
            return compiled(times, X, self.coef) + self.intercept
        tables.same_width(X, len(self.alpha) if self._rows is None else self._rows.shape[1])
        if not len(X):
            return jnp.zeros(0, self.alpha.dtype)
        key = kernel_captures(self.kernel, X)
        return compiled(_scores, self.kernel, X, self._rows, self.dual_coef, key=key) + self.intercept

    def predict(self, X: Any) -> Any:
        """The label of each row of ``X``, as it was given to `fit`.

        After `fit_regression` it is the predicted value, and after `fit_one_class` +1 inside and −1 outside.
        """
        values = self.decision_function(X)
        if self.classes is None:
            return values
        if isinstance(self.classes, Labels):
            return self.classes.at(jnp.where(values > 0, 1, 0))
        negative, positive = self.classes
        return jnp.where(values > 0, positive, negative)

    def __repr__(self) -> str:
        if is_traced(self.alpha) or np.ndim(self.alpha) != 1:
            return f"svm.Model({type(self.kernel).__name__} kernel, alpha of shape {np.shape(self.alpha)})"
        return (
            f"svm.Model({type(self.kernel).__name__} kernel, {self.support.sum()} support vectors of {len(self.alpha)} "
            f"rows, dual value {self.dual_value:.6g}, gap {self.gap:.1e}, converged={self.result.converged})"
        )


def _scores(kernel: Kernel, X: Any, Z: Any, dual_coef: Array) -> Array:
    if isinstance(kernel, Precomputed):
        return dot(X, dual_coef)
    # A row of weight 0 is no support vector, but its coefficient can have a derivative.
    used = (dual_coef != 0) | is_differentiated(dual_coef)
    return scores(kernel, X, Z, dual_coef, jnp.ones(len(X), bool), used)
