"""Factorisations of matrices with a few columns, in plain operations.

A call to LAPACK costs more than their arithmetic, keeps a small solve from being one kernel, and loops over a batch.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, entry, sums
from .._jax.backend import dot
from .._jax.control import while_loop
from .._jax.platform import is_cpu

SMALL_SIZE = 32  # up to this many unknowns, plain operations beat a call to LAPACK
_MAX_SWEEPS = 30
# Jacobi's method stops after a sweep with cosines below eps to this power. Quadratic convergence leaves their squares.
_LAST_COSINE_POWER = 0.25


def uses_plain_operations(order: int, max_order: int = SMALL_SIZE) -> bool:
    """Whether to factor by array operations. An accelerator would launch each, so it calls its batched library."""
    return order <= max_order and is_cpu()


def gram(matrix: Array, weights: Any = 1) -> Array:
    """``matrixᵀ·diag(weights)·matrix``, of any size."""
    if not uses_plain_operations(matrix.shape[1]):
        return dot(matrix.T * weights, matrix)
    return lax.map(lambda column: dot(column * weights, matrix), matrix.T)  # a whole product would split the kernel


def inverse_cholesky(matrix: Array) -> Array:
    """``L⁻¹`` for ``matrix = LLᵀ``. Its last row is NaN unless the matrix is positive definite."""
    size = len(matrix)

    def eliminate_column(table: Array, k: Array) -> tuple[Array, Array]:
        row = entry(table, k)
        row *= jnp.where(entry(row, k) > 0, lax.rsqrt(entry(row, k)), jnp.nan)
        return table - row[:size, None] * row, row[size:]

    table = jnp.hstack([matrix, jnp.eye(size, dtype=matrix.dtype)])
    _, rows = lax.scan(eliminate_column, table, jnp.arange(size, dtype=jnp.int32))
    return rows


def gram_schmidt(columns: Array) -> Array:
    """``Rᵀ`` of the QR factorisation of a matrix that is given by its columns, which may be dependent.

    The modified method is as stable for least squares as Householder's (Björck, 1967).
    """
    indices = jnp.arange(len(columns))

    def project_out(columns: Array, k: Array) -> tuple[Array, Array]:
        pivot = entry(columns, k)
        products = dot(columns, pivot)
        squared_norm = lax.dynamic_index_in_dim(products, k, allow_negative_indices=False)
        coefficients = jnp.where(indices >= k, divide(products, squared_norm), 0)
        return columns - coefficients[:, None] * pivot, coefficients * jnp.sqrt(squared_norm)

    _, rows = lax.scan(project_out, columns, indices[:-1])
    return rows.T


def eliminate(matrix: Array, b: Array, free: Array) -> Array:
    """The solution in the free rows and columns of a positive definite matrix, or NaN if it is not one.

    Gauss–Jordan elimination needs no substitution, and no work for the other variables.
    """
    indices = jnp.arange(len(b), dtype=jnp.int32)

    def first_free(start: Any) -> Array:
        return jnp.min(jnp.where(free & (indices >= start), indices, len(b)))

    def eliminate_column(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # Each row here is a column of the system, and the last is b.
        table, k = state
        column = entry(table, k)
        row = lax.dynamic_index_in_dim(table, k, 1, allow_negative_indices=False)
        pivot = entry(column, k)
        # The barrier lets the table be updated in place.
        row, column = lax.optimization_barrier((row / jnp.where(pivot > 0, pivot, jnp.nan), column))
        return jnp.where(indices == k, row, table - row * column), first_free(k + 1)

    table, _ = while_loop(lambda state: state[1] < len(b), eliminate_column, (jnp.vstack([matrix, b]), first_free(0)))
    return jnp.where(free, table[-1], 0)


def gauss_jordan(matrix: Array, columns: Array) -> Array:
    """``matrix⁻¹·columns``, with partial pivoting. An unknown whose pivot is exactly zero is left at zero."""
    size = len(matrix)
    indices = jnp.arange(size, dtype=jnp.int32)

    def eliminate_column(table: Array, k: Array) -> tuple[Array, None]:
        column = lax.dynamic_index_in_dim(table, k, 1, keepdims=False, allow_negative_indices=False)
        p = lax.argmax(jnp.where(indices >= k, abs(column), -1), 0, jnp.int32)
        row = divide(entry(table, p), entry(column, p))
        displaced = entry(table, k) - entry(column, k) * row
        cleared = jnp.where(indices[:, None] == p, displaced, table - column[:, None] * row)
        return jnp.where(indices[:, None] == k, row, cleared), None

    if size == 1:
        return divide(columns, matrix)
    table, _ = lax.scan(eliminate_column, jnp.hstack([matrix, columns]), indices)
    return table[:, size:]


class _Jacobi(NamedTuple):
    rows: Array  # each is a column of AV, followed by the same column of V
    converged_rounds: Array  # the number of consecutive rounds whose rotations were all negligible
    rounds: Array


def jacobi(columns: Array) -> tuple[Array, Array]:
    """Given the columns of a square ``A``, return the orthogonal columns of ``AV``, and the columns of ``V``.

    This is the one-sided Jacobi method of Hestenes (1958), in round-robin order. A round rotates disjoint pairs.
    """
    size = len(columns)
    eps = jnp.finfo(columns.dtype).eps
    half = (size + 1) // 2
    sweep = 2 * half - 1  # rounds

    def rotate(state: _Jacobi) -> _Jacobi:
        u, v = state.rows[:half], state.rows[half:]
        products = [product[:, :size] for product in (u * u, v * v, u * v)]
        uu, vv, uv = (total[:, None] for total in sums(products, 1))
        gap = (vv - uu) / 2
        tangent = divide(jnp.where(gap < 0, -uv, uv), abs(gap) + jnp.sqrt(gap * gap + uv * uv))
        cosine = lax.rsqrt(1 + tangent * tangent)
        u, v = cosine * (u - tangent * v), cosine * (v + tangent * u)
        is_large = (uv * uv > eps ** (2 * _LAST_COSINE_POWER) * uu * vv) & (abs(tangent) > eps)
        order = [u[:1], v[:1], u[1:-1], v[1:], u[-1:]] if half > 1 else [u, v]
        converged_rounds = jnp.where(jnp.any(is_large), 0, state.converged_rounds + 1)
        return _Jacobi(jnp.concatenate(order), converged_rounds, state.rounds + 1)

    def is_unfinished(state: _Jacobi) -> Array:
        # Only a whole sweep brings the rows back to their places, and so the padding to the end.
        is_mid_sweep = state.rounds % sweep > 0
        return is_mid_sweep | ((state.converged_rounds < sweep) & (state.rounds < _MAX_SWEEPS * sweep))

    rows = jnp.pad(jnp.hstack([columns, jnp.eye(size, dtype=columns.dtype)]), [(0, size % 2), (0, 0)])
    rows = lax.while_loop(is_unfinished, rotate, _Jacobi(rows, jnp.int32(0), jnp.int32(0))).rows
    return rows[:size, :size], rows[:size, size:]
