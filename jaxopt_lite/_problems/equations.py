"""The problem ``fun(x) = 0``, or ``fun(x) = x``."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Condition, Linearisation, Point, Trial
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


class Details(NamedTuple):
    """Of a point, whose ``gradient`` is the residual."""

    norm: Array  # of the residual. Unlike the value, it neither overflows nor underflows
    error: Array  # the estimated distance to a root, or inf until a step has lowered the norm
    last_residual: Array  # the largest entry, at the point before


class Equations(PytreeProblem):
    """As many equations as unknowns. The residual of a map is ``x − fun(x)``."""

    function: Traced  # from the vector to (output, aux)
    is_map: bool = False
    has_both_modes: bool = True
    goal: Any = 0  # the residual that is asked for, if one is. An inner solve need not go further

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
        """The factors on its rows and on its columns."""
        guess = divide(1, jacobian.magnitudes(x) + abs(residual))
        return balanced_general(jacobian, guess, is_wanted=not self.is_map)

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        residual = lax.optimization_barrier(self.residual(x))  # or XLA evaluates fun again wherever it is used
        return _value(norm(residual)), residual

    def evaluate(self, x: Array) -> Point:
        point, inf = super().evaluate(x), jnp.full((), jnp.inf, x.dtype)
        return point._replace(details=Details(norm(point.gradient), inf, inf))

    def compare(self, origin: Point, x: Array, value: Array, gradient: Array) -> Trial:
        # In units of the last residual the squares stay in range, so one pass is enough.
        unit = lax.stop_gradient(or_one(origin.grad_norm))
        squares, distance, x_norm, largest_entry = reductions(
            [jnp.square(gradient / unit)], [abs(x - origin.x), abs(x), abs(gradient)]
        )
        length = jnp.where((squares == 0) | (squares == jnp.inf), largest_entry, unit * jnp.sqrt(or_one(squares)))
        decrease = origin.details.norm - length
        remaining = way_left(distance, origin.details.norm, length)
        error = lax.stop_gradient(jnp.minimum(remaining, _ERROR_GROWTH * origin.details.error + distance))

        point = Point(x, _value(length), gradient, x_norm, largest_entry, Details(length, error, origin.grad_norm))
        change, zero = jnp.where(point.finite, -decrease, jnp.inf), jnp.zeros_like(decrease)
        return Trial(origin, point, distance, zero, zero, change, zero, self.is_short(distance, origin))

    @property
    def tolerance(self) -> float:
        return max(_TOLERANCE, ROUNDINGS * self.eps)

    def has_settled(self, point: Point, distance: Array) -> Array:
        size = jnp.maximum(point.x_norm, self.tolerance * self.typical_size(point))  # twice the digits for a zero
        # While convergence is fast, the last digits cost only a step.
        fraction = jnp.clip(point.grad_norm / (_FAST * point.details.last_residual), 1 / ROUNDINGS, 1)
        return (point.details.error <= fraction * self.tolerance * size) & (distance <= self.tolerance**0.5 * size)

    def may_be_solved(self, point: Point) -> Array:
        """Whether rounding can explain that no step helps."""
        return point.details.error <= self.eps**0.5 * self.typical_size(point)

    def merit(self, point: Point) -> Array:
        return point.details.norm

    def optimality(self, point: Point) -> Array:
        return point.grad_norm

    def rounding(self, value: Array, is_short: Array) -> Array:
        return ROUNDINGS * self.eps * value

    def resolution(self, point: Point) -> Array:
        """A residual below this can round to zero."""
        tiny = jnp.finfo(point.x.dtype).tiny / self.eps
        return ROUNDINGS * self.eps * point.x_norm if self.is_map else jnp.full_like(point.x_norm, tiny)

    def typical_sizes(self, point: Point, floor: Any = 1) -> Array:
        """The size of each variable, but at least ``floor`` times that of its start, which counts as 1 at most."""
        start = jnp.where(self.scales.sizes > 0, self.scales.sizes, or_one(point.x_norm))
        return lax.stop_gradient(jnp.maximum(abs(point.x), floor * jnp.minimum(start, 1)))

    def condition(self, point: Point) -> tuple[Condition, Array]:
        return Root(self), point.x


def way_left(distance: Array, before: Any, after: Array) -> Array:
    """The distance to a root, by extrapolating a norm along the last step. For a contraction it is Banach's bound."""
    return jnp.where(after < before, distance * divide(after, before - after), jnp.inf)


def with_error_below(point: Point, error: Array) -> Point:
    """The point, with its estimated error cut to a bound that a solver has found."""
    return point._replace(details=point.details._replace(error=jnp.fmin(point.details.error, lax.stop_gradient(error))))


def _output(function: Traced, x: Array) -> Array:
    output, _ = function(x)
    return output


def _value(length: Array) -> Array:
    """Half its square. An overflow gives the largest float, since a point must not count as infinite for that."""
    return jnp.where(length < jnp.inf, jnp.minimum(length**2 / 2, jnp.finfo(length.dtype).max), length)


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
    residual, jacobian = problem.residual(x), problem.operator(x)
    matrix = stored(jacobian, problem.structure, x) if x.size <= DIRECT_SIZE else jacobian
    ones = jnp.ones_like(x)
    _, columns = problem.equilibrated(matrix, x, residual) if isinstance(matrix, Dense) else (ones, ones)
    found = inverse(matrix.scaled(ones, columns), problem.structure, x, problem.eps, tol, max_steps).scaled(
        columns, ones
    )

    # The test moves by a Newton step. With no factor that is too dear, and a move towards zero stands in for it.
    if isinstance(matrix, Dense):
        least = jnp.finfo(x.dtype).tiny / problem.eps  # a residual below this may have underflowed
        is_tiny = (largest(matrix.magnitudes(x)) < least) & jnp.any(x != 0)
        step = finite_part(found.times(jnp.where(is_tiny, least, residual)))
    else:
        step = x * jnp.minimum(divide(largest(residual), largest(matrix.times(x))), 1)
    _, product = jax.jvp(problem.residual, (x - step,), (step,))
    change = product - matrix.times(step)
    if isinstance(matrix, Dense):
        is_multiple = largest(found.times(change) / columns) > _MAX_JACOBIAN_CHANGE * largest(step / columns)
    else:
        is_multiple = largest(change) > _MAX_JACOBIAN_CHANGE * largest(matrix.times(step))
    return found.scaled(jnp.where(is_multiple, jnp.nan, ones), ones)
