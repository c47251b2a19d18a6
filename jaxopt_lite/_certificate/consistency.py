"""Whether a singular system of Newton's equations has a solution, and whether rounding could hide that it has none."""

import jax.numpy as jnp
from jax import Array

from .._data.arrays import largest, reductions
from .._jax.control import when
from .._linalg.factor import MAX_ERROR
from .._linalg.spectrum import EPS_MARGIN
from .system import MUCH_LARGER, NewtonSystem, Step


def _start_scale(system: NewtonSystem) -> Array:
    """``|u|`` at ``x0``, times ``‖F′u‖∞ / ‖|F′||u|‖∞``, so that a large start in the null space loosens no test."""
    u = system.is_primal * system.problem.scales.x0 / system.column_scale
    net, gross = reductions(
        [], [system.is_binding * abs(system.matrix.times(u)), system.is_binding * system.matrix.magnitudes(u)]
    )
    return jnp.where(net < gross, net / gross, 1) * system.start_scale


def _net_scale(system: NewtonSystem) -> Array:
    """``|F′u| + |F′|·start_scale + |F|``, each equation's scale after its terms have cancelled.

    With constraints, ``|F′u|`` is taken for the variables and for the multipliers separately, and the two are added.
    """
    u = system.u
    is_primal = system.is_primal
    scale = (
        abs(system.matrix.times(is_primal * u))
        + system.matrix.magnitudes(_start_scale(system))
        + abs(system.row_scale * system.equations(system.point))
    )
    return scale + abs(system.matrix.times(~is_primal * u)) if system.has_constraints else scale


def is_consistent(system: NewtonSystem, step: Step, remainder: Array) -> Array:
    """Whether ``F`` is in the range of ``F′``: the remainder is a small backward error, and below ``δ·net_scale``.

    The rounding error of terms that cancel is added to the remainder, since it could hide one.
    """
    problem = system.problem
    net_scale, gross_scale, remainder_norm = reductions(
        [],
        [
            system.is_binding * _net_scale(system) + system.value_scale,
            system.is_binding * system.residual_scale,
            abs(remainder),
        ],
    )
    # `has_cancellation` tells a homogeneous system from one whose constant terms are lost in rounding.
    is_homogeneous = net_scale <= MUCH_LARGER * problem.eps * gross_scale
    is_small = is_homogeneous | (remainder_norm + problem.eps * gross_scale <= problem.accuracy * net_scale)
    return step.is_solved | (is_small & system.has_small_backward_error(remainder, system.residual_scale, step.move))


def has_cancellation(system: NewtonSystem, remainder: Array) -> Array:
    """Whether the null part of ``u`` is so large that rounding in ``F′u`` could hide a slope or an inconsistency.

    With no factorisation, `has_lost_all_digits` is enough too.
    """
    problem = system.problem
    net_scale = _net_scale(system)
    if not system.is_stored:  # A Krylov solve is accurate only beside the typical equation, and leaves its own error.
        net_scale = jnp.maximum(net_scale, system.typical(net_scale))
        remainder = jnp.zeros_like(remainder)
    rounding = system.is_binding * problem.eps * system.residual_scale
    null_part = system.null_part
    is_mostly_null = abs(null_part) > MUCH_LARGER * (abs(system.u - null_part) + _start_scale(system))
    has_drifted = jnp.any(is_mostly_null & (MUCH_LARGER * abs(null_part) > system.u_scale))
    is_inaccurate = (rounding > 0) & (rounding + abs(remainder) > problem.accuracy * net_scale)

    def hides_a_constant(_: Array) -> Array:
        """Whether an inaccurate equation has a constant term. A homogeneous one has nothing to lose."""
        origin = problem.evaluate(system.projected(jnp.zeros_like(net_scale)))
        constants = system.all_active_residual(origin) - system.matrix.times(origin.x / system.column_scale)
        is_homogeneous = abs(constants) <= EPS_MARGIN * problem.eps * system.residual_scale_at(origin)
        return jnp.any(is_inaccurate & ~is_homogeneous)

    may_hide_slope = when(has_drifted, hides_a_constant, jnp.bool_(False))
    # With no factorisation, the null part is only an estimate.
    return may_hide_slope if system.is_stored else may_hide_slope | has_lost_all_digits(system)


def has_lost_all_digits(system: NewtonSystem) -> Array:
    """Whether the rounding error of ``F`` is about as large as its terms are after cancellation."""
    rounding = system.is_binding * system.problem.eps * system.residual_scale
    return largest(rounding) > MAX_ERROR * largest(system.is_binding * _net_scale(system))
