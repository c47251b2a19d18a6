"""The conditions of Karush, Kuhn and Tucker: the sizes of their terms, and their linearisation."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._data.arrays import inner, largest, or_one, reductions
from .._jax.module import PyTree, frozen
from .._linalg.checked import differentiable_solve, inverse
from .._linalg.factor import Structure, stored
from .._linalg.operators import Operator
from .._linalg.spectrum import FLAT
from .problem import Condition, Linearisation, accuracy_for

if TYPE_CHECKING:
    from .constrained import Constrained

_ROUNDINGS = 4  # the error to expect in a sum, in units of eps times its largest term


def rounding_share(eps: float) -> float:
    """What is this share of a large term cannot be known to the accuracy that is aimed for."""
    return min(_ROUNDINGS * eps / accuracy_for(eps), 1)


def rounding_allowance(rounding: Array, size: Array, eps: float) -> Array:
    """For the rounding in other terms. It must not hide the whole of a term of this size."""
    return jnp.minimum(rounding, size * eps**-0.25)


class Sizes(NamedTuple):
    """What each residual is large or small beside."""

    variables: Array
    slopes: Array  # of the Lagrangian
    rows: Array
    value: Array

    @staticmethod
    def of(variables: Array, slopes: Array, forces: Array, rows: Array, penalty: Any, y: Array, eps: float) -> "Sizes":
        """``slopes`` are those of ``fun``, and ``forces`` those that the constraints add. ``penalty`` is the term's."""
        share, totals = rounding_share(eps), slopes + forces
        value, steepest, most = reductions([slopes * variables], [slopes, totals])
        floor = jnp.where(slopes > 0, rounding_allowance(share * most, slopes, eps), share * most)
        floor = jnp.where(steepest > 0, floor, 1)  # a constant objective has no scale
        value = or_one(value + penalty)
        rounding = rounding_allowance(share * inner(abs(y), rows), value, eps)
        return Sizes(variables, jnp.maximum(totals, floor), or_one(rows), value + rounding)

    @property
    def lagrangian(self) -> Array:
        """The most by which one variable changes it."""
        return largest(self.slopes * self.variables)

    @property
    def step(self) -> Array:
        """Of a gradient mapping, where one has to serve all the variables."""
        return largest(self.variables) / largest(self.slopes)


class KKT(Condition):
    """``x = prox(x − s·∇L(x, y), s)``; an active row is on its bound; any other has no multiplier."""

    problem: "Constrained"
    sides: Array  # as in `Details`

    def aux(self, w: Array) -> PyTree:
        return self.problem.objective.aux(w[: self.problem.size])

    def linearise(self, w: Array, tol: Any, max_steps: Any) -> Linearisation:
        fixed, at, guess = frozen((self.problem, w, self.sides))
        point, (of_x, sides) = fixed.evaluate(at), fixed.split(guess)
        matrix, units = fixed.equilibrated(point, sides != 0)
        # A row with a zero multiplier counts as active if it is on its bound, as a variable does.
        (_, rows), (_, terms) = fixed.split(point.gradient), fixed.split(matrix.magnitudes(at))
        nearest = fixed.nearest_sides(rows)
        is_on_bound = abs(rows - fixed.pressed_bounds(nearest)) <= FLAT * fixed.eps * terms
        sides = jnp.where(sides == 0, is_on_bound * nearest, sides)
        is_active = sides != 0
        step = units[: fixed.size] ** 2
        if fixed.bounds(step) is not None:  # a variable is held if it is on its bound, or if an interior point says so
            step *= jnp.where(of_x == 0, fixed.eps**0.5, fixed.eps**-0.5)

        def targets(problem: "Constrained") -> Array:
            return jnp.where(is_active, problem.pressed_bounds(sides), 0)

        def residual(moved: KKT, w: Array) -> Array:
            problem = moved.problem
            (x, y), (slopes, rows) = problem.split(w), problem.split(jax.grad(problem.lagrangian)(w))
            # Written as a gradient mapping, so that the identity does not swamp small curvatures.
            stationarity = problem.stationarity(x, slopes, step)
            return jnp.concatenate([-stationarity, jnp.where(is_active, rows - targets(problem), y)])

        slopes = jax.grad(self.problem.lagrangian)(w)[: fixed.size]

        def envelope(moved: KKT, w: Array) -> Array:
            problem, (x, y) = moved.problem, fixed.split(w)
            of_term = problem.objective.envelope_of_term(x, slopes, step)
            return problem.lagrangian(w) - inner(y, targets(problem)) + of_term

        def jacobian(condition: KKT, w: Array) -> Operator:
            return Operator.of(lambda w: -residual(condition, w), w)

        ones, scaled = jnp.ones_like(units), jacobian(KKT(fixed, guess), at).scaled(jnp.ones_like(units), units)
        found = inverse(stored(scaled, Structure.SYMMETRIC, at), Structure.GENERAL, at, fixed.eps, tol, max_steps)
        product = jacobian(self, w).times
        return Linearisation(residual, lambda b: differentiable_solve(product, b, *found.scaled(units, ones)), envelope)
