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
from .barrier import Units
from .subproblems import Violation

_REDUCTION = 1e-4  # of the squared violation
_MAX_STEPS = 1000
_BACKTRACK, _TRIALS = 0.25, 8
_NUDGE = 1e-3  # relative to the variables. It leads off a point where the violation is level, but not least


class Restored(NamedTuple):
    x: Array
    status: Array  # RUNNING, unless a violation that is not negligible can be lowered no further
    evaluations: Array


class _Below(Rule[Problem]):
    value: Array

    def may_have_converged(self, problem: Problem, iterate: Iterate) -> Array:
        return iterate.point.value <= self.value

    def check_convergence(self, problem: Problem, iterate: Iterate, stalled: Array) -> Termination:
        return Termination(status_if(self.may_have_converged(problem, iterate), Status.CONVERGED))

    def checks_once(self, problem: Problem) -> bool:
        return True


def restore(problem: Constrained, units: Units, x: Array, rows: Array) -> Restored:
    violation = Violation.of(problem, units.rows**-2)
    rule = _Below(_REDUCTION * jnp.sum(jnp.square(problem.excess(rows) / units.rows)) / 2)
    end = Loop(violation, LBFGS(), rule, _MAX_STEPS).run_from(x + _NUDGE * units.variables * uniform_pattern(x, 0))
    point = end.iterate.point
    is_least, is_large, following = violation.newton_test(point.x)
    is_stuck = (end.status == Status.STALLED) & is_large
    # The Newton step needs a search, since rows that hold here may be violated along it.
    trials = point.x + _BACKTRACK ** jnp.arange(_TRIALS, dtype=x.dtype)[:, None] * (following - point.x)
    values = jnp.nan_to_num(lax.map(violation.smooth, trials), nan=jnp.inf)
    gains = jnp.min(values) < point.value
    reason = status_if(is_least, Status.INFEASIBLE, status_if(~gains, Status.STALLED))
    x = jnp.where(gains, trials[jnp.argmin(values)], point.x)
    return Restored(x, jnp.where(is_stuck, reason, RUNNING), end.evaluations)
