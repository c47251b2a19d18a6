"""Linear solves whose answer is NaN unless its residual confirms it. Derivatives rest on them."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import largest, norm, or_one
from .equilibration import balanced_general, equilibrating_scale
from .factor import MAX_ERROR, DenseSolver, Factor, KrylovSolver, Structure, factor, rounding_residual
from .operators import Dense, LinearMap, Matrix, Operator

_TOL_POWER = 2 / 3  # of eps
_STEPS_PER_VARIABLE, _MAX_STEPS = 10, 100_000


def differentiable_solve(matvec: LinearMap, b: Array, inverse: LinearMap, transposed_inverse: LinearMap) -> Array:
    """``inverse(b)``, which JAX can differentiate and transpose."""

    def keeping_zero(solve: LinearMap) -> Any:
        # Zero maps to zero even if the matrix is not finite, so that an unused output costs no NaN.
        return lambda _, v: jnp.where(largest(v) == 0, 0, solve(v))

    return lax.custom_linear_solve(matvec, b, keeping_zero(inverse), keeping_zero(transposed_inverse))


def solve_semidefinite(
    matrix: Matrix,
    b: Array,
    eps: float,
    rtol: Any = None,
    max_steps: Any = None,
    *,
    noise: Any = 0,
    may_scale: Any = True,
    precondition: LinearMap | None = None,
    matrix_norm: Any = 0,
) -> Array:
    """Solve with a positive semidefinite matrix, or with any symmetric one that is stored.

    ``noise`` is the rounding error in each entry of ``b``.
    The other settings are for conjugate gradients. With no preconditioner, they scale variables whose units differ.
    A preconditioner hides the matrix's norm from the iteration, so give a lower bound on that as ``matrix_norm``.
    """
    if isinstance(matrix, Dense):
        is_fixed = jnp.all(matrix.entries == 0, axis=1)  # A unit diagonal there lets Cholesky's method pass
        found = factor(Dense(matrix.entries + jnp.diag(is_fixed)), Structure.SEMIDEFINITE, eps)
        return _confirmed(found, matrix, b, eps, 0, noise)
    scale = equilibrating_scale(matrix.times, b, may_scale) if precondition is None else jnp.ones_like(b)
    matrix = matrix.scaled(1 / scale, 1 / scale)
    found = _krylov_solver(matrix, Structure.SEMIDEFINITE, b, eps, rtol, max_steps)._replace(precondition=precondition)
    return _confirmed(found, matrix, b / scale, eps, found.rtol, noise / scale, matrix_norm) / scale


def inverse(matrix: Matrix, structure: Structure, like: Array, eps: float, rtol: Any, max_steps: Any) -> Operator:
    """The pseudoinverse of any square matrix, and its transpose. The columns of a stored one must be scaled already."""
    found: Factor
    if isinstance(matrix, Dense):
        rows = 1 / or_one(jnp.max(abs(matrix.entries), axis=1))
        columns = 1 / or_one(jnp.max(abs(matrix.entries) * rows[:, None], axis=0))
        matrix = matrix.scaled(rows, columns)
        found = factor(matrix, Structure.GENERAL, eps)
        rtol = jnp.where(found.is_singular, eps**0.5, 0)
    else:
        rows, columns = balanced_general(matrix, like, is_wanted=structure is not Structure.CONTRACTION)
        matrix = matrix.scaled(rows, columns)
        found = _krylov_solver(matrix, Structure.GENERAL, like, eps, rtol, max_steps)
        rtol = found.rtol
    return Operator(
        lambda b: _confirmed(found, matrix, b, eps, rtol), lambda b: _confirmed(found.T, matrix.T, b, eps, rtol)
    ).scaled(columns, rows)


def _krylov_solver(
    matrix: Operator, structure: Structure, like: Array, eps: float, rtol: Any, max_steps: Any
) -> KrylovSolver:
    """The defaults are ``rtol = eps^(2/3)``, and ten steps for each variable."""
    rtol = eps**_TOL_POWER if rtol is None else rtol
    max_steps = min(_STEPS_PER_VARIABLE * like.size, _MAX_STEPS) if max_steps is None else max_steps
    return KrylovSolver(matrix, structure, eps, rtol, max_steps)


def _confirmed(
    found: Factor, matrix: Matrix, b: Array, eps: float, rtol: Any, noise: Any = 0, matrix_norm: Any = 0
) -> Array:
    """The residual must be what ``rtol`` and rounding would leave, and rounding must not have swamped the answer."""
    solved = found.solve(b, atol=jnp.min(noise))
    solved = solved._replace(matrix_norm=jnp.maximum(solved.matrix_norm, matrix_norm))
    x, scale = solved.x, found.scale
    if isinstance(found, DenseSolver):
        x += found.solve(b - matrix.times(x)).x
    b_norm = norm(b / scale)
    allowed = (2 * rtol * b_norm + rounding_residual(solved, norm(x * scale), b_norm, eps)) * scale + noise
    return jnp.where(jnp.all(abs(matrix.times(x) - b) <= allowed) & (found.error(solved, b) <= MAX_ERROR), x, jnp.nan)
