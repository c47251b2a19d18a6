"""Roots and fixed points, against optimistix, jaxopt, SciPy and plain iteration, to the same error in the answer.

Every contender is compiled, or gets compiled functions. Ours is the default solver. The layer is in float32, and its
answer is a gradient, for which each contender's one tolerance serves both the forward and the backward solve.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.optimize.elementwise
from jax import Array, lax

import jaxopt_lite as jl
from benchmarks import systems
from benchmarks.report import Options, Report, Row
from benchmarks.systems import VOLATILITIES, System
from benchmarks.timing import LADDER, Contender, compiled_megabytes, race, speedup

PEER_STEPS, ROOT_STEPS = 2000, 50
ROOT_RESIDUAL = 1e-8  # below which a run on the square systems counts as solved

Method = Callable[[System, Any], Any]  # from a system and a tolerance to the solution


def ours(system: System, tol: Any, solve: Any = jl.root, **keywords: Any) -> Array:
    return solve(*system, tol=tol, **keywords).x


def ours_for_a_map(system: System, tol: Any) -> Array:
    return jl.fixed_point(*system, tol=tol, diff=jl.Implicit(tol)).x


def iterate(system: System, tol: Any) -> Array:
    """Plain iteration, and for the gradient the same on the adjoint equation."""

    def until_still(step: Callable[[Array], Array], x: Array, tol: Any) -> Array:
        def update(state: Any) -> Any:
            following = step(state[0])
            return following, jnp.max(abs(following - state[0])), state[2] + 1

        return lax.while_loop(lambda s: (s[1] > tol) & (s[2] < PEER_STEPS), update, (x, x.dtype.type(np.inf), 0))[0]

    @jax.custom_vjp
    def solve(args: Any, tol: Any) -> Array:
        return until_still(lambda x: system.fun(x, *args), jnp.asarray(system.x0), tol)

    def forward(args: Any, tol: Any) -> Any:
        x = solve(args, tol)
        return x, (x, args, tol)

    def backward(saved: Any, cotangent: Array) -> Any:
        x, args, tol = saved
        _, pullback = jax.vjp(lambda x, args: system.fun(x, *args), x, args)
        adjoint = until_still(lambda u: cotangent + pullback(u)[0], cotangent, tol * jnp.max(abs(cotangent)))
        return pullback(adjoint)[1], None

    solve.defvjp(forward, backward)
    return solve(system.args, tol)


def with_optimistix(system: System, tol: Any, method: str, linear: str = "", **options: Any) -> Array:
    import lineax
    import optimistix

    def function(x: Array, args: Any) -> Array:
        return system.fun(x, *args)

    settings: Any = {
        "args": system.args,
        "options": options,
        "max_steps": PEER_STEPS if method == "FixedPointIteration" else ROOT_STEPS,
        "throw": False,
    }
    x0, solver = jnp.asarray(system.x0), getattr(optimistix, method)
    if method == "FixedPointIteration":
        adjoint = optimistix.ImplicitAdjoint(getattr(lineax, linear)(tol, tol, max_steps=PEER_STEPS))
        return optimistix.fixed_point(function, solver(0, tol), x0, adjoint=adjoint, **settings).value
    inner = {"linear_solver": getattr(lineax, linear)(1e-3, 1e-3, max_steps=PEER_STEPS)} if linear else {}
    return optimistix.root_find(function, solver(tol, tol, **inner), x0, **settings).value


def with_jaxopt(system: System, tol: Any, method: str, **settings: Any) -> Array:
    import jaxopt

    backward = partial(jaxopt.linear_solve.solve_bicgstab, tol=tol, maxiter=PEER_STEPS)
    solver = getattr(jaxopt, method)(
        system.fun,
        maxiter=ROOT_STEPS if method == "Bisection" else PEER_STEPS,
        tol=tol,
        implicit_diff_solve=backward,
        **settings,
    )
    return solver.run(jnp.asarray(system.x0), *system.args).params


def in_scipy(system: System, method: str, is_map: bool = False) -> Callable[[float], np.ndarray]:
    args = jax.device_put(system.args)

    def residual(x: Array, args: Any) -> Array:
        return system.fun(x, *args) - x if is_map else system.fun(x, *args)

    def on_host(function: Any) -> Callable[[Any], np.ndarray]:
        jitted = jax.jit(function)
        return lambda x: np.asarray(jitted(x, args))

    fun, x0 = on_host(residual), system.x0
    if method == "hybr":
        jacobian = on_host(jax.jacfwd(residual))
        return lambda tol: scipy.optimize.root(fun, x0, jac=jacobian, tol=tol).x
    if method == "newton":  # on every entry at once
        slopes = on_host(jax.grad(lambda x, args: jnp.sum(residual(x, args))))
        return lambda tol: scipy.optimize.newton(fun, x0.copy(), slopes, tol=tol)
    inner = {"alpha": 1.0} if method == "anderson" else {}
    options = {"maxiter": 100, "jac_options": inner}
    return lambda tol: scipy.optimize.root(fun, x0, method=method, options=options | {"fatol": tol}).x


class Case(NamedTuple):
    system: System
    in_jax: dict[str, Method]
    on_host: dict[str, Callable[[], Callable[[float], Any]]]  # each builds a function of the tolerance
    accuracy: float  # of the largest entry of the answer
    tolerances: tuple[float, ...]
    answer: Callable[[Method, System, Any], Array] = lambda method, system, tol: method(system, tol)
    invariant: Callable[[Any], Any] = np.asarray  # the part of the answer that the system determines


def small(scale: int) -> Case:
    system = systems.small()
    in_jax: dict[str, Method] = {
        "jaxopt_lite.root": ours,
        "optimistix.Newton": partial(with_optimistix, method="Newton"),
        "optimistix.Chord": partial(with_optimistix, method="Chord"),
        "jaxopt.Broyden": partial(with_jaxopt, method="Broyden"),
    }
    return Case(system, in_jax, {"scipy.hybr": partial(in_scipy, system, "hybr")}, 1e-10, LADDER[::2])


def volatilities(scale: int, from_inflection: bool = False) -> Case:
    system, (lower, upper) = systems.implied_volatilities(100_000 * scale, from_inflection), VOLATILITIES
    in_jax: dict[str, Method] = {
        "jaxopt_lite.root": partial(ours, term=jl.terms.Box(lower, upper)),
        "optimistix.Newton": partial(with_optimistix, method="Newton", lower=lower, upper=upper),
        "optimistix.Bisection": partial(with_optimistix, method="Bisection", lower=lower, upper=upper),
        "jaxopt.Bisection": partial(with_jaxopt, method="Bisection", lower=lower, upper=upper, check_bracket=False),
    }

    def find_root(tol: float) -> np.ndarray:
        fun = partial(systems.mispricing, xp=np, cdf=scipy.special.ndtr)  # its shapes shrink as equations are solved
        return scipy.optimize.elementwise.find_root(fun, VOLATILITIES, args=system.args, tolerances={"xatol": tol}).x

    def each(method: Method, system: System, tol: Any) -> Array:
        return jax.vmap(lambda x0, args: method(System(system.fun, x0, args), tol))(*system[1:])

    on_host: Any = {"scipy.find_root": lambda: find_root, "scipy.newton": partial(in_scipy, system, "newton")}
    return Case(system, in_jax, on_host, 1e-8, LADDER[4:20:2], each)


def _for_a_map(*linear_solvers: str) -> dict[str, Method]:
    plain = partial(with_optimistix, method="FixedPointIteration")
    return {
        "jaxopt_lite.fixed_point": ours_for_a_map,
        "jax.iteration": iterate,
        **{f"optimistix.iteration, {name}": partial(plain, linear=name) for name in linear_solvers},
        "jaxopt.iteration": partial(with_jaxopt, method="FixedPointIteration"),
        "jaxopt.Anderson": partial(with_jaxopt, method="AndersonAcceleration", ridge=1e-12),
    }


def layer(scale: int) -> Case:
    def gradient(method: Method, system: System, tol: Any) -> Array:
        def loss(W: Array) -> Array:
            return jnp.sum(jnp.sin(3 * method(system._replace(args=(W, *system.args[1:])), jnp.float32(tol))))

        return jax.grad(loss)(system.args[0])

    return Case(
        systems.equilibrium_layer(64 * scale, 512), _for_a_map("GMRES", "BiCGStab"), {}, 1e-4, LADDER[:10], gradient
    )


def sinkhorn(scale: int) -> Case:
    system = systems.sinkhorn(round(1000 * scale**0.5))
    on_host: Any = {"scipy.anderson": partial(in_scipy, system, "anderson", is_map=True)}
    return Case(system, _for_a_map("GMRES"), on_host, 1e-6, LADDER[10:], invariant=lambda f: f - np.mean(f))


def bratu(scale: int) -> Case:
    system = systems.bratu(round(200 * scale**0.5))
    newton = partial(with_optimistix, method="Newton")
    in_jax: dict[str, Method] = {
        "jaxopt_lite.root": ours,
        "optimistix.Newton, BiCGStab": partial(newton, linear="BiCGStab"),
    }
    return Case(system, in_jax, {"scipy.krylov": partial(in_scipy, system, "krylov")}, 1e-6, LADDER[::2])


CASES: dict[str, Callable[[int], Case]] = {
    "small": small,
    "volatilities, from 0.5": volatilities,
    "volatilities, from the inflection": partial(volatilities, from_inflection=True),
    "layer": layer,
    "sinkhorn": sinkhorn,
    "bratu": bratu,
}


def _or_nan(run: Callable[[float], Any], tol: float) -> Any:
    try:
        return jax.block_until_ready(run(tol))
    except (jax.errors.JaxRuntimeError, ValueError):  # which lineax raises when a linear solve breaks down
        return np.nan


def compare(case: Case, options: Options) -> list[Row]:
    def answer(method: Method, x0: Array, args: Any, tol: Any) -> Array:
        return case.answer(method, System(case.system.fun, x0, args), tol)  # type: ignore[arg-type]

    inputs = jax.device_put(case.system[1:])
    runs = {name: partial(jax.jit(partial(answer, method)), *inputs) for name, method in case.in_jax.items()}
    first, method = next(iter(case.in_jax.items()))
    truth = case.invariant(runs[first](max(case.accuracy**2, 10 * float(jnp.finfo(case.system.x0.dtype).eps))))
    jax.clear_caches()  # so that the first call is timed
    runs |= {name: build() for name, build in case.on_host.items()}  # type: ignore[misc]

    def error(found: Any) -> float:
        return float(np.max(abs(case.invariant(found) - truth)) / np.max(abs(truth)))

    contenders = (
        Contender(name, partial(_or_nan, run), case.tolerances)
        for name, run in runs.items()
        if options.wants_solver(name)
    )
    rows = race(contenders, error, case.accuracy)
    megabytes = compiled_megabytes(partial(answer, method), *inputs, case.accuracy)
    return [row | {"working MB": megabytes if row["solver"] == first else None} for row in rows]


def square_runs(name: str, system: System, options: Options) -> Iterator[Row]:
    fun, jacobian = jax.jit(system.fun), jax.jit(jax.jacfwd(system.fun))

    def default(x0: Any) -> Any:
        result = jl.root(system.fun, x0)
        return result.x, result.converged

    def minpack(method: str, x0: Any) -> Any:
        result = scipy.optimize.root(fun, x0, jac=jacobian, method=method, tol=1e-13)
        return result.x, result.success

    def newton(x0: Any) -> Any:
        import optimistix

        solver: Any = optimistix.Newton(1e-12, 1e-10)
        found: Any = optimistix.root_find(lambda x, _: system.fun(x), solver, x0, max_steps=PEER_STEPS, throw=False)
        return found.value, found.result == optimistix.RESULTS.successful

    solvers: dict[str, Any] = {"jaxopt_lite.root": jax.jit(default), "optimistix.Newton": jax.jit(newton)}
    solvers |= {f"scipy.{method}": partial(minpack, method) for method in ("hybr", "lm")}
    for solver in filter(options.wants_solver, solvers):
        for factor, x0 in zip(systems.FACTORS, system.starts(), strict=True):
            with options.precision(solver):
                x, is_claimed = solvers[solver](np.array(x0))
            is_root = bool(np.max(abs(fun(np.asarray(x, float)))) <= options.threshold(solver, ROOT_RESIDUAL))
            yield {"solver": solver, "start": f"{name} × {factor}", "solved": is_root, "claimed": bool(is_claimed)}


def count_solved(options: Options, report: Report) -> None:
    runs = [run for pair in systems.square_mgh().items() for run in square_runs(*pair, options)]

    def summary(solver: str) -> Row:
        own = [(run["solved"], run["claimed"]) for run in runs if run["solver"] == solver]
        counts = {"and said so": own.count((True, True)), "false claims": own.count((False, True))}
        return {"solver": solver, "runs": len(own), "solved": sum(solved for solved, _ in own)} | counts

    report.table("square systems", list(map(summary, dict.fromkeys(run["solver"] for run in runs))))
    if options.verbose:
        report.table("misses", [run for run in runs if not (run["solved"] and run["claimed"])])


def run(options: Options, report: Report) -> None:
    warnings.simplefilter("ignore")
    ratios = {}
    for name, build in CASES.items():
        if options.wants_problem(name):
            case = build(options.scale)
            with jax.enable_x64(case.system.x0.dtype == np.float64):
                report.table(name, rows := compare(case, options))
            ratios[name] = {"warm": speedup(rows)}
    report.speedups(ratios)
    if options.wants_problem("square"):
        count_solved(options, report)
