"""The entry point for objectives that are a mean over rows of data."""

from collections.abc import Callable
from typing import Any, Literal

from jax import Array

from .._certificate.rule import stopping_rule
from .._core import failure
from .._core.derivative import Implicit, Unrolled
from .._core.result import Result, Status
from .._core.stopping.rules import Rule
from .._data import checks, pytrees
from .._data.layout import Layout
from .._data.rows import checked_rows, count_rows, take_rows
from .._jax.module import PyTree, updated
from .._jax.tracing import known_value
from .._problems.objective import Objective
from .._solvers.stochastic.batches import Batches
from .._solvers.stochastic.epochs import Stochastic
from .._solvers.stochastic.optax import StochasticOptax, is_optax
from .._solvers.stochastic.svrg import SVRG
from .chunks import traced_for_batches, within_memory
from .keywords import naming_foreign_keywords
from .minimize import set_up
from .options import Options
from .solve import Solve, solve


@naming_foreign_keywords
def minimize_stochastic(
    loss: Callable[..., Any],
    x0: PyTree,
    data: PyTree,
    args: tuple[Any, ...] = (),
    *,
    key: Array,
    solver: Any = None,
    batch_size: int = 32,
    max_epochs: Any = 100,
    tol: Any = 0,
    term: PyTree = None,
    has_aux: bool = False,
    history: bool | Callable[[PyTree], PyTree] = False,
    progress: bool = False,
    on_failure: Literal["warn", "raise", "ignore"] = "warn",
    diff: Implicit | Unrolled | None = None,
) -> Result:
    """Minimise ``loss(x, data, *args) + term(x)`` by steps on shuffled batches of rows, in one compiled loop.

    A step of the result is an epoch. The value, the optimality and ``aux`` are those of the whole data, and so is
    the derivative. The keywords that are not described here are those of `minimize`.

    Args:
        loss: ``loss(x, batch, *args)`` is the mean over a batch, which has the structure of ``data``.
        data: A pytree of arrays or tables, all with the same number of rows. A list of numbers is an array.
        key: A JAX random key, which decides the order of the rows in every epoch.
        solver: `SGD`, `SVRG` or any optax optimiser. None means ``SVRG()``.
        batch_size: The rows in a batch. Any that are left over make a last, smaller one.
        max_epochs: The budget.
        tol: As in `minimize`, but the default runs the whole budget. An implicit derivative needs another value.

    >>> loss = lambda x, rows: jnp.mean((x - rows) ** 2)
    >>> result = jl.minimize_stochastic(loss, 0.0, jnp.arange(101.0), key=jax.random.key(0), tol=1e-4)
    >>> print(result.converged, round(float(result.x), 3))
    True 50.0
    """
    max_epochs = checks.budget("max_epochs", max_epochs)
    options = Options.checked(_checked_solver(solver), max_epochs, history, progress, on_failure, diff)
    x0, dtype, held = pytrees.variables(x0)
    tol = checks.tolerance(tol)
    objective = Objective.checked(loss, args, dtype, has_aux, least_squares=False, held=held)
    data = checked_rows(data, dtype)
    size = min(checks.count("batch_size", batch_size, 1), count_rows(data))
    term, rule, options = pytrees.settings((term, stopping_rule(tol), options), dtype)
    objective, stored = traced_for_batches(objective, x0, data, size)
    key = checks.random_key(key)
    options = options.prepared(x0, held, term)
    result = solve(_set_up, Solve.users_result, objective, data, size, stored, key, x0, term, rule, options)
    result = updated(result, x=held.restore(result.x))
    return failure.report(result, on_failure, tol, _explain)


def _checked_solver(solver: Any) -> Stochastic:
    if is_optax(solver):
        return StochasticOptax(solver)
    if isinstance(solver, Stochastic | None):
        return solver or SVRG()
    raise TypeError(
        f"solver must be jl.SGD(step), jl.SVRG() or an optax optimiser such as optax.adam(1e-3), but got {solver!r}."
    )


def _set_up(
    objective: Objective,
    data: PyTree,
    size: int,
    stored: int | None,
    key: Array,
    x0: PyTree,
    term: PyTree,
    rule: Rule[Any],
    options: Options,
) -> Solve:
    def batch_loss(x: Array, indices: Array) -> Array:
        return objective.on_batch(take_rows(data, indices)).problem(x0, None).smooth(x)

    batches = Batches.of(batch_loss, Layout.of(x0).ravel(x0), key, count_rows(data), size)
    on_all_rows = within_memory(objective, x0, data, size, stored)
    solver = updated(options.solver, _batches=batches)
    return set_up(on_all_rows, x0, term, rule, options._replace(solver=solver))


def _explain(status: Status, result: Result) -> str:
    if status == Status.MAX_STEPS:
        return "The budget ran out. Raise max_epochs or loosen tol. Solvers other than SVRG need a decaying step."
    if status == Status.NONFINITE and known_value(result.steps):
        return "The steps diverged. Use a smaller step size, or SVRG(), which chooses its own."
    return failure.explain(status, result)
