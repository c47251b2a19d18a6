"""The certificate: a point is a minimum if its Newton step, and the decrease that this promises, are negligible.

"Negligible" is measured, by nudging ``x`` and seeing what the value does. So nothing here changes when the objective
is scaled or shifted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._data.arrays import by_row, divide, finite_part, largest, or_one, sign_pattern
from ..minimization import Composite
from ..problem import Point, Problem
from .newton_step import NewtonStep

_FLOAT64_ACCURACY, _FLOAT32_ACCURACY = 1e-8, 1e-5

ROUNDING_MARGIN = 4  # on the value's rounding error, since the nudges are only a sample of it
VANISHING_SHARE = 0.05  # a variable is heading for zero if the Newton step takes more than this share off it
VANISHING_SIZE = 1e-3  # such a variable has no size of its own, and counts as this share of its start
PLATEAU_NUDGE = 0.03  # of a variable's size. If this changes the value by no more than rounding, x is on a plateau
# Near the minimum of x⁴, the decrease that a Newton step promises falls only as fast as the value itself. It counts as
# negligible below this share of the rise in value a short way to either side.
QUARTIC_SHARE = 1e-3


def accuracy(problem: Problem) -> float:
    """The relative error in ``x`` that ``tol=None`` aims for."""
    return accuracy_for(problem.eps)


def accuracy_for(eps: float) -> float:
    return _FLOAT64_ACCURACY if eps < np.finfo(np.float32).eps else max(_FLOAT32_ACCURACY, eps)


def resolution(problem: Problem, point: Point) -> Array:
    """The error in ``x`` that counts as solved: absolute above 1, relative below, and never under rounding."""
    size = problem.typical_size(point)
    return accuracy(problem) * jnp.minimum(or_one(size), 1) + 2 * problem.eps * size


class Nudges(NamedTuple):
    """Small moves of ``x``, a row for each, or the changes in value that they cause."""

    by_rounding: Array  # each variable moves by a few of its own roundings: samples of the noise in the value
    by_accuracy: Array  # each moves by the accuracy, as a share of its own size, so that its units do not matter
    plateau_test: Array  # only the variable that is furthest from its solution moves


def nudges(problem: Composite, point: Point, newton: NewtonStep) -> Nudges:
    x = point.x
    # Two patterns of signs. Rounding is sampled three times, with the first pattern at two lengths.
    patterns = jax.vmap(lambda seed: newton.tangent(sign_pattern(x, seed)))(jnp.array([1, 0, 1]))
    vanishing = x * newton.move < -VANISHING_SHARE * x * x
    sizes = abs(x) + VANISHING_SIZE * jnp.minimum(problem.scales.sizes, 1) * vanishing

    at_least_one = jnp.maximum(abs(x), 1)
    remaining = newton.remaining / at_least_one
    onwards = PLATEAU_NUDGE * at_least_one * jnp.where(newton.move < 0, -1, 1)
    return Nudges(
        by_rounding=by_row(problem.eps * jnp.array([1, 2, -3], x.dtype), abs(x) * patterns),
        by_accuracy=accuracy(problem) * sizes * patterns[:2],
        plateau_test=jnp.where(remaining == largest(remaining), onwards, 0)[None],
    )


class Certificate(NamedTuple):
    step_ratio: Array  # the Newton step over the resolution
    is_near: Array  # see `is_near_solution`
    decrease: Array  # that the Newton step promises
    rounding: Array  # the rounding error of the value
    negligible: Array  # a decrease that the accuracy asked for does not notice
    is_plateau: Array  # whether the variable that is furthest from its solution has no effect on the value

    @staticmethod
    def of(problem: Composite, point: Point, newton: NewtonStep, changes: Nudges) -> "Certificate":
        noise = largest(finite_part(changes.by_rounding))
        rounding = ROUNDING_MARGIN * (problem.eps * abs(point.value) + noise)
        return Certificate(
            step_ratio=divide(largest(newton.remaining), resolution(problem, point)),
            is_near=is_near_solution(problem, point, newton),
            decrease=newton.decrease + newton.flat_decrease,
            rounding=rounding,
            negligible=rounding + largest(finite_part(changes.by_accuracy)),
            is_plateau=abs(changes.plateau_test[0]) <= ROUNDING_MARGIN * rounding,
        )

    @property
    def holds(self) -> Array:
        return (self.step_ratio <= 1) & (self.decrease <= self.negligible)

    def holds_after_stall(self, rise: Array) -> Array:
        """The weaker test for a solver that can do no more, as at a singular or a noisy minimum.

        ``rise`` is how much the value goes up on both sides along a flat direction, as it does for ``x⁴``.
        """
        is_singular_minimum = self.decrease <= self.negligible + QUARTIC_SHARE * rise
        is_noisy_minimum = (self.decrease <= self.rounding) & ~self.is_plateau
        return jnp.where(self.is_near, is_singular_minimum, is_noisy_minimum)


def is_near_solution(problem: Composite, point: Point, newton: NewtonStep) -> Array:
    """Whether the Newton step is below the square root of the accuracy."""
    return largest(newton.remaining) <= resolution(problem, point) / accuracy(problem) ** 0.5
