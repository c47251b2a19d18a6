"""The conditions of Karush, Kuhn and Tucker: the sizes of their terms, and their linearisation."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import finite_part, inner, largest, or_one, reductions
from .._jax.module import PyTree, frozen
from .._linalg.checked import differentiable_solve, solve_budget
from .._linalg.nonsymmetric import Inverse, Operator
from .._linalg.operators import columns
from .problem import Condition, Linearisation
from .stopping.certificate import accuracy_for

if TYPE_CHECKING:
    from .constrained import Constrained

_ROUNDINGS = 4  # the error to expect in a sum, in units of eps times its largest term
_DIRECT_SIZE = 2000  # up to this many variables and rows the backward solve forms its matrix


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

    @property
    def multipliers(self) -> Array:
        return self.lagrangian / self.rows


class KKT(Condition):
    """``x = prox(x − s·∇L(x, y), s)``; an active row is on its bound; any other has no multiplier."""

    problem: "Constrained"
    reach: Array

    def aux(self, w: Array) -> PyTree:
        return self.problem.objective.aux(w[: self.problem.size])

    def linearise(self, w: Array, tol: Any, max_steps: Any) -> Linearisation:
        fixed, at, reach = frozen((self.problem, w, self.reach))
        sizes, (_, y), (_, rows) = fixed.sizes_at(at, reach), fixed.split(at), fixed.split(jax.grad(fixed.coupled)(at))
        is_pressed = abs(y) / sizes.multipliers > abs(rows - fixed.pressed_bounds(y)) / sizes.rows
        is_active, step = is_pressed | (fixed.lower == fixed.upper), sizes.variables / sizes.slopes
        if fixed.bounds(step) is None:  # the term ties the variables together
            step = jnp.min(step)

        def targets(problem: "Constrained") -> Array:
            return jnp.where(is_active, problem.pressed_bounds(y), 0)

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

        units = jnp.concatenate([sizes.variables, sizes.multipliers])
        inverse = _inverse(jacobian(KKT(fixed, reach), at), lax.stop_gradient(units), fixed.eps, tol, max_steps)
        product = jacobian(self, w).times
        return Linearisation(residual, lambda b: differentiable_solve(product, b, *inverse), envelope)


def _inverse(jacobian: Operator, units: Array, eps: float, tol: Any, max_steps: Any) -> Operator:
    """No equilibration can tell how the Hessian compares with the rows, so the unknowns are given their units."""
    scaled = jacobian.scaled(jnp.ones_like(units), units)
    if units.size <= _DIRECT_SIZE:
        inverse = Inverse.of(finite_part(columns(scaled.times, units)), eps).operator(eps)
    else:
        budget = solve_budget(max_steps, units.size)
        inverse = scaled.equilibrated_inverse(units, eps, tol, budget)
    return inverse.scaled(units, jnp.ones_like(units))
