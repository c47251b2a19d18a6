"""When the dual counts as solved."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._core.result import RUNNING, Status, status_if
from .._core.stopping.rules import Iterate, Rule, Termination
from .._data.arrays import inner, largest
from .._jax.autodiff import is_differentiated
from ._dual import Dual, DualForm

_DEFAULT_TOL = 1e-3
_TIGHT_TOL = 1e-8  # at 1e-3 the set of free support vectors can be wrong, and the derivative with it
_MAX_UNIT = 8  # times the median of the linear term, so that an outlier in y cannot loosen the test for the other rows
_ROUNDINGS = 4  # the error to expect in a sum, in units of eps times the norm of its terms
_STALLED_MARGIN = 4  # on that error, once the solver can do no more
_MAX_ROUNDING = 0.05  # of the linear term. A larger violation is never put down to rounding
_TOUCHING, _TOUCHING_IF_STALLED = 4, 256  # the hulls touch if their squared distance is below this·eps·max Kᵢᵢ


class KKT(Rule[DualForm]):
    """Stop at a violation of ``tol``, or when a hard margin proves impossible."""

    tol: Array
    enough: Array  # the violation to settle for if rounding keeps ``tol`` out of reach
    diagonal: Array  # of the kernel matrix
    unit: Array  # the size of the linear term
    hard: Array  # whether C is infinite
    is_default: bool  # whether tol was None. The rounding error of the gradient then replaces a smaller ``enough``

    @staticmethod
    def of(dual: Dual, tol: Array | None, implicit: bool) -> "KKT":
        kept = dual.upper > 0
        enough = jnp.asarray(_DEFAULT_TOL if tol is None else tol, dual.signs.dtype)
        unit = largest(dual.linear * kept)
        if dual.copies > 1:
            sizes = lax.stop_gradient(jnp.abs(dual.linear))
            unit = jnp.fmin(unit, _MAX_UNIT * jnp.nanmedian(jnp.where(kept & (sizes > 0), sizes, jnp.nan)))
        is_tight = (is_differentiated(dual) & implicit) | dual.tight
        aim = jnp.where(is_tight, jnp.minimum(enough, _TIGHT_TOL * unit), enough)
        return KKT(aim, enough, jnp.abs(dual.diagonal()) * kept, unit, jnp.any(dual.upper == jnp.inf), tol is None)

    def product_rounding(self, squares: Array) -> Array:
        """The rounding error to expect in ``Kv``, given ``Σvᵢ²Kᵢᵢ``."""
        return _ROUNDINGS * jnp.finfo(squares.dtype).eps * jnp.sqrt(jnp.max(self.diagonal)) * jnp.sqrt(squares)

    def gradient_rounding(self, alpha: Array) -> Array:
        of_linear_term = _ROUNDINGS * jnp.finfo(alpha.dtype).eps * self.unit
        return self.product_rounding(inner(alpha * alpha, self.diagonal)) + of_linear_term

    def allowed(self, alpha: Array, stalled: Any = False) -> Array:
        """The violation that counts as solved."""
        rounding = self.gradient_rounding(alpha) * jnp.where(stalled, _STALLED_MARGIN, 1)
        rounding = jnp.minimum(rounding, _MAX_ROUNDING * self.unit)
        rounding = rounding if self.is_default else jnp.minimum(rounding, self.enough)
        return jnp.maximum(jnp.where(stalled, self.enough, self.tol), rounding)

    def may_have_converged(self, problem: DualForm, iterate: Iterate) -> Array:
        return self.check_convergence(problem, iterate, jnp.bool_(False)).status != RUNNING

    def check_convergence(self, problem: DualForm, iterate: Iterate, stalled: Array) -> Termination:
        point = iterate.point
        solved = iterate.optimality <= self.allowed(problem.alpha(point), stalled)
        # The squared distance between the two classes' convex hulls is 4xᵀQx/(Σx)².
        total = jnp.sum(point.x)
        least = jnp.where(stalled, _TOUCHING_IF_STALLED, _TOUCHING) * problem.eps * jnp.max(self.diagonal)
        hulls_touch = self.hard & (total > 0) & (4 * problem.squared_norm(point) <= least * total**2)
        return Termination(status_if(hulls_touch, Status.UNBOUNDED, status_if(solved, Status.CONVERGED)))

    def checks_once(self, problem: DualForm) -> bool:
        return True

    @property
    def uses_whole_budget(self) -> Any:
        return self.tol == 0
