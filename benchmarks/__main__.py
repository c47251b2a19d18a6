"""Compare jaxopt_lite with its peers. Time nothing while the machine is busy."""

import argparse
import json
from importlib import import_module
from pathlib import Path

import jax

from benchmarks.data import DEFAULT_FOLDER
from benchmarks.report import Options, Report
from benchmarks.timing import warm_up_process

SUITES = (
    "smooth",
    "first-call",
    "overhead",
    "robustness",
    "bootstrap",
    "least-squares",
    "roots",
    "constrained",
    "derivatives",
    "svm",
    "svm-estimators",
    "stochastic",
    "risk",
    "scaling",
    "accelerator",
    "waits",
)
LARGE = 25


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", choices=SUITES)
    add("--json", type=Path, metavar="FILE", help="also save the results here")
    add("--data", type=Path, metavar="DIR", default=DEFAULT_FOLDER, help="holds the LIBSVM files and nist/")
    add("--only", nargs="+", metavar="SUBSTRING", default=(), help="keep the problems whose names match")
    add("--solvers", nargs="+", metavar="NAME", default=(), help="keep the solvers whose names contain one")
    add("--large", dest="scale", action="store_const", const=LARGE, default=1, help=f"{LARGE}× the work, for a GPU")
    add("--small", action="store_true", help="accelerator: sizes for a quick run on a CPU")
    add("--all-solvers", action="store_true", help="smooth: run more than L-BFGS")
    add("--float32", action="store_true", help="run ours in float32 on the collections, with a looser threshold")
    add("--verbose", action="store_true", help="robustness, roots, constrained: list the runs with faults")
    add("--plot", type=Path, metavar="FILE", help="robustness: draw performance profiles")
    return parser


def main() -> None:
    arguments = vars(parser().parse_args())
    suite, json_file = arguments.pop("suite"), arguments.pop("json")
    jax.config.update("jax_enable_x64", True)
    if suite == "scaling":
        jax.config.update("jax_num_cpu_devices", 4)
    warm_up_process()
    report = Report()
    report.fact("suite", suite)
    report.fact("scale", arguments["scale"])
    report.environment()
    import_module(f"benchmarks.{suite.replace('-', '_')}").run(Options(**arguments), report)
    if json_file:
        json_file.write_text(json.dumps(report.content, indent=1) + "\n")


if __name__ == "__main__":
    main()
