"""Newton's equations with rows and their multipliers."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem
from .._data.arrays import divide, finite_part, largest
from .._linalg.factor import Structure, factor
from .._linalg.operators import Dense, Operator, columns
from .._linalg.spectrum import FLAT
from .._problems.composite import Composite
from .._problems.constrained import Constrained
from .._problems.face import Face
from .system import NewtonSystem, Scaling, StationarySystem

_PENALTY = 16  # on the scaled rows, whose curvature is at most about 1
_OVERSHOOT = 1.001  # of the way to a bound, so that rounding leaves no doubt that it is met


class KKTSystem(StationarySystem):
    """``F`` is the gradient mapping of the Lagrangian, and then the distance of each active row from its bound."""

    @staticmethod
    def structure(problem: Any) -> Structure:
        return Structure.SYMMETRIC

    @classmethod
    def scaling(cls, problem: Any, point: Point, sides: Array) -> Scaling:
        matrix, scale = problem.equilibrated(point, sides[problem.size :] != 0)
        return Scaling(matrix.scaled(scale, scale), scale, scale)

    @property
    def objective(self) -> Composite:
        return self.problem.objective

    @property
    def size(self) -> int:
        return self.problem.size

    @property
    def is_active(self) -> Array:
        return self.sides[self.size :] != 0

    @property
    def active_rows(self) -> Any:
        return jnp.sum(self.is_active)

    @property
    def prox_step(self) -> Array:
        """A bound holds only a variable that lies on it, since a scale may come from a multiplier of zero."""
        if self.problem.bounds(self.point.x[: self.size]) is None:
            return super().prox_step
        return jnp.maximum(self.problem.eps**2 * super().prox_step, jnp.finfo(self.columns.dtype).tiny)

    def _value_scale(self) -> Any:
        return 0  # since the scale of a variable may come from the rows alone

    def active_face(self) -> Face:
        of_x = self._prox_jacobian()

        def tangent(v: Array) -> Array:
            return jnp.concatenate([of_x(v[: self.size]), self.is_active * v[self.size :]])

        return Face(self.matrix.times, tangent, 1, self.objective.hessian_eps)

    def row_residuals(self, point: Point) -> Array:
        distances = point.gradient[self.size :] - self.problem.pressed_bounds(self.sides[self.size :])
        return jnp.where(self.is_active, self.rows[self.size :] * distances, 0)

    def residual(self, point: Point) -> Array:
        return jnp.concatenate([super().residual(point), self.row_residuals(point)])

    def moved(self, point: Point, move: Array) -> Array:
        """The multiplier of an inequality keeps its sign, and is zero if it is within rounding of that."""
        x, y = self.problem.split(super().moved(point, move))
        rounding = FLAT * self.problem.eps * (self.sizes * self.columns)[self.size :]
        is_kept = (self.sides[self.size :] * y > rounding) | self.problem.is_equation
        return jnp.concatenate([x, jnp.where(is_kept, y, 0)])

    def without_bounds(self, point: Point) -> Array:
        bounds = self.problem.pressed_bounds(self.problem.nearest_sides(self.point.gradient[self.size :]))
        return self.rows * (point.gradient - jnp.pad(finite_part(bounds), (self.size, 0)))

    def violated(self, point: Point) -> Array:
        """The side of each inactive row that is outside its bounds by more than rounding, and else 0."""
        excess = self.rows[self.size :] * self.problem.excess(point.gradient[self.size :])
        rounding = self.problem.eps**0.75 * self.terms_at(point)[self.size :]
        return jnp.where(~self.is_active & (abs(excess) > rounding), jnp.sign(excess), 0)

    def next_sides(self, point: Point) -> Array:
        """A row enters the active set if it is violated, and leaves it with a zero multiplier (Hintermüller, 2002)."""
        y, sides = point.x[self.size :], self.sides[self.size :]
        room = self.problem.accuracy**0.5 * self.terms[self.size :] + self.problem.eps * largest(self.sizes)
        is_inside = sides * self.row_residuals(point) < -room
        leaves = ((y == 0) | is_inside) & ~self.problem.is_equation
        return jnp.pad(jnp.where(leaves, 0, sides) + self.violated(point), (self.size, 0))

    @property
    def is_tight(self) -> Array:
        rows = self.point.gradient[self.size :]
        room = self.rows[self.size :] * jnp.minimum(rows - self.problem.lower, self.problem.upper - rows)
        return super().is_tight | jnp.pad(room <= self.problem.eps**0.75 * self.terms[self.size :], (self.size, 0))

    def restricted(self, w: Array, sides: Array) -> Array:
        return jnp.where((sides != 0) | (jnp.arange(w.size) < self.size), w, 0)

    def to_next_bound(self, point: Point, direction: Array) -> Array:
        """The ratio test of the simplex method: the move along a direction to the first bound, or else zero."""
        problem, direction = self.problem, self.is_x * self.face.tangent(direction)
        (x, _), (_, rows) = problem.split(point.x), problem.split(point.gradient)
        rates = jnp.where(self.is_x, self.columns * direction, self.matrix.times(direction) / self.rows)
        noise = problem.eps**0.75 * jnp.where(
            self.is_x, self.columns * largest(direction), self.matrix.magnitudes(direction) / self.rows
        )
        lower, upper = map(jnp.concatenate, zip(self.objective.box(x), (problem.lower, problem.upper), strict=True))
        lengths = (jnp.where(rates > 0, upper, lower) - jnp.concatenate([x, rows])) / rates
        may_block = (abs(rates) > noise) & (self.sides == 0) & (lengths > 0)
        return _OVERSHOOT * finite_part(jnp.min(jnp.where(may_block, lengths, jnp.inf))) * direction

    def change_in_value(self, point: Point) -> Array:
        """That of an augmented Lagrangian, which follows the objective along the active rows."""
        rows = point.gradient[self.size :] - self.point.gradient[self.size :]
        penalty = _PENALTY * jnp.sum(jnp.square(self.is_active * self.rows[self.size :] * rows))
        change = super().change_in_value(point) + jnp.sum(self.point.x[self.size :] * rows) + penalty
        return jnp.where(jnp.any(self.violated(point) != 0), jnp.inf, change)

    def least_curved(self, start: Array) -> Array:
        """That of ``H + ρJᵀJ`` for a large ``ρ`` (Finsler's lemma), corrected to lie in the null space of ``J``."""
        is_x, weight = jnp.arange(start.size) < self.size, self.face.eps**-0.5 if self.is_stored else _PENALTY**2

        def penalised(v: Array) -> Array:
            product = self.face.completed(jnp.pad(v, (0, start.size - self.size)))
            return (product + weight * self.face.reduced(~is_x * product))[: self.size]

        matrix = Dense(columns(penalised, start[: self.size])) if self.is_stored else Operator.symmetric(penalised)
        found = factor(matrix, Structure.SEMIDEFINITE, self.face.eps)
        direction = found.least_curved(self.face.tangent(start)[: self.size])
        direction = self.face.tangent(jnp.pad(divide(direction, largest(direction)), (0, start.size - self.size)))
        correction = self.factor.solve(~is_x * self.face.reduced(direction)).x
        return is_x * finite_part(direction - self.face.tangent(correction))


def system_at(problem: Problem, point: Point, sides: Array) -> NewtonSystem:
    if isinstance(problem, Constrained):
        return KKTSystem(problem, point, sides)
    return (StationarySystem if isinstance(problem, Composite) else NewtonSystem)(problem, point, sides)
