"""The one loop. It owns stopping, status, history and progress, for every solver."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._jax.control import branching_loop, select, while_loop
from .._jax.module import frozen
from .problem import Point, Problem, Trial
from .record import ProgressBar, Recorder
from .result import RUNNING, History, Status
from .solver import MAX_TRIALS, Solver, stalled_if
from .stopping import Rule, Standing

_UNROLLED_VERDICTS = 63


class Run(NamedTuple):
    at: Standing
    state: Any  # the solver's
    best: Point | None  # kept only for a solver that may raise the value
    least_value: Array
    least_optimality: Array
    progressed_at: Array  # the step that last showed a sign of progress
    target: Array  # the optimality below which the rule is asked again
    next_look: Array  # the step at which it is asked whatever the optimality, in case its advice ends a crawl
    rescued_at: Array  # the value at which the solver was last helped out of a stall
    evaluations: Array
    halt: Array  # RUNNING, or why no more trips can be made
    status: Array
    history: History | None


@dataclasses.dataclass(frozen=True)
class Loop:
    """Trips of the solver until a verdict is due, then the rule's verdict, until one ends the run.

    Verdicts can be costly. Keeping them outside the inner loop means that no trip pays for one, under
    ``vmap`` either.
    """

    problem: Problem
    solver: Solver
    rule: Rule
    max_steps: Any
    recorder: Recorder
    bar: ProgressBar | None

    def run(self, point: Point) -> Run:
        run = self.start(point)
        if self.rule.decides_at_once(self.problem):
            run = self._round(run)
        else:
            bound = _UNROLLED_VERDICTS if self.problem.unrolled else None
            run = while_loop(lambda r: r.status == RUNNING, self._round, run, bound)
        if self.bar is not None:
            self.bar.close(run.at)
        return run._replace(status=jnp.where(run.status == RUNNING, jnp.int32(Status.MAX_STEPS), run.status))

    def step(self, run: Run) -> Run:
        """One step and its verdict, for a caller that wants control back in between."""
        run = self._round(run._replace(next_look=run.at.steps + 1))
        if self.bar is not None:
            self.bar.close(run.at, run.status != RUNNING)
        return run

    def start(self, point: Point) -> Run:
        step = self.problem.mapping_step(point)
        inf, zero, running = jnp.full_like(point.value, jnp.inf), jnp.int32(0), jnp.int32(RUNNING)
        at = Standing(point, self.problem.optimality(point, step), step, distance=inf, steps=zero)
        evaluations = jnp.int32(1 + (self.problem.term is not None))
        return Run(
            at=at,
            state=self.solver._start(self.problem, point),
            best=None if self.solver._descends else point,
            least_value=point.value,
            least_optimality=at.optimality,
            progressed_at=zero,
            target=inf,
            next_look=jnp.int32(512),
            rescued_at=inf,
            evaluations=evaluations,
            halt=jnp.where(point.finite, running, jnp.int32(Status.NONFINITE)),
            status=running,
            history=self.recorder.start(at, evaluations),
        )

    def _round(self, run: Run) -> Run:
        last = self.max_steps
        if not self.rule.decides_at_once(self.problem):
            last = jnp.minimum(last, run.next_look)

        def going(run: Run) -> Array:
            return (run.halt == RUNNING) & (run.at.steps < last) & ~self._due(run)

        bound = self.max_steps * MAX_TRIALS if self.problem.unrolled else None
        return self._judge(branching_loop(going, self._try, self._advance, self._retry, run, bound))

    def _due(self, run: Run) -> Array:
        due = self.rule.due(self.problem, run.at)
        return due if self.rule.decides_at_once(self.problem) else due & (run.at.optimality < run.target)

    def _try(self, run: Run) -> tuple[Array, Run, Trial]:
        trial, state = self.solver._try(self.problem, run.at.point, run.state)
        return self.solver._accepts(self.problem, state, trial), run._replace(state=state), trial

    def _retry(self, run: Run, trial: Trial) -> Run:
        update = self.solver._retry(self.problem, run.at.point, run.state, trial)
        return run._replace(state=update.state, halt=update.halt, evaluations=run.evaluations + 1 + update.evaluations)

    def _advance(self, run: Run, trial: Trial) -> Run:
        problem, point, old = self.problem, trial.point, run.at
        update = self.solver._advance(problem, old.point, run.state, trial)
        optimality, evaluations = (
            problem.optimality(point, old.mapping_step),
            run.evaluations + 1 + update.evaluations,
        )
        at = Standing(point, optimality, old.mapping_step, trial.distance, old.steps + 1)
        if self.bar is not None:
            self.bar.update(at)

        record = point.value < run.least_value
        depth = jnp.finfo(point.value.dtype).max ** 0.5 * jnp.maximum(jnp.abs(problem.start_value), 1)
        escaped = (not problem.least_squares) & record & ((point.extent > problem.horizon) | (point.value < -depth))

        # Momentum and curvature estimates make progress in bursts, which lengthen with the run.
        progressed_at = jnp.where(
            record | (optimality < run.least_optimality) | ~trial.short, at.steps, run.progressed_at
        )
        idle = (at.steps - progressed_at > 20 + (at.steps >> 2)) & ~jnp.bool_(self.rule.exhaustive)
        return run._replace(
            at=at,
            state=update.state,
            best=None if run.best is None else select(record, point, run.best),
            least_value=jnp.minimum(run.least_value, point.value),
            least_optimality=jnp.minimum(run.least_optimality, optimality),
            progressed_at=progressed_at,
            target=jnp.where(trial.short, run.target, jnp.inf),
            evaluations=evaluations,
            halt=jnp.where(escaped, jnp.int32(Status.UNBOUNDED), jnp.maximum(update.halt, stalled_if(idle))),
            history=self.recorder.write(run.history, at, update.step_size, evaluations),
        )

    def _judge(self, run: Run) -> Run:
        problem, at = self.problem, run.at
        halt = jnp.where((run.halt == RUNNING) & (at.steps >= self.max_steps), Status.MAX_STEPS.value, run.halt)
        point, last = at.point, jnp.bool_(True)
        if run.best is not None:
            as_good = point.value <= run.best.value + problem.rounding(
                point.value, problem.is_short(at.distance, point)
            )
            last = (halt == RUNNING) | self._due(run) | self.rule.exhaustive | as_good
            point = select(last, point, run.best)
        step = problem.mapping_step(point)  # the curvature may have changed beyond recognition since the start
        at = at._replace(point=point, optimality=problem.optimality(point, step), mapping_step=step)

        stalled = halt == Status.STALLED
        verdict = self.rule.verdict(frozen(problem), lax.stop_gradient(at), stalled)
        decided = (verdict.status != RUNNING) & point.finite & (halt != Status.UNBOUNDED)
        state, rescued = run.state, jnp.bool_(False)
        if verdict.move is not None and not problem.unrolled:
            redirected = self.solver._redirect(problem, point, state, verdict.move)
            if redirected is not None:
                state, rescued = redirected, stalled & (point.value < run.rescued_at)
        halt = jnp.where(rescued, RUNNING, halt)

        evaluations = run.evaluations + verdict.evaluations + (problem.term is not None)
        history = run.history
        if history is not None:
            final = jnp.where(last, at.optimality, history.optimality[at.steps])
            history = dataclasses.replace(
                history,
                optimality=history.optimality.at[at.steps].set(final),
                evaluations=history.evaluations.at[at.steps].set(evaluations.astype(final.dtype)),
            )
        return run._replace(
            at=at,
            state=state,
            progressed_at=jnp.where(rescued, at.steps, run.progressed_at),
            target=lax.stop_gradient(at.optimality / verdict.shortfall),
            next_look=jnp.maximum(run.next_look, at.steps + jnp.minimum(at.steps, 4096)),
            rescued_at=jnp.where(rescued, point.value, run.rescued_at),
            evaluations=evaluations,
            halt=halt,
            status=jnp.where(decided, verdict.status, halt),
            history=history,
        )
