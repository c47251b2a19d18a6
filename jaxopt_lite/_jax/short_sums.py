"""Sums over a short axis, rewritten as plain additions. Reverse mode makes one of each broadcast over coordinates.

On a CPU, XLA hands a sum and the operations around it to a library, which is several times as slow on short rows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .module import PyTree, updated
from .platform import is_cpu
from .tracing import Traced

_LONGEST_AXIS = 4


def with_short_sums_written_out(function: Callable[..., PyTree], *inputs: PyTree) -> Traced:
    traced = Traced.of(function, *inputs)
    if not is_cpu():
        return traced
    return updated(traced, jaxpr=traced.jaxpr.replace(eqns=list(map(_written_out, traced.jaxpr.eqns))))


def _written_out(equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name != "reduce_sum" or len(equation.params["axes"]) != 1:
        return equation
    (axis,) = equation.params["axes"]
    operand: Any = equation.invars[0].aval
    if not 0 < operand.shape[axis] <= _LONGEST_AXIS:
        return equation
    (call,) = jax.make_jaxpr(lambda a: _add_slices(a, axis))(operand).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@functools.partial(jax.jit, static_argnums=1)
def _add_slices(array: Array, axis: int) -> Array:
    return functools.reduce(lax.add, jnp.unstack(array, axis=axis))
