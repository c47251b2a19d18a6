"""A search for a way down on each face of the critical cone.

With weakly active variables, the reduced Hessian of a minimum need only be copositive. If it is not, then on some face
its lowest eigenvalue is negative, with an eigenvector inside the cone (Kaplan, 2000).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, largest
from .._jax.control import select, while_loop
from .descent import ExpandingSearch, Line, can_follow_valley, expanding_search, is_indefinite
from .system import CHEAP_SIZE, StationarySystem

_MAX_GROUPS = 4  # of weakly active variables and constraints. Each is held or free as a whole, which gives 16 faces


class FaceSearch(NamedTuple):
    best: ExpandingSearch  # the search that ended lowest, with the evaluations of all
    concave: Array  # a direction of negative curvature inside the cone, or zero
    is_exhaustive: Array  # whether the cone has several faces, and the test of copositivity was exact
    faces: Array  # the number searched


def search_faces(system: StationarySystem, gradient: Array, start: Array, is_wanted: Array) -> FaceSearch:
    """Search along the least curved direction of each face, which ``start`` picks if there are several."""
    system = system.with_wider_cone()
    sides = system.open_sides
    is_weak = sides != 0
    weak_count = jnp.sum(is_weak, dtype=jnp.int32)
    max_groups = _MAX_GROUPS if sides.size <= CHEAP_SIZE else 1
    groups = (jnp.cumsum(is_weak, dtype=jnp.int32) - 1) % max_groups
    face_count = (is_wanted & (weak_count > 0)) * 2 ** jnp.minimum(weak_count, max_groups)
    start = jnp.where(is_weak, sides * abs(start), start)

    def search(state: FaceSearch) -> FaceSearch:
        face = system.holding(is_weak & ((state.faces >> groups) % 2 == 1))
        v = face.least_curved(start)
        v = divide(v, largest(v)) * jnp.where(jnp.sum(sides * v) < 0, -1, 1)
        tolerance = face.face.eps**0.5
        is_inside = jnp.all(sides * v >= -tolerance)
        is_reversible = jnp.all(sides * v <= tolerance)

        def search_along(best: ExpandingSearch, direction: Array) -> tuple[ExpandingSearch, None]:
            end = expanding_search(face, gradient, Line(direction, follows_valley=can_follow_valley(system)))
            lowest = select(end.best_change < best.best_change, end, best)
            return lowest._replace(evaluations=best.evaluations + end.evaluations), None

        best, _ = lax.scan(search_along, state.best, jnp.stack([v, is_reversible * -v]))
        is_concave = is_inside & is_indefinite(face, v)
        return state._replace(best=best, concave=jnp.where(is_concave, v, state.concave), faces=state.faces + 1)

    # With constraints, or with no factorisation, the least curved direction is only an estimate.
    is_exact = system.is_stored and not system.has_constraints
    is_exhaustive = is_exact & (face_count > 0) & (weak_count <= max_groups)
    initial = FaceSearch(ExpandingSearch.initial(start), jnp.zeros_like(start), is_exhaustive, jnp.int32(0))
    return while_loop(lambda state: state.faces < face_count, search, initial)
