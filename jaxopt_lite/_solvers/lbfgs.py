"""Limited-memory BFGS in the compact form of Byrd, Nocedal and Schnabel (1994)."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Problem, Trial
from .._data import checks
from .._data.arrays import divide, dot, or_one, reductions
from .descent import Advice, Descent, free_gradient, secant, without_blocked

# How far the diagonal follows each pair. The full update takes a third more steps where variables are strongly coupled.
_LEARNING_RATE = 0.25


class Memory(NamedTuple):
    """A ring of pairs. A slot whose row and column of ``inverse`` are zero has no effect."""

    steps: Array  # S, a row each
    changes: Array  # Y, in the gradient
    inverse: Array  # of R, the triangle of SYᵀ in which s is no newer than y
    products: Array  # the diagonal of SYᵀ
    overlaps: Array  # S times the gradient
    base: Array  # the diagonal inverse Hessian that the pairs correct
    slot: Array  # the oldest, which is written next


class LBFGS(Descent):
    """Limited-memory BFGS with a strong Wolfe search. It takes any tree of `Box`, `NonNegative` and None.

    With bounds it steps in the variables that no bound holds, searches along the projected path, and never
    evaluates ``fun`` outside the box.

    Args:
        memory: How many past steps to keep. A step costs O(memory × n) time and space.

    >>> result = jl.minimize(lambda x: (x - 3) ** 2, 0.0, solver=jl.LBFGS(), term=jl.terms.Box(upper=1))
    >>> print(result.x)
    1.0
    """

    memory: int = 10

    _takes = "box"

    def __post_init__(self) -> None:
        checks.assign(self, memory=checks.count("memory", self.memory, 1))

    def _remember(self, point: Point, scale: Array) -> Memory:
        x = point.x
        m = min(self.memory, 2 * x.size)  # older pairs would be all but overwritten by newer ones
        ring, base = jnp.zeros((m, x.size), x.dtype), jnp.full_like(x, or_one(scale))
        return Memory(
            ring,
            ring,
            jnp.zeros((m, m), x.dtype),
            jnp.zeros(m, x.dtype),
            jnp.zeros(m, x.dtype),
            base,
            jnp.int32(0),
        )

    def _advise(self, problem: Problem, memory: Memory, old: Point, trial: Trial) -> Advice:
        s, y, sy = secant(old, trial)
        if problem.term is not None:  # only the curvature among the variables that moved is of use
            y = jnp.where(s == 0, 0, y)
        gradient = free_gradient(problem, trial.point)

        steps = lax.dynamic_update_index_in_dim(memory.steps, s, memory.slot, 0)
        changes = lax.dynamic_update_index_in_dim(memory.changes, y, memory.slot, 0)

        overlaps = _times(steps, gradient)
        along = overlaps - memory.overlaps if problem.term is None else _times(steps, y)  # S·y

        # Dropping the oldest pair drops a row and a column of R⁻¹, and the newest adds a column.
        here = jnp.arange(len(steps)) == memory.slot
        inverse = jnp.where(here | here[:, None], 0, memory.inverse)
        column = jnp.where(here, 1, -_times(inverse, along)) * divide(1, sy)
        inverse = jnp.where(here, column[:, None], inverse)
        products = jnp.where(here, sy, memory.products)
        base = _updated(memory.base, s, y, sy)

        # The two-loop recursion, with each loop as a triangular product.
        first = _times(inverse, overlaps)
        middle = base * (_combination(first, changes) - gradient)
        second = _times(inverse.T, products * first + _times(changes, middle))
        direction = without_blocked(problem, trial.point.x, -trial.point.gradient, middle - _combination(second, steps))
        slot = memory.slot + (sy > 0)
        slot = jnp.where(slot < len(steps), slot, 0)
        return Advice(Memory(steps, changes, inverse, products, overlaps, base, slot), direction)


def _updated(base: Array, s: Array, y: Array, sy: Array) -> Array:
    """Rescale the diagonal to fit the pair, then move it towards the diagonal of its BFGS update.

    Unlike a multiple of the identity, this learns the scale of each variable (Gilbert and Lemaréchal, 1989).
    """
    along_s, along_y = s / base * s, base * y * y
    total_s, total_y = reductions([along_s, along_y], [])
    shrink = (total_y * (1 - _LEARNING_RATE * along_s * divide(1, total_s)) + _LEARNING_RATE * along_y) * divide(1, sy)
    return base / jnp.where(shrink > 0, shrink, 1)


def _times(matrix: Array, vector: Array) -> Array:
    """A product. A small one is written so that XLA fuses it with its inputs."""
    return jnp.sum(matrix * vector, axis=1) if matrix.shape[1] <= 32 else dot(matrix, vector)


def _combination(weights: Array, rows: Array) -> Array:
    """``weights @ rows`` as one elementwise pass."""
    return functools.reduce(lax.add, (w * row for w, row in zip(jnp.unstack(weights), jnp.unstack(rows), strict=True)))
