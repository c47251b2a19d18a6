"""The first stage: the Newton–Kantorovich theorem, in its affine-invariant form (Deuflhard, 2004).

Simplified Newton steps ``G(w) = w − F′⁻¹F(w)`` all use one factorisation. If they contract, and ``G`` is a contraction
out to well beyond the last of them, a solution lies within about that step. `_test_linearity` samples that contraction.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import AnyPoint, Point
from .._data.arrays import inner, largest, reductions, sign_pattern, uniform_pattern
from .._jax.backend import computed_once
from .._jax.control import select, when, while_loop
from .._linalg.operators import Dense
from .._linalg.spectrum import EPS_MARGIN
from .._problems.composite import Composite
from .._problems.quadratic import Quadratic
from .system import MAX_MODEL_ERROR, MUCH_LARGER, NewtonSystem, Step

_MAX_STEPS = 6  # with one factorisation
MAX_CONTRACTION = 0.5  # the largest ratio of a step to the one before it: Deuflhard's Θ
_RADIUS_FACTOR = 16  # the linear model must hold out to this multiple of the last step
_FAR_SIDE = 1.5  # the radius on the second side, as a multiple of that on the first
_MAX_RADII = 12  # to try, each `_RADIUS_FACTOR` times the last
_MAX_SHRINKAGE = 16  # the largest factor by which an equation's residual scale may fall during the steps


class LinearityTest(NamedTuple):
    """The outcome of ``|F′⁻¹(F(w ± d) − F(w) ∓ F′d)| <= |d|/4``, where ``d`` may be longer on the second side."""

    holds: Array  # three masks of the variables, stacked so that one kernel updates them: see the properties
    radii: Array  # |d|
    change: Array  # the largest |F(w ± d) − F(w)| at the first two radii
    probes: Array  # the number of evaluations

    @property
    def holds_everywhere(self) -> Array:
        return jnp.all(self.holds_on_both_sides)

    @property
    def holds_at_last_probe(self) -> Array:
        return self.holds[0]

    @property
    def fails_on_both_sides(self) -> Array:
        """The mask of the variables for which the linear model held at no probe, on either side."""
        return ~self.holds[1]

    @property
    def holds_on_both_sides(self) -> Array:
        """The mask of the variables for which the linear model held at both probes of one opposite pair."""
        return self.holds[2]


class FirstStage(NamedTuple):
    point: AnyPoint  # after the Newton steps
    step: Step  # from that point, or the negligible step that led to it
    first_step: Step
    linearity: LinearityTest
    has_contracted: Array  # whether any step contracted
    has_converged: Array  # whether the steps reached a zero of F, up to noise, with no change of active set
    is_regular: Array  # whether the Jacobian is regular, with the right inertia
    is_certified: Array
    evaluations: Array


def first_stage(system: NewtonSystem, may_move: Array) -> FirstStage:
    """Take simplified Newton steps, and test where they end.

    ``may_move`` says whether the check may return a point other than the solver's.
    If it is false, the first step is computed, but is taken only if it is below ``δ``.
    """
    steps = _simplified_newton(system, may_move)
    point = steps.point
    next_x = system.moved(point, steps.step.move)
    is_near_zero = system.is_within_noise(steps.step) & _has_reached_noise(system, steps, next_x)
    is_near_zero &= _scaling_is_current(system, point) & system.is_nearly_feasible(point)
    has_converged = is_near_zero & system.keeps_active_set(point, steps.step.move)

    linearity = _test_linearity(system, point, steps.step, has_converged)
    is_regular = system.is_regular if system.is_stored else system.is_regular & steps.step.is_solved
    return FirstStage(
        point=point,
        step=steps.step,
        first_step=steps.first_step,
        linearity=linearity,
        has_contracted=steps.has_contracted,
        has_converged=has_converged,
        is_regular=is_regular,
        is_certified=has_converged & is_regular & linearity.holds_everywhere,
        evaluations=system.is_stored * point.x.size + steps.evaluations + steps.products + linearity.probes,
    )


class _Steps(NamedTuple):
    point: AnyPoint
    step: Step
    length: Array  # the weighted max norm of the latest step
    is_last: Array  # whether that step is too short to need another
    is_finite: Array  # whether the last point tried was finite
    value_noise: Any  # the largest `_trapezoid_error` so far, if the system `has_term_alone`
    first_step: Step
    has_contracted: Array
    is_running: Array  # whether the latest step contracted
    evaluations: Array
    products: Array


def _simplified_newton(system: NewtonSystem, may_move: Array) -> _Steps:
    """Step until a step is negligible or fails to contract. The first iteration only computes the first step."""
    problem = system.problem
    # With a stored factorisation the last digits are cheap, and a derivative may need them.
    goal = min(problem.eps**0.75, problem.accuracy) if system.is_stored else problem.accuracy
    weights = system.u_scale + problem.accuracy**0.5 * largest(system.u_scale) + jnp.finfo(system.u_scale.dtype).tiny
    least_curvature = system.least_curvature

    def advance(state: _Steps) -> _Steps:
        is_first = state.evaluations == 0
        point = problem.evaluate(jnp.where(is_first, state.point.x, system.moved(state.point, state.step.move)))
        if system.is_stored:
            step = system.step(point)
        else:
            # After the last step, the equilibration stands in for the inverse.
            unsolved = state.step._replace(move=system.residual(point), products=jnp.int32(0))
            step = when(~state.is_last & point.finite, lambda _: system.step(point, least_curvature), unsolved)
        length = largest(step.move / weights)

        contracts = point.finite & ~is_first & ~state.is_last & (length <= MAX_CONTRACTION * state.length)
        # Where the curvature is nearly zero, even a step that is negligible in these variables can go far astray.
        is_short = point.finite & (length <= problem.accuracy**0.5)
        is_accepted = computed_once(is_first | contracts | is_short)
        return _Steps(
            point=select(is_accepted, point, state.point),
            step=select(is_accepted & ~state.is_last, step, state.step),
            length=length,
            is_last=system.is_negligible(step.move, goal),
            is_finite=point.finite,
            value_noise=jnp.fmax(state.value_noise, _trapezoid_error(problem, state.point, point))
            if system.has_term_alone
            else None,
            first_step=state.first_step._replace(
                move=jnp.where(is_first, step.move, state.first_step.move),
                residual=jnp.where(is_first, step.residual, state.first_step.residual),
            ),
            has_contracted=state.has_contracted | contracts,
            is_running=contracts | (is_first & (may_move | (length <= problem.accuracy))),
            evaluations=state.evaluations + 1,
            products=state.products + step.products,
        )

    zeros = jnp.zeros_like(system.point.x)
    no_step = Step(move=zeros, residual=zeros, is_solved=jnp.bool_(False), products=jnp.int32(0))
    start = _Steps(
        point=system.point,
        step=no_step,
        length=zeros[0],
        is_last=jnp.bool_(False),
        is_finite=jnp.bool_(True),
        value_noise=zeros[0] if system.has_term_alone else None,
        first_step=no_step,
        has_contracted=jnp.bool_(False),
        is_running=jnp.bool_(True),
        evaluations=jnp.int32(0),
        products=jnp.int32(0),
    )
    return while_loop(lambda state: state.is_running & (state.evaluations <= _MAX_STEPS), advance, start)


def _trapezoid_error(problem: Composite, start: Point, end: Point) -> Array:
    """Over a short step the trapezoid rule's own error is negligible, so this samples the rounding error of ``fun``."""
    change = (end.value - problem.penalty(end.x)) - (start.value - problem.penalty(start.x))
    return abs(change - inner(start.gradient + end.gradient, end.x - start.x) / 2)


def _has_reached_noise(system: NewtonSystem, steps: _Steps, next_x: Array) -> Array:
    """Whether the last step is below ``δ``, or the steps stopped contracting with no other cause than noise.

    The other causes are the edge of the domain, a bound and a kink.
    Both cases also need a short first step. After a long one the Jacobian is stale, and the true one may be singular.
    A quadratic program's Jacobian is constant, so there a last step below ``δ`` is enough.
    """
    problem = system.problem
    move = steps.step.move
    is_noise = steps.is_finite & ~steps.is_running
    if system.has_active_set:
        projected_move = (next_x - steps.point.x) / system.column_scale
        clipped, length = reductions([], [abs(projected_move - move), abs(move)])
        is_unclipped = clipped <= MAX_MODEL_ERROR * length + EPS_MARGIN * problem.eps * largest(system.u_scale)
        is_free_step = is_unclipped & ~system.crosses_kink(steps.point, move)
        if not system.is_stored:  # Among thousands of weakly active bounds, even a step of noise meets some.
            max_residual = problem.eps**0.75 * largest(system.is_binding * system.residual_scale)
            is_free_step |= (largest(steps.step.residual) <= max_residual) & jnp.all(system.is_short(move))
        is_noise &= is_free_step
    if system.has_term_alone:
        # A step is noise only if the decrease that it predicts is within the rounding error of the value.
        predicted_decrease = abs(inner(steps.step.residual, move))
        is_noise &= predicted_decrease <= MUCH_LARGER * (steps.value_noise + problem.eps * abs(steps.point.value))
    # With constraints, a step that left the domain is never accurate.
    is_accurate = system.is_negligible(move, problem.accuracy) & (steps.is_finite | (not system.has_constraints))
    # After a short first step, the factored Jacobian is still that of the point.
    jacobian_is_current = system.is_within_noise(steps.first_step)
    jacobian_is_constant = isinstance(problem, Quadratic)
    return (is_noise & jacobian_is_current) | (is_accurate & (jacobian_is_current | jacobian_is_constant))


def _scaling_is_current(system: NewtonSystem, point: AnyPoint) -> Array:
    """Whether no residual scale has fallen so far since the factorisation that the tolerances are too loose."""
    now = system.residual_scale_at(point)
    before = system.residual_scale
    if not system.is_stored:
        now = largest(now)
        before = largest(before)
    has_small_residual = abs(system.residual(point)) <= system.problem.eps**0.75 * now
    return jnp.all((before <= _MAX_SHRINKAGE * now) | has_small_residual)


def _test_linearity(system: NewtonSystem, point: AnyPoint, step: Step, is_wanted: Array) -> LinearityTest:
    """Compare ``F`` with its linear model on both sides of the point.

    Relative to the radius, rounding error falls as the radius grows, and the model's own error does not. So each
    variable's radius grows until the model holds for it.
    """
    problem = system.problem
    least_radii = _RADIUS_FACTOR * problem.eps**0.75 * system.u_scale
    radii = jnp.maximum(_RADIUS_FACTOR * abs(step.move), least_radii)
    default_radii = jnp.maximum(problem.eps**0.75 * system.total_scale, jnp.finfo(radii.dtype).tiny ** 0.5)
    radii = jnp.where(radii > 0, radii, default_radii)
    is_linear = isinstance(problem, Quadratic)
    start = LinearityTest(jnp.full((3, point.x.size), is_linear), radii, jnp.zeros_like(point.x), jnp.int32(0))
    if is_linear:
        return start
    # The relative error at a jump also falls as the radius grows, so cap the radius near the tolerance and the noise.
    residual_noise = EPS_MARGIN * problem.eps * system.face.tangent(system.residual_scale * uniform_pattern(point.x, 0))
    step_noise = system.factor.solve(residual_noise).x if system.is_stored else residual_noise
    # A step of exactly zero shows only that the residual rounded to zero. Use the step's rounding error as the radius.
    radii = jnp.where(step.move == 0, jnp.maximum(radii, abs(step_noise) / EPS_MARGIN), radii)
    # The cap is one growth beyond the radius at which an error of the tolerance plus the noise would pass the test.
    max_radii = jnp.maximum(_RADIUS_FACTOR / MAX_MODEL_ERROR * (system.step_tolerance + largest(step_noise)), radii)
    # Probe along the likely error of the point: the Newton step, or its rounding error where the step is zero.
    # That points along the least curved direction, where the linear model is most likely to fail.
    error_estimate = jnp.where(step.move == 0, step_noise, step.move)
    signs = jnp.where(error_estimate == 0, sign_pattern(point.x), jnp.sign(error_estimate))

    def probe(state: LinearityTest) -> LinearityTest:
        side = state.probes % 2
        # The walls of a curved valley can match a stale Jacobian at one radius, so the two sides differ in theirs.
        # At the least radius, the curvature that those walls add is below rounding.
        far_radii = jnp.where(state.radii > least_radii, _FAR_SIDE * state.radii, state.radii)
        offsets = signs * jnp.where(side == 0, state.radii, -far_radii)
        move = system.face.tangent(offsets)
        w = system.projected(point.x + system.column_scale * move)
        _, equations = problem.value_and_gradient(w)
        change = system.row_scale * (equations - system.equations(point))
        error = system.face.tangent(change - system.matrix.times((w - point.x) / system.column_scale))
        if system.is_stored:  # Otherwise the equilibration stands in for the inverse.
            error = system.face.tangent(system.factor.solve(error).x)

        is_accurate = abs(error) <= MAX_MODEL_ERROR * abs(offsets)
        if system.has_active_set and isinstance(system.matrix, Dense):
            # A variable that takes its scale from a fixed one can have so little curvature that the change underflows.
            diagonal = system.is_binding * jnp.diagonal(system.matrix.entries)
            is_accurate &= (diagonal == 0) | (diagonal * state.radii != 0)
        is_in_range = state.radii <= max_radii
        holds = is_accurate & is_in_range
        # On one side, terms of different orders can cancel at some radius. So both sides must pass in one trial.
        on_both_sides = state.holds_on_both_sides | ((side == 1) & state.holds_at_last_probe & holds)
        on_some_side = ~state.fails_on_both_sides | holds
        state = state._replace(holds=jnp.stack([holds, on_some_side, on_both_sides]))
        grows = (side == 1) & ~state.holds_on_both_sides & is_in_range
        larger_radii = jnp.maximum(_RADIUS_FACTOR * state.radii, problem.eps * largest(state.radii))
        return state._replace(
            radii=jnp.where(grows, larger_radii, state.radii),
            change=jnp.where(state.probes < 4, jnp.fmax(state.change, abs(change)), state.change),
            probes=state.probes + 1,
        )

    def is_unfinished(state: LinearityTest) -> Array:
        is_pending = ~state.holds_on_both_sides & (state.radii <= max_radii)
        return is_wanted & jnp.any(is_pending) & (state.probes < 2 * _MAX_RADII)

    return while_loop(is_unfinished, probe, start._replace(radii=radii))
