"""The filter line search (Fletcher and Leyffer, 2002; Wächter and Biegler, 2006, whose constants these are).

A trial has to lower either the violation or the barrier objective, against the current point and some earlier ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._data.arrays import with_entry
from ..._jax.control import select

_ENTRIES = 16  # that are kept
_MARGIN, _ARMIJO = 1e-5, 1e-8
_SMALL_VIOLATION, _MAX_VIOLATION = 1e-4, 1e4  # in the units of the rows
_SLOPE_POWER, _VIOLATION_POWER = 2.3, 1.1


class Pair(NamedTuple):
    violation: Array
    value: Array  # with the barrier


class Filter(NamedTuple):
    entries: Pair
    added: Array

    @staticmethod
    def empty(like: Array) -> "Filter":
        violations, values = (jnp.full(_ENTRIES, each, like.dtype) for each in (_MAX_VIOLATION, -jnp.inf))
        return Filter(Pair(violations, values), jnp.int32(0))

    def accepts(self, old: Pair, new: Pair, length: Array, slope: Array, rounding: Array) -> Array:
        """``slope`` is that of the value along the whole step, of which the trial is this ``length``."""
        is_armijo = new.value <= old.value + _ARMIJO * length * slope + rounding
        corner = _corner(old)
        is_better = (new.violation < corner.violation) | (new.value <= corner.value + rounding)
        is_new = (new.violation < self.entries.violation) | (new.value <= self.entries.value + rounding)
        is_bounded = new.violation < _MAX_VIOLATION
        return jnp.all(is_new) & is_bounded & jnp.where(_is_for_value(old, length, slope), is_armijo, is_better)

    def after(self, old: Pair, length: Array, slope: Array) -> "Filter":
        """With the point that a step has left, unless that step was for the value alone."""
        place = self.added % _ENTRIES
        entries = Pair(*(with_entry(kept, place, new) for kept, new in zip(self.entries, _corner(old), strict=True)))
        return select(_is_for_value(old, length, slope), self, Filter(entries, self.added + 1))


def _corner(pair: Pair) -> Pair:
    return Pair((1 - _MARGIN) * pair.violation, pair.value - _MARGIN * pair.violation)


def _is_for_value(old: Pair, length: Array, slope: Array) -> Array:
    """Whether the point is nearly feasible, and the step promises more than its violation could cost."""
    promise = length * jnp.maximum(-slope, 0) ** _SLOPE_POWER
    return (old.violation <= _SMALL_VIOLATION) & (promise > old.violation**_VIOLATION_POWER)
