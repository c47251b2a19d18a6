"""Proximal gradient, with the momentum of Beck and Teboulle (2009) and the restarts of O'Donoghue and Candès."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem, Trial
from .._core.result import RUNNING
from .._core.solver import MAX_TRIALS, Solver, Update, cannot_move, moves, stalled_if
from .._data import checks
from .._data.arrays import divide, finite_part, or_one, reductions
from .._jax.control import select

_SAFE_STRAIN = 1.3  # a quadratic's momentum iteration diverges from 4/3
_GROWTH = 1.02  # of the step size in each step with momentum, to follow falling curvature


class Momentum(NamedTuple):
    """The next trial is ``prox(y − step·slope)``."""

    y: Array
    slope: Array  # the gradient at y
    plain: Array  # whether y is the current point
    t: Array  # Nesterov's sequence, which starts at 1
    step: Array
    trials: Array  # rejected since the last step

    @staticmethod
    def at_rest(point: Point, step: Array, trials: Any = 0) -> "Momentum":
        return Momentum(point.x, point.gradient, jnp.bool_(True), jnp.ones_like(point.value), step, jnp.int32(trials))


class ProximalGradient(Solver):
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
    _takes = "all"

    def __post_init__(self) -> None:
        if self.step is not None:
            checks.assign(self, step=checks.positive("step", self.step))

    @property
    def _descends(self) -> bool:
        return self.step is None

    def _start(self, problem: Problem, point: Point) -> Momentum:
        step = jnp.maximum(point.extent, 1) / or_one(point.steepness) if self.step is None else self.step
        return Momentum.at_rest(point, step)

    def _redirect(self, problem: Problem, point: Point, state: Momentum, move: Array) -> Momentum | None:
        if self.step is not None or not self.accelerate:
            return None
        return Momentum.at_rest(point, state.step, trials=1)._replace(y=point.x + move, plain=jnp.bool_(False))

    def _ask(self, problem: Problem, point: Point, state: Momentum) -> Array:
        return problem.prox(state.y - state.step * state.slope, state.step)

    def _accepts(self, problem: Problem, state: Momentum, trial: Trial) -> Array:
        if self.step is not None:
            return moves(problem, trial) | (trial.point.finite & ~state.plain)
        return (trial.distance > 0) & (trial.change <= trial.rounding) & (_strain(state, trial) <= _SAFE_STRAIN)

    def _advance(self, problem: Problem, point: Point, state: Momentum, trial: Trial) -> Update:
        new, step = trial.point, state.step
        if self.step is None:
            strain = _strain(state, trial)
            step *= jnp.where(state.plain, 1 / jnp.clip(strain, 0.1, 1), jnp.where(strain == 0, 2, _GROWTH))
        rest = Momentum.at_rest(new, step)
        if not self.accelerate:
            return Update(rest, state.step)

        t = (1 + jnp.sqrt(1 + 4 * state.t**2)) / 2
        weight = (state.t - 1) / t
        y = new.x + weight * (new.x - point.x)
        if self.step is None:
            # The gradient is extrapolated as y is. That is exact for a quadratic, and halves the evaluations.
            slope = new.gradient + weight * (new.gradient - point.gradient)
            (uphill,) = reductions([(state.y - new.x) * (new.x - point.x)], [])
            restart = uphill > 0
        else:
            ahead = problem.evaluate(y, new.x)
            slope, restart = ahead.gradient, ~ahead.finite
        moving = rest._replace(y=y, slope=slope, plain=jnp.all(y == new.x), t=t)
        return Update(select(restart, rest, moving), state.step, evaluations=int(self.step is not None))

    def _retry(self, problem: Problem, point: Point, state: Momentum, trial: Trial) -> Update:
        if self.step is not None:
            return Update(Momentum.at_rest(point, state.step), halt=jnp.where(state.plain, cannot_move(trial), RUNNING))
        strain = _strain(state, trial)
        # With momentum, try one shorter step before blaming the momentum.
        keep = ~state.plain & (strain > _SAFE_STRAIN) & (state.trials == 0)
        # A step that rounding swallows whole may just be too short.
        lost = trial.distance == 0
        shrink = jnp.where(trial.point.finite, 1 / jnp.clip(strain, 2, 100), 0.1)
        step = state.step * jnp.where(state.plain, jnp.where(lost, 4, shrink), jnp.where(keep, 0.5, 1))
        trials = state.trials + jnp.where(lost, MAX_TRIALS // 12, 1)
        following = select(keep, state._replace(step=step, trials=trials), Momentum.at_rest(point, step, trials))
        return Update(following, halt=stalled_if(trials >= MAX_TRIALS))


def _strain(state: Momentum, trial: Trial) -> Array:
    """The step size times the curvature from ``y`` to the trial. Gradients show it long after values cannot."""
    correction = trial.point.x - state.y
    unit = correction * divide(1, trial.distance)  # keeps the squares in range
    bend, squares = reductions([(finite_part(trial.point.gradient) - state.slope) * unit, correction * unit], [])
    return state.step * divide(bend, squares)
