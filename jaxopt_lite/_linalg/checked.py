"""Linear solves whose answer is NaN unless its residual confirms it. Derivatives rest on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import largest, norm, or_one
from .._jax.control import select
from .equilibration import balanced_general, balanced_similarity, equilibrating_scale
from .factor import (
    MAX_ERROR,
    MAX_REFINEMENTS,
    UNIT_RANGE,
    DenseSolver,
    Factor,
    KrylovSolver,
    Solved,
    Structure,
    factor,
    rounding_residual,
)
from .krylov import step_budget
from .operators import Dense, LinearMap, Matrix, Operator

_TOL_POWER = 2 / 3  # the default rtol is eps to this power
_REFINED_RTOL = 1e-6  # In float32 that default can leave an error of 1% at a condition number of 400
_MAX_BACKWARD_RATIO = 16  # an equation is refined if its own backward error is above this times rtol
_STEPS_PER_VARIABLE = 10
_MAX_STEPS = 100_000

SampledError = Callable[[Factor, Array, Array], Array]  # from a factor, ``b`` and a solution to its relative error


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
    sampled_error: SampledError | None = None,
) -> Array:
    """Solve with a positive semidefinite matrix, or with any symmetric one that is stored.

    ``noise`` is the rounding error in each entry of ``b``.
    ``sampled_error`` measures the effect of any error in a stored matrix beyond the rounding of its entries.
    The other settings are for conjugate gradients.
    With no preconditioner, a badly scaled matrix is equilibrated first, if ``may_scale`` allows.
    A preconditioner hides the matrix's norm from the iteration, so give a lower bound on that as ``matrix_norm``.
    """
    if isinstance(matrix, Dense):
        is_fixed = jnp.all(matrix.entries == 0, axis=1)  # A unit diagonal there lets Cholesky's method pass
        solver = factor(Dense(matrix.entries + jnp.diag(is_fixed)), Structure.SEMIDEFINITE, eps)
        x = _confirmed(solver, matrix, b, eps, 0, noise)
        return x if sampled_error is None else jnp.where(sampled_error(solver, b, x) > MAX_ERROR, jnp.nan, x)
    scale = equilibrating_scale(matrix.times, b, may_scale) if precondition is None else jnp.ones_like(b)
    matrix = matrix.scaled(1 / scale, 1 / scale)
    solver = _krylov_solver(matrix, Structure.SEMIDEFINITE, b, eps, rtol, max_steps)
    solver = solver._replace(precondition=precondition)
    refines = rtol is None and max_steps is None and precondition is None and may_scale
    return _confirmed(solver, matrix, b / scale, eps, solver.rtol, noise / scale, matrix_norm, refines) / scale


def inverse(matrix: Matrix, structure: Structure, like: Array, eps: float, rtol: Any, max_steps: Any) -> Operator:
    """The pseudoinverse of any square matrix, and its transpose. The columns of a stored one must be scaled already."""
    solver: Factor
    refines = rtol is None and max_steps is None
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
    refines: Any = False,
) -> Array:
    """Solve. Return NaN if the residual exceeds what ``rtol`` and rounding explain, or the estimated error is large."""
    if isinstance(solver, KrylovSolver) and refines is not False:  # which may be traced
        solved = _refined(solver, b, jnp.min(noise), refines)
    else:
        solved = solver.solve(b, jnp.min(noise))
    solved = solved._replace(matrix_norm=jnp.maximum(solved.matrix_norm, matrix_norm))
    x = solved.x
    scale = solver.scale
    if isinstance(solver, DenseSolver):
        x += solver.solve(b - matrix.times(x)).x  # one step of iterative refinement
    b_norm = norm(b / scale)
    allowed = (2 * rtol * b_norm + rounding_residual(solved, norm(x * scale), b_norm, eps)) * scale + noise
    has_small_residual = jnp.all(abs(matrix.times(x) - b) <= allowed)
    return jnp.where(has_small_residual & (solver.error(solved, b) <= MAX_ERROR), x, jnp.nan)


class _Refinement(NamedTuple):
    solved: Solved
    residual: Array
    pending: Array  # the part of the residual that the next solve is to remove, or zero
    solves: Array


def _refined(solver: KrylovSolver, b: Array, atol: Array, is_wanted: Any) -> Solved:
    """Solve, and go on by iterative refinement while that halves what is pending. A loop compiles the solver once.

    A Krylov solve is accurate only beside the typical equation. So an equation is pending if its residual is large
    beside its own terms. In float32, the second solve of a nonsymmetric system takes the whole residual.
    """
    matrix = solver.matrix
    refines_whole = solver.structure is Structure.GENERAL and solver.eps < _REFINED_RTOL < solver.rtol
    rtol = _REFINED_RTOL if refines_whole else solver.rtol
    goal = rtol * norm(b)

    def correct(state: _Refinement) -> _Refinement:
        is_first = state.solves == 0
        is_whole = refines_whole & (state.solves == 1)
        budget = jnp.where(is_first, solver.max_steps, step_budget(b.size))
        least_residual = jnp.select([is_first, is_whole], [atol, goal], 0)
        correction = solver._replace(max_steps=budget).solve(state.pending, least_residual)
        matrix_norm = jnp.fmax(state.solved.matrix_norm, correction.matrix_norm)
        solved = state.solved._replace(x=state.solved.x + correction.x, matrix_norm=matrix_norm)
        residual = b - matrix.times(solved.x)

        has_halved = norm((state.pending != 0) * residual) <= norm(state.pending) / 2
        spares_the_rest = norm(residual) <= jnp.maximum(2 * norm(state.residual), goal)
        is_accepted = is_first | (has_halved & spares_the_rest)
        solved, residual = select(is_accepted, (solved, residual), (state.solved, state.residual))

        is_pending = _is_inaccurate(matrix, solved.x, b, residual, rtol) | (refines_whole & is_first)
        goes_on = is_wanted & (is_accepted | is_whole) & (norm(residual) < MAX_ERROR * norm(b))
        return _Refinement(solved, residual, jnp.where(goes_on & is_pending, residual, 0), state.solves + 1)

    def is_unfinished(state: _Refinement) -> Array:
        return jnp.any(state.pending != 0) & (state.solves <= MAX_REFINEMENTS)

    nothing = Solved(jnp.zeros_like(b), jnp.bool_(True), 0, jnp.zeros((), b.dtype))
    return lax.while_loop(is_unfinished, correct, _Refinement(nothing, b, b, jnp.int32(0))).solved


def _is_inaccurate(matrix: Operator, x: Array, b: Array, residual: Array, rtol: float) -> Array:
    """The mask of the equations whose componentwise backward error is far above ``rtol``."""
    scale = matrix.magnitudes(x) + abs(b) + UNIT_RANGE * largest(b)
    return abs(residual) > _MAX_BACKWARD_RATIO * rtol * scale
