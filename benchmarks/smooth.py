"""Time to a largest gradient entry of 1e-6 on smooth problems, in float64."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import data, methods
from benchmarks.methods import Function, Task, is_traceable
from benchmarks.objectives import beale, chained_rosenbrock, logistic, rosenbrock_pairs, rosenbrock_start
from benchmarks.report import Options, Report, Row, is_ours
from benchmarks.timing import LADDER, Contender, race, speedup

ACCURACY = 1e-6
PEER_STEPS = 10_000

LBFGS = ("jaxopt_lite.LBFGS", "optax.lbfgs", "jaxopt.LBFGS", "optimistix.LBFGS", "scipy.L-BFGS-B")
# The other solvers, and the most variables that each is given. Some hold a dense matrix; optimistix's
# nonlinear CG has a backtracking search, and takes minutes on the larger problems.
DEFAULT = "jaxopt_lite.default"
OTHERS = {
    DEFAULT: np.inf,
    "jaxopt_lite.BFGS": 1000,
    "jaxopt_lite.Newton": 1000,
    "jaxopt_lite.NewtonCG": np.inf,
    "jaxopt.BFGS": 1000,
    "jaxopt.NonlinearCG": np.inf,
    "optimistix.BFGS": 1000,
    "optimistix.NonlinearCG": 100,
    "scipy.BFGS": 200,
    "scipy.CG": np.inf,
    "scipy.Newton-CG": np.inf,
    "scipy.trust-ncg": np.inf,
    "scipy.trust-exact": 1000,
}
# These stop on the largest gradient entry, as ours do, so they need no search for a tolerance.
SAME_NORM = ("optax.lbfgs", "scipy.L-BFGS-B", "scipy.BFGS", "scipy.CG")


class Problem(NamedTuple):
    """Where ``x0`` has two axes, its rows, and those of every argument, are separate problems."""

    fun: Function
    x0: Any
    args: tuple[Any, ...] = ()


def softmax(w: Array, X: Array, one_hot: Array, weight: Array) -> Array:
    logits = X @ w.reshape(X.shape[1], -1)
    return -jnp.sum(one_hot * jax.nn.log_softmax(logits)) / len(X) + weight * jnp.sum(w**2) / 2


def logistic_regression(rows: data.Rows, weight: float) -> Problem:
    return Problem(logistic, np.zeros(rows[0].shape[1]), (*rows, weight))


def small_regressions(count: int, rows: int = 50, features: int = 5) -> Problem:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, rows, features))
    margins = np.einsum("brf,bf->br", X, rng.normal(size=(count, features)))
    y = np.sign(margins + rng.logistic(size=margins.shape))
    return Problem(logistic, np.zeros((count, features)), (X, y, np.full(count, 1e-2)))


def problems(folder: Path, scale: int = 1) -> dict[str, Callable[[], Problem]]:
    pairs, members = 100_000 * scale, 1000 * scale
    return {
        "rosenbrock_2": lambda: Problem(chained_rosenbrock, rosenbrock_start(2)),
        "beale": lambda: Problem(beale, np.ones(2)),
        "chained_rosenbrock_10": lambda: Problem(chained_rosenbrock, rosenbrock_start(10)),
        "chained_rosenbrock_100": lambda: Problem(chained_rosenbrock, rosenbrock_start(100)),
        f"rosenbrock_pairs_{pairs}": lambda: Problem(rosenbrock_pairs, rosenbrock_start(pairs)),
        "logistic_breast_cancer": lambda: logistic_regression(data.breast_cancer(), 1e-3),
        "logistic_a9a": lambda: logistic_regression(data.repeated(data.a9a(folder), scale), 1e-4),
        "softmax_digits": lambda: Problem(softmax, np.zeros(640), (*data.repeated(data.digits(), scale), 1e-3)),
        f"vmap_{members}_logistic": lambda: small_regressions(members),
    }


def contender(name: str, problem: Problem) -> Contender:
    fun, x0, args = problem
    solve = methods.bind(name, fun, None if is_ours(name) else PEER_STEPS)
    tolerances = (ACCURACY,) if is_ours(name) or name in SAME_NORM else LADDER

    def solution(x0: Array, args: tuple[Any, ...], tol: Any) -> Array:
        return solve(Task(x0, args, ACCURACY if len(tolerances) == 1 else tol)).x

    if is_traceable(name):
        jitted = jax.jit(solution if x0.ndim == 1 else jax.vmap(solution, (0, 0, None)))
        # The tolerance waits on the device, so that searching it adds nothing to a peer's time.
        on_device = {tol: jnp.asarray(tol) for tol in tolerances}
        return Contender(name, lambda tol: jitted(x0, args, on_device[tol]), tolerances)
    if x0.ndim == 1:
        return Contender(name, partial(solution, x0, args), tolerances)
    members = [(start, tuple(rest)) for start, *rest in zip(x0, *args, strict=True)]
    return Contender(name, lambda tol: np.stack([solution(*member, tol) for member in members]), tolerances)


def measure(problem: Problem, options: Options) -> list[Row]:
    problem = Problem(problem.fun, *jax.device_put((problem.x0, problem.args)))
    gradient = jax.grad(problem.fun)
    check = jax.jit(gradient if problem.x0.ndim == 1 else jax.vmap(gradient))

    def largest_gradient_entry(x: Array) -> float:
        return float(np.max(np.abs(check(x, *problem.args))))

    largest_gradient_entry(problem.x0)  # JAX caches parts of this trace: let every contender find them.
    names = list(LBFGS)
    if options.all_solvers:
        names += [name for name, limit in OTHERS.items() if problem.x0.shape[-1] <= limit]
    contenders = (contender(name, problem) for name in names if options.wants_solver(name))
    return race(contenders, largest_gradient_entry, ACCURACY)


def compare(rows: list[Row], all_solvers: bool) -> Row:
    lbfgs = [row for row in rows if row["solver"] in LBFGS]
    jitted = [row for row in lbfgs if is_traceable(row["solver"])]
    ratios = {"L-BFGS": speedup(lbfgs), "first call (JAX peers)": speedup(jitted, "first call ms")}
    if not all_solvers:
        return ratios
    ours = {row["solver"]: row["warm ms"] for row in rows if is_ours(row["solver"]) and row["warm ms"] is not None}
    default = min(ours.values()) / ours[DEFAULT] if DEFAULT in ours else None
    return ratios | {"any solver": speedup(rows), "our best over our default": default}


def run(options: Options, report: Report) -> None:
    ratios = {}
    for name, build in problems(options.data, options.scale).items():
        if not options.wants_problem(name):
            continue
        try:
            problem = build()
        except FileNotFoundError:
            report.absent(name)
            continue
        rows = measure(problem, options)
        report.table(name, rows)
        ratios[name] = compare(rows, options.all_solvers)
    report.speedups(ratios)
