"""The scaled trust region ``‖scale·step‖ ≤ radius`` (Moré, 1978), for Newton and Levenberg–Marquardt."""

import functools
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import MAX_TRIALS, Proposal, Solver, Update
from ..._data.arrays import clip, finite_part, inner, largest, norm, or_one
from ..._jax.autodiff import with_derivative_of
from ..._jax.backend import dot
from ..._jax.control import select, when
from ..._problems.composite import Composite
from ..gain_ratio import ACCEPTED_RATIO, HIGH_RATIO, LOW_RATIO, gain_ratio
from .subproblem import QuadraticModel, implicit_step, solve_subproblem

C = TypeVar("C", bound=Composite)

_EXACT_RATIO = 1e-4  # with a gain ratio within this of 1, the model is as good as exact

# The next radius, as a multiple of the step's length.
_GROWTH = 2  # after a high ratio
_EXACT_GROWTH = 100  # after an exact one
_LOW_SHRINK = 0.5  # after a low one
_REJECTED_SHRINK = 0.25

_INTERIOR = 0.9  # a step within this fraction of the radius was not limited by it
_MAX_RETRY_RADIUS = 10  # after a rejection, relative to ‖scale·x‖


class TrustRegionState(NamedTuple):
    model: QuadraticModel
    is_stale: Array  # whether the model has yet to be formed at this point. Its scale is then a lower bound
    radius: Array
    is_first: Array  # whether the first radius has yet to be chosen
    trials: Array  # rejected since the last step
    escape: Array  # a move from the stopping rule
    is_escaping: Array  # whether that move is the next trial
    fallback: Array  # the usual first radius while a longer one is on trial, and otherwise 0
    triangle: Any = None  # R in the QR factorisation of [J r] at the last trial, if the model is formed from that


class TrustRegion(Solver[C]):
    """A method that minimises a quadratic model within a radius. A subclass supplies the model."""

    # The first radius, as a fraction of ‖scale·x‖. Larger ones fail on more of the standard test problems.
    _first_radius_fraction: ClassVar[float]
    # Whether to try a radius of ‖scale·x‖ before that. The step must then agree closely with the model.
    _tries_longer_first: ClassVar[bool] = False

    @abstractmethod
    def _model(self, problem: C, point: Point, state: TrustRegionState) -> QuadraticModel:
        """The model at a point. ``state.model.scale`` is a lower bound on its scale."""

    @abstractmethod
    def _equations(self, problem: C, point: Point, scale: Array) -> tuple[Array, Array]:
        """The same model as a scaled Hessian and gradient. Unlike its eigenvectors, they can be differentiated."""

    def _first_radius(self, model: QuadraticModel, point: Point) -> Array:
        return self._first_radius_fraction * _scaled_norm(model, point)

    def _rank(self, problem: C, x: Array) -> int:
        """The number of directions in the model."""
        return x.size

    def _init(self, problem: C, point: Point, warm: TrustRegionState | None) -> TrustRegionState:
        return TrustRegionState(
            model=QuadraticModel.zero(point.x, self._rank(problem, point.x)),
            is_stale=jnp.bool_(True),
            radius=jnp.zeros_like(point.value) if warm is None else finite_part(warm.radius),
            is_first=jnp.bool_(True),
            trials=jnp.int32(0),
            escape=jnp.zeros_like(point.x),
            is_escaping=jnp.bool_(False),
            fallback=jnp.zeros_like(point.value),
        )

    def _with_model(self, problem: C, point: Point, state: TrustRegionState) -> TrustRegionState:
        model = self._model(problem, point, state)
        radius = jnp.where(state.is_first, jnp.maximum(self._first_radius(model, point), state.radius), state.radius)
        if self._tries_longer_first:
            longer = state.is_first * _scaled_norm(model, point)
            state = state._replace(fallback=jnp.where(longer > radius, radius, 0))
            radius = jnp.maximum(radius, longer)
        return state._replace(model=model, is_stale=jnp.bool_(False), radius=radius, is_first=jnp.bool_(False))

    def _propose(self, problem: C, point: Point, state: TrustRegionState) -> Proposal:
        # Formed here, the model is compiled once, and is not formed at all at the last point.
        state = when(state.is_stale, functools.partial(self._with_model, problem, point), state)
        step = with_derivative_of(_differentiable_step, _step, self, problem, point, state.model, state.radius)
        x = point.x + jnp.where(state.is_escaping, state.escape, step / state.model.scale)
        bounds = problem.bounds(x)
        return Proposal(x if bounds is None else clip(x, *bounds), state)

    def _accepts(self, problem: Composite, state: TrustRegionState, trial: Trial) -> Array:
        is_tentative = (state.fallback > 0) & (_scaled_length(state.model, trial) > state.fallback)
        least_ratio = jnp.where(is_tentative, HIGH_RATIO, ACCEPTED_RATIO)
        return jnp.where(state.is_escaping, trial.change < 0, _ratio(state.model, trial) > least_ratio)

    def _update(self, problem: C, state: TrustRegionState, trial: Trial) -> Update:
        ratio = _ratio(state.model, trial)
        length = _scaled_length(state.model, trial)
        is_high = state.is_escaping | (ratio > HIGH_RATIO)
        is_low = ~state.is_escaping & (ratio < LOW_RATIO)
        is_exact = ~state.is_escaping & (abs(ratio - 1) < _EXACT_RATIO)

        radius = jnp.where(state.radius < jnp.inf, state.radius, length)
        growth = jnp.where(is_exact, _EXACT_GROWTH, jnp.where(is_high, _GROWTH, 0))
        radius = jnp.where(is_low, _LOW_SHRINK * length, jnp.maximum(radius, growth * length))

        # The scale never decreases, as in Moré's method, except after an interior step with a high ratio.
        may_shrink = is_high & (length < _INTERIOR * state.radius)
        next_state = state._replace(
            model=state.model._replace(scale=jnp.where(may_shrink, 0, state.model.scale)),
            is_stale=jnp.bool_(True),
            radius=radius,
            trials=jnp.int32(0),
            is_escaping=jnp.bool_(False),
        )
        return Update(next_state, trial.distance, evaluations=trial.point.x.size)

    def _backtrack(self, problem: Composite, state: TrustRegionState, trial: Trial) -> Update:
        radius = _REJECTED_SHRINK * jnp.fmin(_scaled_length(state.model, trial), state.radius)
        radius = jnp.fmin(radius, _MAX_RETRY_RADIUS * _scaled_norm(state.model, trial.origin))
        radius = jnp.where(state.fallback > 0, jnp.minimum(radius, state.fallback), radius)
        retried = state._replace(radius=radius, trials=state.trials + 1, fallback=jnp.zeros_like(radius))
        next_state = select(state.is_escaping, state._replace(is_escaping=jnp.bool_(False)), retried)
        has_stalled = ((trial.distance == 0) & ~state.is_escaping) | (next_state.trials >= MAX_TRIALS)
        return Update(next_state, status=status_if(has_stalled, Status.STALLED))

    def _escape(self, problem: Composite, point: Point, state: TrustRegionState, move: Array) -> TrustRegionState:
        return state._replace(escape=move, is_escaping=jnp.bool_(True), trials=jnp.int32(0))


def variable_scales(jacobi_scale: Array, least_scale: Array, point: Point) -> Array:
    """The scale of each variable: ``jacobi_scale``, which is ``√|Hᵢᵢ|``, with a lower bound.

    The bound keeps a variable with little curvature from leaping onto a plateau.
    """
    relative = largest(jacobi_scale * point.x) / jnp.maximum(jnp.abs(point.x), 1)
    scale = jnp.maximum(jnp.maximum(jacobi_scale, least_scale), relative)
    return jnp.where(scale > 0, scale, jnp.sqrt(or_one(point.grad_norm) / or_one(point.x_norm)))


def _scaled_norm(model: QuadraticModel, point: Point) -> Array:
    """``‖scale·x‖``, or if ``x`` is zero, a radius that lets any variable move by 1."""
    size = norm(model.scale * point.x)
    return jnp.where(size > 0, size, largest(model.scale))


def _scaled_length(model: QuadraticModel, trial: Trial) -> Array:
    return norm(model.scale * (trial.point.x - trial.origin.x))


def _ratio(model: QuadraticModel, trial: Trial) -> Array:
    """The gain ratio of the step after rounding and projection."""
    model, trial = lax.stop_gradient((model, trial))
    coordinates = dot(model.scale * (trial.point.x - trial.origin.x), model.vectors)
    predicted = trial.slope_init + inner(model.curvatures * coordinates, coordinates) / 2
    return gain_ratio(-trial.change, -predicted)


def _step(solver: TrustRegion[C], problem: C, point: Point, model: QuadraticModel, radius: Array) -> Array:
    return solve_subproblem(model, radius, point.x).step


def _differentiable_step(
    solver: TrustRegion[C], problem: C, point: Point, model: QuadraticModel, radius: Array
) -> Array:
    found = solve_subproblem(*lax.stop_gradient((model, radius, point.x)))
    return implicit_step(found, *solver._equations(problem, point, model.scale), radius)
