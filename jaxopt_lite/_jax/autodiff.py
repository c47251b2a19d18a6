"""Tools for custom derivative rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .backend import standard_promotion
from .module import PyTree, split


def is_zero(tangent: Any) -> bool:
    """Whether JAX knows that the tangent is zero. The rule needs ``symbolic_zeros=True``."""
    return isinstance(tangent, SymbolicZero)


def nonzero_tangents(tangents: Sequence[Any]) -> dict[int, Array]:
    """The tangents that are not symbolic zeros, by position."""
    return {i: tangent for i, tangent in enumerate(tangents) if not is_zero(tangent)}


def partial_jvp(function: Callable[[list[Any]], PyTree], primals: Sequence[Any], tangents: dict[int, Array]) -> Any:
    """``jax.jvp`` of a function of a list, with respect to only the entries that have a tangent."""

    def restricted(varied: dict[int, Array]) -> PyTree:
        return function([varied.get(i, primal) for i, primal in enumerate(primals)])

    return jax.jvp(restricted, ({i: primals[i] for i in tangents},), (tangents,))


def with_derivative_of(differentiable: Callable[..., Any], function: Callable[..., Any], *args: PyTree) -> Any:
    """``function(*args)``, but ``differentiable(*args)`` when a derivative is taken. Neither may close over arrays.

    The two must have the same value. A solve that is not unrolled then never pays for ``differentiable``.
    """
    arrays, skeleton = split(args)

    @standard_promotion()
    def rule(primals: Any, tangents: Any) -> Any:
        (arrays,) = primals
        (d_arrays,) = tangents
        return partial_jvp(lambda arrays: differentiable(*skeleton.fill(arrays)), arrays, nonzero_tangents(d_arrays))

    call = jax.custom_jvp(lambda arrays: function(*skeleton.fill(arrays)))
    call.defjvp(rule, symbolic_zeros=True)
    return call(arrays)


@jax.custom_jvp
def _one_if_differentiated(inputs: PyTree) -> Array:
    return jnp.zeros(())


_one_if_differentiated.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())), symbolic_zeros=True)


def is_differentiated(inputs: PyTree) -> Array:
    """Whether a derivative with respect to the inputs is being taken, which only a derivative rule can know."""
    return lax.stop_gradient(_one_if_differentiated(inputs)) > 0


def keeping_rule_in_scan(with_rule: Callable[[], tuple[Array, Array]], x: Array, value: Array) -> tuple[Array, Array]:
    """``with_rule()``, a ``custom_jvp`` that returns this vector and scalar, in a form that cannot lose its rule.

    In JAX 0.10, reverse mode through ``scan`` replaces a ``custom_jvp`` by its body, which would make second
    derivatives zero. Rules inside a linear solve's matrix survive, so this solves ``y − c·with_rule() = 0, c = 1``.
    """
    size = x.size

    def joined(x: Array, value: Array) -> Array:
        """``[x, value, 0]``. A concatenation would gather a sharded ``x``."""
        return jnp.where(jnp.arange(size + 2) == size, value, jnp.pad(x, (0, 2)))

    def shear(sign: int, v: Array) -> Array:
        return v + sign * v[-1] * joined(*with_rule())

    def solve_transposed(_: Any, v: Array) -> Array:
        return v.at[-1].add(jnp.sum(v * joined(x, value)))

    b = (jnp.arange(size + 2) == size + 1).astype(x.dtype)
    y = lax.custom_linear_solve(functools.partial(shear, -1), b, lambda _, v: shear(1, v), solve_transposed)
    return y[:size], y[size]
