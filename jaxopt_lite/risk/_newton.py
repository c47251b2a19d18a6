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
from .._data.arrays import divide, inner, largest, scatter, take
from .._jax.backend import dot
from .._jax.control import anywhere, select, when
from .._solvers.proximal.backtracking import Armijo, armijo_search
from . import _sparse_descent
from ._penalty import Separable
from ._problem import Standardised, Typical
from ._quadratic import Curvature, Kinks, by_conjugate_directions, by_proximal_gradient
from ._risk import Risk
from ._working_set import FEWEST_ADMITTED, WorkingSet

_COARSE_HESSIANS = 12  # a run that needs more is hard enough for full precision
_CHEAP_HESSIAN = 64  # variables, beyond which it is worth a few more steps to form it less often
_KEEP_CHEAP, _KEEP_COSTLY = 4, 2  # a Hessian is kept while each step divides the residual by this
_MAX_BFGS_CHANGE = 4  # the factor by which an update may change the curvature along a step

# The forcing term of an inexact Newton method: the share of the residual that the solve of a model may leave.
_FORCING = 0.1  # or the square root of the relative residual, if that is smaller
_LOOSEST_FORCING = 0.3  # and no solve goes below this share of the optimality that is asked for
_EXACT_FORCING, _GRADIENT_FORCING = 0.01, 0.1  # further factors, where the inner steps cost no pass over the data
_SWEEP_FORCING = 0.5  # and where the residual is known only as it was during the last sweep

_FIRST_DAMPING_POWER = 0.75  # of eps
_FLOAT32_DAMPING = 1e-6  # also where the solution may not be unique, lest rounding error choose among them
_MIN_DAMPING = 4  # in units of eps
_MAX_DAMPING = 1e4
_DECAY, _GROWTH = 10, 100  # of the damping and the shift after a good step, and of the damping after none
_SHORT_LENGTH = 0.2  # a step that the search cuts to less than this raises the shift...
_NEXT_LENGTHS = 8  # ...until the model's minimiser would be at most this many such steps away

_VALUE_ROUNDINGS = 16
_MAX_IDLE_STEPS = 3
_NOISE_MARGIN = 16  # times the accuracy: a smaller fraction of a move along a ray is the error of the other variables
_PENALISED_SHARE = 0.1  # of √accuracy. A move counts as free if less than this share of it is penalised


class State(NamedTuple):
    scores: Array
    hessian: Array | None  # of the risk
    is_stale: Array  # whether it must be computed afresh
    coarse_left: Array  # how many more may be computed in float32
    damping: Array  # relative to its diagonal, against rounding error
    shift: Array  # added to its diagonal, where the loss has less curvature here than a step away
    length: Array  # of the last step, relative to Newton's; 0 if there was none
    idle_steps: Array  # in a row, that made no progress
    suspects_ray: Array  # whether a step looked like a recession direction, and the value has hardly fallen since
    is_unbounded: Array  # whether the last step could go on for ever


class ProximalNewton(Solver[Standardised]):
    """Minimise a quadratic model of the risk plus the penalty itself, then search along the scores.

    A small Hessian is formed, in float32 at first, and kept up by BFGS updates while it predicts well. A large one
    is applied through the columns of the working set, by coordinate descent or by conjugate gradients.
    """

    typical: Typical
    tol: Array  # the optimality that is asked for
    explicit: bool  # whether the Hessian is formed
    coarse: bool  # whether float32 will do for it
    room: int = 0  # the most variables of a working set whose Gram matrix is formed; 0 for none
    by_columns: bool = False  # whether coordinate descent goes first, on the columns of a sparse matrix
    marks_rays: bool = False  # whether its points carry `State.suspects_ray` as their details, for `NewtonTest`

    _max_steps = 1000
    _terms = "all"

    def _evaluate_start(self, problem: Standardised, x: Array) -> Point:
        scores = self._scores(problem, x)  # as `_init` does, so that the compiler keeps one of the two
        point = _point(problem, x, problem.risk.value(scores) + problem.regulariser.value(problem.coef(x)), scores)
        return self._marked(point, jnp.bool_(False))

    def _marked(self, point: Point, suspects_ray: Array) -> Point:
        return point._replace(details=suspects_ray) if self.marks_rays else point

    def _init(self, problem: Standardised, point: Point, warm: None) -> State:
        x, zero, little = point.x, jnp.zeros_like(point.value), problem.eps**_FIRST_DAMPING_POWER
        is_unpenalised = problem.regulariser.ridge is None and problem.term is None
        return State(
            scores=self._scores(problem, x),
            hessian=jnp.zeros((x.size, x.size), x.dtype) if self.explicit else None,
            is_stale=jnp.bool_(True),
            coarse_left=jnp.int32(_COARSE_HESSIANS * self.coarse),
            damping=zero + max(little, _FLOAT32_DAMPING * is_unpenalised),
            shift=little / self.typical.step,
            length=zero,
            idle_steps=jnp.int32(0),
            suspects_ray=jnp.bool_(False),
            is_unbounded=jnp.bool_(False),
        )

    def _propose(self, problem: Standardised, point: Point, state: State) -> Proposal:
        state = self._with_hessian(problem, state) if self.explicit else state
        target = self._minimise_model(problem, point, state)
        move, target_scores = target - point.x, self._scores(problem, target)

        rounding = _VALUE_ROUNDINGS * problem.eps * (jnp.abs(point.value) + self.typical.slope * point.x_norm)
        search = _search(problem, point, state.scores, target, target_scores, rounding)
        length, value = search.length, search.found
        x, scores = _between(point.x, target, length), _between(state.scores, target_scores, length)
        new, ridge = _point(problem, x, value, scores), _separable_part(problem, x).ridge

        gain, before, after = point.value - value, problem.residual(point), problem.residual(new)
        moved, length = length > 0, jnp.where(new.finite, length, 0)
        progressed = (length > 0) & ((gain > rounding) | (after < before / 2))
        idle_steps = jnp.where(jnp.all(x == point.x), _MAX_IDLE_STEPS + 1, 1) * moved  # no move at all ends the run
        is_free = problem.regulariser.largest_penalised_move(problem.coef(move)) <= (
            _PENALISED_SHARE * problem.accuracy**0.5 * largest(move)
        )
        scores_recede = problem.risk.scores_recede(target_scores - state.scores, problem.accuracy)
        is_gain_small = gain <= problem.accuracy * self.typical.slope
        may_be_ray = scores_recede & is_free & is_gain_small
        negligible = _NOISE_MARGIN * problem.accuracy * largest(target_scores - state.scores)
        shift = divide(-inner(point.gradient, move), _NEXT_LENGTHS * search.length * inner(move, move))
        s = x - point.x
        following = State(
            scores=select(length > 0, scores, state.scores),
            hessian=_bfgs(state.hessian, s, new.gradient - point.gradient - ridge * s) if self.explicit else None,
            is_stale=~(after < before / (_KEEP_COSTLY if x.size > _CHEAP_HESSIAN else _KEEP_CHEAP)),
            coarse_left=jnp.where(progressed, state.coarse_left, 0),
            damping=jnp.where(
                moved, jnp.maximum(state.damping / _DECAY, _MIN_DAMPING * problem.eps), _GROWTH * state.damping
            ),
            shift=jnp.where(search.length > _SHORT_LENGTH, state.shift / _DECAY, jnp.fmax(state.shift, shift)),
            length=length,
            idle_steps=jnp.where(progressed | may_be_ray, 0, state.idle_steps + idle_steps),
            suspects_ray=(state.suspects_ray | may_be_ray) & is_gain_small,
            is_unbounded=when(may_be_ray, lambda _: problem.is_ray(move, negligible), may_be_ray),
        )
        return Proposal(x, following, (value, new.gradient))

    def _scores(self, problem: Standardised, x: Array) -> Array:
        risk = cast(Risk, problem.risk)
        return risk.shifted(_sparse_descent.times(risk.design, x)) if self.by_columns else problem.scores(x)

    def _with_hessian(self, problem: Standardised, state: State) -> State:
        def in_dtype(dtype: Any) -> Callable[[], Array]:
            return lambda: problem.risk.hessian(state.scores, dtype)

        def afresh() -> Array:
            exact = in_dtype(state.scores.dtype)
            return lax.cond(anywhere(state.coarse_left <= 0), exact, in_dtype(jnp.float32)) if self.coarse else exact()

        return state._replace(
            hessian=lax.cond(anywhere(state.is_stale), afresh, lambda: state.hessian),
            coarse_left=state.coarse_left - state.is_stale,
            damping=jnp.where(state.coarse_left > 0, jnp.maximum(state.damping, _FLOAT32_DAMPING), state.damping),
        )

    def _minimise_model(self, problem: Standardised, point: Point, state: State) -> Array:
        residual = problem.residual(point)
        forcing = jnp.minimum(jnp.sqrt(residual / self.typical.slope), _FORCING)
        enough = _LOOSEST_FORCING * self.tol * divide(1, problem.optimality(point))
        forcing = jnp.clip(enough, forcing, _LOOSEST_FORCING)

        part, has_term = _separable_part(problem, point.x), problem.term is not None
        kinks, added = Kinks(part.l1, part.lower, part.upper), part.ridge + state.shift
        if state.hessian is None:
            args = problem, point, state, kinks, added, forcing * residual
            if self.by_columns:
                return self._on_columns(*args)
            if not self.room:
                return self._by_products(*args)
            is_full = anywhere(self._needs_more_room(kinks, point))
            return lax.cond(is_full, lambda: self._by_products(*args), lambda: self._on_working_set(*args))

        matrix = state.hessian + jnp.diag(added + state.damping * jnp.diagonal(state.hessian))
        if not problem.regulariser.is_separable:
            return by_proximal_gradient(problem, matrix, point, _GRADIENT_FORCING * forcing)
        curvature = Curvature.explicit(matrix)
        if not has_term:
            return point.x - curvature.inverse(point.gradient, True)
        working = kinks.working_set(point.x, point.gradient)
        return by_conjugate_directions(
            curvature, kinks, point, working, _EXACT_FORCING * forcing * residual, len(matrix)
        )

    def _needs_more_room(self, kinks: Kinks, point: Point) -> Array:
        """A solution that is not unique, or has free variables, can outgrow the working set.

        A large shift fills it too, but only for a while. So a full set is kept until its own problem is solved.
        """
        inside, residual = kinks.inside(point.x), kinks.residual(point.x, point.gradient)
        count, is_solved = jnp.sum(inside), largest(residual * inside) < _FORCING**2 * largest(residual)
        return (count > self.room) | ((count > self.room - FEWEST_ADMITTED) & is_solved)

    def _by_products(
        self, problem: Standardised, point: Point, state: State, kinks: Kinks, added: Array, tol: Array, x: Any = None
    ) -> Array:
        """From ``x``, if that is not the point itself."""
        has_term = problem.term is not None
        working = kinks.working_set(point.x, point.gradient) if has_term else jnp.ones(point.x.size, bool)
        columns = jax.vmap(jnp.any)(problem.theta(working)) if has_term else None
        product, diagonal = cast(Risk, problem.risk).hessian_product(state.scores, columns)
        added += state.damping * diagonal.ravel()
        curvature = Curvature.implicit(
            lambda v: product(problem.theta(v)).ravel() + added * v, diagonal.ravel() + added
        )
        start = point if x is None else point._replace(x=x, gradient=point.gradient + curvature.times(x - point.x))
        return by_conjugate_directions(curvature, kinks, start, working, tol)

    def _on_columns(
        self, problem: Standardised, point: Point, state: State, kinks: Kinks, added: Array, tol: Array
    ) -> Array:
        risk = cast(Risk, problem.risk)
        x, is_found = _sparse_descent.descend_on_columns(
            risk.design, risk.curvatures(state.scores), added, state.damping, kinks, point, _SWEEP_FORCING * tol
        )
        return when(~is_found, functools.partial(self._by_products, problem, point, state, kinks, added, tol), x)

    def _on_working_set(
        self, problem: Standardised, point: Point, state: State, kinks: Kinks, added: Array, tol: Array
    ) -> Array:
        risk, x = cast(Risk, problem.risk), point.x
        working = WorkingSet.of(kinks.inside(x), kinks.slack(x, point.gradient), self.room)
        gram = working.gram(risk.design.columns, risk.curvatures(state.scores).ravel())
        kinks, added, *start = take((kinks, added, x, point.gradient), working.places)
        curvature = Curvature.explicit(gram + jnp.diag(added + state.damping * jnp.diagonal(gram)))
        start = point._replace(x=start[0], gradient=start[1])
        found = by_conjugate_directions(curvature, kinks, start, working.used, _EXACT_FORCING * tol, working.size)
        return scatter(x, working.places, jnp.where(working.used, found, start.x))

    def _accepts(self, problem: Standardised, state: State, trial: Trial) -> Array:
        return (state.length > 0) & (trial.distance > 0)

    def _update(self, problem: Standardised, state: State, trial: Trial) -> Update:
        status = status_if(state.idle_steps > _MAX_IDLE_STEPS, Status.STALLED)
        status = status_if(state.is_unbounded, Status.UNBOUNDED, status)
        return Update(state, state.length, status, point=self._marked(trial.point, state.suspects_ray))

    def _backtrack(self, problem: Standardised, state: State, trial: Trial) -> Update:
        gives_up = (state.idle_steps > _MAX_IDLE_STEPS) | ~(state.damping < _MAX_DAMPING)
        return Update(state, status=status_if(gives_up, Status.STALLED))


def _point(problem: Standardised, x: Array, value: Array, scores: Array) -> Point:
    return Point.of(x, value, problem.risk.gradient(scores).ravel() + _separable_part(problem, x).ridge * x)


def _separable_part(problem: Standardised, x: Array) -> Separable:
    """On all the variables. The intercept is free."""
    part, free = problem.regulariser.separable_part(problem.coef(x)), (0, 0, -jnp.inf, jnp.inf)
    return Separable(
        *(jnp.pad(a.ravel(), (0, x.size - a.size), constant_values=b) for a, b in zip(part, free, strict=True))
    )


def _search(problem: Standardised, point: Point, here: Array, target: Array, there: Array, rounding: Array) -> Armijo:
    """Towards the target, from the scores ``here`` to those ``there``. It finds the value, with no pass over ``X``."""
    slope = inner(point.gradient, target - point.x) + problem.penalty(target) - problem.penalty(point.x)

    def attempt(length: Array) -> tuple[Array, Array]:
        coef = problem.coef(_between(point.x, target, length))
        value = problem.risk.value(_between(here, there, length)) + problem.regulariser.value(coef)
        return value - point.value, value

    return armijo_search(attempt, jnp.minimum(slope, 0), rounding, point.value)


def _between(here: Array, there: Array, t: Array) -> Array:
    return jnp.where(t == 1, there, here + t * (there - here))


def _bfgs(hessian: Any, s: Array, y: Array) -> Array:
    """The matrix that also maps ``s`` to ``y``, unless it is too far from doing so for a mere update."""
    predicted = dot(hessian, s)
    expected, found = inner(s, predicted), inner(s, y)
    change = jnp.outer(y, y) / found - jnp.outer(predicted, predicted) / expected
    is_near = (found > expected / _MAX_BFGS_CHANGE) & (found < _MAX_BFGS_CHANGE * expected)
    return jnp.where(is_near, hessian + change, hessian)
