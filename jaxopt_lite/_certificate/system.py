"""Newton's equations for ``F(w) = 0`` at one point, on its active set.

They are kept in the scaled variables ``u = w / column_scale``, in which the Jacobian ``F′`` has rows of about unit
norm. The scaling is computed from the Jacobian and the point, so the tests are invariant under a rescaling of any
variable, of any equation and of the objective. Only the searches for a lower value depend on the units.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._data.arrays import divide, inner, largest, norm, or_one, reductions, sign_pattern, uniform_pattern
from .._jax.control import select, when
from .._jax.module import updated
from .._linalg.equilibration import estimated_scale, rough_scale
from .._linalg.factor import Factor, KrylovSolver, Structure, counts_as_zero, factor, stored
from .._linalg.operators import Dense, Matrix, Operator
from .._linalg.spectrum import EPS_MARGIN, diagonal_scale
from .._problems.composite import Composite
from .._problems.equations import Equations
from .._problems.face import Face
from .._problems.quadratic import Quadratic
from .cone import CriticalCone, critical_cone

CHEAP_SIZE = 256  # up to this many unknowns a factorisation takes milliseconds
MAX_MODEL_ERROR = 0.25  # the largest relative error at which the linear model of F holds


class Step(NamedTuple):
    """A Newton step, in the scaled variables."""

    move: Array
    residual: Array  # F at the start of the step
    is_solved: Array  # whether the linear solve succeeded
    products: Any  # the number of Jacobian-vector products that it took


class Scaling(NamedTuple):
    matrix: Matrix  # diag(row_scale)·F′·diag(column_scale), for all variables and constraints, active or not
    row_scale: Array
    column_scale: Array


class NewtonSystem:
    """The system for a root. `StationarySystem` adds a term, and `KKTSystem` constraints with their multipliers.

    Attributes:
        active_signs: −1 or 1 at the multiplier of each constraint that is active at its lower or upper bound, and 0 at
            the other entries of ``w``. The array is empty if there are no constraints.
        residual_scale: ``|F′|·|u| + |F|``. The rounding error of each equation is about eps times this.
        u_scale: ``max(|uⱼ|, minᵢ residual_scaleᵢ/|F′ᵢⱼ|)``, against which errors in ``uⱼ`` are measured. The second
            argument is the least magnitude at which the variable would dominate some equation. The slope of a penalty
            is left out of ``residual_scale`` here.
        start_scale: ``|u|`` at ``x0``.
        value_scale: ``√|value|``, the move over which a variable's curvature alone would double the value.
        total_scale: ``u_scale + start_scale + value_scale``.
        step_tolerance: ``√δ·u_scale + δ·(start_scale + value_scale)``, the longest step that noise may explain.
    """

    def __init__(self, problem: Any, point: Point, active_signs: Array) -> None:
        self.problem = problem
        self.point = point
        self.active_signs = active_signs
        self.matrix, self.row_scale, self.column_scale = self.scaling(problem, point, active_signs)
        self.residual_scale = self.residual_scale_at(point)
        self.face = self.active_face()
        self.factor = self._factored(self.face)

        equation_scale = self._equation_scale()
        if isinstance(self.matrix, Dense):
            sensitivities = divide(abs(self.matrix.entries), equation_scale[:, None])
            least_dominant = divide(1, jnp.max(sensitivities, axis=0))
        else:
            least_dominant = norm(self.is_binding * equation_scale) / point.x.size**0.5
        self.u_scale = self._filled_in(jnp.maximum(abs(self.u), least_dominant))
        self.start_scale = problem.scales.sizes / self.column_scale
        self.value_scale = self._value_scale()
        self.total_scale = self.u_scale + self.start_scale + self.value_scale
        # Values can confirm a noisy minimum. Nothing tells a noisy root from a jump, so for a root eps replaces δ.
        fraction = (problem.eps if isinstance(problem, Equations) else problem.accuracy) ** 0.5
        self.step_tolerance = fraction * self.u_scale + fraction**2 * (self.start_scale + self.value_scale)

    @staticmethod
    def structure(problem: Any) -> Structure:
        return problem.structure

    @classmethod
    def scaling(cls, problem: Any, point: Point, active_signs: Array) -> Scaling:
        matrix = stored(problem.operator(point.x).finite(), cls.structure(problem), point.x)
        row_scale, column_scale = problem.equilibrated(matrix, point.x, point.gradient)
        return Scaling(matrix.scaled(row_scale, column_scale), row_scale, column_scale)

    def residual_scale_at(self, point: Point) -> Array:
        # The residual of a map is x − fun(x), which has the rounding error of x too.
        subtracted = abs(point.x) if getattr(self.problem, "is_map", False) else 0
        return self.matrix.magnitudes(point.x / self.column_scale) + self.row_scale * (abs(point.gradient) + subtracted)

    def active_face(self) -> Face:
        return Face(self.matrix.times, None, 1, self.problem.eps)

    def residual(self, point: Point) -> Array:
        return self.row_scale * point.gradient

    def all_active_residual(self, point: Point) -> Array:
        """The residual with no term, and with every constraint active at the bound that is nearest to `self.point`."""
        return self.row_scale * point.gradient

    def is_nearly_feasible(self, point: Point) -> Any:
        return True

    def projected(self, w: Array) -> Array:
        return self.problem.feasible(w)

    def moved(self, point: Point, move: Array) -> Array:
        """The unknowns after a Newton step."""
        return self.projected(self._added(point.x, move))

    def next_active_signs(self, point: Point) -> Array:
        return self.active_signs

    def keeps_active_set(self, point: Point, next_x: Array) -> Any:
        """Whether no multiplier vanishes on the way to ``next_x``, the end of the last step."""
        return True

    def without_inactive_multipliers(self, w: Array, active_signs: Array) -> Array:
        return w

    @property
    def primal_size(self) -> int:
        """The number of variables, which come before any multipliers."""
        return self.point.x.size

    @property
    def is_binding(self) -> Array:
        """The mask of the equations that have to hold, and of the inequalities whose slack is only rounding error."""
        if not self.has_active_set:
            return jnp.bool_(True)
        return self.face.tangent(uniform_pattern(self.residual_scale, 0)) != 0

    @property
    def is_regular(self) -> Array:
        """Whether the factorisation shows that a zero of ``F`` is an isolated solution."""
        return self.factor.is_regular

    @property
    def may_be_on_kink(self) -> Any:
        """The mask of the free variables with ``|F′u| < eps^(3/4)·|∇f|``, where a penalty's slope cancels ``∇f``.

        Moving one to the kink at zero would change the gradient by less than its rounding error.
        """
        return False

    @property
    def least_curvature(self) -> Array | None:
        """For a minimum with no factorisation, an estimate of the least absolute curvature, relative to the typical one."""
        return None

    def _value_scale(self) -> Any:
        return 0

    def _equation_scale(self) -> Array:
        return self.residual_scale

    def _filled_in(self, u_scale: Array) -> Array:
        return u_scale

    # The rest is the same for every system.

    @property
    def has_active_set(self) -> bool:
        return self.face.prox_jacobian is not None

    @property
    def has_constraints(self) -> bool:
        return self.primal_size < self.point.x.size

    @property
    def is_primal(self) -> Array:
        return jnp.arange(self.point.x.size) < self.primal_size

    @property
    def has_curvature(self) -> Array:
        """The mask of the nonzero rows of the matrix."""
        return self.matrix.magnitudes(jnp.ones_like(self.column_scale)) > 0

    @property
    def u(self) -> Array:
        return self.point.x / self.column_scale

    @property
    def is_stored(self) -> bool:
        """Whether the Jacobian is formed and factored. If not, the solves are by a Krylov method."""
        return isinstance(self.matrix, Dense)

    @functools.cached_property
    def null_part(self) -> Array:
        """The component of ``u`` in the null space of the reduced Jacobian."""

        def project(_: Array | None) -> Array:
            return self.face.tangent(self.factor.null_part(self.face.tangent(self.u)))

        if self.least_curvature is None:
            return project(None)
        return when(counts_as_zero(self.least_curvature, self.face.eps), project, jnp.zeros_like(self.u))

    def at(self, point: Point) -> Self:
        """The system at a nearby point, with the same Jacobian."""
        return updated(self, point=point, residual_scale=self.residual_scale_at(point))

    def point_after(self, move: Array) -> Point:
        """Evaluate the problem after a scaled move, projected onto its domain."""
        return self.problem.evaluate(self.projected(self.point.x + self.column_scale * move))

    def solve(self, b: Array, least_curvature: Array | None = None) -> Step:
        """Return ``F′⁻¹b``. A Krylov method gains a few digits, and stops at the rounding error of ``F``.

        That can overlook a long move along a direction of little curvature. Given the `least_curvature`, a solve with
        a small ``b`` goes on until its error is below ``δ``.
        """
        normal, reduced_b = self.face.split(b)
        reduced_b = self.face.tangent(reduced_b)
        residual_scale = self.is_binding * self.residual_scale
        rounding = self.problem.eps * residual_scale
        is_noise = largest(reduced_b) <= 2 * EPS_MARGIN * largest(rounding)
        noise = is_noise * norm(rounding)
        if least_curvature is None or not isinstance(self.factor, KrylovSolver):
            solved = self.factor.solve(reduced_b, atol=noise)
        else:
            max_error = self.problem.accuracy * norm(residual_scale)
            is_small = norm(reduced_b) <= self.problem.accuracy**0.5 * norm(residual_scale)
            rough = self.factor.solve(~is_small * reduced_b)
            accurate = self.factor.solve_accurately(is_small * reduced_b, noise, max_error, least_curvature)
            solved = select(is_small, accurate, rough)
        return Step(normal + self.face.tangent(solved.x), -b, solved.is_solved, solved.products)

    def step(self, point: Point, least_curvature: Array | None = None) -> Step:
        return self.solve(-self.residual(point), least_curvature)

    def remainder(self, step: Step) -> Array:
        """``F + F′·move``, the residual of the linear solve."""
        return step.residual + self.face.operator(step.move)

    def predicted(self, point: Point, w: Array) -> Point:
        """The point ``w``, with the gradient that the linear model about ``point`` predicts."""
        change = self.matrix.times((w - point.x) / self.column_scale) / self.row_scale
        return point._replace(x=w, gradient=point.gradient + change)

    def is_negligible(self, move: Array, fraction: float) -> Array:
        """Whether ``|move| <= fraction·u_scale``, up to the rounding error of the move's largest entry."""
        excess, length = reductions([], [abs(move) - fraction * self.u_scale, abs(move)])
        return excess <= EPS_MARGIN * self.problem.eps * length

    def has_small_backward_error(self, residual: Array, residual_scale: Array, move: Array) -> Array:
        """Whether ``|residual| <= eps^(3/4)·(residual_scale + value_scale)`` (Oettli and Prager, 1964).

        The normwise error of the solve that gave ``move`` is allowed on top.
        """
        eps = self.problem.eps
        excess = abs(residual) - eps**0.75 * (residual_scale + self.value_scale)
        excess, solve_scale = reductions([], [excess, abs(move) + eps * self.is_binding * residual_scale])
        return excess <= EPS_MARGIN * eps * solve_scale

    def is_short(self, move: Array) -> Array:
        """The mask of ``|move| <= √δ·u_scale + δ·start_scale``, which is `step_tolerance` without the value's part."""
        accuracy = self.problem.accuracy
        return abs(move) <= accuracy**0.5 * self.u_scale + accuracy * self.start_scale

    def is_within_noise(self, step: Step) -> Array:
        """Whether the step is within `step_tolerance`, or starts from a point with a small backward error."""
        is_small = jnp.all(abs(step.move) <= self.step_tolerance)
        return is_small | self.has_small_backward_error(step.residual, self.residual_scale, step.move)

    def _factored(self, face: Face) -> Factor:
        x = self.point.x
        structure = self.structure(self.problem)
        reduced = Operator.symmetric(face.completed(x, self.is_stored)) if self.has_active_set else self.matrix
        matrix = stored(reduced, structure, x)
        if isinstance(matrix, Dense) and self.has_active_set:
            # The factorisation would scale a row of rounding errors up to unit curvature.
            rounding = face.rounding(x)
            is_noise = abs(matrix.entries) <= jnp.minimum(rounding, rounding[:, None])
            matrix = Dense(jnp.where(is_noise, 0, matrix.entries))
        return factor(matrix, structure, face.eps, self.primal_size)

    def _added(self, w: Array, move: Array) -> Array:
        """``w`` plus the move, with an exact zero where the two cancel."""
        total = w + self.column_scale * move
        return jnp.where(abs(total) <= self.problem.accuracy * abs(w), 0, total)


class StationarySystem(NewtonSystem):
    """The system for a minimum. ``F`` is the gradient mapping, for a step size of 1 in the scaled variables."""

    @staticmethod
    def structure(problem: Any) -> Structure:
        return Structure.SEMIDEFINITE

    @classmethod
    def scaling(cls, problem: Any, point: Point, active_signs: Array) -> Scaling:
        """Scale the Hessian, plus any ridge, to a unit diagonal."""
        prescale = 1 / rough_scale(point.gradient)
        hessian = Operator.symmetric(problem.finite_hessian_product(point))
        matrix = stored(hessian.scaled(prescale, prescale), cls.structure(problem), point.x)
        if isinstance(matrix, Dense):
            # A coupled block shares its largest scale, which an indefinite Hessian may have off the diagonal.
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

    def keeps_active_set(self, point: Point, next_x: Array) -> Any:
        # Any KKT point of a convex quadratic program is a minimum, whatever its active set.
        if self.objective.term is None or isinstance(self.problem, Quadratic):
            return True
        # With the full margin, a multiplier at the edge of its rounding error could fail in every round.
        cone = self._cone_at(self.predicted(point, next_x), self._residual_rounding / 2)
        is_free = cone.prox_jacobian(jnp.bool_(False))(uniform_pattern(self.primal(next_x), 0)) != 0
        was_free = self.primal(self.is_binding)
        return ~jnp.any(is_free & ~was_free)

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
        hessian = self._unscaled_operator(point).scaled(self.row_scale, self.column_scale)
        return dataclasses.replace(self.face, hessian=hessian.times)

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
        # With almost no curvature, `prox_step` can itself exceed 1/eps.
        step = jnp.maximum(self.problem.eps**4 * self.prox_step, jnp.finfo(w.dtype).tiny)
        return w.at[: self.primal_size].set(self.objective.prox(self.primal(w), step))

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
        return w.at[: self.primal_size].set(self.objective.prox(x - self.prox_step * gradient, self.prox_step))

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

        Its direction ``v`` has only half its digits, so ``vᵀHv <= √eps·|v|ᵀ|H||v|`` counts as zero.
        """
        if self.is_stored:
            return self.factor.is_singular
        v = divide(self.least_curved_direction, largest(self.least_curved_direction))
        curvature, scale = self.curvature_along(v)
        tolerance, squared_norm = reductions([abs(v) * self.step_tolerance, v**2], [])
        nearby = self.face_at(self.point_after(divide(tolerance, squared_norm) * v))
        is_steady = abs(inner(v, nearby.reduced(v)) - curvature) <= MAX_MODEL_ERROR * curvature
        return (curvature <= self.face.eps**0.5 * scale) | ~is_steady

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
        """The magnitude of each variable here plus that at the start. One below ``√δ`` of the largest gets that."""
        own = abs(self.u) + self.start_scale
        common = jnp.minimum(or_one(largest(own)), self.largest_size)
        # A nonzero start counts down to eps^(3/4), since scaling by a curvature that is rounding error costs it √eps.
        has_size = (own > self.problem.accuracy**0.5 * common) | (self.start_scale > self.problem.eps**0.75 * common)
        return jnp.where(has_size, own, common)

    def perturbed(self, move: Array, multiples: Array) -> Array:
        """Change each free variable at the end of the move by the relative amount ``multiples·eps``."""
        return move + self.is_primal * self.face.tangent(multiples * self.problem.eps * (self.u + move))

    def change_in_value(self, point: Point) -> Array:
        return point.value - self.point.value

    def along_constraints(self, v: Array) -> Array:
        """Correct a move of the variables so that it keeps the active constraints, to first order."""
        return v

    def least_curved(self, start: Array) -> Array:
        """Estimate the direction of least curvature that is tangent to the active set."""
        return self.face.tangent(self.factor.least_curved(self.face.tangent(start)))

    @functools.cached_property
    def least_curved_direction(self) -> Array:
        """`least_curved` from a generic start. Both stages use it, and share one Lanczos run."""
        return self.least_curved(self.generic_direction)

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


def may_be_regular(problem: Any, x: Array) -> bool:
    """Whether the first stage can certify a point by itself.

    Any term must be entrywise. Equations and quadratic programs also need a stored Jacobian.
    """
    if isinstance(problem, Equations):
        return problem.structure.stores(x.size) and problem.is_differentiable(x)
    if isinstance(problem, Quadratic) and not Structure.SYMMETRIC.stores(x.size):
        return False
    return getattr(problem, "objective", problem).is_entrywise
