"""A solve that its caller advances."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._certificate.rule import stopping_rule
from .._core.derivative import Implicit, without_derivative
from .._core.failure import explain, report
from .._core.loop import Loop, LoopState, Phase
from .._core.result import RUNNING, Result, Status
from .._data import checks, pytrees
from .._data.arrays import largest, or_one, sign_pattern
from .._data.pytrees import Held
from .._jax.compilation import compiled
from .._jax.module import PyTree, frozen, split, updated
from .._jax.sharding import is_distributed
from .._jax.signature import key_of
from .._jax.tracing import is_eager, is_traced, known_value
from .._problems.objective import Objective
from .._solvers.choice import resumed_default
from .._stored import STATE_FORMAT, migrated_state
from .driver import Bursts, burst, drive, other_phase
from .options import Options

_NO_TOL = -1  # stands for None in a state


class State(NamedTuple):
    """The state of a `Stepper`: a pytree of arrays, which can be traced, pickled and checkpointed.

    Attributes:
        x: The current point, shaped like ``x0``.
        value: ``fun + term`` there.
        optimality: As in `Result`.
        steps: Accepted steps so far.
        evaluations: Passes over the objective so far.
        done: Whether the solve has ended, in success or in failure.
        internal: The rest, by name. It is not part of the public interface.
    """

    x: PyTree
    value: Array
    optimality: Array
    steps: Array
    evaluations: Array
    done: Array
    internal: dict[str, Array]

    def __repr__(self) -> str:
        shown = (f"{name}={value}" for name, value in self._asdict().items() if name != "internal")
        return f"State({', '.join(shown)})"


class Stepper:
    """`minimize`, a step at a time: to watch a solve, to stop and resume it, or to start one from another.

    It takes the steps that `minimize` takes, but has no budget. The keywords are those of `minimize`.

    Args:
        least_squares: Whether ``fun`` returns residuals, as for `least_squares`.

    >>> stepper = jl.Stepper(lambda x, target: jnp.cosh(x - target))
    >>> state = stepper.init(0.0, args=(2.0,))
    >>> while not state.done:
    ...     state = stepper.update(state, args=(2.0,))
    >>> result = stepper.result(state, args=(2.0,))
    >>> print(result.converged, round(float(result.x), 3))
    True 2.0
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        *,
        solver: Any = None,
        term: PyTree = None,
        tol: Any = None,
        has_aux: bool = False,
        least_squares: bool = False,
    ) -> None:
        Objective.checked(fun, (), np.dtype(float), has_aux, least_squares)
        self._fun = fun
        self._has_aux = has_aux
        self._least_squares = bool(least_squares)
        self._term = term
        self._tol = checks.tolerance(tol)
        self._options = Options.checked(solver, checks.MAX_STEPS)
        self._bursts = Bursts()
        self._latest: tuple[Hashable, list[Array]] | None = None  # the last objective, and the state returned for it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def init(self, x0: PyTree, args: tuple[Any, ...] = (), *, warm: State | None = None) -> State:
        """The state at ``x0``, before any step.

        Args:
            warm: A state of the same solver on a nearby problem. The solver's estimate of the curvature is kept.
        """
        task, x0, held = self._task(x0, args)
        if warm is not None:
            warm = _checked_state("warm", warm)._replace(x=None)
        elif self._options.solver is not None:
            self._options.solver._check_start(x0, self._term)
        state = self._advanced(task, compiled(_init, task, x0, warm), 0)  # x0 may be a solution
        return self._remember(_identify(task), state, held)

    def update(self, state: State, args: tuple[Any, ...] = (), *, steps: Any = 1) -> State:
        """Take up to ``steps`` accepted steps, or none if the state is done. ``args`` must be those of `init`."""
        task, state, held = self._resumed(state, args)
        steps = checks.budget("steps", steps)
        if not is_eager():
            state = self._advanced(task, state, steps)
            return state._replace(x=held.restore(state.x))
        problem = _identify(task)
        if not self._is_latest(problem, state):
            _confirm(task, state)
        return self._remember(problem, self._advanced(task, state, steps), held)

    def result(
        self, state: State, args: tuple[Any, ...] = (), *, on_failure: Literal["warn", "raise", "ignore"] = "warn"
    ) -> Result:
        """The `Result`, with its implicit derivative in ``args``. A state that is not done gives ``MAX_STEPS``."""
        checks.choice("on_failure", on_failure, "warn", "raise", "ignore")
        task, state, held = self._resumed(state, args)
        result = compiled(_result, task, state, _confirm(task, state), on_failure == "ignore")
        result = updated(result, x=held.restore(result.x))
        return report(result, on_failure, self._tol, _explain)

    def _advanced(self, task: "_Task", state: State, steps: Any) -> State:
        if is_eager() and not is_distributed((state, task)):  # Several hosts could disagree on timed bursts.
            take_steps = functools.partial(compiled, _burst, task)
            run_phase = functools.partial(compiled, _other_phase, task)
            state, _ = drive(take_steps, run_phase, state, self._bursts, int(steps))
            return state
        return compiled(_update, task, state, jnp.int32(steps))

    def _task(self, x: PyTree, args: Any) -> tuple["_Task", PyTree, Held]:
        """Return the task, the variables of ``x``, and its other leaves."""
        x, dtype, held = pytrees.variables(x)
        objective = Objective.checked(self._fun, args, dtype, self._has_aux, self._least_squares, held=held)
        term, tol, options = pytrees.settings((self._term, self._tol, self._options), dtype)
        return _Task(objective.traced_for(x), term, tol, options.with_cache_key(x, term)), x, held

    def _resumed(self, state: State, args: Any) -> tuple["_Task", State, Held]:
        state = _checked_state("state", state)
        try:
            task, x, held = self._task(state.x, args)
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(f"state comes from another problem, or args are not those of init: {error}") from error
        return task, state._replace(x=x), held

    def _remember(self, problem: Hashable, state: State, held: Held) -> State:
        self._latest = None if problem is None or is_traced(state) else (problem, jax.tree.leaves(state))
        return state._replace(x=held.restore(state.x))

    def _is_latest(self, problem: Hashable, state: State) -> bool:
        """Whether the state was just returned for this very problem. Confirming it would take two evaluations."""
        last_problem, leaves = self._latest or (None, [])
        return problem == last_problem and list(map(id, jax.tree.leaves(state))) == list(map(id, leaves))


def _identify(task: "_Task") -> Hashable:
    """A key for the objective and its data, or None if they are traced."""
    arrays, skeleton = split(task.objective)
    return None if is_traced(arrays) else (skeleton, task.options.captures, key_of(tuple(arrays)))


def _confirm(task: "_Task", state: State) -> Array:
    """Return whether the state belongs to this problem. Raise if it is known not to."""
    inputs = (task, state) if is_eager() else frozen((task, state))
    matches = compiled(_matches_problem, *inputs)
    known = known_value(matches)
    if known is not None and not known:
        raise ValueError(
            "state comes from another problem: fun, args, term or tol is not what it was made with, or state.x "
            "was changed. To go on from it, call init(state.x, args, warm=state)."
        )
    return matches


def _checked_state(name: str, state: Any) -> State:
    """Check the type of the state, and migrate it to the present format."""
    if not isinstance(state, State):
        raise TypeError(f"{name} must be what Stepper.init or Stepper.update returned, but got {type(state).__name__}.")
    if np.ndim(state.done):
        raise ValueError(f"{name} holds a batch of solves. Call the Stepper under vmap here too.")
    return state._replace(internal=migrated_state(state.internal, _made_by(state)))


def _explain(status: Status, result: Result) -> str:
    return "The state is not done. Call update until it is." if status == Status.MAX_STEPS else explain(status, result)


class _Task(NamedTuple):
    objective: Objective
    term: PyTree
    tol: Any
    options: Options

    def loop(self, x: PyTree, earlier: State | None) -> tuple[Loop, Array]:
        """Return the loop that continues from the earlier state, and ``x`` as a vector."""
        problem = self.objective.problem(x, self.term)
        vector = problem.layout.ravel(x)
        rule = stopping_rule(self.tol)
        solver = self.options.solver_for(problem, vector, rule)
        if self.options.solver is None and earlier is not None:
            solver = resumed_default(solver, problem, _made_by(earlier))
        return self.options.loop(problem, solver, rule), vector

    def restore(self, state: State) -> tuple[Loop, Array, LoopState]:
        """Return the loop, ``state.x`` as a vector, and the loop's own state."""
        try:
            loop, x = self.loop(state.x, state)
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(f"state comes from another problem, or args are not those of init: {error}") from error
        return loop, x, _unpack("state", state, loop, _state_shapes(loop, x))

    def pack(self, loop: Loop, state: LoopState, start: Array) -> State:
        iterate = state.iterate
        point = iterate.point
        tol = jnp.full_like(point.value, _NO_TOL if self.tol is None else lax.stop_gradient(self.tol))
        x, value, optimality = without_derivative((point.x, point.value, iterate.optimality), (loop, start))
        internal = _by_name(loop, state) | {"tol": tol, STATE_FORMAT: jnp.zeros_like(iterate.steps)}
        return State(
            x=loop.problem.solution(x),
            value=value,
            optimality=optimality,
            steps=iterate.steps,
            evaluations=state.evaluations,
            done=~state.running,
            internal=internal,
        )


def _state_shapes(loop: Loop, x: Array) -> LoopState:
    return jax.eval_shape(lambda: loop.init(loop.start_point(x)))


def _by_name(loop: Loop, tree: PyTree) -> dict[str, Any]:
    """The leaves by their paths. A stored state then names no private class, and says which solver made it."""
    solver = type(loop.solver).__name__
    return {solver + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _loop_arrays(state: State) -> dict[str, Array]:
    return {key: leaf for key, leaf in state.internal.items() if "." in key}


def _made_by(state: State) -> str:
    solver, *_ = min(_loop_arrays(state), default="").split(".")
    return solver


def _unpack(name: str, state: State, loop: Loop, like: LoopState) -> LoopState:
    wanted = _by_name(loop, like)
    found = _loop_arrays(state)
    if found.keys() != wanted.keys():
        solver = type(loop.solver).__name__
        made_by = _made_by(state)
        other = "with other settings or another term" if made_by == solver else f"but this Stepper uses {solver}"
        raise ValueError(f"{name} comes from another problem: it was made by {made_by}, {other}. Start with init(x0).")
    for key, leaf in wanted.items():
        if (found[key].shape, found[key].dtype) != (leaf.shape, leaf.dtype):
            has, needs = (f"{a.dtype}{list(a.shape)}" for a in (found[key], leaf))
            raise ValueError(
                f"{name} comes from another problem: its {key} is {has}, where this one needs {needs}. "
                "Start with init(x0)."
            )
    return jax.tree.unflatten(jax.tree.structure(like), [found[key] for key in wanted])


def _init(task: _Task, x0: PyTree, warm: State | None) -> State:
    loop, x = task.loop(x0, warm)
    memory = None if warm is None else _unpack("warm", warm, loop, _state_shapes(loop, x)).solver
    return task.pack(loop, loop.init(loop.start_point(x), memory), x)


def _update(task: _Task, state: State, steps: Array) -> State:
    loop, x, current = task.restore(state)
    return task.pack(loop, loop.run(current, steps), x)


def _burst(task: _Task, state: State, steps: Array) -> tuple[State, Array]:
    loop, x, current = task.restore(state)
    new_state, phase_and_steps = burst(loop.steps_phase(x), current, steps)
    return task.pack(loop, new_state, x), phase_and_steps


def _other_phase(task: _Task, state: State, phase: Phase) -> State:
    loop, x, current = task.restore(state)
    return task.pack(loop, other_phase(loop, current, phase), x)


def _result(task: _Task, state: State, matches: Array, trust_failure: bool) -> Result:
    loop, _, current = task.restore(state)
    current = current._replace(status=jnp.where(matches, current.status, RUNNING))
    result = loop.result(loop.stop(current), Implicit(), trust_failure)
    return updated(result, x=loop.problem.solution(result.x))


def _matches_problem(task: _Task, state: State) -> Array:
    """Whether evaluating ``state.x`` reproduces the state, up to the effect of a relative perturbation of ``√eps``."""
    loop, x, current = task.restore(state)
    problem = updated(loop.problem, scales=current.scales)
    stored = current.iterate
    precision = problem.eps**0.5
    size = or_one(problem.typical_size(stored.point))
    perturbed_x = problem.feasible(x + precision * size * sign_pattern(x))
    both = lax.map(problem.evaluate, jnp.stack([x, perturbed_x]))
    fresh, perturbed = (jax.tree.map(operator.itemgetter(i), both) for i in range(2))

    gradient_tolerance = largest(perturbed.gradient - fresh.gradient) + precision * fresh.grad_norm
    value_tolerance = size * gradient_tolerance + precision * (abs(fresh.value) + abs(current.scales.value))
    # Written with >, so that NaN counts as a match.
    differs = largest(fresh.gradient - stored.point.gradient) > gradient_tolerance
    differs |= abs(problem.optimality(fresh) - stored.optimality) > gradient_tolerance
    differs |= abs(fresh.value - stored.point.value) > value_tolerance
    tol = task.pack(loop, current, x).internal["tol"]
    return ~differs & jnp.isclose(state.internal["tol"], tol, rtol=precision, atol=0)
