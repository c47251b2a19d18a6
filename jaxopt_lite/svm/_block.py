"""The dual on one working set, in the signed variables ``β = y·α``, and its solution by SMO."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import clip, divide, entry, reductions, with_entry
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

    def restore_sums(self, beta: Array) -> Array:
        """Give each group of ``beta`` its original sum, moving only the free variables if they have the room."""
        groups = self.groups
        excess = groups.broadcast(groups.sum(beta - self.beta))
        room = jnp.minimum(jnp.where(excess > 0, beta - self.lower, self.upper - beta), abs(excess))
        free_room = jnp.where((self.lower < beta) & (beta < self.upper), room, 0)
        total_free_room, total_room = map(groups.broadcast, groups.sums(free_room, room))
        free_suffice = total_free_room >= abs(excess)
        fractions = jnp.where(free_suffice, divide(free_room, total_free_room), divide(room, total_room))
        return clip(beta - excess * fractions, self.lower, self.upper)


class _SMOState(NamedTuple):
    beta: Array
    residual: Array
    reference: Array  # each group's last rᵢ, subtracted since `_argmax_and_max` compares only a few digits
    solved_groups: Array  # how many groups in succession were found within the tolerance
    iterations: Array


def smo(block: Block, tol: Array, max_iterations: Any) -> Array:
    """Solve the block by sequential minimal optimisation, taking the groups in turn, and return ``β``.

    The pair is selected by the second-order rule of Fan, Chen and Lin (2005). With ``aᵢⱼ = Kᵢᵢ + Kⱼⱼ − 2Kᵢⱼ``:

    - ``i`` maximises the residual ``rᵢ`` among the variables that can rise;
    - ``j`` maximises the gain ``(rᵢ − rⱼ)²/aᵢⱼ`` among those that can fall and have ``rⱼ < rᵢ``;
    - ``βᵢ`` rises and ``βⱼ`` falls by ``(rᵢ − rⱼ)/aᵢⱼ``, or as far as their bounds allow.
    """
    matrix, diagonal, _, _, lower, upper, groups = block
    members = groups.members
    finfo = jnp.finfo(matrix.dtype)
    up_residuals = [jnp.where(member & (block.beta < upper), block.residual, -jnp.inf) for member in members]
    max_diagonal, *references = reductions([], [jnp.abs(diagonal) + finfo.tiny**0.5, *up_residuals])
    min_curvature = finfo.eps * max_diagonal
    inverse_tol = 1 / tol

    def iterate(state: _SMOState) -> _SMOState:
        beta, residual, reference, solved_groups, iterations = state
        group = iterations % groups.count if groups.count > 1 else 0
        in_group = entry(members, group) if groups.count > 1 else True

        # Select the pair. Residuals are compared in multiples of tol.
        can_rise = in_group & (beta < upper)
        up_scores = jnp.where(can_rise, (residual - entry(reference, group)) * inverse_tol, -jnp.inf)
        i, max_up_key = _argmax_and_max(up_scores, up_scores)
        can_fall = in_group & (beta > lower) & (max_up_key > _sort_key(-jnp.inf))
        slopes = jnp.where(can_fall, jnp.maximum(entry(residual, i) - residual, 0) * inverse_tol, 0)
        curvatures = jnp.maximum(entry(diagonal, i) + diagonal - 2 * entry(matrix, i), min_curvature)
        j, violation_key = _argmax_and_max(slopes**2 * max_diagonal / curvatures, slopes)
        is_solved = violation_key <= _sort_key(1)  # since the slopes are in multiples of tol

        # Compute the pair's slope and curvature again: to index the vectors above, XLA would have to store them.
        slope = jnp.where(is_solved, 0, entry(residual, i) - entry(residual, j))
        curvature = entry(diagonal, i) + entry(diagonal, j) - 2 * entry(entry(matrix, i), j)
        curvature = jnp.maximum(curvature, min_curvature)

        # Minimise along the pair. A variable that reaches its bound is set to it exactly.
        beta_i = entry(beta, i)
        upper_i = entry(upper, i)
        beta_j = entry(beta, j)
        lower_j = entry(lower, j)
        length = jnp.minimum(slope / curvature, jnp.minimum(upper_i - beta_i, beta_j - lower_j))
        new_beta_i = jnp.where(length == upper_i - beta_i, upper_i, jnp.minimum(beta_i + length, upper_i))
        new_beta_j = jnp.where(length == beta_j - lower_j, lower_j, jnp.maximum(beta_j - length, lower_j))
        return _SMOState(
            beta=with_entry(with_entry(beta, i, new_beta_i), j, new_beta_j),
            residual=residual - length * (entry(matrix, i) - entry(matrix, j)),
            reference=with_entry(reference, group, entry(residual, i)),
            solved_groups=jnp.where(is_solved, solved_groups + 1, 0),
            iterations=iterations + 1,
        )

    def iterate_until_check(state: _SMOState) -> _SMOState:
        """Take several iterations without a test. Those after the block is solved move nothing."""
        count = sizes().iterations_per_check
        return iterate(state) if count == 1 else lax.fori_loop(0, count, lambda _, state: iterate(state), state)

    def continues(state: _SMOState) -> Array:
        return (state.solved_groups < groups.count) & (state.iterations < max_iterations)

    start = _SMOState(block.beta, block.residual, jnp.stack(references), jnp.int32(0), jnp.int32(0))
    return while_loop(continues, iterate_until_check, start).beta


def _sort_key(values: Any) -> Array:
    """Map floats to 32-bit integers in the same order."""
    bits = lax.bitcast_convert_type(jnp.asarray(values, jnp.float32), jnp.int32)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _argmax_and_max(scores: Array, others: Array) -> tuple[Array, Array]:
    """Return ``argmax(scores)``, comparing about four digits, and the `_sort_key` of ``max(others)``.

    The index replaces the lowest bits of each score. A CPU vectorises two maxima of integers together, but neither a
    single one nor an argmax.
    """
    index_mask = (1 << (len(scores) - 1).bit_length()) - 1
    lowest = jnp.int32(-(2**31))
    keys = (_sort_key(scores) & ~index_mask) | jnp.arange(len(scores), dtype=jnp.int32)
    max_key, max_other = lax.reduce(
        (keys, _sort_key(others)), (lowest, lowest), lambda a, b: tuple(map(lax.max, a, b)), [0]
    )
    return (max_key & index_mask).astype(jnp.uint32), max_other
