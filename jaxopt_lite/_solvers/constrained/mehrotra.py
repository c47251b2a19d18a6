"""Mehrotra's (1992) method for a whole program. It is what `InteriorPoint` means in `qp`.

Whenever the active set looks settled, one trial solves the equations on that set alone. If it was right, that polish
ends the run with every digit, and with exact zeros for the other multipliers.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._certificate.farkas import verdict
from ..._core.problem import Point, Trial
from ..._core.result import RUNNING, Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._data.arrays import clip, finite_part, largest, or_one, reductions
from ..._jax.backend import dot
from ..._jax.control import select, when
from ..._linalg.kkt import CondensedKKT
from ..._problems.quadratic import Quadratic
from .barrier import Interior, Limits, Units

_SWEEPS = 3  # of Ruiz's (2001) equilibration
_PASSES, _POLISH_PASSES = 2, 4  # of the linear solve
_REGULARISATION_FACTOR, _MAX_REGULARISATION = 10, 1e6  # after a factorisation has failed
_PROGRESS = 0.9  # a step that leaves more of the least error than this is idle, unless it closes a wide gap
_BOLD_STEPS = 5  # feasible iterates can cycle, so after this many idle steps they take cautious ones
_MAX_GROWTH = 1e3  # idle iterates that have outgrown their start by this factor are far off centre, and start again
_PATIENCE, _PATIENCE_WHEN_NEAR = 50, 8  # idle steps


class Progress(NamedTuple):
    at: Interior
    trial: Interior
    margin: Array  # how far inside the bounds the run started
    starts: Array  # whether the next trial starts afresh
    active: Array  # the bounds whose slacks fell faster than their duals in the last step
    is_tried: Array  # whether that set has been polished
    polishes: Array  # whether the next trial does
    is_polished: Array  # whether ``at`` has left the interior for good
    regularisation: Array
    least_error: Array
    least_gap: Array
    idle_steps: Array


class Mehrotra(Solver[Quadratic]):
    """It holds the program in units in which every row and column has a largest entry of about 1."""

    units: Units
    P: Array
    q: Array
    A: Array
    limits: Limits
    P_norm: Array

    _max_steps = 200
    _terms = "bounds"

    @staticmethod
    def of(problem: Quadratic) -> "Mehrotra":
        P, q, A = problem.objective.P, problem.objective.q, problem.function.A

        def sweep(_: Any, units: Units) -> Units:
            scaled_P, scaled_A = map(abs, units.matrices(P, A))
            of_P, of_A = jnp.max(scaled_P, axis=1), jnp.max(scaled_A, axis=0)
            curvature, slope = reductions([of_P / len(P)], [abs(q) * units.variables / units.value])
            cost = or_one(jnp.maximum(curvature, slope))
            columns, rows = or_one(jnp.maximum(of_P / cost, of_A)), or_one(jnp.max(scaled_A, axis=1))
            return Units(units.variables * lax.rsqrt(columns), units.rows * jnp.sqrt(rows), units.value * cost)

        first = Units(jnp.ones_like(q), or_one(jnp.max(abs(A), axis=1)), jnp.ones((), q.dtype))
        units = lax.fori_loop(0, _SWEEPS, sweep, first)
        P, A = units.matrices(P, A)
        return Mehrotra(units, P, q * units.variables / units.value, A, Limits.of(problem, units), jnp.max(jnp.diag(P)))

    @property
    def _monotone(self) -> bool:
        return False

    def _init(self, problem: Quadratic, point: Point, warm: None) -> Progress:
        """The first trial goes inside the bounds, with the code that restarts use."""
        (_, y), exist, no, one = problem.split(point.x), self.limits.exist, jnp.bool_(False), jnp.ones_like(point.value)
        at = Interior(*map(jnp.zeros_like, (point.x, jnp.stack(self.limits), jnp.stack(self.limits), y)))
        return Progress(
            at=at,
            trial=at,
            margin=one,
            starts=~no,
            active=exist,
            is_tried=no,
            polishes=~jnp.any(exist),
            is_polished=no,
            regularisation=one,
            least_error=jnp.inf * one,
            least_gap=jnp.inf * one,
            idle_steps=jnp.int32(0),
        )

    def _started(self, problem: Quadratic, point: Point, state: Progress) -> Progress:
        """As far inside the bounds as the point is from the rows' bounds, or from zero."""
        (x, _), (_, rows), limits = problem.split(point.x), problem.split(point.gradient), self.limits
        v = jnp.concatenate([x / self.units.variables, rows / self.units.rows])
        furthest = jnp.max(finite_part(abs(jnp.stack(limits))), axis=0)
        margin, furthest = reductions([], [jnp.maximum(abs(v), abs(clip(v, *limits) - v)), furthest])
        margin = jnp.where(margin > problem.eps * furthest, margin, 1)  # a bound may be zero but for rounding
        v, slacks = limits.inside(v, margin)
        slope = or_one(largest(dot(self.P, v[: x.size]) + self.q))
        at = Interior(v, slacks, limits.exist * slope * jnp.minimum(margin / slacks, 1), jnp.zeros_like(rows))
        inf, no = jnp.full_like(margin, jnp.inf), jnp.bool_(False)
        return state._replace(at=at, margin=margin, starts=no, least_error=inf, least_gap=inf, idle_steps=jnp.int32(0))

    def _propose(self, problem: Quadratic, point: Point, state: Progress) -> Proposal:
        state = when(state.starts, lambda state: self._started(problem, point, state), state)
        at, active, limits = state.at, state.active & state.polishes, self.limits
        is_held = limits.is_fixed | active[0] | active[1]
        y = at.multipliers(limits.is_fixed | state.is_polished)
        v = jnp.where(active[0], limits.lower, jnp.where(active[1], limits.upper, at.v))
        at = Interior(v, at.slacks, jnp.where(state.polishes, 0, at.duals), y)
        at = at._replace(y=at.multipliers(is_held))

        x, s = problem.split(v)
        slopes, h = jnp.concatenate([dot(self.P, x) + self.q + dot(at.y, self.A), -at.y]), dot(self.A, x) - s
        size = or_one(largest(v))
        curvature = or_one(jnp.maximum(self.P_norm, largest(self.q) / size))
        system = CondensedKKT.of(self.P, self.A, at.stiffness(is_held), curvature, state.regularisation)
        passes, turns = jnp.where(state.polishes, _POLISH_PASSES, _PASSES), jnp.where(state.polishes, 1, 2)
        is_cautious = (state.idle_steps > _BOLD_STEPS) & (largest(h) <= problem.eps**0.5 * size)
        trial, _ = at.after_mehrotra_step(
            lambda b: system.solve(b, h, passes),
            slopes,
            has_one_length=is_cautious,
            is_cautious=is_cautious,
            turns=turns,
        )
        trial = trial._replace(y=trial.multipliers(is_held))
        (x, y), (lower, upper) = problem.split(self.units.vector(trial.v, trial.y)), problem.objective.box(x)
        x = jnp.where(active[0, : x.size], lower, jnp.where(active[1, : x.size], upper, clip(x, lower, upper)))
        y = jnp.where(jnp.where(y > 0, active[0, x.size :], active[1, x.size :]), 0, y)  # a bound cannot pull
        return Proposal(jnp.concatenate([x, y]), state._replace(trial=trial))

    def _accepts(self, problem: Quadratic, state: Progress, trial: Trial) -> Array:
        error, is_last = trial.point.details.error, _has_stalled(problem, state)
        is_sharp = (error < _PROGRESS * state.least_error) & (is_last | (error <= problem.accuracy))
        return trial.point.finite & (is_sharp | ~state.polishes)

    def _update(self, problem: Quadratic, state: Progress, trial: Trial) -> Update:
        old, new, error = state.at, state.trial, trial.point.details.error
        active = jnp.where(state.polishes, state.active, new.slacks * old.duals < new.duals * old.slacks)
        is_settled, is_idle = jnp.all(active == state.active), ~(error < _PROGRESS * state.least_error)
        gap, is_far = jnp.sum(new.slacks * new.duals), error > problem.accuracy**0.25
        is_closing = is_far & (gap < _PROGRESS * state.least_gap)
        following = state._replace(
            at=new,
            least_gap=jnp.minimum(gap, state.least_gap),
            active=active,
            is_tried=state.is_tried & is_settled,
            is_polished=state.polishes,
            least_error=jnp.minimum(error, state.least_error),
            idle_steps=jnp.where(is_idle & ~is_closing, state.idle_steps + 1, 0),
        )
        is_worth_trying = ~following.is_tried & (is_settled | (error <= problem.accuracy))
        polishes = state.polishes | is_worth_trying | _has_stalled(problem, following)
        status = when(following.idle_steps > 1, lambda _: verdict(problem, trial), jnp.int32(RUNNING))
        restarts = is_far & (following.idle_steps > _BOLD_STEPS) & (largest(new.v) > _MAX_GROWTH * state.margin)
        following = following._replace(polishes=polishes & ~restarts, starts=restarts)
        point = select(state.polishes, trial.point, problem.with_active_set(trial.point, active))
        return Update(following, trial.distance, status, hidden_progress=True, point=point)

    def _backtrack(self, problem: Quadratic, state: Progress, trial: Trial) -> Update:
        regularisation = jnp.where(state.polishes, 1, _REGULARISATION_FACTOR) * state.regularisation
        is_last = state.is_polished | _has_stalled(problem, state) | (regularisation > _MAX_REGULARISATION)
        following = state._replace(
            is_tried=state.is_tried | state.polishes, polishes=jnp.bool_(False), regularisation=regularisation
        )
        return Update(following, status=status_if(is_last, Status.STALLED))


def _has_stalled(problem: Quadratic, state: Progress) -> Array:
    is_near = state.least_error <= problem.accuracy**0.75
    return state.idle_steps > jnp.where(is_near, _PATIENCE_WHEN_NEAR, _PATIENCE)
