"""The SVM's own solver: decomposition with shrinking (Joachims, 1999), on blocks of many variables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Trial
from .._core.result import Status, status_if
from .._core.solver import Proposal, Solver, Update
from .._data.arrays import inner
from .._jax.control import when, while_loop
from .._jax.module import static
from . import _block
from ._dual import Dual
from ._gram import sizes
from ._stopping import KKT

_ENTRIES_A_STEP = 2e9  # of the kernel matrix: a step takes seconds at most, so that Ctrl-C is heard
_MAX_IDLE_STEPS = 3

# How far each level reduces the violation, before the one above it looks again.
_ACTIVE_REDUCTION = 100  # among the active variables. Those set aside may come back, so more would be wasted
_BLOCK_REDUCTION = 32  # within a block
_INTERIOR_POINT_MARGIN = 16  # below the target, since the solve of a large block is too costly to repeat
_ROUNDING_SHARE = 0.25  # of the gradient's expected rounding error, below which no step aims
_PAIRS_A_VARIABLE = 4  # the most pair steps on a block, for each of its variables
_VIOLATORS_SHARE = 4  # a block takes its size over this of the worst violators on each side

# The time that pair steps get before an interior-point solve, in blocks.
_MIN_BLOCKS = 2
_FIRST_SWEEPS = 4  # over all the variables, before the first such solve
_AFTER_POOR_GAIN = 3  # a factor, if that solve gained less than the pair steps before it

_PAIRS, _CATCH_UP, _AFRESH, _DONE = range(4)  # the phases of a step


class WorkingSetState(NamedTuple):
    drift: Array  # Σ move²·Kᵢᵢ over all that was added to the gradient since it was computed afresh
    blocks_left: Array  # to be solved by pair steps before the next interior-point solve
    gain: Array  # in value, since the last one
    idle_steps: Array  # that did not move, or ended on a fresh gradient whose rounding error is more than tol


class Sweep(NamedTuple):
    """The state within a step, in the signed variables ``β = y·α``."""

    phase: Array
    beta: Array
    residual: Array  # minus the gradient; up to date in the active rows only, until the step has caught up
    slack: Array  # see `_slack`
    recency: Array  # the block at which each variable last entered for its violation
    drift: Array
    blocks: Array  # solved so far
    entries: Array  # of the kernel matrix, computed so far
    is_fresh: Array  # whether the gradient was computed afresh

    @property
    def violation(self) -> Array:
        return -jnp.min(self.slack)


class WorkingSet(Solver[Dual]):
    """A step sets aside the variables that are firmly at a bound, and solves blocks of the others by pair steps.

    It ends when they are solved, or when half of them could be set aside too. It then brings the whole gradient
    up to date, so that what the loop sees is true. Where pair steps are slow, because the kernel matrix is
    ill-conditioned, some steps are instead an interior-point solve of one large block.
    """

    rule: KKT
    large_block: int
    # Whether the next step is an interior-point solve, if the caller knows. The other kind is then not compiled.
    use_interior_point: bool | None = static(default=None)

    def _init(self, problem: Dual, point: Point, warm: None) -> WorkingSetState:
        blocks = self._cost_in_blocks(point.x) + _FIRST_SWEEPS * (point.x.size // sizes().block)
        zero = jnp.zeros_like(point.value)
        return WorkingSetState(zero, jnp.int32(blocks), zero, jnp.int32(0))

    def _cost_in_blocks(self, x: Array) -> int:
        """Of one interior-point solve, roughly."""
        return _MIN_BLOCKS + int((min(self.large_block, x.size) / sizes().block) ** 3)

    def _propose(self, problem: Dual, point: Point, state: WorkingSetState) -> Proposal:
        allowed, rounding = self.rule.allowed(point.x), self.rule.gradient_rounding(point.x)
        use_interior_point = state.blocks_left <= 0 if self.use_interior_point is None else self.use_interior_point
        sweep = self._sweep(problem, point, state, use_interior_point, allowed, rounding)
        alpha, gradient = jnp.abs(sweep.beta), -problem.signs * sweep.residual

        # The two methods get equal time, unless the interior point gained less in it than the pair steps before.
        gain = -inner(point.gradient + gradient, alpha - point.x) / 2
        allowance = self._cost_in_blocks(alpha) * jnp.where(gain < state.gain, jnp.int32(_AFTER_POOR_GAIN), 1)
        is_idle = jnp.all(alpha == point.x) | (sweep.is_fresh & (rounding > allowed))
        following = WorkingSetState(
            drift=sweep.drift,
            blocks_left=jnp.where(use_interior_point, allowance, state.blocks_left - sweep.blocks),
            gain=jnp.where(use_interior_point, 0, state.gain + gain),
            idle_steps=state.idle_steps + is_idle,
        )
        return Proposal(alpha, following, (problem.value(alpha, gradient), gradient))

    def _update(self, problem: Dual, state: WorkingSetState, trial: Trial) -> Update:
        return Update(state, trial.distance, status_if(state.idle_steps > _MAX_IDLE_STEPS, Status.STALLED))

    def _sweep(
        self, dual: Dual, point: Point, state: WorkingSetState, use_interior_point: Any, allowed: Array, rounding: Array
    ) -> Sweep:
        signs, start, residual = dual.signs, dual.signs * point.x, -dual.signs * point.gradient
        target, slack = jnp.maximum(allowed / 2, _ROUNDING_SHARE * rounding), _slack(dual, start, residual, True)
        sweep = Sweep(
            phase=jnp.int32(_PAIRS),
            beta=start,
            residual=residual,
            slack=slack,
            recency=jnp.zeros(len(start), jnp.float32),
            drift=state.drift,
            blocks=jnp.int32(0),
            entries=jnp.zeros_like(target),
            is_fresh=jnp.bool_(False),
        )
        sweep = _if(use_interior_point, lambda: self._solve_large_block(dual, sweep, target), sweep)
        fewest = sizes().height  # a tile of rows costs the same whether or not it is full
        active = (slack <= 0).at[_least(slack, fewest)].set(True) & ~jnp.bool_(use_interior_point)
        count = jnp.sum(active)
        goal = jnp.maximum(target, sweep.violation / _ACTIVE_REDUCTION * (count < len(start)))

        def next_phase(new: Sweep) -> Array:
            has_shrunk = 2 * jnp.maximum(jnp.sum(new.slack <= 0), fewest // 2) < count
            is_over_budget = (new.blocks >= state.blocks_left) | (new.entries > _ENTRIES_A_STEP)
            more_pairs = (new.phase == _PAIRS) & (new.violation > goal) & ~has_shrunk & ~is_over_budget
            # No claim may rest on a gradient that has drifted, or on the luck of one that is only rounding error.
            is_claim = new.violation <= jnp.maximum(allowed, target)
            is_doubtful = is_claim & ((self.rule.product_rounding(new.drift) > allowed / 2) | (rounding > allowed))
            return jnp.where(more_pairs, _PAIRS, jnp.where((new.phase == _PAIRS) | is_doubtful, new.phase + 1, _DONE))

        def run_phase(old: Sweep) -> Sweep:
            """Each phase needs one product with the kernel matrix. They share its code, which is slow to compile."""
            pairs, afresh = old.phase == _PAIRS, old.phase == _AFRESH
            new = _if(not self.use_interior_point and pairs, lambda: _solve_block(dual, old, active, goal), old)
            move = new.beta - jnp.where(pairs, old.beta, jnp.where(afresh, 0, start))
            rows = jnp.where(pairs, active, ~active | afresh)
            base = jnp.where(pairs, old.residual, -signs * jnp.where(afresh, dual.linear, point.gradient))
            residual = jnp.where(rows, base - dual.times(move, rows), old.residual)
            new = new._replace(
                residual=residual,
                slack=_slack(dual, new.beta, residual, active | ~pairs),
                drift=jnp.where(afresh, 0, old.drift + pairs * jnp.sum(move**2 * self.rule.diagonal)),
                entries=old.entries + count * jnp.sum(move != 0, dtype=move.dtype),
                is_fresh=afresh,
            )
            return new._replace(phase=next_phase(new))

        return while_loop(lambda sweep: sweep.phase < _DONE, run_phase, sweep)

    def _solve_large_block(self, dual: Dual, sweep: Sweep, target: Array) -> Sweep:
        index = _least(sweep.slack - sweep.violation * _free(dual, sweep.beta), self.large_block)
        block = _cut(dual, sweep, index, jnp.ones_like(sweep.beta, bool))
        beta = sweep.beta.at[index].set(_block.interior_point(block, target / _INTERIOR_POINT_MARGIN))
        drift = sweep.drift + inner((beta - sweep.beta) ** 2, self.rule.diagonal)
        return sweep._replace(phase=jnp.int32(_CATCH_UP), beta=beta, drift=drift)


def _if(flag: Any, update: Callable[[], Sweep], sweep: Sweep) -> Sweep:
    if isinstance(flag, bool):
        return update() if flag else sweep
    return when(flag, lambda _: update(), sweep)


def _solve_block(dual: Dual, sweep: Sweep, active: Array, goal: Array) -> Sweep:
    index, recency = _choose(dual, sweep, active)
    block, tol = _cut(dual, sweep, index, active), jnp.maximum(goal / 2, sweep.violation / _BLOCK_REDUCTION)
    beta = _block.balanced(_block.pair_steps(block, tol, _PAIRS_A_VARIABLE * sizes().block), block)
    return sweep._replace(beta=sweep.beta.at[index].set(beta), recency=recency, blocks=sweep.blocks + 1)


def _choose(dual: Dual, sweep: Sweep, active: Array) -> tuple[Array, Array]:
    """The worst violators on either side, then the free variables that were chosen last, then the other violators."""
    if len(active) <= (size := sizes().block):
        return jnp.arange(len(active)), sweep.recency
    descents = jnp.where(active, dual.descents(sweep.beta, sweep.residual), -jnp.inf)
    descents -= jnp.max(descents, axis=1, keepdims=True)  # so that float32 tells them apart
    recency = sweep.recency.at[_least(-descents, size // _VIOLATORS_SHARE)].set(sweep.blocks.astype(jnp.float32) + 1)
    rank = jnp.where(_free(dual, sweep.beta) | (recency > sweep.blocks), 2 + recency, 0)
    return _least(sweep.slack / sweep.violation / 2 - rank, size), recency


def _cut(dual: Dual, sweep: Sweep, index: Array, active: Array) -> _block.Block:
    beta = sweep.beta[index]
    lower, upper = (jnp.where(active[index], bound[index], beta) for bound in dual.bounds)
    return _block.Block(dual.block(index), beta, sweep.residual[index], lower, upper)


def _least(scores: Array, size: int) -> Array:
    if size >= scores.shape[-1]:
        return jnp.arange(len(scores))
    _, index = lax.top_k(-scores.astype(jnp.float32), size)  # XLA has a fast top_k for float32 only
    return index


def _free(dual: Dual, beta: Array) -> Array:
    return (beta != 0) & (jnp.abs(beta) < dual.upper)


def _slack(dual: Dual, beta: Array, residual: Array, active: Any) -> Array:
    """How far each variable is from violating the KKT conditions with its worst partner. Negative if it does."""
    descents = jnp.where(active, dual.descents(beta, residual), -jnp.inf)
    rising, falling = descents + jnp.max(descents, axis=1, keepdims=True)[::-1]
    return -jnp.maximum(rising, falling)
