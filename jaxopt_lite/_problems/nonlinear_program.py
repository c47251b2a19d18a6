"""The program ``min fun(x) + term(x)`` subject to ``lower <= c(x) <= upper``, with its Lagrangian and KKT matrix.

A *row* is one entry of ``c``. The Lagrangian is ``L(w) = fun(x) + y·c(x)``, where ``w = (x, y)``. So a multiplier is
positive on an upper bound and negative on a lower one, and

    ∇L = (∇fun + Jᵀy, c(x))        ∇²L = [[H, Jᵀ], [J, 0]]
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import AnyPoint, Problem
from .._data.arrays import clip, divide, finite_part, inner, or_one
from .._data.layout import Layout
from .._jax.module import PyTree, static
from .._linalg.equilibration import balanced_symmetric
from .._linalg.factor import Structure, stored
from .._linalg.operators import Dense, LinearMap, Matrix, Operator, columns, transposed
from .composite import Composite, Minimization


class NonlinearProgram(Problem):
    """The data and derivatives of a program. `Constrained` adds the measures that the loop needs."""

    objective: Composite
    function: Any  # c
    lower: Array
    upper: Array
    rows: Layout = static()
    coupling: Minimization | None = None  # y·c(x) with every mode of differentiation, if the function lacks some

    @property
    def size(self) -> int:
        """The number of variables, without the multipliers."""
        return sum(self.objective.layout.sizes)

    @property
    def takes_vmap(self) -> bool:
        return self.objective.takes_vmap and self.function.takes_vmap

    @property
    def is_equation(self) -> Array:
        return self.lower == self.upper

    def split(self, w: Array) -> list[Array]:
        """Split a vector into its entries for the variables and its entries for the rows."""
        return jnp.split(w, [self.size])

    def solution(self, w: Array) -> PyTree:
        return self.objective.solution(w[: self.size])

    def feasible(self, w: Array) -> Array:
        x, y = self.split(w)
        return jnp.concatenate([self.objective.feasible(x), y])

    def bounds(self, x: Array) -> tuple[Array, Array] | None:
        """The bounds of the variables, or None if the term is not a box."""
        return self.objective.box(x) if self.objective.term is None else self.objective.bounds(x)

    def all_bounds(self, x: Array) -> tuple[Array, Array]:
        """The lower and the upper bounds of the variables, followed by those of the rows."""
        x_lower, x_upper = self.objective.box(x)
        return jnp.concatenate([x_lower, self.lower]), jnp.concatenate([x_upper, self.upper])

    def excess(self, rows: Array) -> Array:
        """The signed violation of each row: positive above its upper bound, and negative below its lower one."""
        return rows - clip(rows, self.lower, self.upper)

    def bounds_by_sign(self, y: Array) -> Array:
        """The bound that the sign of each multiplier selects: the upper one where ``y > 0``, and else the lower."""
        return jnp.where(y > 0, self.upper, self.lower)

    def nearest_sides(self, rows: Array) -> Array:
        """Return −1 for each row that is nearer to its lower bound, and else 1."""
        return jnp.where(rows - self.lower < self.upper - rows, -1, 1).astype(rows.dtype)

    def distances_to_bounds(self, rows: Array) -> Array:
        """The distance from each row to its nearer bound, or 0 if it has none."""
        return finite_part(jnp.minimum(abs(rows - self.lower), abs(rows - self.upper)))

    def coupled(self, w: Array) -> Array:
        """``y·c(x)``. Its gradient in ``y`` gives the rows in a form that forward mode can always pass through."""
        x, y = self.split(w)
        return inner(y, self.function(x)) if self.coupling is None else self.coupling.smooth(w)

    def lagrangian(self, w: Array) -> Array:
        return self.objective.smooth(w[: self.size]) + self.coupled(w)

    def value_and_gradient(self, w: Array) -> tuple[Array, Array]:
        """The value of the objective, and ``∇L``."""
        value, gradient = self.objective.value_and_gradient(w[: self.size])
        return value, jnp.pad(gradient, (0, self.lower.size)) + jax.grad(self.coupled)(w)

    def stationarity(self, x: Array, gradient: Array, step: Any) -> Array:
        """The gradient mapping ``(x − prox(x − step·gradient, step)) / step``."""
        term = self.objective.term
        return gradient if term is None else term._gradient_mapping(x, gradient, jnp.asarray(step, x.dtype))

    def kkt_product(self, w: Array) -> LinearMap:
        """``v ↦ ∇²L·v``, with zeros in place of NaN and inf."""
        product = transposed(jax.grad(self.lagrangian), w)
        return lambda v: finite_part(product(v))

    def kkt_matrix(self, w: Array) -> Matrix:
        return stored(Operator.symmetric(self.kkt_product(w)), Structure.SYMMETRIC, w)

    def kkt_matrix_from_blocks(self, w: Array, hessian: Array, jacobian: Array) -> Matrix:
        """`kkt_matrix`, for a caller that has ``H`` and ``J`` already."""
        if not Structure.SYMMETRIC.stores(w.size):
            return Operator.symmetric(self.kkt_product(w))
        zeros = jnp.zeros((len(jacobian), len(jacobian)), jacobian.dtype)
        return Dense(jnp.block([[hessian, jacobian.T], [jacobian, zeros]]))

    def hessian_and_jacobian(self, w: Array) -> tuple[Array, Array]:
        product = self.kkt_product(w)
        x_columns = columns(lambda v: product(jnp.pad(v, (0, self.lower.size))), w[: self.size])
        hessian, jacobian = self.split(x_columns)
        return (hessian + hessian.T) / 2, jacobian

    def equilibrated(self, point: AnyPoint, is_active: Array) -> tuple[Matrix, Array]:
        """The KKT matrix, and its `equilibration`."""
        matrix = self.kkt_matrix(point.x)
        return matrix, self.equilibration(matrix, point, is_active)

    def equilibration(self, matrix: Matrix, point: AnyPoint, is_active: Array) -> Array:
        """The scale of each unknown that gives the KKT matrix rows of about unit norm, on the active set."""
        x, gradient = point.variables, point.primal_gradient
        lower, upper = self.objective.box(x)
        is_on_bound = jnp.where(gradient > 0, x <= lower, (gradient < 0) & (x >= upper))

        # Guess √(|wᵢ|/termsᵢ), the scale in which each unknown is as large as the terms of its own equation.
        magnitudes = abs(point.x)
        terms = matrix.magnitudes(point.x) + abs(point.gradient)
        from_own_terms = divide(jnp.sqrt(magnitudes), jnp.sqrt(terms))
        from_lagrangian = magnitudes * lax.rsqrt(or_one(inner(magnitudes, terms)))
        guess = jnp.where(terms > 0, from_own_terms, from_lagrangian)

        is_free = jnp.concatenate([~is_on_bound, is_active])
        x_scale, y_scale = self.split(balanced_symmetric(matrix, guess, is_free))
        return jnp.concatenate([1 / self.objective.shared_scale(1 / x_scale, x, gradient), y_scale])
