"""The conditions of Karush, Kuhn and Tucker: the sizes of their terms, and their linearisation."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.problem import Condition, Linearisation, accuracy_for
from .._data.arrays import inner, largest, or_one, reductions
from .._jax.backend import one_matrix_at_a_time
from .._jax.control import in_turn
from .._jax.module import PyTree, frozen, split
from .._jax.platform import is_cpu
from .._linalg.checked import differentiable_solve, inverse
from .._linalg.factor import Structure, stored
from .._linalg.operators import LinearMap, Operator
from .._linalg.spectrum import FLAT

if TYPE_CHECKING:
    from .constrained import Constrained

_MAX_TOGETHER = 16  # unknowns, up to which a batch of matrices stays in the cache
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
        # Under vmap, a CPU forms large matrices for one member at a time.
        is_large = is_cpu() and w.size > _MAX_TOGETHER
        active = (in_turn(_ActiveSet.of) if is_large else _ActiveSet.of)(fixed, at, guess)
        slopes = jax.grad(self.problem.lagrangian)(w)[: fixed.size]

        def envelope(moved: KKT, w: Array) -> Array:
            problem, (x, y) = moved.problem, fixed.split(w)
            of_term = problem.objective.envelope_of_term(x, slopes, active.step)
            return problem.lagrangian(w) - inner(y, active.targets(problem)) + of_term

        def solver(is_transposed: bool) -> LinearMap:
            arrays, skeleton = split((active, fixed, at, tol, max_steps))

            def solve(arrays: list[Array], b: Array) -> Array:
                found = _ActiveSet.inverse(*skeleton.fill(arrays))
                return (found.T if is_transposed else found).times(b)

            return functools.partial(one_matrix_at_a_time(solve) if is_large else solve, arrays)

        product = active.jacobian(self.problem, w).times
        return Linearisation(
            residual=lambda moved, w: -active.residual(moved.problem, w),
            solve=lambda b: differentiable_solve(product, b, solver(False), solver(True)),
            envelope=envelope,
        )


class _ActiveSet(NamedTuple):
    """The KKT conditions as equations, near one solution."""

    sides: Array  # of the rows, as in `Details`
    step: Array  # of the gradient mapping, for each variable
    units: Array  # of the unknowns

    @staticmethod
    def of(problem: "Constrained", w: Array, guess: Array) -> "_ActiveSet":
        point, (of_x, sides) = problem.evaluate(w), problem.split(guess)
        matrix, units = problem.equilibrated(point, sides != 0)
        # A row with a zero multiplier counts as active if it is on its bound, as a variable does.
        (_, rows), (_, terms) = problem.split(point.gradient), problem.split(matrix.magnitudes(w))
        nearest = problem.nearest_sides(rows)
        is_on_bound = abs(rows - problem.pressed_bounds(nearest)) <= FLAT * problem.eps * terms
        step = units[: problem.size] ** 2
        if problem.bounds(step) is not None:  # A variable is held if it is on its bound, or an interior point says so
            step *= jnp.where(of_x == 0, problem.eps**0.5, problem.eps**-0.5)
        return _ActiveSet(jnp.where(sides == 0, is_on_bound * nearest, sides), step, units)

    def targets(self, problem: "Constrained") -> Array:
        return jnp.where(self.sides != 0, problem.pressed_bounds(self.sides), 0)

    def residual(self, problem: "Constrained", w: Array) -> Array:
        (x, y), (slopes, rows) = problem.split(w), problem.split(jax.grad(problem.lagrangian)(w))
        # Written as a gradient mapping, so that the identity does not swamp small curvatures.
        stationarity = problem.stationarity(x, slopes, self.step)
        return jnp.concatenate([stationarity, jnp.where(self.sides != 0, self.targets(problem) - rows, -y)])

    def jacobian(self, problem: "Constrained", w: Array) -> Operator:
        return Operator.of(functools.partial(self.residual, problem), w)

    def inverse(self, problem: "Constrained", w: Array, tol: Any, max_steps: Any) -> Operator:
        ones = jnp.ones_like(w)
        matrix = stored(self.jacobian(problem, w).scaled(ones, self.units), Structure.SYMMETRIC, w)
        return inverse(matrix, Structure.GENERAL, w, problem.eps, tol, max_steps).scaled(self.units, ones)
