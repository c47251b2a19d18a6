"""Newton's method in a trust region."""

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Point
from ..._data import checks
from ..._jax.backend import dot
from ..._linalg.equilibration import dense_equilibrated, rough_scale, scaled
from ..._linalg.operators import columns
from ..._linalg.spectrum import Spectrum
from ..._problems.composite import Composite
from .subproblem import QuadraticModel
from .trust_region import TrustRegion, TrustRegionState, variable_scales


class Newton(TrustRegion[Composite]):
    """Newton's method with the dense autodiff Hessian, in a scaled trust region. It takes no term.

    The method is safe where the Hessian is indefinite or singular, leaves saddle points, and converges quadratically
    near a regular minimiser. A step costs n Hessian-vector products and O(n³) arithmetic.

    In `root` and `fixed_point` it uses the dense Jacobian, damps a step that fails, and takes bounds.

    >>> result = jl.minimize(lambda x: x**4 - x**2, 0.0, solver=jl.Newton())
    >>> round(float(result.value), 4)
    -0.25
    """

    _first_radius_fraction = 0.01

    def _init(self, problem: Composite, point: Point, warm: TrustRegionState | None) -> TrustRegionState:
        checks.require_memory("Newton", (point.x.size, point.x.size), point.x.dtype, "Use NewtonCG or LBFGS.")
        return super()._init(problem, point, warm)

    def _model(self, problem: Composite, point: Point, state: TrustRegionState) -> QuadraticModel:
        product = problem.finite_hessian_product(point)
        hessian, jacobi_scale = dense_equilibrated(product, rough_scale(point.gradient), problem.hessian_eps)
        scale = variable_scales(jacobi_scale, state.model.scale, point)
        rescaling = jacobi_scale / scale
        hessian = lax.stop_gradient(hessian * rescaling * rescaling[:, None])
        _, curvatures, vectors, floor = Spectrum.of_symmetric(hessian, problem.hessian_eps)
        slopes = dot(point.gradient / scale, vectors)
        return QuadraticModel(scale, curvatures, vectors, slopes, floor)

    def _equations(self, problem: Composite, point: Point, scale: Array) -> tuple[Array, Array]:
        hessian = columns(scaled(problem.finite_hessian_product(point), scale), point.x)
        return hessian, point.gradient / scale

    def _first_radius(self, model: QuadraticModel, point: Point) -> Array:
        """Try the full Newton step if the Hessian is positive definite."""
        is_definite = jnp.min(model.curvatures) > model.floor
        return jnp.where(is_definite, jnp.inf, super()._first_radius(model, point))
