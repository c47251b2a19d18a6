"""A test that tells a true plateau, as of a hinge, from an asymptote that rounding has made flat, as of ``exp(−x)``."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import inner
from .._jax.control import select, when
from .._linalg.spectrum import EPS_MARGIN
from .descent import Line
from .stationary import StationarySystem
from .system import NewtonSystem
from .valley import NOISE_MARGIN, Floor, can_follow_valley, valley_floor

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


def is_false_minimum(
    system: StationarySystem, may_be_on_edge: Array, is_bent: Array, is_wanted: Array
) -> tuple[Array, Array]:
    """Apply `has_exponential_edge` to the value, along the flat part of the point.

    That part is the variables that have no curvature or ``may_be_on_edge``, and then the null part.
    If a straight line leaves the null space, which ``is_bent`` says, the floor of the valley is tested too.
    """
    rounding = EPS_MARGIN * system.problem.eps
    noise = rounding * (abs(system.point.value) + rounding * inner(abs(system.u), system.residual_scale))

    def has_edge(line: Line) -> tuple[Array, Array]:
        def change_at(t: Array) -> Array:
            floor = Floor.uncorrected(t * line.vector)
            if can_follow_valley(system):
                floor = valley_floor(system, line.vector, floor.move, line.follows_valley, reuses_factor=False)
            change = system.change_in_value(system.point_after(floor.move))
            return jnp.where(abs(change) <= NOISE_MARGIN * floor.decrement, 0, change)

        return has_exponential_edge(change_at, noise, is_wanted & jnp.any(line.vector != 0))

    flat_variables = system.face.tangent(system.is_primal * (~system.has_curvature | may_be_on_edge) * system.u)
    null_part = system.is_primal * system.null_part
    lines = Line.stack([Line(flat_variables), Line(null_part), Line(is_bent * null_part, follows_valley=True)])
    has_edges, evaluations = lax.map(has_edge, lines)
    return jnp.any(has_edges), jnp.sum(evaluations, dtype=jnp.int32)


def has_exponential_edge(change_at: Callable[[Array], Array], noise: Array, is_wanted: Array) -> tuple[Array, Array]:
    """Return whether the function leaves a plateau faster than any low power, and the number of evaluations.

    ``change_at(t)`` is the change in each output along a line from ``t = −1`` to 1. The plateau has an edge if the
    change at one end is far larger than at the other. Bisection then finds where the change crosses each threshold.
    """
    bisections = min(jnp.finfo(noise.dtype).nmant - 3, _MAX_BISECTIONS)

    def size_at(t: Array) -> Array:
        change = abs(change_at(t))
        return jnp.max(jnp.where(change <= noise, 0, jnp.where(jnp.isnan(change), jnp.inf, change)))

    ends = jnp.array([-1, 1], noise.dtype)
    end_sizes = when(is_wanted, lambda _: lax.map(size_at, ends), 0 * ends)
    # The change at the lower end samples the errors of the line and of the function, which the noise may understate.
    level = NOISE_MARGIN * jnp.min(end_sizes)

    def grows_exponentially(_: Array) -> Array:
        end = ends[jnp.argmax(end_sizes)]

        def crossing(threshold: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            """Return the next threshold, the distance at which the change crosses this one, and its size there."""

            def bisect(_: Array, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                inside, outside, outside_size = bracket
                middle = (inside + outside) / 2
                size = size_at(end * middle)
                return select(size > threshold, (inside, middle, size), (middle, outside, outside_size))

            _, distance, size = lax.fori_loop(0, bisections, bisect, (0 * end, abs(end), jnp.max(end_sizes)))
            return _GROWTH * size, (distance, size)

        _, (distances, sizes) = lax.scan(crossing, level, length=_THRESHOLDS)
        first_gap, second_gap = jnp.diff(distances)
        crosses_all = (sizes[2] > _GROWTH * sizes[1]) & jnp.isfinite(sizes[2])
        is_resolved = first_gap > _MIN_GAP * 2.0**-bisections
        return crosses_all & is_resolved & (second_gap < _MIN_GAP_RATIO * first_gap)

    has_one_edge = jnp.max(end_sizes) > _GROWTH ** (_THRESHOLDS - 1) * level
    evaluations = len(ends) * is_wanted + _THRESHOLDS * bisections * has_one_edge
    return when(has_one_edge, grows_exponentially, jnp.bool_(False)), jnp.int32(evaluations)
