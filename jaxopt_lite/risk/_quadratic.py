"""Minimising a quadratic model plus the penalty, which is one step of `ProximalNewton`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.loop import Loop
from .._core.problem import Point
from .._core.stopping.rules import Tolerance
from .._data.arrays import clip, divide, gather, inner, largest, or_one, reductions, scatter
from .._jax.backend import dot
from .._jax.control import batch_max, select, when
from .._jax.module import updated
from .._jax.platform import is_cpu
from .._linalg.operators import LinearMap
from .._linalg.small import eliminate
from .._linalg.tiles import least
from .._linalg.triangular import Cholesky
from .._problems.composite import Composite
from .._solvers.proximal.proximal_gradient import ProximalGradient
from ._bounded_l1 import BoundedL1
from ._coordinates import coordinate_descent
from ._working_set import bucketed

_PROJECTIONS = 8  # step lengths that a projected search tries along a Newton direction
_SWEEPS = 16  # of coordinate descent, between two factorisations
_SWEEP_MARGIN = 100  # by which sweeps must beat the tolerance: their error lies where the curvature is least
_FAST_SWEEPS = 30  # if the sweeps divide the residual by this, they are repeated without a factorisation
# Up to these orders, plain elimination is as quick as LAPACK. On a face it also saves gathering the submatrix.
_MAX_ELIMINATION_ORDER = 64
_MAX_ELIMINATION_ORDER_ON_FACE = 128
_MAX_FACES = 100
_MAX_CG_STEPS = 1000
_MAX_GRADIENT_STEPS = 5000
_SUFFICIENT_DESCENT = 0.1  # the fraction of the preconditioned residual's slope that a conjugate direction must keep


class Hessian(NamedTuple):
    """The positive definite matrix of a quadratic model."""

    times: LinearMap
    precondition: Callable[[Array, Any], Array]  # (b, free) -> about H[free, free]⁻¹·b[free]. True frees all
    matrix: Any  # None if only products are known. Otherwise `precondition` is exact

    @staticmethod
    def explicit(matrix: Array) -> "Hessian":
        def solve(b: Array, free: Any) -> Array:
            if is_cpu() and len(b) <= (_MAX_ELIMINATION_ORDER if free is True else _MAX_ELIMINATION_ORDER_ON_FACE):
                return eliminate(matrix, b, jnp.broadcast_to(free, b.shape))
            if free is True:
                return Cholesky.of(matrix).solve(b)
            free_first = least(~free, len(b))

            def on_face(size: int) -> Array:
                index = free_first[:size]
                mask = gather(free, index)
                face = gather(gather(matrix, index), (slice(None), index))
                face = jnp.where(mask & mask[:, None], face, jnp.eye(size, dtype=b.dtype))
                return scatter(jnp.zeros_like(b), index, Cholesky.of(face).solve(gather(b, index) * mask))

            return bucketed(on_face, jnp.sum(free), len(b))

        return Hessian(lambda v: dot(matrix, v), solve, matrix)

    @staticmethod
    def implicit(times: LinearMap, diagonal: Array) -> "Hessian":
        return Hessian(times, lambda b, free: b * free / or_one(diagonal), None)

    @property
    def is_explicit(self) -> bool:
        return self.matrix is not None


class _State(NamedTuple):
    x: Array
    gradient: Array
    residual: Array  # r
    direction: Array
    preconditioned: Array  # z = M⁻¹r, at the start of the last step
    rz: Array  # r·z there
    blocked: Array  # whether the last step met a kink
    error: Array  # ‖r‖∞, times a margin after sweeps; 0 to give up
    steps: Array


def projected_cg(
    hessian: Hessian, nonsmooth: BoundedL1, start: Point, working: Array, tol: Array, count: Any = None
) -> Array:
    """Minimise by preconditioned conjugate gradients, projecting each step onto a linear piece of the penalty.

    With an explicit Hessian these are the Newton steps of an active-set method. On a CPU, coordinate descent on the
    first ``count`` variables then identifies the face before each step, and often makes the step unnecessary.
    """
    uses_sweeps = count is not None and is_cpu()
    max_steps = _MAX_FACES if hessian.is_explicit else _MAX_CG_STEPS

    def going(old: _State) -> Array:
        return (old.error > tol) & (old.steps < max_steps)

    def may_release(old: _State) -> Array:
        """Prevent zigzagging: after a blocked step, free no variable unless the face is solved."""
        return ~old.blocked | (largest(old.residual * nonsmooth.is_free(old.x)) <= tol)

    def sweep_and_step(old: _State) -> _State:
        # Equal bounds fix the variables outside the working set.
        lower = jnp.where(working, nonsmooth.lower, old.x)
        upper = jnp.where(working, nonsmooth.upper, old.x)
        restricted = BoundedL1(nonsmooth.l1, lower, upper)
        x, gradient = coordinate_descent(
            hessian.matrix, restricted, old.x, old.gradient, batch_max(count), _SWEEPS * may_release(old)
        )
        residual = nonsmooth.residual(x, gradient) * working
        new = old._replace(x=x, gradient=gradient, residual=residual, error=_SWEEP_MARGIN * largest(residual))
        is_fast = _FAST_SWEEPS * largest(residual) < largest(old.residual)
        return when((new.error > tol) & ~is_fast, step, new)

    def step(old: _State) -> _State:
        x = old.x
        residual = old.residual
        is_free = nonsmooth.is_free(x)
        is_released = may_release(old) & (residual != 0)
        preconditioned = hessian.precondition(residual, working & (is_free | is_released))
        direction = -preconditioned
        rz = old.rz
        if not hessian.is_explicit:
            last = old.direction * is_free
            factors = preconditioned, preconditioned - old.preconditioned, last
            rz, rz_change, last_slope = reductions([residual * factor for factor in factors], [])
            beta = jnp.maximum(divide(rz_change, old.rz), 0)  # Polak–Ribière
            descends = beta * last_slope < (1 - _SUFFICIENT_DESCENT) * rz
            direction += jnp.where(descends, beta, 0) * last

        lower, upper = nonsmooth.linear_piece(x, residual)
        limit = jnp.where(direction > 0, upper, lower)
        stuck = (limit == x) & (direction != 0)
        direction = jnp.where(stuck, 0, direction)
        breakpoints = jnp.where(direction == 0, jnp.inf, (limit - x) / direction)
        product = hessian.times(direction)
        slope, curvature, minus_first_break = reductions([residual * direction, product * direction], [-breakpoints])
        length = jnp.maximum(divide(-slope, curvature), 0)
        first_break = -minus_first_break

        def projected(t: Array) -> Array:
            return jnp.where(t >= breakpoints, limit, clip(x + t * direction, lower, upper))

        def projected_search() -> tuple[Array, Array]:
            """Take the best of the step to the first breakpoint and the projections of a few longer steps."""
            powers = jnp.linspace(1, 0, _PROJECTIONS if hessian.is_explicit else 1, endpoint=False, dtype=x.dtype)
            lengths = length**powers * first_break ** (1 - powers)
            trials = projected(lengths[:, None])
            products = lax.map(hessian.times, trials - x)
            values = jnp.sum((trials - x) * (residual + products / 2), axis=1)
            is_lower = jnp.min(values) < first_break * (slope + first_break * curvature / 2)
            best = jnp.argmin(values)
            return select(is_lower, (trials[best], products[best]), (projected(first_break), first_break * product))

        new_x, change = lax.cond(length > first_break, projected_search, lambda: (projected(length), length * product))
        gradient = old.gradient + change
        blocked = (length > first_break) | jnp.any(stuck)
        new_residual = nonsmooth.residual(new_x, gradient) * working
        error = jnp.where(length > 0, largest(new_residual), 0)
        return _State(new_x, gradient, new_residual, direction, preconditioned, rz, blocked, error, old.steps + 1)

    residual = nonsmooth.residual(start.x, start.gradient) * working
    zeros = jnp.zeros_like(start.x)
    error = largest(residual)
    first = _State(start.x, start.gradient, residual, zeros, zeros, 0 * error, jnp.bool_(False), error, jnp.int32(0))
    return lax.while_loop(going, sweep_and_step if uses_sweeps else step, first).x


class _Model(Composite):
    """A quadratic plus the term."""

    centre: Point
    matrix: Array

    def smooth(self, x: Array) -> Array:
        value, _ = self.value_and_gradient(x)
        return value - self.penalty(x)

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        move = x - self.centre.x
        gradient = self.centre.gradient + dot(self.matrix, move)
        return inner(move, self.centre.gradient + gradient) / 2 + self.penalty(x), gradient

    def hessian_product(self, x: Array) -> LinearMap:
        return lambda v: dot(self.matrix, v)


def by_proximal_gradient(problem: Composite, matrix: Array, start: Point, reduction: Array) -> Array:
    """Minimise the model with any term, until its optimality falls by ``reduction``. No step reads the data."""
    model = _Model(problem.term, problem.layout, start, matrix, eps=problem.eps)
    loop = Loop(model, ProximalGradient(), Tolerance(jnp.zeros_like(reduction)), _MAX_GRADIENT_STEPS)
    state = loop.init(model.evaluate(start.x))
    loop = updated(loop, rule=Tolerance(reduction * state.iterate.optimality))
    return loop.run(state).iterate.point.x
