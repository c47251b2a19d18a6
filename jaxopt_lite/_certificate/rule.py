"""The rule for ``tol=None``."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem
from .._core.result import Status, status_if
from .._core.stopping.rules import Iterate, Rule, Termination, Tolerance
from .._data.arrays import inner
from .._jax.control import select
from .._jax.module import updated
from .._problems.composite import Composite
from .._problems.constrained import Constrained
from .._problems.equations import Equations
from .._problems.quadratic import Quadratic
from .convex import duality_gap
from .neighbours import check_without_derivatives
from .rounds import CHEAP_SIZE, Round, all_rounds, first_round
from .system import may_be_regular

_REDUCTION = 2  # after a failed check, the optimality must fall by this factor before the next


class Certificate(Rule[Problem]):
    """Converged if Newton's method, started at the point, finds evidence of a solution there."""

    has_second_stage: bool = True
    is_reported: bool = True  # if not, its result goes into a model, which has warnings of its own

    certifies = True

    @property
    def explains(self) -> bool:
        return self.is_reported

    def may_have_converged(self, problem: Problem, iterate: Iterate) -> Array:
        return problem.has_settled(iterate.point, iterate.distance) | (iterate.optimality == 0)

    def may_pass_if_stalled(self, problem: Problem, iterate: Iterate) -> Any:
        return problem.may_be_solved(iterate.point)

    def first_stage(self, problem: Problem, x: Array) -> Rule[Problem]:
        return updated(self, has_second_stage=not may_be_regular(problem, x))

    def check_convergence(self, problem: Problem, iterate: Iterate, stalled: Array) -> Termination:
        point, has_tiny_steps = iterate.point, self.may_have_converged(problem, iterate)
        if isinstance(problem, Equations) and not problem.is_differentiable(point.x):
            holds, probes = check_without_derivatives(problem, point, has_tiny_steps, stalled)
            return Termination(status_if(holds, Status.CONVERGED), probes, _REDUCTION)

        # A run that is merely paused, or out of steps, is judged where it stands.
        may_move = stalled | has_tiny_steps
        is_proved, needs_rounds = _by_duality(problem, point, has_tiny_steps, stalled)
        end = Round.before(problem, point, needs_rounds)
        if self.has_second_stage:
            end = all_rounds(problem, end, may_move, stalled)
        elif not isinstance(problem, Quadratic):
            end = first_round(problem, end, may_move)

        holds = end.holds & (end.is_near_origin | _may_stray(problem, point, end, has_tiny_steps))
        holds &= may_move | end.origin_is_accurate
        return Termination(
            status=status_if(holds | is_proved, Status.CONVERGED, status_if(end.is_unbounded, Status.UNBOUNDED)),
            evaluations=end.evaluations,
            reduction=_REDUCTION,
            escape=_escape(problem, point, end),
            polished=select(holds, end.point, point),
            needs_polish=~end.origin_is_accurate & ~(stalled & end.is_near_origin),
            doubt=end.doubt,
            is_deferred=not self.has_second_stage and end.is_running,
        )


def stopping_rule(tol: Any, is_reported: bool = True) -> Rule[Any]:
    return Certificate(is_reported=is_reported) if tol is None else Tolerance(tol)


def _by_duality(problem: Problem, point: Point, has_tiny_steps: Array, stalled: Array) -> tuple[Array, Array]:
    """Whether a duality gap proves the point a solution, and whether to run Newton's method from it all the same."""
    if not isinstance(problem, Quadratic):
        return jnp.bool_(False), point.finite
    gap = duality_gap(problem, point)
    needs_rounds = (
        (has_tiny_steps | stalled) & ~gap.is_sharp if point.x.size <= CHEAP_SIZE else stalled & ~gap.is_closed
    )
    return gap.is_closed, needs_rounds & point.finite


def _may_stray(problem: Problem, origin: Point, end: Round, has_tiny_steps: Array) -> Array:
    """Whether a solution that is not near the solver's point may stand for it. A higher minimum may not."""
    if isinstance(problem, Equations):
        return has_tiny_steps | problem.may_be_solved(origin)
    if isinstance(problem, Constrained):  # A point outside the constraints may be lower by what the multipliers charge.
        (_, y), (_, rows) = problem.split(end.point.x), problem.split(origin.gradient)
        is_no_higher = end.point.value <= end.ceiling + 2 * inner(abs(y), abs(problem.excess(rows)))
        return is_no_higher | isinstance(problem, Quadratic)
    return end.point.value <= end.ceiling


def _escape(problem: Problem, origin: Point, end: Round) -> Array | None:
    """The move for the solver to try: to the lowest point that was seen, or else the Newton step."""
    move = end.point.x + end.escape - origin.x
    has_descended = jnp.any(end.escape != 0)
    if isinstance(problem, Constrained):
        return jnp.where(has_descended & end.is_settled, move, 0)[: problem.size]
    if isinstance(problem, Composite):
        is_lower = (has_descended | (end.point.value < origin.value)) & (end.point.value <= end.ceiling)
        move = jnp.where(is_lower, move, end.first_step)
        return jnp.where(end.has_faded & ~has_descended, 0, move)  # which would only lead on to where it underflows
    return None
