"""The choice of a solver for a problem."""

from typing import Any

from jax import Array

from .._core.solver import Solver
from .._data import checks
from .._jax.backend import fits_in_memory
from .._problems.composite import Composite
from .._problems.constrained import Constrained
from .._problems.equations import Equations
from .._problems.least_squares import LeastSquares
from .constrained.active_set import ActiveSet
from .constrained.augmented_lagrangian import AugmentedLagrangian
from .constrained.interior_point import InteriorPoint
from .constrained.subproblems import Augmented
from .proximal.proximal_gradient import ProximalGradient
from .roots.anderson import Anderson
from .roots.bracketing import Bracketing
from .roots.newton_krylov import NewtonKrylov
from .roots.newton_raphson import NewtonRaphson
from .smooth.bfgs import BFGS
from .smooth.lbfgs import LBFGS
from .smooth.levenberg_marquardt import LevenbergMarquardt, may_be_dense, variant
from .smooth.newton import Newton

_SMALL_SIZE = 16  # up to this many variables, a dense matrix is cheap beside any function
_DENSE_SIZE = 128  # up to this many, it is cheap beside a function whose data is as large
_DENSE_EQUATIONS = 1000  # up to this many, an LU factor takes milliseconds, and is far safer than a Krylov method
_DENSE_CONSTRAINED = 5000  # up to this many variables, a step of the interior point takes seconds at most
_ACTIVE_SET_SIZE = 100  # up to this many, an O(n²) update for each active row is cheaper than its factorisations


def choose_solver(
    given: Solver[Any] | None, problem: Composite, x: Array, wants_full_precision: bool, unrolled: bool
) -> Solver[Any]:
    """The solver that was given, if it takes the problem's term, or else the default.

    Newton's method ends at full precision, but BFGS is quicker to any stated tolerance.
    """
    default = _default(problem, x, wants_full_precision, unrolled)
    solver = default if given is None else given
    _refuse_active_set(solver)
    if isinstance(solver, Anderson | NewtonKrylov):
        raise ValueError(
            f"{type(solver).__name__} solves equations. Use it with root or fixed_point, "
            f"or use {type(default).__name__}."
        )
    if isinstance(solver, InteriorPoint | AugmentedLagrangian):
        raise ValueError(
            f"{type(solver).__name__} solves whole problems with constraints, in minimize, least_squares and qp. "
            f"Here, use {type(default).__name__}."
        )
    if not _takes_term(solver, problem, x):
        takes = "no term" if solver._terms == "none" else "only Box and NonNegative"
        raise ValueError(
            f"{type(solver).__name__} takes {takes}, but got {problem.term}. Use {type(default).__name__}."
        )
    if type(solver) is LevenbergMarquardt and isinstance(problem, LeastSquares) and not unrolled:
        return variant(problem, x)
    return solver


def _takes_term(solver: Solver[Any], problem: Composite, x: Array) -> bool:
    if problem.term is None or solver._terms == "all":
        return True
    return solver._terms == "bounds" and problem.bounds(x) is not None


def choose_root_solver(given: Solver[Any] | None, problem: Equations, x: Array) -> Solver[Equations]:
    if isinstance(given, Anderson | NewtonKrylov):
        return given
    if isinstance(given, Newton):
        return NewtonRaphson()
    if given is not None:
        raise ValueError(
            f"{type(given).__name__} is a minimiser, and does not solve equations. Use Newton, NewtonKrylov or "
            "Anderson, or use it with least_squares."
        )
    newton = NewtonRaphson() if x.size <= _DENSE_EQUATIONS else NewtonKrylov()
    default = Anderson() if problem.is_map or not problem.is_differentiable(x) else newton
    return Bracketing(default) if x.size == 1 and problem.term is not None else default


def _refuse_active_set(given: Solver[Any] | None) -> None:
    if isinstance(given, ActiveSet):
        raise ValueError("ActiveSet solves only quadratic programs. Use it with qp, or leave solver as None.")


def tries_active_set(variables: int) -> bool:
    """Whether the default for a quadratic program is `ActiveSet`, with the interior point as its successor."""
    return variables <= _ACTIVE_SET_SIZE


def takes_dense_solver(given: Solver[Any] | None, variables: int, rows: int, dtype: Any, is_box: bool) -> bool:
    """Whether a problem with constraints goes to `InteriorPoint` or `ActiveSet`, and not to `AugmentedLagrangian`."""
    if given is None:
        return is_box and variables <= _DENSE_CONSTRAINED and fits_in_memory((variables + rows) * variables, dtype)
    if isinstance(given, AugmentedLagrangian):
        return False
    name = type(given).__name__
    if not isinstance(given, InteriorPoint | ActiveSet):
        raise ValueError(
            f"{name} takes no constraints. Use InteriorPoint(), or AugmentedLagrangian(inner=...) round a minimiser."
        )
    if not is_box:
        raise ValueError(f"{name} takes only Box and NonNegative as a term. Use AugmentedLagrangian.")
    checks.require_memory(name, (variables + rows, variables), dtype, "Use AugmentedLagrangian.")
    return True


def choose_constrained_solver(given: Solver[Any] | None, problem: Constrained, w: Array) -> Solver[Constrained]:
    x, y = problem.split(w)
    _refuse_active_set(given)
    if takes_dense_solver(given, x.size, y.size, x.dtype, problem.bounds(x) is not None):
        return InteriorPoint()
    inner = given.inner if isinstance(given, AugmentedLagrangian) else None
    subproblem = Augmented.of(problem, y, y)
    return AugmentedLagrangian(choose_solver(inner, subproblem, x, wants_full_precision=False, unrolled=False))


def resumed_default(default: Solver[Any], problem: Composite, earlier: str) -> Solver[Any]:
    """The default for a run that the named solver began. The data may have changed size, and with it the choice."""
    quasi_newton: dict[str, Solver[Any]] = {"BFGS": BFGS(), "LBFGS": LBFGS()}
    depends_on_size = problem.term is None and type(default).__name__ in quasi_newton
    return quasi_newton.get(earlier, default) if depends_on_size else default


def _default(problem: Composite, x: Array, wants_full_precision: bool, unrolled: bool) -> Solver[Any]:
    if problem.term is not None and problem.bounds(x) is None:
        return ProximalGradient()
    if unrolled and not problem.has_all_modes:  # a step that takes curvature would need a third derivative
        return LBFGS()
    if isinstance(problem, LeastSquares) and (may_be_dense(problem, x) or (problem.has_all_modes and not unrolled)):
        return LevenbergMarquardt()
    if problem.term is not None:
        return LBFGS()
    if x.size <= _SMALL_SIZE:
        return Newton() if wants_full_precision else BFGS()
    # BFGS forgets no step, so it usually needs fewer evaluations.
    return BFGS() if x.size <= _DENSE_SIZE and x.size**2 <= problem.data_size else LBFGS()
