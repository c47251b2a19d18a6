"""The warnings and errors of a failed solve, each with its cause and a remedy."""

import inspect
import os
import warnings
from collections.abc import Callable

import jax
import numpy as np

from .._jax.module import is_inexact
from .._jax.tracing import known_value
from .result import Doubt, Result, Status

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DOUBTS = {
    Doubt.ILL_CONDITIONED: (
        "The problem is too ill-conditioned here to tell a solution from a slope that rounding hides. "
        "Use float64, centre the data, remove redundant variables or add a penalty."
    ),
    Doubt.NOT_SMOOTH: (
        "A function is not smooth here, or is too noisy: it does not follow its own derivatives. "
        "Put a nonsmooth part in a term, write a maximum as one constraint for each piece, or pass a tol."
    ),
    Doubt.NOT_ATTAINED: (
        "No minimum or root is attained nearby: x is on a plateau or an asymptote. "
        "Add a penalty or bounds, or start elsewhere."
    ),
    Doubt.SADDLE: "This is a maximum or a saddle. Start elsewhere, or use Newton.",
}


class ConvergenceWarning(UserWarning):
    """An eager solve did not converge, under ``on_failure="warn"``.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     result = jl.minimize(lambda x: -x, 0.0)
    >>> caught[0].category is jl.ConvergenceWarning
    True
    """


class ConvergenceError(RuntimeError):
    """A solve did not converge, under ``on_failure="raise"``. ``.result`` holds what it reached.

    >>> try:
    ...     jl.minimize(lambda x: -x, 0.0, on_failure="raise")
    ... except jl.ConvergenceError as error:
    ...     print(error.result.status == jl.Status.UNBOUNDED)
    True
    """

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result


def explain(status: Status, result: Result) -> str:
    """The cause of a failure, and a remedy."""
    value = float(known_value(result.value))
    optimality = float(known_value(result.optimality))
    if status == Status.MAX_STEPS:
        return "The budget ran out. Raise max_steps, loosen tol, rescale the variables or try another solver."
    if status == Status.UNBOUNDED:
        return "The objective keeps falling and seems to have no minimum. Check its sign, or add a penalty or bounds."
    if status == Status.STALLED and optimality == 0:
        return "The gradient is zero, but this is a maximum or a saddle. Start elsewhere, or use Newton."
    if status == Status.STALLED:
        return (
            "No step makes progress. If rounding is the limit, loosen tol, rescale the variables or use float64; "
            "otherwise check that fun is smooth, that its gradient is right, and that x is not on a plateau."
        )
    variables = map(known_value, filter(is_inexact, jax.tree.leaves(result.x)))
    if not all(leaf is None or np.isfinite(leaf).all() for leaf in variables):
        return "x0 is not finite, or the constraint set is empty. Check x0 and the term's parameters."
    if not np.isfinite(value):
        return f"The value of fun is {value} at x0. Start inside its domain, and check the data for NaN."
    if not np.isfinite(optimality):
        return "The gradient of fun is not finite at x0. Start elsewhere, or look for a sqrt, norm or where at 0."
    return "A step led to NaN or inf. Use a smaller step size, or let the solver choose it."


def report(
    result: Result,
    on_failure: str,
    tol: object,
    explain: Callable[[Status, Result], str] = explain,
    category: type[ConvergenceWarning] = ConvergenceWarning,
) -> Result:
    """Act on ``on_failure``, and return the user's result. Only ``"raise"`` calls the host from compiled code."""
    fields = dict(vars(result))
    doubt = fields.pop("doubt", Doubt.NONE.value)
    result = Result(**fields)

    def act(result: Result, tol: object, doubt: object) -> None:
        status = Status(int(known_value(result.status)))
        whole_budget_asked = tol is not None and known_value(tol) == 0
        if status == Status.CONVERGED or (whole_budget_asked and status in (Status.MAX_STEPS, Status.STALLED)):
            return
        steps = known_value(result.steps)
        optimality = known_value(result.optimality)
        stall_doubt = Doubt(int(known_value(doubt))) if status == Status.STALLED else Doubt.NONE
        cause = _DOUBTS.get(stall_doubt) or explain(status, result)
        message = f"{status.name} after {steps} steps, at optimality {optimality:.3g}. {cause}"
        if on_failure == "raise":
            raise ConvergenceError(message, result)
        warnings.warn(message, category, stacklevel=_first_frame_outside())

    if on_failure != "ignore" and known_value(result.status) is not None:
        act(result, tol, doubt)
    elif on_failure == "raise":
        jax.debug.callback(act, result, tol, doubt)
    return result


def _first_frame_outside() -> int:
    frames = inspect.stack(0)
    return next((level for level, frame in enumerate(frames) if not frame.filename.startswith(_PACKAGE)), 1)
