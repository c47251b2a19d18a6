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

_MIN_SPARSITY = 16  # entries for each non-zero. With fewer, a dense copy is little larger, and several times as fast
_SAMPLED_ROWS = 1000  # of a precomputed matrix, that are tested
_MAX_FLAW = 0.02  # of its largest entry: more is no rounding, however coarsely it was stored


class Data(NamedTuple):
    """A training set with its settings."""

    X: Any
    y: Array
    weights: Array
    kernel: Kernel
    machine: Machine
    tight: bool = False  # whether to solve as tightly as for a derivative
    length: Any = None  # the rows before those that only pad the data to a common size. None means all
    captures: Hashable = None  # of the user's kernel
    has_relative_tol: bool = False  # whether a numeric tol shrinks with the scores, as the default does

    @property
    def variables(self) -> int:
        return self.machine.copies * len(self.weights)

    def program(self) -> Program:
        """Its linear term is NaN if traced data, which could not be refused, is unsound."""
        program = self.machine.program(self.y, self.weights)
        invalid, weighed = counts(~(self.weights >= 0), self.weights > 0)
        is_sound = program.is_sound & (invalid == 0) & (weighed > 0)
        if isinstance(self.kernel, Precomputed):
            is_sound &= ~jnp.logical_or(*_flaws(_sample(self.X)))
        return program._replace(linear=program.linear + jnp.where(is_sound, 0, jnp.nan).astype(program.linear.dtype))

    def centred(self) -> "Centred":
        """The data with the origins of ``X`` and ``y`` moved where that changes only the intercept, to keep digits."""
        moves_rows = isinstance(self.kernel, Linear) and self.machine.sums_to_zero and not isinstance(self.X, Sparse)
        origin = centre(jnp.asarray(self.X), self.weights) if moves_rows else None
        level = centre(jnp.asarray(self.y), self.weights) if self.machine.is_regression else 0
        return Centred(self._replace(X=self.X if origin is None else self.X - origin, y=self.y - level), origin, level)


class Centred(NamedTuple):
    data: Data
    origin: Array | None  # that was taken off X
    level: Any  # that was taken off y

    def intercept(self, found: Array, dual_coef: Array) -> Array:
        """That of the data as it was given."""
        if self.origin is None:
            return found + self.level
        return found + self.level - jnp.sum(sparse.transposed_times(self.data.X, dual_coef) * self.origin)


def stays_sparse(X: Any, kernel: Kernel) -> bool:
    """Whether the kernel is quicker on this table as a sparse matrix."""
    if not (scipy.sparse.issparse(X) and isinstance(kernel, TAKES_SPARSE)):
        return False
    return isinstance(kernel, Linear) or X.nnz * _MIN_SPARSITY < X.shape[0] * X.shape[-1]


def dense(X: Any) -> Any:
    if not scipy.sparse.issparse(X):
        return X
    checks.room_for("This kernel", X.shape, X.dtype, "Fit a sparse matrix with Linear, Polynomial or RBF.")
    return X.toarray()


def rows(X: Any, keep_sparse: bool, to_fit: bool = False) -> Any:
    """A table as a matrix of floats."""
    return sparse.as_pytree(tables.features(X if keep_sparse else dense(X), to_fit))


def checked_kernel(kernel: Any) -> Kernel:
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            f"kernel must be a kernel object, such as jl.kernels.RBF(0.1), or a function, but got {kernel!r}."
        )
    return kernel._as_defined() if isinstance(kernel, Kernel) else _Function(kernel)


def checked(X: Any, y: Any, sample_weight: Any, kernel: Any, machine: Machine) -> Data:
    kernel, X = checked_kernel(kernel), tables.from_jax_sparse(X)
    X = rows(X, stays_sparse(X, kernel), to_fit=not isinstance(kernel, Precomputed))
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
    is_asymmetric, is_indefinite = (False, False) if sample is None else _flaws(sample)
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


def _flaws(matrix: Any) -> tuple[Any, Any]:
    """Whether it is asymmetric, and whether a squared distance ``Kᵢᵢ + Kⱼⱼ − 2Kᵢⱼ`` is negative."""
    diagonal, allowed = matrix.diagonal(), _MAX_FLAW * abs(matrix).max(initial=0)
    return (matrix - matrix.T > allowed).any(), (matrix - (diagonal + diagonal[:, None]) / 2 > allowed).any()
