"""The optimality condition, linearised.

A solution is a fixed point of ``x ↦ prox(x − s∇fun(x), s)``. With ``H`` the Hessian and ``P`` the Jacobian of
the prox, Newton steps and derivatives both solve systems in ``A = I − P + sPH``. ``P`` is symmetric (for a
polyhedral term it projects onto the active face), so ``A`` reduces to the symmetric ``M = P(I − P + sHP)``:

    A⁻¹ = (I − P) + P M⁺ P (I + (I − sH)(I − P))
"""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, inner, largest, norm, signs
from .._linalg.krylov import conjugate_gradients
from .._linalg.operators import LinearMap, columns
from .._linalg.spectrum import FLAT, Spectrum
from .problem import Point, Problem

_MOST_DOUBT = 0.05  # the estimated relative error beyond which a solve gives NaN
_SADDLE_STEPS = 30


class NewtonStep(NamedTuple):
    move: Array  # to the minimiser of the local model, leaving out directions that have no curvature
    unrest: Array  # how far each variable has to go: in that move, or on its own if that is further
    decrease: Any  # that the move promises
    beyond: Array  # at least this much more lies along the directions left out
    weakest: Array  # the direction of least curvature found
    flat: Array  # whether it has none
    evaluations: Any


class Face:
    def __init__(self, problem: Problem, point: Point, step: Array, hessian: LinearMap) -> None:
        self.problem, self.point, self.step, self.hessian = problem, point, step, hessian
        self.free = problem.term is None
        self.project: LinearMap = jax.linearize(lambda z: problem.prox(z, step), point.x - step * point.gradient)[1]

    def operator(self, v: Array) -> Array:
        """``A v``."""
        return self.hessian(v) if self.free else self._normal(v) + self.project(self.step * self.hessian(v))

    def reduced(self, w: Array) -> Array:
        """``M w``."""
        if self.free:
            return self.hessian(w)
        tangent = self.project(w)
        return self.project(w - tangent + self.step * self.hessian(tangent))

    def _filled(self, w: Array) -> Array:
        """``M w`` with unit curvature off the face, so that only directions along it can be flat."""
        return self.reduced(w) if self.free else self.reduced(w) + self._normal(self._normal(w))

    def _normal(self, v: Array) -> Array:
        return v - self.project(v)

    def _split(self, b: Array) -> tuple[Any, Array]:
        """The ``n`` and ``c`` for which ``A⁻¹ b = n + P M⁺ P c``."""
        if self.free:
            return 0, b
        normal = self._normal(b)
        return normal, b + normal - self.step * self.hessian(normal)

    def _through(self, b: Array, solve: LinearMap) -> Array:
        """``A⁻¹ b``, given a function that applies ``M⁺ P``."""
        normal, inside = self._split(b)
        return normal + self.project(solve(inside))

    def _through_transposed(self, c: Array, solve: LinearMap) -> Array:
        if self.free:
            return solve(c)
        tangent = self.project(solve(c))
        return tangent + self._normal(c + tangent - self.step * self.hessian(tangent))

    def solve(self, b: Array, *, direct: bool, tol: Any = None, max_steps: Any = None) -> Array:
        """``A⁻¹ b``, differentiable and transposable. NaN unless the residual confirms it."""
        eps = self.problem.eps

        def checked(c: Array) -> Array:
            rhs = self.project(c)
            noise = 0 if self.free else 16 * eps * largest(finite_part(c))  # what projecting c may leave behind
            if direct:
                spectrum = Spectrum.of(columns(self.reduced, c), eps)
                (w, doubt), rtol = spectrum.solve(rhs), 0
                scale, steepest = spectrum.scale, largest(spectrum.values)
            else:
                rtol = eps ** (2 / 3) if tol is None else tol
                budget = min(10 * c.size, 100_000) if max_steps is None else max_steps
                krylov = conjugate_gradients(
                    self.reduced, rhs, jnp.maximum(rtol, divide(noise, norm(rhs))), budget, eps
                )
                w, scale, steepest = krylov.x, jnp.ones_like(c), krylov.steepest
                doubt = divide(eps * steepest * norm(w), norm(rhs))
            # The residual must be what rounding alone would leave, and rounding must not have swamped the answer.
            allowed = (2 * rtol * norm(rhs / scale) + 32 * eps * steepest * norm(w * scale)) * scale + noise
            confirmed = jnp.all(abs(self.reduced(w) - rhs) <= allowed) & (doubt <= _MOST_DOUBT)
            return jnp.where(confirmed, w, jnp.nan)

        def sparing(through: Any) -> Any:
            # Zero maps to zero even if the matrix is not finite, so that an unused output costs no NaN.
            return lambda _, v: jnp.where(largest(v) == 0, 0, through(v, checked))

        return lax.custom_linear_solve(self.operator, b, sparing(self._through), sparing(self._through_transposed))

    def is_strict_minimum(self) -> Array:
        """Whether the curvature is positive in every direction along the face."""
        spectrum = Spectrum.of(lax.stop_gradient(columns(self._filled, self.point.x)), self.problem.eps)
        return spectrum.values[0] > spectrum.floor

    def newton_step(self, *, direct: bool, max_steps: Array) -> NewtonStep:
        """How far the solution still is. Negative curvature counts by its size."""
        point, term = self.point, self.problem.term
        mapping = point.gradient if term is None else term._gradient_mapping(point.x, point.gradient, self.step)
        normal, inside = self._split(-self.step * mapping)
        rhs = self.project(inside)
        step = self._by_spectrum(rhs) if direct else self._by_krylov(rhs, max_steps)
        move, weakest = normal + self.project(step.move), self.project(step.weakest)
        return step._replace(
            move=move,
            unrest=jnp.maximum(abs(move), step.unrest),
            decrease=abs(inner(mapping, move)) / 2,
            beyond=step.beyond / self.step,
            weakest=jnp.where(largest(weakest) > 1e-3 * largest(step.weakest), weakest, 0),
        )

    # Both of these solve M w = rhs, and leave the decrease to `newton_step`.

    def _by_spectrum(self, rhs: Array) -> NewtonStep:
        spectrum = Spectrum.of(columns(self._filled, rhs), self.problem.eps)
        along, sizes = spectrum.coordinates(rhs), abs(spectrum.values)
        flat = sizes <= spectrum.floor
        return NewtonStep(
            move=spectrum.combine(divide(along, jnp.where(flat, 0, sizes))),
            unrest=abs(rhs) / spectrum.scale**2,
            decrease=None,
            beyond=jnp.sum(jnp.where(flat & (along != 0), along * (FLAT * along / spectrum.floor), 0)) / 2,
            weakest=spectrum.vectors[:, 0] / spectrum.scale,
            flat=flat[0],
            evaluations=rhs.size,
        )

    def _by_krylov(self, rhs: Array, max_steps: Array) -> NewtonStep:
        eps = self.problem.eps
        # A symmetry can hide negative curvature from the gradient, so look for it from an arbitrary vector too.
        starts = jnp.stack([rhs, self.project(signs(rhs))]), jnp.stack([max_steps, _SADDLE_STEPS])
        both = lax.map(lambda start: conjugate_gradients(self._filled, start[0], eps ** (1 / 3), start[1], eps), starts)
        krylov, search = (jax.tree.map(operator.itemgetter(i), both) for i in (0, 1))
        along = divide(inner(krylov.residual, krylov.direction), norm(krylov.direction))
        curvature = jnp.maximum(abs(krylov.curvature), FLAT * eps * krylov.steepest)
        return NewtonStep(
            move=krylov.x,
            unrest=jnp.zeros_like(rhs),
            decrease=None,
            beyond=jnp.where(krylov.flat, along * (along / curvature), 0) / 2,
            weakest=jnp.where(search.flat, search.direction, jnp.where(krylov.flat, krylov.direction, search.x)),
            flat=krylov.flat | search.flat,
            evaluations=krylov.steps + search.steps,
        )
