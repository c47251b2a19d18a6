"""Newton's method on the KKT conditions, which goes first in a warm start.

A step holds the active rows and variables on their bounds, factors the KKT matrix once, and takes simplified Newton
steps for as long as they contract. It then updates the active set as the primal-dual active-set method does
(Hintermüller, Ito and Kunisch, 2002): what is violated enters, and what has a multiplier of the wrong sign leaves.

The method is local, and has no safeguard. If it fails, the loop's successor starts afresh.
The notation is that of `barrier`. An entry of ``v = (x, s)`` has a *side*: −1 or 1 on its lower or upper bound, else 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._certificate.regular import MAX_CONTRACTION
from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._data.arrays import largest, or_one
from ..._jax.backend import dot
from ..._jax.control import select, while_loop
from ..._linalg.kkt import CondensedKKT
from ..._problems.constrained import Constrained, KKTPoint
from .barrier import ProgramScaling

_MAX_STEPS = 8  # about what a cold start costs
_MAX_SOLVES = 10  # with one factorisation
_PASSES = 3  # of the linear solve. Every pass after the first is iterative refinement
_NEGLIGIBLE = 1e-3  # the ratio of a scaled multiplier to its slack, or of a slack to its multiplier, that counts as 0


class WarmNewtonState(NamedTuple):
    sides: Array  # for the next step
    error: Array  # the length of the last simplified step, or inf if the sides then changed
    steps: Array
    evaluations: Array  # of the last trial


class _Prediction(NamedTuple):
    """The end of a simplified Newton step, which may lie outside the bounds."""

    w: Array
    gradient: Array  # ∇L there, by the linear model
    move: Array
    length: Array  # of the move, in the scaled program


class _Model(NamedTuple):
    """The program's Hessian and Jacobian at a point, equilibrated."""

    scaling: ProgramScaling
    hessian: Array
    jacobian: Array
    v_norm: Array
    curvature: Array  # a typical ratio of a multiplier to a slack

    @staticmethod
    def at(problem: Constrained, point: KKTPoint) -> "_Model":
        hessian, jacobian = problem.hessian_and_jacobian(point.x)
        objective_gradient = point.primal_gradient - dot(point.multipliers, jacobian)
        scaling = ProgramScaling.equilibrating(hessian, objective_gradient, jacobian)
        hessian, jacobian = scaling.scaled_matrices(hessian, jacobian)
        slope = largest(objective_gradient * scaling.variables) / scaling.value
        v_norm = or_one(largest(scaling.scaled_v(point.variables, point.rows)))
        return _Model(scaling, hessian, jacobian, v_norm, or_one(jnp.maximum(largest(hessian), slope / v_norm)))

    def shown_sides(self, problem: Constrained, point: KKTPoint) -> Array:
        """The active set of the start. An interior point leaves small multipliers and slacks that stand for zeros."""
        scaling = self.scaling
        v, multipliers = _v_and_multipliers(problem, point.x, point.gradient)
        lower, upper = problem.all_bounds(point.variables)
        scales = jnp.concatenate([scaling.variables, scaling.rows])
        slacks = jnp.where(multipliers > 0, upper - v, v - lower) / scales
        ratios = abs(multipliers) * scales / scaling.value / self.curvature / jnp.maximum(slacks, 0)
        # A row's multiplier was given, and is trusted. A variable's is only its gradient, so its slack decides.
        least_ratios = jnp.where(jnp.arange(v.size) < problem.size, 1 / _NEGLIGIBLE, _NEGLIGIBLE)
        return jnp.where(lower == upper, 1, jnp.where(ratios > least_ratios, jnp.sign(multipliers), 0))

    def solve(self, problem: Constrained, point: KKTPoint, sides: Array) -> tuple[_Prediction, Array]:
        """Solve the KKT equations of an active set. Return the last step that contracted, and the number tried."""
        scaling = self.scaling
        is_active = sides != 0
        x_is_active, row_is_active = problem.split(is_active)
        x_bounds, row_bounds = problem.split(jnp.where(sides < 0, *problem.all_bounds(point.variables)))
        system = CondensedKKT.of(self.hessian, self.jacobian, jnp.where(is_active, jnp.inf, 0), self.curvature)

        def step_from(w: Array) -> _Prediction:
            _, gradient = problem.value_and_gradient(w)
            x_gradient, rows = problem.split(gradient)
            b = jnp.pad(-x_gradient * scaling.variables / scaling.value, (0, rows.size))
            dv, dy = system.solve(b, jnp.where(row_is_active, rows - row_bounds, 0) / scaling.rows, _PASSES)
            dx = dv[: problem.size]
            x_change = (dot(self.hessian, dx) + dot(dy, self.jacobian)) * scaling.value / scaling.variables
            change = jnp.concatenate([x_change, dot(self.jacobian, dx) * scaling.rows])
            move = scaling.unscaled_w(dv, dy)
            return _Prediction(
                w + move, gradient + change, move, jnp.maximum(largest(dx), largest(dy) / self.curvature)
            )

        def advance(carry: tuple[_Prediction, Array, Array]) -> tuple[_Prediction, Array, Array]:
            last, solves, _ = carry
            new = step_from(problem.feasible(last.w))
            is_kept = (solves == 0) | (new.length < MAX_CONTRACTION * last.length)
            return select(is_kept, new, last), solves + 1, is_kept & (solves + 1 < _MAX_SOLVES)

        x = jnp.where(x_is_active, x_bounds, point.variables)
        w = jnp.concatenate([x, jnp.where(row_is_active, point.multipliers, 0)])
        start = _Prediction(w, point.gradient, jnp.zeros_like(w), jnp.zeros_like(point.value))
        end, solves, _ = while_loop(lambda carry: carry[2], advance, (start, jnp.int32(0), jnp.bool_(True)))
        # If the equations are singular, only the regularisation limits the step. Refuse such a point.
        is_too_far = largest((end.w - w)[: problem.size] / scaling.variables) > problem.eps**-0.5 * self.v_norm
        return end._replace(w=jnp.where(is_too_far, jnp.nan, end.w)), solves


class WarmNewton(Solver[Constrained]):
    start: Array  # (x, y). `_start` ignores its argument, which is the cold start for the next solver

    _terms = "bounds"
    _is_quicker_in_turn = True
    # `_monotone` stays true, since a run that fails is never reported.

    def _start(self, problem: Constrained, x: Array) -> KKTPoint:
        return problem.evaluate(problem.feasible(self.start))

    def _init(self, problem: Constrained, point: KKTPoint, warm: None) -> WarmNewtonState:
        return WarmNewtonState(point.sides, jnp.zeros_like(point.value), jnp.int32(0), jnp.int32(0))

    def _propose(self, problem: Constrained, point: KKTPoint, state: WarmNewtonState) -> Proposal:
        model = _Model.at(problem, point)
        sides = jnp.where(state.steps == 0, model.shown_sides(problem, point), state.sides)
        end, solves = model.solve(problem, point, sides)

        v, multipliers = _v_and_multipliers(problem, end.w, end.gradient)
        lower, upper = problem.all_bounds(point.variables)
        leaves = (sides * multipliers < 0) & (lower < upper)
        violated_sides = (v > upper).astype(v.dtype) - (v < lower)
        next_sides = jnp.where(sides == 0, violated_sides, jnp.where(leaves, 0, sides))

        x, y = problem.split(problem.feasible(end.w))
        w = jnp.concatenate([x, jnp.where(leaves[problem.size :], 0, y)])
        error = jnp.where(jnp.all(next_sides == sides), largest(end.move[: problem.size] / problem.x_scale), jnp.inf)
        return Proposal(w, WarmNewtonState(next_sides, error, state.steps + 1, problem.size + solves))

    def _update(self, problem: Constrained, state: WarmNewtonState, trial: Trial) -> Update:
        return Update(
            state,
            step_size=trial.distance,
            status=status_if(state.steps >= _MAX_STEPS, Status.STALLED),
            evaluations=state.evaluations,
            point=problem.with_active_set(trial.point, jnp.stack([state.sides < 0, state.sides > 0])),
            distance=jnp.minimum(state.error, trial.distance),
        )


def _v_and_multipliers(problem: Constrained, w: Array, gradient: Array) -> tuple[Array, Array]:
    """``v = (x, c(x))``, and the multipliers of its bounds. That of a variable is minus the Lagrangian's gradient."""
    (x, y), (x_gradient, rows) = problem.split(w), problem.split(gradient)
    return jnp.concatenate([x, rows]), jnp.concatenate([-x_gradient, y])
