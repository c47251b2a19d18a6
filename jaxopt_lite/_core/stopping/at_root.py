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
_FAST = 0.5  # the share of the residual that a step leaves
# The most that a residual may be of its size nearby. A stalled solver has reached its rounding errors.
SHARE, _STALLED_SHARE = 0.1, 0.75
_TOUCHING_SHARE = 1e-3  # for one that does not change sign, as at a double root
_MAX_PROBES = 8  # one or two are usually enough, but among many equations some are level in any one direction
_REDUCTION = 2  # of the residual, after a failed check and before the next


class Neighbours(NamedTuple):
    """What the residual is at points nearby."""

    sizes: Array  # the largest of each entry
    crosses: Array  # whether each has had the other sign
    is_dip: Array  # whether every entry at the point itself is at most its share of that
    probes: Array

    @staticmethod
    def of(problem: Equations, point: Point, radii: Array, share: Any, is_wanted: Any = True) -> "Neighbours":
        """A root is a dip. A pole, a jump and a minimum above zero are not."""
        x = point.x

        def probe(state: Neighbours) -> Neighbours:
            # Each pair of probes goes in about opposite directions, but no variable crosses zero, where domains end.
            signs = sign_pattern(x, _MAX_PROBES + state.probes // 2) * (1 - 2 * (state.probes % 2)).astype(x.dtype)
            signs = jnp.where(abs(x) > radii, signs, jnp.where(x < 0, -1, 1))
            moved = problem.feasible(x + signs * radii * (3 + uniform_pattern(x, state.probes)) / 4)
            residual = problem.residual(moved)
            sizes = jnp.maximum(state.sizes, finite_part(abs(residual)))
            crosses = state.crosses | (jnp.sign(point.gradient) * residual <= 0)
            is_dip = jnp.all(abs(point.gradient) <= jnp.where(crosses, share, _TOUCHING_SHARE) * sizes)
            return Neighbours(sizes, crosses, is_dip, state.probes + 1)

        start = Neighbours(jnp.zeros_like(x), jnp.zeros_like(x, bool), jnp.bool_(False), jnp.int32(0))
        return while_loop(lambda state: is_wanted & ~state.is_dip & (state.probes < _MAX_PROBES), probe, start)


class AtRoot(Rule[Equations]):
    """Converged when the steps have settled, and the residual of every equation dips to about zero."""

    def may_have_converged(self, problem: Equations, iterate: Iterate) -> Array:
        point, tol = iterate.point, _tolerance(problem)
        size = jnp.maximum(point.x_norm, tol * problem.typical_size(point))  # a root at zero gets twice the digits
        # While the residual falls fast, the last digits cost only a step.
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
        radii = problem.eps**0.5 * problem.typical_sizes(point, jnp.where(stalled, 1, _tolerance(problem)))
        nearby = Neighbours.of(problem, point, radii, jnp.where(stalled, _STALLED_SHARE, SHARE), has_settled)
        # A residual that faded to zero, and is zero all round, was lost in rounding, as exp(−x) is.
        is_lost = (point.details.last_residual <= problem.resolution(point)) & ~jnp.any(nearby.sizes > 0)
        return Termination(status_if(nearby.is_dip & ~is_lost, Status.CONVERGED), nearby.probes, _REDUCTION)


def is_near_root(problem: Equations, point: Point) -> Array:
    """Whether rounding can explain that no step helps."""
    return point.details.error <= _nearness(problem, point)


def _nearness(problem: Equations, point: Point) -> Array:
    return problem.eps**0.5 * problem.typical_size(point)


def _tolerance(problem: Equations) -> float:
    return max(_TOLERANCE, ROUNDINGS * problem.eps)
