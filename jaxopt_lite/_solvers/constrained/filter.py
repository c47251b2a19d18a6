"""The filter line search (Fletcher and Leyffer, 2002; Wächter and Biegler, 2006, whose symbols these are).

A trial must lower either the violation ``θ`` or the barrier objective ``φ``, against the current point and against
each entry of the filter. Where the switching condition holds, it must lower ``φ`` by Armijo's rule.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._data.arrays import with_entry
from ..._jax.control import select

_CAPACITY = 16  # a new entry beyond this many replaces the oldest
_MARGIN = 1e-5  # γ_θ and γ_φ
_ARMIJO = 1e-8  # η_φ
_SMALL_VIOLATION = 1e-4  # θ_min, in the scaled rows
_MAX_VIOLATION = 1e4  # θ_max
_SLOPE_POWER = 2.3  # s_φ
_VIOLATION_POWER = 1.1  # s_θ


class FilterPair(NamedTuple):
    violation: Array  # θ
    value: Array  # φ


class Filter(NamedTuple):
    entries: FilterPair
    added: Array  # the number of entries so far

    @staticmethod
    def empty(like: Array) -> "Filter":
        violations = jnp.full(_CAPACITY, _MAX_VIOLATION, like.dtype)
        values = jnp.full(_CAPACITY, -jnp.inf, like.dtype)
        return Filter(FilterPair(violations, values), jnp.int32(0))

    def accepts(self, old: FilterPair, new: FilterPair, alpha: Array, slope: Array, rounding: Array) -> Array:
        """Test a trial at step size ``alpha``. ``slope`` is the derivative of ``φ`` in ``alpha`` at the old point."""

        def improves_on(pair: FilterPair) -> Array:
            return (new.violation < pair.violation) | (new.value <= pair.value + rounding)

        passes_filter = jnp.all(improves_on(self.entries)) & (new.violation < _MAX_VIOLATION)
        meets_armijo = new.value <= old.value + _ARMIJO * alpha * slope + rounding
        return passes_filter & jnp.where(_switches(old, alpha, slope), meets_armijo, improves_on(_with_margin(old)))

    def augmented(self, old: FilterPair, alpha: Array, slope: Array) -> "Filter":
        """Add the point that a step has left, unless the switching condition held."""
        slot = self.added % _CAPACITY
        entry = _with_margin(old)
        violations = with_entry(self.entries.violation, slot, entry.violation)
        values = with_entry(self.entries.value, slot, entry.value)
        return select(_switches(old, alpha, slope), self, Filter(FilterPair(violations, values), self.added + 1))


def _with_margin(pair: FilterPair) -> FilterPair:
    return FilterPair((1 - _MARGIN) * pair.violation, pair.value - _MARGIN * pair.violation)


def _switches(old: FilterPair, alpha: Array, slope: Array) -> Array:
    """The switching condition: the point is nearly feasible, and the predicted decrease outweighs its violation."""
    decrease = alpha * jnp.maximum(-slope, 0) ** _SLOPE_POWER
    return (old.violation <= _SMALL_VIOLATION) & (decrease > old.violation**_VIOLATION_POWER)
