"""Newton's equations for ``F(w) = 0`` at one point, on its active set.

They are kept in the scaled variables ``u = w / column_scale``, in which the Jacobian ``F′`` has rows of about unit
norm. The scaling is computed from the Jacobian and the point, so the tests are invariant under a rescaling of any
variable, of any equation and of the objective. Only the searches for a lower value depend on the units.
"""

import functools
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from .._core.problem import AnyPoint
from .._data.arrays import divide, largest, norm, reductions, uniform_pattern
from .._jax.control import when
from .._jax.module import updated
from .._linalg.factor import Factor, KrylovSolver, Structure, counts_as_zero, factor, stored
from .._linalg.operators import Dense, Matrix, Operator
from .._linalg.spectrum import EPS_MARGIN
from .._problems.equations import Equations
from .._problems.face import Face
from .._problems.quadratic import Quadratic

CHEAP_SIZE = 256  # up to this many unknowns a factorisation takes milliseconds
MUCH_LARGER = 16  # the factor by which one quantity must exceed another to count as much larger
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

    def __init__(self, problem: Any, point: AnyPoint, active_signs: Array) -> None:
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
            least_dominant = self.typical(equation_scale)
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

    @staticmethod
    def equations(point: AnyPoint) -> Array:
        """``F``, unscaled, and with no term or active set."""
        return point.residual

    @classmethod
    def scaling(cls, problem: Any, point: AnyPoint, active_signs: Array) -> Scaling:
        matrix = stored(problem.operator(point.x).finite(), cls.structure(problem), point.x)
        row_scale, column_scale = problem.equilibrated(matrix, point.x, point.residual)
        return Scaling(matrix.scaled(row_scale, column_scale), row_scale, column_scale)

    def residual_scale_at(self, point: AnyPoint) -> Array:
        # The residual of a map is x − fun(x), which has the rounding error of x too.
        subtracted = abs(point.x) if getattr(self.problem, "is_map", False) else 0
        constant_terms = abs(self.equations(point)) + subtracted
        return self.matrix.magnitudes(point.x / self.column_scale) + self.row_scale * constant_terms

    def active_face(self) -> Face:
        return Face(self.matrix.times, None, 1, self.problem.eps)

    def residual(self, point: AnyPoint) -> Array:
        return self.row_scale * self.equations(point)

    def all_active_residual(self, point: AnyPoint) -> Array:
        """The residual with no term, and with every constraint active at the bound that is nearest to `self.point`."""
        return self.row_scale * self.equations(point)

    def is_nearly_feasible(self, point: AnyPoint) -> Any:
        return True

    def projected(self, w: Array) -> Array:
        return self.problem.feasible(w)

    def moved(self, point: AnyPoint, move: Array) -> Array:
        """The unknowns after a Newton step."""
        return self.projected(self._added(point.x, move))

    def next_active_signs(self, point: AnyPoint, w: Array) -> Array:
        """The active set at ``w``, as the linear model about ``point`` predicts it."""
        return self.active_signs

    def keeps_active_set(self, point: AnyPoint, move: Array) -> Any:
        """Whether each multiplier has the right sign after the last Newton step."""
        return True

    def crosses_kink(self, point: AnyPoint, move: Array) -> Array:
        """Whether a variable meets a bound or a kink of the term on a move that is not negligible."""
        return jnp.bool_(False)

    def without_inactive_multipliers(self, w: Array, active_signs: Array) -> Array:
        return w

    @property
    def primal_size(self) -> int:
        """The number of variables, which come before any multipliers."""
        return self.point.x.size

    @property
    def is_binding(self) -> Array:
        """The mask of the free variables and the binding constraints, whose equations have to hold.

        It is false for a variable that a bound or a kink fixes.
        A constraint is binding if it is active, or if its slack is only rounding error.
        """
        if not self.has_active_set:
            return jnp.bool_(True)
        # The tangent part of a generic vector is zero only at the fixed variables and the inactive constraints.
        return self.face.tangent(uniform_pattern(self.residual_scale, 0)) != 0

    @property
    def is_regular(self) -> Array:
        """Whether the factorisation shows that a zero of ``F`` is an isolated solution."""
        return self.factor.is_regular

    @property
    def has_null_space(self) -> Array:
        """Whether the factorisation, or else the `least_curvature`, shows that the matrix is singular."""
        if self.least_curvature is None:
            return self.factor.is_singular
        return counts_as_zero(self.least_curvature, self.face.eps)

    @property
    def may_be_on_kink(self) -> Any:
        """The mask of the free variables with ``|F′u| < eps^(3/4)·|∇f|``, where a penalty's slope cancels ``∇f``.

        Moving one to the kink at zero would change the gradient by less than its rounding error.
        """
        return False

    @property
    def least_curvature(self) -> Array | None:
        """For a minimum with no factorisation: about the least absolute curvature, relative to the typical one."""
        return None

    def _unscaled_operator(self, point: AnyPoint) -> Operator:
        return self.problem.operator(point.x).finite()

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
    def has_term_alone(self) -> bool:
        """Whether there is a term and no constraints. ``F`` may then change its active set from step to step."""
        return self.has_active_set and not self.has_constraints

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
        return when(self.has_null_space, project, jnp.zeros_like(self.u))

    def at(self, point: AnyPoint) -> Self:
        """The system at a nearby point, with the same Jacobian."""
        return updated(self, point=point, residual_scale=self.residual_scale_at(point))

    def typical(self, scale: Array) -> Array:
        """The root mean square of the equations' scales, with zero for those that do not bind."""
        return norm(self.is_binding * scale) / scale.size**0.5

    def jacobian_at(self, point: AnyPoint) -> Operator:
        """``F′`` at another point, with the same scaling."""
        return self._unscaled_operator(point).scaled(self.row_scale, self.column_scale)

    def point_after(self, move: Array) -> AnyPoint:
        """Evaluate the problem after a scaled move, projected onto its domain."""
        return self.problem.evaluate(self.projected(self.point.x + self.column_scale * move))

    def solve(self, b: Array, least_curvature: Array | None = None) -> Step:
        """Return ``F′⁻¹b``. A Krylov method gains a few digits.

        If ``b`` is itself near the rounding error of ``F``, the method stops at that error.
        Such a rough solve can overlook a long move along a direction of little curvature.
        Given the `least_curvature`, a solve with a small ``b`` therefore aims for an error below ``δ``.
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
            accuracy = self.problem.accuracy
            is_small = norm(reduced_b) <= accuracy**0.5 * norm(residual_scale)
            max_error = jnp.where(is_small, accuracy * norm(residual_scale), jnp.inf)
            solved = self.factor.solve_accurately(reduced_b, noise, max_error, least_curvature)
        return Step(normal + self.face.tangent(solved.x), -b, solved.is_solved, solved.products)

    def solve_below_rounding(self, b: Array) -> Step:
        """`solve`, for a ``b`` that is exact however small it is beside the rounding error of the largest equations."""
        normal, reduced_b = self.face.split(b)
        solver = self.factor
        if isinstance(solver, KrylovSolver) and solver.structure is Structure.SEMIDEFINITE:
            solver = solver._replace(structure=Structure.SYMMETRIC)  # MINRES does not amplify a null component
        solved = solver.solve(self.face.tangent(reduced_b))
        return Step(normal + self.face.tangent(solved.x), -b, solved.is_solved, solved.products)

    def step(self, point: AnyPoint, least_curvature: Array | None = None) -> Step:
        return self.solve(-self.residual(point), least_curvature)

    def remainder(self, step: Step) -> Array:
        """``F + F′·move``, the residual of the linear solve."""
        return step.residual + self.face.operator(step.move)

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
        """The mask of ``|move| <= √δ·u_scale + δ·start_scale``.

        For a minimum, this is `step_tolerance` without the value's part. For a root it is looser, since that uses eps.
        """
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


def may_be_regular(problem: Any, x: Array) -> bool:
    """Whether the first stage can certify a point by itself.

    Any term must be entrywise. Equations and quadratic programs also need a stored Jacobian.
    """
    if isinstance(problem, Equations):
        return problem.structure.stores(x.size) and problem.is_differentiable(x)
    if isinstance(problem, Quadratic) and not Structure.SYMMETRIC.stores(x.size):
        return False
    return getattr(problem, "objective", problem).is_entrywise
