"""The problem in standardised variables, and when Newton's method has solved it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.blocks import blocks
from .._core.minimization import Composite
from .._core.problem import Point
from .._core.result import Status, status_if
from .._core.stopping.certificate import accuracy
from .._core.stopping.rules import Iterate, Rule, Termination
from .._data.arrays import largest
from .._data.layout import Layout
from ._design import Units
from ._penalty import Penalty
from ._risk import Moments, Risk

_RESIDUAL_SHARE = 0.01  # of the accuracy, since the error in x is the residual over a curvature that may be small
_RESIDUAL_ROUNDINGS, _STALLED_ROUNDINGS = 4, 64
_STEP_ROUNDINGS = 16


class Typical(NamedTuple):
    """The scales of a built-in loss, at the best constant prediction."""

    slope: Array
    step: Array  # one over the curvature


class Standardised(Composite):
    """The risk plus the penalty. Its vector is ``theta``, ravelled: the coefficients, then any intercept."""

    risk: Risk | Moments
    regulariser: Penalty
    units: Units
    step: Array | None  # for the gradient mapping, if it is known without a pass over the data

    @staticmethod
    def of(risk: Risk | Moments, penalty: Penalty, units: Units, step: Array | None, theta: Array) -> "Standardised":
        parts = tuple(jnp.split(theta, penalty.shape[:1]))
        term, eps = blocks((penalty.term, None), parts), float(jnp.finfo(theta.dtype).eps)
        return Standardised(term, Layout.of(parts), risk, penalty, units, step, eps=eps)

    def theta(self, x: Array) -> Array:
        _, *outputs = self.regulariser.shape
        return x.reshape(-1, *outputs)

    def coef(self, x: Array) -> Array:
        """The part of ``theta`` on which the penalty acts."""
        width, *_ = self.regulariser.shape
        return self.theta(x)[:width]

    def scores(self, x: Array) -> Array:
        return self.risk.scores(self.theta(x))

    def smooth(self, x: Array) -> Array:
        return self.risk.value(self.scores(x)) + self.regulariser.smooth(self.coef(x))

    def optimality(self, point: Point) -> Array:
        """In the user's variables."""
        return largest(self.units.gradient(self.theta(self.gradient_mapping(point))))

    def solution(self, x: Array) -> tuple[Array, Array]:
        coef, intercept = self.units.outward(self.theta(x))
        # A shift of all the classes changes nothing.
        return coef, intercept - jnp.mean(intercept) if self.risk.couples_outputs else intercept

    def inverse_curvature(self, point: Point) -> tuple[Array, int]:
        if self.step is None or self.term is None:
            return super().inverse_curvature(point)
        return self.step, 0

    def is_unbounded(self, point: Point) -> Array:
        """A point that separates the classes, for example, can be scaled up for ever."""
        is_free = self.regulariser.largest_penalised_move(self.coef(point.x)) == 0
        return is_free & self.risk.is_recession_direction(self.scores(point.x), 0)

    def residual(self, point: Point) -> Array:
        """The optimality in standardised variables, in which no column counts for more than another."""
        return largest(self.gradient_mapping(point))


class NewtonTest(Rule[Standardised]):
    """Converged when the residual is negligible and the last Newton step was short, which costs nothing to check."""

    typical: Typical

    def may_have_converged(self, problem: Standardised, iterate: Iterate) -> Array:
        # Newton's method squares the error, so a step of √accuracy leaves an error of the accuracy.
        short = accuracy(problem) ** 0.5 * self.typical.slope * self.typical.step
        is_short = iterate.distance <= short + _STEP_ROUNDINGS * problem.eps * iterate.point.x_norm
        return is_short & self._is_stationary(problem, iterate.point, _RESIDUAL_ROUNDINGS)

    def check_convergence(self, problem: Standardised, iterate: Iterate, stalled: Array) -> Termination:
        is_at_rounding = stalled & self._is_stationary(problem, iterate.point, _STALLED_ROUNDINGS)
        return Termination(status_if(self.may_have_converged(problem, iterate) | is_at_rounding, Status.CONVERGED))

    def checks_once(self, problem: Standardised) -> bool:
        return True

    def _is_stationary(self, problem: Standardised, point: Point, roundings: int) -> Array:
        slope, step = self.typical
        rounding = problem.eps * (slope + point.x_norm / step)
        return problem.residual(point) <= _RESIDUAL_SHARE * accuracy(problem) * slope + roundings * rounding
