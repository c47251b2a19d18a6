"""The dual on the whole kernel matrix, for the general solvers: in alpha, or on the product of two simplices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial
from jax.typing import ArrayLike

from .._api.solve import Options, solve
from .._core.derivative import Implicit
from .._core.objective import Objective
from .._core.result import Result
from .._core.stopping import Standing
from .._core.term import Term
from .._data.arrays import divide, dot, inner
from ..terms import _knapsack
from ._dual import KKT, Alphas, Dual, violation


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
    by_alpha = 0 if isinstance(d_alpha, SymbolicZero) else jnp.sum(product * d_alpha)
    by_Q = 0 if isinstance(d_Q, SymbolicZero) else jnp.sum(alpha * dot(d_Q, alpha)) / 2
    return inner(alpha, product) / 2, by_alpha + by_Q


quadratic.defjvp(_quadratic_jvp, symbolic_zeros=True)


def negated_dual(Q: Array, linear: Array, alpha: Array) -> Array:
    return quadratic(alpha, Q) + jnp.sum(linear * alpha)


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

    def _enter(self, x: Array) -> Array:
        return self.prox(x, 0)

    def _entropic(self, logs: Array) -> tuple[Array, Array]:
        classes = (self.signs == jnp.array([[-1], [1]])) & (self.upper > 0)
        each = jax.nn.log_softmax(jnp.where(classes, logs, -jnp.inf))
        # Any positive weight counts as a support vector, so negligible ones show as 0. Their logs can bring them back.
        shown = each > jnp.max(each, axis=1, keepdims=True) + jnp.log(4e-6)
        return jax.nn.softmax(jnp.where(shown, each, -jnp.inf)).sum(axis=0), jnp.max(each, axis=0)

    def _optimality(self, x: Array, gradient: Array, step: Array) -> Array:
        return violation(x, _stretch(inner(x, gradient)) * gradient - 1, self.signs, self.upper)


def _stretch(squared_distance: Array) -> Array:
    """``2/d²``, which takes the weights on the hulls to alpha. It stays finite where the hulls touch."""
    return 2 / jnp.maximum(squared_distance, jnp.finfo(squared_distance.dtype).tiny ** 0.25)


class _OnHulls(KKT):
    def _alpha(self, at: Standing) -> Array:
        return at.point.x * _stretch(2 * at.point.value)

    def _energy(self, at: Standing) -> Array:
        return inner(at.point.x, at.point.gradient)


def solved(
    dual: Dual, start: Array, tol: Array | None, options: Options, on_hulls: bool
) -> tuple[Result, Array, Array]:
    """The result in alpha, the intercept and the duality gap."""
    Q, keep = signed_kernel(dual), options.history
    rule = (_OnHulls if on_hulls else KKT).of(dual, tol, isinstance(options.diff, Implicit))
    if on_hulls:
        if callable(keep):
            options = options._replace(history=lambda u: keep(u * _stretch(2 * quadratic(u, Q))))
        objective = Objective(Partial(negated_dual, Q, dual.linear + 1), ())
        result = solve(objective, divide(2 * start, jnp.sum(start)), Hulls(dual.signs, dual.upper), rule, options)
        # The value there is d²/2, and the dual value of the stretched point is the stretch itself.
        stretch, history = _stretch(2 * result.value), result.history
        history = history and dataclasses.replace(history, value=-_stretch(2 * history.value))
        result = dataclasses.replace(result, x=stretch * result.x, value=-stretch, history=history)
    else:
        if callable(keep):
            options = options._replace(history=lambda alpha: keep(dual.shown(alpha)))
        objective = Objective(Partial(negated_dual, Q, dual.linear), ())
        result = solve(objective, start, Alphas(0, dual.upper, dual.signs, 0), rule, options)

    free, alpha = dual.free(result.x)
    gradient = dot(Q, alpha) + dual.linear
    intercept = dual.intercept(gradient, dual.witnesses(alpha, gradient, free))
    return dataclasses.replace(result, x=alpha), intercept, dual.gap(alpha, gradient, intercept)
