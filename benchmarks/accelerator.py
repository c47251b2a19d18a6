"""Check and time the solvers on the default device, with no data and whichever peers are installed.

Each result is printed as it comes. A part that would start after its deadline is left out, and says so.
"""

import dataclasses
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.spatial
import scipy.special

import jaxopt_lite as jl
from benchmarks import constrained, methods, programs
from benchmarks.checks import ACCURACY, CHECKS
from benchmarks.report import Options, Report, Row, version
from benchmarks.timing import Contender, race, seconds, speedup

CHECKS_END, RACES_END = 240, 380  # seconds from the start
GAMMA = 0.05
GRADIENT = 1e-4  # the largest entry that an answer may have, in float32
TOLERANCES = 1e-4, 3e-5, 1e-5
LBFGS = "jaxopt_lite.LBFGS", "optax.lbfgs", "jaxopt.LBFGS", "optimistix.LBFGS"
RIDGE = 0.01
AUDITED_ROWS = 500


def svm_data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, 20), np.float32)
    return X, np.where(X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * rng.normal(size=rows) > 0, 1.0, -1.0)


def _logistic(w: jax.Array, signed_rows: jax.Array) -> jax.Array:
    """At full precision for the peers too, who could not reach the accuracy otherwise."""
    return jnp.mean(jnp.logaddexp(0, -jnp.dot(signed_rows, w, precision="highest"))) + RIDGE * jnp.sum(w**2) / 2


def race_logistic(fits: int, rows: int, features: int, options: Options) -> list[Row]:
    rng = np.random.default_rng(0)
    data = rng.standard_normal((fits, rows, features), np.float32) * np.geomspace(1, 0.1, features, dtype=np.float32)
    data += np.float32(0.5 / features**0.5)

    def error(found: Any) -> float:
        w = np.asarray(found, float).reshape(fits, features)
        slopes = scipy.special.expit(-np.einsum("pij,pj->pi", data, w))
        return float(abs(RIDGE * w - np.einsum("pij,pi->pj", data, slopes) / rows).max())

    def contender(name: str, on_device: jax.Array) -> Contender:
        solve = methods.bind(name, _logistic, 200)

        def one(signed_rows: jax.Array, tol: Any) -> jax.Array:
            return solve(methods.Task(jnp.zeros(features), (signed_rows,), tol)).x

        return Contender(name, partial(jax.jit(jax.vmap(one, (0, None)) if fits > 1 else one), on_device), TOLERANCES)

    with jax.enable_x64(False):
        on_device = jnp.asarray(data if fits > 1 else data[0])
        return race([contender(name, on_device) for name in LBFGS if options.wants_solver(name)], error, GRADIENT)


def race_programs(count: int, options: Options) -> list[Row]:
    on_device = dataclasses.replace(options, solvers=options.solvers or ("jaxopt_lite", "qpax"))
    with jax.enable_x64(True):
        return constrained.race_programs(lambda _: programs.random(count, 10), False, on_device)


def time_svm(rows: int) -> list[Row]:
    """Its error is the largest KKT violation by a pair, among a sample of the rows, in float64."""
    X, y = svm_data(rows)
    models = []
    first, warm = (seconds(lambda: models.append(_fit_svm(X, y))) for _ in range(2))
    beta, sample = np.asarray(models[-1].dual_coef, float), slice(AUDITED_ROWS)
    distances = scipy.spatial.distance.cdist(X[sample], X[beta != 0], "sqeuclidean")
    residuals, beta = y[sample] - np.exp(-GAMMA * distances) @ beta[beta != 0], beta[sample]
    error = residuals[beta < np.maximum(y[sample], 0)].max() - residuals[beta > np.minimum(y[sample], 0)].min()
    return [{"solver": "jaxopt_lite.svm", "error": error, "warm ms": 1e3 * warm, "first call ms": 1e3 * first}]


def _fit_svm(X: np.ndarray, y: np.ndarray) -> jl.svm.Model:
    return jax.block_until_ready(jl.svm.fit(X, y, kernel=jl.kernels.RBF(GAMMA)))


def _time_libsvm(rows: int) -> float:
    from sklearn.svm import SVC

    return seconds(partial(SVC(gamma=GAMMA, cache_size=4000).fit, *svm_data(rows)))


def svm_rows(options: Options) -> int:
    return 2000 if options.small else 100_000


def races(options: Options) -> dict[str, Callable[[], list[Row]]]:
    rows, features, members = (2000, 50, 100) if options.small else (200_000, 500, 10_000)
    return {
        f"L-BFGS on {rows:,} × {features}": partial(race_logistic, 1, rows, features, options),
        f"{members:,} fits of 100 × 10": partial(race_logistic, members, 100, 10, options),
        f"{members:,} programs of 10 variables": partial(race_programs, members, options),
        f"an RBF SVM on {svm_rows(options):,} × 20": partial(time_svm, svm_rows(options)),
    }


def _check(name: str, dtype: str) -> str:
    try:
        errors = CHECKS[name].errors(dtype)
    except Exception as error:  # One fault must not cost the rest of a run on a borrowed machine.
        return f"FAILED: {type(error).__name__}: {error}"
    verdict = "right" if all(error <= ACCURACY[dtype] for error in errors) else "WRONG"
    return "{}: the answer is off by {:.1e}, and its derivative by {:.1e}".format(verdict, *errors)


def run(options: Options, report: Report) -> None:
    start = time.perf_counter()

    def left(end: float) -> float:
        return max(start + end - time.perf_counter(), 0)

    # LIBSVM takes minutes on one core of the host, so it runs beside the checks, which are not timed.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        wants_libsvm = version("scikit-learn") and options.wants_problem("an RBF SVM") and not options.solvers
        libsvm = wants_libsvm and pool.apply_async(_time_libsvm, (svm_rows(options),))
        for dtype in ACCURACY:
            for name in filter(options.wants_problem, CHECKS):
                report.fact(f"{name}, {dtype}", _check(name, dtype) if left(CHECKS_END) else "left out")
        if libsvm:
            libsvm.wait(left(CHECKS_END))
            report.fact("LIBSVM on the SVM below, s", libsvm.get() if libsvm.ready() else f"over {CHECKS_END}")

    ratios = {}
    for name, timed in races(options).items():
        if not (options.wants_problem(name) and left(RACES_END)):
            report.fact(name, "left out")
            continue
        try:
            report.table(name, rows := timed())
            ratios[name] = {"warm": speedup(rows)}
        except Exception as error:  # as in `_check`
            report.fact(name, f"FAILED: {type(error).__name__}: {error}")
    report.speedups(ratios)
    report.fact("seconds in all", time.perf_counter() - start)
