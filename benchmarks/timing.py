"""Timing at equal accuracy: find each contender's loosest tolerance, then interleave their runs."""

import gc
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.report import Row, is_ours

ROUNDS = 15
FEWEST_ROUNDS = 3
SAMPLE_SECONDS = 0.01  # A quicker call is repeated for this long, so that it runs with warm caches.
SETTLE_SECONDS = 0.1  # The threads of the last contender spin for a while, and would slow the next.
TIMING_SECONDS = 1.0  # A contender that has used this much sits out the rounds after FEWEST_ROUNDS.
SEARCH_SECONDS = 30.0  # The search for a tolerance gives up after this long.

LADDER = tuple(10 ** (-k / 2) for k in range(4, 29))


class Contender(NamedTuple):
    """``run(tol)`` gives an answer. ``tolerances`` go from loose to tight."""

    name: str
    run: Callable[[Any], Any]
    tolerances: Sequence[float]


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def medians(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The median seconds of each warm call, over interleaved rounds."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    spent = dict.fromkeys(calls, 0.0)
    for round_number in range(ROUNDS):
        for name, call in calls.items():
            if round_number >= FEWEST_ROUNDS and spent[name] > TIMING_SECONDS:
                continue
            time.sleep(SETTLE_SECONDS)
            burst = [seconds(call)]
            while sum(burst) < SAMPLE_SECONDS:
                burst.append(seconds(call))
            spent[name] += sum(burst)
            samples[name].append(statistics.median(burst))
    return {name: statistics.median(times) for name, times in samples.items()}


def race(contenders: Iterable[Contender], error: Callable[[Any], float], accuracy: float) -> list[Row]:
    """One row per contender. One whose ``error`` never falls to ``accuracy`` has no times."""
    rows: list[Row] = []
    calls, compiling = {}, {}
    for contender in contenders:
        name = contender.name
        compiling[name] = _compile_seconds(partial(contender.run, contender.tolerances[0]))
        tol, reached = _loosest(contender, error, accuracy)
        rows.append({"solver": name, "tol": tol, "error": reached, "warm ms": None, "first call ms": None})
        if reached <= accuracy:
            calls[name] = partial(contender.run, tol)
    warm = medians(calls)
    for row in rows:
        if (name := row["solver"]) in warm:
            row["warm ms"] = 1e3 * warm[name]
            row["first call ms"] = 1e3 * (compiling[name] + warm[name])
    return rows


def speedup(rows: Sequence[Row], column: str = "warm ms") -> float | None:
    """The best peer's time over our best time, so above 1 is a win. None if either side has no time."""
    ours = [row[column] for row in rows if row[column] is not None and is_ours(row["solver"])]
    peers = [row[column] for row in rows if row[column] is not None and not is_ours(row["solver"])]
    return min(peers) / min(ours) if ours and peers else None


def compiled_megabytes(function: Callable[..., Any], *args: Any) -> float | None:
    """The working memory that XLA reserves, besides inputs and outputs, where the backend reports it."""
    analysis = jax.jit(function).lower(*args).compile().memory_analysis()
    return None if analysis is None else analysis.temp_size_in_bytes / 1e6


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def warm_up_process() -> None:
    """Start the backend, the compiler and autodiff, so that the first contender does not pay for them."""
    gradient = jax.grad(lambda x: jnp.sum(jnp.exp(jnp.outer(x, x) @ x)))
    descend = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] > 0, lambda x: x - gradient(x), x))
    descend(jnp.ones(3)).block_until_ready()


def _compile_seconds(call: Callable[[], Any]) -> float:
    """What a first call costs beyond a second: tracing and compiling."""
    gc.collect()
    return max(seconds(call) - seconds(call), 0.0)


def _loosest(contender: Contender, error: Callable[[Any], float], accuracy: float) -> tuple[float, float]:
    """The first tolerance that reaches the accuracy, or the last one tried, and its error."""
    deadline = time.perf_counter() + SEARCH_SECONDS
    for tol in contender.tolerances:
        reached = error(contender.run(tol))
        if reached <= accuracy or time.perf_counter() > deadline:
            break
    return tol, reached
