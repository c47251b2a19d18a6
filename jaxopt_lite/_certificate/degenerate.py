"""The second stage: tests for a solution that is singular or not isolated, or that the first stage cannot decide."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._core.result import Doubt, first_doubt
from .._data.arrays import divide, inner, largest, or_one, reductions, sign_pattern
from .._jax.control import when
from .._linalg.factor import MAX_ERROR
from .._linalg.spectrum import EPS_MARGIN
from .descent import ExpandingSearch, Line, expanding_search, is_indefinite
from .faces import FaceSearch, search_faces
from .flat import flat_line, has_negligible_curvature
from .neighbours import is_zero_by_underflow, sample_around
from .plateau import is_false_minimum, is_false_root
from .regular import FirstStage
from .system import NewtonSystem, StationarySystem, Step
from .valley import VALLEY_EVALUATIONS, can_follow_valley, valley_falls

_MARGIN = 16  # the factor by which one quantity must exceed another to count as much larger
_SADDLE_MOVE = 0.1  # the move along negative curvature if no lower value was found, as a fraction of the total scale
_JUMP_FRACTION = 0.9  # of the null part, which a jump removes
_KINK_FRACTION = 0.01  # a residual above this fraction of its change nearby indicates a kink


class Verdict(NamedTuple):
    is_certified: Array
    doubt: Array  # a `Doubt`
    escape: Array  # a scaled move to a lower point, or zero
    evaluations: Array
    is_unbounded: Array

    @staticmethod
    def of(is_certified: Array, like: Array, doubt: Any = Doubt.NONE.value, evaluations: Any = 0) -> "Verdict":
        return Verdict(is_certified, jnp.int32(doubt), jnp.zeros_like(like), jnp.int32(evaluations), jnp.bool_(False))


def _net_scale(system: NewtonSystem) -> Array:
    """``|F′u| + |F′|·|u₀| + |F|``, each equation's scale after cancellation. ``x`` and ``y`` each give a ``|F′u|``."""
    u = system.u
    is_primal = system.is_primal
    scale = (
        abs(system.matrix.times(is_primal * u))
        + system.matrix.magnitudes(system.start_scale)
        + abs(system.row_scale * system.point.gradient)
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
    is_homogeneous = net_scale <= _MARGIN * problem.eps * gross_scale
    is_small = is_homogeneous | (remainder_norm + problem.eps * gross_scale <= problem.accuracy * net_scale)
    return step.is_solved | (is_small & system.has_small_backward_error(remainder, system.residual_scale, step.move))


def has_cancellation(system: NewtonSystem, remainder: Array) -> Array:
    """Whether the null part of ``u`` is so large that rounding in ``F′u`` could hide a slope or an inconsistency."""
    problem = system.problem
    net_scale = _net_scale(system)
    rounding = system.is_binding * problem.eps * system.residual_scale
    null_part = system.null_part
    is_mostly_null = abs(null_part) > _MARGIN * (abs(system.u - null_part) + system.start_scale)
    has_drifted = jnp.any(is_mostly_null & (_MARGIN * abs(null_part) > system.u_scale))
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


def check_root(
    system: NewtonSystem, stage: FirstStage, is_consistent: Array, candidate: Point, stalled: Array
) -> Verdict:
    """Certify a root of a well-posed system whose residual follows the linear model, or grows on all sides.

    A single equation needs only that growth.
    """
    problem = system.problem
    point = system.point
    x_scale = jnp.where(stage.has_converged, system.u_scale * system.column_scale, abs(point.x))
    nearby = sample_around(problem, point, x_scale, stalled)
    is_well_posed = is_consistent & system.factor.has_clear_rank(problem.eps)
    follows_model = system.is_stored & stage.linearity.holds_everywhere
    is_scalar_root = nearby.is_root & (point.x.size == 1)
    is_root = is_scalar_root | (stage.has_converged & is_well_posed & (follows_model | nearby.is_root))
    if system.is_stored:
        is_false_plateau, probes = is_false_root(system, is_root)
    else:
        is_false_plateau = is_zero_by_underflow(problem, candidate, nearby) & jnp.any(point.x != 0)
        probes = jnp.int32(0)
    doubt = first_doubt(
        (is_false_plateau, Doubt.NOT_ATTAINED),
        (stage.has_converged & ~is_well_posed, Doubt.ILL_CONDITIONED),
        (stage.has_converged, Doubt.NOT_SMOOTH),
    )
    return Verdict.of(is_root & ~is_false_plateau, point.x, doubt, nearby.probes + probes)


def check_minimum(system: StationarySystem, stage: FirstStage, is_consistent: Array) -> Verdict:
    """Certify a stationary point with no negative curvature, and no lower value along the directions of zero curvature.

    Where the quadratic model fails, as it does for ``x⁴``, the gradient and the value must grow on both sides.
    """
    step = stage.step
    least_curved = system.least_curved_direction
    may_be_singular = system.may_be_singular
    is_uncurved = has_negligible_curvature(system, stage.linearity)
    is_degenerate = may_be_singular | ~stage.linearity.holds_everywhere | jnp.any(is_uncurved)
    is_undecided = is_degenerate | (system.factor.negatives() > system.active_count)  # by the quadratic model
    lines = _lines(system, stage, is_consistent, least_curved, is_uncurved, is_undecided)
    # Near a singular point the curvature is small, and it shows by failing the linearity test.
    is_flat = is_uncurved | (system.is_stored & stage.has_converged & ~stage.linearity.holds_on_both_sides)
    if system.has_active_set:
        faces = search_faces(system, step.residual, is_flat, is_undecided & stage.has_converged)
        searches = _Searches.run(system, lines, step.residual).including("faces", faces.best)
        evaluations: Any = 0
    else:
        faces = None
        flat, evaluations = flat_line(system, is_flat)
        searches = _Searches.run(system, lines | {"flat": flat, "-flat": flat._replace(sign=-1)}, step.residual)

    is_smooth = _is_smooth(system, stage)
    rises_on_one_side = is_smooth & (searches.rises["newton"] != searches.rises["-newton"])
    rises_on_both_sides = is_smooth & searches.rises["newton"] & searches.rises["-newton"]
    is_accurate = _is_accurate(system, stage, rises_on_one_side, rises_on_both_sides)
    is_consistent |= _is_isolated(system, searches)
    is_saddle, saddle_escape = _negative_curvature(system, least_curved, faces)

    # A straight line leaves a curved valley, so a rise along it does not show that the floor is stationary.
    has_walls = searches.rises["least curved"] | searches.rises["-least curved"]
    is_bent = searches.rises["least curved"] | searches.rises.get("jump 0", False)  # which shrinks the null part
    may_hide_descent = is_bent & system.factor.is_singular & _rounding_may_hide_descent(system)
    has_valley = is_degenerate if system.is_stored and can_follow_valley(system) else may_be_singular
    tests_floor = has_walls & has_valley & stage.has_converged
    floor_falls = when(tests_floor, lambda _: valley_falls(system, step.residual, least_curved), jnp.bool_(False))

    may_descend = is_saddle | _found_lower_value(system, searches, step) | may_hide_descent | floor_falls
    is_minimum = stage.has_converged & is_consistent & is_accurate & ~may_descend
    may_be_on_edge = stage.linearity.fails_on_both_sides & rises_on_one_side
    if not system.is_stored:  # With negligible curvature, a whole variable can be within the tolerance of the others.
        may_be_on_edge |= is_uncurved & system.is_short(system.u)
    is_false_plateau, probes = is_false_minimum(system, may_be_on_edge, is_bent | (not system.is_stored), is_minimum)

    never_rises = jnp.any(searches.direction("newton") != 0) & ~searches.rises["newton"]
    evaluations += jnp.sum(searches.ends.evaluations, dtype=jnp.int32) + probes
    return Verdict(
        is_certified=is_minimum & ~is_false_plateau,
        doubt=first_doubt(
            (is_saddle & stage.has_converged, Doubt.SADDLE),
            (~is_consistent, Doubt.ILL_CONDITIONED),
            (may_hide_descent | is_false_plateau | never_rises, Doubt.NOT_ATTAINED),
            (~is_smooth, Doubt.NOT_SMOOTH),
            (floor_falls, Doubt.ILL_CONDITIONED),
        ),
        escape=searches.best_move(default=(stage.has_converged & is_saddle) * saddle_escape),
        evaluations=evaluations + tests_floor * VALLEY_EVALUATIONS,
        is_unbounded=_found_ray(system, searches, step) & ~is_consistent,
    )


class _Searches(NamedTuple):
    """An `expanding_search` along each of several named lines."""

    lines: dict[str, Line]
    ends: ExpandingSearch  # stacked, in the order of the lines
    rises: dict[str, Array]  # whether the value rose beyond its noise

    @staticmethod
    def run(system: StationarySystem, lines: dict[str, Line], gradient: Array) -> "_Searches":
        ends = lax.map(lambda line: expanding_search(system, gradient, line), Line.stack(lines.values()))
        return _Searches(lines, ends, dict(zip(lines, ends.has_risen, strict=True)))

    def including(self, name: str, end: ExpandingSearch) -> "_Searches":
        """Add a search that has already run."""
        ends = jax.tree.map(lambda stack, last: jnp.concatenate([stack, last[None]]), self.ends, end)
        return self._replace(lines=self.lines | {name: Line(end.best_move)}, ends=ends)

    def direction(self, name: str) -> Array:
        return self.lines[name].vector

    def best_move(self, default: Array) -> Array:
        """The move to the lowest point found, or the default if no search lowered the value."""
        best = jnp.argmin(self.ends.best_change)
        return jnp.where(self.ends.best_change[best] < 0, self.ends.best_move[best], default)


def _lines(
    system: StationarySystem,
    stage: FirstStage,
    is_consistent: Array,
    least_curved: Array,
    is_uncurved: Array,
    may_have_valley: Array,
) -> dict[str, Line]:
    """The lines along which the quadratic model cannot rule out a lower value."""
    is_primal = system.is_primal
    signs = sign_pattern(stage.step.move)
    generic = signs * or_one(system.total_scale)
    newton = _step_where_model_fails(system, stage, signs)
    uncurved = system.face.tangent(is_uncurved * generic)
    lines = {
        "newton": Line(newton),
        "least curved": Line(least_curved),
        "uncurved": Line(uncurved, follows_valley=can_follow_valley(system), is_uncurved=True),
    }
    if can_follow_valley(system):
        lines["no curvature"] = lines["uncurved"]._replace(vector=~system.has_curvature * uncurved)
        lines["valley"] = Line(may_have_valley * least_curved, follows_valley=True)
        lines["newton valley"] = Line(may_have_valley * newton, follows_valley=True)
    if not system.objective.is_entrywise:  # so that a curved boundary may be active with a zero multiplier
        lines["normal to the face"] = Line(is_primal * abs(system.face.normal(signs) * generic))
    lines |= {f"-{name}": forward._replace(sign=-1) for name, forward in lines.items()}

    downhill = is_primal * system.face.tangent(-system.remainder(stage.step))
    lines["null descent"] = Line(~is_consistent * downhill, may_be_ray=True)
    lines["null part"] = Line(is_primal * system.null_part, may_be_ray=True)
    if not system.is_stored and not system.has_constraints:
        # The Newton step leaves out the slope along the directions that have almost no curvature.
        lines["flat descent"] = Line(may_have_valley * downhill, follows_valley=True)
        lines["outward"] = Line(may_have_valley * system.u)  # along which the loss of separable data falls
    if not system.has_constraints:
        lines |= {f"jump {i}": Line(jump, is_jump=True) for i, jump in enumerate(_jumps(system))}
    return lines


def _step_where_model_fails(system: StationarySystem, stage: FirstStage, signs: Array) -> Array:
    """The Newton step in the variables for which the model fails, or in all of them if the steps have not converged.

    Only those with about the largest relative step are kept. A rise due to the others would hide a plateau.
    """
    move = stage.step.move
    fails = ~stage.linearity.holds_on_both_sides
    errors = fails * divide(abs(move), system.u_scale)
    is_kept = (fails & (_MARGIN * errors >= largest(errors))) | ~stage.has_converged
    return system.is_primal * is_kept * jnp.where(move == 0, signs * stage.linearity.radii, move)


def _jumps(system: StationarySystem) -> list[Array]:
    """Moves that send saturated variables to zero, where they may have a slope again, and perturb the others."""
    # At unit curvature, a shorter move changes the value by less than its rounding error.
    least_visible = EPS_MARGIN * jnp.sqrt(system.problem.eps * abs(system.point.value))
    is_visible = least_visible <= system.u_scale + system.start_scale
    affects_value = (least_visible == 0) | ((system.value_scale > 0) & is_visible)
    saturated = jnp.where(affects_value, system.null_part, system.u)
    perturbation = affects_value * jnp.any(saturated != 0) * least_visible * sign_pattern(saturated)
    return [-_JUMP_FRACTION * system.null_part, perturbation - saturated, -perturbation - saturated]


def _is_smooth(system: StationarySystem, stage: FirstStage) -> Array:
    """Whether ``|F(w)| <= |F(w ± d) − F(w)|/100`` for the ``d`` of the linearity test. At a kink the two are alike."""
    change = stage.linearity.change
    residual = abs(system.face.tangent(stage.step.residual))
    return jnp.all(residual <= _KINK_FRACTION * change + system.problem.eps * largest(change))


def _is_accurate(
    system: StationarySystem, stage: FirstStage, rises_on_one_side: Array, rises_on_both_sides: Array
) -> Array:
    """Whether each variable follows the linear model, is on a kink of the gradient, or is at a higher-order minimum."""
    move = stage.step.move
    # On a kink of the gradient, as at the edge of a squared hinge, the model holds or the value rises on one side.
    is_one_sided = ~stage.linearity.fails_on_both_sides | rises_on_one_side
    is_on_kink = is_one_sided & (abs(move) <= system.problem.accuracy * system.u_scale)
    is_higher_order = system.is_short(move) & rises_on_both_sides
    return jnp.all(stage.linearity.holds_on_both_sides | is_on_kink | is_higher_order)


def _is_isolated(system: StationarySystem, searches: _Searches) -> Array:
    """Whether the value rises both ways along the least curved direction, which confirms a tiny positive curvature."""
    rises = searches.rises["least curved"] & searches.rises["-least curved"]
    return rises & ~system.factor.is_singular & system.is_stored


def _found_lower_value(system: StationarySystem, searches: _Searches, step: Step) -> Array:
    """Whether a search lowered the value by a move beyond the accuracy, or by any move if the Newton step is long."""
    accuracy = system.problem.accuracy
    ends = searches.ends
    negligible = accuracy * (_MARGIN * system.search_scale + system.start_scale)
    is_jump = jnp.array([line.is_jump for line in searches.lines.values()])
    direction_error = accuracy**0.5 * ~is_jump[:, None] * jnp.max(abs(ends.best_move), axis=1, keepdims=True)
    is_distant = jnp.any(abs(ends.best_move) > negligible + direction_error)
    # That error can hide the whole move of a variable with almost no curvature, but not the fall that it brings.
    negligible_fall = inner(negligible, abs(step.residual) + system.matrix.magnitudes(negligible))
    is_distant |= jnp.min(ends.best_change) < -negligible_fall
    return is_distant | (jnp.any(ends.best_change < 0) & jnp.any(abs(step.move) > accuracy * system.total_scale))


def _found_ray(system: StationarySystem, searches: _Searches, step: Step) -> Array:
    """Whether the point is feasible, and the value falls linearly along a null direction to below ``min(f(x0), 0)``."""
    problem = system.problem
    may_be_ray = jnp.array([line.may_be_ray for line in searches.lines.values()])
    # Zero is in the bound since a nonnegative loss never has a ray, however slight its curvature.
    is_low = system.point.value + searches.ends.best_change < jnp.minimum(problem.scales.value, 0)
    is_feasible = jnp.all(system.is_primal | (abs(step.residual) <= problem.accuracy * system.residual_scale))
    return jnp.any(may_be_ray & searches.ends.falls_linearly & is_low) & is_feasible


def _rounding_may_hide_descent(system: StationarySystem) -> Array:
    """Whether ``eps·‖u‖²``, the decrease that rounding in the gradient could hide, exceeds the value.

    If a variable has grown 256-fold since the start, ``δ`` times the value is enough, and growth beyond ``1/δ`` is
    enough by itself. A curved valley is then more likely to fall than to be a set of minima.
    """
    problem = system.problem
    value = system.point.value
    squared_norm, growth = reductions([system.is_primal * system.u**2], [divide(abs(system.u), system.start_scale)])
    is_exact_fit = (value >= 0) & (value <= (EPS_MARGIN * problem.eps) ** 2 * squared_norm)
    significant_decrease = jnp.where(growth > _MARGIN**2, problem.accuracy, 1) * abs(value)
    is_hidden = (problem.eps * squared_norm > significant_decrease) & ~is_exact_fit
    return is_hidden | (problem.accuracy * growth > 1)


def _negative_curvature(system: StationarySystem, v: Array, faces: FaceSearch | None) -> tuple[Array, Array]:
    """Return whether the reduced Hessian may have negative curvature in the critical cone, and a move along that."""
    is_saddle = is_indefinite(system, v)
    if faces is not None:
        is_found = jnp.any(faces.negative_direction != 0)
        is_saddle = is_found | (is_saddle & ~faces.is_exhaustive)
        v = jnp.where(is_found, faces.negative_direction, v)
    projection, squared_norm = reductions([abs(v) * system.total_scale, v**2], [])
    return is_saddle, _SADDLE_MOVE * or_one(divide(projection, squared_norm)) * v
