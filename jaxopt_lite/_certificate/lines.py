"""The lines on which the second stage looks for a lower value, and what it finds on them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, largest, or_one, sign_pattern
from .._linalg.spectrum import EPS_MARGIN
from .descent import ExpandingSearch, Line, expanding_search
from .regular import FirstStage
from .stationary import StationarySystem
from .system import MUCH_LARGER
from .valley import can_follow_valley

_JUMP_FRACTION = 0.9  # of the null part, which a jump removes


class Searches(NamedTuple):
    """The outcome of an `expanding_search` along each of several named lines."""

    rises: dict[str, Array]  # whether the value rose beyond its noise
    ray_change: Array  # the lowest change in value on a line that may be a ray, and along which it fell linearly
    best_change: Array  # the lowest change in value, or 0 if no decrease exceeded the noise
    best_move: Array
    local_change: Array  # the same two, among the moves that are beyond the accuracy of the point but not `_is_far`
    local_move: Array
    is_distant: Array  # whether any move to a lower value was beyond the accuracy of the point
    evaluations: Array

    @staticmethod
    def run(system: StationarySystem, lines: dict[str, Line], gradient: Array) -> "Searches":
        def search(state: Searches, line: Line) -> tuple[Searches, Array]:
            end = expanding_search(system, gradient, line)
            return state.including(system, line, end), end.has_risen

        zero = jnp.zeros_like(system.point.value)
        no_move = jnp.zeros_like(gradient)
        start = Searches({}, zero, zero, no_move, zero, no_move, jnp.bool_(False), jnp.int32(0))
        end, rises = lax.scan(search, start, Line.stack(lines.values()))
        return end._replace(rises=dict(zip(lines, rises, strict=True)))

    def including(self, system: StationarySystem, line: Line, end: ExpandingSearch) -> "Searches":
        """Add the outcome of one more search."""
        direction_error = jnp.where(line.is_jump, 0, system.problem.accuracy**0.5 * largest(end.best_move))
        is_distant = jnp.any(abs(end.best_move) > negligible_move(system) + direction_error)
        is_ray = line.may_be_ray & end.falls_linearly
        is_best_local = is_distant & ~_is_far(system, end.best_move) & (end.best_change < self.local_change)
        return self._replace(
            ray_change=jnp.minimum(self.ray_change, jnp.where(is_ray, end.best_change, 0)),
            best_change=jnp.minimum(self.best_change, end.best_change),
            best_move=jnp.where(end.best_change < self.best_change, end.best_move, self.best_move),
            local_change=jnp.where(is_best_local, end.best_change, self.local_change),
            local_move=jnp.where(is_best_local, end.best_move, self.local_move),
            is_distant=self.is_distant | is_distant,
            evaluations=self.evaluations + end.evaluations,
        )

    def escape(self, system: StationarySystem) -> Array:
        """The best move, unless that goes far and a local one descends too. A far move may end on an asymptote."""
        return jnp.where(_is_far(system, self.best_move) & (self.local_change < 0), self.local_move, self.best_move)


def _is_far(system: StationarySystem, move: Array) -> Array:
    return jnp.any(abs(move) > MUCH_LARGER * system.largest_size)


def negligible_move(system: StationarySystem) -> Array:
    """The longest move that stays within the accuracy of the point."""
    return system.problem.accuracy * (MUCH_LARGER * system.search_scale + system.start_scale)


def lines_to_search(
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
        lines["valley"] = Line(may_have_valley * _without_noise(system, least_curved), follows_valley=True)
        lines["newton valley"] = Line(may_have_valley * newton, follows_valley=True)
    if not system.objective.is_entrywise:  # so that a curved boundary may be active with a zero multiplier
        lines["normal to the face"] = Line(is_primal * abs(system.face.normal(signs) * generic))
    lines |= {f"-{name}": forward._replace(sign=-1) for name, forward in lines.items()}

    downhill = is_primal * system.face.tangent(-system.remainder(stage.step))
    may_have_slope = ~is_consistent
    if not system.objective.is_entrywise:
        # Variables that a term ties share one scale, so compare the flattest one's slope with its own rounding error.
        may_have_slope |= jnp.any(abs(downhill) > system.problem.eps * system.residual_scale)
    lines["null descent"] = Line(may_have_slope * downhill, may_be_ray=True)
    lines["null part"] = Line(is_primal * system.null_part, may_be_ray=True)
    if not system.is_stored and not system.has_constraints:
        lines["outward"] = Line(may_have_valley * system.u)  # along which the loss of separable data falls
    if not system.has_constraints:
        # The Newton step leaves out the slope along the directions that have almost no curvature.
        lines["flat descent"] = Line(may_have_valley * _without_noise(system, downhill), follows_valley=True)
        lines |= {f"jump {i}": Line(jump, is_jump=True) for i, jump in enumerate(_jumps(system))}
    return lines


def _without_noise(system: StationarySystem, direction: Array) -> Array:
    """A Krylov method gives about half the digits of a direction, so drop the entries below that.

    Such an entry can be a long move for a variable of small scale, which the corrections would then be unable to undo.
    """
    if system.is_stored:
        return direction
    noise = MUCH_LARGER * system.face.eps**0.5 * largest(direction)
    return jnp.where(abs(direction) < noise, 0, direction)


def _step_where_model_fails(system: StationarySystem, stage: FirstStage, signs: Array) -> Array:
    """The Newton step in the variables for which the model fails, or in all of them if the steps have not converged.

    Only those with about the largest relative step are kept. A rise due to the others would hide a plateau.
    """
    move = stage.step.move
    fails = ~stage.linearity.holds_on_both_sides
    errors = fails * divide(abs(move), system.u_scale)
    is_kept = (fails & (MUCH_LARGER * errors >= largest(errors))) | ~stage.has_converged
    return system.is_primal * is_kept * jnp.where(move == 0, signs * stage.linearity.radii, move)


def _jumps(system: StationarySystem) -> list[Array]:
    """Three moves that are each tried once, with no search.

    The first removes most of the null part. `check_minimum` reads its outcome as "jump 0".
    The other two set the saturated part of the point to zero, where it may have a slope again.
    That part is the variables that no longer affect the value, and the null part of the others.
    These two moves also perturb the variables that do affect it, with opposite signs.
    """
    # At unit curvature, a shorter move changes the value by less than its rounding error.
    least_visible = EPS_MARGIN * jnp.sqrt(system.problem.eps * abs(system.point.value))
    is_visible = least_visible <= system.u_scale + system.start_scale
    affects_value = (least_visible == 0) | ((system.value_scale > 0) & is_visible)
    saturated = jnp.where(affects_value, system.null_part, system.u)
    perturbation = affects_value * jnp.any(saturated != 0) * least_visible * sign_pattern(saturated)
    return [-_JUMP_FRACTION * system.null_part, perturbation - saturated, -perturbation - saturated]
