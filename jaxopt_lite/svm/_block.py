"""A dense block of the dual, in the signed variables ``β = y·α``, and its solution by steps on pairs."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import clip, divide, reductions
from .._jax.control import while_loop
from ._groups import Groups


class Block(NamedTuple):
    """Minimise ``½dᵀKd − residualᵀd`` over the moves ``d`` that keep the groups' sums and ``beta + d`` in bounds."""

    matrix: Array
    diagonal: Array
    beta: Array
    residual: Array
    lower: Array
    upper: Array
    groups: Groups

    def balanced(self, beta: Array) -> Array:
        """Restore the sums that the groups had, through the free variables if they have the room."""
        groups = self.groups
        excess = groups.spread(groups.sum(beta - self.beta))
        room = jnp.minimum(jnp.where(excess > 0, beta - self.lower, self.upper - beta), abs(excess))
        inside = jnp.where((self.lower < beta) & (beta < self.upper), room, 0)
        all_inside, all_room = map(groups.spread, groups.sums(inside, room))
        shares = jnp.where(all_inside >= abs(excess), divide(inside, all_inside), divide(room, all_room))
        return clip(beta - excess * shares, self.lower, self.upper)


class _Pairs(NamedTuple):
    beta: Array
    residual: Array
    levels: Array  # the last residual chosen in each group. Measured from it, a few digits tell the best apart
    solved: Array  # how many groups in a row were found within the tolerance
    steps: Array


def pair_steps(block: Block, tol: Array, max_steps: Any) -> Array:
    """Exact steps on pairs chosen by their gain (Fan, Chen and Lin, 2005), in each group by turns. Returns beta."""
    matrix, diagonal, _, _, lower, upper, groups = block
    places = jnp.arange(len(matrix), dtype=jnp.uint32)
    members, may_rise = groups.members, block.beta < upper
    rising = [jnp.where(member & may_rise, block.residual, -jnp.inf) for member in members]
    max_curvature, *levels = reductions([], [jnp.abs(diagonal), *rising])
    max_curvature += jnp.finfo(matrix.dtype).tiny ** 0.5
    flat = jnp.finfo(matrix.dtype).eps * max_curvature

    def step(state: _Pairs) -> _Pairs:
        beta, residual, turn = state.beta, state.residual, state.steps % groups.count if groups.count > 1 else 0
        in_group = members[turn] if groups.count > 1 else True
        rises, falls = in_group & (beta < upper), in_group & (beta > lower)
        rising = jnp.where(rises, (residual - state.levels[turn]) / tol, -jnp.inf)
        i, _ = _best(rising, rising)
        slopes = jnp.where(falls & rises[i], jnp.maximum(residual[i] - residual, 0), 0)
        curvatures = jnp.maximum(diagonal[i] + diagonal - 2 * matrix[i], flat)
        j, violation = _best((slopes / tol) ** 2 * max_curvature / curvatures, slopes / tol)
        rise, fall = upper[i] - beta[i], beta[j] - lower[j]
        length = jnp.minimum(slopes[j] / curvatures[j], jnp.minimum(rise, fall))
        risen = jnp.where(length == rise, upper, jnp.minimum(beta + length, upper))
        fallen = jnp.where(length == fall, lower, jnp.maximum(beta - length, lower))
        return _Pairs(
            beta=jnp.where(length > 0, jnp.where(places == i, risen, jnp.where(places == j, fallen, beta)), beta),
            residual=residual - length * (matrix[i] - matrix[j]),
            levels=jnp.where(jnp.arange(groups.count) == turn, residual[i], state.levels),
            solved=jnp.where(violation > _ordered(1), 0, state.solved + 1),
            steps=state.steps + 1,
        )

    start = _Pairs(block.beta, block.residual, jnp.stack(levels), jnp.int32(0), jnp.int32(0))
    return while_loop(lambda s: (s.solved < groups.count) & (s.steps < max_steps), step, start).beta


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
