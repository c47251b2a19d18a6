"""Minimising a quadratic model plus the penalty, which is one step of `ProximalNewton`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._core.loop import Loop
from .._core.minimization import Composite
from .._core.problem import Point
from .._core.stopping.rules import Tolerance
from .._data.arrays import clip, divide, inner, largest, or_one
from .._jax.backend import dot
from .._jax.control import select
from .._jax.module import updated
from .._linalg.operators import LinearMap
from .._solvers.proximal_gradient import ProximalGradient

_FEWEST_ADMITTED = 32
_MAX_FACES = 100
_MAX_CG_STEPS = 1000
_MAX_GRADIENT_STEPS = 5000
_BISECTIONS = 8  # in search of the violation that admits the right number of variables
_ZERO_ROUNDINGS = 32  # of its weight, by which a gradient must pass an L1 kink, lest rounding move a zero
_SUFFICIENT_DESCENT = 0.1  # of the preconditioned residual's slope, that a conjugate direction must keep


class Curvature(NamedTuple):
    """A positive definite matrix."""

    times: LinearMap
    inverse: Callable[[Array, Any], Array]  # (b, mask) -> roughly the solution in the rows and columns of the mask
    exact: bool  # whether that is the solution itself

    @staticmethod
    def explicit(matrix: Array) -> "Curvature":
        def inverse(b: Array, free: Any) -> Array:
            face = matrix if free is True else jnp.where(free & free[:, None], matrix, jnp.eye(len(b), dtype=b.dtype))
            return cho_solve((lax.linalg.cholesky(face, symmetrize_input=False), True), b * free)

        return Curvature(lambda v: dot(matrix, v), inverse, True)

    @staticmethod
    def implicit(times: LinearMap, diagonal: Array) -> "Curvature":
        return Curvature(times, lambda b, free: b * free / or_one(diagonal), False)


class Kinks(NamedTuple):
    """``Σ l1·|x|`` between bounds."""

    l1: Array
    lower: Array
    upper: Array

    def residual(self, x: Array, gradient: Array) -> Array:
        """The least subgradient."""
        up, down = gradient + jnp.where(x < 0, -self.l1, self.l1), gradient + jnp.where(x > 0, self.l1, -self.l1)
        slack = _ZERO_ROUNDINGS * jnp.finfo(x.dtype).eps * self.l1 * (x == 0)
        rises, falls = (up < -slack) & (x < self.upper), (down > slack) & (x > self.lower)
        return jnp.where(rises, up, jnp.where(falls, down, 0))

    def inside(self, x: Array) -> Array:
        return ((x != 0) | (self.l1 == 0)) & (self.lower < x) & (x < self.upper)

    def piece(self, x: Array, residual: Array) -> tuple[Array, Array]:
        """The interval in which the penalty is linear, on the side of a kink that leads downhill."""
        side = jnp.where(x == 0, -residual, x) * (self.l1 > 0)
        lower, upper = jnp.maximum(self.lower, 0), jnp.minimum(self.upper, 0)
        return jnp.where(side > 0, lower, self.lower), jnp.where(side < 0, upper, self.upper)

    def working_set(self, x: Array, gradient: Array) -> Array:
        """The variables that are off their kinks, and about as many of the others: those with the largest residuals."""
        inside = self.inside(x)
        violations, room = jnp.abs(self.residual(x, gradient)) * ~inside, jnp.maximum(jnp.sum(inside), _FEWEST_ADMITTED)

        def halve(i: Array, level: Array) -> Array:
            higher = level + top * 0.5 ** (i + 1).astype(x.dtype)
            return jnp.where(jnp.sum(violations > higher) >= room, higher, level)

        top = jnp.max(violations)
        return inside | (violations > lax.fori_loop(0, _BISECTIONS, halve, jnp.zeros_like(top)))


class _Descent(NamedTuple):
    x: Array
    gradient: Array
    residual: Array
    direction: Array
    preconditioned: Array  # the residual that gave the direction
    weight: Array  # its product with the residual
    blocked: Array  # whether the last move met a kink
    size: Array  # of the residual; 0 to give up
    steps: Array


def by_conjugate_directions(curvature: Curvature, kinks: Kinks, start: Point, working: Array, tol: Array) -> Array:
    """Preconditioned conjugate gradients, each step projected onto the piece on which the penalty is linear.

    With an exact inverse they are the Newton steps of an active-set method.
    """

    def going(old: _Descent) -> Array:
        return (old.size > tol) & (old.steps < (_MAX_FACES if curvature.exact else _MAX_CG_STEPS))

    def step(old: _Descent) -> _Descent:
        x, residual, inside = old.x, old.residual, kinks.inside(old.x)
        # No variable is freed straight after another was stopped, or the same ones would leave and return.
        admit = ~old.blocked | (largest(residual * inside) <= tol)
        preconditioned = curvature.inverse(residual, working & (inside | (admit & (residual != 0))))
        direction, weight = -preconditioned, old.weight
        if not curvature.exact:
            weight, change = inner(residual, preconditioned), inner(residual, preconditioned - old.preconditioned)
            conjugate = direction + jnp.maximum(divide(change, old.weight), 0) * old.direction * inside
            direction = jnp.where(inner(conjugate, residual) < -_SUFFICIENT_DESCENT * weight, conjugate, direction)

        lower, upper = kinks.piece(x, residual)
        limit = jnp.where(direction > 0, upper, lower)
        stuck = (limit == x) & (direction != 0)
        direction = jnp.where(stuck, 0, direction)
        reach = jnp.where(direction == 0, jnp.inf, (limit - x) / direction)
        product, first = curvature.times(direction), jnp.min(reach)
        slope, curvature_along = inner(residual, direction), inner(direction, product)
        length = jnp.maximum(divide(-slope, curvature_along), 0)

        def moved(t: Array) -> Array:
            return jnp.where(t >= reach, limit, clip(x + t * direction, lower, upper))

        def past_a_kink() -> tuple[Array, Array]:
            """The projection of the whole step, or the step to the first kink if that is lower."""
            far = moved(length)
            change = curvature.times(far - x)
            lower = inner(far - x, residual + change / 2) < first * (slope + first * curvature_along / 2)
            return select(lower, (far, change), (moved(first), first * product))

        y, change = lax.cond(length > first, past_a_kink, lambda: (moved(length), length * product))
        gradient, blocked = old.gradient + change, (length > first) | jnp.any(stuck)
        residual = kinks.residual(y, gradient) * working
        size = jnp.where(length > 0, largest(residual), 0)
        return _Descent(y, gradient, residual, direction, preconditioned, weight, blocked, size, old.steps + 1)

    residual, zeros = kinks.residual(start.x, start.gradient) * working, jnp.zeros_like(start.x)
    size = largest(residual)
    first = _Descent(start.x, start.gradient, residual, zeros, zeros, 0 * size, jnp.bool_(False), size, jnp.int32(0))
    return lax.while_loop(going, step, first).x


class _Model(Composite):
    """A quadratic plus the term."""

    centre: Point
    matrix: Array

    def smooth(self, x: Array) -> Array:
        value, _ = self.value_and_gradient(x)
        return value - self.penalty(x)

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        move = x - self.centre.x
        gradient = self.centre.gradient + dot(self.matrix, move)
        return inner(move, self.centre.gradient + gradient) / 2 + self.penalty(x), gradient

    def hessian_product(self, x: Array) -> LinearMap:
        return lambda v: dot(self.matrix, v)


def by_proximal_gradient(problem: Composite, matrix: Array, start: Point, reduction: Array) -> Array:
    """For any term. The steps cost no pass over the data."""
    model = _Model(problem.term, problem.layout, start, matrix, eps=problem.eps)
    loop = Loop(model, ProximalGradient(), Tolerance(jnp.zeros_like(reduction)), _MAX_GRADIENT_STEPS)
    state = loop.init(model.evaluate(start.x))
    loop = updated(loop, rule=Tolerance(reduction * state.iterate.optimality))
    return loop.run(state).iterate.point.x
