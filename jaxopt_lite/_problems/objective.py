"""The construction of a problem from the user's function."""

from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from .._core.blocks import blocks
from .._data import host, pytrees
from .._data.layout import Layout
from .._data.pytrees import NOTHING_HELD, Held
from .._data.rows import count_rows
from .._jax.conversions import is_made_float
from .._jax.module import Module, PyTree, form, is_array, split
from .._jax.sharding import as_given, is_distributed, joined
from .._jax.snapshot import Captures, Keyed, Snapshot, captures, holds_users_code
from .._jax.tracing import Traced, is_jitted, known_value
from .composite import Minimization
from .least_squares import LeastSquares

_NO_GRADIENT = "pass the function itself, since JAX finds the gradient. For one of your own, give it a jax.custom_vjp."


class Objective(NamedTuple):
    """The user's function with its arguments."""

    fun: Callable[..., Any]
    args: tuple[Any, ...]
    has_aux: bool = False
    least_squares: bool = False
    loss: Any = None  # of least squares
    held: Held = NOTHING_HELD
    captures: Hashable = None  # tells apart the programs of a function whose captured values have changed

    @staticmethod
    def checked(
        fun: Any, args: Any, dtype: Any, has_aux: bool, least_squares: bool, loss: Any = None, held: Held = NOTHING_HELD
    ) -> "Objective":
        if not callable(fun):
            raise TypeError(f"fun must be a function, but got {type(fun).__name__}.")
        if not has_aux and str(fun.__doc__).startswith("Value and gradient of"):
            raise TypeError(f"fun comes from jax.value_and_grad. Instead {_NO_GRADIENT}")
        if not isinstance(args, tuple):
            raise TypeError(
                f"args must be a tuple, but got {type(args).__name__}. For one argument write args=(value,)."
            )
        fun = pytrees.arguments("fun", fun, dtype)
        args = pytrees.arguments("args", args, dtype)
        return Objective(fun, args, bool(has_aux), least_squares, _checked_loss(loss, dtype), held)

    def traced_for(self, x: PyTree, *data: PyTree, batch_sizes: Collection[int] | None = None) -> "Objective":
        """Trace the objective with the values that it captures now, for calls on pytrees like these.

        ``batch_sizes`` lists every smaller number of rows that ``data`` will have. If that is not known, it is None,
        and ``fun`` is traced again inside the solve.
        """
        objective = self._with_snapshot(x, data, batch_sizes)
        if not holds_users_code(self.loss):
            return objective
        output, _ = jax.eval_shape(lambda: objective.output_and_aux(x))
        layout = Layout.of(output)
        zeros = np.broadcast_to(layout.dtype.type(0), sum(layout.sizes))
        return objective._replace(captures=(objective.captures, captures(self.loss, zeros, zeros)))

    def _with_snapshot(self, x: PyTree, data: tuple[PyTree, ...], batch_sizes: Any) -> "Objective":
        inputs = self.held.restore(x), *data, *self.args
        arrays, skeleton = split((self.fun, self.held, self.args))

        def call(x: PyTree, *others: PyTree) -> Any:
            *data, arrays = others
            fun, held, args = skeleton.fill(arrays)
            return fun(held.restore(x), *data, *args)

        _check_large_integers({"args": self.args, "data": data and data[0]}, call, x, *data, arrays)
        if is_jitted(self.fun):
            return self._replace(fun=as_given(self.fun, *inputs))
        snapshot = Snapshot.of(call, x, *data, arrays)
        if not snapshot.is_whole or is_distributed((snapshot, x, arrays, data)) or (data and batch_sizes is None):
            # The solve traces fun again. If fun is a pytree, its arrays must stay leaves.
            fun_arrays, _ = split(self.fun)
            retraced = self.fun if fun_arrays else Keyed(snapshot.key, self.fun)
            return self._replace(fun=as_given(retraced, *inputs), captures=Captures(snapshot.key))
        fun: Any = snapshot
        if data:
            batches = {rows: Snapshot.of(call, x, *_with_rows(data, rows), arrays) for rows in batch_sizes}
            fun = _ByBatchSize(batches | {count_rows(data): snapshot})
        return self._replace(fun=fun, args=(arrays,), held=NOTHING_HELD)

    def problem(self, x0: PyTree, term: PyTree) -> Minimization:
        """The problem on the vector ``Layout.of(x0).ravel(x0)``."""
        layout = Layout.of(x0)
        dtypes = list(layout.dtypes)

        def of_vector(vector: Array) -> tuple[Array, PyTree]:
            x = layout.unravel(vector)
            output, aux = self.output_and_aux(x)
            output = _residuals(output) if self.least_squares else _scalar(output, x)
            dtypes.extend(leaf.dtype for leaf in jax.tree.leaves(output))
            if self.least_squares:
                output = joined([Layout.of(leaf).ravel(leaf) for leaf in output])
            return output.astype(layout.dtype), aux

        vector = jax.ShapeDtypeStruct((sum(layout.sizes),), layout.dtype)
        function = Traced.of(of_vector, vector)  # which adds the output's dtypes to the list
        eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        terms = blocks(term, x0)
        if not self.least_squares:
            return Minimization(terms, layout, function, eps=eps).with_its_modes(layout.ravel(x0))
        residual, _ = function.shapes
        loss = self.loss and Traced.of(lambda r: self.loss(r, jnp.zeros_like(r)).astype(r.dtype), residual)
        return LeastSquares(terms, layout, function, loss=loss, eps=eps).with_its_modes(layout.ravel(x0))

    def output_and_aux(self, x: PyTree) -> tuple[Any, PyTree]:
        output = self.fun(self.held.restore(x), *self.args)
        if not self.has_aux:
            return output, None
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise TypeError("With has_aux=True, fun must return a pair (value, aux).")
        output, aux = output
        return output, aux

    def on_batch(self, batch: PyTree) -> "Objective":
        """The objective with these rows of data as its first argument."""
        return self._replace(args=(batch, *self.args))


class _ByBatchSize(Module):
    """A function of a batch, traced for each number of rows that it will see."""

    snapshots: dict[int, Snapshot]

    def __call__(self, x: PyTree, batch: PyTree, arrays: list[Array]) -> PyTree:
        return self.snapshots[count_rows(batch)](x, batch, arrays)


def _with_rows(data: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), jnp.result_type(a)), data)


def _check_large_integers(given: dict[str, PyTree], function: Callable[..., PyTree], *inputs: PyTree) -> None:
    """Refuse integers, such as timestamps, if the function makes floats of them and so loses their differences."""
    for (name, *path), leaf in jax.tree.leaves_with_path(given):
        is_integer = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
        known = known_value(leaf) if is_integer else None
        if known is None:
            continue
        try:
            host.check_digits(name.key + keystr(tuple(path)), known, host.LARGEST_WHOLE)
        except ValueError:
            ids = list(map(id, jax.tree.leaves(inputs)))
            position = ids.index(id(leaf)) - len(ids)  # from the end, since the jaxpr takes its constants first
            if is_made_float(Traced.of(function, *inputs).jaxpr, position):
                raise


def _checked_loss(loss: Any, dtype: Any) -> Any:
    if loss is None:
        return None
    if isinstance(loss, type) or not callable(loss) or getattr(loss, "_predicts", "score") != "score":
        raise TypeError(f"loss must be None, or a loss for residuals such as jl.losses.Huber(), but got {loss!r}.")
    return pytrees.arguments("loss", loss, dtype)


def _scalar(output: Any, x: PyTree) -> Array:
    if not (is_array(output) or isinstance(output, float)):
        hint = " If it returns (value, aux), pass has_aux=True." if isinstance(output, tuple) else ""
        if hint and len(output) == 2 and form(output[1]) == form(x):
            hint += f" If it returns its gradient too, {_NO_GRADIENT}"
        raise TypeError(f"fun must return a scalar, but returned a {type(output).__name__}.{hint}")
    output = jnp.asarray(output)
    if output.ndim:
        raise TypeError(
            f"fun must return a scalar, but returned shape {output.shape}. Sum it, or use least_squares for residuals."
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(f"fun must return a real floating-point scalar, but returned {output.dtype}.")
    return output


def _residuals(output: Any) -> list[Array]:
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(output)]
    if not any(leaf.size for leaf in leaves) or not all(jnp.issubdtype(a.dtype, jnp.inexact) for a in leaves):
        raise TypeError(f"residual must return floating-point arrays with at least one entry, but returned {output}.")
    return leaves
