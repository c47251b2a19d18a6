"""A block of the dual by Mehrotra's (1992) method, whose few steps do not grow with the condition number."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._data.arrays import clip, inner, largest, reductions
from .._jax.backend import dot
from .._jax.control import select, while_loop
from ._block import Block

_NEWTON_STEPS = 40
_TO_BOUNDARY = 0.995  # the share of the way to the nearest bound that a step may go
_MAX_GROWTH = 1e3  # of beta in one solve, where no bound limits it
_START_DEPTH = 0.25  # how far inside its box each variable starts, as a share of the width
_OPEN_START_DEPTH = 2.5e-6  # where only that growth closes the box: a start far out would cost the residual its digits
_START_MULTIPLIER = 0.1  # of the largest gradient
_NEAR_SLACK = 3  # times the start's depth. The multiplier of a bound that is further away starts smaller


class _Interior(NamedTuple):
    move: Array
    stationarity: Array  # its residual, carried along: computed afresh, its rounding error would block the steps
    slacks: Array  # a row for the lower bounds and a row for the upper
    multipliers: Array  # of those bounds


class _Mehrotra(NamedTuple):
    at: _Interior
    going: Array
    steps: Array


def interior_point(block: Block, tol: Array) -> Array:
    """The block's solution, as beta."""
    matrix, diagonal, beta, residual, lower, upper, groups = block
    matrix = matrix[: len(beta)]
    max_curvature, max_beta, max_residual = reductions([], [abs(diagonal), abs(beta), abs(residual)])
    sides = jnp.array([[1], [-1]], matrix.dtype)
    # Without a bound there may be no solution, so let beta grow by a large factor and no more.
    reach = _MAX_GROWTH * (max_beta + max_residual / max_curvature)
    low, high = jnp.maximum(lower, -reach), jnp.minimum(upper, reach)
    movable = (low < high).astype(matrix.dtype)
    eye, damping = jnp.eye(len(beta), dtype=bool), ridge(diagonal, max_curvature)

    def step(state: _Mehrotra) -> _Mehrotra:
        at = state.at
        stationarity = at.stationarity - jnp.sum(sides * at.multipliers, axis=0)
        barrier = damping + jnp.sum(at.multipliers / at.slacks, axis=0)
        system = jnp.where(eye, diagonal + barrier, matrix * movable * movable[:, None])
        factor = lax.linalg.cholesky(system.T, symmetrize_input=False), True

        def newton_step(turn: Array, last: tuple[_Interior, Array]) -> tuple[_Interior, Array]:
            """Towards ``slacks·multipliers = aim``. The predictor and the corrector share its compiled code."""
            _, aim = last
            right = jnp.vstack([stationarity + jnp.sum(sides * aim / at.slacks, axis=0), groups.members])
            solved, by_shifts = jnp.split(cho_solve(factor, (movable * right).T).T, [1])
            shifts = groups.multipliers(by_shifts, groups.sum(solved[0] + at.move))
            move = solved[0] - jnp.sum(shifts[:, None] * by_shifts, axis=0)
            multipliers = movable * ((aim - at.multipliers * sides * move) / at.slacks - at.multipliers)
            change = _Interior(move, -at.stationarity, sides * move, multipliers)

            limit = jnp.maximum(*reductions([], [-change.slacks / at.slacks, -change.multipliers / at.multipliers]))
            length = 1 / jnp.maximum(jnp.where(turn == 0, limit, limit / _TO_BOUNDARY), 1)
            new = _Interior(*(a + length * b for a, b in zip(at, change, strict=True)))
            terms = [new.slacks * new.multipliers, at.slacks * at.multipliers, jnp.ones_like(aim)]
            new_gap, gap, count = reductions([movable * term for term in terms], [])
            return new, (new_gap / gap) ** 2 * new_gap / count - change.slacks * change.multipliers

        following, _ = lax.fori_loop(0, 2, newton_step, (at, jnp.zeros_like(at.slacks)))
        # Done when every bound is either so near or so weak that deciding it moves no gradient by tol.
        doubts = movable * jnp.minimum(following.slacks * max_curvature, following.multipliers)
        size, undecided = reductions([following.slacks * following.multipliers], [doubts])
        sound = jnp.isfinite(size)
        return _Mehrotra(select(sound, following, at), sound & (undecided > tol), state.steps + 1)

    margin = (high - low) * jnp.where(high - low < upper - lower, _OPEN_START_DEPTH, _START_DEPTH)
    middle = clip(beta, low + margin, high - margin)
    slacks = jnp.where(movable, jnp.stack([middle - low, high - middle]), 1)
    gradient = dot(matrix, middle - beta) + damping * (middle - beta) - residual
    multipliers = jnp.maximum(sides * gradient, 0) + _START_MULTIPLIER * largest(gradient)
    multipliers *= jnp.where(movable, jnp.minimum(_NEAR_SLACK * margin / slacks, 1), 1)
    start = _Interior(middle - beta, -gradient + jnp.sum(sides * multipliers, axis=0), slacks, multipliers)
    first = _Mehrotra(start, jnp.bool_(True), jnp.int32(0))
    end = while_loop(lambda s: s.going & (s.steps < _NEWTON_STEPS), step, first).at

    at_lower, at_upper = end.slacks * max_curvature < end.multipliers
    found = block.balanced(jnp.where(at_lower, low, jnp.where(at_upper, high, clip(beta + end.move, low, high))))
    return jnp.where(inner(found - beta, dot(matrix, found - beta) / 2 - residual) < 0, found, beta)


def ridge(diagonal: Array, max_diagonal: Array) -> Array:
    """What to add to the diagonal of a kernel matrix, which is semidefinite only up to its rounding errors."""
    return 2 * jnp.finfo(diagonal.dtype).eps * len(diagonal) ** 0.5 * jnp.sqrt(max_diagonal) * jnp.sqrt(diagonal)
