"""The uncertainty of a solution."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.problem import Point
from .._core.result import Result, Status
from .._data import checks, pytrees
from .._data.arrays import divide, finite_part, inner, norm, or_one
from .._data.layout import Layout
from .._jax.backend import dot
from .._jax.compilation import compiled
from .._jax.module import Module, PyTree, frozen, updated
from .._jax.tracing import known_value
from .._linalg.operators import LinearMap, columns
from .._linalg.spectrum import EPS_MARGIN, diagonal_scale
from .._problems.composite import Minimization
from .._problems.constrained import Constrained
from .._problems.face import Face
from .._problems.least_squares import LeastSquares
from .._problems.objective import Objective
from . import constrained, users_code

_ROUNDINGS = 64  # two evaluations of a gradient may differ by this multiple of eps times its terms


class Covariance(Module):
    """The result of `covariance`.

    Attributes:
        matrix: n × n, in the order of ``jax.flatten_util.ravel_pytree``, and zero on the rows that are pinned.
        standard_errors: The square roots of its diagonal, shaped like ``x``, and NaN where ``x`` is pinned.
    """

    matrix: Array
    standard_errors: PyTree


def covariance(
    fun: Callable[..., Any],
    result: Result,
    args: tuple[Any, ...] = (),
    *,
    term: PyTree = None,
    loss: Any = None,
    constraints: PyTree = None,
) -> Covariance:
    """The inverse Hessian at a solution, in the directions that the term and the constraints leave free.

    For a negative log-likelihood this is the covariance of the estimate. After `least_squares`, pass the
    residual as ``fun``: the matrix is then ``s²(JᵀJ)⁻¹``, with ``s² = ‖residual‖² / (residuals − free variables)``.
    It is NaN if the solve did not converge, or if the matrix to invert is singular or indefinite. An eager call
    then warns, and says why. A result that does not solve the problem given here is refused, or is NaN if traced.

    Args:
        fun: The function that was minimised, or the residual.
        result: What the solve returned.
        args: The same ``args``.
        term: The same term.
        loss: The same robust loss. ``s²`` is then Huber's estimate, from the slopes and curvatures of the loss.
        constraints: The same constraints. The Hessian is then the Lagrangian's, along the active rows.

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
    constraints = constrained.checked(constraints, args, x, dtype, held)
    if (result.multipliers is None) == bool(jax.tree.leaves(constraints)):
        raise ValueError(
            f"result comes from a solve {'without' if result.multipliers is None else 'with'} constraints. "
            "Pass covariance the same constraints= that the solve had."
        )
    term = pytrees.settings(term, dtype)
    result = updated(result, x=x, aux=None, history=None)
    key = users_code.key(x, term, None, None)
    found, is_refuted = compiled(_covariance, objective.traced_for(x), result, term, constraints, key=key)
    if known_value(is_refuted):
        raise ValueError(
            "result.x does not solve this problem, so something differs from the solve that found it. Pass covariance "
            "the same term=, loss=, constraints= and args."
        )
    matrix = known_value(found.matrix)
    if matrix is not None and np.isnan(matrix).any():
        warnings.warn(f"The covariance is NaN. {_explain(result)}", RuntimeWarning, stacklevel=2)
    return found


def _explain(result: Result) -> str:
    status = Status(int(known_value(result.status)))
    if status != Status.CONVERGED:
        return f"The solve ended {status.name}, so x is no solution and has no derivative. Make it converge first."
    return (
        "The Hessian on the free variables is singular, indefinite or too ill-conditioned for this precision, or a fit "
        "has no more residuals than variables. Remove redundant variables, add a penalty or use float64."
    )


class _LocalModel(NamedTuple):
    """The derivatives of a problem at its solution."""

    point: Point  # with the gradient of the Lagrangian
    hessian: LinearMap  # of the Lagrangian
    scale: Array  # the curvature is about 1 in each of the variables x/scale
    active_jacobian: Array | None  # of the constraints in those variables, with zeros for the inactive rows

    @staticmethod
    def unconstrained(problem: Minimization, x: Array, residual_jacobian: Array | None) -> "_LocalModel":
        point = problem.evaluate(x)
        hessian = problem.hessian_product(x)
        if residual_jacobian is None:
            matrix = columns(hessian, x)
            hessian = functools.partial(dot, matrix)
            root_curvatures = diagonal_scale(matrix, problem.hessian_eps)
        else:
            root_curvatures = norm(residual_jacobian, axis=0)
        scale = lax.stop_gradient(1 / problem.shared_scale(root_curvatures, x, point.gradient))
        return _LocalModel(point, hessian, scale, None)

    @staticmethod
    def with_constraints(problem: Constrained, x: Array, multipliers: PyTree) -> "_LocalModel":
        y = Layout.of(multipliers).ravel(multipliers).astype(x.dtype)
        if y.size != problem.lower.size:
            raise ValueError(
                f"constraints have {problem.lower.size} rows, but result has {y.size} multipliers. "
                "Pass the same constraints as to the solve."
            )
        point = problem.evaluate(jnp.concatenate([x, y]))
        hessian, jacobian = problem.hessian_and_jacobian(point.x)

        fixed_problem, fixed_point, blocks = frozen((problem, point, (hessian, jacobian)))
        kkt_matrix = fixed_problem.kkt_matrix_from_blocks(fixed_point.x, *blocks)
        scale = fixed_problem.equilibration(kkt_matrix, fixed_point, (y != 0) | problem.is_equation)
        x_scale, y_scale = problem.split(scale)
        # An interior point leaves a small multiplier on an inactive row, and a small slack on an active one.
        slacks = abs(point.rows - problem.bounds_by_sign(y))
        is_active = problem.is_equation | (abs(y) / y_scale > y_scale * slacks)
        active_jacobian = (is_active * y_scale)[:, None] * jacobian * x_scale
        primal_point = Point.of(x, point.value, point.primal_gradient)
        return _LocalModel(primal_point, functools.partial(dot, hessian), x_scale, active_jacobian)

    def is_stationary(self, problem: Minimization, result: Result, step: Any) -> Array:
        """Whether the point is as stationary as the result says. A multiple of the function that was solved will do."""
        x, value, gradient, *_ = self.point
        mapping = gradient if problem.term is None else problem.term._gradient_mapping(x, gradient, step)
        terms = (jnp.sum(abs(x) / self.scale) + jnp.sqrt(abs(value))) / self.scale
        multiple = jnp.fmax(divide(abs(value), abs(result.value)), 1)
        tolerance = 2 * multiple * result.optimality + _ROUNDINGS * problem.eps * terms
        return ~jnp.any(abs(mapping) > tolerance)


def _covariance(objective: Objective, result: Result, term: PyTree, constraints: PyTree) -> tuple[Covariance, Array]:
    """Return the covariance, and whether a converged result fails the stationarity test."""
    layout = Layout.of(result.x)
    x = layout.ravel(result.x)
    output, _ = jax.eval_shape(lambda: objective.output_and_aux(result.x))
    is_residual = getattr(output, "shape", None) != () or objective.loss is not None
    problem = objective._replace(least_squares=is_residual).problem(result.x, term)
    checks.require_memory(
        "covariance", (x.size, x.size), x.dtype, "Use Hessian-vector products for the entries you need."
    )

    jacobian = None
    if isinstance(problem, LeastSquares):
        residual, jacobian = problem.residual_and_jacobian(x)
    if result.multipliers is None:
        model = _LocalModel.unconstrained(problem, x, jacobian)
    else:
        program = constrained.with_constraints(problem, constraints, x)
        model = _LocalModel.with_constraints(program, x, result.multipliers)

    step, _ = problem.inverse_curvature(model.point)
    face = problem.face(model.point, step, model.hessian)
    projector = _onto_tangent_space(problem, face, model)
    if isinstance(problem, LeastSquares) and jacobian is not None:
        matrix = _from_jacobian(problem, residual, jacobian, model.scale, projector, sum(Layout.of(output).sizes))
    else:
        matrix = _from_hessian(face, model, projector)

    is_solution = model.is_stationary(problem, result, step if result.multipliers is None else jnp.ones_like(step))
    pinned = jnp.diagonal(projector) <= problem.eps**0.75
    matrix = jnp.where(pinned | pinned[:, None], 0, (matrix + matrix.T) / 2)
    # A factor of NaN, unlike a select, makes the derivatives NaN too.
    matrix *= jnp.where(result.converged & is_solution & jnp.all(jnp.isfinite(matrix)), 1, jnp.nan)
    errors = jnp.sqrt(jnp.where(pinned, 1, jnp.diagonal(matrix)))
    return Covariance(matrix, layout.unravel(jnp.where(pinned, jnp.nan, errors))), result.converged & ~is_solution


def _onto_tangent_space(problem: Minimization, face: Face, model: _LocalModel) -> Array:
    """The orthogonal projector, in the scaled variables, onto the tangent space of the face and the active rows."""
    prox_jacobian = columns(face.tangent, model.scale)
    if problem.term is None or all(term._is_entrywise for term in problem.term.terms):
        projector = jnp.diag(jnp.diagonal(prox_jacobian) > 0).astype(prox_jacobian.dtype)
    else:
        projector = _onto_row_space(prox_jacobian)
    if model.active_jacobian is None:
        return projector
    return projector - _onto_row_space(dot(model.active_jacobian, prox_jacobian))


def _onto_row_space(matrix: Array) -> Array:
    """The orthogonal projector. Bordering the matrix with 1 makes the rank cutoff of ``pinv`` absolute."""
    bordered = jax.scipy.linalg.block_diag(finite_part(matrix), jnp.ones((), matrix.dtype))
    return dot(jnp.linalg.pinv(bordered), bordered)[:-1, :-1]


def _from_hessian(face: Face, model: _LocalModel, projector: Array) -> Array:
    """``s·P·M⁺·P``, as `Face` names them, with ``M`` on the tangent space. NaN unless it is definite there."""
    scale = model.scale
    is_unconstrained = face.prox_jacobian is None and model.active_jacobian is None
    tangent = None if is_unconstrained else functools.partial(dot, projector)
    reduced = Face(lambda u: scale * face.reduced(scale * u) / face.step, tangent, 1, face.eps)

    def column(v: Array) -> Array:
        b = reduced.tangent(scale * face.tangent(v))
        return face.tangent(scale * reduced.solve(b, direct=True))

    return columns(column, scale) * jnp.where(reduced.is_positive_definite(scale), 1, jnp.nan)


def _from_jacobian(
    problem: LeastSquares, residual: Array, jacobian: Array, scale: Array, projector: Array, count: int
) -> Array:
    """``s²(JᵀJ)⁻¹`` on the tangent space, from a QR factorisation, which does not square the condition number.

    ``count`` is the number of residuals, without the zeros that pad a sharded residual.
    """
    jacobian = dot(jacobian * scale, projector)
    identity = jnp.eye(len(projector), dtype=projector.dtype)
    # Extra rows for the normal space make the factor regular, and the projector removes them again.
    normal_rows = lax.stop_gradient(or_one(norm(jacobian))) * (identity - projector)
    stacked = jnp.concatenate([jacobian, normal_rows])
    column_norms = or_one(norm(stacked, axis=0))
    R = jnp.linalg.qr(stacked / column_norms).R
    root = scale[:, None] * dot(projector / column_norms, jax.scipy.linalg.solve_triangular(R, identity))

    degrees_of_freedom = count - jnp.trace(projector)
    rounding = 2 * (EPS_MARGIN + count**0.5) * problem.eps  # of a pivot, which is a sum over the residuals
    is_regular = (jnp.min(jnp.abs(jnp.diagonal(R))) > rounding) & (jnp.round(degrees_of_freedom) >= 1)
    variance = _variance(problem, residual, count, degrees_of_freedom)
    return dot(root, root.T) * variance * jnp.where(is_regular, 1, jnp.nan)


def _variance(problem: LeastSquares, residual: Array, count: int, degrees_of_freedom: Array) -> Array:
    """``s²``. With a loss it is the first of the estimates of Huber (1981, section 7.6)."""
    slopes, curvatures = problem.weights(residual)
    variance = divide(inner(slopes, slopes), degrees_of_freedom)
    if problem.loss is None:
        return variance
    _, curvatures_at_zero = problem.weights(jnp.zeros_like(residual))
    padding = len(residual) - count

    def moment(k: int) -> Array:
        return (jnp.sum(curvatures**k) - padding * curvatures_at_zero[0] ** k) / count

    mean = moment(1)
    correction = 1 + (1 - degrees_of_freedom / count) * (moment(2) / mean**2 - 1)
    return jnp.where(mean > 0, variance * (correction / mean) ** 2, jnp.nan)
