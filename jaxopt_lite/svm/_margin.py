"""The dual's optimality condition on its free support vectors, for the derivative rule. It needs no n × n matrix."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._core.derivative import Implicit, Linearised, Optimality
from .._data.arrays import divide, largest, norm
from .._jax.module import frozen
from .._linalg.krylov import conjugate_gradients
from ._block import ridge
from ._dual import Dual

_FACTORED = 1000  # so many free variables are solved for directly, as the preconditioner for all


class OnMargin(Optimality):
    """Every free support vector is on its margin, and ``Σβ = 0``. The unknown is alpha, then the intercept."""

    dual: Dual
    free: Array
    capped: Array  # the variables that follow their upper bound
    witnesses: Array

    def _beta(self, x: Array) -> Array:
        return self.dual.signs * jnp.where(self.capped, self.dual.upper, jnp.where(self.free, x[:-1], 0))

    def _condition(self, x: Array) -> tuple[Array, Array]:
        dual, beta = self.dual, self._beta(x)
        return beta, dual.between(beta, self.witnesses, self.free | self.capped) + dual.signs * dual.linear

    def _lagrangian(self, x: Array) -> Array:
        dual, beta, support = self.dual, self._beta(x), self.free | self.capped
        return jnp.sum(beta * (dual.between(beta, support, support) / 2 + dual.signs * dual.linear + x[-1]))

    def linearised(self, x: Array, settings: Implicit) -> Linearised:
        free, some = self.free, jnp.any(self.free)

        def bordered(v: Array) -> Array:
            """``[K 1; 1ᵀ 0]`` on the free variables, and the identity on the others."""
            beta = jnp.where(free, v[:-1], 0)
            rows = jnp.where(free, self.dual.between(beta, free, free) + v[-1], v[:-1])
            return jnp.append(rows, jnp.where(some, jnp.sum(beta), v[-1]))

        def solve(tangent: tuple[Array, Array]) -> Array:
            beta, residual = tangent
            last = jnp.where(some, jnp.sum(beta), jnp.mean(residual, where=self.witnesses))
            b = -jnp.append(jnp.where(free, residual, -beta), last)
            inverse = functools.partial(_inverse, frozen(self.dual), free, settings)
            return jnp.append(self.dual.signs, 1) * lax.custom_linear_solve(bordered, b, inverse, symmetric=True)

        return Linearised(OnMargin._condition, solve, OnMargin._lagrangian)


def _inverse(dual: Dual, free: Array, settings: Implicit, _: Any, b: Array) -> Array:
    """Solve the bordered system. NaN unless the residual confirms it."""
    eps, diagonal = float(jnp.finfo(b.dtype).eps), dual.diagonal()
    # K + c·11ᵀ is singular only where the bordered matrix is.
    c = jnp.max(diagonal, where=free, initial=0)
    index = lax.top_k(free.astype(jnp.float32), min(_FACTORED, len(free)))[1]
    inside = free[index] & free[index, None]
    block = jnp.where(inside, dual.block(index) + c, 0) + jnp.diag(
        jnp.where(free[index], ridge(diagonal[index] * free[index] + c), 1)
    )
    factor = lax.linalg.cholesky(block, symmetrize_input=False), True

    def product(v: Array) -> Array:
        return jnp.where(free, dual.times(v, free) + c * jnp.sum(v), 0)

    def precondition(v: Array) -> Array:
        return divide(v, diagonal + c).at[index].set(cho_solve(factor, v[index]))

    def checked(rhs: Array) -> Array:
        rtol = eps ** (2 / 3) if settings.tol is None else settings.tol
        budget = (
            50 + 10 * jnp.maximum(jnp.sum(free) - len(index), 0) if settings.max_steps is None else settings.max_steps
        )
        x = conjugate_gradients(product, rhs, rtol, budget, eps, precondition=precondition).x
        return jnp.where(norm(product(x) - rhs) <= jnp.maximum(2 * rtol, eps ** (1 / 3)) * norm(rhs), x, jnp.nan)

    by_b, by_ones = lax.map(checked, jnp.where(free, jnp.stack([b[:-1], jnp.ones_like(diagonal)]), 0))
    shift = (jnp.sum(by_b) - b[-1]) / jnp.sum(by_ones)
    x = jnp.append(jnp.where(free, by_b - shift * by_ones, b[:-1]), shift + c * b[-1])
    return jnp.where(jnp.any(free) & (largest(b) != 0), x, b)
