"""Stall detection. At the limit of rounding a solver can go on taking short steps that lead nowhere."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .rules import Iterate

# Momentum and curvature estimates make progress in bursts, and the pauses between them lengthen with the run.
PATIENCE = 20  # steps without progress that are always allowed
PATIENCE_SHARE = 0.25  # of the steps so far, allowed on top of those


class Progress(NamedTuple):
    least_merit: Array
    least_optimality: Array
    last_step: Array  # that lowered either of those, or was long

    def after_step(self, merit: Array, iterate: Iterate, is_long: Array) -> "Progress":
        progressed = (merit < self.least_merit) | (iterate.optimality < self.least_optimality) | is_long
        return Progress(
            jnp.minimum(self.least_merit, merit),
            jnp.minimum(self.least_optimality, iterate.optimality),
            jnp.where(progressed, iterate.steps, self.last_step),
        )

    def has_stalled(self, steps: Array) -> Array:
        return steps - self.last_step > PATIENCE + PATIENCE_SHARE * steps.astype(self.least_merit.dtype)
