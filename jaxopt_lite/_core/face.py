"""The optimality condition, linearised.

A solution is a fixed point of ``x ↦ prox(x − s∇fun(x), s)``. With ``H`` the Hessian and ``P`` the Jacobian of
the prox, Newton steps and derivatives both solve systems in ``A = I − P + sPH``. ``P`` is symmetric (for a
polyhedral term it projects onto the active face), so ``A`` reduces to the symmetric ``M = P(I − P + sHP)``:

    A⁻¹ = (I − P) + P M⁺ P (I + (I − sH)(I − P))
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .arrays import columns, divide, inner, largest, norm, signs
from .linear import FLAT, Spectrum, conjugate_gradients
from .problem import LinearMap, Point, Problem


class NewtonStep(NamedTuple):
    move: Array  # to the minimiser of the local model, leaving out directions that have no curvature
    decrease: Array  # still to be had, those directions included
    weakest: Array  # the direction of least curvature found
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

    def _normal(self, v: Array) -> Array:
        return v - self.project(v)

    def _through(self, b: Array, solve: LinearMap) -> Array:
        """``A⁻¹ b``, given a function that applies ``M⁺ P``."""
        if self.free:
            return solve(b)
        normal = self._normal(b)
        return normal + self.project(solve(b + normal - self.step * self.hessian(normal)))

    def _through_transposed(self, c: Array, solve: LinearMap) -> Array:
        if self.free:
            return solve(c)
        tangent = self.project(solve(c))
        return tangent + self._normal(c + tangent - self.step * self.hessian(tangent))

    def solve(self, b: Array, *, direct: bool, tol: Any = None, max_steps: Any = None) -> Array:
        """``A⁻¹ b``, differentiable and transposable. NaN unless the residual confirms it."""
        eps = self.problem.eps
        accept = eps**0.4 if tol is None else jnp.maximum(10 * tol, 100 * eps)

        def checked(c: Array) -> Array:
            rhs = self.project(c)
            noise = 0 if self.free else 16 * eps * largest(c)  # what projecting c may leave behind
            if direct:
                spectrum = Spectrum.of(columns(self.reduced, c), eps)
                w, scale, finished = spectrum.solve(rhs), spectrum.scale, jnp.bool_(True)
            else:
                rtol = jnp.maximum(eps ** (2 / 3) if tol is None else tol, divide(noise, norm(rhs)))
                budget = min(10 * c.size, 100_000) if max_steps is None else max_steps
                krylov = conjugate_gradients(self.reduced, rhs, rtol, budget, eps)
                w, scale, finished = krylov.x, jnp.ones_like(c), krylov.steps < budget
            allowed = accept * norm(rhs / scale) * scale + noise
            confirmed = finished & jnp.all(jnp.abs(self.reduced(w) - rhs) <= allowed)
            return jnp.where(confirmed, w, jnp.nan)

        def sparing(through: Any) -> Any:
            # Zero maps to zero even if the matrix is not finite, so that an unused output costs no NaN.
            return lambda _, v: jnp.where(largest(v) == 0, 0, through(v, checked))

        return lax.custom_linear_solve(self.operator, b, sparing(self._through), sparing(self._through_transposed))

    def is_strict_minimum(self) -> Array:
        """Whether the curvature is positive in every direction along the face."""

        def filled(v: Array) -> Array:
            return self.reduced(v) + self._normal(v)

        spectrum = Spectrum.of(lax.stop_gradient(columns(filled, self.point.x)), self.problem.eps)
        return spectrum.values[0] > spectrum.floor

    def newton_step(self, *, direct: bool, max_steps: Array) -> NewtonStep:
        """How far the solution still is. Negative curvature counts by its size."""
        problem, point, eps = self.problem, self.point, self.problem.eps
        term = problem.term
        mapping = point.gradient if term is None else term._gradient_mapping(point.x, point.gradient, self.step)
        found: dict[str, Any] = {}

        def by_spectrum(c: Array) -> Array:
            spectrum = Spectrum.of(columns(self.reduced, c), eps)
            along, sizes = spectrum.coordinates(self.project(c)), jnp.abs(spectrum.values)
            flat = sizes <= spectrum.floor
            found.update(
                flat=jnp.sum(jnp.where(flat & (along != 0), along * (along / spectrum.floor), 0)),
                weakest=spectrum.vectors[:, 0] / spectrum.scale,
                evaluations=c.size,
            )
            return spectrum.combine(divide(along, jnp.where(flat, 0, sizes)))

        def by_krylov(c: Array) -> Array:
            rhs = self.project(c)
            stationary = largest(rhs) == 0  # then look for negative curvature from an arbitrary vector
            start = jnp.where(stationary, self.project(signs(c)), rhs)
            krylov = conjugate_gradients(self.reduced, start, eps ** (1 / 3), max_steps, eps)
            along = divide(inner(krylov.residual, krylov.direction), norm(krylov.direction))
            curvature = jnp.maximum(jnp.abs(krylov.curvature), FLAT * eps * krylov.steepest)
            found.update(
                flat=jnp.where(krylov.flat & ~stationary, along * (along / curvature), 0),
                weakest=jnp.where(krylov.flat, krylov.direction, krylov.x),
                evaluations=krylov.steps,
            )
            return jnp.where(stationary, 0, krylov.x)

        move = -self._through(self.step * mapping, by_spectrum if direct else by_krylov)
        decrease = (jnp.abs(inner(mapping, move)) + found["flat"] / self.step) / 2
        return NewtonStep(move, decrease, self.project(found["weakest"]), found["evaluations"])
