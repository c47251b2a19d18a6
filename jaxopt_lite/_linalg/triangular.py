"""The Cholesky, LU and QR factorisations. They are quick, but cannot tell a small pivot from zero.

On a CPU, a small matrix is inverted instead, since a product is quicker than a call to LAPACK.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from .._data.arrays import fused_dot, gather, scatter
from .._jax.backend import dot, one_at_a_time, one_matrix_at_a_time
from .small import gauss_jordan, inverse_cholesky, uses_plain_operations

_MAX_INVERTED = 64  # Up to this order, the calls to LAPACK for a few solves cost more than an inverse
_SMALL_LU = 16  # Pivoting makes the plain operations slower than LAPACK beyond this order


class Cholesky(NamedTuple):
    """``A = LLᵀ``."""

    upper: Array | None  # Lᵀ
    inverse: Array | None = None  # L⁻¹ in its place, if the matrix is small

    @staticmethod
    def of(matrix: Array) -> "Cholesky":
        if uses_plain_operations(len(matrix), _MAX_INVERTED):
            return Cholesky(None, inverse_factor(matrix))
        # LAPACK stores by columns, so the transposes cost nothing and save copies.
        return Cholesky(one_at_a_time(lambda matrix: lax.linalg.cholesky(matrix.T, symmetrize_input=False).T)(matrix))

    @property
    def is_definite(self) -> Array:
        """Whether the matrix is positive definite. If not, every solution is NaN."""
        (entries,) = jax.tree.leaves(self)
        return jnp.isfinite(entries[-1, -1])

    @property
    def T(self) -> "Cholesky":
        return self

    @property
    def inverse_factors(self) -> tuple[Array, Array] | None:
        """``U`` and ``V`` with ``A⁻¹ = VUᵀ``, if they are stored."""
        return None if self.inverse is None else (self.inverse.T, self.inverse.T)

    def solve(self, b: Array) -> Array:
        if self.inverse is not None:
            return dot(self.inverse.T, dot(self.inverse, b))
        return one_matrix_at_a_time(lambda upper, b: cho_solve((upper.T, True), b))(self.upper, b)


def inverse_factor(matrix: Array) -> Array:
    """``L⁻¹`` for ``matrix = LLᵀ``. Its last row is NaN unless the matrix is positive definite."""
    return (inverse_cholesky if uses_plain_operations(len(matrix)) else one_at_a_time(_inverse_by_library))(matrix)


def _inverse_by_library(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return solve_triangular(lower, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)


class LU(NamedTuple):
    """``A[order] = LU``, with partial pivoting."""

    entries: Array  # L and U in one array, or A⁻¹ if order is None
    order: Array | None
    is_transposed: bool = False

    @staticmethod
    def of(matrix: Array) -> "LU":
        if uses_plain_operations(len(matrix), _SMALL_LU):
            return LU(gauss_jordan(matrix, jnp.eye(len(matrix), dtype=matrix.dtype)), None)
        entries, _, order = one_at_a_time(lax.linalg.lu)(matrix)
        return LU(entries, order)

    @property
    def T(self) -> "LU":
        return self._replace(is_transposed=not self.is_transposed)

    @property
    def inverse_factors(self) -> tuple[Array, Array] | None:
        """As for `Cholesky`."""
        if self.order is not None:
            return None
        identity = jnp.eye(len(self.entries), dtype=self.entries.dtype)
        return identity, self.entries.T if self.is_transposed else self.entries

    def solve(self, b: Array) -> Array:
        if self.order is None:
            return fused_dot(self.entries.T if self.is_transposed else self.entries, b)
        if self.is_transposed:
            return scatter(b, self.order, one_matrix_at_a_time(_solve_transposed)(self.entries, b))
        return one_matrix_at_a_time(_solve)(self.entries, gather(b, self.order))


def _solve(lu: Array, b: Array) -> Array:
    return solve_triangular(lu, solve_triangular(lu, b, lower=True, unit_diagonal=True))


def _solve_transposed(lu: Array, b: Array) -> Array:
    return solve_triangular(lu, solve_triangular(lu, b, "T"), "T", lower=True, unit_diagonal=True)


def solve_by_lu(matrix: Array, b: Array) -> Array:
    """``matrix⁻¹b``, unchecked, in a form that JAX can differentiate."""
    if uses_plain_operations(len(matrix)) or len(matrix) == 1:
        return gauss_jordan(matrix, b[:, None])[:, 0]
    lu = LU.of(lax.stop_gradient(matrix))
    return lax.custom_linear_solve(
        functools.partial(dot, matrix), b, lambda _, b: lu.solve(b), lambda _, b: lu.T.solve(b)
    )


def triangle(matrix: Array, shards: int = 1) -> Array:
    """An ``R`` with ``RᵀR = matrixᵀ·matrix``. Each device factors its own rows, so that only triangles move."""
    height, width = matrix.shape
    matrix = lax.stop_gradient(matrix)
    if shards > 1 and height % shards == 0 and height > shards * width:
        matrix = jnp.linalg.qr(matrix.reshape(shards, -1, width), mode="r").reshape(-1, width)
    return jnp.linalg.qr(matrix, mode="r")
