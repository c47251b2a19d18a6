"""Step rules: how far to go along a descent direction ``d``. Below, ``φ(η) = fun(x + η·d)``.

A search is a state machine that is told of one trial at a time, so that it needs no loop of its own.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ._data import checks
from ._data.arrays import divide
from ._jax.control import select
from ._jax.module import Module
from ._jax.tracing import known_value

__all__ = ["Backtracking", "Exact", "Wolfe"]


class _Sample(NamedTuple):
    step: Array  # η
    change: Array  # φ(η) − φ(0); inf where fun or its gradient is not finite
    slope: Array  # φ′(η)


class _Bracket(NamedTuple):
    """An interval that holds an acceptable step."""

    low: _Sample  # lowers the value enough, and still slopes down
    high: _Sample  # does not lower it enough, or slopes up

    @staticmethod
    def empty(like: Array) -> "_Bracket":
        end = _Sample(*[jnp.zeros_like(like)] * 3)
        return _Bracket(end, end)

    @property
    def closed(self) -> Array:
        """Whether the upper end has been found."""
        return self.high.step > 0

    def narrowed(self, trial: _Sample, slope: Array, too_short: Array) -> "_Bracket":
        low = self.low._replace(slope=jnp.where(self.low.slope == 0, slope, self.low.slope))
        return _Bracket(select(too_short, trial, low), select(too_short, self.high, trial))

    def repeats(self, trial: _Sample) -> Array:
        """Whether the trial is the very point of one of the ends, so that rounding allows no narrower interval."""
        rise, eps = trial.slope * trial.step, jnp.finfo(trial.step.dtype).eps
        low, high = (
            (trial.change == end.change) & (jnp.abs(rise - end.slope * end.step) < 8 * eps * jnp.abs(rise))
            for end in self
        )
        return low | high


class _LineSearch(Module):
    def _decreases(self, trial: _Sample, slope: Array) -> Array:
        """Whether the trial lowers the value enough. ``slope`` is ``φ′(0)``."""
        raise NotImplementedError

    def _long_enough(self, trial: _Sample, slope: Array, last: Array) -> Any:
        """The condition on the trial's slope. ``last`` says that rounding allows no closer trial."""
        raise NotImplementedError

    def _next_step(self, bracket: _Bracket, slope: Array, trials: Array) -> Array:
        low, high = bracket
        width = high.step - low.step
        caution = jnp.right_shift(2**16, 2 * jnp.clip(trials, 0, 8)).astype(slope.dtype) * 2.0**-18  # 1/4, 1/16, …

        # With no upper end, go to where the slope would reach zero, in ever bolder leaps.
        flattened = 1 - divide(low.slope, slope)
        beyond = low.step / jnp.clip(flattened, caution, 0.9)

        # Otherwise fit φ − tangent = c·ηᵖ. Unlike a cubic, that also follows the steep wall of an overshoot.
        finite = high.change < jnp.inf
        above = jnp.where(finite, high.change, 0) - low.change - low.slope * width
        bend = jnp.where(finite, high.slope, 0) - low.slope
        # Within the dip itself values differ too little to show p, and 2 is right: that is the secant method.
        dip = (high.change < 0) & (high.slope > 0)
        power = jnp.where(dip, 2, divide(bend * width, above))
        fits = (high.slope > 0) & (power > 1.1) & (low.slope < 0)
        by_power = jnp.where(fits, divide(-low.slope, bend), 1) ** (1 / jnp.where(fits, power - 1, 1))
        fraction = jnp.where(fits, by_power, divide(-low.slope * width, 2 * above))
        fraction = jnp.where(finite, fraction, jnp.where(low.step > 0, 0.5, caution))
        margin = jnp.where(dip, 0.01, 0.1)
        fraction = jnp.fmin(jnp.fmax(fraction, jnp.where(low.step > 0, margin, 0.01 * caution)), 1 - margin)
        return jnp.where(bracket.closed, low.step + fraction * width, beyond)


class Wolfe(_LineSearch):
    """Accept a step with ``φ(η) ≤ φ(0) + c1·η·φ′(0)`` and ``φ′(η) ≥ c2·φ′(0)``.

    Args:
        c1: The share of the linear decrease that a step must achieve.
        c2: The share of the slope that may remain, with ``0 < c1 < c2 < 1``.
        strong: Whether ``|φ′(η)| ≤ c2·|φ′(0)|`` must hold too.

    >>> solver = jl.GradientDescent(step=jl.line_search.Wolfe(c1=1e-3, c2=0.1))
    >>> print(jl.minimize(jnp.cosh, 2.0, solver=solver).converged)
    True
    """

    c1: Any = 1e-4
    c2: Any = 0.9
    strong: bool = True

    def __post_init__(self) -> None:
        c1, c2 = (checks.scalar(n, getattr(self, n), lambda c: 0 < c < 1, "between 0 and 1") for n in ("c1", "c2"))
        checks.assign(self, c1=c1, c2=c2)
        gap = known_value(c2 - c1)
        if gap is not None and gap <= 0:
            raise ValueError(f"Wolfe needs c1 < c2, but got c1={c1} and c2={c2}. The usual pair is 1e-4 and 0.9.")

    def _decreases(self, trial: _Sample, slope: Array) -> Array:
        return trial.change <= self.c1 * trial.step * slope

    def _long_enough(self, trial: _Sample, slope: Array, last: Array) -> Array:
        return (jnp.abs(trial.slope) if self.strong else -trial.slope) <= -self.c2 * slope


class Backtracking(_LineSearch):
    """Shorten the step until ``φ(η) ≤ φ(0) + η·φ′(0)/4`` (Armijo's rule).

    >>> solver = jl.GradientDescent(step=jl.line_search.Backtracking())
    >>> print(jl.minimize(jnp.cosh, 2.0, solver=solver).converged)
    True
    """

    def _decreases(self, trial: _Sample, slope: Array) -> Array:
        return trial.change <= trial.step * slope / 4

    def _long_enough(self, trial: _Sample, slope: Array, last: Array) -> bool:
        return True

    def _next_step(self, bracket: _Bracket, slope: Array, trials: Array) -> Array:
        # Halving alone would take too long to come back from a step that is wrong by orders of magnitude.
        shrink = jnp.where((bracket.high.change < jnp.inf) & (trials < 4), 0.5, 0.1)
        return jnp.where(bracket.closed, shrink * bracket.high.step, 16 * bracket.low.step)


class Exact(_LineSearch):
    """Minimise ``φ``, on any smooth function, so that successive gradients are orthogonal.

    Where ``φ`` has several local minima it finds one that is below ``φ(0)``.

    >>> solver = jl.GradientDescent(step=jl.line_search.Exact())
    >>> result = jl.minimize(lambda x: jnp.sum((x - 1) ** 2), jnp.zeros(3), solver=solver, tol=1e-5)
    >>> print(result.steps)
    1
    """

    def _decreases(self, trial: _Sample, slope: Array) -> Array:
        return trial.change < 0

    def _long_enough(self, trial: _Sample, slope: Array, last: Array) -> Array:
        return jnp.abs(trial.slope) <= -slope * jnp.where(last, 0.9, jnp.finfo(slope.dtype).eps ** 0.75)
