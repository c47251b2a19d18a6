"""One step of the working-set method, in the notation of `_working_set.py`: shrinking, selection and the updates."""

from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from .._data.arrays import counts, gather, inner, reductions, scatter, take
from .._jax.control import while_loop
from .._linalg.tiles import Tiles, coarse_argsort, least, tiled, tiles_for
from ._block import Block, smo
from ._cache import Cache
from ._decomposition import Decomposition
from ._dual import Dual, max_violation
from ._gram import Nonzeros, Tiled
from ._groups import Groups
from ._interior_point import interior_point
from ._sizes import sizes

_MAX_ENTRIES_PER_STEP = 2e9  # kernel evaluations. A step then takes seconds at most, so Ctrl-C can stop a fit

# The factors by which the inner loops reduce the violation.
_ACTIVE_REDUCTION = 16  # among the active variables. The shrunk ones may come back, so more would be wasted
_BLOCK_REDUCTION = 32  # within a block
_INTERIOR_POINT_REDUCTION = 16  # below the step's target, since this solve is too costly to repeat

# The most SMO iterations on a block, for each of its variables.
_SMO_ITERATIONS = 4
_SMO_ITERATIONS_IN_ONE_BLOCK = 100  # these take about as long as an interior-point solve

_VIOLATORS_DIVISOR = 3  # a third of a block is the worst violators that can rise, and a third those that can fall


class StepEnd(NamedTuple):
    """The end of a step, before the residuals of the shrunk variables are updated."""

    beta: Array
    residual: Array  # up to date for the active variables only
    active: Array
    shrunk_rows: Tiles | None  # the tiles in use hold the shrunk rows, and the later tiles the active rows
    violation: Array  # among the active variables, or 0 if it is not known
    drift: Array  # Σ Δβᵢ²·Kᵢᵢ
    blocks: Array  # how many SMO solved


class _BlockLoop(NamedTuple):
    """The state of a step's loop over blocks."""

    beta: Array
    residual: Array
    max_rates: Array  # see `Dual.max_rates`
    last_violated: Array  # the number of the last block that took each variable as one of the worst violators
    drift: Array
    blocks: Array  # solved so far
    entries: Array  # kernel evaluations so far
    cache: Cache | None

    @property
    def violation(self) -> Array:
        return max_violation(self.max_rates)


class Step(NamedTuple):
    """A step that starts at ``beta``, and aims for a violation of ``target``."""

    dual: Dual
    beta: Array
    residual: Array
    diagonal: Array  # Kᵢᵢ
    target: Array
    decomposition: Decomposition

    def by_smo(self, max_blocks: Array) -> StepEnd:
        """Shrink, then select and solve blocks of the active variables."""
        if self.decomposition.is_one_block:
            block = self._block(self.beta, self.residual, None)
            max_iterations = jnp.where(max_blocks > 0, _SMO_ITERATIONS_IN_ONE_BLOCK * len(self.beta), 0)
            # This uses up the budget, so SMO and the interior point alternate.
            return self.ending_at(block.restore_sums(smo(block, self.target, max_iterations)), max_blocks)

        dual = self.dual
        block_size = self.decomposition.block_size
        max_rates = dual.max_rates(self.beta, self.residual)
        active, active_rows, shrunk_rows = self._shrink(max_rates)
        if active_rows is None:
            goal = self.target
            row_count = dual.rows
        else:
            goal = jnp.maximum(self.target, max_violation(max_rates) / _ACTIVE_REDUCTION)
            row_count = active_rows.used * sizes().height

        def continues(state: _BlockLoop) -> Array:
            return (state.violation > goal) & (state.blocks < max_blocks) & (state.entries <= _MAX_ENTRIES_PER_STEP)

        def solve_block(state: _BlockLoop) -> _BlockLoop:
            index, last_violated = _select_working_set(dual, state, active, block_size)
            block = self._block(state.beta, state.residual, index, active)
            tol = jnp.maximum(goal / 2, state.violation / _BLOCK_REDUCTION)
            solution = block.restore_sums(smo(block, tol, _SMO_ITERATIONS * block_size))
            move = solution - block.beta
            if state.cache is None or active_rows is None:
                product = dual.gram.times(Nonzeros.of(move, dual.row_of(index)), active_rows)
                cache = None
            else:
                product, cache = state.cache.times(cast(Tiled, dual.gram), dual.row_of(index), move, active_rows)
            beta = scatter(state.beta, index, solution)
            residual = state.residual - dual.by_variable(product)
            drift_terms = move**2 * gather(self.diagonal, index)
            drift, column_count = reductions([drift_terms, (move != 0).astype(move.dtype)], [])
            return _BlockLoop(
                beta=beta,
                residual=residual,
                max_rates=dual.max_rates(beta, residual, active),
                last_violated=last_violated,
                drift=state.drift + drift,
                blocks=state.blocks + 1,
                entries=state.entries + row_count * column_count,
                cache=cache,
            )

        zero = jnp.zeros_like(goal)
        cache_entries = self.decomposition.cache_entries
        start = _BlockLoop(
            beta=self.beta,
            residual=self.residual,
            max_rates=max_rates,
            last_violated=jnp.zeros(len(self.beta), jnp.float32),
            drift=zero,
            blocks=jnp.int32(0),
            entries=zero,
            cache=Cache.empty(dual.rows, cache_entries, goal.dtype) if cache_entries else None,
        )
        end = while_loop(continues, solve_block, start)
        active = jnp.broadcast_to(active, self.beta.shape)
        return StepEnd(end.beta, end.residual, active, shrunk_rows, end.violation, end.drift, end.blocks)

    def by_interior_point(self) -> StepEnd:
        """Solve one large block, of the variables that come first by `_shrinking_scores`."""
        size = self.decomposition.interior_point_size
        index = None
        if len(self.beta) > size:
            index = least(self._shrinking_scores(self.dual.max_rates(self.beta, self.residual)), size)
        block = self._block(self.beta, self.residual, index)
        solution = interior_point(block, self.target / _INTERIOR_POINT_REDUCTION)
        return self.ending_at(solution if index is None else scatter(self.beta, index, solution))

    def full_residual(self, end: StepEnd, recompute: Array) -> Array:
        """Return every variable's residual: ``r − KΔβ`` in the shrunk rows, or ``−y·linear − Kβ`` to recompute all."""
        dual = self.dual
        rows = end.shrunk_rows
        if rows is not None:
            all_tiles = tiles_for(dual.unpadded_rows, sizes().height)
            rows = rows._replace(used=jnp.where(recompute, all_tiles, rows.used))
        # With shrinking, or in one block, a step leaves some residuals out of date.
        is_always_stale = self.decomposition.shrinks or self.decomposition.is_one_block
        # Otherwise only an interior-point solve does. After SMO the move is set to zero, which skips the product.
        has_stale_rows = True if is_always_stale else ~jnp.all(end.active)
        # To recompute is to update from β = 0, where the residual is −y·linear.
        move = jnp.where(recompute, end.beta, jnp.where(has_stale_rows, end.beta - self.beta, 0))
        base = jnp.where(recompute, -dual.signs * dual.linear, self.residual)
        return jnp.where(recompute | ~end.active, base - dual.times(move, rows), end.residual)

    def ending_at(self, beta: Array, blocks: Any = 0) -> StepEnd:
        """End the step at ``beta`` with no residual up to date, as if every variable had been shrunk."""
        dual = self.dual
        height = sizes().height
        zero = jnp.zeros_like(self.target)
        all_rows = tiled(jnp.arange(dual.rows, dtype=jnp.int32), height, dual.rows)
        # An infinite drift asks to recompute the gradient, which a stored matrix makes as cheap as an update.
        drift = zero + jnp.inf if self.decomposition.is_one_block else inner((beta - self.beta) ** 2, self.diagonal)
        return StepEnd(
            beta=beta,
            residual=self.residual,
            active=jnp.zeros(len(beta), bool),
            shrunk_rows=Tiles(all_rows, tiles_for(dual.unpadded_rows, height)) if self.decomposition.shrinks else None,
            violation=zero,
            drift=drift,
            blocks=jnp.int32(blocks),
        )

    def _block(self, beta: Array, residual: Array, index: Array | None, active: Any = True) -> Block:
        """Return the subproblem on ``index``, or on all the variables for None. Its bounds fix any shrunk variable."""
        dual = self.dual
        lower, upper = (jnp.where(active, bound, beta) for bound in dual.bounds)
        signs = dual.signs
        if index is not None:
            beta, residual, signs, lower, upper = (gather(v, index) for v in (beta, residual, signs, lower, upper))
        matrix = dual.block(index)
        diagonal = dual.diagonal() if index is None else jnp.diagonal(matrix)
        return Block(matrix, diagonal, beta, residual, lower, upper, Groups(signs, dual.groups.count))

    def _shrinking_scores(self, max_rates: Array) -> Array:
        """Score the variables. Those with the highest scores are shrunk first.

        The free variables and the worst violators get 0, and always stay active.
        Other violators get a score below 1, and variables that violate nothing get 1 or more.
        """
        dual = self.dual
        scores = 1 + _kkt_slack(dual, self.beta, self.residual, True, max_rates) / max_violation(max_rates)
        is_free = _is_free(dual, self.beta)
        scores = jnp.maximum(scores, dual.eps)  # so that only the variables chosen below get 0
        scores = jnp.where(is_free, 0, scores)
        worst = _worst_violators(dual, self.beta, self.residual, True, max_rates, self.decomposition.block_size)
        return scatter(scores, worst, 0)

    def _shrink(self, max_rates: Array) -> tuple[Any, Tiles | None, Tiles | None]:
        """Return the mask of the active variables, their rows, and the shrunk rows."""
        if not self.decomposition.shrinks:
            return True, None, None
        dual = self.dual
        height = sizes().height
        row_scores = jnp.min(self._shrinking_scores(max_rates).reshape(-1, dual.rows), axis=0)
        is_real = jnp.arange(dual.rows) < dual.unpadded_rows
        row_scores = jnp.where(is_real, jnp.fmin(row_scores, 1 / dual.eps), jnp.inf)  # so that the padding sorts last
        free_count, violator_count = counts(row_scores == 0, row_scores <= 1)
        active_count = jnp.minimum(violator_count, jnp.maximum(2 * free_count, self.decomposition.active_rows))
        active_tiles = tiles_for(active_count, height)

        tiles = tiled(coarse_argsort(row_scores), height, dual.rows)
        in_active_tile = jnp.broadcast_to(jnp.arange(len(tiles))[:, None] < active_tiles, tiles.shape)
        is_active = jnp.zeros(dual.rows, bool).at[tiles].set(in_active_tile, mode="drop")
        real_tiles = tiles_for(dual.unpadded_rows, height)
        shrunk_first = take(tiles, (jnp.arange(len(tiles)) + active_tiles) % real_tiles)
        return dual.by_variable(is_active), Tiles(tiles, active_tiles), Tiles(shrunk_first, real_tiles - active_tiles)


def _select_working_set(dual: Dual, state: _BlockLoop, active: Any, size: int) -> tuple[Array, Array]:
    """Return the next block's indices, and the new ``last_violated``.

    The worst violators come first, then the free variables, then other violators.
    Among the free variables, those that were worst violators most recently come first.
    """
    worst = _worst_violators(dual, state.beta, state.residual, active, state.max_rates, size)
    last_violated = scatter(state.last_violated, worst, state.blocks.astype(jnp.float32) + 1)
    is_worst = last_violated > state.blocks
    is_preferred = _is_free(dual, state.beta) | is_worst
    # Preferred variables rank by the last block that took them as worst violators. The 2 puts them before all others.
    priority = jnp.where(is_preferred, 2 + last_violated, 0)
    slack = _kkt_slack(dual, state.beta, state.residual, active, state.max_rates)
    # For a violator this is in [−½, 0), so it only orders variables of equal priority, the worst first.
    tie_break = slack / state.violation / 2
    return least(tie_break - priority, size), last_violated


def _worst_violators(dual: Dual, beta: Array, residual: Array, active: Any, max_rates: Array, size: int) -> Array:
    """Return the indices of the largest descent rates, equally many for each group and direction.

    Chosen by slack alone, the variables that can rise could crowd out those that can fall.
    """
    rates = jnp.stack(dual.descent_rates(beta, residual, active)) - max_rates[..., None]  # so float32 tells them apart
    rates = jnp.where(dual.groups.members[:, None], rates, -jnp.inf)
    return least(-rates, size // _VIOLATORS_DIVISOR // dual.groups.count)


def _is_free(dual: Dual, beta: Array) -> Array:
    return (beta != 0) & (jnp.abs(beta) < dual.upper)


def _kkt_slack(dual: Dual, beta: Array, residual: Array, active: Any, max_rates: Array) -> Array:
    """Return minus the largest violation of any pair that each variable is in. It is negative for a violator."""
    up, down = dual.descent_rates(beta, residual, active)
    max_up, max_down = map(dual.groups.broadcast, max_rates.T)
    return -jnp.maximum(up + max_down, down + max_up)
