"""The rule for ``tol=None``."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._jax.module import PyTree
from ..minimization import Composite
from ..problem import Point
from ..result import Status, status_if
from .certificate import Certificate, nudges, resolution
from .escape import Escape, escapes
from .newton_step import newton_step
from .rules import Iterate, Rule, Termination, Tolerance

REDUCTION = 2  # after a failed check, the optimality must fall by this factor before the next


class Automatic(Rule[Composite]):
    """Converged when the certificate holds and no escape move finds a lower point."""

    def may_have_converged(self, problem: Composite, iterate: Iterate) -> Array:
        return (iterate.distance <= resolution(problem, iterate.point)) | (iterate.optimality == 0)

    def check_convergence(self, problem: Composite, iterate: Iterate, stalled: Array) -> Termination:
        point, newton = iterate.point, newton_step(problem, iterate)
        moves = nudges(problem, point, newton), escapes(problem, point, newton, stalled)
        (_, escape_moves), (nudge_changes, escape_changes) = moves, _changes_in_value(problem, point, moves)
        certificate = Certificate.of(problem, point, newton, nudge_changes)
        escape = Escape.of(problem, point, newton, certificate, escape_moves, escape_changes)

        # Where the Newton step is an estimate, a solver that is still moving knows better.
        has_settled = newton.is_exact | stalled | self.may_have_converged(problem, iterate)
        certified = (certificate.holds & has_settled) | (stalled & certificate.holds_after_stall(escape.rise))
        return Termination(
            status=status_if(certified & ~escape.refutes, Status.CONVERGED),
            evaluations=newton.evaluations + sum(map(len, jax.tree.leaves(moves))),
            reduction=REDUCTION,
            escape=jnp.where(escape.refutes, escape.move, newton.move),
        )


def _changes_in_value(problem: Composite, point: Point, moves: PyTree) -> PyTree:
    """The tree with each move replaced by the change in value that it causes. The objective is compiled once."""

    def change(move: Array) -> Array:
        x = problem.feasible(point.x + move)
        return problem.smooth(x) + problem.penalty(x) - point.value

    leaves, treedef = jax.tree.flatten(moves)
    changes = lax.map(change, jnp.concatenate(leaves, dtype=point.x.dtype))
    return jax.tree.unflatten(treedef, lax.split(changes, [len(leaf) for leaf in leaves]))


def stopping_rule(tol: Any) -> Rule[Any]:
    return Automatic() if tol is None else Tolerance(tol)
