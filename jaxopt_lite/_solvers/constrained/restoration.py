"""Feasibility restoration: where no step of the interior point is acceptable, lower the violation alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.loop import Loop
from ..._core.problem import Problem
from ..._core.result import RUNNING, Status, status_if
from ..._core.stopping.rules import Iterate, Rule, Termination
from ..._data.arrays import uniform_pattern
from ..._problems.constrained import Constrained
from ..smooth.lbfgs import LBFGS
from .barrier import ProgramScaling
from .subproblems import Violation

_REDUCTION = 1e-4  # restoration ends once the squared violation has fallen to this fraction
_MAX_STEPS = 1000
_BACKTRACK, _TRIALS = 0.25, 8  # of the search along the last Newton step
_PERTURBATION = 1e-3  # of the start, relative to the variables, to leave a stationary point that is not a minimum


class Restored(NamedTuple):
    x: Array
    status: Array  # RUNNING, unless a violation that is not negligible can be lowered no further
    evaluations: Array


class _Below(Rule[Problem]):
    """Stop at a target value."""

    value: Array

    def may_have_converged(self, problem: Problem, iterate: Iterate) -> Array:
        return iterate.point.value <= self.value

    def check_convergence(self, problem: Problem, iterate: Iterate, stalled: Array) -> Termination:
        return Termination(status_if(self.may_have_converged(problem, iterate), Status.CONVERGED))

    def checks_once(self, problem: Problem) -> bool:
        return True


def restore(problem: Constrained, scaling: ProgramScaling, x: Array, rows: Array) -> Restored:
    """Minimise the scaled violation by L-BFGS, and then try one Newton step."""
    violation = Violation.of(problem, scaling.rows**-2)
    target = _REDUCTION * jnp.sum(jnp.square(problem.excess(rows) / scaling.rows)) / 2
    start = x + _PERTURBATION * scaling.variables * uniform_pattern(x, 0)
    end = Loop(violation, LBFGS(), _Below(target), _MAX_STEPS).run_from(start)
    point = end.iterate.point
    test = violation.newton_test(point.x)

    # The Newton step needs a search, since rows that hold here may be violated along it.
    step_sizes = _BACKTRACK ** jnp.arange(_TRIALS, dtype=x.dtype)[:, None]
    trials = point.x + step_sizes * (test.newton_point - point.x)
    values = jnp.nan_to_num(lax.map(violation.smooth, trials), nan=jnp.inf)
    has_decreased = jnp.min(values) < point.value
    x = jnp.where(has_decreased, trials[jnp.argmin(values)], point.x)

    # A stall at a minimum is INFEASIBLE. Any other stall ends the run, unless the Newton step lowered the violation.
    is_stuck = (end.status == Status.STALLED) & test.exceeds_rounding
    reason = status_if(test.is_minimum, Status.INFEASIBLE, status_if(~has_decreased, Status.STALLED))
    return Restored(x, jnp.where(is_stuck, reason, RUNNING), end.evaluations)
