"""A test that tells a true plateau, as of a hinge, from an asymptote that rounding has made flat, as of ``exp(−x)``."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import inner
from .._jax.control import select, when
from .._linalg.krylov import conjugate_gradients, step_budget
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
    """
    rounding = EPS_MARGIN * system.problem.eps
    noise = rounding * (abs(system.point.value) + rounding * inner(abs(system.u), system.residual_scale))
    if system.is_stored or system.has_constraints:
        null_part = system.is_primal * system.null_part
    else:
        null_part = when(is_wanted & system.may_be_singular, lambda _: _krylov_null_part(system), 0 * system.u)
        noise += EPS_MARGIN * abs(inner(null_part, system.face.reduced(null_part)))  # the rise due to its error
    flat_variables = system.face.tangent(system.is_primal * (~system.has_curvature | may_be_on_edge) * system.u)
    flat_part = jnp.where(jnp.any(flat_variables != 0), flat_variables, null_part)

    def change_at(t: Array) -> Array:
        return system.change_in_value(system.point_after(t * flat_part))

    return has_exponential_edge(change_at, noise, is_wanted & jnp.any(flat_part != 0))


def _krylov_null_part(system: StationarySystem) -> Array:
    """``u − H⁺Hu``, since conjugate gradients from zero stay in the range of ``H``."""
    hessian, eps = system.face.reduced, system.face.eps
    u = system.face.tangent(system.u)
    return u - conjugate_gradients(hessian, hessian(u), eps**0.75, step_budget(u.size), eps).x


def has_exponential_edge(change_at: Callable[[Array], Array], noise: Array, is_wanted: Array) -> tuple[Array, Array]:
    """Return whether the function leaves a plateau faster than any low power, and the number of evaluations.

    ``change_at(t)`` is the change in each output along a line from ``t = −1`` to 1. The plateau has an edge if there is
    a change at one end only. Bisection then finds where the change crosses each threshold.
    """
    bisections = min(jnp.finfo(noise.dtype).nmant - 3, _MAX_BISECTIONS)

    def norm_at(t: Array) -> Array:
        change = abs(change_at(t))
        return jnp.max(jnp.where(change <= noise, 0, jnp.where(jnp.isnan(change), jnp.inf, change)))

    ends = jnp.array([-1, 1], noise.dtype)
    end_norms = when(is_wanted, lambda _: lax.map(norm_at, ends), 0 * ends)

    def grows_exponentially(_: Array) -> Array:
        end = jnp.where(end_norms[0] > 0, ends[0], ends[1])

        def crossing(threshold: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            """Return the next threshold, the distance at which the change crosses this one, and its norm there."""

            def bisect(_: Array, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                inside, outside, outside_norm = bracket
                middle = (inside + outside) / 2
                norm = norm_at(end * middle)
                return select(norm > threshold, (inside, middle, norm), (middle, outside, outside_norm))

            _, distance, norm = lax.fori_loop(0, bisections, bisect, (0 * end, abs(end), jnp.max(end_norms)))
            return _GROWTH * norm, (distance, norm)

        _, (distances, norms) = lax.scan(crossing, 0 * end, length=_THRESHOLDS)
        first_gap, second_gap = jnp.diff(distances)
        crosses_all = (norms[2] > _GROWTH * norms[1]) & jnp.isfinite(norms[2])
        is_resolved = first_gap > _MIN_GAP * 2.0**-bisections
        return crosses_all & is_resolved & (second_gap < _MIN_GAP_RATIO * first_gap)

    has_one_edge = (end_norms[0] > 0) != (end_norms[1] > 0)
    evaluations = len(ends) * is_wanted + _THRESHOLDS * bisections * has_one_edge
    return when(has_one_edge, grows_exponentially, jnp.bool_(False)), jnp.int32(evaluations)
