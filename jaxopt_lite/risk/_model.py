"""A fitted linear model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.result import Result
from .._data import sparse, tables
from .._data.arrays import by_row
from .._data.names import Labels
from .._jax.compilation import compiled
from .._jax.module import Module, static
from .._jax.tracing import known_value
from ._data import checked_offset


class Model(Module):
    """A fitted linear model: a pytree that can be pickled, passed through ``jit`` and stacked by ``vmap``.

    In the stack that `path` returns, every field and every prediction has a first axis for the scales.

    Attributes:
        coef: A weight for each feature; with several outputs or classes, features × outputs.
        intercept: One for each output.
        gap: The duality gap, an upper bound on ``result.value`` less the optimum. NaN where no dual is known.
        result: The solver's `Result`, whose ``x`` is ``(coef, intercept)``.
        classes: The labels, in order; None for regression.
        scales: After `path`, the multiple of the penalty; otherwise None.

    >>> model = jl.risk.fit([[0], [1], [2]], [1, 3, 5])
    >>> print(model.coef.round(3), model.predict([[1.5]]).round(3))
    [2.] [4.]
    """

    coef: Array
    intercept: Array
    gap: Array
    result: Result
    classes: Array | None
    scales: Array | None
    _slopes: Array | None  # of the hinge loss in each row, which is the dual solution that a warm start needs
    _predicts: str
    _columns: tuple[Any, ...] | None = static(default=None)  # of the DataFrame that it was fitted on

    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """``X @ coef + intercept + offset``."""
        return compiled(_scores, self, *self._rows(X, offset))

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Labels, as they were given to `fit`; the mean for `Poisson`; otherwise the decision function."""
        found = compiled(_predictions, self, *self._rows(X, offset))
        return self.classes.at(found) if isinstance(self.classes, Labels) else found

    def _rows(self, X: Any, offset: Any) -> tuple[Any, Any]:
        X = sparse.as_pytree(tables.features(tables.reorder_columns(X, self._columns)))
        width, *outputs = self.coef.shape[self.gap.ndim :]
        tables.same_width(X, width)
        return X, checked_offset(offset, (len(X), *outputs))

    def __repr__(self) -> str:
        coef = None if np.ndim(self.gap) else known_value(self.coef)
        if coef is None:
            return f"risk.Model(coef of shape {np.shape(self.coef)})"
        value, gap, converged = map(known_value, (self.result.value, self.gap, self.result.converged))
        return (
            f"risk.Model({np.count_nonzero(coef)} of {coef.size} coefficients nonzero, value {value:.6g}, "
            f"gap {gap:.1e}, converged={converged})"
        )


def _scores(model: Model, X: Any, offset: Any) -> Array:
    if model.gap.ndim:
        return jax.vmap(_scores, (0, None, None))(model, X, offset)
    scores = sparse.times(X, model.coef) + model.intercept
    return scores if offset is None else scores + by_row(offset.astype(scores.dtype), jnp.ones_like(scores))


def _predictions(model: Model, X: Any, offset: Any) -> Array:
    if model.gap.ndim:
        return jax.vmap(_predictions, (0, None, None))(model, X, offset)
    scores = _scores(model, X, offset)
    if model.classes is None:
        return jnp.exp(scores) if model._predicts == "rate" else scores
    index = (scores > 0).astype(jnp.int32) if model._predicts == "sign" else jnp.argmax(scores, axis=1)
    return index if isinstance(model.classes, Labels) else model.classes[index]
