"""`LinearClassifier` and `LinearRegressor`, on `jaxopt_lite.risk`."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy.sparse
import scipy.special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import risk
from .._core.result import worst_of
from .._core.term import Term
from .._data import tables
from .._jax.compilation import compiled
from .._jax.module import redefines, updated
from ..losses import Logistic, Multinomial, Poisson, Squared, _TwoClass
from ..risk._fit import explain
from ..terms import SquaredL2
from ..terms._penalties import _Entrywise
from ._base import Estimator, report
from ._labels import encoded
from ._padding import DENSE_OR_CSR, padded_rows, widened

_LOGISTIC = Logistic()
_SQUARED = Squared()
_LOWEST_SCORE = float(np.finfo(np.float32).min)


class Solution(NamedTuple):
    coef: np.ndarray  # outputs × features, or features
    intercept: Any
    gap: float
    steps: int
    scale: float  # the multiple of the penalty


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class _Linear(Estimator):
    loss: Any
    penalty: Any
    fit_intercept: bool = True
    solver: Any = None
    tol: float | None = None
    max_iter: int | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        (solution,) = self._solutions(*self._validated(X, y, sample_weight))
        return self._set_solution(solution)

    def _term(self, weights: np.ndarray) -> Any:
        return self.penalty

    def _validated(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        """Check the data, and return ``X``, ``y`` as numbers, and the weights."""
        raise NotImplementedError

    def _solutions(self, X: Any, y: np.ndarray, weights: np.ndarray, **path: Any) -> list[Solution]:
        """Return one solution, or given the keyword ``scales`` of `risk.path`, one for each scale."""
        return self._fit_risk(X, y, weights, self.loss, self._term(weights), **path)

    def _fit_risk(
        self, X: Any, y: np.ndarray, weights: np.ndarray, loss: Any, penalty: Any, **path: Any
    ) -> list[Solution]:
        height, width = X.shape
        index = padded_rows(np.arange(height))
        # Columns of zeros change nothing if the penalty treats every coefficient alike, and separately.
        entrywise = penalty is None or (isinstance(penalty, Term) and isinstance(penalty._as_defined(), _Entrywise))
        can_widen = entrywise and not any(map(np.ndim, jax.tree.leaves(penalty))) and not scipy.sparse.issparse(X)
        with jax.enable_x64(X.dtype == np.float64):
            model = (risk.path if path else risk.fit)(
                widened(X[index], height) if can_widen else X[index],
                y[index],
                loss=loss,
                penalty=penalty,
                intercept=self.fit_intercept,
                sample_weight=weights[index] * (np.arange(len(index)) < height),
                solver=self.solver,
                tol=self.tol,
                max_steps=self.max_iter,
                on_failure="ignore",
                **path,
            )
            report(compiled(worst_of, model.result) if path else model.result, self.tol, explain)
        scales = model.scales if path else 1
        fields = jax.device_get((model.coef, model.intercept, model.gap, model.result.steps, scales))
        fits = zip(*fields, strict=True) if path else [fields]
        return [
            Solution(np.array(coef)[:width].T, np.array(intercept)[()], float(gap), int(steps), float(scale))
            for coef, intercept, gap, steps, scale in fits
        ]

    def _set_solution(self, solution: Solution) -> Self:
        self.coef_, self.intercept_, self.dual_gap_, self.n_iter_, _ = solution
        return self

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **DENSE_OR_CSR) @ self.coef_.T + self.intercept_


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LinearClassifier(ClassifierMixin, _Linear):
    """A linear classifier with any loss and any penalty. By default it is scikit-learn's ``LogisticRegression()``.

    With several classes `Logistic` becomes `Multinomial`, and any other loss is fitted one against the rest. Your own
    loss sees the labels as ±1. ``penalty="auto"`` is ``SquaredL2(1 / rows)``, counting the rows by their weights.

    >>> model = jl.estimators.LinearClassifier(penalty=jl.terms.L1(0.1)).fit([[0], [1], [2], [3]], list("aabb"))
    >>> print(model.predict([[1.5], [3]])[1], model.predict_proba([[1.5]]).round(3))
    b [[0.5 0.5]]
    """

    loss: Any = _LOGISTIC
    penalty: Any = "auto"
    class_weight: Any = None

    def _validated(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        X, y = validate_data(self, X, y, **DENSE_OR_CSR)
        if isinstance(self.loss, Poisson):
            raise ValueError("Poisson is a loss for counts. Use LinearRegressor.")
        return X, *encoded(self, y, sample_weight, by_weight=True)

    def _term(self, weights: np.ndarray) -> Any:
        return SquaredL2(1 / weights.sum()) if self.penalty == "auto" else self.penalty

    def _solutions(self, X: Any, y: np.ndarray, weights: np.ndarray, **path: Any) -> list[Solution]:
        penalty = self._term(weights)
        is_present = np.bincount(y, weights) > 0
        count = int(is_present.sum())
        labels = np.maximum(np.cumsum(is_present) - 1, 0)[y]  # numbered among the classes that have some weight
        is_logistic = isinstance(self.loss, Logistic) and not redefines(self.loss, "__call__")
        loss = Multinomial() if is_logistic and count > 2 else self.loss
        if count == 1:
            scales = [1.0] if path.get("scales") is None else path["scales"]
            solutions = [Solution(np.zeros(X.shape[1]), np.zeros(1), 0.0, 0, scale) for scale in scales]
        elif isinstance(loss, Multinomial):
            solutions = self._fit_risk(X, labels, weights, updated(loss, n_classes=count), penalty, **path)
            solutions = list(map(_as_a_difference, solutions))
        else:
            signs = 2 * np.eye(count)[labels] - 1
            solutions = self._fit_risk(X, signs[:, 1] if count == 2 else signs, weights, loss, penalty, **path)
        return [_for_all_classes(solution, is_present) for solution in solutions]

    def decision_function(self, X: Any) -> np.ndarray:
        """Return a score for each class, or with two classes, one score that is positive for the second."""
        scores = self._scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        chosen = self._class_scores(X).argmax(axis=1)
        return self.classes_[chosen]

    @available_if(lambda self: isinstance(self.loss, Logistic | Multinomial))
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return a probability for each class. This needs the loss `Logistic` or `Multinomial`."""
        return scipy.special.softmax(self._class_scores(X), axis=1)

    @available_if(lambda self: isinstance(self.loss, Logistic | Multinomial))
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        return scipy.special.log_softmax(self._class_scores(X), axis=1)

    def _class_scores(self, X: Any) -> np.ndarray:
        """Return a score for each class. With two classes, the first has the score 0."""
        scores = self._scores(X)
        return np.pad(scores, [(0, 0), (len(self.classes_) - scores.shape[1], 0)])


def _as_a_difference(solution: Solution) -> Solution:
    """Replace the scores of two classes by their difference."""
    if len(solution.coef) != 2:
        return solution
    return solution._replace(coef=np.diff(solution.coef, axis=0), intercept=np.diff(solution.intercept))


def _for_all_classes(solution: Solution, is_present: np.ndarray) -> Solution:
    """Give the solution a row for each class's score. A class that had no weight gets the lowest score."""
    solution = solution._replace(coef=np.atleast_2d(solution.coef), intercept=np.atleast_1d(solution.intercept))
    if is_present.all():
        return solution
    fitted = np.flatnonzero(is_present)[-len(solution.coef) :]  # with two classes, the first has the score 0
    coef = np.zeros((len(is_present), solution.coef.shape[1]))
    coef[fitted] = solution.coef
    intercept = np.where(is_present, 0, _LOWEST_SCORE)
    intercept[fitted] = solution.intercept
    return _as_a_difference(solution._replace(coef=coef, intercept=intercept))


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LinearRegressor(RegressorMixin, _Linear):
    """A linear regression with any loss and any penalty, for one or several outputs. By default it is least squares.

    >>> model = jl.estimators.LinearRegressor(penalty=jl.terms.L1(0.5)).fit([[1], [2], [3], [4]], [2, 4, 6, 8])
    >>> print(model.coef_.round(3), model.intercept_.round(3))
    [1.6] 1.0
    """

    loss: Any = _SQUARED
    penalty: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = isinstance(self.loss, Poisson)
        return tags

    def _validated(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        if isinstance(self.loss, _TwoClass | Multinomial):
            raise ValueError(f"{type(self.loss).__name__} is a loss for classes. Use LinearClassifier.")
        X, y = validate_data(self, X, y, y_numeric=True, multi_output=True, **DENSE_OR_CSR)
        y = y.toarray() if scipy.sparse.issparse(y) else y
        return X, y.astype(X.dtype), np.asarray(tables.weights(sample_weight, len(y)))

    def predict(self, X: Any) -> np.ndarray:
        """Return the scores, or for `Poisson` their exponential, which is the mean."""
        scores = self._scores(X)
        return np.exp(scores) if isinstance(self.loss, Poisson) else scores
