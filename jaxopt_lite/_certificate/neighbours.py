"""A derivative-free test for a root: each residual is negligible compared with its values nearby."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._data.arrays import finite_part, largest, sign_pattern, uniform_pattern
from .._jax.control import while_loop
from .._problems.equations import Equations, RootPoint

# The largest ratio of a residual to the largest value of the same sign nearby:
_CROSSING_FRACTION = 0.1  # if it changes sign nearby
_STALLED_FRACTION = 0.75  # the same, once rounding has stopped the solver
_TOUCHING_FRACTION = 1e-3  # if it does not, as at a double root
# A root on a bound has only the opposite sign nearby. The ratio to that may be this multiple of the radius, √eps.
_ONE_SIDED_FACTOR = 4

_NEAR_PROBES = 8  # one or two are usually enough, but among many equations some are constant in any one direction
_ALL_PROBES = 14  # the near probes and the far ones
_EXTERNAL_POWER = 1 / 4  # the radius is eps to this power for a point from other code, which stops sooner than ours


class Neighbours(NamedTuple):
    """The magnitudes of the residual at points around a candidate. Each array has an entry for each equation."""

    max_same_sign: Array
    max_opposite_sign: Array  # −1 until the sign has changed
    min_magnitude: Array
    is_zero: Array  # whether the candidate's residual is negligible compared with those
    probes: Array  # the number of points

    @staticmethod
    def of(
        problem: Equations, point: RootPoint, near: Array, far: Array, fraction: Any, max_probes: Any
    ) -> "Neighbours":
        """Sample the residual, which grows on both sides of a root, but not of a pole, a jump or a positive minimum.

        The ``near`` radii are relative to the variables. The ``far`` ones serve a variable that is zero but for
        rounding. They may be far too long for one that is merely small, so only a change of sign counts there.
        """
        x = point.x
        magnitude = abs(point.residual)
        sign = jnp.where(point.residual < 0, -1, 1)

        def probe(state: Neighbours) -> Neighbours:
            k = state.probes
            is_far = k >= _NEAR_PROBES
            # Each pair goes in about opposite directions. Near probes do not cross zero, where many domains end.
            direction = sign_pattern(x, _ALL_PROBES + k // 2) * (1 - 2 * (k % 2)).astype(x.dtype)
            direction = jnp.where(is_far | (abs(x) > near), direction, jnp.where(x < 0, -1, 1))
            moved = x + direction * jnp.where(is_far, far, near) * (3 + uniform_pattern(x, k)) / 4
            sample = sign * problem.residual(problem.feasible(moved))  # positive where it has the candidate's sign

            same = jnp.maximum(state.max_same_sign, finite_part(sample))
            has_crossed = (sample <= 0) & (sample > -jnp.inf)
            opposite = jnp.where(has_crossed, jnp.maximum(state.max_opposite_sign, -sample), state.max_opposite_sign)
            has_changed_sign = opposite >= 0  # at this probe or an earlier one
            # With no change of sign, only a near probe can show a root.
            touching_fraction = jnp.where(is_far, 0, _TOUCHING_FRACTION)
            tolerance = jnp.where(has_changed_sign, fraction, touching_fraction) * same
            tolerance = jnp.maximum(tolerance, _ONE_SIDED_FACTOR * problem.eps**0.5 * opposite)
            return Neighbours(
                max_same_sign=same,
                max_opposite_sign=opposite,
                min_magnitude=jnp.fmin(state.min_magnitude, abs(sample)),
                is_zero=state.is_zero | (magnitude <= tolerance),
                probes=k + 1,
            )

        start = Neighbours(
            max_same_sign=jnp.zeros_like(x),
            max_opposite_sign=jnp.full_like(x, -1),
            min_magnitude=jnp.full_like(x, jnp.inf),
            is_zero=jnp.zeros_like(x, bool),
            probes=jnp.int32(0),
        )
        return while_loop(lambda state: ~state.is_root & (state.probes < max_probes), probe, start)

    @property
    def is_root(self) -> Array:
        return jnp.all(self.is_zero)

    @property
    def is_identically_zero(self) -> Array:
        return ~jnp.any((self.max_same_sign > 0) | (self.max_opposite_sign > 0))


def sample_around(problem: Equations, point: RootPoint, x_scale: Array, stalled: Array) -> Neighbours:
    """Sample the residual at the radii ``√eps·x_scale``."""
    radii = problem.eps**0.5 * x_scale
    fraction = jnp.where(stalled, _STALLED_FRACTION, _CROSSING_FRACTION)
    nearby = Neighbours.of(problem, point, radii, radii, fraction, _NEAR_PROBES)
    # Beside a pole, a single equation is larger on one side and smaller on the other.
    is_not_pole = (point.x.size > 1) | (abs(point.residual) <= nearby.min_magnitude)
    return nearby._replace(is_zero=nearby.is_zero & is_not_pole)


def is_zero_by_underflow(problem: Equations, point: RootPoint, nearby: Neighbours) -> Array:
    """Whether the residual is zero at every sample, and was already about to round to zero a step earlier."""
    return nearby.is_identically_zero & (point.last_max_residual <= problem.resolution(point))


def check_without_derivatives(
    problem: Equations, point: RootPoint, has_settled: Array, stalled: Array
) -> tuple[Array, Array]:
    """Return whether the point is a root, and the evaluations. The solver's error estimate replaces a Newton step."""
    # A start that no step could improve on gives no estimate, but may have been a root already.
    is_at_start = largest(abs(point.x) - problem.scales.sizes) <= problem.eps**0.5 * problem.typical_size(point)
    has_settled |= stalled & (problem.may_be_solved(point) | is_at_start)
    near = problem.eps**0.5 * problem.variable_scales(point, problem.tolerance)
    far = problem.eps**0.5 * problem.variable_scales(point, 1)
    fraction = jnp.where(stalled, _STALLED_FRACTION, _CROSSING_FRACTION)
    max_probes = has_settled * jnp.where(stalled, _ALL_PROBES, _NEAR_PROBES)
    nearby = Neighbours.of(problem, point, near, far, fraction, max_probes)
    return nearby.is_root & ~is_zero_by_underflow(problem, point, nearby), nearby.probes


def is_root(problem: Equations, point: RootPoint) -> Array:
    """Test a point that other code found, with no steps and no start to give its scale."""
    eps = problem.eps
    radius = eps**_EXTERNAL_POWER
    # An entry that is nearly zero takes the scale of the others, or else that of 1.
    far = jnp.maximum(radius * jnp.minimum(point.x_norm, 1), eps**0.5)
    near = jnp.maximum(radius * abs(point.x), eps * far)
    return Neighbours.of(problem, point, near, jnp.maximum(near, far), _CROSSING_FRACTION, _ALL_PROBES).is_root
