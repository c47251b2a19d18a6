"""The keywords that all entry points share."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._core.derivative import Implicit, Unrolled
from .._core.loop import Loop, LoopState
from .._core.problem import Problem
from .._core.record import Recorder, progress_bar
from .._core.result import Result
from .._core.solver import Solver
from .._core.stopping.rules import Rule, Tolerance
from .._data import checks
from .._data.pytrees import Held
from .._jax.module import PyTree
from .._jax.snapshot import Snapshot
from .._problems.composite import Composite
from .._solvers.choice import choose_solver
from .._solvers.stochastic.optax import Optax, is_optax
from . import users_code

_DEFAULT_BUDGET = -1


class Options(NamedTuple):
    solver: Solver[Any] | None
    max_steps: Any  # a Python int where it fixes a shape, and otherwise an array, so that a new one compiles nothing
    history: bool | Callable[[PyTree], PyTree]
    progress: bool
    on_failure: str
    diff: Implicit | Unrolled
    captures: Hashable = None  # a cache key for the user's code in the solver, the term and the history

    @staticmethod
    def checked(
        solver: Any = None,
        max_steps: Any = None,
        history: Any = False,
        progress: Any = False,
        on_failure: Any = "warn",
        diff: Any = None,
    ) -> "Options":
        checks.choice("on_failure", on_failure, "warn", "raise", "ignore")
        solver = Optax(solver) if is_optax(solver) else solver
        if not isinstance(solver, Solver | None):
            raise TypeError(
                f"solver must be a solver object, such as jl.Newton() or optax.adam(1e-3), or None, but got {solver!r}."
            )
        if not isinstance(diff, Implicit | Unrolled | None):
            raise TypeError(f"diff must be jl.Implicit(), jl.Unrolled() or None, but got {diff!r}.")
        if not (isinstance(history, bool) or callable(history)):
            raise TypeError(f"history must be True, False or a function of x, but got {history!r}.")
        if isinstance(diff, Unrolled) and max_steps is None:
            raise ValueError("Unrolled needs max_steps, since it sets aside room for every step.")

        budget = _DEFAULT_BUDGET if max_steps is None else checks.budget("max_steps", max_steps)
        if not (history or isinstance(diff, Unrolled)):
            budget = np.int32(budget) if isinstance(budget, int) else budget
        elif not isinstance(budget, int):
            raise ValueError("history and Unrolled need a concrete max_steps. Make it a static argument of your jit.")
        return Options(solver, budget, history, bool(progress), on_failure, diff or Implicit())

    @property
    def unrolled(self) -> bool:
        return isinstance(self.diff, Unrolled)

    def with_cache_key(self, x: PyTree, term: PyTree) -> "Options":
        """Add a key that changes with whatever the user's code reads, so that no stale program is reused."""
        return self._replace(captures=users_code.key(x, term, self.solver, self.history))

    def prepared(self, x: PyTree, held: Held, term: PyTree) -> "Options":
        """Add the cache key, and trace the history function on the whole of ``x``, with its fixed leaves."""
        record = self.history
        if not callable(record):
            return self.with_cache_key(x, term)

        def numbers(x: PyTree) -> PyTree:
            """Drop the functions and strings that a model may hold, which cannot be recorded."""
            return jax.tree.map(lambda a: None if callable(a) or isinstance(a, str) else a, record(held.restore(x)))

        keyed = self._replace(history=True).with_cache_key(x, term)  # The snapshot is its own key.
        return keyed._replace(history=Snapshot.of(numbers, x))

    def solver_for(self, problem: Composite, x: Array, rule: Rule[Any]) -> Solver[Any]:
        # A tolerance says nothing of an unrolled derivative, which converges later than the iterates.
        wants_full_precision = self.unrolled or not isinstance(rule, Tolerance)
        return choose_solver(self.solver, problem, x, wants_full_precision, self.unrolled)

    def loop(self, problem: Problem, solver: Solver[Any], rule: Rule[Any], *successors: type[Solver[Any]]) -> Loop:
        """All the methods share the budget of the last, so that their histories have one length."""
        default_budget = successors[-1]._max_steps if successors else solver._max_steps
        # Arithmetic, not a select, so that a Python integer stays one.
        max_steps = self.max_steps + (self.max_steps == _DEFAULT_BUDGET) * (default_budget - _DEFAULT_BUDGET)
        record = self.history if callable(self.history) else None
        recorder = Recorder(max_steps + 1, record) if self.history else None
        bar = progress_bar("solve" if successors else type(solver).__name__) if self.progress else None
        return Loop(problem, solver, rule, max_steps, self.unrolled, recorder, bar, successors=successors)

    def result(self, loop: Loop, state: LoopState) -> Result:
        return loop.result(state, self.diff, trust_failure=self.on_failure == "ignore")
