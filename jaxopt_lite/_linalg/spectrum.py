"""Eigenvalues and singular values, for a stored matrix that may be singular or indefinite."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, fused_dot, largest, norm, or_one

# An eigenvalue below EPS_MARGIN·eps times the largest is rounding error. Other tests of rounding share this margin.
EPS_MARGIN = 8


def diagonal_scale(matrix: Array, eps: float) -> Array:
    """The scale of each variable in a symmetric matrix: ``√|diagonal|``, or what its row implies if that is zero."""
    # The derivative of a maximum is NaN if XLA computes the entries a second time, and rounds them differently.
    entries = jnp.abs(lax.stop_gradient(matrix))
    # Only an indefinite matrix has a diagonal entry below Mᵢⱼ²/Mⱼⱼ, however its variables are scaled.
    least_semidefinite = jnp.max(entries * jnp.fmin(entries / jnp.diagonal(entries), 1), axis=1)
    diagonal = jnp.abs(jnp.diagonal(matrix))
    squares = jnp.where(diagonal > eps * least_semidefinite, diagonal, least_semidefinite)
    return jnp.where(squares > 0, jnp.sqrt(or_one(squares)), 0)


class Spectrum(NamedTuple):
    """``A = left·diag(values)·rightᵀ``, in which values up to the floor count as zero."""

    left: Array
    values: Array
    right: Array
    floor: Array

    @staticmethod
    def of_symmetric(matrix: Array, eps: float) -> "Spectrum":
        """The eigenvalues, in ascending order. ``eps`` is the relative error of the entries."""
        values, vectors = (matrix[0], jnp.ones_like(matrix)) if len(matrix) == 1 else jnp.linalg.eigh(matrix)
        return Spectrum(vectors, values, vectors, EPS_MARGIN * eps * largest(values))

    @staticmethod
    def of(matrix: Array, eps: float) -> "Spectrum":
        """The singular values, in descending order."""
        left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
        return Spectrum(left, values, right.T, EPS_MARGIN * eps * largest(values))

    @property
    def T(self) -> "Spectrum":
        return self._replace(left=self.right, right=self.left)

    @property
    def is_null(self) -> Array:
        return abs(self.values) <= self.floor

    @property
    def nonzero_values(self) -> Array:
        return jnp.where(self.is_null, 0, self.values)

    def coordinates(self, b: Array) -> Array:
        """The coordinates of the least-squares solution of least norm, in the basis ``right``."""
        return divide(fused_dot(self.left.T, b), self.nonzero_values)

    def solve(self, b: Array) -> Array:
        return fused_dot(self.right, self.coordinates(b))

    def error(self, b: Array) -> Array:
        """Estimate the relative error that rounding in the matrix causes in that solution."""
        coordinates = self.coordinates(b)
        return divide(norm(coordinates * divide(self.floor / EPS_MARGIN, self.nonzero_values)), norm(coordinates))
