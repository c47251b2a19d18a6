"""The interface of a problem, for the loop and the derivative rule. Its variables are one real vector."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._data.arrays import or_one, reductions
from .._jax.autodiff import with_derivative_of
from .._jax.module import Module, PyTree, frozen, static

_FLOAT64_ACCURACY = 1e-8
_FLOAT32_ACCURACY = 1e-5
_VALUE_ROUNDINGS = 16  # the relative error to expect in a computed value, in multiples of eps
_CANCELLATION_POWER = 0.6  # cancellation may leave a value with only this fraction of its digits
_SHORT_STEP_POWER = 1 / 3  # over a step of eps to this power, relative to x, the cubic term is lost in rounding


def accuracy_for(eps: float) -> float:
    return _FLOAT64_ACCURACY if eps < np.finfo(np.float32).eps else max(_FLOAT32_ACCURACY, eps)


# Each kind of problem has its own point: `Point`, `RootPoint` or `KKTPoint`.
# The loop reads only ``x``, ``value``, ``x_norm`` and ``finite``.
AnyPoint: TypeAlias = Any


class Point(NamedTuple):
    """A point of a minimisation."""

    x: Array
    value: Array  # fun + term
    gradient: Array  # ∇fun, without the term
    x_norm: Array  # ‖x‖∞
    grad_norm: Array  # ‖gradient‖∞
    details: Any = None  # what a solver records for a stopping rule of its own

    @staticmethod
    def of(x: Array, value: Array, gradient: Array) -> "Point":
        x_norm, grad_norm = reductions([], [abs(x), abs(gradient)])
        return Point(x, value, gradient, x_norm, grad_norm)

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.grad_norm)


class Trial(NamedTuple):
    """A point that a solver proposed, measured against the current one. The step between them is ``s``."""

    origin: AnyPoint  # the current point
    point: AnyPoint
    distance: Array  # ‖s‖∞
    slope_init: Array  # ∇fun·s at the origin
    slope: Array  # ∇fun·s at the trial
    change: Array  # the change in value, or inf if the trial is not finite
    rounding: Array  # how much of that change may be rounding error
    is_short: Array  # see `Problem.is_short`


class Scales(NamedTuple):
    """Reference magnitudes for the relative tests."""

    x_norm: Array  # ‖x0‖∞
    x0: Array
    value: Array  # the value at x0
    step: Array  # one over a typical curvature, measured at the start and at every convergence check

    @property
    def sizes(self) -> Array:
        return abs(self.x0)


class Linearisation(NamedTuple):
    """An optimality condition near a solution.

    ``residual`` and ``envelope`` take ``(condition, unknowns)``, and are differentiated in the condition alone.
    """

    residual: Callable[[Any, Array], PyTree]
    solve: Callable[[PyTree], Array]  # maps the residual's tangent to that of the unknowns; linear and checked
    envelope: Callable[[Any, Array], Array]  # its derivative is that of the optimal value (the envelope theorem)


class Condition(Module):
    """The equations that define a solution. The leaves of this pytree are their parameters."""

    is_certified: bool = static(default=False, kw_only=True)  # whether the solution is as accurate as rounding allows

    def aux(self, unknowns: Array) -> PyTree:
        return None

    @abstractmethod
    def linearise(self, unknowns: Array, tol: Any, max_steps: Any) -> Linearisation:
        """``tol`` and ``max_steps`` are for an iterative solve, and None asks for their defaults."""


class Problem(Module, ABC):
    """A subclass says how to evaluate a point, how far it is from optimal, and what condition a solution meets."""

    eps: float = static(kw_only=True)  # the precision of the coarsest dtype in x and the value
    scales: Scales = dataclasses.field(default=None, kw_only=True)  # type: ignore[assignment]  # the loop fills it in

    @abstractmethod
    def value_and_gradient(self, x: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def optimality(self, point: AnyPoint) -> Array:
        """The measure that ``tol`` bounds, which is zero at a solution."""

    @abstractmethod
    def condition(self, point: AnyPoint) -> tuple[Condition, Array]:
        """The optimality condition at a solution, and its unknowns: ``x``, then any multipliers."""

    @property
    def takes_vmap(self) -> bool:
        """Whether the problem supports ``vmap``. If not, a batch of solves runs sequentially."""
        return True

    @property
    def rescales_optimality(self) -> bool:
        """Whether the optimality depends on the ``step`` of `Scales`, which a check measures afresh."""
        return False

    def merit(self, point: AnyPoint) -> Array:
        """The merit function, which ranks points. Lower is better."""
        return point.value

    def has_settled(self, point: AnyPoint, distance: Array) -> Array:
        """Whether a last step of this length makes a check worth its cost, and lets the check move the point."""
        size = self.typical_size(point)
        return distance <= self.accuracy * jnp.minimum(or_one(size), 1) + 2 * self.eps * size

    def may_be_solved(self, point: AnyPoint) -> Any:
        """Whether a run that ends here should have this point checked, even if an earlier one had a lower merit."""
        return False

    def diverges(self, point: AnyPoint) -> Array:
        """Whether the best point so far is diverging. This is asked at every step."""
        return jnp.bool_(False)

    def is_unbounded(self, point: AnyPoint) -> Array:
        """Whether the point proves that there is no minimum. This is asked only at checks, and may be costly."""
        return jnp.bool_(False)

    def final_status(self, point: AnyPoint, status: Array) -> Array:
        """Overrule the stopping rule, if the problem has a certificate of its own. This is asked once, at the end."""
        return status

    def inverse_curvature(self, point: AnyPoint) -> tuple[Array, int]:
        """The ``step`` of `Scales`, and the evaluations that it cost."""
        return jnp.ones_like(point.value), 0

    def feasible(self, x: Array) -> Array:
        """``x``, or its projection if it is outside the domain."""
        return x

    def solution(self, x: Array) -> PyTree:
        """The variables in the user's structure."""
        return x

    # The rest is the same for every problem.

    @property
    def accuracy(self) -> float:
        """The relative error in ``x`` that ``tol=None`` aims for."""
        return accuracy_for(self.eps)

    def evaluate(self, x: Array) -> AnyPoint:
        return Point.of(x, *self.value_and_gradient(x))

    def evaluate_trial(self, x: Array, origin: AnyPoint) -> tuple[Array, Array]:
        """Call `value_and_gradient` so that a trial outside the domain puts no NaN into an unrolled derivative."""
        return with_derivative_of(_evaluate_guarded, _evaluate_plainly, self, x, origin.x)

    def compare(self, origin: AnyPoint, x: Array, value: Array, gradient: Array) -> Trial:
        s = x - origin.x
        slope_init, slope, distance, x_norm, grad_norm = reductions(
            [origin.gradient * s, gradient * s], [abs(s), abs(x), abs(gradient)]
        )
        point = Point(x, value, gradient, x_norm, grad_norm)
        is_short = self.is_short(distance, origin)
        rounding = self.rounding(origin.value, is_short)
        # Near a solution values differ by rounding alone, and only slopes carry information (Hager and Zhang,
        # 2005). So take the change from the trapezoid rule wherever the values agree with it.
        difference = value - origin.value
        trapezoid = (slope_init + slope) / 2
        agrees = (abs(difference - trapezoid) <= rounding) & (value <= self.scales.value + rounding)
        change = jnp.where(point.finite, jnp.where(agrees, trapezoid, difference), jnp.inf)
        return Trial(origin, point, distance, slope_init, slope, change, rounding, is_short)

    def typical_size(self, point: AnyPoint) -> Array:
        """``max(‖x‖∞, min(‖x0‖∞, 1))``, the scale for changes in ``x``. The start keeps it from vanishing."""
        return jnp.maximum(point.x_norm, jnp.minimum(self.scales.x_norm, 1))

    def is_short(self, distance: Array, point: AnyPoint) -> Array:
        """Whether a step is so short that the function is quadratic along it, to working precision."""
        return distance <= self.eps**_SHORT_STEP_POWER * self.typical_size(point)

    def rounding(self, value: Array, is_short: Array) -> Array:
        """Estimate the rounding error in the change in value over one step.

        Cancellation inside ``fun`` can make that far more than the value's last digit. That is allowed for only
        over a short step, on which slopes can be trusted in its place.
        """
        last_digits = _VALUE_ROUNDINGS * self.eps
        cancellation = self.eps**_CANCELLATION_POWER * abs(value) + last_digits * abs(self.scales.value)
        return last_digits * abs(value) + jnp.where(is_short, cancellation, 0)


def _evaluate_plainly(problem: Problem, x: Array, fallback: Array) -> tuple[Array, Array]:
    return problem.value_and_gradient(x)


def _evaluate_guarded(problem: Problem, x: Array, fallback: Array) -> tuple[Array, Array]:
    # A rejected trial has a zero cotangent, but 0·NaN is NaN. So differentiate at a finite point in its place.
    finite = frozen(problem).evaluate(lax.stop_gradient(x)).finite
    value, gradient = problem.value_and_gradient(jnp.where(finite, x, fallback))
    return jnp.where(finite, value, jnp.nan), gradient


P = TypeVar("P", bound=Problem)
