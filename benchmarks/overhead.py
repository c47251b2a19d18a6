"""What an eager call costs over a jitted one."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

import jaxopt_lite as jl
from benchmarks import data
from benchmarks.objectives import logistic
from benchmarks.report import Options, Report
from benchmarks.timing import medians


def run(options: Options, report: Report) -> None:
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
