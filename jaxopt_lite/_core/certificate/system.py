"""Newton's equations for ``F(w) = 0`` at one point, on its active set.

They are kept in scaled variables ``u = w / columns``, in which the matrix has rows of about unit norm. The scaling comes
from the matrix and the point, so nothing here depends on the units of a variable, of a row or of the objective.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import divide, finite_part, largest, norm, or_one, uniform_pattern
from ..._jax.module import updated
from ..._linalg.equilibration import estimated_scale, rough_scale
from ..._linalg.factor import Factor, Structure, factor, stored
from ..._linalg.operators import Dense, Matrix, Operator
from ..._linalg.spectrum import FLAT, diagonal_sizes
from ..constrained import Constrained
from ..equations import Equations
from ..face import Face
from ..minimization import Composite
from ..problem import Point, Problem


class Step(NamedTuple):
    """A Newton step, in the scaled variables."""

    move: Array
    residual: Array  # F at the point that it starts from
    is_solved: Array
    products: Any


class Scaling(NamedTuple):
    matrix: Matrix  # diag(rows)·F′·diag(columns), for all variables and rows, active or not
    rows: Array
    columns: Array


@dataclasses.dataclass(frozen=True)
class NewtonSystem:
    """For equations. The subclasses add a term, and then rows with their multipliers."""

    problem: Any
    point: Point
    sides: Array  # of each entry of w: −1 or 1 for the multiplier of a row on its lower or upper bound, and else 0
    matrix: Matrix
    rows: Array
    columns: Array
    face: Face = None  # type: ignore[assignment]  # `at` fills in these three
    factor: Factor = None  # type: ignore[assignment]
    terms: Array = None  # type: ignore[assignment]  # |F′|·|u| + |F|: each equation's rounding error is eps times this

    @staticmethod
    def at(problem: Problem, point: Point, sides: Array) -> "NewtonSystem":
        kinds = {Constrained: KKTSystem, Composite: StationarySystem, Equations: NewtonSystem}
        kind = next(kind for base, kind in kinds.items() if isinstance(problem, base))
        system = kind(problem, point, sides, *kind.scaling(problem, point, sides))
        system = updated(system, terms=system.terms_at(point))
        face = system.active_face()
        reduced = system.matrix if face.prox_jacobian is None else Operator.symmetric(face.completed)
        structure = kind.structure(problem)
        return updated(system, face=face, factor=factor(stored(reduced, structure, point.x), structure, face.eps))

    @staticmethod
    def structure(problem: Any) -> Structure:
        return problem.structure

    @classmethod
    def scaling(cls, problem: Any, point: Point, sides: Array) -> Scaling:
        matrix = stored(problem.operator(point.x).finite(), cls.structure(problem), point.x)
        rows, columns = problem.equilibrated(matrix, point.x, point.gradient)
        return Scaling(matrix.scaled(rows, columns), rows, columns)

    def terms_at(self, point: Point) -> Array:
        of_image = abs(point.x) if getattr(self.problem, "is_map", False) else 0
        return self.matrix.magnitudes(point.x / self.columns) + self.rows * (abs(point.gradient) + of_image)

    def active_face(self) -> Face:
        return Face(self.matrix.times, None, 1, self.problem.eps)

    def residual(self, point: Point) -> Array:
        return self.rows * point.gradient

    def without_bounds(self, point: Point) -> Array:
        """The residual as if there were no term, and every row were held at its nearest bound."""
        return self.rows * point.gradient

    def projected(self, w: Array) -> Array:
        return self.problem.feasible(w)

    def moved(self, point: Point, move: Array) -> Array:
        """The point after a Newton step."""
        return self.projected(self._added(point.x, move))

    def next_sides(self, point: Point) -> Array:
        return self.sides

    def restricted(self, w: Array, sides: Array) -> Array:
        """``w`` with no multiplier on an inactive row."""
        return w

    @property
    def size(self) -> int:
        """The number of variables, which come before any multipliers."""
        return self.point.x.size

    @property
    def is_tight(self) -> Array:
        """The equations that have to hold, and the inequalities that hold only to within rounding."""
        return self.face.tangent(uniform_pattern(self.terms, 0)) != 0

    @property
    def has_active_set(self) -> bool:
        return self.face.prox_jacobian is not None

    @property
    def is_regular(self) -> Array:
        """Whether the factor shows that a zero of ``F`` is an isolated solution."""
        return self.factor.is_regular

    @property
    def value_scale(self) -> Any:
        """The move of each scaled variable whose curvature alone would double the value."""
        return 0

    # What follows is the same for every system.

    @property
    def is_x(self) -> Array:
        return jnp.arange(self.point.x.size) < self.size

    @property
    def u(self) -> Array:
        return self.point.x / self.columns

    @property
    def is_stored(self) -> bool:
        return isinstance(self.matrix, Dense)

    @property
    def sizes(self) -> Array:
        """The size of each scaled variable: the least at which it would match all the terms of some equation."""
        own = abs(self.point.x / self.columns)
        if not isinstance(self.matrix, Dense):
            return jnp.maximum(own, norm(self.terms) / own.size**0.5)
        return jnp.maximum(own, divide(1, jnp.max(divide(abs(self.matrix.entries), self.terms[:, None]), axis=0)))

    @property
    def null_part(self) -> Array:
        """The part of ``u`` that the linear model leaves undetermined."""
        return self.face.tangent(self.factor.null_part(self.face.tangent(self.u)))

    @property
    def start(self) -> Array:
        """The size of each scaled variable in ``x0``."""
        return self.problem.scales.sizes / self.columns

    def solve(self, b: Array) -> Step:
        """``F′⁻¹b``. A Krylov method stops at the rounding error of ``F``."""
        normal, rest = self.face.split(b)
        solved = self.factor.solve(self.face.tangent(rest), atol=self.problem.eps * norm(self.terms))
        return Step(normal + self.face.tangent(solved.x), -b, solved.is_solved, solved.products)

    def step(self, point: Point) -> Step:
        return self.solve(-self.residual(point))

    def _added(self, w: Array, move: Array) -> Array:
        """``w`` plus the move, with an exact zero where the two cancel."""
        total = w + self.columns * move
        return jnp.where(abs(total) <= self.problem.accuracy * abs(w), 0, total)


class StationarySystem(NewtonSystem):
    """``F`` is the gradient mapping, for a step of 1 in the scaled variables."""

    @staticmethod
    def structure(problem: Any) -> Structure:
        return Structure.SEMIDEFINITE

    @classmethod
    def scaling(cls, problem: Any, point: Point, sides: Array) -> Scaling:
        first = 1 / rough_scale(point.gradient)
        hessian = Operator.symmetric(problem.finite_hessian_product(point))
        matrix = stored(hessian.scaled(first, first), cls.structure(problem), point.x)
        if isinstance(matrix, Dense):
            scale = diagonal_sizes(matrix.entries, problem.hessian_eps) / first
        else:
            scale = estimated_scale(hessian.times, 1 / first)
        # With no curvature, take the scale in which a gradient step is as long as the variable.
        by_slope = jnp.sqrt(abs(point.gradient)) * lax.rsqrt(or_one(abs(point.x)))
        scale = jnp.where(scale > 0, scale, by_slope)
        columns = 1 / problem.shared_scale(scale, point.x, point.gradient)
        return Scaling(matrix.scaled(columns / first, columns / first), columns, columns)

    @property
    def objective(self) -> Composite:
        return self.problem

    @property
    def prox_step(self) -> Array:
        info = jnp.finfo(self.columns.dtype)
        return jnp.clip(self.columns[: self.size] ** 2, info.tiny, info.max)

    def active_face(self) -> Face:
        tangent = None if self.objective.term is None else self._prox_jacobian()
        return Face(self.matrix.times, tangent, 1, self.objective.hessian_eps)

    def _prox_jacobian(self) -> Any:
        """A bound with a zero multiplier leaves its variable free, so that the curvature behind it is seen."""
        x, gradient = self.point.x[: self.size], self.point.gradient[: self.size]
        if self.objective.term is not None and self.objective.bounds(x) is None:
            _, jacobian = jax.linearize(lambda z: self.objective.prox(z, self.prox_step), x - self.prox_step * gradient)
            return jacobian
        lower, upper = self.objective.box(x)
        rounding = FLAT * self.problem.eps * (self.terms / self.rows)[: self.size]
        room = jnp.where(gradient > 0, x - lower, upper - x)
        is_held = (abs(gradient) - rounding > room / self.prox_step) | (lower == upper)
        return lambda v: jnp.where(is_held, 0, v)

    def residual(self, point: Point) -> Array:
        x, gradient, term = point.x[: self.size], point.gradient[: self.size], self.objective.term
        return self.rows[: self.size] * (
            gradient if term is None else term._gradient_mapping(x, gradient, self.prox_step)
        )

    def projected(self, w: Array) -> Array:
        """A prox with a negligible step. Unlike `Problem.feasible`, it leaves no slack outside a set."""
        step = jnp.maximum(self.problem.eps**2 * self.prox_step, jnp.finfo(w.dtype).tiny)
        return w.at[: self.size].set(self.objective.prox(w[: self.size], step))

    def moved(self, point: Point, move: Array) -> Array:
        """The prox, with the gradient that the step predicts, lands exactly on the kinks of the term."""
        w = self._added(point.x, move)
        if self.objective.term is None:
            return w
        gradient = (point.gradient + self.matrix.times(move) / self.rows)[: self.size]
        x = w[: self.size]
        if self.objective.bounds(x) is not None:  # where that of a free variable is only rounding error
            gradient = self.face.normal(point.gradient)[: self.size] * (gradient * point.gradient[: self.size] > 0)
        return w.at[: self.size].set(self.objective.prox(x - self.prox_step * gradient, self.prox_step))

    @property
    def active_rows(self) -> Any:
        return 0

    @property
    def is_regular(self) -> Array:
        """The reduced Hessian is positive definite if each active row accounts for one negative eigenvalue.

        A term that is no box may hold a variable with a zero multiplier, behind which the factor cannot see.
        """
        is_box = self.objective.term is None or self.objective.bounds(self.point.x[: self.size]) is not None
        return self.factor.is_regular & (self.factor.negatives() == self.active_rows) & is_box

    @property
    def value_scale(self) -> Any:
        is_curved = self.matrix.magnitudes(jnp.ones_like(self.columns)) > 0
        return is_curved * jnp.sqrt(abs(self.point.value))

    def change_in_value(self, point: Point) -> Array:
        return point.value - self.point.value

    def least_curved(self, start: Array) -> Array:
        """A direction along the active set."""
        return self.face.tangent(self.factor.least_curved(self.face.tangent(start)))


class KKTSystem(StationarySystem):
    """``F`` is the gradient mapping of the Lagrangian, and then the distance of each active row from its bound."""

    @staticmethod
    def structure(problem: Any) -> Structure:
        return Structure.SYMMETRIC

    @classmethod
    def scaling(cls, problem: Any, point: Point, sides: Array) -> Scaling:
        matrix, columns = problem.equilibrated(point, sides[problem.size :] != 0)
        return Scaling(matrix.scaled(columns, columns), columns, columns)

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
        is_inside = sides * self.row_residuals(point) < -(self.problem.accuracy**0.5) * self.terms[self.size :]
        leaves = ((y == 0) | is_inside) & ~self.problem.is_equation
        return jnp.pad(jnp.where(leaves, 0, sides) + self.violated(point), (self.size, 0))

    @property
    def is_tight(self) -> Array:
        rows = self.point.gradient[self.size :]
        room = self.rows[self.size :] * jnp.minimum(rows - self.problem.lower, self.problem.upper - rows)
        return super().is_tight | jnp.pad(room <= self.problem.eps**0.75 * self.terms[self.size :], (self.size, 0))

    def restricted(self, w: Array, sides: Array) -> Array:
        return jnp.where((sides != 0) | (jnp.arange(w.size) < self.size), w, 0)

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

        matrix = Operator.symmetric(penalised)
        structure = Structure.SYMMETRIC if self.is_stored else Structure.SEMIDEFINITE
        if self.is_stored:
            matrix = stored(matrix, structure, start[: self.size])  # type: ignore[assignment]
        direction = factor(matrix, structure, self.face.eps).least_curved(self.face.tangent(start)[: self.size])
        direction = self.face.tangent(jnp.pad(divide(direction, largest(direction)), (0, start.size - self.size)))
        correction = self.factor.solve(~is_x * self.face.reduced(direction)).x
        return is_x * finite_part(direction - self.face.tangent(correction))


_PENALTY = 16  # on the scaled rows, whose curvature is at most about 1
