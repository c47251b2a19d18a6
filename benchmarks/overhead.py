"""What an eager call, stepping and the default stop cost, and how soon Ctrl-C is heard."""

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
from benchmarks.objectives import chained_rosenbrock, logistic, rosenbrock_start
from benchmarks.report import Options, Report, Row
from benchmarks.timing import medians, peak_megabytes

PRESSED_AFTER = (1.0, 1.7, 2.9, 4.3)  # seconds


def delay_of_ctrl_c(solve: Callable[[], Any], pressed_after: float) -> float:
    start = time.perf_counter()
    with suppress(KeyboardInterrupt):
        threading.Timer(pressed_after, signal.raise_signal, [signal.SIGINT]).start()
        solve()
    return time.perf_counter() - start - pressed_after


def cost_of_default_stop(fun: Callable[..., Array], x0: Array, args: tuple[Array, ...] = ()) -> Row:
    """Under ``jit``, against the numeric ``tol`` that ends at the same optimality."""

    @jax.jit
    def optimality(x0: Array, args: tuple[Array, ...], tol: Array | None) -> Array:
        return jl.minimize(fun, x0, args, solver=jl.LBFGS(), tol=tol, on_failure="ignore").optimality

    reached = optimality(x0, args, None)
    tol = jnp.maximum(reached, jnp.finfo(reached.dtype).tiny)  # zero would ask for the whole budget
    optimality(x0, args, tol)
    times = medians({"default": partial(optimality, x0, args, None), "numeric": partial(optimality, x0, args, tol)})
    return {"problem": f"{fun.__name__}, {x0.size}"} | {f"{stop} stop, ms": 1e3 * t for stop, t in times.items()}


def growth_with_fresh_lambdas(x0: Array, X: Array, y: Array) -> float:
    """Each captures another number and another array."""

    def solve(weight: float, rows: Array) -> None:
        jl.minimize(lambda w: logistic(w, rows, y, weight), x0, solver=jl.LBFGS(), tol=1e-3)

    peaks = []
    for calls in (10, 1000):
        for i in range(calls):
            solve(1e-3 * (1 + i), X + 1e-6 * i)
        peaks.append(peak_megabytes())
    return peaks[1] - peaks[0]


def run(options: Options, report: Report) -> None:
    X, y = data.breast_cancer()
    x0, args = jax.device_put((jnp.zeros(X.shape[1]), (X, y, 1e-3)))

    def solve(x0: Array, args: tuple[Array, ...], fun: Callable[..., Array] = logistic) -> Array:
        return jl.minimize(fun, x0, args, solver=jl.LBFGS(), tol=1e-6).x

    def closure(w: Array) -> Array:
        return logistic(w, *args)

    stepper = jl.Stepper(logistic, solver=jl.LBFGS(), tol=1e-6)

    def step_by_step() -> Array:
        state = stepper.init(x0, args)
        while not state.done:
            state = stepper.update(state, args)
        return state.x

    calls: dict[str, Callable[[], Any]] = {
        "eager": partial(solve, x0, args),
        "eager, with a closure": partial(solve, x0, (), closure),
        "eager, with a fresh closure": lambda: solve(x0, (), lambda w: logistic(w, *args)),
        "eager, with fun jitted": partial(solve, x0, args, jax.jit(logistic)),
        "one trace of fun": lambda: jax.make_jaxpr(lambda *inputs: logistic(*inputs))(x0, *args),
        "jit": partial(jax.jit(solve), x0, args),
        "Stepper, a step a call": step_by_step,
    }
    for call in calls.values():
        call()
    times = medians(calls)
    rows = [{"call": name, "warm ms": 1e3 * t, "over jit": t / times["jit"]} for name, t in times.items()]
    report.table("L-BFGS on breast cancer", rows)

    report.fact("memory that 1,000 calls with fresh lambdas add, MB", growth_with_fresh_lambdas(x0, *args[:2]))

    rows = [cost_of_default_stop(chained_rosenbrock, jnp.asarray(rosenbrock_start(n))) for n in (2, 10, 100)]
    report.table("the default stop", [*rows, cost_of_default_stop(logistic, x0, args)])

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
    endless = partial(jl.minimize, logistic, x0, args, solver=optax.adam(0.1), tol=0)
    endless(max_steps=1)
    delays = [delay_of_ctrl_c(partial(endless, max_steps=10**9), seconds) for seconds in PRESSED_AFTER]
    report.fact("the longest wait after Ctrl-C, s", max(delays))
