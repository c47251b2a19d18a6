"""Square linear systems that need not be symmetric."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, norm, or_one
from .._jax.backend import dot, one_at_a_time
from .._jax.control import when
from .checked import DEFAULT_TOL_POWER, MAX_ERROR, Answer, confirmed
from .equilibration import equilibrating_scales
from .krylov import bicgstab, conjugate_gradients, orthomin
from .operators import LinearMap
from .small import SMALL_SIZE, gauss_jordan


def solve_by_lu(matrix: Array, columns: Array) -> Array:
    """``matrix⁻¹·columns``, unchecked."""
    if len(matrix) <= SMALL_SIZE:
        return gauss_jordan(matrix, columns)
    solve, fixed = one_at_a_time(jnp.linalg.solve), lax.stop_gradient(matrix)
    inverses = (lambda _, b: solve(fixed, b)), (lambda _, b: solve(fixed.T, b))
    return lax.custom_linear_solve(functools.partial(dot, matrix), columns, *inverses)


class Inverse(NamedTuple):
    """Of ``A = diag(rows)·matrix·diag(columns)``. It is the pseudoinverse if ``A`` is singular."""

    matrix: Array
    rows: Array
    columns: Array
    inverse: Array
    slack: Array  # the share of a right-hand side that may lie outside the range of a singular matrix

    @staticmethod
    def of(matrix: Array, eps: float) -> "Inverse":
        """An LU factor cannot tell a small singular value from zero, so it stands only if half the digits are sure."""
        rows = or_one(jnp.max(abs(matrix), axis=1))
        columns = or_one(jnp.max(abs(matrix) / rows[:, None], axis=0))
        matrix, identity = matrix / rows[:, None] / columns, jnp.eye(len(matrix), dtype=matrix.dtype)
        found = Inverse(matrix, rows, columns, solve_by_lu(matrix, identity), jnp.zeros((), matrix.dtype))
        if len(matrix) == 1:
            return found

        def by_svd(found: Inverse) -> Inverse:
            # LAPACK's SVD may never return from a matrix that is not finite.
            left, singular, right = jnp.linalg.svd(finite_part(matrix))
            is_kept = MAX_ERROR * singular > eps * jnp.max(singular)
            inverse = dot(right.T * divide(1, is_kept * singular), left.T)
            return found._replace(inverse=inverse, slack=jnp.where(jnp.all(is_kept), found.slack, eps**0.5))

        condition = jnp.linalg.norm(matrix, jnp.inf) * jnp.linalg.norm(found.inverse, jnp.inf)
        has_zero_pivot = ~jnp.all(jnp.any(found.inverse != 0, axis=1))
        return when(has_zero_pivot | ~(condition <= eps**-0.5), by_svd, found)

    @property
    def T(self) -> "Inverse":
        return Inverse(self.matrix.T, self.columns, self.rows, self.inverse.T, self.slack)

    def times(self, b: Array) -> Array:
        """``A⁻¹b``, unchecked."""
        return dot(self.inverse, b / self.rows) / self.columns

    def solve(self, b: Array, eps: float) -> Array:
        """``A⁻¹b``, or NaN if the residual does not confirm it."""
        matvec, b = functools.partial(dot, self.matrix), b / self.rows
        x = dot(self.inverse, b)
        x += dot(self.inverse, b - matvec(x))  # which makes the residual as small as a factor would leave it
        answer = Answer(x, jnp.ones_like(x), jnp.linalg.norm(self.matrix), jnp.zeros_like(self.slack))
        return confirmed(answer, matvec, b, eps, self.slack, 0) / self.columns

    def operator(self, eps: float) -> "Operator":
        """`solve`, and its transpose."""
        return Operator(*(functools.partial(each.solve, eps=eps) for each in (self, self.T)))


class Operator(NamedTuple):
    """A matrix that is known by its products."""

    times: LinearMap
    transposed_times: LinearMap

    @staticmethod
    def of(function: LinearMap, x: Array) -> "Operator":
        """The Jacobian."""
        _, product = jax.linearize(function, x)
        return Operator(product, lambda u: jax.linear_transpose(product, x)(u)[0])

    @property
    def T(self) -> "Operator":
        return Operator(self.transposed_times, self.times)

    def scaled(self, left: Array, right: Array) -> "Operator":
        """``diag(left)·A·diag(right)``."""
        return Operator(lambda v: left * self.times(right * v), lambda u: right * self.transposed_times(left * u))

    def least_squares(self, b: Array, damping: Any, rtol: Any, max_steps: Any, eps: float) -> tuple[Array, Array]:
        """The minimiser of ``‖Ax − b‖² + damping·‖x‖²``, and the steps that conjugate gradients took."""

        def normal(v: Array) -> Array:
            return self.transposed_times(self.times(v)) + damping * v

        krylov = conjugate_gradients(normal, self.transposed_times(b), rtol, max_steps, eps)
        return krylov.x, krylov.steps

    def solve(self, b: Array, eps: float, rtol: Any, max_steps: Any) -> Array:
        """``A⁻¹b`` to the relative residual ``rtol``, or NaN. None means ``eps^(2/3)``.

        BiCGStab finishes what Orthomin leaves. It can fail if the eigenvalues surround zero, and the normal equations
        then take over.
        """
        rtol = eps**DEFAULT_TOL_POWER if rtol is None else rtol
        first = orthomin(self.times, b, rtol, max_steps)
        rest = bicgstab(self.times, first.residual, divide(rtol, jnp.sqrt(first.rr)), max_steps - first.steps, eps)
        matrix_norm = jnp.maximum(first.matrix_norm, rest.matrix_norm)

        def checked(x: Array) -> Array:
            error = divide(eps * matrix_norm * norm(x), norm(b))
            return confirmed(Answer(x, jnp.ones_like(x), matrix_norm, error), self.times, b, eps, rtol, 0)

        def again(_: Array) -> Array:
            x, _ = self.least_squares(b, 0, jnp.maximum(rtol**2, eps), max_steps, eps)
            return checked(x)

        x = checked(first.x + rest.x)
        return when(jnp.isnan(x[0]), again, x)

    def inverse(self, eps: float, rtol: Any, max_steps: Any) -> "Operator":
        """`solve`, and its transpose."""
        settings = {"eps": eps, "rtol": rtol, "max_steps": max_steps}
        return Operator(*(functools.partial(each.solve, **settings) for each in (self, self.T)))

    def equilibrated_inverse(self, like: Array, eps: float, rtol: Any, max_steps: Any) -> "Operator":
        left, right = (1 / scale for scale in equilibrating_scales(*self, like))
        return self.scaled(left, right).inverse(eps, rtol, max_steps).scaled(right, left)
