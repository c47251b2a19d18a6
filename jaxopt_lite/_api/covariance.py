"""The uncertainty of a solution."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.least_squares import LeastSquares
from .._core.objective import Objective
from .._core.result import Result, Status
from .._data import checks, pytrees
from .._data.arrays import divide, inner, norm, or_one
from .._data.layout import Layout
from .._jax.backend import dot
from .._jax.compilation import compiled
from .._jax.module import Module, PyTree
from .._jax.tracing import known_value
from .._linalg.operators import columns
from .._linalg.spectrum import FLAT


class Covariance(Module):
    """What `covariance` returns.

    Attributes:
        matrix: n × n, in the order of ``jax.flatten_util.ravel_pytree``, and zero on the rows that a term pins.
        standard_errors: The square roots of its diagonal, shaped like ``x``, and NaN where a term pins ``x``.
    """

    matrix: Array
    standard_errors: PyTree


def covariance(
    fun: Callable[..., Any], result: Result, args: tuple[Any, ...] = (), *, term: PyTree = None, loss: Any = None
) -> Covariance:
    """The inverse Hessian at a solution, on the variables that the term leaves free.

    For a negative log-likelihood this is the covariance of the estimate. After `least_squares`, pass the
    residual as ``fun``: the matrix is then ``s²(JᵀJ)⁻¹``, with ``s² = ‖residual‖² / (residuals − free variables)``.
    It is NaN if the solve did not converge, or if the matrix to invert is singular or indefinite. An eager call
    then warns, and says why.

    Args:
        fun: The function that was minimised, or the residual.
        result: What the solve returned.
        args: The same ``args``.
        term: The same term.
        loss: The same robust loss. ``s²`` is then Huber's estimate, from the slopes and curvatures of the loss.

    >>> fun = lambda mean: jnp.sum((jnp.array([1.0, 2.0, 3.0, 6.0]) - mean) ** 2) / 2
    >>> round(float(jl.covariance(fun, jl.minimize(fun, 0.0)).standard_errors), 3)
    0.5
    """
    if not isinstance(result, Result):
        raise TypeError(f"result must be what minimize or least_squares returned, but got {type(result).__name__}.")
    if jnp.ndim(result.status):
        raise ValueError("result holds a batch of solves. Call covariance under vmap too.")
    x, dtype, held = pytrees.variables(result.x)
    objective = Objective.checked(fun, args, dtype, result.aux is not None, False, loss, held)
    found = compiled(_covariance, objective.called_on(x), x, pytrees.settings(term, dtype), result.converged)
    if (matrix := known_value(found.matrix)) is not None and np.isnan(matrix).any():
        warnings.warn(f"The covariance is NaN. {_explain(result)}", RuntimeWarning, stacklevel=2)
    return found


def _explain(result: Result) -> str:
    if (status := Status(int(known_value(result.status)))) != Status.CONVERGED:
        return f"The solve ended {status.name}, so x is no solution and has no derivative. Make it converge first."
    return (
        "The Hessian on the free variables is singular, indefinite or too ill-conditioned for this precision, or a fit "
        "has no more residuals than variables. Remove redundant variables, add a penalty or use float64."
    )


def _covariance(objective: Objective, x: PyTree, term: PyTree, converged: Array) -> Covariance:
    layout = Layout.of(x)
    output, _ = jax.eval_shape(lambda: objective.output_and_aux(x))
    is_scalar = getattr(output, "shape", None) == ()
    problem = objective._replace(least_squares=not is_scalar or objective.loss is not None).problem(x, term)
    point = problem.evaluate(layout.ravel(x))
    checks.room_for(
        "covariance",
        (point.x.size,) * 2,
        layout.dtype,
        "Use Hessian-vector products for the entries you need.",
    )

    step, _ = problem.inverse_curvature(point)
    face = problem.face(point, step, problem.hessian_product(point.x))
    projector = columns(face.tangent, point.x)
    if isinstance(problem, LeastSquares):
        matrix = _from_jacobian(problem, point.x, projector, sum(Layout.of(output).sizes))
    else:
        matrix = columns(lambda v: face.solve(face.step * face.tangent(v), direct=True), point.x)
        converged &= face.is_positive_definite(point.x) & jnp.all(jnp.isfinite(matrix))
    pinned = jnp.diagonal(projector) <= FLAT * problem.eps
    # A factor of NaN, unlike a select, makes the derivatives NaN too.
    matrix = jnp.where(pinned | pinned[:, None], 0, (matrix + matrix.T) / 2) * jnp.where(converged, 1, jnp.nan)
    errors = jnp.sqrt(jnp.where(pinned, 1, jnp.diagonal(matrix)))
    return Covariance(matrix, layout.unravel(jnp.where(pinned, jnp.nan, errors)))


def _from_jacobian(problem: LeastSquares, x: Array, projector: Array, count: int) -> Array:
    """``s²(JᵀJ)⁻¹`` on the face, from a QR factorisation, which does not square the condition number."""
    residual, jacobian = problem.residual_and_jacobian(x)
    jacobian = jacobian if problem.term is None else dot(jacobian, projector)
    identity = jnp.eye(x.size, dtype=x.dtype)
    # Rows that hold the directions off the face make the factor regular, and the projector removes them again.
    stacked = jnp.concatenate([jacobian, jax.lax.stop_gradient(or_one(norm(jacobian))) * (identity - projector)])
    scale = or_one(norm(stacked, axis=0))
    factor = jnp.linalg.qr(stacked / scale).R
    root = dot(projector / scale, jax.scipy.linalg.solve_triangular(factor, identity))
    freedom = count - jnp.trace(projector)
    rounding = 2 * (FLAT + count**0.5) * problem.eps  # of a pivot, which is a sum over the residuals
    regular = (jnp.min(jnp.abs(jnp.diagonal(factor))) > rounding) & (jnp.round(freedom) >= 1)
    return dot(root, root.T) * _variance(problem, residual, count, freedom) * jnp.where(regular, 1, jnp.nan)


def _variance(problem: LeastSquares, residual: Array, count: int, freedom: Array) -> Array:
    """``s²``. With a loss it is the first of the estimates of Huber (1981, section 7.6)."""
    slopes, curvatures = problem.weights(residual)
    variance = divide(inner(slopes, slopes), freedom)
    if problem.loss is None:
        return variance
    _, at_zero = problem.weights(jnp.zeros_like(residual))  # which the zeros that pad a sharded residual have
    mean, mean_square = ((jnp.sum(curvatures**k) - (len(residual) - count) * at_zero[0] ** k) / count for k in (1, 2))
    correction = 1 + (1 - freedom / count) * (mean_square / mean**2 - 1)
    return jnp.where(mean > 0, variance * (correction / mean) ** 2, jnp.nan)
