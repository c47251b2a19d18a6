"""The time, the memory and the traffic of a step: at ten times the size, and on 1, 2 and 4 devices. In float32."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType

import jaxopt_lite as jl
from benchmarks.collectives import bytes_by_depth
from benchmarks.objectives import chained_rosenbrock, logistic, rosenbrock_start
from benchmarks.report import Options, Report, Row
from benchmarks.timing import medians

DEVICES = (1, 2, 4)
WEIGHT, BATCH = 1e-4, 250


def minimize(X: Array, y: Array, **settings: Any) -> jl.Result:
    return jl.minimize(logistic, jnp.zeros(X.shape[1], X.dtype), (X, y, WEIGHT), **settings)


def least_squares(X: Array, y: Array, **settings: Any) -> jl.Result:
    return jl.least_squares(lambda w: jnp.tanh(X @ w) - y, jnp.zeros(X.shape[1], X.dtype), **settings)


def stochastic(X: Array, y: Array, max_steps: int, **settings: Any) -> jl.Result:
    def loss(w: Array, batch: tuple[Array, Array]) -> Array:
        return logistic(w, *batch, WEIGHT)

    x0, key = jnp.zeros(X.shape[1], X.dtype), jax.random.key(0)
    return jl.minimize_stochastic(loss, x0, (X, y), key=key, batch_size=BATCH, max_epochs=max_steps, **settings)


def risk(X: Array, y: Array, **settings: Any) -> jl.Result:
    return jl.risk.fit(X, y, loss=jl.losses.Logistic(), penalty=jl.terms.SquaredL2(WEIGHT), **settings).result


def svm(X: Array, y: Array, **settings: Any) -> jl.Result:
    return jl.svm.fit(X, y, kernel=jl.kernels.RBF(1 / X.shape[1]), **settings).result


def rosenbrock(x0: Array, **settings: Any) -> jl.Result:
    return jl.minimize(chained_rosenbrock, x0, **settings)


class Case(NamedTuple):
    solve: Callable[..., jl.Result]
    steps: int  # few enough that the last still makes progress
    rows: int = 20_000  # With none, it is the variables that are sharded.
    variables: int = 20
    depth: int = 1  # of the loop in which a trip is a step


CASES = {
    "LBFGS": Case(partial(minimize, solver=jl.LBFGS()), 10),
    "NewtonCG": Case(partial(minimize, solver=jl.NewtonCG()), 4),
    "ProximalGradient": Case(partial(minimize, solver=jl.ProximalGradient(), term=jl.terms.L1(WEIGHT)), 10, depth=2),
    "least_squares": Case(least_squares, 4),
    "SVRG": Case(stochastic, 3),
    "risk.fit": Case(risk, 4),
    "svm.fit": Case(svm, 2, rows=2400, depth=2),
    "LBFGS on Rosenbrock": Case(partial(rosenbrock, solver=jl.LBFGS()), 30, rows=0, variables=100_000),
}


def inputs(rows: int, variables: int) -> list[np.ndarray]:
    """Noisy labels ±1 for features on unequal scales; or, with no rows, a start."""
    if not rows:
        return [rosenbrock_start(variables).astype(np.float32)]
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, variables), np.float32) * np.geomspace(0.1, 1, variables, dtype=np.float32)
    return [X, np.where(X.sum(axis=1) > math.sqrt(variables) / 8 * rng.normal(size=rows), np.float32(1), -1)]


class Program(NamedTuple):
    call: Callable[[], jl.Result]
    steps: int
    megabytes: float  # on each device: inputs, outputs and working memory
    traffic: list[int]  # bytes that a device receives in a step, and in one trip of each loop within it


def program(case: Case, devices: tuple[Any, ...]) -> Program:
    mesh = jax.make_mesh((len(devices),), ("rows",), (AxisType.Auto,), devices=devices)
    arrays = jax.device_put(inputs(case.rows, case.variables), jax.NamedSharding(mesh, jax.P("rows")))
    compiled: Any = jax.jit(partial(case.solve, tol=0, max_steps=case.steps)).lower(*arrays).compile()
    memory, traffic = compiled.memory_analysis(), bytes_by_depth(compiled.as_text())[case.depth :]
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return Program(partial(compiled, *arrays), int(compiled(*arrays).steps), size / 1e6, traffic)


def columns(programs: dict[str, Program | None]) -> Row:
    """The time is that of a whole solve, over its steps."""
    times = medians({name: p.call for name, p in programs.items() if p})
    row: Row = {f"ms {name}": p and 1e3 * times[name] / p.steps for name, p in programs.items()}
    return row | {f"MB {name}": p and p.megabytes for name, p in programs.items()}


def grown(case: Case, factor: int) -> Case:
    return case._replace(rows=case.rows * factor) if case.rows else case._replace(variables=case.variables * factor)


def run(options: Options, report: Report) -> None:
    first = tuple(jax.local_devices()[:1])
    pool = tuple(jax.local_devices(backend=None if jax.local_device_count() >= max(DEVICES) else "cpu"))
    simulated = pool[0].platform == "cpu"
    report.fact("several devices", "simulated on the CPU, whose cores they share" if simulated else pool[0].device_kind)
    by_size, by_devices = [], []
    for name, small in CASES.items():
        if not options.wants_problem(name):
            continue
        build, case = cache(program), grown(small, options.scale)
        sizes = {
            "1×": build(case, first),
            "10× rows": build(grown(case, 10), first) if case.rows else None,
            "10× variables": build(case._replace(variables=10 * case.variables), first),
        }
        by_size.append({"solver": name, "rows": case.rows or None, "variables": case.variables} | columns(sizes))
        shared = [build(small if simulated else case, pool[:count]) for count in DEVICES]
        row = columns({f"on {count}": p for count, p in zip(DEVICES, shared, strict=True)})
        traffic = {f"bytes on {count}": p.traffic for count, p in zip(DEVICES, shared, strict=True) if count > 1}
        by_devices.append({"solver": name} | row | traffic)
    report.table("a step on one device", by_size)
    report.table("a step on several: MB a device; bytes it receives [a step, a trip of each inner loop]", by_devices)
