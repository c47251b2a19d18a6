"""Linear solves whose answer is NaN unless it passes one test, and the symmetric ones. Derivatives rest on them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._data.arrays import divide, largest, norm, normalised, or_one
from .._jax.backend import one_at_a_time
from .._jax.control import when
from .equilibration import equilibrating_scale, scaled
from .krylov import conjugate_gradients
from .operators import LinearMap, columns
from .spectrum import Spectrum, diagonal_sizes

DEFAULT_TOL_POWER = 2 / 3  # of eps
MAX_ERROR = 0.05  # estimated, and relative to the solution
_BACKWARD_ERROR = 32  # in roundings: the residual of a stable method is below this·eps·‖A‖·‖x‖
_STEPS_PER_VARIABLE, _MAX_STEPS = 10, 100_000


class Answer(NamedTuple):
    x: Array
    scale: Array  # of each variable
    matrix_norm: Array  # in the scaled variables
    error: Array  # what rounding alone may have done to x, relative to x


def solve_budget(max_steps: Any, variables: int) -> Any:
    """The steps of an iterative solve. None picks them from the size."""
    return min(_STEPS_PER_VARIABLE * variables, _MAX_STEPS) if max_steps is None else max_steps


def differentiable_solve(matvec: LinearMap, b: Array, inverse: LinearMap, transposed_inverse: LinearMap) -> Array:
    """``inverse(b)``, which JAX can differentiate and transpose."""

    def keeping_zero(solve: LinearMap) -> Any:
        # Zero maps to zero even if the matrix is not finite, so that an unused output costs no NaN.
        return lambda _, v: jnp.where(largest(v) == 0, 0, solve(v))

    return lax.custom_linear_solve(matvec, b, keeping_zero(inverse), keeping_zero(transposed_inverse))


def solve_directly(matvec: LinearMap, b: Array, eps: float, noise: Any = 0) -> Array:
    """Form the matrix and factor it. ``noise`` is the rounding error in each entry of ``b``.

    A Cholesky factor costs a tenth of a spectrum, but cannot tell a small eigenvalue from zero. So its answer stands
    only if half of its digits are certain.
    """
    matrix = columns(matvec, b)
    answer = _by_cholesky(matrix, b, eps)
    answer = when(~(answer.error <= eps**0.5), lambda _: _by_spectrum(matrix, b, eps), answer)
    return confirmed(answer, matvec, b, eps, 0, noise)


def _by_cholesky(matrix: Array, b: Array, eps: float) -> Answer:
    sizes = diagonal_sizes(matrix, eps)
    scale = or_one(sizes)
    matrix = matrix / scale / scale[:, None] + jnp.diag(sizes == 0)  # a row of zeros is a variable that is fixed
    factor = one_at_a_time(lax.linalg.cholesky)(matrix)
    solve = one_at_a_time(lambda factor, v: cho_solve((factor, True), v))
    x, matrix_norm = solve(factor, b / scale), jnp.linalg.norm(matrix)
    # Rounding leaves a residual of about eps·‖A‖·x, and a second solve shows what error that is.
    error = eps * matrix_norm * jnp.linalg.norm(solve(factor, normalised(x)))
    return Answer(x / scale, scale, matrix_norm, error)


def _by_spectrum(matrix: Array, b: Array, eps: float) -> Answer:
    spectrum = Spectrum.of(matrix, eps)
    x, error = spectrum.solve(b)
    return Answer(x, spectrum.scale, largest(spectrum.values), error)


def solve_iteratively(
    matvec: LinearMap,
    b: Array,
    eps: float,
    rtol: Any,
    max_steps: Any,
    *,
    noise: Any = 0,
    may_scale: Any = True,
    precondition: LinearMap | None = None,
    matrix_norm: Any = 0,
) -> Array:
    """Solve by conjugate gradients, to the relative residual ``rtol``. None means ``eps^(2/3)``.

    With no preconditioner, the variables are scaled if their units differ. A preconditioner hides the matrix's norm
    from the iteration, so give a lower bound on that as ``matrix_norm``.
    """
    rtol = eps**DEFAULT_TOL_POWER if rtol is None else rtol
    scale = equilibrating_scale(matvec, b, may_scale) if precondition is None else jnp.ones_like(b)
    b_norm = norm(b / scale)
    reachable = jnp.maximum(rtol, divide(noise / largest(scale), b_norm))
    krylov = conjugate_gradients(scaled(matvec, scale), b / scale, reachable, max_steps, eps, precondition=precondition)
    matrix_norm = jnp.maximum(krylov.max_curvature, matrix_norm)
    error = divide(eps * matrix_norm * norm(krylov.x), b_norm)
    return confirmed(Answer(krylov.x / scale, scale, matrix_norm, error), matvec, b, eps, rtol, noise)


def confirmed(answer: Answer, matvec: LinearMap, b: Array, eps: float, rtol: Any, noise: Any) -> Array:
    """The residual must be what ``rtol`` and rounding would leave, and rounding must not have swamped the answer."""
    x, scale, b_norm = answer.x, answer.scale, norm(b / answer.scale)
    rounding = jnp.minimum(_BACKWARD_ERROR * eps * answer.matrix_norm * norm(x * scale), MAX_ERROR * b_norm)
    allowed = (2 * rtol * b_norm + rounding) * scale + noise
    return jnp.where(jnp.all(abs(matvec(x) - b) <= allowed) & (answer.error <= MAX_ERROR), x, jnp.nan)
