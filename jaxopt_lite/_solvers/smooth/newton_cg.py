"""The truncated Newton method (Nocedal and Wright, section 7.1)."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Point, Trial
from ..._data.arrays import divide, inner, largest
from ..._jax.autodiff import with_derivative_of
from ..._linalg.krylov import Krylov, conjugate_gradients, step_budget
from ..._problems.composite import Composite
from .line_search_solver import Direction, LineSearchSolver

_MAX_FORCING = 0.25  # the relative residual of the Newton equations far from a solution


class NewtonCG(LineSearchSolver):
    """Newton's method with Hessian-vector products only, for large problems. It takes no term.

    Each step linearises the gradient once, solves for the Newton direction by conjugate gradients, more
    accurately as the gradient falls, and searches along it. The first step follows the gradient.

    >>> result = jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), jnp.zeros(1000), solver=jl.NewtonCG())
    >>> print(result.converged, result.x[:2].round(3))
    True [1. 1.]
    """

    def _init_memory(self, problem: Composite, point: Point, step_size: Array) -> Array:
        """The memory is the largest gradient norm so far."""
        return point.grad_norm

    def _direction(self, problem: Composite, memory: Array, trial: Trial) -> Direction:
        point = trial.point
        max_grad_norm = jnp.maximum(memory, point.grad_norm)
        forcing = jnp.clip(jnp.sqrt(divide(point.grad_norm, max_grad_norm)), problem.eps**0.5, _MAX_FORCING)
        reversible = functools.partial(_solve_newton_equations, reverse_mode=True)
        krylov = with_derivative_of(reversible, _solve_newton_equations, problem, point, lax.stop_gradient(forcing))

        # If CG stopped on a direction p of nonpositive curvature, add the step rᵀp / |pᵀHp| along it, but at most
        # twice the length of the last step.
        p = krylov.direction
        length = divide(inner(krylov.residual, p), jnp.abs(krylov.curvature) * inner(p, p))
        limit = divide(2 * trial.distance, largest(p))
        length = jnp.where((length > 0) & (length < limit), length, limit)
        direction = krylov.x + jnp.where(krylov.flat, length, 0) * p
        return Direction(direction, memory=max_grad_norm, evaluations=krylov.steps)


def _solve_newton_equations(problem: Composite, point: Point, rtol: Array, reverse_mode: bool = False) -> Krylov:
    budget = step_budget(point.x.size)
    hessian = problem.finite_hessian_product(point)
    return conjugate_gradients(hessian, -point.gradient, rtol, budget, problem.hessian_eps, reverse_mode=reverse_mode)
