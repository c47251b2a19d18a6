"""The critical cone of a term: the directions in which the value is stationary to first order.

A variable on a bound or a kink is *weakly active* if its multiplier is zero, up to the rounding error of the gradient.
It can then leave to one side at no cost. *Holding* some of these variables on their kinks gives a face of the cone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, largest, uniform_pattern
from .._linalg.operators import LinearMap
from .._linalg.spectrum import EPS_MARGIN
from .._problems.composite import Composite

_ZERO_SHIFT = 4  # the shift of a variable that is zero, as a multiple of that of one on another bound


class CriticalCone(NamedTuple):
    open_sides: Array  # −1 or 1 for the side to which a weakly active variable can leave, and 0 for the others
    prox_jacobian: Callable[[Array], LinearMap]  # on the face that a mask of held variables gives


def critical_cone(objective: Composite, x: Array, gradient: Array, step: Array, rounding: Array) -> CriticalCone:
    """``step`` is that of the prox, and ``rounding`` is the error of the gradient."""
    if objective.term is None or objective.bounds(x) is not None:
        return _of_box(objective, x, gradient, step, rounding)
    if objective.is_entrywise:
        return _of_entrywise_penalty(objective, x, gradient, step, rounding)
    return _of_any_term(objective, x, gradient, step, rounding)


def _of_box(objective: Composite, x: Array, gradient: Array, step: Array, rounding: Array) -> CriticalCone:
    lower, upper = objective.box(x)
    slack = jnp.where(gradient > 0, x - lower, upper - x)
    is_fixed = (abs(gradient) - rounding > slack / step) | (lower == upper)
    is_weak = ~is_fixed & (jnp.minimum(x - lower, upper - x) <= step * rounding)
    open_sides = is_weak * jnp.where(x - lower < upper - x, 1, -1).astype(x.dtype)
    return CriticalCone(open_sides, lambda is_held: lambda v: jnp.where(is_fixed | is_held, 0, v))


def _of_entrywise_penalty(
    objective: Composite, x: Array, gradient: Array, step: Array, rounding: Array
) -> CriticalCone:
    """Compare the slopes of the prox for the largest and the least gradient that rounding allows."""

    def one_sided_slopes(step: Array) -> Array:
        arguments = (x - step * (gradient - side * rounding) for side in (-1, 1))
        return jnp.stack([_linearised_prox(objective, z, step)(jnp.ones_like(x)) for z in arguments])

    # With almost no curvature the step is so long that rounding can carry a variable from one kink to the next.
    short_step = jnp.clip(divide(objective.eps**0.5 * abs(x), rounding), objective.eps**2 * step, step)
    long, short = one_sided_slopes(step), one_sided_slopes(short_step)
    has_overshot = jnp.all(long == 0, axis=0) & jnp.any(short == 0, axis=0)
    below, above = jnp.where(has_overshot, short, long)
    slopes = jnp.maximum(below, above)
    return CriticalCone(jnp.sign(above) - jnp.sign(below), lambda is_held: lambda v: ~is_held * slopes * v)


def _of_any_term(objective: Composite, x: Array, gradient: Array, step: Array, rounding: Array) -> CriticalCone:
    """Do the same for a shift of the variables that are zero or fixed."""
    z = x - step * gradient
    # The prox spreads the rounding error of each variable to the others.
    root_step = jnp.sqrt(step)
    error = root_step * largest(root_step * rounding + EPS_MARGIN * objective.eps * abs(x) / root_step)
    is_fixed = _linearised_prox(objective, z, step)(uniform_pattern(z, 0)) == 0
    # At a vertex of the simplex every variable is fixed, and equal shifts would cancel.
    shift = error * jnp.where(abs(x) <= error, _ZERO_SHIFT, is_fixed)

    def slopes(side: Array) -> Array:
        return _linearised_prox(objective, z + side * shift, step)(shift)

    below, above = lax.map(slopes, jnp.array([-1, 1], z.dtype))
    open_sides = (shift != 0) * ((below == 0) != (above == 0)) * jnp.sign(above - below)

    def prox_jacobian(is_held: Array) -> LinearMap:
        return _linearised_prox(objective, z + jnp.where(is_held, -shift, shift) * open_sides, step)

    return CriticalCone(open_sides, prox_jacobian)


def _linearised_prox(objective: Composite, z: Array, step: Array) -> LinearMap:
    _, jacobian = jax.linearize(lambda z: objective.prox(z, step), z)
    return jacobian
