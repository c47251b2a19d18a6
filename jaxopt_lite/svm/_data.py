"""Checking and converting training data."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from .._data import checks, pytrees, sparse, tables
from .._data.arrays import counts
from .._data.centring import centre
from .._data.sparse import Sparse
from .._jax.snapshot import captures, holds_users_code
from .._jax.tracing import known_value
from ..kernels import Kernel, Linear, Precomputed, _Function
from ._machines import Machine, Program
from ._sparse_kernels import TAKES_SPARSE

_MIN_SPARSITY = 16  # entries per non-zero. With fewer, a dense copy is little larger, and several times as fast

# The tests of a precomputed kernel matrix.
_SAMPLED_ROWS = 1000
_MAX_DEFECT = 0.02  # a larger fraction of the largest entry is not rounding, however coarsely the matrix was stored


class Data(NamedTuple):
    """A training set with its settings."""

    X: Any
    y: Array
    weights: Array
    kernel: Kernel
    machine: Machine
    tight: bool = False  # whether to solve as tightly as for a derivative
    unpadded_rows: Any = None  # how many rows are data. Later ones only pad it to a common size. None means all
    captures: Hashable = None  # a key for the values that the user's kernel closes over
    has_relative_tol: bool = False  # whether a numeric tol shrinks with the scores, as the default does

    @property
    def variables(self) -> int:
        return self.machine.variables_per_row * len(self.weights)

    def program(self) -> Program:
        """Return the dual's coefficients. Invalid traced data cannot be refused, and makes the linear term NaN."""
        program = self.machine.program(self.y, self.weights)
        invalid_weights, positive_weights = counts(~(self.weights >= 0), self.weights > 0)
        is_valid = program.is_valid & (invalid_weights == 0) & (positive_weights > 0)
        if isinstance(self.kernel, Precomputed):
            is_valid &= ~jnp.logical_or(*_defects(_sample(self.X)))
        return program._replace(linear=program.linear + jnp.where(is_valid, 0, jnp.nan).astype(program.linear.dtype))

    def centred(self) -> "Centred":
        """Centre ``X`` and ``y`` where that changes only the intercept, so that an offset costs no digits."""
        centres_X = isinstance(self.kernel, Linear) and self.machine.sums_to_zero and not isinstance(self.X, Sparse)
        X_offset = centre(jnp.asarray(self.X), self.weights) if centres_X else None
        y_offset = centre(jnp.asarray(self.y), self.weights) if self.machine.is_regression else 0
        X = self.X if X_offset is None else self.X - X_offset
        return Centred(self._replace(X=X, y=self.y - y_offset), X_offset, y_offset)


class Centred(NamedTuple):
    """Centred data, and the offsets that were subtracted from it."""

    data: Data
    X_offset: Array | None
    y_offset: Any

    def original_intercept(self, intercept: Array, dual_coef: Array) -> Array:
        """Return the intercept for the data as it was given: ``intercept + y_offset − w·X_offset``."""
        if self.X_offset is None:
            return intercept + self.y_offset
        w = sparse.transposed_times(self.data.X, dual_coef)
        return intercept + self.y_offset - jnp.sum(w * self.X_offset)


def stays_sparse(X: Any, kernel: Kernel) -> bool:
    """Return whether the kernel is quicker on this table as a sparse matrix."""
    if not (scipy.sparse.issparse(X) and isinstance(kernel, TAKES_SPARSE)):
        return False
    return isinstance(kernel, Linear) or X.nnz * _MIN_SPARSITY < X.shape[0] * X.shape[-1]


def dense(X: Any) -> Any:
    if not scipy.sparse.issparse(X):
        return X
    checks.require_memory("This kernel", X.shape, X.dtype, "Fit a sparse matrix with Linear, Polynomial or RBF.")
    return X.toarray()


def as_matrix(X: Any, keep_sparse: bool, to_fit: bool = False) -> Any:
    """Convert a table to a matrix of floats, dense or `Sparse`."""
    return sparse.as_pytree(tables.features(X if keep_sparse else dense(X), to_fit))


def checked_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel must be a kernel object, such as jl.kernels.RBF(0.1), or a function, but got {kernel!r}."
        )
    return kernel._as_defined() if isinstance(kernel, Kernel) else _Function(kernel)


def checked(X: Any, y: Any, sample_weight: Any, kernel: Any, machine: Machine) -> Data:
    kernel = checked_kernel(kernel)
    X = tables.from_jax_sparse(X)
    X = as_matrix(X, stays_sparse(X, kernel), to_fit=not isinstance(kernel, Precomputed))
    if isinstance(kernel, Precomputed):
        check_precomputed(X)
    weights = tables.weights(sample_weight, len(X))
    y = tables.targets(y, len(X)) if machine.has_labels else np.zeros(len(X), X.dtype)
    machine.check(y, weights)
    y = y.astype(X.dtype) if machine.is_regression else y
    weights, kernel, machine = pytrees.settings((weights, kernel, machine), X.dtype)
    return Data(X, y, weights, kernel, machine, captures=kernel_captures(kernel, X))


def kernel_captures(kernel: Kernel, X: Any) -> Hashable:
    if not (isinstance(kernel, _Function) or holds_users_code(kernel)):
        return None
    row = jax.ShapeDtypeStruct(X.shape[-1:], X.dtype)
    return captures(kernel, row, np.zeros(row.shape, row.dtype))


def check_precomputed(matrix: Any) -> None:
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"With Precomputed, X must be the square kernel matrix, but has shape {matrix.shape}.")
    sample = known_value(_sample(matrix))
    if sample is None:
        return
    is_asymmetric, is_indefinite = _defects(sample)
    if is_asymmetric:
        raise ValueError("The precomputed kernel matrix is not symmetric. Give its rows and columns the same order.")
    if is_indefinite:
        raise ValueError(
            "The precomputed kernel matrix is not positive semidefinite: two rows are more like each other than like "
            "themselves. If it holds squared distances D, pass exp(-gamma * D)."
        )


def _sample(matrix: Any) -> Any:
    stride = -(-len(matrix) // _SAMPLED_ROWS)
    return matrix[::stride, ::stride] if stride > 1 else matrix


def _defects(matrix: Any) -> tuple[Any, Any]:
    """Return whether the matrix is asymmetric, and whether a squared distance ``Kᵢᵢ + Kⱼⱼ − 2Kᵢⱼ`` is negative."""
    diagonal = matrix.diagonal()
    allowed = _MAX_DEFECT * abs(matrix).max(initial=0)
    is_asymmetric = (matrix - matrix.T > allowed).any()
    is_indefinite = (matrix - (diagonal + diagonal[:, None]) / 2 > allowed).any()
    return is_asymmetric, is_indefinite
