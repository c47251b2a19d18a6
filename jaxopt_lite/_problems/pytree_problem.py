"""The base of the problems on a user's pytree."""

import jax.numpy as jnp
from jax import Array

from .._core.blocks import Blocks
from .._core.problem import Problem
from .._data.layout import Layout
from .._jax.module import PyTree, static
from .._jax.tracing import Traced


class PytreeProblem(Problem):
    """A problem whose vector is a ravelled pytree, on which a term may act."""

    term: Blocks | None
    layout: Layout = static()

    def aux(self, x: Array) -> PyTree:
        return None

    def solution(self, x: Array) -> PyTree:
        return self.layout.unravel(x)

    def feasible(self, x: Array) -> Array:
        return x if self.term is None else self.term._into_domain(x)

    def bounds(self, x: Array) -> tuple[Array, Array] | None:
        """The lower and the upper bounds, if the term is a box."""
        return None if self.term is None else self.term._bounds(x)

    def box(self, x: Array) -> tuple[Array, Array]:
        """`bounds`, or infinite ones if there is no term. This is for a solver that takes only boxes."""
        return self.bounds(x) or (jnp.full_like(x, -jnp.inf), jnp.full_like(x, jnp.inf))


def aux_of(function: Traced, x: Array) -> PyTree:
    """The function's second output. The function is not called if that output holds no array."""
    _, structure = function.outputs.children()
    if not structure.num_leaves:
        return structure.unflatten([])
    _, aux = function(x)
    return aux
