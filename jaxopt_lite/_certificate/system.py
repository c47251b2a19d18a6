"""Newton's equations for ``F(w) = 0`` at one point, on its active set.

They are kept in scaled variables ``u = w / columns``, in which the matrix has rows of about unit norm. The scaling
comes from the matrix and the point, so it follows the units of each variable, of each row and of the objective.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._data.arrays import divide, largest, norm, or_one, reductions, uniform_pattern
from .._linalg.equilibration import estimated_scale, rough_scale
from .._linalg.factor import Structure, factor, stored
from .._linalg.operators import Dense, Matrix, Operator
from .._linalg.spectrum import FLAT, diagonal_sizes
from .._problems.composite import Composite
from .._problems.equations import Equations
from .._problems.face import Face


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


class NewtonSystem:
    """For equations. The subclasses add a term, and then rows with their multipliers.

    Attributes:
        sides: For each entry of ``w``: −1 or 1 for the multiplier of a row on its lower or upper bound, and else 0.
            It is empty if there are no rows.
        terms: ``|F′|·|u| + |F|``. The rounding error of each equation is eps times this.
        sizes: ``max(|uⱼ|, minᵢ termsᵢ/|F′ᵢⱼ|)``, the least size at which a variable would dominate some equation.
        start: ``|u|`` at ``x0``.
        value_scale: ``√|value|``, the move of a variable whose curvature alone would double the value.
        tolerance: The longest step that rounding may be blamed for: half the digits of each size.
        extent: The sum of those three sizes.
    """

    def __init__(self, problem: Any, point: Point, sides: Array) -> None:
        self.problem, self.point, self.sides = problem, point, sides
        self.matrix, self.rows, self.columns = self.scaling(problem, point, sides)
        self.terms = self.terms_at(point)
        self.face = self.active_face()
        structure = self.structure(problem)
        reduced = self.matrix if self.face.prox_jacobian is None else Operator.symmetric(self.face.completed)
        self.factor = factor(stored(reduced, structure, point.x), structure, self.face.eps, self.size)

        if isinstance(self.matrix, Dense):
            sizes = divide(1, jnp.max(divide(abs(self.matrix.entries), self.terms[:, None]), axis=0))
        else:
            sizes = norm(self.is_tight * self.terms) / point.x.size**0.5
        self.sizes = jnp.maximum(abs(self.u), sizes)
        self.start = problem.scales.sizes / self.columns
        self.value_scale = self._value_scale()
        # A value can confirm a minimum that is noisy. Nothing tells a noisy root from a jump, so that gets less room.
        half = (problem.eps if isinstance(problem, Equations) else problem.accuracy) ** 0.5
        self.tolerance = half * self.sizes + half**2 * (self.start + self.value_scale)
        self.extent = self.sizes + self.start + self.value_scale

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
        return jnp.bool_(True) if not self.has_active_set else self.face.tangent(uniform_pattern(self.terms, 0)) != 0

    @property
    def has_active_set(self) -> bool:
        return self.face.prox_jacobian is not None

    @property
    def is_regular(self) -> Array:
        """Whether the factor shows that a zero of ``F`` is an isolated solution."""
        return self.factor.is_regular

    def is_strictly_complementary(self, point: Point) -> Any:
        """Whether no variable is held with a zero multiplier, behind which the factor cannot see the curvature."""
        return True

    def _value_scale(self) -> Any:
        return 0

    # What follows is the same for every system.

    @property
    def has_rows(self) -> bool:
        return self.size < self.point.x.size

    @property
    def is_x(self) -> Array:
        return jnp.arange(self.point.x.size) < self.size

    @property
    def is_curved(self) -> Array:
        """The rows of the matrix that are not zero."""
        return self.matrix.magnitudes(jnp.ones_like(self.columns)) > 0

    @property
    def u(self) -> Array:
        return self.point.x / self.columns

    @property
    def is_stored(self) -> bool:
        return isinstance(self.matrix, Dense)

    @property
    def null_part(self) -> Array:
        """The part of ``u`` that the linear model leaves undetermined."""
        return self.face.tangent(self.factor.null_part(self.face.tangent(self.u)))

    def point_after(self, move: Array) -> Point:
        """Evaluate the problem after a scaled move, projected onto its domain."""
        return self.problem.evaluate(self.projected(self.point.x + self.columns * move))

    def solve(self, b: Array) -> Step:
        """``F′⁻¹b``. A Krylov method stops at the rounding error of ``F``."""
        normal, rest = self.face.split(b)
        rest, rounding = self.face.tangent(rest), self.problem.eps * self.is_tight * self.terms
        is_noise = largest(rest) <= 2 * FLAT * largest(rounding)
        solved = self.factor.solve(rest, atol=is_noise * norm(rounding))
        return Step(normal + self.face.tangent(solved.x), -b, solved.is_solved, solved.products)

    def step(self, point: Point) -> Step:
        return self.solve(-self.residual(point))

    def remainder(self, step: Step) -> Array:
        """The part of the residual that the step does not remove."""
        return step.residual + self.face.operator(step.move)

    def predicted(self, point: Point, w: Array) -> Point:
        """The linear model's guess at another point."""
        return point._replace(
            x=w, gradient=point.gradient + self.matrix.times((w - point.x) / self.columns) / self.rows
        )

    def is_negligible(self, move: Array, fraction: float) -> Array:
        """Whether it is below this fraction of each size, or below the rounding error of its longest entry."""
        excess, longest = reductions([], [abs(move) - fraction * self.sizes, abs(move)])
        return excess <= FLAT * self.problem.eps * longest

    def is_rounding(self, residual: Array, terms: Array, move: Array) -> Array:
        """Whether each equation has a small backward error (Oettli and Prager, 1964), given the move solved for."""
        eps = self.problem.eps
        excess = abs(residual) - eps**0.75 * (terms + self.value_scale)
        excess, of_solve = reductions([], [excess, abs(move) + eps * self.is_tight * terms])
        return excess <= FLAT * eps * of_solve

    def is_short(self, move: Array) -> Array:
        """For each variable, whether half its digits stay. Unlike `tolerance`, this owes nothing to the value."""
        return abs(move) <= self.problem.accuracy**0.5 * self.sizes + self.problem.accuracy * self.start

    def is_near(self, step: Step) -> Array:
        return jnp.all(abs(step.move) <= self.tolerance) | self.is_rounding(step.residual, self.terms, step.move)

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
        if self.objective.bounds(x) is not None:  # Keep it only for active variables whose multiplier keeps its sign.
            gradient = self.face.normal(point.gradient)[: self.size] * (gradient * point.gradient[: self.size] > 0)
        return w.at[: self.size].set(self.objective.prox(x - self.prox_step * gradient, self.prox_step))

    @property
    def active_rows(self) -> Any:
        return 0

    @property
    def is_regular(self) -> Array:
        """The reduced Hessian is positive definite if each active row accounts for one negative eigenvalue."""
        return (
            self.factor.is_regular
            & (self.factor.negatives() == self.active_rows)
            & may_be_regular(self.problem, self.point.x)
        )

    def is_strictly_complementary(self, point: Point) -> Any:
        """For an entrywise term: the prox of a held variable stays put when its gradient changes by the accuracy."""
        x, gradient = point.x[: self.size], point.gradient[: self.size]
        if self.objective.term is None or self.objective.bounds(x) is not None:  # see `_prox_jacobian`
            return True
        margin = self.problem.accuracy * (self.terms / self.rows)[: self.size]
        below = self.objective.prox(x - self.prox_step * (gradient + margin), self.prox_step)
        above = self.objective.prox(x - self.prox_step * (gradient - margin), self.prox_step)
        is_free = self.face.tangent(jnp.ones_like(point.x))[: self.size] != 0
        return jnp.all(is_free | ((below == above) & (margin > 0)))

    def _value_scale(self) -> Any:
        return self.is_curved * jnp.sqrt(abs(self.point.value))

    def change_in_value(self, point: Point) -> Array:
        return point.value - self.point.value

    def least_curved(self, start: Array) -> Array:
        """A direction along the active set."""
        return self.face.tangent(self.factor.least_curved(self.face.tangent(start)))

    def least_curved_off_bounds(self, start: Array) -> Array:
        """The same with every variable that is on a bound held there, whatever its multiplier."""
        lower, upper = self.objective.box(self.point.x)
        is_inside = ((lower < self.point.x) & (self.point.x < upper)).astype(start.dtype)
        inside = Operator.symmetric(self.face.reduced).scaled(is_inside, is_inside)
        return factor(inside, Structure.SEMIDEFINITE, self.face.eps).least_curved(is_inside * start)


def may_be_regular(problem: Any, x: Array) -> bool:
    """Whether the first stage can certify a point by itself. It needs a stored factor, and an entrywise term if any."""
    if isinstance(problem, Equations):
        return problem.structure.stores(x.size) and problem.is_differentiable(x)
    objective = getattr(problem, "objective", problem)
    structure = Structure.SEMIDEFINITE if objective is problem else Structure.SYMMETRIC
    if objective.term is None or objective.bounds(x[: sum(objective.layout.sizes)]) is not None:
        return structure.stores(x.size)
    is_real = all(dtype.kind != "c" for dtype in objective.layout.dtypes)
    return structure.stores(x.size) and is_real and all(term._is_entrywise for term in objective.term.terms)
