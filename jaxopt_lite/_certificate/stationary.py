"""Newton's equations for a minimum, with the curvature and the scales that the searches for a lower value use."""

import dataclasses
import functools
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._data.arrays import divide, inner, largest, norm, or_one, reductions, sign_pattern, uniform_pattern
from .._jax.module import updated
from .._linalg.equilibration import estimated_scale, rough_scale
from .._linalg.factor import LeastCurved, Structure, stored
from .._linalg.operators import Dense, Operator
from .._linalg.spectrum import EPS_MARGIN, diagonal_scale
from .._problems.composite import Composite
from .._problems.face import Face
from .._problems.quadratic import Quadratic
from .cone import CriticalCone, critical_cone
from .system import MAX_MODEL_ERROR, NewtonSystem, Scaling, may_be_regular


class StationarySystem(NewtonSystem):
    """The system for a minimum. ``F`` is the gradient mapping, for a step size of 1 in the scaled variables."""

    @staticmethod
    def structure(problem: Any) -> Structure:
        return Structure.SEMIDEFINITE

    @staticmethod
    def equations(point: Point) -> Array:
        return point.gradient

    @classmethod
    def scaling(cls, problem: Any, point: Point, active_signs: Array) -> Scaling:
        """Scale the Hessian, plus any ridge, to a unit diagonal."""
        prescale = 1 / rough_scale(point.gradient)
        hessian = Operator.symmetric(problem.finite_hessian_product(point))
        matrix = stored(hessian.scaled(prescale, prescale), cls.structure(problem), point.x)
        if isinstance(matrix, Dense):
            # In an indefinite Hessian, a diagonal entry can be far smaller than the rest of its row implies.
            # `diagonal_scale` takes the implied size if the entry is below this fraction of it.
            # The fraction is 1 for a coupled term, since the variables of a block share their largest scale.
            least_fraction = problem.hessian_eps if problem.is_entrywise else 1
            root_diagonal = diagonal_scale(matrix.entries, least_fraction) / prescale
        else:
            root_diagonal = estimated_scale(hessian.times, 1 / prescale)
        root_diagonal = problem.with_penalty_curvature(root_diagonal, point.x)
        # With no curvature, take the scale in which a gradient step is as long as the variable.
        from_gradient = jnp.sqrt(abs(point.gradient)) * lax.rsqrt(or_one(abs(point.x)))
        root_diagonal = jnp.where(root_diagonal > 0, root_diagonal, from_gradient)
        scale = 1 / problem.shared_scale(root_diagonal, point.x, point.gradient)
        return Scaling(matrix.scaled(scale / prescale, scale / prescale), scale, scale)

    @property
    def objective(self) -> Composite:
        return self.problem

    @property
    def prox_step(self) -> Array:
        info = jnp.finfo(self.column_scale.dtype)
        return jnp.clip(self.primal(self.column_scale) ** 2, info.tiny, info.max)

    def primal(self, w: Array) -> Array:
        return w[: self.primal_size]

    @functools.cached_property
    def cone(self) -> CriticalCone:
        return self._cone_at(self.point, self._residual_rounding)

    @property
    def _residual_rounding(self) -> Array:
        return EPS_MARGIN * self.problem.eps * self.residual_scale

    def _cone_at(self, point: Point, residual_error: Array) -> CriticalCone:
        rounding = self.primal(residual_error / self.row_scale)
        return critical_cone(
            self.objective, self.primal(point.x), self.primal(point.gradient), self.prox_step, rounding
        )

    def predicted(self, point: Point, w: Array) -> Point:
        """The point ``w``, with the gradient that the linear model about ``point`` predicts."""
        change = self.matrix.times((w - point.x) / self.column_scale) / self.row_scale
        return point._replace(x=w, gradient=point.gradient + change)

    def keeps_active_set(self, point: Point, move: Array) -> Any:
        # Any KKT point of a convex quadratic program is a minimum, whatever its active set.
        if self.objective.term is None or isinstance(self.problem, Quadratic):
            return True
        next_x = self._added(point.x, move)
        # With the full margin, a multiplier at the edge of its rounding error could fail in every round.
        cone = self._cone_at(self.predicted(point, next_x), self._residual_rounding / 2)
        is_free = cone.prox_jacobian(jnp.bool_(False))(uniform_pattern(self.primal(next_x), 0)) != 0
        was_free = self.primal(self.is_binding)
        return ~jnp.any(is_free & ~was_free)

    def crosses_kink(self, point: Point, move: Array) -> Array:
        """Compare an entrywise term's slopes at both ends. A coupled term may have a kink where a variable is zero."""
        term = self.objective.term
        if term is None:
            return jnp.bool_(False)
        x, change = self.primal(point.x), self.primal(self.column_scale * move)
        if self.objective.is_entrywise:
            zeros = jnp.zeros_like(x)
            before, after = (term._gradient_mapping(end, zeros, self._negligible_step) for end in (x, x + change))
            crosses = abs(after - before) > abs(before)
        else:
            crosses = abs(change) > MAX_MODEL_ERROR * abs(x)
        is_long = self.is_binding & (abs(move) > self.problem.accuracy * self.u_scale)
        return jnp.any(crosses & self.primal(is_long))

    @property
    def open_sides(self) -> Array:
        """−1 or 1 for the side to which each weakly active variable or constraint can move, and 0 for the others."""
        return self.cone.open_sides

    @property
    def may_be_on_kink(self) -> Any:
        if not self.objective.has_entrywise_penalty(self.primal(self.point.x)):
            return False
        free_part = self.is_primal * self.is_binding * self.u
        gradient_change = abs(self.face.operator(free_part))
        return (free_part != 0) & (gradient_change < self.problem.eps**0.75 * abs(self.row_scale * self.point.gradient))

    def active_face(self, is_held: Any = False) -> Face:
        """A weakly active variable is free unless it is held, so that the reduced Hessian covers the critical cone."""
        prox_jacobian = None if self.objective.term is None else self.cone.prox_jacobian(jnp.bool_(is_held))
        return Face(self.matrix.times, prox_jacobian, 1, self.objective.hessian_eps, self.objective.is_entrywise)

    def face_at(self, point: Point) -> Face:
        """The same face and scaling, with the Hessian of another point."""
        return dataclasses.replace(self.face, hessian=self.jacobian_at(point).times)

    def _unscaled_operator(self, point: Point) -> Operator:
        return Operator.symmetric(self.problem.finite_hessian_product(point))

    def with_wider_cone(self, is_flat: Array) -> Self:
        """Count a variable as weakly active if the error of the point could cancel its multiplier.

        That error is δ times the scale, or ``√δ`` times it where ``is_flat``.
        Only `open_sides` and `holding` see the new cone.
        """
        accuracy = self.problem.accuracy
        point_error = jnp.where(is_flat, accuracy**0.5, accuracy) * self.search_scale + accuracy * self.start_scale
        error = self.matrix.magnitudes(self.is_binding * point_error)
        return updated(self, cone=self._cone_at(self.point, self._residual_rounding + error))

    def holding(self, is_held: Array) -> Self:
        """The system on the face of the critical cone on which these variables and constraints are active."""
        face = self.active_face(self.primal(is_held))
        return updated(self, face=face, factor=self._factored(face))

    def residual(self, point: Point) -> Array:
        mapping = self.primal(point.gradient)
        if self.objective.term is not None:
            mapping = self.objective.term._gradient_mapping(self.primal(point.x), mapping, self.prox_step)
        return self.primal(self.row_scale) * mapping

    def projected(self, w: Array) -> Array:
        """Apply the prox with a negligible step. Unlike `Problem.feasible`, this tolerates no violation of a set."""
        return w.at[: self.primal_size].set(self.objective.prox(self.primal(w), self._negligible_step))

    @property
    def _negligible_step(self) -> Array:
        """A step so short that the prox only projects. With almost no curvature, `prox_step` can exceed 1/eps."""
        return jnp.maximum(self.problem.eps**4 * self.prox_step, jnp.finfo(self.column_scale.dtype).tiny)

    def moved(self, point: Point, move: Array) -> Array:
        """Follow the step by a proximal step on the predicted gradient, which lands exactly on the term's kinks."""
        w = self._added(point.x, move)
        if self.objective.term is None:
            return w
        x = self.primal(w)
        gradient = self.primal(point.gradient + self.matrix.times(move) / self.row_scale)
        if self.objective.bounds(x) is not None:  # Project only onto bounds whose multipliers keep their signs.
            keeps_sign = gradient * self.primal(point.gradient) > 0
            gradient = self.primal(self.face.normal(point.gradient)) * keeps_sign
        landed = self.objective.prox(x - self.prox_step * gradient, self.prox_step)
        if self.objective.is_entrywise:
            # A fixed variable leaves its kink only by a Newton step, in which the others make up for it.
            # If the system is ill-conditioned, a move of its own could change the sign of every multiplier.
            would_leave = ~self.primal(self.is_binding) & (abs(landed - x) > self.problem.accuracy * abs(x))
            landed = jnp.where(would_leave, self.primal(self.projected(w)), landed)
        return w.at[: self.primal_size].set(landed)

    @property
    def active_count(self) -> Any:
        """The number of active constraints."""
        return 0

    @property
    def is_regular(self) -> Array:
        """The reduced Hessian is positive definite if the matrix has one negative eigenvalue per active constraint.

        With no factorisation, a Lanczos run must find only clearly positive curvature.
        The active set must be clear too, which it is not if a free variable `may_be_on_kink`.
        """
        if not may_be_regular(self.problem, self.point.x):
            return jnp.bool_(False)
        if self.is_stored:
            is_definite = self.factor.is_regular & (self.factor.negatives() == self.active_count)
        else:
            is_definite = ~self.may_be_singular
        return is_definite & ~jnp.any(self.may_be_on_kink)

    @functools.cached_property
    def least_curvature(self) -> Array | None:
        if self.is_stored:
            return None
        v = divide(self.least_curved_direction, norm(self.least_curved_direction))
        curvature, scale = self.curvature_along(v)
        return abs(curvature) / jnp.maximum(scale, 1)

    @functools.cached_property
    def may_be_singular(self) -> Array:
        """Ask the factorisation. With none, ask whether the least curvature could be zero within the step tolerance.

        Its direction ``v`` has only half its digits, so ``vᵀHv <= √eps·max(|v|ᵀ|H||v|, vᵀv)`` counts as zero.
        The second term stands for the typical curvature, which equilibration makes 1.
        """
        if self.is_stored:
            return self.factor.is_singular
        v = divide(self.least_curved_direction, largest(self.least_curved_direction))
        curvature, scale = self.curvature_along(v)
        tolerance, squared_norm = reductions([abs(v) * self.step_tolerance, v**2], [])
        nearby = self.face_at(self.point_after(divide(tolerance, squared_norm) * v))
        is_steady = abs(inner(v, nearby.reduced(v)) - curvature) <= MAX_MODEL_ERROR * curvature
        return (curvature <= self.face.eps**0.5 * jnp.maximum(scale, squared_norm)) | ~is_steady

    @property
    def may_have_null_space(self) -> Array:
        """Whether there is one, or a Lanczos run found little curvature and ended before it had found the least."""
        return self.has_null_space | (self.may_be_singular & ~self._least_curved.has_converged)

    def _value_scale(self) -> Any:
        return self.has_curvature * jnp.sqrt(abs(self.point.value))

    def _equation_scale(self) -> Array:
        """Leave out the slope that a penalty cancels. With little curvature it would make a variable's scale huge."""
        if not self.objective.has_entrywise_penalty(self.primal(self.point.x)):
            return self.residual_scale
        without_slope = self.matrix.magnitudes(self.u) + abs(self.residual(self.point))
        return jnp.where(self.is_primal & self.is_binding, without_slope, self.residual_scale)

    def _filled_in(self, u_scale: Array) -> Array:
        """A variable with no scale takes that of the others in its block, whose rounding error the prox spreads."""
        if self.objective.term is None or self.objective.is_entrywise:
            return u_scale
        own = self.primal(u_scale)
        shared = self.objective.term._common_scale(self.primal(self.is_binding) * own, own, 0 * own)
        return u_scale.at[: self.primal_size].set(jnp.where(own > 0, own, shared))

    @property
    def largest_size(self) -> Array:
        """The largest variable, here or at the start, as each of the scaled variables would measure it."""
        sizes = self.is_primal * (abs(self.point.x) + self.problem.scales.sizes)
        return or_one(largest(sizes)) / self.column_scale

    @property
    def search_scale(self) -> Array:
        """`u_scale`, capped at the largest variable, since a curvature that is rounding error inflates it."""
        return jnp.minimum(self.u_scale, self.largest_size)

    @property
    def variable_sizes(self) -> Array:
        """The magnitude of each variable here plus that at the start.

        A variable whose size is below ``√δ`` times the largest is given the largest size.
        """
        own = abs(self.u) + self.start_scale
        common = jnp.minimum(or_one(largest(own)), self.largest_size)
        # A variable also keeps its own size if its start is above eps^(3/4) times the largest.
        # That limit is lower because a curvature that is only rounding error shrinks the scaled variable by √eps.
        has_size = (own > self.problem.accuracy**0.5 * common) | (self.start_scale > self.problem.eps**0.75 * common)
        return jnp.where(has_size, own, common)

    @property
    def value_magnitude(self) -> Array:
        """``|u|ᵀ(|H||u| + |∇f|)``, the magnitude of the terms of the quadratic model before they cancel."""
        return inner(self.is_primal * abs(self.u), self.residual_scale)

    @property
    def is_exact_fit(self) -> Array:
        """Whether the value is as near zero as a relative error of ``δ`` in the point would leave it."""
        return (self.point.value >= 0) & (self.point.value <= self.problem.accuracy**2 * self.value_magnitude)

    def perturbed(self, move: Array, multiples: Array) -> Array:
        """Change each free variable at the end of the move by the relative amount ``multiples·eps``."""
        return move + self.is_primal * self.face.tangent(multiples * self.problem.eps * (self.u + move))

    def change_in_value(self, point: Point) -> Array:
        return point.value - self.point.value

    def along_constraints(self, v: Array) -> Array:
        """Correct a move of the variables so that it keeps the active constraints, to first order."""
        return v

    def least_curved(self, start: Array) -> LeastCurved:
        """Estimate the direction of least curvature that is tangent to the active set."""
        direction, has_converged = self.factor.least_curved(self.face.tangent(start))
        return LeastCurved(self.face.tangent(direction), has_converged)

    @functools.cached_property
    def _least_curved(self) -> LeastCurved:
        """`least_curved` from a generic start. Both stages use it, and share one Lanczos run."""
        return self.least_curved(self.generic_direction)

    @property
    def least_curved_direction(self) -> Array:
        return self._least_curved.direction

    @property
    def generic_direction(self) -> Array:
        """A start for `least_curved`.

        A Lanczos run sees only the eigenvectors that have a fair part in it, so none of its entries is small.
        Nor are they equal, which could make it orthogonal to the null vector of two collinear columns.
        """
        x = self.point.x
        if self.is_stored:
            return uniform_pattern(x, 0) * or_one(self.total_scale)
        return sign_pattern(x) + uniform_pattern(x, 1) / 2

    def curvature_along(self, v: Array) -> list[Array]:
        """``vᵀHv`` on the active set, and its scale ``|v|ᵀ|H||v|``."""
        return reductions([v * self.face.reduced(v), abs(v) * self.matrix.magnitudes(v)], [])
