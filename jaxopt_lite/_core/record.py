"""The history of a run and its progress bar."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._jax.control import batch_max, select
from .._jax.module import Module, PyTree, updated
from .problem import Problem
from .result import History
from .stopping.rules import Iterate

_MAX_HISTORY_BYTES = 2**32
_UPDATES_PER_DOUBLING = 32  # about so many updates of the bar for each doubling of the steps
_EVERY_STEP_UNTIL = 256


class Recorder(Module):
    """Writes the rows of a `History`."""

    rows: int
    record: Callable[[PyTree], PyTree] | None  # the user's function of x

    def _row(self, problem: Problem, iterate: Iterate, step_size: Any, evaluations: Array) -> History:
        point = iterate.point
        recorded = None if self.record is None else self.record(problem.solution(point.x))
        row = History(point.value, iterate.optimality, step_size, evaluations, recorded)
        return jax.tree.map(lambda a: jnp.asarray(a, _floating(a, point.value)), row)

    def start(self, problem: Problem, iterate: Iterate, evaluations: Array) -> History:
        row = self._row(problem, iterate, 0, evaluations)
        size = self.rows * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(row))
        if size > _MAX_HISTORY_BYTES:
            raise ValueError(
                f"The history of {self.rows - 1} steps would take {size / 2**30:.0f} GiB. "
                "Pass a smaller max_steps, or record less."
            )
        return jax.tree.map(lambda a: jnp.full((self.rows, *a.shape), jnp.nan, a.dtype).at[0].set(a), row)

    def write(self, history: Any, problem: Problem, iterate: Iterate, step_size: Array, evaluations: Array) -> History:
        row = self._row(problem, iterate, step_size, evaluations)
        return jax.tree.map(lambda rows, a: rows.at[iterate.steps].set(a), history, row)

    def revise(self, history: Any, problem: Problem, iterate: Iterate, is_latest: Array, evaluations: Array) -> History:
        """Write the outcome of a check into the last row, unless the check went back to an earlier point."""
        last = jax.tree.map(lambda rows: rows[iterate.steps], history)
        found = self._row(problem, iterate, last.step_size, evaluations)
        row = select(is_latest, found, updated(last, evaluations=found.evaluations))
        return jax.tree.map(lambda rows, a: rows.at[iterate.steps].set(a), history, row)


def _floating(a: Any, default: Array) -> Any:
    dtype = jnp.result_type(a)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else default.dtype


class ProgressBar:
    """A tqdm bar that the compiled loop updates through host callbacks. Under ``vmap`` it shows the maxima."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.bar: Any = None

    def update(self, iterate: Iterate) -> None:
        steps = batch_max(iterate.steps)
        interval = 1 + steps // _EVERY_STEP_UNTIL * (_EVERY_STEP_UNTIL // _UPDATES_PER_DOUBLING)
        lax.cond(steps % interval == 0, lambda: self._send(iterate, False), lambda: None)

    def close(self, iterate: Iterate) -> None:
        self._send(iterate, True)

    def _send(self, iterate: Iterate, last: bool) -> None:
        shown = lax.stop_gradient((iterate.steps, iterate.point.value, iterate.optimality))
        jax.debug.callback(self._show, *map(batch_max, shown), last)

    def _show(self, steps: Any, value: Any, optimality: Any, last: Any) -> None:
        from tqdm.auto import tqdm

        if self.bar is None or (steps <= 1 < self.bar.n and not last):  # an interrupted run leaves its bar behind
            self.bar = tqdm(desc=self.label, unit=" steps")
        self.bar.set_postfix(value=f"{float(value):.8g}", optimality=f"{float(optimality):.1e}", refresh=False)
        self.bar.update(int(steps) - self.bar.n)
        if last:
            self.bar.close()
            self.bar = None


@functools.cache
def progress_bar(label: str) -> ProgressBar:
    """The one bar with this label, so that a solve that is compiled in parts draws a single bar."""
    return ProgressBar(label)
