"""The dual's optimality condition on its free support vectors, for the derivative rule. It needs no n × n matrix."""

import functools
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Condition, Linearisation
from .._data.arrays import divide, largest
from .._jax.module import frozen
from .._linalg.checked import solve_semidefinite
from .._linalg.operators import Operator
from .._linalg.tiles import least
from .._linalg.triangular import Cholesky
from ._interior_point import ridge

if TYPE_CHECKING:
    from ._dual import Dual

_MAX_FACTORED = 1000  # the preconditioner is a Cholesky factor on up to this many free variables

# The default budget of conjugate gradients, and the extra for each free variable that is not factored.
_CG_STEPS = 50
_CG_STEPS_PER_VARIABLE = 10


class OnMargin(Condition):
    """The KKT equations: every free support vector is on its margin, and each group has its sum.

    The unknowns are alpha, then the multipliers of those sums.
    """

    dual: "Dual"
    free: Array
    at_upper: Array  # the variables that follow their upper bound
    on_margin: Array  # the variables whose mean residual is their group's multiplier

    @property
    def _mean_weights(self) -> Array:
        """Weights that average over each group's variables on the margin."""
        groups = self.dual.groups
        ones = self.on_margin.astype(self.dual.signs.dtype)
        return ones / groups.broadcast(groups.sum(ones))

    def _beta(self, unknowns: Array) -> Array:
        dual = self.dual
        alpha = jnp.where(self.at_upper, dual.upper, jnp.where(self.free, unknowns[: len(self.free)], 0))
        beta = dual.signs * alpha
        # A group with no free variable must still keep its sum. The two that bound its multiplier split any change.
        shortfall = dual.groups.broadcast(dual.totals - dual.groups.sum(beta))
        return beta + jnp.where(self.free, 0, self._mean_weights * shortfall)

    def _equations(self, unknowns: Array) -> tuple[Array, Array, Array]:
        dual = self.dual
        beta = self._beta(unknowns)
        support = self.on_margin | self.at_upper
        gradient = dual.differentiable_times(beta, self.on_margin, support) + dual.signs * dual.linear
        return beta, gradient, dual.groups.sum(beta) - dual.totals

    def _lagrangian(self, unknowns: Array) -> Array:
        dual = self.dual
        beta = self._beta(unknowns)
        support = self.on_margin | self.at_upper
        value = jnp.sum(beta * (dual.differentiable_times(beta, support, support) / 2 + dual.signs * dual.linear))
        multipliers = unknowns[len(beta) :]
        return value + jnp.sum(multipliers * (dual.groups.sum(beta) - dual.totals))

    def linearise(self, unknowns: Array, tol: Any, max_steps: Any) -> Linearisation:
        dual = self.dual
        groups = dual.groups
        free = self.free
        has_free = groups.any(free)

        def kkt_product(v: Array) -> Array:
            """Multiply by ``[K Mᵀ; M 0]`` on the free variables, where ``M`` sums each group, and by 1 elsewhere."""
            variables, multipliers = jnp.split(v, [len(free)])
            beta = jnp.where(free, variables, 0)
            stationarity = dual.differentiable_times(beta, free, free) + groups.broadcast(multipliers)
            top = jnp.where(free, stationarity, variables)
            return jnp.append(top, jnp.where(has_free, groups.sum(beta), multipliers))

        def solve(tangent: tuple[Array, Array, Array]) -> Array:
            beta, gradient, excess = tangent
            b = -jnp.append(jnp.where(free, gradient, -beta), jnp.where(has_free, excess, 0))
            solve_kkt = functools.partial(_solve_kkt, frozen(dual), free, tol, max_steps)
            solution = lax.custom_linear_solve(kkt_product, b, solve_kkt, symmetric=True)
            beta, multipliers = jnp.split(solution, [len(free)])
            if groups.count > 1:  # one group's free variables move the residuals of a group that has none
                gradient += dual.differentiable_times(jnp.where(free, beta, 0), self.on_margin & ~free, free)
            multipliers = jnp.where(has_free, multipliers, -groups.sum(self._mean_weights * gradient))
            return jnp.append(dual.signs * beta, multipliers)

        return Linearisation(OnMargin._equations, solve, OnMargin._lagrangian)


def _solve_kkt(dual: "Dual", free: Array, tol: Any, max_steps: Any, _: Any, b: Array) -> Array:
    """Solve ``[K Mᵀ; M 0]x = b`` by the Schur complement of ``K + c·MᵀM``, with checked conjugate gradients.

    That matrix is singular only if the whole one is, which is not true of ``K``.
    """
    groups = dual.groups
    diagonal = dual.diagonal()
    b_variables, b_sums = jnp.split(b, [len(free)])
    c = jnp.max(diagonal, where=free, initial=0)
    free_rows = dual.gram.in_tiles(dual.by_row(free))

    # Factor the matrix on the first free variables. If they are too few, the identity fills the block.
    index = least(~free, min(_MAX_FACTORED, len(free)))
    members = groups.members[:, index]
    in_same_group = jnp.any(members[:, :, None] & members[:, None], axis=0)
    block = jnp.where(free[index] & free[index, None], dual.block(index) + c * in_same_group, 0)
    block += jnp.diag(jnp.where(free[index], ridge(diagonal[index] * free[index] + c, 2 * c), 1))
    factor = Cholesky.of(block)
    if max_steps is None:
        max_steps = _CG_STEPS + _CG_STEPS_PER_VARIABLE * jnp.maximum(jnp.sum(free) - len(index), 0)

    def product(v: Array) -> Array:
        return jnp.where(free, dual.times(v, free_rows) + c * groups.broadcast(groups.sum(v)), 0)

    def precondition(v: Array) -> Array:
        return divide(v, diagonal + c).at[index].set(factor.solve(v[index]))

    def solve(rhs: Array) -> Array:
        matrix = Operator.symmetric(product)
        return solve_semidefinite(matrix, rhs, dual.eps, tol, max_steps, precondition=precondition, matrix_norm=c)

    right_sides = jnp.where(free, jnp.vstack([b_variables, groups.members.astype(b.dtype)]), 0)
    solutions = lax.map(solve, right_sides)
    unconstrained = solutions[0]
    responses = solutions[1:]
    multipliers = groups.multipliers(responses, groups.sum(unconstrained) - b_sums)
    variables = jnp.where(free, unconstrained - jnp.sum(multipliers[:, None] * responses, axis=0), b_variables)
    x = jnp.append(variables, jnp.where(groups.any(free), multipliers + c * b_sums, b_sums))
    return jnp.where(jnp.any(free) & (largest(b) != 0), x, b)
