"""Symmetric linear systems that may be singular or indefinite."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .arrays import divide, dot, inner, largest, norm, or_one, select
from .control import while_loop
from .problem import LinearMap

FLAT = 8  # curvature below FLAT·eps times the largest is rounding error


def diagonal_sizes(matrix: Array, eps: float) -> Array:
    """The scale of each variable in a symmetric matrix: ``√|diagonal|``, which is 0 only where its row is."""
    # The derivative of a maximum is NaN if XLA computes the entries a second time, and rounds them differently.
    squares = jnp.maximum(jnp.abs(jnp.diagonal(matrix)), eps * jnp.max(jnp.abs(lax.stop_gradient(matrix)), axis=0))
    return jnp.where(squares > 0, jnp.sqrt(or_one(squares)), 0)


class Spectrum(NamedTuple):
    """The eigendecomposition of a symmetric matrix scaled to a unit diagonal, so that units do not matter."""

    scale: Array
    values: Array
    vectors: Array
    floor: Array  # eigenvalues smaller than this count as zero

    @staticmethod
    def of(matrix: Array, eps: float) -> "Spectrum":
        scale = or_one(diagonal_sizes(matrix, eps))
        values, vectors = jnp.linalg.eigh(matrix / scale / scale[:, None])
        return Spectrum(scale, values, vectors, FLAT * eps * largest(values))

    def coordinates(self, b: Array) -> Array:
        return dot(b / self.scale, self.vectors)

    def combine(self, coordinates: Array) -> Array:
        return dot(self.vectors, coordinates) / self.scale

    def solve(self, b: Array) -> tuple[Array, Array]:
        """The least-squares solution of least scaled norm, and an estimate of its relative error."""
        kept = jnp.where(jnp.abs(self.values) > self.floor, self.values, 0)
        along = divide(self.coordinates(b), kept)
        return self.combine(along), divide(norm(along * divide(self.floor / FLAT, kept)), norm(along))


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
