"""The solve behind every entry point: set up, run the loop, differentiate.

An eager solve compiles the set-up by itself. It can then run the loop in short bursts, between which Python hears
Ctrl-C.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax

from .._core.loop import Loop, LoopState
from .._core.minimization import Composite
from .._core.result import Result
from .._core.stopping.rules import Rule
from .._data import checks
from .._jax.backend import checks_outputs
from .._jax.compilation import compiled, compiled_setup
from .._jax.module import updated
from .._jax.sharding import is_distributed
from .._jax.tracing import Traced, is_eager, known_value
from .._solvers.choice import choose_solver
from .options import Options

T = TypeVar("T")

_BURST_SECONDS = 0.5
_MAX_BURST_GROWTH = 8


class Bursts:
    """How many steps make a burst. It outlives a solve, so that a quick one is a single burst the next time."""

    def __init__(self) -> None:
        self.steps = 1

    def run(self, advance: Callable[[T, Any], tuple[T, Array]], state: T, steps: int = checks.MAX_STEPS) -> T:
        """Take so many steps. ``advance(state, steps)`` returns the next state, and whether the run goes on."""
        while True:
            burst, start = min(self.steps, steps), time.perf_counter()
            state, running = advance(state, np.int32(burst))
            running, steps = known_value(running), steps - burst
            spare = _BURST_SECONDS / (time.perf_counter() - start)
            if spare < 1 or (running and burst == self.steps):
                self.steps = min(max(int(burst * min(spare, _MAX_BURST_GROWTH)), 1), checks.MAX_STEPS)
            if not (running and steps):
                return state


class Solve(NamedTuple):
    """A solve that is set up."""

    loop: Loop
    state: LoopState
    options: Options
    context: Any = None  # what the entry point needs to read its answer off the result

    @staticmethod
    def of(problem: Composite, x: Array, rule: Rule[Any], options: Options, context: Any = None) -> "Solve":
        loop = options.loop(problem, choose_solver(options.solver, problem, x), rule)
        return Solve(loop, loop.init(loop.start_point(x)), options, context)

    def run(self) -> "Solve":
        return self._replace(state=self.loop.run(self.state))

    def result(self) -> Result:
        """With ``x`` as the unknowns of the problem's condition."""
        return self.loop.result(self.state, self.options.diff, trust_failure=self.options.on_failure == "ignore")

    def users_result(self) -> Result:
        """With ``x`` as the user knows it."""
        result = self.result()
        return updated(result, x=self.loop.problem.solution(result.x))


def solve(set_up: Callable[..., Solve], finish: Callable[[Solve], Any], *args: Any) -> Any:
    """``finish(set_up(*args).run())``, compiled."""
    # Several devices must not lose step, and a state may hold inf where no result does.
    if not is_eager() or is_distributed(args) or checks_outputs():
        return compiled(_at_once, set_up, finish, *args)
    program, constants, state = compiled_setup(_prepare, set_up, finish, *args)
    if program.is_distributed:  # through what fun closes over
        return compiled(_at_once, set_up, finish, *args)
    _, answer = program.bursts.run(functools.partial(program.advance, constants), (state, None))
    return answer


def _at_once(set_up: Callable[..., Solve], finish: Callable[[Solve], Any], *args: Any) -> Any:
    return finish(set_up(*args).run())


class _Program:
    """A compiled burst that also gives the answer once the run has ended. It serves every solve of the same form."""

    def __init__(self, traced: Traced) -> None:
        self.bursts, self.is_distributed = Bursts(), is_distributed(traced)
        self._call = traced.jitted()

    def advance(self, constants: list[Array], current: tuple[Any, Any], steps: Any) -> tuple[tuple[Any, Any], Array]:
        state, _ = current
        state, running, answer = self._call(constants, state, steps)
        return (state, answer), running


def _prepare(set_up: Callable[..., Solve], finish: Callable[[Solve], Any], *args: Any) -> tuple[_Program, Any, Any]:
    """The burst is traced along with the set-up, as a custom derivative rule in ``fun`` may close over its values."""
    ready = set_up(*args)
    leaves, treedef = jax.tree.flatten(ready.state)  # a list is quicker to pass than a nested state

    def advance(leaves: list[Array], steps: Array) -> tuple[list[Array], Array, Any]:
        state, running = burst(ready.loop, jax.tree.unflatten(treedef, leaves), steps)
        answer = Traced.of(lambda: finish(ready._replace(state=state)))
        return jax.tree.leaves(state), running, lax.cond(running, lambda: answer.zeros(), lambda: answer())

    traced = Traced.of(advance, leaves, np.int32(0))
    return _Program(traced), traced.constants, leaves


def burst(loop: Loop, state: LoopState, steps: Any) -> tuple[LoopState, Array]:
    """The state after so many steps, and whether the run goes on. An unrolled run has a fixed cost, so goes whole."""
    state = loop.run(state, None if loop.unrolled else steps)
    return state, state.running & (not loop.unrolled)
