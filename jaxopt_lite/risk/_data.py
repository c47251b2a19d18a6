"""Checking and converting the arguments of a fit."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from .._core.term import Term
from .._data import checks, pytrees, sparse, tables
from .._jax.snapshot import captures
from .._jax.tracing import known_value
from .._solvers.stochastic.epochs import Stochastic
from ..losses import Hinge, Loss, Poisson, _Function
from ._design import SparseColumns
from ._terms import is_coercive, split_ridge

_EVEN_RATIO = 100  # weights that are within this factor of each other hide no direction


class Data(NamedTuple):
    X: Any  # by rows; None if it is sparse and nothing needs its rows
    columns: SparseColumns | None  # if it is sparse
    y: Any
    classes: Any
    weights: Any
    offset: Any  # None, or a number for each row, or for each row and output
    loss: Loss
    penalty: Term | None
    pins_coef: bool  # whether the penalty is known to grow with every coefficient
    may_have_heavy_rows: bool  # whether weights or the loss can make some rows' curvature far larger than the others'
    intercept: bool
    key: Any
    batch_size: int
    captures: Hashable  # of the user's loss

    @property
    def dtype(self) -> Any:
        return self.weights.dtype

    @property
    def outputs(self) -> tuple[int, ...]:
        """The shape of a row's scores."""
        return self.y.shape[1:] if self.classes is None else (len(self.classes),)

    @property
    def width(self) -> int:
        return self.X.shape[1] if self.columns is None else len(self.columns.shift)


def checked(
    X: Any,
    y: Any,
    loss: Any,
    penalty: Any,
    intercept: Any,
    sample_weight: Any,
    offset: Any,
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
    X = tables.features(X, to_fit=True)
    y = tables.targets(y, X.shape[0], several=True)
    weights = tables.weights(sample_weight, X.shape[0])
    loss = loss._as_defined(y, weights) if isinstance(loss, Loss) else _Function(loss)
    loss = pytrees.arguments("loss", loss, X.dtype)
    penalty = penalty and penalty._as_defined()
    if isinstance(loss, Hinge):
        _check_hinge(penalty, solver)
    y, classes = loss._checked(y, weights)
    offset = checked_offset(offset, y.shape if classes is None else (len(y), len(classes)))
    weights, offset, loss, penalty = pytrees.settings((weights, offset, loss, penalty), X.dtype)
    is_sparse = scipy.sparse.issparse(X)
    stochastic = isinstance(solver, Stochastic)
    return Data(
        X=sparse.as_pytree(X) if not is_sparse or stochastic or isinstance(loss, Hinge) else None,
        columns=SparseColumns.of(X) if is_sparse else None,
        y=y,
        classes=classes,
        weights=weights,
        offset=offset,
        loss=loss,
        penalty=penalty,
        pins_coef=is_coercive(penalty),
        may_have_heavy_rows=isinstance(loss, Poisson) or (sample_weight is not None and _may_be_uneven(weights)),
        intercept=bool(intercept),
        key=checks.random_key(jax.random.key(0) if key is None else key) if stochastic else None,
        batch_size=min(checks.count("batch_size", batch_size, 1), X.shape[0]) if stochastic else 0,
        captures=_captures(loss, y, classes, X.dtype) if isinstance(loss, _Function) else None,
    )


def _may_be_uneven(weights: Any) -> bool:
    known = known_value(weights)
    return known is None or bool(np.any((known > 0) & (_EVEN_RATIO * known < known.max())))


def checked_offset(offset: Any, scores: tuple[int, ...]) -> Any:
    """Validate an offset against the shape of the scores."""
    if offset is None:
        return None
    offset = tables.numbers("offset", offset)
    if offset.shape not in ((), scores[:1], scores):
        wanted = f"{scores[:1]} or {scores}" if len(scores) > 1 else scores
        raise ValueError(f"offset needs a number for each row, so the shape {wanted}, but has shape {offset.shape}.")
    known = known_value(offset)
    if known is not None and not np.isfinite(known).all():
        raise ValueError("offset holds NaN or inf, as the logarithm of an exposure of 0 does. Drop those rows.")
    return offset if offset.dtype.kind == "f" else offset.astype(float)


def _captures(loss: Loss, y: Any, classes: Any, dtype: Any) -> Hashable:
    scores = jax.ShapeDtypeStruct(y.shape if classes is None else (len(y), len(classes)), dtype)
    return captures(lambda z, loss, y: loss._values(z, y), scores, loss, np.broadcast_to(dtype.type(0), scores.shape))


def _check_hinge(penalty: Term | None, solver: Any) -> None:
    ridge, rest = split_ridge(penalty)
    weight = 0 if ridge is None or rest is not None else known_value(ridge)
    if weight is not None and not np.all(weight):
        raise ValueError(
            "Hinge is not smooth, so it needs SquaredL2 with positive weights, but the penalty is "
            f"{penalty and penalty._as_given()}. For any other penalty use SquaredHinge."
        )
    if isinstance(solver, Stochastic):
        raise ValueError("Hinge is solved through its dual, which stochastic solvers cannot do. Use SquaredHinge.")
