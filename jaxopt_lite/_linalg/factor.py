"""The linear solver: a matrix is stored or not by its size, and factored by its storage and its structure.

Every matrix here has been equilibrated, so that its norm is about 1.
"""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide, finite_part, fused_dot, largest, norm, or_one
from .._jax.control import when
from .checked import MAX_ERROR
from .krylov import bicgstab, conjugate_gradients, minres, orthomin, step_budget
from .nonsymmetric import least_squares, solve_by_lu
from .operators import Dense, Matrix, Operator, columns
from .small import SMALL_SIZE, inverse_cholesky
from .spectrum import FLAT, diagonal_sizes

_UNSEEN = 0.01  # the chance, roughly, that a search which converged has missed a direction
_LANCZOS_STEPS = 300  # in search of negative curvature


class Structure(enum.Enum):
    """What is known of a matrix."""

    SEMIDEFINITE = enum.auto()  # symmetric, and positive semidefinite at a minimum
    SYMMETRIC = enum.auto()  # indefinite, as a KKT matrix is
    GENERAL = enum.auto()
    CONTRACTION = enum.auto()  # the identity less a contraction

    def stores(self, order: int) -> bool:
        return order <= _LARGEST_STORED[self]


# The slower Krylov methods are on a kind of matrix, the larger the order up to which it is factored.
_LARGEST_STORED = {
    Structure.SEMIDEFINITE: 128,
    Structure.CONTRACTION: 256,
    Structure.GENERAL: 1000,
    Structure.SYMMETRIC: 3000,
}


def stored(matrix: Matrix, structure: Structure, like: Array) -> Matrix:
    """Form the matrix if that is cheaper than solving by its products."""
    return (
        Dense(columns(matrix.times, like)) if isinstance(matrix, Operator) and structure.stores(like.size) else matrix
    )


class Solved(NamedTuple):
    x: Array
    is_solved: Array  # if not, the system may be inconsistent, and x only lowers the residual
    products: Any


class Decomposition(NamedTuple):
    """``A⁺ = right·diag(1/values)·leftᵀ``, in which values up to the floor count as zero.

    The values are eigenvalues or singular values. They are all 1 if a quicker factor has shown that none is small.
    """

    left: Array
    values: Array
    right: Array
    floor: Array

    @property
    def T(self) -> "Decomposition":
        return self._replace(left=self.right, right=self.left)

    @property
    def is_null(self) -> Array:
        return abs(self.values) <= self.floor

    @property
    def is_singular(self) -> Array:
        return jnp.any(self.is_null)

    @property
    def is_regular(self) -> Array:
        """Whether rounding leaves a solution with a digit or more."""
        return MAX_ERROR * jnp.min(abs(self.values)) > self.floor / FLAT

    def solve(self, b: Array, atol: Any = 0) -> Solved:
        """The least-squares solution of least norm."""
        coordinates = divide(fused_dot(self.left.T, b), jnp.where(self.is_null, 0, self.values))
        return Solved(fused_dot(self.right, coordinates), self.is_regular, 0)

    def negatives(self, fraction: float = 0) -> Array:
        """Count the eigenvalues that are negative by more than this fraction of the largest."""
        return jnp.sum(self.values < -fraction * largest(self.values))

    def has_clear_rank(self, eps: float) -> Array:
        """Whether a gap parts the values that are rounding errors from those that have half their digits."""
        fractions = divide(abs(self.values), largest(self.values))
        return ~jnp.any((fractions > eps**0.75) & (fractions < eps**0.5))

    def least_curved(self, start: Array) -> Array:
        """The lowest eigenvector if it is negative, or else ``start`` after two steps of inverse iteration."""
        weights = or_one(self.floor) / or_one(jnp.maximum(self.values, self.floor))
        for _ in range(2):
            start = fused_dot(self.right, weights * fused_dot(self.left.T, divide(start, largest(start))))
        return jnp.where(self.values[0] < -self.floor, self.right[:, 0], start)

    def null_part(self, v: Array) -> Array:
        """Project onto the null space. That is exact if its basis is orthogonal, as for a unit diagonal."""
        basis = self.right * self.is_null
        return fused_dot(basis, divide(fused_dot(basis.T, v), jnp.sum(basis * basis, axis=0)))


class KrylovSolver(NamedTuple):
    """The same methods with no matrix. It cannot show that one is regular, nor that it is singular."""

    matrix: Operator
    structure: Structure
    eps: float

    @property
    def is_regular(self) -> Array:
        return jnp.bool_(False)

    @property
    def is_singular(self) -> Array:
        return jnp.bool_(False)

    def solve(self, b: Array, atol: Any = 0) -> Solved:
        """Gain a quarter of the digits, or stop at a residual of ``atol``."""
        A, budget = self.matrix, step_budget(b.size)
        rtol = jnp.maximum(self.eps**0.25, divide(atol, norm(b)))
        if self.structure is Structure.SEMIDEFINITE:
            found = conjugate_gradients(A.times, b, rtol, budget, self.eps)
            return Solved(found.x, norm(found.residual) <= rtol * norm(b), found.steps)
        if self.structure is Structure.SYMMETRIC:
            least = minres(A.times, b, rtol, budget, self.eps**0.75)
            return Solved(least.x, abs(least.residual) <= rtol, least.steps)

        def checked(x: Array, products: Array) -> Solved:
            return Solved(finite_part(x), norm(A.times(x) - b) <= 2 * rtol * norm(b), products)

        def by_normal_equations(failed: Solved) -> Solved:
            x, steps = least_squares(A, b, 0, rtol**2, budget, self.eps)
            return checked(x, failed.products + 2 * steps)

        first = orthomin(A.times, b, rtol, budget)
        rest = bicgstab(A.times, first.residual, divide(rtol, jnp.sqrt(first.rr)), budget, self.eps)
        solved = checked(first.x + rest.x, first.steps + 2 * rest.steps)
        return when(~solved.is_solved, by_normal_equations, solved)

    def negatives(self, fraction: float = 0) -> Array:
        return jnp.int32(0)

    def has_clear_rank(self, eps: float) -> Array:
        return jnp.bool_(True)

    def least_curved(self, start: Array) -> Array:
        """Conjugate gradients are a Lanczos run, which ends at the first direction without positive curvature.

        They cannot converge while the start has a part along one, and an arbitrary start has about ``1/√n`` of each.
        """
        found = conjugate_gradients(self.matrix.times, start, _UNSEEN / start.size**0.5, _LANCZOS_STEPS, self.eps)
        return jnp.where(found.flat, found.direction, found.x)

    def null_part(self, v: Array) -> Array:
        return jnp.zeros_like(v)


Factor = Decomposition | KrylovSolver


def factor(matrix: Matrix, structure: Structure, eps: float) -> Factor:
    """``eps`` is the relative error of the entries."""
    if isinstance(matrix, Operator):
        return KrylovSolver(matrix, structure, eps)
    # LAPACK may never return from a matrix that is not finite.
    entries = finite_part(matrix.entries)
    if len(entries) == 1:
        one = jnp.ones_like(entries)
        return Decomposition(one, entries[0], one, FLAT * eps * abs(entries[0, 0]))
    if structure is Structure.SYMMETRIC:
        return _by_eigenvalues(entries, eps)
    if structure is Structure.SEMIDEFINITE:
        scale = or_one(diagonal_sizes(entries, eps))[:, None]
        found = _of_semidefinite(entries / scale / scale.T, eps)
        return found._replace(left=found.left / scale, right=found.right / scale)
    identity = jnp.eye(len(entries), dtype=entries.dtype)
    quick = _regular(identity, solve_by_lu(entries, identity))
    return when(~_is_reliable(quick, entries, eps), lambda _: _by_singular_values(entries, eps), quick)


def _of_semidefinite(entries: Array, eps: float) -> Decomposition:
    if len(entries) <= SMALL_SIZE:  # where a spectrum takes too little time to repay compiling a shortcut
        return _by_eigenvalues(entries, eps)
    root = inverse_cholesky(entries).T
    quick = _regular(root, root)
    return when(~_is_reliable(quick, entries, eps), lambda _: _by_eigenvalues(entries, eps), quick)


def _regular(left: Array, right: Array) -> Decomposition:
    return Decomposition(left, jnp.ones_like(left[0]), right, jnp.zeros((), left.dtype))


def _is_reliable(quick: Decomposition, entries: Array, eps: float) -> Array:
    """Accept LU or Cholesky only up to a condition number of ``1/√eps``, since a small pivot may be a zero."""
    inverse_rows = fused_dot(abs(quick.right), jnp.sum(abs(quick.left), axis=0))
    condition = largest(inverse_rows) * jnp.linalg.norm(entries, jnp.inf)
    return jnp.all(inverse_rows > 0) & (condition <= eps**-0.5)


def _by_eigenvalues(entries: Array, eps: float) -> Decomposition:
    values, vectors = jnp.linalg.eigh(entries)
    return Decomposition(vectors, values, vectors, FLAT * eps * largest(values))


def _by_singular_values(entries: Array, eps: float) -> Decomposition:
    left, values, right = jnp.linalg.svd(entries)
    return Decomposition(left, values, right.T, FLAT * eps * largest(values))
