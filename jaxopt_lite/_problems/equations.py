"""The problem ``fun(x) = 0``, or ``fun(x) = x``."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Condition, Linearisation, Trial
from .._data.arrays import divide, finite_part, largest, norm, or_one, reductions
from .._jax.compilation import compiled
from .._jax.module import PyTree, frozen, updated
from .._jax.tracing import Traced, attempt
from .._linalg.checked import differentiable_solve, inverse
from .._linalg.equilibration import balanced_general
from .._linalg.factor import DIRECT_SIZE, Structure, stored
from .._linalg.operators import Dense, Matrix, Operator, columns
from .modes import has_both_modes, with_both_modes
from .pytree_problem import PytreeProblem, aux_of

ROUNDINGS = 16  # the error to expect in x, in units of eps
_TOLERANCE = 1e-10  # on the estimated error that calls for a check, relative to x, where the precision allows it
_FAST = 0.5  # convergence is fast if a step leaves less than this fraction of the residual
_ERROR_GROWTH = 4  # the most by which one step raises the estimated error, since rounding alone can make a step poor
# Over the last Newton step, the Jacobian changes by half or more near a multiple root, and hardly at all near others.
_MAX_JACOBIAN_CHANGE = 0.25


class RootPoint(NamedTuple):
    x: Array
    value: Array  # ½‖residual‖²
    residual: Array
    x_norm: Array  # ‖x‖∞
    max_residual: Array  # ‖residual‖∞
    norm: Array  # ‖residual‖. Unlike the value, it neither overflows nor underflows
    error: Array  # the estimated distance to a root, or inf until a step has lowered the norm
    last_max_residual: Array  # at the previous point

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.max_residual)

    def with_error_below(self, error: Array) -> "RootPoint":
        """Cut the estimated error to a bound that a solver has found."""
        return self._replace(error=jnp.fmin(self.error, lax.stop_gradient(error)))


class Equations(PytreeProblem):
    """As many equations as unknowns. The residual of a map is ``x − fun(x)``."""

    function: Traced  # from the vector to (output, aux)
    is_map: bool = False
    has_both_modes: bool = True
    target_residual: Any = 0  # a numeric tol, or else 0. An inner solve need not go further

    def with_its_modes(self, x: jax.ShapeDtypeStruct) -> Self:
        return updated(self, has_both_modes=has_both_modes(_output, self.function, x))

    def is_differentiable(self, x: Array) -> bool:
        return self.has_both_modes or attempt(lambda x: jax.jvp(self.output, (x,), (x,)), x) is not None

    @property
    def takes_vmap(self) -> bool:
        return self.function.takes_vmap

    def output(self, x: Array) -> Array:
        if self.has_both_modes:
            return _output(self.function, x)
        return compiled(with_both_modes, _output, self.function, x)

    def residual(self, x: Array) -> Array:
        return x - self.output(x) if self.is_map else self.output(x)

    def aux(self, x: Array) -> PyTree:
        return aux_of(self.function, x)

    def jacobian(self, x: Array) -> Array:
        return columns(lambda v: jax.jvp(self.residual, (x,), (v,))[1], x)

    def operator(self, x: Array) -> Operator:
        """The Jacobian, by its products."""
        return Operator.of(self.residual, x)

    @property
    def structure(self) -> Structure:
        return Structure.CONTRACTION if self.is_map else Structure.GENERAL

    def equilibrated(self, jacobian: Matrix, x: Array, residual: Array) -> tuple[Array, Array]:
        """The factors on the rows and on the columns that equilibrate the Jacobian."""
        guess = divide(1, jacobian.magnitudes(x) + abs(residual))
        return balanced_general(jacobian, guess, is_wanted=not self.is_map)

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        residual = lax.optimization_barrier(self.residual(x))  # or XLA evaluates fun again wherever it is used
        return _value(norm(residual)), residual

    def evaluate(self, x: Array) -> RootPoint:
        value, residual = self.value_and_gradient(x)
        x_norm, max_residual = reductions([], [abs(x), abs(residual)])
        inf = jnp.full((), jnp.inf, x.dtype)
        return RootPoint(x, value, residual, x_norm, max_residual, norm(residual), error=inf, last_max_residual=inf)

    def compare(self, origin: RootPoint, x: Array, value: Array, residual: Array) -> Trial:
        # Scaled by the last residual, the squares stay in range, so one pass is enough.
        scale = lax.stop_gradient(or_one(origin.max_residual))
        squares, distance, x_norm, max_residual = reductions(
            [jnp.square(residual / scale)], [abs(x - origin.x), abs(x), abs(residual)]
        )
        is_out_of_range = (squares == 0) | (squares == jnp.inf)
        residual_norm = jnp.where(is_out_of_range, max_residual, scale * jnp.sqrt(or_one(squares)))
        decrease = origin.norm - residual_norm
        error = extrapolated_error(distance, origin.norm, residual_norm)
        error = lax.stop_gradient(jnp.minimum(error, _ERROR_GROWTH * origin.error + distance))

        value = _value(residual_norm)
        point = RootPoint(x, value, residual, x_norm, max_residual, residual_norm, error, origin.max_residual)
        change = jnp.where(point.finite, -decrease, jnp.inf)
        zero = jnp.zeros_like(decrease)
        is_short = self.is_short(distance, origin)
        return Trial(
            origin, point, distance, slope_init=zero, slope=zero, change=change, rounding=zero, is_short=is_short
        )

    @property
    def tolerance(self) -> float:
        return max(_TOLERANCE, ROUNDINGS * self.eps)

    def has_settled(self, point: RootPoint, distance: Array) -> Array:
        # The error is relative to x. For a root at zero it must fall to tolerance² times the typical size.
        size = jnp.maximum(point.x_norm, self.tolerance * self.typical_size(point))
        # While convergence is fast, the last digits cost only a step.
        fraction = jnp.clip(point.max_residual / (_FAST * point.last_max_residual), 1 / ROUNDINGS, 1)
        return (point.error <= fraction * self.tolerance * size) & (distance <= self.tolerance**0.5 * size)

    def may_be_solved(self, point: RootPoint) -> Array:
        """Whether the estimated error is within a relative ``√eps``, so that rounding can explain a stall."""
        return point.error <= self.eps**0.5 * self.typical_size(point)

    def merit(self, point: RootPoint) -> Array:
        return point.norm

    def optimality(self, point: RootPoint) -> Array:
        return point.max_residual

    def rounding(self, value: Array, is_short: Array) -> Array:
        return ROUNDINGS * self.eps * value

    def resolution(self, point: RootPoint) -> Array:
        """A residual below this can round to zero."""
        tiny = jnp.finfo(point.x.dtype).tiny / self.eps
        return ROUNDINGS * self.eps * point.x_norm if self.is_map else jnp.full_like(point.x_norm, tiny)

    def variable_scales(self, point: RootPoint, floor: Any = 1) -> Array:
        """The scale of each variable, ``max(|x|, floor·min(|x0|, 1))``. A zero in ``x0`` counts as ``‖x‖∞``."""
        start = jnp.where(self.scales.sizes > 0, self.scales.sizes, or_one(point.x_norm))
        return lax.stop_gradient(jnp.maximum(abs(point.x), floor * jnp.minimum(start, 1)))

    def condition(self, point: RootPoint) -> tuple[Condition, Array]:
        return Root(self), point.x


def extrapolated_error(distance: Array, before: Any, after: Array) -> Array:
    """Estimate the distance to a root as ``distance·q/(1 − q)``, from a step that cut a norm by ``q = after/before``.

    For a contraction with rate ``q``, this is Banach's a posteriori bound.
    """
    return jnp.where(after < before, distance * divide(after, before - after), jnp.inf)


def _output(function: Traced, x: Array) -> Array:
    output, _ = function(x)
    return output


def _value(residual_norm: Array) -> Array:
    """``½‖residual‖²``. An overflow gives the largest float, since a point must not count as infinite for that."""
    capped = jnp.minimum(residual_norm**2 / 2, jnp.finfo(residual_norm.dtype).max)
    return jnp.where(residual_norm < jnp.inf, capped, residual_norm)


class Root(Condition):
    """The residual is zero."""

    problem: Equations

    def aux(self, x: Array) -> PyTree:
        return self.problem.aux(x)

    def linearise(self, x: Array, tol: Any, max_steps: Any) -> Linearisation:
        problem, at = frozen((self.problem, x))
        inverse = _inverse(problem, at, tol, max_steps)
        jacobian = self.problem.operator(x)
        return Linearisation(
            residual=lambda moved, x: -moved.problem.residual(x),
            solve=lambda b: differentiable_solve(jacobian.times, b, *inverse),
            envelope=lambda moved, x: jnp.zeros((), x.dtype),
        )


def _inverse(problem: Equations, x: Array, tol: Any, max_steps: Any) -> Operator:
    """The inverse of the Jacobian. It is NaN near a multiple root, where it would only show how near ``x`` is."""
    residual = problem.residual(x)
    jacobian = problem.operator(x)
    matrix = stored(jacobian, problem.structure, x) if x.size <= DIRECT_SIZE else jacobian
    ones = jnp.ones_like(x)
    _, column_scale = problem.equilibrated(matrix, x, residual) if isinstance(matrix, Dense) else (ones, ones)
    scaled_inverse = inverse(matrix.scaled(ones, column_scale), problem.structure, x, problem.eps, tol, max_steps)
    found = scaled_inverse.scaled(column_scale, ones)

    # Test for a multiple root by the change in the Jacobian over a Newton step. With no factorisation that step costs
    # too much, and a move towards zero stands in for it.
    if isinstance(matrix, Dense):
        least = jnp.finfo(x.dtype).tiny / problem.eps  # a residual below this may have underflowed
        is_tiny = (largest(matrix.magnitudes(x)) < least) & jnp.any(x != 0)
        step = finite_part(found.times(jnp.where(is_tiny, least, residual)))
    else:
        step = x * jnp.minimum(divide(largest(residual), largest(matrix.times(x))), 1)
    _, product = jax.jvp(problem.residual, (x - step,), (step,))
    change = product - matrix.times(step)
    if isinstance(matrix, Dense):
        is_multiple = largest(found.times(change) / column_scale) > _MAX_JACOBIAN_CHANGE * largest(step / column_scale)
    else:
        is_multiple = largest(change) > _MAX_JACOBIAN_CHANGE * largest(matrix.times(step))
    return found.scaled(jnp.where(is_multiple, jnp.nan, ones), ones)
