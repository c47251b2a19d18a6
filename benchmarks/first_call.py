"""The first call of a solve, with its tracing and compiling. Each is timed in a process of its own."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxopt_lite as jl
from benchmarks import data, methods
from benchmarks.objectives import chained_rosenbrock, logistic, rosenbrock_start
from benchmarks.report import Options, Report
from benchmarks.timing import seconds, warm_up_process

ROUNDS = 3
TOL, WEIGHT = 1e-6, 1e-3
UNIT = "optax.lbfgs"


def with_optax(X: Array, y: Array) -> Array:
    return methods.bind(UNIT, logistic, 10_000)(methods.Task(np.zeros(X.shape[1]), (X, y, WEIGHT), TOL)).x


def with_ours(X: Array, y: Array, **settings: Any) -> Array:
    return jl.minimize(logistic, np.zeros(X.shape[1]), (X, y, WEIGHT), **settings).x


def with_a_constraint(X: Array, y: Array) -> Array:
    return with_ours(X, y, constraints=jl.Constraint(lambda w, *_: w @ w, upper=1))


def without_a_matrix(X: Array, y: Array) -> Array:
    """Fit 569 weights to 30 rows, which is too many for the certificate to factor."""
    return with_ours(X.T, y[: X.shape[1]])


def root(X: Array, y: Array) -> Array:
    """Solve the score equations of the same regression."""

    def score(w: Array, X: Array, y: Array) -> Array:
        return WEIGHT * w - (y * jax.nn.sigmoid(-y * (X @ w))) @ X / len(y)

    return jl.root(score, np.zeros(X.shape[1]), (X, y)).x


def program(X: Array, y: Array) -> Array:
    """Solve a quadratic program with a constraint for each row of the data."""
    return jl.qp(np.eye(X.shape[1]), np.ones(X.shape[1]), X, upper=1).x


# Each is a function of the breast cancer data.
CASES: dict[str, Callable[[Array, Array], Any]] = {
    UNIT: with_optax,
    "LBFGS, numeric tol": partial(with_ours, solver=jl.LBFGS(), tol=TOL),
    "default settings": with_ours,
    "Newton, 2 variables": lambda X, y: jl.minimize(chained_rosenbrock, rosenbrock_start(2), solver=jl.Newton()).x,
    "569 variables": without_a_matrix,
    "L1": partial(with_ours, term=jl.terms.L1(1e-2)),
    "root": root,
    "qp": program,
    "a nonlinear constraint": with_a_constraint,
    "risk.fit": lambda X, y: jl.risk.fit(X, y, loss=jl.losses.Logistic(), penalty=jl.terms.SquaredL2(WEIGHT)).coef,
    "svm.fit": lambda X, y: jl.svm.fit(X, y, kernel=jl.kernels.RBF(1 / 30)).alpha,
}


def fusions(case: str, mode: str) -> int:
    """Count the kernels that a first call compiles. Each costs about 10 ms, and unlike a time the count is exact."""
    client = jax.devices()[0].client
    jax.clear_caches()
    before = set(client.live_executables())
    call = jax.jit(CASES[case]) if mode == "jit" else CASES[case]
    call(*jax.device_put(data.breast_cancer()))
    compiled = set(client.live_executables()) - before
    return sum(module.to_string().count(" fusion(") for each in compiled for module in each.hlo_modules())


def time_here(case: str, mode: str) -> float:
    jax.config.update("jax_enable_x64", True)
    warm_up_process()
    call = jax.jit(CASES[case]) if mode == "jit" else CASES[case]
    return seconds(partial(call, *jax.device_put(data.breast_cancer())))


def time_in_new_process(case: str, mode: str, settings: Mapping[str, str]) -> float:
    command = [sys.executable, "-m", __name__, case, mode]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | settings))


def time_with_filled_cache(case: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        time_in_new_process(case, "eager", settings)
        return time_in_new_process(case, "eager", settings)


def run(options: Options, report: Report) -> None:
    cases = [case for case in CASES if case != UNIT and options.wants_problem(case)]
    runs = [(UNIT, "jit"), *((case, mode) for case in cases for mode in ("eager", "jit"))]
    uncached = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    rounds = [{run: time_in_new_process(*run, uncached) for run in runs} for _ in range(ROUNDS)]
    times = {run: statistics.median(times[run] for times in rounds) for run in runs}

    unit = times[UNIT, "jit"]
    report.fact("the unit, optax's first L-BFGS solve, s", unit)
    rows = [
        {"call": case, "eager s": times[case, "eager"]}
        | {f"{mode}, units": times[case, mode] / unit for mode in ("eager", "jit")}
        | {"from the persistent cache, s": time_with_filled_cache(case)}
        | {f"{mode}, fusions": fusions(case, mode) for mode in ("eager", "jit")}
        for case in cases
    ]
    report.table("first calls", rows)


if __name__ == "__main__":
    print(time_here(*sys.argv[1:]))
