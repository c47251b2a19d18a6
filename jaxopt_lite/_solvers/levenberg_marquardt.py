"""The Levenberg–Marquardt method, in the trust-region form of Moré (1978)."""

import jax.numpy as jnp
from jax import Array, lax

from .._core.minimization import LeastSquares
from .._core.problem import Point
from .._data import checks
from .._data.arrays import finite_part, norm
from .._jax.backend import dot
from .._jax.sharding import devices
from .._linalg.operators import columns
from .._linalg.spectrum import FLAT
from .bounds import zero_where_blocked
from .subproblem import QuadraticModel
from .trust_region import Region, TrustRegion, variable_scales


class LevenbergMarquardt(TrustRegion[LeastSquares]):
    """Gauss–Newton steps in a scaled trust region, for `least_squares`. It takes the same bounds as `LBFGS`.

    Steps come from the singular values of the Jacobian, so its condition number is never squared. The residual
    is never evaluated outside the box.

    >>> solver, term = jl.LevenbergMarquardt(), jl.terms.Box(upper=1)
    >>> print(jl.least_squares(lambda x: x - jnp.array([0.5, 2]), jnp.zeros(2), solver=solver, term=term).x.round(3))
    [0.5 1. ]
    """

    _terms = "bounds"
    _first_share = 0.03

    def _init(self, problem: LeastSquares, point: Point, warm: Region | None) -> Region:
        if not isinstance(problem, LeastSquares):
            raise ValueError("LevenbergMarquardt needs residuals. Use it with least_squares, or use Newton or LBFGS.")
        checks.room_for("LevenbergMarquardt", problem.jacobian_shape(point.x), point.x.dtype, "Use LBFGS or NewtonCG.")
        return super()._init(problem, point, warm)

    def _rank(self, problem: LeastSquares, x: Array) -> int:
        return min(problem.jacobian_shape(x))

    def _model(self, problem: LeastSquares, point: Point, least_scale: Array) -> QuadraticModel:
        residual, jacobian = _residual_and_jacobian(problem, point)
        scale, free = variable_scales(norm(jacobian, axis=0), least_scale, point), _free(problem, point)
        jacobian, residual = _condensed(jacobian * (free / scale), residual, devices((problem, residual)))
        left, singular, right = jnp.linalg.svd(lax.stop_gradient(jacobian), full_matrices=False)
        # Rounding alone gives such singular values, and their vectors are arbitrary.
        singular = jnp.where(singular > FLAT * problem.eps * jnp.max(singular), singular, 0)
        slopes = singular * dot(residual, left)
        return QuadraticModel(scale, singular**2, free[:, None] * right.T, slopes, jnp.zeros_like(point.value))

    def _equations(self, problem: LeastSquares, point: Point, scale: Array) -> tuple[Array, Array]:
        (residual, jacobian), free = _residual_and_jacobian(problem, point), _free(problem, point)
        jacobian *= free / scale
        return dot(jacobian.T, jacobian) + jnp.diag(1 - free), dot(residual, jacobian)


def _residual_and_jacobian(problem: LeastSquares, point: Point) -> tuple[Array, Array]:
    residual, product = problem.linearised_residual(point.x)
    return residual, finite_part(columns(product, point.x))


def _free(problem: LeastSquares, point: Point) -> Array:
    """1 for each variable that may move downhill, and 0 for each that a bound holds."""
    return zero_where_blocked(problem, point.x, -point.gradient, jnp.ones_like(point.x))


def _condensed(jacobian: Array, residual: Array, shards: int) -> tuple[Array, Array]:
    """The same linear least-squares problem in few rows: each device factors its own, and only triangles move."""
    width = jacobian.shape[1] + 1
    if shards == 1 or len(residual) % shards or len(residual) <= shards * width:
        return jacobian, residual
    both = lax.stop_gradient(jnp.column_stack([jacobian, residual])).reshape(shards, -1, width)
    triangles = jnp.linalg.qr(both, mode="r").reshape(-1, width)
    return triangles[:, :-1], triangles[:, -1]
