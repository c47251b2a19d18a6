"""Checked solves with a square matrix that need not be symmetric. The answer is NaN unless its residual confirms it."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide, largest, norm, or_one
from .._jax.control import when
from .checked import DEFAULT_TOL_POWER, Answer, confirmed, solve_budget
from .equilibration import balanced_general
from .factor import Decomposition, Structure, factor
from .krylov import bicgstab, orthomin
from .nonsymmetric import least_squares
from .operators import Dense, Matrix, Operator


def inverse(matrix: Matrix, structure: Structure, like: Array, eps: float, rtol: Any, max_steps: Any) -> Operator:
    """The pseudoinverse and its transpose. The columns of a stored matrix must be scaled already.

    ``rtol`` and ``max_steps`` are for a Krylov method, and None asks for their defaults.
    """
    if isinstance(matrix, Dense):
        rows = 1 / or_one(jnp.max(abs(matrix.entries), axis=1))
        columns = 1 / or_one(jnp.max(abs(matrix.entries) * rows[:, None], axis=0))
        matrix = matrix.scaled(rows, columns)
        found: Any = factor(matrix, Structure.GENERAL, eps)
        solves = (functools.partial(_by_factor, A, each, eps) for A, each in [(matrix, found), (matrix.T, found.T)])
        return Operator(*solves).scaled(columns, rows)

    rtol = eps**DEFAULT_TOL_POWER if rtol is None else rtol
    rows, columns = balanced_general(matrix, like, is_wanted=structure is not Structure.CONTRACTION)
    matrix = matrix.scaled(rows, columns)
    settings = eps, rtol, solve_budget(max_steps, like.size)
    return Operator(*(functools.partial(_by_products, A, *settings) for A in (matrix, matrix.T))).scaled(columns, rows)


def _by_factor(A: Dense, found: Decomposition, eps: float, b: Array) -> Array:
    x = found.solve(b).x
    x += found.solve(b - A.times(x)).x
    # A singular matrix may leave a relative residual of √eps.
    slack = jnp.where(found.is_singular, eps**0.5, 0)
    error = divide(eps * largest(found.values) * norm(x), norm(b))
    return confirmed(Answer(x, jnp.ones_like(x), jnp.linalg.norm(A.entries), error), A.times, b, eps, slack, 0)


def _by_products(A: Operator, eps: float, rtol: Any, max_steps: Any, b: Array) -> Array:
    """BiCGStab finishes what Orthomin leaves.

    It can fail if the eigenvalues surround zero, and the normal equations then take over.
    """
    first = orthomin(A.times, b, rtol, max_steps)
    rest = bicgstab(A.times, first.residual, divide(rtol, jnp.sqrt(first.rr)), max_steps - first.steps, eps)
    matrix_norm = jnp.maximum(first.matrix_norm, rest.matrix_norm)

    def checked(x: Array) -> Array:
        error = divide(eps * matrix_norm * norm(x), norm(b))
        return confirmed(Answer(x, jnp.ones_like(x), matrix_norm, error), A.times, b, eps, rtol, 0)

    def again(_: Array) -> Array:
        x, _ = least_squares(A, b, 0, jnp.maximum(rtol**2, eps), max_steps, eps)
        return checked(x)

    x = checked(first.x + rest.x)
    return when(jnp.isnan(x[0]), again, x)
