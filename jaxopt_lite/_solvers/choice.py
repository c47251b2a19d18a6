"""Which solver suits a problem."""

from typing import Any

from jax import Array

from .._core.minimization import Composite, LeastSquares
from .._core.solver import Solver
from .._jax.backend import fits_in_memory
from .bfgs import BFGS
from .lbfgs import LBFGS
from .levenberg_marquardt import LevenbergMarquardt
from .newton import Newton
from .proximal_gradient import ProximalGradient

_SMALL_SIZE = 16  # up to this many variables, a dense matrix is cheap beside any function
_DENSE_SIZE = 128  # up to this many, it is cheap beside a function whose data is as large
_JACOBIAN_SIZE = 2000  # up to this many, the SVD of a Jacobian costs no more than the steps that it saves


def choose_solver(given: Solver[Any] | None, problem: Composite, x: Array, wants_all_digits: bool) -> Solver[Any]:
    """The solver that was given, if it takes the problem's term, or else the default.

    Newton's method ends with every digit right, but BFGS is quicker to any stated tolerance.
    """
    if given is None:
        return _default(problem, x, wants_all_digits)
    if problem.term is None or given._terms == "all" or (given._terms == "bounds" and problem.bounds(x) is not None):
        return given
    takes = "no term" if given._terms == "none" else "only Box and NonNegative"
    advice = type(_default(problem, x, wants_all_digits)).__name__
    raise ValueError(f"{type(given).__name__} takes {takes}, but got {problem.term}. Use {advice}.")


def resumed_default(default: Solver[Any], problem: Composite, earlier: str) -> Solver[Any]:
    """The default for a run that the named solver began. The data may have changed size, and with it the choice."""
    alike: dict[str, Solver[Any]] = {"BFGS": BFGS(), "LBFGS": LBFGS()}
    return alike.get(earlier, default) if problem.term is None and type(default).__name__ in alike else default


def _default(problem: Composite, x: Array, wants_all_digits: bool) -> Solver[Any]:
    if problem.term is not None and problem.bounds(x) is None:
        return ProximalGradient()
    if isinstance(problem, LeastSquares):
        rows, columns = problem.jacobian_shape(x)
        if columns <= _JACOBIAN_SIZE and fits_in_memory(rows * columns, x.dtype):
            return LevenbergMarquardt()
    if problem.term is not None:
        return LBFGS()
    if x.size <= _SMALL_SIZE:
        return Newton() if wants_all_digits else BFGS()
    # BFGS forgets no step, so it usually needs fewer evaluations.
    return BFGS() if x.size <= _DENSE_SIZE and x.size**2 <= problem.data_size else LBFGS()
