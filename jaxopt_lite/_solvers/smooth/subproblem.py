"""The trust-region subproblem, solved exactly from an eigendecomposition (Moré and Sorensen, 1983)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import divide, inner, norm, reductions
from ..._data.layout import Layout
from ..._jax.backend import dot
from ..._jax.control import while_loop

_SECULAR_STEPS = 10
_SLOPE_NOISE = 1 / 32  # a slope below this·floor·‖scale·x‖ is rounding error


class QuadraticModel(NamedTuple):
    """``gᵀp + ½pᵀHp`` for a step ``p`` in the variables ``scale·x``, with ``H = QΛQᵀ``."""

    scale: Array
    curvatures: Array  # the eigenvalues Λ, ascending if any is negative
    vectors: Array  # the eigenvectors Q, as columns
    slopes: Array  # Qᵀg
    floor: Array  # an eigenvalue below this is zero to working precision

    @staticmethod
    def zero(x: Array, rank: int) -> "QuadraticModel":
        shapes = [x.size, rank, (x.size, rank), rank, ()]
        return QuadraticModel(*(jnp.zeros(shape, x.dtype) for shape in shapes))


class SubproblemSolution(NamedTuple):
    """``(H + shift·I) step = −g``, in the scaled variables."""

    step: Array
    shift: Array


class _Secular(NamedTuple):
    shift: Array
    steps_left: Array


def solve_subproblem(model: QuadraticModel, radius: Array, x: Array) -> SubproblemSolution:
    """Minimise the model within the radius."""
    flat = jnp.abs(model.curvatures) <= model.floor
    curvatures = jnp.where(flat, model.floor, model.curvatures)
    # A slope that is only rounding error would send x wandering along a valley of minimisers.
    is_noise = flat & (jnp.abs(model.slopes) <= _SLOPE_NOISE * model.floor * norm(model.scale * x))
    slopes = jnp.where(is_noise, 0, model.slopes)
    # From here on, the shift is counted from the least that makes H positive semidefinite.
    least_curvature = jnp.minimum(jnp.min(curvatures), 0)
    curvatures = curvatures - least_curvature

    def refine(state: _Secular) -> _Secular:
        # Newton's method on the secular equation 1/‖p‖ = 1, for p = step/radius, rises monotonically to the root.
        p = divide(slopes, curvatures + state.shift) / radius
        pp, qq = reductions([p * p, p * divide(p, curvatures + state.shift)], [])  # qq is pᵀ(H + shift·I)⁻¹p
        shift = state.shift + jnp.where(pp > 1, pp * (jnp.sqrt(pp) - 1) / qq, 0)
        is_near = ~(pp > 1 + jnp.finfo(shift.dtype).eps ** 0.5)  # this iteration has then squared the error
        return _Secular(shift, jnp.where(is_near, 0, state.steps_left - 1))

    lower_bound = jnp.maximum(jnp.max(jnp.abs(slopes) / radius - curvatures), 0)
    shift = while_loop(lambda s: s.steps_left > 0, refine, _Secular(lower_bound, jnp.int32(_SECULAR_STEPS))).shift
    coordinates = -divide(slopes, curvatures + shift)

    # The hard case: g is orthogonal to the eigenvector of the most negative eigenvalue. Follow that to the boundary.
    is_hard_case = (least_curvature < 0) & (shift == 0)
    is_first = jnp.arange(coordinates.size) == 0
    to_boundary = radius * jnp.sqrt(jnp.maximum(1 - inner(coordinates / radius, coordinates / radius), 0))
    step = dot(model.vectors, coordinates + jnp.where(is_hard_case & is_first, to_boundary, 0))
    return SubproblemSolution(step, shift - least_curvature)


def implicit_step(found: SubproblemSolution, hessian: Array, gradient: Array, radius: Array) -> Array:
    """The step, differentiated through its KKT conditions, since a repeated eigenvalue's vectors have no derivative."""
    on_boundary = found.shift > 0
    radius = jnp.where(on_boundary, radius, 1)

    def condition(unknowns: SubproblemSolution) -> SubproblemSolution:
        step, shift = unknowns
        complementarity = jnp.where(on_boundary, inner(step / radius, step / radius) - 1, shift)
        return SubproblemSolution(dot(hessian, step) + shift * step + gradient, complementarity)

    def solve(linear: Any, b: SubproblemSolution) -> SubproblemSolution:
        layout = Layout.of(b)
        zeros = jnp.zeros(len(hessian) + 1, layout.dtype)
        matrix = jax.jacfwd(lambda v: layout.ravel(linear(layout.unravel(v))))(zeros)
        return layout.unravel(jnp.linalg.solve(matrix, layout.ravel(b)))

    return lax.custom_root(condition, found, lambda _, unknowns: unknowns, solve).step
