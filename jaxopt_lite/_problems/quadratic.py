"""A convex quadratic program, with dense matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.problem import Point, Trial
from .._core.result import Status, status_if
from .._data.arrays import inner, reductions
from .._jax.backend import dot
from .._jax.module import Module
from .._jax.platform import is_cpu
from .._linalg.factor import Structure
from .._linalg.operators import Dense, Matrix
from .._linalg.triangular import Cholesky
from .composite import Composite
from .constrained import Constrained
from .kkt import Sizes, rounding_allowance, rounding_share

_SPARE_DIGITS = 1e-2  # of the accuracy: the error that calls for a check, since the last digits cost only a step
_SETTLED_ROUNDINGS = 8  # but no error is asked for that is below so many times eps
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
        return not is_cpu()  # A CPU is quicker one member at a time, with each member's matrices in the cache

    def has_settled(self, point: Point, distance: Array) -> Array:
        return point.details.error <= max(_SPARE_DIGITS * self.accuracy, _SETTLED_ROUNDINGS * self.eps)

    def may_be_solved(self, point: Point) -> Any:
        return False

    def kkt_matrix(self, w: Array) -> Matrix:
        P, A = self.objective.P, self.function.A
        if not Structure.SYMMETRIC.stores(w.size):
            return super().kkt_matrix(w)
        return Dense(jnp.block([[P, A.T], [A, jnp.zeros((len(A), len(A)), A.dtype)]]))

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
        return np.isfinite(np.linalg.cholesky(P)[-1, -1]) if xp is np else Cholesky.of(P).is_definite
    except np.linalg.LinAlgError:
        return False
