"""The Newton step on the active face, as an estimate of how far the solution still is.

It is found in variables ``scale·x``, in which each has about unit curvature. So it does not depend on their units.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from ..._data.arrays import divide, fused_dot, inner, largest, norm, or_one, sign_pattern
from ..._jax.backend import one_at_a_time
from ..._jax.control import when
from ..._linalg.equilibration import dense_in_own_units, estimated_scale, rough_scale, scaled
from ..._linalg.krylov import Krylov, conjugate_gradients
from ..._linalg.operators import LinearMap, columns
from ..._linalg.spectrum import FLAT, Spectrum, diagonal_sizes
from ..face import Face
from ..minimization import Composite
from ..problem import Point
from .rules import Iterate

_SPECTRUM_SIZE = 32  # up to this many variables a spectrum takes too little time to repay compiling a shortcut
_DIRECT_SIZE = 128  # up to this many variables the Hessian is formed; beyond, conjugate gradients apply it
CG_STEPS = 20  # that are always allowed
CG_STEPS_SHARE = 0.5  # of the solver's steps, allowed on top: a problem that was slow to solve is ill-conditioned
CG_TOL_POWER = 1 / 3  # of eps: the relative residual that they aim for
SADDLE_STEPS = 30  # of conjugate gradients, in search of negative curvature


class NewtonStep(NamedTuple):
    """Negative curvature counts by its size, and directions with no curvature are left out."""

    move: Array  # to the minimiser of the quadratic model
    remaining: Array  # how far each variable has to go: in that move, or by the Hessian's diagonal if that is further
    decrease: Array  # that the move promises
    flat_decrease: Array  # at least this much more lies along the directions that were left out
    least_curved: Array  # the direction of least curvature found
    is_flat: Array  # whether that curvature is zero, to rounding
    soft: Array  # the step for an arbitrary gradient. It leans towards low curvature in the variables' own units
    flat_part: Array  # of x: its projection onto the directions with no curvature, if all of those are known
    sizes: Array  # the square root of each variable's curvature, or 0 where it has none
    tangent: LinearMap  # keeps a move on the active face
    is_exact: bool  # conjugate gradients may stop before they have seen the least curved directions
    evaluations: Any


class _Reduced(NamedTuple):
    """The solution of ``M w = rhs``, for the ``M`` of `Face`. The other fields are those of `NewtonStep`."""

    w: Array
    remaining: Array
    flat_decrease: Array
    least_curved: Array
    is_flat: Array
    soft: Array
    flat_part: Array
    evaluations: Any


class _System(NamedTuple):
    matrix: Array
    scale: Array  # that gives it a unit diagonal
    rhs: Array
    x: Array
    arbitrary: Array  # the gradient for `NewtonStep.soft`


def newton_step(problem: Composite, iterate: Iterate) -> NewtonStep:
    point, eps = iterate.point, problem.hessian_eps
    product, first_scale = problem.finite_hessian_product(point), rough_scale(point.gradient)
    if is_dense := point.x.size <= _DIRECT_SIZE:
        matrix, sizes = dense_in_own_units(product, first_scale, eps)
        scale = _scale(problem, point, sizes)
        if problem.term is not None:
            matrix *= (sizes / scale) * (sizes / scale)[:, None]
        product = functools.partial(fused_dot, matrix)
    else:
        sizes = estimated_scale(product, first_scale)
        scale = _scale(problem, point, sizes)
        product = scaled(product, scale)

    face, mapping = _face(problem, point, scale, product)
    normal, c = face.split(-mapping)
    rhs, arbitrary = face.tangent(c), sign_pattern(c) / scale
    if is_dense:
        matrix = matrix if problem.term is None else columns(face.completed, rhs)
        # Only variables that share a scale can be left without a unit diagonal.
        rest = jnp.ones_like(rhs) if problem.term is None else or_one(diagonal_sizes(matrix, eps))
        reduced = _by_factoring(_System(matrix, rest, rhs, scale * point.x, arbitrary), eps)
    else:
        reduced = _by_conjugate_gradients(face, rhs, iterate.steps)
    move = normal + face.tangent(reduced.w)
    return NewtonStep(
        move=move / scale,
        remaining=jnp.maximum(abs(move), reduced.remaining) / scale,
        decrease=abs(inner(mapping, move)) / 2,
        flat_decrease=reduced.flat_decrease,
        least_curved=face.tangent(reduced.least_curved) / scale,
        is_flat=reduced.is_flat,
        soft=face.tangent(reduced.soft) / scale,
        flat_part=face.tangent(reduced.flat_part) / scale,
        sizes=sizes,
        tangent=face.tangent,
        is_exact=is_dense,
        evaluations=reduced.evaluations,
    )


def _scale(problem: Composite, point: Point, sizes: Array) -> Array:
    """A variable with no curvature gets the scale in which a gradient step would move it by its size, or by 1."""
    length = jnp.maximum(abs(point.x), 1)
    scale = or_one(jnp.where(sizes > 0, sizes, jnp.sqrt(abs(point.gradient)) * lax.rsqrt(length)))
    if problem.term is None:
        return scale
    return or_one(problem.term._shared(jnp.where(point.gradient == 0, sizes, scale), point.x, point.gradient))


def _face(problem: Composite, point: Point, scale: Array, hessian: LinearMap) -> tuple[Face, Array]:
    """The face and the gradient mapping in the scaled variables, for a step of 1."""
    if problem.term is None:
        return problem.face(point, scale, hessian), point.gradient / scale
    step = jnp.clip(scale**-2, jnp.finfo(scale.dtype).tiny, jnp.finfo(scale.dtype).max)
    face = dataclasses.replace(problem.face(point, step, hessian), step=1)
    return face, problem.term._gradient_mapping(point.x, point.gradient, step) / scale


def _by_factoring(system: _System, eps: float) -> _Reduced:
    """Most minima have no flat direction. A Cholesky factor shows that, for a fraction of the cost of a spectrum."""
    if system.rhs.size <= _SPECTRUM_SIZE:
        return _by_spectrum(system, eps)
    reduced, condition = _by_cholesky(system, eps)
    is_reliable = condition <= eps**-0.5  # half of the digits are then certain
    return when(~is_reliable, lambda _: _by_spectrum(system, eps), reduced)


def _by_cholesky(system: _System, eps: float) -> tuple[_Reduced, Array]:
    """Also an upper bound on the scaled matrix's condition number, or NaN if it has no factor."""
    matrix, scale, rhs, _, arbitrary = system

    @one_at_a_time
    def invert(matrix: Array) -> Array:
        return cho_solve((lax.linalg.cholesky(matrix), True), jnp.eye(rhs.size, dtype=matrix.dtype))

    matrix = matrix / scale / scale[:, None]
    inverse = invert(matrix)

    def solve(b: Array) -> Array:
        return fused_dot(inverse, b / scale) / scale

    # Two steps of inverse iteration, from the variable that is least well determined.
    least_curved = fused_dot(inverse, inverse[jnp.argmax(jnp.diagonal(inverse))])
    reduced = _Reduced(
        w=solve(rhs),
        remaining=abs(rhs) / scale**2,
        flat_decrease=jnp.zeros((), rhs.dtype),
        least_curved=least_curved / scale,
        is_flat=jnp.bool_(False),
        soft=solve(arbitrary),
        flat_part=jnp.zeros_like(rhs),
        evaluations=rhs.size,
    )
    return reduced, jnp.linalg.norm(matrix) * jnp.linalg.norm(inverse)


def _by_spectrum(system: _System, eps: float) -> _Reduced:
    matrix, scale, rhs, x, arbitrary = system
    spectrum = Spectrum.of(matrix, eps, scale)
    slopes, curvatures = spectrum.coordinates(rhs), abs(spectrum.values)
    flat = curvatures <= spectrum.floor

    def solve(b: Array) -> Array:
        return spectrum.combine(divide(spectrum.coordinates(b), jnp.where(flat, 0, curvatures)))

    # slope² / 2·curvature, where a flat direction's curvature is taken as eps times the largest.
    flat_decreases = slopes * (slopes / (eps * largest(curvatures))) / 2
    return _Reduced(
        w=solve(rhs),
        remaining=abs(rhs) / spectrum.scale**2,
        flat_decrease=jnp.sum(jnp.where(flat & (slopes != 0), flat_decreases, 0)),
        least_curved=spectrum.vectors[:, 0] / spectrum.scale,
        is_flat=flat[0],
        soft=solve(arbitrary),
        flat_part=spectrum.combine(flat * spectrum.coordinates(spectrum.scale**2 * x)),
        evaluations=rhs.size,
    )


def _by_conjugate_gradients(face: Face, rhs: Array, solver_steps: Array) -> _Reduced:
    def solve(b_and_budget: tuple[Array, Array]) -> Krylov:
        b, budget = b_and_budget
        return conjugate_gradients(face.completed, b, face.eps**CG_TOL_POWER, budget, face.eps)

    # A symmetry can hide negative curvature from the gradient, so look for it from an arbitrary vector too.
    vectors = jnp.stack([rhs, face.tangent(sign_pattern(rhs))])
    budgets = jnp.stack([CG_STEPS + jnp.floor(CG_STEPS_SHARE * solver_steps.astype(rhs.dtype)), SADDLE_STEPS])
    both = lax.map(solve, (vectors, budgets))  # so that the solve is compiled once
    newton, saddle = (jax.tree.map(operator.itemgetter(i), both) for i in range(2))

    slope = divide(inner(newton.residual, newton.direction), norm(newton.direction))
    curvature = jnp.maximum(abs(newton.curvature), FLAT * face.eps * newton.max_curvature)
    # With no flat direction, the solution from an arbitrary vector leans towards the least curved one.
    least_curved = jnp.where(saddle.flat, saddle.direction, jnp.where(newton.flat, newton.direction, saddle.x))
    return _Reduced(
        w=newton.x,
        remaining=jnp.zeros_like(rhs),
        flat_decrease=jnp.where(newton.flat, slope * (slope / curvature), 0) / 2,
        least_curved=least_curved,
        is_flat=newton.flat | saddle.flat,
        soft=saddle.x,
        flat_part=jnp.zeros_like(rhs),
        evaluations=newton.steps + saddle.steps,
    )
