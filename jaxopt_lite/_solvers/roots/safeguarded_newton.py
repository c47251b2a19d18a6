"""What the dense and the matrix-free Newton method for equations share: the safeguards round a step.

A step that does not lower the residual is shortened, and then bent towards steepest descent by the damping of Levenberg
and Marquardt, which acts as a trust region. Descent can end at a minimum of the residual that is no root. Plain Newton
steps are not drawn to one, so a run of those follows, and then descent again.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._data.arrays import finite_part, inner, largest, reductions, uniform_pattern
from ..._jax.control import select, when
from ..._problems.equations import Equations, way_left, with_error_below

_ACCEPTED_RATIO, _LOW_RATIO, _HIGH_RATIO = 1e-4, 0.25, 0.75  # of the actual decrease to the predicted one
_SHRINK, _SHORTEST = 1 / 4, 1 / 16  # of a Newton step, before it is damped in place of that
_OVERSHOOT = 1e3  # a step that multiplies the residual by this is shortened further, as an exponential needs
# Damping is relative to a Jacobian whose entries are at most about 1.
_FIRST_DAMPING, _MAX_DAMPING, _DAMPING_FACTOR = 1e-2, 1e10, 8
_PROGRESS, _PATIENCE = 0.9, 10  # descent is stuck if so many steps leave more than this share of the residual
_ESCAPED = 0.5  # a run has succeeded at this share of the residual at which descent was stuck
_NUDGE = 0.1  # relative to x: the move where even a plain step is zero, as at a maximum


class Direction(NamedTuple):
    """A step, and the linear model along it of the weighted residual, whose norm is 1 here."""

    vector: Array
    weights: Array
    slope: Array
    curvature: Array

    @staticmethod
    def of(vector: Array, weights: Array, residual: Array, change: Array) -> "Direction":
        """The last two are weighted already: the residual, and the Jacobian times the step."""
        slope, curvature = reductions([residual * change, change * change], [])
        return Direction(finite_part(vector), *lax.stop_gradient((weights, slope, curvature)))

    def predicted(self, length: Any) -> Array:
        """The decrease in the squared norm."""
        return -length * (2 * self.slope + length * self.curvature)


class Safeguards(NamedTuple):
    direction: Direction
    memory: Any  # of the subclass
    is_stale: Array  # whether the direction has yet to be found
    length: Array
    damping: Array  # 0 for a Newton step
    next_damping: Array  # to use when a Newton step next fails
    products: Array  # with the Jacobian, not yet counted
    mark: Array  # the norm of the residual, when descent last made progress
    slow_steps: Array  # since then
    plain_steps: Array  # left in this run of them
    stuck_norm: Array  # the least at which descent has been stuck
    escapes: Array  # runs since that was halved


class SafeguardedNewton(Solver[Equations]):
    """A subclass solves the linear system."""

    _terms = "bounds"
    _plain_steps: ClassVar[int]  # in a run
    _escapes: ClassVar[int]  # runs in a row that may lead nowhere

    @property
    def _monotone(self) -> bool:
        return False

    @abstractmethod
    def _direction(self, problem: Equations, point: Point, damping: Array, memory: Any) -> tuple[Direction, Any, Any]:
        """The step, the next memory, and the products with the Jacobian that they took."""

    def _init_memory(self, problem: Equations, point: Point) -> Any:
        return None

    def _init(self, problem: Equations, point: Point, warm: None) -> Safeguards:
        zeros, zero, none = jnp.zeros_like(point.x), jnp.zeros_like(point.value), jnp.int32(0)
        return Safeguards(
            direction=Direction(zeros, zeros, zero, zero),
            memory=self._init_memory(problem, point),
            is_stale=jnp.bool_(True),
            length=zero + 1,
            damping=zero,
            next_damping=zero + _FIRST_DAMPING,
            products=none,
            mark=point.details.norm,
            slow_steps=none,
            plain_steps=none,
            stuck_norm=zero + jnp.inf,
            escapes=none,
        )

    def _propose(self, problem: Equations, point: Point, state: Safeguards) -> Proposal:
        def with_direction(state: Safeguards) -> Safeguards:
            direction, memory, products = self._direction(problem, point, state.damping, state.memory)
            return state._replace(direction=direction, memory=memory, products=state.products + products)

        state = when(state.is_stale, with_direction, state)
        is_level = (state.plain_steps > 0) & (state.direction.curvature == 0)
        side = jnp.where(state.escapes % 2 == 1, _NUDGE, -_NUDGE).astype(point.x.dtype)
        nudge = side * problem.typical_sizes(point) * (2 + uniform_pattern(point.x, 0))
        x = point.x + state.length * jnp.where(is_level, nudge, state.direction.vector)
        return Proposal(problem.feasible(x), state)

    def _accepts(self, problem: Equations, state: Safeguards, trial: Trial) -> Array:
        is_a_move = trial.point.finite & jnp.isfinite(trial.point.x_norm) & (trial.distance > 0)
        return is_a_move & ((state.plain_steps > 0) | (_ratio(state, trial) > _ACCEPTED_RATIO))

    def _update(self, problem: Equations, state: Safeguards, trial: Trial) -> Update:
        ratio, norm, is_plain = _ratio(state, trial), trial.point.details.norm, state.plain_steps > 0
        eased = jnp.where(ratio > _HIGH_RATIO, jnp.maximum(state.damping / _DAMPING_FACTOR, problem.eps), state.damping)
        has_progressed = is_plain | (norm < _PROGRESS * state.mark)
        following = state._replace(
            is_stale=jnp.bool_(True),
            length=jnp.ones_like(state.length),
            damping=jnp.where(ratio > _LOW_RATIO, 0, 2 * state.damping),
            next_damping=jnp.where(state.damping > 0, eased, state.next_damping),
            products=jnp.int32(0),
            mark=jnp.where(has_progressed, norm, state.mark),
            slow_steps=jnp.where(has_progressed, 0, state.slow_steps + 1),
            plain_steps=jnp.where(is_plain & (norm > _ESCAPED * state.stuck_norm), state.plain_steps - 1, 0),
        )
        point = with_error_below(trial.point, way_left(trial.distance, 1, jnp.sqrt(_squares(state, trial))))
        point = _with_damped_error(state, trial.origin, point)
        following, gives_up = self._escaping_if(following.slow_steps >= _PATIENCE, point, following)
        return Update(following, trial.distance, status_if(gives_up, Status.STALLED), state.products, point=point)

    def _backtrack(self, problem: Equations, state: Safeguards, trial: Trial) -> Update:
        origin = trial.origin
        overshoots = ~(trial.point.grad_norm < _OVERSHOOT * origin.grad_norm) & (trial.distance > 0)
        shortens = (state.damping == 0) & ((state.length > _SHORTEST) | (overshoots & (state.length > problem.eps**2)))
        damping = jnp.where(state.damping == 0, state.next_damping, _DAMPING_FACTOR * state.damping)
        following = state._replace(
            is_stale=~shortens,
            length=jnp.where(shortens, _SHRINK * state.length, 1),
            damping=jnp.where(shortens, 0, damping),
            products=jnp.int32(0),
            plain_steps=jnp.where(shortens, state.plain_steps, 0),
        )
        is_stuck = (state.damping > _MAX_DAMPING) | ((state.damping > 0) & (trial.distance == 0))
        following, gives_up = self._escaping_if(is_stuck, origin, following)

        # A step that would remove most of the residual says how far the root is. If it is tiny, it failed by rounding.
        step, is_solving = abs(state.direction.vector), state.direction.predicted(1) > _HIGH_RATIO
        point = with_error_below(origin, jnp.where(is_solving & (state.damping == 0), largest(step), jnp.inf))
        is_tiny = jnp.all(step <= problem.eps**0.5 * problem.typical_sizes(origin, problem.tolerance))
        is_done = (is_solving & is_tiny) | (is_stuck & problem.may_be_solved(point)) | (origin.grad_norm == 0)
        return Update(
            following, status=status_if(gives_up | is_done, Status.STALLED), evaluations=state.products, point=point
        )

    def _escaping_if(self, is_stuck: Array, point: Point, state: Safeguards) -> tuple[Safeguards, Array]:
        """The state at the start of a run of plain steps, and whether to give up in place of that."""
        norm = point.details.norm
        escapes = jnp.where(norm < _ESCAPED * state.stuck_norm, 1, state.escapes + 1)
        escaping = state._replace(
            damping=jnp.zeros_like(norm),
            next_damping=jnp.full_like(norm, _FIRST_DAMPING),
            slow_steps=jnp.int32(0),
            plain_steps=jnp.int32(self._plain_steps),
            stuck_norm=jnp.minimum(norm, state.stuck_norm),
            escapes=escapes,
        )
        return select(is_stuck, escaping, state), is_stuck & (escapes > self._escapes)


def _with_damped_error(state: Safeguards, origin: Point, point: Point) -> Point:
    """A damped step is blind to the flattest directions, so the error falls no faster than the residual."""
    share_left = jnp.minimum(point.details.norm / origin.details.norm, 1)
    least = finite_part(share_left * origin.details.error)  # which is inf until a step has given an estimate
    error = jnp.maximum(point.details.error, jnp.where(state.damping > 0, lax.stop_gradient(least), 0))
    return point._replace(details=point.details._replace(error=error))


def _squares(state: Safeguards, trial: Trial) -> Array:
    """The squared norm of the weighted residual."""
    weighted = lax.stop_gradient(state.direction.weights * trial.point.gradient)
    return inner(weighted, weighted)


def _ratio(state: Safeguards, trial: Trial) -> Array:
    predicted = state.direction.predicted(state.length)
    return jnp.where(predicted > 0, (1 - _squares(state, trial)) / predicted, -1)
