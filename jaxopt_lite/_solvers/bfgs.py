"""The BFGS method (Nocedal and Wright, chapter 6)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem, Trial
from .._data import checks
from .._data.arrays import divide, dot, inner, or_one
from .descent import Advice, Descent, secant


class Memory(NamedTuple):
    inverse: Array  # of the Hessian
    fresh: Array  # whether it is still a guess that no step has informed


class BFGS(Descent):
    """A quasi-Newton method with a dense inverse Hessian and a strong Wolfe search. It takes no term.

    It converges superlinearly near a regular minimiser, and a step costs O(n²).

    >>> result = jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), jnp.zeros(2), solver=jl.BFGS())
    >>> print(result.x.round(3))
    [1. 1.]
    """

    def _check(self, problem: Problem, x: Array) -> None:
        checks.room_for("BFGS", (x.size, x.size), x.dtype, "Use LBFGS or NewtonCG.")

    def _remember(self, point: Point, scale: Array) -> Memory:
        return Memory(or_one(scale) * jnp.eye(point.x.size, dtype=point.x.dtype), jnp.bool_(True))

    def _advise(self, problem: Problem, memory: Memory, old: Point, trial: Trial) -> Advice:
        s, y, sy = secant(old, trial)
        gradient, rho = trial.point.gradient, divide(1, sy)
        hy = dot(memory.inverse, y)
        yhy = inner(y, hy)

        # Updates are quick to shrink an inverse that is too large, and slow to grow one that is too small. So
        # after the first fit, only scale it up (Al-Baali, 1998).
        fit = or_one(divide(sy, yhy))
        scale = jnp.where(memory.fresh, fit, jnp.maximum(fit, 1))
        half = (1 + scale * yhy * rho) / 2 * s - scale * hy
        inverse = scale * memory.inverse + jnp.outer(rho * s, half) + jnp.outer(half, rho * s)
        direction = -dot(inverse, gradient)

        # Rounding can cost the matrix its positive definiteness. Then begin again.
        sound = inner(gradient, direction) < 0
        guess = divide(trial.distance, trial.point.steepness)
        inverse = jnp.where(sound, inverse, self._remember(old, guess).inverse)
        fresh = ~sound | (memory.fresh & (sy == 0))
        return Advice(Memory(inverse, fresh), jnp.where(sound, direction, -guess * gradient))
