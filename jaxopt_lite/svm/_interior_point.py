"""The solution of a block by the interior-point method of `qp`, whose steps do not grow with the condition number."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import clip, inner, largest, reductions
from .._jax.backend import dot
from .._jax.control import select, while_loop
from .._linalg.triangular import Cholesky
from .._solvers.constrained.barrier import Bounds, Interior
from ._block import Block

_MAX_NEWTON_STEPS = 40
_MAX_GROWTH = 1e3  # the factor by which beta may grow in one solve, where no bound limits it

# How far inside its box each variable starts, as a fraction of the box's width.
_START_DEPTH = 0.25
_ARTIFICIAL_START_DEPTH = 2.5e-6  # where `_MAX_GROWTH` sets the box: a start far out would cost the residual its digits

_START_MULTIPLIER = 0.1  # each bound's first multiplier includes this fraction of the largest gradient
_NEAR_SLACK = 3  # a bound that is further away than this multiple of the start's depth gets a smaller multiplier


class _State(NamedTuple):
    iterate: Interior  # its ``v`` is the move from beta, and its ``y`` has a multiplier for each group
    dual_residual: Array  # updated and never recomputed, since its rounding error would then block the steps
    running: Array
    steps: Array


def interior_point(block: Block, tol: Array) -> Array:
    """Return the block's solution ``β``, or its start if that has no higher a value."""
    matrix, diagonal, beta, residual, lower, upper, groups = block
    matrix = matrix[: len(beta)]  # A matrix that was stored in strips can end in rows of padding.
    max_diagonal, max_beta, max_residual = reductions([], [abs(diagonal), abs(beta), abs(residual)])
    # Without a bound there may be no solution, so let beta grow by a large factor and no more.
    radius = _MAX_GROWTH * (max_beta + max_residual / max_diagonal)
    low = jnp.maximum(lower, -radius)
    high = jnp.minimum(upper, radius)
    bounds = Bounds(low, high)
    movable = (~bounds.is_fixed).astype(matrix.dtype)
    eye = jnp.eye(len(beta), dtype=bool)
    damping = ridge(diagonal, max_diagonal)

    def step(state: _State) -> _State:
        iterate = state.iterate
        system = jnp.where(eye, diagonal + damping + iterate.barrier_hessian(), matrix * movable * movable[:, None])
        factor = Cholesky.of(system)

        def solve(b: Array) -> tuple[Array, Array]:
            """Eliminate the one or two sums by their Schur complement, which keeps them exactly with no refinement."""
            right_sides = movable * jnp.vstack([b, groups.members])
            unconstrained, responses = jnp.split(factor.solve(right_sides.T).T, [1])
            multipliers = groups.multipliers(responses, groups.sum(unconstrained[0] + iterate.v))
            return unconstrained[0] - jnp.sum(multipliers[:, None] * responses, axis=0), multipliers

        new, length = iterate.after_mehrotra_step(solve, state.dual_residual + iterate.net_duals, equal_step_sizes=True)
        # Stop when each bound has so small a slack or multiplier that setting it to 0 moves no gradient by tol.
        gap, complementarity = reductions([new.slacks * new.duals], [jnp.minimum(new.slacks * max_diagonal, new.duals)])
        is_finite = jnp.isfinite(gap)
        return _State(
            iterate=select(is_finite, new, iterate),
            dual_residual=(1 - length) * state.dual_residual,
            running=is_finite & (complementarity > tol),
            steps=state.steps + 1,
        )

    depth = (high - low) * jnp.where(high - low < upper - lower, _ARTIFICIAL_START_DEPTH, _START_DEPTH)
    inside, slacks = bounds.inside(beta, depth)
    gradient = dot(matrix, inside - beta) + damping * (inside - beta) - residual
    duals = jnp.maximum(jnp.stack([gradient, -gradient]), 0) + _START_MULTIPLIER * largest(gradient)
    duals *= movable * jnp.minimum(_NEAR_SLACK * depth / slacks, 1)
    first = Interior(inside - beta, slacks, duals, jnp.zeros(groups.count, beta.dtype))
    start = _State(first, gradient - first.net_duals, jnp.bool_(True), jnp.int32(0))
    end = while_loop(lambda state: state.running & (state.steps < _MAX_NEWTON_STEPS), step, start).iterate

    # Put each variable whose bound is active exactly on it.
    at_lower, at_upper = end.slacks * max_diagonal < end.duals
    solution = jnp.where(at_lower, low, jnp.where(at_upper, high, clip(beta + end.v, low, high)))
    solution = block.restore_sums(solution)
    change_in_value = inner(solution - beta, dot(matrix, solution - beta) / 2 - residual)
    return jnp.where(change_in_value < 0, solution, beta)


def ridge(diagonal: Array, max_diagonal: Array) -> Array:
    """Return ``2·eps·√(n·Kᵢᵢ·max Kᵢᵢ)``, to add to a kernel matrix, which is semidefinite only up to rounding."""
    return 2 * jnp.finfo(diagonal.dtype).eps * len(diagonal) ** 0.5 * jnp.sqrt(max_diagonal) * jnp.sqrt(diagonal)
