"""Shortening a step until it is acceptable."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import MAX_TRIALS
from ..._jax.control import select

_MIN_SHRINK, _MAX_SHRINK = 2, 100  # the step is divided by its relative curvature, within these limits
_BLIND_SHRINK = 10  # after a trial that is not finite
_GROWTH = 8  # of a step that rounding swallowed whole, which may just be too short
_GROWTH_TRIALS = MAX_TRIALS // 12  # what such a trial counts for, so that a dozen end the search

_ARMIJO = 0.1  # the share of the linear decrease that a step must achieve
_MIN_SHARE, _MAX_SHARE = 0.1, 0.5  # of a rejected length, that is tried next
_MAX_SHORTENINGS = 40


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
        shrink = jnp.where(trial.point.finite, jnp.clip(relative_curvature, _MIN_SHRINK, _MAX_SHRINK), _BLIND_SHRINK)
        size = jnp.where(too_short, self.size * _GROWTH, self.size / shrink)
        return StepSize(size, self.trials + jnp.where(too_short, _GROWTH_TRIALS, 1))

    @property
    def status(self) -> Array:
        return status_if(self.trials >= MAX_TRIALS, Status.STALLED)


class Armijo(NamedTuple):
    length: Array  # to try next, or the one that was accepted
    found: Any  # what the last trial gave
    accepted: Array
    trials: Array


def armijo_search(attempt: Callable[[Array], tuple[Array, Any]], slope: Array, rounding: Any, unmoved: Any) -> Armijo:
    """A whole search in one call, for a function that is cheap along the line. It starts from a length of 1.

    ``attempt(length)`` gives the change in value, and whatever else is wanted at the length that is accepted.
    If none is, the length is 0 and that is ``unmoved``.
    """

    def shorten(search: Armijo) -> Armijo:
        t = search.length
        change, found = attempt(t)
        accepted = change <= _ARMIJO * t * slope + rounding
        vertex = -t * slope / (2 * (change - t * slope))  # of the parabola through both values
        shorter = t * jnp.fmin(jnp.fmax(vertex, _MIN_SHARE), _MAX_SHARE)
        return Armijo(jnp.where(accepted, t, shorter), found, accepted, search.trials + 1)

    def going(search: Armijo) -> Array:
        return ~search.accepted & (search.trials < _MAX_SHORTENINGS) & jnp.isfinite(slope)

    end = lax.while_loop(going, shorten, Armijo(jnp.ones_like(slope), unmoved, jnp.bool_(False), jnp.int32(0)))
    return end._replace(length=end.length * end.accepted, found=select(end.accepted, end.found, unmoved))
