"""The triangle of a QR factorisation, which holds all of a tall least-squares problem in a few rows."""

import jax.numpy as jnp
from jax import Array, lax


def triangle(matrix: Array, shards: int = 1) -> Array:
    """An ``R`` with ``RᵀR = matrixᵀ·matrix``. Each device factors its own rows, so that only triangles move."""
    (height, width), matrix = matrix.shape, lax.stop_gradient(matrix)
    if shards > 1 and height % shards == 0 and height > shards * width:
        matrix = jnp.linalg.qr(matrix.reshape(shards, -1, width), mode="r").reshape(-1, width)
    return jnp.linalg.qr(matrix, mode="r")
