"""Keywords from SciPy and other libraries, refused with the names that they have here."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_BOUNDS = "term=jl.terms.Box(lower, upper), with all the lower bounds and then all the upper"
_INSTEAD = {
    **dict.fromkeys(["bounds", "bracket", "lb", "ub"], _BOUNDS),
    **dict.fromkeys(["maxiter", "max_iter", "max_nfev", "maxfev"], "{budget}"),
    **dict.fromkeys(["xtol", "ftol", "gtol", "rtol", "atol"], "tol, or leave it out for the default accuracy"),
    **dict.fromkeys(["jac", "grad", "hess", "hessp", "fprime"], "no derivative, since JAX finds it"),
    **dict.fromkeys(["verbose", "disp"], "progress=True"),
    "method": "a solver object as solver",
    "options": "{budget} and tol themselves",
    "callback": "history=, or use jl.Stepper",
}


def naming_foreign_keywords(function: Callable[P, T]) -> Callable[P, T]:
    own = inspect.signature(function).parameters
    budget = "max_epochs" if "max_epochs" in own else "max_steps"

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> T:
        for name in keywords:
            if name in _INSTEAD and name not in own:
                raise TypeError(f"{function.__name__} takes no {name}=. Pass {_INSTEAD[name].format(budget=budget)}.")
        return function(*args, **keywords)

    return checked
