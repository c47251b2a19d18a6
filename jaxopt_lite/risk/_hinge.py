"""The hinge loss with a ridge, through the dual of the linear SVM."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .. import svm
from .._core.result import Result, worst_of
from .._data import sparse
from .._data.arrays import divide
from .._jax.compilation import compiled
from .._jax.module import updated
from ..kernels import Linear
from ..svm import _data, _fit
from ..svm._machines import Classification, Program
from ._model import Model
from ._penalty import Penalty
from ._task import Task


class _WithOffset(Classification):
    offset: Array

    def program(self, y: Array, weights: Array) -> Program:
        program = super().program(y, weights)
        return program._replace(linear=program.linear + program.signs * self.offset)


def fit_hinge(task: Task, penalty: Penalty, slopes: Array | None, tol: Array | None) -> Model:
    """Fit, starting from the loss's ``slopes`` in an earlier fit. Ctrl-C interrupts an eager call on one output."""

    def one_output(y: Array, offset: Array | None, ridge: Any, slopes: Array | None) -> tuple[Result, Array]:
        data, start = compiled(_svm_data, task, y, offset, ridge, slopes)
        model = _fit.fit_checked(data._replace(tight=tol is None), start, tol, task.options, None)
        return compiled(_from_svm, task, y, ridge, model)

    if task.risk.y.ndim == 1:
        result, slopes = one_output(task.risk.y, task.risk.offset, penalty.ridge, slopes)
    else:
        each, slopes = jax.vmap(one_output, 1, (0, 1))(task.risk.y, task.risk.offset, penalty.ridge, slopes)
        result = updated(worst_of(each), x=each.x.T)
    return compiled(_model, task, penalty, result, slopes)


def _column_scale(task: Task, ridge: Array) -> Array:
    """The factor on each column of ``X`` that turns the ridge into the SVM's ``½‖w‖²``."""
    return 1 / (jnp.sqrt(ridge) * task.scaling.scale)


def _svm_data(task: Task, y: Array, offset: Any, ridge: Array, slopes: Array | None) -> tuple[_data.Data, Array | None]:
    X = sparse.scaled(task.data.X, _column_scale(task, ridge))
    weights = task.risk.weights
    start = None if slopes is None else -weights * slopes
    if not task.data.intercept:  # with the mirror image of every row, the best intercept is 0
        X = sparse.stack_with_negative(X)
        y = jnp.append(y, -y)
        weights = jnp.tile(weights / 2, 2)
        start = None if start is None else jnp.append(start, -start) / 2
        offset = None if offset is None else jnp.append(offset, -offset)
    C = jnp.ones((), y.dtype)
    machine = Classification(C) if offset is None else _WithOffset(C, offset)
    return _data.Data(X, y, weights, Linear(), machine), start


def _from_svm(task: Task, y: Array, ridge: Array, model: svm.Model) -> tuple[Result, Array]:
    """The result in the standardised variables, and the slope of the loss in each row."""
    alpha = model.alpha.reshape(-1, len(y)).sum(axis=0)
    theta = task.scaling.standardise(_column_scale(task, ridge) * model.coef, model.intercept)
    return updated(model.result, x=theta), lax.stop_gradient(-y * divide(alpha, task.risk.weights))


def _model(task: Task, penalty: Penalty, result: Result, slopes: Array) -> Model:
    value = task.risk.value(task.risk.scores(result.x)) + penalty.value(result.x[: task.data.width])
    return task.model(penalty, updated(result, value=value), slopes)
