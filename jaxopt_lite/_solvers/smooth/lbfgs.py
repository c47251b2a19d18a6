"""Limited-memory BFGS in the compact form of Byrd, Nocedal and Schnabel (1994)."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Point, Trial
from ..._data import checks
from ..._data.arrays import divide, or_one, reductions
from ..._jax.backend import dot
from ..._problems.composite import Composite
from ..bounds import projected_gradient, zero_where_blocked
from .line_search_solver import Direction, LineSearchSolver, Secant

# How far the diagonal follows each pair. The full update takes a third more steps where variables are strongly coupled.
_DIAGONAL_RATE = 0.25


class Memory(NamedTuple):
    """A ring of secant pairs. A slot whose row and column of ``r_inverse`` are zero has no effect."""

    s: Array  # S, a step in each row
    y: Array  # Y, the changes in the gradient
    r_inverse: Array  # R is the triangle of SYᵀ in which s is no newer than y
    sy: Array  # the diagonal of SYᵀ
    sg: Array  # S times the gradient
    h0: Array  # the diagonal inverse Hessian that the pairs correct
    oldest: Array  # the slot that is written next


class LBFGS(LineSearchSolver):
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

    _terms = "bounds"

    def __post_init__(self) -> None:
        checks.assign(self, memory=checks.count("memory", self.memory, 1))

    def _init_memory(self, problem: Composite, point: Point, step_size: Array) -> Memory:
        x = point.x
        m = min(self.memory, 2 * x.size)  # older pairs would be all but overwritten by newer ones
        ring = jnp.zeros((m, x.size), x.dtype)
        r_inverse = jnp.zeros((m, m), x.dtype)
        products = jnp.zeros(m, x.dtype)
        h0 = jnp.full_like(x, or_one(step_size))
        oldest = jnp.zeros((), f"int{8 * x.dtype.itemsize}")  # under vmap, mixed widths can abort LLVM with AVX-512
        return Memory(s=ring, y=ring, r_inverse=r_inverse, sy=products, sg=products, h0=h0, oldest=oldest)

    def _direction(self, problem: Composite, memory: Memory, trial: Trial) -> Direction:
        pair = Secant.of(trial)
        gradient = projected_gradient(problem, trial.point)
        if problem.term is not None:  # only the curvature among the variables that moved is of use
            pair = pair._replace(y=jnp.where(pair.s == 0, 0, pair.y))
        memory = _updated_memory(memory, pair, gradient, y_is_unmasked=problem.term is None)

        # The two-loop recursion, with each loop as a triangular product.
        alpha = dot(memory.r_inverse, memory.sg)
        r = memory.h0 * (_combination(alpha, memory.y) - gradient)
        beta = dot(memory.r_inverse.T, memory.sy * alpha + dot(memory.y, r))
        direction = r - _combination(beta, memory.s)
        return Direction(zero_where_blocked(problem, trial.point.x, -trial.point.gradient, direction), memory)


def _updated_memory(memory: Memory, pair: Secant, gradient: Array, y_is_unmasked: bool) -> Memory:
    """The memory with this pair in place of the oldest."""
    s = lax.dynamic_update_index_in_dim(memory.s, pair.s, memory.oldest, 0)
    y = lax.dynamic_update_index_in_dim(memory.y, pair.y, memory.oldest, 0)
    sg = dot(s, gradient)
    s_dot_y = sg - memory.sg if y_is_unmasked else dot(s, pair.y)  # the difference saves a pass over S

    # Dropping the oldest pair drops a row and a column of R⁻¹, and the newest adds a column.
    is_new = jnp.arange(len(s), dtype=memory.oldest.dtype) == memory.oldest
    r_inverse = jnp.where(is_new | is_new[:, None], 0, memory.r_inverse)
    column = jnp.where(is_new, 1, -dot(r_inverse, s_dot_y)) * divide(1, pair.sy)
    r_inverse = jnp.where(is_new, column[:, None], r_inverse)

    oldest = memory.oldest + (pair.sy > 0)
    sy = jnp.where(is_new, pair.sy, memory.sy)
    h0 = _updated_diagonal(memory.h0, pair)
    return Memory(s, y, r_inverse, sy, sg, h0, jnp.where(oldest < len(s), oldest, 0))


def _updated_diagonal(h0: Array, pair: Secant) -> Array:
    """Rescale the diagonal to fit the pair, then move it towards the diagonal of its BFGS update.

    Unlike a multiple of the identity, this learns the scale of each variable (Gilbert and Lemaréchal, 1989).
    """
    s, y, sy = pair
    sbs_terms = s / h0 * s
    yhy_terms = h0 * y * y
    sbs, yhy = reductions([sbs_terms, yhy_terms], [])
    divisor = (yhy * (1 - _DIAGONAL_RATE * sbs_terms * divide(1, sbs)) + _DIAGONAL_RATE * yhy_terms) * divide(1, sy)
    return h0 / or_one(divisor)


def _combination(weights: Array, rows: Array) -> Array:
    """``weights @ rows`` as one elementwise pass."""
    return functools.reduce(lax.add, (w * row for w, row in zip(jnp.unstack(weights), jnp.unstack(rows), strict=True)))
