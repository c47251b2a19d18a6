"""The linear solver: a matrix is stored or not by its size, and factored by its storage and its structure.

Every matrix here has been equilibrated, so that its norm is about 1.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide, finite_part, fused_dot, largest, norm, or_one, reductions, uniform_pattern
from .._jax.control import when
from .._jax.platform import is_cpu
from .krylov import bicgstab, conjugate_gradients, least_squares, minres, orthomin, step_budget
from .operators import Dense, LinearMap, Matrix, Operator, columns
from .small import SMALL_SIZE, gram
from .spectrum import EPS_MARGIN, Spectrum, diagonal_scale
from .triangular import LU, Cholesky

MAX_ERROR = 0.05  # the largest relative error of a solution that still has a correct digit
DIRECT_SIZE = 256  # A derivative needs every digit of its solve, so up to this order it forms any matrix
UNIT_RANGE = 2.0**-52  # With no matrix, an equation is solved to its own scale down to this fraction of the typical one
MAX_REFINEMENTS = 16  # the most extra Krylov solves that are spent on such small equations
_BACKWARD_ERROR = 32  # the residual of a backward stable method is below this times eps·‖A‖·‖x‖
_MISS_PROBABILITY = 0.01  # roughly the chance that a converged Lanczos run has missed an eigenvector
_LANCZOS_STEPS = 300  # in search of negative curvature


class Structure(enum.Enum):
    """The known structure of a matrix."""

    SEMIDEFINITE = enum.auto()  # symmetric, and positive semidefinite at a minimum
    SYMMETRIC = enum.auto()  # indefinite, as a KKT matrix is
    GENERAL = enum.auto()
    CONTRACTION = enum.auto()  # the identity minus a contraction

    def stores(self, order: int) -> bool:
        return order <= _LARGEST_STORED[self]


# The slower Krylov methods are on a kind of matrix, the larger the order up to which it is factored.
_LARGEST_STORED = {
    Structure.SEMIDEFINITE: 128,
    Structure.CONTRACTION: DIRECT_SIZE,
    Structure.GENERAL: 1000,
    Structure.SYMMETRIC: 3000,
}


def stored(matrix: Matrix, structure: Structure, like: Array) -> Matrix:
    """Form the matrix if that is cheaper than solving by its products."""
    if isinstance(matrix, Operator) and structure.stores(like.size):
        return Dense(columns(matrix.times, like))
    return matrix


class Solved(NamedTuple):
    x: Array
    is_solved: Array  # if not, the system may be inconsistent, and x only lowers the residual
    products: Any
    matrix_norm: Any  # only a lower bound, if the matrix is not stored


class LeastCurved(NamedTuple):
    direction: Array
    has_converged: Array  # if not, some other direction may have far less curvature


def rounding_residual(solved: Solved, x_norm: Array, b_norm: Array, eps: float) -> Array:
    """The largest residual that rounding explains."""
    return jnp.minimum(_BACKWARD_ERROR * eps * solved.matrix_norm * x_norm, MAX_ERROR * b_norm)


def counts_as_zero(value: Array, eps: float) -> Array:
    """Whether a Lanczos estimate of the least eigenvalue could be rounding error."""
    return value <= eps**0.75


class DenseSolver(NamedTuple):
    """A triangular factor of ``A / (scale·scaleᵀ)``, or its spectrum if that factor may be unreliable."""

    triangular: Cholesky | LU | None  # None if the spectrum gives the solutions in any case
    uses_triangular: Any  # If so, the spectrum is a placeholder whose values of ±1 give the inertia
    spectrum: Spectrum
    scale: Any
    matrix_norm: Array

    @property
    def T(self) -> "DenseSolver":
        return self._replace(triangular=self.triangular and self.triangular.T, spectrum=self.spectrum.T)

    @property
    def is_singular(self) -> Array:
        return jnp.any(self.spectrum.is_null)

    @property
    def is_regular(self) -> Array:
        """Whether the condition number is below ``MAX_ERROR/eps``, so that a solution has a correct digit."""
        return MAX_ERROR * jnp.min(abs(self.spectrum.values)) > self.spectrum.floor / EPS_MARGIN

    def solve(self, b: Array, atol: Any = 0) -> Solved:
        """The least-squares solution of least norm."""
        return Solved(self._solve(self.spectrum, b), self.is_regular, 0, self.matrix_norm)

    def error(self, solved: Solved, b: Array) -> Array:
        """Estimate the relative error that rounding in the matrix causes in a solution."""
        return when(~self.uses_triangular, lambda _: self.spectrum.error(b / self.scale), jnp.zeros((), b.dtype))

    def negatives(self, fraction: float = 0) -> Array:
        """Count the eigenvalues that are negative by more than this fraction of the largest."""
        return jnp.sum(self.spectrum.values < -fraction * largest(self.spectrum.values))

    def has_clear_rank(self, eps: float) -> Array:
        """Whether the numerical rank is clear: no value lies between ``eps^(3/4)`` and ``√eps`` of the largest."""
        fractions = divide(abs(self.spectrum.values), largest(self.spectrum.values))
        return ~jnp.any((fractions > eps**0.75) & (fractions < eps**0.5))

    def least_curved(self, start: Array) -> LeastCurved:
        """The lowest eigenvector if it is negative, or else ``start`` after two steps of inverse iteration."""
        _, values, vectors, floor = self.spectrum
        definite = self.spectrum._replace(values=or_one(jnp.maximum(values, floor)) / or_one(floor), floor=0 * floor)
        for _ in range(2):
            start = self._solve(definite, divide(start, largest(start)))
        return LeastCurved(jnp.where(values[0] < -floor, vectors[:, 0] / self.scale, start), jnp.bool_(True))

    def null_part(self, v: Array, fraction: float = 0) -> Array:
        """Project onto the null space, widened by the values below this fraction of the largest.

        That is exact if its basis is orthogonal, as for a unit diagonal.
        """
        values = abs(self.spectrum.values)
        is_null = self.spectrum.is_null | (values < fraction * largest(values)) if fraction else self.spectrum.is_null
        basis = (self.spectrum.right.T / self.scale).T * is_null
        return fused_dot(basis, divide(fused_dot(basis.T, v), jnp.sum(basis * basis, axis=0)))

    def _solve(self, spectrum: Spectrum, b: Array) -> Array:
        b /= self.scale
        if self.triangular is None:
            return spectrum.solve(b) / self.scale
        if b.size <= SMALL_SIZE or not is_cpu():  # where a branch would cost more than it saves
            return jnp.where(self.uses_triangular, self.triangular.solve(b), spectrum.solve(b)) / self.scale
        return when(~self.uses_triangular, lambda _: spectrum.solve(b), self.triangular.solve(b)) / self.scale


class KrylovSolver(NamedTuple):
    """The methods of `DenseSolver`, from products alone. These cannot prove a matrix regular or singular."""

    matrix: Operator
    structure: Structure
    eps: float
    rtol: Any = None  # the relative residual to aim for. None gains a quarter of the digits
    max_steps: Any = None
    precondition: LinearMap | None = None  # for a semidefinite matrix

    @property
    def T(self) -> "KrylovSolver":
        return self._replace(matrix=self.matrix.T)

    @property
    def scale(self) -> int:
        return 1

    @property
    def is_regular(self) -> Array:
        return jnp.bool_(False)

    @property
    def is_singular(self) -> Array:
        return jnp.bool_(False)

    def solve(self, b: Array, atol: Any = 0) -> Solved:
        """Stop early at a residual of ``atol``."""
        budget = step_budget(b.size) if self.max_steps is None else self.max_steps
        rtol = jnp.maximum(self.eps**0.25 if self.rtol is None else self.rtol, divide(atol, norm(b)))
        if self.structure is Structure.SEMIDEFINITE:
            end = conjugate_gradients(self.matrix.times, b, rtol, budget, self.eps, precondition=self.precondition)
            return Solved(end.x, norm(end.residual) <= rtol * norm(b), end.steps, end.max_curvature)
        if self.structure is Structure.SYMMETRIC:
            least = minres(self.matrix.times, b, rtol, budget, self.eps**0.75)
            return Solved(least.x, abs(least.residual) <= rtol, least.steps, 1)
        return self._solve_nonsymmetric(b, rtol, budget)

    def solve_accurately(self, b: Array, noise: Array, max_error: Array, least_value: Array) -> Solved:
        """MINRES, to the tighter of the tolerance of `solve` and the residual ``least_value·max_error``.

        ``least_value`` estimates the least absolute eigenvalue. If that `counts_as_zero`, the residual may end in the
        null space instead. MINRES leaves it there, where conjugate gradients would amplify it.
        The system counts as solved once it meets the looser tolerance.
        """
        rough_rtol = jnp.maximum(self.eps**0.25, divide(noise, norm(b)))
        rtol = jnp.maximum(jnp.fmin(least_value * max_error / norm(b), rough_rtol), self.eps**0.75)
        # Below about √eps, MINRES would go on to resolve the rounding error of a zero eigenvalue.
        flat = jnp.where(counts_as_zero(least_value, self.eps), EPS_MARGIN * self.eps**0.5, self.eps**0.75)
        end = minres(self.matrix.times, b, rtol, step_budget(b.size), flat, self.structure is Structure.SEMIDEFINITE)
        return Solved(end.x, abs(end.residual) <= jnp.maximum(rtol, self.eps**0.25), end.steps, 1)

    def _solve_nonsymmetric(self, b: Array, rtol: Array, budget: Any) -> Solved:
        """Run Orthomin, and then BiCGStab on its residual.

        Both can fail if the eigenvalues surround zero, and the normal equations then take over.
        """
        A = self.matrix
        b_norm = norm(b)
        first = orthomin(A.times, b, rtol, budget)
        rest = bicgstab(A.times, first.residual, divide(rtol, jnp.sqrt(first.rr)), budget - first.steps, self.eps)
        matrix_norm = jnp.maximum(first.matrix_norm, rest.matrix_norm)

        def with_excess(x: Array, products: Array) -> tuple[Solved, Array]:
            """Return the solution, and the amount by which its true residual exceeds the tolerance."""
            excess = norm(A.times(x) - b) - 2 * rtol * b_norm
            return Solved(finite_part(x), excess <= 0, products, matrix_norm), excess

        def by_normal_equations(failed: Solved) -> Solved:
            x, steps = least_squares(A, b, 0, jnp.maximum(rtol**2, self.eps), budget, self.eps)
            solved, _ = with_excess(x, failed.products + 2 * steps)
            return solved

        solved, excess = with_excess(first.x + rest.x, first.steps + 2 * rest.steps)
        is_accurate = excess <= rounding_residual(solved, norm(solved.x), b_norm, self.eps)
        return when(~is_accurate, by_normal_equations, solved)

    def error(self, solved: Solved, b: Array) -> Array:
        return divide(self.eps * solved.matrix_norm * norm(solved.x), norm(b))

    def negatives(self, fraction: float = 0) -> Array:
        return jnp.int32(0)

    def has_clear_rank(self, eps: float) -> Array:
        return jnp.bool_(True)

    def least_curved(self, start: Array) -> LeastCurved:
        """Conjugate gradients are a Lanczos run, which ends at the first direction without positive curvature.

        They cannot converge while the start has a component along one, and a generic start has about ``1/√n`` of each.
        """
        rtol = _MISS_PROBABILITY / start.size**0.5
        end = conjugate_gradients(self.matrix.times, start, rtol, _LANCZOS_STEPS, self.eps)
        return LeastCurved(jnp.where(end.flat, end.direction, end.x), norm(end.residual) <= rtol * norm(start))

    def null_part(self, v: Array) -> Array:
        """``v − A⁺Av`` for a semidefinite matrix, since conjugate gradients from zero stay in its range. Else zero."""
        if self.structure is not Structure.SEMIDEFINITE:
            return jnp.zeros_like(v)
        return v - self._replace(rtol=self.eps**0.75).solve(self.matrix.times(v)).x


Factor = DenseSolver | KrylovSolver


def factor(matrix: Matrix, structure: Structure, eps: float, variables: int = 0) -> Factor:
    """``eps`` is the relative error of the entries. ``variables`` is the order of a KKT matrix's Hessian block."""
    if isinstance(matrix, Operator):
        return KrylovSolver(matrix, structure, eps)
    scale: Any = 1
    entries = finite_part(matrix.entries)  # LAPACK may never return from a matrix that is not finite
    if structure is Structure.SEMIDEFINITE:
        scale = or_one(diagonal_scale(entries, eps))
        entries = entries / scale / scale[:, None]
    matrix_norm = jnp.linalg.norm(entries)
    is_symmetric = structure in (Structure.SEMIDEFINITE, Structure.SYMMETRIC) or len(entries) == 1
    decompose = Spectrum.of_symmetric if is_symmetric else Spectrum.of
    # The spectrum of a small KKT matrix takes too little time to repay compiling a shortcut.
    if len(entries) <= (SMALL_SIZE if structure is Structure.SYMMETRIC else 1):
        return DenseSolver(None, jnp.bool_(False), decompose(entries, eps), scale, matrix_norm)

    triangular = Cholesky.of(entries) if structure is Structure.SEMIDEFINITE else LU.of(entries)
    is_reliable = _is_well_conditioned(triangular, entries, eps)
    signs = jnp.ones_like(entries[0])
    if structure is Structure.SYMMETRIC:
        is_reliable &= _has_definite_reduced_hessian(entries, variables, eps)
        is_active_constraint = (jnp.arange(len(entries)) >= variables) & (jnp.diagonal(entries) == 0)
        signs = jnp.where(is_active_constraint, -signs, signs)
    zeros = jnp.zeros_like(entries)
    # The factors of a small inverse take the place of the singular vectors, so that one solve serves both cases.
    inverse_factors = triangular.inverse_factors
    left, right = inverse_factors or (zeros, zeros)
    placeholder = Spectrum(left=left, values=signs, right=right * signs, floor=zeros[0, 0])
    spectrum = when(~is_reliable, lambda _: decompose(entries, eps), placeholder)
    return DenseSolver(None if inverse_factors else triangular, is_reliable, spectrum, scale, matrix_norm)


def _is_well_conditioned(triangular: Cholesky | LU, entries: Array, eps: float) -> Array:
    """Whether the condition number is below ``1/√eps``, by a step of inverse iteration. A small pivot may be a zero."""
    probe = uniform_pattern(entries[0], 0)
    first = triangular.T.solve(probe)
    second = triangular.solve(first)
    residual = fused_dot(entries.T, first) - probe
    residual_norm, first_norm, second_norm, matrix_norm = reductions(
        [], [abs(residual), abs(first), abs(second), jnp.sum(abs(entries), axis=1)]
    )
    return (residual_norm < eps**0.25) & (second_norm * matrix_norm <= eps**-0.5 * first_norm)


def _has_definite_reduced_hessian(kkt: Array, variables: int, eps: float) -> Array:
    """Whether ``H + ρJᵀJ`` is positive definite. A regular KKT matrix then has a negative eigenvalue per constraint."""
    hessian, jacobian = jnp.split(kkt[:, :variables], [variables])
    return Cholesky.of(hessian + gram(jacobian, eps**-0.25)).is_definite
