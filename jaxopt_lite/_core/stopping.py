"""What "converged" means: the rules for a given ``tol`` and for ``tol=None``."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .arrays import divide, finite_part, largest, or_one, signs
from .face import Face
from .module import Module
from .problem import Point, Problem
from .result import RUNNING, Status

_DIRECT_SIZE = 128  # up to this many variables the default rule forms the Hessian


class Standing(NamedTuple):
    """Where a run stands, as far as a rule needs to know."""

    point: Point
    optimality: Array
    mapping_step: Array
    distance: Array  # covered by the last step
    steps: Array


class Verdict(NamedTuple):
    status: Array  # RUNNING, unless the rule itself ends the run
    evaluations: Any = 0
    shortfall: Any = 1.0  # the factor by which optimality must fall before another look is worthwhile
    move: Array | None = None  # a promising step, if the rule found one on its way


def converged_if(solved: Array) -> Array:
    return jnp.where(solved, jnp.int32(Status.CONVERGED), jnp.int32(RUNNING))


class Tolerance(Module):
    """Converged exactly when ``optimality <= tol``."""

    tol: Array

    @property
    def exhaustive(self) -> Any:
        """Whether to run the whole budget and keep the last point."""
        return self.tol == 0

    def decides_at_once(self, problem: Problem) -> bool:
        """Whether a verdict that is due always ends the run."""
        return problem.term is None

    def due(self, problem: Problem, at: Standing) -> Array:
        """The cheap test, made on every trip, of whether a verdict is worth its cost."""
        return (at.optimality <= self.tol) & ~(self.exhaustive & problem.unrolled)

    def verdict(self, problem: Problem, at: Standing, stalled: Array) -> Verdict:
        return Verdict(converged_if(at.optimality <= self.tol))


class Automatic(Module):
    """Converged when the Newton step, and the decrease that it promises, are both negligible.

    Neither changes when the objective is scaled or shifted, and both come from the problem, not the solver.
    """

    exhaustive = False

    def decides_at_once(self, problem: Problem) -> bool:
        return False

    def due(self, problem: Problem, at: Standing) -> Array:
        return (at.distance <= _resolution(problem, at.point, _accuracy(problem))) | (at.optimality == 0)

    def verdict(self, problem: Problem, at: Standing, stalled: Array) -> Verdict:
        point, accuracy = at.point, _accuracy(problem)
        face = Face(problem, point, at.mapping_step, problem.curvature_product(point))
        newton = face.newton_step(direct=point.x.size <= _DIRECT_SIZE, max_steps=20 + at.steps // 2)

        excess = divide(largest(newton.move), _resolution(problem, point, accuracy))
        near = excess <= accuracy**-0.5

        # Measure what the value does when x is nudged. Nudges relative to each variable are blind to its units.
        x, weakest = point.x, divide(newton.weakest, largest(newton.weakest))
        vanishing = x * newton.move < -0.05 * x * x  # these have no size of their own to be relative to
        units = jnp.abs(x) + 1e-3 * jnp.minimum(problem.start_size, 1) * vanishing
        stride = jnp.where(near, 0, divide(newton.move, largest(divide(newton.move, x))))
        noise = face.project(signs(x)), face.project(signs(x, seed=1))
        by_rounding = [k * problem.eps * jnp.abs(x) * noise[k % 2] for k in (1, 2, -3)]
        by_accuracy = [accuracy * units * pattern for pattern in noise]
        # The local model misses the way off a saddle or an inflection, and the edge of a plateau.
        escapes = [sign * problem.eps**0.2 * or_one(problem.size(point)) * weakest for sign in (1, -1)]
        escapes += [share * stride for share in (0.3, 0.6, 0.9)]

        def change(nudge: Array) -> Array:
            nudged = problem.enter(x + nudge)
            return finite_part(problem.smooth(nudged) + problem.penalty(nudged) - point.value)

        nudges = jnp.stack(by_rounding + by_accuracy + escapes)
        changes = lax.map(change, nudges)
        rounding = 4 * (problem.eps * jnp.abs(point.value) + largest(changes[:3]))
        negligible = rounding + largest(changes[3:5])
        escape = 5 + jnp.argmin(changes[5:])
        beaten = changes[escape] < -4 * (negligible + newton.decrease)

        solved = (excess <= 1) & (newton.decrease <= negligible)
        # A solver that can do no more is held to less, as it must be at a singular or noisy minimum.
        solved |= stalled & (newton.decrease <= jnp.where(near, negligible, rounding))
        shortfall = jnp.maximum(excess, jnp.sqrt(newton.decrease / negligible))
        return Verdict(
            status=converged_if(solved & ~beaten),
            evaluations=newton.evaluations + changes.size,
            shortfall=jnp.fmin(jnp.fmax(2 * shortfall, 2), 1e3),
            move=jnp.where(beaten, nudges[escape], newton.move),
        )


def _accuracy(problem: Problem) -> float:
    return 1e-8 if problem.eps < 1e-10 else max(1e-5, problem.eps)


def _resolution(problem: Problem, point: Point, accuracy: float) -> Array:
    """The error in ``x`` that counts as solved: absolute above 1, relative below, and never under rounding."""
    size = problem.size(point)
    return accuracy * jnp.minimum(or_one(size), 1) + 8 * problem.eps * size


Rule = Tolerance | Automatic
