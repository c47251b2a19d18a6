"""Backtracking: on the step size of a proximal method, and by Armijo's rule along a line."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import MAX_TRIALS
from ..._jax.control import select

# A rejected step size is divided by its relative curvature, within these limits.
_MIN_SHRINK = 2
_MAX_SHRINK = 100
_NONFINITE_SHRINK = 10  # the divisor after a trial that is not finite
_GROWTH = 8  # of a step size that did not change x, and so may just be too small
_GROWTH_TRIALS = MAX_TRIALS // 12  # such a trial counts as this many, so that a dozen end the search

_ARMIJO = 0.1  # the fraction of the linear decrease that a step must achieve
# The next length is between these fractions of a rejected one.
_MIN_FRACTION = 0.1
_MAX_FRACTION = 0.5
_MAX_ARMIJO_TRIALS = 40


class StepSize(NamedTuple):
    """The step size of a proximal or mirror method, which needs ``size × curvature <= 1`` along each step."""

    size: Array
    trials: Array  # rejected since the last step

    @staticmethod
    def of(size: Array) -> "StepSize":
        return StepSize(size, jnp.int32(0))

    def after_rejection(self, trial: Trial, relative_curvature: Array, moved: Array) -> "StepSize":
        """``relative_curvature`` is the size times the curvature along the trial."""
        too_short = trial.point.finite & ~moved
        by_curvature = jnp.clip(relative_curvature, _MIN_SHRINK, _MAX_SHRINK)
        shrink = jnp.where(trial.point.finite, by_curvature, _NONFINITE_SHRINK)
        size = jnp.where(too_short, self.size * _GROWTH, self.size / shrink)
        return StepSize(size, self.trials + jnp.where(too_short, _GROWTH_TRIALS, 1))

    @property
    def status(self) -> Array:
        return status_if(self.trials >= MAX_TRIALS, Status.STALLED)


class Armijo(NamedTuple):
    length: Array  # to try next, or the one that was accepted
    found: Any  # the second output of the last attempt
    accepted: Array
    trials: Array


def armijo_search(attempt: Callable[[Array], tuple[Array, Any]], slope: Array, rounding: Any, unmoved: Any) -> Armijo:
    """Backtrack from a length of 1 in one call, for a function that is cheap along the line.

    ``attempt(length)`` returns the change in value, and a second output that is kept as ``found``. If no length is
    accepted, the length is 0 and ``found`` is ``unmoved``.
    """

    def shorten(search: Armijo) -> Armijo:
        t = search.length
        change, found = attempt(t)
        accepted = change <= _ARMIJO * t * slope + rounding
        vertex = -t * slope / (2 * (change - t * slope))  # of the parabola through both values
        shorter = t * jnp.fmin(jnp.fmax(vertex, _MIN_FRACTION), _MAX_FRACTION)
        return Armijo(jnp.where(accepted, t, shorter), found, accepted, search.trials + 1)

    def going(search: Armijo) -> Array:
        return ~search.accepted & (search.trials < _MAX_ARMIJO_TRIALS) & jnp.isfinite(slope)

    start = Armijo(jnp.ones_like(slope), unmoved, jnp.bool_(False), jnp.int32(0))
    end = lax.while_loop(going, shorten, start)
    return end._replace(length=end.length * end.accepted, found=select(end.accepted, end.found, unmoved))
