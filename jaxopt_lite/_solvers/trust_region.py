"""What Newton's method and Levenberg–Marquardt share: a scaled trust region (Moré, 1978), solved exactly."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.arrays import clip, divide, dot, inner, largest, norm, or_one
from .._core.problem import Point, Problem, Trial
from .._core.solver import MAX_TRIALS, Solver, Update, stalled_if


class Model(NamedTuple):
    """A quadratic model in the variables ``scale·x``, diagonalised."""

    scale: Array
    curvatures: Array  # ascending where any is negative
    vectors: Array  # a column for each
    slopes: Array  # the gradient along each
    floor: Array  # the curvature that rounding cannot tell from zero
    exact: tuple[Array, Array] | None  # the scaled Hessian and gradient, where the steps will be differentiated


class Region(NamedTuple):
    model: Model
    radius: Array
    origin: Array
    trials: Array  # rejected since the last step


class TrustRegion(Solver):
    def _model(self, problem: Problem, point: Point, scale: Array | None) -> Model:
        """The model at a point, given the scale at the one before."""
        raise NotImplementedError

    def _first_radius(self, model: Model, point: Point) -> Array:
        return _reach(model, point)

    def _start(self, problem: Problem, point: Point) -> Region:
        model = self._model(problem, point, None)
        return Region(model, self._first_radius(model, point), point.x, jnp.int32(0))

    def _ask(self, problem: Problem, point: Point, state: Region) -> Array:
        x, bounds = point.x + _step(state) / state.model.scale, problem.bounds(point.x)
        return x if bounds is None else clip(x, *bounds)

    def _accepts(self, problem: Problem, state: Region, trial: Trial) -> Array:
        return _agreement(state, trial) > 1e-4

    def _advance(self, problem: Problem, point: Point, state: Region, trial: Trial) -> Update:
        agreement, move = _agreement(state, trial), trial.point.x - point.x
        model = self._model(problem, trial.point, state.model.scale)
        length, radius = norm(state.model.scale * move), state.radius
        radius = jnp.where(radius < jnp.inf, radius, length)
        radius = jnp.where(
            agreement < 0.25, length / 2, jnp.where(agreement > 0.75, jnp.maximum(radius, 2 * length), radius)
        )
        return Update(Region(model, radius, trial.point.x, jnp.int32(0)), trial.distance, evaluations=move.size)

    def _retry(self, problem: Problem, point: Point, state: Region, trial: Trial) -> Update:
        lost, length = trial.distance == 0, norm(state.model.scale * (trial.point.x - point.x))
        shorter = jnp.fmin(jnp.fmin(length, state.radius) / 4, 10 * _reach(state.model, point))
        following = state._replace(radius=shorter, trials=state.trials + 1)
        return Update(following, halt=stalled_if(lost | (following.trials >= MAX_TRIALS)))


def rescaled(sizes: Array, scale: Array | None, memory: float, point: Point) -> Array:
    """The scale of each variable: its present size in the model, or a share of its last scale if that is larger."""
    if scale is None:
        return jnp.where(sizes > 0, sizes, jnp.sqrt(or_one(point.steepness) / or_one(point.extent)))
    return jnp.where(sizes > 0, jnp.maximum(sizes, memory * scale), scale)


def _reach(model: Model, point: Point) -> Array:
    """A radius as large as ``x`` itself, or that lets a variable move by 1 if ``x`` is zero."""
    size = norm(model.scale * point.x)
    return jnp.where(size > 0, size, largest(model.scale))


def _agreement(state: Region, trial: Trial) -> Array:
    """The decrease as a share of what the model promised for the move that was really made."""
    model, trial = lax.stop_gradient((state.model, trial))
    along = dot(model.scale * (trial.point.x - lax.stop_gradient(state.origin)), model.vectors)
    promised = trial.before + inner(model.curvatures * along, along) / 2
    return jnp.where(promised < 0, trial.change / promised, -1)


def _step(state: Region) -> Array:
    """The scaled step that minimises the model within the radius."""
    model, radius, origin, _ = lax.stop_gradient(state)
    flat = jnp.abs(model.curvatures) <= model.floor
    curvatures = jnp.where(flat, model.floor, model.curvatures)
    # A slope that is only rounding error would send x wandering along a valley of minimisers.
    noise = flat & (jnp.abs(model.slopes) <= model.floor * norm(model.scale * origin))
    least = jnp.minimum(jnp.min(curvatures), 0)
    slopes, curvatures = jnp.where(noise, 0, model.slopes), curvatures - least

    def refine(_: int, shift: Array) -> Array:
        # Newton's method on 1/‖step‖ = 1/radius rises monotonically to the root (Moré and Sorensen, 1983).
        step = divide(slopes, curvatures + shift) / radius
        squares = inner(step, step)
        rate = inner(step, divide(step, curvatures + shift))
        return shift + jnp.where(squares > 1, squares * (jnp.sqrt(squares) - 1) / rate, 0)

    shift = lax.fori_loop(0, 10, refine, jnp.maximum(jnp.max(jnp.abs(slopes) / radius - curvatures), 0))
    along = -divide(slopes, curvatures + shift)
    # At a saddle the gradient says nothing of the way down, so spend the rest of the radius on it.
    spare = radius * jnp.sqrt(jnp.maximum(1 - inner(along / radius, along / radius), 0))
    step = dot(model.vectors, along + jnp.where((least < 0) & (shift == 0) & (jnp.arange(along.size) == 0), spare, 0))
    return (
        step if state.model.exact is None else _with_derivative(step, shift - least, *state.model.exact, state.radius)
    )


def _with_derivative(step: Array, shift: Array, hessian: Array, gradient: Array, radius: Array) -> Array:
    """Differentiate the step through its own optimality condition: eigenvectors have no derivative at a tie."""
    on_edge = shift > 0
    radius = jnp.where(on_edge, radius, 1)

    def condition(both: Array) -> Array:
        step, shift = both[:-1], both[-1]
        edge = jnp.where(on_edge, inner(step / radius, step / radius) - 1, shift)
        return jnp.append(dot(hessian, step) + shift * step + gradient, edge)

    def solve(linear: Any, b: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(jnp.zeros_like(b)), b)

    return lax.custom_root(condition, jnp.append(step, shift), lambda _, both: both, solve)[:-1]
