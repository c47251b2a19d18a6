"""The dual's optimality condition on its free support vectors, for the derivative rule. It needs no n × n matrix."""

import functools
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._core.problem import Condition, Linearisation
from .._data.arrays import divide, largest
from .._jax.module import frozen
from .._linalg.checked import solve_iteratively
from ._block import ridge

if TYPE_CHECKING:
    from ._dual import Dual

_FACTORED = 1000  # so many free variables are solved for directly, as the preconditioner for all
_CG_STEPS, _CG_STEPS_PER_VARIABLE = 50, 10  # the default budget, and more for each free variable beyond those


class OnMargin(Condition):
    """Every free support vector is on its margin, and ``Σβ = 0``. The unknowns are alpha, then the intercept."""

    dual: "Dual"
    free: Array
    capped: Array  # the variables that follow their upper bound
    on_margin: Array  # those whose mean residual is the intercept

    def _beta(self, unknowns: Array) -> Array:
        alpha, _ = split_unknowns(unknowns)
        return self.dual.signs * jnp.where(self.capped, self.dual.upper, jnp.where(self.free, alpha, 0))

    def _beta_and_gradient(self, unknowns: Array) -> tuple[Array, Array]:
        dual, beta = self.dual, self._beta(unknowns)
        return beta, dual.between(beta, self.on_margin, self.free | self.capped) + dual.signs * dual.linear

    def _lagrangian(self, unknowns: Array) -> Array:
        dual, beta, support = self.dual, self._beta(unknowns), self.free | self.capped
        _, intercept = split_unknowns(unknowns)
        return jnp.sum(beta * (dual.between(beta, support, support) / 2 + dual.signs * dual.linear + intercept))

    def linearise(self, unknowns: Array, tol: Any, max_steps: Any) -> Linearisation:
        free, any_free = self.free, jnp.any(self.free)

        def bordered(v: Array) -> Array:
            """``[K 1; 1ᵀ 0]`` on the free variables, and the identity on the others."""
            variables, intercept = split_unknowns(v)
            beta = jnp.where(free, variables, 0)
            rows = jnp.where(free, self.dual.between(beta, free, free) + intercept, variables)
            return jnp.append(rows, jnp.where(any_free, jnp.sum(beta), intercept))

        def solve(tangent: tuple[Array, Array]) -> Array:
            beta, gradient = tangent
            border = jnp.where(any_free, jnp.sum(beta), jnp.mean(gradient, where=self.on_margin))
            b = -jnp.append(jnp.where(free, gradient, -beta), border)
            inverse = functools.partial(_solve_bordered, frozen(self.dual), free, tol, max_steps)
            return jnp.append(self.dual.signs, 1) * lax.custom_linear_solve(bordered, b, inverse, symmetric=True)

        return Linearisation(OnMargin._beta_and_gradient, solve, OnMargin._lagrangian)


def split_unknowns(unknowns: Array) -> tuple[Array, Array]:
    """An entry for each variable, and the one for the intercept."""
    return unknowns[:-1], unknowns[-1]


def _solve_bordered(dual: "Dual", free: Array, tol: Any, max_steps: Any, _: Any, b: Array) -> Array:
    """By two checked solves with ``K + c·11ᵀ``, which is singular only where the bordered matrix is."""
    diagonal, (rows, border) = dual.diagonal(), split_unknowns(b)
    c = jnp.max(diagonal, where=free, initial=0)
    _, index = lax.top_k(free.astype(jnp.float32), min(_FACTORED, len(free)))
    block = jnp.where(free[index] & free[index, None], dual.block(index) + c, 0)
    block += jnp.diag(jnp.where(free[index], ridge(diagonal[index] * free[index] + c), 1))
    factor = lax.linalg.cholesky(block, symmetrize_input=False), True
    if max_steps is None:
        max_steps = _CG_STEPS + _CG_STEPS_PER_VARIABLE * jnp.maximum(jnp.sum(free) - len(index), 0)

    def product(v: Array) -> Array:
        return jnp.where(free, dual.times(v, free) + c * jnp.sum(v), 0)

    def precondition(v: Array) -> Array:
        return divide(v, diagonal + c).at[index].set(cho_solve(factor, v[index]))

    def solve(rhs: Array) -> Array:
        return solve_iteratively(product, rhs, dual.eps, tol, max_steps, precondition=precondition, matrix_norm=c)

    by_rows, by_ones = lax.map(solve, jnp.where(free, jnp.stack([rows, jnp.ones_like(rows)]), 0))
    shift = (jnp.sum(by_rows) - border) / jnp.sum(by_ones)
    x = jnp.append(jnp.where(free, by_rows - shift * by_ones, rows), shift + c * border)
    return jnp.where(jnp.any(free) & (largest(b) != 0), x, b)
