"""L2 logistic regression on a9a: the passes that SVRG needs, and the time of an SGD epoch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from jax import Array

import jaxopt_lite as jl
from benchmarks import data
from benchmarks.objectives import logistic
from benchmarks.report import Options, Report, Row
from benchmarks.timing import medians, seconds

WEIGHT = 1e-4
GAP = 1e-8
SEEDS = 5
SVRG_EPOCHS = {1: 20, 4: 60, 32: 400}  # the budget for each batch size
SGD_EPOCHS, SGD_STEP = 10, 0.1
OPTIMISER = optax.sgd(SGD_STEP)

Rows = tuple[Any, Any]


def loss(w: Array, batch: Rows) -> Array:
    return logistic(w, *batch, WEIGHT)


def sgd_batch(rows: int) -> int:
    """32 for a9a."""
    return rows // 1000


def exact_value(w: Any, rows: data.Rows) -> float:
    (X, y), w = rows, np.asarray(w, float)
    return float(np.mean(np.logaddexp(0, -y * (X @ w))) + WEIGHT * w @ w / 2)


def minimum(rows: data.Rows) -> float:
    """By Newton's method in NumPy."""
    X, y = rows
    w = np.zeros(X.shape[1])
    for _ in range(12):
        p = scipy.special.expit(-y * (X @ w))
        hessian = (X.T * (p * (1 - p))) @ X / len(y) + WEIGHT * np.eye(w.size)
        w -= np.linalg.solve(hessian, WEIGHT * w - X.T @ (y * p) / len(y))
    return exact_value(w, rows)


def passes(rows: data.Rows, report: Report, scale: int) -> None:
    least, x0, on_device = minimum(rows), jnp.zeros(rows[0].shape[1]), jax.device_put(rows)

    def keep(w: Array) -> Array:
        return w

    def needed(size: int, seed: int) -> float:
        solve = partial(jl.minimize_stochastic, solver=jl.SVRG(), batch_size=size * scale, max_epochs=SVRG_EPOCHS[size])
        history = solve(loss, x0, on_device, key=jax.random.key(seed), history=keep).history
        assert history is not None
        epochs = zip(np.asarray(history.recorded), np.asarray(history.evaluations), strict=True)
        return next((float(spent) for w, spent in epochs if exact_value(w, rows) - least <= GAP), np.inf)

    table: list[Row] = []
    for size in SVRG_EPOCHS:
        counts = [needed(size, seed) for seed in range(SEEDS)]
        table.append(
            {"batch size": str(size * scale), "fewest": min(counts), "median": np.median(counts), "most": max(counts)}
        )
    report.table(f"passes over the data until SVRG() has a gap of {GAP:g}, over {SEEDS} keys", table)


@jax.jit
def step_on_batch(state: Any, batch: Rows) -> Any:
    w, inner = state
    updates, inner = OPTIMISER.update(jax.grad(loss)(w, batch), inner)
    return optax.apply_updates(w, updates), inner


@jax.jit
def step_on_indices(state: Any, rows: Rows, indices: Array) -> Any:
    return step_on_batch(state, (rows[0][indices], rows[1][indices]))


def shuffled(key: Array, count: int) -> Array:
    """The batches of an epoch, less the rows that are left over."""
    return jax.random.permutation(key, count)[: count - count % sgd_batch(count)].reshape(-1, sgd_batch(count))


@jax.jit
def scanned(w: Array, rows: Rows, key: Array) -> Array:
    def epoch(state: Any, key: Array) -> Any:
        return jax.lax.scan(lambda s, i: (step_on_indices(s, rows, i), None), state, shuffled(key, len(rows[1])))

    return jax.lax.scan(epoch, (w, OPTIMISER.init(w)), jax.random.split(key, SGD_EPOCHS))[0][0]


def looped(w: Array, rows: Rows, key: Array, *, on_host: bool) -> Array:
    """The usual loop cuts its batches from NumPy arrays. The other leaves that to the compiled step."""
    state, (X, y) = (w, OPTIMISER.init(w)), map(np.asarray, rows)
    for epoch_key in jax.random.split(key, SGD_EPOCHS):
        for indices in np.asarray(shuffled(epoch_key, len(rows[1]))):
            state = step_on_batch(state, (X[indices], y[indices])) if on_host else step_on_indices(state, rows, indices)
    return state[0]


def ours(solver: Any, w: Array, rows: Rows, key: Array) -> Array:
    size = sgd_batch(len(rows[1]))
    return jl.minimize_stochastic(loss, w, rows, key=key, solver=solver, batch_size=size, max_epochs=SGD_EPOCHS).x


def epoch_time(rows: data.Rows, report: Report) -> None:
    runs: dict[str, Callable[..., Array]] = {
        "jaxopt_lite.SGD": partial(ours, jl.SGD(SGD_STEP)),
        "jaxopt_lite with optax.sgd": partial(ours, OPTIMISER),
        "optax in lax.scan": scanned,
        "Python loop, batches from NumPy": partial(looped, on_host=True),
        "Python loop, indexing under jit": partial(looped, on_host=False),
    }
    least = minimum(rows)
    for dtype in np.float64, np.float32:
        w, *arrays = (jnp.asarray(a, dtype) for a in (np.zeros(rows[0].shape[1]), *rows))
        calls = {name: partial(run, w, tuple(arrays), jax.random.key(0)) for name, run in runs.items()}
        first = {name: seconds(call) for name, call in calls.items()}
        warm = medians(calls)
        table: list[Row] = [
            {
                "solver": name,
                "gap": exact_value(call(), rows) - least,
                "ms per epoch": 1e3 * warm[name] / SGD_EPOCHS,
                "over ours": warm[name] / warm["jaxopt_lite.SGD"],
                "first call ms": 1e3 * first[name],
            }
            for name, call in calls.items()
        ]
        report.table(f"{SGD_EPOCHS} epochs of SGD in batches of {sgd_batch(len(rows[1]))}, {dtype.__name__}", table)


def run(options: Options, report: Report) -> None:
    if not (options.data / "a9a.bz2").is_file():
        report.absent("a9a")
        return
    rows = data.repeated(data.a9a(options.data), options.scale)
    if options.wants_problem("passes"):
        passes(rows, report, options.scale)
    if options.wants_problem("epoch_time"):
        epoch_time(rows, report)
