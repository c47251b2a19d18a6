"""The second stage: tests for a solution that is singular or not isolated, or that the first stage cannot decide."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import AnyPoint
from .._core.result import Doubt, first_doubt
from .._data.arrays import divide, inner, largest, or_one, reductions
from .._jax.control import when
from .._linalg.spectrum import EPS_MARGIN
from .descent import Line, is_indefinite
from .faces import FaceSearch, search_faces
from .flat import flat_line, has_negligible_curvature
from .lines import Searches, lines_to_search, negligible_move
from .neighbours import is_zero_by_underflow, sample_around
from .plateau import is_false_minimum, is_false_root
from .regular import FirstStage
from .stationary import StationarySystem
from .system import MUCH_LARGER, NewtonSystem, Step
from .valley import can_follow_valley
from .valley_slope import VALLEY_EVALUATIONS, valley_may_fall

_SADDLE_MOVE = 0.1  # the move along negative curvature if no lower value was found, as a fraction of the total scale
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


def check_root(
    system: NewtonSystem, stage: FirstStage, is_consistent: Array, candidate: AnyPoint, stalled: Array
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
    lines = lines_to_search(system, stage, is_consistent, least_curved, is_uncurved, is_undecided)
    # Near a singular point the curvature is small, and it shows by failing the linearity test.
    is_flat = is_uncurved | (system.is_stored & stage.has_converged & ~stage.linearity.holds_on_both_sides)
    if system.has_active_set:
        faces = search_faces(system, step.residual, is_flat, is_undecided & stage.has_converged)
        searches = Searches.run(system, lines, step.residual).including(system, Line(faces.best.best_move), faces.best)
        evaluations: Any = 0
    else:
        faces = None
        flat, evaluations = flat_line(system, is_flat)
        searches = Searches.run(system, lines | {"flat": flat, "-flat": flat._replace(sign=-1)}, step.residual)

    is_smooth = _is_smooth(system, stage)
    rises_on_one_side = is_smooth & (searches.rises["newton"] != searches.rises["-newton"])
    rises_on_both_sides = is_smooth & searches.rises["newton"] & searches.rises["-newton"]
    is_accurate = _is_accurate(system, stage, rises_on_one_side, rises_on_both_sides)
    is_consistent |= _is_isolated(system, searches)
    is_saddle, saddle_escape = _negative_curvature(system, least_curved, faces)

    # A straight line leaves a curved valley, so a rise along it does not show that the floor is stationary.
    # The valley has walls if the value rises either way along the least curved direction.
    has_walls = searches.rises["least curved"] | searches.rises["-least curved"]
    # It may be curved if the value rises forwards on that line, or on "jump 0", which removes most of the null part.
    is_bent = searches.rises["least curved"] | searches.rises.get("jump 0", False)
    may_hide_descent = is_bent & system.may_have_null_space & _rounding_may_hide_descent(system)
    # `_rounding_may_hide_descent` exempts an exact fit, so `valley_may_fall` judges that by samples on the floor.
    # It does so even if no rise was seen, since rounding can hide the bend of such a valley.
    # Rounding leaves the point on a wall, where the Hessian need not be singular. So with a factorisation,
    # negligible curvature or a failed linearity test counts too.
    may_hide_slope = (is_degenerate if system.is_stored else system.may_have_null_space) & system.is_exact_fit
    has_valley = is_degenerate if system.is_stored else may_be_singular
    tests_floor = ((has_walls & has_valley) | may_hide_slope) & stage.has_converged
    floor_may_fall = when(
        tests_floor, lambda _: valley_may_fall(system, step, least_curved, may_hide_slope), jnp.bool_(False)
    )

    may_descend = is_saddle | _found_lower_value(system, searches, step) | may_hide_descent | floor_may_fall
    is_minimum = stage.has_converged & is_consistent & is_accurate & ~may_descend
    may_be_on_edge = stage.linearity.fails_on_both_sides & rises_on_one_side
    if not system.is_stored:  # With negligible curvature, a whole variable can be within the tolerance of the others.
        may_be_on_edge |= is_uncurved & system.is_short(system.u)
    tests_valley = is_bent
    if not system.is_stored and can_follow_valley(system):
        # Following the floor costs thousands of Hessian products, so do it only if it rose on exactly one side.
        tests_valley = searches.rises["valley"] != searches.rises["-valley"]
    is_false_plateau, probes = is_false_minimum(system, may_be_on_edge, tests_valley, is_minimum)

    never_rises = jnp.any(lines["newton"].vector != 0) & ~searches.rises["newton"]
    evaluations += searches.evaluations + probes
    return Verdict(
        is_certified=is_minimum & ~is_false_plateau,
        doubt=first_doubt(
            (is_saddle & stage.has_converged, Doubt.SADDLE),
            (~is_consistent, Doubt.ILL_CONDITIONED),
            (may_hide_descent | is_false_plateau | never_rises, Doubt.NOT_ATTAINED),
            (~is_smooth, Doubt.NOT_SMOOTH),
            (floor_may_fall, Doubt.ILL_CONDITIONED),
        ),
        escape=jnp.where(
            searches.best_change < 0, searches.escape(system), (stage.has_converged & is_saddle) * saddle_escape
        ),
        evaluations=evaluations + tests_floor * VALLEY_EVALUATIONS,
        is_unbounded=_found_ray(system, searches, step) & ~is_consistent,
    )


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


def _is_isolated(system: StationarySystem, searches: Searches) -> Array:
    """Whether the value rises both ways along the least curved direction, which confirms a tiny positive curvature."""
    rises = searches.rises["least curved"] & searches.rises["-least curved"]
    return rises & ~system.factor.is_singular & system.is_stored


def _found_lower_value(system: StationarySystem, searches: Searches, step: Step) -> Array:
    """Whether a search found a fall that the point's accuracy cannot explain, or any if the Newton step is long."""
    negligible = negligible_move(system)
    negligible_fall = inner(negligible, abs(step.residual) + system.matrix.magnitudes(negligible))
    has_long_step = jnp.any(abs(step.move) > system.problem.accuracy * system.total_scale)
    return searches.is_distant | (searches.best_change < -jnp.where(has_long_step, 0, negligible_fall))


def _found_ray(system: StationarySystem, searches: Searches, step: Step) -> Array:
    """Whether the point is feasible, and the value falls linearly along a null direction to below ``min(f(x0), 0)``."""
    problem = system.problem
    # Zero is in the bound since a nonnegative loss never has a ray, however slight its curvature.
    is_low = system.point.value + searches.ray_change < jnp.minimum(problem.scales.value, 0)
    is_feasible = jnp.all(system.is_primal | (abs(step.residual) <= problem.accuracy * system.residual_scale))
    return (searches.ray_change < 0) & is_low & is_feasible


def _rounding_may_hide_descent(system: StationarySystem) -> Array:
    """Whether a slope as small as the gradient's rounding error could remove the whole value over a distance ``|u|``.

    If the point is far larger than a nonzero start, a curved valley is more likely to fall than to be a set of minima.
    So once ``‖u‖∞`` has grown 256-fold, it is enough that the slope could remove the fraction ``δ`` of the value.
    The result is also true, whatever the slope, if any one variable has grown by more than the factor ``1/δ``.
    """
    problem = system.problem
    u = abs(system.u)
    size, start_size, growth = reductions(
        [], [system.is_primal * u, system.is_primal * system.start_scale, divide(u, system.start_scale)]
    )
    fraction = jnp.where(divide(size, start_size) > MUCH_LARGER**2, problem.accuracy, 1)
    is_hidden = EPS_MARGIN * problem.eps * system.value_magnitude > fraction * abs(system.point.value)
    return (is_hidden & ~system.is_exact_fit) | (problem.accuracy * growth > 1)


def _negative_curvature(system: StationarySystem, v: Array, faces: FaceSearch | None) -> tuple[Array, Array]:
    """Return whether the reduced Hessian may have negative curvature in the critical cone, and a move along that."""
    is_saddle = is_indefinite(system, v)
    if faces is not None:
        is_found = jnp.any(faces.negative_direction != 0)
        is_saddle = is_found | (is_saddle & ~faces.is_exhaustive)
        v = jnp.where(is_found, faces.negative_direction, v)
    projection, squared_norm = reductions([abs(v) * system.total_scale, v**2], [])
    return is_saddle, _SADDLE_MOVE * or_one(divide(projection, squared_norm)) * v
