"""A block of the dual by the interior-point steps of `qp`, whose number does not grow with the condition number."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import clip, inner, largest, reductions
from .._jax.backend import dot
from .._jax.control import select, while_loop
from .._linalg.triangular import Cholesky
from .._solvers.constrained.barrier import Interior, Limits
from ._block import Block

_NEWTON_STEPS = 40
_MAX_GROWTH = 1e3  # of beta in one solve, where no bound limits it
_START_DEPTH = 0.25  # how far inside its box each variable starts, as a share of the width
_OPEN_START_DEPTH = 2.5e-6  # where only that growth closes the box: a start far out would cost the residual its digits
_START_MULTIPLIER = 0.1  # of the largest gradient
_NEAR_SLACK = 3  # times the start's depth. The multiplier of a bound that is further away starts smaller


class _Run(NamedTuple):
    at: Interior  # its ``v`` is the move from beta, and its ``y`` has a multiplier for each group
    stationarity: Array  # its residual, carried along: computed afresh, its rounding error would block the steps
    going: Array
    steps: Array


def interior_point(block: Block, tol: Array) -> Array:
    """The block's solution, as beta."""
    matrix, diagonal, beta, residual, lower, upper, groups = block
    matrix = matrix[: len(beta)]
    max_curvature, max_beta, max_residual = reductions([], [abs(diagonal), abs(beta), abs(residual)])
    # Without a bound there may be no solution, so let beta grow by a large factor and no more.
    reach = _MAX_GROWTH * (max_beta + max_residual / max_curvature)
    low, high = jnp.maximum(lower, -reach), jnp.minimum(upper, reach)
    limits = Limits(low, high)
    movable = (~limits.is_fixed).astype(matrix.dtype)
    eye, damping = jnp.eye(len(beta), dtype=bool), ridge(diagonal, max_curvature)

    def step(state: _Run) -> _Run:
        at = state.at
        system = jnp.where(eye, diagonal + damping + at.stiffness(), matrix * movable * movable[:, None])
        factor = Cholesky.of(system)

        def solve(b: Array) -> tuple[Array, Array]:
            """With so few equations, their Schur complement keeps the sums exactly, and needs no refinement."""
            solved, by_shifts = jnp.split(factor.solve((movable * jnp.vstack([b, groups.members])).T).T, [1])
            shifts = groups.multipliers(by_shifts, groups.sum(solved[0] + at.v))
            return solved[0] - jnp.sum(shifts[:, None] * by_shifts, axis=0), shifts

        new, length = at.after_mehrotra_step(solve, state.stationarity + at.push, has_one_length=True)
        # Done when every bound is either so near or so weak that deciding it moves no gradient by tol.
        size, undecided = reductions([new.slacks * new.duals], [jnp.minimum(new.slacks * max_curvature, new.duals)])
        sound = jnp.isfinite(size)
        return _Run(
            select(sound, new, at), (1 - length) * state.stationarity, sound & (undecided > tol), state.steps + 1
        )

    margin = (high - low) * jnp.where(high - low < upper - lower, _OPEN_START_DEPTH, _START_DEPTH)
    middle, slacks = limits.inside(beta, margin)
    gradient = dot(matrix, middle - beta) + damping * (middle - beta) - residual
    duals = jnp.maximum(jnp.stack([gradient, -gradient]), 0) + _START_MULTIPLIER * largest(gradient)
    duals *= movable * jnp.minimum(_NEAR_SLACK * margin / slacks, 1)
    start = Interior(middle - beta, slacks, duals, jnp.zeros(groups.count, beta.dtype))
    first = _Run(start, gradient - start.push, jnp.bool_(True), jnp.int32(0))
    end = while_loop(lambda s: s.going & (s.steps < _NEWTON_STEPS), step, first).at

    at_lower, at_upper = end.slacks * max_curvature < end.duals
    found = block.balanced(jnp.where(at_lower, low, jnp.where(at_upper, high, clip(beta + end.v, low, high))))
    return jnp.where(inner(found - beta, dot(matrix, found - beta) / 2 - residual) < 0, found, beta)


def ridge(diagonal: Array, max_diagonal: Array) -> Array:
    """What to add to the diagonal of a kernel matrix, which is semidefinite only up to its rounding errors."""
    return 2 * jnp.finfo(diagonal.dtype).eps * len(diagonal) ** 0.5 * jnp.sqrt(max_diagonal) * jnp.sqrt(diagonal)
