"""Anderson acceleration (Anderson, 1965; Walker and Ni, 2011)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._core.stopping.stall import PATIENCE
from ..._data import checks
from ..._data.arrays import divide, finite_part, fused_dot, inner, largest, norm, or_one, with_entry
from ..._linalg.triangular import solve_by_lu
from ..._problems.equations import ROUNDINGS, Equations

_RIDGE = 16  # in roundings, on a Gram matrix with a unit diagonal
_PROGRESS = 0.5  # a residual that falls to this share of its last mark makes up for any rejections


class Secants(NamedTuple):
    """The changes over the last few steps, a row each, in units of the residual at that step."""

    residuals: Array
    images: Array
    gram: Array  # of the residuals
    products: Array  # of those with the current residual
    added: Array

    @staticmethod
    def empty(memory: int, x: Array) -> "Secants":
        shapes = (memory, x.size), (memory, x.size), (memory, memory), memory
        residuals, images, gram, products = (jnp.zeros(shape, x.dtype) for shape in shapes)
        return Secants(residuals, images, gram, products, jnp.int32(0))

    def add(self, origin: Point, point: Point, image_change: Array) -> "Secants":
        """In place of the oldest. One pass over the rows serves the Gram matrix and the products."""
        if not len(self.gram):
            return self
        unit = lax.stop_gradient(or_one(jnp.maximum(origin.grad_norm, point.grad_norm)))
        row, change = self.added % len(self.gram), (point.gradient - origin.gradient) / unit
        residuals, is_new = with_entry(self.residuals, row, change), jnp.arange(len(self.gram)) == row
        column = fused_dot(residuals, change)
        return Secants(
            residuals,
            images=with_entry(self.images, row, image_change / unit),
            gram=jnp.where(is_new, column[:, None], jnp.where(is_new[:, None], column, self.gram)),
            products=jnp.where(is_new, inner(change, point.gradient), self.products + unit * column),
            added=self.added + 1,
        )

    def shares(self, eps: float) -> Array:
        """The combination of the changes that comes nearest to the residual."""
        squares = lax.stop_gradient(jnp.diagonal(self.gram))
        unit = jnp.where(squares > 0, lax.rsqrt(or_one(squares)), 0)
        gram = self.gram * unit * unit[:, None] + _RIDGE * eps * jnp.eye(len(unit), dtype=unit.dtype)
        return finite_part(unit * solve_by_lu(gram, unit * self.products))


class Mixing(NamedTuple):
    secants: Secants
    image: Array  # of the current point, under the map
    trial_image: Array
    step: Array  # that makes a map of other equations: x − step·fun(x)
    plain_steps: Array  # to take before the next accelerated one
    pause: Array  # the number of those after the next rejection
    mark: Array  # the norm of the residual, when it last made progress
    least: Array  # the least norm so far
    idle_steps: Array  # counted from 1 at the point with that norm, if it was near a root. Otherwise it stays 0


class Anderson(Solver[Equations]):
    """Anderson acceleration, the default of `fixed_point`. It needs no derivative, and takes bounds.

    It mixes the last few images of the map. A mixture that raises the residual is rejected, and plain steps are taken
    in its place, so it converges on a contraction. In `root`, the map is ``x − step·fun(x)``, with a step that is
    measured once, at the start, which suits only mildly nonlinear equations.

    Args:
        memory: The number of past steps to mix. 0 is plain iteration.

    >>> print(f"{jl.fixed_point(jnp.cos, 1.0, solver=jl.Anderson(memory=0)).x:.4f}")
    0.7391
    """

    memory: int = 5

    _terms = "bounds"

    def __post_init__(self) -> None:
        checks.assign(self, memory=checks.count("memory", self.memory, 0))

    @property
    def _monotone(self) -> bool:
        return False

    def _init(self, problem: Equations, point: Point, warm: None) -> Mixing:
        x, secants = point.x, Secants.empty(min(self.memory, point.x.size), point.x)
        step = jnp.ones_like(point.value) if problem.is_map else _natural_step(problem, point)
        image = problem.output(x) if problem.is_map else x - step * point.gradient
        one, start = jnp.int32(1), point.details.norm
        return Mixing(
            secants, image, image, step, plain_steps=one, pause=one, mark=start, least=start, idle_steps=0 * one
        )

    def _propose(self, problem: Equations, point: Point, state: Mixing) -> Proposal:
        x = state.image
        if self.memory:
            shares = jnp.where(state.plain_steps > 0, 0, state.secants.shares(problem.eps))
            x -= sum(shares[i] * state.secants.images[i] for i in range(len(shares)))  # in one pass, unlike a product
        x = problem.feasible(x)
        if not problem.is_map:
            value, residual = problem.evaluate_trial(x, point)
            return Proposal(x, state._replace(trial_image=x - state.step * residual), (value, residual))
        image = problem.output(x)  # which ``x − residual`` would give only to the digits of x
        return Proposal(x, state._replace(trial_image=image), (point.value, x - image))

    def _is_accelerated(self, state: Mixing) -> Array:
        return (state.plain_steps == 0) & (self.memory > 0)

    def _accepts(self, problem: Equations, state: Mixing, trial: Trial) -> Array:
        # Far enough out, any residual of a map is lost in rounding.
        is_lost = ~trial.is_short & (
            ROUNDINGS * problem.eps * trial.point.x_norm > abs(state.step) * trial.origin.grad_norm
        )
        return jnp.where(self._is_accelerated(state), (trial.change < 0) & ~is_lost, trial.point.finite)

    def _update(self, problem: Equations, state: Mixing, trial: Trial) -> Update:
        point = trial.point
        secants = state.secants.add(trial.origin, point, state.trial_image - state.image)
        has_progressed = point.details.norm <= _PROGRESS * state.mark
        following = state._replace(
            secants=secants,
            image=state.trial_image,
            plain_steps=jnp.maximum(state.plain_steps - 1, 0),
            pause=jnp.where(has_progressed, 1, state.pause),
            mark=jnp.where(has_progressed, point.details.norm, state.mark),
            least=jnp.minimum(point.details.norm, state.least),
            idle_steps=jnp.where(
                point.details.norm < state.least,
                problem.may_be_solved(point),
                state.idle_steps + (state.idle_steps > 0),
            ),
        )
        is_stuck = (trial.distance == 0) | (following.idle_steps > PATIENCE)  # in the rounding errors of the map
        is_diverging = problem.eps * point.details.norm > state.mark
        return Update(following, trial.distance, status_if(is_stuck | is_diverging, Status.STALLED))

    def _backtrack(self, problem: Equations, state: Mixing, trial: Trial) -> Update:
        # Longer and longer plain runs lead out of a minimum of the residual that is no fixed point.
        following = state._replace(plain_steps=state.pause, pause=2 * state.pause)
        return Update(following, status=status_if(~self._is_accelerated(state), Status.NONFINITE))


def _natural_step(problem: Equations, point: Point) -> Array:
    """One over the slope of the residual along itself, with its sign, by a difference."""
    direction = divide(point.gradient, point.grad_norm)
    move = problem.feasible(point.x + problem.eps**0.5 * or_one(point.x_norm) * direction) - point.x
    change = problem.residual(point.x + move) - point.gradient
    step = finite_part(divide(norm(move), norm(change)))
    return jnp.where(inner(divide(change, largest(change)), move) < 0, -1, 1) * or_one(step)
