"""An optax optimiser as a solver, on the whole objective or on batches. It sees the user's own pytree.

Taking the prox after a preconditioned update would settle at the wrong point. So with a term the optimiser moves
``z``, where ``x = prox(z, s)``, and its gradient is the normal map ``∇fun(x) + (z − x)/s`` (Robinson, 1992). That
is zero just at the solutions, for any ``s`` and any preconditioner, and noise in the gradient does not bias it.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._core.problem import Point, Trial
from ..._core.solver import Proposal, Solver, Update
from ..._data.arrays import finite_part, largest
from ..._data.layout import Layout
from ..._jax.module import PyTree
from ..._problems.composite import Composite
from .batches import Batch
from .epochs import Epoch, EpochState, Stochastic

# The optimisers that are refused, by the class name of their state.
_REFUSED = {
    "LookaheadState": "lookahead is not supported: it keeps two copies of the variables",
    "SAMState": "sam is not supported: it takes gradients at points of its own",
    "HutchinsonState": "sophia is not supported: it needs the objective to estimate a Hessian",
    "DifferentiallyPrivateAggregateState": (
        "dpsgd and differentially_private_aggregate are not supported: they need a gradient for each example"
    ),
    "ScheduleFreeState": "schedule_free optimisers are not supported: their answer is not the point that they move",
}


def is_optax(solver: Any) -> bool:
    return all(callable(getattr(solver, name, None)) for name in ("init", "update"))


class OptaxState(NamedTuple):
    x: Array
    subgradient: Any  # of the term at x, which is (z − x)/s; None if there is no term
    optimiser: Any  # its own state
    is_paused: Array  # whether its last update was exactly zero, as under a schedule that is zero for a while


class Optax(Solver[Composite]):
    """Every update of the optimiser is a step."""

    optimiser: Any

    _max_steps = 100_000
    _terms = "all"

    @property
    def _monotone(self) -> bool:
        return False

    def _init(self, problem: Composite, point: Point, warm: OptaxState | None) -> OptaxState:
        state = _Adapter(self.optimiser, problem).init(point, lambda: problem.scales.step)
        return state if warm is None else state._replace(optimiser=warm.optimiser)

    def _propose(self, problem: Composite, point: Point, state: OptaxState) -> Proposal:
        adapter = _Adapter(self.optimiser, problem)
        value_fn = problem.smooth if problem.term is None else _refuse_line_search
        s = adapter.prox_step(state, point, problem.scales.step, value_fn)
        state = adapter.update(state, point.value, point.gradient, value_fn, s)
        return Proposal(state.x, state)

    def _update(self, problem: Composite, state: OptaxState, trial: Trial) -> Update:
        from optax.tree_utils import tree_get_all_with_path  # here, because importing optax is slow

        searched = sum(count for _, count in tree_get_all_with_path(state.optimiser, "num_linesearch_steps"))
        return Update(state, trial.distance, evaluations=searched, is_paused=state.is_paused)


def _refuse_line_search(x: Array) -> Array:
    raise ValueError(
        "An optax optimiser with a line search, such as optax.lbfgs, takes no term, since its search cannot see one. "
        "Use LBFGS for bounds, or ProximalGradient."
    )


class StochasticOptax(Stochastic):
    optimiser: Any

    def _init_method(self, problem: Composite, point: Point) -> OptaxState:
        batches = self._batches
        return _Adapter(self.optimiser, problem).init(point, lambda: batches.safe_step(batches.order(0), point))

    def _epoch(self, problem: Composite, point: Point, state: EpochState, order: Array) -> Epoch:
        adapter = _Adapter(self.optimiser, problem)
        batches = self._batches
        s = None
        passes = 1.0
        if problem.term is not None:
            s = adapter.prox_step(state.method, point, batches.safe_step(order, point), _refuse_line_search)
            passes += batches.probing_passes

        def update(old: OptaxState, batch: Batch) -> OptaxState:
            value, gradient = jax.value_and_grad(batch.loss)(old.x)
            return adapter.update(old, value, gradient, batch.loss, s, batch.fraction)

        end = batches.fold(order, update, state.method)
        return Epoch(end.x, end, largest(end.x - point.x), passes)


class _Adapter(NamedTuple):
    """An optimiser of pytrees, applied to the problem's vector and to the normal map of its term."""

    optimiser: Any
    problem: Composite

    def init(self, point: Point, safe_step: Callable[[], Array]) -> OptaxState:
        term = self.problem.term
        subgradient = None
        if term is not None:  # from a step so short that x hardly moves
            step = self.problem.eps**0.5 * safe_step()
            subgradient = term._gradient_mapping(point.x, point.gradient, step) - point.gradient
        state = _first_state(self.optimiser, self.problem.layout.unravel(point.x))
        return OptaxState(point.x, subgradient, state, jnp.bool_(False))

    def prox_step(self, state: OptaxState, point: Point, safe_step: Array, value_fn: Any) -> Array | None:
        """The ``s`` of the normal map. ``z − x`` is stable only if that is at least the optimiser's own step size."""
        if self.problem.term is None:
            return None
        # Measure that step size on a gradient so large that it swamps the optimiser's state.
        huge = (point.grad_norm + largest(state.subgradient) + 1) / self.problem.eps
        move, _ = self._move(state, point.value, jnp.full_like(point.x, huge), value_fn)
        return jnp.maximum(safe_step, largest(finite_part(move)) / huge)

    def update(
        self, old: OptaxState, value: Array, gradient: Array, value_fn: Any, s: Any, fraction: float = 1
    ) -> OptaxState:
        gradient = gradient if self.problem.term is None else gradient + old.subgradient
        move, optimiser = self._move(old, value, fraction * gradient, value_fn)
        is_paused = (largest(move) == 0) & (largest(gradient) > 0)
        if self.problem.term is None:
            return OptaxState(old.x + move, None, optimiser, is_paused)
        z = old.x + s * old.subgradient + move
        x = self.problem.prox(z, s)
        return OptaxState(x, (z - x) / s, optimiser, is_paused)

    def _move(self, old: OptaxState, value: Array, gradient: Array, value_fn: Any) -> tuple[Array, Any]:
        layout = self.problem.layout

        def value_of_tree(x: PyTree) -> Array:
            return value_fn(layout.ravel(x))

        x = layout.unravel(old.x)
        move, state = _checked_update(self.optimiser, old.optimiser, x, value, layout.unravel(gradient), value_of_tree)
        # A loop must keep its dtypes, which a float64 schedule could widen.
        state = jax.tree.map(lambda a, b: jnp.asarray(a, jnp.asarray(b).dtype), state, old.optimiser)
        return layout.ravel(move), state


def _first_state(optimiser: Any, x: PyTree) -> Any:
    state = optimiser.init(x)
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node).__name__ in _REFUSED):
        reason = _REFUSED.get(type(node).__name__)
        if reason:
            raise ValueError(f"solver: optax's {reason}. Use another optimiser, or run it in a loop of your own.")
    return state


def _checked_update(optimiser: Any, state: Any, x: PyTree, value: Array, gradient: PyTree, value_fn: Any) -> Any:
    """The updates and the next state."""
    parameters = inspect.signature(optimiser.update).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    extras = {"value": value, "grad": gradient, "value_fn": value_fn}
    accepted = {name: extra for name, extra in extras.items() if takes_any or name in parameters}
    updates, state = optimiser.update(gradient, state, x, **accepted)
    given = [jnp.shape(leaf) for leaf in jax.tree.leaves(x)]
    found = [jnp.shape(leaf) for leaf in jax.tree.leaves(updates)]
    if found != given:
        raise ValueError(
            f"solver returned updates of shapes {found} for variables of shapes {given}. It may expect a gradient for "
            "each example, but gets only their mean. Use another optimiser, or run it in a loop of your own."
        )
    return updates, state


def one_update(optimiser: Any, x: PyTree) -> Any:
    """Run all of the optimiser's code once, on a function that stands in for the objective."""

    def value_fn(x: PyTree) -> Array:
        return Layout.of(x).ravel(x)[0]

    return _checked_update(optimiser, _first_state(optimiser, x), x, value_fn(x), x, value_fn)
