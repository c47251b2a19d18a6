"""Symmetric linear systems that may be singular or indefinite."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide, inner, largest
from .._jax.control import select, while_loop
from .operators import LinearMap
from .spectrum import FLAT


class Krylov(NamedTuple):
    """The state of conjugate gradients."""

    x: Array
    residual: Array
    squares: Array  # of the residual
    weight: Array  # the same in the preconditioner's norm
    direction: Array
    curvature: Array  # along the last direction tried, per unit length squared
    steepest: Array  # the largest curvature met
    flat: Array  # whether it stopped on a direction without positive curvature
    steps: Array


def conjugate_gradients(
    matvec: LinearMap,
    b: Array,
    rtol: Any,
    max_steps: Any,
    eps: float,
    bound: int | None = None,
    precondition: LinearMap | None = None,
) -> Krylov:
    """Solve until the residual is ``rtol·‖b‖``, or a direction has no positive curvature."""
    unit = largest(b)  # working in units of b keeps the squares from overflowing
    b = divide(b, unit)

    def measured(residual: Array) -> tuple[Array, Array, Array]:
        squares = inner(residual, residual)
        if precondition is None:
            return residual, squares, squares
        improved = precondition(residual)
        return improved, squares, inner(residual, improved)

    def going(state: Krylov) -> Array:
        return (state.squares > rtol**2 * squares) & ~state.flat & (state.steps < max_steps)

    def step(state: Krylov) -> Krylov:
        product = matvec(state.direction)
        energy = inner(state.direction, product)
        curvature = divide(energy, inner(state.direction, state.direction))
        steepest = jnp.maximum(state.steepest, curvature)
        flat = ~(curvature > FLAT * eps * steepest)
        length = divide(state.weight, jnp.where(flat, 0, energy))
        residual = state.residual - length * product
        improved, squares, weight = measured(residual)
        direction = select(flat, state.direction, improved + divide(weight, state.weight) * state.direction)
        x = state.x + length * state.direction
        return Krylov(x, residual, squares, weight, direction, curvature, steepest, flat, state.steps + 1)

    zero = jnp.zeros_like(unit)
    direction, squares, weight = measured(b)
    start = Krylov(jnp.zeros_like(b), b, squares, weight, direction, zero, zero, jnp.bool_(False), jnp.int32(0))
    end = while_loop(going, step, start, bound)
    return end._replace(x=end.x * unit, residual=end.residual * unit)
