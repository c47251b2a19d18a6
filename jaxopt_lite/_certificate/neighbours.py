"""Evidence for a root that needs no derivative: each residual is negligible beside its values nearby."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._core.problem import Point
from .._data.arrays import finite_part, largest, sign_pattern, uniform_pattern
from .._jax.control import while_loop
from .._problems.equations import Equations

# The most that a residual may be, as a fraction of the largest value of the same sign nearby:
_FRACTION = 0.1  # if it changes sign nearby
_STALLED_FRACTION = 0.75  # the same, once rounding has stopped the solver
_TOUCHING_FRACTION = 1e-3  # if it does not, as at a double root
_ONE_SIDED_ROUNDINGS = (
    4  # a root on a bound has only the other sign nearby. Its fraction is this times the radius, √eps
)

_NEAR_PROBES = 8  # one or two are usually enough, but among many equations some are constant in any one direction
_ALL_PROBES = 14  # with the far ones
_EXTERNAL_POWER = 1 / 4  # of eps: the radius for a point from other code, which stops sooner than our solvers


class Neighbours(NamedTuple):
    """The residual at points round a candidate. Each array has an entry for each equation."""

    same: Array  # the largest size with the candidate's own sign
    other: Array  # the largest with the other sign, or −1 if there has been none
    least: Array  # the least size with either sign
    is_zero: Array  # whether the candidate's residual is negligible beside those
    probes: Array

    @staticmethod
    def of(problem: Equations, point: Point, near: Array, far: Array, fraction: Any, most_probes: Any) -> "Neighbours":
        """A residual grows on both sides of a root. At a pole, a jump or a minimum above zero it does not.

        The ``near`` radii are relative to the variables. The ``far`` ones serve a variable that is zero but for
        rounding. They may be far too long for one that is merely small, so only a change of sign counts there.
        """
        x, size, sign = point.x, abs(point.gradient), jnp.where(point.gradient < 0, -1, 1)

        def probe(state: Neighbours) -> Neighbours:
            # Each pair goes in about opposite directions. Near probes do not cross zero, where many domains end.
            k, is_far = state.probes, state.probes >= _NEAR_PROBES
            signs = sign_pattern(x, _ALL_PROBES + k // 2) * (1 - 2 * (k % 2)).astype(x.dtype)
            signs = jnp.where(is_far | (abs(x) > near), signs, jnp.where(x < 0, -1, 1))
            moved = x + signs * jnp.where(is_far, far, near) * (3 + uniform_pattern(x, k)) / 4
            along = sign * problem.residual(problem.feasible(moved))

            same = jnp.maximum(state.same, finite_part(along))
            other = jnp.where((along <= 0) & (along > -jnp.inf), jnp.maximum(state.other, -along), state.other)
            most = jnp.where(other >= 0, fraction, jnp.where(is_far, 0, _TOUCHING_FRACTION)) * same
            most = jnp.maximum(most, _ONE_SIDED_ROUNDINGS * problem.eps**0.5 * other)
            least = jnp.fmin(state.least, abs(along))
            return Neighbours(same, other, least, state.is_zero | (size <= most), k + 1)

        start = Neighbours(
            jnp.zeros_like(x), jnp.full_like(x, -1), jnp.full_like(x, jnp.inf), jnp.zeros_like(x, bool), jnp.int32(0)
        )
        return while_loop(lambda state: ~jnp.all(state.is_zero) & (state.probes < most_probes), probe, start)

    @property
    def is_root(self) -> Array:
        return jnp.all(self.is_zero)

    @property
    def is_flat(self) -> Array:
        """Whether the residual is zero at all of them."""
        return ~jnp.any((self.same > 0) | (self.other > 0))


def around(problem: Equations, point: Point, sizes: Array, stalled: Array) -> Neighbours:
    """Probe at half the digits of each variable."""
    radii = problem.eps**0.5 * sizes
    fraction = jnp.where(stalled, _STALLED_FRACTION, _FRACTION)
    nearby = Neighbours.of(problem, point, radii, radii, fraction, _NEAR_PROBES)
    # Beside a pole, one equation is larger on one side and smaller on the other.
    return nearby._replace(is_zero=nearby.is_zero & ((point.x.size > 1) | (abs(point.gradient) <= nearby.least)))


def has_underflowed(problem: Equations, point: Point, nearby: Neighbours) -> Array:
    """Whether a residual that is zero all round has only faded into rounding, as ``exp(−x)`` does."""
    return nearby.is_flat & (point.details.last_residual <= problem.resolution(point))


def check_without_derivatives(
    problem: Equations, point: Point, has_settled: Array, stalled: Array
) -> tuple[Array, Array]:
    """Whether the point is a root, and the probes that it took. The solver's estimate stands in for a Newton step."""
    # A start that no step could improve on gives no estimate, but may have been a root already.
    has_stayed = largest(abs(point.x) - problem.scales.sizes) <= problem.eps**0.5 * problem.typical_size(point)
    has_settled |= stalled & (problem.may_be_solved(point) | has_stayed)
    near, far = (problem.eps**0.5 * problem.typical_sizes(point, floor) for floor in (problem.tolerance, 1))
    fraction, probes = jnp.where(stalled, _STALLED_FRACTION, _FRACTION), jnp.where(stalled, _ALL_PROBES, _NEAR_PROBES)
    nearby = Neighbours.of(problem, point, near, far, fraction, has_settled * probes)
    return nearby.is_root & ~has_underflowed(problem, point, nearby), nearby.probes


def is_root(problem: Equations, point: Point) -> Array:
    """For a point that other code found, and so with no steps and no start to go by."""
    fraction, eps = problem.eps**_EXTERNAL_POWER, problem.eps
    # An entry that is nearly zero takes the scale of the others, or else that of 1.
    far = jnp.maximum(fraction * jnp.minimum(point.x_norm, 1), eps**0.5)
    near = jnp.maximum(fraction * abs(point.x), eps * far)
    return Neighbours.of(problem, point, near, jnp.maximum(near, far), _FRACTION, _ALL_PROBES).is_root
