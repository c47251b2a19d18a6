"""A dense block of the dual, in the signed variables ``β = y·α``, and its solution by steps on pairs."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import clip, divide, reductions
from .._jax.control import while_loop
from ._groups import Groups
from ._sizes import sizes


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
    origins: Array  # the last residual chosen in each group. Measured from it, a few digits tell the best apart
    solved: Array  # how many groups in a row were found within the tolerance
    steps: Array


def pair_steps(block: Block, tol: Array, max_steps: Any) -> Array:
    """Exact steps on pairs chosen by their gain (Fan, Chen and Lin, 2005), in each group by turns. Returns beta."""
    matrix, diagonal, _, _, lower, upper, groups = block
    members, tiny = groups.members, jnp.finfo(matrix.dtype).tiny
    rising = [jnp.where(member & (block.beta < upper), block.residual, -jnp.inf) for member in members]
    max_curvature, *origins = reductions([], [jnp.abs(diagonal) + tiny**0.5, *rising])
    flat, per_tol = jnp.finfo(matrix.dtype).eps * max_curvature, 1 / tol

    def step(state: _Pairs) -> _Pairs:
        beta, residual, turn = state.beta, state.residual, state.steps % groups.count if groups.count > 1 else 0
        in_group = _at(members, turn) if groups.count > 1 else True
        rising = jnp.where(in_group & (beta < upper), (residual - _at(state.origins, turn)) * per_tol, -jnp.inf)
        i, steepest = _best(rising, rising)
        may_fall = in_group & (beta > lower) & (steepest > _ordered(-jnp.inf))
        slopes = jnp.where(may_fall, jnp.maximum(_at(residual, i) - residual, 0) * per_tol, 0)
        curvatures = jnp.maximum(_at(diagonal, i) + diagonal - 2 * _at(matrix, i), flat)
        j, violation = _best(slopes**2 * max_curvature / curvatures, slopes)
        is_solved = violation <= _ordered(1)

        # To take single entries of the slopes and the curvatures, XLA would store them all.
        slope = jnp.where(is_solved, 0, _at(residual, i) - _at(residual, j))
        curvature = jnp.maximum(_at(diagonal, i) + _at(diagonal, j) - 2 * _at(_at(matrix, i), j), flat)
        (beta_i, ceiling), (beta_j, floor) = (_at(beta, i), _at(upper, i)), (_at(beta, j), _at(lower, j))
        length = jnp.minimum(slope / curvature, jnp.minimum(ceiling - beta_i, beta_j - floor))
        risen = jnp.where(length == ceiling - beta_i, ceiling, jnp.minimum(beta_i + length, ceiling))
        fallen = jnp.where(length == beta_j - floor, floor, jnp.maximum(beta_j - length, floor))
        return _Pairs(
            beta=_with(_with(beta, i, risen), j, fallen),
            residual=residual - length * (_at(matrix, i) - _at(matrix, j)),
            origins=_with(state.origins, turn, _at(residual, i)),
            solved=jnp.where(is_solved, state.solved + 1, 0),
            steps=state.steps + 1,
        )

    def steps_until_check(state: _Pairs) -> _Pairs:
        """Once the block is solved, the rest of these steps move nothing."""
        count = sizes().steps_per_check
        return step(state) if count == 1 else lax.fori_loop(0, count, lambda _, state: step(state), state)

    start = _Pairs(block.beta, block.residual, jnp.stack(origins), jnp.int32(0), jnp.int32(0))
    return while_loop(lambda s: (s.solved < groups.count) & (s.steps < max_steps), steps_until_check, start).beta


def _at(array: Array, i: Any) -> Array:
    return lax.dynamic_index_in_dim(array, i, keepdims=False, allow_negative_indices=False)


def _with(array: Array, i: Any, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, i, 0, allow_negative_indices=False)


def _ordered(values: Any) -> Array:
    """Integers in the order of these floats."""
    bits = lax.bitcast_convert_type(jnp.asarray(values, jnp.float32), jnp.int32)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _best(scores: Array, others: Array) -> tuple[Array, Array]:
    """The place of the largest score, to four digits, and the `_ordered` maximum of the others.

    The place rides in the score's last bits. A CPU vectorises two maxima of integers together, but neither a
    single one nor an argmax.
    """
    mask, least = (1 << (len(scores) - 1).bit_length()) - 1, jnp.int32(-(2**31))
    keys = _ordered(scores) & ~mask | jnp.arange(len(scores), dtype=jnp.int32)
    key, other = lax.reduce((keys, _ordered(others)), (least, least), lambda a, b: tuple(map(lax.max, a, b)), [0])
    return (key & mask).astype(jnp.uint32), other
