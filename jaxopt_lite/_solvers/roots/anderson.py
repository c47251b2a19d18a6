"""Anderson acceleration (Anderson, 1965; Walker and Ni, 2011).

For a map ``g`` with residual ``f``, the next point is ``g(x) − ΔGᵀγ``, where ``γ`` minimises ``‖f(x) − ΔFᵀγ‖``. The
rows of ``ΔF`` and ``ΔG`` are the changes in ``f`` and ``g`` over the last few steps.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._core.stopping.stall import PATIENCE, Progress
from ..._data import checks
from ..._data.arrays import divide, finite_part, fused_dot, inner, largest, norm, or_one, with_entry
from ..._linalg.mixing import mixing_coefficients
from ..._problems.equations import ROUNDINGS, Equations, RootPoint

_PROGRESS = 0.5  # a residual that falls to this fraction of the reference norm resets the back-off


class Secants(NamedTuple):
    """A ring of secant pairs, each divided by the largest residual entry at either end of its step."""

    residuals: Array  # ΔF
    images: Array  # ΔG
    gram: Array  # ΔF ΔFᵀ
    products: Array  # ΔF f
    added: Array  # the number of pairs so far

    @staticmethod
    def empty(memory: int, x: Array) -> "Secants":
        shapes = (memory, x.size), (memory, x.size), (memory, memory), memory
        residuals, images, gram, products = (jnp.zeros(shape, x.dtype) for shape in shapes)
        return Secants(residuals, images, gram, products, jnp.int32(0))

    def add(self, origin: RootPoint, point: RootPoint, image_change: Array) -> "Secants":
        """Replace the oldest pair. One pass over the rows serves the Gram matrix and the products."""
        memory = len(self.gram)
        if not memory:
            return self
        scale = lax.stop_gradient(or_one(jnp.maximum(origin.max_residual, point.max_residual)))
        change = (point.residual - origin.residual) / scale
        row = self.added % memory
        is_new = jnp.arange(memory) == row
        residuals = with_entry(self.residuals, row, change)
        column = fused_dot(residuals, change)
        return Secants(
            residuals,
            images=with_entry(self.images, row, image_change / scale),
            gram=jnp.where(is_new, column[:, None], jnp.where(is_new[:, None], column, self.gram)),
            products=jnp.where(is_new, inner(change, point.residual), self.products + scale * column),
            added=self.added + 1,
        )


class AndersonState(NamedTuple):
    secants: Secants
    image: Array  # of the current point, under the map
    trial_image: Array
    step: Array  # turns the equations of `root` into the map x − step·fun(x)
    plain_steps: Array  # of fixed-point iteration, to take before the next accelerated step
    backoff: Array  # the number of plain steps after the next rejection
    reference_norm: Array  # of the residual, when it last made progress
    progress: Progress  # of that norm
    was_near_root: Array  # at the point of least norm. Only then can rounding be what stops the progress


class Anderson(Solver[Equations]):
    """Anderson acceleration, the default of `fixed_point`. It needs no derivative, and takes bounds.

    Each step combines the last few images of the map. One that raises the residual is replaced by plain fixed-point
    steps, so the method converges on a contraction. In `root`, the map is ``x − step·fun(x)``, with a step that is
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

    def _init(self, problem: Equations, point: RootPoint, warm: None) -> AndersonState:
        x = point.x
        step = jnp.ones_like(point.value) if problem.is_map else _inverse_slope(problem, point)
        image = problem.output(x) if problem.is_map else x - step * point.residual
        return AndersonState(
            secants=Secants.empty(min(self.memory, x.size), x),
            image=image,
            trial_image=image,
            step=step,
            plain_steps=jnp.int32(1),
            backoff=jnp.int32(1),
            reference_norm=point.norm,
            progress=Progress.start(point.norm),
            was_near_root=jnp.bool_(False),
        )

    def _propose(self, problem: Equations, point: RootPoint, state: AndersonState) -> Proposal:
        x = state.image
        if self.memory:
            gamma = mixing_coefficients(state.secants.gram, state.secants.products, problem.eps)
            gamma = jnp.where(state.plain_steps > 0, 0, gamma)
            x -= sum(gamma[i] * state.secants.images[i] for i in range(len(gamma)))  # in one pass, unlike a product
        x = problem.feasible(x)
        if not problem.is_map:
            value, residual = problem.evaluate_trial(x, point)
            return Proposal(x, state._replace(trial_image=x - state.step * residual), (value, residual))
        image = problem.output(x)  # x − residual would be accurate only to the rounding of x
        return Proposal(x, state._replace(trial_image=image), (point.value, x - image))

    def _is_accelerated(self, state: AndersonState) -> Array:
        return (state.plain_steps == 0) & (self.memory > 0)

    def _accepts(self, problem: Equations, state: AndersonState, trial: Trial) -> Array:
        # Far enough out, any residual of a map is lost in rounding.
        rounding = ROUNDINGS * problem.eps * trial.point.x_norm
        is_lost = ~trial.is_short & (rounding > abs(state.step) * trial.origin.max_residual)
        return jnp.where(self._is_accelerated(state), (trial.change < 0) & ~is_lost, trial.point.finite)

    def _update(self, problem: Equations, state: AndersonState, trial: Trial) -> Update:
        point = trial.point
        residual_norm = point.norm
        has_progressed = residual_norm <= _PROGRESS * state.reference_norm
        progress = state.progress.after_step(residual_norm)
        next_state = state._replace(
            secants=state.secants.add(trial.origin, point, state.trial_image - state.image),
            image=state.trial_image,
            plain_steps=jnp.maximum(state.plain_steps - 1, 0),
            backoff=jnp.where(has_progressed, 1, state.backoff),
            reference_norm=jnp.where(has_progressed, residual_norm, state.reference_norm),
            progress=progress,
            was_near_root=jnp.where(progress.idle_steps == 0, problem.may_be_solved(point), state.was_near_root),
        )
        has_stalled = (trial.distance == 0) | (state.was_near_root & (progress.idle_steps >= PATIENCE))
        is_diverging = problem.eps * residual_norm > state.reference_norm
        return Update(next_state, trial.distance, status_if(has_stalled | is_diverging, Status.STALLED))

    def _backtrack(self, problem: Equations, state: AndersonState, trial: Trial) -> Update:
        # Longer and longer plain runs lead out of a minimum of the residual that is no fixed point.
        next_state = state._replace(plain_steps=state.backoff, backoff=2 * state.backoff)
        return Update(next_state, status=status_if(~self._is_accelerated(state), Status.NONFINITE))


def _inverse_slope(problem: Equations, point: RootPoint) -> Array:
    """``±‖f‖ / ‖Jf‖`` for the residual ``f``, with the sign of ``fᵀJf``, by a finite difference."""
    direction = divide(point.residual, point.max_residual)
    move = problem.feasible(point.x + problem.eps**0.5 * or_one(point.x_norm) * direction) - point.x
    change = problem.residual(point.x + move) - point.residual
    step = finite_part(divide(norm(move), norm(change)))
    is_decreasing = inner(divide(change, largest(change)), move) < 0
    return jnp.where(is_decreasing, -1, 1) * or_one(step)
