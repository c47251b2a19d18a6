"""One equation between two points at which it has opposite signs (Chandrupatla, 1997)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.equations import Equations, with_error_below
from .._core.problem import Point, Trial
from .._core.result import Status, status_if
from .._core.solver import Proposal, Solver, Update
from .._data.arrays import clip, divide, finite_part
from .._jax.control import select, typed_like, when


class Sample(NamedTuple):
    x: Array
    residual: Array


class Bracket(NamedTuple):
    """The current point is one of its ends."""

    other: Sample  # the other end
    last: Sample  # the end that was last dropped
    exists: Array
    fallback: Any  # the state of the solver that runs if there is no bracket


class Bracketing(Solver[Equations]):
    """Inverse quadratic interpolation where that is monotone, and otherwise bisection.

    Bounds and signs may be traced, so it carries a solver for the case that they make no bracket.
    """

    fallback: Solver[Equations]

    _terms = "bounds"
    _is_quicker_in_turn = True

    @property
    def _monotone(self) -> bool:
        return False

    def _evaluate_start(self, problem: Equations, x: Array) -> Point:
        """A start at which the residual is not finite, such as the end of a logarithm's domain, moves to the middle."""
        lower, upper = _bounds(problem, x)
        point, middle = problem.evaluate(x), lower / 2 + upper / 2
        return when(~point.finite & jnp.isfinite(middle[0]), lambda _: problem.evaluate(finite_part(middle)), point)

    def _init(self, problem: Equations, point: Point, warm: None) -> Bracket:
        def sample(bound: Array) -> Sample:
            x = jnp.where(jnp.isfinite(bound), bound, point.x)
            return Sample(x[0], problem.residual(x)[0])

        lower, upper = map(sample, bounds := _bounds(problem, point.x))
        exists = (jnp.sign(lower.residual) * jnp.sign(upper.residual) < 0) & jnp.all(jnp.isfinite(jnp.hstack(bounds)))
        is_below = jnp.sign(lower.residual) != jnp.sign(point.gradient[0])
        other, last = select(is_below, (lower, upper), (upper, lower))
        return Bracket(other, last, exists, self.fallback._init(problem, point, None))

    def _propose(self, problem: Equations, point: Point, state: Bracket) -> Proposal:
        def by_fallback(_: Any) -> tuple[Array, Any]:
            x, fallback, _ = self.fallback._propose(problem, point, state.fallback)
            return x, fallback

        x = _next(Sample(point.x[0], point.gradient[0]), state.other, state.last)[None]
        x, fallback = when(~state.exists, by_fallback, (x, state.fallback))
        return Proposal(x, state._replace(fallback=fallback))

    def _accepts(self, problem: Equations, state: Bracket, trial: Trial) -> Array:
        return jnp.where(state.exists, trial.point.finite, self.fallback._accepts(problem, state.fallback, trial))

    def _update(self, problem: Equations, state: Bracket, trial: Trial) -> Update:
        old, new = (Sample(point.x[0], point.gradient[0]) for point in (trial.origin, trial.point))
        has_crossed = jnp.sign(new.residual) != jnp.sign(old.residual)
        other, last = select(has_crossed, (old, state.other), (state.other, old))
        middle = new.x / 2 + other.x / 2
        is_closed = (middle == new.x) | (middle == other.x) | (new.residual == 0)

        point = with_error_below(trial.point, abs(new.x - other.x))
        status = status_if(is_closed, Status.STALLED)
        own = Update(state.fallback, trial.distance, status, jnp.int32(0), jnp.bool_(True), point)

        def by_fallback(own: Update) -> Update:
            update = self.fallback._update(problem, state.fallback, trial)
            return typed_like(own, update._replace(point=update.point or trial.point))

        chosen = when(~state.exists, by_fallback, own)
        return chosen._replace(state=Bracket(other, last, state.exists, chosen.state))

    def _backtrack(self, problem: Equations, state: Bracket, trial: Trial) -> Update:
        update = self.fallback._backtrack(problem, state.fallback, trial)
        own = status_if(jnp.isnan(trial.point.grad_norm), Status.NONFINITE, Status.STALLED)  # inf is a pole
        status = jnp.where(state.exists, own, update.status)
        return update._replace(
            state=state._replace(fallback=update.state),
            status=status,
            point=update.point and select(state.exists, trial.origin, update.point),
        )


def _bounds(problem: Equations, x: Array) -> tuple[Array, Array]:
    bounds = problem.bounds(x)
    assert bounds is not None
    return bounds


def _next(newest: Sample, other: Sample, last: Sample) -> Array:
    (a, fa), (b, fb), (c, fc) = newest, other, last
    xi, phi = divide(a - b, c - b), divide(fa - fb, fc - fb)
    is_monotone = (phi**2 < xi) & ((1 - phi) ** 2 < 1 - xi)
    t = divide(fa, fb - fa) * divide(fc, fb - fc) + divide(c - a, b - a) * divide(fa, fc - fa) * divide(fb, fc - fb)

    # A point that is an end, to rounding, would teach nothing.
    info = jnp.finfo(a.dtype)
    low, high = jnp.minimum(a, b), jnp.maximum(a, b)
    low, high = low + info.eps * abs(low) + info.tiny, high - info.eps * abs(high) - info.tiny
    return jnp.where(is_monotone & (low < high), clip(a + t * (b - a), low, high), a / 2 + b / 2)
