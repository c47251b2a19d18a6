"""A factorisation of a set of independent unit vectors, which is updated in O(n²) when one joins or leaves."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import entry, inner, with_entry
from .._jax.backend import dot


class Decomposition(NamedTuple):
    """A vector, as ``Nᵀ·weights + Zᵀ·coordinates``. Each of those two has an entry for each slot."""

    weights: Array  # Goldfarb and Idnani's r. It is zero in the free slots
    coordinates: Array  # zero in the others
    remainder: Array  # their step direction, Zᵀ·coordinates. It is orthogonal to the set
    squared_norm: Array  # of the remainder


class Basis(NamedTuple):
    """For the set's vectors as the rows of ``N``: the dual basis ``(NNᵀ)⁻¹N``, and an orthonormal null basis ``Z``.

    Together they have ``n`` rows, the *slots*. A vector of the set has its dual in its slot. The free slots hold ``Z``.
    """

    matrix: Array
    is_free: Array

    @staticmethod
    def empty(like: Array) -> "Basis":
        return Basis(jnp.eye(like.size, dtype=like.dtype), jnp.ones(like.size, bool))

    def decompose(self, vector: Array) -> Decomposition:
        products = dot(self.matrix, vector)
        coordinates = jnp.where(self.is_free, products, 0)
        remainder = dot(coordinates, self.matrix)
        return Decomposition(products - coordinates, coordinates, remainder, inner(coordinates, coordinates))

    def least_norm_solution(self, products: Array) -> Array:
        """The shortest ``v`` with ``Nv = products``."""
        return dot(jnp.where(self.is_free, 0, products), self.matrix)

    def added(self, slot: Array, vector: Decomposition) -> "Basis":
        """Put a vector in a free slot. A Householder reflection of ``Z`` turns that slot's row to the remainder."""
        weights, coordinates, remainder, squared_norm = vector
        pivot = entry(coordinates, slot)
        signed_norm = jnp.copysign(jnp.sqrt(squared_norm), pivot)
        reflector = (remainder + signed_norm * entry(self.matrix, slot)) / (squared_norm + signed_norm * pivot)
        dual = remainder / squared_norm
        matrix = self.matrix - coordinates[:, None] * reflector - weights[:, None] * dual
        return Basis(with_entry(matrix, slot, dual), with_entry(self.is_free, slot, jnp.bool_(False)))

    def dropped(self, slot: Array) -> "Basis":
        """Remove the vector in a slot. Its dual is orthogonal to the other vectors, and so joins ``Z``."""
        dual = entry(self.matrix, slot)
        direction = dual * lax.rsqrt(inner(dual, dual))
        overlaps = jnp.where(self.is_free, 0, dot(self.matrix, direction))
        matrix = self.matrix - overlaps[:, None] * direction
        return Basis(with_entry(matrix, slot, direction), with_entry(self.is_free, slot, jnp.bool_(True)))
