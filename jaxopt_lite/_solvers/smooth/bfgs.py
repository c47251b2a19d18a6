"""The BFGS method (Nocedal and Wright, chapter 6)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._data import checks
from ..._data.arrays import divide, inner, or_one
from ..._jax.backend import dot
from ..._jax.control import select
from ..._problems.composite import Composite
from .line_search_solver import Direction, LineSearchSolver, Secant


class Memory(NamedTuple):
    h: Array  # the approximate inverse Hessian
    is_guess: Array  # whether h is still the first multiple of the identity


class BFGS(LineSearchSolver):
    """A quasi-Newton method with a dense inverse Hessian and a strong Wolfe search. It takes no term.

    It converges superlinearly near a regular minimiser, and a step costs O(n²).

    >>> result = jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), jnp.zeros(2), solver=jl.BFGS())
    >>> print(result.x.round(3))
    [1. 1.]
    """

    def _init_memory(self, problem: Composite, point: Point, step_size: Array) -> Memory:
        x = point.x
        checks.require_memory("BFGS", (x.size, x.size), x.dtype, "Use LBFGS or NewtonCG.")
        return Memory(or_one(step_size) * jnp.eye(x.size, dtype=x.dtype), jnp.bool_(True))

    def _direction(self, problem: Composite, memory: Memory, trial: Trial) -> Direction:
        s, y, sy = Secant.of(trial)
        gradient = trial.point.gradient
        rho = divide(1, sy)
        hy = dot(memory.h, y)
        yhy = inner(y, hy)

        # Self-scaling by sᵀy / yᵀHy. Updates are quick to shrink an H that is too large, and slow to grow one that is
        # too small. So after the first pair, H is only scaled up (Al-Baali, 1998).
        gamma = or_one(divide(sy, yhy))
        scale = jnp.where(memory.is_guess, gamma, jnp.maximum(gamma, 1))
        # The update (I − ρsyᵀ) H (I − ρysᵀ) + ρssᵀ is H + uvᵀ + vuᵀ.
        u = (1 + scale * yhy * rho) / 2 * s - scale * hy
        v = rho * s
        h = scale * memory.h + jnp.outer(u, v) + jnp.outer(v, u)
        # The direction comes from the old H, so that the new one is written once and not read.
        direction = -scale * dot(memory.h, gradient) - inner(v, gradient) * u - inner(u, gradient) * v

        # Restart from the gradient if rounding has cost H its positive definiteness.
        descends = inner(gradient, direction) < 0
        step_size = divide(trial.distance, trial.point.grad_norm)
        updated = Memory(h, memory.is_guess & (sy == 0))
        restarted = self._init_memory(problem, trial.point, step_size)
        return Direction(jnp.where(descends, direction, -step_size * gradient), select(descends, updated, restarted))
