"""The escape move: a search for a lower point along the directions that a quadratic model cannot judge."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._data.arrays import divide, finite_part, largest, or_one, sign_pattern
from ..minimization import Composite
from ..problem import Point
from .certificate import Certificate, accuracy, is_near_solution
from .newton_step import NewtonStep

# Lengths of moves, relative to the size of x. A move of eps^p changes a value that starts with x^k by eps^(kp), which
# must exceed its rounding error, eps. So p is just below 1/4 to show a quartic, and just below 1/3 to show a cubic.
VALLEY_LENGTH = 0.5
SADDLE_POWER = 0.2
SHORT_POWER = 0.32
PLATEAU_LENGTH = 0.9  # the most that the move changes any variable by, as a share of that variable
VISIBLE_MOVE = 8  # times the move of a variable whose curvature changes the value by a rounding
FAR_OUT = 1e3  # times the size of the start


class Escapes(NamedTuple):
    """Candidate moves, a row for each, or the changes in value that they cause. A line is tried both ways."""

    along_valley: Array  # far along the least curved direction, if the value is level along it
    off_saddle: Array  # a moderate way along that direction, which leaves a saddle or an inflection
    short: Array  # a short way along it, for a dip that the longer move would jump over
    off_inflection: Array  # a moderate way along the soft direction: scaling hides a lone variable's low curvature
    off_bounds: Array | None  # all variables with a zero gradient: on a bound, the Newton step treats them as fixed
    onto_kinks: Array | None  # the Newton step: a variable that it takes to a kink gains more than it promises
    over_plateau: Array  # far along a long Newton step; else towards zero along flat directions, to undo saturation
    across_plateau: Array  # the variables that have no effect go to zero, where the others may have a slope again


def escapes(problem: Composite, point: Point, newton: NewtonStep, stalled: Array) -> Escapes:
    def both_ways(move: Array) -> Array:
        return jnp.array([[1], [-1]], move.dtype) * move

    # A variable in small units goes no further than would cost as much as the largest move of any other.
    reach = largest(newton.sizes * problem.sizes(point)) / newton.sizes
    size = jnp.fmin(or_one(problem.typical_size(point)), jnp.where(reach > 0, reach, jnp.inf))
    least_curved, soft = (divide(v, largest(v / size)) for v in (newton.least_curved, newton.soft))
    newton_direction = divide(newton.move, largest(divide(newton.move, point.x)))
    is_near = is_near_solution(problem, point, newton)
    # A stall with a long Newton step still to go means that the value is level, to rounding, whatever its curvature.
    is_level = newton.is_flat | (stalled & ~is_near)
    is_unsettled = stalled | (largest(divide(newton.move, problem.sizes(point))) > accuracy(problem) ** 0.5)
    moderate = problem.eps**SADDLE_POWER
    visible = VISIBLE_MOVE * jnp.sqrt(problem.eps * abs(point.value)) / newton.sizes
    has_effect = visible <= jnp.where(problem.sizes(point) > 0, problem.sizes(point), size)
    idle_part = jnp.where(has_effect, newton.flat_part, point.x)
    sideways = jnp.where(has_effect & jnp.any(idle_part != 0), visible * sign_pattern(visible), 0)
    return Escapes(
        along_valley=both_ways(VALLEY_LENGTH * is_level * least_curved),
        off_saddle=both_ways(moderate * least_curved),
        short=both_ways(problem.eps**SHORT_POWER * least_curved),
        off_inflection=both_ways(moderate * soft),
        off_bounds=None if problem.term is None else both_ways(moderate * size * (point.gradient == 0)),
        onto_kinks=None if problem.term is None else (is_unsettled * newton.move)[None],
        over_plateau=PLATEAU_LENGTH * jnp.where(is_near, -newton.flat_part, newton_direction)[None],
        across_plateau=both_ways(sideways) - idle_part,
    )


class Escape(NamedTuple):
    move: Array  # the candidate with the lowest value
    refutes: Array  # whether the candidates show that the point is no minimum
    rise: Array  # the lesser rise in value a short way to either side along a flat direction, or 0

    @staticmethod
    def of(
        problem: Composite, point: Point, newton: NewtonStep, certificate: Certificate, moves: Escapes, changes: Escapes
    ) -> "Escape":
        changes = jax.tree.map(finite_part, changes)
        all_changes = jnp.concatenate(jax.tree.leaves(changes))
        is_lower = -jnp.min(all_changes) > certificate.rounding + newton.decrease

        # A flat valley that is straight is a set of minimisers. One that curves, and has led x far from its start,
        # more likely falls for ever, too slowly to measure.
        is_far_out = point.x_norm > FAR_OUT * jnp.maximum(problem.scales.x_norm, 1)
        is_curved = newton.is_flat & (jnp.min(abs(changes.along_valley)) > certificate.negligible)
        return Escape(
            move=jnp.concatenate(jax.tree.leaves(moves), dtype=point.x.dtype)[jnp.argmin(all_changes)],
            refutes=is_lower | (is_far_out & is_curved),
            rise=newton.is_flat * jnp.maximum(jnp.minimum(*changes.short), 0),
        )
