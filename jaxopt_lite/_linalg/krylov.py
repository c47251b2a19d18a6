"""Conjugate gradients, for symmetric systems that may be singular or indefinite, MINRES, and two methods for any."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import divide, inner, largest, norm, reductions
from .._jax.backend import dot
from .._jax.control import select, while_loop
from .operators import LinearMap, Operator
from .spectrum import FLAT

_PRODUCTS_PER_VARIABLE, _MAX_PRODUCTS = 3, 1000
# BiCGStab's minimal-residual step is lengthened if its cosine is below this, as it is for a rotation. Its next
# coefficients would otherwise lose their digits (Sleijpen and van der Vorst, 1995).
_LEAST_COSINE = 0.7
_QUICK = 0.9  # Orthomin goes on while each step leaves less of the residual than this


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
    unit = largest(b)  # working in units of b keeps the squares from overflowing
    b = divide(b, unit)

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
        flat = ~(curvature > FLAT * eps * max_curvature)
        alpha = divide(state.rz, jnp.where(flat, 0, pap))
        residual = state.residual - alpha * ap
        z, rr, rz = preconditioned(residual)
        direction = select(flat, p, z + divide(rz, state.rz) * p)
        return Krylov(state.x + alpha * p, residual, rr, rz, direction, curvature, max_curvature, flat, state.steps + 1)

    zero = jnp.zeros_like(unit)
    z, bb, rz = preconditioned(b)
    start = Krylov(jnp.zeros_like(b), b, bb, rz, z, zero, zero, jnp.bool_(False), jnp.int32(0))
    end = while_loop(going, step, start, max_steps if reverse_mode else None)
    return end._replace(x=end.x * unit, residual=end.residual * unit)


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
    is_stationary: Array  # whether the residual lies in the null space
    steps: Array


def minres(matvec: LinearMap, b: Array, rtol: Any, max_steps: Any, flat: float) -> Minres:
    """Minimise the residual of a symmetric system until it is ``rtol·‖b‖`` (Paige and Saunders, 1975).

    The matrix has a norm of about 1. A residual that it shortens to the fraction ``flat`` is in its null space.
    """
    unit = norm(b)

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
        is_stationary = jnp.hypot(diagonal, c * beta) <= flat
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
    zero = jnp.zeros_like(unit)
    start = Minres(
        x=zeros,
        basis=(zeros, divide(b, unit)),
        directions=(zeros, zeros),
        cosines=(zero + 1, zero + 1),
        sines=(zero, zero),
        beta=zero,
        residual=jnp.sign(unit),
        is_stationary=jnp.bool_(False),
        steps=jnp.int32(0),
    )
    end = while_loop(going, step, start)
    return end._replace(x=end.x * unit)


class Stabilised(NamedTuple):
    """The state of BiCGStab."""

    x: Array
    residual: Array
    direction: Array
    rho: Array  # the residual times the shadow vector
    rr: Array
    matrix_norm: Array  # a lower bound
    steps: Array


def bicgstab(matvec: LinearMap, b: Array, rtol: Any, max_steps: Any, eps: float) -> Stabilised:
    """Solve until the residual is ``rtol·‖b‖`` (van der Vorst, 1992). A step takes two products.

    The residual is not monotone, and the method can break down, so the caller has to look at ``rr``, which is relative.
    """
    unit = norm(b)
    b = divide(b, unit)

    def going(state: Stabilised) -> Array:
        # Rounding in a residual that has grown to 1/eps leaves no digit of the answer.
        return (state.rr > rtol**2) & (state.rr < eps**-2) & (state.rho != 0) & (state.steps < max_steps)

    def step(state: Stabilised) -> Stabilised:
        v = matvec(state.direction)
        alpha = divide(state.rho, dot(b, v))
        s = state.residual - alpha * v
        t = matvec(s)
        ss, st, tt = dot(s, s), dot(s, t), dot(t, t)
        omega = jnp.copysign(jnp.maximum(divide(abs(st), tt), _LEAST_COSINE * jnp.sqrt(divide(ss, tt))), st)
        residual = s - omega * t
        rho, rr = dot(b, residual), dot(residual, residual)
        beta = divide(rho, state.rho) * divide(alpha, omega)
        return Stabilised(
            x=state.x + alpha * state.direction + omega * s,
            residual=residual,
            direction=residual + beta * (state.direction - omega * v),
            rho=rho,
            rr=rr,
            matrix_norm=jnp.maximum(state.matrix_norm, jnp.sqrt(divide(tt, ss))),
            steps=state.steps + 1,
        )

    bb = jnp.sign(unit)
    end = while_loop(going, step, Stabilised(jnp.zeros_like(b), b, b, bb, bb, jnp.zeros_like(bb), jnp.int32(0)))
    return end._replace(x=end.x * unit, residual=end.residual * unit)


class Orthomin(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    image: Array  # of the direction
    rr: Array
    last_rr: Array
    matrix_norm: Array  # a lower bound
    steps: Array


def orthomin(matvec: LinearMap, b: Array, rtol: Any, max_steps: Any) -> Orthomin:
    """Minimise the residual over the last two directions (Vinsome, 1976), for as long as that is quick.

    It cannot break down, and on a contraction it usually takes fewer products than BiCGStab.
    """
    unit = norm(b)
    b = divide(b, unit)

    def going(state: Orthomin) -> Array:
        return (state.rr > rtol**2) & (state.rr < _QUICK**2 * state.last_rr) & (state.steps < max_steps)

    def step(state: Orthomin) -> Orthomin:
        t = matvec(state.residual)
        beta = divide(dot(t, state.image), dot(state.image, state.image))
        direction, image = state.residual - beta * state.direction, t - beta * state.image
        squares = dot(image, image)
        alpha = divide(dot(image, state.residual), squares)
        x, residual = state.x + alpha * direction, state.residual - alpha * image
        matrix_norm = jnp.maximum(state.matrix_norm, jnp.sqrt(squares / state.rr))
        return Orthomin(x, residual, direction, image, dot(residual, residual), state.rr, matrix_norm, state.steps + 1)

    zero, bb = jnp.zeros_like(b), jnp.sign(unit)
    end = while_loop(going, step, Orthomin(zero, b, zero, zero, bb, bb + jnp.inf, 0 * bb, jnp.int32(0)))
    return end._replace(x=end.x * unit, residual=end.residual * unit)
