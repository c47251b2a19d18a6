"""The second stage: a solution that is singular, or one of a set, or that no stored factor has shown to be regular."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import divide, inner, largest, or_one, sign_pattern
from ..._jax.control import when
from ..._linalg.checked import MAX_ERROR
from ..._linalg.spectrum import FLAT
from ..problem import Point
from ..result import Doubt, first_doubt
from .descent import is_far, is_ray, jumps_off_plateau, rounding_of_value, walk
from .neighbours import around, has_underflowed
from .regular import Model, Step, extent, is_near, is_rounding
from .system import NewtonSystem, StationarySystem

_FAR = 16  # times the rest of the point and its start: a part in the null space that may be too large
_SADDLE_MOVE = 0.1  # of the extent of the variables, along negative curvature on which no lower value was seen
_SINGULAR_RADIUS = 32  # times the Newton step. The minimum of x^p is p − 1 steps away


class Verdict(NamedTuple):
    holds: Array
    doubt: Array  # a `Doubt`
    escape: Array  # a scaled move to a lower point, or zero
    evaluations: Array
    is_unbounded: Array


def remainder(system: NewtonSystem, step: Step) -> Array:
    """The part of the residual that no step removes."""
    return step.residual + system.face.operator(step.move)


def is_consistent(system: NewtonSystem, step: Step) -> Array:
    """Whether a system that may be singular has solutions."""
    return step.is_solved | is_rounding(system, remainder(system, step), system.terms, step.move)


def is_far_out(system: NewtonSystem, step: Step) -> Array:
    """Whether the point lies so far along a null direction that rounding could hide a slope or a gap."""
    problem, u, is_x = system.problem, system.u, system.is_x
    rounding = system.is_tight * problem.eps * system.terms
    of_start = system.matrix.magnitudes(system.start) + abs(system.rows * system.point.gradient)
    uncancelled = abs(system.matrix.times(is_x * u)) + abs(system.matrix.times(~is_x * u)) + of_start
    if not system.is_stored:
        return largest(rounding) > MAX_ERROR * largest(system.is_tight * uncancelled)

    null = system.null_part
    has_drifted = jnp.any((abs(null) > _FAR * (abs(u - null) + system.start)) & (_FAR * abs(null) > system.sizes))
    is_blurred = rounding + abs(remainder(system, step)) > problem.accuracy * uncancelled
    is_blurred &= rounding > 0

    def hides_a_constant(_: Array) -> Array:
        """An equation that has no constant term cancels at any scale."""
        origin = problem.evaluate(system.projected(jnp.zeros_like(u)))
        constants = system.without_bounds(origin) - system.matrix.times(origin.x / system.columns)
        return jnp.any(is_blurred & ~(abs(constants) <= FLAT * problem.eps * system.terms_at(origin)))

    return when(has_drifted & jnp.any(is_blurred), hides_a_constant, jnp.bool_(False))


def of_root(system: NewtonSystem, step: Step, model: Model, origin: Point, stalled: Array) -> Verdict:
    """The residual must follow its linear model, or grow on all sides. One equation needs only the second."""
    point = system.point
    nearby = around(system.problem, point, system.sizes * system.columns, stalled)
    is_well_posed = is_consistent(system, step) & system.factor.has_clear_rank(system.problem.eps)
    is_settled = is_near(system, step)
    follows_model = system.is_stored & model.holds_all_round
    holds = (nearby.is_root & (point.x.size == 1)) | (is_settled & is_well_posed & (follows_model | nearby.is_root))
    is_underflow = has_underflowed(system.problem, origin, nearby)
    doubt = first_doubt(
        (is_underflow, Doubt.FADING),
        (is_settled & ~is_well_posed, Doubt.ILL_CONDITIONED),
        (is_settled, Doubt.NOT_SMOOTH),
    )
    return Verdict(holds & ~is_underflow, doubt, jnp.zeros_like(point.x), nearby.probes, jnp.bool_(False))


def of_minimum(system: StationarySystem, step: Step, model: Model) -> Verdict:
    """There must be no negative curvature, and no lower value along the directions that have none.

    Where the quadratic model fails, as it does for ``x⁴``, the gradient and the value must grow on both sides.
    """
    pattern = sign_pattern(step.move)
    is_x = jnp.arange(pattern.size) < system.size
    is_settled, is_well_posed = is_near(system, step), is_consistent(system, step)
    least_curved = system.least_curved(pattern * or_one(extent(system)))
    unexplained = jnp.where(step.move == 0, pattern * model.radii, step.move) * (model.fails | ~is_settled)
    lines = [is_x * unexplained, least_curved]
    if system.objective.term is not None:  # which may hold a variable with a zero multiplier
        lines.append(is_x * abs(system.face.normal(pattern)) * or_one(extent(system)))
    directions = jnp.stack([*lines, *(-line for line in lines), -system.face.tangent(is_x * remainder(system, step))])

    rounding = rounding_of_value(system)
    walks = lax.map(lambda direction: walk(system, direction, rounding), directions)
    jump = jumps_off_plateau(system, rounding)
    changes, moves = jnp.append(walks.change, jump.change), jnp.vstack([walks.move, jump.move])
    is_refuted = jnp.any(jax.vmap(lambda move: is_far(system, move))(moves))

    rays = jnp.stack([directions[-1], is_x * system.null_part])
    is_saddle = _is_saddle(system, least_curved)
    rises = walks.has_risen[0] & walks.has_risen[len(lines)]
    is_smooth = _grows_nearby(system, step)
    is_explained = ~jnp.any(model.fails) | (rises & is_smooth)
    unit = divide(least_curved, largest(least_curved))
    off_saddle = is_saddle * _SADDLE_MOVE * or_one(inner(abs(unit), extent(system)) / inner(unit, unit)) * unit
    return Verdict(
        holds=is_settled & is_well_posed & is_explained & ~is_saddle & ~is_refuted,
        doubt=first_doubt(
            (is_saddle & is_settled, Doubt.SADDLE),
            (~is_well_posed, Doubt.ILL_CONDITIONED),
            (jnp.any(directions[0] != 0) & ~walks.has_risen[0], Doubt.FADING),
            (~is_smooth, Doubt.NOT_SMOOTH),
        ),
        escape=jnp.where(jnp.min(changes) < 0, moves[jnp.argmin(changes)], is_settled * off_saddle),
        evaluations=jnp.sum(walks.evaluations, dtype=jnp.int32) + jump.evaluations,
        is_unbounded=jnp.any(lax.map(lambda line: is_ray(system, step, line, ~is_well_posed), rays)),
    )


def _is_saddle(system: StationarySystem, direction: Array) -> Array:
    """Whether there is negative curvature that rounding cannot explain, and that no bound stands against."""
    fraction = system.face.eps**0.5
    curvature = inner(direction, system.face.reduced(direction))
    is_negative = curvature < -fraction * inner(abs(direction), system.matrix.magnitudes(direction))
    is_negative |= system.factor.negatives(fraction) > system.active_rows
    x = system.point.x[: system.size]
    lower, upper = system.objective.box(x)
    is_blocked = jnp.any(
        ((x <= lower) | (x >= upper)) & (abs(direction[: system.size]) > fraction * largest(direction))
    )
    return is_negative & ~is_blocked


def _grows_nearby(system: NewtonSystem, step: Step) -> Array:
    """Whether the residual is negligible beside its values nearby. At a kink it is about as large as they are."""
    problem, point = system.problem, system.point
    radii = jnp.maximum(problem.accuracy**0.5 * system.sizes, _SINGULAR_RADIUS * abs(step.move))

    def change(seed: Array) -> Array:
        move = system.face.tangent(radii * sign_pattern(radii, seed // 2) * (1 - 2 * (seed % 2)))
        _, gradient = problem.value_and_gradient(system.projected(point.x + system.columns * move))
        return abs(system.rows * (gradient - point.gradient))

    nearby = jnp.nanmax(lax.map(change, jnp.arange(6, dtype=radii.dtype)), axis=0)
    return jnp.all(abs(system.face.tangent(step.residual)) <= 0.01 * nearby + problem.eps * largest(nearby))
