"""The rule for ``tol=None``."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._core.problem import AnyPoint, Problem
from .._core.result import Status, status_if
from .._core.stopping.rules import Iterate, Rule, Termination, Tolerance
from .._data.arrays import inner
from .._jax.control import select, when
from .._jax.module import updated
from .._problems.composite import Composite
from .._problems.constrained import Constrained
from .._problems.equations import Equations
from .._problems.quadratic import Quadratic
from .convex import duality_gap
from .neighbours import check_without_derivatives
from .rounds import Round, all_rounds, first_round
from .system import CHEAP_SIZE, may_be_regular

_REDUCTION = 2  # after a failed check, the optimality must fall by this factor before the next


class Certificate(Rule[Problem]):
    """Converged if Newton's method, started at the point, finds evidence of a solution there."""

    has_second_stage: bool = True
    is_reported: bool = True  # false if the result goes into a model, which has warnings of its own

    certifies = True

    @property
    def explains(self) -> bool:
        return self.is_reported

    def may_have_converged(self, problem: Problem, iterate: Iterate) -> Array:
        return problem.has_settled(iterate.point, iterate.distance) | (iterate.optimality == 0)

    def may_pass_if_stalled(self, problem: Problem, iterate: Iterate) -> Any:
        return problem.may_be_solved(iterate.point)

    def first_stage(self, problem: Problem, x: Array) -> Rule[Problem]:
        """Leave out the second stage, unless every check of this problem would need it."""
        return updated(self, has_second_stage=not may_be_regular(problem, x))

    def check_convergence(self, problem: Problem, iterate: Iterate, stalled: Array) -> Termination:
        point = iterate.point
        has_tiny_steps = self.may_have_converged(problem, iterate)
        if isinstance(problem, Equations) and not problem.is_differentiable(point.x):
            is_root, evaluations = check_without_derivatives(problem, point, has_tiny_steps, stalled)
            return Termination(status_if(is_root, Status.CONVERGED), evaluations, _REDUCTION)

        # At a periodic check, or at the end of the budget, only the solver's own point can be certified.
        may_move = stalled | has_tiny_steps
        has_no_gap, needs_newton = _check_duality_gap(problem, point, has_tiny_steps, stalled)
        end = Round.initial(problem, point, needs_newton)
        if self.has_second_stage:
            end = all_rounds(problem, end, may_move, stalled)
        elif not isinstance(problem, Quadratic):  # whose gap usually decides, so all its Newton steps are deferred
            end = first_round(problem, end, may_move)

        # The certified point must be within the step tolerance of the candidate, or be allowed to replace it.
        is_near = end.is_near_candidate & ~_has_climbed(problem, end)
        is_acceptable = is_near | _accepts_distant_solution(problem, end, has_tiny_steps)
        # If the check may not move the point, the candidate must itself be within δ of the solution.
        is_certified = end.is_certified & is_acceptable & (may_move | end.candidate_is_accurate)
        otherwise = status_if(end.is_unbounded, Status.UNBOUNDED)
        evaluations = end.evaluations
        if self.has_second_stage and isinstance(problem, Composite):
            has_run_away = stalled & ~end.is_unbounded & (point.x_norm > problem.divergence_radius)
            is_level = when(has_run_away, lambda _: problem.is_level_beyond(point), jnp.bool_(False))
            otherwise = status_if(is_level, Status.STALLED, otherwise)
            evaluations += has_run_away
        return Termination(
            status=status_if(is_certified | has_no_gap, Status.CONVERGED, otherwise),
            evaluations=evaluations,
            reduction=_REDUCTION,
            escape=_escape(problem, end),
            polished=select(is_certified, end.point, point),
            needs_polish=~end.candidate_is_accurate & ~(stalled & end.is_near_candidate),
            doubt=end.doubt,
            is_deferred=not self.has_second_stage and end.is_running,
        )


def stopping_rule(tol: Any, is_reported: bool = True) -> Rule[Any]:
    return Certificate(is_reported=is_reported) if tol is None else Tolerance(tol)


def _check_duality_gap(problem: Problem, point: AnyPoint, has_tiny_steps: Array, stalled: Array) -> tuple[Array, Array]:
    """Return whether a duality gap proves the point optimal, and whether Newton's method should run from it."""
    if not isinstance(problem, Quadratic):
        return jnp.bool_(False), point.finite
    gap = duality_gap(problem, point)
    if point.x.size <= CHEAP_SIZE:  # A small program is worth polishing even if its gap is closed.
        needs_newton = (has_tiny_steps | stalled) & ~gap.is_exact
    else:
        needs_newton = stalled & ~gap.is_closed
    return gap.is_closed, needs_newton & point.finite


def _has_climbed(problem: Problem, end: Round) -> Array:
    """Whether the value rose by more than noise. With almost no curvature, a huge step is short in scaled variables."""
    if not isinstance(problem, Composite):
        return jnp.bool_(False)
    noise = problem.accuracy**0.5 * (abs(end.candidate.value) + abs(problem.scales.value))
    return end.point.value > end.max_value + noise


def _accepts_distant_solution(problem: Problem, end: Round, has_tiny_steps: Array) -> Array:
    """Whether a solution far from the candidate may be returned in its place. A higher minimum may not."""
    if isinstance(problem, Equations):
        return has_tiny_steps | problem.may_be_solved(end.candidate)
    if isinstance(problem, Constrained):
        # An infeasible candidate can lie below the minimum, by about |y|·|violation|.
        allowance = 2 * inner(abs(end.point.multipliers), abs(problem.excess(end.candidate.rows)))
        return (end.point.value <= end.max_value + allowance) | isinstance(problem, Quadratic)
    return end.point.value <= end.max_value


def _escape(problem: Problem, end: Round) -> Array | None:
    """The move for the solver to try: to the lowest point that was found, or else the Newton step."""
    move = end.point.x + end.escape - end.candidate.x
    has_descended = jnp.any(end.escape != 0)
    if isinstance(problem, Constrained):
        return jnp.where(has_descended & end.has_converged, move, 0)[: problem.size]
    if isinstance(problem, Composite):
        may_be_lower = has_descended | (end.point.value < end.candidate.value)
        move = jnp.where(may_be_lower, move, end.candidate_step)
        # Along an asymptote, Newton steps would only lead on to where the function underflows.
        return jnp.where(end.suspects_asymptote & ~has_descended, 0, move)
    return None
