"""Curved valleys. A straight line climbs their walls, so each trial is corrected back to the floor."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point
from .._data.arrays import divide, finite_part, inner, largest, norm
from .._jax.control import select, while_loop
from .._linalg.krylov import conjugate_gradients
from .stationary import StationarySystem

NOISE_MARGIN = 4  # a safety factor on a rounding error that is only sampled
MAX_CORRECTIONS = 12  # the most evaluations on the way back to the floor, with a step between
_KRYLOV_STEPS = 10  # the most iterations for such a step
_DAMPING_RATIO = 16  # the damping is divided by this at each step


class Floor(NamedTuple):
    """The point nearest to the floor that the corrections reached."""

    move: Array
    value: Array
    wall_slope: Array  # the norm of the gradient there, without its part along the valley
    decrement: Array  # the squared Newton decrement: about twice the height that is left above the floor
    evaluations: Array

    @property
    def is_exhausted(self) -> Array:
        return self.evaluations >= MAX_CORRECTIONS

    @staticmethod
    def uncorrected(move: Array) -> "Floor":
        """The move as it is. Nothing has been evaluated, so the zeros are placeholders."""
        zero = jnp.zeros_like(move[0])
        return Floor(move, value=zero, wall_slope=zero, decrement=zero, evaluations=jnp.int32(0))


class _Correcting(NamedTuple):
    floor: Floor
    next_move: Array
    damping: Array
    is_running: Array


def can_follow_valley(system: StationarySystem) -> bool:
    """Whether the searches may correct their trials. With constraints, that would change the multipliers.

    `valley_may_fall` always corrects, since its move is short.
    """
    return not system.has_constraints


class _CrossSection(NamedTuple):
    """The hyperplane across a valley, in which the corrections stay (the Lyapunov–Schmidt reduction).

    A correction ``s`` has ``directionᵀ·D·s = 0``, in the metric ``D = diag(reference_size / sizes)²``.
    So angles and lengths are relative to the size of each variable. Equilibration would give long steps to a variable
    that has little curvature only because it runs along the valley, and those steps would miss a curved floor.
    """

    direction: Array  # of the valley
    normal: Array  # with normalᵀdirection = 1
    sizes: Array  # of the variables
    reference_size: Array  # the largest among the variables with curvature, whose equilibration means something
    metric: Array  # the diagonal of D, capped so that it cannot overflow

    @staticmethod
    def of(system: StationarySystem, direction: Array) -> "_CrossSection":
        # A variable near zero would get a huge weight, and turn the hyperplane nearly parallel to the valley.
        sizes = jnp.maximum(system.variable_sizes, system.search_scale)
        reference_size = largest(system.has_curvature * sizes)
        metric = jnp.minimum(divide(reference_size, sizes) ** 2, system.problem.eps**-3)
        normal = system.face.tangent(system.is_primal * metric * direction)
        return _CrossSection(direction, divide(normal, inner(normal, direction)), sizes, reference_size, metric)

    def project_step(self, v: Array) -> Array:
        """The projection onto the hyperplane that is orthogonal in the metric."""
        return v - inner(v, self.normal) * self.direction

    def project_gradient(self, g: Array) -> Array:
        """The transpose of `project_step`."""
        return g - inner(g, self.direction) * self.normal


def valley_floor(
    system: StationarySystem, direction: Array, move: Array, is_wanted: Array, reuses_factor: bool
) -> Floor:
    """Minimise across the direction, from the end of the move, until a step gains nothing beyond rounding.

    After a short move the system's factorisation still holds, and ``reuses_factor`` takes simplified Newton steps.
    Otherwise each step is a `_damped_step`, in the free variables alone.
    """
    section = _CrossSection.of(system, direction)

    def correct(state: _Correcting) -> _Correcting:
        point = system.point_after(state.next_move)
        residual = system.residual(point)
        gradient = section.project_gradient(residual if reuses_factor else system.face.tangent(residual))
        wall_slope = norm(gradient)
        is_first = state.floor.evaluations == 0
        first_damping = divide(largest(section.sizes * gradient), section.reference_size**2)
        damping = jnp.where(is_first, first_damping, state.damping / _DAMPING_RATIO)
        step = system.solve(gradient).move if reuses_factor else _damped_step(system, section, point, gradient, damping)
        step = finite_part(section.project_step(step))

        # Near the floor, rounding hides the fall of the value long before that of the gradient.
        has_progressed = is_first | (point.value < state.floor.value) | (wall_slope < state.floor.wall_slope)
        evaluations = state.floor.evaluations + 1
        decrement = finite_part(inner(step, gradient))
        reached = Floor(state.next_move, point.value, wall_slope, decrement, evaluations)
        floor = select(has_progressed, reached, state.floor._replace(evaluations=evaluations))
        is_running = has_progressed & ~floor.is_exhausted
        if not reuses_factor:  # The caller compares values, so it has no use for a height below their rounding error.
            is_running &= decrement >= system.problem.eps * abs(point.value) / NOISE_MARGIN
        return _Correcting(floor, state.next_move - step, damping, is_running)

    start = _Correcting(Floor.uncorrected(move), move, damping=jnp.zeros_like(move[0]), is_running=is_wanted)
    return while_loop(lambda state: state.is_running, correct, start).floor


def _damped_step(
    system: StationarySystem, section: _CrossSection, point: Point, gradient: Array, damping: Array
) -> Array:
    """The regularised Newton step ``(H + damping·D)⁻¹·gradient``, with the Hessian at the point.

    The first damping is as large as the gradient, which keeps the step off other flat directions (Fan and Yuan, 2005).
    """
    eps = system.problem.eps
    face = system.face_at(point)
    diagonal = damping * section.metric

    def damped_hessian(v: Array) -> Array:
        return section.project_gradient(face.reduced(section.project_step(v))) + diagonal * v

    def jacobi(r: Array) -> Array:
        return r / (1 + diagonal)  # The equilibrated Hessian has a unit diagonal.

    rough_tolerance = eps**0.25  # since the next correction mends the error of this one
    solved = conjugate_gradients(damped_hessian, gradient, rough_tolerance, _KRYLOV_STEPS, eps, precondition=jacobi)
    return system.face.tangent(solved.x)
