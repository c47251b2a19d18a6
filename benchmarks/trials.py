"""Runs of many solvers on one hard problem, each judged outside the solver, in float64."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_lite as jl
from benchmarks import methods, mgh, nist
from benchmarks.methods import Outcome, Task
from benchmarks.report import is_ours

TIGHTEST = 1e-15
PEER_STEPS = 10_000
TRUST_EXACT_STEPS = 2000  # Its steps are dear where it is stuck: 10,000 can take minutes.
REFEREE_STEPS = 1000
REFEREES = ("scipy.least_squares", "scipy.L-BFGS-B")
THRESHOLD = {np.float64: 1e-6, np.float32: 1e-3}

Bounds = tuple[np.ndarray, np.ndarray]
Precision = type[np.float32] | type[np.float64]
Runner = Callable[[np.ndarray], Outcome]  # from a start


class Case(NamedTuple):
    """A sum of squares, and its starts by name."""

    name: str
    residual: mgh.Residual
    starts: Mapping[str, np.ndarray]
    bounds: Bounds | None = None
    certified: np.ndarray | None = None


class Run(NamedTuple):
    """``restarted`` is the least value that a restart from the answer found, if it claimed success."""

    start: str
    solver: str
    status: str
    success: bool
    solved: bool
    false_claim: bool
    steps: int
    evaluations: int
    value: float
    restarted: float
    best: float
    digits: float | None


def from_mgh(problem: mgh.Problem) -> Case:
    """A start of zero is replaced by 10 or 100 in every entry, as in the paper."""
    direction = problem.x0 if problem.x0.any() else np.ones_like(problem.x0)
    return Case(problem.name, problem.residual, {"1x": problem.x0, "10x": 10 * direction, "100x": 100 * direction})


def with_bounds(problem: mgh.Problem) -> Case:
    """Every other variable, from the first, may go only half way from the standard start to the solution.

    That solution is SciPy's, without bounds. The starts are projected on the box.
    """
    case = from_mgh(problem)
    solution = _runner(REFEREES[0], case, TIGHTEST, REFEREE_STEPS)(problem.x0).x
    halfway = ((problem.x0 + solution) / 2).astype(np.float32)  # So that both precisions see one box.
    bounded, rising = np.arange(solution.size) % 2 == 0, solution > problem.x0
    lower = np.where(bounded & ~rising, halfway, -np.inf).astype(float)
    upper = np.where(bounded & rising, halfway, np.inf).astype(float)
    starts = {name: np.clip(x0, lower, upper) for name, x0 in case.starts.items()}
    return case._replace(starts=starts, bounds=(lower, upper))


def from_nist(problem: nist.Problem) -> Case:
    starts = {f"start {i}": x0 for i, x0 in enumerate(problem.starts, 1)}
    return Case(problem.name, problem.residual, starts, certified=problem.certified)


def try_solvers(case: Case, solvers: Mapping[str, float | None], precision: Precision) -> list[Run]:
    """`judge` each solver at its tolerance. Ours run in ``precision``."""
    runners = {
        name: _runner(name, case, tol, _budget(name), precision if is_ours(name) else np.float64)
        for name, tol in solvers.items()
    }
    return judge(case, runners, precision)


def judge(case: Case, runners: Mapping[str, Runner], precision: Precision) -> list[Run]:
    """Run each solver from each start where the value is finite.

    The best value from a start is the least found by any solver, restart or referee. The referees always run, so
    that a solver tried alone is still compared with something.
    """
    value = _value(case)
    referees = [_remembering(_runner(name, case, TIGHTEST, REFEREE_STEPS)) for name in REFEREES]
    runs = []
    for start, x0 in case.starts.items():
        if not value(x0) < np.finfo(precision).max:
            continue
        outcomes = {name: runner(x0) for name, runner in runners.items()}
        restarted = {
            name: min(value(again(outcome.x).x) for again in (runners[name], *referees))
            for name, outcome in outcomes.items()
            if outcome.success
        }
        answers = [*outcomes.values(), *(referee(x0) for referee in referees)]
        best = min([*(value(answer.x) for answer in answers), *restarted.values()])
        for name, outcome in outcomes.items():
            threshold = THRESHOLD[precision if is_ours(name) else np.float64]
            reached = value(outcome.x)
            again = restarted.get(name, reached)
            lowered = reached == np.inf or reached - again > threshold * max(1, reached)
            run = Run(
                start=f"{case.name} {start}",
                solver=name,
                status="" if outcome.status is None else jl.Status(int(outcome.status)).name,
                success=bool(outcome.success),
                solved=reached - best <= threshold * max(1, best),
                false_claim=bool(outcome.success) and lowered,
                steps=int(outcome.steps),
                evaluations=int(outcome.evaluations),
                value=reached,
                restarted=again,
                best=best,
                digits=None if case.certified is None else nist.digits(outcome.x, case.certified),
            )
            runs.append(run)
    return runs


def _remembering(runner: Runner) -> Runner:
    cached = functools.cache(lambda start: runner(np.array(start)))
    return lambda x0: cached(tuple(x0.tolist()))


def _budget(solver: str) -> int | None:
    """Ours keep their default, as does any solver run at its default tolerance."""
    if is_ours(solver):
        return None
    return TRUST_EXACT_STEPS if "trust-exact" in solver else PEER_STEPS


def sum_of_squares(case: Case) -> Callable[[Array], Array]:
    return lambda x: jnp.sum(case.residual(x) ** 2)


def _value(case: Case) -> Callable[[np.ndarray], float]:
    """The value at the nearest point in the box, or infinity for NaN."""
    fun = jax.jit(sum_of_squares(case))
    lower, upper = case.bounds or (-np.inf, np.inf)

    def value(x: np.ndarray) -> float:
        result = float(fun(np.clip(np.asarray(x, float), lower, upper)))
        return result if np.isfinite(result) else np.inf

    return value


def _runner(
    name: str, case: Case, tol: float | None, max_steps: int | None, precision: Precision = np.float64
) -> Runner:
    """Solve from a start. It compiles on the first call only."""
    solver = name.partition(",")[0]
    fun = case.residual if solver.endswith("least_squares") else sum_of_squares(case)
    solve: Any = methods.bind(solver, fun, max_steps)
    bounds = jax.tree.map(precision, case.bounds)
    if methods.is_traceable(name):
        jitted = jax.jit(lambda x0, bounds: solve(Task(x0, (), tol, bounds)))
        return lambda x0: jax.device_get(jitted(np.asarray(x0, precision), bounds))

    def run_scipy(x0: np.ndarray) -> Outcome:
        x0 = np.clip(np.asarray(x0, float), *(bounds or (-np.inf, np.inf)))
        with warnings.catch_warnings(action="ignore"):
            try:
                return solve(Task(x0, (), tol, bounds))
            except (ValueError, OverflowError):  # SciPy raises where a value or derivative is not finite.
                return Outcome(x0, success=False, evaluations=0, steps=0)

    return run_scipy
