"""Find a recession direction near a Newton step, as there is if the classes are separated (Albert and Anderson, 1984).

A row's *gain* along a direction is the growth of its margin. For Poisson it is −move where y = 0, else −|move|.
A ray has no negative gain, and some positive one.
The rows with no gain are *tied*: they lie on the separating plane.
Along a ray, each Newton step gains about 1 on the nearest of the other rows, since the loss has an exponential tail.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import by_row, divide, largest, uniform_pattern
from .._jax.control import when
from ._design import Scaling
from ._problem import Standardised
from ._risk import Risk

_NEGLIGIBLE_GAIN = 0.01  # relative to the gain of the other rows
_MIN_SCORE_MOVE = 0.01  # a step that moves no score by this much is along no ray
_MIN_CURVATURE = 0.01  # of a tied row, relative to the largest
_TRIGGER_RTOL = 1e-4  # scores that recede to this tolerance are tested even while the value still falls
_ROUNDINGS = 16  # the relative rounding error of a product with the data, in multiples of eps
_PENALISED_FRACTION = 0.1  # times √accuracy. A move counts as unpenalised if a smaller fraction of it is penalised


class Recession(NamedTuple):
    counts_as_progress: Array  # whether the scores recede: along a ray, or until an outlier's loss has died away
    is_likely: Array  # whether a direction is a ray but for negligible gains
    is_proved: Array  # whether it is one to the accuracy


class _TiedRows(NamedTuple):
    shares: Array  # their weights, which sum to 1 unless no row is tied
    magnitudes: Array  # each column's root mean square on them
    spreads: Array  # an estimate of each column's standard deviation on them, which is 0 if it is constant

    @staticmethod
    def of(risk: Risk, scaling: Scaling, scores: Array, is_tied: Array) -> "_TiedRows":
        # An outlier far from the plane may also have no gain. Its curvature is tiny, so leave such rows out.
        curvatures = is_tied * risk.curvatures(scores).reshape(len(scores), -1).max(axis=1)
        curvatures *= curvatures > _MIN_CURVATURE * jnp.max(curvatures)
        shares = divide(curvatures, jnp.sum(curvatures))
        rounding = _ROUNDINGS * jnp.finfo(shares.dtype).eps
        means = risk.design.transposed_times(shares)
        squares = risk.design.squares(shares)
        # Shrink the mean square, so that a variance which cancels comes out as 0, and not as noise.
        by_moments = jnp.sqrt(jnp.maximum((1 - rounding**0.5) * squares - means**2, 0))

        # A small spread cancels in the moments. A random probe that sums to zero still sees it.
        probe = jnp.sqrt(shares) * uniform_pattern(shares, 0)  # whose norm is of order 1
        probe -= shares * jnp.sum(probe)
        spreads = jnp.maximum(by_moments, abs(risk.design.transposed_times(probe)))

        origins = 0 if scaling.origin is None else jnp.append(scaling.origin / scaling.scale, 0)
        is_constant = spreads <= rounding * (abs(means) + abs(origins))
        return _TiedRows(shares, jnp.sqrt(squares), jnp.where(is_constant, 0, spreads))


def seek_ray(
    problem: Standardised, scores: Array, move: Array, score_move: Array, is_flat: Array, pins_coef: bool
) -> Recession:
    """Test a move from the point with these scores. ``is_flat`` says that the value hardly fell along it."""
    no = jnp.bool_(False)
    if not problem.may_have_rays:
        return Recession(no, no, no)
    risk = cast(Risk, problem.risk)
    penalised_move = problem.penalised_part(move)
    free_move = problem.theta(move - penalised_move)
    is_unpenalised = largest(penalised_move) <= _PENALISED_FRACTION * problem.accuracy**0.5 * largest(move)
    if pins_coef:  # Only the intercept can recede, and it moves all rows alike.
        intercept_move = free_move[-1]
        is_ray = is_unpenalised & risk.scores_recede(jnp.broadcast_to(intercept_move, scores.shape), problem.accuracy)
        return Recession(is_ray, is_ray, is_ray)

    do_scores_move = largest(score_move) > _MIN_SCORE_MOVE
    counts_as_progress = is_unpenalised & do_scores_move & risk.scores_recede(score_move, _NEGLIGIBLE_GAIN)
    moves_without_descent = is_flat & do_scores_move
    is_worth_testing = is_unpenalised & (moves_without_descent | risk.scores_recede(score_move, _TRIGGER_RTOL))
    is_likely, is_proved = when(is_worth_testing, lambda _: _verdicts(problem, risk, scores, free_move), (no, no))
    return Recession(counts_as_progress | is_likely, is_likely, is_proved)


def _verdicts(problem: Standardised, risk: Risk, scores: Array, step: Array) -> tuple[Array, Array]:
    """Return ``(is_likely, is_proved)`` for the candidate rays near a step that the penalty does not resist."""
    if risk.couples_outputs:  # softmax ignores a common shift of the classes
        step -= jnp.mean(step, axis=1, keepdims=True)
    row_gains = abs(risk.gains(risk.design.times(step))).max(axis=1)

    def test(typical_gain: Array) -> tuple[Array, Array]:
        negligible = _NEGLIGIBLE_GAIN * typical_gain
        tied = _TiedRows.of(risk, problem.scaling, scores, row_gains <= negligible)
        return _is_ray(problem, risk, _candidate_ray(problem, risk, step, tied, negligible), tied)

    # The typical gain is about 1, unless the step is long, and the largest may be an outlier's.
    # So try 1, √largest and the largest.
    most = jnp.max(row_gains)
    is_likely, is_proved = lax.map(test, jnp.minimum(most, most ** jnp.array([0, 0.5, 1], most.dtype)))
    return jnp.any(is_likely), jnp.any(is_proved)


def _candidate_ray(problem: Standardised, risk: Risk, step: Array, tied: _TiedRows, negligible: Array) -> Array:
    """Zero the coefficients that only fine-tune the tied rows: whose columns vary on them, but hardly move them."""
    # An entry's own size says nothing, since an outlier may have set its scale.
    effects = by_row(tied.magnitudes, abs(step))
    is_kept = (effects > negligible) | by_row(tied.spreads == 0, step != 0)
    direction = jnp.where(is_kept, step, 0)
    if problem.scaling.origin is not None:  # Choose the intercept so that the plane passes through the tied rows.
        direction = direction.at[-1].set(0)
        tied_score = jnp.sum(by_row(tied.shares, risk.design.times(direction)), axis=0)
        direction = direction.at[-1].set(jnp.where(jnp.any(tied.shares > 0), -tied_score, step[-1]))
    return direction


def _is_ray(problem: Standardised, risk: Risk, direction: Array, tied: _TiedRows) -> tuple[Array, Array]:
    """Return ``(is_likely, is_proved)``. Each row has its own scale, since an outlier may have the largest gain."""
    score_move = risk.design.times(direction)
    gains = risk.gains(score_move)
    absolute_sums = risk.design.absolute().times(abs(direction)).reshape(len(gains), -1).max(axis=1, keepdims=True)
    tied_spread = jnp.max(jnp.sum(by_row(tied.spreads, abs(direction)), axis=0))
    row_scales = abs(gains).max(axis=1, keepdims=True) + tied_spread
    tolerances = min(_NEGLIGIBLE_GAIN, problem.accuracy**0.5) * row_scales + _ROUNDINGS * problem.eps * absolute_sums
    is_likely = jnp.any(gains > tolerances) & jnp.all(gains >= -tolerances)
    return is_likely, is_likely & risk.scores_recede(score_move, problem.accuracy)
