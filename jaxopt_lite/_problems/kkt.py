"""The conditions of Karush, Kuhn and Tucker, linearised on the active set for implicit differentiation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._core.problem import Condition, Linearisation
from .._data.arrays import inner
from .._jax.backend import one_matrix_at_a_time
from .._jax.control import in_turn
from .._jax.module import PyTree, frozen, split
from .._jax.platform import is_cpu
from .._linalg.checked import differentiable_solve, inverse
from .._linalg.factor import Structure, stored
from .._linalg.operators import LinearMap, Operator
from .._linalg.spectrum import EPS_MARGIN
from .nonlinear_program import NonlinearProgram

_MAX_BATCHED_SIZE = 16  # up to this many unknowns, a batch of KKT matrices stays in the cache


class KKTConditions(Condition):
    """``x = prox(x − s·∇ₓL(x, y), s)``, with ``cᵢ(x) = bound`` for an active row and ``yᵢ = 0`` for any other."""

    problem: NonlinearProgram
    sides: Array  # a guess at the active set: −1 or 1 for each variable and row on its lower or upper bound, else 0

    def aux(self, w: Array) -> PyTree:
        return self.problem.objective.aux(w[: self.problem.size])

    def linearise(self, w: Array, tol: Any, max_steps: Any) -> Linearisation:
        fixed_problem, fixed_w, sides = frozen((self.problem, w, self.sides))
        # Under vmap, a CPU forms large matrices for one member at a time.
        is_large = is_cpu() and w.size > _MAX_BATCHED_SIZE
        find_active_set = in_turn(_ActiveSet.of) if is_large else _ActiveSet.of
        active = find_active_set(fixed_problem, fixed_w, sides)
        gradient = jax.grad(self.problem.lagrangian)(w)[: fixed_problem.size]

        def envelope(moved: KKTConditions, w: Array) -> Array:
            problem = moved.problem
            x, y = problem.split(w)
            term = problem.objective.envelope_of_term(x, gradient, active.step)
            return problem.lagrangian(w) - inner(y, active.bounds(problem)) + term

        def solver(is_transposed: bool) -> LinearMap:
            arrays, skeleton = split((active, fixed_problem, fixed_w, tol, max_steps))

            def solve(arrays: list[Array], b: Array) -> Array:
                operator = _ActiveSet.inverse(*skeleton.fill(arrays))
                return (operator.T if is_transposed else operator).times(b)

            return functools.partial(one_matrix_at_a_time(solve) if is_large else solve, arrays)

        product = active.jacobian(self.problem, w).times
        return Linearisation(
            residual=lambda moved, w: -active.residual(moved.problem, w),
            solve=lambda b: differentiable_solve(product, b, solver(is_transposed=False), solver(is_transposed=True)),
            envelope=envelope,
        )


class _ActiveSet(NamedTuple):
    """The KKT conditions as equations, near one solution."""

    sides: Array  # −1 or 1 for each row on its lower or upper bound, else 0
    step: Array  # of the gradient mapping, for each variable
    scale: Array  # of each unknown

    @staticmethod
    def of(problem: NonlinearProgram, w: Array, guess: Array) -> "_ActiveSet":
        point = problem.evaluate(w)
        x_sides, row_sides = problem.split(guess)
        matrix, scale = problem.equilibrated(point, row_sides != 0)

        # A row with a zero multiplier counts as active if it is on its bound, as a variable does.
        rows = point.rows
        _, terms = problem.split(matrix.magnitudes(w))
        nearest = problem.nearest_sides(rows)
        is_on_bound = abs(rows - problem.bounds_by_sign(nearest)) <= EPS_MARGIN * problem.eps * terms
        row_sides = jnp.where(row_sides == 0, is_on_bound * nearest, row_sides)

        step = scale[: problem.size] ** 2
        if problem.bounds(step) is not None:
            # With a tiny step, the prox clips only a variable that is on its bound. With a huge one, it also clips
            # a variable that an interior point found to be active, but left just inside.
            step *= jnp.where(x_sides == 0, problem.eps**0.5, problem.eps**-0.5)
        return _ActiveSet(row_sides, step, scale)

    def bounds(self, problem: NonlinearProgram) -> Array:
        """The bound of each active row, and 0 for the others."""
        return jnp.where(self.sides != 0, problem.bounds_by_sign(self.sides), 0)

    def residual(self, problem: NonlinearProgram, w: Array) -> Array:
        x, y = problem.split(w)
        gradient, rows = problem.split(jax.grad(problem.lagrangian)(w))
        # Written as a gradient mapping, so that the identity does not swamp small curvatures.
        stationarity = problem.stationarity(x, gradient, self.step)
        return jnp.concatenate([stationarity, jnp.where(self.sides != 0, self.bounds(problem) - rows, -y)])

    def jacobian(self, problem: NonlinearProgram, w: Array) -> Operator:
        return Operator.of(functools.partial(self.residual, problem), w)

    def inverse(self, problem: NonlinearProgram, w: Array, tol: Any, max_steps: Any) -> Operator:
        ones = jnp.ones_like(w)
        matrix = stored(self.jacobian(problem, w).scaled(ones, self.scale), Structure.SYMMETRIC, w)
        return inverse(matrix, Structure.GENERAL, w, problem.eps, tol, max_steps).scaled(self.scale, ones)
