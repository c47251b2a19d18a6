"""The SVM's own solver: decomposition with shrinking (Joachims, 1999), on blocks of many variables."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Trial
from .._core.result import Status, status_if
from .._core.solver import Proposal, Solver, Update
from .._data.arrays import reductions
from .._jax.control import in_turn, when
from .._jax.module import static
from . import _sweep
from ._dual import Dual
from ._plan import Plan
from ._sizes import LOCKSTEP_VARIABLES
from ._stopping import KKT

_MAX_IDLE_STEPS = 3
_IDLE_ROUNDINGS = 4  # a step that ends within so many of the gradient's rounding errors has nothing left to gain
_ROUNDING_SHARE = 0.25  # of that error, below which no step aims

# The time that pair steps get before an interior-point solve, in blocks.
_BLOCK_COST = 2**18  # for each of its variables, where that solve costs the cube of its side
_MIN_BLOCKS = 2
_FIRST_SWEEPS = 4  # over all the variables, before the first such solve
_AFTER_POOR_GAIN = 3  # a factor, if that solve gained less than the pair steps before it


class WorkingSetState(NamedTuple):
    drift: Array  # Σ move²·Kᵢᵢ over all that was added to the gradient since it was computed afresh
    blocks_left: Array  # to be solved by pair steps before the next interior-point solve
    gain: Array  # in value, since the last one
    idle_steps: Array  # that did not move, or ended on a fresh gradient whose rounding error is more than tol


class WorkingSet(Solver[Dual]):
    """A step picks the free variables and the worst violators, and solves blocks of them by pair steps.

    It ends when their violation has fallen well below that of its start. It then brings the whole gradient up to
    date, so that what the loop sees is true. Where pair steps are slow, because the kernel matrix is
    ill-conditioned, some steps are instead an interior-point solve of one large block.
    """

    rule: KKT
    plan: Plan = static()
    # Whether the next step is an interior-point solve, if the caller knows. The other kind is then not compiled.
    use_interior_point: bool | None = static(default=None)

    def _init(self, problem: Dual, point: Point, warm: None) -> WorkingSetState:
        blocks = self._cost_in_blocks(point.x) + _FIRST_SWEEPS * (point.x.size // self.plan.block)
        zero = jnp.zeros_like(point.value)
        return WorkingSetState(zero, jnp.int32(blocks), zero, jnp.int32(0))

    def _cost_in_blocks(self, x: Array) -> int:
        """Of one interior-point solve, roughly."""
        side, block = min(self.plan.large_block, x.size), self.plan.block
        return _MIN_BLOCKS + int(side**3 / (_BLOCK_COST * block))

    def _propose(self, problem: Dual, point: Point, state: WorkingSetState) -> Proposal:
        step = in_turn(WorkingSet._step) if point.x.size > LOCKSTEP_VARIABLES else WorkingSet._step
        return step(self, problem, point, state)

    def _update(self, problem: Dual, state: WorkingSetState, trial: Trial) -> Update:
        return Update(state, trial.distance, status_if(state.idle_steps > _MAX_IDLE_STEPS, Status.STALLED))

    def _step(self, dual: Dual, point: Point, state: WorkingSetState) -> Proposal:
        dual = dual.stored() if self.plan.is_one_block else dual
        limits = self.rule.limits(dual, point)
        wants_all_digits = self.rule.is_tight & self.plan.is_one_block  # where they cost little
        target = jnp.maximum(jnp.where(wants_all_digits, 0, limits.allowed / 2), _ROUNDING_SHARE * limits.rounding)
        beta, residual = dual.signs * point.x, -dual.signs * point.gradient
        start = _sweep.Start(dual, beta, residual, self.rule.diagonal, target, self.plan)

        use_interior_point: Any = self.use_interior_point
        if use_interior_point is None:
            # Under vmap, a member that has finished takes steps too, and must not ask for the costly kind.
            use_interior_point = (state.blocks_left <= 0) & (dual.violation(point.x, point.gradient) > limits.allowed)
            sweep = when(use_interior_point, lambda _: start.by_interior_point(), start.jump(beta))
            sweep = when(~use_interior_point, lambda _: start.by_pairs(state.blocks_left), sweep)
        else:
            sweep = start.by_interior_point() if use_interior_point else start.by_pairs(state.blocks_left)

        # No claim may rest on a gradient that has drifted, or on the luck of one that is only rounding error.
        drift, is_noisy = state.drift + sweep.drift, limits.rounding > limits.allowed
        may_claim = sweep.violation <= jnp.maximum(limits.allowed, target)
        afresh = may_claim & (~(self.rule.product_rounding(drift) <= limits.allowed / 2) | is_noisy)
        alpha, gradient = jnp.abs(sweep.beta), -dual.signs * start.residual_after(sweep, afresh)
        move = alpha - point.x
        terms = [dual.value_terms(alpha, gradient), -(point.gradient + gradient) * move / 2, abs(move)]
        value, gain, distance = reductions(terms, [])

        # The two methods get equal time, unless the interior point gained less in it than the pair steps before.
        allowance = self._cost_in_blocks(alpha) * jnp.where(gain < state.gain, jnp.int32(_AFTER_POOR_GAIN), 1)
        is_at_noise = dual.violation(alpha, gradient) <= _IDLE_ROUNDINGS * limits.rounding
        following = WorkingSetState(
            drift=jnp.where(afresh, 0, drift),
            blocks_left=jnp.where(use_interior_point, allowance, state.blocks_left - sweep.blocks),
            gain=jnp.where(use_interior_point, 0, state.gain + gain),
            idle_steps=state.idle_steps + ((distance == 0) | (afresh & is_noisy & is_at_noise)),
        )
        return Proposal(alpha, following, (value, gradient))
