"""The barrier problems of the nonlinear interior point, and its Newton direction (Wächter and Biegler, 2006).

In the notation of `barrier`, each weight ``μ`` gives the problem

    min φ(v) = f(x) − μ·Σ log d + damping·v    subject to    c(x) − s = 0

Once its KKT error is a small multiple of ``μ``, that weight is lowered. The direction solves Newton's equations with
``H + δI`` in place of ``H``, where the shift ``δ`` corrects the inertia so that the direction descends.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._core.problem import Trial
from ..._data.arrays import clip, inner, largest, or_one, reductions
from ..._jax.backend import dot
from ..._jax.control import select, while_loop
from ..._linalg.kkt import CondensedKKT
from ..._linalg.spectrum import EPS_MARGIN
from ..._problems.constrained import Constrained, KKTPoint
from .barrier import Bounds, Interior, ProgramScaling
from .filter import Filter, FilterPair

_MARGIN = 1e-2  # how far inside its bounds a start is put, relative to its scale
# The symbols are those of the paper, though μ₀ and κ_d have other values there.
_FIRST_MU = 1e-2  # μ₀
_MU_FACTOR, _MU_POWER = 0.2, 1.5  # μ ← min(κ_μ·μ, μ^θ_μ)
_DAMPING = 0.1  # κ_d. The barrier of a one-sided bound would otherwise drive its variable to infinity
_CENTRED = 10  # κ_ε: μ is lowered once the KKT error of the barrier problem is at most this times μ
_LARGE_DUAL = 100  # s_max: beyond this, that error is relative to the duals
_MIN_TAU = 0.99  # the fraction to the boundary is max(τ_min, 1 − μ)
_DUAL_SPREAD = 1e10  # κ_Σ: the largest factor by which slack·dual may differ from μ
_FIRST_SHIFT = 1e-4  # δ, relative to the curvature, if no earlier step needed one
_SHIFT_GROWTH = 8  # after a shift that was too small
_SHIFT_DECAY = 1 / 3  # from one step's shift to the first that the next step tries
_MAX_SHIFTS = 40
_RADIUS = 10  # a step beyond this times max(‖x‖∞, 1) comes from a Hessian that is too nearly singular to trust
_PASSES = 3  # of the linear solve. Every pass after the first is iterative refinement


class NewtonDirection(NamedTuple):
    step: Interior
    alpha_max: Array  # the largest primal step size
    alpha_dual: Array
    slope: Array  # the derivative of φ along the step
    shift: Array  # δ
    is_short: Array  # whether the step is too short for values of φ to judge it


class _InertiaCorrection(NamedTuple):
    step: Interior
    shift: Array
    next_shift: Array
    tries: Array


class CentralPath(NamedTuple):
    """The state of a run from one start. Everything is in the scaling that was measured at that start."""

    scaling: ProgramScaling
    bounds: Bounds
    iterate: Interior
    mu: Array
    filter: Filter
    last_shift: Array  # the latest δ that was not zero

    @staticmethod
    def start(problem: Constrained, point: KKTPoint) -> "CentralPath":
        """Start from a point that `moved_inside` gave."""
        x, y = point.variables, point.multipliers
        rows = point.rows
        scales = problem.kkt_scales(point.x, point.x_norm)
        row_scales = jnp.maximum(scales.rows, problem.distances_to_bounds(rows))
        scaling = ProgramScaling(scales.variables, row_scales, scales.lagrangian)
        bounds = Bounds.of(problem, scaling)

        mu = jnp.full_like(point.value, _FIRST_MU)
        margins = jnp.concatenate([jnp.full_like(x, problem.eps), jnp.full_like(y, _MARGIN)])
        v, slacks = bounds.inside(scaling.scaled_v(x, rows), margins)
        iterate = Interior(v, slacks, bounds.has_barrier * mu / slacks, y)
        return CentralPath(scaling, bounds, iterate, mu, Filter.empty(mu), jnp.zeros_like(mu))

    def residuals(self, point: KKTPoint) -> Array:
        """``c(x) − s``."""
        n = self.scaling.variables.size
        return point.rows / self.scaling.rows - self.iterate.v[n:]

    @property
    def damping(self) -> Array:
        """The gradient of the linear term of ``φ``: ``±κ_d·μ`` for an entry of ``v`` with one bound, and else 0."""
        has_lower, has_upper = self.bounds.has_barrier.astype(self.mu.dtype)
        return _DAMPING * self.mu * (has_lower - has_upper)

    def filter_pair(self, point: KKTPoint) -> FilterPair:
        """``θ = ‖c(x) − s‖₁`` and ``φ``."""
        value = point.value / self.scaling.value - self.mu * jnp.sum(jnp.log(self.iterate.slacks))
        value += inner(self.damping, self.iterate.v)
        return FilterPair(jnp.sum(abs(self.residuals(point))), value)

    def lagrangian_gradient(self, point: KKTPoint) -> Array:
        """``g = (∇f + Jᵀy, −y)``."""
        x_part = point.primal_gradient * self.scaling.variables
        s_part = -point.multipliers * self.scaling.rows
        return jnp.concatenate([x_part, s_part]) / self.scaling.value

    def direction(self, problem: Constrained, point: KKTPoint, correction: Array) -> NewtonDirection:
        """The Newton direction, with the first shift ``δ`` that gives the right inertia.

        A small ``δ`` also grows while the step exceeds the radius. If it still does, ``alpha_max`` cuts it back.
        ``correction`` is the second-order correction, which is added to ``c(x) − s``.
        """
        n = problem.size
        iterate = self.iterate
        g = self.lagrangian_gradient(point)
        h = self.residuals(point) + correction
        hessian, jacobian = self.scaling.scaled_matrices(*problem.hessian_and_jacobian(point.x))
        objective_gradient = g[:n] + dot(g[n:], jacobian)

        x_norm = jnp.maximum(largest(iterate.v[:n]), 1)
        radius = _RADIUS * x_norm
        gradient_curvature = largest(objective_gradient) / x_norm  # at which a gradient step is as long as x
        multiplier_curvature = largest(g[n:]) / x_norm
        objective_curvature = jnp.maximum(largest(hessian), gradient_curvature)
        # In a feasibility problem the objective has no curvature or slope beyond rounding.
        # The rounding error of Jᵀy would then push x along the null space of J.
        # So take the curvature from the multipliers, which makes the regularisation large enough to stop that.
        has_objective = objective_curvature > problem.eps**0.75 * multiplier_curvature
        curvature = or_one(jnp.where(has_objective, objective_curvature, multiplier_curvature))
        first_shift = jnp.where(self.last_shift > 0, _SHIFT_DECAY * self.last_shift, _FIRST_SHIFT * curvature)

        def try_next_shift(last: _InertiaCorrection) -> _InertiaCorrection:
            shift = last.next_shift
            sigma = iterate.barrier_hessian(self.bounds.is_fixed) + jnp.where(jnp.arange(iterate.v.size) < n, shift, 0)
            system = CondensedKKT.of(hessian, jacobian, sigma, curvature + shift)
            target = self.bounds.has_barrier * self.mu
            step = iterate.newton_step(lambda b: system.solve(b, h, _PASSES), g + self.damping, target)
            next_shift = jnp.where(shift > 0, _SHIFT_GROWTH * shift, first_shift)
            return _InertiaCorrection(step, shift, next_shift, last.tries + 1)

        def needs_next_shift(last: _InertiaCorrection) -> Array:
            length = largest(last.step.v[:n])
            has_wrong_inertia = jnp.isnan(length)  # the Cholesky factorisation failed
            # Raise the shift to shorten a long step, but only until ‖∇f‖∞/shift equals the radius.
            # A larger shift would only slow the run.
            is_too_long = (length > radius) & (last.shift < gradient_curvature / _RADIUS)
            return (last.tries == 0) | ((has_wrong_inertia | is_too_long) & (last.tries < _MAX_SHIFTS))

        zero = 0 * x_norm
        start = _InertiaCorrection(iterate, zero, zero, jnp.int32(0))
        step, shift, _, _ = while_loop(needs_next_shift, try_next_shift, start)

        dx = step.v[:n]
        tau = clip(1 - self.mu, _MIN_TAU, 1 - problem.eps**0.5)
        alpha_max, alpha_dual = iterate.fraction_to_boundary(step, tau)
        alpha_max = jnp.minimum(alpha_max, radius / largest(dx))
        slope = inner(objective_gradient, dx) + inner(self.damping, step.v)
        slope -= self.mu * jnp.sum(step.slacks / iterate.slacks)
        return NewtonDirection(step, alpha_max, alpha_dual, slope, shift, self._is_short(problem, point, dx))

    def _is_short(self, problem: Constrained, point: KKTPoint, dx: Array) -> Array:
        """Whether ``|dx| <= ∛eps·|x|`` in every entry, give or take the rounding error of the equations."""
        n = problem.size
        scales = problem.variable_scales(point.variables, largest(point.peak)) / self.scaling.variables
        rounding = EPS_MARGIN * problem.eps * largest(self.bounds.is_fixed[n:] * point.rows / self.scaling.rows)
        return jnp.all(abs(dx) <= problem.eps ** (1 / 3) * scales + rounding)

    def moved(self, direction: NewtonDirection, alpha: Array) -> "CentralPath":
        """Take a step of primal size ``alpha``, and keep each dual within a factor ``κ_Σ`` of ``μ/slack``."""
        new = self.iterate.moved(direction.step, alpha, direction.alpha_dual)
        central_duals = self.bounds.has_barrier * self.mu / new.slacks
        new = new._replace(
            duals=clip(new.duals, central_duals / _DUAL_SPREAD, central_duals * _DUAL_SPREAD),
            y=self.iterate.y + alpha * direction.step.y,  # by the primal step size, unlike Mehrotra's
        )
        return self._replace(iterate=new._replace(y=new.multipliers(self.bounds.is_fixed)))

    def advanced(self, problem: Constrained, direction: NewtonDirection, alpha: Array, trial: Trial) -> "CentralPath":
        """Move to an accepted trial. If it nearly solves the barrier problem, lower ``μ`` and empty the filter."""
        new = self.moved(direction, alpha)
        is_centred = (new._kkt_error(trial.point) <= _CENTRED * self.mu) | direction.is_short
        lower_mu = jnp.maximum(jnp.minimum(_MU_FACTOR * self.mu, self.mu**_MU_POWER), problem.eps**2)
        augmented = self.filter.augmented(self.filter_pair(trial.origin), alpha, direction.slope)
        return new._replace(
            mu=jnp.where(is_centred, lower_mu, self.mu),
            filter=select(is_centred & (lower_mu < self.mu), Filter.empty(lower_mu), augmented),
            last_shift=jnp.where(direction.shift > 0, direction.shift, self.last_shift),
        )

    def _kkt_error(self, point: KKTPoint) -> Array:
        """``E_μ``, the largest residual of the barrier problem's KKT conditions."""
        _, slacks, duals, _ = self.iterate
        stationarity = ~self.bounds.is_fixed * abs(self.lagrangian_gradient(point) - self.iterate.net_duals)
        centrality = jnp.max(self.bounds.has_barrier * abs(slacks * duals - self.mu), axis=0)
        dual_error, max_dual = reductions([], [jnp.maximum(stationarity, centrality), duals[0] + duals[1]])
        dual_error /= jnp.maximum(max_dual / _LARGE_DUAL, 1)
        return jnp.maximum(dual_error, largest(self.residuals(point)))


def moved_inside(problem: Constrained, w: Array) -> Array:
    """Move the variables strictly inside their bounds."""
    x, y = problem.split(w)
    margin = _MARGIN * problem.variable_scales(x, largest(x / problem.x_scale))
    x, _ = Bounds(*problem.objective.box(x)).inside(x, margin)
    return jnp.concatenate([x, y])
