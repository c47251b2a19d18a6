"""Square linear systems that need not be symmetric, unchecked."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._jax.backend import dot, one_at_a_time
from .krylov import conjugate_gradients
from .operators import Operator
from .small import SMALL_SIZE, gauss_jordan


def solve_by_lu(matrix: Array, columns: Array) -> Array:
    """``matrix⁻¹·columns``, unchecked."""
    if len(matrix) <= SMALL_SIZE:
        return gauss_jordan(matrix, columns)
    solve, fixed = one_at_a_time(jnp.linalg.solve), lax.stop_gradient(matrix)
    inverses = (lambda _, b: solve(fixed, b)), (lambda _, b: solve(fixed.T, b))
    return lax.custom_linear_solve(functools.partial(dot, matrix), columns, *inverses)


def least_squares(A: Operator, b: Array, damping: Any, rtol: Any, max_steps: Any, eps: float) -> tuple[Array, Array]:
    """The minimiser of ``‖Ax − b‖² + damping·‖x‖²``, and the steps that conjugate gradients took."""

    def normal(v: Array) -> Array:
        return A.transposed_times(A.times(v)) + damping * v

    krylov = conjugate_gradients(normal, A.transposed_times(b), rtol, max_steps, eps)
    return krylov.x, krylov.steps
