"""What an eager call costs over a jitted one, and how L-BFGS grows with the number of variables."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

import jaxopt_lite as jl
from benchmarks import data
from benchmarks.objectives import chained_rosenbrock, logistic, rosenbrock_start
from benchmarks.report import Options, Report, Row
from benchmarks.timing import compiled_megabytes, medians

SIZES = (100_000, 1_000_000)
STEPS = 30


def eager_call(report: Report) -> None:
    X, y = data.breast_cancer()
    x0, args = jax.device_put((jnp.zeros(X.shape[1]), (X, y, 1e-3)))

    def solve(x0: Array, args: tuple[Array, ...]) -> Array:
        return jl.minimize(logistic, x0, args, solver=jl.LBFGS(), tol=1e-6).x

    calls = {"eager": partial(solve, x0, args), "jit": partial(jax.jit(solve), x0, args)}
    for call in calls.values():
        call()
    times = medians(calls)
    rows = [{"call": name, "warm ms": 1e3 * t, "over jit": t / times["jit"]} for name, t in times.items()]
    report.table("L-BFGS on breast cancer", rows)


def scaling(report: Report) -> None:
    @jax.jit
    def solve(x0: Array) -> tuple[Array, Array]:
        result = jl.minimize(chained_rosenbrock, x0, solver=jl.LBFGS(), tol=0, max_steps=STEPS)
        return result.x, result.steps

    starts = {str(n): jnp.asarray(rosenbrock_start(n)) for n in SIZES}
    steps = {n: int(solve(x0)[1]) for n, x0 in starts.items()}
    times = medians({n: partial(solve, x0) for n, x0 in starts.items()})
    rows: list[Row] = [
        {"variables": n, "ms per step": 1e3 * times[n] / steps[n], "MB": compiled_megabytes(solve, x0)}
        for n, x0 in starts.items()
    ]
    small, large = rows
    growth = {key: large[key] / small[key] if small[key] else None for key in ("ms per step", "MB")}
    report.table("L-BFGS on the chained Rosenbrock function", [*rows, {"variables": "ratio"} | growth])


def run(options: Options, report: Report) -> None:
    parts: dict[str, Callable[[Report], None]] = {"eager_call": eager_call, "scaling": scaling}
    for name, part in parts.items():
        if options.wants_problem(name):
            part(report)
