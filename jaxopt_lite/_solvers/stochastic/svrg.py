"""Stochastic variance-reduced gradient (Johnson and Zhang, 2013), with the prox of Xiao and Zhang (2014)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import MAX_TRIALS, Update
from ..._data import checks
from ..._problems.composite import Composite
from .batches import Batch
from .epochs import Epoch, EpochState, Stochastic

_TAPER = 0.5  # the fraction of an epoch over which an automatic step falls to zero
_MAX_REJECTIONS = MAX_TRIALS // 4
# Factors on the automatic step.
_FIRST_SHRINK = 0.5  # after one rejected epoch
_SHRINK = 0.2  # after more, or after one that is not finite
_GROWTH = 1.2  # after an accepted one


class Damping(NamedTuple):
    factor: Array  # on the step that the curvature suggests
    rejections: Array  # since the last accepted epoch


class SVRG(Stochastic):
    """``x ← prox(x − η·(∇loss(x, batch) − ∇loss(x̃, batch) + ∇loss(x̃, data)), η)``, for `minimize_stochastic`.

    ``x̃`` is the point at which the epoch began. The noise vanishes at the solution, so a strongly convex problem
    converges linearly. An epoch costs three passes over the data.

    Args:
        step: A fixed ``η``. None sets it for each epoch from the curvature of a few batches, and tapers it over the
            epoch's second half. An epoch that raises the value is then done again with a shorter step.

    >>> X, y = jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]), jnp.array([1.0, 2.0, 0.0])
    >>> loss = lambda w, batch: jnp.mean((batch[0] @ w - batch[1]) ** 2)
    >>> key = jax.random.key(0)
    >>> result = jl.minimize_stochastic(loss, jnp.ones(2), (X, y), key=key, solver=jl.SVRG(), batch_size=1)
    >>> print(abs(result.x).round(3))
    [0. 1.]
    """

    step: Any = None

    def __post_init__(self) -> None:
        if self.step is not None:
            checks.assign(self, step=checks.positive("step", self.step))

    @property
    def _monotone(self) -> bool:
        return self.step is None

    def _init_method(self, problem: Composite, point: Point) -> Damping:
        return Damping(jnp.ones_like(point.value), jnp.int32(0))

    def _epoch(self, problem: Composite, point: Point, state: EpochState, order: Array) -> Epoch:
        batches = self._batches
        automatic = self.step is None
        max_step = state.method.factor * batches.safe_step(order, point) if automatic else self.step

        def update(x: Array, batch: Batch) -> Array:
            step = batch.fraction * max_step
            if automatic:  # long steps make the progress, and the short ones after them settle the noise
                batches_left = (batches.count - batch.number).astype(x.dtype)
                step *= jnp.minimum(batches_left / (_TAPER * batches.count), 1)
            gradient = jax.grad(batch.loss)
            return problem.prox(x - step * (gradient(x) - gradient(point.x) + point.gradient), step)

        passes = 2 + automatic * batches.probing_passes
        return Epoch(batches.fold(order, update, point.x), state.method, max_step, passes)

    def _accepts(self, problem: Composite, state: EpochState, trial: Trial) -> Array:
        finite = super()._accepts(problem, state, trial)
        return finite & (trial.change <= trial.rounding) if self.step is None else finite

    def _update(self, problem: Composite, state: EpochState, trial: Trial) -> Update:
        damping = Damping(jnp.minimum(_GROWTH * state.method.factor, 1), jnp.int32(0))
        update = super()._update(problem, state._replace(method=damping), trial)
        return update._replace(status=status_if(trial.distance == 0, Status.STALLED))

    def _backtrack(self, problem: Composite, state: EpochState, trial: Trial) -> Update:
        factor, rejections = state.method
        shrink = jnp.where(trial.point.finite & (rejections == 0), _FIRST_SHRINK, _SHRINK)
        damping = Damping(factor * shrink, rejections + 1)
        update = super()._backtrack(problem, state._replace(method=damping), trial)
        status = status_if(damping.rejections >= _MAX_REJECTIONS, Status.STALLED)
        return update._replace(status=status) if self.step is None else update
