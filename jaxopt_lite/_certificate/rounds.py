"""Newton's method from the solver's point. A round is one factorisation, and the first stage of the certificate.

Most points need one round. For the others the rounds go on while they gain, and the last tries the second stage.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Problem
from .._core.result import Doubt
from .._data.arrays import largest, reductions
from .._jax.control import select, when, while_loop
from .._jax.module import updated
from .._problems.constrained import Constrained
from .._problems.quadratic import Quadratic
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
        target, sides = (
            problem.on_active_set(point) if isinstance(problem, Constrained) else (point.x, jnp.zeros(0, zeros.dtype))
        )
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
    point = _start_of(problem, start) if isinstance(problem, Constrained) else start.point
    system = system_at(problem, point, start.sides)
    return start.after(system, attempt(system, may_move), may_move)


def all_rounds(problem: Problem, start: Round, may_move: Array, stalled: Array) -> Round:
    def one_round(last: Round) -> Round:
        system = system_at(problem, _start_of(problem, last), last.sides)
        found = attempt(system, may_move)
        state = last.after(system, found, may_move)
        return when(state.is_running, lambda state: _go_on(system, found, state, may_move, stalled), state)

    return while_loop(lambda state: state.is_running, one_round, start)


class _Rest(NamedTuple):
    """What a factor that may be singular says of the polished point."""

    system: NewtonSystem  # with that point
    remainder: Array  # of the residual, after the step
    is_consistent: Array
    is_far_out: Array

    @staticmethod
    def of(system: NewtonSystem, found: Attempt) -> "_Rest":
        remainder = system.remainder(found.step)
        system = updated(system, point=found.point, terms=system.terms_at(found.point))
        is_consistent = degenerate.is_consistent(system, found.step, remainder)
        return _Rest(system, remainder, is_consistent, degenerate.is_far_out(system, remainder))


def _go_on(system: NewtonSystem, found: Attempt, state: Round, may_move: Array, stalled: Array) -> Round:
    """Plan another round. If there is nothing to gain from one, try the second stage."""
    rest, point = _Rest.of(system, found), found.point
    has_faded = state.has_faded | (found.is_settled & jnp.any(found.model.fails & ~system.is_short(found.first.move)))
    state, is_unfinished = _planned(system, found, rest, state, may_move)
    undecided = Verdict.of(jnp.bool_(False), point.x)
    verdict = when(~state.is_running, lambda _: _second_stage(rest, found, state.origin, stalled), undecided)

    has_escape = jnp.any(verdict.escape != 0)
    lower = jnp.where(has_escape, system.projected(point.x + system.columns * verdict.escape), point.x)
    # A lower point that is near is one more step towards a singular minimum, along which the factor is blind.
    nearby = system.tolerance + system.problem.accuracy**0.5 * largest(verdict.escape)
    # If a way back along the null space has climbed, it was a valley. One last round looks again from its floor.
    has_climbed = (point.value > state.ceiling) & ~verdict.is_unbounded & (not system.has_rows)
    descends = has_escape & (jnp.all(abs(verdict.escape) <= nearby) | has_climbed) & ~verdict.holds
    descends &= may_move & (state.patience > 1) & (state.rounds < _most_rounds(point))

    doubt = jnp.where(rest.is_far_out, jnp.int32(Doubt.ILL_CONDITIONED), verdict.doubt)
    return state._replace(
        target=system.restricted(jnp.where(descends, lower, state.target), state.sides),
        escape=lower - point.x,
        is_running=state.is_running | descends,
        has_faded=has_faded,
        holds=verdict.holds & ~rest.is_far_out & (may_move | ~is_unfinished),
        # Far out, rounding could also hide that the rows cannot be met.
        is_unbounded=verdict.is_unbounded & ~(rest.is_far_out & system.has_rows),
        doubt=jnp.where(has_faded, jnp.int32(Doubt.FADING), doubt),
        patience=jnp.where(descends & has_climbed, 1, state.patience - descends),
        evaluations=state.evaluations + verdict.evaluations,
    )


def _planned(system: NewtonSystem, found: Attempt, rest: _Rest, state: Round, may_move: Array) -> tuple[Round, Array]:
    """The next round, which runs if it may gain. Also whether the point is singular, with digits still to find."""
    problem, point, first = system.problem, found.point, found.first
    # A point that has drifted far along a set of solutions, or along a ray, is judged nearer to zero.
    removes_null_part = system.is_stored & rest.is_far_out & (state.patience > 1)
    move = jnp.where(found.is_settled, 0, found.step.move) - removes_null_part * rest.system.null_part
    pivots = jnp.bool_(False)
    if isinstance(system, KKTSystem) and system.is_stored:
        ratio_step = ~rest.is_consistent * ~rest.is_far_out * system.to_next_bound(point, -rest.remainder)
        move += ratio_step
        pivots = jnp.any(ratio_step != 0)
    target = system.moved(point, move)
    sides = system.next_sides(system.predicted(point, target))

    # Where the linear model fails, a short step is no measure of the error. So the steps go on to the last digits.
    is_singular = found.is_settled & ~found.model.holds_all_round
    is_significant = abs(first.move) > jnp.where(is_singular, problem.eps**0.75, problem.accuracy) * system.sizes
    steps = [is_significant * abs(first.move), is_significant * abs(state.last_step) / system.columns]
    step_norm, last_step_norm = reductions([], steps)
    shrinks = step_norm <= _GEOMETRIC * last_step_norm
    has_contracted = found.has_contracted | (is_singular & shrinks)
    has_converged = found.is_settled & ((step_norm == 0) | (system.is_near(first) & ~is_singular))
    may_improve = ~has_converged & (has_contracted | (system.has_active_set & ~found.is_settled))
    if not isinstance(problem, Quadratic):
        target, vanishes = _limit_at_zero(system, found, target)
        may_improve |= vanishes

    patience = state.patience - (removes_null_part | ~(has_contracted & shrinks))
    is_wanted = removes_null_part | pivots | (may_move & may_improve)
    planned = state._replace(
        target=target,
        sides=sides,
        last_step=system.columns * first.move,
        is_running=is_wanted & (patience > 0) & (state.rounds + 1 < _most_rounds(point)),
        rounds=state.rounds + 1,
        patience=patience,
    )
    return planned, is_singular & (step_norm != 0)


def _most_rounds(point: Point) -> int:
    return _MAX_ROUNDS_SMALL if point.x.size <= CHEAP_SIZE else _MAX_ROUNDS_LARGE


def _second_stage(rest: _Rest, found: Attempt, origin: Point, stalled: Array) -> Verdict:
    system, problem = rest.system, rest.system.problem
    if isinstance(problem, Quadratic):  # whose KKT points are all minima
        doubt = ~rest.is_consistent * Doubt.ILL_CONDITIONED.value
        lines = (system.columns * jnp.stack([-rest.remainder, system.null_part]))[:, : system.size]
        is_unbounded = jnp.any(lax.map(lambda line: is_ray(problem, origin, line), lines))
        return Verdict.of(found.is_settled & rest.is_consistent, origin.x, doubt)._replace(is_unbounded=is_unbounded)
    if isinstance(system, StationarySystem):
        return degenerate.of_minimum(system, found.step, found.model, found.is_settled, rest.is_consistent)
    return degenerate.of_root(system, found.model, found.is_settled, rest.is_consistent, origin, stalled)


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
