"""Solve, then differentiate a validation loss in log λ: time to a relative error of 1e-4, in float64."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_lite as jl
from benchmarks.bilevel import Problem, problems
from benchmarks.methods import MEMORY
from benchmarks.report import Options, Report, Row, is_ours, library
from benchmarks.timing import Contender, compiled_megabytes, race, speedup

ACCURACY = 1e-4
TOLERANCES = tuple(10.0**-k for k in range(1, 13))
PEER_STEPS = 10_000
DENSE_LIMIT = 1000
BACKWARD_TOL = 1e-6  # For the contenders that are named CG backward.

# ``inner(problem, weight, train, tol)`` is the differentiable solution. ``tol=None`` means the defaults.
Inner = Callable[[Problem, Array, tuple[Array, ...], Any], Array]


def ours(problem: Problem, weight: Array, train: tuple[Array, ...], tol: Any, **settings: Any) -> Array:
    term = jl.terms.L1(weight) if problem.lasso else None
    return jl.minimize(problem.fun, jnp.zeros(problem.size), (weight, *train), term=term, tol=tol, **settings).x


def with_jaxopt(problem: Problem, weight: Array, train: tuple[Array, ...], tol: Any, cg: bool = False) -> Array:
    import jaxopt

    settings: dict[str, Any] = {} if tol is None else {"tol": tol, "maxiter": PEER_STEPS}
    if cg:
        settings["implicit_diff_solve"] = partial(jaxopt.linear_solve.solve_cg, tol=BACKWARD_TOL)
    x0 = jnp.zeros(problem.size)
    if problem.lasso:
        solver = jaxopt.ProximalGradient(problem.fun, jaxopt.prox.prox_lasso, **settings)
        return solver.run(x0, weight, weight, *train).params
    return jaxopt.LBFGS(problem.fun, history_size=MEMORY, **settings).run(x0, weight, *train).params


def with_optimistix(
    problem: Problem,
    weight: Array,
    train: tuple[Array, ...],
    tol: Any,
    solver: str = "LBFGS",
    cg: bool = False,
) -> Array:
    import lineax
    import optimistix

    x0, args = jnp.zeros(problem.size), (weight, *train)
    settings: dict[str, Any] = {"max_steps": PEER_STEPS, "throw": False}
    if cg:
        settings["adjoint"] = optimistix.ImplicitAdjoint(lineax.CG(rtol=BACKWARD_TOL, atol=BACKWARD_TOL**2))
        settings["tags"] = frozenset({lineax.positive_semidefinite_tag})
    method = getattr(optimistix, solver)(rtol=tol, atol=tol)
    if not problem.lasso:
        return optimistix.minimise(lambda x, args: problem.fun(x, *args), method, x0, args, **settings).value

    # It has no proximal solver, so it gets the proximal gradient map, with the step 1 / L for free.
    X = problem.train[0]
    step = len(X) / np.linalg.norm(X, 2) ** 2

    def proximal_step(x: Array, args: tuple[Array, ...]) -> Array:
        z = x - step * jax.grad(problem.fun)(x, *args)
        return z - jnp.clip(z, -step * args[0], step * args[0])

    return optimistix.fixed_point(proximal_step, method, x0, args, **settings).value


def solvers(problem: Problem) -> dict[str, Inner]:
    if problem.lasso:
        return {
            "jaxopt_lite.default": ours,
            "jaxopt.ProximalGradient": with_jaxopt,
            "optimistix.FixedPointIteration": partial(with_optimistix, solver="FixedPointIteration"),
        }
    matrix_free: dict[str, Inner] = {
        "jaxopt_lite.default": ours,
        "jaxopt.LBFGS": with_jaxopt,
        "jaxopt.LBFGS, CG backward": partial(with_jaxopt, cg=True),
    }
    if problem.size > DENSE_LIMIT:
        return matrix_free | {
            "jaxopt_lite.default, CG backward": partial(ours, diff=jl.Implicit(tol=BACKWARD_TOL)),
            "optimistix.LBFGS, CG backward": partial(with_optimistix, cg=True),
        }
    return matrix_free | {
        "optimistix.LBFGS": with_optimistix,
        "optimistix.BFGS": partial(with_optimistix, solver="BFGS"),
    }


def derivative(problem: Problem, inner: Inner) -> Callable[..., Array]:
    """A function of ``(*inputs(problem), tol)``."""

    def loss(log_weight: Array, train: tuple[Array, ...], held_out: tuple[Array, ...], tol: Any) -> Array:
        return problem.loss(inner(problem, jnp.exp(log_weight), train, tol), *held_out)

    return jax.grad(loss)


def inputs(problem: Problem) -> tuple[Any, ...]:
    return jax.device_put((np.log(problem.weight), problem.train, problem.held_out))


def contender(name: str, problem: Problem, inner: Inner) -> Contender:
    import_module(library(name))  # Now, so that the first call is not charged for it.
    call = partial(jax.jit(derivative(problem, inner)), *inputs(problem))
    on_device = {tol: jnp.asarray(tol) for tol in TOLERANCES}
    return Contender(name, lambda tol: call(on_device.get(tol)), TOLERANCES)


def measure(problem: Problem, options: Options) -> list[Row]:
    reference = problem.reference()

    def relative_error(estimate: Array) -> float:
        return abs(float(estimate) / reference - 1)

    wanted = {name: inner for name, inner in solvers(problem).items() if options.wants_solver(name)}
    contenders = [contender(name, problem, inner) for name, inner in wanted.items()]
    rows = race(contenders, relative_error, ACCURACY)
    for row, (name, call, _) in zip(rows, contenders, strict=True):
        has_defaults = library(name) != "optimistix"  # It requires its tolerances.
        row["error at defaults"] = relative_error(call(None)) if has_defaults else None
    return rows


def memory(problem: Problem) -> list[Row]:
    def megabytes(max_steps: int) -> float | None:
        return compiled_megabytes(derivative(problem, partial(ours, max_steps=max_steps)), *inputs(problem), None)

    return [{"max_steps": max_steps, "MB": megabytes(max_steps)} for max_steps in (100, 10_000)]


def run(options: Options, report: Report) -> None:
    ratios = {}
    for name, build in problems(options.scale).items():
        if not options.wants_problem(name):
            continue
        problem = build()
        rows = measure(problem, options)
        report.table(name, rows)
        ratios[name] = {"solve and gradient": speedup(rows)}
        if problem.size > DENSE_LIMIT and any(is_ours(row["solver"]) for row in rows):
            report.table(f"compiled memory of our gradient on {name}", memory(problem))
    report.speedups(ratios)
