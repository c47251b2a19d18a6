"""The dual on the whole kernel matrix, for the general solvers: in alpha, or on the product of two simplices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._api.options import Options
from .._api.solve import Solve
from .._core.blocks import blocks
from .._core.minimization import Composite
from .._core.problem import Point
from .._core.result import Result
from .._core.term import Term
from .._data.arrays import divide, inner
from .._data.layout import Layout
from .._jax.autodiff import is_zero
from .._jax.backend import dot
from .._jax.module import updated
from ..terms import _knapsack
from ._data import Data
from ._dual import Dual, DualForm, DualSolution
from ._stopping import KKT

_MIN_WEIGHT = 4e-6  # relative to the largest of its class. A smaller weight on a hull shows as 0


def signed_kernel(dual: Dual) -> Array:
    """``Q = yyᵀ∘K``."""
    return dual.block(jnp.arange(len(dual.signs))) * jnp.outer(dual.signs, dual.signs)


@jax.custom_jvp
def quadratic(alpha: Array, Q: Array) -> Array:
    """``½αᵀQα`` for a symmetric ``Q``, whose value and gradient share one product where autodiff would take two."""
    return inner(alpha, dot(Q, alpha)) / 2


def _quadratic_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Any]:
    (alpha, Q), (d_alpha, d_Q) = primals, tangents
    product = dot(Q, alpha)  # the sums below must be transposed, which `inner` cannot be
    by_alpha = 0 if is_zero(d_alpha) else jnp.sum(product * d_alpha)
    by_Q = 0 if is_zero(d_Q) else jnp.sum(alpha * dot(d_Q, alpha)) / 2
    return inner(alpha, product) / 2, by_alpha + by_Q


quadratic.defjvp(_quadratic_jvp, symbolic_zeros=True)


def negated_dual(Q: Array, linear: Array, alpha: Array) -> Array:
    return quadratic(alpha, Q) + jnp.sum(linear * alpha)


class InAlpha(DualForm, Composite):
    dual: Dual
    Q: Array

    def smooth(self, x: Array) -> Array:
        return negated_dual(self.Q, self.dual.linear, x)

    def optimality(self, point: Point) -> Array:
        return self.dual.violation(point.x, point.gradient)

    def solution(self, x: Array) -> Array:
        return self.dual.solution(x)

    def in_alpha(self, result: Result) -> Result:
        return result


class OnHulls(InAlpha):
    """A hard margin as the nearest points of the two classes' convex hulls. The value is ``d²/2`` at distance ``d``."""

    def smooth(self, x: Array) -> Array:
        return negated_dual(self.Q, self.dual.linear + 1, x)  # the linear term is now 0, or NaN for unsound data

    def optimality(self, point: Point) -> Array:
        return self.dual.violation(point.x, _stretch(self.squared_norm(point)) * point.gradient - 1)

    def solution(self, x: Array) -> Array:
        return x * _stretch(2 * quadratic(x, self.Q))

    def alpha(self, point: Point) -> Array:
        return point.x * _stretch(2 * point.value)

    def squared_norm(self, point: Point) -> Array:
        return inner(point.x, point.gradient)

    def in_alpha(self, result: Result) -> Result:
        # The dual value of the stretched point is the stretch itself.
        stretch, history = _stretch(2 * result.value), result.history
        history = history and updated(history, value=-_stretch(2 * history.value))
        return updated(result, x=stretch * result.x, value=-stretch, history=history)


def _stretch(squared_distance: Array) -> Array:
    """``2/d²``, which takes the weights on the hulls to alpha. It stays finite where the hulls touch."""
    return 2 / jnp.maximum(squared_distance, jnp.finfo(squared_distance.dtype).tiny ** 0.25)


class Hulls(Term):
    """A simplex for each class: the weights of two points, one in each class's convex hull."""

    signs: Array
    upper: Array  # inf, or 0 for a row that is left out

    def value(self, x: Array) -> Array:
        return jnp.zeros((), x.dtype)  # only ever taken at a projection

    def prox(self, x: Array, step: ArrayLike) -> Array:
        def one(sign: Array) -> Array:
            return _knapsack.project(x, 0, jnp.where(self.signs == sign, self.upper, 0), 1, jnp.ones_like(sign))

        return jax.vmap(one)(jnp.array([-1, 1], x.dtype)).sum(axis=0)

    def _into_domain(self, x: Array) -> Array:
        return self.prox(x, 0)

    def _entropic(self, logs: Array) -> tuple[Array, Array]:
        classes = (self.signs == jnp.array([[-1], [1]])) & (self.upper > 0)
        each = jax.nn.log_softmax(jnp.where(classes, logs, -jnp.inf))
        # Any positive weight counts as a support vector, so negligible ones show as 0. Their logs can bring them back.
        shown = each > jnp.max(each, axis=1, keepdims=True) + jnp.log(_MIN_WEIGHT)
        return jax.nn.softmax(jnp.where(shown, each, -jnp.inf)).sum(axis=0), jnp.max(each, axis=0)


def set_up(data: Data, start: Array | None, tol: Array | None, options: Options, on_hulls: bool) -> Solve:
    dual = Dual.of(data)
    x = jnp.zeros_like(dual.signs) if start is None else dual.unfolded(start)
    term, form = (Hulls(dual.signs, dual.upper), OnHulls) if on_hulls else (dual.constraints, InAlpha)
    problem = form(blocks(term, x), Layout.of(x), dual, signed_kernel(dual), eps=dual.eps)
    x = divide(2 * x, jnp.sum(x)) if on_hulls else x
    return Solve.of(problem, x, KKT.of(dual, tol, implicit=not options.unrolled), options, context=data)


def solution(problem: InAlpha, result: Result) -> DualSolution:
    dual, result = problem.dual, problem.in_alpha(result)
    free, alpha = dual.free(result.x)
    gradient = dot(problem.Q, alpha) + dual.linear
    intercept, _ = dual.intercept(alpha, free, gradient)
    return DualSolution(updated(result, x=alpha), intercept, dual.gap(alpha, gradient, intercept))
