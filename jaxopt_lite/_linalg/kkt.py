"""The Newton system of an interior-point method, by a Cholesky factor of its condensed form."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import or_one
from .._jax.backend import dot
from .small import gram
from .triangular import Cholesky

_RIDGE = 4  # this multiple of eps times each diagonal entry is added to it
_PROXIMAL_POWER = 0.75  # so is eps to this power times the typical curvature, for directions that have none


class CondensedKKT(NamedTuple):
    """The equations for the steps of the variables ``x``, the row values ``s`` and the multipliers ``y``::

        (H + Σx)·dx + Jᵀ·dy = bx        Σs·ds − dy = bs        J·dx − ds = −h

    The barrier Hessian ``Σ`` is diagonal, and infinite for a variable or a row that is fixed. Eliminating ``ds`` and
    dividing by ``Σs + curvature`` gives each row an equation with finite coefficients::

        α·(J·dx + h) = β·(dy + bs)        α = Σs/(Σs + curvature)        β = 1/(Σs + curvature)

    A fixed row has ``(α, β) = (1, 0)``, and a row with no bound has ``α = 0``. Eliminating ``dy`` leaves the condensed
    matrix ``H + Σx + Jᵀ·diag(α/β)·J``. Its factor uses a regularised ``β > 0``, so dependent rows do no harm, and
    iterative refinement removes the error of that.
    """

    hessian: Array
    jacobian: Array
    sigma: Array  # Σx, then Σs
    alpha: Array
    beta: Array
    regularised_beta: Array
    factor: Cholesky  # NaN unless the inertia is right: positive definite on the null space of the fixed rows

    @staticmethod
    def of(hessian: Array, jacobian: Array, sigma: Array, curvature: Array, regularisation: Any = 1) -> "CondensedKKT":
        """Regularise ``β`` by ``√eps·α·‖Jᵢ‖∞²/curvature``, which balances the resulting error against rounding.

        ``curvature`` is a typical entry of ``H``, and ``regularisation`` multiplies all the regularising terms.
        """
        eps = jnp.finfo(hessian.dtype).eps
        sigma_x, sigma_s = jnp.split(sigma, [len(hessian)])
        beta = 1 / (sigma_s + curvature)
        alpha = jnp.where(sigma_s < jnp.inf, sigma_s * beta, 1)
        squared_norms = or_one(jnp.max(jacobian * jacobian, axis=1))
        regularised_beta = beta + regularisation * eps**0.5 * alpha * squared_norms / curvature

        matrix = hessian + gram(jacobian, alpha / regularised_beta)
        ridge = regularisation * (_RIDGE * eps * abs(jnp.diagonal(matrix)) + eps**_PROXIMAL_POWER * curvature)
        is_free = sigma_x < jnp.inf
        matrix = jnp.where(is_free & is_free[:, None], matrix, 0) + jnp.diag(jnp.where(is_free, sigma_x + ridge, 1))
        return CondensedKKT(hessian, jacobian, sigma, alpha, beta, regularised_beta, Cholesky.of(matrix))

    def solve(self, b: Array, h: Array, passes: Any) -> tuple[Array, Array]:
        """Return ``(dx, ds)`` as one vector, and ``dy``. Every pass after the first is iterative refinement."""
        bx, bs = jnp.split(b, [len(self.hessian)])
        sigma_x, sigma_s = jnp.split(self.sigma, [len(self.hessian)])

        def refine(_: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dx, dy, linearised_rows = state  # the last is J·dx + h
            dy += (self.alpha * linearised_rows - self.beta * (dy + bs)) / self.regularised_beta
            residual = bx - dot(self.hessian, dx) - sigma_x * dx - dot(dy, self.jacobian)
            correction = self.factor.solve(jnp.where(sigma_x < jnp.inf, residual, 0))
            row_change = dot(self.jacobian, correction)
            dy += self.alpha / self.regularised_beta * row_change
            return dx + correction, dy, linearised_rows + row_change

        dx, dy, linearised_rows = lax.fori_loop(0, passes, refine, (jnp.zeros_like(bx), jnp.zeros_like(bs), h))
        ds = jnp.where(self.alpha > 0.5, (bs + dy) / sigma_s, linearised_rows)  # from the equation that does not cancel
        return jnp.concatenate([dx, ds]), dy
