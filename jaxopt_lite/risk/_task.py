"""The choice of variables and of solver for a fit, and the model that its result gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._api.options import Options
from .._api.solve import Solve
from .._certificate.rule import stopping_rule
from .._core.result import Result
from .._core.stopping.rules import Rule
from .._data import sparse
from .._data.arrays import by_row, divide, or_one
from .._jax.module import frozen, updated
from .._jax.one_kernel import has_scalar_loops
from .._solvers.stochastic.batches import Batches
from .._solvers.stochastic.epochs import Stochastic
from .._solvers.stochastic.optax import StochasticOptax
from ..line_search import _LineSearch
from ..losses import Loss, Squared, _Convex
from ._data import Data
from ._design import Dense, Scaling
from ._model import Model
from ._newton import ProximalNewton
from ._penalty import Penalty
from ._problem import NewtonTest, Standardised, Typical
from ._risk import Moments, Risk
from ._working_set import MIN_ADMITTED

# The most variables for which a Hessian is formed.
_SMOOTH_SIZE = 1024  # it is factored once a step
_NONSMOOTH_SIZE = 512  # it is factored once for every face
_MAX_PRODUCTS = 2**28  # of two features or two classes, over all rows, for which a multinomial Hessian is formed
_MAX_WIDE_ROWS = 768  # for which a wide lasso forms the Gram matrix of a working set


class Task(NamedTuple):
    """The parts of a fit that do not change along a path."""

    data: Data
    options: Options
    risk: Any
    scaling: Scaling
    penalty: Penalty  # on the standardised variables
    start: Array  # the best constant prediction, in those variables
    classes: Array | None
    typical: Typical | None  # if Newton's method can be used
    explicit: bool  # whether it would form the Hessian
    target_scale: Array | None  # see `Standardised`

    @staticmethod
    def of(data: Data, options: Options, path: bool = False, may_use_moments: bool = False) -> "Task":
        y, classes = data.loss._encoded(data.y, data.classes, data.dtype)
        weights = jnp.where(data.weights >= 0, data.weights / jnp.sum(data.weights), jnp.nan)
        offset = None if data.offset is None else by_row(data.offset, jnp.ones_like(y))
        coef = jnp.zeros((data.width, *y.shape[1:]), data.dtype)
        penalty = Penalty.of(data.penalty, coef)

        # A step size that the user chose is meant for the user's variables.
        step = getattr(options.solver, "step", None)
        standardises = not isinstance(options.solver, StochasticOptax) and isinstance(step, _LineSearch | None)
        centres = standardises and data.intercept
        scales = standardises and penalty.is_scalable
        ridge = 0 if penalty.ridge is None or path else penalty.ridge.reshape(data.width, -1).mean(axis=1)
        design = Dense(data.X.T) if data.columns is None else data.columns
        design, scaling = design.standardised(lax.stop_gradient(weights), data.intercept, ridge, centres, scales)
        risk: Any = Risk(design, y, weights, data.loss._traced(y), offset)

        constant = _best_constant(risk, data.loss) * centres
        start = scaling.standardise(coef, constant)
        max_size = _NONSMOOTH_SIZE if penalty.is_piecewise_linear else _SMOOTH_SIZE
        explicit = data.columns is None and start.size <= max_size
        if data.loss._couples_outputs:
            explicit &= (len(start) ** 2 + constant.size**2) // 2 * len(y) <= _MAX_PRODUCTS
        may_choose = options.solver is None and not options.unrolled
        uses_newton = may_choose and isinstance(data.loss, _Convex) and (explicit or penalty.is_separable)
        typical = _typical(frozen(risk), constant) if uses_newton else None
        target_scale = _target_scale(frozen(risk)) if isinstance(data.loss, _Convex) else None
        is_tall_least_squares = explicit and isinstance(data.loss, Squared) and len(y) > len(start)
        if may_use_moments and is_tall_least_squares and options.solver is None:
            risk = Moments.of(risk, data.X, scaling, start, constant)
        penalty = penalty.rescaled(scaling.scale)
        return Task(data, options, risk, scaling, penalty, start, classes, typical, explicit, target_scale)

    @property
    def has_gap(self) -> bool:
        return isinstance(self.data.loss, _Convex) and self.penalty.has_conjugate

    @property
    def capacity(self) -> int:
        """The size of a wide lasso's working set, or 0. A lasso seldom keeps more variables than there are rows."""
        rows = len(self.data.y)
        is_lasso = self.penalty.ridge is None and self.penalty.has_conjugate and self.start.ndim == 1
        is_wide = is_lasso and not self.explicit and self.data.columns is None and rows <= _MAX_WIDE_ROWS
        return min(self.start.size, max(rows + rows // 3, rows + 2 * MIN_ADMITTED)) if is_wide else 0

    @property
    def by_columns(self) -> bool:
        """Whether coordinate descent suits a sparse matrix. With one row, its loops would not read their indices."""
        is_sparse = self.data.columns is not None and len(self.data.y) > 1
        return is_sparse and self.penalty.is_piecewise_linear and self.start.ndim == 1 and has_scalar_loops()

    def problem(self, penalty: Penalty) -> Standardised:
        return Standardised.of(self.risk, penalty, self.scaling, self.typical and self.typical.step, self.start)

    def set_up(self, penalty: Penalty, theta: Array, tol: Array | None) -> Solve:
        problem = updated(
            self.problem(penalty), checks_gap=tol is None and self.has_gap, target_scale=self.target_scale
        )
        solver = self.options.solver
        rule: Rule[Any] = stopping_rule(tol, is_reported=False)
        if isinstance(solver, Stochastic):
            solver = updated(solver, _batches=self._batches(problem))
        elif self.typical is not None:
            mixed_precision = (
                theta.dtype != jnp.float32 and self.data.penalty is not None and isinstance(self.risk, Risk)
            )
            wanted = jnp.zeros((), theta.dtype) if tol is None else tol
            solver = ProximalNewton(
                self.typical,
                wanted,
                self.explicit,
                mixed_precision,
                self.data.pins_coef,
                self.capacity,
                self.by_columns,
            )
            if tol is None and penalty.is_scalable:
                solver = updated(solver, reports_details=True, may_have_heavy_rows=self.data.may_have_heavy_rows)
                rule = NewtonTest(self.typical)
        return Solve.of(problem, theta.ravel(), rule, self.options._replace(solver=solver), context=self)

    def lambda_max(self, theta: Array) -> Array:
        """The dual norm of the risk's gradient at ``theta``, the fit in which every penalised coefficient is zero."""
        gradient = jax.grad(lambda theta: self.risk.value(self.risk.scores(theta)))(theta.reshape(self.start.shape))
        return self.penalty.dual_norm(gradient[: self.data.width])

    def _batches(self, problem: Standardised) -> Batches:
        data = self.data
        risk = self.risk

        def batch_loss(x: Array, rows: Array) -> Array:
            coef, intercept = self.scaling.unstandardise(problem.theta(x))
            batch = Risk(None, risk.y[rows], risk.weights[rows] * (len(risk.y) / len(rows)), data.loss)
            scores = sparse.rows_times(data.X, rows, coef) + intercept
            scores += 0 if risk.offset is None else risk.offset[rows]
            return batch.value(scores) + problem.regulariser.smooth(problem.coef(x))

        return Batches.of(batch_loss, self.start.ravel(), data.key, len(risk.y), data.batch_size)

    def model(self, penalty: Penalty, result: Result, slopes: Array | None = None) -> Model:
        """Build the model from a result whose ``x`` is the standardised variables."""
        problem = self.problem(penalty)
        coef, intercept = problem.solution(result.x)
        found = problem.gap(result.x, slopes) if self.has_gap else None
        gap = jnp.full((), jnp.nan, coef.dtype) if found is None else found.value + found.rounding
        result = updated(result, x=(coef, intercept))
        return Model(coef, intercept, gap, result, self.classes, None, slopes, self.data.loss._predicts)


def _best_constant(risk: Risk, loss: Loss) -> Array:
    constant = loss._best_constant(jnp.sum(by_row(risk.weights, risk.y), axis=0))
    if risk.offset is not None:
        constant -= loss._mean_offset(risk.offset, by_row(risk.weights, jnp.ones_like(risk.y)))
    return lax.stop_gradient(constant)


def _target_scale(risk: Risk) -> Array | None:
    """The geometric mean of the nonzero targets, which a few outliers hardly move. NaN if there are none."""
    if risk.loss._has_rays:
        return None
    sizes = by_row(risk.weights > 0, abs(risk.y if risk.offset is None else risk.y - risk.offset))
    return jnp.exp(jnp.mean(jnp.log(sizes), where=sizes > 0))


def _typical(risk: Risk, constant: Array) -> Typical:
    z = risk.with_offset(jnp.broadcast_to(constant, risk.y.shape))
    slope = jnp.sqrt(risk.mean(risk.loss._slopes(z, risk.y) ** 2) / constant.size)
    infimum = -risk.mean(risk.loss._conjugate(jnp.zeros_like(z), risk.y))
    curvature = jnp.sum(risk.curvatures(z))
    # Where the loss is linear, as Huber's is far from the targets, use the parabola that falls to the infimum.
    parabola = divide(constant.size**2 * slope**2, 2 * (risk.value(z) - infimum))
    step = constant.size / or_one(jnp.where(curvature > 0, curvature, parabola))
    return Typical(slope, step, infimum)
