"""Stall detection. At the limit of rounding a solver can go on taking short steps that lead nowhere."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..problem import Problem, Trial

# Momentum and curvature estimates make progress in bursts, and the pauses between them lengthen with the run.
PATIENCE = 20  # steps without progress that are always allowed
_STEPS_PER_IDLE_STEP = 4  # one more is allowed for each so many steps of the run
# A nonmonotone method can pass close to the minimum early on, and then oscillate about it for long without doing
# better. It has not stalled while its steps are longer than eps to this power, relative to x.
_OSCILLATION_POWER = 0.75


def is_oscillating(problem: Problem, trial: Trial) -> Array:
    return trial.distance > problem.eps**_OSCILLATION_POWER * problem.typical_size(trial.origin)


class Progress(NamedTuple):
    """The stall monitor, which counts the steps since any measure of the error last fell far enough.

    The loop has one. A solver that acts on a stall, or can tell one sooner, keeps another with its own measures.
    """

    references: tuple[Array, ...]  # each measure, after the last step in which it fell far enough
    idle_steps: Array

    @staticmethod
    def start(*references: Array) -> "Progress":
        """With no measures, it counts the steps that the caller calls idle."""
        return Progress(references, jnp.int32(0))

    def after_step(self, *measures: Array, goals: tuple[Array, ...] = (), has_progressed: Any = False) -> "Progress":
        """A step makes progress if the caller says so, or a measure is below its goal, by default its reference."""
        references = []
        for measure, goal, reference in zip(measures, goals or self.references, self.references, strict=True):
            references.append(jnp.where(measure < goal, measure, reference))
            has_progressed |= measure < goal
        return Progress(tuple(references), jnp.where(has_progressed, 0, self.idle_steps + 1))

    def resumed(self) -> "Progress":
        return self._replace(idle_steps=jnp.zeros_like(self.idle_steps))


def has_stalled(progress: Progress, steps: Array) -> Array:
    """The loop's test, for a run of so many steps."""
    return progress.idle_steps > PATIENCE + steps // _STEPS_PER_IDLE_STEP
