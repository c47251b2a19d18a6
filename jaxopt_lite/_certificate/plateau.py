"""A test that tells a true plateau, as of a hinge, from an asymptote that rounding has made flat, as of ``exp(−x)``."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, inner, largest, norm
from .._jax.control import select, when
from .._linalg.spectrum import EPS_MARGIN
from .system import NewtonSystem, StationarySystem

_MAX_BISECTIONS = 40
_THRESHOLDS = 3  # the first is the noise, and each later one is `_GROWTH` times the change at the last crossing
_GROWTH = 16
_MIN_GAP_RATIO = 1.5  # successive gaps between crossings grow by 16^(1/p) for tᵖ, and by 1 for exp(t). So p < 6.8
_MIN_GAP = 16  # in multiples of the resolution of the bisection


def is_false_root(system: NewtonSystem, is_wanted: Array) -> tuple[Array, Array]:
    """Apply `has_exponential_edge` to the residual, along the null part of the point."""
    null_part = system.null_part

    def change_at(t: Array) -> Array:
        return system.point_after(t * null_part).gradient - system.point.gradient

    noise = EPS_MARGIN * system.problem.eps * (system.residual_scale / system.row_scale)
    return has_exponential_edge(change_at, noise, is_wanted & jnp.any(null_part != 0))


def is_false_minimum(system: StationarySystem, may_be_on_edge: Array, is_wanted: Array) -> tuple[Array, Array]:
    """Apply `has_exponential_edge` to the value, along the flat part of the point.

    That part is the variables that have no curvature or ``may_be_on_edge``. If there are none, it is the null part.
    With no factorisation both are only estimates, so each is tested.
    """
    flat_variables = system.face.tangent(system.is_primal * (~system.has_curvature | may_be_on_edge) * system.u)
    if system.is_stored or system.has_constraints:
        flat_part = jnp.where(jnp.any(flat_variables != 0), flat_variables, system.is_primal * system.null_part)
        return _value_has_edge(system, flat_part, is_wanted)

    null_part = when(is_wanted & system.may_be_singular, lambda _: _krylov_null_part(system), 0 * system.u)
    flat_parts = jnp.stack([flat_variables, null_part])
    has_edge, evaluations = lax.map(lambda part: _value_has_edge(system, part, is_wanted), flat_parts)
    return jnp.any(has_edge), jnp.sum(evaluations, dtype=jnp.int32)


def _value_has_edge(system: StationarySystem, flat_part: Array, is_wanted: Array) -> tuple[Array, Array]:
    def change_at(t: Array) -> Array:
        return system.change_in_value(system.point_after(t * flat_part))

    is_wanted &= jnp.any(flat_part != 0)
    rounding = EPS_MARGIN * system.problem.eps
    noise = rounding * (abs(system.point.value) + rounding * inner(abs(system.u), system.residual_scale))
    if not system.is_stored:
        # The error of the direction raises the value at both ends. The outward one shows how much,
        # up to the curvature that counts as zero. A larger rise is that of a line which has left a curved set.
        outward = jnp.array([0.5, 1], noise.dtype)
        changes = when(is_wanted, lambda _: lax.map(change_at, outward), 0 * outward)
        max_rise = system.face.eps**0.5 * inner(flat_part, flat_part)
        noise = jnp.maximum(noise, jnp.minimum(2 * largest(finite_part(changes)), max_rise))
    return has_exponential_edge(change_at, noise, is_wanted)


def _krylov_null_part(system: StationarySystem) -> Array:
    """``u − H⁺Hu``, unless the projection of ``u`` onto the least curved direction is over twice as long.

    The first covers a null space of any dimension, since conjugate gradients from zero stay in the range of ``H``.
    The second is less accurate, but covers a direction whose slight curvature is enough for them to resolve.
    """
    u = system.face.tangent(system.u)
    outside_range = u - (u - system.null_part)
    v = divide(system.least_curved_direction, norm(system.least_curved_direction))
    return jnp.where(2 * norm(outside_range) > abs(inner(u, v)), outside_range, inner(u, v) * v)


def has_exponential_edge(change_at: Callable[[Array], Array], noise: Array, is_wanted: Array) -> tuple[Array, Array]:
    """Return whether the function leaves a plateau faster than any low power, and the number of evaluations.

    ``change_at(t)`` is the change in each output along a line from ``t = −1`` to 1. The plateau has an edge if there is
    a change at one end only. Bisection then finds where the change crosses each threshold.
    """
    bisections = min(jnp.finfo(noise.dtype).nmant - 3, _MAX_BISECTIONS)

    def size_at(t: Array) -> Array:
        change = abs(change_at(t))
        return jnp.max(jnp.where(change <= noise, 0, jnp.where(jnp.isnan(change), jnp.inf, change)))

    ends = jnp.array([-1, 1], noise.dtype)
    end_sizes = when(is_wanted, lambda _: lax.map(size_at, ends), 0 * ends)

    def grows_exponentially(_: Array) -> Array:
        end = jnp.where(end_sizes[0] > 0, ends[0], ends[1])

        def crossing(threshold: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            """Return the next threshold, the distance at which the change crosses this one, and its size there."""

            def bisect(_: Array, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                inside, outside, outside_size = bracket
                middle = (inside + outside) / 2
                size = size_at(end * middle)
                return select(size > threshold, (inside, middle, size), (middle, outside, outside_size))

            _, distance, size = lax.fori_loop(0, bisections, bisect, (0 * end, abs(end), jnp.max(end_sizes)))
            return _GROWTH * size, (distance, size)

        _, (distances, sizes) = lax.scan(crossing, 0 * end, length=_THRESHOLDS)
        first_gap, second_gap = jnp.diff(distances)
        crosses_all = (sizes[2] > _GROWTH * sizes[1]) & jnp.isfinite(sizes[2])
        is_resolved = first_gap > _MIN_GAP * 2.0**-bisections
        return crosses_all & is_resolved & (second_gap < _MIN_GAP_RATIO * first_gap)

    has_one_edge = (end_sizes[0] > 0) != (end_sizes[1] > 0)
    evaluations = len(ends) * is_wanted + _THRESHOLDS * bisections * has_one_edge
    return when(has_one_edge, grows_exponentially, jnp.bool_(False)), jnp.int32(evaluations)
