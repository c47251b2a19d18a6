"""Measure how much rounding changes the solution of a linear system in the Hessian at a minimum.

The usual estimate, ``eps`` times the condition number, takes each entry of the Hessian to be right to ``eps``.
But an entry may be a sum that cancels, and the minimum itself is known only as well as its gradient.
So the Hessian is sampled at other points that are stationary to working precision.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._data.arrays import divide, norm, uniform_pattern
from .._jax.control import when
from .._linalg.factor import Factor
from .._linalg.operators import Matrix, Operator
from .face import Face

_SAMPLES = 4


class HessianNoise(NamedTuple):
    function: Callable[[Array], Array]
    gradient_mapping: Callable[[Point], Array]
    point: Point
    face: Face
    eps: float
    basis: Matrix = Operator.symmetric(lambda u: u)  # maps the face's variables to the function's
    condition: Any = 1  # the part of the Hessian's condition number that this basis removes

    def relative_error(self, solver: Factor, b: Array, w: Array) -> Array:
        """The error of the solution ``w`` of ``Mw = b``. It is sampled only if half of the digits may be lost."""
        usual_estimate = jnp.maximum(solver.error(solver.solve(b), b), self.eps * self.condition)
        is_needed = (usual_estimate > self.eps**0.5) & ~solver.is_singular
        return when(is_needed, lambda _: self._sampled(solver, w), jnp.zeros((), w.dtype))

    def _sampled(self, solver: Factor, w: Array) -> Array:
        face, basis, point = self.face, self.basis, self.point
        direction = face.tangent(w)
        product = face.hessian(direction)
        residual = basis.T.times(self.gradient_mapping(point))

        def solve(v: Array) -> Array:
            return face.tangent(solver.solve(face.tangent(face.step * v)).x)

        def sample(x: Array, seed: Array) -> tuple[Array, Array]:
            """Take the product at a neighbouring float. A simplified Newton step from there gives the next point."""
            pattern = uniform_pattern(x, seed)
            is_free = face.tangent(pattern) != 0
            x += self.eps * x * pattern * is_free
            gradient, pullback = jax.vjp(jax.grad(self.function), x)
            (new_product,) = pullback(basis.times(direction))
            gradient_change = basis.T.times(gradient - point.gradient)
            # After a loose solve, the derivative is that of the point reached, so its residual is kept.
            is_stationary = self.eps**0.25 * norm(residual / solver.scale) <= norm(gradient_change / solver.scale)
            errors = jnp.stack([gradient_change + is_stationary * residual, basis.T.times(new_product) - product])
            step, error = jax.vmap(solve)(errors)
            return x - basis.times(step), error

        _, errors = lax.scan(sample, point.x, jnp.arange(_SAMPLES))
        return divide(norm((errors * solver.scale).ravel()), _SAMPLES**0.5 * norm(w * solver.scale))
