"""Regularised risk, warm, to a duality gap of 1e-8 of the starting value, against scikit-learn and skglm."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy.special import entr, expit, kl_div, logsumexp, softmax
from sklearn import datasets, linear_model

import jaxopt_lite as jl
from benchmarks.data import Rows, repeated, wide_counts, wide_regression
from benchmarks.report import Options, Report, Row, library, version
from benchmarks.timing import Contender, peak_megabytes, race, seconds, speedup

ACCURACY = 1e-8
TOLERANCES = tuple(10.0**-k for k in range(3, 15))
POINTS = 50

Answer = tuple[Any, Any]  # coef and intercept; for a path, stacked


class Case(NamedTuple):
    contenders: dict[str, Callable[[float], Answer]]
    gap: Callable[[Answer], float]  # relative to the value at the best constant prediction


def logistic_gap(X: Any, y: np.ndarray, l1: float, l2: float, has_intercept: bool, answer: Answer) -> float:
    """The relative gap, for labels ±1. The dual point is each wrong label's probability, shrunk to be feasible."""
    coef, intercept = (np.asarray(part).ravel() for part in answer)
    margins = y * (X @ coef + intercept)
    prevalence = np.mean(y > 0)
    primal = np.logaddexp(0, -margins).mean() + l1 * np.abs(coef).sum() + l2 * coef @ coef / 2
    p_wrong = expit(-margins)
    if has_intercept:
        totals = np.where(y > 0, p_wrong[y > 0].sum(), p_wrong[y < 0].sum())
        p_wrong *= totals.min() / totals
    correlations = X.T @ (y * p_wrong) / len(y)
    p_wrong *= min(1, l1 / np.abs(correlations).max()) if l1 else 1
    dual = np.mean(entr(p_wrong) + entr(1 - p_wrong)) - (correlations @ correlations / (2 * l2) if l2 else 0)
    return (primal - dual) / (entr(prevalence) + entr(1 - prevalence))


def multinomial_gap(X: np.ndarray, y: np.ndarray, l2: float, answer: Answer) -> float:
    coef, intercept = map(np.asarray, answer)
    scores = X @ coef + intercept
    one_hot = np.eye(len(intercept))[y]
    primal = np.mean(logsumexp(scores, axis=1) - np.sum(one_hot * scores, axis=1)) + l2 * np.sum(coef**2) / 2
    p = softmax(scores, axis=1)
    frequencies = one_hot.mean(axis=0)
    p *= np.min(frequencies / p.mean(axis=0))
    p += np.maximum(frequencies - p.mean(axis=0), 0)
    dual = entr(p).sum(axis=1).mean() - np.sum((X.T @ (p - one_hot) / len(y)) ** 2) / (2 * l2)
    return (primal - dual) / entr(frequencies).sum()


def path_gap(X: Any, y: np.ndarray, scales: np.ndarray, answer: Answer) -> float:
    """The largest relative gap along the path."""
    coef, intercept = map(np.asarray, answer)
    residual = y[:, None] - X @ coef.T - intercept
    primal = np.mean(residual**2, axis=0) / 2 + scales * np.abs(coef).sum(axis=1)
    residual -= residual.mean(axis=0)
    residual /= np.maximum(np.abs(X.T @ residual).max(axis=0) / len(y) / scales, 1)
    return np.max(primal - np.mean(residual * (y[:, None] - residual / 2), axis=0)) / (y.var() / 2)


def poisson_gap(X: np.ndarray, y: np.ndarray, l1: float, answer: Answer) -> float:
    coef, intercept = (np.asarray(part).ravel() for part in answer)
    rates = np.exp(X @ coef + intercept)
    primal = kl_div(y, rates).mean() + l1 * np.abs(coef).sum()
    slopes = rates * (y.sum() / rates.sum()) - y
    slopes *= min(1, l1 * len(y) / np.abs(X.T @ slopes).max())
    dual = np.mean(entr(y + slopes) - entr(y) + slopes)
    return (primal - dual) / kl_div(y, y.mean()).mean()


def _ours(function: Callable[..., Any], X: Any, y: np.ndarray, **settings: Any) -> dict[str, Callable[[float], Answer]]:
    """A dense matrix starts on the device, where a user of JAX has it."""
    X = X if scipy.sparse.issparse(X) else jnp.asarray(X)
    return {"jaxopt_lite.risk": lambda tol: function(X, y, tol=tol, **settings).result.x}


def _fitted(make: Callable[..., Any], X: Any, y: np.ndarray, tol: float) -> Answer:
    model = make(tol=tol).fit(X, y)
    return model.coef_.T, model.intercept_


def _sklearn(X: Any, y: np.ndarray, solvers: list[str], **settings: Any) -> dict[str, Callable[[float], Answer]]:
    make = partial(linear_model.LogisticRegression, max_iter=2000, **settings)
    return {f"scikit-learn.{solver}": partial(_fitted, partial(make, solver=solver), X, y) for solver in solvers}


def _skglm_logistic(X: Any, y: np.ndarray, l1: float, l2: float, intercept: bool, tol: float) -> Answer:
    from skglm import SparseLogisticRegression

    return _fitted(
        partial(SparseLogisticRegression, l1 + l2, l1 / (l1 + l2), max_iter=200, fit_intercept=intercept), X, y, tol
    )


def _by_columns(X: Any) -> Any:
    """The layout that coordinate descent wants."""
    return X.tocsc() if scipy.sparse.issparse(X) else np.asfortranarray(X)


def l2_logistic(X: np.ndarray, y: np.ndarray, intercept: bool = True) -> Case:
    l2 = 1 / len(y)
    solvers = ["newton-cholesky", "newton-cg", "lbfgs"] + ["liblinear"] * (not intercept)
    problem = {"loss": jl.losses.Logistic(), "penalty": jl.terms.SquaredL2(l2), "intercept": intercept}
    contenders = _ours(jl.risk.fit, X, y, **problem) | _sklearn(X, y, solvers, fit_intercept=intercept)
    contenders["skglm.ProxNewton"] = partial(_skglm_logistic, _by_columns(X), y, 0, l2, intercept)
    return Case(contenders, partial(logistic_gap, X, y, 0, l2, intercept))


def l2_through_origin(X: np.ndarray, y: np.ndarray) -> Case:
    return l2_logistic(X, y, intercept=False)


def multinomial(X: np.ndarray, y: np.ndarray) -> Case:
    X = X / 100
    y = y.astype(int)
    l2 = 1 / len(y)
    contenders = _ours(jl.risk.fit, X, y, loss=jl.losses.Multinomial(), penalty=jl.terms.SquaredL2(l2))
    contenders |= _sklearn(X, y, ["newton-cholesky", "newton-cg", "lbfgs"])
    return Case(contenders, partial(multinomial_gap, X, y, l2))


def l1_logistic(X: Any, y: np.ndarray) -> Case:
    """Fit no intercept, since liblinear would penalise one."""
    l1 = np.abs(X.T @ y).max() / len(y) / 2 / 100
    contenders = _ours(jl.risk.fit, X, y, loss=jl.losses.Logistic(), penalty=jl.terms.L1(l1), intercept=False)
    contenders |= _sklearn(X, y, ["liblinear"], C=1 / (l1 * len(y)), l1_ratio=1, fit_intercept=False, random_state=0)
    contenders["skglm.ProxNewton"] = partial(_skglm_logistic, _by_columns(X), y, l1, 0, False)
    return Case(contenders, partial(logistic_gap, X, y, l1, 0, False))


def lasso_path(X: Any, y: np.ndarray) -> Case:
    scales = _lambda_max(X, y) * np.geomspace(1, 1e-3, POINTS)
    columns = _by_columns(X)

    def sklearn(tol: float) -> Answer:
        mean = np.asarray(columns.mean(axis=0)).ravel()
        sparse = scipy.sparse.issparse(X)
        implicit = {"X_offset": mean, "X_scale": np.ones_like(mean)} if sparse else {}
        centred = columns if sparse else columns - mean
        coef = linear_model.lasso_path(centred, y - y.mean(), alphas=scales, tol=tol, max_iter=10**5, **implicit)[1]
        return coef.T, y.mean() - mean @ coef

    def skglm(tol: float) -> Answer:
        from skglm import Lasso

        found = Lasso(tol=tol, max_iter=200).path(columns, y, scales)[1]
        return found[:-1].T, found[-1]

    contenders = _ours(jl.risk.path, X, y, penalty=jl.terms.L1(), scales=scales)
    contenders |= {"scikit-learn.lasso_path": sklearn, "skglm.Lasso": skglm}
    return Case(contenders, partial(path_gap, X, y, scales))


def lasso(X: np.ndarray, y: np.ndarray) -> Case:
    l1 = _lambda_max(X, y) / 100
    columns = _by_columns(X)

    def skglm(tol: float) -> Answer:
        from skglm import Lasso

        return _fitted(partial(Lasso, l1, max_iter=200), columns, y, tol)

    contenders = _ours(jl.risk.fit, X, y, penalty=jl.terms.L1(l1)) | {"skglm.Lasso": skglm}
    contenders["scikit-learn.Lasso"] = partial(_fitted, partial(linear_model.Lasso, l1, max_iter=10**5), columns, y)
    return Case(contenders, lambda answer: path_gap(X, y, np.array([l1]), (np.array([answer[0]]), answer[1])))


def l1_poisson(X: np.ndarray, y: np.ndarray) -> Case:
    """scikit-learn has no such model."""

    def skglm(tol: float) -> Answer:
        from skglm import GeneralizedLinearEstimator, datafits, penalties, solvers

        model = GeneralizedLinearEstimator(
            datafits.Poisson(), penalties.L1(1), solvers.ProxNewton(tol=tol, max_iter=10)
        )
        return model.fit(columns, y).coef_, model.intercept_

    columns = _by_columns(X)
    contenders = _ours(jl.risk.fit, X, y, loss=jl.losses.Poisson(), penalty=jl.terms.L1(1))
    return Case(contenders | {"skglm.ProxNewton": skglm}, partial(poisson_gap, X, y, 1))


def _lambda_max(X: Any, y: np.ndarray) -> float:
    return np.abs(X.T @ (y - y.mean())).max() / len(y)


GROUPS: dict[str, list[tuple[Callable[..., Case], str]]] = {
    "smooth": [
        (l2_logistic, "a9a"),
        (l2_logistic, "spambase"),
        (l2_through_origin, "spambase"),
        (multinomial, "pendigits"),
    ],
    "L1": [(make, data) for make in (lasso_path, l1_logistic) for data in ("a9a", "spambase", "reuters")],
}
GROUPS["L1"] += [(lasso, "wide"), (l1_poisson, "wide_counts")]
SYNTHETIC: dict[str, Callable[[], Rows]] = {"wide": wide_regression, "wide_counts": wide_counts}


def _cases(group: str, options: Options, report: Report) -> Iterator[tuple[str, Case]]:
    for make, data in GROUPS[group]:
        name = f"{make.__name__}_{data}"
        file = options.data / f"{data}.bz2"
        if not options.wants_problem(name):
            continue
        if data in SYNTHETIC:
            yield name, make(*repeated(SYNTHETIC[data](), options.scale))
            continue
        if not file.exists():
            report.absent(file.name)
            continue
        X: Any
        X, y = repeated(datasets.load_svmlight_file(str(file)), options.scale)
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
        labels = y if make is multinomial else np.where(y > 0, 1.0, -1.0)
        yield name, make(X if data == "reuters" else X.toarray(), labels)


def _large_fit(entries: int) -> Row:
    """Time a lasso on a sparse 100,000 × 1,000,000 matrix, with long-tailed column counts like those of words."""
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    shape = 10**5, 10**6
    columns = (shape[1] * rng.random(entries) ** 3).astype(np.int32)
    starts = np.arange(0, entries + 1, entries // shape[0])
    X = scipy.sparse.csr_array((rng.normal(size=entries), columns, starts.astype(np.int32)), shape)
    y = X[:, :1000] @ rng.normal(size=1000) + rng.normal(size=shape[0])
    fit = partial(jl.risk.fit, X, y, penalty=jl.terms.L1(_lambda_max(X, y) / 300))
    model = fit()
    found = {"converged": bool(model.result.converged), "nonzero": int(np.count_nonzero(model.coef))}
    return {"entries": f"{entries:,}", "warm s": seconds(fit), "peak MB": peak_megabytes()} | found


def run(options: Options, report: Report) -> None:
    for peer in "scikit-learn", "skglm":
        report.fact(peer, version(peer) or "absent")
    for group in GROUPS:
        ratios: dict[str, Row] = {}
        for name, case in _cases(group, options, report):
            wanted = [Contender(*pair, TOLERANCES) for pair in case.contenders.items() if options.wants_solver(pair[0])]
            with warnings.catch_warnings(action="ignore"):  # the gap decides who has converged
                rows = race(wanted, case.gap, ACCURACY)
            report.table(name, rows)
            ratios[name] = {"best peer": speedup(rows)} | {
                peer: speedup([row for row in rows if library(row["solver"]) in ("jaxopt_lite", peer)])
                for peer in ("scikit-learn", "skglm")
            }
        report.speedups(ratios)
    if options.wants_problem("memory"):
        with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
            report.table("a sparse lasso in a process of its own", list(pool.map(_large_fit, [10**6, 10**7])))
