"""The primal-dual interior point for nonlinear constraints, after Wächter and Biegler (2006).

A step is a backtracking search along the Newton direction of `central_path`, until the `filter` accepts a trial.
If it accepts none, `restoration` lowers the violation alone. A new central path, with a new scaling, starts after
restoration, after an escape move from the stopping rule, and when ``x`` has grown or shrunk far from its scale.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._core.result import RUNNING, Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._core.stopping.stall import Progress
from ..._data.arrays import inner, largest
from ..._jax.control import in_turn, select, when
from ..._jax.module import updated
from ..._problems.constrained import Constrained, KKTPoint
from .barrier import Bounds, Interior, ProgramScaling
from .central_path import CentralPath, NewtonDirection, moved_inside
from .filter import Filter
from .restoration import Restored, restore

_MIN_ALPHA = 1e-6  # the step size below which the search gives up
_MAX_RESTARTS = 10
_RESCALE_POWER = 0.25  # x may grow or shrink by 1/eps to this power before it is scaled again
_PATIENCE = 10  # short steps in a row that neither lower the value nor halve the optimality


class TrialSource(enum.IntEnum):
    """The source of the next trial."""

    LINE_SEARCH = 0
    RESTART = 1  # from x + move, where the move is zero if x is only to be scaled again
    NEEDS_RESTORATION = 2  # from restoration, which has yet to run
    RESTORED = 3  # from the point that it found


class Attempt(enum.IntEnum):
    """The step that the line search tries next. All but HALVED need a new direction."""

    FULL = 0
    CORRECTED = 1  # with the second-order correction
    UNCORRECTED = 2  # half of the first step, after its correction was rejected too
    HALVED = 3  # half of the last trial's step


class Backtracking(NamedTuple):
    """The state of the line search."""

    attempt: Array  # an `Attempt`
    alpha: Array
    correction: Array  # the second-order correction, to add to c(x) − s
    evaluations: Array  # not yet counted

    @staticmethod
    def first(y: Array) -> "Backtracking":
        return Backtracking(jnp.int32(Attempt.FULL), jnp.ones((), y.dtype), jnp.zeros_like(y), jnp.int32(0))


class InteriorPointState(NamedTuple):
    source: Array  # a `TrialSource`
    path: CentralPath
    needs_path: Array  # whether the path has yet to be started at the current point
    direction: NewtonDirection
    search: Backtracking
    progress: Progress  # of the optimality and the value, over short steps
    move: Array  # the stopping rule's escape move
    restarts: Array
    restored_x: Array
    status: Array  # restoration's, to be reported at the restored point

    @property
    def is_restarting(self) -> Array:
        return self.source != TrialSource.LINE_SEARCH

    @property
    def trial_path(self) -> CentralPath:
        return self.path.moved(self.direction, self.search.alpha)


class InteriorPoint(Solver[Constrained]):
    """The solver for constraints with dense matrices, and their default up to 5,000 variables. It takes bounds.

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

    def _start(self, problem: Constrained, x: Array) -> KKTPoint:
        return problem.evaluate(moved_inside(problem, problem.feasible(x)))

    def _init(self, problem: Constrained, point: KKTPoint, warm: None) -> InteriorPointState:
        """Fill the path with zeros. The first trial starts it as a restart does, so the two share their code."""
        w = jnp.zeros_like(point.x)
        x, y = jax.tree.map(jnp.zeros_like, problem.split(point.x))
        zero = jnp.zeros_like(point.value)
        iterate = Interior(w, jnp.stack([w, w]), jnp.stack([w, w]), y)
        return InteriorPointState(
            source=jnp.int32(TrialSource.LINE_SEARCH),
            path=CentralPath(ProgramScaling(x, y, zero), Bounds(w, w), iterate, zero, Filter.empty(zero), zero),
            needs_path=jnp.bool_(True),
            direction=NewtonDirection(iterate, zero, zero, zero, zero, jnp.bool_(False)),
            search=Backtracking.first(y),
            progress=Progress.start(zero + jnp.inf, zero + jnp.inf),
            move=x,
            restarts=jnp.int32(0),
            restored_x=x,
            status=jnp.int32(RUNNING),
        )

    def _propose(self, problem: Constrained, point: KKTPoint, state: InteriorPointState) -> Proposal:
        def with_direction(state: InteriorPointState) -> InteriorPointState:
            path = when(state.needs_path, lambda _: CentralPath.start(problem, point), state.path)
            direction = path.direction(problem, point, state.search.correction)
            alpha = direction.alpha_max * jnp.where(state.search.attempt == Attempt.UNCORRECTED, 0.5, 1)
            search = state.search._replace(alpha=alpha, evaluations=jnp.int32(problem.size))
            return state._replace(path=path, direction=direction, search=search, needs_path=jnp.bool_(False))

        def restart(proposal: Proposal) -> Proposal:
            x, y = point.variables, point.multipliers
            x = jnp.where(
                state.source == TrialSource.RESTORED, state.restored_x, problem.objective.feasible(x + state.move)
            )
            w = jnp.pad(x, (0, y.size))
            # An infeasible run ends at the point of least violation, so that point is not moved inside.
            return proposal._replace(x=jnp.where(state.status == Status.INFEASIBLE, w, moved_inside(problem, w)))

        needs_direction = ~state.is_restarting & (state.search.attempt != Attempt.HALVED)
        state = when(needs_direction, with_direction, state)
        iterate = state.trial_path.iterate
        w = problem.feasible(state.path.scaling.unscaled_w(iterate.v, iterate.y))
        return when(state.is_restarting, restart, Proposal(w, state))

    def _accepts(self, problem: Constrained, state: InteriorPointState, trial: Trial) -> Array:
        old = state.path.filter_pair(trial.origin)
        new = state.trial_path.filter_pair(trial.point)
        alpha = state.search.alpha
        rounding = problem.rounding(old.value, jnp.bool_(False))
        passes = (alpha >= _MIN_ALPHA) & state.path.filter.accepts(old, new, alpha, state.direction.slope, rounding)
        # Values cannot judge a short step, so it need only halve the violation, or leave it negligible.
        passes_as_short = state.direction.is_short & (new.violation <= jnp.maximum(old.violation / 2, problem.accuracy))
        return trial.point.finite & (state.is_restarting | passes_as_short | passes)

    def _update(self, problem: Constrained, state: InteriorPointState, trial: Trial) -> Update:
        has_restarted = state.is_restarting  # The path is then stale, and `needs_path` has the next trial replace it.
        optimality = problem.optimality(trial.point)
        value = trial.point.value
        is_short = state.direction.is_short & ~has_restarted
        reference_optimality, reference_value = state.progress.references
        goals = reference_optimality / 2, reference_value - problem.accuracy * abs(value)
        progress = state.progress.after_step(optimality, value, goals=goals)
        progress = select(is_short, progress, Progress.start(optimality, value))

        rescales = _needs_rescaling(problem, trial.point, state.path) & ~has_restarted
        # If infeasible iterates diverge or stall, the constraints may have no solution. Restoration finds out.
        is_infeasible = largest(state.trial_path.residuals(trial.point)) > problem.accuracy**0.5
        restores = is_infeasible & (rescales | (progress.idle_steps > _PATIENCE)) & (state.restarts < _MAX_RESTARTS)
        source = jnp.where(rescales, jnp.int32(TrialSource.RESTART), jnp.int32(TrialSource.LINE_SEARCH))
        new = state._replace(
            source=jnp.where(restores, jnp.int32(TrialSource.NEEDS_RESTORATION), source),
            path=state.path.advanced(problem, state.direction, state.search.alpha, trial),
            needs_path=has_restarted,
            search=Backtracking.first(state.search.correction),
            progress=select(restores, progress.resumed(), progress),
            move=jnp.zeros_like(state.move),
            # A restart adds 1 when its trial is accepted.
            # One that a change of scale causes does not count, even through restoration, so subtract that 1 in advance.
            restarts=state.restarts + has_restarted - rescales,
            status=jnp.int32(RUNNING),
        )
        status = status_if(new.progress.idle_steps > _PATIENCE, Status.STALLED, state.status)
        status = status_if(_diverges(problem, trial.point, new.path), Status.UNBOUNDED, status)
        is_active = (new.path.iterate.duals > new.path.iterate.slacks) & ~has_restarted
        point = problem.with_active_set(trial.point, is_active)
        return Update(new, state.search.alpha, status, state.search.evaluations, point=point)

    def _backtrack(self, problem: Constrained, state: InteriorPointState, trial: Trial) -> Update:
        """Halve the step size, but first correct a full step that raised the violation (the Maratos effect)."""
        search = state.search
        old = state.path.residuals(trial.origin)
        new = state.trial_path.residuals(trial.point)
        corrects = (search.attempt == Attempt.FULL) & trial.point.finite & (inner(new, new) > inner(old, old))
        was_corrected = search.attempt == Attempt.CORRECTED
        shorter = jnp.where(was_corrected, jnp.int32(Attempt.UNCORRECTED), jnp.int32(Attempt.HALVED))
        # Wächter and Biegler's second-order correction replaces the residual by c_soc = α·old + new.
        # `CentralPath.direction` adds the correction to the old residual, so store c_soc − old.
        next_search = Backtracking(
            attempt=jnp.where(corrects, jnp.int32(Attempt.CORRECTED), shorter),
            alpha=search.alpha / 2,
            correction=jnp.where(corrects, new - (1 - search.alpha) * old, 0),
            evaluations=jnp.int32(0),
        )

        has_failed = ~(search.alpha >= _MIN_ALPHA)
        is_at_rounding_limit = (largest(old) <= problem.accuracy) & state.direction.is_short
        cannot_restore = is_at_rounding_limit | (state.restarts >= _MAX_RESTARTS)
        has_stalled = state.is_restarting | (has_failed & cannot_restore)
        restores = has_failed & ~has_stalled  # under vmap, a stalled member would otherwise restore at every trial
        source = jnp.where(restores, jnp.int32(TrialSource.NEEDS_RESTORATION), jnp.int32(TrialSource.LINE_SEARCH))
        state = state._replace(source=source, search=next_search, status=jnp.int32(RUNNING))
        return Update(state, status=status_if(has_stalled, Status.STALLED), evaluations=search.evaluations)

    def _needs_fallback(self, state: InteriorPointState) -> Array:
        return state.source == TrialSource.NEEDS_RESTORATION

    def _fall_back(self, problem: Constrained, point: KKTPoint, state: InteriorPointState) -> Update:
        """Restore feasibility. A fallback cannot move the point, so the next trial does, and reports the status."""
        found = _restored_if(self._needs_fallback(state), problem, state.path.scaling, point.variables, point.rows)
        state = state._replace(source=jnp.int32(TrialSource.RESTORED), restored_x=found.x, status=found.status)
        return Update(state, evaluations=found.evaluations)

    def _escape(
        self, problem: Constrained, point: KKTPoint, state: InteriorPointState, move: Array
    ) -> InteriorPointState:
        takes_move = jnp.any(move != 0) & (state.restarts < _MAX_RESTARTS)
        source = jnp.where(takes_move & ~state.is_restarting, jnp.int32(TrialSource.RESTART), state.source)
        return state._replace(source=source, move=takes_move * move)


@in_turn
def _restored_if(flag: Array, problem: Constrained, scaling: ProgramScaling, x: Array, rows: Array) -> Restored:
    """Restore one ``vmap`` member at a time. They need it at different trials, and in lockstep all would pay."""
    return when(flag, lambda _: restore(problem, scaling, x, rows), Restored(x, jnp.int32(RUNNING), jnp.int32(0)))


def _needs_rescaling(problem: Constrained, point: KKTPoint, path: CentralPath) -> Array:
    factor = problem.eps**-_RESCALE_POWER
    scale = path.scaling.variables
    has_shrunk = factor * jnp.maximum(point.x_norm, 1) < largest(scale / problem.x_scale)
    has_grown = largest(point.x[: scale.size] / scale) > factor
    return has_shrunk | has_grown


def _diverges(problem: Constrained, point: KKTPoint, path: CentralPath) -> Array:
    """Whether the objective is falling without bound, at points that are feasible relative to their norm."""
    objective = updated(problem.objective, scales=problem.scales)
    is_feasible = largest(path.residuals(point)) <= problem.accuracy * largest(path.iterate.v)
    primal = Point(point.variables, point.value, point.primal_gradient, point.x_norm, point.grad_norm)
    is_falling = (point.value < problem.scales.value) & ~objective.has_levelled_off(primal)
    return objective.diverges(primal) & is_falling & is_feasible
