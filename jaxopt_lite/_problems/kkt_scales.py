"""Scale factors for the relative KKT residuals."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import accuracy_for
from .._data.arrays import inner, largest, or_one, reductions

_ROUNDINGS = 4  # the error to expect in a sum, as a multiple of eps times its largest term


def rounding_fraction(eps: float) -> float:
    """Return ``min(4·eps/accuracy, 1)``: below this fraction of the largest term, rounding dominates."""
    return min(_ROUNDINGS * eps / accuracy_for(eps), 1)


def capped_rounding(rounding: Array, scale: Array, eps: float) -> Array:
    """Cap the allowance for rounding in other terms at ``scale/eps^¼``, so that it cannot hide a term of this scale."""
    return jnp.minimum(rounding, scale * eps**-0.25)


class KKTScales(NamedTuple):
    """The magnitude of the terms in each KKT condition. A residual is divided by its scale."""

    variables: Array
    gradient: Array  # of the Lagrangian, for stationarity
    rows: Array  # for feasibility
    value: Array  # for the duality gap

    @staticmethod
    def of(
        variables: Array, gradient: Array, Jt_y: Array, rows: Array, penalty: Any, y: Array, eps: float
    ) -> "KKTScales":
        """Combine the magnitudes of ``x``, ``∇fun``, ``Jᵀy``, ``c(x)`` and the term's value."""
        fraction = rounding_fraction(eps)
        total = gradient + Jt_y
        value, max_gradient, max_total = reductions([gradient * variables], [gradient, total])
        noise = fraction * max_total
        floor = jnp.where(gradient > 0, capped_rounding(noise, gradient, eps), noise)
        floor = jnp.where(max_gradient > 0, floor, 1)  # a constant objective has no scale
        value = or_one(value + penalty)
        value += capped_rounding(fraction * inner(abs(y), rows), value, eps)
        return KKTScales(variables, jnp.maximum(total, floor), or_one(rows), value)

    @property
    def lagrangian(self) -> Array:
        """The largest first-order change in the Lagrangian when one variable moves by its scale."""
        return largest(self.gradient * self.variables)

    @property
    def step(self) -> Array:
        """A step for the gradient mapping, where all the variables must have the same one."""
        return largest(self.variables) / largest(self.gradient)
