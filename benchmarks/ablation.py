"""What each constant of the default stopping rule earns, on the problems of the robustness suite.

A variant gives a constant the value that switches it off. The constants are traced, so all variants share one program.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxopt_lite as jl
from benchmarks import robustness, trials
from benchmarks.methods import Outcome
from benchmarks.report import Options, Report, Row
from benchmarks.trials import Case, Run
from jaxopt_lite._api import minimize, options
from jaxopt_lite._core.objective import Objective
from jaxopt_lite._core.stopping.automatic import Automatic

NEVER = 2**30  # steps

# By constant, the value that switches it off.
OFF: dict[str, float] = {
    "stall.PATIENCE": 0,
    "stall.PATIENCE_SHARE": 0,
    "stall.SWING_POWER": -math.inf,
    "schedule.FIRST_PERIODIC_CHECK": NEVER,
    "automatic.REDUCTION": 1,
    "certificate.ROUNDING_MARGIN": 1,
    "certificate.VANISHING_SHARE": -math.inf,
    "certificate.VANISHING_SIZE": 0,
    "certificate.PLATEAU_NUDGE": math.nan,
    "certificate.QUARTIC_SHARE": 0,
    "escape.VALLEY_LENGTH": 0,
    "escape.SADDLE_POWER": math.inf,
    "escape.SHORT_POWER": math.inf,
    "escape.PLATEAU_LENGTH": 0,
    "escape.VISIBLE_MOVE": 0,
    "escape.FAR_OUT": math.inf,
    "newton_step.CG_STEPS": 0,
    "newton_step.CG_STEPS_SHARE": 0,
    "newton_step.CG_TOL_POWER": 0,
    "newton_step.SADDLE_STEPS": 0,
}
VARIANTS: dict[str, dict[str, float]] = {"nothing": {}} | {name: {name: value} for name, value in OFF.items()}
SOLVERS = {"jaxopt_lite.Newton": jl.Newton(), "jaxopt_lite.LBFGS": jl.LBFGS(), "jaxopt_lite.least_squares": None}


def _place(constant: str) -> tuple[Any, str]:
    module, _, name = constant.partition(".")
    return import_module(f"jaxopt_lite._core.stopping.{module}"), name


def constants(changes: dict[str, float], precision: trials.Precision) -> dict[str, Any]:
    """All the constants as arrays, with these changes."""
    values = {name: getattr(*_place(name)) for name in OFF}
    return {name: (np.int32 if isinstance(v, int) else precision)(changes.get(name, v)) for name, v in values.items()}


@contextmanager
def patched(values: dict[str, Any]) -> Iterator[None]:
    """The stopping rule with other values for these constants, in whatever is traced meanwhile."""
    with ExitStack() as stack:
        for constant, value in values.items():
            stack.enter_context(mock.patch.object(*_place(constant), value))
        yield


def _program(case: Case, solver: Any, precision: trials.Precision) -> Callable[[dict[str, Any], Any], Outcome]:
    """A solve from a start, with some of the constants changed."""
    objective = Objective(trials.sum_of_squares(case) if solver else case.residual, (), least_squares=not solver)
    term = case.bounds and jl.terms.Box(*map(jax.numpy.asarray, jax.tree.map(precision, case.bounds)))

    @jax.jit
    def solve(values: dict[str, Any], x0: Any) -> Outcome:
        with patched(values):
            result = minimize.set_up(objective, x0, term, Automatic(), options.Options.checked(solver)).run()
        return Outcome(result.x, result.converged, result.evaluations, result.steps, result.status)

    def run(changes: dict[str, Any], x0: Any) -> Outcome:
        return jax.device_get(solve(constants(changes, precision), np.asarray(x0, precision)))

    return run


def _row(variant: str, runs: list[Run], reference: list[Run]) -> Row:
    pairs = list(zip(runs, reference, strict=True))
    return {
        "switched off": variant,
        "solved": sum(run.solved for run in runs),
        "and said so": sum(run.solved and run.success for run in runs),
        "false claims": sum(run.false_claim for run in runs),
        "runs that change": sum(robustness.fault(new) != robustness.fault(old) for new, old in pairs),
        "evaluations, relative": math.exp(np.mean([np.log(new.evaluations / old.evaluations) for new, old in pairs])),
    }


def run(options: Options, report: Report) -> None:
    precision: trials.Precision = np.float32 if options.float32 else np.float64
    report.fact("our precision", precision.__name__)
    runs: dict[str, list[Run]] = {variant: [] for variant in VARIANTS}
    for group, case in robustness.cases(options, report):
        print(f"running {group}/{case.name}", file=sys.stderr)
        allowed = robustness.UNBOUNDED if case.bounds is None else robustness.BOUNDED
        programs = {
            n: _program(case, s, precision) for n, s in SOLVERS.items() if n in allowed and options.wants_solver(n)
        }
        runners = {f"{n}/{v}": partial(solve, VARIANTS[v]) for n, solve in programs.items() for v in VARIANTS}
        for found in trials.judge(case, runners, precision):
            solver, _, variant = found.solver.partition("/")
            runs[variant].append(found._replace(solver=solver, start=f"{group}/{found.start}"))
        jax.clear_caches()
    report.content["runs"] = {v: [r._asdict() for r in rs] for v, rs in runs.items()}
    report.table("all runs", [_row(variant, runs[variant], runs["nothing"]) for variant in VARIANTS])
    if options.verbose:
        changes = [
            {"switched off": variant, "start": new.start, "solver": new.solver}
            | {"with it": robustness.fault(old), "without": robustness.fault(new)}
            for variant in VARIANTS
            for new, old in zip(runs[variant], runs["nothing"], strict=True)
            if robustness.fault(new) != robustness.fault(old)
        ]
        report.table("runs that change", changes)
