"""The primal-dual interior point for nonlinear constraints, after Wächter and Biegler (2006)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.constrained import Constrained
from .._core.problem import Point, Trial
from .._core.result import RUNNING, Status, status_if
from .._core.solver import Proposal, Solver, Update
from .._core.stopping.certificate import accuracy
from .._data.arrays import clip, inner, largest, or_one, reductions
from .._jax.backend import dot
from .._jax.control import select, when, while_loop
from .._jax.module import updated
from .._linalg.saddle import Saddle
from .barrier import Interior, Limits, Units
from .filter import Filter, Pair
from .restoration import restore

_MARGIN = 1e-2  # how far inside its bounds a start is put, in its own units
_FIRST_BARRIER, _BARRIER_FACTOR, _BARRIER_POWER = 1e-2, 0.2, 1.5
_CENTRED = 10  # the barrier is lowered once its own problem is solved to this many times its weight
_TO_BOUNDARY = 0.99
_DUAL_SPREAD = 1e10  # the most by which slack·dual may differ from the barrier's weight
_FIRST_SHIFT, _SHIFT_GROWTH, _SHIFT_DECAY, _MAX_SHIFTS = 1e-4, 8, 1 / 3, 40  # of the Hessian, to correct the inertia
_RADIUS = 10  # times the largest variable: a longer step comes from a Hessian that is too flat to be trusted
_PASSES = 3  # of the linear solve
_SHORTEST = 1e-6  # length of a step, before the search gives up
_MAX_RESTARTS = 10
_PATIENCE = 10  # short steps that do not lower the optimality


class Direction(NamedTuple):
    step: Interior
    longest: Array
    dual_length: Array
    slope: Array  # of the barrier objective
    shift: Array
    is_short: Array  # whether values cannot be expected to judge it


class Path(NamedTuple):
    """Since the last start. All of it is in `units`."""

    units: Units
    at: Interior
    barrier: Array
    filter: Filter
    last_shift: Array
    least_optimality: Array
    idle_steps: Array


class Search(NamedTuple):
    path: Path
    direction: Direction
    length: Array
    rejections: Array  # in this step
    correction: Array  # to add to c − s, of second order
    is_stale: Array  # whether the direction has yet to be found
    is_cold: Array  # whether the path has yet to be started
    move: Array  # from the stopping rule, to make before a new start
    restores: Array  # whether the next trial does
    restarts: Array
    is_infeasible: Array
    evaluations: Array  # not yet counted

    @property
    def restarts_next(self) -> Array:
        return self.restores | jnp.any(self.move != 0)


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
        return _pushed_inside(problem, problem.feasible(x))

    def _init(self, problem: Constrained, point: Point, warm: None) -> Search:
        (x, y), zero, none, no = problem.split(point.x), jnp.zeros_like(point.value), jnp.int32(0), jnp.bool_(False)
        at = Interior(point.x, *[jnp.stack([point.x] * 2)] * 2, y)  # only its shapes count
        path = Path(Units(x, y, zero), at, zero, Filter.empty(zero), zero, zero, none)
        direction = Direction(at, zero, zero, zero, zero, no)
        return Search(path, direction, zero, none, 0 * y, ~no, ~no, 0 * x, no, none, no, none)

    def _propose(self, problem: Constrained, point: Point, state: Search) -> Proposal:
        def with_direction(state: Search) -> Search:
            path = when(state.is_cold, lambda _: _start(problem, point), state.path)
            direction = _direction(problem, point, path, state.correction)
            length = direction.longest * jnp.where(state.rejections > 1, 0.5, 1)
            return state._replace(path=path, direction=direction, length=length, evaluations=jnp.int32(problem.size))

        def restart(proposal: Proposal) -> Proposal:
            (x, y), (_, rows) = problem.split(point.x), problem.split(point.gradient)
            kept = problem.objective.feasible(x + state.move), jnp.bool_(False), jnp.int32(0)
            x, is_infeasible, evaluations = when(
                state.restores, lambda _: tuple(restore(problem, state.path.units, x, rows)), kept
            )
            w = jnp.pad(x, (0, y.size))
            w = jnp.where(is_infeasible, w, _pushed_inside(problem, w))
            return Proposal(w, proposal.state._replace(is_infeasible=is_infeasible, evaluations=evaluations))

        state = when(state.is_stale & ~state.restarts_next, with_direction, state)
        at = _following(problem, state)
        return when(
            state.restarts_next, restart, Proposal(problem.feasible(state.path.units.vector(at.v, at.y)), state)
        )

    def _accepts(self, problem: Constrained, state: Search, trial: Trial) -> Array:
        path, direction = state.path, state.direction
        old, new = (
            _pair(problem, trial.origin, path, path.at),
            _pair(problem, trial.point, path, _following(problem, state)),
        )
        is_trusted = direction.is_short & (new.violation <= jnp.maximum(old.violation / 2, accuracy(problem)))
        rounding = problem.rounding(old.value, jnp.bool_(False))
        is_accepted = (state.length >= _SHORTEST) & path.filter.accepts(
            old, new, state.length, direction.slope, rounding
        )
        return trial.point.finite & (state.restarts_next | is_trusted | is_accepted)

    def _update(self, problem: Constrained, state: Search, trial: Trial) -> Update:
        path = _advanced(problem, state, trial)
        following = state._replace(
            path=path,
            rejections=jnp.int32(0),
            correction=jnp.zeros_like(state.correction),
            is_stale=jnp.bool_(True),
            is_cold=state.restarts_next,
            move=jnp.zeros_like(state.move),
            restores=jnp.bool_(False),
            restarts=state.restarts + state.restarts_next,
            evaluations=jnp.int32(0),
        )
        status = status_if((path.idle_steps > _PATIENCE) & ~state.restarts_next, Status.STALLED)
        status = status_if(_is_running_off(problem, trial.point, path), Status.UNBOUNDED, status)
        status = status_if(state.is_infeasible, Status.INFEASIBLE, status)
        return Update(following, state.length, status, state.evaluations)

    def _backtrack(self, problem: Constrained, state: Search, trial: Trial) -> Update:
        """A first trial that curved away from the constraints is corrected, so that full steps survive (Maratos)."""
        path = state.path
        old, new = (
            _misses(problem, trial.origin, path, path.at),
            _misses(problem, trial.point, path, _following(problem, state)),
        )
        corrects = (state.rejections == 0) & trial.point.finite & (inner(new, new) > inner(old, old))
        has_failed, is_feasible = ~(state.length >= _SHORTEST), largest(old) <= accuracy(problem)
        following = state._replace(
            length=state.length / 2,
            rejections=state.rejections + jnp.where(corrects, 1, 2),
            correction=jnp.where(corrects, new - (1 - state.length) * old, 0),
            is_stale=corrects | (state.rejections == 1),
            is_cold=jnp.bool_(False),
            restores=has_failed,
            evaluations=jnp.int32(0),
        )
        is_spent = (is_feasible & state.direction.is_short) | (state.restarts >= _MAX_RESTARTS)
        status = status_if(state.restarts_next | (has_failed & is_spent), Status.STALLED, RUNNING)
        return Update(following, status=status, evaluations=state.evaluations)

    def _escape(self, problem: Constrained, point: Point, state: Search, move: Array) -> Search:
        return state._replace(move=jnp.where(state.restarts < _MAX_RESTARTS, move, 0))


def _pushed_inside(problem: Constrained, w: Array) -> Array:
    x, y = problem.split(w)
    bounds = problem.bounds(x)
    assert bounds is not None
    x, _ = Limits(*bounds).inside(x, _MARGIN * problem.variable_sizes(x, largest(x)))
    return jnp.concatenate([x, y])


def _start(problem: Constrained, point: Point) -> Path:
    (x, y), (_, rows) = problem.split(point.x), problem.split(point.gradient)
    sizes = problem.sizes_at(point.x, point.x_norm)
    units = Units(
        sizes.variables, jnp.maximum(sizes.rows, abs(problem.excess(rows))), largest(sizes.slopes * sizes.variables)
    )
    limits, barrier = Limits.of(problem, units), jnp.full_like(point.value, _FIRST_BARRIER)
    # x is inside already, and must stay where it was evaluated.
    margins = jnp.concatenate([jnp.full_like(x, problem.eps), jnp.full_like(y, _MARGIN)])
    v, slacks = limits.inside(jnp.concatenate([x / units.variables, rows / units.rows]), margins)
    at = Interior(v, slacks, limits.exist * barrier / slacks, y)
    return Path(units, at, barrier, Filter.empty(barrier), 0 * barrier, jnp.inf * barrier, jnp.int32(0))


def _misses(problem: Constrained, point: Point, path: Path, at: Interior) -> Array:
    """``c − s``."""
    return point.gradient[problem.size :] / path.units.rows - at.v[problem.size :]


def _pair(problem: Constrained, point: Point, path: Path, at: Interior) -> Pair:
    logarithms = jnp.sum(jnp.log(at.slacks))
    return Pair(
        jnp.sum(abs(_misses(problem, point, path, at))), point.value / path.units.value - path.barrier * logarithms
    )


def _slopes(problem: Constrained, point: Point, units: Units) -> Array:
    """Of the Lagrangian without the bounds, in x and s."""
    (slopes, _), (_, y) = problem.split(point.gradient), problem.split(point.x)
    return jnp.concatenate([slopes * units.variables, -y * units.rows]) / units.value


def _direction(problem: Constrained, point: Point, path: Path, correction: Array) -> Direction:
    """The Newton step, with the least shift of the Hessian that makes it one of descent, and not too long."""
    at, limits, slopes = path.at, Limits.of(problem, path.units), _slopes(problem, point, path.units)
    hessian, jacobian = path.units.matrices(*problem.matrices(point.x))
    (_, minus_y), h = problem.split(slopes), _misses(problem, point, path, at) + correction
    gradient = slopes[: problem.size] + dot(minus_y, jacobian)  # of the objective alone
    size = jnp.maximum(largest(at.v[: problem.size]), 1)
    steepness, aim = largest(gradient) / size, limits.exist * path.barrier
    curvature = or_one(jnp.maximum(largest(hessian), steepness))

    def shifted(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, _, shift, count = state
        stiffness = at.stiffness(limits.is_fixed) + jnp.pad(jnp.full_like(gradient, shift), (0, h.size))
        step = at.newton_step(Saddle.of(hessian, jacobian, stiffness, curvature + shift), slopes, h, aim, _PASSES)
        first = jnp.where(path.last_shift > 0, _SHIFT_DECAY * path.last_shift, _FIRST_SHIFT * curvature)
        return step, shift, jnp.where(shift > 0, _SHIFT_GROWTH * shift, first), count + 1

    def is_wanting(state: tuple[Any, ...]) -> Array:
        step, shift, _, count = state
        length = largest(step.v[: problem.size])
        is_too_long = (length > _RADIUS * size) & (shift < steepness / _RADIUS)
        return (count == 0) | ((jnp.isnan(length) | is_too_long) & (count < _MAX_SHIFTS))

    step, shift, _, _ = while_loop(is_wanting, shifted, (at, 0 * size, 0 * size, jnp.int32(0)))
    dx, share = step.v[: problem.size], clip(1 - path.barrier, _TO_BOUNDARY, 1 - problem.eps**0.5)
    longest, dual_length = at.longest(step, share)
    slope = inner(gradient, dx) - path.barrier * jnp.sum(step.slacks / at.slacks)
    sizes = problem.variable_sizes(point.x[: problem.size], point.details.reach) / path.units.variables
    is_short = jnp.all(abs(dx) <= problem.eps ** (1 / 3) * sizes)
    return Direction(step, jnp.minimum(longest, _RADIUS * size / largest(dx)), dual_length, slope, shift, is_short)


def _following(problem: Constrained, state: Search) -> Interior:
    """The trial point."""
    path, step, limits = state.path, state.direction.step, Limits.of(problem, state.path.units)
    at = path.at.moved(step, state.length, state.direction.dual_length)
    central = limits.exist * path.barrier / at.slacks
    at = at._replace(
        duals=clip(at.duals, central / _DUAL_SPREAD, central * _DUAL_SPREAD), y=path.at.y + state.length * step.y
    )
    return at._replace(y=at.multipliers(limits.is_fixed))


def _advanced(problem: Constrained, state: Search, trial: Trial) -> Path:
    """The path after an accepted step. The barrier is lowered if the point is near its centre."""
    path, direction, at, limits = (
        state.path,
        state.direction,
        _following(problem, state),
        Limits.of(problem, state.path.units),
    )
    stationarity = ~limits.is_fixed * (_slopes(problem, trial.point, path.units) - at.duals[0] + at.duals[1])
    centrality = jnp.max(limits.exist * abs(at.slacks * at.duals - path.barrier), axis=0)
    error, force = reductions([], [jnp.maximum(abs(stationarity), centrality), at.duals[0] + at.duals[1]])
    error = jnp.maximum(error / jnp.maximum(force / 100, 1), largest(_misses(problem, trial.point, path, at)))
    is_centred = (error <= _CENTRED * path.barrier) | direction.is_short
    lowered = jnp.maximum(jnp.minimum(_BARRIER_FACTOR * path.barrier, path.barrier**_BARRIER_POWER), problem.eps**2)

    kept = path.filter.after(_pair(problem, trial.origin, path, path.at), state.length, direction.slope)
    optimality = problem.optimality(trial.point)
    is_idle = direction.is_short & (optimality >= path.least_optimality / 2)
    return path._replace(
        at=at,
        barrier=jnp.where(is_centred, lowered, path.barrier),
        filter=select(is_centred & (lowered < path.barrier), Filter.empty(error), kept),
        last_shift=jnp.where(direction.shift > 0, direction.shift, path.last_shift),
        least_optimality=jnp.where(is_idle, path.least_optimality, optimality),
        idle_steps=jnp.where(is_idle, path.idle_steps + 1, 0),
    )


def _is_running_off(problem: Constrained, point: Point, path: Path) -> Array:
    """Whether the objective has fallen without end, at points that are feasible beside their size."""
    objective = updated(problem.objective, scales=problem.scales)
    is_feasible = largest(_misses(problem, point, path, path.at)) <= accuracy(problem) * largest(path.at.v)
    return objective.diverges(point) & (point.value < problem.scales.value) & is_feasible
