"""`SVC` against scikit-learn's: a grid search, many classes and sparse text."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_svmlight_file
from sklearn.model_selection import GridSearchCV

import jaxopt_lite as jl
from benchmarks.data import Rows
from benchmarks.report import Options, Report, Row
from benchmarks.svm import CASES, timed
from benchmarks.timing import peak_megabytes, seconds

MODULES = "jaxopt_lite.estimators", "sklearn.svm"


def clusters(classes: int) -> Rows:
    """Draw a Gaussian cluster of 10 rows for each class."""
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(classes), 10)
    return 2 * rng.normal(size=(classes, 8))[y] + rng.normal(size=(len(y), 8)), y


def race(name: str, train: Rows, test: Rows, report: Report, **parameters: Any) -> None:
    models, rows = timed({m: partial(import_module(m).SVC(**parameters).fit, *train) for m in MODULES})
    guesses, predictions = timed({m: partial(model.predict, test[0]) for m, model in models.items()})
    for row, prediction in zip(rows, predictions, strict=True):
        row |= {"predicting, s": prediction["warm s"], "right": int(np.sum(guesses[row["solver"]] == test[1]))}
    report.table(name, rows)


def pendigits(options: Options, report: Report) -> None:
    X, y = load_svmlight_file(options.data / "pendigits.bz2", n_features=16)
    new, labels = load_svmlight_file(options.data / "pendigits.t.bz2", n_features=16)
    race("pendigits", (X.toarray() / 100, y), (new.toarray() / 100, labels), report, C=10, gamma=1)


def reuters(options: Options, report: Report) -> None:
    def load(suffix: str) -> Rows:
        X, y = load_svmlight_file(options.data / f"reuters{suffix}.bz2", n_features=9947, zero_based=False)
        X.indices = X.indices.astype(np.int32)  # LIBSVM needs 32-bit indices
        X.indptr = X.indptr.astype(np.int32)
        return X, y

    race("reuters, sparse, RBF", load(""), load(".t"), report)


def grid_search(options: Options, report: Report) -> None:
    X, y = CASES["spambase"].load(options.data)
    grid = {"C": [1, 10, 100], "gamma": [0.003, 0.02, 0.1]}
    rows = []
    jax.clear_caches()
    for module in MODULES:
        search = GridSearchCV(import_module(module).SVC(), grid, cv=5)
        rows.append({"estimator": module, "s": seconds(partial(search.fit, X, y)), "accuracy": search.best_score_})
    report.table("5-fold grid search over 9 settings on spambase, float64, with compilation", rows)


def hundred_classes(options: Options, report: Report) -> None:
    race("100 classes of 10 rows", clusters(100), clusters(100), report)


def _predict(model: Any, X: np.ndarray) -> Row:
    before = peak_megabytes()
    return {"predicting, s": seconds(partial(model.predict, X)), "peak MB beyond the model": peak_megabytes() - before}


def thousand_classes(options: Options, report: Report) -> None:
    X, y = clusters(1000)
    model = jl.estimators.SVC()
    row = {"fitting, s": seconds(partial(model.fit, X, y))}
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        row |= pool.submit(_predict, model, X[::10]).result()
    report.table("1,000 classes of 10 rows, predicting 1,000 in a process of its own", [row])


def run(options: Options, report: Report) -> None:
    on_public_data = [grid_search, pendigits, reuters] if options.data.is_dir() else []
    for part in [*on_public_data, hundred_classes, thousand_classes]:
        if options.wants_problem(part.__name__):
            part(options, report)
