"""Least squares, with or without a robust loss."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Condition, Linearisation, Point
from .._data.arrays import divide, finite_part, inner, largest, norm, or_one
from .._jax.backend import dot, fits_in_memory
from .._jax.module import frozen
from .._jax.sharding import devices
from .._jax.tracing import attempt
from .._linalg.factor import DIRECT_SIZE
from .._linalg.operators import COLUMNS_AT_ONCE, Dense, LinearMap, columns, transposed
from .._linalg.spectrum import EPS_MARGIN, Spectrum
from .._linalg.triangular import triangle
from .composite import Minimization, ProxFixedPoint
from .hessian_noise import HessianNoise

_MIN_CURVATURE = 0.1  # as a fraction of loss′(r)/r, the curvature of a robust loss's quadratic majoriser


class Weights(NamedTuple):
    """The first and second derivatives of the loss in each residual."""

    slopes: Array
    curvatures: Any


class LeastSquares(Minimization):
    """The function's output is a vector of residuals, and the value is the sum of their losses."""

    loss: Any = None  # from the residuals to their losses. None means half their squares

    @property
    def _parameters(self) -> Any:
        return self.function, self.loss

    @staticmethod
    def _value(parameters: Any, x: Array) -> Array:
        function, loss = parameters
        residual, _ = function(x)
        return _total(loss, residual)

    def total(self, residual: Array) -> Array:
        return _total(self.loss, residual)

    def diverges(self, point: Point) -> Array:
        return jnp.bool_(False)

    def condition(self, point: Point) -> tuple[Condition, Array]:
        rows, size = self.jacobian_shape(point.x)
        is_dense = size <= min(DIRECT_SIZE, rows) and fits_in_memory(rows * size, point.x.dtype)
        is_box = self.term is None or self.bounds(point.x) is not None
        is_factored = is_dense and is_box and self.has_all_modes
        return (_Orthogonalised if is_factored else ProxFixedPoint)(self), point.x

    def jacobian_shape(self, x: Array) -> tuple[int, int]:
        residual, _ = self.function.shapes
        return residual.size, x.size

    def weights(self, residual: Array) -> Weights:
        if self.loss is None:
            return Weights(residual, 1)
        slopes = jax.grad(lambda residual: jnp.sum(self.loss(residual)))
        return Weights(*jax.jvp(slopes, (residual,), (jnp.ones_like(residual),)))

    def reweighted(self, residual: Array) -> tuple[Array, Array]:
        """The ``b`` and ``w`` of a convex model ``½‖b + w·Js‖²`` with the value's gradient at ``s = 0``."""
        if self.loss is None:
            return residual, jnp.ones_like(residual)
        slopes, curvatures = self.weights(residual)
        squares = jnp.maximum(curvatures, _MIN_CURVATURE * abs(divide(slopes, residual)))
        w = jnp.where(squares > 0, jnp.sqrt(or_one(squares)), 0)
        return divide(slopes, w), w

    def linearised_residual(self, x: Array) -> tuple[Array, LinearMap, LinearMap]:
        """The residual, and products with its Jacobian and with the transpose. They need `has_all_modes`."""
        residual, pullback = jax.vjp(self.output, x)

        def transposed_product(u: Array) -> Array:
            (product,) = pullback(u)
            return product

        return residual, transposed(transposed_product, residual), transposed_product

    def residual_and_jacobian(self, x: Array) -> tuple[Array, Array]:
        """The Jacobian is formed by columns if the residual's modes of differentiation allow, and otherwise by rows."""

        def at_once(x: Array) -> tuple[Array, Array]:
            products = jax.vmap(lambda v: jax.jvp(self.output, (x,), (v,)), out_axes=(None, 1))
            return products(jnp.eye(x.size, dtype=x.dtype))  # a loop in the residual then runs only once

        def in_blocks(x: Array) -> tuple[Array, Array]:
            return self.output(x), columns(lambda v: jax.jvp(self.output, (x,), (v,))[1], x)

        is_narrow = x.size <= COLUMNS_AT_ONCE and not self.function.may_deadlock
        traced = (is_narrow and attempt(at_once, x)) or attempt(in_blocks, x)
        if traced is not None:
            return traced(x)
        if self.has_all_modes:
            residual, product, _ = self.linearised_residual(x)
            return residual, columns(product, x)
        residual, pullback = jax.vjp(self.output, x)
        return residual, columns(lambda u: pullback(u)[0], residual).T


def _total(loss: Any, residual: Array) -> Array:
    return inner(residual, residual) / 2 if loss is None else jnp.sum(loss(residual))


class _Orthogonalised(ProxFixedPoint):
    """The same condition in variables ``u``, with ``x = Pu``, in which the Jacobian's columns are about orthonormal.

    The Hessian is ``JᵀCJ + S``, where ``C`` and ``S`` hold the curvatures of the loss and of the residual. Forming
    ``JP`` before anything is multiplied by its transpose keeps the condition number of ``J`` from being squared.
    """

    problem: LeastSquares

    def linearise(self, x: Array, tol: Any, max_steps: Any) -> Linearisation:
        problem = self.problem
        envelope = super().linearise(x, tol, max_steps).envelope
        point = problem.evaluate(x)
        residual, jacobian = problem.residual_and_jacobian(x)
        slopes, curvatures = problem.weights(residual)
        step, _ = problem.inverse_curvature(point)

        def through_jacobian(problem: LeastSquares, slopes: Array, x: Array) -> Array:
            """``Jᵀ·slopes``, with the slopes fixed. Its derivative in ``x`` is ``S``."""
            return transposed(problem.output, x)(slopes)

        S = columns(transposed(functools.partial(through_jacobian, problem, slopes), x), x)
        free = problem.face(point, step, lambda v: v).tangent(jnp.ones_like(x))
        P, condition = _basis(*frozen((problem, jacobian, S, free)))
        Q = dot(jacobian, P)
        hessian = dot(Q.T * curvatures, Q) + dot(P.T, dot(S, P))
        # On the free variables the step only scales their equations, and must not push them past a bound.
        face = problem.face(point, step, functools.partial(dot, (hessian + hessian.T) / 2))
        noise = HessianNoise(problem.smooth, problem.term, point, face, problem.eps, Dense(P), condition**2)

        def fixed_point_map(moved: _Orthogonalised, x: Array) -> Array:
            new_slopes, _ = moved.problem.weights(moved.problem.output(x))
            gradient = dot(new_slopes, Q) + dot(through_jacobian(moved.problem, slopes, x), P)
            # This has the value of the gradient in x, and the tangent of the gradient in u.
            gradient = point.gradient + (gradient - lax.stop_gradient(gradient))
            return moved.problem.prox(x - step * gradient, step)

        def solve(b: Array) -> Array:
            return dot(P, face.solve(b, direct=True, error=noise.relative_error))

        return Linearisation(fixed_point_map, solve, envelope)


def _basis(problem: LeastSquares, jacobian: Array, second_order: Array, free: Array) -> tuple[Array, Array]:
    """The preconditioner ``P``, and the condition number of the equilibrated ``J``.

    ``P`` is the identity on the variables at active bounds, and on all if ``J`` is singular.
    """
    rows, size = jacobian.shape
    scale = or_one(norm(jacobian, axis=0))
    identity = jnp.eye(size, dtype=scale.dtype)
    fixed = jnp.diag(1 - free)
    factor = triangle(finite_part(jacobian) * (free / scale), devices((problem, jacobian)))
    # A ridge the size of S keeps P from amplifying the rounding errors in S.
    ridge = jnp.sqrt(largest(finite_part(second_order * (free / scale) * (free / scale)[:, None])))
    _, singular, right, _ = Spectrum.of(factor + fixed, problem.eps)
    inverse_root = dot(right / jnp.hypot(singular, ridge), right.T) / scale[:, None]
    is_regular = jnp.min(singular) > 2 * (EPS_MARGIN + rows**0.5) * problem.eps * jnp.max(singular)
    P = jnp.where(is_regular, inverse_root * free * free[:, None] + fixed, identity)
    return P, jnp.max(singular) / jnp.min(singular)
