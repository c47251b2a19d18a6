"""Linear solves whose answer is NaN unless its residual confirms it. Derivatives rest on them."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import largest, norm, or_one
from .._jax.control import select
from .equilibration import balanced_general, balanced_similarity, equilibrating_scale
from .factor import MAX_ERROR, DenseSolver, Factor, KrylovSolver, Solved, Structure, factor, rounding_residual
from .operators import Dense, LinearMap, Matrix, Operator

_TOL_POWER = 2 / 3  # the default rtol is eps to this power
_REFINED_RTOL = 1e-6  # In float32 that default can leave an error of 1% at a condition number of 400
_STEPS_PER_VARIABLE = 10
_MAX_STEPS = 100_000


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

    ``noise`` is the rounding error in each entry of ``b``. The other settings are for conjugate gradients.
    With no preconditioner, a badly scaled matrix is equilibrated first, if ``may_scale`` allows.
    A preconditioner hides the matrix's norm from the iteration, so give a lower bound on that as ``matrix_norm``.
    """
    if isinstance(matrix, Dense):
        is_fixed = jnp.all(matrix.entries == 0, axis=1)  # A unit diagonal there lets Cholesky's method pass
        solver = factor(Dense(matrix.entries + jnp.diag(is_fixed)), Structure.SEMIDEFINITE, eps)
        return _confirmed(solver, matrix, b, eps, 0, noise)
    scale = equilibrating_scale(matrix.times, b, may_scale) if precondition is None else jnp.ones_like(b)
    matrix = matrix.scaled(1 / scale, 1 / scale)
    solver = _krylov_solver(matrix, Structure.SEMIDEFINITE, b, eps, rtol, max_steps)
    solver = solver._replace(precondition=precondition)
    return _confirmed(solver, matrix, b / scale, eps, solver.rtol, noise / scale, matrix_norm) / scale


def inverse(matrix: Matrix, structure: Structure, like: Array, eps: float, rtol: Any, max_steps: Any) -> Operator:
    """The pseudoinverse of any square matrix, and its transpose. The columns of a stored one must be scaled already."""
    solver: Factor
    refines = rtol is None and max_steps is None and eps < _REFINED_RTOL < eps**_TOL_POWER
    if isinstance(matrix, Dense):
        rows = 1 / or_one(jnp.max(abs(matrix.entries), axis=1))
        columns = 1 / or_one(jnp.max(abs(matrix.entries) * rows[:, None], axis=0))
        matrix = matrix.scaled(rows, columns)
        solver = factor(matrix, Structure.GENERAL, eps)
        rtol = jnp.where(solver.is_singular, eps**0.5, 0)
    else:
        balance = balanced_similarity if structure is Structure.CONTRACTION else balanced_general
        rows, columns = balance(matrix, like)
        matrix = matrix.scaled(rows, columns)
        solver = _krylov_solver(matrix, Structure.GENERAL, like, eps, rtol, max_steps)
        rtol = solver.rtol
    scaled_inverse = Operator(
        times=lambda b: _confirmed(solver, matrix, b, eps, rtol, refines=refines),
        transposed_times=lambda b: _confirmed(solver.T, matrix.T, b, eps, rtol, refines=refines),
    )
    return scaled_inverse.scaled(columns, rows)


def _krylov_solver(
    matrix: Operator, structure: Structure, like: Array, eps: float, rtol: Any, max_steps: Any
) -> KrylovSolver:
    """The defaults are ``rtol = eps^(2/3)``, and ten steps for each variable."""
    rtol = eps**_TOL_POWER if rtol is None else rtol
    max_steps = min(_STEPS_PER_VARIABLE * like.size, _MAX_STEPS) if max_steps is None else max_steps
    return KrylovSolver(matrix, structure, eps, rtol, max_steps)


def _confirmed(
    solver: Factor,
    matrix: Matrix,
    b: Array,
    eps: float,
    rtol: Any,
    noise: Any = 0,
    matrix_norm: Any = 0,
    refines: bool = False,
) -> Array:
    """Solve. Return NaN if the residual exceeds what ``rtol`` and rounding explain, or the estimated error is large."""
    solved = _refined(solver, b) if refines and isinstance(solver, KrylovSolver) else solver.solve(b, jnp.min(noise))
    solved = solved._replace(matrix_norm=jnp.maximum(solved.matrix_norm, matrix_norm))
    x = solved.x
    scale = solver.scale
    if isinstance(solver, DenseSolver):
        x += solver.solve(b - matrix.times(x)).x  # one step of iterative refinement
    b_norm = norm(b / scale)
    allowed = (2 * rtol * b_norm + rounding_residual(solved, norm(x * scale), b_norm, eps)) * scale + noise
    has_small_residual = jnp.all(abs(matrix.times(x) - b) <= allowed)
    return jnp.where(has_small_residual & (solver.error(solved, b) <= MAX_ERROR), x, jnp.nan)


def _refined(solver: KrylovSolver, b: Array) -> Solved:
    """Solve, and take one step of iterative refinement towards `_REFINED_RTOL`. A loop compiles both solves once."""
    goal = _REFINED_RTOL * norm(b)

    def correct(state: tuple[Solved, Array, Array]) -> tuple[Solved, Array, Array]:
        last, residual, solves = state
        correction = solver.solve(residual, atol=goal)
        solved = last._replace(x=last.x + correction.x, matrix_norm=jnp.fmax(last.matrix_norm, correction.matrix_norm))
        new_residual = b - solver.matrix.times(solved.x)
        solved, residual = select(norm(new_residual) < norm(residual), (solved, new_residual), (last, residual))
        return solved, residual, solves + 1

    def is_unfinished(state: tuple[Solved, Array, Array]) -> Array:
        _, residual, solves = state
        may_gain = (norm(residual) > goal) & (norm(residual) < MAX_ERROR * norm(b))
        return (solves == 0) | ((solves == 1) & may_gain)

    start = Solved(jnp.zeros_like(b), jnp.bool_(True), 0, jnp.zeros((), b.dtype))
    solved, _, _ = lax.while_loop(is_unfinished, correct, (start, b, jnp.int32(0)))
    return solved
