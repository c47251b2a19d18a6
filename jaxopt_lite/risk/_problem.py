"""The problem in standardised variables, and the stopping rule of Newton's method on it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.blocks import blocks
from .._core.problem import Point
from .._core.result import Status, status_if
from .._core.stopping.rules import Iterate, Rule, Termination
from .._data.arrays import by_row, divide, largest, or_one
from .._data.layout import Layout
from .._jax.control import when
from .._jax.module import frozen
from .._problems.composite import Composite
from ..losses import Squared
from ._design import Scaling
from ._penalty import Penalty
from ._risk import Moments, Risk

_RESIDUAL_FRACTION = 0.01  # of the accuracy, since the error in x is the residual over a curvature that may be small
# Allowances for rounding error, in multiples of eps.
_RESIDUAL_ROUNDINGS = 4
_STALLED_ROUNDINGS = 64
_STEP_ROUNDINGS = 16
_GAP_ROUNDINGS = 4
_MAX_SCORE_ERROR = 16  # the cap on the scores' rounding error, over accuracy·target_scale
_LARGE_NORM = 16  # times the typical scale of a variable
_GAP_MARGIN = 10  # a safety factor on a gap that is only estimated, or that is to overrule a stall


class Typical(NamedTuple):
    """The scales of a built-in loss, at the best constant prediction."""

    slope: Array  # the root mean square of the loss's derivative
    step: Array  # one over the curvature
    infimum: Array  # of the risk, over all scores


class Details(NamedTuple):
    """What `ProximalNewton` tells `NewtonTest` about a point."""

    is_in_doubt: Array  # whether a likely ray or a hidden direction rules out a claim
    effective_scales: Array  # see `Standardised.effective_scales`


class Gap(NamedTuple):
    """The primal value less a dual one."""

    value: Array  # NaN if there is none
    rounding: Array  # of the primal value and of the gradient
    trivial: Array  # the gap to the dual point 0, which is the value less that of a perfect fit


class Standardised(Composite):
    """The risk plus the penalty. Its vector is ``theta``, ravelled: the coefficients, then any intercept."""

    risk: Risk | Moments
    regulariser: Penalty
    scaling: Scaling
    step: Array | None  # for the gradient mapping, if it is known without a pass over the data
    checks_gap: bool = False
    target_scale: Array | None = None  # the size of a typical target. None if the loss has rays

    @staticmethod
    def of(
        risk: Risk | Moments, penalty: Penalty, scaling: Scaling, step: Array | None, theta: Array
    ) -> "Standardised":
        parts = tuple(jnp.split(theta, penalty.shape[:1]))
        term = blocks((penalty.term, None), parts)
        eps = float(jnp.finfo(theta.dtype).eps)
        return Standardised(term, Layout.of(parts), risk, penalty, scaling, step, eps=eps)

    def theta(self, x: Array) -> Array:
        _, *outputs = self.regulariser.shape
        return x.reshape(-1, *outputs)

    def coef(self, x: Array) -> Array:
        """The part of ``theta`` on which the penalty acts."""
        width, *_ = self.regulariser.shape
        return self.theta(x)[:width]

    @property
    def is_unpenalised(self) -> bool:
        return self.regulariser.ridge is None and self.term is None

    @property
    def may_have_rays(self) -> bool:
        return isinstance(self.risk, Risk) and self.risk.loss._has_rays

    def without_common_shift(self, x: Array) -> Array:
        """Centre the classes of a softmax that has no penalty. Only rounding error would move them together."""
        if not (self.risk.couples_outputs and self.is_unpenalised):
            return x
        theta = self.theta(x)
        return (theta - jnp.mean(theta, axis=1, keepdims=True)).ravel()

    def scores(self, x: Array) -> Array:
        return self.risk.scores(self.theta(x))

    def smooth(self, x: Array) -> Array:
        return self.risk.value(self.scores(x)) + self.regulariser.smooth(self.coef(x))

    def optimality(self, point: Point) -> Array:
        """The infinity norm of the gradient mapping, in the user's variables."""
        return largest(self.scaling.unstandardise_gradient(self.theta(self.gradient_mapping(point))))

    def solution(self, x: Array) -> tuple[Array, Array]:
        coef, intercept = self.scaling.unstandardise(self.theta(x))
        if self.risk.couples_outputs:  # softmax ignores a common shift of the classes
            intercept -= jnp.mean(intercept)
        return coef, intercept

    def inverse_curvature(self, point: Point) -> tuple[Array, int]:
        if self.step is None or self.term is None:
            return super().inverse_curvature(point)
        return self.step, 0

    def penalised_part(self, move: Array) -> Array:
        """The move, with zeros at the entries that the penalty does not resist."""
        coef = self.coef(move)
        part = jnp.where(self.regulariser.resists(coef), coef, 0).ravel()
        return jnp.pad(part, (0, move.size - part.size))

    def is_unbounded(self, point: Point) -> Array:
        """Whether the point is itself a recession direction, as one that separates the classes is."""
        is_unpenalised = jnp.all(self.penalised_part(point.x) == 0)
        return is_unpenalised & self.risk.is_unbounded_at(self.scores(point.x))

    def effective_scales(self, point: Point, scores: Array, typical: Typical, pins_coef: bool) -> Array:
        """Each column's root mean square, weighted by the rows' relative slope and curvature, but at most 1.

        An outlier can set a column's scale and then lie where the loss is flat. Its variable is then huge, but adds
        little rounding error, and has a tiny gradient.
        The scales are measured if a variable is large, or before a claim that no duality gap checks. Else they are 1.
        """
        risk = self.risk
        x = point.x
        if not isinstance(risk, Risk) or isinstance(risk.loss, Squared):  # The squared loss is nowhere flat.
            return jnp.ones_like(x)

        def measure(_: Array) -> Array:
            slopes = risk.loss._slopes(scores, risk.y) / or_one(typical.slope)
            weights = by_row(risk.weights, slopes**2) + typical.step * risk.curvatures(scores)
            ridge = self.regulariser.separable_part(self.coef(x)).ridge
            squares = risk.design.squares(weights).at[: len(ridge)].add(typical.step * ridge)
            return jnp.minimum(jnp.sqrt(squares).ravel(), 1)

        is_needed = point.x_norm > _LARGE_NORM * typical.slope * typical.step
        # An outlier's loss can also vanish while x is small, and only a duality gap would show that.
        if self.may_have_rays and not pins_coef:
            is_needed |= self.may_be_claimed(point, typical)
        return when(is_needed, measure, jnp.ones_like(x))

    def may_be_claimed(self, point: Point, typical: Typical) -> Array:
        """Whether the residual is within the loosest tolerance of `NewtonTest`, since no effective scale is above 1."""
        return self.residual(point) <= self.residual_tolerance(point.x_norm, typical, _STALLED_ROUNDINGS)

    def residual_tolerance(self, x_norm: Array, typical: Typical, roundings: int) -> Array:
        """The residual that counts as zero, in a column whose effective scale is 1."""
        rounding = roundings * self.eps * (typical.slope + x_norm / typical.step)
        return _RESIDUAL_FRACTION * self.accuracy * typical.slope + rounding

    def gap(self, x: Array, slopes: Array | None = None) -> Gap:
        """The duality gap, as a sum of two Fenchel–Young slacks. Any ``slopes`` replace the loss's derivatives."""
        problem, x, slopes = frozen((self, x, slopes))
        penalty = problem.regulariser
        coef = problem.coef(x)
        dual = problem.risk.dual(problem.theta(x), problem.scores(x), self.scaling.origin is not None, slopes)
        c, slack = penalty.slack(coef, problem.coef(dual.gradient))
        value = penalty.value(coef)
        rounding = _GAP_ROUNDINGS * self.eps * (dual.magnitude + value)
        return Gap(jnp.maximum(dual.slack(c) + slack, 0), rounding, dual.slack(0) + value)

    def is_gap_large(self, gap: Array, trivial: Array, point: Point) -> Array:
        """Whether the relative gap exceeds ``√accuracy``. With L1 it is only of the first order in the residual."""
        # Excuse the gap that rounding of the scores causes. Cap that error, since an outlier inflates ‖x‖.
        limit = self.accuracy if self.target_scale is None else _MAX_SCORE_ERROR * self.accuracy * self.target_scale
        score_error = jnp.fmin(self.eps * point.x_norm, limit)
        exact_fit_error = (_GAP_ROUNDINGS * score_error) ** 2 / (1 if self.step is None else self.step)
        return gap > self.accuracy**0.5 * trivial + exact_fit_error

    def is_estimated_gap_large(self, estimate: Array, trivial: Array, point: Point) -> Array:
        return self.is_gap_large(_GAP_MARGIN * estimate, trivial, point)

    def final_status(self, point: Point, status: Array) -> Array:
        if not self.checks_gap:
            return status
        gap = self.gap(point.x)
        is_refuted = (status == Status.CONVERGED) & self.is_gap_large(gap.value, gap.trivial, point)
        is_gap_tiny = _GAP_MARGIN * (gap.value + gap.rounding) <= self.accuracy * gap.trivial
        is_proved = (status == Status.STALLED) & is_gap_tiny
        return status_if(is_refuted, Status.STALLED, status_if(is_proved, Status.CONVERGED, status))

    def residual(self, point: Point) -> Array:
        """The optimality in standardised variables, in which no column counts for more than another."""
        return largest(self.gradient_mapping(point))

    def relative_residual(self, point: Point, effective_scales: Array) -> Array:
        return largest(divide(self.gradient_mapping(point), effective_scales))


class NewtonTest(Rule[Standardised]):
    """Converged when the residual is negligible, the last Newton step was short, and no large gap is to be expected."""

    typical: Typical

    def may_have_converged(self, problem: Standardised, iterate: Iterate) -> Array:
        # Newton's method squares the error, so a step of √accuracy leaves an error of the accuracy.
        short = problem.accuracy**0.5 * self.typical.slope * self.typical.step
        is_short = iterate.distance <= short + _STEP_ROUNDINGS * problem.eps * iterate.point.x_norm
        is_stationary = self._is_stationary(problem, iterate.point, _RESIDUAL_ROUNDINGS)
        return is_short & is_stationary & ~self._predicts_large_gap(problem, iterate.point)

    def check_convergence(self, problem: Standardised, iterate: Iterate, stalled: Array) -> Termination:
        is_at_rounding = stalled & self._is_stationary(problem, iterate.point, _STALLED_ROUNDINGS)
        return Termination(status_if(self.may_have_converged(problem, iterate) | is_at_rounding, Status.CONVERGED))

    def checks_once(self, problem: Standardised) -> bool:
        return True

    def _predicts_large_gap(self, problem: Standardised, point: Point) -> Array:
        """Estimate the gap with no pass over the rows, by taking the loss's slack to be that of the squared loss."""
        coef = problem.coef(point.x)
        trivial = point.value - self.typical.infimum
        ridge = problem.regulariser.ridge
        risk_gradient = problem.coef(point.gradient) - (0 if ridge is None else ridge * coef)
        c, slack = problem.regulariser.slack(coef, risk_gradient)
        return problem.is_estimated_gap_large((1 - c) ** 2 * trivial + slack, trivial, point)

    def _is_stationary(self, problem: Standardised, point: Point, roundings: int) -> Array:
        effective_scales = point.details.effective_scales
        effective_norm = largest(effective_scales * point.x)
        tolerances = effective_scales * problem.residual_tolerance(effective_norm, self.typical, roundings)
        if problem.term is not None:  # A prox rounds each variable, whatever its effective scale.
            tolerances = jnp.maximum(tolerances, roundings * problem.eps * abs(point.x) / self.typical.step)
        is_stationary = jnp.all(abs(problem.gradient_mapping(point)) <= tolerances)
        # The slope along a recession direction, or one that the damping hides, is lost in the tolerance.
        is_stationary &= ~point.details.is_in_doubt
        if not problem.may_have_rays:
            return is_stationary
        # Such a loss bends within a unit of score, so the scores that matter must be much more accurate than that.
        are_scores_accurate = problem.eps * effective_norm <= problem.accuracy
        return is_stationary & are_scores_accurate
