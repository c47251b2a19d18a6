"""The SVM estimators, with the parameters and the fitted attributes of scikit-learn's."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from scipy.special import expit
from sklearn.base import ClassifierMixin, OutlierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from .._core.result import Result
from .._data import checks, tables
from .._data.centring import centre
from ..svm._machines import Classification, Machine, NuClassification, NuRegression, OneClass, Regression
from . import _pairs, _probability
from ._labels import encoded
from ._machine import KernelMachine, Training
from ._padding import padded_rows

_parameters = dataclasses.dataclass(kw_only=True, repr=False, eq=False)


@_parameters
class _WithC:
    C: float = 1.0


@_parameters
class _WithNu:
    nu: float = 0.5


@_parameters
class _Classifier(ClassifierMixin, KernelMachine):
    class_weight: Any = None
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    probability: bool | str = False
    random_state: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        checks.choice("decision_function_shape", self.decision_function_shape, "ovr", "ovo")
        if self.probability not in (True, False, "deprecated"):  # the last is scikit-learn's default
            raise ValueError(f"probability must be True or False, but got {self.probability!r}.")
        return self._validate_and_fit(X, y, sample_weight)

    def _fit(self, training: Training, X: Any, y: Any, sample_weight: Any) -> None:
        labels, weights = encoded(self, y, sample_weight, by_weight=False)
        machine = self._machine()
        count = len(self.classes_)
        if isinstance(machine, NuClassification):
            machine.check_totals(np.bincount(labels, weights))
        training = training.stored() if count > 2 else training
        fits = _pairs.fit_pairs(training, machine, labels, weights)

        support = np.flatnonzero(fits.dual_coef.any(axis=0))
        support = support[np.argsort(labels[support], kind="stable")]
        self.dual_coef_ = self._sign * fits.dual_coef[:, support]
        self.intercept_ = self._sign * fits.intercepts
        self.n_support_ = np.bincount(labels[support], minlength=count).astype(np.int32)
        self.n_iter_ = fits.steps
        self.probA_, self.probB_ = np.empty((2, 0))
        results = fits.results
        if self._has_probabilities():
            results += self._calibrate(training, labels, weights, np.asarray(tables.weights(sample_weight, len(y))))
        self._store_support(X, support, results)

    def _calibrate(
        self, training: Training, labels: np.ndarray, weights: np.ndarray, frequencies: np.ndarray
    ) -> list[Result]:
        """Fit each pair's sigmoid on held-out scores, and return the results of the fits on the folds."""
        folds = _probability.folds(labels, weights, check_random_state(self.random_state))
        held_out = np.zeros((len(self.classes_) - 1, len(labels)))
        results = []
        for fold in np.unique(folds[weights > 0]):
            machine = self._machine()
            fold_weights = weights * (folds != fold)
            if isinstance(machine, NuClassification):  # a fold can be less balanced than the whole
                machine = NuClassification(min(machine.nu, machine.max_nu(np.bincount(labels, fold_weights))))
            fits = _pairs.fit_pairs(training, machine, labels, fold_weights)
            held_out[:, folds == fold] = fits.scores[:, folds == fold]
            results += fits.results
        self.probA_, self.probB_ = _probability.platt(held_out, labels, frequencies * (weights > 0))
        self._is_present = np.bincount(labels, weights) > 0
        return results

    @property
    def _sign(self) -> int:
        """The factor from LIBSVM's signs to scikit-learn's, whose binary score is positive for the second class."""
        return -1 if len(self.classes_) == 2 else 1

    def _has_probabilities(self) -> bool:
        return self.probability not in (False, "deprecated")

    def _expansion_of(self, matrix: Any) -> np.ndarray:
        return _pairs.pair_sums(matrix, self.dual_coef_, self.n_support_)

    def _pair_scores(self, X: Any) -> Iterator[np.ndarray]:
        """Iterate over the scores of all the pairs, a chunk of rows at a time."""
        check_is_fitted(self)
        if len(self.classes_) == 2:
            return iter([self._decision_values(X)[:, None]])
        matrices = self._kernel_chunks(self._new_rows(X), len(self.classes_) ** 2)
        return (self._expansion_of(matrix) + self.intercept_ for matrix in matrices)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return a score for each class or pair, or with two classes, one score that is positive for the second."""
        scores = self._pair_scores(X)
        if len(self.classes_) == 2:
            return next(scores)[:, 0]
        if self.decision_function_shape != "ovo":
            scores = map(self._votes(), scores)
        return np.vstack(list(scores))

    def predict(self, X: Any) -> np.ndarray:
        scores = self._pair_scores(X)
        if len(self.classes_) == 2:
            return self.classes_[(next(scores)[:, 0] > 0).astype(int)]
        return self.classes_[np.concatenate([votes.argmax(axis=1) for votes in map(self._votes(), scores)])]

    def _votes(self) -> _pairs.Votes:
        return _pairs.Votes(len(self.classes_))

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return a probability for each class, given ``probability=True``. `predict` need not pick the likeliest."""
        scores = self._pair_scores(X)
        if not len(getattr(self, "probA_", ())):
            raise NotFittedError("This was fitted with probability=False. Fit it again.")
        pairwise = (expit(-(self.probA_ * self._sign * part + self.probB_)) for part in scores)
        return np.vstack([_probability.coupled(part, self._is_present) for part in pairwise])

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))


@_parameters
class SVC(_Classifier, _WithC):
    """A drop-in for ``sklearn.svm.SVC``: the soft-margin SVM, one against one for several classes.

    ``predict`` always picks the class with the largest ``decision_function`` score, as scikit-learn's does with
    ``break_ties=True``.

    >>> model = jl.estimators.SVC(C=10).fit([[0], [1], [2]], ["a", "b", "c"])
    >>> print(model.predict([[0.9]]), model.n_support_)
    ['b'] [1 1 1]
    """

    def _machine(self) -> Classification:
        return Classification(self.C)


@_parameters
class NuSVC(_Classifier, _WithNu):
    """A drop-in for ``sklearn.svm.NuSVC``: `SVC` with ``nu``, the least fraction of support vectors, in place of ``C``.

    >>> model = jl.estimators.NuSVC(nu=0.2, kernel="linear").fit([[0], [1], [3], [4]], ["a", "a", "b", "b"])
    >>> print(model.coef_.round(2), model.intercept_.round(2))
    [[1.]] [-2.]
    """

    def _machine(self) -> NuClassification:
        return NuClassification(self.nu)


class _SingleFunction(KernelMachine):
    """A machine with one function, fitted on all the rows."""

    def _fit(self, training: Training, X: Any, y: Any, sample_weight: Any) -> None:
        length = training.X.shape[0]
        weights = np.asarray(tables.weights(sample_weight, length))
        index = padded_rows(np.arange(length), training.padded_sizes)
        y = np.zeros(length) if y is None else np.asarray(tables.targets(y, length), float)
        y_offset = centre(y, weights)  # subtracted before y is rounded to the dtype of X
        y = (y - y_offset)[index]
        weights = np.pad(weights, (0, len(index) - length))
        fits = training.fit(self._machine(), index[None], y[None], weights[None], length)
        fit = jax.tree.map(lambda a: a[0], fits)

        support = np.flatnonzero(fit.dual_coef)
        self.dual_coef_ = fit.dual_coef[None, support].astype(float)
        self.intercept_ = np.array([fit.intercept + y_offset])
        self.n_support_ = np.array([len(support)], np.int32)
        self.n_iter_ = int(fit.result.steps)
        self._store_support(X, support, [fit.result])


class _Regressor(RegressorMixin, _SingleFunction):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._validate_and_fit(X, y, sample_weight, y_numeric=True)

    def predict(self, X: Any) -> np.ndarray:
        return self._decision_values(X)


@_parameters
class SVR(_Regressor, _WithC):
    """A drop-in for ``sklearn.svm.SVR``: regression that ignores errors below ``epsilon``.

    >>> model = jl.estimators.SVR(kernel="linear", C=10, epsilon=0.5).fit([[0], [1], [2]], [0, 2, 4])
    >>> print(model.coef_.round(2), model.intercept_.round(2))
    [[1.5]] [0.5]
    """

    epsilon: float = 0.1

    def _machine(self) -> Machine:
        return Regression(self.C, self.epsilon)


@_parameters
class NuSVR(_Regressor, _WithC, _WithNu):
    """A drop-in for ``sklearn.svm.NuSVR``: `SVR` with a tube that leaves at most the fraction ``nu`` outside.

    >>> model = jl.estimators.NuSVR(kernel="linear", C=10).fit([[0], [1], [2]], [0, 2, 4])
    >>> print(model.predict([[3]]).round(2))
    [6.]
    """

    def _machine(self) -> Machine:
        return NuRegression(self.C, 0.0, self.nu)


@_parameters
class OneClassSVM(OutlierMixin, _SingleFunction, _WithNu):
    """A drop-in for ``sklearn.svm.OneClassSVM``: a region that leaves out at most the fraction ``nu`` of the rows.

    >>> model = jl.estimators.OneClassSVM(nu=0.1, gamma=0.1).fit([[0], [1], [2]])
    >>> print(model.predict([[1], [9]]))
    [ 1 -1]
    """

    def _machine(self) -> Machine:
        return OneClass(self.nu)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        self._validate_and_fit(X, None, sample_weight)
        self.offset_ = -self.intercept_
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return a score that is positive inside the region."""
        return self._decision_values(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return `decision_function` plus ``offset_``."""
        return self._decision_values(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Return +1 inside the region, and −1 outside."""
        return np.where(self._decision_values(X) > 0, 1, -1)
