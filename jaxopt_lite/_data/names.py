"""Column names, and labels that JAX cannot hold, such as strings. A fit sees numbers, and its model keeps the names."""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._jax.module import M, register_for_export, updated
from .._jax.tracing import known_value
from . import host, tables


class Labels(np.ndarray):
    """An array that is part of a pytree's structure, so that a model which holds it still goes through ``jit``."""

    def at(self, index: Any) -> np.ndarray:
        known = known_value(index)
        if known is None:
            raise TypeError(f"Labels such as {self[0]!r} cannot be traced. Under jit or vmap use decision_function.")
        return np.asarray(self)[known]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array  # a comparison gives a plain array


jax.tree_util.register_pytree_node(
    Labels,
    lambda labels: ((), (tuple(labels.tolist()), labels.dtype)),
    lambda structure, _: np.array(*structure).view(Labels),
)
register_for_export(Labels)


def _numbered(y: Any) -> tuple[Any, Labels | None]:
    """Return ``(y, None)`` if JAX can hold ``y``. Otherwise return each label's class number, and the classes."""
    if isinstance(y, jax.Array) or hasattr(y, "toarray"):
        return y, None
    try:
        array = host.as_numpy("y", y)
    except (TypeError, ValueError):  # the check of the targets says what is wrong
        return y, None
    is_text = array.dtype.kind in "SUT" or (array.dtype == object and all(isinstance(a, str) for a in array.flat))
    if not (is_text or host.wraps(array) or host.rounds_whole_numbers(array)):
        return y, None
    classes = np.unique(array)
    try:
        order = np.argsort(classes.astype(float), kind="stable")  # so that "2" comes before "10"
    except ValueError:
        order = np.arange(len(classes))
    class_numbers = np.argsort(order)
    return class_numbers[np.searchsorted(classes, array)], classes[order].view(Labels)


class Names(NamedTuple):
    """The column names and the labels that a model keeps outside JAX."""

    columns: tuple[Any, ...] | None
    classes: Labels | None

    @staticmethod
    def of(X: Any, y: Any, has_labels: bool) -> tuple["Names", Any]:
        """Return the names, and ``y`` with class numbers in place of any labels that JAX cannot hold."""
        y, classes = _numbered(y) if has_labels else (y, None)
        return Names(tables.column_names(X), classes), y

    def given_to(self, model: M) -> M:
        named = updated(model, _columns=self.columns)
        return named if self.classes is None else updated(named, classes=self.classes)
