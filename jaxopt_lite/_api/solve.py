"""The solve behind every entry point: set up, run the loop, differentiate.

An eager solve compiles the set-up by itself. It can then run the loop in short bursts, between which Python hears
Ctrl-C. Those hold only the first stage of the stopping rule, and the rest is compiled if a check defers to it.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.loop import Loop, LoopState
from .._core.result import Result
from .._core.stopping.rules import Rule
from .._data import checks
from .._jax.backend import checks_outputs
from .._jax.bundle import Bundle, Bundler
from .._jax.compilation import compiled, compiled_setup
from .._jax.control import typed_like
from .._jax.module import updated
from .._jax.sharding import is_distributed
from .._jax.tracing import Traced, is_eager, known_value
from .._problems.composite import Composite
from .options import Options

T = TypeVar("T")

_BURST_SECONDS = 0.5
_MAX_BURST_GROWTH = 8


class Bursts:
    """How many steps make a burst. It outlives a solve, so that a quick one is a single burst the next time."""

    def __init__(self) -> None:
        self.steps = 1

    def run(self, advance: Callable[[T, Any], tuple[T, Any]], state: T, steps: int = checks.MAX_STEPS) -> T:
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
    x0: Array
    options: Options
    context: Any = None  # what the entry point needs to read its answer off the result

    @staticmethod
    def of(problem: Composite, x0: Array, rule: Rule[Any], options: Options, context: Any = None) -> "Solve":
        return Solve(options.loop(problem, options.solver_for(problem, x0, rule), rule), x0, options, context)

    def first_state(self) -> LoopState:
        return self.loop.init(self.loop.start_point(self.x0))

    def run(self) -> Result:
        """With ``x`` as the unknowns of the problem's condition."""
        return self.options.result(self.loop, self.loop.run_from(self.x0))

    def users_result(self, result: Result) -> Result:
        """With ``x`` as the user knows it."""
        return updated(result, x=self.loop.problem.solution(result.x))


SetUp = Callable[..., Solve]
Finish = Callable[[Solve, Result], Any]


def solve(set_up: SetUp, finish: Finish, *args: Any) -> Any:
    """Set up, run and finish, compiled. An eager call goes in bursts."""
    # Several devices must not lose step, and a state may hold inf where no result does.
    if is_eager() and not is_distributed(args) and not checks_outputs():
        program, constants, placeholders = compiled_setup(_Program.prepare, set_up, finish, *args)
        if not program.is_distributed:  # through what fun closes over
            return program.run(constants, placeholders, lambda: compiled_setup(_whole_check, set_up, *args))
    return compiled(_at_once, set_up, finish, *args)


def _at_once(set_up: SetUp, finish: Finish, *args: Any) -> Any:
    ready = set_up(*args)
    return finish(ready, ready.run())


class _Outcome(NamedTuple):
    state: Bundle
    running: Array
    is_deferred: Array  # whether a check is left to the whole rule
    answer: Any  # zeros while it is running


class _Program:
    """A compiled burst, which also starts and finishes the run. A quick solve is then a single call."""

    def __init__(self, traced: Traced, bundler: Bundler) -> None:
        self.advance, self.bundler, self.bursts = traced.jitted(), bundler, Bursts()
        self.is_distributed = is_distributed(traced)

    @staticmethod
    def prepare(set_up: SetUp, finish: Finish, *args: Any) -> tuple["_Program", list[Array], list[Array]]:
        """The program and its first inputs. A derivative rule in ``fun`` may close over values that only live here."""
        ready = set_up(*args)
        start, loop = Traced.of(ready.first_state), ready.loop
        if not loop.unrolled:
            loop = updated(loop, rule=loop.rule.first_stage(loop.problem, ready.x0))
        bundler = Bundler((jax.ShapeDtypeStruct((), bool), start.shapes))

        def advance(leaves: list[Array], steps: Array) -> _Outcome:
            has_started, state = bundler.tree(leaves)
            state, running = burst(loop, lax.cond(has_started, lambda: state, lambda: start()), steps)
            answer = Traced.of(lambda: finish(ready, ready.options.result(ready.loop, state)))
            answer_if_ended = lax.cond(running, lambda: jax.tree.map(jnp.zeros_like, answer.shapes), lambda: answer())
            return _Outcome(bundler.bundle((True, state)), running, state.check_due, answer_if_ended)

        leaves = bundler.zeros(args)
        traced = Traced.of(advance, leaves, np.int32(0))
        return _Program(traced, bundler), traced.constants, leaves

    def run(self, constants: list[Array], placeholders: list[Array], whole_check: Callable[[], Any]) -> Any:
        outcome: Any = None

        def advance(leaves: Any, steps: Any) -> tuple[Any, bool]:
            """None goes on from the last outcome."""
            nonlocal outcome
            leaves = self.bundler.leaves(outcome.state) if leaves is None else leaves
            outcome = None  # which frees the zeros of the last burst
            outcome = self.advance(constants, leaves, steps)
            return None, known_value(outcome.running) and not known_value(outcome.is_deferred)

        self.bursts.run(advance, placeholders)
        while known_value(outcome.running):
            check, inputs = whole_check()
            self.bursts.run(advance, self.bundler.leaves(check(inputs, self.bundler.leaves(outcome.state))))
        return outcome.answer


def _whole_check(set_up: SetUp, *args: Any) -> tuple[Callable[..., Bundle], list[Array]]:
    """A check by the whole rule, on the state of a `_Program`, and the constants that it takes first."""
    ready = set_up(*args)
    shapes = jax.ShapeDtypeStruct((), bool), jax.eval_shape(ready.first_state)
    bundler = Bundler(shapes)

    def check(leaves: list[Array]) -> Bundle:
        _, state = bundler.tree(leaves)
        return bundler.bundle((True, typed_like(state, ready.loop.check(state))))

    traced = Traced.of(check, jax.tree.leaves(shapes))
    return traced.jitted(), traced.constants


def burst(loop: Loop, state: LoopState, steps: Any) -> tuple[LoopState, Array]:
    """The state after so many steps, and whether the run goes on. An unrolled run has a fixed cost, so goes whole."""
    state = loop.run(state, None if loop.unrolled else steps)
    return state, state.running & (not loop.unrolled)
