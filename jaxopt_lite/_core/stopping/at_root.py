"""The rule for equations with ``tol=None``. It needs no derivative, and is blind to the units of each equation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._data.arrays import finite_part, largest, sign_pattern, uniform_pattern
from ..._jax.control import while_loop
from ..equations import ROUNDINGS, Equations
from ..problem import Point
from ..result import Status, status_if
from .rules import Iterate, Rule, Termination

_TOLERANCE = 1e-10  # on the error, relative to x, where the precision allows it
_FAST = 0.5  # convergence is fast if a step leaves less than this share of the residual
_REDUCTION = 2  # of the residual, after a failed check and before the next

# The most that a residual may be, as a share of the largest value of the same sign nearby:
_SHARE = 0.1  # if it changes sign nearby
_STALLED_SHARE = 0.75  # the same, once rounding has stopped the solver
_TOUCHING_SHARE = 1e-3  # if it does not, as at a double root
_ONE_SIDED_ROUNDINGS = 4  # a root on a bound has only the other sign nearby. Its share is this times the radius, √eps

_NEAR_PROBES = 8  # one or two are usually enough, but among many equations some are level in any one direction
_ALL_PROBES = 14  # with the far ones
_FOREIGN_POWER = 1 / 4  # of eps: the radius for a point from other code, which stops sooner than our solvers


class Neighbours(NamedTuple):
    """The residual at points round a candidate. Each array has an entry for each equation."""

    same: Array  # the largest size with the candidate's own sign
    other: Array  # the largest with the other sign, or −1 if there has been none
    is_zero: Array  # whether the candidate's residual is negligible beside those
    probes: Array

    @staticmethod
    def of(problem: Equations, point: Point, near: Array, far: Array, share: Any, most_probes: Any) -> "Neighbours":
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
            most = jnp.where(other >= 0, share, jnp.where(is_far, 0, _TOUCHING_SHARE)) * same
            most = jnp.maximum(most, _ONE_SIDED_ROUNDINGS * problem.eps**0.5 * other)
            return Neighbours(same, other, state.is_zero | (size <= most), k + 1)

        start = Neighbours(jnp.zeros_like(x), jnp.full_like(x, -1), jnp.zeros_like(x, bool), jnp.int32(0))
        return while_loop(lambda state: ~jnp.all(state.is_zero) & (state.probes < most_probes), probe, start)


class AtRoot(Rule[Equations]):
    """Converged when the steps have settled, and every residual is negligible beside its values nearby."""

    def may_have_converged(self, problem: Equations, iterate: Iterate) -> Array:
        point, tol = iterate.point, tolerance(problem)
        size = jnp.maximum(point.x_norm, tol * problem.typical_size(point))  # a root at zero gets twice the digits
        # While convergence is fast, the last digits cost only a step.
        share = jnp.clip(point.grad_norm / (_FAST * point.details.last_residual), 1 / ROUNDINGS, 1)
        has_settled = (point.details.error <= share * tol * size) & (iterate.distance <= tol**0.5 * size)
        return has_settled | (iterate.optimality == 0)

    def may_pass_if_stalled(self, problem: Equations, iterate: Iterate) -> Array:
        return is_near_root(problem, iterate.point)  # the norm may be all rounding error, of the largest equation

    def check_convergence(self, problem: Equations, iterate: Iterate, stalled: Array) -> Termination:
        point = iterate.point
        # A start that no step could improve on gives no estimate, but may have been a root already.
        has_stayed = largest(abs(point.x) - problem.scales.sizes) <= _nearness(problem, point)
        is_near = is_near_root(problem, point) | has_stayed
        has_settled = self.may_have_converged(problem, iterate) | (stalled & is_near)

        near, far = (problem.eps**0.5 * problem.typical_sizes(point, floor) for floor in (tolerance(problem), 1))
        share, probes = jnp.where(stalled, _STALLED_SHARE, _SHARE), jnp.where(stalled, _ALL_PROBES, _NEAR_PROBES)
        nearby = Neighbours.of(problem, point, near, far, share, has_settled * probes)
        # A residual that faded to zero, and is zero nearby too, was lost in rounding, as exp(−x) is.
        is_flat = ~jnp.any((nearby.same > 0) | (nearby.other > 0))
        is_lost = is_flat & (point.details.last_residual <= problem.resolution(point))
        return Termination(status_if(jnp.all(nearby.is_zero) & ~is_lost, Status.CONVERGED), nearby.probes, _REDUCTION)


def is_root(problem: Equations, point: Point) -> Array:
    """For a point that other code found, and so with no steps and no start to go by."""
    share, eps = problem.eps**_FOREIGN_POWER, problem.eps
    # An entry that is nearly zero takes the scale of the others, or else that of 1.
    far = jnp.maximum(share * jnp.minimum(point.x_norm, 1), eps**0.5)
    near = jnp.maximum(share * abs(point.x), eps * far)
    return jnp.all(Neighbours.of(problem, point, near, jnp.maximum(near, far), _SHARE, _ALL_PROBES).is_zero)


def is_near_root(problem: Equations, point: Point) -> Array:
    """Whether rounding can explain that no step helps."""
    return point.details.error <= _nearness(problem, point)


def _nearness(problem: Equations, point: Point) -> Array:
    return problem.eps**0.5 * problem.typical_size(point)


def tolerance(problem: Equations) -> float:
    return max(_TOLERANCE, ROUNDINGS * problem.eps)
