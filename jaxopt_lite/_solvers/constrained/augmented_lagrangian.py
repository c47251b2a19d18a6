"""The method of multipliers (Hestenes, 1969; Powell, 1969), with the safeguards of Birgin and Martínez (2014)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.loop import Loop
from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._core.stopping.rules import Tolerance
from ..._data import checks
from ..._data.arrays import largest, reductions
from ..._jax.control import when
from ..._problems.constrained import Constrained
from ..stochastic.optax import Optax, is_optax
from .subproblems import Augmented, Violation

_FIRST_PENALTY, _PENALTY_FACTOR = 10, 10  # relative to the objective's curvature
_PROGRESS = 0.25  # the penalty grows if a step leaves more of the violation than this
_FIRST_TOL, _TOL_FACTOR = 1e-2, 0.1  # of an inner solve, relative to the slopes
_PATIENCE = 3  # steps in a row that rounding has kept from making progress


class Inner(NamedTuple):
    """The outcome of an inner solve. Violations are relative to the sizes of the rows."""

    status: Array
    evaluations: Array
    residuals: Array  # of each row's bounds, or of complementarity
    has_progressed: Array
    residual: Array  # the largest
    violation: Array


class Penalty(NamedTuple):
    factor: Array
    tol: Array
    move: Array  # to make before the next inner solve
    is_infeasible: Array  # whether the violation is large and stationary
    idle_steps: Array
    last: Inner


class AugmentedLagrangian(Solver[Constrained]):
    """For constraints, with no matrix and with any term. It is the default where `InteriorPoint` does not apply.

    A step minimises the objective plus a penalty on the constraints, and then updates the multipliers.

    Args:
        inner: The solver of those minimisations: any that `minimize` takes. None picks one from the term and the size.

    >>> total = jl.Constraint(jnp.sum, 1, 1)
    >>> fun = lambda x: jnp.sum((x - jnp.array([2.0, 0.0])) ** 2)
    >>> solver = jl.AugmentedLagrangian()
    >>> print(jl.minimize(fun, jnp.zeros(2), constraints=total, term=jl.terms.L1(2.0), solver=solver).x.round(3))
    [1. 0.]
    """

    inner: Any = None

    _max_steps = 100
    _terms = "all"

    def __post_init__(self) -> None:
        if is_optax(self.inner):
            checks.assign(self, inner=Optax(self.inner))
        if not isinstance(self.inner, Solver | None):
            raise TypeError(f"inner must be a solver object, such as jl.LBFGS(), or None, but got {self.inner!r}.")

    @property
    def _monotone(self) -> bool:
        return False

    def _init(self, problem: Constrained, point: Point, warm: None) -> Penalty:
        (x, y), one, none = problem.split(point.x), jnp.ones_like(point.value), jnp.int32(0)
        last = Inner(none, none, jnp.full_like(y, jnp.inf), jnp.bool_(True), one, one)
        return Penalty(_FIRST_PENALTY * one, _FIRST_TOL * one, jnp.zeros_like(x), jnp.bool_(False), none, last)

    def _propose(self, problem: Constrained, point: Point, state: Penalty) -> Proposal:
        (x, y), (_, rows) = problem.split(point.x), problem.split(point.gradient)
        sizes = problem.sizes_at(jnp.pad(x, (0, y.size)), largest(point.details.reach))
        units = jnp.maximum(sizes.rows, abs(problem.excess(rows)))
        penalties = state.factor * sizes.value / x.size / units**2

        augmented, rule = Augmented.of(problem, penalties, y), Tolerance(state.tol * largest(sizes.slopes))
        end = Loop(augmented, self.inner, rule, self.inner._max_steps).run_from(x + state.move)
        w = jnp.concatenate([end.iterate.point.x, following := augmented.multipliers(end.iterate.point.x)])
        value, gradient = problem.value_and_gradient(w)

        residuals, excess = abs(following - y) / penalties, abs(problem.excess(gradient[x.size :]))
        before, residual, violation = reductions([], [state.last.residuals / units, residuals / units, excess / units])
        violation /= jnp.maximum(end.iterate.point.x_norm / largest(sizes.variables), 1)
        last = Inner(end.status, end.evaluations, residuals, residual <= _PROGRESS * before, residual, violation)
        is_stuck = ~last.has_progressed & (violation > problem.accuracy**0.5)
        squared, found = Violation.of(problem, units**-2), end.iterate.point.x
        move, is_infeasible = when(
            is_stuck,
            lambda _: (squared.way_down(found, sizes.variables), squared.newton_test(found)[0]),
            (jnp.zeros_like(x), jnp.bool_(False)),
        )
        return Proposal(w, state._replace(move=move, is_infeasible=is_infeasible, last=last), (value, gradient))

    def _accepts(self, problem: Constrained, state: Penalty, trial: Trial) -> Array:
        """Under too weak a penalty, the objective may fall for ever outside the constraints."""
        last, is_unbounded = state.last, state.last.status == Status.UNBOUNDED
        has_stayed = jnp.where(
            is_unbounded, last.violation <= problem.accuracy, last.residual <= problem.accuracy**-0.5
        )
        return trial.point.finite & has_stayed

    def _update(self, problem: Constrained, state: Penalty, trial: Trial) -> Update:
        last, is_cut_short = state.last, state.last.status == Status.MAX_STEPS
        is_near, is_solved = last.residual <= problem.accuracy**0.5, last.status == Status.CONVERGED
        grows = ~last.has_progressed & (last.residual > problem.accuracy) & (is_solved | ~is_near)
        is_still = ~last.has_progressed | (trial.distance == 0)
        is_idle = is_still & is_near & (~is_solved | (state.tol <= problem.eps))
        following = state._replace(
            factor=jnp.where(grows, _PENALTY_FACTOR, 1) * state.factor,
            tol=jnp.maximum(_TOL_FACTOR * state.tol, problem.eps),
            idle_steps=jnp.where(is_idle, state.idle_steps + 1, 0),
        )
        is_spent = (following.factor > 1 / problem.accuracy) & ~jnp.any(state.move != 0)
        status = status_if(is_spent | (following.idle_steps >= _PATIENCE), Status.STALLED)
        status = status_if(is_spent & ~is_cut_short & state.is_infeasible, Status.INFEASIBLE, status)
        status = status_if(last.status == Status.UNBOUNDED, Status.UNBOUNDED, status)
        return Update(following, trial.distance, status, last.evaluations, hidden_progress=True)

    def _backtrack(self, problem: Constrained, state: Penalty, trial: Trial) -> Update:
        factor = _PENALTY_FACTOR * state.factor
        last = state.last._replace(residuals=jnp.full_like(state.last.residuals, jnp.inf))
        status = status_if(factor > 1 / problem.accuracy, Status.STALLED)
        return Update(
            state._replace(factor=factor, move=jnp.zeros_like(state.move), last=last),
            status=status,
            evaluations=last.evaluations,
        )

    def _escape(self, problem: Constrained, point: Point, state: Penalty, move: Array) -> Penalty:
        return state._replace(move=state.move + move)
