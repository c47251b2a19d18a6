"""Linear models that choose the strength of their penalty by cross-validating a path."""

import copy
import dataclasses
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv

from .._core.term import Term
from .._data import checks
from ..risk._fit import has_lambda_max
from ..terms import L1
from ._linear import _LOWEST_SCORE, LinearClassifier, LinearRegressor, _Linear

_SCALES = np.geomspace(1e4, 1e-4, 25)  # for a penalty that has no lambda_max
_SUREST = -np.log(np.finfo(float).eps)  # log-odds, to which a class that a fold has never seen is held


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class _CrossValidated(_Linear):
    scales: Any = None
    cv: Any = None
    scoring: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """``groups`` are for a ``cv`` that keeps them together."""
        X, y, weights = self._validated(X, y, sample_weight)
        folds, scales = self._folds(X, y, weights, groups), self._scales()
        scorer = None if self.scoring is None else check_scoring(self, self.scoring)
        refits = self._solutions(X, y, weights, scales=scales)
        self.scales_ = np.array([refit.scale for refit in refits]) if scales is None else scales

        def scores(train: np.ndarray, test: np.ndarray) -> list[float]:
            # Rows are left out by their weights, so that all the folds share one compilation.
            found = self._solutions(X, y, weights * np.bincount(train, minlength=len(y)), scales=self.scales_)
            model, rows = copy.copy(self), X[test]
            model.__dict__.pop("feature_names_in_", None)  # which these rows have lost
            if scorer is None:
                with jax.enable_x64(X.dtype == np.float64):
                    return [-np.average(model._with(s)._losses(rows, y[test]), weights=weights[test]) for s in found]
            truth = self.classes_[y[test]] if is_classifier(self) else y[test]
            weighted = {} if sample_weight is None else {"sample_weight": weights[test]}
            return [scorer(model._with(solution), rows, truth, **weighted) for solution in found]

        self.scores_ = np.array([scores(*fold) for fold in folds])
        if np.isnan(means := self.scores_.mean(axis=0)).all():
            raise ValueError("Every scale has a score of NaN. Check that scoring is defined on each fold of cv.")
        best = np.nanargmax(means)
        self.scale_ = float(self.scales_[best])
        return self._with(refits[best])

    def _losses(self, X: Any, y: np.ndarray) -> np.ndarray:
        """One for each row."""
        raise NotImplementedError

    def _scales(self) -> np.ndarray | None:
        """In falling order, or None for those of `risk.path`."""
        if self.penalty is None:
            raise ValueError(f"{type(self).__name__} needs a penalty to scale, such as jl.terms.L1().")
        if self.scales is None:
            return None if isinstance(self._term, Term) and has_lambda_max(self._term._as_defined()) else _SCALES
        checks.non_negative("scales", self.scales)
        if np.ndim(self.scales) != 1 or not len(self.scales):
            raise ValueError(f"scales must be a list of multiples of the penalty, or None, but got {self.scales!r}.")
        return -np.sort(-np.asarray(self.scales, float))

    def _folds(self, X: Any, y: np.ndarray, weights: np.ndarray, groups: Any) -> list[list[np.ndarray]]:
        splits, rows = check_cv(self.cv, y, classifier=is_classifier(self)).split(X, y, groups), np.arange(len(y))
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

    Its other parameters and its attributes are those of `LinearRegressorCV`. A whole number as ``cv`` is stratified.

    >>> X, y = [[0], [1], [2], [3], [6], [7], [8], [9]], list("aaaabbbb")
    >>> model = jl.estimators.LinearClassifierCV(scales=[100, 1], cv=2).fit(X, y)
    >>> print(model.scale_, model.predict([[1], [8]]))
    1.0 ['a' 'b']
    """

    def _losses(self, X: Any, y: np.ndarray) -> np.ndarray:
        if hasattr(self, "predict_log_proba"):
            return np.minimum(-self.predict_log_proba(X)[np.arange(len(y)), y], _SUREST)
        scores = self._scores(X)
        scores = np.where(abs(self.intercept_) >= -_LOWEST_SCORE, _SUREST * np.sign(scores), scores)
        signs = (2 * np.eye(len(self.classes_))[y] - 1)[:, -scores.shape[1] :]
        return np.asarray(self.loss(scores, signs)).reshape(len(y), -1).sum(axis=1)


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LinearRegressorCV(LinearRegressor, _CrossValidated):
    """`LinearRegressor` with the multiple of its penalty that scores best on held-out rows. By default it is the lasso.

    Args:
        penalty: ``"auto"`` is ``L1()``.
        scales: The multiples to try. None means those of `risk.path`, or 25 from 1e4 down to 1e-4 if the penalty has
            no `risk.lambda_max`.
        cv: The folds, as scikit-learn takes them. None means 5.
        scoring: One of scikit-learn's scorers, or its name. None means the mean loss, negated.

    Attributes:
        scale_: The multiple with the best mean score, at which the model was fitted on all the rows.
        scales_: Those that were tried, in falling order.
        scores_: Folds × scales.

    >>> X, y = [[1], [2], [3], [4], [5], [6]], [2, 4, 6, 8, 10, 12]
    >>> model = jl.estimators.LinearRegressorCV(scales=[1, 0.01], cv=3).fit(X, y)
    >>> print(model.scale_, model.coef_.round(2))
    0.01 [2.]
    """

    penalty: Any = "auto"

    @property
    def _term(self) -> Any:
        return L1() if self.penalty == "auto" else self.penalty

    def _losses(self, X: Any, y: np.ndarray) -> np.ndarray:
        return np.asarray(self.loss(self._scores(X), y)).reshape(len(y), -1).sum(axis=1)
