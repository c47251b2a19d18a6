"""What interior-point methods share: a point strictly inside its bounds, and the primal-dual Newton step from it.

Each row ``c(x)`` has a variable ``s`` of its own, which keeps to the row's bounds. What remains is ``c(x) − s = 0``.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import clip, finite_part, or_one, reductions
from ..._jax.control import select
from ..._problems.constrained import Constrained

_TO_BOUNDARY = 0.995  # the share of the way to the nearest bound that Mehrotra's step may go
_MAX_SECOND_ORDER = 1e3  # times the gap. The term of a predictor that goes far beyond a bound would swamp the step
_CAUTIOUS_CENTRING, _CAUTIOUS_TO_BOUNDARY = 0.2, 0.9

# From the right-hand side of Newton's equations for ``v``, to the steps of ``v`` and ``y``.
NewtonSolve = Callable[[Array], tuple[Array, Array]]


class Units(NamedTuple):
    variables: Array
    rows: Array
    value: Array

    def vector(self, v: Array, y: Array) -> Array:
        """The problem's own vector."""
        return jnp.concatenate([v[: self.variables.size] * self.variables, y * self.value / self.rows])

    def matrices(self, hessian: Array, jacobian: Array) -> tuple[Array, Array]:
        columns = self.variables
        return hessian * (columns / self.value) * columns[:, None], jacobian * columns / self.rows[:, None]


class Limits(NamedTuple):
    """The bounds of ``x`` and ``s``, joined."""

    lower: Array
    upper: Array

    @staticmethod
    def of(problem: Constrained, units: Units) -> "Limits":
        bounds, both = problem.objective.box(units.variables), jnp.concatenate([units.variables, units.rows])
        return Limits(
            *(jnp.concatenate(pair) / both for pair in zip(bounds, (problem.lower, problem.upper), strict=True))
        )

    @property
    def is_fixed(self) -> Array:
        return self.lower == self.upper

    @property
    def exist(self) -> Array:
        """A row for the lower bounds and a row for the upper, as in all arrays of this shape."""
        return jnp.isfinite(jnp.stack(self)) & ~self.is_fixed

    def inside(self, v: Array, margin: Any) -> tuple[Array, Array]:
        """The nearest point that is at least the margin inside, or else in the middle, and its slacks."""
        margin = jnp.minimum(margin, (self.upper - self.lower) / 2)
        v = clip(v, self.lower + margin, self.upper - margin)
        slacks = jnp.maximum(_signed(v) - finite_part(jnp.stack([self.lower, -self.upper])), margin)
        return v, jnp.where(self.exist, slacks, 1)


class Interior(NamedTuple):
    """Slacks are carried along, since ``v`` has too few digits for them. A missing bound has slack 1 and dual 0."""

    v: Array  # x and s
    slacks: Array
    duals: Array
    y: Array  # the multipliers of the rows. Only those of rows that are held count

    def multipliers(self, is_held: Array) -> Array:
        first = self.v.size - self.y.size
        return jnp.where(is_held[first:], self.y, -self.push[first:])

    @property
    def push(self) -> Array:
        """Of the bounds, on each entry of ``v``."""
        return self.duals[0] - self.duals[1]

    def stiffness(self, is_held: Any = False) -> Array:
        ratios = self.duals / self.slacks
        return jnp.where(is_held, jnp.inf, ratios[0] + ratios[1])

    def newton_step(self, solve: NewtonSolve, slopes: Array, aim: Array) -> "Interior":
        """Towards ``slacks·duals = aim``. ``slopes`` are those of the Lagrangian without the bounds."""
        pushes = aim / self.slacks
        dv, dy = solve(pushes[0] - pushes[1] - slopes)
        slacks = jnp.where(self.duals > 0, _signed(dv), 0)
        return Interior(dv, slacks, pushes - self.duals * (1 + slacks / self.slacks), dy)

    def longest(self, step: "Interior", share: Any) -> list[Array]:
        """The primal and the dual length, up to 1, that go this share of the way to the nearest bound."""
        rates = reductions([], [-step.slacks / self.slacks, -step.duals / or_one(self.duals)])
        return [1 / jnp.maximum(rate / share, 1) for rate in rates]

    def moved(self, step: "Interior", primal: Array, dual: Array) -> "Interior":
        lengths = primal, primal, dual, dual
        return Interior(*(old + length * change for old, change, length in zip(self, step, lengths, strict=True)))

    def after_mehrotra_step(
        self, solve: NewtonSolve, slopes: Array, *, has_one_length: Any, is_cautious: Any = False, turns: Any = 2
    ) -> tuple["Interior", Array]:
        """The point after Mehrotra's (1992) predictor and corrector, and the primal length.

        A cautious step has a fixed centring, and no term of second order. With one turn there is no corrector.
        """
        exist, share = self.duals > 0, jnp.where(is_cautious, _CAUTIOUS_TO_BOUNDARY, _TO_BOUNDARY)

        def towards(turn: Array, last: tuple[Interior, Array, Array]) -> tuple[Interior, Array, Array]:
            """The predictor and the corrector share this compiled code."""
            *_, aim = last
            step = self.newton_step(solve, slopes, aim)
            primal, dual = self.longest(step, jnp.where(turn == 0, 1, share).astype(aim.dtype))
            primal, dual = select(has_one_length, (jnp.minimum(primal, dual),) * 2, (primal, dual))
            new = self.moved(step, primal, dual)
            terms = [new.slacks * new.duals, self.slacks * self.duals, exist.astype(aim.dtype)]
            new_gap, gap, count = reductions(terms, [])
            second_order = clip(step.slacks * step.duals, -_MAX_SECOND_ORDER * gap, _MAX_SECOND_ORDER * gap)
            bold = (new_gap / gap) ** 2 * new_gap / count - second_order
            return new, primal, jnp.where(exist, jnp.where(is_cautious, _CAUTIOUS_CENTRING * gap / count, bold), 0)

        first = self, jnp.zeros((), self.v.dtype), jnp.zeros_like(self.slacks)
        new, length, _ = lax.fori_loop(0, turns, towards, first)
        return new, length


def _signed(v: Array) -> Array:
    return jnp.stack([v, -v])
