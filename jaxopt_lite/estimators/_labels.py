"""Labels of any type, as the classifiers take them."""

from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from .._data import checks, tables


def encoded(classifier: Any, y: np.ndarray, sample_weight: Any, by_weight: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the class number and the weight of each row, and set ``classes_`` and ``class_weight_``.

    ``by_weight`` says whether "balanced" counts the sample weights, as scikit-learn's linear models do, or the rows.
    A class can be left with no weight, as in a bootstrap sample. It is then never predicted.
    """
    check_classification_targets(y)
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"{type(classifier).__name__} needs at least two classes, but y has one class: {classes}.")
    weights = np.asarray(tables.weights(sample_weight, len(y)))
    balancing_weights = weights if by_weight and np.bincount(labels, weights).all() else None
    by_class = compute_class_weight(classifier.class_weight, classes=classes, y=y, sample_weight=balancing_weights)
    weights = weights * checks.non_negative("class_weight", by_class)[labels]
    if not weights.any():
        raise ValueError("There is nothing to fit: class_weight is zero for every class that has any sample_weight.")
    classifier.classes_ = classes
    classifier.class_weight_ = by_class
    return labels, weights
