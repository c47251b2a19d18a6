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
from .._core.term import Term
from .._data.arrays import divide, finite_part, norm, uniform_pattern
from .._jax.control import when
from .._linalg.factor import Factor
from .._linalg.operators import Matrix, Operator
from .face import Face

_SAMPLES = 4


class HessianNoise(NamedTuple):
    function: Callable[[Array], Array]
    term: Term | None
    point: Point
    face: Face
    eps: float
    basis: Matrix = Operator.symmetric(lambda u: u)  # maps the face's variables to the function's
    condition: Any = 1  # the part of the Hessian's condition number that this basis removes

    def relative_error(self, solver: Factor, b: Array, w: Array) -> Array:
        """The error of the solution ``w`` of ``Mw = b``. It is sampled only if half of the digits may be lost."""
        usual_estimate = jnp.fmax(solver.error(solver.solve(b), b), self.eps * self.condition)
        is_needed = (usual_estimate > self.eps**0.5) & ~solver.is_singular
        return when(is_needed, lambda _: self._sampled(solver, w), jnp.zeros((), w.dtype))

    def _sampled(self, solver: Factor, w: Array) -> Array:
        face, basis, point = self.face, self.basis, self.point
        direction = face.tangent(w)
        product = face.hessian(direction)
        residual = point.gradient
        if self.term is not None:
            residual = self.term._gradient_mapping(point.x, point.gradient, face.step)
        residual = basis.T.times(residual)

        def solve(v: Array) -> Array:
            """A sample outside the function's domain counts as no change."""
            return face.tangent(solver.solve(face.tangent(face.step * finite_part(v))).x)

        def sample(x: Array, seed: Array) -> tuple[Array, Array]:
            """Move each free variable by up to one rounding, and sample there. A Newton step gives the next point."""
            pattern = uniform_pattern(x, seed)
            is_free = face.tangent(pattern) != 0
            x += self.eps * x * pattern * is_free
            gradient, pullback = jax.vjp(jax.grad(self.function), x)
            (new_product,) = pullback(basis.times(direction))
            gradient_change = basis.T.times(gradient - point.gradient)
            # Remove the residual only if it is comparable to rounding. After a loose solve, stay at the point reached.
            is_rounding = self.eps**0.25 * norm(residual / solver.scale) <= norm(gradient_change / solver.scale)
            step = solve(gradient_change + is_rounding * residual)
            return x - basis.times(step), solve(basis.T.times(new_product) - product)

        _, errors = lax.scan(sample, point.x, jnp.arange(_SAMPLES))
        return divide(norm((errors * solver.scale).ravel()), _SAMPLES**0.5 * norm(w * solver.scale))
