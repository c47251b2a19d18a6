"""Minimising a quadratic model plus the penalty, which is one step of `ProximalNewton`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.loop import Loop
from .._core.problem import Point
from .._core.stopping.rules import Tolerance
from .._data.arrays import clip, divide, gather, inner, largest, or_one, reductions, scatter
from .._jax.backend import dot
from .._jax.control import most, select, when
from .._jax.module import updated
from .._jax.platform import is_cpu
from .._linalg.operators import LinearMap
from .._linalg.small import eliminate
from .._linalg.tiles import least
from .._linalg.triangular import Cholesky
from .._problems.composite import Composite
from .._solvers.proximal.proximal_gradient import ProximalGradient
from ._coordinates import descend
from ._working_set import FEWEST_ADMITTED, in_least_size

_PROJECTIONS = 8  # that are tried when a factorisation gave the direction
_SWEEP_MARGIN = 100  # by which sweeps must beat the tolerance: their error lies where the curvature is least
_SWEEPS = 16  # of coordinate descent, between two factorisations
# The most variables for which a plain loop is as quick as LAPACK: on a face, which it need not gather, and on all.
_MOST_ELIMINATED_ON_A_FACE, _MOST_ELIMINATED = 128, 64
_QUICK_SWEEPS = 30  # sweeps that divide the residual by this are repeated, and no factorisation follows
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
    matrix: Any  # None if it is known only by its products. Otherwise the inverse is exact

    @staticmethod
    def explicit(matrix: Array) -> "Curvature":
        def inverse(b: Array, free: Any) -> Array:
            if is_cpu() and len(b) <= (_MOST_ELIMINATED if free is True else _MOST_ELIMINATED_ON_A_FACE):
                return eliminate(matrix, b, jnp.broadcast_to(free, b.shape))
            if free is True:
                return Cholesky.of(matrix).solve(b)
            order = least(~free, len(b))

            def on_face(size: int) -> Array:
                index = order[:size]
                mask, face = gather(free, index), gather(gather(matrix, index), (slice(None), index))
                face = jnp.where(mask & mask[:, None], face, jnp.eye(size, dtype=b.dtype))
                return scatter(jnp.zeros_like(b), index, Cholesky.of(face).solve(gather(b, index) * mask))

            return in_least_size(on_face, jnp.sum(free), len(b))

        return Curvature(lambda v: dot(matrix, v), inverse, matrix)

    @property
    def exact(self) -> bool:
        return self.matrix is not None

    @staticmethod
    def implicit(times: LinearMap, diagonal: Array) -> "Curvature":
        return Curvature(times, lambda b, free: b * free / or_one(diagonal), None)


class Kinks(NamedTuple):
    """``Σ l1·|x|`` between bounds."""

    l1: Array
    lower: Array
    upper: Array

    def _one_sided(self, x: Array, gradient: Array) -> tuple[Array, Array]:
        """The derivatives from the right and from the left."""
        return gradient + jnp.where(x < 0, -self.l1, self.l1), gradient + jnp.where(x > 0, self.l1, -self.l1)

    def residual(self, x: Array, gradient: Array) -> Array:
        """The least subgradient."""
        up, down = self._one_sided(x, gradient)
        slack = _ZERO_ROUNDINGS * jnp.finfo(x.dtype).eps * self.l1 * (x == 0)
        rises, falls = (up < -slack) & (x < self.upper), (down > slack) & (x > self.lower)
        return jnp.where(rises, up, jnp.where(falls, down, 0))

    def inside(self, x: Array) -> Array:
        return ((x != 0) | (self.l1 == 0)) & (self.lower < x) & (x < self.upper)

    def slack(self, x: Array, gradient: Array) -> Array:
        """How far the gradient of a variable on a kink is from moving it, in units of its weight."""
        up, down = self._one_sided(x, gradient)
        margin = jnp.minimum(jnp.where(x < self.upper, up, jnp.inf), jnp.where(x > self.lower, -down, jnp.inf))
        return margin / or_one(self.l1)

    def piece(self, x: Array, residual: Array) -> tuple[Array, Array]:
        """The interval in which the penalty is linear, on the side of a kink that leads downhill."""
        side = jnp.where(x == 0, -residual, x) * (self.l1 > 0)
        lower, upper = jnp.maximum(self.lower, 0), jnp.minimum(self.upper, 0)
        return jnp.where(side > 0, lower, self.lower), jnp.where(side < 0, upper, self.upper)

    def working_set(self, x: Array, gradient: Array) -> Array:
        """The variables that are off their kinks, and about as many of the others: those with the largest residuals."""
        inside = self.inside(x)
        violations, room = jnp.abs(self.residual(x, gradient)) * ~inside, jnp.maximum(jnp.sum(inside), FEWEST_ADMITTED)

        def halve(i: Array, level: Array) -> Array:
            higher = level + top * 0.5 ** jnp.asarray(i + 1, x.dtype)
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
    size: Array  # of the residual, with a margin if sweeps left it; 0 to give up
    steps: Array


def by_conjugate_directions(
    curvature: Curvature, kinks: Kinks, start: Point, working: Array, tol: Array, count: Any = None
) -> Array:
    """Preconditioned conjugate gradients, each step projected onto the piece on which the penalty is linear.

    With an exact inverse they are the Newton steps of an active-set method. On a CPU, coordinate descent on the first
    ``count`` variables then finds their face, and often leaves them nothing to do.
    """
    by_coordinates = count is not None and is_cpu()

    def going(old: _Descent) -> Array:
        return (old.size > tol) & (old.steps < (_MAX_FACES if curvature.exact else _MAX_CG_STEPS))

    def may_admit(old: _Descent) -> Array:
        """No variable is freed straight after another was stopped, or the same ones would leave and return."""
        return ~old.blocked | (largest(old.residual * kinks.inside(old.x)) <= tol)

    def sweep_and_step(old: _Descent) -> _Descent:
        held = Kinks(kinks.l1, *(jnp.where(working, bound, old.x) for bound in (kinks.lower, kinks.upper)))
        x, gradient = descend(curvature.matrix, held, old.x, old.gradient, most(count), _SWEEPS * may_admit(old))
        residual = kinks.residual(x, gradient) * working
        new = old._replace(x=x, gradient=gradient, residual=residual, size=_SWEEP_MARGIN * largest(residual))
        is_quick = _QUICK_SWEEPS * largest(residual) < largest(old.residual)
        return when((new.size > tol) & ~is_quick, step, new)

    def step(old: _Descent) -> _Descent:
        x, residual, inside = old.x, old.residual, kinks.inside(old.x)
        preconditioned = curvature.inverse(residual, working & (inside | (may_admit(old) & (residual != 0))))
        direction, weight = -preconditioned, old.weight
        if not curvature.exact:
            last = old.direction * inside
            factors = preconditioned, preconditioned - old.preconditioned, last
            weight, change, last_slope = reductions([residual * factor for factor in factors], [])
            beta = jnp.maximum(divide(change, old.weight), 0)  # Polak–Ribière
            direction += jnp.where(beta * last_slope < (1 - _SUFFICIENT_DESCENT) * weight, beta, 0) * last

        lower, upper = kinks.piece(x, residual)
        limit = jnp.where(direction > 0, upper, lower)
        stuck = (limit == x) & (direction != 0)
        direction = jnp.where(stuck, 0, direction)
        reach = jnp.where(direction == 0, jnp.inf, (limit - x) / direction)
        product = curvature.times(direction)
        slope, curvature_along, nearest = reductions([residual * direction, product * direction], [-reach])
        length, first = jnp.maximum(divide(-slope, curvature_along), 0), -nearest

        def moved(t: Array) -> Array:
            return jnp.where(t >= reach, limit, clip(x + t * direction, lower, upper))

        def past_a_kink() -> tuple[Array, Array]:
            """The lowest of the step to the first kink and the projections of a few longer ones."""
            powers = jnp.linspace(1, 0, _PROJECTIONS if curvature.exact else 1, endpoint=False, dtype=x.dtype)
            far = moved((length**powers * first ** (1 - powers))[:, None])
            changes = lax.map(curvature.times, far - x)
            values = jnp.sum((far - x) * (residual + changes / 2), axis=1)
            is_lower, best = jnp.min(values) < first * (slope + first * curvature_along / 2), jnp.argmin(values)
            return select(is_lower, (far[best], changes[best]), (moved(first), first * product))

        y, change = lax.cond(length > first, past_a_kink, lambda: (moved(length), length * product))
        gradient, blocked = old.gradient + change, (length > first) | jnp.any(stuck)
        residual = kinks.residual(y, gradient) * working
        size = jnp.where(length > 0, largest(residual), 0)
        return _Descent(y, gradient, residual, direction, preconditioned, weight, blocked, size, old.steps + 1)

    residual, zeros = kinks.residual(start.x, start.gradient) * working, jnp.zeros_like(start.x)
    size = largest(residual)
    first = _Descent(start.x, start.gradient, residual, zeros, zeros, 0 * size, jnp.bool_(False), size, jnp.int32(0))
    return lax.while_loop(going, sweep_and_step if by_coordinates else step, first).x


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
