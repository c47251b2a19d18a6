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
from ..risk._fit import has_lambda_max
from ..terms import L1
from ._linear import _LOWEST_SCORE, LinearClassifier, LinearRegressor, _Linear

_SCALES = np.geomspace(1e4, 1e-4, 25)  # for a penalty that has no lambda_max
_COVERED = 1e-2, 1e3  # the multiples at which it may equal the loss, for those scales to suit
_SUREST = -np.log(np.finfo(float).eps)  # log-odds, to which a class that a fold has never seen is held


def _deviations(table: Any, weights: np.ndarray) -> np.ndarray:
    """The standard deviation of each column."""
    if scipy.sparse.issparse(table):
        _, variances = mean_variance_axis(table.astype(float), 0, weights)
        return np.sqrt(variances)
    centred = table - centre(table, weights)
    return np.sqrt(np.average(np.square(centred, dtype=float), 0, weights))


def _grid_shift(term: Term, X: Any, weights: np.ndarray, spread: np.ndarray) -> float:
    """A factor on `_SCALES`. It is 1 if they cover the multiple at which the penalty is as large as the loss.

    Otherwise it is the whole number of their steps that centres them a little below that multiple.
    """
    deviations = _deviations(X, weights)
    coef = np.multiply.outer(np.divide(1, deviations, np.zeros_like(deviations), where=deviations > 0), spread)
    with jax.enable_x64(True):
        penalty = float((term._by_feature() if coef.ndim == 2 else term)._penalty(jnp.asarray(coef)))
    balance = len(coef) * np.sum(spread**2) / 2 / penalty if penalty > 0 else 1
    if _COVERED[0] <= balance <= _COVERED[1] or not 0 < balance < np.inf:
        return 1
    step = _SCALES[0] / _SCALES[1]
    return step ** np.round(np.log(balance / np.sqrt(np.prod(_COVERED))) / np.log(step))


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class _CrossValidated(_Linear):
    scales: Any = None
    cv: Any = None
    scoring: Any = None

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}  # as a splitter of scikit-learn's has it

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """``groups`` are for a ``cv`` that keeps them together."""
        X, y, weights = self._validated(X, y, sample_weight)
        folds, scales = self._folds(X, y, weights, groups), self._scales(X, y, weights)
        scorer = None if self.scoring is None else check_scoring(self, self.scoring)
        refits = self._solutions(X, y, weights, scales=scales)
        self.scales_ = np.array([refit.scale for refit in refits]) if scales is None else scales
        # A scorer may treat equal weights otherwise than none, as a median does.
        is_weighted = np.ptp(tables.weights(sample_weight, len(y))) > 0

        def scores(train: np.ndarray, test: np.ndarray) -> list[float]:
            # Rows are left out by their weights, so that all the folds share one compilation.
            found = self._solutions(X, y, weights * np.bincount(train, minlength=len(y)), scales=self.scales_)
            model, rows = copy.copy(self), X[test]
            model.__dict__.pop("feature_names_in_", None)  # which these rows have lost
            if scorer is None:
                with jax.enable_x64(X.dtype == np.float64):
                    return [-np.average(model._with(s)._losses(rows, y[test]), weights=weights[test]) for s in found]
            truth = self.classes_[y[test]] if is_classifier(self) else y[test]
            weighted = {"sample_weight": weights[test]} if is_weighted else {}
            return [scorer(model._with(solution), rows, truth, **weighted) for solution in found]

        self.scores_ = np.array([scores(*fold) for fold in folds])
        if np.isnan(means := self.scores_.mean(axis=0)).all():
            raise ValueError("Every scale has a score of NaN. Check that scoring is defined on each fold of cv.")
        best = np.nanargmax(means)
        self.scale_ = float(self.scales_[best])
        return self._with(refits[best])

    def _spread(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The size that each score is likely to have."""
        raise NotImplementedError

    def _losses(self, X: Any, y: np.ndarray) -> np.ndarray:
        """One for each row."""
        raise NotImplementedError

    def _scales(self, X: Any, y: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
        """In falling order, or None for those of `risk.path`."""
        if self.penalty is None:
            raise ValueError(f"{type(self).__name__} needs a penalty to scale, such as jl.terms.L1().")
        if self.scales is None:
            term = self._term(weights)
            if not isinstance(term, Term) or has_lambda_max(term._as_defined()):
                return None
            return _SCALES * _grid_shift(term._as_defined(), X, weights, self._spread(y, weights))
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

    def _spread(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        count = np.count_nonzero(np.bincount(y, weights))
        return np.ones(count if count > 2 else ())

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
        scales: The multiples to try. None means those of `risk.path`, or if the penalty has no `risk.lambda_max`,
            25 from 1e4 down to 1e-4, shifted if the scale of the data calls for it.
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

    def _term(self, weights: np.ndarray) -> Any:
        return L1() if self.penalty == "auto" else self.penalty

    def _spread(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.ones(y.shape[1:]) if isinstance(self.loss, Poisson) else _deviations(y, weights)

    def _losses(self, X: Any, y: np.ndarray) -> np.ndarray:
        return np.asarray(self.loss(self._scores(X), y)).reshape(len(y), -1).sum(axis=1)
