"""The dual problem, in alpha and on the product of two simplices, and what it means to have solved it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from .._core.arrays import dot, inner, largest
from .._core.problem import Problem
from .._core.result import Status
from .._core.stopping import Standing, Tolerance, Verdict, converged_if
from .._core.term import Term
from ..kernels import Linear, Precomputed
from ..terms import BoxHyperplane, _knapsack
from ._data import Data


def signed_kernel(data: Data) -> Array:
    """``Q = yyᵀ∘K``."""
    matrix = (data.X + data.X.T) / 2 if isinstance(data.kernel, Precomputed) else data.kernel._matrix(data.X, data.X)
    return matrix * jnp.outer(data.signs, data.signs)


def centred(data: Data) -> tuple[Data, Array]:
    """With a linear kernel, moving the origin changes only the intercept, and keeps the digits of ``Q``."""
    origin = jax.lax.stop_gradient(jnp.average(data.X, axis=0, weights=data.weights)) * isinstance(data.kernel, Linear)
    return data._replace(X=data.X - origin), origin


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


def negated_dual(Q: Array, fault: Array, alpha: Array) -> Array:
    return quadratic(alpha, Q) - jnp.sum(alpha) + fault


def half_squared_distance(Q: Array, fault: Array, u: Array) -> Array:
    return quadratic(u, Q) + fault


def intercept_range(alpha: Array, gradient: Array, signs: Array, upper: Array) -> tuple[Array, Array]:
    """The least and the greatest intercept that the KKT conditions allow. Short of the solution they cross."""
    can_rise, can_fall, wanted = alpha < upper, alpha > 0, -signs * gradient
    least = jnp.max(jnp.where(jnp.where(signs > 0, can_rise, can_fall), wanted, -jnp.inf))
    return least, jnp.min(jnp.where(jnp.where(signs > 0, can_fall, can_rise), wanted, jnp.inf))


def _violation(alpha: Array, gradient: Array, signs: Array, upper: Array) -> Array:
    """The largest KKT violation by a pair, LIBSVM's measure."""
    least, greatest = intercept_range(alpha, gradient, signs, upper)
    return jnp.maximum(least - greatest, 0 * largest(gradient))


class Alphas(BoxHyperplane):
    """The dual's feasible set."""

    def _optimality(self, x: Array, gradient: Array, step: Array) -> Array:
        return _violation(x, gradient, self.normal, self.upper)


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
        return _violation(x, stretch(inner(x, gradient)) * gradient - 1, self.signs, self.upper)


def stretch(squared_distance: Array) -> Array:
    """``2/d²``, which takes the weights on the hulls to alpha. It stays finite where the hulls touch."""
    return 2 / jnp.maximum(squared_distance, jnp.finfo(squared_distance.dtype).tiny ** 0.25)


class KKT(Tolerance):
    """Stop at a violation of ``tol``, or when a hard margin proves impossible."""

    enough: Array  # the violation to settle for if rounding keeps ``tol`` out of reach
    diagonal: Array  # of the kernel matrix
    hard: Array  # whether C is infinite
    floored: bool  # whether to settle for the rounding error of the gradient too
    on_hulls: bool

    def due(self, problem: Problem, at: Standing) -> Array:
        return super().due(problem, at) | self._touching(problem, at, 4)

    def verdict(self, problem: Problem, at: Standing, stalled: Array) -> Verdict:
        alpha = at.point.x * (stretch(2 * at.point.value) if self.on_hulls else 1)
        norms = jnp.sqrt(jnp.abs(self.diagonal))
        rounding = jnp.minimum(4 * problem.eps * jnp.max(norms) * inner(alpha, norms), 0.05) * self.floored
        allowed = jnp.where(stalled, jnp.maximum(self.enough, rounding), self.tol)
        touching = self._touching(problem, at, jnp.where(stalled, 256, 4))
        return Verdict(jnp.where(touching, jnp.int32(Status.UNBOUNDED), converged_if(at.optimality <= allowed)))

    def _touching(self, problem: Problem, at: Standing, roundings: Any) -> Array:
        """Whether the squared distance between the hulls is within so many rounding errors of zero."""
        total = jnp.sum(at.point.x)
        energy = inner(at.point.x, at.point.gradient + (not self.on_hulls))  # xᵀQx, which is d²·(total/2)²
        return self.hard & (total > 0) & (4 * energy <= roundings * problem.eps * largest(self.diagonal) * total**2)
