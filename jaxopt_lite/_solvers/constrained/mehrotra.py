"""Mehrotra's (1992) predictor-corrector method, which `qp` runs for `InteriorPoint`.

It takes the steps of `barrier` on the equilibrated program, where ``f(x) = ½xᵀPx + qᵀx`` and ``c(x) = Ax``.
Whenever the active set looks settled, one trial polishes: it fixes the active bounds, drops the others, and solves the
KKT equations that remain. If the set was right, that ends the run at full precision, with exact zeros for the
multipliers of the inactive rows.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._certificate.farkas import infeasibility_status
from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._core.stopping.stall import Progress
from ..._data.arrays import clip, finite_part, largest, or_one, reductions
from ..._jax.backend import dot
from ..._jax.control import select, when
from ..._linalg.kkt import CondensedKKT
from ..._problems.constrained import KKTPoint
from ..._problems.quadratic import Quadratic
from .barrier import Bounds, Interior, ProgramScaling

_PASSES, _POLISH_PASSES = 2, 4  # of the linear solve. Every pass after the first is iterative refinement
_REGULARISATION_FACTOR = 10  # after a factorisation has failed
_MAX_REGULARISATION = 1e6
# A step makes progress if the error falls to this fraction of the least so far.
# Far from a solution, such a fall in the complementarity gap counts too.
_PROGRESS = 0.9
_FULL_STEPS = 5  # feasible iterates can cycle, so after this many steps with no progress they take damped ones
_MAX_GROWTH = 1e3  # a run with no progress restarts once ‖v‖∞ exceeds this multiple of its starting margin
_PATIENCE = 50  # the steps with no progress after which the run has stalled
_PATIENCE_WHEN_NEAR = 8  # the same, once the error has been below accuracy^(3/4)


class StepKind(enum.IntEnum):
    """The kind of the next trial."""

    START = 0  # moves inside the bounds, and steps from there
    INTERIOR = 1  # takes a predictor-corrector step
    POLISH = 2  # solves the KKT equations on the active set
    REFINE = 3  # solves them again, from an accepted polish. The iterate has left the interior for good


class MehrotraState(NamedTuple):
    kind: Array  # a `StepKind`
    iterate: Interior
    trial: Interior
    margin: Array  # how far inside the bounds the run started
    active: Array  # Tapia's indicator: the bounds whose slacks fell faster than their duals in the last step
    polish_has_failed: Array  # on that set
    regularisation: Array
    least_error: Array
    least_gap: Array
    progress: Progress
    last_move: Array  # of x and y
    needs_farkas_test: Array  # whether to test that move as a proof that there is no solution

    @property
    def polishes(self) -> Array:
        return (self.kind == StepKind.POLISH) | (self.kind == StepKind.REFINE)


class Mehrotra(Solver[Quadratic]):
    """The method, with its program scaled so that every row and column has a largest entry of about 1."""

    scaling: ProgramScaling
    P: Array
    q: Array
    A: Array
    bounds: Bounds
    P_norm: Array

    _max_steps = 200
    _terms = "bounds"

    @classmethod
    def _default_for(cls, problem: Quadratic) -> "Mehrotra":
        P, q, A = problem.coefficients
        scaling = ProgramScaling.equilibrating(P, q, A)
        P, A = scaling.scaled_matrices(P, A)
        q = q * scaling.variables / scaling.value
        return Mehrotra(scaling, P, q, A, Bounds.of(problem, scaling), jnp.max(jnp.diag(P)))

    @property
    def _monotone(self) -> bool:
        return False

    def _init(self, problem: Quadratic, point: KKTPoint, warm: None) -> MehrotraState:
        """Fill the iterate with zeros. The first trial starts it as a restart does, so the two share their code."""
        one = jnp.ones_like(point.value)
        for_each_bound = jnp.zeros_like(jnp.stack(self.bounds))
        iterate = Interior(jnp.zeros_like(point.x), for_each_bound, for_each_bound, jnp.zeros_like(point.multipliers))
        return MehrotraState(
            kind=jnp.int32(StepKind.START),
            iterate=iterate,
            trial=iterate,
            margin=one,
            active=self.bounds.has_barrier,
            polish_has_failed=jnp.bool_(False),
            regularisation=one,
            least_error=jnp.inf * one,
            least_gap=jnp.inf * one,
            progress=Progress.start(),
            last_move=jnp.zeros_like(point.x),
            needs_farkas_test=jnp.bool_(False),
        )

    def _started(self, problem: Quadratic, point: KKTPoint, state: MehrotraState) -> MehrotraState:
        """Start inside the bounds by a margin: the largest entry of ``v``, or its largest violation if that is more."""
        x, rows = point.variables, point.rows
        v = self.scaling.scaled_v(x, rows)
        violations = abs(clip(v, *self.bounds) - v)
        finite_bounds = jnp.max(finite_part(abs(jnp.stack(self.bounds))), axis=0)
        margin, max_bound = reductions([], [jnp.maximum(abs(v), violations), finite_bounds])
        margin = jnp.where(margin > problem.eps * max_bound, margin, 1)  # a bound may be zero but for rounding
        v, slacks = self.bounds.inside(v, margin)

        grad_norm = or_one(largest(dot(self.P, v[: x.size]) + self.q))
        duals = self.bounds.has_barrier * grad_norm * jnp.minimum(margin / slacks, 1)
        inf = jnp.full_like(margin, jnp.inf)
        # With no inequality, the active set is known.
        polishes = ~jnp.any(self.bounds.has_barrier) & ~state.polish_has_failed
        return state._replace(
            kind=jnp.where(polishes, jnp.int32(StepKind.POLISH), jnp.int32(StepKind.INTERIOR)),
            iterate=Interior(v, slacks, duals, jnp.zeros_like(rows)),
            margin=margin,
            least_error=inf,
            least_gap=inf,
            progress=Progress.start(),
        )

    def _propose(self, problem: Quadratic, point: KKTPoint, state: MehrotraState) -> Proposal:
        state = when(state.kind == StepKind.START, lambda state: self._started(problem, point, state), state)

        # A polish fixes the active entries of v on their bounds, and removes the barrier from the rest.
        polishes = state.polishes
        active = state.active & polishes
        is_fixed = self.bounds.is_fixed | active[0] | active[1]
        old = state.iterate
        # First take the multipliers of the last iterate. An inequality's is z_upper − z_lower.
        # A polish has set those duals to zero, so a refinement keeps y for every row.
        keeps_y = self.bounds.is_fixed | (state.kind == StepKind.REFINE)
        iterate = Interior(
            v=jnp.where(active[0], self.bounds.lower, jnp.where(active[1], self.bounds.upper, old.v)),
            slacks=old.slacks,
            duals=jnp.where(polishes, 0, old.duals),
            y=old.multipliers(keeps_y),
        )
        # In a polish the duals are now zero, so this keeps y for the active rows and gives 0 for the others.
        iterate = iterate._replace(y=iterate.multipliers(is_fixed))

        x, s = problem.split(iterate.v)
        g = jnp.concatenate([dot(self.P, x) + self.q + dot(iterate.y, self.A), -iterate.y])
        h = dot(self.A, x) - s
        v_norm = or_one(largest(iterate.v))
        curvature = or_one(jnp.maximum(self.P_norm, largest(self.q) / v_norm))
        system = CondensedKKT.of(self.P, self.A, iterate.barrier_hessian(is_fixed), curvature, state.regularisation)
        passes = jnp.where(polishes, _POLISH_PASSES, _PASSES)
        is_damped = (state.progress.idle_steps > _FULL_STEPS) & (largest(h) <= problem.eps**0.5 * v_norm)
        trial, _ = iterate.after_mehrotra_step(
            lambda b: system.solve(b, h, passes),
            g,
            equal_step_sizes=is_damped,
            is_damped=is_damped,
            solves=jnp.where(polishes, 1, 2),
        )
        trial = trial._replace(y=trial.multipliers(is_fixed))
        return Proposal(self._unscaled(problem, trial, active), state._replace(trial=trial))

    def _unscaled(self, problem: Quadratic, iterate: Interior, active: Array) -> Array:
        """``(x, y)``, with active variables exactly on their bounds, and zero for a multiplier of the wrong sign."""
        n = problem.size
        x, y = problem.split(self.scaling.unscaled_w(iterate.v, iterate.y))
        lower, upper = problem.objective.box(x)
        x = jnp.where(active[0, :n], lower, jnp.where(active[1, :n], upper, clip(x, lower, upper)))
        has_wrong_sign = jnp.where(y > 0, active[0, n:], active[1, n:])  # y > 0 belongs to an upper bound
        return jnp.concatenate([x, jnp.where(has_wrong_sign, 0, y)])

    def _accepts(self, problem: Quadratic, state: MehrotraState, trial: Trial) -> Array:
        """Accept any finite interior step. A polish must make progress, and be accurate unless the run has stalled."""
        error = trial.point.relative_error
        has_progressed = error < _PROGRESS * state.least_error
        is_good_polish = has_progressed & (_has_stalled(problem, state) | (error <= problem.accuracy))
        return trial.point.finite & (is_good_polish | ~state.polishes)

    def _update(self, problem: Quadratic, state: MehrotraState, trial: Trial) -> Update:
        old, new = state.iterate, state.trial
        has_polished = state.polishes
        active = jnp.where(has_polished, state.active, new.slacks * old.duals < new.duals * old.slacks)
        is_settled = jnp.all(active == state.active)

        error = trial.point.relative_error
        gap = jnp.sum(new.slacks * new.duals)
        is_far = error > problem.accuracy**0.25
        lowers_error = error < _PROGRESS * state.least_error
        lowers_gap = is_far & (gap < _PROGRESS * state.least_gap)
        state = state._replace(
            iterate=new,
            active=active,
            polish_has_failed=state.polish_has_failed & is_settled,
            least_error=jnp.minimum(error, state.least_error),
            least_gap=jnp.minimum(gap, state.least_gap),
            progress=state.progress.after_step(has_progressed=lowers_error | lowers_gap),
        )

        is_worth_trying = ~state.polish_has_failed & (is_settled | (error <= problem.accuracy))
        polishes = is_worth_trying | _has_stalled(problem, state)
        restarts = is_far & (state.progress.idle_steps > _FULL_STEPS) & (largest(new.v) > _MAX_GROWTH * state.margin)
        kind = jnp.where(polishes, jnp.int32(StepKind.POLISH), jnp.int32(StepKind.INTERIOR))
        kind = jnp.where(restarts, jnp.int32(StepKind.START), kind)
        state = state._replace(
            kind=jnp.where(has_polished, jnp.int32(StepKind.REFINE), kind),
            last_move=trial.point.x - trial.origin.x,
            needs_farkas_test=state.progress.idle_steps > 1,
        )
        point = select(has_polished, trial.point, problem.with_active_set(trial.point, active))
        return Update(state, trial.distance, hidden_progress=True, point=point)

    def _needs_fallback(self, state: MehrotraState) -> Array:
        return state.needs_farkas_test

    def _fall_back(self, problem: Quadratic, point: KKTPoint, state: MehrotraState) -> Update:
        status = infeasibility_status(problem, point, state.last_move)
        return Update(state._replace(needs_farkas_test=jnp.bool_(False)), status=status)

    def _backtrack(self, problem: Quadratic, state: MehrotraState, trial: Trial) -> Update:
        """Return to interior steps after a failed polish. After a failed interior step, regularise more."""
        regularisation = jnp.where(state.polishes, 1, _REGULARISATION_FACTOR) * state.regularisation
        is_refining = state.kind == StepKind.REFINE
        gives_up = is_refining | _has_stalled(problem, state) | (regularisation > _MAX_REGULARISATION)
        state = state._replace(
            kind=jnp.int32(StepKind.INTERIOR),
            polish_has_failed=state.polish_has_failed | state.polishes,
            regularisation=regularisation,
        )
        return Update(state, status=status_if(gives_up, Status.STALLED))


def _has_stalled(problem: Quadratic, state: MehrotraState) -> Array:
    is_near = state.least_error <= problem.accuracy**0.75
    return state.progress.idle_steps > jnp.where(is_near, _PATIENCE_WHEN_NEAR, _PATIENCE)
