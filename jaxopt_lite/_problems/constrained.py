"""A nonlinear program as the loop sees it: its KKT residuals, its active set and the scaling of its variables."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Condition, Trial
from .._core.result import Status, status_if
from .._data.arrays import divide, finite_part, largest, or_one, reductions, uniform_pattern
from .._jax.backend import dot
from .._jax.module import frozen, updated
from .._linalg.operators import columns, transposed
from .kkt import KKTConditions
from .kkt_scales import KKTScales, capped_rounding, rounding_fraction
from .nonlinear_program import NonlinearProgram

_SCALE_SPREAD = 8  # the factor by which a variable's scale may lie outside the lengths that the start suggests
_PROBES = 4  # products that estimate the norms of a matrix's rows
_MIN_SCALE_POWER = 1 / 3  # a variable that has always been zero has a scale of eps to this power, relative to the rest


class KKTPoint(NamedTuple):
    """A primal-dual point."""

    x: Array  # w, which is `variables` and then `multipliers`
    value: Array  # of the objective
    gradient: Array  # ∇L(w), which is `primal_gradient` and then `rows`
    x_norm: Array  # ‖variables/x_scale‖∞
    grad_norm: Array  # the largest entry of `primal_gradient`, or violation of a row
    optimality: Array
    peak: Array  # the largest |x|/x_scale that each variable has had
    relative_error: Array  # inf unless the problem tracks it
    sides: Array  # a guess at the active set: −1 or 1 for each variable and row on its lower or upper bound, else 0

    @property
    def variable_count(self) -> int:
        return self.peak.size

    @property
    def variables(self) -> Array:
        return self.x[: self.variable_count]

    @property
    def multipliers(self) -> Array:
        return self.x[self.variable_count :]

    @property
    def primal_gradient(self) -> Array:
        """``∇fun + Jᵀy``."""
        return self.gradient[: self.variable_count]

    @property
    def rows(self) -> Array:
        """``c(x)``."""
        return self.gradient[self.variable_count :]

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.grad_norm)


class Constrained(NonlinearProgram):
    x_scale: Any = 1  # the solvers work in x/x_scale. No verdict depends on it

    def evaluate(self, w: Array) -> KKTPoint:
        value, gradient = self.value_and_gradient(w)
        point, _ = self._point_and_distance(w, value, gradient, previous=w, peak=0)
        return point

    def compare(self, origin: KKTPoint, x: Array, value: Array, gradient: Array) -> Trial:
        point, distance = self._point_and_distance(x, value, gradient, origin.x, origin.peak)
        change = jnp.where(point.finite, value - origin.value, jnp.inf)
        zero = jnp.zeros_like(value)
        return Trial(origin, point, distance, zero, zero, change, zero, self.is_short(distance, origin))

    def _point_and_distance(
        self, w: Array, value: Array, gradient: Array, previous: Array, peak: Any
    ) -> tuple[KKTPoint, Array]:
        x, y = self.split(w)
        x_gradient, rows = self.split(gradient)
        magnitudes = abs(x) / self.x_scale
        moves = abs(x - previous[: self.size]) / self.x_scale
        mapping = self.stationarity(x, x_gradient, 1)
        x_norm, distance, grad_norm, stationarity = reductions([], [magnitudes, moves, abs(x_gradient), abs(mapping)])
        gaps = jnp.where(self.lower < self.upper, self.complementarity(y, rows), 0)
        violation, complementarity = reductions([], [abs(self.excess(rows)), gaps])

        row_sides = jnp.where(self.is_equation, 1, jnp.isfinite(self.bounds_by_sign(y)) * jnp.sign(y))
        point = KKTPoint(
            x=w,
            value=value,
            gradient=gradient,
            x_norm=x_norm,
            grad_norm=jnp.maximum(grad_norm, violation),
            optimality=jnp.maximum(stationarity, jnp.maximum(violation, complementarity)),
            peak=jnp.maximum(magnitudes, peak),
            relative_error=jnp.full_like(value, jnp.inf),
            sides=jnp.pad(row_sides, (x.size, 0)),
        )
        return point, distance

    def complementarity(self, y: Array, rows: Array, row_scale: Any = 1) -> Array:
        """``|y·(c − bound)|`` for each row, or ``|y|·row_scale`` if the sign of ``y`` selects an infinite bound."""
        bounds = self.bounds_by_sign(y)
        return abs(y * jnp.where(jnp.isinf(bounds), row_scale, rows - bounds))

    def optimality(self, point: KKTPoint) -> Array:
        return point.optimality

    def merit(self, point: KKTPoint) -> Array:
        return point.optimality

    def condition(self, point: KKTPoint) -> tuple[Condition, Array]:
        return KKTConditions(self, point.sides), point.x

    def may_be_solved(self, point: KKTPoint) -> Any:
        return jnp.bool_(True)  # since the merit depends on the scaling

    def typical_size(self, point: KKTPoint) -> Array:
        return jnp.maximum(point.x_norm, jnp.minimum(largest(point.peak), 1))

    def final_status(self, point: KKTPoint, status: Array) -> Array:
        bounds_cross = jnp.any(self.lower > self.upper)  # traced bounds could not be checked
        return status_if(bounds_cross, Status.INFEASIBLE, status)

    def with_active_set(self, point: KKTPoint, is_on_bound: Array) -> KKTPoint:
        """Record a solver's guess at the active set: ``is_on_bound[0]`` for lower bounds, and ``[1]`` for upper."""
        guess = is_on_bound[1].astype(point.x.dtype) - is_on_bound[0]
        sides = jnp.where(jnp.pad(self.is_equation, (self.size, 0)), 1, guess)
        return point._replace(sides=sides)

    def on_active_set(self, point: KKTPoint) -> tuple[Array, Array]:
        """Project ``w`` onto the guessed active set. Return it, and `KKTPoint.sides` with zeros for the variables."""
        x, y = point.variables, point.multipliers
        x_sides, row_sides = self.split(point.sides)
        lower, upper = self.objective.box(x)
        x = jnp.where(x_sides == 0, x, jnp.where(x_sides < 0, lower, upper))
        y = jnp.where(row_sides == 0, 0, y)
        return jnp.concatenate([x, y]), jnp.pad(row_sides, (x.size, 0))

    def with_x_scale(self, w: Array) -> Self:
        """Keep a scale of 1 for each variable, unless that is far from every length that the start suggests."""
        problem, w = frozen((self, w))
        w = problem.feasible(w)
        x, _ = problem.split(w)
        lengths = problem._lengths_at(w)
        shortest = finite_part(jnp.min(jnp.where(lengths > 0, lengths, jnp.inf), axis=0))
        # A length that is not far beyond |x| only shows how far the start is from the solution.
        shortest = jnp.where(shortest > _SCALE_SPREAD**2 * abs(x), shortest, 0)
        longest = or_one(jnp.maximum(jnp.max(lengths, axis=0), abs(x)))
        return updated(self, x_scale=jnp.clip(1, shortest / _SCALE_SPREAD, longest * _SCALE_SPREAD))

    def _lengths_at(self, w: Array) -> Array:
        """Estimate each variable's distances to the rows, its bounds and its minimum, as a column. 0 is unknown."""
        x, _ = self.split(w)
        _, gradient = self.value_and_gradient(w)
        x_gradient, rows = self.split(finite_part(gradient))
        hessian, jacobian = map(abs, self.hessian_and_jacobian(w))
        distances = self.distances_to_bounds(rows)
        to_rows = divide((dot(jacobian, abs(x)) + distances)[:, None], jacobian)
        to_minimum = divide(dot(hessian, abs(x)) + abs(x_gradient), jnp.diagonal(hessian))
        to_bounds = abs(x - jnp.stack(self.objective.box(x)))

        # A row's gradient may be zero at the start, as at the centre of a disc. Its curvature then gives the length.
        # The exact diagonal of Σᵢ∇²cᵢ/distanceᵢ takes a product for each variable, just as the whole matrix does.
        product = transposed(jax.grad(self.coupled), jnp.concatenate([x, divide(1, distances)]))
        row_hessian = columns(lambda v: product(jnp.pad(v, (0, rows.size)))[: x.size], x)
        to_curved_rows = lax.rsqrt(abs(jnp.diagonal(row_hessian)))
        return finite_part(jnp.vstack([to_rows, to_curved_rows, to_minimum, to_bounds]))

    def variable_scales(self, x: Array, peak: Array) -> Array:
        """``|x|``, or for a variable near zero its peak so far, up to ``x_scale``. ``peak`` may be a scalar."""
        floor = self.eps**_MIN_SCALE_POWER * jnp.minimum(or_one(jnp.max(peak)), 1)
        peak = jnp.where(jnp.any(peak > 0), peak, 1)
        return jnp.maximum(abs(x), self.x_scale * jnp.clip(peak, floor, 1))

    def kkt_scales(self, w: Array, peak: Array) -> KKTScales:
        """Estimate ``|H|·|x|``, ``|J|·|x|`` and ``|J|ᵀ·|y|`` from a few random products."""
        x, y = self.split(w)
        variables = self.variable_scales(x, peak)
        product = self.kkt_product(w)

        def probe(k: Array) -> Array:
            is_probed = (jnp.arange(w.size) < self.size) == (k < _PROBES)  # first x, and then y
            return abs(product(is_probed * jnp.concatenate([variables, y]) * uniform_pattern(w, k)))

        products = lax.map(probe, jnp.arange(2 * _PROBES)).reshape(2, _PROBES, -1)
        from_x, from_y = 2 * jnp.mean(products, axis=1)
        Hx, Jx = self.split(from_x)
        Jt_y, _ = self.split(from_y)
        gradient = abs(jax.grad(self.objective.smooth)(x)) + Hx
        penalty = finite_part(self.objective.penalty(abs(x) + variables) - self.objective.penalty(x))
        return KKTScales.of(variables, gradient, Jt_y, Jx, abs(penalty), y, self.eps)

    def relative_error(self, point: KKTPoint, scales: KKTScales) -> Array:
        """The largest of the relative residuals of stationarity, feasibility and the duality gap."""
        x, y = point.variables, point.multipliers
        gradient, rows = point.primal_gradient, point.rows
        bounds = self.bounds(x)
        if bounds is None:  # the term ties the variables together
            residual = abs(self.stationarity(x, gradient, scales.step))
            stationarity = residual / largest(scales.gradient)
        else:
            slack = abs(x - jnp.where(gradient > 0, *bounds))
            residual = abs(gradient) * jnp.minimum(slack / scales.variables, 1)
            stationarity = residual / scales.gradient
        x_gap, stationarity = reductions([residual * scales.variables], [stationarity])

        # A row with a large constant part comes no nearer to its bound than the rounding error of that constant.
        row_scales = scales.rows + capped_rounding(rounding_fraction(self.eps) * abs(rows), scales.rows, self.eps)
        gaps = self.complementarity(y, rows, scales.rows) * (scales.rows / row_scales)
        row_gap, violation = reductions([gaps], [abs(self.excess(rows)) / row_scales])
        return jnp.maximum(jnp.maximum(stationarity, violation), (x_gap + row_gap) / scales.value)
