"""Detect a direction that the damping hides from Newton's method.

It has little more curvature than the damping, so the steps along it are short however far the solution is.
That is harmless along the null vector of collinear columns. It is not in two other cases:

- A few *heavy* rows hold most of the Hessian, by their weight, their Poisson mean or their size. Only the light rows
  determine the direction. The terms of their scores then do not cancel along it.
- The columns are only nearly collinear. The terms then cancel, but not down to rounding, and the risk has a slope.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point
from .._data.arrays import by_row, divide, largest, uniform_pattern
from .._jax.control import when
from ._problem import Standardised
from ._risk import Risk

_MAX_UNRESOLVED = 0.03  # the fraction of a unit move that the damping may hide
_FIRST_TRACE = _MAX_UNRESOLVED**3  # a fraction above this after one iteration is worth a second
_MAY_BE_COLLINEAR = _MAX_UNRESOLVED**2  # the Hessian's own rounding error can leave so small a fraction
_MOSTLY = 0.5  # the uncancelled fraction of its terms at which one changed score is evidence enough
_MAX_SCORE_CHANGE = 3e-3  # that the hidden part of the move may cause
_MANY = 0.25  # of the rows
_MIN_ENTRY = 1e-3  # of a direction, relative to its largest. Smaller ones may be the error of the solve
_MAX_UNCANCELLED = 1 / 16  # the mean fraction of a score's terms that is left along a nearly null vector


def has_light_rows(risk: Risk, scores: Array) -> Array:
    """Whether some row's curvature, with its weight, is far below the mean."""
    curvatures = risk.curvatures(scores).reshape(len(scores), -1).max(axis=1)
    limit = jnp.finfo(scores.dtype).eps ** 0.5 * jnp.mean(curvatures)
    return jnp.any((risk.weights > 0) & (curvatures < limit))


class HiddenMove(NamedTuple):
    """The part of a generic unit move that the damping hides."""

    move: Array  # shaped like theta
    sizes: Array  # of its entries, in the Jacobi scaling

    @staticmethod
    def of(
        problem: Standardised, point: Point, diagonal: Array, damping: Array, minimise_model: Callable[[Point], Array]
    ) -> "HiddenMove":
        """``H`` has this diagonal, and the damping adds ``D = diag(damping)`` to it.

        ``(H + D)⁻¹Dv`` is the part of a generic ``v`` along which ``H`` is below ``D``.
        It is the Newton step from a stationary point whose gradient has changed by ``−Dv``.
        Moves are measured in the Jacobi scaling, since an outlier on which the loss is flat can set a column's scale.
        """
        scales = jnp.sqrt(divide(diagonal, largest(diagonal)))
        length = jnp.maximum(largest(scales * point.x), 1)  # so that the step is not lost when it is added to x
        stationary_gradient = point.gradient - problem.gradient_mapping(point)

        def iterate(state: tuple[Array, Array]) -> tuple[Array, Array]:
            count, v = state
            gradient = stationary_gradient - length * damping * divide(v, largest(scales * v))
            return count + 1, (minimise_model(point._replace(gradient=gradient)) - point.x) / length

        def is_unfinished(state: tuple[Array, Array]) -> Array:
            """The first ``v`` may have little of the hidden direction by chance. If some shows, iterate once more."""
            count, v = state
            return (count < 2) & (largest(scales * v) > _FIRST_TRACE)

        _, v = lax.while_loop(is_unfinished, iterate, (jnp.int32(0), divide(uniform_pattern(point.x, 0), scales)))
        move = problem.theta(v)
        if problem.risk.couples_outputs:  # softmax ignores a common shift of the classes
            move -= jnp.mean(move, axis=1, keepdims=True)
        return HiddenMove(move, problem.theta(scales) * abs(move))

    @property
    def may_be_collinear(self) -> Array:
        return largest(self.sizes) > _MAY_BE_COLLINEAR

    def is_due_to_heavy_rows(self, risk: Risk) -> Array:
        """Whether the move changes scores, and their terms do not cancel."""
        move = jnp.where(self.sizes > _MIN_ENTRY * largest(self.sizes), self.move, 0)
        score_move = by_row(risk.weights > 0, abs(risk.design.times(move)))
        has_changed = score_move > _MAX_SCORE_CHANGE

        def does_not_cancel(_: Array) -> Array:
            terms = by_row(risk.weights > 0, risk.design.absolute().times(abs(move)))
            fractions = divide(score_move, terms)
            # The terms do cancel on the heavy rows, which may be nearly all of them.
            on_some_row = jnp.any(has_changed & (fractions > _MOSTLY))
            return on_some_row | (jnp.sum(fractions) > _MAX_UNCANCELLED * jnp.sum(terms > 0))

        # Heavy rows set the scale of each column, so a small move can still change the scores of many others.
        moves_many_scores = jnp.sum(has_changed) > _MANY * jnp.sum(score_move > 0)
        return when((largest(self.sizes) > _MAX_UNRESOLVED) | moves_many_scores, does_not_cancel, jnp.bool_(False))

    def undamped_step(self, risk: Risk, scores: Array) -> Array:
        """Newton's step for the risk along the move, or zero if rounding of the scores could explain the slope.

        The slope and the curvature come from the change in the scores. Those of the Hessian are lost in its rounding.
        """
        score_move = risk.design.times(self.move)
        terms = risk.design.absolute().times(abs(self.move))
        slopes = risk.loss._slopes(scores, risk.y)
        slope = risk.mean(slopes * score_move)
        rounding = jnp.finfo(scores.dtype).eps * risk.mean(abs(slopes) * terms)
        length = -divide(slope, jnp.sum(risk.curvatures(scores) * score_move**2))
        return jnp.where(abs(slope) > rounding, length, 0) * self.move.ravel()
