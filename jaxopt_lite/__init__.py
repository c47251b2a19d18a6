"""Fast, truthful, differentiable optimisation for JAX."""

import importlib
from types import ModuleType

from . import kernels, line_search, losses, mirror, risk, svm, terms, theory
from ._api.bregman import bregman
from ._api.constrained import Constraint
from ._api.covariance import covariance
from ._api.minimize import least_squares, minimize
from ._api.qp import qp
from ._api.roots import fixed_point, implicit, root
from ._api.stepper import Stepper
from ._api.stochastic import minimize_stochastic
from ._core.derivative import Implicit, Unrolled
from ._core.failure import ConvergenceError, ConvergenceWarning
from ._core.result import Result, Status
from ._solvers.constrained.active_set import ActiveSet
from ._solvers.constrained.augmented_lagrangian import AugmentedLagrangian
from ._solvers.constrained.interior_point import InteriorPoint
from ._solvers.proximal.mirror_descent import MirrorDescent
from ._solvers.proximal.proximal_gradient import ProximalGradient
from ._solvers.roots.anderson import Anderson
from ._solvers.roots.newton_krylov import NewtonKrylov
from ._solvers.smooth.bfgs import BFGS
from ._solvers.smooth.gradient_descent import GradientDescent
from ._solvers.smooth.lbfgs import LBFGS
from ._solvers.smooth.levenberg_marquardt import LevenbergMarquardt
from ._solvers.smooth.newton import Newton
from ._solvers.smooth.newton_cg import NewtonCG
from ._solvers.stochastic.sgd import SGD
from ._solvers.stochastic.svrg import SVRG
from ._stored import keep_old_paths

ProjectedGradient = ProximalGradient

keep_old_paths()

__all__ = [
    "BFGS",
    "LBFGS",
    "SGD",
    "SVRG",
    "ActiveSet",
    "Anderson",
    "AugmentedLagrangian",
    "Constraint",
    "ConvergenceError",
    "ConvergenceWarning",
    "GradientDescent",
    "Implicit",
    "InteriorPoint",
    "LevenbergMarquardt",
    "MirrorDescent",
    "Newton",
    "NewtonCG",
    "NewtonKrylov",
    "ProjectedGradient",
    "ProximalGradient",
    "Result",
    "Status",
    "Stepper",
    "Unrolled",
    "bregman",
    "covariance",
    "fixed_point",
    "implicit",
    "kernels",
    "least_squares",
    "line_search",
    "losses",
    "minimize",
    "minimize_stochastic",
    "mirror",
    "qp",
    "risk",
    "root",
    "svm",
    "terms",
    "theory",
]


def __getattr__(name: str) -> ModuleType:
    """Import the parts that need an extra on first use."""
    if name in ("estimators", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
