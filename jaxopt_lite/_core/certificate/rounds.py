"""Newton's method from the solver's point. A round is one factorisation, and the first stage of the certificate.

Most points need one round. For the others the rounds go on while they gain, and the last tries the second stage.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import largest, reductions
from ..._jax.control import select, when, while_loop
from ..._jax.module import updated
from ..constrained import Constrained
from ..problem import Point, Problem
from ..quadratic import Quadratic
from ..result import Doubt
from . import degenerate
from .degenerate import Verdict
from .farkas import is_ray
from .kkt_system import KKTSystem, system_at
from .regular import Attempt, attempt
from .system import NewtonSystem, StationarySystem

CHEAP_SIZE = 256  # up to this many unknowns a round takes milliseconds
_MAX_ROUNDS_SMALL = 100  # At a double root each one halves the error
_MAX_ROUNDS_LARGE = 4
_PATIENCE = 8  # rounds whose steps do not shrink, as while the active set changes
_GEOMETRIC = 0.95  # the most that a round's first step may be, as a fraction of the last round's
_VANISHING = 0.05  # a variable is heading for zero if a step takes this fraction off it
_TO_BOUNDARY = 0.99  # of the way to a point at which the function is not finite


class Round(NamedTuple):
    """The state between two factorisations."""

    origin: Point  # that the solver found
    ceiling: Array  # its value, plus the rounding error of that
    first_step: Array  # the Newton step from it
    point: Point
    target: Array  # where the next round starts
    sides: Array  # the active rows there
    last_step: Array  # the first of the last round
    escape: Array  # a move from the point to a lower one, or zero
    is_running: Array
    is_settled: Array
    holds: Array
    is_unbounded: Array
    has_faded: Array  # whether some round has seen a slope that fades, on which its steps may go on until it underflows
    is_near_origin: Array  # whether the point is near the origin
    origin_is_accurate: Array  # whether the origin is itself within the accuracy
    doubt: Array
    rounds: Array
    patience: Array
    evaluations: Array

    @staticmethod
    def before(problem: Problem, point: Point, is_running: Array) -> "Round":
        no, none, zeros = jnp.bool_(False), jnp.int32(0), jnp.zeros_like(point.x)
        target, sides = problem.on_active_set(point) if isinstance(problem, Constrained) else (point.x, zeros)
        return Round(
            origin=point,
            ceiling=point.value,
            first_step=zeros,
            point=point,
            target=target,
            sides=sides,
            last_step=zeros + jnp.inf,
            escape=zeros,
            is_running=is_running,
            is_settled=no,
            holds=no,
            is_unbounded=no,
            has_faded=no,
            is_near_origin=~no,
            origin_is_accurate=~no,
            doubt=jnp.int32(Doubt.NONE),
            rounds=none,
            patience=jnp.int32(_PATIENCE),
            evaluations=none,
        )

    def after(self, system: NewtonSystem, found: Attempt, may_move: Array) -> "Round":
        """Record a first stage. A periodic check skips the second at a regular point that has not converged."""
        problem, origin, is_first = system.problem, self.origin, self.rounds == 0
        distance = abs(found.point.x - origin.x) / system.columns
        within = problem.accuracy * (system.sizes + system.start)
        terms, beyond_near, beyond_accuracy = reductions(
            [abs(system.u) * system.terms], [distance - system.tolerance, distance + abs(found.step.move) - within]
        )
        rounding = problem.rounding(origin.value, jnp.bool_(True)) + problem.eps * terms
        is_skipped = ~may_move & ~found.is_settled & system.is_regular
        return self._replace(
            ceiling=jnp.where(is_first, origin.value + rounding, self.ceiling),
            first_step=jnp.where(is_first, system.columns * found.first.move, self.first_step),
            point=found.point,
            escape=jnp.zeros_like(self.escape),
            is_running=self.is_running & ~found.holds & ~is_skipped,
            is_settled=found.is_settled,
            holds=self.is_running & found.holds,
            is_near_origin=beyond_near <= 0,
            origin_is_accurate=beyond_accuracy <= 0,
            evaluations=self.evaluations + self.is_running * found.evaluations,
        )


def first_round(problem: Problem, start: Round, may_move: Array) -> Round:
    """The first stage alone. If it ends nothing, the round ``is_running``."""
    system = system_at(problem, _start_of(problem, start), start.sides)
    return start.after(system, attempt(system, may_move), may_move)


def all_rounds(problem: Problem, start: Round, may_move: Array, stalled: Array) -> Round:
    def one_round(last: Round) -> Round:
        system = system_at(problem, _start_of(problem, last), last.sides)
        found = attempt(system, may_move)
        state = last.after(system, found, may_move)
        return when(state.is_running, lambda state: _go_on(system, found, state, may_move, stalled), state)

    return while_loop(lambda state: state.is_running, one_round, start)


def _go_on(system: NewtonSystem, found: Attempt, state: Round, may_move: Array, stalled: Array) -> Round:
    """Choose where the next round starts. If there is nothing to gain from one, try the second stage."""
    problem, point, step, first = system.problem, found.point, found.step, found.first
    remainder, polished = system.remainder(step), updated(system, point=point, terms=system.terms_at(point))
    is_consistent = degenerate.is_consistent(polished, step, remainder)
    is_far_out = degenerate.is_far_out(polished, remainder)

    # A point that has drifted far along a set of solutions, or along a ray, is judged nearer to zero.
    removes_null_part = system.is_stored & is_far_out & (state.patience > 1)
    move = jnp.where(found.is_settled, 0, step.move) - removes_null_part * polished.null_part
    pivots = jnp.bool_(False)
    if isinstance(system, KKTSystem) and system.is_stored:
        ratio_step = ~is_consistent * ~is_far_out * system.to_next_bound(point, -remainder)
        move, pivots = move + ratio_step, jnp.any(ratio_step != 0)
    target = system.moved(point, move)
    sides = system.next_sides(system.predicted(point, target))

    # Where the linear model fails, a short step is no measure of the error. So the steps go on to the last digits.
    is_singular = found.is_settled & ~found.model.holds_all_round
    is_significant = abs(first.move) > jnp.where(is_singular, problem.eps**0.75, problem.accuracy) * system.sizes
    step_norm, last_step_norm = reductions(
        [], [is_significant * abs(first.move), is_significant * abs(state.last_step) / system.columns]
    )
    shrinks = step_norm <= _GEOMETRIC * last_step_norm
    has_contracted = found.has_contracted | (is_singular & shrinks)
    patience = state.patience - (removes_null_part | ~(has_contracted & shrinks))
    has_converged = found.is_settled & ((step_norm == 0) | (system.is_near(first) & ~is_singular))
    may_improve = ~has_converged & (has_contracted | (system.has_active_set & ~found.is_settled))
    if not isinstance(problem, Quadratic):
        target, vanishes = _limit_at_zero(system, found, target)
        may_improve |= vanishes
    most_rounds = _MAX_ROUNDS_SMALL if point.x.size <= CHEAP_SIZE else _MAX_ROUNDS_LARGE
    is_running = (
        (removes_null_part | pivots | (may_move & may_improve)) & (patience > 0) & (state.rounds + 1 < most_rounds)
    )

    def second_stage(_: Verdict) -> Verdict:
        facts = found.is_settled, is_consistent
        if isinstance(problem, Quadratic):  # whose KKT points are all minima
            doubt = ~is_consistent * Doubt.ILL_CONDITIONED.value
            lines = (system.columns * jnp.stack([-remainder, polished.null_part]))[:, : system.size]
            is_unbounded = jnp.any(lax.map(lambda line: is_ray(problem, state.origin, line), lines))
            return Verdict.of(found.is_settled & is_consistent, point.x, doubt)._replace(is_unbounded=is_unbounded)
        if isinstance(polished, StationarySystem):
            return degenerate.of_minimum(polished, step, found.model, *facts)
        return degenerate.of_root(polished, found.model, *facts, state.origin, stalled)

    verdict = when(~is_running, second_stage, Verdict.of(jnp.bool_(False), point.x))
    has_faded = state.has_faded | (found.is_settled & jnp.any(found.model.fails & ~system.is_short(first.move)))
    has_underflowed = has_faded & jnp.any(system.is_x & ~system.is_curved & (point.x != 0))
    # A lower point that is near is one more step towards a singular minimum, along which the factor is blind.
    is_nearby = jnp.any(verdict.escape != 0) & jnp.all(
        abs(verdict.escape) <= system.tolerance + problem.accuracy**0.5 * largest(verdict.escape)
    )
    descends = may_move & ~verdict.holds & is_nearby & (patience > 1) & (state.rounds + 1 < most_rounds)
    lower = jnp.where(
        jnp.any(verdict.escape != 0), system.projected(point.x + system.columns * verdict.escape), point.x
    )
    target = jnp.where(descends, lower, target)
    return state._replace(
        target=system.restricted(target, sides),
        sides=sides,
        last_step=system.columns * first.move,
        escape=lower - point.x,
        is_running=is_running | descends,
        has_faded=has_faded,
        holds=verdict.holds & ~is_far_out & ~has_underflowed & (may_move | ~is_singular | (step_norm == 0)),
        is_unbounded=verdict.is_unbounded & ~(is_far_out & (system.size < point.x.size)),
        doubt=jnp.select(
            [has_faded, is_far_out], [jnp.int32(Doubt.FADING), jnp.int32(Doubt.ILL_CONDITIONED)], verdict.doubt
        ),
        rounds=state.rounds + 1,
        patience=patience - descends,
        evaluations=state.evaluations + verdict.evaluations,
    )


def _start_of(problem: Problem, state: Round) -> Point:
    """Evaluate the target. Stop short of it if the function is not finite there, as an entropy's slope is at zero."""
    if isinstance(problem, Quadratic):
        return problem.evaluate(state.target)

    def shorter(carry: tuple[Array, Point]) -> tuple[Array, Point]:
        count, _ = carry
        w = state.point.x + jnp.where(count == 1, _TO_BOUNDARY * (state.target - state.point.x), 0)
        return count + 1, problem.evaluate(jnp.where(count == 0, state.target, w))

    def going(carry: tuple[Array, Point]) -> Array:
        count, found = carry
        return (count == 0) | (~found.finite & (count <= 2))

    _, found = while_loop(going, shorter, (jnp.int32(0), state.point))
    return found


def _limit_at_zero(system: NewtonSystem, found: Attempt, target: Array) -> tuple[Array, Array]:
    """Steps that shrink with their variable never become negligible beside it. So try their limit.

    Also say whether that is the new target.
    """
    u = system.u
    is_small = (abs(u) <= system.problem.accuracy**0.5 * largest(system.start)) | (system.start == 0)
    has_underflowed = found.is_settled & found.model.fails & (found.step.residual == 0)
    vanishes = is_small & (target != 0) & ((u * found.first.move < -_VANISHING * u * u) | has_underflowed)
    limit = system.problem.evaluate(system.projected(jnp.where(vanishes, 0, target)))
    is_solution = limit.finite & system.is_rounding(system.residual(limit), system.terms_at(limit), 0 * u)
    is_solution &= jnp.any(vanishes)
    return select(is_solution, limit.x, target), is_solution
