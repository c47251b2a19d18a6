"""Kernel SVMs on public data: training, prediction, tuning by gradient, and memory."""

import itertools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from sklearn.datasets import load_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

import jaxopt_lite as jl
from benchmarks.data import Rows, repeated
from benchmarks.report import Options, Report, Row, is_ours, version
from benchmarks.timing import peak_megabytes, seconds, speedup

ACCURACY = 1e-4  # the largest relative error in the dual value that counts as solved
PEER_CACHE_MB = 8000
ROUNDS = 5
ROUND_SECONDS = 5.0  # A contender that has used this much sits out the remaining rounds.
PEERS = {"sklearn": "scikit-learn", "sklearnex": "scikit-learn-intelex"}
CONTENDERS: list[tuple[str, Any]] = [
    ("jaxopt_lite", np.float32),
    ("jaxopt_lite", np.float64),
    ("sklearnex", np.float32),
    ("sklearnex", np.float64),
    ("sklearn", np.float64),
]


class Case(NamedTuple):
    """An RBF problem, and LIBSVM's dual value for it at ``tol=1e-5``."""

    file: str
    features: int
    standardised: bool
    C: float
    gamma: float
    optimum: float

    def load(self, folder: Path, suffix: str = "") -> Rows:
        path = folder / f"{self.file}{suffix}.bz2"
        X, y = load_svmlight_file(str(path), n_features=self.features, zero_based=False)
        return scale(X.toarray()) if self.standardised else X.toarray(), np.where(y > 0, 1.0, -1.0)


CASES = {
    "spambase": Case("spambase", 57, True, 10, 1 / 57, 4898.4213),
    "phishing": Case("phishing", 68, False, 10, 0.1, 16185.5932),
    "ijcnn1.val": Case("ijcnn1.val", 22, False, 32, 2, 2146.9683),
    "magic04": Case("magic04", 10, True, 10, 0.1, 53711.4319),
    "a9a": Case("a9a", 123, False, 1, 0.05, 10725.8516),
    "magic04_C1000": Case("magic04", 10, True, 1000, 0.1, 3976526.76),
}


class Audit(NamedTuple):
    error: float  # the relative error in the dual value
    violation: float  # the KKT violation of the maximal violating pair
    infeasibility: float  # the largest violation of a constraint, as a fraction of Σα


def audit(case: Case, X: np.ndarray, y: np.ndarray, beta: np.ndarray) -> Audit:
    """Check dual coefficients in float64."""
    support = beta != 0
    lower = np.minimum(y * case.C, 0)
    upper = np.maximum(y * case.C, 0)
    strips = (rbf_kernel(strip, X[support], gamma=case.gamma) for strip in np.array_split(X, len(X) // 500))
    scores = np.concatenate([strip @ beta[support] for strip in strips])
    residual = y - scores
    value = beta @ (y - scores / 2)
    outside = max(abs(beta.sum()), np.max(beta - upper), np.max(lower - beta))
    violation = residual[beta < upper].max() - residual[beta > lower].min()
    return Audit(abs(value / case.optimum - 1), violation, outside / np.abs(beta).sum())


def fit(library: str, case: Case, X: np.ndarray, y: np.ndarray) -> Any:
    if is_ours(library):
        return jl.svm.fit(X, y, C=case.C, kernel=jl.kernels.RBF(case.gamma))
    return import_module(f"{library}.svm").SVC(C=case.C, gamma=case.gamma, cache_size=PEER_CACHE_MB).fit(X, y)


def dual_coefficients(model: Any, rows: int) -> np.ndarray:
    if isinstance(model, jl.svm.Model):
        return np.asarray(model.dual_coef, float)
    return np.bincount(model.support_, model.dual_coef_[0], rows)


def timed(calls: Mapping[str, Callable[[], Any]]) -> tuple[dict[str, Any], list[Row]]:
    """Return each call's output, its first time, and its median time over interleaved rounds."""
    outputs: dict[str, Any] = {}
    times: dict[str, list[float]] = {name: [] for name in calls}

    def call(name: str) -> Any:
        outputs[name] = calls[name]()
        return outputs[name]

    def warm_times(name: str) -> list[float]:
        """Leave out our first call, which compiles. The peers need no warming."""
        return times[name][1:] if is_ours(name) else times[name]

    for name in list(calls) * ROUNDS:
        if sum(warm_times(name)) < ROUND_SECONDS:
            times[name].append(seconds(partial(call, name)))
    rows = [{"solver": name, "first s": times[name][0], "warm s": float(np.median(warm_times(name)))} for name in calls]
    return outputs, rows


def train(name: str, case: Case, options: Options, report: Report) -> Row:
    # The work grows as the square of the rows. Copies of a row, with its C split, keep the optimum.
    copies = math.isqrt(options.scale)
    X, y = repeated(case.load(options.data), copies)
    case = case._replace(C=case.C / copies)
    contenders = {
        f"{library}.{dtype.__name__}": (library, dtype)
        for library, dtype in CONTENDERS
        if (is_ours(library) or version(PEERS[library]))
        and (not options.solvers or any(part in f"{library}.{dtype.__name__}" for part in options.solvers))
    }
    jax.clear_caches()
    models, rows = timed({key: partial(fit, who, case, dtype(X), y) for key, (who, dtype) in contenders.items()})
    for row in rows:
        found = audit(case, X, y, dual_coefficients(models[row["solver"]], len(y)))
        row |= {"dual error": found.error, "violation": found.violation}
        if not found.error <= ACCURACY:
            row |= {"first s": None, "warm s": None}
    report.table(name, rows)
    if name == "a9a":
        tests, labels = case.load(options.data, ".t")
        calls = {key: partial(models[key].predict, dtype(tests)) for key, (_, dtype) in contenders.items()}
        guesses, times = timed(calls)
        report.table("predicting a9a.t", [r | {"right": int(np.sum(guesses[r["solver"]] == labels))} for r in times])
    return {"warm": speedup(rows, "warm s"), "first call": speedup(rows, "first s")}


def tuning(options: Options, report: Report) -> None:
    X, new, y, labels = train_test_split(*CASES["spambase"].load(options.data), test_size=0.3, random_state=0)

    def loss(logs: Any) -> Any:
        C, gamma = jnp.exp(logs)
        scores = jl.svm.fit(X, y, C=C, kernel=jl.kernels.RBF(gamma)).decision_function(new)
        return jnp.mean(jnp.logaddexp(0, -labels * scores))

    grid = np.log(list(itertools.product(np.geomspace(0.1, 1000, 10), np.geomspace(1e-4, 1, 10))))
    best = min(map(float, map(jax.jit(loss), grid)))
    with_gradient = jax.jit(jax.value_and_grad(loss))
    values = []

    def counted(logs: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = jax.device_get(with_gradient(logs))
        values.append(float(value))
        return value, gradient

    start = np.log([1, 1 / X.shape[1]])  # scikit-learn's defaults
    scipy.optimize.minimize(counted, start, method="L-BFGS-B", jac=True, options={"maxfun": 20})
    needed = next((i for i, value in enumerate(values, 1) if value <= 1.01 * best), None)
    row = {"best of 10 × 10": f"{best:.5f}", "best of 20 fits": f"{min(values[:20]):.5f}", "fits to within 1%": needed}
    report.table(
        "tuning C and gamma on spambase by gradient",
        [row | {"s a fit and gradient": seconds(partial(with_gradient, start))}],
    )


def _large_fit(rows: int) -> Row:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 20)).astype(np.float32)
    y = X[:, 0] * X[:, 1] + X[:, 2] + 0.1 * rng.normal(size=rows) > 0
    models = []
    time = seconds(lambda: models.append(jl.svm.fit(X, y, kernel=jl.kernels.RBF(0.05), cache_mb=500)))
    found = {"converged": bool(models[0].result.converged), "support vectors": int(models[0].support.sum())}
    return {"rows": str(rows), "s": time, "peak MB": peak_megabytes()} | found


def memory(options: Options, report: Report) -> None:
    rows = 200_000 * math.isqrt(options.scale)
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        report.table("a large fit in a process of its own, float32", [pool.submit(_large_fit, rows).result()])


def run(options: Options, report: Report) -> None:
    report.fact("peers", ", ".join(f"{package} {version(package) or 'absent'}" for package in PEERS.values()))
    ratios = {}
    for name, case in CASES.items():
        if not (options.data / f"{case.file}.bz2").exists():
            report.absent(name)
        elif options.wants_problem(name):
            ratios[name] = train(name, case, options, report)
    report.speedups(ratios)
    for part in [tuning, memory] if (options.data / "spambase.bz2").exists() else [memory]:
        if options.wants_problem(part.__name__):
            part(options, report)
