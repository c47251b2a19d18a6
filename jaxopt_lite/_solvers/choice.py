"""Which solver suits a problem."""

import math

from jax import Array

from .._core.problem import Problem
from .._core.solver import Solver
from .._data.checks import fits
from .lbfgs import LBFGS
from .levenberg_marquardt import LevenbergMarquardt, jacobian_shape
from .newton import Newton
from .proximal_gradient import ProximalGradient

_NEWTON_SIZE = 16  # up to this many variables, a Hessian costs no more than the steps that it saves
_JACOBIAN_SIZE = 2000


def default_solver(problem: Problem, x: Array) -> Solver:
    if problem.term is not None and problem.bounds(x) is None:
        return ProximalGradient()
    if problem.least_squares and x.size <= _JACOBIAN_SIZE and fits(math.prod(jacobian_shape(problem, x)), x.dtype):
        return LevenbergMarquardt()
    return Newton() if problem.term is None and x.size <= _NEWTON_SIZE else LBFGS()


def check_solver(solver: Solver, problem: Problem, x: Array) -> None:
    if problem.term is not None and solver._takes != "all":
        is_box = problem.bounds(x) is not None
        if solver._takes == "none" or not is_box:
            takes = "no term" if solver._takes == "none" else "only Box and NonNegative"
            advice = type(default_solver(problem, x)).__name__
            raise ValueError(f"{type(solver).__name__} takes {takes}, but got {problem.term}. Use {advice}.")
    solver._check(problem, x)
