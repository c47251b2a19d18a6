"""Chandrupatla's method (1997) for one equation, between two points at which the residual has opposite signs."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._data.arrays import clip, divide, finite_part
from ..._jax.autodiff import with_derivative_of
from ..._jax.control import select, typed_like, when, while_loop
from ..._problems.equations import Equations, RootPoint

_MAX_NARROWINGS = 15  # in one step. If it is unrolled, they take 4 × 4 checkpoints


class Sample(NamedTuple):
    x: Array
    residual: Array

    @staticmethod
    def at(problem: Equations, x: Array) -> "Sample":
        x = lax.optimization_barrier(x)  # or XLA works it out again wherever it is used
        _, residual = problem.value_and_gradient(x[None])
        return Sample(x, residual[0])


class Bracket(NamedTuple):
    newest: Sample  # one end
    other: Sample  # the other end
    last: Sample  # the end that was last dropped
    narrowings: Array  # in this step

    def narrowed(self, problem: Equations) -> "Bracket":
        new = Sample.at(problem, _next_point(self.newest, self.other, self.last))
        has_crossed = jnp.sign(new.residual) != jnp.sign(self.newest.residual)
        other, last = select(has_crossed, (self.newest, self.other), (self.other, self.newest))
        return Bracket(new, other, last, self.narrowings + 1)

    @property
    def is_closed(self) -> Array:
        middle = self.newest.x / 2 + self.other.x / 2
        return (middle == self.newest.x) | (middle == self.other.x) | (self.newest.residual == 0)


class BracketingState(NamedTuple):
    bracket: Bracket
    has_bracket: Array  # whether the bounds are finite, with residuals of opposite signs
    fallback: Any  # the state of the solver that runs if there is no bracket


class Bracketing(Solver[Equations]):
    """Inverse quadratic interpolation where that is monotone, and otherwise bisection.

    A step narrows the bracket several times, in an inner loop whose small state keeps a large ``vmap`` quick.
    Bounds and signs may be traced, so ``fallback`` solves the equation if they turn out to make no bracket.
    """

    fallback: Solver[Equations]

    _terms = "bounds"

    @property
    def _monotone(self) -> bool:
        return False

    def _start(self, problem: Equations, x: Array) -> RootPoint:
        """A start at which the residual is not finite, such as the end of a logarithm's domain, moves to the middle."""
        lower, upper = problem.box(x)
        point = super()._start(problem, x)
        middle = lower / 2 + upper / 2
        return when(~point.finite & jnp.isfinite(middle[0]), lambda _: problem.evaluate(finite_part(middle)), point)

    def _init(self, problem: Equations, point: RootPoint, warm: None) -> BracketingState:
        start = Sample(point.x[0], point.residual[0])
        bounds = jnp.hstack(problem.box(point.x))
        lower, upper = (Sample.at(problem, jnp.where(jnp.isfinite(bound), bound, start.x)) for bound in bounds)
        has_bracket = (jnp.sign(lower.residual) * jnp.sign(upper.residual) < 0) & jnp.all(jnp.isfinite(bounds))
        is_root_below = jnp.sign(lower.residual) != jnp.sign(start.residual)
        other, last = select(is_root_below, (lower, upper), (upper, lower))
        bracket = Bracket(start, other, last, jnp.int32(0))
        return BracketingState(bracket, has_bracket, self.fallback._init(problem, point, None))

    def _propose(self, problem: Equations, point: RootPoint, state: BracketingState) -> Proposal:
        def by_fallback(_: Any) -> Any:
            x, fallback, _ = self.fallback._propose(problem, point, state.fallback)
            _, residual = problem.evaluate_trial(x, point)
            return x, residual, fallback

        bracket = state.bracket._replace(newest=Sample(point.x[0], point.residual[0]), narrowings=jnp.int32(0))
        bounded = functools.partial(_narrow, bound=_MAX_NARROWINGS)
        bracket = with_derivative_of(bounded, _narrow, problem, bracket, state.has_bracket)
        by_bracket = (bracket.newest.x[None], bracket.newest.residual[None], state.fallback)
        x, residual, fallback = when(~state.has_bracket, by_fallback, by_bracket)
        return Proposal(x, BracketingState(bracket, state.has_bracket, fallback), (point.value, residual))

    def _accepts(self, problem: Equations, state: BracketingState, trial: Trial) -> Array:
        return jnp.where(state.has_bracket, trial.point.finite, self.fallback._accepts(problem, state.fallback, trial))

    def _update(self, problem: Equations, state: BracketingState, trial: Trial) -> Update:
        bracket = state.bracket
        point = trial.point.with_error_below(abs(bracket.newest.x - bracket.other.x))
        status = status_if(bracket.is_closed, Status.STALLED)
        evaluations = bracket.narrowings - 1
        by_bracket = Update(
            state.fallback, trial.distance, status, evaluations, hidden_progress=jnp.bool_(True), point=point
        )

        def by_fallback(model: Update) -> Update:
            update = self.fallback._update(problem, state.fallback, trial)
            return typed_like(model, update._replace(point=update.point or trial.point))

        chosen = when(~state.has_bracket, by_fallback, by_bracket)
        return chosen._replace(state=state._replace(fallback=chosen.state))

    def _backtrack(self, problem: Equations, state: BracketingState, trial: Trial) -> Update:
        update = self.fallback._backtrack(problem, state.fallback, trial)
        by_bracket = status_if(jnp.isnan(trial.point.max_residual), Status.NONFINITE, Status.STALLED)  # inf is a pole
        status = jnp.where(state.has_bracket, by_bracket, update.status)
        return update._replace(
            state=state._replace(fallback=update.state),
            status=status,
            point=update.point and select(state.has_bracket, trial.origin, update.point),
        )


def _narrow(problem: Equations, bracket: Bracket, has_bracket: Array, bound: int | None = None) -> Bracket:
    """Narrow at least once, and until the residual meets its goal or ``x`` is known to a relative ``√eps``."""

    def going(bracket: Bracket) -> Array:
        x, residual = bracket.newest
        is_moving = jnp.minimum(abs(x - bracket.last.x), abs(x - bracket.other.x)) > problem.eps**0.5 * abs(x)
        is_open = is_moving & (abs(residual) > problem.target_residual) & jnp.isfinite(residual)
        return has_bracket & (bracket.narrowings < _MAX_NARROWINGS) & (is_open | (bracket.narrowings == 0))

    return while_loop(going, lambda bracket: bracket.narrowed(problem), bracket, bound)


def _next_point(newest: Sample, other: Sample, last: Sample) -> Array:
    """The inverse quadratic interpolant's root if ``1 − √(1 − ξ) < Φ < √ξ``, and otherwise the midpoint."""
    a, fa = newest
    b, fb = other
    c, fc = last
    xi = divide(a - b, c - b)
    phi = divide(fa - fb, fc - fb)
    is_monotone = (phi**2 < xi) & ((1 - phi) ** 2 < 1 - xi)
    t = divide(fa, fb - fa) * divide(fc, fb - fc) + divide(c - a, b - a) * divide(fa, fc - fa) * divide(fb, fc - fb)

    # Keep the point at least one rounding away from each end, or the bracket would not shrink.
    info = jnp.finfo(a.dtype)
    low = jnp.minimum(a, b)
    high = jnp.maximum(a, b)
    low = low + info.eps * abs(low) + info.tiny
    high = high - info.eps * abs(high) - info.tiny
    return jnp.where(is_monotone & (low < high), clip(a + t * (b - a), low, high), a / 2 + b / 2)
