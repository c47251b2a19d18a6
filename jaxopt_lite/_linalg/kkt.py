"""The Newton system of an interior-point method, by a Cholesky factor of its condensed form."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import or_one
from .._jax.backend import dot
from .small import gram
from .triangular import Cholesky

_RIDGE = 4  # on the diagonal, in roundings
_PROXIMAL_POWER = 0.75  # of eps: the curvature, relative to the typical one, that a flat direction is given


class CondensedKKT(NamedTuple):
    """For the steps of variables ``x``, of the values ``s`` of some rows, and of the multipliers ``y`` of those::

        (H + Σ)·dx + Jᵀ·dy = b        Σ·ds − dy = b        J·dx − ds = −h

    ``Σ`` is diagonal, and infinite for what is held in place. The factor is that of a regularised system, in which no
    row is quite rigid. So dependent rows do no harm, and refinement takes the regularisation out again.
    """

    hessian: Array
    jacobian: Array
    stiffness: Array  # Σ of x, then of s
    # A row's equation is rigid·(J·dx + h) = soft·(dy + b). A held row has (1, 0), and a free one has rigid = 0.
    rigid: Array
    soft: Array
    regularised_soft: Array
    factor: Cholesky  # It fails unless H + Σ is positive definite where the rigid rows let x move

    @staticmethod
    def of(
        hessian: Array, jacobian: Array, stiffness: Array, curvature: Array, regularisation: Any = 1
    ) -> "CondensedKKT":
        """``curvature`` is a typical one. It puts half of the digits on each side of the condensed matrix."""
        eps, (of_x, of_s) = jnp.finfo(hessian.dtype).eps, jnp.split(stiffness, [len(hessian)])
        soft = 1 / (of_s + curvature)
        rigid = jnp.where(of_s < jnp.inf, of_s * soft, 1)
        squares = or_one(jnp.max(jacobian * jacobian, axis=1))
        regularised_soft = soft + regularisation * eps**0.5 * rigid * squares / curvature

        matrix, is_free = hessian + gram(jacobian, rigid / regularised_soft), of_x < jnp.inf
        ridge = regularisation * (_RIDGE * eps * abs(jnp.diagonal(matrix)) + eps**_PROXIMAL_POWER * curvature)
        matrix = jnp.where(is_free & is_free[:, None], matrix, 0) + jnp.diag(jnp.where(is_free, of_x + ridge, 1))
        return CondensedKKT(hessian, jacobian, stiffness, rigid, soft, regularised_soft, Cholesky.of(matrix))

    def solve(self, b: Array, h: Array, passes: Any) -> tuple[Array, Array]:
        """``dx`` and ``ds`` joined, and ``dy``. Every pass after the first is a refinement."""
        (bx, bs), (of_x, of_s) = (jnp.split(each, [len(self.hessian)]) for each in (b, self.stiffness))

        def refine(_: Any, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dx, dy, violation = found  # violation is J·dx + h
            dy += (self.rigid * violation - self.soft * (dy + bs)) / self.regularised_soft
            residual = bx - dot(self.hessian, dx) - of_x * dx - dot(dy, self.jacobian)
            move = self.factor.solve(jnp.where(of_x < jnp.inf, residual, 0))
            change = dot(self.jacobian, move)
            return dx + move, dy + self.rigid / self.regularised_soft * change, violation + change

        dx, dy, violation = lax.fori_loop(0, passes, refine, (jnp.zeros_like(bx), jnp.zeros_like(bs), h))
        ds = jnp.where(self.rigid > 0.5, (bs + dy) / of_s, violation)  # whichever equation does not cancel
        return jnp.concatenate([dx, ds]), dy
