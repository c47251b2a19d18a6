"""Hard problems solved, and false claims of success, on the Moré-Garbow-Hillstrom and NIST collections.

A run is solved when its sum of squares is within ``1e-6 max(1, best)`` of the best found from its start. A
claim is false when a restart lowers the value by more than ``1e-6 max(1, value)``. For ours in float32,
both thresholds are 1e-3. Every problem goes to the least squares solvers as a residual, and to the
others as a plain sum of squares.

The planted problems, in random units, run in both precisions.
"""

import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from benchmarks import mgh, nist, planted, profiles, trials
from benchmarks.report import Options, Report, Row, is_ours
from benchmarks.trials import TIGHTEST, Case, Run

JAX_PEER_TOL = 1e-8  # They have a loose default, or none.
PLANTED_RUNS = 400  # of each kind, in each precision


def scipy_solvers(*names: str) -> dict[str, float | None]:
    settings = {"default": None, "tightest": TIGHTEST}
    return {f"scipy.{name}, {setting}": tol for name in names for setting, tol in settings.items()}


# Each solver's tolerance, None being its default.
UNBOUNDED: dict[str, float | None] = {
    **{f"jaxopt_lite.{name}": None for name in ("Newton", "NewtonCG", "BFGS", "LBFGS", "least_squares")},
    **scipy_solvers("trust-exact", "BFGS", "L-BFGS-B", "least_squares"),
    **dict.fromkeys(["optax.lbfgs", "jaxopt.LBFGS", "jaxopt.BFGS"], JAX_PEER_TOL),
    **dict.fromkeys(["optimistix.LBFGS", "optimistix.BFGS"], JAX_PEER_TOL),
}
BOUNDED: dict[str, float | None] = {
    "jaxopt_lite.LBFGS": None,
    "jaxopt_lite.least_squares": None,
    **scipy_solvers("L-BFGS-B", "least_squares"),
    "jaxopt.LBFGSB": JAX_PEER_TOL,
}


def cases(options: Options, report: Report) -> Iterator[tuple[str, Case]]:
    """Each case with its group. ``--only`` sees ``group/name``."""
    for group, build in (("mgh", trials.from_mgh), ("bounded", trials.with_bounds)):
        for name, problem in mgh.PROBLEMS.items():
            if options.wants_problem(f"{group}/{name}"):
                yield group, build(problem)
    for name in nist.MODELS:
        if options.wants_problem(f"nist/{name}"):
            try:
                regression = nist.load(name, options.data / "nist")
            except FileNotFoundError:
                report.absent(f"nist/{name}")
            else:
                yield "nist", trials.from_nist(regression)


def summarise(runs: Sequence[Run]) -> Row:
    """One solver's record."""
    solved = [run for run in runs if run.solved]
    row: Row = {
        "solver": runs[0].solver,
        "runs": len(runs),
        "solved": len(solved),
        "solved and said so": sum(run.success for run in solved),
        "false claims": sum(run.false_claim for run in runs),
        "median evaluations": statistics.median_low(run.evaluations for run in solved) if solved else None,
    }
    digits = [run.digits for run in runs if run.digits is not None]
    if len(digits) == len(runs):
        row |= {"with 6 digits": sum(count >= 6 for count in digits), "fewest digits": min(digits)}
    return row


def table(runs: Sequence[Run]) -> list[Row]:
    solvers = dict.fromkeys(run.solver for run in runs)
    return [summarise([run for run in runs if run.solver == solver]) for solver in solvers]


def fault(run: Run) -> str | None:
    if run.false_claim:
        return "false claim"
    if not run.solved:
        return "unsolved"
    if not run.success:
        return "unrecognised"
    if run.solver.endswith("least_squares") and run.digits is not None and run.digits < 6:
        return "under 6 digits"
    return None


def our_faults(groups: Mapping[str, Sequence[Run]]) -> list[Row]:
    return [
        {"start": f"{group}/{run.start}", "solver": run.solver, "fault": fault(run), "status": run.status}
        | {"steps": run.steps, "digits": run.digits}
        | {name: f"{getattr(run, name):.9g}" for name in ("value", "restarted", "best")}
        for group, runs in groups.items()
        for run in runs
        if is_ours(run.solver) and fault(run)
    ]


def run(options: Options, report: Report) -> None:
    precision: trials.Precision = np.float32 if options.float32 else np.float64
    report.fact("our precision", precision.__name__)
    kinds = [(entry, kind) for entry, kinds in planted.KINDS.items() for kind in kinds]
    if wanted_kinds := [pair for pair in kinds if options.wants_problem("planted/" + "/".join(pair))]:
        dtypes = np.float64, np.float32
        report.table("planted", [planted.summary(*pair, d, PLANTED_RUNS) for d in dtypes for pair in wanted_kinds])
    groups: dict[str, list[Run]] = {}
    for group, case in cases(options, report):
        print(f"running {group}/{case.name}", file=sys.stderr)
        solvers = UNBOUNDED if case.bounds is None else BOUNDED
        wanted = {name: tol for name, tol in solvers.items() if options.wants_solver(name)}
        if wanted and (runs := trials.try_solvers(case, wanted, precision)):
            groups.setdefault(group, []).extend(runs)
        jax.clear_caches()  # A thousand live executables can exhaust the process's memory maps.
    for group, runs in groups.items():
        report.table(group, table(runs))
    if "mgh" in groups and "nist" in groups:
        report.table("mgh and nist together", table(groups["mgh"] + groups["nist"]))
    if options.verbose:
        report.table("our faults", our_faults(groups))
    if options.plot and groups:
        profiles.draw(groups, options.plot)
