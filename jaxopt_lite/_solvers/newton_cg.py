"""The truncated Newton method (Nocedal and Wright, section 7.1)."""

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Problem, Trial
from .._data.arrays import divide, inner, largest
from .._linalg.krylov import conjugate_gradients
from .descent import Advice, Descent

_MAX_PRODUCTS = 1000  # in one step


class NewtonCG(Descent):
    """Newton's method with Hessian-vector products only, for large problems. It takes no term.

    Each step linearises the gradient once, solves for the Newton direction by conjugate gradients, more
    accurately as the gradient falls, and searches along it. The first step follows the gradient.

    >>> result = jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), jnp.zeros(1000), solver=jl.NewtonCG())
    >>> print(result.converged, result.x[:2].round(3))
    True [1. 1.]
    """

    def _remember(self, point: Point, scale: Array) -> Array:
        return point.steepness

    def _advise(self, problem: Problem, memory: Array, old: Point, trial: Trial) -> Advice:
        point, steepest = trial.point, jnp.maximum(memory, trial.point.steepness)
        rtol = lax.stop_gradient(jnp.clip(jnp.sqrt(divide(point.steepness, steepest)), problem.eps**0.5, 0.25))
        budget = min(3 * point.x.size, _MAX_PRODUCTS)
        product, bound = problem.curvature_product(point), budget if problem.unrolled else None
        krylov = conjugate_gradients(product, -point.gradient, rtol, budget, problem.eps, bound)

        # Follow a direction without positive curvature downhill: as if its curvature were positive, but not
        # much further than the last step went.
        turn = krylov.direction
        length = divide(inner(krylov.residual, turn), jnp.abs(krylov.curvature) * inner(turn, turn))
        limit = divide(2 * trial.distance, largest(turn))
        length = jnp.where((length > 0) & (length < limit), length, limit)
        return Advice(steepest, krylov.x + jnp.where(krylov.flat, length, 0) * turn, evaluations=krylov.steps)
