"""Krylov methods: conjugate gradients and MINRES for symmetric systems, and BiCGStab and Orthomin for any.

A symmetric system may be singular or indefinite.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide, inner, largest, norm, reductions
from .._jax.backend import dot
from .._jax.control import select, while_loop
from .operators import LinearMap, Operator
from .spectrum import EPS_MARGIN

_PRODUCTS_PER_VARIABLE = 3
_MAX_PRODUCTS = 1000
# BiCGStab's minimal-residual step is lengthened if its cosine is below this, as it is for a rotation. Its next
# coefficients would otherwise lose their digits (Sleijpen and van der Vorst, 1995).
_LEAST_COSINE = 0.7
_MAX_RATE = 0.9  # Orthomin goes on while each step lowers the residual to this fraction or less


def step_budget(variables: int) -> int:
    """The products that one step of a truncated Newton method may take."""
    return min(_PRODUCTS_PER_VARIABLE * variables, _MAX_PRODUCTS)


class Krylov(NamedTuple):
    """The state of conjugate gradients."""

    x: Array
    residual: Array
    rr: Array  # the residual's squared norm
    rz: Array  # the residual times the preconditioned residual
    direction: Array
    curvature: Array  # the Rayleigh quotient of the last direction tried
    max_curvature: Array  # the largest so far, which estimates the matrix's norm
    flat: Array  # whether it stopped on a direction without positive curvature
    steps: Array


def conjugate_gradients(
    matvec: LinearMap,
    b: Array,
    rtol: Any,
    max_steps: Any,
    eps: float,
    *,
    precondition: LinearMap | None = None,
    reverse_mode: bool = False,
) -> Krylov:
    """Solve until the residual is ``rtol·‖b‖``, or a direction has no positive curvature.

    With ``reverse_mode`` the steps can be differentiated in reverse, and ``max_steps`` must be a Python integer.
    """
    b_norm = largest(b)  # scaling b keeps the squares from overflowing
    b = divide(b, b_norm)

    def preconditioned(residual: Array) -> tuple[Array, Array, Array]:
        if precondition is None:
            rr = inner(residual, residual)
            return residual, rr, rr
        z = precondition(residual)
        rr, rz = reductions([residual * residual, residual * z], [])
        return z, rr, rz

    def going(state: Krylov) -> Array:
        return (state.rr > rtol**2 * bb) & ~state.flat & (state.steps < max_steps)

    def step(state: Krylov) -> Krylov:
        p = state.direction
        ap = matvec(p)
        pap, pp = reductions([p * ap, p * p], [])
        curvature = divide(pap, pp)
        max_curvature = jnp.maximum(state.max_curvature, curvature)
        flat = ~(curvature > EPS_MARGIN * eps * max_curvature)
        alpha = divide(state.rz, jnp.where(flat, 0, pap))
        residual = state.residual - alpha * ap
        z, rr, rz = preconditioned(residual)
        direction = select(flat, p, z + divide(rz, state.rz) * p)
        x = state.x + alpha * p
        return Krylov(x, residual, rr, rz, direction, curvature, max_curvature, flat, state.steps + 1)

    zero = jnp.zeros_like(b_norm)
    z, bb, rz = preconditioned(b)
    start = Krylov(jnp.zeros_like(b), b, bb, rz, z, zero, zero, jnp.bool_(False), jnp.int32(0))
    end = while_loop(going, step, start, max_steps if reverse_mode else None)
    return end._replace(x=end.x * b_norm, residual=end.residual * b_norm)


def least_squares(A: Operator, b: Array, damping: Any, rtol: Any, max_steps: Any, eps: float) -> tuple[Array, Array]:
    """The minimiser of ``‖Ax − b‖² + damping·‖x‖²``, and the steps that conjugate gradients took."""

    def normal(v: Array) -> Array:
        return A.transposed_times(A.times(v)) + damping * v

    krylov = conjugate_gradients(normal, A.transposed_times(b), rtol, max_steps, eps)
    return krylov.x, krylov.steps


class Minres(NamedTuple):
    """The state of MINRES. Each pair holds the entry before the latest, and then the latest."""

    x: Array
    basis: tuple[Array, Array]  # Lanczos vectors
    directions: tuple[Array, Array]
    cosines: tuple[Array, Array]  # of the Givens rotations
    sines: tuple[Array, Array]
    beta: Array  # the subdiagonal entry of the tridiagonal matrix
    residual: Array  # its signed norm, relative to that of b
    is_stationary: Array  # whether the residual lies in the null space, or has unexpected negative curvature
    steps: Array


def minres(matvec: LinearMap, b: Array, rtol: Any, max_steps: Any, flat: Any, expects_definite: bool = False) -> Minres:
    """Minimise the residual of a symmetric system until it is ``rtol·‖b‖`` (Paige and Saunders, 1975).

    The matrix must have a norm of about 1. A residual with ``‖Ar‖ <= flat·‖r‖`` counts as in its null space.
    If it ``expects_definite``, it stops at a direction without positive curvature too (Liu and Roosta, 2022).
    """
    b_norm = norm(b)

    def going(state: Minres) -> Array:
        return (abs(state.residual) > rtol) & ~state.is_stationary & (state.steps < max_steps)

    def step(state: Minres) -> Minres:
        v_old, v = state.basis
        c_old, c = state.cosines
        s_old, s = state.sines
        d_old, d = state.directions
        product = matvec(v) - state.beta * v_old
        alpha = inner(v, product)
        product -= alpha * v
        beta = jnp.sqrt(inner(product, product))

        diagonal = c * alpha - c_old * s * state.beta
        is_stationary = (jnp.hypot(diagonal, c * beta) <= flat) | (expects_definite and diagonal <= 0)
        pivot = jnp.where(is_stationary, 0, jnp.hypot(diagonal, beta))
        direction = divide(v - (s * alpha + c_old * c * state.beta) * d - s_old * state.beta * d_old, pivot)
        cosine = divide(diagonal, pivot)
        sine = jnp.where(is_stationary, 1, divide(beta, pivot))
        return Minres(
            x=state.x + cosine * state.residual * direction,
            basis=(v, divide(product, beta)),
            directions=(d, direction),
            cosines=(c, cosine),
            sines=(s, sine),
            beta=beta,
            residual=-sine * state.residual,
            is_stationary=is_stationary,
            steps=state.steps + 1,
        )

    zeros = jnp.zeros_like(b)
    zero = jnp.zeros_like(b_norm)
    start = Minres(
        x=zeros,
        basis=(zeros, divide(b, b_norm)),
        directions=(zeros, zeros),
        cosines=(zero + 1, zero + 1),
        sines=(zero, zero),
        beta=zero,
        residual=jnp.sign(b_norm),
        is_stationary=jnp.bool_(False),
        steps=jnp.int32(0),
    )
    end = while_loop(going, step, start)
    return end._replace(x=end.x * b_norm)


class BiCGStab(NamedTuple):
    """The state of BiCGStab."""

    x: Array
    residual: Array
    direction: Array
    rho: Array  # the residual times the shadow vector
    rr: Array  # ‖residual‖²/‖b‖²
    matrix_norm: Array  # a lower bound
    steps: Array


def bicgstab(matvec: LinearMap, b: Array, rtol: Any, max_steps: Any, eps: float) -> BiCGStab:
    """Solve until the residual is ``rtol·‖b‖`` (van der Vorst, 1992). A step takes two products.

    The residual is not monotone, and the method can break down, so the caller has to look at ``rr``, which is relative.
    """
    b_norm = norm(b)
    b = divide(b, b_norm)

    def going(state: BiCGStab) -> Array:
        # Rounding in a residual that has grown to 1/eps leaves no digit of the answer.
        return (state.rr > rtol**2) & (state.rr < eps**-2) & (state.rho != 0) & (state.steps < max_steps)

    def step(state: BiCGStab) -> BiCGStab:
        v = matvec(state.direction)
        alpha = divide(state.rho, dot(b, v))
        s = state.residual - alpha * v
        t = matvec(s)
        ss, st, tt = dot(s, s), dot(s, t), dot(t, t)
        least_omega = _LEAST_COSINE * jnp.sqrt(divide(ss, tt))
        omega = jnp.copysign(jnp.maximum(divide(abs(st), tt), least_omega), st)
        residual = s - omega * t
        rho = dot(b, residual)  # b is the shadow vector
        beta = divide(rho, state.rho) * divide(alpha, omega)
        return BiCGStab(
            x=state.x + alpha * state.direction + omega * s,
            residual=residual,
            direction=residual + beta * (state.direction - omega * v),
            rho=rho,
            rr=dot(residual, residual),
            matrix_norm=jnp.maximum(state.matrix_norm, jnp.sqrt(divide(tt, ss))),
            steps=state.steps + 1,
        )

    bb = jnp.sign(b_norm)
    start = BiCGStab(jnp.zeros_like(b), b, b, bb, bb, jnp.zeros_like(bb), jnp.int32(0))
    end = while_loop(going, step, start)
    return end._replace(x=end.x * b_norm, residual=end.residual * b_norm)


class Orthomin(NamedTuple):
    """The state of Orthomin."""

    x: Array
    residual: Array
    direction: Array
    image: Array  # A·direction
    rr: Array  # ‖residual‖²/‖b‖²
    last_rr: Array
    matrix_norm: Array  # a lower bound
    steps: Array


def orthomin(matvec: LinearMap, b: Array, rtol: Any, max_steps: Any) -> Orthomin:
    """Minimise the residual over the last two directions (Vinsome, 1976), for as long as it falls quickly.

    The method cannot break down, and on a contraction it usually takes fewer products than BiCGStab.
    """
    b_norm = norm(b)
    b = divide(b, b_norm)

    def going(state: Orthomin) -> Array:
        return (state.rr > rtol**2) & (state.rr < _MAX_RATE**2 * state.last_rr) & (state.steps < max_steps)

    def step(state: Orthomin) -> Orthomin:
        t = matvec(state.residual)
        beta = divide(dot(t, state.image), dot(state.image, state.image))
        direction = state.residual - beta * state.direction
        image = t - beta * state.image
        squares = dot(image, image)
        alpha = divide(dot(image, state.residual), squares)
        x = state.x + alpha * direction
        residual = state.residual - alpha * image
        matrix_norm = jnp.maximum(state.matrix_norm, jnp.sqrt(squares / state.rr))
        return Orthomin(x, residual, direction, image, dot(residual, residual), state.rr, matrix_norm, state.steps + 1)

    zeros = jnp.zeros_like(b)
    bb = jnp.sign(b_norm)
    start = Orthomin(zeros, b, zeros, zeros, bb, bb + jnp.inf, 0 * bb, jnp.int32(0))
    end = while_loop(going, step, start)
    return end._replace(x=end.x * b_norm, residual=end.residual * b_norm)
