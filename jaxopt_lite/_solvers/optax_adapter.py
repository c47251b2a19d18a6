"""An optax optimiser as a stochastic solver."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem
from .._data.arrays import finite_part, largest
from .epochs import Batch, Progress, Stochastic


class Walk(NamedTuple):
    x: Array
    subgradient: Any  # of the term at x, if there is one
    optimiser: Any  # its state


def adapted(solver: Any) -> Any:
    """An optax optimiser as a solver; anything else as it is."""
    return Optax(solver) if all(callable(getattr(solver, name, None)) for name in ("init", "update")) else solver


class Optax(Stochastic):
    """Runs the optimiser on the user's own pytree.

    Taking the prox after a preconditioned update would settle at the wrong point. So with a term the optimiser moves
    ``z``, where ``x = prox(z, s)``, and its gradient is the normal map ``∇loss(x) + (z − x)/s`` (Robinson, 1992). That
    is zero just at the solutions, for any ``s`` and any preconditioner, and noise in the gradient does not bias it.
    """

    optimiser: Any

    def _begin(self, problem: Problem, point: Point) -> Walk:
        subgradient = None
        if problem.term is not None:  # from a step so short that x hardly moves
            step = problem.eps**0.5 * self._batches.safe_step(self._batches.order(0), point)
            subgradient = problem.term._gradient_mapping(point.x, point.gradient, step) - point.gradient
        return Walk(point.x, subgradient, self.optimiser.init(problem.layout.unravel(point.x)))

    def _epoch(self, problem: Problem, point: Point, state: Progress, order: Array) -> tuple[Array, Any, Any, float]:
        from optax import with_extra_args_support  # here, because importing optax is slow

        layout, optimiser = problem.layout, with_extra_args_support(self.optimiser)

        def propose(old: Walk, value: Array, gradient: Array, loss: Any) -> tuple[Array, Any]:
            tree, extras = layout.unravel(gradient), {"value": value, "value_fn": lambda x: loss(layout.ravel(x))}
            move, new = optimiser.update(tree, old.optimiser, layout.unravel(old.x), grad=tree, **extras)
            return layout.ravel(move), jax.tree.map(_like, new, old.optimiser)

        def update(old: Walk, batch: Batch) -> Walk:
            value, gradient = jax.value_and_grad(batch.loss)(old.x)
            if problem.term is None:
                move, new = propose(old, value, batch.share * gradient, batch.loss)
                return Walk(old.x + move, None, new)
            move, new = propose(old, value, batch.share * (gradient + old.subgradient), batch.loss)
            z = old.x + s * old.subgradient + move
            x = problem.prox(z, s)
            return Walk(x, (z - x) / s, new)

        passes = 1.0
        if problem.term is not None:
            # z − x is stable only if s is at least the optimiser's own step, which a huge gradient brings out.
            huge = (point.steepness + largest(state.method.subgradient) + 1) / problem.eps
            move, _ = propose(state.method, point.value, jnp.full_like(point.x, huge), problem.smooth)
            s = jnp.maximum(self._batches.safe_step(order, point), largest(finite_part(move)) / huge)
            passes += self._batches.probing_passes
        end = self._batches.fold(order, update, state.method)
        return end.x, end, largest(end.x - point.x), passes


def _like(new: Any, old: Any) -> Any:
    """A loop must keep its dtypes, which a float64 schedule could widen."""
    return jnp.asarray(new, jnp.asarray(old).dtype)
