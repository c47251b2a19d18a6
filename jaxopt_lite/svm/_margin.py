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

_FACTORED = 1000  # so many free variables are solved for directly, as the preconditioner for all
_CG_STEPS, _CG_STEPS_PER_VARIABLE = 50, 10  # the default budget, and more for each free variable beyond those


class OnMargin(Condition):
    """Every free support vector is on its margin, and each group has its sum.

    The unknowns are alpha, then the multipliers of those sums.
    """

    dual: "Dual"
    free: Array
    capped: Array  # the variables that follow their upper bound
    on_margin: Array  # those whose mean residual is their group's multiplier

    @property
    def _shares(self) -> Array:
        """Equal among each group's variables on the margin."""
        ones = self.on_margin.astype(self.dual.signs.dtype)
        return ones / self.dual.groups.spread(self.dual.groups.sum(ones))

    def _beta(self, unknowns: Array) -> Array:
        dual, groups = self.dual, self.dual.groups
        beta = dual.signs * jnp.where(self.capped, dual.upper, jnp.where(self.free, unknowns[: len(self.free)], 0))
        # A group with no free variable must still keep its sum. The two that limit its multiplier share any change.
        return beta + jnp.where(self.free, 0, self._shares * groups.spread(dual.totals - groups.sum(beta)))

    def _equations(self, unknowns: Array) -> tuple[Array, Array, Array]:
        dual, beta = self.dual, self._beta(unknowns)
        gradient = dual.between(beta, self.on_margin, self.on_margin | self.capped) + dual.signs * dual.linear
        return beta, gradient, dual.groups.sum(beta) - dual.totals

    def _lagrangian(self, unknowns: Array) -> Array:
        dual, beta, support = self.dual, self._beta(unknowns), self.on_margin | self.capped
        value = jnp.sum(beta * (dual.between(beta, support, support) / 2 + dual.signs * dual.linear))
        return value + jnp.sum(unknowns[len(beta) :] * (dual.groups.sum(beta) - dual.totals))

    def linearise(self, unknowns: Array, tol: Any, max_steps: Any) -> Linearisation:
        dual, groups, free = self.dual, self.dual.groups, self.free
        any_free = groups.any(free)

        def bordered(v: Array) -> Array:
            """``[K Mᵀ; M 0]`` on the free variables, where ``M`` sums each group, and the identity on the others."""
            variables, multipliers = jnp.split(v, [len(free)])
            beta = jnp.where(free, variables, 0)
            rows = jnp.where(free, dual.between(beta, free, free) + groups.spread(multipliers), variables)
            return jnp.append(rows, jnp.where(any_free, groups.sum(beta), multipliers))

        def solve(tangent: tuple[Array, Array, Array]) -> Array:
            beta, gradient, excess = tangent
            b = -jnp.append(jnp.where(free, gradient, -beta), jnp.where(any_free, excess, 0))
            inverse = functools.partial(_solve_bordered, frozen(dual), free, tol, max_steps)
            beta, multipliers = jnp.split(lax.custom_linear_solve(bordered, b, inverse, symmetric=True), [len(free)])
            if groups.count > 1:  # one group's free variables move the limits of a group that has none
                gradient += dual.between(jnp.where(free, beta, 0), self.on_margin & ~free, free)
            multipliers = jnp.where(any_free, multipliers, -groups.sum(self._shares * gradient))
            return jnp.append(dual.signs * beta, multipliers)

        return Linearisation(OnMargin._equations, solve, OnMargin._lagrangian)


def _solve_bordered(dual: "Dual", free: Array, tol: Any, max_steps: Any, _: Any, b: Array) -> Array:
    """By checked solves with ``K + c·MᵀM``, which is singular only where the bordered matrix is."""
    groups, diagonal, (rows, border) = dual.groups, dual.diagonal(), jnp.split(b, [len(free)])
    c, free_rows = jnp.max(diagonal, where=free, initial=0), dual.gram.in_tiles(dual.by_row(free))
    index = least(~free, min(_FACTORED, len(free)))
    members = groups.members[:, index]
    in_one_group = jnp.any(members[:, :, None] & members[:, None], axis=0)
    block = jnp.where(free[index] & free[index, None], dual.block(index) + c * in_one_group, 0)
    block += jnp.diag(jnp.where(free[index], ridge(diagonal[index] * free[index] + c, 2 * c), 1))
    factor = Cholesky.of(block)
    if max_steps is None:
        max_steps = _CG_STEPS + _CG_STEPS_PER_VARIABLE * jnp.maximum(jnp.sum(free) - len(index), 0)

    def product(v: Array) -> Array:
        return jnp.where(free, dual.times(v, free_rows) + c * groups.spread(groups.sum(v)), 0)

    def precondition(v: Array) -> Array:
        return divide(v, diagonal + c).at[index].set(factor.solve(v[index]))

    def solve(rhs: Array) -> Array:
        matrix = Operator.symmetric(product)
        return solve_semidefinite(matrix, rhs, dual.eps, tol, max_steps, precondition=precondition, matrix_norm=c)

    solutions = lax.map(solve, jnp.where(free, jnp.vstack([rows, groups.members.astype(rows.dtype)]), 0))
    by_rows, by_groups = solutions[0], solutions[1:]
    shifts = groups.multipliers(by_groups, groups.sum(by_rows) - border)
    variables = jnp.where(free, by_rows - jnp.sum(shifts[:, None] * by_groups, axis=0), rows)
    x = jnp.append(variables, jnp.where(groups.any(free), shifts + c * border, border))
    return jnp.where(jnp.any(free) & (largest(b) != 0), x, b)
