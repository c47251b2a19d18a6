"""The first stage: the theorem of Newton and Kantorovich, in its affine-invariant form (Deuflhard, 2004).

If Newton steps with one factor contract, and the linear model holds far beyond the last, a solution lies within about
that step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..._data.arrays import largest, sign_pattern
from ..._jax.control import select, when, while_loop
from ..._linalg.spectrum import FLAT
from ..problem import Point
from .system import NewtonSystem, Step

_MAX_STEPS = 6  # with one factor
_CONTRACTION = 0.5  # the most that a step may be, as a fraction of the last
_BEYOND = 16  # times the last step: the distance to which the linear model must hold
_MODEL_ERROR = 0.25  # the most that it may be off there, as a fraction of that distance
_MAX_RADII = 12  # each `_BEYOND` times the last


class Polished(NamedTuple):
    point: Point
    step: Step  # from that point, or the negligible one that led to it
    first: Step
    has_contracted: Array  # whether any step did
    is_running: Array  # whether the last step did, and was not negligible
    evaluations: Array


def is_negligible(system: NewtonSystem, move: Array) -> Array:
    """A solve spreads the rounding error of its largest entry over the others."""
    eps = system.problem.eps
    return jnp.all(abs(move) <= system.problem.accuracy * system.sizes + FLAT * eps * largest(move))


def nearness(system: NewtonSystem) -> Array:
    """The distance at which half the digits of a variable are right, or all of them beside the start or the value."""
    accuracy = system.problem.accuracy
    return accuracy**0.5 * system.sizes + accuracy * (system.start + system.value_scale)


def extent(system: NewtonSystem) -> Array:
    """The largest size that the problem suggests for each variable."""
    return system.sizes + system.start + system.value_scale


def is_rounding(system: NewtonSystem, residual: Array, terms: Array, move: Array) -> Array:
    """Whether each equation has a small backward error (Oettli and Prager, 1964), beside that of a solve for the move."""
    eps = system.problem.eps
    of_solve = FLAT * eps * (largest(move) + eps * largest(system.is_tight * terms))
    return jnp.all(abs(residual) <= eps**0.75 * (terms + system.value_scale) + of_solve)


def is_near(system: NewtonSystem, step: Step) -> Array:
    return jnp.all(abs(step.move) <= nearness(system)) | is_rounding(system, step.residual, system.terms, step.move)


def polished(system: NewtonSystem, may_move: Array) -> Polished:
    """Take simplified Newton steps, until one is negligible or they stop contracting."""
    problem = system.problem
    weights = system.sizes + problem.accuracy**0.5 * largest(system.sizes) + jnp.finfo(system.sizes.dtype).tiny

    def length(step: Step) -> Array:
        return largest(step.move / weights)

    def advance(carry: tuple[Array, Polished]) -> tuple[Array, Polished]:
        count, last = carry
        is_first = count == 0
        is_last = ~is_first & is_negligible(system, last.step.move)
        point = problem.evaluate(jnp.where(is_first, last.point.x, system.moved(last.point, last.step.move)))
        step = when(~is_last & point.finite, lambda _: system.step(point), last.step._replace(products=jnp.int32(0)))

        contracts = point.finite & ~is_first & ~is_last & (length(step) <= _CONTRACTION * length(last.step))
        is_kept = is_first | contracts | (point.finite & (is_last | (length(step) <= problem.accuracy**0.5)))
        goes_on = is_first & (may_move | is_negligible(system, step.move))
        return count + 1, Polished(
            point=select(is_kept, point, last.point),
            step=select(is_kept, step, last.step),
            first=select(is_first, step, last.first),
            has_contracted=last.has_contracted | contracts,
            is_running=goes_on | contracts,
            evaluations=last.evaluations + 1 + step.products,
        )

    zeros, no = jnp.zeros_like(system.point.x), jnp.bool_(False)
    none = Step(zeros, zeros, no, jnp.int32(0))
    start = jnp.int32(0), Polished(system.point, none, none, no, ~no, jnp.int32(0))
    _, end = while_loop(lambda carry: carry[1].is_running & (carry[0] <= _MAX_STEPS), advance, start)
    return end


class Model(NamedTuple):
    """Where the linear model has held: a row for each of two opposite directions, and a column for each variable."""

    holds: Array
    radii: Array
    probes: Array

    @property
    def holds_all_round(self) -> Array:
        return jnp.all(self.holds)

    @property
    def fails(self) -> Array:
        """The variables for which it holds on neither side. At a kink of the gradient it holds on one."""
        return ~jnp.any(self.holds, axis=0)


def tested_model(system: NewtonSystem, point: Point, step: Step, is_wanted: Array) -> Model:
    """Compare ``F`` with its linear model on both sides of the point.

    An error that is due to rounding fades as the radius grows, and one that is due to the model does not. So each
    variable's radius grows until the model holds for it.
    """
    problem, limit = system.problem, largest(extent(system))
    signs = jnp.where(step.move == 0, sign_pattern(point.x), jnp.sign(step.move))

    def holds_along(move: Array, radii: Array) -> Array:
        w = system.projected(point.x + system.columns * system.face.tangent(move))
        _, gradient = problem.value_and_gradient(w)
        predicted = system.matrix.times((w - point.x) / system.columns)
        error = system.face.tangent(system.rows * (gradient - point.gradient) - predicted)
        if system.is_stored:  # with no factor, the scaling stands in for the inverse
            error = system.face.tangent(system.factor.solve(error).x)
        return abs(error) <= _MODEL_ERROR * radii

    def probe(last: Model) -> Model:
        moves = jnp.stack([signs * last.radii, -signs * last.radii])
        holds = last.holds | lax.map(lambda move: holds_along(move, last.radii), moves)
        grown = jnp.maximum(_BEYOND * last.radii, problem.eps * largest(last.radii))
        return Model(holds, jnp.where(jnp.all(holds, axis=0), last.radii, grown), last.probes + 2)

    def going(last: Model) -> Array:
        has_room = largest(~jnp.all(last.holds, axis=0) * last.radii) <= limit
        return is_wanted & ~last.holds_all_round & has_room & (last.probes < 2 * _MAX_RADII)

    radii = _BEYOND * jnp.maximum(abs(step.move), problem.accuracy * system.sizes)
    return while_loop(going, probe, Model(jnp.zeros((2, point.x.size), bool), radii, jnp.int32(0)))
