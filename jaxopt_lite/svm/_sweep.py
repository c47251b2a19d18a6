"""The work within one step of the working-set method, in the signed variables ``β = y·α``."""

from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from .._data.arrays import counts, gather, inner, reductions, scatter, take
from .._jax.control import while_loop
from .._linalg.tiles import Tiles, in_order, least, tiled, tiles_for
from ._block import Block, pair_steps
from ._cache import Cache
from ._dual import Dual, violation
from ._gram import Columns, Tiled
from ._groups import Groups
from ._interior_point import interior_point
from ._plan import Plan
from ._sizes import sizes

_ENTRIES_A_STEP = 2e9  # of the kernel matrix: a step takes seconds at most, so that Ctrl-C is heard

# How far each level reduces the violation, before the one above it looks again.
_ACTIVE_REDUCTION = 16  # among the active variables. Those set aside may come back, so more would be wasted
_BLOCK_REDUCTION = 32  # within a block
_INTERIOR_POINT_MARGIN = 16  # below the target, since the solve of a large block is too costly to repeat
_PAIRS_A_VARIABLE = 4  # the most pair steps on a block, for each of its variables
_PAIRS_A_VARIABLE_IN_ONE_BLOCK = 100  # they then take about as long as an interior-point solve
_VIOLATORS_SHARE = 3  # a block takes its size over this of the worst violators on each side


class Sweep(NamedTuple):
    """What a step did to the active variables."""

    beta: Array
    residual: Array  # minus the gradient; up to date for the active variables only
    active: Array
    others: Tiles | None  # the rows of the other variables, and then those of the active ones
    violation: Array  # among the active variables, or 0 if it is not known
    drift: Array  # Σ move²·Kᵢᵢ
    blocks: Array  # that were solved by pair steps


class _Blocks(NamedTuple):
    beta: Array
    residual: Array
    steepest: Array  # see `Dual.steepest`
    recency: Array  # the block at which each variable last entered for its violation
    drift: Array
    solved: Array  # blocks
    entries: Array  # of the kernel matrix, computed so far
    cache: Cache | None

    @property
    def violation(self) -> Array:
        return violation(self.steepest)


class Start(NamedTuple):
    """The start of a step, which aims for a violation of ``target``."""

    dual: Dual
    beta: Array
    residual: Array
    diagonal: Array  # of the kernel matrix
    target: Array
    plan: Plan

    def by_pairs(self, most_blocks: Array) -> Sweep:
        if self.plan.is_one_block:
            block = self._cut(self.beta, self.residual, None)
            most_pairs = jnp.where(most_blocks > 0, _PAIRS_A_VARIABLE_IN_ONE_BLOCK * len(self.beta), 0)
            return self.jump(block.balanced(pair_steps(block, self.target, most_pairs)), most_blocks)

        dual, size = self.dual, self.plan.block
        steepest = dual.steepest(self.beta, self.residual)
        active, rows, others = self._active(steepest)
        goal = self.target if rows is None else jnp.maximum(self.target, violation(steepest) / _ACTIVE_REDUCTION)
        height = dual.rows if rows is None else rows.used * sizes().height

        def going(at: _Blocks) -> Array:
            return (at.violation > goal) & (at.solved < most_blocks) & (at.entries <= _ENTRIES_A_STEP)

        def solve_block(at: _Blocks) -> _Blocks:
            index, recency = _choose(dual, at, active, size)
            block = self._cut(at.beta, at.residual, index, active)
            tol = jnp.maximum(goal / 2, at.violation / _BLOCK_REDUCTION)
            solved = block.balanced(pair_steps(block, tol, _PAIRS_A_VARIABLE * size))
            move = solved - block.beta
            if at.cache is None or rows is None:
                product, cache = dual.gram.times(Columns.of(move, dual.row_of(index)), rows), None
            else:
                product, cache = at.cache.times(cast(Tiled, dual.gram), dual.row_of(index), move, rows)
            beta, residual = scatter(at.beta, index, solved), at.residual - dual.by_variable(product)
            drift, moved = reductions([move**2 * gather(self.diagonal, index), (move != 0).astype(move.dtype)], [])
            return _Blocks(
                beta=beta,
                residual=residual,
                steepest=dual.steepest(beta, residual, active),
                recency=recency,
                drift=at.drift + drift,
                solved=at.solved + 1,
                entries=at.entries + height * moved,
                cache=cache,
            )

        zero, recency = jnp.zeros_like(goal), jnp.zeros(len(self.beta), jnp.float32)
        cache = Cache.empty(dual.rows, self.plan.cache, goal.dtype) if self.plan.cache else None
        first = _Blocks(self.beta, self.residual, steepest, recency, zero, jnp.int32(0), zero, cache)
        end = while_loop(going, solve_block, first)
        active = jnp.broadcast_to(active, recency.shape)
        return Sweep(end.beta, end.residual, active, others, end.violation, end.drift, end.solved)

    def by_interior_point(self) -> Sweep:
        """On the free variables, and then the nearest to being free, as many as a large block holds."""
        index = None
        if len(self.beta) > self.plan.large_block:
            index = least(self._rank(self.dual.steepest(self.beta, self.residual)), self.plan.large_block)
        solved = interior_point(self._cut(self.beta, self.residual, index), self.target / _INTERIOR_POINT_MARGIN)
        return self.jump(solved if index is None else scatter(self.beta, index, solved))

    def residual_after(self, sweep: Sweep, afresh: Array) -> Array:
        """For every variable: by catching up with the step's moves, or else from the start."""
        dual, rows = self.dual, sweep.others
        if rows is not None:
            rows = rows._replace(used=jnp.where(afresh, tiles_for(dual.length, sizes().height), rows.used))
        is_behind = True if self.plan.active or self.plan.is_one_block else ~jnp.all(sweep.active)
        move = jnp.where(afresh, sweep.beta, jnp.where(is_behind, sweep.beta - self.beta, 0))
        base = jnp.where(afresh, -dual.signs * dual.linear, self.residual)
        return jnp.where(afresh | ~sweep.active, base - dual.times(move, rows), sweep.residual)

    def jump(self, beta: Array, blocks: Any = 0) -> Sweep:
        """A step of one block, after which no residual is up to date."""
        length, height, zero = self.dual.length, sizes().height, jnp.zeros_like(self.target)
        places = tiled(jnp.arange(self.dual.rows, dtype=jnp.int32), height, self.dual.rows)
        return Sweep(
            beta=beta,
            residual=self.residual,
            active=jnp.zeros(len(beta), bool),
            others=Tiles(places, tiles_for(length, height)) if self.plan.active else None,
            violation=zero,
            # From a stored matrix, a fresh gradient costs no more than an update.
            drift=zero + jnp.inf if self.plan.is_one_block else inner((beta - self.beta) ** 2, self.diagonal),
            blocks=jnp.int32(blocks),
        )

    def _cut(self, beta: Array, residual: Array, index: Array | None, may_move: Any = True) -> Block:
        dual = self.dual
        vectors = beta, residual, dual.signs, *(jnp.where(may_move, bound, beta) for bound in dual.bounds)
        beta, residual, signs, lower, upper = vectors if index is None else (gather(v, index) for v in vectors)
        matrix = dual.block(index)
        diagonal = dual.diagonal() if index is None else jnp.diagonal(matrix)
        return Block(matrix, diagonal, beta, residual, lower, upper, Groups(signs, dual.groups.count))

    def _rank(self, steepest: Array) -> Array:
        """0 for the free variables and the worst violators, up to 1 for the other violators, and more for the rest."""
        dual, size = self.dual, self.plan.block
        shares = 1 + _slack(dual, self.beta, self.residual, True, steepest) / violation(steepest)
        ranks = jnp.where(_free(dual, self.beta), 0, jnp.maximum(shares, dual.eps))
        return scatter(ranks, _worst(dual, self.beta, self.residual, True, steepest, size), 0)

    def _active(self, steepest: Array) -> tuple[Any, Tiles | None, Tiles | None]:
        """The variables that this step may move, their rows, and the other rows."""
        if not self.plan.active:
            return True, None, None
        dual, height = self.dual, sizes().height
        ranks = jnp.min(self._rank(steepest).reshape(-1, dual.rows), axis=0)
        ranks = jnp.where(jnp.arange(dual.rows) < dual.length, jnp.fmin(ranks, 1 / dual.eps), jnp.inf)
        free, violators = counts(ranks == 0, ranks <= 1)
        used = tiles_for(jnp.minimum(violators, jnp.maximum(2 * free, self.plan.active)), height)
        places = tiled(in_order(ranks), height, dual.rows)
        is_used = jnp.broadcast_to(jnp.arange(len(places))[:, None] < used, places.shape)
        active = jnp.zeros(dual.rows, bool).at[places].set(is_used, mode="drop")
        needed = tiles_for(dual.length, height)
        others = Tiles(take(places, (jnp.arange(len(places)) + used) % needed), needed - used)
        return dual.by_variable(active), Tiles(places, used), others


def _choose(dual: Dual, at: _Blocks, active: Any, size: int) -> tuple[Array, Array]:
    """The worst violators on either side, then the free variables that were chosen last, then the other violators."""
    worst = _worst(dual, at.beta, at.residual, active, at.steepest, size)
    recency = scatter(at.recency, worst, at.solved.astype(jnp.float32) + 1)
    rank = jnp.where(_free(dual, at.beta) | (recency > at.solved), 2 + recency, 0)
    slack = _slack(dual, at.beta, at.residual, active, at.steepest)
    return least(slack / at.violation / 2 - rank, size), recency


def _worst(dual: Dual, beta: Array, residual: Array, active: Any, steepest: Array, size: int) -> Array:
    """A block's share of the steepest descents of each kind. By slack alone, one kind could crowd out the other."""
    descents = jnp.stack(dual.descents(beta, residual, active)) - steepest[..., None]  # so float32 tells them apart
    descents = jnp.where(dual.groups.members[:, None], descents, -jnp.inf)
    return least(-descents, size // _VIOLATORS_SHARE // dual.groups.count)


def _free(dual: Dual, beta: Array) -> Array:
    return (beta != 0) & (jnp.abs(beta) < dual.upper)


def _slack(dual: Dual, beta: Array, residual: Array, active: Any, steepest: Array) -> Array:
    """How far each variable is from violating the KKT conditions with its worst partner. Negative if it does."""
    rising, falling = dual.descents(beta, residual, active)
    steepest_rising, steepest_falling = map(dual.groups.spread, steepest.T)
    return -jnp.maximum(rising + steepest_falling, falling + steepest_rising)
