"""The history of a run and its progress bar."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._jax.module import PyTree
from .result import History
from .stopping import Standing

_MAX_HISTORY_BYTES = 2**32


class Recorder:
    """Writes the rows of a `History`. With no ``rows`` it keeps none."""

    def __init__(self, rows: int | None, record: Callable[[Array], PyTree] | None) -> None:
        self.rows, self.record = rows, record

    def _row(self, at: Standing, step_size: Any, evaluations: Array) -> History:
        recorded = None if self.record is None else self.record(at.point.x)
        row = History(at.point.value, at.optimality, step_size, evaluations, recorded)
        return jax.tree.map(lambda a: jnp.asarray(a, _floating(a, at.point.value)), row)

    def start(self, at: Standing, evaluations: Array) -> History | None:
        if self.rows is None:
            return None
        row = self._row(at, 0, evaluations)
        size = self.rows * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(row))
        if size > _MAX_HISTORY_BYTES:
            raise ValueError(
                f"The history of {self.rows - 1} steps would take {size / 2**30:.0f} GiB. "
                "Pass a smaller max_steps, or record less."
            )
        return jax.tree.map(lambda a: jnp.full((self.rows, *a.shape), jnp.nan, a.dtype).at[0].set(a), row)

    def write(self, history: Any, at: Standing, step_size: Array, evaluations: Array) -> Any:
        if history is None:
            return None
        row = self._row(at, step_size, evaluations)
        return jax.tree.map(lambda rows, a: rows.at[at.steps].set(a), history, row)


def _floating(a: Any, default: Array) -> Any:
    dtype = jnp.result_type(a)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else default.dtype


class ProgressBar:
    """A tqdm bar that the compiled loop updates through host callbacks, less often as the run grows."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.bar: Any = None

    def update(self, at: Standing) -> None:
        due = at.steps % (1 + at.steps // 256 * 8) == 0
        lax.cond(due, lambda: self._send(at, False), lambda: None)

    def close(self, at: Standing, last: Any = True) -> None:
        self._send(at, last)

    def _send(self, at: Standing, last: Any) -> None:
        jax.debug.callback(self._show, at.steps, at.point.value, at.optimality, last)

    def _show(self, steps: Any, value: Any, optimality: Any, last: Any) -> None:
        from tqdm.auto import tqdm

        if self.bar is None or steps < self.bar.n:  # an interrupted run leaves its bar behind
            self.bar = tqdm(desc=self.label, unit=" steps")
        self.bar.set_postfix(value=f"{float(value):.8g}", optimality=f"{float(optimality):.1e}", refresh=False)
        self.bar.update(int(steps) - self.bar.n)
        if last:
            self.bar.close()
            self.bar = None
