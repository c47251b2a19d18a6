"""The eager driver, which runs a solve as phases and compiles each when it is first reached.

The steps go in short bursts, between which Python can handle Ctrl-C. Under ``jit`` the same phases are one program.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.loop import Loop, LoopState, Phase
from .._data import checks
from .._jax.control import typed_like
from .._jax.tracing import known_value

T = TypeVar("T")

_BURST_SECONDS = 0.5
_MAX_BURST_GROWTH = 8


class Bursts:
    """The number of steps in a burst. The number is kept between solves, so that a quick one becomes a single burst."""

    def __init__(self) -> None:
        self.steps = 1

    def adapt(self, steps: int, seconds: float) -> None:
        """Aim for `_BURST_SECONDS`, given the steps and the duration of the last burst."""
        growth = _BURST_SECONDS / seconds
        # A burst that ended early is no reason to change, unless even that took too long.
        if growth < 1 or steps >= self.steps:
            self.steps = min(max(int(steps * min(growth, _MAX_BURST_GROWTH)), 1), checks.MAX_STEPS)


def drive(
    take_steps: Callable[[T, Any], tuple[T, Array]],
    run_phase: Callable[[T, Phase], T],
    state: T,
    bursts: Bursts,
    steps: int = checks.MAX_STEPS,
) -> tuple[T, Phase]:
    """Take ``steps`` steps, or fewer if the run ends or awaits its caller. Return the state and the next phase.

    ``take_steps(state, steps)`` is a compiled `burst`, and ``run_phase(state, phase)`` a compiled `other_phase`.
    """
    while True:
        start = time.perf_counter()
        state, phase_and_steps = take_steps(state, np.int32(min(bursts.steps, steps)))
        phase, taken = known_value(phase_and_steps).tolist()
        bursts.adapt(taken, time.perf_counter() - start)
        steps -= taken
        if phase in (Phase.DONE, Phase.FLOAT64, Phase.SUCCESSOR) or (phase == Phase.STEPS and steps <= 0):
            return state, Phase(phase)
        if phase != Phase.STEPS:
            state = run_phase(state, Phase(phase))


def burst(loop: Loop, state: LoopState, steps: Any) -> tuple[LoopState, Array]:
    """Call `Loop.run`. Return the state, and a vector of the next phase and the steps taken.

    An unrolled run has a fixed cost, so it goes to its end.
    """
    new_state = loop.run(state, None if loop.unrolled else steps)
    phase = jnp.int32(Phase.DONE) if loop.unrolled else loop.next_phase(new_state)
    return new_state, jnp.stack([phase, new_state.iterate.steps - state.iterate.steps])


def other_phase(loop: Loop, state: LoopState, phase: Phase) -> LoopState:
    """Run a phase that `Loop.steps_phase` leaves out."""
    return typed_like(state, loop.fall_back(state) if phase is Phase.FALLBACK else loop.check(state))
