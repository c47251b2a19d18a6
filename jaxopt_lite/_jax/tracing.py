"""Queries about tracers and jaxprs, and functions that are traced once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import Tracer, eval_context, eval_jaxpr
from jax.extend.core import Jaxpr, JaxprEqn, get_opaque_trace_state, jaxprs_in_params

from .backend import IS_JAX_0_10
from .module import Module, PyTree, is_weakly_typed, static
from .platform import is_cpu

with eval_context():
    _EAGER = get_opaque_trace_state()
_JITTED = type(jax.jit(lambda: None))


def is_jitted(function: Any) -> bool:
    """Whether the function is wrapped in ``jit``, so that JAX itself keeps its first trace."""
    return isinstance(function, _JITTED)


def is_eager() -> bool:
    """Whether the caller is outside every transformation."""
    return get_opaque_trace_state() == _EAGER


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is under a transformation: ``jit``, ``vmap`` or a derivative."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def concrete(value: Any) -> Any:
    """The value, on its device, or None if it is abstract. Outside ``jit``, the tracers of ``grad`` are concrete."""
    return value.to_concrete_value() if isinstance(value, Tracer) else value


def known_value(value: Any) -> Any:
    """The value as a NumPy array, or None while it is only traced or other processes hold part of it."""
    value = concrete(value)
    elsewhere = isinstance(value, jax.Array) and not (value.is_fully_addressable or value.is_fully_replicated)
    return None if value is None or elsewhere else np.asarray(value)


def unwrapped(value: Any) -> Any:
    """JAX 0.10 wraps a jaxpr that has constants in a class of its own."""
    return getattr(value, "jaxpr", value) if IS_JAX_0_10 else value


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every operation, in nested functions too."""
    for equation in jaxpr.eqns:
        yield equation
        for nested in jaxprs_in_params(equation.params):
            yield from equations(nested)


def operand_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    """The size of every array that an operation reads."""
    return (getattr(operand.aval, "size", 0) for equation in equations(jaxpr) for operand in equation.invars)


def _released(constant: Any) -> Any:
    """Unwrap JAX's 32-bit copy of a NumPy array. While the wrapper lives, later traces reuse it, even if stale."""
    is_plain = isinstance(constant, np.ndarray) and not is_weakly_typed(constant)
    if is_plain and constant.dtype == jax.dtypes.canonicalize_dtype(constant.dtype):
        return np.asarray(constant)
    return constant


class Traced(Module):
    """A function traced once, with every array that it closes over as a leaf of this pytree."""

    constants: list[Array]
    jaxpr: Any = static()  # which takes the constants as its first inputs, and so does not keep them alive
    outputs: Any = static()  # the tree structure of the output

    @staticmethod
    def of(function: Callable[..., PyTree], *inputs: PyTree) -> "Traced":
        # A new lambda, since for a function that it has seen JAX would reuse the old trace and its constants.
        closed, shapes = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*inputs)
        jaxpr = unwrapped(closed)
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        return Traced(list(map(_released, closed.consts)), jaxpr, jax.tree.structure(shapes))

    def __call__(self, *inputs: PyTree) -> PyTree:
        with jax.debug_nans(False):  # as some of JAX's own functions were traced, which use NaN internally
            return self.outputs.unflatten(eval_jaxpr(self.jaxpr, [], *self.constants, *jax.tree.leaves(inputs)))

    @property
    def shapes(self) -> PyTree:
        """The shapes and dtypes of the output."""
        return self.outputs.unflatten([jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in self.jaxpr.outvars])

    @property
    def takes_vmap(self) -> bool:
        """Whether ``vmap`` works, whichever inputs are batched. A callback may have no batching rule."""
        methods = (equation.params.get("vmap_method", "") for equation in equations(self.jaxpr))
        return not self.may_deadlock and None not in methods

    @property
    def may_deadlock(self) -> bool:
        """Whether ``vmap`` may deadlock, as batched triangular solves do in JAX 0.10 on few cores."""
        unsafe = {"triangular_solve", "cholesky", "lu"}
        return IS_JAX_0_10 and is_cpu() and any(each.primitive.name in unsafe for each in equations(self.jaxpr))

    def jitted(self) -> Callable[..., PyTree]:
        """Compile a function of ``(constants, *inputs)``, which does not keep these constants: they may be tracers."""
        jaxpr = self.jaxpr
        outputs = self.outputs

        def jaxopt_lite(constants: list[Array], *inputs: PyTree) -> PyTree:
            return Traced(constants, jaxpr, outputs)(*inputs)

        return jax.jit(jaxopt_lite)


def call_releasing_constants(function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
    """Call a user's function, without keeping JAX's cached 32-bit copies of the NumPy arrays that it reads."""
    return Traced.of(function, *inputs)(*inputs)


class Failure(NamedTuple):
    """An exception without its traceback, whose frames would keep tracers alive."""

    kind: type[Exception]
    message: str


def attempt(function: Callable[..., PyTree], *inputs: PyTree, errors: list[Failure] | None = None) -> Traced | None:
    """Trace a derivative, or return None if JAX cannot take it. Any exception is recorded in ``errors``."""
    reasons = []

    def guarded(function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
        try:
            return function(*inputs)
        except Exception as error:  # of many kinds, since rules and libraries raise their own
            reasons.append(Failure(type(error), str(error)))
            return None

    # The inner guard is there because JAX never frees a trace that ends in an exception, nor what it closes over.
    traced = guarded(Traced.of, functools.partial(guarded, function), *inputs)
    if errors is not None:
        errors += reasons
    # Forward mode through a custom_vjp leaves this operation, which fails only when it is compiled.
    has_failed = reasons or any(equation.primitive.name == "custom_lin" for equation in equations(traced.jaxpr))
    return None if has_failed else traced
