"""What "converged" means: the rules for a given ``tol`` and for ``tol=None``."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, largest, or_one, signs
from .._jax.module import Module
from .face import Face, NewtonStep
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
        return (at.distance <= _resolution(problem, at.point, problem.accuracy)) | (at.optimality == 0)

    def verdict(self, problem: Problem, at: Standing, stalled: Array) -> Verdict:
        point, accuracy = at.point, problem.accuracy
        face = Face(problem, point, at.mapping_step, problem.curvature_product(point))
        newton = face.newton_step(direct=point.x.size <= _DIRECT_SIZE, max_steps=20 + at.steps // 2)

        excess = divide(largest(newton.unrest), _resolution(problem, point, accuracy))
        near = excess <= accuracy**-0.5

        probes = _probe(face, newton, accuracy, near)
        negligible, decrease = probes.rounding + probes.inaccuracy, newton.decrease + newton.beyond
        beaten = probes.gain > 4 * (probes.rounding + newton.decrease)
        # A curved valley that has led x this far out is likelier to go on for ever than to be a set of minimisers.
        beaten |= (point.extent > 1e3 * jnp.maximum(problem.start_size, 1)) & (probes.bend > 1e3 * negligible)

        solved = (excess <= 1) & (decrease <= negligible)
        # A solver that can do no more is held to less, as it must be at a singular or noisy minimum. But where a
        # variable is far from rest and has no effect on the value, this is a plateau.
        noisy = (decrease <= probes.rounding) & (probes.effect > 4 * probes.rounding)
        solved |= stalled & jnp.where(near, decrease <= negligible + probes.rise / 1e3, noisy)

        shortfall = jnp.maximum(excess, jnp.sqrt(decrease / negligible))
        return Verdict(
            status=converged_if(solved & ~beaten),
            evaluations=newton.evaluations + probes.evaluations,
            shortfall=jnp.fmin(jnp.fmax(2 * shortfall, 2), 1e3),
            move=jnp.where(beaten, probes.escape, newton.move),
        )


class _Probes(NamedTuple):
    """What the value really does when ``x`` is nudged."""

    rounding: Array  # its change when each variable moves by its own rounding error
    inaccuracy: Array  # its change when each moves by the accuracy asked for
    effect: Array  # its change when the variable that is furthest from rest moves by 3%
    escape: Array  # the best of the moves that the local model cannot judge
    gain: Array  # the decrease from that move
    bend: Array  # its least change far along a flat direction: next to nothing if the valley is straight
    rise: Array  # its least change a short way along a flat direction, if both ways lead up, as at a quartic minimum
    evaluations: int


def _probe(face: Face, newton: NewtonStep, accuracy: float, near: Array) -> _Probes:
    problem, point, x, move = face.problem, face.point, face.point.x, newton.move
    # Nudges relative to each variable are blind to its units. One that is heading for zero has no size of its own.
    units = abs(x) + 1e-3 * jnp.minimum(problem.start_size, 1) * (x * move < -0.05 * x * x)
    patterns = face.project(signs(x)), face.project(signs(x, seed=1))
    by_rounding = [k * problem.eps * abs(x) * patterns[k % 2] for k in (1, 2, -3)]
    by_accuracy = [accuracy * units * pattern for pattern in patterns]

    sizes = jnp.maximum(abs(x), 1)
    unrest = newton.unrest / sizes
    furthest = jnp.where(unrest == largest(unrest), 0.03 * sizes * jnp.where(move < 0, -1, 1), 0)

    # The ways along a level valley, off a saddle or an inflection, into the set from a bound that exerts no
    # force, and over the edge of a plateau.
    size = or_one(problem.size(point))
    weakest, reach = size * divide(newton.weakest, largest(newton.weakest)), problem.eps**0.2
    lines = [0.5 * newton.flat * weakest, reach * weakest, reach**1.6 * weakest]
    lines += [] if face.free else [reach * size * (point.gradient == 0)]
    stride = jnp.where(near, 0, divide(move, largest(divide(move, x))))
    escapes = [sign * line for line in lines for sign in (1, -1)] + [share * stride for share in (0.3, 0.6, 0.9)]

    def change(nudge: Array) -> Array:
        nudged = problem.enter(x + nudge)
        return problem.smooth(nudged) + problem.penalty(nudged) - point.value

    nudges = jnp.stack([*by_rounding, *by_accuracy, furthest, *escapes], dtype=x.dtype)
    raw = lax.map(change, nudges)
    changes = finite_part(raw)
    best = 6 + jnp.argmin(changes[6:])
    return _Probes(
        rounding=4 * (problem.eps * abs(point.value) + largest(changes[:3])),
        inaccuracy=largest(changes[3:5]),
        effect=jnp.where(jnp.isnan(raw[5]), jnp.inf, abs(raw[5])),
        escape=nudges[best],
        gain=-changes[best],
        bend=jnp.min(abs(changes[6:8])),
        rise=newton.flat * jnp.maximum(jnp.min(changes[10:12]), 0),
        evaluations=len(nudges),
    )


def _resolution(problem: Problem, point: Point, accuracy: float) -> Array:
    """The error in ``x`` that counts as solved: absolute above 1, relative below, and never under rounding."""
    size = problem.size(point)
    return accuracy * jnp.minimum(or_one(size), 1) + 2 * problem.eps * size


Rule = Tolerance | Automatic
