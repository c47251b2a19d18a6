"""Checking and converting the arguments of a fit."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from .._core.term import Term
from .._data import checks, pytrees, sparse, tables
from .._jax.tracing import known_value
from .._solvers.epochs import Stochastic, checked_key
from ..losses import Hinge, Loss
from ..terms import SquaredL2
from ._design import Pieces


class Data(NamedTuple):
    X: Any  # by rows; None if it is sparse and nothing needs its rows
    pieces: Pieces | None  # by columns, if it is sparse
    y: Any
    classes: Any
    weights: Any
    loss: Loss
    penalty: Term | None
    intercept: bool
    key: Any
    batch_size: int

    @property
    def dtype(self) -> Any:
        return self.weights.dtype

    @property
    def width(self) -> int:
        return self.X.shape[1] if self.pieces is None else len(self.pieces.shift)


class _Function(Loss):
    """A user's loss. It may be a plain function, whose result is checked."""

    function: Any

    def __call__(self, prediction: Any, y: Any) -> Any:
        values = jax.numpy.asarray(self.function(prediction, y))
        if values.shape not in (prediction.shape, prediction.shape[:1]):
            raise TypeError(
                f"loss(prediction, y) must give a value for each of the {len(y)} rows, but gave shape {values.shape}. "
                "Leave the mean to fit."
            )
        return values


def checked(
    X: Any,
    y: Any,
    loss: Any,
    penalty: Any,
    intercept: Any,
    sample_weight: Any,
    solver: Any = None,
    key: Any = None,
    batch_size: Any = 32,
) -> Data:
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"loss must be a loss object, such as jl.losses.Logistic(), or a function, but got {loss!r}.")
    if not isinstance(penalty, Term | None):
        raise TypeError(f"penalty must be a term, such as jl.terms.L1(0.1), or None, but got {penalty!r}.")
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False, but got {intercept!r}. Under jit, make it static.")
    if isinstance(loss, Hinge):
        _check_hinge(penalty, solver)
    X = tables.features(X)
    y, weights = tables.targets(y, X.shape[0], several=True), tables.weights(sample_weight, X.shape[0])
    loss = loss if type(loss).__module__ == Loss.__module__ else _Function(pytrees.arguments(loss, X.dtype))
    y, classes = loss._checked(y, weights)
    is_sparse, stochastic = scipy.sparse.issparse(X), isinstance(solver, Stochastic)
    return Data(
        sparse.held(X) if not is_sparse or stochastic or isinstance(loss, Hinge) else None,
        Pieces.of(X) if is_sparse else None,
        y,
        classes,
        *pytrees.settings((weights, loss, penalty), X.dtype),
        intercept=bool(intercept),
        key=checked_key(jax.random.key(0) if key is None else key) if stochastic else None,
        batch_size=min(checks.count("batch_size", batch_size, 1), X.shape[0]) if stochastic else 0,
    )  # type: ignore[misc]


def _check_hinge(penalty: Any, solver: Any) -> None:
    weight = known_value(penalty.weight) if type(penalty) is SquaredL2 else 0
    if weight is not None and not np.all(weight):
        raise ValueError(
            f"Hinge is not smooth, so it needs SquaredL2 with positive weights, but the penalty is {penalty}. "
            "For any other penalty use SquaredHinge."
        )
    if isinstance(solver, Stochastic):
        raise ValueError("Hinge is solved through its dual, which stochastic solvers cannot do. Use SquaredHinge.")
