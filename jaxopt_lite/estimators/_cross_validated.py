"""Linear models that choose the strength of their penalty by cross-validating a path."""

import copy
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils.sparsefuncs import mean_variance_axis

from .._core.term import Term
from .._data import checks, tables
from .._data.centring import centre
from ..losses import Poisson
from ..risk._terms import by_feature, has_lambda_max
from ..terms import L1
from ._linear import _LOWEST_SCORE, LinearClassifier, LinearRegressor, _Linear

_SCALES = np.geomspace(1e4, 1e-4, 25)  # for a penalty that has no lambda_max
_COVERED = 1e-2, 1e3  # those scales suit a penalty that equals the loss at a multiple in this range
_MAX_LOG_ODDS = -np.log(np.finfo(float).eps)  # caps the loss on a class that a training fold lacks


def _deviations(table: Any, weights: np.ndarray) -> np.ndarray:
    """Return the weighted standard deviation of each column."""
    if scipy.sparse.issparse(table):
        _, variances = mean_variance_axis(table.astype(float), 0, weights)
        return np.sqrt(variances)
    centred = table - centre(table, weights)
    return np.sqrt(np.average(np.square(centred, dtype=float), 0, weights))


def _grid_shift(term: Term, X: Any, weights: np.ndarray, score_scale: np.ndarray) -> float:
    """Return a factor for `_SCALES`. It is 1 if they cover the multiple at which the penalty equals the loss.

    Otherwise it shifts them by a whole number of grid steps, to centre them a little below that multiple.
    """
    deviations = _deviations(X, weights)
    inverse_deviations = np.divide(1, deviations, np.zeros_like(deviations), where=deviations > 0)
    coef = np.multiply.outer(inverse_deviations, score_scale)  # coefficients of typical size
    with jax.enable_x64(True):
        penalty = float(by_feature(term, coef)._penalty(jnp.asarray(coef)))
    balance = len(coef) * np.sum(score_scale**2) / 2 / penalty if penalty > 0 else 1
    if _COVERED[0] <= balance <= _COVERED[1] or not 0 < balance < np.inf:
        return 1
    step = _SCALES[0] / _SCALES[1]
    middle = np.sqrt(np.prod(_COVERED))
    return step ** np.round(np.log(balance / middle) / np.log(step))


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class _CrossValidated(_Linear):
    scales: Any = None
    cv: Any = None
    scoring: Any = None

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}  # as in scikit-learn's group splitters

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Choose the scale by cross-validation, and fit all the rows at it. ``groups`` is passed to the splitter."""
        X, y, weights = self._validated(X, y, sample_weight)
        folds = self._folds(X, y, weights, groups)
        scales = self._scales(X, y, weights)
        scorer = None if self.scoring is None else check_scoring(self, self.scoring)
        refits = self._solutions(X, y, weights, scales=scales)
        self.scales_ = np.array([refit.scale for refit in refits]) if scales is None else scales
        # A scorer may treat equal weights differently from no weights, as a median does.
        is_weighted = np.ptp(tables.weights(sample_weight, len(y))) > 0

        def scores(train: np.ndarray, test: np.ndarray) -> list[float]:
            # Rows are left out by their weights, so that all the folds share one compilation.
            train_weights = weights * np.bincount(train, minlength=len(y))
            solutions = self._solutions(X, y, train_weights, scales=self.scales_)
            rows = X[test]
            model = copy.copy(self)
            model.__dict__.pop("feature_names_in_", None)  # validated rows have no column names
            if scorer is None:
                with jax.enable_x64(X.dtype == np.float64):
                    losses = (model._set_solution(solution)._losses(rows, y[test]) for solution in solutions)
                    return [-np.average(by_row, weights=weights[test]) for by_row in losses]
            truth = self.classes_[y[test]] if is_classifier(self) else y[test]
            weighted = {"sample_weight": weights[test]} if is_weighted else {}
            return [scorer(model._set_solution(solution), rows, truth, **weighted) for solution in solutions]

        self.scores_ = np.array([scores(*fold) for fold in folds])
        means = self.scores_.mean(axis=0)
        if np.isnan(means).all():
            raise ValueError("Every scale has a score of NaN. Check that scoring is defined on each fold of cv.")
        best = np.nanargmax(means)
        self.scale_ = float(self.scales_[best])
        return self._set_solution(refits[best])

    def _score_scale(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the typical size of each output's score."""
        raise NotImplementedError

    def _losses(self, X: Any, y: np.ndarray) -> np.ndarray:
        """Return the loss on each row."""
        raise NotImplementedError

    def _scales(self, X: Any, y: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
        """Return the scales to try, in decreasing order, or None for those of `risk.path`."""
        if self.penalty is None:
            raise ValueError(f"{type(self).__name__} needs a penalty to scale, such as jl.terms.L1().")
        if self.scales is None:
            term = self._term(weights)
            if not isinstance(term, Term) or has_lambda_max(term._as_defined()):
                return None
            return _SCALES * _grid_shift(term._as_defined(), X, weights, self._score_scale(y, weights))
        checks.non_negative("scales", self.scales)
        if np.ndim(self.scales) != 1 or not len(self.scales):
            raise ValueError(f"scales must be a list of multiples of the penalty, or None, but got {self.scales!r}.")
        return -np.sort(-np.asarray(self.scales, float))

    def _folds(self, X: Any, y: np.ndarray, weights: np.ndarray, groups: Any) -> list[list[np.ndarray]]:
        """Return the indices of each fold's training and test rows. ``cv`` may give indices or masks."""
        splits = check_cv(self.cv, y, classifier=is_classifier(self)).split(X, y, groups)
        rows = np.arange(len(y))
        folds = [[rows[part] if len(part) else rows[:0] for part in map(np.asarray, split)] for split in splits]
        if not folds:
            raise ValueError("cv gives no folds. If it is a generator, it may have been used up: pass a list.")
        for number, fold in enumerate(folds):
            for part, use in zip(fold, ("train on", "test on"), strict=True):
                if not weights[part].any():
                    raise ValueError(f"Fold {number} of cv is empty: it has no rows with any weight to {use}.")
        return folds


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LinearClassifierCV(LinearClassifier, _CrossValidated):
    """`LinearClassifier` with the multiple of its penalty that scores best on held-out rows.

    The other parameters and the attributes are those of `LinearRegressorCV`. An integer ``cv`` gives stratified folds.

    >>> X, y = [[0], [1], [2], [3], [6], [7], [8], [9]], list("aaaabbbb")
    >>> model = jl.estimators.LinearClassifierCV(scales=[100, 1], cv=2).fit(X, y)
    >>> print(model.scale_, model.predict([[1], [8]]))
    1.0 ['a' 'b']
    """

    def _score_scale(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        count = np.count_nonzero(np.bincount(y, weights))
        return np.ones(count if count > 2 else ())

    def _losses(self, X: Any, y: np.ndarray) -> np.ndarray:
        if hasattr(self, "predict_log_proba"):
            return np.minimum(-self.predict_log_proba(X)[np.arange(len(y)), y], _MAX_LOG_ODDS)
        scores = self._scores(X)
        lacks_a_class = abs(self.intercept_) >= -_LOWEST_SCORE
        scores = np.where(lacks_a_class, _MAX_LOG_ODDS * np.sign(scores), scores)
        signs = (2 * np.eye(len(self.classes_))[y] - 1)[:, -scores.shape[1] :]
        return np.asarray(self.loss(scores, signs)).reshape(len(y), -1).sum(axis=1)


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LinearRegressorCV(LinearRegressor, _CrossValidated):
    """`LinearRegressor` with the multiple of its penalty that scores best on held-out rows. By default it is the lasso.

    Args:
        penalty: ``"auto"`` is ``L1()``.
        scales: The multiples to try. None means those of `risk.path`, or if the penalty has no `risk.lambda_max`,
            25 from 1e4 down to 1e-4, shifted if the scale of the data calls for it.
        cv: The folds, as scikit-learn takes them. None means 5.
        scoring: One of scikit-learn's scorers, or its name. None means the mean loss, negated.

    Attributes:
        scale_: The multiple with the best mean score, at which the model was fitted on all the rows.
        scales_: The multiples that were tried, in decreasing order.
        scores_: The held-out scores, folds × scales.

    >>> X, y = [[1], [2], [3], [4], [5], [6]], [2, 4, 6, 8, 10, 12]
    >>> model = jl.estimators.LinearRegressorCV(scales=[1, 0.01], cv=3).fit(X, y)
    >>> print(model.scale_, model.coef_.round(2))
    0.01 [2.]
    """

    penalty: Any = "auto"

    def _term(self, weights: np.ndarray) -> Any:
        return L1() if self.penalty == "auto" else self.penalty

    def _score_scale(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.ones(y.shape[1:]) if isinstance(self.loss, Poisson) else _deviations(y, weights)

    def _losses(self, X: Any, y: np.ndarray) -> np.ndarray:
        return np.asarray(self.loss(self._scores(X), y)).reshape(len(y), -1).sum(axis=1)
