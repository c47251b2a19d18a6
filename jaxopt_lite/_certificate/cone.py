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
from ..terms import Simplex

_ZERO_SHIFT = 4  # the shift of a variable that is zero, as a multiple of that of one on another bound


class CriticalCone(NamedTuple):
    open_sides: Array  # −1 or 1 for the side to which a weakly active variable can leave, and 0 for the others
    prox_jacobian: Callable[[Array], LinearMap]  # on the face that a mask of held variables gives


def critical_cone(objective: Composite, x: Array, gradient: Array, step: Array, rounding: Array) -> CriticalCone:
    """``step`` is that of the prox, and ``rounding`` is the error of the gradient."""
    if objective.has_entrywise_penalty(x):
        return _of_entrywise_penalty(objective, x, gradient, step, rounding)
    if objective.is_entrywise:
        return _of_box(objective, x, gradient, step, rounding)
    return _of_any_term(objective, x, gradient, step, rounding)


def is_cut_by_signs(objective: Composite) -> bool:
    """Whether every critical cone of the term is a subspace, cut only by the signs of single variables."""
    terms = [] if objective.term is None else objective.term.terms
    return all(term._is_entrywise or isinstance(term, Simplex) for term in terms)


def _of_box(objective: Composite, x: Array, gradient: Array, step: Array, rounding: Array) -> CriticalCone:
    lower, upper = objective.box(x)
    slack = jnp.where(gradient > 0, x - lower, upper - x)
    is_fixed = (abs(gradient) - rounding > slack / step) | (lower == upper)
    is_on_bound = jnp.minimum(x - lower, upper - x) <= _short_step(objective, x, step, rounding) * rounding
    inward = jnp.where(x - lower < upper - x, 1, -1).astype(x.dtype)

    def prox_jacobian(is_held: Array) -> LinearMap:
        return lambda v: jnp.where(is_fixed | is_held, 0, v)

    return CriticalCone(is_on_bound * ~is_fixed * inward, prox_jacobian)


def _of_entrywise_penalty(
    objective: Composite, x: Array, gradient: Array, step: Array, rounding: Array
) -> CriticalCone:
    """Compare the slopes of the prox for the largest and the least gradient that rounding allows."""

    def one_sided_slopes(size: Array) -> list[Array]:
        arguments = (x - size * (gradient - side * rounding) for side in (-1, 1))
        return [_linearised_prox(objective, z, size)(jnp.ones_like(x)) for z in arguments]

    below, above = one_sided_slopes(_short_step(objective, x, step, rounding))
    open_sides = jnp.sign(above) - jnp.sign(below)
    slopes = jnp.maximum(*one_sided_slopes(step))
    slopes = jnp.where((slopes == 0) & (open_sides != 0), jnp.maximum(below, above), slopes)

    def prox_jacobian(is_held: Array) -> LinearMap:
        return lambda v: ~is_held * slopes * v

    return CriticalCone(open_sides, prox_jacobian)


def _short_step(objective: Composite, x: Array, step: Array, rounding: Array) -> Array:
    """A step size for which the error of the gradient moves ``x`` by at most ``√eps·|x|``.

    With almost no curvature, the usual step is so long that this error can carry a variable to a distant kink.
    """
    return jnp.clip(divide(objective.eps**0.5 * abs(x), rounding), objective.eps**2 * step, step)


def _of_any_term(objective: Composite, x: Array, gradient: Array, step: Array, rounding: Array) -> CriticalCone:
    """Shift the argument of the prox up and down by its error. A weakly active variable is fixed for one shift only."""
    # Starting just inside a ball frees its boundary if the multiplier is zero.
    z = (1 - EPS_MARGIN * objective.eps) * x - step * gradient
    # The prox spreads errors, so each variable gets the largest, as the scaled variables measure it.
    scale = jnp.sqrt(step)
    error = scale * largest(scale * rounding + EPS_MARGIN * objective.eps * abs(x) / scale)
    is_zero = abs(x) <= error
    is_fixed = _linearised_prox(objective, z, step)(uniform_pattern(z, 0)) == 0
    # Free variables get no shift. At a vertex of the simplex all are fixed, and equal shifts would cancel.
    sizes = jnp.where(is_zero, _ZERO_SHIFT * error, jnp.where(is_fixed, error, 0))

    def response(shift: Array) -> Array:
        return _linearised_prox(objective, z + shift, step)(shift)

    # Try two pairs of opposite shifts. The first is up and down: a simplex frees a variable as it grows.
    # The second is away from zero and towards it: a norm frees a variable as it leaves zero.
    outward = jnp.sign(z) * sizes
    shifts = jnp.stack([sizes, -sizes, outward, -outward])
    responses = lax.map(response, shifts).reshape(2, 2, -1)  # pairs × signs × variables
    # A variable is weakly active if the prox moves it for exactly one shift of a pair.
    is_one_sided = (sizes != 0) & ((responses[:, 0] == 0) != (responses[:, 1] == 0))
    first_pair_sides, second_pair_sides = is_one_sided * jnp.sign(jnp.sum(responses, axis=1))
    open_sides = jnp.where(first_pair_sides != 0, first_pair_sides, second_pair_sides)

    def prox_jacobian(is_held: Array) -> LinearMap:
        return _linearised_prox(objective, z + jnp.where(is_held, -sizes, sizes) * open_sides, step)

    return CriticalCone(open_sides, prox_jacobian)


def _linearised_prox(objective: Composite, z: Array, step: Array) -> LinearMap:
    _, jacobian = jax.linearize(lambda z: objective.prox(z, step), z)
    return jacobian
