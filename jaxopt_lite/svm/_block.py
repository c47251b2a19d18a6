"""Two solvers for a dense block of the dual, in the signed variables ``β = y·α``."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._data.arrays import clip, divide, inner, largest
from .._jax.backend import dot
from .._jax.control import select, while_loop

_NEWTON_STEPS = 40
_TO_BOUNDARY = 0.995  # the share of the way to the nearest bound that a step may go
_MAX_GROWTH = 1e3  # of beta in one solve, where no bound limits it
_START_DEPTH = 0.25  # how far inside its box each variable starts, as a share of the width
_OPEN_START_DEPTH = 2.5e-6  # where only that growth closes the box: a start far out would cost the residual its digits
_START_MULTIPLIER = 0.1  # of the largest gradient
_NEAR_SLACK = 3  # times the start's depth. The multiplier of a bound that is further away starts smaller


class _Pairs(NamedTuple):
    beta: Array
    residual: Array
    violation: Array  # in units of tol, and `_ordered`
    steps: Array


class Block(NamedTuple):
    """Minimise ``½dᵀKd − residualᵀd`` over the moves ``d`` with ``Σd = 0`` and ``lower <= beta + d <= upper``."""

    matrix: Array
    beta: Array
    residual: Array
    lower: Array
    upper: Array


def pair_steps(block: Block, tol: Array, max_steps: Any) -> Array:
    """Exact steps on pairs chosen by their gain (Fan, Chen and Lin, 2005). Returns beta."""
    matrix, lower, upper = block.matrix, block.lower, block.upper
    diagonal, places = jnp.diagonal(matrix), jnp.arange(len(matrix), dtype=jnp.int32)
    max_curvature = largest(diagonal) + jnp.finfo(matrix.dtype).tiny ** 0.5
    flat = jnp.finfo(matrix.dtype).eps * max_curvature

    def step(state: _Pairs) -> _Pairs:
        beta, residual = state.beta, state.residual
        rising = jnp.where(beta < upper, residual / tol, -jnp.inf)
        i, _ = _best(rising, rising)
        slopes = jnp.where(beta > lower, jnp.maximum(residual[i] - residual, 0), 0)
        curvatures = jnp.maximum(diagonal[i] + diagonal - 2 * matrix[i], flat)
        j, violation = _best((slopes / tol) ** 2 * max_curvature / curvatures, slopes / tol)
        rise, fall = upper[i] - beta[i], beta[j] - lower[j]
        length = jnp.minimum(slopes[j] / curvatures[j], jnp.minimum(rise, fall))
        risen = jnp.where(length == rise, upper, jnp.minimum(beta + length, upper))
        fallen = jnp.where(length == fall, lower, jnp.maximum(beta - length, lower))
        beta = jnp.where(length > 0, jnp.where(places == i, risen, jnp.where(places == j, fallen, beta)), beta)
        return _Pairs(beta, residual - length * (matrix[i] - matrix[j]), violation, state.steps + 1)

    residual = block.residual - jnp.max(
        block.residual, where=block.beta < upper, initial=-jnp.inf
    )  # for `_best`'s few digits
    start = _Pairs(block.beta, residual, _ordered(jnp.inf), jnp.int32(0))
    return while_loop(lambda s: (s.violation > _ordered(1)) & (s.steps < max_steps), step, start).beta


def _ordered(values: Any) -> Array:
    """Integers in the order of these floats."""
    bits = lax.bitcast_convert_type(jnp.asarray(values, jnp.float32), jnp.int32)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _best(scores: Array, others: Array) -> tuple[Array, Array]:
    """The place of the largest score, to four digits, and the `_ordered` maximum of the others.

    The place rides in the score's last bits. A CPU vectorises a maximum of integers, but not an argmax.
    """
    mask, least = (1 << (len(scores) - 1).bit_length()) - 1, jnp.int32(-(2**31))
    keys = _ordered(scores) & ~mask | jnp.arange(len(scores), dtype=jnp.int32)
    key, other = lax.reduce((keys, _ordered(others)), (least, least), lambda a, b: tuple(map(lax.max, a, b)), [0])
    return (key & mask).astype(jnp.uint32), other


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
    """Mehrotra's (1992) method, whose few steps do not grow with the condition number. Returns beta."""
    matrix, beta, residual, lower, upper = block
    diagonal = jnp.diagonal(matrix)
    max_curvature, sides = largest(diagonal), jnp.array([[1], [-1]], matrix.dtype)
    # Without a bound there may be no solution, so let beta grow by a large factor and no more.
    reach = _MAX_GROWTH * (largest(beta) + largest(residual) / max_curvature)
    low, high = jnp.maximum(lower, -reach), jnp.minimum(upper, reach)
    movable = (low < high).astype(matrix.dtype)
    eye, pairs = jnp.eye(len(beta), dtype=bool), 2 * jnp.sum(movable)
    damping = ridge(diagonal)

    def step(state: _Mehrotra) -> _Mehrotra:
        at = state.at
        stationarity = at.stationarity - jnp.sum(sides * at.multipliers, axis=0)
        barrier = damping + jnp.sum(at.multipliers / at.slacks, axis=0)
        system = jnp.where(eye, diagonal + barrier, matrix * movable * movable[:, None])
        factor = lax.linalg.cholesky(system.T, symmetrize_input=False), True

        def direction(solved: Array, aim: Any) -> _Interior:
            move = solved - by_shift * (jnp.sum(solved) + jnp.sum(at.move)) / jnp.sum(by_shift)
            multipliers = (aim - at.multipliers * sides * move) / at.slacks - at.multipliers
            return _Interior(move, -at.stationarity, sides * move, multipliers * movable)

        def along(change: _Interior, share: float) -> _Interior:
            limit = jnp.max(jnp.maximum(-change.slacks / at.slacks, -change.multipliers / at.multipliers))
            return _Interior(*(a + b / jnp.maximum(limit / share, 1) for a, b in zip(at, change, strict=True)))

        solved, by_shift = cho_solve(factor, jnp.stack([movable * stationarity, movable], axis=1)).T
        predictor = direction(solved, 0)
        aim = gap(along(predictor, 1)) ** 3 / gap(at) ** 2 - predictor.slacks * predictor.multipliers
        solved = cho_solve(factor, movable * (stationarity + jnp.sum(sides * aim / at.slacks, axis=0)))
        following = along(direction(solved, aim), _TO_BOUNDARY)
        sound = jnp.isfinite(gap(following))
        # Done when every bound is either so near or so weak that deciding it moves no gradient by tol.
        undecided = jnp.max(movable * jnp.minimum(following.slacks * max_curvature, following.multipliers))
        return _Mehrotra(select(sound, following, at), sound & (undecided > tol), state.steps + 1)

    def gap(at: _Interior) -> Array:
        return jnp.sum(movable * at.slacks * at.multipliers) / pairs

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
    found = balanced(jnp.where(at_lower, low, jnp.where(at_upper, high, clip(beta + end.move, low, high))), block)
    return jnp.where(inner(found - beta, dot(matrix, found - beta) / 2 - residual) < 0, found, beta)


def ridge(diagonal: Array) -> Array:
    """What to add to the diagonal of a kernel matrix, which is semidefinite only up to its rounding errors."""
    return 2 * jnp.finfo(diagonal.dtype).eps * len(diagonal) ** 0.5 * jnp.sqrt(largest(diagonal)) * jnp.sqrt(diagonal)


def balanced(beta: Array, block: Block) -> Array:
    """Restore the sum that beta had in the block, through the free variables if they have the room."""
    excess = jnp.sum(beta - block.beta)
    room = jnp.minimum(jnp.where(excess > 0, beta - block.lower, block.upper - beta), abs(excess))
    inside = jnp.where((block.lower < beta) & (beta < block.upper), room, 0)
    room = jnp.where(jnp.sum(inside) >= abs(excess), inside, room)
    return clip(beta - excess * divide(room, jnp.sum(room)), block.lower, block.upper)
