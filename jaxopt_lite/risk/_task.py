"""From checked data to a model: the choice of variables and of solver, the solve, and the certificate."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._api.solve import Options, solved
from .._core.derivative import Unrolled
from .._core.objective import Objective
from .._core.result import Result
from .._core.stopping import Automatic, Tolerance
from .._data import sparse
from .._data.arrays import or_one
from .._jax.module import frozen, updated
from .._solvers.epochs import Batches, Stochastic
from .._solvers.optax_adapter import Optax
from ..line_search import _LineSearch
from ..losses import Multinomial, Squared, _Convex
from ._data import Data
from ._design import Dense, Units, by_row
from ._model import Model
from ._newton import ProximalNewton
from ._penalty import Penalty
from ._problem import Settled, Standardised
from ._risk import Moments, Risk

# The most variables for which a Hessian is formed: to be factored once a step, or once for every face.
_SMOOTH_SIZE, _KINKED_SIZE = 1024, 512
_MOST_PRODUCTS = 2**28  # of two features or two classes in a row, for a multinomial Hessian


class Task(NamedTuple):
    """All that does not change along a path."""

    data: Data
    options: Options
    risk: Any
    units: Units
    penalty: Penalty  # on the standardised variables
    start: Array
    classes: Array | None
    slope: Array | None
    step: Array | None
    explicit: bool

    @staticmethod
    def of(data: Data, options: Options, path: bool = False) -> "Task":
        y, classes = data.loss._encoded(data.y, data.classes, data.dtype)
        weights = jnp.where(data.weights >= 0, data.weights / jnp.sum(data.weights), jnp.nan)
        coef, fixed = jnp.zeros((data.width, *y.shape[1:]), data.dtype), lax.stop_gradient(weights)
        penalty = Penalty.of(data.penalty, coef)

        # A step size that the user chose is meant for the user's variables.
        step = getattr(options.solver, "step", None)
        free = not isinstance(options.solver, Optax) and isinstance(step, _LineSearch | None)
        ridge = 0 if penalty.ridge is None or path else penalty.ridge.reshape(data.width, -1).mean(axis=1)
        design = Dense(data.X.T) if data.pieces is None else data.pieces
        design, units = design.standardised(
            fixed, data.intercept, ridge, free and data.intercept, free and penalty.scalable
        )
        risk: Any = Risk(design, y, weights, data.loss)

        level = lax.stop_gradient(data.loss._constant(jnp.sum(by_row(weights, y), axis=0))) * (free and data.intercept)
        start, slope, step = units.inward(coef, level), None, None
        if isinstance(data.loss, _Convex) and free:
            null, z = frozen(risk), jnp.broadcast_to(level, y.shape)
            slope = jnp.sqrt(null.mean(null.loss._slopes(z, null.y) ** 2) / level.size)
            step = 1 / or_one(jnp.sum(null.curvatures(z)) / level.size)

        most = _KINKED_SIZE if penalty.separable and penalty.term is not None else _SMOOTH_SIZE
        explicit = data.pieces is None and start.size <= most
        if isinstance(data.loss, Multinomial):
            explicit &= (len(start) ** 2 + y.shape[1] ** 2) // 2 * len(y) <= _MOST_PRODUCTS
        if path and explicit and type(data.loss) is Squared and len(y) > len(start) and options.solver is None:
            risk = Moments.of(risk, start)
        return Task(data, options, risk, units, penalty.in_units(units.scale), start, classes, slope, step, explicit)

    def solve(self, penalty: Penalty, start: Array, tol: Array | None) -> Result:
        """The result, with ``x`` the standardised variables as one array."""
        options, width = self.options, self.data.width
        x0, unrolled = (start[:width], start[width:]), isinstance(options.diff, Unrolled)

        def fun(x: tuple[Array, Array]) -> Array:
            return self.risk.value(self.risk.scores(jnp.concatenate(x))) + penalty.smooth(x[0])

        problem = Objective(fun, ()).problem(x0, (penalty.term, None), unrolled)
        rule = Automatic() if tol is None else Tolerance(tol)
        problem = Standardised(**vars(problem), units=self.units, shape=start.shape)
        if isinstance(options.solver, Stochastic):
            options = options._replace(solver=updated(options.solver, _batches=self._batches(penalty)))
        elif options.solver is None and self.step is not None and not unrolled and (self.explicit or penalty.separable):
            aim = jnp.zeros((), start.dtype) if tol is None else tol
            coarse = start.dtype != jnp.float32 and self.data.penalty is not None and isinstance(self.risk, Risk)
            options = options._replace(
                solver=ProximalNewton(self.risk, penalty, aim, self.explicit, coarse, start.shape)
            )
            problem = dataclasses.replace(problem, slope=self.slope, step=self.step)
            rule = Settled() if tol is None and penalty.scalable else rule
        if callable(record := options.history):
            options = options._replace(history=lambda x: record(self.shown(jnp.concatenate(x))))
        result = solved(problem, start.ravel(), rule, options, functools.partial(self._unbounded, penalty))
        return dataclasses.replace(result, x=jnp.concatenate(result.x))

    def gradient(self, theta: Array) -> Array:
        """Of the risk alone."""
        return jax.grad(lambda theta: self.risk.value(self.risk.scores(theta)))(theta)

    def _unbounded(self, penalty: Penalty, x: Array) -> Array:
        """Whether the point proves that there is no minimum, as one that separates the classes does."""
        if not isinstance(self.data.loss, _Convex):
            return jnp.bool_(False)
        theta = x.reshape(self.start.shape)
        return (penalty.resists(theta[: self.data.width]) == 0) & self.risk.recedes(self.risk.scores(theta), 0)

    def _batches(self, penalty: Penalty) -> Batches:
        data, risk = self.data, self.risk

        def batch_loss(x: Array, rows: Array) -> Array:
            theta = x.reshape(self.start.shape)
            coef, intercept = self.units.outward(theta)
            batch = Risk(None, risk.y[rows], risk.weights[rows] * (len(risk.y) / len(rows)), risk.loss)
            return batch.value(sparse.rows_times(data.X, rows, coef) + intercept) + penalty.smooth(theta[: data.width])

        return Batches.of(batch_loss, self.start.ravel(), data.key, len(risk.y), data.batch_size)

    def shown(self, theta: Array) -> tuple[Array, Array]:
        coef, intercept = self.units.outward(theta)
        # A shift of all the classes changes nothing.
        return coef, intercept - jnp.mean(intercept) if isinstance(self.data.loss, Multinomial) else intercept

    def gap(self, penalty: Penalty, theta: Array, slopes: Array | None) -> Array:
        """The primal value less a dual one, as a sum of two Fenchel–Young slacks, plus its own rounding error."""
        risk, penalty, theta, slopes = frozen((self.risk, penalty, theta, slopes))
        coef, nan = theta[: self.data.width], jnp.full((), jnp.nan, theta.dtype)
        if not isinstance(self.data.loss, _Convex):
            return nan
        dual = risk.dual(theta, risk.scores(theta), self.data.intercept, slopes)
        gradient = dual.gradient[: self.data.width]
        if (found := penalty.conjugate(-gradient)) is None:
            return nan
        (c, conjugate), value = found, penalty.value(coef)
        gap = dual.slack(c) + value + conjugate + c * jnp.sum(gradient * coef)
        return jnp.maximum(gap, 0) + 4 * jnp.finfo(theta.dtype).eps * (dual.size + value)

    def model(self, penalty: Penalty, result: Result, slopes: Array | None = None) -> Model:
        x, gap = self.shown(result.x), self.gap(penalty, result.x, slopes)
        return Model(*x, gap, dataclasses.replace(result, x=x), self.classes, None, slopes, self.data.loss._predicts)
