"""The Levenberg–Marquardt method, in the trust-region form of Moré (1978)."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Problem
from .._data import checks
from .._data.arrays import dot, finite_part, norm
from .._jax.sharding import devices
from .._linalg.operators import columns
from .._linalg.spectrum import FLAT
from .descent import without_blocked
from .trust_region import Model, TrustRegion, rescaled


class LevenbergMarquardt(TrustRegion):
    """Gauss–Newton steps in a scaled trust region, for `least_squares`. It takes the same bounds as `LBFGS`.

    Steps come from the singular values of the Jacobian, so its condition number is never squared. The residual
    is never evaluated outside the box.

    >>> solver, term = jl.LevenbergMarquardt(), jl.terms.Box(upper=1)
    >>> print(jl.least_squares(lambda x: x - jnp.array([0.5, 2]), jnp.zeros(2), solver=solver, term=term).x.round(3))
    [0.5 1. ]
    """

    _takes = "box"
    _caution = 0.03

    def _check(self, problem: Problem, x: Array) -> None:
        if not problem.least_squares:
            raise ValueError("LevenbergMarquardt needs residuals. Use it with least_squares, or use Newton or LBFGS.")
        checks.room_for("LevenbergMarquardt", jacobian_shape(problem, x), x.dtype, "Use LBFGS or NewtonCG.")

    def _model(self, problem: Problem, point: Point, least: Array) -> Model:
        residual, product = problem.residual_product(point.x)
        jacobian = finite_part(columns(product, point.x))
        scale = rescaled(norm(jacobian, axis=0), least, point)
        free = without_blocked(problem, point.x, -point.gradient, jnp.ones_like(scale))
        jacobian *= free / scale
        exact = (dot(jacobian.T, jacobian) + jnp.diag(1 - free), dot(residual, jacobian)) if problem.unrolled else None
        jacobian, residual = _condensed(jacobian, residual, devices((problem, residual)))
        left, singular, right = jnp.linalg.svd(lax.stop_gradient(jacobian), full_matrices=False)
        # Rounding alone gives such singular values, and their vectors are arbitrary.
        singular = jnp.where(singular > FLAT * problem.eps * singular[0], singular, 0)
        slopes = singular * dot(residual, left)
        return Model(scale, singular**2, free[:, None] * right.T, slopes, jnp.zeros_like(point.value), exact)


def _condensed(jacobian: Array, residual: Array, shards: int) -> tuple[Array, Array]:
    """The same linear least-squares problem in few rows: each device factors its own, and only triangles move."""
    width = jacobian.shape[1] + 1
    if shards == 1 or len(residual) % shards or len(residual) <= shards * width:
        return jacobian, residual
    both = lax.stop_gradient(jnp.column_stack([jacobian, residual])).reshape(shards, -1, width)
    triangles = jnp.linalg.qr(both, mode="r").reshape(-1, width)
    return triangles[:, :-1], triangles[:, -1]


def jacobian_shape(problem: Problem, x: Array) -> tuple[int, int]:
    return jax.eval_shape(lambda: problem.residual(x)).size, x.size
