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
_SLOPE_NOISE = 1 / 32  # of the curvature floor times the size of x: a smaller slope is rounding error


class QuadraticModel(NamedTuple):
    """A quadratic in the variables ``scale·x``, diagonalised."""

    scale: Array
    curvatures: Array  # ascending where any is negative
    vectors: Array  # a column for each
    slopes: Array  # the gradient along each
    floor: Array  # the curvature that rounding cannot tell from zero

    @staticmethod
    def zero(x: Array, rank: int) -> "QuadraticModel":
        return QuadraticModel(*(jnp.zeros(shape, x.dtype) for shape in [x.size, rank, (x.size, rank), rank, ()]))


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
    least = jnp.minimum(jnp.min(curvatures), 0)
    slopes, curvatures = jnp.where(is_noise, 0, model.slopes), curvatures - least

    def refine(state: _Secular) -> _Secular:
        # Newton's method on the secular equation 1/‖step‖ = 1/radius rises monotonically to the root.
        step = divide(slopes, curvatures + state.shift) / radius
        squares, rate = reductions([step * step, step * divide(step, curvatures + state.shift)], [])
        shift = state.shift + jnp.where(squares > 1, squares * (jnp.sqrt(squares) - 1) / rate, 0)
        is_near = ~(squares > 1 + jnp.finfo(shift.dtype).eps ** 0.5)  # this step has then squared the error
        return _Secular(shift, jnp.where(is_near, 0, state.steps_left - 1))

    lower_bound = jnp.maximum(jnp.max(jnp.abs(slopes) / radius - curvatures), 0)
    shift = while_loop(lambda s: s.steps_left > 0, refine, _Secular(lower_bound, jnp.int32(_SECULAR_STEPS))).shift
    coordinates = -divide(slopes, curvatures + shift)

    # The hard case: at a saddle the gradient says nothing of the way down, so spend the rest of the radius on it.
    spare = radius * jnp.sqrt(jnp.maximum(1 - inner(coordinates / radius, coordinates / radius), 0))
    is_hard_case, is_least = (least < 0) & (shift == 0), jnp.arange(coordinates.size) == 0
    step = dot(model.vectors, coordinates + jnp.where(is_hard_case & is_least, spare, 0))
    return SubproblemSolution(step, shift - least)


def implicit_step(found: SubproblemSolution, hessian: Array, gradient: Array, radius: Array) -> Array:
    """The step, differentiated through its own optimality condition: eigenvectors have no derivative at a tie."""
    on_edge = found.shift > 0
    radius = jnp.where(on_edge, radius, 1)

    def condition(unknowns: SubproblemSolution) -> SubproblemSolution:
        step, shift = unknowns
        complementarity = jnp.where(on_edge, inner(step / radius, step / radius) - 1, shift)
        return SubproblemSolution(dot(hessian, step) + shift * step + gradient, complementarity)

    def solve(linear: Any, b: SubproblemSolution) -> SubproblemSolution:
        layout = Layout.of(b)
        matrix = jax.jacfwd(lambda v: layout.ravel(linear(layout.unravel(v))))(
            jnp.zeros(len(hessian) + 1, layout.dtype)
        )
        return layout.unravel(jnp.linalg.solve(matrix, layout.ravel(b)))

    return lax.custom_root(condition, found, lambda _, unknowns: unknowns, solve).step
