"""Step rules: how far to go along a descent direction ``d``. Below, ``φ(η) = fun(x + η·d)``.

A search is a state machine that is told of one trial at a time, so that it needs no loop of its own.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ._data import checks
from ._data.arrays import divide
from ._jax.control import select
from ._jax.module import Module
from ._jax.tracing import known_value

__all__ = ["Backtracking", "Exact", "Wolfe"]


_MARGIN = 0.1  # the least fraction of the bracket that a trial keeps from its ends
_FINE_MARGIN = 0.01  # the same, close to the minimum
_MAX_GROWTH_TRIALS = 8  # trials over which the largest change in the step keeps growing
_MIN_POWER = 1.1  # a fitted power nearer to 1 says nothing of where the minimum is
_SLOPE_ROUNDINGS = 8  # two slopes are equal if their relative difference is below this·eps

# The constants of `Backtracking`.
_ARMIJO = 0.25  # the fraction of the linear decrease that a step must achieve
_HALVINGS = 4
_FAST_SHRINK = 0.1  # of the step, after those halvings
_GROWTH = 16  # of a step that is too short to change x

# The constants of `Exact`.
_EXACT_POWER = 0.75  # it asks for |φ′(η)| ≤ eps^this·|φ′(0)|
_INEXACT_SLOPE = 0.9  # the fraction of the slope that may remain if rounding allows no better


class _Sample(NamedTuple):
    step: Array  # η
    change: Array  # φ(η) − φ(0); inf where fun or its gradient is not finite
    slope: Array  # φ′(η)


class _Bracket(NamedTuple):
    """An interval that holds an acceptable step."""

    low: _Sample  # has sufficient decrease, and φ′ < 0
    high: _Sample  # lacks sufficient decrease, or has φ′ ≥ 0

    @staticmethod
    def empty(like: Array) -> "_Bracket":
        end = _Sample(*[jnp.zeros_like(like)] * 3)
        return _Bracket(end, end)

    @property
    def closed(self) -> Array:
        """Whether the upper end has been found."""
        return self.high.step > 0

    def narrowed(self, trial: _Sample, slope_init: Array, too_short: Array) -> "_Bracket":
        low = self.low._replace(slope=jnp.where(self.low.slope == 0, slope_init, self.low.slope))
        return _Bracket(select(too_short, trial, low), select(too_short, self.high, trial))

    def repeats(self, trial: _Sample) -> Array:
        """Whether the trial is the very point of one of the ends, so that rounding allows no narrower interval."""
        eps = jnp.finfo(trial.step.dtype).eps
        rise = trial.slope * trial.step

        def coincides_with(end: _Sample) -> Array:
            has_same_slope = jnp.abs(rise - end.slope * end.step) < _SLOPE_ROUNDINGS * eps * jnp.abs(rise)
            return (trial.change == end.change) & has_same_slope

        return coincides_with(self.low) | coincides_with(self.high)


class _LineSearch(Module):
    """Two conditions on a trial, and a way to choose the next one. ``slope_init`` is ``φ′(0)``."""

    @abstractmethod
    def _sufficient_decrease(self, trial: _Sample, slope_init: Array) -> Array: ...

    @abstractmethod
    def _curvature_condition(self, trial: _Sample, slope_init: Array, is_last: Array) -> Any:
        """``is_last`` says that rounding allows no closer trial."""

    def _next_step(self, bracket: _Bracket, slope_init: Array, trials: Array) -> Array:
        # The most that one trial may grow or shrink the step by is 4, then 16, 64, and so on.
        exponent = 2 * jnp.clip(trials, 0, _MAX_GROWTH_TRIALS)
        least_ratio = 1 / jnp.left_shift(4, exponent).astype(slope_init.dtype)
        low, high = bracket

        # With no upper end, extrapolate φ′ linearly to zero.
        flattening = 1 - divide(low.slope, slope_init)
        extrapolated = low.step / jnp.clip(flattening, least_ratio, 1 - _MARGIN)
        interpolated = low.step + _interpolate(bracket, least_ratio) * (high.step - low.step)
        return jnp.where(bracket.closed, interpolated, extrapolated)


def _interpolate(bracket: _Bracket, least_ratio: Array) -> Array:
    """Estimate the minimiser, as a fraction of the bracket from its low end.

    The model is ``φ − tangent = c·ηᵖ``. Unlike a cubic, that also follows the steep rise after an overshoot.
    """
    low, high = bracket
    width = high.step - low.step
    finite = high.change < jnp.inf
    above_tangent = jnp.where(finite, high.change, 0) - low.change - low.slope * width
    slope_change = jnp.where(finite, high.slope, 0) - low.slope

    # Close to the minimum, values differ too little to show p, and 2 is right: that is the secant method.
    # A high end that has fallen far less than its slopes predict is not close, but on a plateau beyond the minimum.
    trapezoid = (low.slope + high.slope) * width / 2
    is_close = (high.change < _MARGIN * jnp.minimum(trapezoid, 0)) & (high.slope > 0)
    power = jnp.where(is_close, 2, divide(slope_change * width, above_tangent))
    fits = (high.slope > 0) & (power > _MIN_POWER) & (low.slope < 0)
    by_secant = jnp.where(fits, divide(-low.slope, slope_change), 1)
    by_power = by_secant ** (1 / jnp.where(fits, power - 1, 1))
    by_parabola = divide(-low.slope * width, 2 * above_tangent)
    fallback = jnp.where(low.step > 0, 0.5, least_ratio)
    fraction = jnp.where(finite, jnp.where(fits, by_power, by_parabola), fallback)

    margin = jnp.where(is_close, _FINE_MARGIN, _MARGIN)
    low_margin = jnp.where(low.step > 0, margin, _FINE_MARGIN * least_ratio)
    return jnp.fmin(jnp.fmax(fraction, low_margin), 1 - margin)


class Wolfe(_LineSearch):
    """Accept a step with ``φ(η) ≤ φ(0) + c1·η·φ′(0)`` and ``φ′(η) ≥ c2·φ′(0)``.

    Args:
        c1: The fraction of the linear decrease that a step must achieve.
        c2: The fraction of the slope that may remain, with ``0 < c1 < c2 < 1``.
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

    def _sufficient_decrease(self, trial: _Sample, slope_init: Array) -> Array:
        return trial.change <= self.c1 * trial.step * slope_init

    def _curvature_condition(self, trial: _Sample, slope_init: Array, is_last: Array) -> Array:
        return (jnp.abs(trial.slope) if self.strong else -trial.slope) <= -self.c2 * slope_init


class Backtracking(_LineSearch):
    """Shorten the step until ``φ(η) ≤ φ(0) + η·φ′(0)/4`` (Armijo's rule).

    >>> solver = jl.GradientDescent(step=jl.line_search.Backtracking())
    >>> print(jl.minimize(jnp.cosh, 2.0, solver=solver).converged)
    True
    """

    def _sufficient_decrease(self, trial: _Sample, slope_init: Array) -> Array:
        return trial.change <= _ARMIJO * trial.step * slope_init

    def _curvature_condition(self, trial: _Sample, slope_init: Array, is_last: Array) -> bool:
        return True

    def _next_step(self, bracket: _Bracket, slope_init: Array, trials: Array) -> Array:
        # Halving alone would take too long to come back from a step that is wrong by orders of magnitude.
        shrink = jnp.where((bracket.high.change < jnp.inf) & (trials < _HALVINGS), 0.5, _FAST_SHRINK)
        return jnp.where(bracket.closed, shrink * bracket.high.step, _GROWTH * bracket.low.step)


class Exact(_LineSearch):
    """Minimise ``φ``, on any smooth function, so that successive gradients are orthogonal.

    Where ``φ`` has several local minima it finds one that is below ``φ(0)``.

    >>> solver = jl.GradientDescent(step=jl.line_search.Exact())
    >>> result = jl.minimize(lambda x: jnp.sum((x - 1) ** 2), jnp.zeros(3), solver=solver, tol=1e-5)
    >>> print(result.steps)
    1
    """

    def _sufficient_decrease(self, trial: _Sample, slope_init: Array) -> Array:
        return trial.change < 0

    def _curvature_condition(self, trial: _Sample, slope_init: Array, is_last: Array) -> Array:
        exact = jnp.finfo(slope_init.dtype).eps ** _EXACT_POWER
        return jnp.abs(trial.slope) <= -slope_init * jnp.where(is_last, _INEXACT_SLOPE, exact)
