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
from .driver import Bursts, burst, drive, other_phase
from .options import Options


class Solve(NamedTuple):
    """A solve that is set up."""

    loop: Loop
    x0: Array
    options: Options
    context: Any = None  # for the entry point, to read its answer off the result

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
    # Several devices must not lose step, and a state may hold inf where no result does.
    if is_eager() and not is_distributed(args) and not checks_outputs():
        program, constants, placeholders = compiled_setup(_LeanProgram.prepare, set_up, finish, *args)
        if not program.is_distributed:  # as it is if fun closes over a sharded array
            return program.run(constants, placeholders, lambda phase: compiled_setup(_phase, phase, set_up, *args))
    return compiled(_at_once, set_up, finish, *args)


def _at_once(set_up: SetUp, finish: Finish, *args: Any) -> Any:
    ready = set_up(*args)
    return finish(ready, ready.run())


class _Outcome(NamedTuple):
    state: Bundle | None  # of (has_started, LoopState). None before the first burst
    answer: Any = None  # zeros until the run ends


class _LeanProgram:
    """A compiled burst of the lean loop, which also starts and finishes the run. A quick solve is a single call."""

    def __init__(self, traced: Traced, bundler: Bundler) -> None:
        self.advance = traced.jitted()
        self.bundler = bundler
        self.bursts = Bursts()
        self.is_distributed = is_distributed(traced)

    @staticmethod
    def prepare(set_up: SetUp, finish: Finish, *args: Any) -> tuple["_LeanProgram", list[Array], list[Array]]:
        """Return the program, its constants, and placeholders for its first state.

        This is traced with the set-up, since a derivative rule in ``fun`` may close over values that only live there.
        """
        ready = set_up(*args)
        start = Traced.of(ready.first_state)
        loop = ready.loop.lean(ready.x0)
        bundler = _bundler(start.shapes)

        def advance(leaves: list[Array], steps: Array) -> tuple[_Outcome, Array]:
            has_started, state = bundler.tree(leaves)
            state, progress = burst(loop, lax.cond(has_started, lambda: state, lambda: start()), steps)
            answer = Traced.of(lambda: finish(ready, ready.options.result(ready.loop, state)))
            is_done = progress[0] == Phase.DONE
            answer_or_zeros = lax.cond(is_done, lambda: answer(), lambda: jax.tree.map(jnp.zeros_like, answer.shapes))
            return _Outcome(bundler.bundle((True, state)), answer_or_zeros), progress

        placeholders = bundler.zeros(args)
        traced = Traced.of(advance, placeholders, np.int32(0))
        return _LeanProgram(traced, bundler), traced.constants, placeholders

    def run(self, constants: list[Array], placeholders: list[Array], compile_phase: Callable[[Phase], Any]) -> Any:
        def leaves(outcome: _Outcome) -> list[Any]:
            return placeholders if outcome.state is None else self.bundler.leaves(outcome.state)

        def take_steps(outcome: _Outcome, steps: Any) -> Any:
            return self.advance(constants, leaves(outcome), steps)

        def run_phase(outcome: _Outcome, phase: Phase) -> _Outcome:
            program, its_constants = compile_phase(phase)
            return _Outcome(program(its_constants, leaves(outcome)))

        return drive(take_steps, run_phase, _Outcome(None), self.bursts).answer


def _phase(phase: Phase, set_up: SetUp, *args: Any) -> tuple[Callable[..., Bundle], list[Array]]:
    """Return the program of a phase, which acts on the state of a `_LeanProgram`, and its constants."""
    ready = set_up(*args)
    bundler = _bundler(jax.eval_shape(ready.first_state))

    def advance(leaves: list[Array]) -> Bundle:
        _, state = bundler.tree(leaves)
        return bundler.bundle((True, other_phase(ready.loop, state, phase)))

    traced = Traced.of(advance, bundler.shapes)
    return traced.jitted(), traced.constants


def _bundler(state_shapes: LoopState) -> Bundler:
    return Bundler((jax.ShapeDtypeStruct((), bool), state_shapes))
