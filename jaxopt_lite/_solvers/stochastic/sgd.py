"""Stochastic gradient descent, with the momentum and the averaging of Polyak."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point
from ..._core.solver import step_size_at
from ..._data import checks
from ..._data.arrays import divide
from ..._problems.composite import Composite
from .batches import Batch
from .epochs import Epoch, EpochState, Stochastic


class SGDState(NamedTuple):
    x: Array
    velocity: Array | None
    deviations: Array | None  # Σ(x − x̄) over this epoch's iterates, where x̄ is the mean before the epoch


class SGD(Stochastic):
    """``v ← momentum·v + ∇loss(x, batch)``, then ``x ← prox(x − η·v, η)``. It is for `minimize_stochastic`.

    With a term, ``v`` is then reset to ``(old x − new x)/η``, so that momentum does not outweigh the term.

    Args:
        step: A fixed ``η``, or a schedule such as optax's: a function from the number of batches taken to ``η``.
        momentum: The fraction of the velocity that is kept, from 0 up to but not including 1.
        average: Whether to report the mean of all the iterates, in which their noise cancels, and not the last.

    >>> loss = lambda x, rows: jnp.mean((x - rows) ** 2) / 2
    >>> solver = jl.SGD(lambda t: 1 / (t + 1))
    >>> result = jl.minimize_stochastic(loss, 0.0, jnp.arange(8.0), key=jax.random.key(0), solver=solver, batch_size=2)
    >>> round(float(result.x), 3)
    3.5
    """

    step: Any
    momentum: Any = 0
    average: bool = False

    def __post_init__(self) -> None:
        momentum = checks.scalar("momentum", self.momentum, lambda m: (m >= 0) & (m < 1), "at least 0 and below 1")
        # The integer 0 is static, and so spares the velocity.
        momentum = 0 if isinstance(self.momentum, int) else momentum
        checks.assign(self, step=checks.step_or_schedule(self.step), momentum=momentum)

    def _init_method(self, problem: Composite, point: Point) -> SGDState:
        velocity = None if isinstance(self.momentum, int) else jnp.zeros_like(point.x)
        return SGDState(point.x, velocity, deviations=None)

    def _epoch(self, problem: Composite, point: Point, state: EpochState, order: Array) -> Epoch:
        count = self._batches.count

        def step_size(index: Any) -> Array:
            return step_size_at(self.step, state.epochs * count + index, point.x)

        def update(old: SGDState, batch: Batch) -> SGDState:
            step = step_size(batch.number)
            velocity = batch.fraction * jax.grad(batch.loss)(old.x)
            if old.velocity is not None:
                velocity += self.momentum * old.velocity
            x = problem.prox(old.x - step * velocity, batch.fraction * step)
            if problem.term is not None:
                velocity = divide(old.x - x, step)
            return SGDState(
                x,
                None if old.velocity is None else velocity,
                None if old.deviations is None else old.deviations + (x - point.x),
            )

        start = state.method._replace(deviations=jnp.zeros_like(point.x) if self.average else None)
        end = self._batches.fold(order, update, start)
        x = problem.feasible(point.x + end.deviations / count / (state.epochs + 1)) if self.average else end.x
        return Epoch(x, end._replace(deviations=None), step_size(count - 1), passes=1)
