"""The primal-dual interior point for nonlinear constraints, after Wächter and Biegler (2006)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._core.result import RUNNING, Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._data.arrays import inner, largest
from ..._jax.control import in_turn, when
from ..._jax.module import updated
from ..._problems.constrained import Constrained
from .barrier import Interior, Limits, Units
from .central_path import Direction, Path, pushed_inside
from .filter import Filter
from .restoration import Restored, restore

_SHORTEST = 1e-6  # length of a step, before the search gives up
_MAX_RESTARTS = 10
_GROWTH_POWER = 0.25  # of 1/eps: the factor by which x may grow or shrink in one path's units
_PATIENCE = 10  # short steps that neither lower the value nor halve the optimality


class Step(NamedTuple):
    """The search along one direction."""

    length: Array
    is_stale: Array  # whether the direction has yet to be found
    is_shortened: Array
    is_corrected: Array
    correction: Array  # of second order, to add to c − s
    evaluations: Array  # not yet counted

    @staticmethod
    def first(y: Array) -> "Step":
        no = jnp.bool_(False)
        return Step(jnp.ones((), y.dtype), ~no, no, no, jnp.zeros_like(y), jnp.int32(0))


class Search(NamedTuple):
    path: Path
    direction: Direction
    step: Step
    optimality_mark: Array  # where it last made progress, or after the last long step
    value_mark: Array
    idle_steps: Array
    # A new path starts after a move from the stopping rule, after restoration, or when x has left its units.
    restarts_next: Array
    is_cold: Array  # whether that path has yet to be set up
    move: Array
    restores: Array
    restarts: Array
    status: Array  # from restoration

    @property
    def trial_path(self) -> Path:
        return self.path.moved(self.direction, self.step.length)


class InteriorPoint(Solver[Constrained]):
    """For constraints, with dense matrices. It is their default up to 5,000 variables. It takes bounds.

    It takes Newton steps on the KKT conditions, with exact Hessians, and never evaluates outside the bounds. In `qp`
    it is Mehrotra's method, and ends with a polish on the active set.

    >>> circle = jl.Constraint(lambda x: x @ x, 2, 2)
    >>> result = jl.minimize(jnp.sum, jnp.array([1.0, 0.5]), constraints=circle, solver=jl.InteriorPoint())
    >>> print(result.x.round(3), result.multipliers.round(3))
    [-1. -1.] 0.5
    """

    _max_steps = 1000
    _terms = "bounds"
    _is_quicker_in_turn = True

    @property
    def _monotone(self) -> bool:
        return False

    def _feasible_start(self, problem: Constrained, x: Array) -> Array:
        return pushed_inside(problem, problem.feasible(x))

    def _init(self, problem: Constrained, point: Point, warm: None) -> Search:
        """Only the shapes count, since the first trial starts a path, with the code that restarts use."""
        w, (x, y) = jnp.zeros_like(point.x), jax.tree.map(jnp.zeros_like, problem.split(point.x))
        zero, none, no = jnp.zeros_like(point.value), jnp.int32(0), jnp.bool_(False)
        at = Interior(w, jnp.stack([w, w]), jnp.stack([w, w]), y)
        path = Path(Units(x, y, zero), Limits(w, w), at, zero, Filter.empty(zero), zero)
        direction = Direction(at, zero, zero, zero, zero, no)
        return Search(
            path=path,
            direction=direction,
            step=Step.first(y),
            optimality_mark=zero + jnp.inf,
            value_mark=zero + jnp.inf,
            idle_steps=none,
            restarts_next=no,
            is_cold=~no,
            move=x,
            restores=no,
            restarts=none,
            status=jnp.int32(RUNNING),
        )

    def _propose(self, problem: Constrained, point: Point, state: Search) -> Proposal:
        def with_direction(state: Search) -> Search:
            path = when(state.is_cold, lambda _: Path.start(problem, point), state.path)
            direction = path.direction(problem, point, state.step.correction)
            length = direction.longest * jnp.where(state.step.is_shortened, 0.5, 1)
            step = state.step._replace(length=length, evaluations=jnp.int32(problem.size))
            return state._replace(path=path, direction=direction, step=step, is_cold=jnp.bool_(False))

        def restart(proposal: Proposal) -> Proposal:
            (x, y), (_, rows) = problem.split(point.x), problem.split(point.gradient)
            moved = Restored(problem.objective.feasible(x + state.move), jnp.int32(RUNNING), jnp.int32(0))
            found = _restored_if(state.restores, problem, state.path.units, x, rows, moved)
            w, step = jnp.pad(found.x, (0, y.size)), state.step._replace(evaluations=found.evaluations)
            w = jnp.where(found.status == Status.INFEASIBLE, w, pushed_inside(problem, w))
            return Proposal(w, state._replace(step=step, status=found.status))

        state = when(state.step.is_stale & ~state.restarts_next, with_direction, state)
        at = state.trial_path.at
        w = problem.feasible(state.path.units.vector(at.v, at.y))
        return when(state.restarts_next, restart, Proposal(w, state))

    def _accepts(self, problem: Constrained, state: Search, trial: Trial) -> Array:
        old, new = state.path.pair(trial.origin), state.trial_path.pair(trial.point)
        length, rounding = state.step.length, problem.rounding(old.value, jnp.bool_(False))
        is_trusted = state.direction.is_short & (new.violation <= jnp.maximum(old.violation / 2, problem.accuracy))
        is_better = (length >= _SHORTEST) & state.path.filter.accepts(old, new, length, state.direction.slope, rounding)
        return trial.point.finite & (state.restarts_next | is_trusted | is_better)

    def _update(self, problem: Constrained, state: Search, trial: Trial) -> Update:
        optimality, value, restarts = problem.optimality(trial.point), trial.point.value, state.restarts_next
        is_short = state.direction.is_short & ~restarts
        is_sharper = ~is_short | (optimality < state.optimality_mark / 2)
        is_lower = ~is_short | (value < state.value_mark - problem.accuracy * abs(value))
        rescales = _has_left_its_units(problem, trial.point, state.path) & ~restarts
        idle_steps = jnp.where(is_sharper | is_lower, 0, state.idle_steps + 1)
        # Iterates that run off or stand still, far from the constraints, may have none to meet.
        is_infeasible = largest(state.trial_path.residuals(trial.point)) > problem.accuracy**0.5
        restores = is_infeasible & (rescales | (idle_steps > _PATIENCE)) & (state.restarts < _MAX_RESTARTS)
        following = state._replace(
            path=state.path.advanced(problem, state.direction, state.step.length, trial),
            step=Step.first(state.step.correction),
            optimality_mark=jnp.where(is_sharper, optimality, state.optimality_mark),
            value_mark=jnp.where(is_lower, value, state.value_mark),
            idle_steps=jnp.where(restores, 0, idle_steps),
            restarts_next=rescales | restores,
            is_cold=restarts,
            move=jnp.zeros_like(state.move),
            restores=restores,
            status=jnp.int32(RUNNING),
            restarts=state.restarts + restarts - rescales,  # which need no limit
        )
        status = status_if(following.idle_steps > _PATIENCE, Status.STALLED, state.status)
        status = status_if(_is_running_off(problem, trial.point, following.path), Status.UNBOUNDED, status)
        at = following.path.at
        point = problem.with_active_set(trial.point, (at.duals > at.slacks) & ~restarts)
        return Update(following, state.step.length, status, state.step.evaluations, point=point)

    def _backtrack(self, problem: Constrained, state: Search, trial: Trial) -> Update:
        """A first trial that curved away from the constraints is corrected, so that full steps survive (Maratos)."""
        step, old, new = state.step, state.path.residuals(trial.origin), state.trial_path.residuals(trial.point)
        corrects = ~step.is_shortened & ~step.is_corrected & trial.point.finite & (inner(new, new) > inner(old, old))
        correction = jnp.where(corrects, new - (1 - step.length) * old, 0)
        following = Step(step.length / 2, corrects | step.is_corrected, ~corrects, corrects, correction, jnp.int32(0))

        has_failed = ~(step.length >= _SHORTEST)
        is_spent = ((largest(old) <= problem.accuracy) & state.direction.is_short) | (state.restarts >= _MAX_RESTARTS)
        has_stalled = state.restarts_next | (has_failed & is_spent)
        restores = has_failed & ~has_stalled  # or under vmap, a member that has ended would restore at every trial
        state = state._replace(step=following, restarts_next=restores, restores=restores)
        return Update(state, status=status_if(has_stalled, Status.STALLED), evaluations=step.evaluations)

    def _escape(self, problem: Constrained, point: Point, state: Search, move: Array) -> Search:
        takes_it = jnp.any(move != 0) & (state.restarts < _MAX_RESTARTS)
        return state._replace(move=takes_it * move, restarts_next=state.restarts_next | takes_it)


@in_turn
def _restored_if(flag: Array, problem: Constrained, units: Units, x: Array, rows: Array, other: Restored) -> Restored:
    """Members of a batch need it at different trials. In lockstep, all would pay for each of those."""
    return when(flag, lambda _: restore(problem, units, x, rows), other)


def _has_left_its_units(problem: Constrained, point: Point, path: Path) -> Array:
    factor, units = problem.eps**-_GROWTH_POWER, path.units.variables
    has_shrunk = factor * jnp.maximum(point.x_norm, 1) < largest(units / problem.units)
    return has_shrunk | (largest(point.x[: units.size] / units) > factor)


def _is_running_off(problem: Constrained, point: Point, path: Path) -> Array:
    """Whether the objective has fallen without end, at points that are feasible beside their size."""
    objective = updated(problem.objective, scales=problem.scales)
    is_feasible = largest(path.residuals(point)) <= problem.accuracy * largest(path.at.v)
    return objective.diverges(point) & (point.value < problem.scales.value) & is_feasible
