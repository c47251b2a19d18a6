"""Least squares in float64, against SciPy, optimistix and jaxopt, to a value within 1e-8 of the least.

SciPy gets compiled residuals and Jacobians, sparse for bundle adjustment. The JAX peers are matrix-free there,
and sit out the larger bundle, on which one of them asks for 200 GB.
"""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array

import jaxopt_lite as jl
from benchmarks import fits, nist
from benchmarks.fits import Fit
from benchmarks.report import Options, Report, Row, version
from benchmarks.timing import Contender, peak_megabytes, race, speedup

ACCURACY = 1e-8
PEER_STEPS = 1000
TOLERANCES = tuple(10.0**-k for k in range(-2, 15))
BUNDLES = {"bundle, 1,860": (10, 600), "bundle, 20,100": (50, 6600)}
LARGEST = max(BUNDLES, key=BUNDLES.__getitem__)
NIST = ("Misra1a", "Chwirut1", "Gauss1", "Kirby2", "ENSO", "Thurber", "Rat43", "Eckerle4")


def ours(fit: Fit, is_large: bool, tol: Array) -> Array:
    return jl.least_squares(*fit, tol=tol).x


def with_optimistix(fit: Fit, is_large: bool, tol: Any) -> Any:
    import lineax
    import optimistix

    linear = lineax.Normal(lineax.CG(1e-2, 1e-12, max_steps=500)) if is_large else lineax.QR()
    solver: Any = optimistix.LevenbergMarquardt(tol, tol, linear_solver=linear)
    settings: Any = {"max_steps": 50 if is_large else PEER_STEPS, "throw": False}
    return optimistix.least_squares(lambda x, args: fit.residual(x, *args), solver, *fit[1:], **settings).value


def with_jaxopt(fit: Fit, is_large: bool, tol: Array) -> Array:
    import jaxopt

    linear: Any = partial(jaxopt.linear_solve.solve_cg, tol=1e-2, maxiter=500) if is_large else "cholesky"
    steps = 50 if is_large else PEER_STEPS
    solver = jaxopt.LevenbergMarquardt(fit.residual, steps, tol=tol, solver=linear, materialize_jac=not is_large)
    return solver.run(fit.x0, *fit.args).params


IN_JAX = {"jaxopt_lite.least_squares": ours, "optimistix.LM": with_optimistix, "jaxopt.LM": with_jaxopt}


def in_jax(method: Callable[..., Array], fit: Fit, is_large: bool, is_batch: bool) -> Callable[[float], Array]:
    def solve(x0: Array, args: Any, tol: Array) -> Array:
        return method(Fit(fit.residual, x0, args), is_large, tol)  # type: ignore[arg-type]

    return partial(jax.jit(jax.vmap(solve, (None, 0, None)) if is_batch else solve), *jax.device_put(fit[1:]))


def in_scipy(fit: Fit, is_large: bool, is_batch: bool) -> Callable[[float], np.ndarray]:
    residual, jacobian = jax.jit(fit.residual), jax.jit(jax.jacfwd(fit.residual))
    assemble, settings = np.asarray, {"method": "lm"}
    if is_large:
        (colours, assemble), settings = fits.bundle_colours(fit), {"method": "trf", "x_scale": "jac"}  # type: ignore[assignment]

        @jax.jit
        def jacobian(x: Array, *args: Any) -> Array:
            return jax.vmap(lambda v: jax.jvp(lambda x: fit.residual(x, *args), (x,), (v,))[1])(colours)

    def solve(args: Any, tol: float) -> np.ndarray:
        functions = lambda x: np.asarray(residual(x, *args)), lambda x: assemble(np.asarray(jacobian(x, *args)))
        tolerances = dict.fromkeys(["ftol", "xtol", "gtol"], min(tol, 0.1))
        return scipy.optimize.least_squares(functions[0], fit.x0, functions[1], **settings, **tolerances).x

    if is_batch:
        return lambda tol: np.stack([solve(args, tol) for args in zip(*fit.args, strict=True)])
    return partial(solve, jax.device_put(fit.args))


def problems(options: Options, report: Report) -> Iterator[tuple[str, Callable[[], Fit]]]:
    if (options.data / "nist").is_dir():
        for name in NIST:
            regression = nist.load(name, options.data / "nist")
            yield f"NIST {name}", partial(Fit, regression.residual, regression.starts[1])
    else:
        report.absent("NIST")
    yield "curves", partial(fits.curves, 10_000 * options.scale)
    if version("diffrax"):
        import diffrax

        yield "ODE", partial(fits.ode, diffrax.ForwardMode())
    else:
        report.absent("diffrax")
    for name, sizes in BUNDLES.items():
        yield name, partial(fits.bundle, *sizes)


def compare(name: str, fit: Fit, options: Options) -> list[Row]:
    is_large, is_batch = name in BUNDLES, name == "curves"
    methods = {solver: method for solver, method in IN_JAX.items() if method is ours or name != LARGEST}
    runs = {solver: partial(in_jax, method) for solver, method in methods.items()} | {"scipy.least_squares": in_scipy}

    def value(x: Array, *args: Any) -> Array:
        return jnp.sum(fit.residual(x, *args) ** 2)

    values = jax.jit(jax.vmap(value) if is_batch else value)
    reference = in_jax(ours, fit, is_large, is_batch) if is_batch else in_scipy(fit, is_large, is_batch)
    least = values(reference(1e-12), *fit.args)
    contenders = (
        Contender(
            solver, build(fit, is_large, is_batch), TOLERANCES[8:] if is_batch and "scipy" in solver else TOLERANCES
        )
        for solver, build in runs.items()
        if options.wants_solver(solver)
    )
    return race(contenders, lambda x: float(np.max(values(x, *fit.args) / least - 1)), ACCURACY)


def run(options: Options, report: Report) -> None:
    warnings.filterwarnings("ignore", module="jaxopt")
    ratios: dict[str, Any] = {}
    for name, build in problems(options, report):
        if options.wants_problem(name):
            report.table(name, rows := compare(name, build(), options))
            ratios[name] = speedup(rows)
    if on_nist := [ratios.pop(name) for name in list(ratios) if name.startswith("NIST")]:
        ratios["NIST, geometric mean"] = None if None in on_nist else float(np.exp(np.mean(np.log(on_nist))))
    report.speedups({name: {"warm": ratio} for name, ratio in ratios.items()})
    if options.wants_problem("memory"):
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
            report.fact(
                "the largest bundle at default settings, in a process of its own", pool.submit(_largest).result()
            )


def _largest() -> str:
    jax.config.update("jax_enable_x64", True)
    result = jl.least_squares(*fits.bundle(*BUNDLES[LARGEST]))
    return f"{jl.Status(int(result.status)).name} in {result.steps} steps, with a peak of {peak_megabytes():.0f} MB"
