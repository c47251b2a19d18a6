"""The least-squares problem of Anderson acceleration (Anderson, 1965; Walker and Ni, 2011)."""

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import finite_part, or_one
from .triangular import solve_by_lu

_RIDGE = 16  # times eps, on a Gram matrix with a unit diagonal


def mixing_coefficients(gram: Array, products: Array, eps: float) -> Array:
    """The ``γ`` that minimises ``‖f − ΔFᵀγ‖``, given ``ΔF ΔFᵀ`` and ``ΔF f``. The rows of ``ΔF`` may be dependent."""
    squares = lax.stop_gradient(jnp.diagonal(gram))
    scale = jnp.where(squares > 0, lax.rsqrt(or_one(squares)), 0)
    gram = gram * scale * scale[:, None] + _RIDGE * eps * jnp.eye(len(scale), dtype=scale.dtype)
    return finite_part(scale * solve_by_lu(gram, scale * products))
