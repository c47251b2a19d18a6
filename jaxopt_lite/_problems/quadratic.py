"""The convex program ``min ½xᵀPx + qᵀx + term(x)`` subject to ``lower <= Ax <= upper``, with dense matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.problem import Trial
from .._core.result import Status, status_if
from .._data.arrays import inner, reductions
from .._jax.backend import dot
from .._jax.module import Module
from .._jax.platform import is_cpu
from .._linalg.operators import Matrix
from .._linalg.triangular import Cholesky
from .composite import Composite
from .constrained import Constrained, KKTPoint
from .kkt_scales import KKTScales, capped_rounding, rounding_fraction

_CHECK_FRACTION = 1e-2  # a check is due at this fraction of the accuracy, since the last digits cost only a step
_CHECK_ROUNDINGS = 8  # or at this multiple of eps, if that is larger
_NEGATIVE_POWER = 0.5  # with a unit diagonal, an eigenvalue may be below zero by eps to this power
_POSITIVE_POWER = 0.75  # and it counts as positive above eps to this one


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
    is_known_convex: bool = False  # a traced P can be checked only inside the solve

    @property
    def coefficients(self) -> tuple[Array, Array, Array]:
        """``P``, ``q`` and ``A``."""
        return self.objective.P, self.objective.q, self.function.A

    @property
    def takes_vmap(self) -> bool:
        return not is_cpu()  # A CPU is quicker one member at a time, with each member's matrices in the cache

    def has_settled(self, point: KKTPoint, distance: Array) -> Array:
        return point.relative_error <= max(_CHECK_FRACTION * self.accuracy, _CHECK_ROUNDINGS * self.eps)

    def may_be_solved(self, point: KKTPoint) -> Any:
        return False

    def kkt_matrix(self, w: Array) -> Matrix:
        return self.kkt_matrix_from_blocks(w, self.objective.P, self.function.A)

    def hessian_and_jacobian(self, w: Array) -> tuple[Array, Array]:
        return self.objective.P, self.function.A

    def value_and_gradient(self, w: Array) -> tuple[Array, Array]:
        P, q, A = self.coefficients
        x, y = self.split(w)
        Px = dot(P, x)
        return inner(x, Px / 2 + q), jnp.concatenate([Px + q + dot(y, A), dot(A, x)])

    def compare(self, origin: KKTPoint, x: Array, value: Array, gradient: Array) -> Trial:
        trial = super().compare(origin, x, value, gradient)
        point = trial.point
        error = self.relative_error(point, self.kkt_scales(x, point.peak))
        return trial._replace(point=point._replace(relative_error=error))

    def merit(self, point: KKTPoint) -> Array:
        return point.relative_error

    def kkt_scales(self, w: Array, peak: Array) -> KKTScales:
        P, q, A = self.coefficients
        x, y = self.split(w)
        abs_A = abs(A)
        variables = self.variable_scales(x, peak)
        gradient = abs(dot(P, x)) + abs(q)
        Jt_y = dot(abs(y), abs_A)
        # Far along a ray the rounding error in Px exceeds q. Cap the allowance for it, or it would hide q.
        max_q, max_terms = reductions([], [abs(q), gradient + Jt_y])
        rounding = rounding_fraction(self.eps) * dot(abs(P), variables)
        gradient += jnp.where(max_q > 0, capped_rounding(rounding, max_terms, self.eps), rounding)
        return KKTScales.of(variables, gradient, Jt_y, dot(abs_A, variables), 0, y, self.eps)

    def final_status(self, point: KKTPoint, status: Array) -> Array:
        if not self.is_known_convex:
            may_be_saddle = (status == Status.CONVERGED) & ~is_semidefinite(lax.stop_gradient(self.objective.P))
            status = status_if(may_be_saddle, Status.STALLED, status)
        # No step moves the multiplier of a zero row towards a Farkas certificate, so test those rows directly.
        is_violated_zero_row = jnp.all(self.function.A == 0, axis=1) & ((self.lower > 0) | (self.upper < 0))
        return super().final_status(point, status_if(jnp.any(is_violated_zero_row), Status.INFEASIBLE, status))


def is_definite(P: np.ndarray) -> bool:
    """Whether ``P`` is positive definite to working precision. This compiles nothing."""
    try:
        return bool(is_well_conditioned(P, np.linalg.inv(np.linalg.cholesky(P))))
    except np.linalg.LinAlgError:
        return False


def is_well_conditioned(P: Any, inverse_factor: Any) -> Any:
    """Whether ``trace(S⁻¹) < eps^(−3/4)``, where ``S`` is ``P`` scaled to a unit diagonal. That bounds ``1/λmin``."""
    trace = (inverse_factor * P.diagonal() * inverse_factor).sum()
    return trace * jnp.finfo(P.dtype).eps ** _POSITIVE_POWER < 1


def is_semidefinite(P: Any) -> Any:
    """Test by a Cholesky factor, with a shift for rounding. A NumPy array is tested without compiling anything."""
    xp = P.__array_namespace__()
    eps = jnp.finfo(P.dtype).eps
    diagonal = abs(xp.diagonal(P))
    floor = eps * len(P) * xp.max(diagonal) + jnp.finfo(P.dtype).tiny
    P = P + xp.diag(eps**_NEGATIVE_POWER * diagonal + floor)
    try:
        return np.isfinite(np.linalg.cholesky(P)[-1, -1]) if xp is np else Cholesky.of(P).is_definite
    except np.linalg.LinAlgError:
        return False
