"""The steps of Goldfarb and Idnani (1983), which project a point on a polyhedron ``lower <= Nz <= upper``.

The rows of ``N`` have unit norm. Throughout, ``z`` is the projection on the active rows.
No inequality has a negative multiplier, up to rounding.
The most violated row is *entering*: its multiplier grows until it holds, and it then becomes active.
If another multiplier falls to zero first, that row leaves. Each of those two events is a step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import entry, with_entry
from ..._jax.backend import dot
from ..._jax.control import while_loop
from ..._linalg.basis import Basis, Decomposition
from ..._linalg.spectrum import EPS_MARGIN


class Rows(NamedTuple):
    """Some rows of the polyhedron: one, or one for each slot of a `Basis`."""

    row_index: Array
    side: Array  # −1 for the lower bound, 1 for the upper, and 0 if there is no row
    multiplier: Array  # of the outward normal ``side·N[row_index]``

    @staticmethod
    def none(like: Array) -> "Rows":
        return Rows(jnp.zeros_like(like, jnp.int32), jnp.zeros_like(like), jnp.zeros_like(like))

    def with_row(self, slot: Array, row: "Rows") -> "Rows":
        return Rows(*(with_entry(entries, slot, value) for entries, value in zip(self, row, strict=True)))


class WorkingSet(NamedTuple):
    basis: Basis  # of the outward normals of the active rows
    active: Rows
    entering: Rows
    sides: Array  # `Rows.side` of every row of the polyhedron, which is 0 unless it is active
    is_equation: Array  # for each slot. An equation's multiplier may have either sign, so it never leaves

    @staticmethod
    def empty(z: Array, rows: Array) -> "WorkingSet":
        no_row = Rows.none(jnp.zeros((), z.dtype))
        return WorkingSet(Basis.empty(z), Rows.none(z), no_row, jnp.zeros_like(rows), jnp.zeros(z.size, bool))

    def multipliers(self) -> Array:
        """A multiplier for every row, positive on an upper bound."""
        indices = jnp.arange(self.sides.size, dtype=jnp.int32)
        active, entering = self.active, self.entering
        of_active = jnp.sum(jnp.where(indices[:, None] == active.row_index, active.side * active.multiplier, 0), axis=1)
        return of_active + jnp.where(indices == entering.row_index, entering.side * entering.multiplier, 0)

    def with_multipliers(self, active: Array, entering: Array) -> "WorkingSet":
        return self._replace(
            active=self.active._replace(multiplier=active), entering=self.entering._replace(multiplier=entering)
        )


class Path(NamedTuple):
    """The progress of a projection."""

    z: Array
    length: Array  # of all the moves of z, which sets its rounding error
    working_set: WorkingSet
    steps: Array
    violation: Array  # of the entering row
    has_dual_ray: Array  # whether its multiplier can grow for ever, so that the polyhedron seems empty

    @property
    def can_step(self) -> Array:
        return (self.working_set.entering.side != 0) & ~self.has_dual_ray


class Polyhedron(NamedTuple):
    normals: Array  # N
    lower: Array
    upper: Array
    is_equation: Array
    magnitudes: Array  # of what was summed in each bound, which set its rounding error

    def project(self, path: Path, max_steps: Array) -> Path:
        """Step until no row is violated, or a dual ray shows, or the path has ``max_steps`` steps."""

        def continues(path: Path) -> Array:
            return path.can_step & (path.steps < max_steps)

        return while_loop(continues, lambda path: self._with_entering(self._step(path)), self._with_entering(path))

    def _with_entering(self, path: Path) -> Path:
        """Choose a row that is violated beyond rounding, unless one is still entering. Equations go first."""
        working_set = path.working_set
        eps = jnp.finfo(path.z.dtype).eps
        rows = dot(self.normals, path.z)
        violations = jnp.maximum(rows - self.upper, self.lower - rows)
        is_violated = (working_set.sides == 0) & (violations > EPS_MARGIN * eps * (self.magnitudes + path.length))
        # Dividing by eps ranks any equation above the inequalities.
        priorities = jnp.where(is_violated, jnp.where(self.is_equation, violations / eps, violations), 0)

        entering = working_set.entering
        has_begun = entering.multiplier > 0
        number = jnp.where(has_begun, entering.row_index, lax.argmax(priorities, 0, jnp.int32))
        side = entry(is_violated * jnp.where(rows > self.upper, 1, -1).astype(rows.dtype), number)
        entering = Rows(number, jnp.where(has_begun, entering.side, side), entering.multiplier)
        violation = jnp.maximum(entry(violations, number), 0)
        return path._replace(working_set=working_set._replace(entering=entering), violation=violation)

    def entering_normal(self, working_set: WorkingSet) -> Decomposition:
        entering = working_set.entering
        return working_set.basis.decompose(entering.side * entry(self.normals, entering.row_index))

    def _step(self, path: Path) -> Path:
        """Raise the entering multiplier by ``t``. ``z`` falls by ``t·remainder``, the active ones by ``t·weights``."""
        working_set = path.working_set
        eps = jnp.finfo(path.z.dtype).eps
        normal = self.entering_normal(working_set)
        is_independent = normal.squared_norm > eps
        full_step = jnp.where(is_independent, path.violation / normal.squared_norm, jnp.inf)

        multipliers = working_set.active.multiplier
        may_leave = (normal.weights > EPS_MARGIN * eps) & ~working_set.is_equation
        steps_to_zero = jnp.where(may_leave, jnp.maximum(multipliers, 0) / normal.weights, jnp.inf)
        leaving = lax.argmin(steps_to_zero, 0, jnp.int32)
        partial_step = entry(steps_to_zero, leaving)

        t = jnp.minimum(full_step, partial_step)
        has_dual_ray = ~jnp.isfinite(t)
        t = jnp.where(has_dual_ray, 0, t)
        working_set = working_set.with_multipliers(
            multipliers - t * normal.weights, working_set.entering.multiplier + t
        )
        working_set = lax.switch(
            jnp.where(has_dual_ray, 0, jnp.where(full_step <= partial_step, 1, 2)),  # stay, add or drop
            [lambda same: same, lambda old: self._added(old, normal), lambda old: _dropped(old, leaving)],
            working_set,
        )
        return path._replace(
            z=path.z - t * normal.remainder,
            length=path.length + t * jnp.sqrt(normal.squared_norm),
            working_set=working_set,
            steps=path.steps + ~has_dual_ray,
            has_dual_ray=has_dual_ray,
        )

    def _added(self, working_set: WorkingSet, normal: Decomposition) -> WorkingSet:
        entering = working_set.entering
        slot = lax.argmax(working_set.basis.is_free, 0, jnp.int32)
        return WorkingSet(
            basis=working_set.basis.added(slot, normal),
            active=working_set.active.with_row(slot, entering),
            entering=Rows.none(entering.side),
            sides=with_entry(working_set.sides, entering.row_index, entering.side),
            is_equation=with_entry(working_set.is_equation, slot, entry(self.is_equation, entering.row_index)),
        )


def _dropped(working_set: WorkingSet, slot: Array) -> WorkingSet:
    no_row = Rows.none(working_set.entering.side)
    return working_set._replace(
        basis=working_set.basis.dropped(slot),
        active=working_set.active.with_row(slot, no_row),
        sides=with_entry(working_set.sides, entry(working_set.active.row_index, slot), no_row.side),
    )
