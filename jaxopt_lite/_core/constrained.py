"""The problem ``min fun(x) + term(x)`` subject to ``lower <= c(x) <= upper``."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import clip, finite_part, inner, largest, or_one, reductions, uniform_pattern
from .._data.layout import Layout
from .._jax.module import PyTree, static
from .._linalg.operators import LinearMap, columns, transposed
from .kkt import KKT, Sizes, rounding_allowance, rounding_share
from .minimization import Composite, Minimization
from .problem import Condition, Point, Problem, Trial
from .result import Status, status_if

_PROBES = 4  # products that estimate the sizes of a matrix's rows
_LEAST_POWER = 1 / 3  # of eps: the size of a variable that has always been zero, relative to the others


class Details(NamedTuple):
    """Of a point, whose ``x`` ends with the multipliers, and whose ``gradient`` is the Lagrangian's in both."""

    optimality: Array
    reach: Array  # the largest size that each variable has had
    error: Array  # `Constrained.error`, if the problem tracks it


class Constrained(Problem):
    """Its vector ``w`` is the variables ``x``, and then a multiplier ``y`` for each row of the constraints."""

    objective: Composite
    function: Any  # from x to the rows
    lower: Array
    upper: Array
    rows: Layout = static()
    coupling: Minimization | None = None  # y·c(x) with every mode of differentiation, if the function lacks some

    @property
    def size(self) -> int:
        return sum(self.objective.layout.sizes)

    @property
    def takes_vmap(self) -> bool:
        return self.objective.takes_vmap and self.function.takes_vmap

    @property
    def tracks_error(self) -> bool:
        """Whether each point holds its `error`, and a small one proves a minimum."""
        return False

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

    def value_and_gradient(self, w: Array) -> tuple[Array, Array]:
        value, gradient = self.objective.value_and_gradient(w[: self.size])
        return value, jnp.pad(gradient, (0, self.lower.size)) + jax.grad(self.coupled)(w)

    def products(self, w: Array) -> LinearMap:
        """With the Lagrangian's Hessian in ``w``, which is ``[[H, Jᵀ], [J, 0]]``."""
        product = transposed(jax.grad(self.lagrangian), w)
        return lambda v: finite_part(product(v))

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
        of_x = [abs(x), abs(x - last[: self.size]), abs(slopes), abs(self.stationarity(x, slopes, 1))]
        x_norm, distance, steepest, stationarity = reductions([], of_x)
        complementarity = jnp.where(self.lower < self.upper, self.gaps(y, rows), 0)
        violation, complementarity = reductions([], [abs(self.excess(rows)), complementarity])
        optimality = jnp.maximum(stationarity, jnp.maximum(violation, complementarity))
        details = Details(optimality, jnp.maximum(abs(x), reach), jnp.full_like(value, jnp.inf))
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
        return KKT(self, point.details.reach), point.x

    def typical_size(self, point: Point) -> Array:
        return jnp.maximum(point.x_norm, jnp.minimum(largest(point.details.reach), 1))

    def variable_sizes(self, x: Array, reach: Array) -> Array:
        """One that is nearly zero takes the size that it has had, but at most 1. ``reach`` may be one for all."""
        least = self.eps**_LEAST_POWER * jnp.minimum(or_one(jnp.max(reach)), 1)
        return jnp.maximum(abs(x), jnp.clip(jnp.where(jnp.any(reach > 0), reach, 1), least, 1))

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
