"""The method of multipliers (Hestenes, 1969; Powell, 1969), with the safeguards of Birgin and Martínez (2014).

A step minimises the augmented Lagrangian in ``x``, and sets ``y ← ρ·excess(c(x) + y/ρ)``. The penalties ``ρ`` grow
whenever the residual ``|Δy|/ρ`` has not fallen enough, and the inner tolerance shrinks at every step.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.loop import Loop
from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._core.stopping.rules import Tolerance
from ..._core.stopping.stall import Progress
from ..._data import checks
from ..._data.arrays import largest, reductions
from ..._jax.control import when
from ..._problems.constrained import Constrained, KKTPoint
from ..stochastic.optax import Optax, is_optax
from .subproblems import Augmented, Violation

_FIRST_PENALTY = 10  # relative to the objective's curvature
_PENALTY_FACTOR = 10
_PROGRESS = 0.25  # the penalty grows unless a step lowers the residual to this fraction
_FIRST_TOL = 1e-2  # of an inner solve, relative to the scale of the gradient
_TOL_FACTOR = 0.1
_PATIENCE = 3  # steps in a row that rounding has kept from making progress


class InnerSolve(NamedTuple):
    """The outcome of an inner solve."""

    status: Array
    evaluations: Array
    residuals: Array  # |Δy|/ρ, which measures both feasibility and complementarity
    has_progressed: Array
    max_residual: Array  # relative to the scales of the rows
    violation: Array  # the largest, relative to the same scales


class AugmentedLagrangianState(NamedTuple):
    penalty: Array  # ρ in the scaled program
    tol: Array
    move: Array  # to make before the next inner solve
    is_infeasible: Array  # whether the violation is large and at a local minimum
    progress: Progress
    last: InnerSolve


class AugmentedLagrangian(Solver[Constrained]):
    """The matrix-free solver for constraints, with any term. It is the default where `InteriorPoint` does not apply.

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

    def _init(self, problem: Constrained, point: KKTPoint, warm: None) -> AugmentedLagrangianState:
        x, y = point.variables, point.multipliers
        one = jnp.ones_like(point.value)
        last = InnerSolve(
            status=jnp.int32(0),
            evaluations=jnp.int32(0),
            residuals=jnp.full_like(y, jnp.inf),
            has_progressed=jnp.bool_(True),
            max_residual=one,
            violation=one,
        )
        return AugmentedLagrangianState(
            penalty=_FIRST_PENALTY * one,
            tol=_FIRST_TOL * one,
            move=jnp.zeros_like(x),
            is_infeasible=jnp.bool_(False),
            progress=Progress.start(),
            last=last,
        )

    def _propose(self, problem: Constrained, point: KKTPoint, state: AugmentedLagrangianState) -> Proposal:
        x, y = point.variables, point.multipliers
        scales = problem.kkt_scales(jnp.pad(x, (0, y.size)), largest(point.peak))
        row_scales = jnp.maximum(scales.rows, abs(problem.excess(point.rows)))
        penalties = state.penalty * scales.value / x.size / row_scales**2

        augmented = Augmented.of(problem, penalties, y)
        rule = Tolerance(state.tol * largest(scales.gradient))
        end = Loop(augmented, self.inner, rule, self.inner._max_steps).run_from(x + state.move)
        new_x = end.iterate.point.x
        new_y = augmented.multipliers(new_x)
        w = jnp.concatenate([new_x, new_y])
        value, gradient = problem.value_and_gradient(w)

        residuals = abs(new_y - y) / penalties
        excess = abs(problem.excess(gradient[x.size :]))
        relative = [state.last.residuals / row_scales, residuals / row_scales, excess / row_scales]
        old_residual, max_residual, violation = reductions([], relative)
        violation /= jnp.maximum(end.iterate.point.x_norm / largest(scales.variables), 1)  # the rows grow with x
        has_progressed = max_residual <= _PROGRESS * old_residual
        last = InnerSolve(end.status, end.evaluations, residuals, has_progressed, max_residual, violation)

        squared_violation = Violation.of(problem, row_scales**-2)

        def examine_violation(_: Any) -> tuple[Array, Array]:
            move = squared_violation.escape_move(new_x, scales.variables)
            return move, squared_violation.newton_test(new_x).is_minimum

        is_stuck = ~has_progressed & (violation > problem.accuracy**0.5)
        move, is_infeasible = when(is_stuck, examine_violation, (jnp.zeros_like(x), jnp.bool_(False)))
        return Proposal(w, state._replace(move=move, is_infeasible=is_infeasible, last=last), (value, gradient))

    def _accepts(self, problem: Constrained, state: AugmentedLagrangianState, trial: Trial) -> Array:
        """Reject a trial far outside the constraints, where too weak a penalty may leave the objective unbounded."""
        last = state.last
        is_feasible = last.violation <= problem.accuracy
        is_moderate = last.max_residual <= problem.accuracy**-0.5
        return trial.point.finite & jnp.where(last.status == Status.UNBOUNDED, is_feasible, is_moderate)

    def _update(self, problem: Constrained, state: AugmentedLagrangianState, trial: Trial) -> Update:
        last = state.last
        is_near = last.max_residual <= problem.accuracy**0.5
        inner_converged = last.status == Status.CONVERGED
        raises_penalty = ~last.has_progressed & (last.max_residual > problem.accuracy) & (inner_converged | ~is_near)
        no_progress = ~last.has_progressed | (trial.distance == 0)
        is_stalled = no_progress & is_near & (~inner_converged | (state.tol <= problem.eps))
        new = state._replace(
            penalty=jnp.where(raises_penalty, _PENALTY_FACTOR, 1) * state.penalty,
            tol=jnp.maximum(_TOL_FACTOR * state.tol, problem.eps),
            progress=state.progress.after_step(has_progressed=~is_stalled),
        )
        gives_up = (new.penalty > 1 / problem.accuracy) & ~jnp.any(state.move != 0)
        ran_out_of_steps = last.status == Status.MAX_STEPS
        status = status_if(gives_up | (new.progress.idle_steps >= _PATIENCE), Status.STALLED)
        status = status_if(gives_up & ~ran_out_of_steps & state.is_infeasible, Status.INFEASIBLE, status)
        status = status_if(last.status == Status.UNBOUNDED, Status.UNBOUNDED, status)
        return Update(new, trial.distance, status, last.evaluations, hidden_progress=True)

    def _backtrack(self, problem: Constrained, state: AugmentedLagrangianState, trial: Trial) -> Update:
        penalty = _PENALTY_FACTOR * state.penalty
        last = state.last._replace(residuals=jnp.full_like(state.last.residuals, jnp.inf))
        new = state._replace(penalty=penalty, move=jnp.zeros_like(state.move), last=last)
        status = status_if(penalty > 1 / problem.accuracy, Status.STALLED)
        return Update(new, status=status, evaluations=last.evaluations)

    def _escape(
        self, problem: Constrained, point: KKTPoint, state: AugmentedLagrangianState, move: Array
    ) -> AugmentedLagrangianState:
        return state._replace(move=state.move + move)
