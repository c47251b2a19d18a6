"""The schedule of convergence checks. A check can cost as much as a Hessian, so a failed one postpones the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .rules import Iterate

# A slow solver may never take the tiny steps that call for a check. So there is also a check whenever the number of
# steps has doubled, and the move that it finds can end the slow phase.
FIRST_PERIODIC_CHECK = 512
# A ray can be told from a valley only before x is so large that rounding hides the slope. So there is a check
# whenever a negative value has grown by this factor.
_DESCENT_GROWTH = 64


class Schedule(NamedTuple):
    threshold: Array  # the rule's cheap test counts only at an optimality below this
    next_periodic: Array  # the number of steps at which there is a check in any case
    low_value: Array  # a value below this forces a check. It is 0 until a value other than 0 has been seen

    @staticmethod
    def first(value: Array) -> "Schedule":
        return Schedule(jnp.full_like(value, jnp.inf), jnp.int32(FIRST_PERIODIC_CHECK), _far_below(value))

    def is_due(self, iterate: Iterate, may_have_converged: Array) -> Array:
        is_periodic = (iterate.steps >= self.next_periodic) | (iterate.point.value < self.low_value)
        return (may_have_converged & (iterate.optimality < self.threshold)) | is_periodic

    def after_step(self, iterate: Iterate, is_new_region: Array) -> "Schedule":
        """Reset the threshold in a new region, about which the last check says nothing.

        The run is in a new region after a long step whose merit differs from the least so far by more than rounding.
        Length alone is not enough, since it is relative to ``x``. Near ``x = 0`` every step would then cost a check.
        """
        low_value = jnp.where(self.low_value == 0, _far_below(iterate.point.value), self.low_value)
        return self._replace(threshold=jnp.where(is_new_region, jnp.inf, self.threshold), low_value=low_value)

    def after_check(self, iterate: Iterate, reduction: Array) -> "Schedule":
        value = iterate.point.value
        return Schedule(
            threshold=lax.stop_gradient(iterate.optimality / reduction),
            next_periodic=jnp.maximum(self.next_periodic, 2 * iterate.steps),
            low_value=jnp.where(value < self.low_value, _far_below(value), self.low_value),
        )


def _far_below(value: Array) -> Array:
    return -_DESCENT_GROWTH * abs(lax.stop_gradient(value))
