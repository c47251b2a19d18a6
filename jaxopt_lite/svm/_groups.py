"""The groups of variables that each have a fixed sum: all of them, or those of each sign."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._core.term import Term
from .._data.arrays import reductions
from .._jax.module import Module
from ..terms import _knapsack


class Groups(Module):
    signs: Array  # ±1 for each variable
    count: int

    @property
    def members(self) -> Array:
        """A mask for each group."""
        return self.signs == jnp.array([[1], [-1]]) if self.count == 2 else jnp.ones((1, len(self.signs)), bool)

    def sum(self, v: Array) -> Array:
        return jnp.sum(jnp.where(self.members, v, 0), axis=1)

    def sums(self, *vectors: Array) -> Array:
        """Return the `sum` of each vector, in one pass."""
        masked = [jnp.where(member, v, 0) for v in vectors for member in self.members]
        return jnp.stack(reductions(masked, [])).reshape(-1, self.count)

    def any(self, mask: Array) -> Array:
        return jnp.any(mask & self.members, axis=1)

    def mean(self, v: Array, mask: Array) -> Array:
        return jnp.divide(*self.sums(jnp.where(mask, v, 0), mask.astype(v.dtype)))

    def broadcast(self, by_group: Array) -> Array:
        """Give each variable its group's entry. With one group, the result is a scalar."""
        return jnp.where(self.signs > 0, by_group[0], by_group[1]) if self.count == 2 else by_group[0]

    def multipliers(self, responses: Array, excess: Array) -> Array:
        """Solve the Schur complement system ``M·responsesᵀ·λ = excess``, where ``M`` sums each group.

        Subtracting ``λ @ responses`` then takes the excess off the sums. A group whose response is zero gets ``λ = 0``.
        """
        matrix = jax.vmap(self.sum, out_axes=1)(responses)
        matrix = jnp.where(jnp.eye(self.count, dtype=bool) & (matrix == 0), jnp.inf, matrix)
        if self.count == 1:
            return excess / matrix[0]
        (a, b), (c, d) = matrix
        second = (excess[1] - c / a * excess[0]) / (d - c / a * b)
        return jnp.stack([(excess[0] - b * second) / a, second])


class GroupSums(Term):
    """The set ``0 <= α <= upper`` in which the variables of each group sum to its total."""

    groups: Groups
    upper: Array
    totals: Any

    def value(self, x: Array) -> Array:
        return jnp.zeros((), x.dtype)  # only ever evaluated at a feasible point

    def prox(self, x: Array, step: ArrayLike) -> Array:
        def project(members: Array, total: Array) -> Array:
            return _knapsack.project(x, 0, jnp.where(members, self.upper, 0), 1, total)

        return jax.vmap(project)(self.groups.members, self.totals).sum(axis=0)

    def _into_domain(self, x: Array) -> Array:
        return self.prox(x, 0)
