"""The one loop. It owns stopping, status, history and progress, for every solver and every kind of problem."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._jax.control import select, sequentially, strongly_typed, typed_like, when, while_loop
from .._jax.module import Module, frozen, static, updated
from .._jax.one_kernel import as_one_kernel
from .derivative import Implicit, Solution, Unrolled, differentiable
from .problem import AnyPoint, Problem, Scales, Trial
from .record import ProgressBar, Recorder
from .result import RUNNING, Doubt, Explained, History, Result, Status, status_if
from .solver import MAX_TRIALS, Solver
from .stopping.rules import Iterate, Rule, Termination
from .stopping.schedule import Schedule
from .stopping.stall import Progress, has_stalled, is_oscillating

# The most checks in an unrolled run. A run that needs more ends in MAX_STEPS.
# `while_loop` makes a bounded loop into two nested checkpointed scans, and this bound fits in scans of length 8.
_UNROLLED_CHECKS = 63


class Phase(enum.IntEnum):
    """The parts of a run that an eager solve compiles separately."""

    DONE = 0
    STEPS = 1  # the method, with the first stage of the stopping rule
    FALLBACK = 2  # `Solver._fall_back`, such as feasibility restoration
    SECOND_STAGE = 3  # a check by the whole rule
    FLOAT64 = 4  # the rest of a float32 run. Only the SVM asks for it, and the driver's caller runs it
    SUCCESSOR = 5  # a new run by the first of `Loop.successors`. The driver's caller runs that too


class LoopState(NamedTuple):
    iterate: Iterate
    solver: Any  # the solver's state
    scales: Scales
    best: AnyPoint | None  # kept only for a solver that is not monotone
    progress: Progress  # of the merit and the optimality
    schedule: Schedule
    escape_merit: Array  # the merit at which the solver last stalled and was given an escape move
    evaluations: Array
    status: Array  # RUNNING, or why the run cannot go on. It is provisional while a check is due
    check_due: Array
    history: History | None
    doubt: Array  # the `Doubt` of the last check

    @property
    def running(self) -> Array:
        return (self.status == RUNNING) | self.check_due

    @property
    def outcome(self) -> "LoopState":
        """The state without the parts whose structure depends on the solver."""
        return self._replace(solver=None, best=None)

    @property
    def awaits_trial(self) -> Array:
        return (self.status == RUNNING) & ~self.check_due


class Loop(Module):
    """The iteration. A step runs trials until the solver accepts one, and then a convergence check if one is due."""

    problem: Problem
    solver: Solver[Any]
    rule: Rule[Any]
    max_steps: Any
    unrolled: bool = False  # whether derivatives pass through the steps. max_steps is then a Python integer
    recorder: Recorder | None = None
    bar: ProgressBar | None = None
    is_steps_phase: bool = False  # whether a run pauses before any phase but `Phase.STEPS`
    # More robust methods. Each starts afresh unless the one before it converges in `Phase.STEPS`.
    successors: tuple[type[Solver[Any]], ...] = static(default=())

    def successor_loop(self) -> "Loop":
        return updated(
            self, solver=self.successors[0]._default_for(frozen(self.problem)), successors=self.successors[1:]
        )

    def steps_phase(self, x: Array) -> "Loop":
        """The loop that holds `Phase.STEPS` alone. An unrolled run is never paused, and keeps all its phases."""
        if self.unrolled:
            return self
        return updated(self, is_steps_phase=True, rule=self.rule.first_stage(self.problem, x))

    def next_phase(self, state: LoopState) -> Array:
        """The `Phase` that follows a run of `steps_phase`."""
        phase = jnp.where(state.check_due, Phase.SECOND_STAGE, jnp.where(state.running, Phase.STEPS, Phase.DONE))
        phase = jnp.int32(jnp.where(self._awaits_fallback(state), Phase.FALLBACK, phase))
        if not self.successors:
            return phase
        # The successor also takes the place of a fallback or a second stage.
        keeps_solver = (phase == Phase.STEPS) | (state.status == Status.CONVERGED)
        return jnp.where(keeps_solver, phase, Phase.SUCCESSOR.value)

    def start_point(self, x: Array) -> AnyPoint:
        loop, x = self._differentiable((self, x))
        return loop.solver._start(loop.problem, x)

    def init(self, point: AnyPoint, warm: Any = None) -> LoopState:
        """The state before the first step. ``warm`` is the solver's last state on a nearby problem."""
        loop, point, warm = self._differentiable((self, point, warm))
        step, cost = loop.problem.inverse_curvature(point)
        scales = Scales(point.x_norm, point.x, point.value, step)
        problem = updated(loop.problem, scales=scales)
        inf = jnp.full_like(point.value, jnp.inf)
        iterate = Iterate(point, problem.optimality(point), distance=inf, steps=jnp.int32(0))
        evaluations = jnp.int32(1 + cost)
        solver_state = loop.solver._init(problem, point, warm)
        state = LoopState(
            iterate=iterate,
            solver=loop.solver._with_budget(solver_state, loop.max_steps, shows_each_step=loop.recorder is not None),
            scales=scales,
            best=None if loop.solver._monotone else point,
            progress=Progress.start(problem.merit(point), iterate.optimality),
            schedule=Schedule.first(point.value),
            escape_merit=inf,
            evaluations=evaluations,
            status=status_if(~point.finite, Status.NONFINITE),
            check_due=jnp.bool_(False),
            history=None if loop.recorder is None else loop.recorder.start(problem, iterate, evaluations),
            doubt=jnp.int32(Doubt.NONE),
        )
        return strongly_typed(loop._with_check_due(state))

    def run(self, state: LoopState, steps: Any = None) -> LoopState:
        """Take ``steps`` steps, or fewer if the run ends or awaits another `Phase`. None sets no limit.

        Pausing leaves no trace in the state, so ``run(state, n)`` is ``run(state, 1)``, repeated.
        Only a trial that takes many steps, as those of `ActiveSet` do, can go beyond the limit.
        """
        loop, state = self._differentiable((self, state))
        first_step = state.iterate.steps

        def may_step(state: LoopState) -> Any:
            return True if steps is None else state.iterate.steps - first_step < steps

        def may_try(state: LoopState) -> Array:
            return state.awaits_trial & may_step(state) & ~loop._awaits_fallback(state)

        def until_checked(state: LoopState) -> LoopState:
            # Checks stay outside the loop of trials. Inside it, vmap would make every trial pay for one.
            max_trials = self.max_steps * MAX_TRIALS if self.unrolled else None
            state = while_loop(may_try, loop._take_trial, state, max_trials)
            return when(state.check_due & ~loop._awaits_fallback(state), loop.check, state)

        if self.rule.checks_once(self.problem):
            return until_checked(state)
        max_checks = _UNROLLED_CHECKS if self.unrolled else None

        def one_pass(carry: tuple[LoopState, Array]) -> tuple[LoopState, Array]:
            state, _ = carry
            state = until_checked(state)
            return state, may_try(state)  # a deferred check stays due, and so pauses the run

        has_work = state.check_due | (state.running & may_step(state))
        state, _ = while_loop(lambda carry: carry[1], one_pass, (state, has_work), max_checks)
        return state

    def run_from(self, x: Array) -> LoopState:
        """Run from ``x`` to the end."""
        loop, x = self._differentiable((self, x))
        if not (self.unrolled or self.problem.takes_vmap):
            return sequentially(Loop._run_whole)(loop, x)
        # XLA would spread the first state's many scalars over threads, which takes longer than a tiny solve.
        return as_one_kernel(loop._run_whole, x, in_turn=self.solver._is_quicker_in_turn)

    def _run_whole(self, x: Array) -> LoopState:
        if not self.successors:
            return self.run(self.init(self.start_point(x)))
        first_try = updated(self.steps_phase(x), successors=())
        state = first_try._run_whole(x).outcome
        return when(state.status != Status.CONVERGED, lambda _: self.successor_loop()._run_whole(x).outcome, state)

    def stop(self, state: LoopState) -> LoopState:
        """End an unfinished run as if its budget had run out, but with no last check."""
        status = status_if(state.running, Status.MAX_STEPS, state.status)
        state = state._replace(status=status, check_due=jnp.bool_(False))
        if state.best is None:
            return state
        loop = frozen(self)
        point, _ = loop._point_to_report(state)
        optimality = loop._scaled(state).optimality(point)
        return state._replace(iterate=state.iterate._replace(point=point, optimality=optimality))

    def result(self, state: LoopState, diff: Implicit | Unrolled, trust_failure: bool) -> Result:
        """The outcome, whose ``x`` is the unknowns of the problem's condition. An unfinished run is MAX_STEPS."""
        iterate = state.iterate
        status = status_if(state.running, Status.MAX_STEPS, state.status)
        status = self._scaled(state).final_status(iterate.point, status)
        if self.bar is not None:
            self.bar.close(iterate)
        condition, unknowns = self.problem.condition(iterate.point)
        condition = updated(condition, is_certified=self.rule.certifies)
        solution = Solution(unknowns, iterate.point.value, None, state.history)
        if isinstance(diff, Unrolled):
            solution = solution._replace(aux=condition.aux(unknowns))
        else:
            solution = differentiable(condition, diff, solution, valid=(status == Status.CONVERGED) | trust_failure)
        result = Result(
            x=solution.unknowns,
            value=solution.value,
            aux=solution.aux,
            optimality=iterate.optimality,
            steps=iterate.steps,
            evaluations=state.evaluations,
            status=status,
            history=solution.history,
        )
        return Explained(**vars(result), doubt=state.doubt) if self.rule.explains else result

    def _differentiable(self, inputs: Any) -> Any:
        """Apply ``stop_gradient`` to the inputs, unless the run is unrolled."""
        return inputs if self.unrolled else frozen(inputs)

    def _scaled(self, state: LoopState) -> Problem:
        return updated(self.problem, scales=state.scales)

    def _take_trial(self, state: LoopState) -> LoopState:
        problem = self._scaled(state)
        point = state.iterate.point
        # Under vmap, a member that has ended or awaits a check takes trials too, and must not ask for the fallback.
        is_live = state.awaits_trial
        proposal = self.solver._propose(problem, point, state.solver)
        value, gradient = proposal.value_and_gradient or problem.evaluate_trial(proposal.x, point)
        trial = problem.compare(point, proposal.x, value, gradient)
        state = lax.cond(
            self.solver._accepts(problem, proposal.state, trial),
            lambda state: typed_like(state, self._accept(state, trial)),
            lambda state: typed_like(state, self._reject(state, trial)),
            typed_like(state, state._replace(solver=proposal.state)),
        )
        is_needed = self.solver._needs_fallback(state.solver)
        if is_needed is None or self.is_steps_phase:
            return state
        return when(is_needed & is_live, lambda state: typed_like(state, self.fall_back(state)), state)

    def _awaits_fallback(self, state: LoopState) -> Array:
        is_needed = self.solver._needs_fallback(state.solver) if self.is_steps_phase else None
        return jnp.bool_(False) if is_needed is None else is_needed

    def fall_back(self, state: LoopState) -> LoopState:
        """Run the solver's fallback, which may end the run."""
        update = self.solver._fall_back(self._scaled(state), state.iterate.point, state.solver)
        has_ended = jnp.not_equal(update.status, RUNNING)
        return state._replace(
            solver=update.state,
            evaluations=state.evaluations + update.evaluations,
            status=jnp.where(has_ended, update.status, state.status),
            check_due=state.check_due | has_ended,
        )

    def _reject(self, state: LoopState, trial: Trial) -> LoopState:
        update = self.solver._backtrack(self._scaled(state), state.solver, trial)
        return state._replace(
            iterate=state.iterate._replace(point=update.point or state.iterate.point),
            solver=update.state,
            evaluations=state.evaluations + 1 + update.evaluations,
            status=update.status,
            check_due=jnp.not_equal(update.status, RUNNING),
        )

    def _accept(self, state: LoopState, trial: Trial) -> LoopState:
        problem = self._scaled(state)
        update = self.solver._update(problem, state.solver, trial)
        point = update.point or trial.point
        distance = trial.distance if update.distance is None else update.distance
        iterate = Iterate(point, problem.optimality(point), distance, state.iterate.steps + update.steps)
        evaluations = state.evaluations + 1 + update.evaluations
        if self.bar is not None:
            self.bar.update(iterate)

        merit = problem.merit(point)
        least_merit, _ = state.progress.references
        is_best = merit < least_merit
        # A step with progress that only the solver can see counts as long.
        is_long = ~trial.is_short | update.hidden_progress
        # For the schedule: whether the merit equals the least so far, up to rounding.
        is_level = abs(merit - least_merit) <= problem.rounding(merit, is_short=jnp.bool_(False))
        # For the stall monitor: a step is idle unless it is moving, or gives a new least merit or optimality.
        is_moving = is_long if self.solver._monotone else is_long | is_oscillating(problem, trial)
        is_moving |= update.is_paused
        progress = state.progress.after_step(merit, iterate.optimality, has_progressed=is_moving)
        # The derivative of an unrolled run can still be converging when its iterates have stopped moving.
        status = jnp.where(self.unrolled & (update.status == Status.STALLED), RUNNING, update.status)
        stalls = has_stalled(progress, iterate.steps) & ~jnp.bool_(self.rule.uses_whole_budget)
        status = status_if((status == RUNNING) & stalls, Status.STALLED, status)
        status = status_if(is_best & problem.diverges(point), Status.UNBOUNDED, status)

        history = state.history
        if self.recorder is not None:
            history = self.recorder.write(history, problem, iterate, update.step_size, evaluations)
        state = state._replace(
            iterate=iterate,
            solver=update.state,
            best=None if state.best is None else select(is_best, point, state.best),
            progress=progress,
            schedule=state.schedule.after_step(iterate, is_long & ~is_level),
            evaluations=evaluations,
            status=status,
            history=history,
        )
        return self._with_check_due(state)

    def _with_check_due(self, state: LoopState) -> LoopState:
        """A check is due if the run cannot go on, or if the rule and the schedule ask for one."""
        out_of_steps = (state.status == RUNNING) & (state.iterate.steps >= self.max_steps)
        status = status_if(out_of_steps, Status.MAX_STEPS, state.status)
        is_requested = self._may_have_converged(state)
        if not self.rule.checks_once(self.problem):
            is_requested = state.schedule.is_due(state.iterate, is_requested)
        return state._replace(status=status, check_due=is_requested | (status != RUNNING))

    def _may_have_converged(self, state: LoopState) -> Array:
        takes_every_step = self.unrolled & self.rule.uses_whole_budget
        return self.rule.may_have_converged(self._scaled(state), state.iterate) & ~jnp.bool_(takes_every_step)

    def _point_to_report(self, state: LoopState) -> tuple[AnyPoint, Array]:
        """Return the point to report if the run ends here, and whether it is the latest. A failure reports the best."""
        problem = self._scaled(state)
        point = state.iterate.point
        if state.best is None:
            return point, jnp.bool_(True)
        merit = problem.merit(point)
        rounding = problem.rounding(merit, problem.is_short(state.iterate.distance, point))
        is_as_good = merit <= problem.merit(state.best) + rounding
        may_pass = self._may_have_converged(state) | self.rule.may_pass_if_stalled(problem, state.iterate)
        status_refers_to_latest = (state.status == RUNNING) | (state.status == Status.INFEASIBLE)
        is_latest = status_refers_to_latest | may_pass | self.rule.uses_whole_budget | is_as_good
        return select(is_latest, point, state.best), is_latest

    def check(self, state: LoopState) -> LoopState:
        """Let the rule decide. If it defers to its second stage, the state is unchanged and the check stays due."""
        point, is_latest = self._point_to_report(state)
        step, cost = self.problem.inverse_curvature(point)  # the curvature may have changed a lot since the start
        rescaled = state._replace(scales=state.scales._replace(step=step), evaluations=state.evaluations + cost)
        problem = self._scaled(rescaled)
        iterate = state.iterate._replace(point=point, optimality=problem.optimality(point))

        # A divergence is checked as a stall is, since the certificate may still find a minimum.
        stalled = (state.status == Status.STALLED) | ((state.status == Status.UNBOUNDED) & self.rule.certifies)
        termination = self.rule.check_convergence(*frozen((problem, iterate)), stalled)

        def conclude(_: LoopState) -> LoopState:
            return typed_like(state, self._after_check(rescaled, iterate, is_latest, termination))

        if termination.is_deferred is False:  # known while tracing
            return conclude(state)
        return when(~termination.is_deferred, conclude, state)

    def _after_check(self, state: LoopState, iterate: Iterate, is_latest: Array, termination: Termination) -> LoopState:
        """Apply the outcome of a check of this iterate. If the run goes on, offer the solver the escape move."""
        problem = self._scaled(state)
        point = iterate.point
        evaluations = state.evaluations + termination.evaluations
        is_unbounded = frozen(problem).is_unbounded(frozen(point))
        may_overrule = (state.status != Status.UNBOUNDED) | self.rule.certifies
        if termination.escape is not None and not self.unrolled:
            state = self._with_escape(state, point, termination.escape)

        is_decided = (termination.status != RUNNING) & point.finite & may_overrule
        has_converged = termination.status == Status.CONVERGED
        if self.unrolled:  # The derivative is that of the steps, so the polished point cannot be returned.
            is_decided &= ~(has_converged & termination.needs_polish)
        elif termination.polished is not None:
            point = select(is_decided & has_converged, termination.polished, point)
            iterate = iterate._replace(point=point, optimality=problem.optimality(point))
        status = jnp.where(is_decided, termination.status, state.status)

        # `_point_to_report` may have chosen the latest point only so that it would be checked.
        # If the run now ends undecided, report the best point instead.
        # INFEASIBLE keeps the latest, since its violation is least.
        may_pass = False if state.best is None else self.rule.may_pass_if_stalled(problem, iterate)
        if state.best is not None and may_pass is not False:  # a Python False is known while tracing
            reverts = may_pass & ~is_decided & (status != RUNNING) & (status != Status.INFEASIBLE)
            best = iterate._replace(point=state.best, optimality=problem.optimality(state.best))
            iterate = select(reverts, best, iterate)
            is_latest &= ~reverts
        history = state.history
        if self.recorder is not None:
            history = self.recorder.revise(history, problem, iterate, is_latest, evaluations)
        return state._replace(
            iterate=iterate,
            schedule=state.schedule.after_check(iterate, termination.reduction),
            evaluations=evaluations,
            status=status_if(is_unbounded, Status.UNBOUNDED, status),
            check_due=jnp.bool_(False),
            history=history,
            doubt=jnp.int32(termination.doubt),
        )

    def _with_escape(self, state: LoopState, point: AnyPoint, move: Array) -> LoopState:
        """Have the solver try the move next. A stalled run resumes, as long as each stall is lower than the last."""
        problem = self._scaled(state)
        steps = state.iterate.steps
        solver_state = self.solver._escape(problem, point, state.solver, move)
        if solver_state is None:
            return state
        merit = problem.merit(point)
        resumes = (state.status == Status.STALLED) & (merit < state.escape_merit)
        resumed = state._replace(
            progress=state.progress.resumed(),
            escape_merit=merit,
            status=status_if(steps >= self.max_steps, Status.MAX_STEPS),
        )
        return select(resumes, resumed, state)._replace(solver=solver_state)
