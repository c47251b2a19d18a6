"""Newton's equations for the KKT conditions. The unknowns ``w`` are the variables ``x``, then the multipliers ``y``."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem
from .._data.arrays import divide, finite_part, largest
from .._jax.module import updated
from .._linalg.factor import LeastCurved, Structure, factor
from .._linalg.operators import Dense, Operator, columns
from .._linalg.spectrum import EPS_MARGIN
from .._problems.composite import Composite
from .._problems.constrained import Constrained, KKTPoint
from .._problems.face import Face
from .stationary import StationarySystem
from .system import NewtonSystem, Scaling

_PENALTY = 16  # the augmented Lagrangian's weight on the scaled constraints, whose curvature is at most about 1
_OVERSHOOT = 1.001  # a ratio test goes this multiple of the way to a bound, so that rounding cannot leave it inactive


class KKTSystem(StationarySystem):
    """``F`` is the gradient mapping of the Lagrangian, followed by ``c(x) − bound`` for each active constraint.

    A point's ``gradient`` is that of the Lagrangian in ``w``, so its `dual` part is ``c(x)``.
    """

    @staticmethod
    def structure(problem: Any) -> Structure:
        return Structure.SYMMETRIC

    @classmethod
    def scaling(cls, problem: Any, point: Point, active_signs: Array) -> Scaling:
        matrix, scale = problem.equilibrated(point, active_signs[problem.size :] != 0)
        return Scaling(matrix.scaled(scale, scale), scale, scale)

    @property
    def objective(self) -> Composite:
        return self.problem.objective

    @property
    def primal_size(self) -> int:
        return self.problem.size

    def dual(self, w: Array) -> Array:
        return w[self.primal_size :]

    @property
    def is_active(self) -> Array:
        return self.dual(self.active_signs) != 0

    @property
    def active_count(self) -> Any:
        return jnp.sum(self.is_active)

    @property
    def prox_step(self) -> Array:
        """A box gets a negligible step, so that only a variable which lies on a bound is fixed there.

        The usual step could be far too long, since a variable's scale may come from a multiplier of zero.
        """
        if self.problem.bounds(self.primal(self.point.x)) is None:
            return super().prox_step
        return jnp.maximum(self.problem.eps**2 * super().prox_step, jnp.finfo(self.column_scale.dtype).tiny)

    def _value_scale(self) -> Any:
        return 0  # since the scale of a variable may come from the constraints alone

    @property
    def open_sides(self) -> Array:
        is_weakly_active = self.dual(self.is_binding) & ~self.is_active
        sides = -self.problem.nearest_sides(self.dual(self.point.gradient))
        return jnp.concatenate([self.cone.open_sides, is_weakly_active * sides])

    def active_face(self, is_held: Any = False) -> Face:
        prox_jacobian = self.cone.prox_jacobian(jnp.bool_(is_held))

        def tangent(v: Array) -> Array:
            return jnp.concatenate([prox_jacobian(self.primal(v)), self.is_active * self.dual(v)])

        return Face(self.matrix.times, tangent, 1, self.objective.hessian_eps, self.objective.is_entrywise)

    def _unscaled_operator(self, point: Point) -> Operator:
        return Operator.symmetric(self.problem.kkt_product(point.x))

    def holding(self, is_held: Array) -> Self:
        active_signs = jnp.where(is_held & ~self.is_primal, -self.open_sides, self.active_signs)
        return StationarySystem.holding(updated(self, active_signs=active_signs), is_held)

    def constraint_residual(self, point: Point) -> Array:
        distances = self.dual(point.gradient) - self.problem.bounds_by_sign(self.dual(self.active_signs))
        return jnp.where(self.is_active, self.dual(self.row_scale) * distances, 0)

    def residual(self, point: Point) -> Array:
        return jnp.concatenate([super().residual(point), self.constraint_residual(point)])

    def moved(self, point: Point, move: Array) -> Array:
        """The multiplier of an inequality becomes zero if it has the wrong sign, or is within rounding of zero."""
        x, y = self.problem.split(super().moved(point, move))
        rounding = EPS_MARGIN * self.problem.eps * self.dual(self.u_scale * self.column_scale)
        has_right_sign = self.dual(self.active_signs) * y > rounding
        return jnp.concatenate([x, jnp.where(has_right_sign | self.problem.is_equation, y, 0)])

    def is_nearly_feasible(self, point: Point) -> Array:
        """Whether moving ``x`` by the step tolerance could remove each violation.

        A constraint with a zero gradient has an arbitrary scale, in which any violation may look like rounding error.
        """
        values = self.dual(point.gradient)
        rounding = EPS_MARGIN * self.problem.eps
        move = self.is_primal * (self.step_tolerance + rounding * largest(self.is_primal * self.total_scale))
        allowed = self.dual(self.matrix.magnitudes(move) / self.row_scale) + rounding * abs(values)
        return jnp.all(abs(self.problem.excess(values)) <= allowed)

    def all_active_residual(self, point: Point) -> Array:
        bounds = self.problem.bounds_by_sign(self.problem.nearest_sides(self.dual(self.point.gradient)))
        return self.row_scale * (point.gradient - jnp.pad(finite_part(bounds), (self.primal_size, 0)))

    def violation_signs(self, point: Point) -> Array:
        """−1 or 1 for each inactive constraint that violates its lower or upper bound beyond rounding, and else 0."""
        excess = self.dual(self.row_scale) * self.problem.excess(self.dual(point.gradient))
        rounding = self.problem.eps**0.75 * self.dual(self.residual_scale_at(point))
        return jnp.where(~self.is_active & (abs(excess) > rounding), jnp.sign(excess), 0)

    def next_active_signs(self, point: Point, w: Array) -> Array:
        return self._updated_signs(self.predicted(point, w))

    def _updated_signs(self, point: Point) -> Array:
        """Update the active set as the primal-dual active-set method does (Hintermüller, Ito and Kunisch, 2002).

        A violated constraint enters. An inequality leaves if its multiplier is zero, or if it clearly has slack.
        """
        problem = self.problem
        signs = self.dual(self.active_signs)
        margin = problem.accuracy**0.5 * self.dual(self.residual_scale) + problem.eps * largest(self.u_scale)
        has_slack = signs * self.constraint_residual(point) < -margin
        leaves = ((self.dual(point.x) == 0) | has_slack) & ~problem.is_equation
        return jnp.pad(jnp.where(leaves, 0, signs) + self.violation_signs(point), (self.primal_size, 0))

    def keeps_active_set(self, point: Point, move: Array) -> Array:
        next_signs = self._updated_signs(point._replace(x=self.moved(point, move)))
        return jnp.all(next_signs == self.active_signs) & super().keeps_active_set(point, move)

    @property
    def is_binding(self) -> Array:
        values = self.dual(self.point.gradient)
        slack = self.dual(self.row_scale) * jnp.minimum(values - self.problem.lower, self.problem.upper - values)
        has_no_slack = slack <= self.problem.eps**0.75 * self.dual(self.residual_scale)
        return super().is_binding | jnp.pad(has_no_slack, (self.primal_size, 0))

    def without_inactive_multipliers(self, w: Array, active_signs: Array) -> Array:
        return jnp.where((active_signs != 0) | self.is_primal, w, 0)

    def ratio_test(self, point: KKTPoint, direction: Array) -> Array:
        """The move along a direction to the first bound or constraint that blocks it, or zero if none does."""
        problem = self.problem
        direction = self.is_primal * self.face.tangent(direction)
        values = jnp.concatenate([point.variables, point.rows])
        lower, upper = problem.all_bounds(point.variables)

        rates = jnp.where(self.is_primal, self.column_scale * direction, self.matrix.times(direction) / self.row_scale)
        rate_scale = jnp.where(
            self.is_primal, self.column_scale * largest(direction), self.matrix.magnitudes(direction) / self.row_scale
        )
        lengths = (jnp.where(rates > 0, upper, lower) - values) / rates
        may_block = (abs(rates) > problem.eps**0.75 * rate_scale) & (self.active_signs == 0) & (lengths > 0)
        length = finite_part(jnp.min(jnp.where(may_block, lengths, jnp.inf)))
        return _OVERSHOOT * length * direction

    def change_in_value(self, point: Point) -> Array:
        """The change in an augmented Lagrangian, which equals the objective along the active constraints.

        A point that violates an inactive constraint gives inf.
        """
        constraint_change = self.dual(point.gradient) - self.dual(self.point.gradient)
        penalty = _PENALTY * jnp.sum(jnp.square(self.is_active * self.dual(self.row_scale) * constraint_change))
        change = super().change_in_value(point) + jnp.sum(self.dual(self.point.x) * constraint_change) + penalty
        return jnp.where(jnp.any(self.violation_signs(point) != 0), jnp.inf, change)

    def least_curved(self, start: Array) -> LeastCurved:
        """Estimate the direction of least curvature along the active constraints.

        Find that of ``H + ρJᵀJ`` with a large ``ρ`` (Finsler's lemma), and then correct it so that ``Jv = 0``.
        """
        is_primal = self.is_primal
        rho = self.face.eps**-0.5 if self.is_stored else _PENALTY**2

        def padded(v: Array) -> Array:
            return jnp.pad(v, (0, start.size - self.primal_size))

        completed = self.face.completed(start, self.is_stored)

        def penalised(v: Array) -> Array:
            product = completed(padded(v))  # [Hv, Jv]
            return self.primal(product + rho * self.face.reduced(~is_primal * product))

        matrix = Dense(columns(penalised, self.primal(start))) if self.is_stored else Operator.symmetric(penalised)
        solver = factor(matrix, Structure.SEMIDEFINITE, self.face.eps)
        direction, has_converged = solver.least_curved(self.primal(self.face.tangent(start)))
        direction = self.face.tangent(padded(divide(direction, largest(direction))))
        return LeastCurved(self.along_constraints(direction), has_converged)

    def along_constraints(self, v: Array) -> Array:
        correction = self.factor.solve(~self.is_primal * self.face.reduced(v)).x
        return self.is_primal * finite_part(v - self.face.tangent(correction))


def system_at(problem: Problem, point: Point, active_signs: Array) -> NewtonSystem:
    if isinstance(problem, Constrained):
        return KKTSystem(problem, point, active_signs)
    if isinstance(problem, Composite):
        return StationarySystem(problem, point, active_signs)
    return NewtonSystem(problem, point, active_signs)
