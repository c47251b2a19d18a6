"""The solve behind every entry point: set up, run the loop, differentiate.

Each of the three is compiled by itself. An eager solve can then run the loop in short bursts, between which Python
hears Ctrl-C.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from .._core.loop import Loop, LoopState
from .._core.minimization import Composite
from .._core.result import Result
from .._core.stopping.rules import Rule
from .._data import checks
from .._jax.compilation import compiled, compiled_setup
from .._jax.control import anywhere
from .._jax.module import updated
from .._jax.sharding import is_distributed
from .._jax.tracing import concrete, known_value
from .._solvers.choice import choose_solver
from .options import Options

T = TypeVar("T")

_BURST_SECONDS = 0.5
_MOST_BURST_GROWTH = 8


class Pace:
    """How many steps make a burst. It outlives a solve, so that a quick one is a single burst the next time."""

    def __init__(self) -> None:
        self.steps = 1

    def run(self, advance: Callable[[T, Any], tuple[T, Array]], state: T, steps: int = checks.MOST_STEPS) -> T:
        """Take so many steps. ``advance(state, steps)`` returns the next state, and whether the run goes on."""
        while True:
            burst, start = min(self.steps, steps), time.perf_counter()
            state, running = advance(state, np.int32(burst))
            running, steps = known_value(running), steps - burst
            if running is None:  # a value that fun closes over is traced
                state, _ = advance(state, np.int32(steps)) if steps else (state, None)
                return state
            spare = _BURST_SECONDS / (time.perf_counter() - start)
            if spare < 1 or (running and burst == self.steps):
                self.steps = min(max(int(burst * min(spare, _MOST_BURST_GROWTH)), 1), checks.MOST_STEPS)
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
    # Devices must not lose step, and arrays must not be moved between them at the joins.
    if is_distributed(args):
        return compiled(_at_once, set_up, finish, *args)
    ready, running, pace = compiled_setup(_set_up, set_up, *args)
    if is_distributed(ready.loop):  # through what fun closes over
        return compiled(_at_once, set_up, finish, *args)
    if concrete(running) is None or ready.loop.unrolled:
        state = compiled(Loop.run, ready.loop, ready.state)
    else:
        state = pace.run(functools.partial(compiled, burst, ready.loop), ready.state)
    return compiled(finish, ready._replace(state=state))


def _at_once(set_up: Callable[..., Solve], finish: Callable[[Solve], Any], *args: Any) -> Any:
    return finish(set_up(*args).run())


def _set_up(set_up: Callable[..., Solve], *args: Any) -> tuple[Solve, Array, Pace]:
    ready = set_up(*args)
    return ready, anywhere(ready.state.running), Pace()


def burst(loop: Loop, state: LoopState, steps: Array) -> tuple[LoopState, Array]:
    state = loop.run(state, steps)
    return state, anywhere(state.running)
