"""Newton's method from the solver's point, the candidate. A round is one factorisation and one first stage.

Most candidates need one round. Otherwise the rounds go on while they make progress, and the last runs the second stage.
"""

import copy
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import AnyPoint, Problem
from .._core.result import Doubt
from .._data.arrays import divide, inner, largest, reductions
from .._jax.control import select, when, while_loop
from .._problems.constrained import Constrained, KKTPoint
from .._problems.quadratic import Quadratic
from . import degenerate
from .consistency import has_cancellation, is_consistent
from .degenerate import Verdict
from .farkas import is_ray
from .kkt_system import KKTSystem, system_at
from .matrix_free import confirmed
from .regular import FirstStage, first_stage
from .small_equations import with_small_equations
from .stationary import StationarySystem
from .system import CHEAP_SIZE, NewtonSystem, may_be_regular

_MAX_ROUNDS_SMALL = 100  # at a double root, each round only halves the error
_MAX_ROUNDS_LARGE = 4
_PATIENCE = 8  # the number of rounds that may fail to shorten the step, as they do while the active set changes
_MAX_LINEAR_RATE = 0.95  # the largest ratio of the first steps of successive rounds that counts as convergence
_MIN_DECAY = 0.05  # a variable tends to zero if a step removes this fraction of it
_FRACTION_TO_BOUNDARY = 0.99  # of a step whose end is outside the domain


class Round(NamedTuple):
    """The state between two factorisations."""

    candidate: AnyPoint
    max_value: Array  # the candidate's value plus its rounding error
    candidate_step: Array  # the Newton step from the candidate
    point: AnyPoint  # where the last round ended
    next_x: Array  # where the next round starts
    active_signs: Array  # the active set there
    previous_step: Array  # the first step of the last round
    escape: Array  # a move from the point to a lower one, or zero
    is_running: Array
    has_converged: Array  # as in `FirstStage`
    is_certified: Array
    is_unbounded: Array
    suspects_asymptote: Array  # whether `_suggests_asymptote` has held in any round
    is_near_candidate: Array  # whether the point is within the step tolerance of the candidate
    candidate_is_accurate: Array  # whether the candidate is itself within δ of the solution
    doubt: Array
    rounds: Array
    patience: Array
    evaluations: Array

    @staticmethod
    def initial(problem: Problem, candidate: AnyPoint, is_running: Array) -> "Round":
        false = jnp.bool_(False)
        zeros = jnp.zeros_like(candidate.x)
        if isinstance(problem, Constrained):
            next_x, active_signs = problem.on_active_set(candidate)
        else:
            next_x = candidate.x
            active_signs = jnp.zeros(0, zeros.dtype)
        return Round(
            candidate=candidate,
            max_value=candidate.value,
            candidate_step=zeros,
            point=candidate,
            next_x=next_x,
            active_signs=active_signs,
            previous_step=zeros + jnp.inf,
            escape=zeros,
            is_running=is_running,
            has_converged=false,
            is_certified=false,
            is_unbounded=false,
            suspects_asymptote=false,
            is_near_candidate=~false,
            candidate_is_accurate=~false,
            doubt=jnp.int32(Doubt.NONE),
            rounds=jnp.int32(0),
            patience=jnp.int32(_PATIENCE),
            evaluations=jnp.int32(0),
        )

    def after(self, system: NewtonSystem, stage: FirstStage, may_move: Array) -> "Round":
        """Record a first stage. Unless ``may_move``, the rounds end at a regular point that has not converged."""
        problem = system.problem
        distance = abs(stage.point.x - self.candidate.x) / system.column_scale
        candidate_error = distance + abs(stage.step.move)
        max_error = problem.accuracy * (system.u_scale + system.start_scale)
        # One sum, which is the magnitude of the terms of the value, and then two maxima.
        # Each maximum is at most zero if every entry is within its tolerance.
        value_terms, excess_distance, excess_error = reductions(
            [abs(system.u) * system.residual_scale], [distance - system.step_tolerance, candidate_error - max_error]
        )
        rounding = problem.rounding(self.candidate.value, is_short=jnp.bool_(True)) + problem.eps * value_terms
        is_first = self.rounds == 0
        skips_second_stage = ~may_move & ~stage.has_converged & stage.is_regular
        return self._replace(
            max_value=jnp.where(is_first, self.candidate.value + rounding, self.max_value),
            candidate_step=jnp.where(is_first, system.column_scale * stage.first_step.move, self.candidate_step),
            point=stage.point,
            escape=jnp.zeros_like(self.escape),
            is_running=self.is_running & ~stage.is_certified & ~skips_second_stage,
            has_converged=stage.has_converged,
            is_certified=self.is_running & stage.is_certified,
            is_near_candidate=excess_distance <= 0,
            candidate_is_accurate=excess_error <= 0,
            evaluations=self.evaluations + self.is_running * stage.evaluations,
        )


def _first_stage(system: NewtonSystem, may_move: Array) -> FirstStage:
    stage = first_stage(system, may_move)
    if system.is_stored:
        return stage
    stage = with_small_equations(system, stage, may_move)
    if isinstance(system, StationarySystem) and may_be_regular(system.problem, stage.point.x):
        return confirmed(system, stage)
    return stage


def first_round(problem: Problem, start: Round, may_move: Array) -> Round:
    """Run the first stage alone. The result ``is_running`` if that decides nothing."""
    point = _evaluate_next(problem, start) if isinstance(problem, Constrained) else start.point
    system = system_at(problem, point, start.active_signs)
    return start.after(system, _first_stage(system, may_move), may_move)


def all_rounds(problem: Problem, start: Round, may_move: Array, stalled: Array) -> Round:
    def one_round(state: Round) -> Round:
        system = system_at(problem, _evaluate_next(problem, state), state.active_signs)
        stage = _first_stage(system, may_move)
        state = state.after(system, stage, may_move)
        return when(state.is_running, lambda state: _continue_or_decide(system, stage, state, may_move, stalled), state)

    return while_loop(lambda state: state.is_running, one_round, start)


class _Consistency(NamedTuple):
    """Whether Newton's equations, which may be singular, have a solution at the end of the first stage."""

    system: NewtonSystem  # moved to that point, with the same factorisation
    remainder: Array  # F + F′·step
    holds: Array
    has_cancellation: Array  # see `consistency.has_cancellation`

    @staticmethod
    def of(system: NewtonSystem, stage: FirstStage) -> "_Consistency":
        remainder = system.remainder(stage.step)
        system = system.at(stage.point)
        holds = is_consistent(system, stage.step, remainder)
        return _Consistency(system, remainder, holds, has_cancellation(system, remainder))


class _Convergence(NamedTuple):
    """The progress of Newton's method from one round to the next, measured by the rounds' first steps."""

    is_singular: Array  # whether the steps converged, but the linear model fails there
    step_norm: Array  # the max norm of this round's first step, in the entries that are not negligible
    converges_linearly: Array  # whether that norm fell by the factor `_MAX_LINEAR_RATE`
    has_contracted: Array  # within this round or, at a singular point, since the last

    @staticmethod
    def of(system: NewtonSystem, stage: FirstStage, previous_step: Array) -> "_Convergence":
        problem = system.problem
        is_singular = stage.has_converged & ~stage.linearity.holds_everywhere
        # At a singular point a short step does not imply a small error, so the steps go on to the last digits.
        tolerance = jnp.where(is_singular, problem.eps**0.75, problem.accuracy) * system.u_scale
        step = abs(stage.first_step.move)
        is_significant = step > tolerance
        step_norm, previous_norm = reductions(
            [], [is_significant * step, is_significant * abs(previous_step) / system.column_scale]
        )
        converges_linearly = step_norm <= _MAX_LINEAR_RATE * previous_norm
        return _Convergence(
            is_singular, step_norm, converges_linearly, stage.has_contracted | (is_singular & converges_linearly)
        )

    @property
    def needs_more_digits(self) -> Array:
        return self.is_singular & (self.step_norm != 0)


def _continue_or_decide(
    system: NewtonSystem, stage: FirstStage, state: Round, may_move: Array, stalled: Array
) -> Round:
    """Plan another round if it can make progress. Otherwise run the second stage."""
    point = stage.point
    consistency = _Consistency.of(system, stage)
    convergence = _Convergence.of(system, stage, state.previous_step)
    state = _plan_next_round(system, stage, consistency, convergence, state, may_move)
    undecided = Verdict.of(jnp.bool_(False), point.x)
    verdict = when(~state.is_running, lambda _: _second_stage(consistency, stage, state.candidate, stalled), undecided)

    has_cancellation = consistency.has_cancellation
    suspects_asymptote = state.suspects_asymptote | _suggests_asymptote(system, stage)
    doubt = jnp.where(has_cancellation, jnp.int32(Doubt.ILL_CONDITIONED), verdict.doubt)
    state = state._replace(
        suspects_asymptote=suspects_asymptote,
        is_certified=verdict.is_certified & ~has_cancellation & (may_move | ~convergence.needs_more_digits),
        # Cancellation could also hide that the constraints are infeasible.
        is_unbounded=verdict.is_unbounded & ~(has_cancellation & system.has_constraints),
        doubt=jnp.where(suspects_asymptote, jnp.int32(Doubt.NOT_ATTAINED), doubt),
        evaluations=state.evaluations + verdict.evaluations,
    )
    return _follow_escape(system, state, verdict, may_move)


def _suggests_asymptote(system: NewtonSystem, stage: FirstStage) -> Array:
    """Whether ``F`` is negligible, but some variable still takes long steps and does not follow the linear model.

    Newton's method behaves so on ``exp(−x)``, where it would go on until the function underflows.
    """
    is_diverging = stage.linearity.fails_on_both_sides & ~system.is_short(stage.first_step.move)
    return stage.has_converged & jnp.any(is_diverging)


def _plan_next_round(
    system: NewtonSystem,
    stage: FirstStage,
    consistency: _Consistency,
    convergence: _Convergence,
    state: Round,
    may_move: Array,
) -> Round:
    """Choose the point and the active set of the next round, and whether it runs."""
    point = stage.point
    # A point that has drifted far along a set of solutions, or along a ray, is moved to the solution of least norm.
    removes_null_part = consistency.has_cancellation & jnp.any(consistency.system.null_part != 0) & (state.patience > 1)
    move = jnp.where(stage.has_converged, 0, stage.step.move)
    if system.has_term_alone and system.is_stored and system.problem.has_entrywise_penalty(point.x):
        # Whole steps change many signs at once, but can cycle. So with half the patience spent, stop at a kink.
        move *= jnp.where(state.patience > _PATIENCE // 2, 1, _fraction_to_kink(consistency.system.u, move))
    move -= removes_null_part * consistency.system.null_part
    pivots = jnp.bool_(False)
    if isinstance(system, KKTSystem) and system.is_stored:
        pivot_move = _pivot_move(system, point, consistency)
        move += pivot_move
        pivots = jnp.any(pivot_move != 0)
    next_x = system.moved(point, move)
    active_signs = system.next_active_signs(point, next_x)

    may_improve = _newton_may_improve(system, stage, convergence)
    if not isinstance(system.problem, Quadratic):
        next_x, has_zero_limit = _try_zero_limit(system, stage, next_x)
        may_improve |= has_zero_limit
    is_wanted = removes_null_part | pivots | (may_move & may_improve)
    has_progressed = convergence.has_contracted & convergence.converges_linearly
    patience = state.patience - (removes_null_part | ~has_progressed)
    rounds = state.rounds + 1
    return state._replace(
        next_x=next_x,
        active_signs=active_signs,
        previous_step=system.column_scale * stage.first_step.move,
        is_running=is_wanted & (patience > 0) & (rounds < _max_rounds(point)),
        rounds=rounds,
        patience=patience,
    )


def _fraction_to_kink(u: Array, move: Array) -> Array:
    """The fraction of the move at which the first variable reaches zero, or 1 if none does."""
    return jnp.min(jnp.where(jnp.sign(u) * move < 0, abs(divide(u, move)), 1), initial=1)


def _pivot_move(system: KKTSystem, point: KKTPoint, consistency: _Consistency) -> Array:
    """If the system is inconsistent, ``−remainder`` descends with no curvature. Follow it to the first constraint."""
    return ~consistency.holds * ~consistency.has_cancellation * system.ratio_test(point, -consistency.remainder)


def _newton_may_improve(system: NewtonSystem, stage: FirstStage, convergence: _Convergence) -> Array:
    """Whether the point is not yet accurate, and either the steps contract or the active set may be wrong."""
    is_regular_noise = system.is_within_noise(stage.first_step) & ~convergence.is_singular
    is_accurate = stage.has_converged & ((convergence.step_norm == 0) | is_regular_noise)
    may_change_active_set = system.has_active_set & ~stage.has_converged
    return ~is_accurate & (convergence.has_contracted | may_change_active_set)


def _try_zero_limit(system: NewtonSystem, stage: FirstStage, next_x: Array) -> tuple[Array, Array]:
    """Return ``next_x`` with zero for the variables that tend to zero, if that solves ``F = 0``, and whether it does.

    Their steps shrink with them, as at the minimum of ``x⁴``, and so would never pass a relative test.
    Beside a kink, they stop where rounding hides the rest of the way. The kink itself may be a saddle.
    """
    problem = system.problem
    u = system.u
    is_small = (abs(u) <= problem.accuracy**0.5 * largest(system.start_scale)) | (system.start_scale == 0)
    decays = u * stage.first_step.move < -_MIN_DECAY * u * u
    residual_underflows = stage.has_converged & stage.linearity.fails_on_both_sides & (stage.step.residual == 0)
    shrinks_to_zero = is_small & (decays | residual_underflows)
    has_stopped_by_kink = stage.has_converged & system.may_be_on_kink
    tends_to_zero = (shrinks_to_zero | has_stopped_by_kink) & (next_x != 0)

    limit = problem.evaluate(system.projected(jnp.where(tends_to_zero, 0, next_x)))
    is_zero = system.has_small_backward_error(system.residual(limit), system.residual_scale_at(limit), 0 * u)
    is_solution = limit.finite & is_zero & jnp.any(tends_to_zero)
    if system.has_active_set:  # A point that is clearly lower than the kink may be a minimum of its own.
        rounding = problem.eps * (abs(stage.point.value) + inner(abs(u), system.residual_scale))
        is_solution &= ~(jnp.any(has_stopped_by_kink) & (stage.point.value < limit.value - rounding))
    return select(is_solution, limit.x, next_x), is_solution


def _second_stage(consistency: _Consistency, stage: FirstStage, candidate: AnyPoint, stalled: Array) -> Verdict:
    system = copy.copy(consistency.system)  # so that what it caches here does not outlive this branch's trace
    if isinstance(system.problem, Quadratic):
        return _check_quadratic(consistency, stage, candidate)
    if isinstance(system, StationarySystem):
        return degenerate.check_minimum(system, stage, consistency.holds)
    return degenerate.check_root(system, stage, consistency.holds, candidate, stalled)


def _check_quadratic(consistency: _Consistency, stage: FirstStage, candidate: AnyPoint) -> Verdict:
    """Every KKT point of a convex program is a minimum. A ray in the null space shows that there is none."""
    system = consistency.system
    directions = system.column_scale * jnp.stack([-consistency.remainder, system.null_part])
    are_rays = lax.map(lambda d: is_ray(system.problem, candidate, d), directions[:, : system.primal_size])
    doubt = ~consistency.holds * Doubt.ILL_CONDITIONED.value
    verdict = Verdict.of(stage.has_converged & consistency.holds, candidate.x, doubt)
    return verdict._replace(is_unbounded=jnp.any(are_rays))


def _follow_escape(system: NewtonSystem, state: Round, verdict: Verdict, may_move: Array) -> Round:
    """Record any lower point that the second stage found. Restart from it if it is near, or if the value had risen."""
    point = state.point
    has_escape = jnp.any(verdict.escape != 0)
    lower_x = jnp.where(has_escape, system.projected(point.x + system.column_scale * verdict.escape), point.x)
    # A short move is one more step towards a singular minimum, in a direction that the Newton step omits.
    is_short = jnp.all(
        abs(verdict.escape) <= system.step_tolerance + system.problem.accuracy**0.5 * largest(verdict.escape)
    )
    # If removing the null part raised the value, the valley was curved. One last round starts from its floor.
    has_climbed = (point.value > state.max_value) & ~verdict.is_unbounded & (not system.has_constraints)
    restarts = has_escape & (is_short | has_climbed) & ~verdict.is_certified
    restarts &= may_move & (state.patience > 1) & (state.rounds < _max_rounds(point))
    return state._replace(
        next_x=system.without_inactive_multipliers(jnp.where(restarts, lower_x, state.next_x), state.active_signs),
        escape=lower_x - point.x,
        is_running=state.is_running | restarts,
        # A restart costs one unit of patience. After a climb it leaves only one, which rules out another restart.
        patience=jnp.where(restarts & has_climbed, 1, state.patience - restarts),
    )


def _max_rounds(point: AnyPoint) -> int:
    return _MAX_ROUNDS_SMALL if point.x.size <= CHEAP_SIZE else _MAX_ROUNDS_LARGE


def _evaluate_next(problem: Problem, state: Round) -> AnyPoint:
    """Evaluate ``next_x``. If it is outside the domain, as zero is for an entropy, go part of the way or stay."""
    if isinstance(problem, Quadratic):
        return problem.evaluate(state.next_x)

    def try_next(carry: tuple[Array, AnyPoint]) -> tuple[Array, AnyPoint]:
        tries, _ = carry
        damped_step = jnp.where(tries == 1, _FRACTION_TO_BOUNDARY * (state.next_x - state.point.x), 0)
        return tries + 1, problem.evaluate(jnp.where(tries == 0, state.next_x, state.point.x + damped_step))

    def is_unfinished(carry: tuple[Array, AnyPoint]) -> Array:
        tries, point = carry
        return (tries == 0) | (~point.finite & (tries <= 2))

    _, point = while_loop(is_unfinished, try_next, (jnp.int32(0), state.point))
    return point
