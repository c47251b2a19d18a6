"""The rule for ``tol=None``."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._data.arrays import inner, largest
from ..._jax.control import select, when, while_loop
from ..._jax.module import updated
from ..constrained import Constrained
from ..equations import Equations
from ..minimization import Composite
from ..problem import Point, Problem
from ..quadratic import Quadratic
from ..result import Doubt, Status, status_if
from ..stopping.rules import Iterate, Rule, Termination, Tolerance
from . import degenerate
from .convex import has_negligible_gap
from .degenerate import Verdict
from .neighbours import check_without_derivatives
from .regular import Polished, is_near, is_negligible, is_rounding, nearness, polished, tested_model
from .system import NewtonSystem, StationarySystem

_REDUCTION = 2  # after a failed check, the optimality must fall by this factor before the next
_MAX_ROUNDS = 100  # factorisations. At a double root each one halves the error
_PATIENCE = 5  # rounds whose steps do not shrink, as while the active set changes
_GEOMETRIC = 0.95  # the most that a round's first step may be, as a fraction of the last round's
_VANISHING = 0.05  # a variable is heading for zero if a step takes this fraction off it
_TO_BOUNDARY = 0.99  # of the way to a point at which the function is not finite


class Round(NamedTuple):
    """The state between two factorisations."""

    point: Point
    target: Array  # where the next round starts
    sides: Array
    first_step: Array  # of the first round
    ceiling: Array  # the value that the solver found, plus its rounding error
    last_step: Array  # the first of the last round
    escape: Array  # a lower point, or else ``point``
    is_running: Array
    is_settled: Array
    holds: Array
    is_unbounded: Array
    is_near_start: Array  # whether every round has stayed near the point that the solver found
    is_at_start: Array  # whether they have stayed within the accuracy
    doubt: Array
    rounds: Array
    patience: Array
    evaluations: Array


class Certificate(Rule[Problem]):
    """Converged if Newton's method, started at the point, finds evidence of a solution there."""

    certifies = True

    def may_have_converged(self, problem: Problem, iterate: Iterate) -> Array:
        return problem.has_settled(iterate.point, iterate.distance) | (iterate.optimality == 0)

    def may_pass_if_stalled(self, problem: Problem, iterate: Iterate) -> Any:
        return problem.may_be_solved(iterate.point)

    def check_convergence(self, problem: Problem, iterate: Iterate, stalled: Array) -> Termination:
        point, has_settled = iterate.point, self.may_have_converged(problem, iterate)
        if isinstance(problem, Equations) and not problem.is_differentiable(point.x):
            holds, probes = check_without_derivatives(problem, point, has_settled, stalled)
            return Termination(status_if(holds, Status.CONVERGED), probes, _REDUCTION)

        no, none, zeros = jnp.bool_(False), jnp.int32(0), jnp.zeros_like(point.x)
        is_proved = has_negligible_gap(problem, point) if isinstance(problem, Quadratic) else no
        target, sides = problem.on_active_set(point) if isinstance(problem, Constrained) else (point.x, zeros)
        start = Round(
            point=point,
            target=target,
            sides=sides,
            first_step=zeros,
            ceiling=point.value,
            last_step=zeros + jnp.inf,
            escape=point.x,
            is_running=point.finite & ~is_proved,
            is_settled=no,
            holds=is_proved,
            is_unbounded=no,
            is_near_start=~no,
            is_at_start=~no,
            doubt=jnp.int32(Doubt.NONE),
            rounds=none,
            patience=jnp.int32(_PATIENCE),
            evaluations=none,
        )
        # A run that is merely paused, or out of steps, is judged where it stands.
        may_move = stalled | has_settled
        end = while_loop(lambda s: s.is_running, lambda s: _round(problem, point, s, may_move, stalled), start)

        is_no_worse = end.is_near_start | ~_has_climbed(problem, end)
        holds = end.holds & is_no_worse & (may_move | end.is_at_start)
        return Termination(
            status=status_if(holds, Status.CONVERGED, status_if(end.is_unbounded, Status.UNBOUNDED)),
            evaluations=end.evaluations,
            reduction=_REDUCTION,
            escape=_escape(problem, point, end),
            polished=end.point,
            needs_polish=~end.is_at_start & ~(stalled & end.is_near_start),
            doubt=end.doubt,
        )


def stopping_rule(tol: Any) -> Rule[Any]:
    return Certificate() if tol is None else Tolerance(tol)


def _has_climbed(problem: Problem, end: Round) -> Array:
    """Newton's method may do so on its way to another minimum."""
    return isinstance(problem, Composite) & (end.point.value > end.ceiling)


def _escape(problem: Problem, origin: Point, end: Round) -> Array | None:
    """The move for the solver to try: to the lowest point that was seen, or else the Newton step."""
    has_descended = jnp.any(end.escape != end.point.x)
    if isinstance(problem, Constrained):
        return jnp.where(has_descended & end.is_settled, end.escape - origin.x, 0)[: problem.size]
    if isinstance(problem, Composite):
        is_lower = (has_descended | (end.point.value < origin.value)) & ~_has_climbed(problem, end)
        return jnp.where(is_lower, end.escape - origin.x, end.first_step)
    return None


def _round(problem: Problem, origin: Point, last: Round, may_move: Array, stalled: Array) -> Round:
    """Factor once, and try the first stage. If that fails and Newton's method has no more to gain, try the second."""
    system = NewtonSystem.at(problem, _towards(problem, last.point, last.target), last.sides)
    found = polished(system, may_move)
    point, step, first = found.point, found.step, found.first
    target = system.moved(point, step.move)
    is_close = is_near(system, step) & ~found.is_running
    sides = jnp.where(is_close, system.next_sides(point), system.next_sides(point._replace(x=target)))
    keeps_active_set = jnp.all(sides == system.sides)
    is_settled = is_close & keeps_active_set
    model = tested_model(system, point, step, is_settled)
    holds = is_settled & system.is_regular & model.holds_all_round

    is_spent = is_settled & (is_negligible(system, first.move) | (is_near(system, first) & ~jnp.any(model.fails)))
    unsettled = abs(first.move) > problem.accuracy * system.sizes
    shrinks = largest(unsettled * first.move) <= _GEOMETRIC * largest(unsettled * last.last_step / system.columns)
    patience = last.patience - ~(shrinks & found.has_contracted)
    may_gain = found.has_contracted | ~keeps_active_set | (system.has_active_set & ~is_close)
    is_running = may_move & ~holds & ~is_spent & may_gain & (patience > 0) & (last.rounds < _MAX_ROUNDS)
    target = jnp.where(is_close, point.x, target)
    target = when(is_running & found.has_contracted, lambda w: _limit_at_zero(system, found, w), target)
    # A point that has drifted far along a set of solutions, or along a ray, is judged nearer to zero.
    is_far_out = degenerate.is_far_out(system, first)
    has_drifted = system.is_stored & is_far_out & (last.patience > 1)
    target = jnp.where(has_drifted, system.moved(system.point, first.move - system.null_part), target)
    sides = jnp.where(has_drifted, system.sides, sides)
    patience = jnp.where(has_drifted, last.patience - 1, patience)
    is_running |= has_drifted

    def second_stage(_: Verdict) -> Verdict:
        at_point = updated(system, point=point)
        if isinstance(at_point, StationarySystem):
            verdict = degenerate.of_minimum(at_point, step, model)
        else:
            verdict = degenerate.of_root(at_point, step, model, origin, stalled)
        doubt = jnp.where(is_far_out, jnp.int32(Doubt.ILL_CONDITIONED), verdict.doubt)
        return verdict._replace(holds=verdict.holds & keeps_active_set & ~is_far_out, doubt=doubt)

    verdict = Verdict(holds, jnp.int32(Doubt.NONE), jnp.zeros_like(point.x), jnp.int32(0), jnp.bool_(False))
    verdict = when(~holds & ~is_running, second_stage, verdict)
    rounding = problem.rounding(origin.value, jnp.bool_(True)) + problem.eps * inner(abs(system.u), system.terms)
    distance = abs(point.x - origin.x) / system.columns
    return Round(
        point=point,
        target=system.restricted(target, sides),
        sides=sides,
        first_step=jnp.where(last.rounds == 0, system.columns * first.move, last.first_step),
        ceiling=jnp.where(last.rounds == 0, origin.value + rounding, last.ceiling),
        last_step=system.columns * first.move,
        escape=point.x + system.columns * verdict.escape,
        is_running=is_running,
        is_settled=is_settled,
        holds=verdict.holds,
        is_unbounded=verdict.is_unbounded,
        is_near_start=jnp.all(distance <= nearness(system)),
        is_at_start=jnp.all(distance + abs(step.move) <= problem.accuracy * (system.sizes + system.start)),
        doubt=verdict.doubt,
        rounds=last.rounds + 1,
        patience=patience,
        evaluations=last.evaluations
        + system.is_stored * point.x.size
        + found.evaluations
        + model.probes
        + verdict.evaluations,
    )


def _towards(problem: Problem, point: Point, target: Array) -> Point:
    """Evaluate the target. Stop short of it if the function is not finite there, as an entropy's slope is at zero."""
    fractions = jnp.array([1, _TO_BOUNDARY, 0], target.dtype)

    def attempt(carry: tuple[Array, Point]) -> tuple[Array, Point]:
        count, _ = carry
        w = jnp.where(count == 0, target, point.x + fractions[count] * (target - point.x))
        return count + 1, problem.evaluate(jnp.where(fractions[count] == 0, point.x, w))

    def going(carry: tuple[Array, Point]) -> Array:
        count, found = carry
        return (count == 0) | (~found.finite & (count < len(fractions)))

    _, found = while_loop(going, attempt, (jnp.int32(0), point))
    return found


def _limit_at_zero(system: NewtonSystem, found: Polished, target: Array) -> Array:
    """Steps that shrink with their variable never become negligible beside it. So try their limit."""
    u = system.point.x / system.columns
    is_small = (abs(u) <= system.problem.accuracy**0.5 * largest(system.start)) | (system.start == 0)
    vanishes = is_small & (u * found.first.move < -_VANISHING * u * u)
    limit = system.problem.evaluate(system.projected(jnp.where(vanishes, 0, target)))
    is_solution = limit.finite & is_rounding(system, system.residual(limit), system.terms_at(limit), 0 * u)
    return select(is_solution, limit.x, target)
