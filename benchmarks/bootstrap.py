"""A bounded likelihood with dict parameters, under ``vmap`` over 200 bootstrap samples.

The model is a random-effects meta-regression: ``y ~ N(X beta, variance + tau)`` with ``tau >= 0``. The true
``tau`` is small, so the bound is active in some samples and not in others.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_lite as jl
from benchmarks import methods
from benchmarks.report import Options, Report
from benchmarks.timing import LADDER, Contender, race, speedup

ACCURACY = 1e-6
SAMPLES, STUDIES, COVARIATES = 200, 100, 4
PEER_STEPS = 1000

Parameters = dict[str, Array]
Sample = tuple[Array, Array, Array]


def negative_log_likelihood(parameters: Parameters, X: Array, y: Array, variance: Array) -> Array:
    total = variance + parameters["tau"]
    return jnp.mean(jnp.log(total) + (y - X @ parameters["beta"]) ** 2 / total) / 2


def resample(count: int) -> Sample:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(STUDIES, COVARIATES))
    variance = rng.uniform(0.2, 1.5, STUDIES)
    y = rng.normal(X @ rng.normal(size=COVARIATES), np.sqrt(variance + 0.1))
    rows = rng.integers(STUDIES, size=(count, STUDIES))
    return jax.device_put((X[rows], y[rows], variance[rows]))


def parameters(beta: float, tau: float) -> Parameters:
    return {"beta": jnp.full(COVARIATES, beta, float), "tau": jnp.asarray(tau, float)}


def ours(samples: Sample) -> Contender:
    def fit(sample: Sample) -> Parameters:
        term = {"beta": None, "tau": jl.terms.NonNegative()}
        start = parameters(0, 1)
        return jl.minimize(negative_log_likelihood, start, sample, solver=jl.LBFGS(), term=term, tol=ACCURACY).x

    fit_all = jax.jit(jax.vmap(fit))
    return Contender("jaxopt_lite.LBFGS", lambda tol: fit_all(samples), (ACCURACY,))


def peer(samples: Sample) -> Contender:
    solve = methods.bind("jaxopt.LBFGSB", negative_log_likelihood, PEER_STEPS)

    def fit(sample: Sample, tol: Array) -> Parameters:
        bounds = parameters(-np.inf, 0), parameters(np.inf, np.inf)
        return solve(methods.Task(parameters(0, 1), sample, tol, bounds)).x

    fit_all = jax.jit(jax.vmap(fit, (0, None)))
    return Contender("jaxopt.LBFGSB", lambda tol: fit_all(samples, tol), LADDER)


def run(options: Options, report: Report) -> None:
    samples = resample(SAMPLES * options.scale)
    gradients = jax.jit(jax.vmap(jax.grad(negative_log_likelihood)))

    def largest_projected_gradient(fits: Parameters) -> float:
        gradient = gradients(fits, *samples)
        entries = np.column_stack([gradient["beta"], np.minimum(gradient["tau"], fits["tau"])])
        return float(np.max(np.abs(entries)))

    builders = {"jaxopt_lite.LBFGS": ours, "jaxopt.LBFGSB": peer}
    contenders = (build(samples) for name, build in builders.items() if options.wants_solver(name))
    rows = race(contenders, largest_projected_gradient, ACCURACY)
    for row in rows:
        row["compile ms"] = None if row["warm ms"] is None else row["first call ms"] - row["warm ms"]
    report.table(f"{len(samples[0])} bootstrap fits", rows)
    report.fact("jaxopt's compile time over ours", speedup(rows, "compile ms"))
    report.fact("jaxopt's run time over ours", speedup(rows))
