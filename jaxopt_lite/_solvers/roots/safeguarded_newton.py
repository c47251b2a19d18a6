"""The globalisation of Newton's method for equations, dense or matrix-free.

A step that does not lower the residual is shortened, and then bent towards steepest descent by the damping of Levenberg
and Marquardt, which acts as a trust region. Descent can stagnate at a minimum of the residual that is no root. Full
Newton steps are not drawn to one, so an escape follows: a run of full steps that may raise the residual. Then descent
resumes.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._core.stopping.stall import Progress
from ..._data.arrays import finite_part, inner, largest, reductions, uniform_pattern
from ..._jax.control import select, when
from ..._problems.equations import Equations, RootPoint, extrapolated_error
from ..gain_ratio import ACCEPTED_RATIO, HIGH_RATIO, LOW_RATIO, gain_ratio

_SHRINK = 1 / 4  # of the length of a rejected Newton step
_MIN_LENGTH = 1 / 16  # a step that fails at this length is damped instead
_OVERSHOOT = 1e3  # a step that multiplies the residual by this is shortened further, as an exponential needs

# Damping is relative to a Jacobian whose entries are at most about 1.
_FIRST_DAMPING = 1e-2
_MAX_DAMPING = 1e10
_DAMPING_FACTOR = 8

# Descent has stagnated if _PATIENCE steps leave more than the fraction _PROGRESS of the residual.
_PATIENCE = 10
_PROGRESS = 0.9
_ESCAPED = 0.5  # an escape has succeeded at this fraction of the residual at which descent stagnated
_PERTURBATION = 0.1  # relative to x. It replaces a full step that is zero, as at a maximum of the residual


class Direction(NamedTuple):
    """A step ``p``, and the model ``‖r + t·Jp‖²`` along it. ``r`` and ``J`` are weighted so that ``‖r‖ = 1``."""

    vector: Array  # p
    weights: Array  # on the equations
    slope: Array  # rᵀJp
    curvature: Array  # ‖Jp‖²

    @staticmethod
    def of(vector: Array, weights: Array, residual: Array, change: Array) -> "Direction":
        """``residual`` is ``r`` and ``change`` is ``Jp``, both already weighted."""
        slope, curvature = reductions([residual * change, change * change], [])
        return Direction(finite_part(vector), *lax.stop_gradient((weights, slope, curvature)))

    def predicted(self, length: Any) -> Array:
        """The model's decrease at ``t = length``."""
        return -length * (2 * self.slope + length * self.curvature)


class NewtonState(NamedTuple):
    direction: Direction
    memory: Any  # of the subclass
    is_stale: Array  # whether the direction has yet to be found
    length: Array  # of the next trial, as a fraction of the direction
    damping: Array  # 0 for a Newton step
    next_damping: Array  # to use when a Newton step next fails
    products: Array  # with the Jacobian, not yet counted
    progress: Progress  # of the residual's norm
    full_steps: Array  # left in this escape
    stagnation_norm: Array  # the least norm at which descent has stagnated
    escapes: Array  # since that norm was last halved


class SafeguardedNewton(Solver[Equations]):
    """Newton's method with backtracking, damping and escapes. A subclass solves the linear system."""

    _terms = "bounds"
    _escape_steps: ClassVar[int]  # the full steps in an escape
    _max_escapes: ClassVar[int]  # that may fail in a row

    @property
    def _monotone(self) -> bool:
        return False

    @abstractmethod
    def _direction(
        self, problem: Equations, point: RootPoint, damping: Array, memory: Any
    ) -> tuple[Direction, Any, Any]:
        """The step, the next memory, and the products with the Jacobian that they took."""

    def _init_memory(self, problem: Equations, point: RootPoint) -> Any:
        return None

    def _init(self, problem: Equations, point: RootPoint, warm: None) -> NewtonState:
        zeros = jnp.zeros_like(point.x)
        zero = jnp.zeros_like(point.value)
        return NewtonState(
            direction=Direction(zeros, zeros, zero, zero),
            memory=self._init_memory(problem, point),
            is_stale=jnp.bool_(True),
            length=zero + 1,
            damping=zero,
            next_damping=zero + _FIRST_DAMPING,
            products=jnp.int32(0),
            progress=Progress.start(point.norm),
            full_steps=jnp.int32(0),
            stagnation_norm=zero + jnp.inf,
            escapes=jnp.int32(0),
        )

    def _propose(self, problem: Equations, point: RootPoint, state: NewtonState) -> Proposal:
        def with_direction(state: NewtonState) -> NewtonState:
            direction, memory, products = self._direction(problem, point, state.damping, state.memory)
            return state._replace(direction=direction, memory=memory, products=state.products + products)

        state = when(state.is_stale, with_direction, state)
        is_stationary = (state.full_steps > 0) & (state.direction.curvature == 0)
        signed_size = jnp.where(state.escapes % 2 == 1, _PERTURBATION, -_PERTURBATION).astype(point.x.dtype)
        perturbation = signed_size * problem.variable_scales(point) * (2 + uniform_pattern(point.x, 0))
        x = point.x + state.length * jnp.where(is_stationary, perturbation, state.direction.vector)
        return Proposal(problem.feasible(x), state)

    def _accepts(self, problem: Equations, state: NewtonState, trial: Trial) -> Array:
        has_moved = trial.point.finite & jnp.isfinite(trial.point.x_norm) & (trial.distance > 0)
        return has_moved & ((state.full_steps > 0) | (_ratio(state, trial) > ACCEPTED_RATIO))

    def _update(self, problem: Equations, state: NewtonState, trial: Trial) -> Update:
        ratio = _ratio(state, trial)
        norm = trial.point.norm
        is_escaping = state.full_steps > 0
        reduced_damping = jnp.maximum(state.damping / _DAMPING_FACTOR, problem.eps)
        next_damping = jnp.where(ratio > HIGH_RATIO, reduced_damping, state.damping)
        (reference_norm,) = state.progress.references
        goal = jnp.where(is_escaping, jnp.inf, _PROGRESS * reference_norm)
        next_state = state._replace(
            is_stale=jnp.bool_(True),
            length=jnp.ones_like(state.length),
            damping=jnp.where(ratio > LOW_RATIO, 0, 2 * state.damping),
            next_damping=jnp.where(state.damping > 0, next_damping, state.next_damping),
            products=jnp.int32(0),
            progress=state.progress.after_step(norm, goals=(goal,)),
            full_steps=jnp.where(is_escaping & (norm > _ESCAPED * state.stagnation_norm), state.full_steps - 1, 0),
        )
        weighted_norm = jnp.sqrt(_weighted_squares(state, trial))
        point = trial.point.with_error_below(extrapolated_error(trial.distance, 1, weighted_norm))
        point = _with_damped_error(state, trial.origin, point)
        next_state, gives_up = self._escape_if(next_state.progress.idle_steps >= _PATIENCE, point, next_state)
        return Update(next_state, trial.distance, status_if(gives_up, Status.STALLED), state.products, point=point)

    def _backtrack(self, problem: Equations, state: NewtonState, trial: Trial) -> Update:
        origin = trial.origin
        overshoots = ~(trial.point.max_residual < _OVERSHOOT * origin.max_residual) & (trial.distance > 0)
        may_shorten = (state.length > _MIN_LENGTH) | (overshoots & (state.length > problem.eps**2))
        shortens = (state.damping == 0) & may_shorten
        damping = jnp.where(state.damping == 0, state.next_damping, _DAMPING_FACTOR * state.damping)
        next_state = state._replace(
            is_stale=~shortens,
            length=jnp.where(shortens, _SHRINK * state.length, 1),
            damping=jnp.where(shortens, 0, damping),
            products=jnp.int32(0),
            full_steps=jnp.where(shortens, state.full_steps, 0),
        )
        has_stagnated = (state.damping > _MAX_DAMPING) | ((state.damping > 0) & (trial.distance == 0))
        next_state, gives_up = self._escape_if(has_stagnated, origin, next_state)

        # A step that would remove most of the residual estimates the error in x. If it is tiny, it failed by rounding.
        step = abs(state.direction.vector)
        is_solving = state.direction.predicted(1) > HIGH_RATIO
        point = origin.with_error_below(jnp.where(is_solving & (state.damping == 0), largest(step), jnp.inf))
        is_tiny = jnp.all(step <= problem.eps**0.5 * problem.variable_scales(origin, problem.tolerance))
        is_done = (is_solving & is_tiny) | (has_stagnated & problem.may_be_solved(point)) | (origin.max_residual == 0)
        status = status_if(gives_up | is_done, Status.STALLED)
        return Update(next_state, status=status, evaluations=state.products, point=point)

    def _escape_if(self, has_stagnated: Array, point: RootPoint, state: NewtonState) -> tuple[NewtonState, Array]:
        """Start an escape if descent has stagnated. The second result says to give up, since too many have failed."""
        norm = point.norm
        escapes = jnp.where(norm < _ESCAPED * state.stagnation_norm, 1, state.escapes + 1)
        escaping = state._replace(
            damping=jnp.zeros_like(norm),
            next_damping=jnp.full_like(norm, _FIRST_DAMPING),
            progress=state.progress.resumed(),
            full_steps=jnp.int32(self._escape_steps),
            stagnation_norm=jnp.minimum(norm, state.stagnation_norm),
            escapes=escapes,
        )
        return select(has_stagnated, escaping, state), has_stagnated & (escapes > self._max_escapes)


def _with_damped_error(state: NewtonState, origin: RootPoint, point: RootPoint) -> RootPoint:
    """Let the estimated error fall no faster than the residual, since a damped step ignores the flattest directions."""
    fraction_left = jnp.minimum(point.norm / origin.norm, 1)
    least = finite_part(fraction_left * origin.error)  # the error is inf until a step has given an estimate
    error = jnp.maximum(point.error, jnp.where(state.damping > 0, lax.stop_gradient(least), 0))
    return point._replace(error=error)


def _weighted_squares(state: NewtonState, trial: Trial) -> Array:
    """The squared norm of the weighted residual."""
    weighted = lax.stop_gradient(state.direction.weights * trial.point.residual)
    return inner(weighted, weighted)


def _ratio(state: NewtonState, trial: Trial) -> Array:
    return gain_ratio(1 - _weighted_squares(state, trial), state.direction.predicted(state.length))
