"""The solve behind every entry point: set up, run the loop, differentiate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.loop import Loop, LoopState, Phase
from .._core.result import Result
from .._core.stopping.rules import Rule
from .._jax.backend import checks_outputs
from .._jax.bundle import Bundle, Bundler
from .._jax.compilation import compiled, compiled_setup
from .._jax.module import updated
from .._jax.sharding import is_distributed
from .._jax.tracing import Traced, is_eager
from .._problems.composite import Composite
from .driver import Bursts, burst, drive, other_phase  # Released pickles look for Bursts in this module.
from .options import Options


class Solve(NamedTuple):
    """A loop with its starting point, ready to run."""

    loop: Loop
    x0: Array
    options: Options
    context: Any = None  # whatever the entry point needs to turn the result into its answer

    @staticmethod
    def of(problem: Composite, x0: Array, rule: Rule[Any], options: Options, context: Any = None) -> "Solve":
        return Solve(options.loop(problem, options.solver_for(problem, x0, rule), rule), x0, options, context)

    def first_state(self) -> LoopState:
        return self.loop.init(self.loop.start_point(self.x0))

    def run(self) -> Result:
        """Run the whole loop. The result's ``x`` is the unknowns of the problem's condition."""
        return self.options.result(self.loop, self.loop.run_from(self.x0))

    def users_result(self, result: Result) -> Result:
        """Give ``x`` the user's structure."""
        return updated(result, x=self.loop.problem.solution(result.x))


SetUp = Callable[..., Solve]
Finish = Callable[[Solve, Result], Any]


def solve(set_up: SetUp, finish: Finish, *args: Any) -> Any:
    """Compile and run ``set_up(*args)``, the loop and ``finish``. An eager call goes through the driver."""
    # Two kinds of eager call bypass the driver, and run as one program.
    # One is a distributed call: bursts are timed, so its hosts could disagree on their lengths.
    # The other is a call under JAX's NaN checks, which would refuse the inf in the state that a burst returns.
    if is_eager() and not is_distributed(args) and not checks_outputs():
        program, constants, placeholders = compiled_setup(_BurstProgram.prepare, set_up, finish, *args)

        def compile_phase(phase: Phase) -> Any:
            """Called only when the run reaches that phase."""
            return compiled_setup(_for_phase, phase, set_up, *args)

        if not program.is_distributed:  # fun may close over a sharded array
            answer, phase = program.run(constants, placeholders, compile_phase)
            return solve(_set_up_successor, finish, set_up, *args) if phase is Phase.SUCCESSOR else answer
    return compiled(_whole_solve, set_up, finish, *args)


def _set_up_successor(set_up: SetUp, *args: Any) -> Solve:
    ready = set_up(*args)
    return ready._replace(loop=ready.loop.successor_loop())


def _whole_solve(set_up: SetUp, finish: Finish, *args: Any) -> Any:
    ready = set_up(*args)
    return finish(ready, ready.run())


class _Outcome(NamedTuple):
    state: Bundle | None  # (has_started, LoopState), or None before the first burst
    answer: Any = None  # the output of `finish`. A burst that does not end the run gives zeros


class _BurstProgram:
    """A compiled burst of `Phase.STEPS`, which also starts and finishes the run. A quick solve is a single call."""

    def __init__(self, traced: Traced, bundler: Bundler) -> None:
        self.advance = traced.jitted()
        self.bundler = bundler
        self.bursts = Bursts()
        self.is_distributed = is_distributed(traced)

    @staticmethod
    def prepare(set_up: SetUp, finish: Finish, *args: Any) -> tuple["_BurstProgram", list[Array], list[Array]]:
        """Return the program, its constants, and placeholders for its first state.

        This is traced with the set-up, since a derivative rule in ``fun`` may close over values that only live there.
        """
        ready = set_up(*args)
        start = Traced.of(ready.first_state)
        loop = ready.loop.steps_phase(ready.x0)
        bundler = _bundler(start.shapes)

        def advance(leaves: list[Array], steps: Array) -> tuple[_Outcome, Array]:
            has_started, stored = bundler.tree(leaves)
            first = lax.cond(has_started, lambda: stored, lambda: start())
            state, phase_and_steps = burst(loop, first, steps)
            answer = Traced.of(lambda: finish(ready, ready.options.result(ready.loop, state)))
            is_done = phase_and_steps[0] == Phase.DONE
            answer_or_zeros = lax.cond(is_done, lambda: answer(), lambda: jax.tree.map(jnp.zeros_like, answer.shapes))
            return _Outcome(bundler.bundle((True, state)), answer_or_zeros), phase_and_steps

        placeholders = bundler.zeros(args)
        traced = Traced.of(advance, placeholders, np.int32(0))
        return _BurstProgram(traced, bundler), traced.constants, placeholders

    def run(
        self, constants: list[Array], placeholders: list[Array], compile_phase: Callable[[Phase], Any]
    ) -> tuple[Any, Phase]:
        """Return the answer, which is None unless the run is done, and the next phase."""

        def leaves(outcome: _Outcome) -> list[Any]:
            return placeholders if outcome.state is None else self.bundler.leaves(outcome.state)

        def take_steps(outcome: _Outcome, steps: Any) -> Any:
            outcome, phase_and_steps = self.advance(constants, leaves(outcome), steps)
            phase_and_steps = np.asarray(phase_and_steps)
            # Free the zeros before the next burst. With a history they may be large.
            return (outcome if phase_and_steps.item(0) == Phase.DONE else _Outcome(outcome.state)), phase_and_steps

        def run_phase(outcome: _Outcome, phase: Phase) -> _Outcome:
            program, phase_constants = compile_phase(phase)
            return _Outcome(program(phase_constants, leaves(outcome)))

        outcome, phase = drive(take_steps, run_phase, _Outcome(None), self.bursts)
        return outcome.answer, phase


def _for_phase(phase: Phase, set_up: SetUp, *args: Any) -> tuple[Callable[..., Bundle], list[Array]]:
    """Return the program of a phase, which acts on the state of a `_BurstProgram`, and its constants."""
    ready = set_up(*args)
    bundler = _bundler(jax.eval_shape(ready.first_state))

    def advance(leaves: list[Array]) -> Bundle:
        _, state = bundler.tree(leaves)
        return bundler.bundle((True, other_phase(ready.loop, state, phase)))

    traced = Traced.of(advance, bundler.shapes)
    return traced.jitted(), traced.constants


def _bundler(state_shapes: LoopState) -> Bundler:
    return Bundler((jax.ShapeDtypeStruct((), bool), state_shapes))
