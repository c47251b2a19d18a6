"""The problem ``min fun(x) + term(x)`` subject to ``lower <= c(x) <= upper``."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Condition, Point, Problem, Trial
from .._core.result import Status, status_if
from .._data.arrays import clip, divide, finite_part, inner, largest, or_one, reductions, uniform_pattern
from .._data.layout import Layout
from .._jax.backend import dot
from .._jax.module import PyTree, frozen, static, updated
from .._linalg.equilibration import balanced_symmetric
from .._linalg.factor import Structure, stored
from .._linalg.operators import LinearMap, Matrix, Operator, columns, transposed
from .composite import Composite, Minimization
from .kkt import KKT, Sizes, rounding_allowance, rounding_share

_UNIT_SPREAD = 8
_PROBES = 4  # products that estimate the sizes of a matrix's rows
_LEAST_POWER = 1 / 3  # of eps: the size of a variable that has always been zero, relative to the others


class Details(NamedTuple):
    """Of a point, whose ``x`` ends with the multipliers, and whose ``gradient`` is the Lagrangian's in both."""

    optimality: Array
    reach: Array  # the largest size that each variable has had
    error: Array  # `Constrained.error`, if the problem tracks it
    sides: Array  # a guess at the active set: −1 or 1 for each variable and row that is on its lower or upper bound


class Constrained(Problem):
    """Its vector ``w`` is the variables ``x``, and then a multiplier ``y`` for each row of the constraints."""

    objective: Composite
    function: Any  # from x to the rows
    lower: Array
    upper: Array
    rows: Layout = static()
    coupling: Minimization | None = None  # y·c(x) with every mode of differentiation, if the function lacks some
    units: Any = 1  # in which the solvers measure each variable. No verdict depends on them

    @property
    def size(self) -> int:
        return sum(self.objective.layout.sizes)

    @property
    def takes_vmap(self) -> bool:
        return self.objective.takes_vmap and self.function.takes_vmap

    @property
    def is_equation(self) -> Array:
        return self.lower == self.upper

    def split(self, w: Array) -> list[Array]:
        return jnp.split(w, [self.size])

    def solution(self, w: Array) -> PyTree:
        return self.objective.solution(w[: self.size])

    def feasible(self, w: Array) -> Array:
        x, y = self.split(w)
        return jnp.concatenate([self.objective.feasible(x), y])

    def bounds(self, x: Array) -> tuple[Array, Array] | None:
        """Those of the variables, or None if the term is no box."""
        return self.objective.box(x) if self.objective.term is None else self.objective.bounds(x)

    def coupled(self, w: Array) -> Array:
        """``y·c(x)``. Its gradient in ``y`` gives the rows in a form that forward mode can always pass through."""
        x, y = self.split(w)
        return inner(y, self.function(x)) if self.coupling is None else self.coupling.smooth(w)

    def lagrangian(self, w: Array) -> Array:
        return self.objective.smooth(w[: self.size]) + self.coupled(w)

    def excess(self, rows: Array) -> Array:
        """How far each row is above its upper bound, or below its lower one."""
        return rows - clip(rows, self.lower, self.upper)

    def pressed_bounds(self, y: Array) -> Array:
        """The bound on which each multiplier presses."""
        return jnp.where(y > 0, self.upper, self.lower)

    def nearest_sides(self, rows: Array) -> Array:
        """−1 for each row that is nearer to its lower bound, and else 1."""
        return jnp.where(rows - self.lower < self.upper - rows, -1, 1).astype(rows.dtype)

    def value_and_gradient(self, w: Array) -> tuple[Array, Array]:
        value, gradient = self.objective.value_and_gradient(w[: self.size])
        return value, jnp.pad(gradient, (0, self.lower.size)) + jax.grad(self.coupled)(w)

    def products(self, w: Array) -> LinearMap:
        """With the Lagrangian's Hessian in ``w``, which is ``[[H, Jᵀ], [J, 0]]``."""
        product = transposed(jax.grad(self.lagrangian), w)
        return lambda v: finite_part(product(v))

    def kkt_matrix(self, w: Array) -> Matrix:
        return stored(Operator.symmetric(self.products(w)), Structure.SYMMETRIC, w)

    def equilibrated(self, point: Point, is_active: Array) -> tuple[Matrix, Array]:
        """The KKT matrix, and the scale of each unknown in which its active part has rows of about unit norm."""
        (x, _), (slopes, _), matrix = self.split(point.x), self.split(point.gradient), self.kkt_matrix(point.x)
        lower, upper = self.objective.box(x)
        is_held = jnp.where(slopes > 0, x <= lower, (slopes < 0) & (x >= upper))
        # Each unknown is guessed to be as large as the terms of its own equation.
        terms = matrix.magnitudes(point.x) + abs(point.gradient)
        by_lagrangian = abs(point.x) * lax.rsqrt(or_one(inner(abs(point.x), terms)))
        guess = jnp.where(terms > 0, divide(jnp.sqrt(abs(point.x)), jnp.sqrt(terms)), by_lagrangian)
        of_x, of_y = self.split(balanced_symmetric(matrix, guess, jnp.concatenate([~is_held, is_active])))
        return matrix, jnp.concatenate([1 / self.objective.shared_scale(1 / of_x, x, slopes), of_y])

    def with_active_set(self, point: Point, is_on_bound: Array) -> Point:
        """The point with a solver's guess, which has a row for the lower bounds and a row for the upper."""
        guess = is_on_bound[1].astype(point.x.dtype) - is_on_bound[0]
        sides = jnp.where(jnp.pad(self.is_equation, (self.size, 0)), 1, guess)
        return point._replace(details=point.details._replace(sides=sides))

    def on_active_set(self, point: Point) -> tuple[Array, Array]:
        """Move onto the active set that was guessed. Also return the sides of the rows, as `Details` has them."""
        (x, y), (of_x, of_y) = self.split(point.x), self.split(point.details.sides)
        x = jnp.where(of_x == 0, x, jnp.where(of_x < 0, *self.objective.box(x)))
        return jnp.concatenate([x, jnp.where(of_y == 0, 0, y)]), jnp.pad(of_y, (x.size, 0))

    def matrices(self, w: Array) -> tuple[Array, Array]:
        """``H`` and ``J``."""
        product = self.products(w)
        hessian, jacobian = self.split(columns(lambda v: product(jnp.pad(v, (0, self.lower.size))), w[: self.size]))
        return (hessian + hessian.T) / 2, jacobian

    def evaluate(self, w: Array) -> Point:
        point, _ = self._measured(w, *self.value_and_gradient(w), w, 0)
        return point

    def compare(self, origin: Point, x: Array, value: Array, gradient: Array) -> Trial:
        point, distance = self._measured(x, value, gradient, origin.x, origin.details.reach)
        change, zero = jnp.where(point.finite, value - origin.value, jnp.inf), jnp.zeros_like(value)
        return Trial(origin, point, distance, zero, zero, change, zero, self.is_short(distance, origin))

    def _measured(self, w: Array, value: Array, gradient: Array, last: Array, reach: Any) -> tuple[Point, Array]:
        (x, y), (slopes, rows) = self.split(w), self.split(gradient)
        of_x = [
            abs(x) / self.units,
            abs(x - last[: self.size]) / self.units,
            abs(slopes),
            abs(self.stationarity(x, slopes, 1)),
        ]
        x_norm, distance, steepest, stationarity = reductions([], of_x)
        complementarity = jnp.where(self.lower < self.upper, self.gaps(y, rows), 0)
        violation, complementarity = reductions([], [abs(self.excess(rows)), complementarity])
        optimality = jnp.maximum(stationarity, jnp.maximum(violation, complementarity))
        sides = jnp.pad(jnp.where(self.is_equation, 1, jnp.isfinite(self.pressed_bounds(y)) * jnp.sign(y)), (x.size, 0))
        details = Details(optimality, jnp.maximum(abs(x) / self.units, reach), jnp.full_like(value, jnp.inf), sides)
        return Point(w, value, gradient, x_norm, jnp.maximum(steepest, violation), details), distance

    def stationarity(self, x: Array, slopes: Array, step: Any) -> Array:
        term = self.objective.term
        return slopes if term is None else term._gradient_mapping(x, slopes, jnp.asarray(step, x.dtype))

    def gaps(self, y: Array, rows: Array, unit: Any = 1) -> Array:
        """Each multiplier times the distance to its bound, or times the unit if it presses on none."""
        bounds = self.pressed_bounds(y)
        return abs(y * jnp.where(jnp.isinf(bounds), unit, rows - bounds))

    def optimality(self, point: Point) -> Array:
        return point.details.optimality

    def merit(self, point: Point) -> Array:
        return point.details.optimality

    def condition(self, point: Point) -> tuple[Condition, Array]:
        return KKT(self, point.details.sides), point.x

    def may_be_solved(self, point: Point) -> Any:
        return jnp.bool_(True)  # since the merit depends on the units

    def typical_size(self, point: Point) -> Array:
        return jnp.maximum(point.x_norm, jnp.minimum(largest(point.details.reach), 1))

    def with_units(self, w: Array) -> Self:
        """Keep a unit of 1, unless it is far from every length that the start suggests for that variable."""
        problem, w = frozen((self, w))
        w = problem.feasible(w)
        (x, _), (slopes, rows) = problem.split(w), problem.split(finite_part(problem.value_and_gradient(w)[1]))
        hessian, jacobian = map(abs, problem.matrices(w))
        distances = finite_part(jnp.minimum(abs(rows - problem.lower), abs(rows - problem.upper)))
        to_rows = divide((dot(jacobian, abs(x)) + distances)[:, None], jacobian)
        to_minimum = divide(dot(hessian, abs(x)) + abs(slopes), jnp.diagonal(hessian))
        # A row may have no slope at the start, as at the centre of a disc. Its curvature then gives the distance.
        of_rows = transposed(jax.grad(problem.coupled), jnp.concatenate([x, divide(1, distances)]))
        curvatures = jnp.diagonal(columns(lambda v: of_rows(jnp.pad(v, (0, rows.size)))[: x.size], x))
        to_curved_rows = lax.rsqrt(abs(curvatures))
        to_bounds = abs(x - jnp.stack(problem.objective.box(x)))
        lengths = finite_part(jnp.vstack([to_rows, to_curved_rows, to_minimum, to_bounds]))
        shortest = finite_part(jnp.min(jnp.where(lengths > 0, lengths, jnp.inf), axis=0))
        shortest = jnp.where(shortest > _UNIT_SPREAD**2 * abs(x), shortest, 0)  # or it only shows how far off x is
        longest = or_one(jnp.maximum(jnp.max(lengths, axis=0), abs(x)))
        return updated(self, units=jnp.clip(1, shortest / _UNIT_SPREAD, longest * _UNIT_SPREAD))

    def variable_sizes(self, x: Array, reach: Array) -> Array:
        """One that is nearly zero takes the size that it has had, but at most 1. ``reach`` may be one for all."""
        least = self.eps**_LEAST_POWER * jnp.minimum(or_one(jnp.max(reach)), 1)
        return jnp.maximum(abs(x), self.units * jnp.clip(jnp.where(jnp.any(reach > 0), reach, 1), least, 1))

    def sizes_at(self, w: Array, reach: Array) -> Sizes:
        """Estimated from a few products."""
        x, y = self.split(w)
        variables, product = self.variable_sizes(x, reach), self.products(w)

        def probe(k: Array) -> Array:
            is_moved = (jnp.arange(w.size) < self.size) == (k < _PROBES)
            return abs(product(is_moved * jnp.concatenate([variables, y]) * uniform_pattern(w, k)))

        by_x, by_y = 2 * jnp.mean(lax.map(probe, jnp.arange(2 * _PROBES)).reshape(2, _PROBES, -1), axis=1)
        (curvatures, rows), (forces, _) = self.split(by_x), self.split(by_y)
        slopes = abs(jax.grad(self.objective.smooth)(x)) + curvatures
        penalty = finite_part(self.objective.penalty(abs(x) + variables) - self.objective.penalty(x))
        return Sizes.of(variables, slopes, forces, rows, abs(penalty), y, self.eps)

    def error(self, point: Point, sizes: Sizes) -> Array:
        """The largest residual of the KKT conditions, each relative to the size of its terms."""
        (x, y), (slopes, rows) = self.split(point.x), self.split(point.gradient)
        if (bounds := self.bounds(x)) is None:  # the term ties the variables together
            residual = abs(self.stationarity(x, slopes, sizes.step))
            stationarity = residual / largest(sizes.slopes)
        else:
            room = abs(x - jnp.where(slopes > 0, *bounds))
            residual = abs(slopes) * jnp.minimum(room / sizes.variables, 1)
            stationarity = residual / sizes.slopes
        gap_of_x, stationarity = reductions([residual * sizes.variables], [stationarity])
        # A row with a large constant part comes no nearer to its bound than the rounding in that.
        units = sizes.rows + rounding_allowance(rounding_share(self.eps) * abs(rows), sizes.rows, self.eps)
        gaps = self.gaps(y, rows, sizes.rows) * (sizes.rows / units)
        gap_of_rows, violation = reductions([gaps], [abs(self.excess(rows)) / units])
        return jnp.maximum(jnp.maximum(stationarity, violation), (gap_of_x + gap_of_rows) / sizes.value)

    def final_status(self, point: Point, status: Array) -> Array:
        is_empty = jnp.any(self.lower > self.upper)  # which traced bounds can be
        return status_if(is_empty, Status.INFEASIBLE, status)
