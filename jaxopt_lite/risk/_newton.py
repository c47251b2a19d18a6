"""The solver for the built-in losses."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Trial
from .._core.result import Status
from .._core.solver import Solver, Update, stalled_if
from .._data.arrays import divide, dot, inner, largest
from .._jax.control import anywhere, select
from ._penalty import Penalty
from ._quadratic import Curvature, Kinks, by_conjugate_directions, by_proximal_gradient

_COARSE_HESSIANS = 12  # a run that needs more is hard enough for full precision
_CHEAP_HESSIAN = 64  # variables, beyond which it is worth a few more steps to form it less often
_MOST_SHORTENINGS = 40


class State(NamedTuple):
    scores: Array
    hessian: Array | None  # of the risk
    stale: Array  # whether it must be computed afresh
    coarse: Array  # how many more may be computed in float32
    damping: Array  # relative to its diagonal, against rounding error
    caution: Array  # added to its diagonal, where the loss has less curvature here than a step away
    length: Array  # of the last step, relative to Newton's; 0 if there was none
    misses: Array  # trips in a row that made no progress
    receding: Array  # whether the last step could go on for ever


class ProximalNewton(Solver):
    """Minimise a quadratic model of the risk plus the penalty itself, then search along the scores.

    A small Hessian is formed, in float32 at first, and kept up by BFGS updates while it predicts well. A large one
    is applied through the columns of the working set.
    """

    risk: Any
    penalty: Penalty
    aim: Array  # the optimality that is asked for
    explicit: bool
    coarse: bool  # whether float32 will do for the Hessian
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # of the variables

    _max_steps = 1000
    _takes = "all"

    def _start(self, problem: Any, point: Point) -> State:
        x, zero = point.x, jnp.zeros_like(point.value)
        return State(
            scores=self.risk.scores(x.reshape(self.shape)),
            hessian=jnp.zeros((x.size, x.size), x.dtype) if self.explicit else None,
            stale=jnp.bool_(True),
            coarse=jnp.int32(_COARSE_HESSIANS * self.coarse),
            # Where the solution is not unique, less would let rounding error choose among them.
            damping=zero + max(problem.eps**0.75, 1e-6 * (self.penalty.ridge is None and self.penalty.term is None)),
            caution=problem.eps**0.75 / problem.step,
            length=zero,
            misses=jnp.int32(0),
            receding=jnp.bool_(False),
        )

    def _coef(self, x: Array) -> Array:
        return x.reshape(self.shape)[: self.penalty.shape[0]]

    def _parts(self, x: Array) -> tuple[Array, Kinks]:
        """The ridge and the kinks, on all the variables."""
        parts = zip(self.penalty.parts(self._coef(x)), (0, 0, -jnp.inf, jnp.inf), strict=True)
        ridge, *kinks = (jnp.pad(part.ravel(), (0, x.size - part.size), constant_values=free) for part, free in parts)
        return ridge, Kinks(*kinks)

    def _try(self, problem: Any, point: Point, state: State) -> tuple[Trial, State]:
        residual, ridge = problem.residual_size(point), self._parts(point.x)[0]
        # Solve the model more tightly as the solution nears, but not far beyond what is asked for.
        reduction = jnp.minimum(jnp.sqrt(residual / problem.slope), 0.1)
        enough = self.aim * divide(1, problem.optimality(point, problem.step))
        reduction = jnp.clip(0.3 * enough, reduction, 0.3)
        state = self._refreshed(state) if self.explicit else state
        target = self._target(problem, point, state, reduction, residual)

        move = target - point.x
        scores = self.risk.scores(target.reshape(self.shape))
        length, value = self._search(problem, point, state.scores, target, scores)
        x, z = select(length == 1, (target, scores), (point.x + length * move, _between(state.scores, scores, length)))
        trial = problem.compare(x, value, self.risk.gradient(z).ravel() + ridge * x, point)

        gain, left = point.value - value, problem.residual_size(trial.point)
        progress = (length > 0) & trial.point.finite & ((gain > problem.noise(point)) | (left < residual / 2))
        receding = self.risk.recedes(scores - state.scores, problem.accuracy)
        receding &= gain <= problem.accuracy * problem.slope
        receding &= self.penalty.resists(self._coef(move)) <= problem.accuracy**0.5 / 10 * largest(move)
        caution = jnp.fmax(state.caution, divide(-inner(point.gradient, move), 8 * length * inner(move, move)))
        new = state._replace(
            scores=z,
            stale=~(left < residual / (2 if x.size > _CHEAP_HESSIAN else 4)),
            coarse=jnp.where(progress, state.coarse, 0),
            damping=jnp.where(length > 0, jnp.maximum(state.damping / 10, 4 * problem.eps), 100 * state.damping),
            caution=jnp.where(length > 0.2, state.caution / 10, caution),
            length=jnp.where(trial.point.finite, length, 0),
            misses=jnp.where(progress, 0, state.misses + jnp.where(trial.distance == 0, 4, 1) * (length > 0)),
            receding=receding,
        )
        if self.explicit:
            s = x - point.x
            new = new._replace(hessian=_bfgs(state.hessian, s, trial.point.gradient - point.gradient - ridge * s))
        return trial, new._replace(scores=select(new.length > 0, z, state.scores))

    def _refreshed(self, state: State) -> State:
        def computed(dtype: Any) -> Any:
            return lambda: self.risk.hessian(state.scores, dtype)

        exact = computed(state.scores.dtype)
        either = (lambda: lax.cond(anywhere(state.coarse <= 0), exact, computed(jnp.float32))) if self.coarse else exact
        hessian = lax.cond(anywhere(state.stale), either, lambda: state.hessian)
        damping = jnp.where(state.coarse > 0, jnp.maximum(state.damping, 1e-6), state.damping)
        return state._replace(hessian=hessian, coarse=state.coarse - state.stale, damping=damping)

    def _target(self, problem: Any, point: Point, state: State, reduction: Array, residual: Array) -> Array:
        """The minimiser of the model."""
        (ridge, kinks), kinked = self._parts(point.x), self.penalty.term is not None
        working = kinks.working_set(point.x, point.gradient) if kinked else jnp.ones(point.x.size, bool)
        if state.hessian is not None:
            matrix = state.hessian + jnp.diag(ridge + state.caution + state.damping * jnp.diagonal(state.hessian))
            if not self.penalty.separable:
                return by_proximal_gradient(problem, matrix, point, reduction / 10)
            curvature, reduction = Curvature.explicit(matrix), reduction / 100
        else:
            columns = working.reshape(self.shape[0], -1).any(axis=1) if kinked else None
            product, diagonal = self.risk.hessian_product(state.scores, columns)
            added = ridge + state.caution + state.damping * diagonal.ravel()
            curvature = Curvature.implicit(
                lambda v: product(v.reshape(self.shape)).ravel() + added * v, diagonal.ravel() + added
            )
        if curvature.exact and not kinked:
            return point.x - curvature.inverse(point.gradient, True)
        return by_conjugate_directions(curvature, kinks, point, working, reduction * residual)

    def _search(self, problem: Any, point: Point, here: Array, target: Array, there: Array) -> tuple[Array, Array]:
        """A step length that lowers the value enough, or 0, and the value there."""
        slope = inner(point.gradient, target - point.x) + problem.penalty(target) - problem.penalty(point.x)
        slope = jnp.minimum(slope, 0)

        def attempt(trial: Any) -> Any:
            t, *_, tries = trial
            coef = self._coef(_between(point.x, target, t))
            value = self.risk.value(_between(here, there, t)) + self.penalty.value(coef)
            falls = value <= point.value + 0.1 * t * slope + problem.noise(point)
            vertex = -t * slope / (2 * (value - point.value - t * slope))
            return jnp.where(falls, t, t * jnp.fmin(jnp.fmax(vertex, 0.1), 0.5)), value, falls, tries + 1

        def going(trial: Any) -> Array:
            return ~trial[2] & (trial[3] < _MOST_SHORTENINGS) & jnp.isfinite(slope)

        start = jnp.ones_like(slope), point.value, jnp.bool_(False), jnp.int32(0)
        t, value, falls, _ = lax.while_loop(going, attempt, start)
        return t * falls, value

    def _accepts(self, problem: Any, state: State, trial: Trial) -> Array:
        return (state.length > 0) & (trial.distance > 0)

    def _advance(self, problem: Any, point: Point, state: State, trial: Trial) -> Update:
        halt = jnp.where(state.receding, jnp.int32(Status.UNBOUNDED), stalled_if(state.misses > 3))
        return Update(state, state.length, halt)

    def _retry(self, problem: Any, point: Point, state: State, trial: Trial) -> Update:
        return Update(state, halt=stalled_if((state.misses > 3) | ~(state.damping < 1e4)))


def _between(here: Array, there: Array, t: Array) -> Array:
    return jnp.where(t == 1, there, here + t * (there - here))


def _bfgs(hessian: Any, s: Array, y: Array) -> Array:
    """The matrix that also maps ``s`` to ``y``, unless it is too far from doing so for a mere update."""
    predicted = dot(hessian, s)
    expected, found = inner(s, predicted), inner(s, y)
    change = jnp.outer(y, y) / found - jnp.outer(predicted, predicted) / expected
    return jnp.where((found > expected / 4) & (found < 4 * expected), hessian + change, hessian)
