"""The problem ``min fun(x) + term(x)``."""

import functools
import math
from abc import abstractmethod
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Condition, Linearisation, Point
from .._core.result import Status, status_if
from .._data.arrays import finite_part, inner, largest, norm, or_one, sign_pattern
from .._jax.compilation import compiled
from .._jax.module import PyTree, frozen, static, updated
from .._jax.tracing import Traced, operand_sizes
from .._linalg.factor import DIRECT_SIZE
from .._linalg.operators import LinearMap, transposed
from .face import Face
from .hessian_noise import HessianNoise
from .modes import Modes, with_all_modes
from .pytree_problem import PytreeProblem, aux_of

_LEVELLING = 4  # a rate of descent this many times below its mean has levelled off


class Composite(PytreeProblem):
    """A smooth function plus a term. A subclass supplies the function."""

    @abstractmethod
    def smooth(self, x: Array) -> Array: ...

    @property
    def rescales_optimality(self) -> bool:
        return self.term is not None

    @property
    def is_entrywise(self) -> bool:
        """Whether every term is a sum over real entries, as `Box` and `L1` are."""
        return self.term is None or self.term._has_entrywise_prox

    def has_entrywise_penalty(self, x: Array) -> bool:
        """Whether the term is entrywise, and is more than bounds."""
        return self.term is not None and self.bounds(x) is None and self.is_entrywise

    @property
    def data_size(self) -> int:
        """The size of the largest array that the function is known to read, as a guide to its cost."""
        return 0

    @property
    def has_all_modes(self) -> bool:
        """Whether the function has its own derivatives of every order, in reverse mode."""
        return True

    @property
    def hessian_eps(self) -> float:
        """The relative error of a Hessian product."""
        return self.eps

    def envelope_of_term(self, x: Array, gradient: Array, step: Array) -> Any:
        """``∇fun·z + term(z)`` at ``z = prox(x − s∇fun, s)``: the term's part in the derivative of the optimal value.

        ``z`` equals ``x``, but moves with the term's parameters, as a variable on a bound does.
        """
        if self.term is None:
            return 0
        z = self.prox(x - step * gradient, step)
        return inner(gradient, z) + self.penalty(z)

    def penalty(self, x: Array) -> Any:
        return 0 if self.term is None else self.term._penalty(x)

    def prox(self, x: Array, step: Any) -> Array:
        return x if self.term is None else self.term.prox(x, step)

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(self.smooth)(x)
        return value if self.term is None else value + self.penalty(x), gradient

    def gradient_mapping(self, point: Point) -> Array:
        """``(x − prox(x − s∇fun(x), s)) / s``, with ``s = scales.step``."""
        if self.term is None:
            return point.gradient
        return self.term._gradient_mapping(point.x, point.gradient, self.scales.step)

    def optimality(self, point: Point) -> Array:
        return point.grad_norm if self.term is None else largest(self.gradient_mapping(point))

    def condition(self, point: Point) -> tuple[Condition, Array]:
        return ProxFixedPoint(self), point.x

    def hessian_product(self, x: Array) -> LinearMap:
        # Reverse over reverse, because forward mode cannot pass through a custom_vjp such as an ODE solve.
        return transposed(jax.grad(self.smooth), x)

    def finite_hessian_product(self, point: Point) -> LinearMap:
        """`hessian_product` with zero in place of NaN and inf, for steps and convergence tests."""
        product = self.hessian_product(point.x)
        return lambda v: finite_part(product(v))

    def with_penalty_curvature(self, root_diagonal: Array, x: Array) -> Array:
        """Add the curvature of an entrywise penalty, such as a ridge, to the square root of the Hessian's diagonal."""
        if not self.has_entrywise_penalty(x):
            return root_diagonal
        _, curvature = jax.jvp(jax.grad(self.penalty), (x,), (jnp.ones_like(x),))
        return jnp.hypot(root_diagonal, jnp.sqrt(curvature))

    def shared_scale(self, scale: Array, x: Array, gradient: Array) -> Array:
        """Make the scale the same for variables that the term ties together, and 1 where it is zero."""
        return or_one(scale if self.term is None else self.term._common_scale(scale, x, gradient))

    def inverse_curvature(self, point: Point) -> tuple[Array, int]:
        """One over the root-mean-square curvature, capped so that a gradient step is no longer than ``‖x‖∞``."""
        if self.term is None:  # the gradient mapping is then the gradient, for any step
            return jnp.ones_like(point.value), 0
        problem, point = frozen((self, point))
        curvature = norm(problem.finite_hessian_product(point)(sign_pattern(point.x))) / point.x.size**0.5
        curvature = jnp.maximum(curvature, largest(finite_part(point.gradient)) / or_one(point.x_norm))
        return lax.stop_gradient(1 / jnp.where(curvature > jnp.finfo(curvature.dtype).tiny, curvature, 1)), 1

    def face(self, point: Point, step: Array, hessian: LinearMap) -> Face:
        """The optimality condition, linearised at the point."""
        if self.term is None:
            return Face(hessian, None, 1, self.hessian_eps)
        _, prox_jacobian = jax.linearize(lambda z: self.prox(z, step), point.x - step * point.gradient)
        return Face(hessian, prox_jacobian, step, self.hessian_eps, self.is_entrywise)

    @property
    def divergence_radius(self) -> Array:
        """``max(‖x0‖∞, 1)/eps²``. Iterates that still descend beyond this norm are taken to diverge."""
        return jnp.maximum(self.scales.x_norm, 1) / self.eps**2

    def diverges(self, point: Point) -> Array:
        near_overflow = jnp.finfo(point.value.dtype).max ** 0.5 * jnp.maximum(abs(self.scales.value), 1)
        return (point.x_norm > self.divergence_radius) | (point.value < -near_overflow)

    def final_status(self, point: Point, status: Array) -> Array:
        return status_if((status == Status.UNBOUNDED) & self.has_levelled_off(point), Status.STALLED, status)

    def has_levelled_off(self, point: Point) -> Array:
        """Whether some variables have diverged, and the value falls more slowly along them than a logarithm would.

        ``−c·log x`` has ``|∇fᵀx| = c``, which is its whole descent from 1 divided by ``log x``.
        A value that is not yet negative counts as level, since a nonnegative loss can have any slope far out.
        """
        is_level = abs(inner(point.gradient, self._diverged_part(point))) < self._least_rate(point)
        return (is_level | (point.value >= 0)) & (point.x_norm > self.divergence_radius)

    def is_level_beyond(self, point: Point) -> Array:
        """Whether multiplying the diverged variables by ``e`` fails to lower the value by `_least_rate`.

        A straight move can leave a curved valley and rise. So the test is skipped once the value itself has diverged.
        """
        x = self.feasible(point.x + (math.e - 1) * self._diverged_part(point))
        falls = point.value - (self.smooth(x) + self.penalty(x)) >= self._least_rate(point)
        has_diverged = point.value < -jnp.maximum(abs(self.scales.value), 1) / self.eps**2
        return ~falls & ~has_diverged

    def _diverged_part(self, point: Point) -> Array:
        return jnp.where(abs(point.x) > self.eps * self.divergence_radius, point.x, 0)

    def _least_rate(self, point: Point) -> Array:
        """The least fall in value for each unit of ``log x`` that counts as divergence."""
        return (self.scales.value - point.value) / math.log(self.eps**-2) / _LEVELLING


class Minimization(Composite):
    """A user's function of a pytree."""

    function: Traced  # maps the vector to (output, aux)
    modes: Modes = static(default=Modes.REVERSE_TWICE)
    start: Array | None = None  # x0, kept only if some modes of differentiation are missing

    def with_its_modes(self, start: Array) -> Self:
        modes = Modes.of(self._value, self._parameters, jax.ShapeDtypeStruct(start.shape, start.dtype))
        return self if modes is Modes.REVERSE_TWICE else updated(self, modes=modes, start=start)

    @property
    def takes_vmap(self) -> bool:
        return self.function.takes_vmap

    @property
    def _parameters(self) -> Any:
        return self.function

    @staticmethod
    def _value(parameters: Any, x: Array) -> Array:
        value, _ = parameters(x)
        return value

    @property
    def has_all_modes(self) -> bool:
        return self.modes is Modes.REVERSE_TWICE

    @property
    def hessian_eps(self) -> float:
        return self.modes.eps(self.eps)

    @property
    def data_size(self) -> int:
        return max(operand_sizes(self.function.jaxpr), default=0)

    def output(self, x: Array) -> Array:
        output, _ = self.function(x)
        return output

    def smooth(self, x: Array) -> Array:
        if self.has_all_modes:
            return self._value(self._parameters, x)
        return compiled(with_all_modes, self._value, self._parameters, x, self.start)  # so its rules are traced once

    def aux(self, x: Array) -> PyTree:
        return aux_of(self.function, x)


class ProxFixedPoint(Condition):
    """``x = prox(x − s∇fun(x), s)``."""

    problem: Composite

    def aux(self, x: Array) -> PyTree:
        return self.problem.aux(x)

    def linearise(self, x: Array, tol: Any, max_steps: Any) -> Linearisation:
        point = self.problem.evaluate(x)
        step, _ = self.problem.inverse_curvature(point)

        def fixed_point_map(moved: ProxFixedPoint, x: Array) -> Array:
            return moved.problem.prox(x - step * jax.grad(moved.problem.smooth)(x), step)

        def envelope(moved: ProxFixedPoint, x: Array) -> Array:
            return moved.problem.smooth(x) + moved.problem.envelope_of_term(x, point.gradient, step)

        face = self.problem.face(point, step, self.problem.hessian_product(x))
        noise = HessianNoise(self.problem.smooth, self.problem.term, point, face, self.problem.eps)
        error = noise.relative_error if self.is_certified else None  # Otherwise the user's tol sets the accuracy.
        solve = functools.partial(face.solve, direct=x.size <= DIRECT_SIZE, tol=tol, max_steps=max_steps, error=error)
        return Linearisation(fixed_point_map, solve, envelope)
