"""Minimising a quadratic model plus the penalty, which is one step of `ProximalNewton`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._core.arrays import clip, divide, dot, inner, largest, or_one, select
from .._core.linear import conjugate_gradients
from .._core.loop import Loop
from .._core.problem import LinearMap, Point, Problem
from .._core.record import Recorder
from .._core.stopping import Tolerance
from .._solvers.proximal_gradient import ProximalGradient

_FEWEST_ADMITTED = 32
_MOST_CG_STEPS = 1000
_MOST_GRADIENT_STEPS = 5000


class Curvature(NamedTuple):
    """A positive definite matrix."""

    times: LinearMap
    solve: Callable[[Array, Any, Array], Array]  # (b, mask, accuracy) -> the solution in the rows and columns of mask
    rounds: int  # of the active-set method that are worth spending on one model

    @staticmethod
    def explicit(matrix: Array) -> "Curvature":
        def solve(b: Array, free: Any, accuracy: Array) -> Array:
            face = matrix if free is True else jnp.where(free & free[:, None], matrix, jnp.eye(len(b), dtype=b.dtype))
            return cho_solve((lax.linalg.cholesky(face, symmetrize_input=False), True), b * free)

        return Curvature(lambda v: dot(matrix, v), solve, 100)

    @staticmethod
    def implicit(times: LinearMap, diagonal: Array) -> "Curvature":
        def solve(b: Array, free: Any, accuracy: Array) -> Array:
            # On a unit diagonal, so that a weak variable is not mistaken for a flat direction.
            scale = free / jnp.sqrt(or_one(diagonal))
            rtol = jnp.minimum(divide(accuracy, largest(b * free)), 0.5)
            krylov = conjugate_gradients(lambda v: scale * times(scale * v), scale * b, rtol, _MOST_CG_STEPS, 0.0)
            return scale * krylov.x

        return Curvature(times, solve, 8)


class Kinks(NamedTuple):
    """``Σ l1·|x|`` between bounds."""

    l1: Array
    lower: Array
    upper: Array

    def residual(self, x: Array, gradient: Array) -> Array:
        """The least subgradient."""
        up, down = gradient + jnp.where(x < 0, -self.l1, self.l1), gradient + jnp.where(x > 0, self.l1, -self.l1)
        slack = 32 * jnp.finfo(x.dtype).eps * self.l1 * (x == 0)  # rounding must not turn a zero into dust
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
        """The variables that are off their kinks, and about as many of those that most want to leave theirs."""
        inside = self.inside(x)
        urge, room = jnp.abs(self.residual(x, gradient)) * ~inside, jnp.maximum(jnp.sum(inside), _FEWEST_ADMITTED)

        def halve(i: Array, level: Array) -> Array:
            higher = level + top * 0.5 ** (i + 1).astype(x.dtype)
            return jnp.where(jnp.sum(urge > higher) >= room, higher, level)

        top = jnp.max(urge)
        return inside | (urge > lax.fori_loop(0, 8, halve, jnp.zeros_like(top)))


class _Face(NamedTuple):
    x: Array
    gradient: Array
    settled: Array  # whether the last move met no kink, so that x is the minimiser on its face
    rounds: Array


def by_active_set(curvature: Curvature, kinks: Kinks, start: Point, working: Array, accuracy: Array) -> Array:
    """Newton steps on a face, each projected onto the piece on which the penalty is linear."""

    def going(face: _Face) -> Array:
        return (largest(kinks.residual(face.x, face.gradient) * working) > accuracy) & (face.rounds < curvature.rounds)

    def step(face: _Face) -> _Face:
        x, residual = face.x, kinks.residual(face.x, face.gradient) * working
        # Variables are freed only once the face is solved. Otherwise the same ones would leave and return.
        inside = kinks.inside(x)
        admit = face.settled | (largest(residual * inside) <= accuracy)
        move = curvature.solve(-residual, working & (inside | (admit & (residual != 0))), accuracy / 2)
        lower, upper = kinks.piece(x, residual)
        reach = jnp.where(move == 0, jnp.inf, (jnp.where(move > 0, upper, lower) - x) / move)
        first = jnp.min(reach, where=reach > 0, initial=jnp.inf)

        def attempt(trial: Any) -> Any:
            t, *_, tries = trial
            y = jnp.where(t >= reach, jnp.where(move > 0, upper, lower), clip(x + t * move, lower, upper))
            product = curvature.times(y - x)
            falls = inner(y - x, 0.99 * residual + product / 2) < 0
            shorter = jnp.where(t <= first, t / 4, jnp.where(tries < 3, jnp.maximum(t / 3, first), first))
            return jnp.where(falls, t, shorter), y, product, falls, tries + 1

        trial = jnp.ones_like(first), x, x, jnp.bool_(False), jnp.int32(0)
        t, y, product, falls, _ = lax.while_loop(lambda trial: ~trial[3] & (trial[4] < 12), attempt, trial)
        moved = _Face(y, face.gradient + product, (t == 1) & (jnp.min(reach) > 1), face.rounds + 1)
        failed = face._replace(x=x + 0 * move, rounds=jnp.int32(curvature.rounds))  # NaN if the solve gave NaN
        return select(falls, moved, failed)

    return lax.while_loop(going, step, _Face(start.x, start.gradient, jnp.bool_(True), jnp.int32(0))).x


class _Model(Problem):
    """Its ``function`` holds the point about which it is expanded, and the matrix."""

    def sample(self, x: Array, fallback: Array | None = None) -> tuple[Array, Array]:
        start, matrix = self.function  # type: ignore[misc]
        gradient = start.gradient + dot(matrix, x - start.x)
        return inner(x - start.x, start.gradient + gradient) / 2 + self.penalty(x), gradient

    def hessian_product(self, x: Array) -> LinearMap:
        return lambda v: dot(self.function[1], v)  # type: ignore[index]


def by_proximal_gradient(problem: Problem, matrix: Array, start: Point, reduction: Array) -> Array:
    """For any term. The steps cost no pass over the data."""
    function: Any = start, matrix
    model, point = _Model(function, problem.term, problem.eps, False, False).starting_at(start.x)
    rule = Tolerance(reduction * model.optimality(point, model.mapping_step(point)))
    return Loop(model, ProximalGradient(), rule, _MOST_GRADIENT_STEPS, Recorder(None, None), None).run(point).at.point.x
