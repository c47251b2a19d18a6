"""Detect a direction that a few heavy rows hide from Newton's method.

A row is heavy if its weight, or its Poisson mean, gives it far more curvature than others have.
A direction that only the light rows determine can then have less curvature than the damping.
The steps along it are short however far the solution is, as they are along the null vector of collinear columns.
Unlike that null vector, it changes the scores.
"""

from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._data.arrays import by_row, norm, uniform_pattern
from ._problem import Standardised
from ._risk import Risk

_ITERATIONS = 3
_MAX_HIDDEN = 1e-3  # the fraction of a direction that they leave if its curvature is ten times the damping


def has_light_rows(risk: Risk, scores: Array) -> Array:
    curvatures = risk.curvatures(scores).reshape(len(scores), -1).max(axis=1)
    limit = jnp.finfo(scores.dtype).eps ** 0.5 * jnp.mean(curvatures)
    return jnp.any((risk.weights > 0) & (curvatures < limit))


def hides_a_direction(
    problem: Standardised, point: Point, scores: Array, damping: Array, minimise_model: Callable[[Point], Array]
) -> Array:
    """Whether inverse iteration from a generic vector leaves a part that moves the scores.

    With the damping ``D``, each iteration ``v ← (H + D)⁻¹Dv`` keeps the part along which ``H`` is below ``D``.
    It is the Newton step from a stationary point whose gradient has changed by ``−Dv``.
    """
    risk = cast(Risk, problem.risk)
    v = uniform_pattern(point.x, 0)
    diagonal = risk.design.squares(risk.curvatures(scores)).ravel()
    stationary_gradient = point.gradient - problem.gradient_mapping(point)

    def iterate(_: Array, v: Array) -> Array:
        return minimise_model(point._replace(gradient=stationary_gradient - damping * diagonal * v)) - point.x

    hidden = lax.fori_loop(0, _ITERATIONS, iterate, v)

    def score_change(move: Array) -> Array:
        """The root mean square, in which every row with a weight counts alike."""
        change = risk.design.times(problem.theta(move))
        if risk.couples_outputs:  # softmax ignores a common shift of the classes
            change -= jnp.mean(change, axis=1, keepdims=True)
        return norm(by_row(risk.weights > 0, change).ravel()) / jnp.sqrt(jnp.sum(risk.weights > 0))

    # A standardised column has unit size on the heavy rows. One that is far larger on the others must not set the scale.
    per_direction = jnp.minimum(score_change(v) / v.size**0.5, 1)
    return score_change(hidden) > _MAX_HIDDEN * per_direction
