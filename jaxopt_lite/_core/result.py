"""The result of a solve, and its status."""

import enum
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._jax.module import Module, PyTree, is_array
from .._jax.tracing import known_value

_MAX_ENTRIES_SHOWN = 8  # of an array, in a repr
_LONGEST_LINE = 200

RUNNING = -1  # the status inside the loop, before there is a reason to stop


class Status(enum.IntEnum):
    """Why a solve stopped. ``result.status`` is an integer array that compares with these.

    >>> result = jl.minimize(lambda x: -x, 0.0, on_failure="ignore")
    >>> jl.Status(int(result.status)).name
    'UNBOUNDED'
    """

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NONFINITE = 3
    UNBOUNDED = 4
    INFEASIBLE = 5


def status_if(condition: Any, status: Status, otherwise: Any = RUNNING) -> Array:
    return jnp.where(condition, jnp.int32(status), jnp.int32(otherwise))


class Doubt(enum.IntEnum):
    """The reason why the certificate last failed."""

    NONE = 0
    ILL_CONDITIONED = 1
    NOT_SMOOTH = 2
    NOT_ATTAINED = 3  # a plateau or an asymptote
    SADDLE = 4


def first_doubt(*cases: tuple[Array, Doubt]) -> Array:
    conditions, doubts = zip(*cases, strict=True)
    return jnp.select(conditions, list(map(jnp.int32, doubts)), jnp.int32(Doubt.NONE))


class History(Module):
    """One row per step: index 0 is the start, and the rows after the last step are NaN."""

    value: Array
    optimality: Array
    step_size: Array
    evaluations: Array
    recorded: PyTree = None


class Result(Module):
    """The outcome of a solve.

    Attributes:
        x: The solution, shaped like ``x0``. On failure, the best finite point seen; with ``tol=0``, the last.
        value: ``fun + term`` at ``x``; for equations, half the squared norm of the residual.
        aux: ``fun``'s second output at ``x``, or None.
        optimality: The largest entry of the gradient mapping; with no term, of the gradient; for equations,
            of the residual. With constraints, the largest of stationarity, violation and complementarity.
        steps: Accepted steps.
        evaluations: Passes over the objective: a value with its gradient, or a Hessian-vector product.
        status: Why it stopped, as an integer that compares with `Status`.
        history: None, or the ``value``, ``optimality``, ``step_size`` and ``evaluations`` of every step.
        multipliers: None, or those of the constraints, shaped like their outputs. They are positive on an upper bound.
        violation: None, or the largest distance of a constraint from its bounds.

    >>> result = jl.minimize(lambda x: (x - 3) ** 2, 0.0)
    >>> print(result.converged, round(float(result.x), 3))
    True 3.0
    """

    x: PyTree
    value: Array
    aux: PyTree
    optimality: Array
    steps: Array
    evaluations: Array
    status: Array
    history: History | None
    multipliers: PyTree = None
    violation: Array | None = None

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED

    def __repr__(self) -> str:
        codes = known_value(self.status) if isinstance(self.status, jax.Array | np.ndarray) else None
        if codes is None:
            status = _brief(self.status)
        elif codes.ndim == 0:
            status = Status(int(codes)).name
        else:
            status = ", ".join(f"{(codes == s).sum()} {s.name}" for s in Status if s in codes)
        violation = [] if self.violation is None else ["violation"]
        names = ["x", "value", "optimality", *violation, "steps", "evaluations"]
        return "\n".join([f"Result: {status}", *(f"  {n:<12}{_brief(getattr(self, n))}" for n in names)])


class Explained(Result):
    """A result with the certificate's `Doubt`, which `failure.report` puts in its message and then removes."""

    doubt: Array | None = None


def _brief(tree: PyTree) -> str:
    def text(leaf: Any) -> str:
        if not is_array(leaf):
            return getattr(leaf, "__name__", str(leaf))
        array = known_value(leaf) if isinstance(leaf.dtype, np.dtype) else None  # a random key has no NumPy form
        if array is None:
            return f"{leaf.dtype}{list(leaf.shape)}"
        if array.size > _MAX_ENTRIES_SHOWN:
            return f"{array.dtype}{list(array.shape)}"
        return " ".join(np.array2string(array, precision=6).split())

    line = str(jax.tree.map(text, tree)).replace("'", "")
    return line if len(line) <= _LONGEST_LINE else f"{len(jax.tree.leaves(tree))} arrays"


def worst_of(results: Result) -> Result:
    """Pick from a stack of results the first failure that ``tol=0`` does not excuse, or else the first failure."""
    is_serious = (results.status == Status.NONFINITE) | (results.status == Status.UNBOUNDED)
    index = jnp.where(jnp.any(is_serious), jnp.argmax(is_serious), jnp.argmin(results.converged))
    return jax.tree.map(operator.itemgetter(index), results)
