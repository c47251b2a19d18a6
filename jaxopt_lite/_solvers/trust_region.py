"""What Newton's method and Levenberg–Marquardt share: a scaled trust region (Moré, 1978), solved exactly."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Problem, Trial
from .._core.solver import MAX_TRIALS, Solver, Update, stalled_if
from .._data.arrays import clip, divide, dot, inner, largest, norm, or_one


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
    detour: Array  # a move that the stopping rule has advised
    trials: Array  # rejected since the last step; -1 while the detour is tried

    @staticmethod
    def around(point: Point, model: Model, radius: Array) -> "Region":
        return Region(model, radius, point.x, jnp.zeros_like(point.x), jnp.int32(0))

    @property
    def detouring(self) -> Array:
        return self.trials < 0


class TrustRegion(Solver):
    # The first radius, as a share of the size of x. Bolder first steps lose more of the standard problems.
    _caution: ClassVar[float]

    def _model(self, problem: Problem, point: Point, least: Array) -> Model:
        """The model at a point, in which no variable has a scale below ``least``."""
        raise NotImplementedError

    def _first_radius(self, model: Model, point: Point) -> Array:
        return self._caution * _reach(model, point)

    def _start(self, problem: Problem, point: Point) -> Region:
        model = self._model(problem, point, jnp.zeros_like(point.x))
        return Region.around(point, model, self._first_radius(model, point))

    def _redirect(self, problem: Problem, point: Point, state: Region, move: Array) -> Region:
        return state._replace(detour=move, trials=jnp.int32(-1))

    def _ask(self, problem: Problem, point: Point, state: Region) -> Array:
        x = point.x + jnp.where(state.detouring, state.detour, _step(state) / state.model.scale)
        bounds = problem.bounds(x)
        return x if bounds is None else clip(x, *bounds)

    def _accepts(self, problem: Problem, state: Region, trial: Trial) -> Array:
        return jnp.where(state.detouring, trial.change < 0, _agreement(state, trial) > 1e-4)

    def _advance(self, problem: Problem, point: Point, state: Region, trial: Trial) -> Update:
        agreement, scale = jnp.where(state.detouring, 0.9, _agreement(state, trial)), state.model.scale
        length = norm(scale * (trial.point.x - point.x))
        # A good step that the region did not limit shows that its old shape is no longer needed.
        outgrown = (agreement > 0.75) & (length < 0.9 * state.radius)
        model = self._model(problem, trial.point, jnp.where(outgrown, 0, scale))
        radius = jnp.where(state.radius < jnp.inf, state.radius, length)
        growth = jnp.where(jnp.abs(agreement - 1) < 1e-4, 100, jnp.where(agreement > 0.75, 2, 0))
        radius = jnp.where(agreement < 0.25, length / 2, jnp.maximum(radius, growth * length))
        return Update(Region.around(trial.point, model, radius), trial.distance, evaluations=scale.size)

    def _retry(self, problem: Problem, point: Point, state: Region, trial: Trial) -> Update:
        length = norm(state.model.scale * (trial.point.x - point.x))
        shorter = jnp.fmin(jnp.fmin(length, state.radius) / 4, 10 * _reach(state.model, point))
        following = state._replace(radius=jnp.where(state.detouring, state.radius, shorter), trials=state.trials + 1)
        stuck = ((trial.distance == 0) & ~state.detouring) | (following.trials >= MAX_TRIALS)
        return Update(following, halt=stalled_if(stuck))


def rescaled(sizes: Array, least: Array, point: Point) -> Array:
    """The scale of each variable: its size in the model, but not so small that it could leap onto a plateau."""
    relative = largest(sizes * point.x) / jnp.maximum(jnp.abs(point.x), 1)
    scale = jnp.maximum(jnp.maximum(sizes, least), relative)
    return jnp.where(scale > 0, scale, jnp.sqrt(or_one(point.steepness) / or_one(point.extent)))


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
    model, radius, origin, *_ = lax.stop_gradient(state)
    flat = jnp.abs(model.curvatures) <= model.floor
    curvatures = jnp.where(flat, model.floor, model.curvatures)
    # A slope that is only rounding error would send x wandering along a valley of minimisers.
    noise = flat & (jnp.abs(model.slopes) <= model.floor / 32 * norm(model.scale * origin))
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
