"""Constraints as a penalty: the augmented Lagrangian (Rockafellar, 1974), and the violation alone."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._certificate.stationary import StationarySystem
from ..._core.problem import Scales
from ..._data.arrays import divide, inner, largest, norm, normalised, uniform_pattern
from ..._jax.module import updated
from ..._problems.composite import Composite
from ..._problems.constrained import Constrained

_STEP_SIZES = 1, 1e-1, 1e-2  # that `escape_move` tries along each direction
_CLEAR_DECREASE = 1e-3  # the least fraction of the violation that counts as a decrease


class NewtonTest(NamedTuple):
    is_minimum: Array  # whether the point is a local minimum of the violation
    exceeds_rounding: Array  # whether the violation there is more than rounding error
    newton_point: Array  # the point after a Newton step


class Violation(Composite):
    """``½ Σ penalties·excess²``, over the domain of the term."""

    problem: Constrained
    penalties: Array

    @classmethod
    def of(cls, problem: Constrained, *fields: Array) -> Self:
        """``fields`` are the penalties, and then those of a subclass."""
        objective = problem.objective
        return cls(objective.term, objective.layout, updated(problem, scales=None), *fields, eps=problem.eps)

    @property
    def takes_vmap(self) -> bool:
        return self.problem.takes_vmap

    def rows(self, x: Array) -> Array:
        problem = self.problem
        if problem.coupling is None:
            return problem.function(x)
        _, rows = problem.split(jax.grad(problem.coupled)(jnp.pad(x, (0, problem.lower.size))))
        return rows

    def smooth(self, x: Array) -> Array:
        excess = self.problem.excess(self.rows(x))
        return inner(self.penalties * excess, excess) / 2

    def newton_test(self, x: Array) -> NewtonTest:
        """Test for a local minimum: the quadratic model is convex and bounded below, and predicts little decrease."""
        point = self.evaluate(x)
        scales = Scales(point.x_norm, x, point.value, point.value)
        system = StationarySystem(updated(self, scales=scales), point, jnp.zeros_like(x))
        step = system.step(point)
        decrease = abs(inner(step.residual, step.move)) / 2
        null_space_slope = largest(system.remainder(step))
        is_bounded = step.is_solved | (null_space_slope <= self.accuracy * jnp.sqrt(point.value))
        is_convex = system.factor.negatives(self.hessian_eps**0.5) == 0

        rows = self.rows(x)
        violated_rows = jnp.sqrt(self.penalties) * rows * (self.problem.excess(rows) != 0)
        terms = largest(system.u) + largest(violated_rows)
        return NewtonTest(
            is_minimum=(decrease < _CLEAR_DECREASE * point.value) & is_bounded & is_convex,
            exceeds_rounding=jnp.sqrt(point.value) > self.eps**0.5 * terms,
            newton_point=system.moved(point, step.move),
        )

    def escape_move(self, x: Array, x_scale: Array) -> Array:
        """A move that clearly lowers the violation, down its gradient or off a stationary point. Zero if none does."""
        value, gradient = jax.value_and_grad(self.smooth)(x)
        perturbation = x_scale * (2 + uniform_pattern(x, 0))
        directions = _polyak_step(value, gradient), perturbation / 4, -perturbation / 4
        moves = jnp.stack([size * direction for direction in directions for size in _STEP_SIZES])
        values = jnp.nan_to_num(lax.map(lambda move: self.smooth(self.feasible(x + move)), moves), nan=jnp.inf)
        best = jnp.argmin(values)
        return jnp.where(values[best] < (1 - _CLEAR_DECREASE) * value, self.feasible(x + moves[best]) - x, 0)


class Augmented(Violation):
    """The augmented Lagrangian ``fun(x) + ½ Σ ρ·excess(c(x) + y/ρ)²``, where ``ρ`` is the penalties."""

    y: Array

    @property
    def data_size(self) -> int:
        return self.problem.objective.data_size

    def multipliers(self, x: Array) -> Array:
        """The first-order update ``ρ·excess(c(x) + y/ρ)``, with which the Lagrangian has this function's gradient."""
        return self.penalties * self.problem.excess(self.rows(x) + self.y / self.penalties)

    def smooth(self, x: Array) -> Array:
        y = self.multipliers(x)
        return self.problem.objective.smooth(x) + inner(y / self.penalties, y) / 2


def _polyak_step(value: Array, gradient: Array) -> Array:
    """``−2·value·gradient/‖gradient‖²``, which is exact if the value is half the square of one linear residual."""
    return -divide(2 * value, norm(gradient)) * normalised(gradient)
