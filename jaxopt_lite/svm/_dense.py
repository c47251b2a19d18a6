"""The dual on the whole kernel matrix, for the general solvers: in alpha, or on the product of two simplices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._api.options import Options
from .._api.solve import Solve
from .._core.blocks import blocks
from .._core.problem import Condition, Point
from .._core.result import Result
from .._data.arrays import divide, inner
from .._data.layout import Layout
from .._jax.autodiff import is_zero
from .._jax.backend import dot
from .._jax.module import updated
from .._problems.composite import Composite
from ._data import Data
from ._dual import Dual, DualForm, DualSolution
from ._groups import Groups, GroupSums
from ._stopping import ViolationRule

_MIN_WEIGHT = 4e-6  # a convex weight below this fraction of the largest in its class is reported as 0


def signed_kernel(dual: Dual) -> Array:
    """``Q = yyᵀ∘K``."""
    return dual.block(None) * jnp.outer(dual.signs, dual.signs)


@jax.custom_jvp
def quadratic(alpha: Array, Q: Array) -> Array:
    """Return ``½αᵀQα`` for a symmetric ``Q``. Its value and gradient share one product, where autodiff takes two."""
    return inner(alpha, dot(Q, alpha)) / 2


def _quadratic_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Any]:
    alpha, Q = primals
    d_alpha, d_Q = tangents
    product = dot(Q, alpha)  # the sums below must be transposed, which `inner` cannot be
    alpha_term = 0 if is_zero(d_alpha) else jnp.sum(product * d_alpha)
    Q_term = 0 if is_zero(d_Q) else jnp.sum(alpha * dot(d_Q, alpha)) / 2
    return inner(alpha, product) / 2, alpha_term + Q_term


quadratic.defjvp(_quadratic_jvp, symbolic_zeros=True)


def negated_dual(Q: Array, linear: Array, alpha: Array) -> Array:
    return quadratic(alpha, Q) + jnp.sum(linear * alpha)


class DenseDual(DualForm, Composite):
    """The dual in alpha, as a smooth function plus the constraints' term."""

    dual: Dual
    Q: Array

    def smooth(self, x: Array) -> Array:
        return negated_dual(self.Q, self.dual.linear, x)

    def optimality(self, point: Point) -> Array:
        return self.dual.optimality(point)

    def quadratic_terms(self, point: Point) -> Array:
        return self.dual.quadratic_terms(point)

    def margin_score(self, point: Point) -> Array:
        return self.dual.margin_score(point)

    def condition(self, point: Point) -> tuple[Condition, Array]:
        return self.dual.condition(point)

    def solution(self, x: Array) -> Array:
        return self.dual.solution(x)

    def read(self, result: Result) -> DualSolution:
        return self.dual.read(result, self._gradient(result.x[: len(self.Q)]))

    def _gradient(self, alpha: Array) -> Array:
        return dot(self.Q, alpha) + self.dual.linear


class NearestPoints(DenseDual):
    """A hard margin as the nearest points of the two classes' convex hulls. The value is ``d²/2`` at distance ``d``."""

    def smooth(self, x: Array) -> Array:
        return negated_dual(self.Q, self.dual.linear + 1, x)  # the linear term is now 0, or NaN for invalid data

    def optimality(self, point: Point) -> Array:
        return self.dual.violation(point.x, _alpha_scale(inner(point.x, point.gradient)) * point.gradient - 1)

    def solution(self, x: Array) -> Array:
        return x * _alpha_scale(2 * quadratic(x, self.Q))

    def alpha(self, point: Point) -> Array:
        return point.x * _alpha_scale(2 * point.value)

    def quadratic_terms(self, point: Point) -> Array:
        return point.x * point.gradient

    def condition(self, point: Point) -> tuple[Condition, Array]:
        return Composite.condition(self, point)

    def read(self, result: Result) -> DualSolution:
        # The dual value at the scaled point is the scale itself.
        scale = _alpha_scale(2 * result.value)
        history = result.history and updated(result.history, value=-_alpha_scale(2 * result.history.value))
        alpha = scale * result.x
        _, unknowns = self.dual.condition(Point.of(alpha, -scale, self._gradient(alpha)))
        return super().read(updated(result, x=unknowns, value=-scale, history=history))


def _alpha_scale(squared_distance: Array) -> Array:
    """Return ``2/d²``, the factor from the convex weights to alpha. It stays finite where the hulls touch."""
    return 2 / jnp.maximum(squared_distance, jnp.finfo(squared_distance.dtype).tiny ** 0.25)


class Hulls(GroupSums):
    """A simplex for each class: the weights of two points, one in each class's convex hull.

    The upper bounds are inf, or 0 for a row that is left out.
    """

    def _entropic(self, logs: Array) -> tuple[Array, Array]:
        classes = self.groups.members & (self.upper > 0)
        class_logs = jax.nn.log_softmax(jnp.where(classes, logs, -jnp.inf))
        # Any positive weight counts as a support vector, so negligible ones become 0. Their logs can bring them back.
        is_kept = class_logs > jnp.max(class_logs, axis=1, keepdims=True) + jnp.log(_MIN_WEIGHT)
        weights = jax.nn.softmax(jnp.where(is_kept, class_logs, -jnp.inf)).sum(axis=0)
        return weights, jnp.max(class_logs, axis=0)


def set_up(data: Data, start: Array | None, tol: Array | None, options: Options, on_hulls: bool) -> Solve:
    dual = Dual.of(data)
    x = dual.first_vertex() if start is None else dual.warm_start(start)
    term = dual.constraints
    if on_hulls:
        x = divide(2 * x, jnp.sum(x))
        term = Hulls(Groups(dual.signs, 2), dual.upper, jnp.ones(2, x.dtype))
    form = NearestPoints if on_hulls else DenseDual
    problem = form(blocks(term, x), Layout.of(x), dual, signed_kernel(dual), eps=dual.eps)
    return Solve.of(problem, x, ViolationRule.of(dual, tol, implicit=not options.unrolled), options, context=data)
