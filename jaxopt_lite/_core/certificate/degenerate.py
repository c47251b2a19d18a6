"""The evidence for a solution that is singular, or one of a set, or that no stored factor has shown to be regular."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import divide, largest, or_one, reductions, sign_pattern
from ..._jax.control import when
from ..._linalg.checked import MAX_ERROR
from ..._linalg.spectrum import FLAT
from ..problem import Point
from ..result import Doubt, first_doubt
from .descent import walk
from .neighbours import around, has_underflowed
from .regular import Model
from .system import NewtonSystem, StationarySystem, Step

_FAR = 16  # times the rest of a variable and its start: a part in the null space that may be too large
_SADDLE_MOVE = 0.1  # of the extent of the variables, along negative curvature on which no lower value was seen
_JUMP = 0.9  # of the way to zero
_KINK = 0.01  # a residual above this fraction of its change nearby is that of a kink


class Verdict(NamedTuple):
    holds: Array
    doubt: Array  # a `Doubt`
    escape: Array  # a scaled move to a lower point, or zero
    evaluations: Array
    is_unbounded: Array

    @staticmethod
    def of(holds: Array, like: Array, doubt: Any = Doubt.NONE.value, evaluations: Any = 0) -> "Verdict":
        return Verdict(holds, jnp.int32(doubt), jnp.zeros_like(like), jnp.int32(evaluations), jnp.bool_(False))


def _uncancelled(system: NewtonSystem) -> Array:
    """The size of each equation, with each product taken whole."""
    u, is_x = system.u, system.is_x
    size = (
        abs(system.matrix.times(is_x * u))
        + system.matrix.magnitudes(system.start)
        + abs(system.rows * system.point.gradient)
    )
    return size + abs(system.matrix.times(~is_x * u)) if system.size < u.size else size


def is_consistent(system: NewtonSystem, step: Step, remainder: Array) -> Array:
    """Whether a system that may be singular has solutions. The rounding of terms that cancel counts against it."""
    problem = system.problem
    size, terms, longest = reductions(
        [],
        [system.is_tight * _uncancelled(system) + system.value_scale, system.is_tight * system.terms, abs(remainder)],
    )
    is_homogeneous = size <= _FAR * problem.eps * terms  # which `is_far_out` tells from a point that is far out
    is_small = is_homogeneous | (longest + problem.eps * terms <= problem.accuracy * size)
    return step.is_solved | (is_small & system.is_rounding(remainder, system.terms, step.move))


def is_far_out(system: NewtonSystem, remainder: Array) -> Array:
    """Whether the point lies so far along a null direction that rounding could hide a slope or a gap."""
    problem, u, uncancelled = system.problem, system.u, _uncancelled(system)
    rounding = system.is_tight * problem.eps * system.terms
    if not system.is_stored:
        return largest(rounding) > MAX_ERROR * largest(system.is_tight * uncancelled)

    null = system.null_part
    has_drifted = jnp.any((abs(null) > _FAR * (abs(u - null) + system.start)) & (_FAR * abs(null) > system.sizes))
    is_blurred = (rounding > 0) & (rounding + abs(remainder) > problem.accuracy * uncancelled)

    def hides_a_constant(_: Array) -> Array:
        """An equation that has no constant term cancels at any scale."""
        origin = problem.evaluate(system.projected(jnp.zeros_like(u)))
        constants = system.without_bounds(origin) - system.matrix.times(origin.x / system.columns)
        return jnp.any(is_blurred & ~(abs(constants) <= FLAT * problem.eps * system.terms_at(origin)))

    return when(has_drifted, hides_a_constant, jnp.bool_(False))


def of_root(
    system: NewtonSystem, model: Model, is_settled: Array, is_consistent: Array, origin: Point, stalled: Array
) -> Verdict:
    """The residual must follow its linear model, or grow on all sides. One equation needs only the second."""
    problem, point = system.problem, system.point
    nearby = around(problem, point, jnp.where(is_settled, system.sizes * system.columns, abs(point.x)), stalled)
    is_well_posed = is_consistent & system.factor.has_clear_rank(problem.eps)
    follows_model = system.is_stored & model.holds_all_round
    holds = (nearby.is_root & (point.x.size == 1)) | (is_settled & is_well_posed & (follows_model | nearby.is_root))
    is_underflow = has_underflowed(problem, origin, nearby)
    doubt = first_doubt(
        (is_underflow, Doubt.FADING),
        (is_settled & ~is_well_posed, Doubt.ILL_CONDITIONED),
        (is_settled, Doubt.NOT_SMOOTH),
    )
    return Verdict.of(holds & ~is_underflow, point.x, doubt, nearby.probes)


def of_minimum(system: StationarySystem, step: Step, model: Model, is_settled: Array, is_consistent: Array) -> Verdict:
    """There must be no negative curvature, and no lower value along the directions that have none.

    Where the quadratic model fails, as it does for ``x⁴``, the gradient and the value must grow on both sides.
    """
    problem, is_x, pattern = system.problem, system.is_x, sign_pattern(step.move)
    arbitrary = pattern * or_one(system.extent)
    least_curved = system.least_curved(arbitrary)
    least_curved = divide(least_curved, largest(least_curved))
    unexplained = is_x * (model.fails | ~is_settled) * jnp.where(step.move == 0, pattern * model.radii, step.move)
    lines = [unexplained, least_curved]
    if system.objective.term is not None:  # which may hold a variable with a zero multiplier
        lines.append(is_x * abs(system.face.normal(pattern) * arbitrary))
    flat = [~is_consistent * is_x * system.face.tangent(-system.remainder(step)), is_x * system.null_part]
    jumps = _jumps(system) if system.size == pattern.size else []
    directions = jnp.stack([*lines, *(-line for line in lines), *flat, *jumps])
    is_jump = jnp.arange(len(directions)) >= len(directions) - len(jumps)
    is_flat = ~is_jump & (jnp.arange(len(directions)) >= 2 * len(lines))
    scale = jnp.where(is_jump, 1, or_one(jnp.max(abs(directions), axis=1)))
    directions /= scale[:, None]
    walks = lax.map(lambda line: walk(system, line[0], step.residual, line[1]), (directions, is_jump))

    moves = walks.best[:, None] * directions
    is_refuted = jnp.any(abs(moves) > system.nearness + problem.accuracy**0.5 * (walks.best * ~is_jump)[:, None])
    is_smooth = abs(system.face.tangent(step.residual)) <= _KINK * model.change + problem.eps * largest(model.change)
    is_smooth = jnp.all(is_smooth)
    is_explained = ~jnp.any(model.fails) | (is_smooth & walks.has_risen[0] & walks.has_risen[len(lines)])
    is_saddle, off_saddle = _saddle(system, least_curved)
    has_run_off = system.is_stored & ~system.factor.is_regular & walks.has_risen[1] & _may_hide_a_slope(system)
    # A loss that cannot be negative never has a ray, however slight its curvature.
    is_ray = is_flat & walks.is_linear & (system.point.value + walks.change < jnp.minimum(problem.scales.value, 0))
    is_feasible = jnp.all(is_x | (abs(step.residual) <= problem.accuracy * system.terms))

    lowest = jnp.argmin(walks.change)
    return Verdict(
        holds=is_settled & is_consistent & is_explained & ~(is_saddle | is_refuted | has_run_off),
        doubt=first_doubt(
            (is_saddle & is_settled, Doubt.SADDLE),
            (~is_consistent, Doubt.ILL_CONDITIONED),
            (has_run_off | ((walks.evaluations[0] > 0) & ~walks.has_risen[0]), Doubt.FADING),
            (~is_smooth, Doubt.NOT_SMOOTH),
        ),
        escape=jnp.where(walks.change[lowest] < 0, moves[lowest], (is_settled & is_saddle) * off_saddle),
        evaluations=jnp.sum(walks.evaluations, dtype=jnp.int32),
        is_unbounded=jnp.any(is_ray) & is_feasible & ~is_consistent,
    )


def _may_hide_a_slope(system: StationarySystem) -> Array:
    """Whether a variable is far beyond its start, where rounding in the gradient could hide a real gain in value.

    A flat valley that curves, and has led there, more likely falls for ever than holds a set of minima.
    """
    problem, value = system.problem, abs(system.point.value)
    squares, growth = reductions([system.is_x * system.u**2], [divide(abs(system.u), system.start)])
    is_exact_fit = value <= problem.eps**1.5 * squares
    is_hidden = (growth > _FAR**2) & (problem.eps * squares > problem.accuracy * value) & ~is_exact_fit
    return is_hidden | (problem.accuracy * growth > 1)


def _jumps(system: StationarySystem) -> list[Array]:
    """Send the variables that have no effect towards zero, where a function that has saturated has a slope again."""
    visible = FLAT * jnp.sqrt(system.problem.eps * abs(system.point.value))
    has_effect = (visible == 0) | ((system.value_scale > 0) & (visible <= system.sizes + system.start))
    saturated = jnp.where(has_effect, system.null_part, system.u)
    sideways = has_effect * jnp.any(saturated != 0) * visible * sign_pattern(saturated)
    return [-_JUMP * system.null_part, sideways - saturated, -sideways - saturated]


def _saddle(system: StationarySystem, direction: Array) -> tuple[Array, Array]:
    """Whether there is negative curvature beyond rounding that no bound stands against, and a move along it."""
    fraction, along = system.face.eps**0.5, abs(direction)
    x = system.point.x[: system.size]
    lower, upper = system.objective.box(x)
    on_bounds = jnp.pad((x <= lower) | (x >= upper), (0, direction.size - x.size))
    curvature, terms, extent, squares, blocked = reductions(
        [
            direction * system.face.reduced(direction),
            along * system.matrix.magnitudes(direction),
            along * system.extent,
            along**2,
        ],
        [on_bounds * along],
    )
    is_negative = (curvature < -fraction * terms) | (system.factor.negatives(fraction) > system.active_rows)
    return is_negative & (blocked <= fraction), _SADDLE_MOVE * or_one(divide(extent, squares)) * direction
