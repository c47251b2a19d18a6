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
    is_guess: Array  # whether no step has informed it yet


class BFGS(LineSearchSolver):
    """A quasi-Newton method with a dense inverse Hessian and a strong Wolfe search. It takes no term.

    It converges superlinearly near a regular minimiser, and a step costs O(n²).

    >>> result = jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), jnp.zeros(2), solver=jl.BFGS())
    >>> print(result.x.round(3))
    [1. 1.]
    """

    def _init_memory(self, problem: Composite, point: Point, step_size: Array) -> Memory:
        n, dtype = point.x.size, point.x.dtype
        checks.room_for("BFGS", (n, n), dtype, "Use LBFGS or NewtonCG.")
        return Memory(or_one(step_size) * jnp.eye(n, dtype=dtype), jnp.bool_(True))

    def _direction(self, problem: Composite, memory: Memory, trial: Trial) -> Direction:
        s, y, sy = Secant.of(trial)
        gradient, rho = trial.point.gradient, divide(1, sy)
        hy = dot(memory.h, y)
        yhy = inner(y, hy)

        # Updates are quick to shrink an inverse that is too large, and slow to grow one that is too small. So
        # after the first fit, only scale it up (Al-Baali, 1998).
        fit = or_one(divide(sy, yhy))
        scale = jnp.where(memory.is_guess, fit, jnp.maximum(fit, 1))
        # The update (I − ρsyᵀ) H (I − ρysᵀ) + ρssᵀ is H + uvᵀ + vuᵀ.
        u, v = (1 + scale * yhy * rho) / 2 * s - scale * hy, rho * s
        # The direction comes from the old H, so that the new one is written once and not read.
        direction = -scale * dot(memory.h, gradient) - inner(v, gradient) * u - inner(u, gradient) * v

        # Rounding can cost the matrix its positive definiteness. Then begin again.
        descends = inner(gradient, direction) < 0
        guess = divide(trial.distance, trial.point.grad_norm)
        following = Memory(scale * memory.h + jnp.outer(u, v) + jnp.outer(v, u), memory.is_guess & (sy == 0))
        following = select(descends, following, self._init_memory(problem, trial.point, guess))
        return Direction(jnp.where(descends, direction, -guess * gradient), following)
