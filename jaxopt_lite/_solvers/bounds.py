"""Masks for the variables at active bounds."""

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point
from .._problems.composite import Composite
from .._problems.pytree_problem import PytreeProblem


def zero_where_blocked(problem: PytreeProblem, x: Array, direction: Array, vector: Array) -> Array:
    """``vector``, with zeros where a bound keeps ``x`` from moving in the direction."""
    bounds = problem.bounds(x)
    if bounds is None:
        return vector
    lower, upper = bounds
    return jnp.where(jnp.where(direction < 0, x <= lower, x >= upper), 0, vector)


def projected_gradient(problem: Composite, point: Point) -> Array:
    return zero_where_blocked(problem, point.x, -point.gradient, point.gradient)
