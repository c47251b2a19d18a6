"""Componentwise accuracy for a system that is too large to factor.

A Krylov solve is accurate only beside the typical equation, so it overlooks a block that is small in its units.
Further Newton steps therefore take the residuals of the small equations alone.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import AnyPoint
from .._data.arrays import divide, norm, uniform_pattern
from .._jax.control import select, when, while_loop
from .._linalg.factor import MAX_REFINEMENTS, UNIT_RANGE, Structure
from .._linalg.operators import Operator
from .regular import MAX_CONTRACTION, FirstStage
from .system import MAX_MODEL_ERROR, MUCH_LARGER, NewtonSystem

_SMALL = 0.25  # an equation is small if its scale is below this fraction of the typical one
_PROBES = 3  # of the linear model, since one can pass or fail by chance


class _Unsolved(NamedTuple):
    """The small equations that are not yet solved at a point."""

    point: AnyPoint
    residual: Array  # of those to solve next, and zero for the others
    is_inaccurate: Array  # the mask of those whose residual is no rounding error, and above δ of their scale

    @staticmethod
    def at(system: NewtonSystem, point: AnyPoint) -> "_Unsolved":
        accuracy = system.problem.accuracy
        residual = system.residual(point)
        scale = system.residual_scale_at(point)
        typical = system.typical(scale)
        tolerance = accuracy * (scale / MUCH_LARGER + UNIT_RANGE * typical)
        is_unsolved = (scale < _SMALL * typical) & (abs(residual) > tolerance)
        is_above_accuracy = abs(residual) > accuracy * scale

        def confirm(mask: Array) -> Array:
            return mask & _follows_linear_model(system, point, mask * residual, scale)

        is_confirmed = when(jnp.any(is_unsolved), confirm, is_unsolved)
        # Correct the confirmed errors first, and then those that are too small to probe.
        is_next = jnp.where(jnp.any(is_confirmed), is_confirmed, is_unsolved & ~is_above_accuracy)
        return _Unsolved(point, jnp.where(is_next, residual, 0), is_confirmed & is_above_accuracy)


class _Refinement(NamedTuple):
    unsolved: _Unsolved
    is_running: Array
    evaluations: Array
    products: Array


def with_small_equations(system: NewtonSystem, stage: FirstStage, may_move: Array) -> FirstStage:
    """Take simplified Newton steps on the small equations while they contract. The first iteration only finds them.

    If any stays inaccurate, the stage fails and keeps its point. The steps may have been along an asymptote.
    """

    def advance(state: _Refinement) -> _Refinement:
        is_first = state.evaluations == 0
        last = state.unsolved
        step = system.solve_below_rounding(-last.residual)
        point = system.problem.evaluate(jnp.where(is_first, last.point.x, system.moved(last.point, step.move)))
        is_accepted = when(~is_first, lambda _: _contracts(system, last, step.move, point), is_first)
        unsolved = select(is_accepted, _Unsolved.at(system, point), last)
        has_work = jnp.any(unsolved.residual != 0) & (state.evaluations < MAX_REFINEMENTS)
        is_running = is_accepted & may_move & has_work
        return _Refinement(unsolved, is_running, state.evaluations + 1, state.products + step.products)

    zeros = jnp.zeros_like(stage.point.x)
    start = _Refinement(_Unsolved(stage.point, zeros, zeros != 0), stage.has_converged, jnp.int32(0), jnp.int32(0))
    end = while_loop(lambda state: state.is_running, advance, start)
    point, _, is_inaccurate = end.unsolved
    is_inaccurate = when(jnp.any(is_inaccurate), lambda mask: mask & ~_may_tend_to_zero(system, point), is_inaccurate)
    fails = jnp.any(is_inaccurate)
    return stage._replace(
        point=select(fails, stage.point, point),
        has_converged=stage.has_converged & ~fails,
        is_certified=stage.is_certified & ~fails,
        evaluations=stage.evaluations + end.evaluations + end.products,
    )


def _contracts(system: NewtonSystem, last: _Unsolved, move: Array, point: AnyPoint) -> Array:
    """Whether the move halved the residual, and is too short to disturb the large equations.

    The equations must keep a slope too. On an asymptote, the residual and the slope can underflow together.
    """
    is_unsolved = last.residual != 0
    has_halved = norm(is_unsolved * system.residual(point)) <= MAX_CONTRACTION * norm(last.residual)
    has_slope = MUCH_LARGER * norm(is_unsolved * system.jacobian_at(point).times(move)) >= norm(last.residual)
    return point.finite & has_halved & has_slope & jnp.all(system.is_short(move))


def _may_tend_to_zero(system: NewtonSystem, point: AnyPoint) -> Array:
    """The mask of the equations whose terms may all vanish, so that they have no scale of their own.

    The scale of the start serves instead. If that is zero, an equation with no constant term moves only through its
    coupling to others, as in the tail of a solution that decays. Rounding in ``fun`` may cut that off anywhere.
    """
    start_scale = system.matrix.magnitudes(system.start_scale)
    origin = system.problem.evaluate(system.projected(jnp.zeros_like(point.x)))
    is_tail = (start_scale == 0) & (system.all_active_residual(origin) == 0)
    return is_tail | (abs(system.residual(point)) <= system.problem.accuracy * start_scale)


def _follows_linear_model(system: NewtonSystem, point: AnyPoint, residual: Array, scale: Array) -> Array:
    """The mask of the equations that follow the linear model over a far smaller change than their residual.

    A residual that is the rounding error of terms that cancel does not.
    """
    jacobian = system.jacobian_at(point)
    has_diagonal = system.structure(system.problem) in (Structure.SEMIDEFINITE, Structure.CONTRACTION)

    def move_for(change: Array) -> Array:
        """A move that changes these equations: of their own variables, or else along their rows."""
        return change if has_diagonal else system.face.tangent(jacobian.transposed_times(change))

    # Probe against the residual, which leads away from the active bounds.
    change = -jnp.sign(residual) * jnp.minimum(abs(residual) / MUCH_LARGER, system.problem.accuracy**0.5 * scale)
    # Rescale the probe, so that each equation changes by about that much.
    response = Operator.symmetric(lambda change: jacobian.times(move_for(change))).magnitudes(change)
    change *= jnp.where(response > 0, divide(abs(change), response), 1)

    def add_probe(seed: Array, excess_error: Array) -> Array:
        move = move_for(change * (3 + uniform_pattern(change, seed)) / 4)
        _, equations = system.problem.value_and_gradient(system.projected(point.x + system.column_scale * move))
        predicted = jacobian.times(move)
        error = system.row_scale * (equations - system.equations(point)) - predicted
        return excess_error + abs(error) - MAX_MODEL_ERROR * abs(predicted)

    excess_error = lax.fori_loop(0, _PROBES, add_probe, jnp.zeros_like(change))
    return ~(excess_error > 0)  # A probe outside the domain is no sign of rounding error.
