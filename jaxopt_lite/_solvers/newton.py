"""Newton's method in a trust region."""

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Problem
from .._data import checks
from .._data.arrays import dot, largest
from .._linalg.operators import columns
from .._linalg.spectrum import FLAT, diagonal_sizes
from .trust_region import Model, TrustRegion, rescaled


class Newton(TrustRegion):
    """Newton's method with the dense autodiff Hessian, in a scaled trust region. It takes no term.

    It is safe where the Hessian is indefinite or singular, leaves saddle points, and converges quadratically
    near a regular minimiser. A step costs n Hessian-vector products and O(n³) arithmetic.

    >>> result = jl.minimize(lambda x: x**4 - x**2, 0.0, solver=jl.Newton())
    >>> round(float(result.value), 4)
    -0.25
    """

    _caution = 0.01

    def _check(self, problem: Problem, x: Array) -> None:
        checks.room_for("Newton", (x.size, x.size), x.dtype, "Use NewtonCG or LBFGS.")

    def _model(self, problem: Problem, point: Point, least: Array) -> Model:
        hessian = columns(problem.curvature_product(point), point.x)
        scale = rescaled(diagonal_sizes(hessian, problem.eps), least, point)
        hessian, gradient = hessian / scale / scale[:, None], point.gradient / scale
        curvatures, vectors = jnp.linalg.eigh(lax.stop_gradient(hessian))
        floor = FLAT * problem.eps * largest(curvatures)
        return Model(
            scale,
            curvatures,
            vectors,
            dot(gradient, vectors),
            floor,
            (hessian, gradient) if problem.unrolled else None,
        )

    def _first_radius(self, model: Model, point: Point) -> Array:
        """Try the whole Newton step if there is one."""
        return jnp.where((model.curvatures[0] > model.floor), jnp.inf, super()._first_radius(model, point))
