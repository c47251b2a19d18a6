"""The first stage: the theorem of Newton and Kantorovich, in its affine-invariant form (Deuflhard, 2004).

If Newton steps with one factor contract, and the linear model holds far beyond the last, a solution lies within about
that step.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point
from .._data.arrays import largest, reductions, sign_pattern
from .._jax.backend import computed_once
from .._jax.control import select, when, while_loop
from .._linalg.spectrum import FLAT
from .._problems.quadratic import Quadratic
from .system import NewtonSystem, Step

_MAX_STEPS = 6  # with one factor
_CONTRACTION = 0.5  # the most that a step may be, as a fraction of the last
_RADIUS_FACTOR = 16  # times the last step: the distance to which the linear model must hold
_MODEL_ERROR = 0.25  # the most that it may be off there, as a fraction of that distance
_MAX_SHRINKAGE = 16  # of the terms of an equation, during the steps
_MAX_RADII = 12  # each `_RADIUS_FACTOR` times the last


class LinearityTest(NamedTuple):
    """Where the linear model has held: a row for each of two opposite directions, and a column for each variable."""

    holds: Array
    radii: Array
    change: Array  # the most by which each equation changed at the first two radii
    probes: Array

    @property
    def holds_all_round(self) -> Array:
        return jnp.all(self.holds)

    @property
    def fails(self) -> Array:
        """The variables for which it holds on neither side."""
        return ~(self.holds[0] | self.holds[1])


class Attempt(NamedTuple):
    point: Point  # polished
    step: Step  # from that point, or the negligible one that led to it
    first: Step
    model: LinearityTest
    has_contracted: Array  # whether any step did
    is_settled: Array  # whether the steps have ended near a zero of F, on the active set that they began with
    holds: Array
    evaluations: Array


def attempt(system: NewtonSystem, may_move: Array) -> Attempt:
    steps = _newton_steps(system, may_move)
    point, step = steps.point, steps.step
    following = system.moved(point, step.move)
    # Noise is blamed for steps that stop contracting only if no stale factor, bound or edge of the domain explains it.
    has_ended = steps.is_finite & ~steps.is_running & system.is_near(steps.first)
    if system.has_active_set:
        clipped, length = reductions([], [abs((following - point.x) / system.columns - step.move), abs(step.move)])
        has_ended &= clipped <= _MODEL_ERROR * length + FLAT * system.problem.eps * largest(system.sizes)
    has_ended |= system.is_negligible(step.move, system.problem.accuracy) & (steps.is_finite | (not system.has_rows))
    is_close = system.is_near(step) & has_ended & _scaling_is_current(system, point)
    # A multiplier that the last step would take through zero has no certain sign.
    sides = system.next_sides(point._replace(x=following))
    is_settled = is_close & jnp.all(sides == system.sides)
    model = _test_linearity(system, point, step, is_settled)
    return Attempt(
        point=point,
        step=step,
        first=steps.first,
        model=model,
        has_contracted=steps.has_contracted,
        is_settled=is_settled,
        holds=is_settled & system.is_regular & system.is_strictly_complementary(point) & model.holds_all_round,
        evaluations=system.is_stored * point.x.size + steps.passes + steps.products + model.probes,
    )


def _scaling_is_current(system: NewtonSystem, point: Point) -> Array:
    """The tolerances are too loose if some equation's terms have shrunk a lot since the factorisation."""
    terms, before = system.terms_at(point), system.terms
    if not system.is_stored:
        terms, before = largest(terms), largest(before)
    is_rounding = abs(system.residual(point)) <= system.problem.eps**0.75 * terms
    return jnp.all((before <= _MAX_SHRINKAGE * terms) | is_rounding)


class _Steps(NamedTuple):
    point: Point
    step: Step
    length: Array  # of the step, relative to the variables
    is_last: Array  # whether the step is too short to need another
    is_finite: Array  # the last point that was tried
    first: Step
    has_contracted: Array
    is_running: Array  # whether the last step contracted
    passes: Array
    products: Array


def _newton_steps(system: NewtonSystem, may_move: Array) -> _Steps:
    """Take steps with one factor, until one is negligible or they stop contracting. The first pass only finds one."""
    problem = system.problem
    # With a factor the last digits are cheap, and a derivative may need them.
    goal = min(problem.eps**0.75, problem.accuracy) if system.is_stored else problem.accuracy
    weights = system.sizes + problem.accuracy**0.5 * largest(system.sizes) + jnp.finfo(system.sizes.dtype).tiny

    def advance(last: _Steps) -> _Steps:
        is_first, is_last = last.passes == 0, last.is_last
        point = problem.evaluate(jnp.where(is_first, last.point.x, system.moved(last.point, last.step.move)))
        if system.is_stored:
            step = system.step(point)
        else:
            step = when(
                ~is_last & point.finite, lambda _: system.step(point), last.step._replace(products=jnp.int32(0))
            )
        length = largest(step.move / weights)

        contracts = point.finite & ~is_first & ~is_last & (length <= _CONTRACTION * last.length)
        is_kept = computed_once(is_first | contracts | (point.finite & (is_last | (length <= problem.accuracy**0.5))))
        return _Steps(
            point=select(is_kept, point, last.point),
            step=select(is_kept & ~is_last, step, last.step),
            length=length,
            is_last=system.is_negligible(step.move, goal),
            is_finite=point.finite,
            first=last.first._replace(
                move=jnp.where(is_first, step.move, last.first.move),
                residual=jnp.where(is_first, step.residual, last.first.residual),
            ),
            has_contracted=last.has_contracted | contracts,
            is_running=contracts | (is_first & (may_move | (length <= problem.accuracy))),
            passes=last.passes + 1,
            products=last.products + step.products,
        )

    zeros = jnp.zeros_like(system.point.x)
    step = Step(move=zeros, residual=zeros, is_solved=jnp.bool_(False), products=jnp.int32(0))
    start = _Steps(
        point=system.point,
        step=step,
        length=zeros[0],
        is_last=jnp.bool_(False),
        is_finite=jnp.bool_(True),
        first=step,
        has_contracted=jnp.bool_(False),
        is_running=jnp.bool_(True),
        passes=jnp.int32(0),
        products=jnp.int32(0),
    )
    return while_loop(lambda state: state.is_running & (state.passes <= _MAX_STEPS), advance, start)


def _test_linearity(system: NewtonSystem, point: Point, step: Step, is_wanted: Array) -> LinearityTest:
    """Compare ``F`` with its linear model on both sides of the point.

    An error that is due to rounding fades as the radius grows, and one that is due to the model does not. So each
    variable's radius grows until the model holds for it.
    """
    problem, zeros = system.problem, jnp.zeros_like(point.x)
    radii = _RADIUS_FACTOR * jnp.maximum(abs(step.move), problem.eps**0.75 * system.sizes)
    least = jnp.maximum(problem.eps**0.75 * system.extent, jnp.finfo(radii.dtype).tiny ** 0.5)
    radii = jnp.where(radii > 0, radii, least)
    is_linear = isinstance(problem, Quadratic)
    start = LinearityTest(jnp.full((2, point.x.size), is_linear), radii, zeros, jnp.int32(0))
    if is_linear:
        return start
    # The relative error at a jump also falls as the radius grows, so cap it near the tolerance and the noise.
    noise = FLAT * problem.eps * system.face.tangent(system.terms * sign_pattern(point.x))
    noise = largest(system.factor.solve(noise).x if system.is_stored else noise)
    limits = jnp.maximum(_RADIUS_FACTOR / _MODEL_ERROR * (system.tolerance + noise), radii)
    signs = jnp.where(step.move == 0, sign_pattern(point.x), jnp.sign(step.move))

    def probe(last: LinearityTest) -> LinearityTest:
        side = last.probes % 2
        move = system.face.tangent(jnp.where(side == 0, signs, -signs) * last.radii)
        w = system.projected(point.x + system.columns * move)
        _, gradient = problem.value_and_gradient(w)
        change = system.rows * (gradient - point.gradient)
        error = system.face.tangent(change - system.matrix.times((w - point.x) / system.columns))
        if system.is_stored:  # with no factor, the scaling stands in for the inverse
            error = system.face.tangent(system.factor.solve(error).x)
        holds = last.holds | (
            (jnp.arange(2) == side)[:, None] & (abs(error) <= _MODEL_ERROR * last.radii) & (last.radii <= limits)
        )
        grows = (side == 1) & ~(holds[0] & holds[1]) & (last.radii <= limits)
        return LinearityTest(
            holds=holds,
            radii=jnp.where(
                grows, jnp.maximum(_RADIUS_FACTOR * last.radii, problem.eps * largest(last.radii)), last.radii
            ),
            change=jnp.where(last.probes < 4, jnp.fmax(last.change, abs(change)), last.change),
            probes=last.probes + 1,
        )

    def going(last: LinearityTest) -> Array:
        is_pending = ~(last.holds[0] & last.holds[1]) & (last.radii <= limits)
        return is_wanted & jnp.any(is_pending) & (last.probes < 2 * _MAX_RADII)

    return while_loop(going, probe, start)
