"""A convex quadratic program, with dense matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._data.arrays import finite_part, inner, largest, reductions
from .._jax.backend import dot
from .._jax.module import Module
from .._linalg.small import inverse_cholesky
from .constrained import Constrained
from .kkt import Sizes, rounding_allowance, rounding_share
from .minimization import Composite
from .problem import Point, Trial
from .result import Status, status_if

_NOISE_POWER = 0.75  # of eps: the relative error in the entries of a certificate
# A sum that has to vanish must also be small beside its own terms. Otherwise a solution that grows from row to row,
# as unstable dynamics make it, would hide in that error.
_CANCELLED = 0.01
_ROUNDINGS = 4  # in the curvature along a ray
_NEGATIVE_POWER = 0.5  # of eps: how far below zero an eigenvalue may lie, if the diagonal is scaled to 1


class QuadraticForm(Composite):
    P: Array
    q: Array

    def smooth(self, x: Array) -> Array:
        return inner(x, dot(self.P, x) / 2 + self.q)


class Linear(Module):
    A: Array

    def __call__(self, x: Array) -> Array:
        return dot(self.A, x)


class Quadratic(Constrained):
    objective: QuadraticForm
    function: Linear
    is_checked: bool = False  # whether P is known to be semidefinite

    @property
    def takes_vmap(self) -> bool:
        return False  # it would, but on a CPU a batch is quicker in turn, with each member's matrices in the cache

    @property
    def tracks_error(self) -> bool:
        return True

    def value_and_gradient(self, w: Array) -> tuple[Array, Array]:
        (x, y), A, q = self.split(w), self.function.A, self.objective.q
        Px = dot(self.objective.P, x)
        return inner(x, Px / 2 + q), jnp.concatenate([Px + q + dot(y, A), dot(A, x)])

    def compare(self, origin: Point, x: Array, value: Array, gradient: Array) -> Trial:
        trial = super().compare(origin, x, value, gradient)
        details = trial.point.details
        error = self.error(trial.point, self.sizes_at(x, details.reach))
        return trial._replace(point=trial.point._replace(details=details._replace(error=error)))

    def merit(self, point: Point) -> Array:
        return point.details.error

    def sizes_at(self, w: Array, reach: Array) -> Sizes:
        (x, y), P, q, A = self.split(w), self.objective.P, self.objective.q, abs(self.function.A)
        variables, slopes, forces = self.variable_sizes(x, reach), abs(dot(P, x)) + abs(q), dot(abs(y), A)
        # Far along a ray the rounding in Px is larger than q, and must not excuse it.
        linear, steepest = reductions([], [abs(q), slopes + forces])
        rounding = rounding_share(self.eps) * dot(abs(P), variables)
        slopes += jnp.where(linear > 0, rounding_allowance(rounding, steepest, self.eps), rounding)
        return Sizes.of(variables, slopes, forces, dot(A, variables), 0, y, self.eps)

    def verdict(self, trial: Trial) -> Array:
        """What a step proves. With no solution, those of a proximal method tend to a certificate (Banjac, 2019)."""
        (x, _), (dx, dy) = self.split(trial.point.x), self.split(trial.point.x - trial.origin.x)
        variables = self.variable_sizes(x, trial.point.details.reach)
        is_unbounded = status_if(self._is_ray(dx), Status.UNBOUNDED)
        return status_if(self._separates(dy, variables), Status.INFEASIBLE, is_unbounded)

    def _separates(self, y: Array, variables: Array) -> Array:
        """Farkas's lemma: the rows, added with these weights, cannot hold within ``1/√eps`` times the size of x."""
        A, y = self.function.A, jnp.where(jnp.isinf(self.pressed_bounds(y)), 0, y)
        shares = abs(y) * dot(abs(A), variables) + abs(y * finite_part(self.pressed_bounds(y)))
        y = jnp.where(shares > self.eps**_NOISE_POWER * largest(shares), y, 0)
        slopes, most = dot(y, A), y * finite_part(self.pressed_bounds(y))
        corner = jnp.where(slopes > 0, *self.objective.box(variables))
        is_closed = jnp.all(jnp.isfinite(corner) | (abs(slopes) <= _CANCELLED * dot(abs(y), abs(A))))
        least = jnp.where(jnp.isinf(corner), -abs(slopes) * variables / self.eps**0.5, slopes * corner)
        (least, least_size), (most, most_size) = (reductions([each, abs(each)], []) for each in (least, most))
        return is_closed & (least - most > self.eps**0.5 * (least_size + most_size))

    def _is_ray(self, dx: Array) -> Array:
        """Whether the objective falls along it for ever, and no bound is met."""
        P, q, A, noise = self.objective.P, self.objective.q, self.function.A, self.eps**_NOISE_POWER
        dx = jnp.where(abs(dx) > noise * largest(dx), dx / largest(dx), 0)
        bounds = zip(self.objective.box(dx), (self.lower, self.upper), strict=True)
        (lower, upper), moves = map(jnp.concatenate, bounds), jnp.concatenate([dx, dot(A, dx)])
        slack = jnp.minimum(2 * noise * jnp.sum(abs(A), axis=1), _CANCELLED * dot(abs(A), abs(dx)))
        is_open = jnp.isinf(jnp.where(moves > 0, upper, lower)) | (abs(moves) <= jnp.pad(slack, (dx.size, 0)))
        slope, size, curvature, diagonal = reductions([q * dx, abs(q), dx * dot(P, dx), jnp.diagonal(P) * dx**2], [])
        return jnp.all(is_open) & (curvature <= _ROUNDINGS * self.eps * diagonal) & (slope < -(self.eps**0.5) * size)

    def final_status(self, point: Point, status: Array) -> Array:
        if not self.is_checked:
            is_doubted = (status == Status.CONVERGED) & ~is_semidefinite(lax.stop_gradient(self.objective.P))
            status = status_if(is_doubted, Status.STALLED, status)
        return super().final_status(point, status)


def is_semidefinite(P: Any) -> Any:
    """Up to rounding. A NumPy array is judged without compiling anything."""
    xp, eps = P.__array_namespace__(), jnp.finfo(P.dtype).eps
    diagonal = abs(xp.diagonal(P))
    floor = eps * len(P) * xp.max(diagonal) + jnp.finfo(P.dtype).tiny
    P = P + xp.diag(eps**_NEGATIVE_POWER * diagonal + floor)
    try:
        return xp.isfinite((np.linalg.cholesky if xp is np else inverse_cholesky)(P)[-1, -1])
    except np.linalg.LinAlgError:
        return False
