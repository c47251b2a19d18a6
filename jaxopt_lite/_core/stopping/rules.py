"""The interface of a stopping rule, and the rule for a numeric ``tol``."""

from abc import abstractmethod
from typing import Any, ClassVar, Generic, NamedTuple

from jax import Array

from ..._jax.module import Module
from ..problem import AnyPoint, P, Problem
from ..result import Status, status_if


class Iterate(NamedTuple):
    """The current point, with what a rule needs to know of the run."""

    point: AnyPoint
    optimality: Array
    distance: Array  # the max norm of the last step
    steps: Array


class Termination(NamedTuple):
    """The outcome of a check."""

    status: Array  # RUNNING, unless the rule ends the run
    evaluations: Any = 0
    reduction: Any = 1.0  # the factor by which the optimality must fall before another check can succeed
    escape: Array | None = None  # a move for the solver to try next: to a lower point, or else the Newton step
    polished: AnyPoint | None = None  # the point that was certified
    needs_polish: Any = False  # whether the certificate holds for that point but not for the solver's
    doubt: Any = 0  # a `Doubt`
    is_deferred: Any = False  # whether the check was left to the second stage. The other fields then mean nothing


class Rule(Module, Generic[P]):
    """A cheap test for every step, and a check that decides."""

    certifies: ClassVar[bool] = False  # whether its checks give evidence, which may overrule a divergence

    @property
    def explains(self) -> bool:
        """Whether the result is to be `Explained`."""
        return False

    @abstractmethod
    def may_have_converged(self, problem: P, iterate: Iterate) -> Array:
        """The cheap test, which asks for a check. The schedule and the end of the run ask for others."""

    @abstractmethod
    def check_convergence(self, problem: P, iterate: Iterate, stalled: Array) -> Termination:
        """Decide whether the run ends. ``stalled`` says that the solver can do no more."""

    def may_pass_if_stalled(self, problem: P, iterate: Iterate) -> Any:
        """Whether a run that ends here should have this point checked, even if an earlier one had a lower merit."""
        return False

    def first_stage(self, problem: P, x: Array) -> "Rule[P]":
        """A rule that is quicker to compile, and whose check gives the same outcome or defers."""
        return self

    def checks_once(self, problem: P) -> bool:
        """Whether the check always confirms the cheap test, so that the first check ends the run."""
        return False

    @property
    def uses_whole_budget(self) -> Any:
        """Whether to go on without progress, and to return the last point and not the best."""
        return False


class Tolerance(Rule[Problem]):
    """Converged exactly when ``optimality <= tol``."""

    tol: Array

    def may_have_converged(self, problem: Problem, iterate: Iterate) -> Array:
        return iterate.optimality <= self.tol

    def check_convergence(self, problem: Problem, iterate: Iterate, stalled: Array) -> Termination:
        return Termination(status_if(iterate.optimality <= self.tol, Status.CONVERGED))

    def checks_once(self, problem: Problem) -> bool:
        return not problem.rescales_optimality

    @property
    def uses_whole_budget(self) -> Any:
        return self.tol == 0
