"""The optimality condition of ``fun + term``, linearised.

A solution is a fixed point of ``x ↦ prox(x − s∇fun(x), s)``. With ``H`` the Hessian and ``P`` the Jacobian of
the prox, Newton steps and derivatives both solve systems in ``A = I − P + sPH``. ``P`` is symmetric (for a
polyhedral term it projects onto the active face), so ``A`` reduces to the symmetric ``M = P(I − P + sHP)``:

    A⁻¹ = (I − P) + P M⁺ P (I + (I − sH)(I − P))

With no term, ``P = I`` and ``s = 1``, so that ``A = M = H``.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import finite_part, largest, uniform_pattern
from .._jax.backend import dot
from .._jax.control import when
from .._linalg.checked import SampledError, differentiable_solve, solve_semidefinite
from .._linalg.factor import Structure, factor
from .._linalg.operators import Dense, LinearMap, Operator, columns

_PROJECTION_ROUNDINGS = 16  # the error that P may leave in a vector, in multiples of eps


@dataclasses.dataclass(frozen=True)
class Face:
    hessian: LinearMap
    prox_jacobian: LinearMap | None  # None if there is no term
    step: Any
    eps: float
    is_diagonal: bool = False  # whether P is known to be diagonal

    def tangent(self, v: Array) -> Array:
        """``P v``."""
        return v if self.prox_jacobian is None else self.prox_jacobian(v)

    def normal(self, v: Array) -> Array:
        """``(I − P) v``."""
        return v - self.tangent(v)

    def operator(self, v: Array) -> Array:
        """``A v``."""
        if self.prox_jacobian is None:
            return self.hessian(v)
        return self.normal(v) + self.tangent(self.step * self.hessian(v))

    def reduced(self, w: Array) -> Array:
        """``M w``."""
        if self.prox_jacobian is None:
            return self.hessian(w)
        tangent = self.tangent(w)
        return self.tangent(w - tangent + self.step * self.hessian(tangent))

    def completed(self, like: Array, is_stored: bool) -> LinearMap:
        """``M`` with unit curvature on the null space of ``P``, so that only directions along the face can be flat."""
        if self.prox_jacobian is None:
            return self.reduced
        off_face = self._onto_null_space(like, is_stored)
        return lambda w: self.reduced(w) + off_face(w)

    def rounding(self, like: Array) -> Array:
        """The error that ``I − P`` leaves in each row of ``M``, however small ``H`` is."""
        if self.prox_jacobian is None:
            return jnp.zeros_like(like)
        is_affected = self.normal(uniform_pattern(like, 0)) != 0
        return is_affected.astype(like.dtype) * _PROJECTION_ROUNDINGS * self.eps

    def split(self, b: Array) -> tuple[Any, Array]:
        """The ``n`` and ``c`` for which ``A⁻¹ b = n + P M⁺ P c``."""
        if self.prox_jacobian is None:
            return 0, b
        normal = self.normal(b)
        return normal, b + normal - self.step * self.hessian(normal)

    def solve(
        self, b: Array, *, direct: bool, tol: Any = None, max_steps: Any = None, error: SampledError | None = None
    ) -> Array:
        """``A⁻¹ b``, differentiable and transposable. NaN unless the residual confirms it.

        ``error`` measures the effect of rounding in ``M`` on a direct solve.
        """

        def solve_reduced(c: Array) -> Array:
            """``P M⁺ P c``."""
            noise = 0 if self.prox_jacobian is None else _PROJECTION_ROUNDINGS * self.eps * largest(finite_part(c))
            # Rounding error along the normal of a tied face could pass for a tiny curvature.
            product = self.completed(c, is_stored=True) if direct and not self.is_diagonal else self.reduced
            matrix = Dense(columns(product, c)) if direct else Operator.symmetric(product)
            # Where P ties variables, a small row of M may be one that is nearly normal to the face, in any units.
            may_scale = self._is_separable(c)
            w = solve_semidefinite(
                matrix,
                self.tangent(c),
                self.eps,
                tol,
                max_steps,
                noise=noise,
                may_scale=may_scale,
                sampled_error=error,
            )
            return self.tangent(w)

        def inverse(b: Array) -> Array:
            normal, c = self.split(b)
            return normal + solve_reduced(c)

        def transposed_inverse(c: Array) -> Array:
            tangent = solve_reduced(c)
            if self.prox_jacobian is None:
                return tangent
            return tangent + self.normal(c + tangent - self.step * self.hessian(tangent))

        return differentiable_solve(self.operator, b, inverse, transposed_inverse)

    def is_positive_definite(self, like: Array) -> Array:
        """Whether the curvature is positive in every direction along the face."""
        matrix = lax.stop_gradient(columns(self.completed(like, is_stored=True), like))
        solver = factor(Dense(matrix), Structure.SEMIDEFINITE, self.eps)
        return ~solver.is_singular & (solver.negatives() == 0)

    def _onto_null_space(self, like: Array, is_stored: bool) -> LinearMap:
        """The orthogonal projector onto the null space of ``P``. For a polyhedral term that is ``I − P``.

        A curved term gives ``P`` eigenvalues between 0 and 1, and needs its spectrum. With no stored matrix it gets
        zero, which will do since a Krylov method stays in the range of ``P``.
        """
        if self.is_diagonal:
            is_fixed = self.tangent(jnp.ones_like(like)) == 0
            return lambda w: is_fixed * w
        is_curved = largest(self.normal(self.tangent(uniform_pattern(like, 0)))) > _PROJECTION_ROUNDINGS * self.eps
        if not is_stored:
            return lambda w: ~is_curved * self.normal(w)

        def from_spectrum(complement: Array) -> Array:
            values, vectors = jnp.linalg.eigh(finite_part(complement))
            is_null = 1 - values < self.eps**0.5
            return dot(vectors * is_null, vectors.T)

        complement = lax.stop_gradient(columns(self.normal, like))  # I − P
        return Dense(when(is_curved, from_spectrum, complement)).times

    def _is_separable(self, like: Array) -> Any:
        """Whether ``P`` is diagonal, as it is for `Box` and `L1`."""
        if self.prox_jacobian is None or self.is_diagonal:
            return True
        probe = uniform_pattern(like, 0)
        diagonal = self.tangent(jnp.ones_like(like))
        return jnp.all(abs(self.tangent(probe) - diagonal * probe) <= _PROJECTION_ROUNDINGS * self.eps * abs(diagonal))
