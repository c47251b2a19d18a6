"""The SVM's default solver: a working-set method with shrinking (Joachims, 1999), whose subproblems go to SMO.

It works in the signed variables ``β = y·α``, with the residual ``r = −y·∇f`` of the dual objective ``f``. Among
variables whose sum is fixed, raising ``βᵢ`` and lowering ``βⱼ`` by as much decreases ``f`` at the rate ``rᵢ − rⱼ``.
The largest such rate is the KKT violation of the *maximal violating pair*, which is 0 at a solution:

    violation = max {rᵢ : βᵢ < upperᵢ} − min {rⱼ : βⱼ > lowerⱼ}

A *group* is a set of variables with a fixed sum. A *row* is a sample, which has two variables in regression.
Rows are shrunk in *tiles* of a fixed height.

One step of the solver (`_step.py`) is:

1. Shrink: keep the free variables and the worst violators *active*, and fix the others for this step. As in LIBSVM,
   an active variable is one that is not shrunk, and not one whose bound is active.
2. Select a working set, or *block*, of active variables: the worst violators, then the free variables.
   Among the free variables, those that were worst violators most recently come first.
3. Solve the dual on that block by sequential minimal optimisation (SMO), which minimises exactly over one pair at a
   time, with the second-order selection of Fan, Chen and Lin (2005). See `_block.py`.
4. Update ``r`` on the active rows, and return to 2 until their violation has fallen by a fixed factor or a budget ends.
5. Update ``r`` on the other rows, so that the stopping rule (`_stopping.py`) sees the true gradient.

SMO is slow on an ill-conditioned kernel matrix. So whenever it has used up a budget of blocks, the next step replaces
1 to 4 with an interior-point solve of one large block (`_interior_point.py`). A small problem is a single block, on a
stored kernel matrix. `_decomposition.py` chooses all the sizes.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Trial
from .._core.result import Status, status_if
from .._core.solver import Proposal, Solver, Update
from .._core.stopping.stall import Progress
from .._data.arrays import reductions
from .._jax.control import in_turn, select, when
from .._jax.module import static
from ._decomposition import Decomposition
from ._dual import Dual
from ._sizes import MAX_LOCKSTEP_VARIABLES
from ._step import Step
from ._stopping import ViolationRule

_PATIENCE = 3  # steps that do not move, or that end in noise above the tolerance
# Both are multiples of the gradient's rounding error.
_NOISE_FACTOR = 4  # a violation below this leaves nothing to gain
_MIN_TARGET_FACTOR = 0.25  # no step aims for a violation below this

# SMO's budget before an interior-point solve, counted in blocks.
# The cost model: an interior-point solve of m variables costs m³, and SMO on a block of b variables costs this times b.
_SMO_COST_PER_VARIABLE = 2**18
_MIN_BLOCKS = 2
_INITIAL_PASSES = 4  # the first budget also covers this many passes over all the variables
_POOR_GAIN_FACTOR = 3  # multiplies the budget after an interior-point solve that gained less than SMO had


class WorkingSetState(NamedTuple):
    drift: Array  # Σ Δβᵢ²·Kᵢᵢ over the gradient's updates since it was recomputed, which sets their rounding error
    blocks_left: Array  # SMO's budget before the next interior-point solve
    smo_gain: Array  # the decrease of the objective since the last interior-point solve
    # The count of steps that made no progress. Other steps do not reset it, since noise can look like progress.
    progress: Progress


class WorkingSet(Solver[Dual]):
    """The working-set method. A step is a series of SMO solves of blocks, or one interior-point solve."""

    rule: ViolationRule
    decomposition: Decomposition = static()
    # Whether the next step is an interior-point solve, if the caller knows. The other kind is then not compiled.
    use_interior_point: bool | None = static(default=None)

    def _init(self, problem: Dual, point: Point, warm: None) -> WorkingSetState:
        blocks_per_pass = point.x.size // self.decomposition.block_size
        budget = self._interior_point_cost(point.x.size) + _INITIAL_PASSES * blocks_per_pass
        zero = jnp.zeros_like(point.value)
        return WorkingSetState(drift=zero, blocks_left=jnp.int32(budget), smo_gain=zero, progress=Progress.start())

    def _interior_point_cost(self, variables: int) -> int:
        """Estimate how many blocks SMO solves in the time of one interior-point solve."""
        size = min(self.decomposition.interior_point_size, variables)
        return _MIN_BLOCKS + int(size**3 / (_SMO_COST_PER_VARIABLE * self.decomposition.block_size))

    def _propose(self, problem: Dual, point: Point, state: WorkingSetState) -> Proposal:
        step = in_turn(WorkingSet._step) if point.x.size > MAX_LOCKSTEP_VARIABLES else WorkingSet._step
        return step(self, problem, point, state)

    def _update(self, problem: Dual, state: WorkingSetState, trial: Trial) -> Update:
        has_stalled = state.progress.idle_steps > _PATIENCE
        return Update(state, trial.distance, status_if(has_stalled, Status.STALLED))

    def _step(self, dual: Dual, point: Point, state: WorkingSetState) -> Proposal:
        dual = dual.stored() if self.decomposition.is_one_block else dual
        tolerance, rounding, _, _ = self.rule.thresholds(dual, point)
        wants_full_precision = self.rule.is_tight & self.decomposition.is_one_block  # which is cheap in one block
        target = jnp.maximum(jnp.where(wants_full_precision, 0, tolerance / 2), _MIN_TARGET_FACTOR * rounding)
        beta = dual.signs * point.x
        residual = -dual.signs * point.gradient
        step = Step(dual, beta, residual, self.rule.diagonal, target, self.decomposition)

        use_interior_point: Any = self.use_interior_point
        if use_interior_point is None:
            # Under vmap, a member that has finished takes steps too, and must not ask for the costly kind.
            use_interior_point = (state.blocks_left <= 0) & (dual.violation(point.x, point.gradient) > tolerance)
            end = when(use_interior_point, lambda _: step.by_interior_point(), step.ending_at(beta))
            end = when(~use_interior_point, lambda _: step.by_smo(state.blocks_left), end)
        else:
            end = step.by_interior_point() if use_interior_point else step.by_smo(state.blocks_left)

        # Recompute the gradient before a claim of convergence if rounding error could account for the claim:
        # the error that its updates have accumulated, or that of a single product.
        drift = state.drift + end.drift
        is_noisy = rounding > tolerance
        # A step that does not know its violation reports 0, and so may have converged.
        may_converge = end.violation <= jnp.maximum(tolerance, target)
        has_drifted = ~(self.rule.product_rounding(drift) <= tolerance / 2)  # negated, so that NaN counts as drift
        recompute = may_converge & (has_drifted | is_noisy)
        alpha = jnp.abs(end.beta)
        gradient = -dual.signs * step.full_residual(end, recompute)

        move = alpha - point.x
        value_terms = dual.value_terms(alpha, gradient)
        gain_terms = -(point.gradient + gradient) * move / 2  # the trapezoidal rule, which is exact for a quadratic
        value, gain, distance = reductions([value_terms, gain_terms, abs(move)], [])

        # The two methods get equal time, unless the interior point gained less in it than SMO had.
        budget_factor = jnp.where(gain < state.smo_gain, jnp.int32(_POOR_GAIN_FACTOR), 1)
        budget = self._interior_point_cost(alpha.size) * budget_factor
        is_within_noise = dual.violation(alpha, gradient) <= _NOISE_FACTOR * rounding
        made_no_progress = (distance == 0) | (recompute & is_noisy & is_within_noise)
        next_state = WorkingSetState(
            drift=jnp.where(recompute, 0, drift),
            blocks_left=jnp.where(use_interior_point, budget, state.blocks_left - end.blocks),
            smo_gain=jnp.where(use_interior_point, 0, state.smo_gain + gain),
            progress=select(made_no_progress, state.progress.after_step(), state.progress),
        )
        return Proposal(alpha, next_state, (value, gradient))
