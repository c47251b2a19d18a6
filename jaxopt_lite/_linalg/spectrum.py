"""Dense symmetric matrices that may be singular or indefinite."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, fused_dot, largest, norm, or_one

FLAT = 8  # curvature below FLAT·eps times the largest is rounding error


def diagonal_sizes(matrix: Array, eps: float) -> Array:
    """The scale of each variable in a symmetric matrix: ``√|diagonal|``, which is 0 only where its row is."""
    # The derivative of a maximum is NaN if XLA computes the entries a second time, and rounds them differently.
    entries = jnp.abs(lax.stop_gradient(matrix))
    # Only an indefinite matrix has a diagonal entry below Mᵢⱼ²/Mⱼⱼ, whatever the units of its variables.
    least = jnp.max(entries * jnp.fmin(entries / jnp.diagonal(entries), 1), axis=1)
    squares = jnp.maximum(jnp.abs(jnp.diagonal(matrix)), eps * least)
    return jnp.where(squares > 0, jnp.sqrt(or_one(squares)), 0)


class Spectrum(NamedTuple):
    """The eigendecomposition of a symmetric matrix scaled to a unit diagonal, so that units do not matter."""

    scale: Array
    values: Array
    vectors: Array
    floor: Array  # eigenvalues smaller than this count as zero

    @staticmethod
    def of(matrix: Array, eps: float, scale: Array | None = None) -> "Spectrum":
        scale = or_one(diagonal_sizes(matrix, eps)) if scale is None else scale
        values, vectors = jnp.linalg.eigh(matrix / scale / scale[:, None])
        return Spectrum(scale, values, vectors, FLAT * eps * largest(values))

    def coordinates(self, b: Array) -> Array:
        return fused_dot(self.vectors.T, b / self.scale)

    def combine(self, coordinates: Array) -> Array:
        return fused_dot(self.vectors, coordinates) / self.scale

    def solve(self, b: Array) -> tuple[Array, Array]:
        """The least-squares solution of least scaled norm, and an estimate of its relative error."""
        kept = jnp.where(jnp.abs(self.values) > self.floor, self.values, 0)
        along = divide(self.coordinates(b), kept)
        return self.combine(along), divide(norm(along * divide(self.floor / FLAT, kept)), norm(along))
