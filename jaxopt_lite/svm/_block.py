"""Two solvers for a dense block of the dual, in the signed variables ``β = y·α``."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._data.arrays import clip, divide, dot, inner, largest
from .._jax.control import select, while_loop

_NEWTON_STEPS = 40


class Block(NamedTuple):
    """Minimise ``½dᵀKd − pullᵀd`` over the moves ``d`` with ``Σd = 0`` and ``lower <= beta + d <= upper``."""

    matrix: Array
    beta: Array
    pull: Array
    lower: Array
    upper: Array


def pair_steps(block: Block, tol: Array, max_steps: Any) -> Array:
    """Exact steps on pairs chosen by their gain (Fan, Chen and Lin, 2005). Returns beta."""
    matrix, _, _, lower, upper = block
    diagonal, places = jnp.diagonal(matrix), jnp.arange(len(matrix), dtype=jnp.int32)
    steepest = largest(diagonal) + jnp.finfo(matrix.dtype).tiny ** 0.5
    flat = jnp.finfo(matrix.dtype).eps * steepest

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        beta, pull, _, steps = state
        rising = jnp.where(beta < upper, pull / tol, -jnp.inf)
        i, _ = _best(rising, rising)
        slopes = jnp.where(beta > lower, jnp.maximum(pull[i] - pull, 0), 0)
        curvatures = jnp.maximum(diagonal[i] + diagonal - 2 * matrix[i], flat)
        j, steep = _best((slopes / tol) ** 2 * steepest / curvatures, slopes / tol)
        rise, fall = upper[i] - beta[i], beta[j] - lower[j]
        length = jnp.minimum(slopes[j] / curvatures[j], jnp.minimum(rise, fall))
        risen = jnp.where(length == rise, upper, jnp.minimum(beta + length, upper))
        fallen = jnp.where(length == fall, lower, jnp.maximum(beta - length, lower))
        beta = jnp.where(length > 0, jnp.where(places == i, risen, jnp.where(places == j, fallen, beta)), beta)
        return beta, pull - length * (matrix[i] - matrix[j]), steep, steps + 1

    pull = block.pull - jnp.max(block.pull, where=block.beta < upper, initial=-jnp.inf)  # for `_best`'s few digits
    start = block.beta, pull, _ordered(jnp.inf), jnp.int32(0)
    return lax.while_loop(lambda s: (s[2] > _ordered(1)) & (s[3] < max_steps), step, start)[0]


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
    residual: Array  # of stationarity. It is carried along: computed afresh, its rounding error would jam the steps
    slacks: Array  # a row for the lower bounds and a row for the upper
    forces: Array  # their multipliers


def interior_point(block: Block, tol: Array) -> Array:
    """Mehrotra's (1992) method, whose few steps do not grow with the condition number. Returns beta."""
    matrix, beta, pull, lower, upper = block
    diagonal = jnp.diagonal(matrix)
    steepest, sides = largest(diagonal), jnp.array([[1], [-1]], matrix.dtype)
    # Without a bound there may be no solution, so let beta grow by a large factor and no more.
    reach = 1e3 * (largest(beta) + largest(pull) / steepest)
    low, high = jnp.maximum(lower, -reach), jnp.minimum(upper, reach)
    movable = (low < high).astype(matrix.dtype)
    eye, pairs = jnp.eye(len(beta), dtype=bool), 2 * jnp.sum(movable)
    damping = ridge(diagonal)

    def step(state: tuple[_Interior, Array, Array]) -> tuple[_Interior, Array, Array]:
        at, _, steps = state
        residual = at.residual - jnp.sum(sides * at.forces, axis=0)
        barrier = damping + jnp.sum(at.forces / at.slacks, axis=0)
        system = jnp.where(eye, diagonal + barrier, matrix * movable * movable[:, None])
        factor = lax.linalg.cholesky(system.T, symmetrize_input=False), True

        def direction(solved: Array, aim: Any) -> _Interior:
            move = solved - by_shift * (jnp.sum(solved) + jnp.sum(at.move)) / jnp.sum(by_shift)
            forces = (aim - at.forces * sides * move) / at.slacks - at.forces
            return _Interior(move, -at.residual, sides * move, forces * movable)

        def along(change: _Interior, share: float) -> _Interior:
            limit = jnp.max(jnp.maximum(-change.slacks / at.slacks, -change.forces / at.forces))
            return _Interior(*(a + b / jnp.maximum(limit / share, 1) for a, b in zip(at, change, strict=True)))

        solved, by_shift = cho_solve(factor, jnp.stack([movable * residual, movable], axis=1)).T
        guess = direction(solved, 0)
        aim = gap(along(guess, 1)) ** 3 / gap(at) ** 2 - guess.slacks * guess.forces
        solved = cho_solve(factor, movable * (residual + jnp.sum(sides * aim / at.slacks, axis=0)))
        following = along(direction(solved, aim), 0.995)
        sound = jnp.isfinite(gap(following))
        # Done when every bound is either so near or so weak that deciding it moves no gradient by tol.
        undecided = jnp.max(movable * jnp.minimum(following.slacks * steepest, following.forces))
        return select(sound, following, at), sound & (undecided > tol), steps + 1

    def gap(at: _Interior) -> Array:
        return jnp.sum(movable * at.slacks * at.forces) / pairs

    # A start far out in a box that only the reach closes would cost the residual its digits.
    margin = (high - low) / jnp.where(high - low < upper - lower, 4e5, 4)
    middle = clip(beta, low + margin, high - margin)
    slacks = jnp.where(movable, jnp.stack([middle - low, high - middle]), 1)
    push = dot(matrix, middle - beta) + damping * (middle - beta) - pull
    forces = jnp.maximum(sides * push, 0) + largest(push) / 10
    forces *= jnp.where(movable, jnp.minimum(3 * margin / slacks, 1), 1)
    start = _Interior(middle - beta, -push + jnp.sum(sides * forces, axis=0), slacks, forces)
    end, *_ = while_loop(lambda s: s[1] & (s[2] < _NEWTON_STEPS), step, (start, jnp.bool_(True), jnp.int32(0)))

    held = end.slacks * steepest < end.forces
    found = balanced(jnp.where(held[0], low, jnp.where(held[1], high, clip(beta + end.move, low, high))), block)
    return jnp.where(inner(found - beta, dot(matrix, found - beta) / 2 - pull) < 0, found, beta)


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
