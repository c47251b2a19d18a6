"""Symmetric solves whose answer is NaN unless it passes one test. Derivatives rest on them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide, largest, norm
from .krylov import conjugate_gradients
from .operators import LinearMap, columns
from .spectrum import Spectrum

_DEFAULT_TOL_POWER = 2 / 3  # of eps
_MAX_ERROR = 0.05  # estimated, and relative to the solution
_BACKWARD_ERROR = 32  # in roundings: the residual of a stable method is below this·eps·‖A‖·‖x‖


class _Answer(NamedTuple):
    x: Array
    scale: Any  # of each variable
    matrix_norm: Array  # in the scaled variables
    error: Array  # what rounding alone may have done to x, relative to x


def solve_directly(matvec: LinearMap, b: Array, eps: float, noise: Any = 0) -> Array:
    """Form the matrix, and solve by its spectrum. ``noise`` is the rounding error in each entry of ``b``."""
    spectrum = Spectrum.of(columns(matvec, b), eps)
    x, error = spectrum.solve(b)
    return _confirmed(_Answer(x, spectrum.scale, largest(spectrum.values), error), matvec, b, eps, 0, noise)


def solve_iteratively(
    matvec: LinearMap,
    b: Array,
    eps: float,
    rtol: Any,
    max_steps: Any,
    *,
    noise: Any = 0,
    precondition: LinearMap | None = None,
    matrix_norm: Any = 0,
) -> Array:
    """Solve by conjugate gradients, to the relative residual ``rtol``. None means ``eps^(2/3)``.

    A preconditioner hides the matrix's norm from the iteration, so give a lower bound on it as ``matrix_norm``.
    """
    rtol = eps**_DEFAULT_TOL_POWER if rtol is None else rtol
    reachable = jnp.maximum(rtol, divide(noise, norm(b)))
    krylov = conjugate_gradients(matvec, b, reachable, max_steps, eps, precondition=precondition)
    matrix_norm = jnp.maximum(krylov.max_curvature, matrix_norm)
    error = divide(eps * matrix_norm * norm(krylov.x), norm(b))
    return _confirmed(_Answer(krylov.x, 1, matrix_norm, error), matvec, b, eps, rtol, noise)


def _confirmed(answer: _Answer, matvec: LinearMap, b: Array, eps: float, rtol: Any, noise: Any) -> Array:
    """The residual must be what ``rtol`` and rounding would leave, and rounding must not have swamped the answer."""
    x, scale, b_norm = answer.x, answer.scale, norm(b / answer.scale)
    rounding = jnp.minimum(_BACKWARD_ERROR * eps * answer.matrix_norm * norm(x * scale), _MAX_ERROR * b_norm)
    allowed = (2 * rtol * b_norm + rounding) * scale + noise
    return jnp.where(jnp.all(abs(matvec(x) - b) <= allowed) & (answer.error <= _MAX_ERROR), x, jnp.nan)
