"""The problem ``min fun(x) + term(x)`` on one real vector."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, inner, largest, norm, or_one, reductions, signs
from .._jax.module import Module, PyTree, frozen
from .._jax.tracing import Traced
from .._linalg.operators import LinearMap
from .term import Term


class Point(NamedTuple):
    x: Array
    value: Array  # of fun + term
    gradient: Array  # of fun
    extent: Array  # the largest entry of x
    steepness: Array  # the largest entry of the gradient

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.steepness)


class Trial(NamedTuple):
    """A point that a solver asked for, measured against the current one, from which it is ``s`` away."""

    point: Point
    distance: Array  # the largest entry of s
    before: Array  # ∇fun·s at the current point
    after: Array  # ∇fun·s at this one
    short: Array
    rounding: Array  # how much of the change in value may be rounding error
    change: Array  # in value; inf if the point is not finite


class Problem(Module):
    """Everything that solvers, the stopping rules and the derivative rule know about a problem."""

    function: Traced  # x -> (value or residual vector, aux)
    term: Term | None
    eps: float = dataclasses.field(metadata={"static": True})  # of the coarsest dtype in x and the value
    least_squares: bool
    unrolled: bool  # whether the steps themselves will be differentiated
    layout: Any = dataclasses.field(default=None, metadata={"static": True})  # of the pytree behind the vector
    # The only hints of scale that a problem gives. `starting_at` fills them in.
    start_size: Any = None
    start_value: Any = None

    def starting_at(self, x0: Array) -> tuple["Problem", Point]:
        point = self.evaluate(x0)
        return dataclasses.replace(self, start_size=point.extent, start_value=point.value), point

    def residual(self, x: Array) -> Array:
        return self.function(x)[0]

    def aux(self, x: Array) -> PyTree:
        structure = self.function.outputs.children()[1]
        return self.function(x)[1] if structure.num_leaves else structure.unflatten([])

    def smooth(self, x: Array) -> Array:
        output = self.function(x)[0]
        return inner(output, output) / 2 if self.least_squares else output

    def penalty(self, x: Array) -> Any:
        return 0 if self.term is None else self.term._penalty(x)

    def prox(self, x: Array, step: Any) -> Array:
        return x if self.term is None else self.term.prox(x, step)

    def enter(self, x: Array) -> Array:
        return x if self.term is None else self.term._enter(x)

    def bounds(self, x: Array) -> tuple[Array, Array] | None:
        return None if self.term is None else self.term._bounds(x)

    def sample(self, x: Array, fallback: Array | None = None) -> tuple[Array, Array]:
        """The value and the gradient. If they may not be finite, ``fallback`` is a point where they are."""
        if self.unrolled and fallback is not None:
            # A rejected trial has a zero cotangent, and 0·NaN is NaN: keep it out of the derivative.
            finite = frozen(self).evaluate(lax.stop_gradient(x)).finite
            value, gradient = self.sample(jnp.where(finite, x, fallback))
            return jnp.where(finite, value, jnp.nan), gradient
        value, gradient = jax.value_and_grad(self.smooth)(x)
        return value if self.term is None else value + self.penalty(x), gradient

    def evaluate(self, x: Array, fallback: Array | None = None) -> Point:
        value, gradient = self.sample(x, fallback)
        return Point(x, value, gradient, *reductions([], [abs(x), abs(gradient)]))

    def attempt(self, x: Array, current: Point) -> Trial:
        return self.compare(x, *self.sample(x, current.x), current)

    def compare(self, x: Array, value: Array, gradient: Array, current: Point) -> Trial:
        s = x - current.x
        before, after, distance, *sizes = reductions(
            [current.gradient * s, gradient * s], [abs(s), abs(x), abs(gradient)]
        )
        point = Point(x, value, gradient, *sizes)
        short = self.is_short(distance, current)
        rounding = self.rounding(current.value, short)
        # Near a solution values differ by rounding alone, and only slopes carry information (Hager and Zhang,
        # 2005). So take the change from the trapezoid rule wherever the values agree with it.
        difference, trapezoid = value - current.value, (before + after) / 2
        agrees = (abs(difference - trapezoid) <= rounding) & (value <= self.start_value + rounding)
        change = jnp.where(agrees, trapezoid, difference)
        return Trial(point, distance, before, after, short, rounding, jnp.where(point.finite, change, jnp.inf))

    def residual_product(self, x: Array) -> tuple[Array, LinearMap]:
        """The residual, and products with its Jacobian. These too use reverse mode alone."""
        residual, pullback = jax.vjp(self.residual, x)
        pushforward = jax.vjp(lambda u: pullback(u)[0], residual)[1]
        return residual, lambda v: pushforward(v)[0]

    def hessian_product(self, x: Array) -> LinearMap:
        # Reverse over reverse, because forward mode cannot pass through a custom_vjp such as an ODE solve.
        pullback = jax.vjp(jax.grad(self.smooth), x)[1]
        return lambda v: pullback(v)[0]

    def curvature_product(self, point: Point) -> LinearMap:
        """``hessian_product`` for the stopping tests: finite, and defined wherever the gradient is."""
        try:
            product = self.hessian_product(point.x)
            jax.eval_shape(product, point.x)
        except (TypeError, ValueError, NotImplementedError):  # fun has one derivative only: use differences

            def product(v: Array) -> Array:
                h = divide(self.eps**0.5 * or_one(point.extent), largest(v))
                return divide(jax.grad(self.smooth)(point.x + h * v) - point.gradient, h)

        return lambda v: finite_part(product(v))

    def mapping_step(self, point: Point) -> Array:
        """The ``s`` of the gradient mapping: one over a typical curvature, but moving ``x`` at most its length.

        Without a term it must be 1, which `Face` relies on.
        """
        if self.term is None:
            return jnp.ones_like(point.value)
        problem, point = frozen((self, point))
        curvature = norm(problem.curvature_product(point)(signs(point.x))) / point.x.size**0.5
        inverse = jnp.maximum(curvature, largest(finite_part(point.gradient)) / or_one(point.extent))
        return lax.stop_gradient(1 / jnp.where(inverse > jnp.finfo(inverse.dtype).tiny, inverse, 1))

    def optimality(self, point: Point, step: Array) -> Array:
        if self.term is None:
            return point.steepness
        return self.term._optimality(point.x, point.gradient, step)

    def is_short(self, distance: Array, point: Point) -> Array:
        """Whether a step is so short that a cubic term in it is lost in rounding."""
        return distance <= self.eps ** (1 / 3) * self.size(point)

    def rounding(self, value: Array, short: Array) -> Array:
        """How much of a change in value over one step may be rounding error.

        Cancellation inside ``fun`` can make that far more than the value's last digit. That is allowed for only
        over a short step, on which slopes can be trusted in its place.
        """
        cancellation = self.eps**0.6 * abs(value) + 16 * self.eps * abs(self.start_value)
        return 16 * self.eps * abs(value) + jnp.where(short, cancellation, 0)

    def size(self, point: Point) -> Array:
        """What a change in ``x`` is small or large beside. The start keeps it from vanishing with ``x``."""
        return jnp.maximum(point.extent, jnp.minimum(self.start_size, 1))

    @property
    def accuracy(self) -> float:
        """What ``tol=None`` aims for."""
        return 1e-8 if self.eps < 1e-10 else max(1e-5, self.eps)

    @property
    def horizon(self) -> Array:
        """Iterates that descend further out than this are taken to be running off to infinity."""
        return jnp.maximum(self.start_size, 1) / self.eps**2
