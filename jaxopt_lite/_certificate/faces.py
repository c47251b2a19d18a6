"""A search for a way down on each face of the critical cone.

With weakly active variables, the reduced Hessian of a minimum need only be copositive. If it is not, then on some face
its lowest eigenvalue is negative, with an eigenvector inside the cone (Kaplan, 2000).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, largest
from .._jax.control import select, while_loop
from .cone import is_cut_by_signs
from .descent import ExpandingSearch, Line, expanding_search, is_indefinite
from .flat import flat_line
from .stationary import StationarySystem
from .system import CHEAP_SIZE
from .valley import can_follow_valley

_MAX_GROUPS = 4  # of weakly active variables and constraints. Each is held or free as a whole, which gives 16 faces


class FaceSearch(NamedTuple):
    best: ExpandingSearch  # the search that ended lowest, with the evaluations of all
    negative_direction: Array  # a direction of negative curvature inside the cone, or zero
    is_exhaustive: Array  # whether the cone has several faces, and the test of copositivity was exact
    next_face: Array  # its bit g says whether group g is held


def search_faces(system: StationarySystem, gradient: Array, is_flat: Array, is_wanted: Array) -> FaceSearch:
    """On each face, search along the least curved direction and along `flat_line`."""
    system = system.with_wider_cone(is_flat)
    sides = system.open_sides
    is_weak = sides != 0
    weak_count = jnp.sum(is_weak, dtype=jnp.int32)
    max_groups = _MAX_GROUPS if sides.size <= CHEAP_SIZE else 1  # since each face costs a factorisation
    groups = (jnp.cumsum(is_weak, dtype=jnp.int32) - 1) % max_groups
    face_count = is_wanted * 2 ** jnp.minimum(weak_count, max_groups)
    start = system.generic_direction
    start = jnp.where(is_weak, sides * abs(start), start)
    # A small error in a flat variable can lend curvature to a weakly active one.
    may_be_flat = is_flat | (is_weak & jnp.any(is_flat))
    tolerance = system.face.eps**0.5

    def search(state: FaceSearch) -> FaceSearch:
        on_face = system.holding(is_weak & ((state.next_face >> groups) % 2 == 1))
        v = on_face.least_curved(start).direction
        v = divide(v, largest(v))
        # The rate at which each weakly active variable or constraint moves to its open side.
        rates = sides * (jnp.where(system.is_primal, v, system.matrix.times(v)) if system.has_constraints else v)
        into_cone = jnp.where(jnp.sum(rates) < 0, -1, 1)
        v, rates = into_cone * v, into_cone * rates
        is_inside, opposite_is_inside = jnp.all(rates >= -tolerance), jnp.all(rates <= tolerance)
        flat, evaluations = flat_line(on_face, may_be_flat)

        def search_along(best: ExpandingSearch, line: Line) -> tuple[ExpandingSearch, None]:
            end = expanding_search(on_face, gradient, line)
            lowest = select(end.best_change < best.best_change, end, best)
            return lowest._replace(evaluations=best.evaluations + end.evaluations), None

        forward = Line(v, follows_valley=can_follow_valley(system))
        backward = forward._replace(vector=opposite_is_inside * -v)
        best, _ = lax.scan(search_along, state.best, Line.stack([forward, backward, flat]))
        return state._replace(
            best=best._replace(evaluations=best.evaluations + evaluations),
            negative_direction=jnp.where(is_inside & is_indefinite(on_face, v), v, state.negative_direction),
            next_face=state.next_face + 1,
        )

    # With constraints, or with no factorisation, the least curved direction is only an estimate.
    is_exact = system.is_stored and not system.has_constraints and is_cut_by_signs(system.objective)
    is_exhaustive = is_exact & (face_count > 1) & (weak_count <= max_groups)
    initial = FaceSearch(ExpandingSearch.initial(start), jnp.zeros_like(start), is_exhaustive, jnp.int32(0))
    return while_loop(lambda state: state.next_face < face_count, search, initial)
