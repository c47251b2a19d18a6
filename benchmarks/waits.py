"""How often an SVM's program for a GPU would wait for the host, counted by running that program here.

XLA's GPU runtime waits at each branch, and at each test of a loop whose length depends on the data.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax import lax

import jaxopt_lite as jl
from benchmarks.accelerator import GAMMA, svm_data
from benchmarks.report import Options, Report, Row
from jaxopt_lite._jax.platform import tracing_for


@contextlib.contextmanager
def counting() -> Iterator[collections.Counter[str]]:
    """Count the waits and the RBF entries of whatever is traced within."""
    counts: collections.Counter[str] = collections.Counter()
    cond, while_loop, fori_loop, exp = lax.cond, lax.while_loop, lax.fori_loop, jax.numpy.exp

    def add(name: str, count: int = 1) -> None:
        jax.debug.callback(lambda: counts.update({name: count}))

    def waiting(function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any) -> Any:
            add("waits")
            return function(*args)

        return counted

    def counted_while(going: Any, body: Any, state: Any) -> Any:
        return waiting(while_loop)(going, waiting(body), state)

    def counted_fori(first: Any, last: Any, body: Any, state: Any) -> Any:
        if isinstance(first, int) and isinstance(last, int):
            return fori_loop(first, last, body, state)
        return waiting(fori_loop)(first, last, waiting(body), state)

    def counted_exp(exponents: Any) -> Any:
        add("kernel entries", np.size(exponents))
        return exp(exponents)

    loops = mock.patch.multiple(lax, cond=waiting(cond), while_loop=counted_while, fori_loop=counted_fori)
    jax.clear_caches()  # so that no program lacks the counters, and none keeps them
    with loops, mock.patch.object(jax.numpy, "exp", counted_exp):
        yield counts
        jax.effects_barrier()
    jax.clear_caches()


def counted_fit(rows: int, C: float, platform: str) -> Row:
    X, y = svm_data(rows)
    with tracing_for(platform), counting() as counts:
        model = jax.block_until_ready(jl.svm.fit(X, y, C=C, kernel=jl.kernels.RBF(GAMMA)))
    return {"program for": platform, "dual value": f"{model.dual_value:.7g}", **counts}


def run(options: Options, report: Report) -> None:
    report.table("RBF, 30,000 × 20, C=10", [counted_fit(30_000, 10, "gpu")])
