"""Stall detection. At the limit of rounding a solver can go on taking short steps that lead nowhere."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..problem import Problem, Trial
from .rules import Iterate

# Momentum and curvature estimates make progress in bursts, and the pauses between them lengthen with the run.
PATIENCE = 20  # steps without progress that are always allowed
_PATIENCE_FRACTION = 0.25  # this fraction of the steps so far is allowed on top of those
# A nonmonotone method can pass close to the minimum early on, and then oscillate about it for long without doing
# better. It has not stalled while its steps are longer than eps to this power, relative to x.
_OSCILLATION_POWER = 0.75


def is_oscillating(problem: Problem, trial: Trial) -> Array:
    return trial.distance > problem.eps**_OSCILLATION_POWER * problem.typical_size(trial.origin)


class Progress(NamedTuple):
    least_merit: Array
    least_optimality: Array
    last_step: Array  # the last step that lowered either of those, or was still moving

    def after_step(self, merit: Array, iterate: Iterate, is_moving: Array) -> "Progress":
        """``is_moving`` says that the step was too long for rounding to explain, or made progress that is hidden."""
        progressed = (merit < self.least_merit) | (iterate.optimality < self.least_optimality) | is_moving
        return Progress(
            jnp.minimum(self.least_merit, merit),
            jnp.minimum(self.least_optimality, iterate.optimality),
            jnp.where(progressed, iterate.steps, self.last_step),
        )

    def has_stalled(self, steps: Array) -> Array:
        return steps - self.last_step > PATIENCE + _PATIENCE_FRACTION * steps.astype(self.least_merit.dtype)
