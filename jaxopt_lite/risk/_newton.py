"""The solver for the built-in losses: proximal Newton (Lee, Sun and Saunders, 2014)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Trial
from .._core.result import Status, status_if
from .._core.solver import Proposal, Solver, Update
from .._core.stopping.stall import Progress
from .._data.arrays import divide, inner, largest, scatter, take
from .._jax.backend import dot
from .._jax.control import batch_any, select, when
from .._solvers.proximal.backtracking import Armijo, armijo_search
from . import _sparse_descent
from ._bounded_l1 import BoundedL1
from ._hidden import HiddenMove, has_light_rows
from ._penalty import Separable
from ._problem import Details, Standardised, Typical
from ._quadratic import Hessian, by_proximal_gradient, projected_cg
from ._recession import seek_ray
from ._risk import Risk
from ._working_set import MIN_ADMITTED, WorkingSet, working_mask

_MAX_FLOAT32_HESSIANS = 12  # a run that needs more is hard enough for full precision
_CHEAP_HESSIAN = 64  # variables, beyond which it is worth a few more steps to form the Hessian less often
# A Hessian is reused while each step divides the residual by this.
_REUSE_CHEAP = 4
_REUSE_COSTLY = 2
_MAX_BFGS_CHANGE = 4  # the factor by which an update may change the curvature along a step

# The forcing term of an inexact Newton method: the fraction of the residual that an inner solve may leave.
_FORCING = 0.1  # or the square root of the relative residual, if that is smaller
_MAX_FORCING = 0.3  # also, no inner solve goes below this fraction of tol
# Further factors on the forcing term.
_EXACT_FORCING = 0.01  # for active-set steps, which cost no pass over the data, and steps that must show a ray
_GRADIENT_FORCING = 0.1  # for proximal gradient steps, which cost no pass over the data
_SWEEP_FORCING = 0.5  # for sparse sweeps, which know the residual only as it was during the last sweep

_FIRST_DAMPING_POWER = 0.75  # of eps
_FLOAT32_DAMPING = 1e-6  # also used with no penalty, so that rounding error does not choose among many solutions
_MIN_DAMPING = 4  # times eps
_MAX_DAMPING = 1e4
_DECAY = 10  # of the damping and the shift, after a good step
_GROWTH = 100  # of the damping, after a failed line search
_SHORT_LENGTH = 0.2  # a line search that ends below this length raises the shift
_NEXT_LENGTHS = 8  # the raised shift puts the model's minimiser at most this many such steps away

_VALUE_ROUNDINGS = 16
_PATIENCE = 3  # steps without progress


class State(NamedTuple):
    scores: Array
    hessian: Array | None  # of the risk
    is_stale: Array  # whether the Hessian must be computed afresh
    float32_left: Array  # how many more Hessians may be computed in float32
    damping: Array  # adds damping·diag(H), against rounding error
    shift: Array  # adds shift·I, for a loss that has less curvature here than a step away
    length: Array  # of the last step, relative to Newton's; 0 if there was none
    progress: Progress  # which leaves out the trials whose line search failed
    has_seen_likely_ray: Array  # at any step. It rules out CONVERGED, since far along a ray the slope underflows
    has_hidden_direction: Array  # see `_hidden`
    is_unbounded: Array  # whether the last step was near a recession direction
    effective_scales: Array  # see `Standardised.effective_scales`


class _Subproblem(NamedTuple):
    """The model at ``point``, whose Hessian is ``H + damping·diag(H) + diag(ridge)``. ``H`` is not formed."""

    problem: Standardised
    point: Point
    scores: Array
    damping: Array
    ridge: Array
    nonsmooth: BoundedL1
    tol: Array

    @property
    def risk(self) -> Risk:
        return cast(Risk, self.problem.risk)

    def by_cg(self, x: Array | None = None) -> Array:
        """Minimise by conjugate gradients on Hessian products, starting from ``x`` or else from the point."""
        point = self.point
        has_term = self.problem.term is not None
        working = working_mask(self.nonsmooth, point.x, point.gradient) if has_term else jnp.ones(point.x.size, bool)
        columns = jax.vmap(jnp.any)(self.problem.theta(working)) if has_term else None
        product, diagonal = self.risk.hessian_product(self.scores, columns)
        ridge = self.ridge + self.damping * diagonal.ravel()

        def times(v: Array) -> Array:
            return product(self.problem.theta(v)).ravel() + ridge * v

        hessian = Hessian.implicit(times, diagonal.ravel() + ridge)
        start = point if x is None else point._replace(x=x, gradient=point.gradient + times(x - point.x))
        return projected_cg(hessian, self.nonsmooth, start, working, self.tol)

    def by_sparse_descent(self) -> Array:
        """Minimise by coordinate descent on sparse columns, and finish by conjugate gradients if that fails."""
        curvatures = self.risk.curvatures(self.scores)
        tol = _SWEEP_FORCING * self.tol
        x, is_solved = _sparse_descent.descend_on_columns(
            self.risk.design, curvatures, self.ridge, self.damping, self.nonsmooth, self.point, tol
        )
        return when(~is_solved, self.by_cg, x)

    def by_gram_matrix(self, capacity: int) -> Array:
        """Minimise on a working set, whose Hessian is formed."""
        point = self.point
        working = WorkingSet.of(self.nonsmooth, point.x, point.gradient, capacity)
        gram = working.gram(self.risk.design.columns, self.risk.curvatures(self.scores).ravel())
        nonsmooth, ridge, x, gradient = take((self.nonsmooth, self.ridge, point.x, point.gradient), working.indices)
        hessian = Hessian.explicit(gram + jnp.diag(ridge + self.damping * jnp.diagonal(gram)))
        start = point._replace(x=x, gradient=gradient)
        found = projected_cg(hessian, nonsmooth, start, working.used, _EXACT_FORCING * self.tol, working.size)
        return scatter(point.x, working.indices, jnp.where(working.used, found, x))

    def outgrows(self, capacity: int) -> Array:
        """Whether the working set is too small, as it can be if the solution is not unique or has unpenalised entries.

        A large shift fills the set too, but only for a while. So a nearly full set is kept until its face is solved.
        """
        is_free = self.nonsmooth.is_free(self.point.x)
        residual = self.nonsmooth.residual(self.point.x, self.point.gradient)
        count = jnp.sum(is_free)
        is_face_solved = largest(residual * is_free) < _FORCING**2 * largest(residual)
        return (count > capacity) | ((count > capacity - MIN_ADMITTED) & is_face_solved)


class ProximalNewton(Solver[Standardised]):
    """Minimise a quadratic model of the risk plus the penalty itself, then search along the step.

    A small Hessian is formed, in float32 at first, and updated by BFGS while it predicts well. A large one is
    applied through the columns of the working set, by coordinate descent or by conjugate gradients.
    """

    typical: Typical
    tol: Array  # the optimality that is asked for
    explicit: bool  # whether the Hessian is formed
    mixed_precision: bool  # whether it may be formed in float32
    pins_coef: bool  # see `Data`
    capacity: int = 0  # the most variables of a working set whose Gram matrix is formed; 0 for none
    by_columns: bool = False  # whether coordinate descent goes first, on the columns of a sparse matrix
    reports_details: bool = False  # whether its points carry `Details`, for `NewtonTest`
    may_have_heavy_rows: bool = False  # see `Data`

    _max_steps = 1000
    _terms = "all"

    def _start(self, problem: Standardised, x: Array) -> Point:
        x = problem.feasible(x)
        scores = self._scores(problem, x)  # as `_init` does, so that the compiler keeps one of the two
        value = problem.risk.value(scores) + problem.regulariser.value(problem.coef(x))
        point = _point(problem, x, value, scores)
        return self._with_details(point, Details(jnp.bool_(False), jnp.ones_like(x)))

    def _with_details(self, point: Point, details: Details) -> Point:
        return point._replace(details=details) if self.reports_details else point

    def _init(self, problem: Standardised, point: Point, warm: None) -> State:
        x = point.x
        zero = jnp.zeros_like(point.value)
        first_damping = problem.eps**_FIRST_DAMPING_POWER
        return State(
            scores=self._scores(problem, x),
            hessian=jnp.zeros((x.size, x.size), x.dtype) if self.explicit else None,
            is_stale=jnp.bool_(True),
            float32_left=jnp.int32(_MAX_FLOAT32_HESSIANS * self.mixed_precision),
            damping=zero + max(first_damping, _FLOAT32_DAMPING * problem.is_unpenalised),
            shift=first_damping / self.typical.step,
            length=zero,
            progress=Progress.start(),
            has_seen_likely_ray=jnp.bool_(False),
            has_hidden_direction=jnp.bool_(False),
            is_unbounded=jnp.bool_(False),
            effective_scales=jnp.ones_like(x),
        )

    def _propose(self, problem: Standardised, point: Point, state: State) -> Proposal:
        state = self._with_hessian(problem, state) if self.explicit else state
        target = problem.without_common_shift(self._minimise_model(problem, point, state))
        move = target - point.x
        target_scores = self._scores(problem, target)

        magnitude = jnp.abs(point.value) + self.typical.slope * largest(state.effective_scales * point.x)
        rounding = _VALUE_ROUNDINGS * problem.eps * magnitude
        search = _line_search(problem, point, state.scores, target, target_scores, rounding)
        x = _interpolate(point.x, target, search.length)
        scores = _interpolate(state.scores, target_scores, search.length)
        new = _point(problem, x, search.found, scores)
        ridge = _separable_part(problem, x).ridge

        decrease = point.value - new.value
        old_residual = problem.residual(point)
        new_residual = problem.residual(new)
        search_succeeded = search.length > 0
        length = jnp.where(new.finite, search.length, 0)
        progressed = (length > 0) & ((decrease > rounding) | (new_residual < old_residual / 2))
        if self.may_have_heavy_rows:  # Their rounding error can hide the progress in a column of light rows.
            old_relative, new_relative = (problem.relative_residual(p, state.effective_scales) for p in (point, new))
            progressed |= (length > 0) & (new_relative < old_relative / 2)

        is_flat = decrease <= jnp.maximum(problem.accuracy * self.typical.slope, rounding)
        score_move = target_scores - state.scores
        recession = seek_ray(problem, state.scores, move, score_move, is_flat, self.pins_coef)

        progress = state.progress.after_step(has_progressed=progressed | recession.counts_as_progress)

        raised_shift = divide(-inner(point.gradient, move), _NEXT_LENGTHS * search.length * inner(move, move))
        lowered_damping = jnp.maximum(state.damping / _DECAY, _MIN_DAMPING * problem.eps)
        reuse_ratio = _REUSE_COSTLY if x.size > _CHEAP_HESSIAN else _REUSE_CHEAP
        s = x - point.x
        effective_scales = problem.effective_scales(new, scores, self.typical, self.pins_coef)
        following = State(
            scores=select(length > 0, scores, state.scores),
            hessian=_bfgs(state.hessian, s, new.gradient - point.gradient - ridge * s) if self.explicit else None,
            is_stale=~(new_residual < old_residual / reuse_ratio),
            float32_left=jnp.where(progressed, state.float32_left, 0),
            damping=jnp.where(search_succeeded, lowered_damping, _GROWTH * state.damping),
            shift=jnp.where(search.length > _SHORT_LENGTH, state.shift / _DECAY, jnp.fmax(state.shift, raised_shift)),
            length=length,
            progress=select(search_succeeded | recession.counts_as_progress, progress, state.progress),
            has_seen_likely_ray=state.has_seen_likely_ray | recession.is_likely,
            has_hidden_direction=self._hides_a_direction(problem, new, state._replace(scores=scores)),
            is_unbounded=recession.is_proved,
            effective_scales=select(length > 0, effective_scales, state.effective_scales),
        )
        return Proposal(x, following, (new.value, new.gradient))

    def _hides_a_direction(self, problem: Standardised, point: Point, state: State) -> Array:
        """The test costs a Newton step, so it runs only before a claim that has no gap, or may have heavy rows."""
        risk = problem.risk
        no = jnp.bool_(False)
        may_lack_gap = not (problem.checks_gap and self.pins_coef)
        may_have_heavy_rows = self.may_have_heavy_rows and isinstance(risk, Risk)
        if not (self.reports_details and (may_lack_gap or may_have_heavy_rows)):
            return no
        _, slack = problem.regulariser.slack(problem.coef(point.x), problem.coef(point.gradient))
        lacks_gap = may_lack_gap & jnp.isnan(slack)
        suspects_heavy_rows = may_have_heavy_rows and has_light_rows(cast(Risk, risk), state.scores)
        # An outlier in X is heavy too. Losses with rays rely on `effective_scales` for it, and other fits on their gap.
        suspects_heavy_rows |= lacks_gap & (not problem.may_have_rays)

        def test(_: Array) -> Array:
            if state.hessian is None:
                diagonal = cast(Risk, risk).design.squares(cast(Risk, risk).curvatures(state.scores)).ravel()
            else:
                diagonal = jnp.diagonal(state.hessian)
            minimise_model = functools.partial(self._minimise_model, problem, state=state)
            hidden = HiddenMove.of(problem, point, diagonal, state.damping * diagonal + state.shift, minimise_model)
            if not isinstance(risk, Risk):  # With no rows, nothing tells collinear columns from nearly collinear ones.
                return hidden.may_be_collinear
            is_hidden = suspects_heavy_rows & hidden.is_due_to_heavy_rows(risk)
            if not may_lack_gap:
                return is_hidden
            falls = functools.partial(_falls_along, problem, point, state.scores, hidden, self.typical)
            return is_hidden | when(lacks_gap & hidden.may_be_collinear, lambda _: falls(), no)

        return when(problem.may_be_claimed(point, self.typical) & (lacks_gap | suspects_heavy_rows), test, no)

    def _scores(self, problem: Standardised, x: Array) -> Array:
        risk = cast(Risk, problem.risk)
        return risk.with_offset(_sparse_descent.times(risk.design, x)) if self.by_columns else problem.scores(x)

    def _with_hessian(self, problem: Standardised, state: State) -> State:
        def in_dtype(dtype: Any) -> Callable[[], Array]:
            return lambda: problem.risk.hessian(state.scores, dtype)

        def afresh() -> Array:
            exact = in_dtype(state.scores.dtype)
            if not self.mixed_precision:
                return exact()
            return lax.cond(batch_any(state.float32_left <= 0), exact, in_dtype(jnp.float32))

        return state._replace(
            hessian=lax.cond(batch_any(state.is_stale), afresh, lambda: state.hessian),
            float32_left=state.float32_left - state.is_stale,
            damping=jnp.where(state.float32_left > 0, jnp.maximum(state.damping, _FLOAT32_DAMPING), state.damping),
        )

    def _minimise_model(self, problem: Standardised, point: Point, state: State) -> Array:
        residual = problem.residual(point)
        forcing = jnp.minimum(jnp.sqrt(residual / self.typical.slope), _FORCING)
        enough_for_tol = _MAX_FORCING * self.tol * divide(1, problem.optimality(point))
        forcing = jnp.clip(enough_for_tol, forcing, _MAX_FORCING)

        part = _separable_part(problem, point.x)
        nonsmooth = BoundedL1(part.l1, part.lower, part.upper)
        ridge = part.ridge + state.shift
        if state.hessian is None:
            # Only an accurate step shows a ray, since the residual along it is tiny.
            # So solve accurately once the whole residual is small.
            if problem.is_unpenalised and problem.may_have_rays:
                is_nearly_stationary = residual < problem.accuracy**0.5 * self.typical.slope
                forcing *= jnp.where(is_nearly_stationary, _EXACT_FORCING, 1)
            model = _Subproblem(problem, point, state.scores, state.damping, ridge, nonsmooth, forcing * residual)
            if self.by_columns:
                return model.by_sparse_descent()
            if not self.capacity:
                return model.by_cg()
            is_full = batch_any(model.outgrows(self.capacity))
            return lax.cond(is_full, lambda: model.by_cg(), lambda: model.by_gram_matrix(self.capacity))

        matrix = state.hessian + jnp.diag(ridge + state.damping * jnp.diagonal(state.hessian))
        if not problem.regulariser.is_separable:
            return by_proximal_gradient(problem, matrix, point, _GRADIENT_FORCING * forcing)
        hessian = Hessian.explicit(matrix)
        if problem.term is None:
            return point.x - hessian.precondition(point.gradient, True)
        working = working_mask(nonsmooth, point.x, point.gradient)
        return projected_cg(hessian, nonsmooth, point, working, _EXACT_FORCING * forcing * residual, len(matrix))

    def _accepts(self, problem: Standardised, state: State, trial: Trial) -> Array:
        """A step of zero is accepted only to report a hidden direction, which a warm start may have."""
        return (state.length > 0) & ((trial.distance > 0) | state.has_hidden_direction)

    def _update(self, problem: Standardised, state: State, trial: Trial) -> Update:
        status = status_if(state.progress.idle_steps > _PATIENCE, Status.STALLED)
        status = status_if(state.is_unbounded, Status.UNBOUNDED, status)
        is_in_doubt = state.has_seen_likely_ray | state.has_hidden_direction
        point = self._with_details(trial.point, Details(is_in_doubt, state.effective_scales))
        return Update(state, state.length, status, point=point)

    def _backtrack(self, problem: Standardised, state: State, trial: Trial) -> Update:
        idle_steps = state.progress.idle_steps
        # A rejected trial with a positive length left x unchanged. That ends the run, unless it counted as progress.
        is_stuck = (state.length > 0) & (idle_steps > 0)
        gives_up = is_stuck | (idle_steps > _PATIENCE) | ~(state.damping < _MAX_DAMPING)
        return Update(state, status=status_if(gives_up, Status.STALLED))


def _point(problem: Standardised, x: Array, value: Array, scores: Array) -> Point:
    return Point.of(x, value, problem.risk.gradient(scores).ravel() + _separable_part(problem, x).ridge * x)


def _separable_part(problem: Standardised, x: Array) -> Separable:
    """The separable part of the penalty on all the variables, padded to leave the intercept free."""
    part = problem.regulariser.separable_part(problem.coef(x))
    free = 0, 0, -jnp.inf, jnp.inf

    def padded(array: Array, fill: float) -> Array:
        return jnp.pad(array.ravel(), (0, x.size - array.size), constant_values=fill)

    return Separable(*map(padded, part, free))


def _line_search(
    problem: Standardised, point: Point, scores: Array, target: Array, target_scores: Array, rounding: Array
) -> Armijo:
    """Backtrack from the target, and find the value there. The scores are interpolated, so no trial reads ``X``."""
    slope = inner(point.gradient, target - point.x) + problem.penalty(target) - problem.penalty(point.x)

    def attempt(length: Array) -> tuple[Array, Array]:
        coef = problem.coef(_interpolate(point.x, target, length))
        value = problem.risk.value(_interpolate(scores, target_scores, length)) + problem.regulariser.value(coef)
        return value - point.value, value

    return armijo_search(attempt, jnp.minimum(slope, 0), rounding, point.value)


def _falls_along(problem: Standardised, point: Point, scores: Array, hidden: HiddenMove, typical: Typical) -> Array:
    """Whether a search along the hidden move lowers the value by as much as would be a large gap."""
    risk = cast(Risk, problem.risk)
    target = problem.feasible(point.x + hidden.undamped_step(risk, scores))
    target_scores = scores + risk.design.times(problem.theta(target - point.x))
    search = _line_search(problem, point, scores, target, target_scores, rounding=jnp.zeros_like(point.value))
    return problem.is_estimated_gap_large(point.value - search.found, point.value - typical.infimum, point)


def _interpolate(start: Array, end: Array, t: Array) -> Array:
    return jnp.where(t == 1, end, start + t * (end - start))


def _bfgs(hessian: Any, s: Array, y: Array) -> Array:
    """Return ``H + yyᵀ/sᵀy − Hs(Hs)ᵀ/sᵀHs``, or ``H`` if ``sᵀy`` is too far from ``sᵀHs`` for an update."""
    Hs = dot(hessian, s)
    sHs = inner(s, Hs)
    sy = inner(s, y)
    change = jnp.outer(y, y) / sy - jnp.outer(Hs, Hs) / sHs
    is_near = (sy > sHs / _MAX_BFGS_CHANGE) & (sy < _MAX_BFGS_CHANGE * sHs)
    return jnp.where(is_near, hessian + change, hessian)
