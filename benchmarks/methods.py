"""Our solvers and the peers' behind one signature. A peer is imported only when it is used."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxopt_lite as jl
from benchmarks.report import OURS, is_ours, library

MEMORY = 10

Function = Callable[..., jax.Array]


class Task(NamedTuple):
    """The inputs of one solve. ``tol=None`` is the solver's default; ``bounds`` is (lower, upper)."""

    x0: Any
    args: tuple[Any, ...] = ()
    tol: Any = None
    bounds: Any = None


class Outcome(NamedTuple):
    x: Any
    success: Any
    evaluations: Any
    steps: Any
    status: Any = None


Solve = Callable[[Task], Outcome]


def is_traceable(name: str) -> bool:
    return library(name) != "scipy"


def bind(name: str, fun: Function, max_steps: int | None = None) -> Solve:
    """The solver ``library.Solver`` for ``fun``, which for ``least_squares`` is the residual.

    The caller jits a traceable solver. SciPy's call jitted functions of their own.
    """
    solver = name.partition(".")[2]
    if library(name) == "scipy":
        return _scipy_least_squares(fun, max_steps) if solver == "least_squares" else _scipy(solver, fun, max_steps)
    adapters = {OURS: _ours, "optax": _optax, "jaxopt": _jaxopt, "optimistix": _optimistix}
    if not is_ours(name):
        import_module(library(name))  # Now, so that the first call is not charged for it.
    return partial(adapters[library(name)], solver, fun, max_steps)


def _ours(solver: str, fun: Function, max_steps: int | None, task: Task) -> Outcome:
    defaults: dict[str, Callable[..., jl.Result]] = {"default": jl.minimize, "least_squares": jl.least_squares}
    entry = defaults.get(solver) or partial(jl.minimize, solver=getattr(jl, solver)())
    term = None if task.bounds is None else jl.terms.Box(*task.bounds)
    result = entry(fun, task.x0, task.args, term=term, tol=task.tol, max_steps=max_steps, on_failure="ignore")
    return Outcome(result.x, result.converged, result.evaluations, result.steps, result.status)


class _OptaxState(NamedTuple):
    x: jax.Array
    gradient: jax.Array
    value: jax.Array
    optimiser: Any
    evaluations: Any
    steps: Any


def _optax(solver: str, fun: Function, max_steps: int | None, task: Task) -> Outcome:
    """optax has no loop of its own. This one stops on the largest gradient entry."""
    import optax

    optimiser = optax.lbfgs(memory_size=MEMORY)

    def objective(x: jax.Array) -> jax.Array:
        return fun(x, *task.args)

    def unfinished(state: _OptaxState) -> jax.Array:
        return (jnp.max(jnp.abs(state.gradient)) > task.tol) & (state.steps < max_steps)

    def step(state: _OptaxState) -> _OptaxState:
        update, inner = optimiser.update(
            state.gradient,
            state.optimiser,
            state.x,
            value=state.value,
            grad=state.gradient,
            value_fn=objective,
        )
        search = inner[-1]  # The line search keeps the value and gradient at the point it accepts.
        evaluations = state.evaluations + search.info.num_linesearch_steps
        return _OptaxState(state.x + update, search.grad, search.value, inner, evaluations, state.steps + 1)

    value, gradient = jax.value_and_grad(objective)(task.x0)
    end = jax.lax.while_loop(unfinished, step, _OptaxState(task.x0, gradient, value, optimiser.init(task.x0), 1, 0))
    return Outcome(end.x, jnp.max(jnp.abs(end.gradient)) <= task.tol, end.evaluations, end.steps)


def _jaxopt(solver: str, fun: Function, max_steps: int | None, task: Task) -> Outcome:
    import jaxopt

    memory = {"history_size": MEMORY} if solver.startswith("LBFGS") else {}
    method = getattr(jaxopt, solver)(fun, maxiter=max_steps, tol=task.tol, implicit_diff=False, unroll=False, **memory)
    bounds = (task.bounds,) if solver == "LBFGSB" else ()
    x, state = method.run(task.x0, *bounds, *task.args)
    return Outcome(x, state.error <= task.tol, state.num_fun_eval, state.iter_num)


def _optimistix(solver: str, fun: Function, max_steps: int | None, task: Task) -> Outcome:
    import optimistix

    memory = {"history_length": MEMORY} if solver == "LBFGS" else {}
    method = getattr(optimistix, solver)(rtol=task.tol, atol=task.tol, **memory)
    solution: Any = optimistix.minimise(
        lambda x, args: fun(x, *args), method, task.x0, task.args, max_steps=max_steps, throw=False
    )
    steps = solution.stats["num_steps"]  # Each is one evaluation, accepted or not.
    return Outcome(solution.value, solution.result == optimistix.RESULTS.successful, steps, steps)


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jitted, and returning arrays that SciPy may write to."""
    jitted = jax.jit(function)
    return lambda *args: jax.tree.map(np.array, jitted(*args))


def _scipy(solver: str, fun: Function, max_steps: int | None) -> Solve:
    def hessian_product(x: jax.Array, v: jax.Array, *args: Any) -> jax.Array:
        return jax.jvp(lambda x: jax.grad(fun)(x, *args), (x,), (v.astype(x.dtype),))[1]

    value_and_grad = _on_host(jax.value_and_grad(fun))
    curvature = {}
    if solver == "trust-exact":
        curvature["hess"] = _on_host(jax.hessian(fun))
    elif solver in ("Newton-CG", "trust-ncg"):
        curvature["hessp"] = _on_host(hessian_product)

    def solve(task: Task) -> Outcome:
        options: dict[str, Any] = {}
        if task.tol is not None:
            options = {"xtol" if solver == "Newton-CG" else "gtol": task.tol, "maxiter": max_steps}
            if solver == "L-BFGS-B":
                options |= {"ftol": 0, "maxcor": MEMORY, "maxfun": np.iinfo(np.int32).max}
        bounds = None if task.bounds is None else scipy.optimize.Bounds(*task.bounds)
        fit = scipy.optimize.minimize(
            value_and_grad,
            np.array(task.x0),
            task.args,
            solver,
            True,
            bounds=bounds,
            options=options,
            **curvature,
        )
        return Outcome(fit.x, fit.success, fit.nfev, fit.nit)

    return solve


def _scipy_least_squares(residual: Function, max_steps: int | None) -> Solve:
    function, jacobian = _on_host(residual), _on_host(jax.jacfwd(residual))

    def solve(task: Task) -> Outcome:
        options = {}
        if task.tol is not None:
            options = {"ftol": task.tol, "xtol": task.tol, "gtol": task.tol, "max_nfev": max_steps}
        bounds = (-np.inf, np.inf) if task.bounds is None else task.bounds
        fit = scipy.optimize.least_squares(function, task.x0, jacobian, bounds, args=task.args, **options)
        return Outcome(fit.x, fit.success, fit.nfev, fit.njev)

    return solve
