"""When to check. A check can cost as much as a Hessian, so one that fails puts off the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .rules import Iterate

# A slow solver may never take the tiny steps that call for a check. So there is also a check whenever the number of
# steps has doubled, and the move that it finds can end the slow phase.
FIRST_PERIODIC_CHECK = 512


class Schedule(NamedTuple):
    threshold: Array  # on the optimality. The rule's cheap test counts only below it
    next_periodic: Array  # the number of steps at which there is a check in any case

    @staticmethod
    def first(like: Array) -> "Schedule":
        return Schedule(jnp.full_like(like, jnp.inf), jnp.int32(FIRST_PERIODIC_CHECK))

    def is_due(self, iterate: Iterate, may_have_converged: Array) -> Array:
        return (may_have_converged & (iterate.optimality < self.threshold)) | (iterate.steps >= self.next_periodic)

    def after_step(self, is_long: Array) -> "Schedule":
        """A long step leads to a region of which the last check says nothing."""
        return self._replace(threshold=jnp.where(is_long, jnp.inf, self.threshold))

    def after_check(self, iterate: Iterate, reduction: Array) -> "Schedule":
        return Schedule(
            lax.stop_gradient(iterate.optimality / reduction), jnp.maximum(self.next_periodic, 2 * iterate.steps)
        )
