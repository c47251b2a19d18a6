"""Constraints as a penalty: the augmented Lagrangian (Rockafellar, 1974), and the violation alone."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._certificate.system import StationarySystem
from ..._core.problem import Scales
from ..._data.arrays import divide, inner, largest, norm, normalised, uniform_pattern
from ..._jax.module import updated
from ..._problems.composite import Composite
from ..._problems.constrained import Constrained

_LENGTHS = 1, 1e-1, 1e-2  # of a move that looks for a lower violation
_CLEARLY = 1e-3  # the share of the violation that it has to remove


class Violation(Composite):
    """``½ Σ penalties·excess²``, over the domain of the term."""

    problem: Constrained
    penalties: Array

    @classmethod
    def of(cls, problem: Constrained, *fields: Array) -> Self:
        objective = problem.objective
        return cls(objective.term, objective.layout, updated(problem, scales=None), *fields, eps=problem.eps)

    @property
    def takes_vmap(self) -> bool:
        return self.problem.takes_vmap

    def rows(self, x: Array) -> Array:
        if (problem := self.problem).coupling is None:
            return problem.function(x)
        _, rows = problem.split(jax.grad(problem.coupled)(jnp.pad(x, (0, problem.lower.size))))
        return rows

    def smooth(self, x: Array) -> Array:
        excess = self.problem.excess(self.rows(x))
        return inner(self.penalties * excess, excess) / 2

    def newton_test(self, x: Array) -> tuple[Array, Array, Array]:
        """Whether ``x`` is a local minimum, whether the value is beyond rounding, and the point after a Newton step.

        At a minimum the quadratic model gains little, and has no negative curvature and no slope without curvature.
        """
        point = self.evaluate(x)
        system = StationarySystem(
            updated(self, scales=Scales(point.x_norm, abs(x), point.value, point.value)), point, jnp.zeros_like(x)
        )
        step = system.step(point)
        gain = abs(inner(step.residual, step.move)) / 2
        slope = largest(system.remainder(step))
        is_consistent = step.is_solved | (slope <= self.accuracy * jnp.sqrt(point.value))
        is_convex = system.factor.negatives(self.hessian_eps**0.5) == 0
        terms = largest(system.u) + largest(
            jnp.sqrt(self.penalties) * self.rows(x) * (self.problem.excess(self.rows(x)) != 0)
        )
        is_large = jnp.sqrt(point.value) > self.eps**0.5 * terms
        return (gain < _CLEARLY * point.value) & is_consistent & is_convex, is_large, system.moved(point, step.move)

    def way_down(self, x: Array, sizes: Array) -> Array:
        """A move that clearly lowers it, along its gradient or off a level point. Zero if none of those does."""
        value, gradient = jax.value_and_grad(self.smooth)(x)
        steepest, aside = _polyak_step(value, gradient), sizes * (2 + uniform_pattern(x, 0))
        moves = jnp.stack([length * way for way in (steepest, aside / 4, -aside / 4) for length in _LENGTHS])
        values = jnp.nan_to_num(lax.map(lambda move: self.smooth(self.feasible(x + move)), moves), nan=jnp.inf)
        best = jnp.argmin(values)
        return jnp.where(values[best] < (1 - _CLEARLY) * value, self.feasible(x + moves[best]) - x, 0)


class Augmented(Violation):
    y: Array

    @property
    def data_size(self) -> int:
        return self.problem.objective.data_size

    def multipliers(self, x: Array) -> Array:
        """Those with which the Lagrangian has the same gradient."""
        return self.penalties * self.problem.excess(self.rows(x) + self.y / self.penalties)

    def smooth(self, x: Array) -> Array:
        y = self.multipliers(x)
        return self.problem.objective.smooth(x) + inner(y / self.penalties, y) / 2


def _polyak_step(value: Array, gradient: Array) -> Array:
    """The step down the gradient that would take half of one square to zero."""
    return -divide(2 * value, norm(gradient)) * normalised(gradient)
