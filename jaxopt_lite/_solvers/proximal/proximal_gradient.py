"""Proximal gradient, with the momentum of Beck and Teboulle (2009) and the restarts of O'Donoghue and Candès."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._data import checks
from ..._data.arrays import divide, finite_part, inner, largest, or_one, reductions
from ..._jax.control import select
from ..._problems.composite import Composite
from .backtracking import StepSize

# The relative curvature is the step size times the curvature along the step.
_STABLE_CURVATURE = 1.3  # a quadratic's momentum iteration diverges from 4/3
_MAX_GROWTH = 10  # of the step size, after a step without momentum
_SLOW_GROWTH = 1.02  # after a step with momentum, to follow falling curvature


class Momentum(NamedTuple):
    """The next trial is ``prox(y − step·gradient)``."""

    y: Array
    gradient: Array  # at y
    at_rest: Array  # whether there is no momentum, so that y is the current point
    t: Array  # Nesterov's sequence, which starts at 1
    step: StepSize
    is_escape: Array  # whether the trial is y itself, a point that the certificate chose

    @staticmethod
    def restarted(point: Point, step: StepSize) -> "Momentum":
        return Momentum(point.x, point.gradient, jnp.bool_(True), jnp.ones_like(point.value), step, jnp.bool_(False))


class ProximalGradient(Solver[Composite]):
    """``x ← prox(y − η·∇fun(y), η)``, for any term. `ProjectedGradient` is another name for it.

    Args:
        step: None adapts ``η`` and restarts the momentum; it never raises the value, and evaluates ``fun`` once a
            trial, only inside the term's domain. A number gives the textbook method, ISTA or FISTA.
        accelerate: Whether ``y`` runs ahead of ``x`` by Nesterov's momentum.

    >>> target = jnp.array([3.0, 0.5])
    >>> fun = lambda x: jnp.sum((x - target) ** 2) / 2
    >>> print(jl.minimize(fun, jnp.zeros(2), solver=jl.ProximalGradient(), term=jl.terms.L1(1)).x.round(3))
    [2. 0.]
    """

    step: Any = None
    accelerate: bool = True

    _max_steps = 100_000
    _terms = "all"

    def __post_init__(self) -> None:
        if self.step is not None:
            checks.assign(self, step=checks.positive("step", self.step))

    @property
    def _monotone(self) -> bool:
        return self.step is None

    def _init(self, problem: Composite, point: Point, warm: Momentum | None) -> Momentum:
        if self.step is not None:
            return Momentum.restarted(point, StepSize.of(self.step))
        size = jnp.maximum(point.x_norm, 1) / or_one(point.grad_norm) if warm is None else warm.step.size
        return Momentum.restarted(point, StepSize.of(size))

    def _propose(self, problem: Composite, point: Point, state: Momentum) -> Proposal:
        size = jnp.where(state.is_escape, problem.eps**2, 1) * state.step.size
        return Proposal(problem.prox(state.y - size * state.gradient, size), state)

    def _accepts(self, problem: Composite, state: Momentum, trial: Trial) -> Array:
        if self.step is not None:
            return trial.point.finite
        is_stable = _relative_curvature(state, trial) <= _STABLE_CURVATURE
        # A change below rounding is estimated from the slopes of fun, and so leaves out the change in the term.
        allowed_rise = 0 if problem.term is None else trial.rounding
        return (trial.distance > 0) & (trial.change <= allowed_rise) & is_stable

    def _update(self, problem: Composite, state: Momentum, trial: Trial) -> Update:
        old = trial.origin
        new = trial.point
        size = state.step.size
        status = status_if(state.at_rest & (trial.distance == 0), Status.STALLED)
        restarted = Momentum.restarted(new, StepSize.of(size * self._growth(state, trial)))
        if not self.accelerate:
            return Update(restarted, size, status)

        t = (1 + jnp.sqrt(1 + 4 * state.t**2)) / 2
        weight = (state.t - 1) / t
        y = new.x + weight * (new.x - old.x)
        if self.step is None:
            # The gradient is extrapolated as y is. That is exact for a quadratic, and halves the evaluations.
            gradient = new.gradient + weight * (new.gradient - old.gradient)
            restarts = inner(state.y - new.x, new.x - old.x) > 0  # the momentum points uphill
        else:
            value, gradient = problem.evaluate_trial(y, new)
            restarts = ~Point.of(y, value, gradient).finite
        extrapolated = restarted._replace(y=y, gradient=gradient, at_rest=jnp.all(y == new.x), t=t)
        return Update(select(restarts, restarted, extrapolated), size, status, evaluations=int(self.step is not None))

    def _growth(self, state: Momentum, trial: Trial) -> Any:
        """The factor on the step size after an accepted step."""
        if self.step is not None:
            return 1
        curvature = _relative_curvature(state, trial)
        with_momentum = jnp.where(curvature == 0, 2, _SLOW_GROWTH)
        return jnp.where(state.at_rest, 1 / jnp.clip(curvature, 1 / _MAX_GROWTH, 1), with_momentum)

    def _backtrack(self, problem: Composite, state: Momentum, trial: Trial) -> Update:
        if self.step is not None:
            restarted = Momentum.restarted(trial.origin, state.step)
            return Update(restarted, status=status_if(state.at_rest, Status.NONFINITE))
        curvature = _relative_curvature(state, trial)
        step = state.step.after_rejection(trial, curvature, moved=trial.distance > 0)
        # With momentum, halve an unstable step once. Any other failure is blamed on the momentum, not on the step.
        keeps_momentum = ~state.at_rest & (curvature > _STABLE_CURVATURE) & (state.step.trials == 0)
        with_momentum = jnp.where(keeps_momentum, state.step.size / 2, state.step.size)
        step = step._replace(size=jnp.where(state.at_rest, step.size, with_momentum))
        next_state = select(keeps_momentum, state._replace(step=step), Momentum.restarted(trial.origin, step))
        # The way down from a kink can curve, so follow an escape move that is too high by one proximal step.
        from_escape = state._replace(gradient=trial.point.gradient, is_escape=jnp.bool_(False))
        return Update(select(state.is_escape & trial.point.finite, from_escape, next_state), status=step.status)

    def _escape(self, problem: Composite, point: Point, state: Momentum, move: Array) -> Momentum | None:
        if self.step is not None or not self.accelerate:
            return None
        # The move acts as momentum that has already had its one retry.
        restarted = Momentum.restarted(point, state.step._replace(trials=jnp.int32(1)))
        # The gradient still holds after a short move, so a proximal step can follow it.
        is_long = largest(move) > problem.eps**0.5 * jnp.maximum(point.x_norm, problem.scales.step * point.grad_norm)
        return restarted._replace(y=point.x + move, at_rest=jnp.bool_(False), is_escape=is_long)


def _relative_curvature(state: Momentum, trial: Trial) -> Array:
    """The step size times the curvature from ``y`` to the trial. Gradients show it long after values cannot."""
    s = trial.point.x - state.y
    gradient_change = finite_part(trial.point.gradient) - state.gradient
    direction = s * divide(1, trial.distance)  # keeps the squares in range
    sy, ss = reductions([gradient_change * direction, s * direction], [])
    # If the trial is y but for rounding, as after an escape move, the ratio is noise.
    is_noise = state.is_escape | (ss <= jnp.finfo(ss.dtype).eps ** 1.5 * trial.distance)
    return jnp.where(is_noise, 0, state.step.size * divide(sy, ss))
