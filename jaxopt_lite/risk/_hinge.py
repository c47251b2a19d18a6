"""The hinge loss with a ridge, through the dual of the linear SVM."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core.result import Result
from .._data import sparse
from .._data.arrays import divide
from ..kernels import Linear
from ..svm import _data, _fit
from ._penalty import Penalty
from ._task import Task


def solve(task: Task, penalty: Penalty, slopes: Array | None, tol: Array | None) -> tuple[Result, Array]:
    """The result as `Task.solve` gives it, and the slope of the loss in each row."""
    risk = task.risk

    def one_output(y: Array, ridge: Any, slopes: Array | None) -> tuple[Result, Array]:
        unit = 1 / (jnp.sqrt(ridge) * task.units.scale)  # in which the ridge is ½‖w‖²
        X, weights = sparse.scaled(task.data.X, unit), risk.weights
        start = None if slopes is None else -weights * slopes
        if not task.data.intercept:  # with the mirror image of every row, the best intercept is 0
            X, y, weights = sparse.mirrored(X), jnp.append(y, -y), jnp.tile(weights / 2, 2)
            start = None if start is None else jnp.append(start, -start) / 2
        data = _data.Data(X, y, weights, jnp.ones((), y.dtype), Linear(), tight=tol is None)
        model = _fit.solved(data, start, tol, None, task.options)
        alpha = model.alpha.reshape(-1, len(risk.y)).sum(axis=0)
        result = dataclasses.replace(model.result, x=task.units.inward(unit * model.coef, model.intercept))
        return result, -y[: len(alpha)] * divide(alpha, risk.weights)

    if risk.y.ndim == 1:
        result, slopes = one_output(risk.y, penalty.ridge, slopes)
    else:
        each, slopes = jax.vmap(one_output, 1, (0, 1))(risk.y, penalty.ridge, slopes)
        result = dataclasses.replace(jax.tree.map(lambda a: a[jnp.argmax(each.status)], each), x=each.x.T)
    value = risk.value(risk.scores(result.x)) + penalty.value(result.x[: task.data.width])
    return dataclasses.replace(result, value=value), jax.lax.stop_gradient(slopes)
