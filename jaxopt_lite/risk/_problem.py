"""The standardised problem, and when it counts as solved."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point, Problem
from .._core.stopping import Automatic, Standing, Verdict, converged_if
from .._data.arrays import largest
from ._design import Units


class Standardised(Problem):
    """Its optimality is that of the user's variables."""

    units: Any = None
    shape: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})  # of the variables
    # Of the loss at the best constant prediction, if it is a built-in one: its typical slope, and 1 / curvature.
    slope: Any = None
    step: Any = None

    def mapping_step(self, point: Point) -> Array:
        return super().mapping_step(point) if self.step is None or self.term is None else self.step

    def _mapping(self, point: Point, step: Array) -> Array:
        return point.gradient if self.term is None else self.term._gradient_mapping(point.x, point.gradient, step)

    def optimality(self, point: Point, step: Array) -> Array:
        units: Units = self.units
        return largest(units.gradient(self._mapping(point, step).reshape(self.shape)))

    def residual_size(self, point: Point) -> Array:
        """The optimality in standardised variables, in which no column counts for more than another."""
        return largest(self._mapping(point, self.step))

    def noise(self, point: Point) -> Array:
        """The rounding error to expect in the value."""
        return 16 * self.eps * (jnp.abs(point.value) + self.slope * point.extent)


class Settled(Automatic):
    """Converged when the residual is negligible and the last Newton step was short, which costs nothing to check."""

    def decides_at_once(self, problem: Problem) -> bool:
        return True

    def due(self, problem: Any, at: Standing) -> Array:
        short = at.distance <= problem.accuracy**0.5 * problem.slope * problem.step + 16 * problem.eps * at.point.extent
        return short & self._balanced(problem, at.point, 4)

    def verdict(self, problem: Problem, at: Standing, stalled: Array) -> Verdict:
        return Verdict(converged_if(self.due(problem, at) | (stalled & self._balanced(problem, at.point, 64))))

    def _balanced(self, problem: Any, point: Point, roundings: int) -> Array:
        rounding = problem.eps * (problem.slope + point.extent / problem.step)
        return problem.residual_size(point) <= problem.accuracy / 100 * problem.slope + roundings * rounding
