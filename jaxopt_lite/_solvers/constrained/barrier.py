"""The primal-dual iterate and its Newton step, for every interior-point method (Nocedal and Wright, 2006).

Each row ``c(x)`` gets a variable ``s`` that takes over its bounds. With ``v = (x, s)``, the program is

    min f(x)    subject to    c(x) − s = 0,    lower <= v <= upper

The bounds have slacks ``d = (v − lower, upper − v)`` and duals ``z``, both kept positive. The rows have multipliers
``y``. With ``g = (∇f + Jᵀy, −y)``, the central path is the solution, as ``μ`` falls to 0, of

    g − z_lower + z_upper = 0,    c(x) − s = 0,    d·z = μ

Eliminating ``dz`` from Newton's equations adds the barrier Hessian ``Σ = z_lower/d_lower + z_upper/d_upper`` to the
matrix, and makes the right-hand side ``μ/d_lower − μ/d_upper − g``. The caller supplies that linear solve.

An array with an entry for each bound has shape ``(2, v.size)``: the lower bounds, and then the upper.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import clip, finite_part, or_one, reductions
from ..._jax.control import select
from ..._problems.constrained import Constrained

_SWEEPS = 3  # of equilibration
_TAU = 0.995  # the fraction to the boundary of Mehrotra's step
_MAX_SECOND_ORDER = 1e3  # |Δd·Δz| is capped at this times the gap. A predictor far beyond a bound would swamp the step
_DAMPED_CENTRING = 0.2  # the centring parameter σ of a damped step
_DAMPED_TAU = 0.9

# Maps the right-hand side of Newton's equations to ``dv`` and ``dy``.
NewtonSolve = Callable[[Array], tuple[Array, Array]]


class ProgramScaling(NamedTuple):
    """The scaled program has variables ``x/variables``, rows ``c/rows`` and objective ``f/value``."""

    variables: Array
    rows: Array
    value: Array

    @staticmethod
    def equilibrating(P: Array, q: Array, A: Array) -> "ProgramScaling":
        """Ruiz's (2001) scaling of ``[[P, Aᵀ], [A, 0]]`` in the infinity norm. Each sweep scales the objective too."""

        def sweep(_: Any, scaling: ProgramScaling) -> ProgramScaling:
            abs_P, abs_A = map(abs, scaling.scaled_matrices(P, A))
            P_norms = jnp.max(abs_P, axis=1)
            mean_P_norm, q_norm = reductions([P_norms / len(P)], [abs(q) * scaling.variables / scaling.value])
            cost = or_one(jnp.maximum(mean_P_norm, q_norm))
            column_norms = or_one(jnp.maximum(P_norms / cost, jnp.max(abs_A, axis=0)))
            row_norms = or_one(jnp.max(abs_A, axis=1))
            return ProgramScaling(
                variables=scaling.variables * lax.rsqrt(column_norms),
                rows=scaling.rows * jnp.sqrt(row_norms),
                value=scaling.value * cost,
            )

        start = ProgramScaling(jnp.ones_like(q), or_one(jnp.max(abs(A), axis=1)), jnp.ones((), q.dtype))
        return lax.fori_loop(0, _SWEEPS, sweep, start)

    def scaled_v(self, x: Array, rows: Array) -> Array:
        return jnp.concatenate([x / self.variables, rows / self.rows])

    def unscaled_w(self, v: Array, y: Array) -> Array:
        """The vector ``(x, y)`` of the original program."""
        return jnp.concatenate([v[: self.variables.size] * self.variables, y * self.value / self.rows])

    def scaled_matrices(self, hessian: Array, jacobian: Array) -> tuple[Array, Array]:
        columns = self.variables
        return hessian * (columns / self.value) * columns[:, None], jacobian * columns / self.rows[:, None]


class Bounds(NamedTuple):
    """The bounds of ``v``."""

    lower: Array
    upper: Array

    @staticmethod
    def of(problem: Constrained, scaling: ProgramScaling) -> "Bounds":
        lower, upper = problem.all_bounds(scaling.variables)
        scale = jnp.concatenate([scaling.variables, scaling.rows])
        return Bounds(lower / scale, upper / scale)

    @property
    def is_fixed(self) -> Array:
        return self.lower == self.upper

    @property
    def has_barrier(self) -> Array:
        """Whether each bound is a finite inequality, and so has a slack and a dual."""
        return jnp.isfinite(jnp.stack(self)) & ~self.is_fixed

    def inside(self, v: Array, margin: Any) -> tuple[Array, Array]:
        """Move ``v`` at least the margin inside, or to the middle of a narrower interval. Return it and its slacks."""
        margin = jnp.minimum(margin, (self.upper - self.lower) / 2)
        v = clip(v, self.lower + margin, self.upper - margin)
        slacks = _plus_minus(v) - finite_part(jnp.stack([self.lower, -self.upper]))
        return v, jnp.where(self.has_barrier, jnp.maximum(slacks, margin), 1)


class Interior(NamedTuple):
    """A primal-dual iterate, or a step from one. A bound with no barrier has slack 1 and dual 0."""

    v: Array
    slacks: Array  # d. They are updated with v, since v − bound would lose their digits
    duals: Array  # z
    y: Array  # meaningful only for a fixed row. See `multipliers`

    def multipliers(self, is_fixed: Array) -> Array:
        """The multipliers of the rows: ``y`` for a fixed row, and ``z_upper − z_lower`` for any other."""
        n = self.v.size - self.y.size
        return jnp.where(is_fixed[n:], self.y, -self.net_duals[n:])

    @property
    def net_duals(self) -> Array:
        """``z_lower − z_upper``."""
        return self.duals[0] - self.duals[1]

    def barrier_hessian(self, is_fixed: Any = False) -> Array:
        """The diagonal of ``Σ``, which is infinite for a fixed entry of ``v``."""
        ratios = self.duals / self.slacks
        return jnp.where(is_fixed, jnp.inf, ratios[0] + ratios[1])

    def newton_step(self, solve: NewtonSolve, gradient: Array, target: Array) -> "Interior":
        """The Newton step towards ``slacks·duals = target``. ``gradient`` is ``g``."""
        central_duals = target / self.slacks
        dv, dy = solve(central_duals[0] - central_duals[1] - gradient)
        d_slacks = jnp.where(self.duals > 0, _plus_minus(dv), 0)
        d_duals = central_duals - self.duals * (1 + d_slacks / self.slacks)
        return Interior(dv, d_slacks, d_duals, dy)

    def fraction_to_boundary(self, step: "Interior", tau: Any) -> list[Array]:
        """The primal and the dual step size, up to 1, that go a fraction ``tau`` of the way to the nearest bound."""
        rates = reductions([], [-step.slacks / self.slacks, -step.duals / or_one(self.duals)])
        return [1 / jnp.maximum(rate / tau, 1) for rate in rates]

    def moved(self, step: "Interior", alpha_primal: Array, alpha_dual: Array) -> "Interior":
        return Interior(
            v=self.v + alpha_primal * step.v,
            slacks=self.slacks + alpha_primal * step.slacks,
            duals=self.duals + alpha_dual * step.duals,
            y=self.y + alpha_dual * step.y,
        )

    def after_mehrotra_step(
        self, solve: NewtonSolve, gradient: Array, *, equal_step_sizes: Any, is_damped: Any = False, solves: Any = 2
    ) -> tuple["Interior", Array]:
        """Take Mehrotra's (1992) predictor-corrector step. Return the new iterate and the primal step size.

        The predictor aims at ``d·z = 0``, and would reach a mean product ``μ_aff``. The corrector aims at
        ``σμ − Δd·Δz``, with ``σ = (μ_aff/μ)³`` and the predictor's ``Δ``. A damped step has a fixed ``σ`` and no
        second-order term. With ``solves=1`` the predictor is the step. ``equal_step_sizes`` makes the primal and the
        dual step size equal.
        """
        has_barrier = self.duals > 0
        corrector_tau = jnp.where(is_damped, _DAMPED_TAU, _TAU)

        def predict_or_correct(k: Array, last: tuple[Interior, Array, Array]) -> tuple[Interior, Array, Array]:
            _, _, target = last
            step = self.newton_step(solve, gradient, target)
            tau = jnp.where(k == 0, 1, corrector_tau).astype(target.dtype)
            alpha_primal, alpha_dual = self.fraction_to_boundary(step, tau)
            alpha = jnp.minimum(alpha_primal, alpha_dual)
            alpha_primal, alpha_dual = select(equal_step_sizes, (alpha, alpha), (alpha_primal, alpha_dual))
            new = self.moved(step, alpha_primal, alpha_dual)

            terms = [new.slacks * new.duals, self.slacks * self.duals, has_barrier.astype(target.dtype)]
            new_gap, gap, count = reductions(terms, [])
            second_order = clip(step.slacks * step.duals, -_MAX_SECOND_ORDER * gap, _MAX_SECOND_ORDER * gap)
            sigma_mu = (new_gap / gap) ** 2 * new_gap / count  # σ = (new_gap/gap)³, and μ = gap/count
            full_target = sigma_mu - second_order
            damped_target = _DAMPED_CENTRING * gap / count
            return new, alpha_primal, jnp.where(has_barrier, jnp.where(is_damped, damped_target, full_target), 0)

        # A loop, so that the predictor and the corrector are compiled once.
        start = self, jnp.zeros((), self.v.dtype), jnp.zeros_like(self.slacks)
        new, alpha_primal, _ = lax.fori_loop(0, solves, predict_or_correct, start)
        return new, alpha_primal


def _plus_minus(v: Array) -> Array:
    return jnp.stack([v, -v])
