"""From the user's function to a problem."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._data import pytrees
from .._data.layout import Layout
from .._jax.module import PyTree, is_array
from .._jax.sharding import as_given, joined
from .._jax.tracing import Traced
from .blocks import blocks
from .minimization import LeastSquares, Minimization


class Objective(NamedTuple):
    """The user's function with its arguments."""

    fun: Callable[..., Any]
    args: tuple[Any, ...]
    has_aux: bool = False
    least_squares: bool = False

    @staticmethod
    def checked(fun: Any, args: Any, dtype: Any, has_aux: bool, least_squares: bool) -> "Objective":
        if not callable(fun):
            raise TypeError(f"fun must be a function, but got {type(fun).__name__}.")
        if not isinstance(args, tuple):
            raise TypeError(
                f"args must be a tuple, but got {type(args).__name__}. For one argument write args=(value,)."
            )
        return Objective(pytrees.arguments(fun, dtype), pytrees.arguments(args, dtype), bool(has_aux), least_squares)

    def called_on(self, *leading: PyTree) -> "Objective":
        """The objective for calls on pytrees that are sharded as these are, followed by ``args``."""
        return self._replace(fun=as_given(self.fun, *leading, *self.args))

    def problem(self, x0: PyTree, term: PyTree) -> Minimization:
        """The problem on the vector ``Layout.of(x0).ravel(x0)``. ``fun`` is traced here, once."""
        layout = Layout.of(x0)
        dtypes = list(layout.dtypes)

        def of_vector(vector: Array) -> tuple[Array, PyTree]:
            output, aux = self.output_and_aux(layout.unravel(vector))
            output = _residuals(output) if self.least_squares else _scalar(output)
            dtypes.extend(leaf.dtype for leaf in jax.tree.leaves(output))
            if self.least_squares:
                output = joined([Layout.of(leaf).ravel(leaf) for leaf in output])
            return output.astype(layout.dtype), aux

        function = Traced.of(of_vector, jax.ShapeDtypeStruct((sum(layout.sizes),), layout.dtype))
        eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        return (LeastSquares if self.least_squares else Minimization)(blocks(term, x0), layout, function, eps=eps)

    def output_and_aux(self, x: PyTree) -> tuple[Any, PyTree]:
        output = self.fun(x, *self.args)
        if not self.has_aux:
            return output, None
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise TypeError("With has_aux=True, fun must return a pair (value, aux).")
        output, aux = output
        return output, aux

    def on_batch(self, batch: PyTree) -> "Objective":
        """The objective with these rows of data as its first argument."""
        return self._replace(args=(batch, *self.args))


def _scalar(output: Any) -> Array:
    if not (is_array(output) or isinstance(output, float)):
        hint = " If it returns (value, aux), pass has_aux=True." if isinstance(output, tuple) else ""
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
