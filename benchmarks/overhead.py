"""What an eager call and stepping cost over a jitted call, and how soon Ctrl-C is heard."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxopt_lite as jl
from benchmarks import data
from benchmarks.objectives import logistic
from benchmarks.report import Options, Report
from benchmarks.timing import medians

PRESSED_AFTER = (1.0, 1.7, 2.9, 4.3)  # seconds


def delay_of_ctrl_c(solve: Callable[[], Any], pressed_after: float) -> float:
    start = time.perf_counter()
    with suppress(KeyboardInterrupt):
        threading.Timer(pressed_after, signal.raise_signal, [signal.SIGINT]).start()
        solve()
    return time.perf_counter() - start - pressed_after


def run(options: Options, report: Report) -> None:
    X, y = data.breast_cancer()
    x0, args = jax.device_put((jnp.zeros(X.shape[1]), (X, y, 1e-3)))

    def solve(x0: Array, args: tuple[Array, ...]) -> Array:
        return jl.minimize(logistic, x0, args, solver=jl.LBFGS(), tol=1e-6).x

    stepper = jl.Stepper(logistic, solver=jl.LBFGS(), tol=1e-6)

    def step_by_step() -> Array:
        state = stepper.init(x0, args)
        while not state.done:
            state = stepper.update(state, args)
        return state.x

    calls: dict[str, Callable[[], Any]] = {
        "eager": partial(solve, x0, args),
        "jit": partial(jax.jit(solve), x0, args),
        "Stepper, a step a call": step_by_step,
    }
    for call in calls.values():
        call()
    times = medians(calls)
    rows = [{"call": name, "warm ms": 1e3 * t, "over jit": t / times["jit"]} for name, t in times.items()]
    report.table("L-BFGS on breast cancer", rows)

    endless = partial(jl.minimize, logistic, x0, args, solver=optax.adam(0.1), tol=0)
    endless(max_steps=1)
    delays = [delay_of_ctrl_c(partial(endless, max_steps=10**9), seconds) for seconds in PRESSED_AFTER]
    report.fact("the longest wait after Ctrl-C, s", max(delays))
