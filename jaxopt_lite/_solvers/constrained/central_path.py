"""The barrier problems that the nonlinear interior point follows, and its Newton direction on one of them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._data.arrays import clip, finite_part, inner, largest, or_one, reductions
from ..._jax.backend import dot
from ..._jax.control import select, while_loop
from ..._linalg.kkt import CondensedKKT
from ..._linalg.spectrum import FLAT
from ..._problems.constrained import Constrained
from .barrier import Interior, Limits, Units
from .filter import Filter, Pair

_MARGIN = 1e-2  # how far inside its bounds a start is put, in its own units
_FIRST_BARRIER, _BARRIER_FACTOR, _BARRIER_POWER = 1e-2, 0.2, 1.5
_DAMPING = 0.1  # a linear term beside the barrier of a lone bound, which would otherwise push x away for ever
_CENTRED = 10  # the barrier is lowered once its own problem is solved to this many times its weight
_LARGE_DUAL = 100  # beyond this, that error is relative to the duals
_TO_BOUNDARY = 0.99  # the share of the way to the nearest bound that a step may go. It rises as the barrier falls
_DUAL_SPREAD = 1e10  # the most by which slack·dual may differ from the barrier's weight
_FIRST_SHIFT, _SHIFT_GROWTH, _SHIFT_DECAY, _MAX_SHIFTS = 1e-4, 8, 1 / 3, 40  # of the Hessian, to correct the inertia
_RADIUS = 10  # times the largest variable: a longer step comes from a Hessian that is too flat to be trusted
_PASSES = 3  # of the linear solve


class Direction(NamedTuple):
    step: Interior
    longest: Array
    dual_length: Array
    slope: Array  # of the barrier objective
    shift: Array
    is_short: Array  # whether it is too short for values to judge it


class _Shifted(NamedTuple):
    step: Interior
    shift: Array
    next_shift: Array
    tries: Array


class Path(NamedTuple):
    """A run from one start. All of it is in the units that were measured there."""

    units: Units
    limits: Limits
    at: Interior
    barrier: Array
    filter: Filter
    last_shift: Array

    @staticmethod
    def start(problem: Constrained, point: Point) -> "Path":
        """From a point that `pushed_inside` gave."""
        (x, y), (_, rows) = problem.split(point.x), problem.split(point.gradient)
        sizes = problem.sizes_at(point.x, point.x_norm)
        distances = finite_part(jnp.minimum(abs(rows - problem.lower), abs(rows - problem.upper)))
        units = Units(sizes.variables, jnp.maximum(sizes.rows, distances), sizes.lagrangian)
        limits, barrier = Limits.of(problem, units), jnp.full_like(point.value, _FIRST_BARRIER)
        margins = jnp.concatenate([jnp.full_like(x, problem.eps), jnp.full_like(y, _MARGIN)])
        v, slacks = limits.inside(jnp.concatenate([x / units.variables, rows / units.rows]), margins)
        at = Interior(v, slacks, limits.exist * barrier / slacks, y)
        return Path(units, limits, at, barrier, Filter.empty(barrier), jnp.zeros_like(barrier))

    def residuals(self, point: Point) -> Array:
        """``c − s``."""
        first = self.units.variables.size
        return point.gradient[first:] / self.units.rows - self.at.v[first:]

    @property
    def damping(self) -> Array:
        """The slope of that term, in x and s."""
        has_lower, has_upper = self.limits.exist.astype(self.barrier.dtype)
        return _DAMPING * self.barrier * (has_lower - has_upper)

    def pair(self, point: Point) -> Pair:
        value = point.value / self.units.value - self.barrier * jnp.sum(jnp.log(self.at.slacks))
        value += inner(self.damping, self.at.v)
        return Pair(jnp.sum(abs(self.residuals(point))), value)

    def slopes(self, point: Point) -> Array:
        """Of the Lagrangian without the bounds, in x and s."""
        first, units = self.units.variables.size, self.units
        return jnp.concatenate([point.gradient[:first] * units.variables, -point.x[first:] * units.rows]) / units.value

    def direction(self, problem: Constrained, point: Point, correction: Array) -> Direction:
        """The Newton step, with the least shift of the Hessian that makes it one of descent, and not too long."""
        at, slopes, h, n = self.at, self.slopes(point), self.residuals(point) + correction, problem.size
        hessian, jacobian = self.units.matrices(*problem.matrices(point.x))
        gradient = slopes[:n] + dot(slopes[n:], jacobian)  # of the objective alone
        size = jnp.maximum(largest(at.v[:n]), 1)
        steepness = largest(gradient) / size
        curvature, coupling = jnp.maximum(largest(hessian), steepness), largest(slopes[n:]) / size
        # With no objective, only the rounding in Jᵀy drives x along the rows, and the regularisation must outweigh it.
        curvature = or_one(jnp.where(curvature > problem.eps**0.75 * coupling, curvature, coupling))
        first_shift = jnp.where(self.last_shift > 0, _SHIFT_DECAY * self.last_shift, _FIRST_SHIFT * curvature)

        def shifted(last: _Shifted) -> _Shifted:
            shift = last.next_shift
            stiffness = at.stiffness(self.limits.is_fixed) + jnp.where(jnp.arange(at.v.size) < n, shift, 0)
            system = CondensedKKT.of(hessian, jacobian, stiffness, curvature + shift)
            step = at.newton_step(
                lambda b: system.solve(b, h, _PASSES), slopes + self.damping, self.limits.exist * self.barrier
            )
            return _Shifted(step, shift, jnp.where(shift > 0, _SHIFT_GROWTH * shift, first_shift), last.tries + 1)

        def is_wanting(last: _Shifted) -> Array:
            length = largest(last.step.v[:n])  # NaN if the inertia is wrong
            is_too_long = (length > _RADIUS * size) & (last.shift < steepness / _RADIUS)
            return (last.tries == 0) | ((jnp.isnan(length) | is_too_long) & (last.tries < _MAX_SHIFTS))

        step, shift, _, _ = while_loop(is_wanting, shifted, _Shifted(at, 0 * size, 0 * size, jnp.int32(0)))
        dx, share = step.v[:n], clip(1 - self.barrier, _TO_BOUNDARY, 1 - problem.eps**0.5)
        longest, dual_length = at.longest(step, share)
        slope = inner(gradient, dx) + inner(self.damping, step.v) - self.barrier * jnp.sum(step.slacks / at.slacks)
        sizes = problem.variable_sizes(point.x[:n], largest(point.details.reach)) / self.units.variables
        rounding = FLAT * problem.eps * largest(self.limits.is_fixed[n:] * point.gradient[n:] / self.units.rows)
        is_short = jnp.all(abs(dx) <= problem.eps ** (1 / 3) * sizes + rounding)
        return Direction(step, jnp.minimum(longest, _RADIUS * size / largest(dx)), dual_length, slope, shift, is_short)

    def moved(self, direction: Direction, length: Array) -> "Path":
        at = self.at.moved(direction.step, length, direction.dual_length)
        central = self.limits.exist * self.barrier / at.slacks
        duals = clip(at.duals, central / _DUAL_SPREAD, central * _DUAL_SPREAD)
        at = at._replace(duals=duals, y=self.at.y + length * direction.step.y)
        return self._replace(at=at._replace(y=at.multipliers(self.limits.is_fixed)))

    def advanced(self, problem: Constrained, direction: Direction, length: Array, trial: Trial) -> "Path":
        """After an accepted step. The barrier is lowered if the new point is near its centre."""
        new = self.moved(direction, length)
        is_centred = (new._error(trial.point) <= _CENTRED * self.barrier) | direction.is_short
        lowered = jnp.maximum(jnp.minimum(_BARRIER_FACTOR * self.barrier, self.barrier**_BARRIER_POWER), problem.eps**2)
        kept = self.filter.after(self.pair(trial.origin), length, direction.slope)
        return new._replace(
            barrier=jnp.where(is_centred, lowered, self.barrier),
            filter=select(is_centred & (lowered < self.barrier), Filter.empty(lowered), kept),
            last_shift=jnp.where(direction.shift > 0, direction.shift, self.last_shift),
        )

    def _error(self, point: Point) -> Array:
        """In the conditions of the barrier problem."""
        _, slacks, duals, _ = self.at
        stationarity = ~self.limits.is_fixed * abs(self.slopes(point) - self.at.push)
        centrality = jnp.max(self.limits.exist * abs(slacks * duals - self.barrier), axis=0)
        error, force = reductions([], [jnp.maximum(stationarity, centrality), duals[0] + duals[1]])
        return jnp.maximum(error / jnp.maximum(force / _LARGE_DUAL, 1), largest(self.residuals(point)))


def pushed_inside(problem: Constrained, w: Array) -> Array:
    x, y = problem.split(w)
    x, _ = Limits(*problem.objective.box(x)).inside(x, _MARGIN * problem.variable_sizes(x, largest(x / problem.units)))
    return jnp.concatenate([x, y])
