"""The evidence for a solution that is singular, or one of a set, or that no stored factor has shown to be regular."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._core.result import Doubt, first_doubt
from .._data.arrays import divide, inner, largest, or_one, reductions, sign_pattern
from .._jax.control import when
from .._linalg.factor import MAX_ERROR
from .._linalg.spectrum import FLAT
from .descent import can_follow_valley, valley_falls, walk
from .neighbours import around, has_underflowed
from .plateau import has_faded
from .regular import LinearityTest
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


def _net_sizes(system: NewtonSystem) -> Array:
    """``|F′u| + |F′|·|u₀| + |F|``: the size of each equation after its terms have cancelled."""
    u, is_x = system.u, system.is_x
    size = (
        abs(system.matrix.times(is_x * u))
        + system.matrix.magnitudes(system.start)
        + abs(system.rows * system.point.gradient)
    )
    return size + abs(system.matrix.times(~is_x * u)) if system.has_rows else size


def is_consistent(system: NewtonSystem, step: Step, remainder: Array) -> Array:
    """Whether a system that may be singular has solutions. The rounding of terms that cancel counts against it."""
    problem = system.problem
    size, terms, longest = reductions(
        [],
        [system.is_tight * _net_sizes(system) + system.value_scale, system.is_tight * system.terms, abs(remainder)],
    )
    is_homogeneous = size <= _FAR * problem.eps * terms  # which `is_far_out` tells from a point that is far out
    is_small = is_homogeneous | (longest + problem.eps * terms <= problem.accuracy * size)
    return step.is_solved | (is_small & system.is_rounding(remainder, system.terms, step.move))


def is_far_out(system: NewtonSystem, remainder: Array) -> Array:
    """Whether the point lies so far along a null direction that rounding could hide a slope or a gap."""
    problem, u, net_sizes = system.problem, system.u, _net_sizes(system)
    rounding = system.is_tight * problem.eps * system.terms
    if not system.is_stored:
        return largest(rounding) > MAX_ERROR * largest(system.is_tight * net_sizes)

    null = system.null_part
    has_drifted = jnp.any((abs(null) > _FAR * (abs(u - null) + system.start)) & (_FAR * abs(null) > system.sizes))
    is_blurred = (rounding > 0) & (rounding + abs(remainder) > problem.accuracy * net_sizes)

    def hides_a_constant(_: Array) -> Array:
        """Whether rounding is large beside an equation's constant term. A homogeneous equation is exempt."""
        zero = problem.evaluate(system.projected(jnp.zeros_like(u)))
        constants = system.without_bounds(zero) - system.matrix.times(zero.x / system.columns)
        return jnp.any(is_blurred & ~(abs(constants) <= FLAT * problem.eps * system.terms_at(zero)))

    return when(has_drifted, hides_a_constant, jnp.bool_(False))


def _is_on_false_plateau(
    system: NewtonSystem, flat: Array, change: Callable[[Point], Array], terms: Array, is_wanted: Array
) -> tuple[Array, Array]:
    """Follow the ``flat`` part of the point to zero, and as far the other way. Also count the evaluations."""

    def change_at(t: Array) -> Array:
        return change(system.point_after(t * flat))

    return has_faded(change_at, FLAT * system.problem.eps * terms, is_wanted & jnp.any(flat != 0))


def of_root(
    system: NewtonSystem, model: LinearityTest, is_settled: Array, is_consistent: Array, origin: Point, stalled: Array
) -> Verdict:
    """The residual must follow its linear model, or grow on all sides. One equation needs only the second."""
    problem, point = system.problem, system.point
    nearby = around(problem, point, jnp.where(is_settled, system.sizes * system.columns, abs(point.x)), stalled)
    is_well_posed = is_consistent & system.factor.has_clear_rank(problem.eps)
    follows_model = system.is_stored & model.holds_all_round
    holds = (nearby.is_root & (point.x.size == 1)) | (is_settled & is_well_posed & (follows_model | nearby.is_root))
    if system.is_stored:
        is_false_plateau, probes = _is_on_false_plateau(
            system, system.null_part, lambda moved: moved.gradient - point.gradient, system.terms / system.rows, holds
        )
    else:
        is_false_plateau, probes = has_underflowed(problem, origin, nearby) & jnp.any(point.x != 0), jnp.int32(0)
    doubt = first_doubt(
        (is_false_plateau, Doubt.FADING),
        (is_settled & ~is_well_posed, Doubt.ILL_CONDITIONED),
        (is_settled, Doubt.NOT_SMOOTH),
    )
    return Verdict.of(holds & ~is_false_plateau, point.x, doubt, nearby.probes + probes)


def of_minimum(
    system: StationarySystem, step: Step, model: LinearityTest, is_settled: Array, is_consistent: Array
) -> Verdict:
    """There must be no negative curvature, and no lower value along the directions that have none.

    Where the quadratic model fails, as it does for ``x⁴``, the gradient and the value must grow on both sides.
    """
    problem = system.problem
    lines = _lines(system, step, model, is_settled, is_consistent)
    directions = jnp.stack(list(lines.values()))
    is_jump = jnp.array([name.startswith("jump") for name in lines])
    directions /= jnp.where(is_jump, 1, or_one(jnp.max(abs(directions), axis=1)))[:, None]
    bends = jnp.array([name.endswith("valley") for name in lines])
    walks = lax.map(lambda line: walk(system, line[0], step.residual, *line[1:]), (directions, is_jump, bends))
    has_risen = dict(zip(lines, walks.has_risen, strict=True))

    moves = walks.move
    negligible = _FAR * problem.accuracy * system.sizes + problem.accuracy * (system.start + system.value_scale)
    found_lower = jnp.any(abs(moves) > negligible + problem.accuracy**0.5 * (walks.best * ~is_jump)[:, None])
    # A lower value is no matter of the last digits if the Newton step is still long.
    found_lower |= jnp.any(walks.change < 0) & jnp.any(abs(step.move) > problem.accuracy * system.extent)
    residual = abs(system.face.tangent(step.residual))
    is_smooth = jnp.all(residual <= _KINK * model.change + problem.eps * largest(model.change))
    # On a kink of the gradient, as at the edge of a squared hinge, the model holds or the value rises on one side.
    rises_on_one_side = is_smooth & (has_risen["newton"] != has_risen["-newton"])
    is_on_kink = (~model.fails | rises_on_one_side) & (abs(step.move) <= problem.accuracy * system.sizes)
    model_holds = model.holds[0] & model.holds[1]
    rises = is_smooth & has_risen["newton"] & has_risen["-newton"]
    is_explained = jnp.all(model_holds | is_on_kink | (system.is_short(step.move) & rises))
    is_saddle, off_saddle = _saddle(system, lines["least curved"], lines.get("least curved off bounds"))
    # A straight line leaves a valley that bends, so the walk along it has not seen whether its floor is level.
    is_bent = _may_be_singular(system, lines["least curved"]) & has_risen["least curved"]
    has_run_off = is_bent & system.is_stored & _may_hide_a_slope(system)
    null = system.face.tangent(step.residual) if system.is_stored else lines["least curved"]
    is_sloped = when(is_bent & is_settled, lambda _: valley_falls(system, null), jnp.bool_(False))
    # Higher values on both sides show what a curvature near the level of rounding cannot.
    is_isolated = has_risen["least curved"] & has_risen["-least curved"] & ~system.factor.is_singular & system.is_stored
    is_consistent |= is_isolated

    # A loss that cannot be negative never has a ray, however slight its curvature.
    is_low = system.point.value + walks.change < jnp.minimum(problem.scales.value, 0)
    is_ray = jnp.array([name.startswith("flat") for name in lines]) & walks.is_linear & is_low
    is_feasible = jnp.all(system.is_x | (abs(step.residual) <= problem.accuracy * system.terms))

    holds = is_settled & is_consistent & is_explained & ~(is_saddle | found_lower | has_run_off | is_sloped)
    uncurved = system.face.tangent(system.is_x * (~system.is_curved | (model.fails & rises_on_one_side)) * system.u)
    flat = jnp.where(jnp.any(uncurved != 0), uncurved, lines["flat part"])
    terms = abs(system.point.value) + FLAT * problem.eps * inner(abs(system.u), system.terms)
    is_false_plateau, probes = _is_on_false_plateau(system, flat, system.change_in_value, terms, holds)

    lowest = jnp.argmin(walks.change)
    return Verdict(
        holds=holds & ~is_false_plateau,
        doubt=first_doubt(
            (is_saddle & is_settled, Doubt.SADDLE),
            (~is_consistent, Doubt.ILL_CONDITIONED),
            (has_run_off | is_false_plateau | (jnp.any(lines["newton"] != 0) & ~has_risen["newton"]), Doubt.FADING),
            (~is_smooth, Doubt.NOT_SMOOTH),
            (is_sloped, Doubt.ILL_CONDITIONED),
        ),
        escape=jnp.where(walks.change[lowest] < 0, moves[lowest], (is_settled & is_saddle) * off_saddle),
        evaluations=jnp.sum(walks.evaluations, dtype=jnp.int32) + probes,
        is_unbounded=jnp.any(is_ray) & is_feasible & ~is_consistent,
    )


def _lines(
    system: StationarySystem, step: Step, model: LinearityTest, is_settled: Array, is_consistent: Array
) -> dict[str, Array]:
    """The directions to search, by name."""
    is_x, pattern = system.is_x, sign_pattern(step.move)
    arbitrary = pattern * or_one(system.extent)
    # Of the variables for which the model fails, take those that are furthest off. The others would hide a plateau.
    fails = ~(model.holds[0] & model.holds[1])
    errors = fails * divide(abs(step.move), system.sizes)
    is_unexplained = (fails & (_FAR * errors >= largest(errors))) | ~is_settled
    lines = {
        "newton": is_x * is_unexplained * jnp.where(step.move == 0, pattern * model.radii, step.move),
        "least curved": system.least_curved(arbitrary),
    }
    if can_follow_valley(system):
        lines["valley"] = lines["least curved"]
    if system.objective.term is not None:  # which may hold a variable with a zero multiplier
        lines["off the face"] = is_x * abs(system.face.normal(pattern) * arbitrary)
    if not system.has_rows and system.objective.bounds(pattern) is not None:
        lines["least curved off bounds"] = system.least_curved_off_bounds(arbitrary)
    lines |= {f"-{name}": -line for name, line in lines.items()}
    lines["flat slope"] = ~is_consistent * is_x * system.face.tangent(-system.remainder(step))
    lines["flat part"] = is_x * system.null_part
    return lines if system.has_rows else lines | {f"jump {i}": jump for i, jump in enumerate(_jumps(system))}


def _may_be_singular(system: StationarySystem, least_curved: Array) -> Array:
    """With no factor, go by the Rayleigh quotient of the least curved direction, which has half its digits."""
    if system.is_stored:
        return system.factor.is_singular
    curvature, terms = _curvature(system, divide(least_curved, largest(least_curved)))
    return curvature <= system.face.eps**0.5 * terms


def _curvature(system: StationarySystem, v: Array) -> list[Array]:
    """``vᵀHv`` on the active set, and the size ``|v|ᵀ|H||v|`` of its terms."""
    return reductions([v * system.face.reduced(v), abs(v) * system.matrix.magnitudes(v)], [])


def _may_hide_a_slope(system: StationarySystem) -> Array:
    """Whether rounding in the gradient could hide the whole value, or a real gain where a variable has run far.

    A flat valley that curves is then more likely to fall than to be a set of minima.
    """
    problem, value = system.problem, abs(system.point.value)
    squares, growth = reductions([system.is_x * system.u**2], [divide(abs(system.u), system.start)])
    is_exact_fit = value <= (FLAT * problem.eps) ** 2 * squares
    is_hidden = (problem.eps * squares > jnp.where(growth > _FAR**2, problem.accuracy, 1) * value) & ~is_exact_fit
    return is_hidden | (problem.accuracy * growth > 1)


def _jumps(system: StationarySystem) -> list[Array]:
    """Moves that send saturated variables to zero, where they may have a slope again, and perturb the others."""
    visible = FLAT * jnp.sqrt(system.problem.eps * abs(system.point.value))
    has_effect = (visible == 0) | ((system.value_scale > 0) & (visible <= system.sizes + system.start))
    saturated = jnp.where(has_effect, system.null_part, system.u)
    sideways = has_effect * jnp.any(saturated != 0) * visible * sign_pattern(saturated)
    return [-_JUMP * system.null_part, sideways - saturated, -sideways - saturated]


def _saddle(system: StationarySystem, direction: Array, off_bounds: Array | None) -> tuple[Array, Array]:
    """Whether there is negative curvature beyond rounding, and a move along it.

    Bounds with zero multipliers may stand against the least curved direction. The one that keeps to them then decides.
    """
    fraction, direction = system.face.eps**0.5, divide(direction, largest(direction))
    has_too_many = system.factor.negatives(fraction) > system.active_rows
    if off_bounds is not None:
        lower, upper = system.objective.box(direction)
        is_blocked = largest(((system.point.x <= lower) | (system.point.x >= upper)) * direction) > fraction
        direction = jnp.where(is_blocked, divide(off_bounds, largest(off_bounds)), direction)
        has_too_many &= ~is_blocked
    curvature, terms = _curvature(system, direction)
    extent, squares = reductions([abs(direction) * system.extent, direction**2], [])
    return has_too_many | (curvature < -fraction * terms), _SADDLE_MOVE * or_one(divide(extent, squares)) * direction
