"""The SVM's own solver: blocks of variables, solved in turn, among those that are still in doubt."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Trial
from .._core.solver import Solver, Update, cannot_move, stalled_if
from .._data.arrays import inner
from .._jax.control import select, when, while_loop
from . import _block
from ._dual import KKT, Dual, sides
from ._gram import sizes

_ENTRIES_A_STEP = 2e9  # of the kernel matrix: a step takes seconds at most, so that Ctrl-C is heard

_PAIRS, _CATCH_UP, _AFRESH, _DONE = range(4)  # the phases of a step


class Effort(NamedTuple):
    drift: Array  # Σ move²·Kᵢᵢ over all that was added to the gradient since it was computed afresh
    credit: Array  # blocks to be solved by pair steps before the next interior-point solve
    gain: Array  # in value, since the last one
    misses: Array  # how often a fresh gradient was only rounding error, but that was more than tol


class Sweep(NamedTuple):
    """The state within a step, in the signed variables ``β = y·α``."""

    phase: Array
    beta: Array
    pull: Array  # minus the gradient; up to date in the active rows only, until the step has caught up
    slack: Array
    recency: Array  # the trip at which each variable last entered a block for its violation
    drift: Array
    trips: Array
    entries: Array  # of the kernel matrix, computed so far
    fresh: Array  # whether the gradient was computed afresh

    @property
    def violation(self) -> Array:
        return -jnp.min(self.slack)


class WorkingSet(Solver):
    """A step sets aside the variables that are firmly at a bound, and solves blocks of the others by pair steps.

    It ends when they are solved, or when half of them could be set aside too. It then brings the whole gradient
    up to date, so that what the loop sees is true. Where pair steps are slow, because the kernel matrix is
    ill-conditioned, some steps are instead an interior-point solve of one large block.
    """

    rule: KKT
    large_block: int
    # Whether the next step is an interior-point solve, if the caller knows. The other kind is then not compiled.
    drastic: bool | None = dataclasses.field(default=None, metadata={"static": True})

    def _start(self, problem: Any, point: Point) -> Effort:
        credit, zero = self._patience(point.x) + 4 * (point.x.size // sizes().block), jnp.zeros_like(point.value)
        return Effort(zero, jnp.int32(credit), zero, jnp.int32(0))

    def _patience(self, x: Array) -> int:
        """About how many blocks cost as much as one interior-point solve."""
        return 2 + int((min(self.large_block, x.size) / sizes().block) ** 3)

    def _try(self, problem: Any, point: Point, state: Effort) -> tuple[Trial, Effort]:
        dual: Dual = problem.function
        signs, start, pull = dual.signs, dual.signs * point.x, -dual.signs * point.gradient
        allowed, floor = self.rule.allowed(point.x), self.rule.floor(point.x)
        target, slack = jnp.maximum(allowed / 2, floor / 4), _slack(dual, start, pull, True)
        recency, zero = jnp.zeros(len(start), jnp.float32), jnp.zeros_like(target)
        sweep = Sweep(jnp.int32(_PAIRS), start, pull, slack, recency, state.drift, jnp.int32(0), zero, jnp.bool_(False))

        drastic = state.credit <= 0 if self.drastic is None else self.drastic
        sweep = _if(drastic, lambda: self._solve_large_block(dual, sweep, target), sweep)
        fewest = sizes().height  # a tile of rows costs the same whether or not it is full
        active = (slack <= 0).at[_least(slack, fewest)].set(True) & ~jnp.bool_(drastic)
        count = jnp.sum(active)
        # The rows that were set aside may come back, so the others are not worth solving to the end at once.
        goal = jnp.maximum(target, sweep.violation / 100 * (count < len(start)))

        def trip(old: Sweep) -> Sweep:
            """Each phase needs one product with the kernel matrix. They share its code, which is slow to compile."""
            pairs, afresh = old.phase == _PAIRS, old.phase == _AFRESH
            new = _if(not self.drastic and pairs, lambda: _solve_block(dual, old, active, goal), old)
            move = new.beta - jnp.where(pairs, old.beta, jnp.where(afresh, 0, start))
            rows = jnp.where(pairs, active, ~active | afresh)
            base = jnp.where(pairs, old.pull, -signs * jnp.where(afresh, dual.linear, point.gradient))
            pull = jnp.where(rows, base - dual.times(move, rows), old.pull)
            new = new._replace(
                pull=pull,
                slack=_slack(dual, new.beta, pull, active | ~pairs),
                drift=jnp.where(afresh, 0, old.drift + pairs * jnp.sum(move**2 * self.rule.diagonal)),
                entries=old.entries + count * jnp.sum(move != 0, dtype=move.dtype),
                fresh=afresh,
            )
            shrunk = 2 * jnp.maximum(jnp.sum(new.slack <= 0), fewest // 2) < count
            tired = (new.trips >= state.credit) | (new.entries > _ENTRIES_A_STEP)
            going = pairs & (new.violation > goal) & ~shrunk & ~tired
            # No claim may rest on a gradient that has drifted, or on the luck of one that is only rounding error.
            claimed = new.violation <= jnp.maximum(allowed, target)
            doubtful = claimed & ((self.rule.noise(new.drift) > allowed / 2) | (floor > allowed))
            return new._replace(phase=jnp.where(going, _PAIRS, jnp.where(pairs | doubtful, old.phase + 1, _DONE)))

        sweep = while_loop(lambda sweep: sweep.phase < _DONE, trip, sweep)
        alpha, gradient = jnp.abs(sweep.beta), -signs * sweep.pull
        trial = problem.compare(alpha, dual.value(alpha, gradient), gradient, point)

        # The two methods get equal time, unless the interior point gained less in it than the pair steps before.
        gain = -(trial.before + trial.after) / 2
        patience = self._patience(alpha) * jnp.where(gain < state.gain, jnp.int32(3), 1)
        credit, gain = select(drastic, (patience, zero), (state.credit - sweep.trips, state.gain + gain))
        futile = jnp.where(trial.distance > 0, sweep.fresh & (floor > allowed), True)
        return trial, Effort(sweep.drift, credit, gain, state.misses + futile)

    def _solve_large_block(self, dual: Dual, sweep: Sweep, target: Array) -> Sweep:
        index = _least(sweep.slack - sweep.violation * _free(dual, sweep.beta), self.large_block)
        block = _cut(dual, sweep, index, jnp.ones_like(sweep.beta, bool))
        beta = sweep.beta.at[index].set(_block.interior_point(block, target / 16))
        drift = sweep.drift + inner((beta - sweep.beta) ** 2, self.rule.diagonal)
        return sweep._replace(phase=jnp.int32(_CATCH_UP), beta=beta, drift=drift)

    def _accepts(self, problem: Any, state: Effort, trial: Trial) -> Array:
        return trial.point.finite

    def _advance(self, problem: Any, point: Point, state: Effort, trial: Trial) -> Update:
        return Update(state, trial.distance, halt=stalled_if(state.misses > 3))

    def _retry(self, problem: Any, point: Point, state: Effort, trial: Trial) -> Update:
        return Update(state, halt=cannot_move(trial))


def _if(flag: Any, update: Callable[[], Sweep], sweep: Sweep) -> Sweep:
    if isinstance(flag, bool):
        return update() if flag else sweep
    return when(flag, lambda _: update(), sweep)


def _solve_block(dual: Dual, sweep: Sweep, active: Array, goal: Array) -> Sweep:
    index, recency = _choose(dual, sweep, active)
    block, tol = _cut(dual, sweep, index, active), jnp.maximum(goal / 2, sweep.violation / 32)
    beta = _block.balanced(_block.pair_steps(block, tol, 4 * sizes().block), block)
    return sweep._replace(beta=sweep.beta.at[index].set(beta), recency=recency, trips=sweep.trips + 1)


def _choose(dual: Dual, sweep: Sweep, active: Array) -> tuple[Array, Array]:
    """The worst violators on either side, then the free variables that were chosen last, then the other violators."""
    if len(active) <= (size := sizes().block):
        return jnp.arange(len(active)), sweep.recency
    both = _sides(dual, sweep.beta, sweep.pull, active)
    both -= jnp.max(both, axis=1, keepdims=True)  # so that float32 tells them apart
    recency = sweep.recency.at[_least(-both, size // 4)].set(sweep.trips.astype(jnp.float32) + 1)
    rank = jnp.where(_free(dual, sweep.beta) | (recency > sweep.trips), 2 + recency, 0)
    return _least(sweep.slack / sweep.violation / 2 - rank, size), recency


def _cut(dual: Dual, sweep: Sweep, index: Array, active: Array) -> _block.Block:
    beta = sweep.beta[index]
    lower, upper = (jnp.where(active[index], bound[index], beta) for bound in dual.bounds)
    return _block.Block(dual.block(index), beta, sweep.pull[index], lower, upper)


def _least(scores: Array, size: int) -> Array:
    if size >= scores.shape[-1]:
        return jnp.arange(len(scores))
    return lax.top_k(-scores.astype(jnp.float32), size)[1]  # XLA has a fast top_k for float32 only


def _free(dual: Dual, beta: Array) -> Array:
    return (beta != 0) & (jnp.abs(beta) < dual.upper)


def _sides(dual: Dual, beta: Array, pull: Array, active: Any) -> Array:
    return jnp.where(active, sides(beta, pull, *dual.bounds), -jnp.inf)


def _slack(dual: Dual, beta: Array, pull: Array, active: Any) -> Array:
    """How far each variable is from violating the KKT conditions with its worst partner. Negative if it does."""
    both = _sides(dual, beta, pull, active)
    rising, falling = both + jnp.max(both, axis=1, keepdims=True)[::-1]
    return -jnp.maximum(rising, falling)
