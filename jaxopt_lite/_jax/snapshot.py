"""Snapshots of a user's function, which is traced at every call and compiled again only if its operations change."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.errors import UnexpectedTracerError
from jax.extend.core import Jaxpr, Var

from .module import Module, PyTree, is_inexact, is_ours, split, static
from .platform import platform, tracing_for
from .signature import Signature, float_literals, is_float_literal, key_of
from .tracing import Failure, Traced, attempt, is_jitted

_MAX_HISTORIES = 512  # in the cache
_LEAKS = "a derivative rule closes over an argument"


@dataclasses.dataclass(eq=False)
class _History:
    """The record of all the traces that have the same operations."""

    literals: tuple[Hashable, ...] | None = None  # those of the first trace
    varying: frozenset[int] = frozenset()  # the indices of the literals that have had another value since
    derivative_key: Hashable = None  # the last `_key_of_derivative`
    derivative_inputs: Hashable = None  # the rules and the varying literals for which that was computed


@functools.lru_cache(maxsize=_MAX_HISTORIES)
def _history(operations: Hashable) -> _History:
    return _History()


@dataclasses.dataclass(frozen=True)
class _Operations:
    """A jaxpr in which some literals are inputs. Those that have equal keys share their compiled code."""

    key: tuple[Hashable, ...]
    varying: frozenset[int]
    outputs: Any
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    def __call__(self, constants: list[Array], literals: list[Array], *inputs: PyTree) -> PyTree:
        return Traced([*literals, *constants], self._with_inputs() if literals else self.jaxpr, self.outputs)(*inputs)

    def _with_inputs(self) -> Jaxpr:
        places = itertools.count()
        inputs = []

        def operand(atom: Any) -> Any:
            if not (is_float_literal(atom) and next(places) in self.varying):
                return atom
            inputs.append(Var(atom.aval))
            return inputs[-1]

        equations = [equation.replace(invars=list(map(operand, equation.invars))) for equation in self.jaxpr.eqns]
        return self.jaxpr.replace(invars=[*inputs, *self.jaxpr.invars], eqns=equations)


class Snapshot(Module):
    """A traced function whose leaves are the arrays that it captures, and the numbers that have been seen to change.

    The other numbers stay in the operations, where the compiler can use their values.
    """

    constants: list[Array]
    literals: list[Array]
    operations: _Operations = static()

    @staticmethod
    def of(function: Callable[..., PyTree], x: PyTree, *others: PyTree) -> "Snapshot":
        """Trace a function that will be differentiated in ``x``."""
        expected = platform((x, others))
        with tracing_for(expected):
            snapshot = Snapshot._traced(function, x, *others)
        actual = platform((x, others, snapshot))
        if actual == expected:
            return snapshot
        with tracing_for(actual):  # The function closes over arrays on another device.
            return Snapshot._traced(function, x, *others)

    @staticmethod
    def _traced(function: Callable[..., PyTree], x: PyTree, *others: PyTree) -> "Snapshot":
        traced = Traced.of(function, x, *others)
        _check_no_refs(traced)
        signature = Signature.of(traced.jaxpr)
        history = _history(signature.operations)
        if history.literals is None:
            history.literals = signature.literals
        history.varying |= {i for i, value in enumerate(signature.literals) if value != history.literals[i]}

        constants = [a if isinstance(a, Array) else np.asarray(a) for a in traced.constants]
        atoms = float_literals(traced.jaxpr) if history.varying else []
        literals: Any = [np.asarray(atoms[i].val, atoms[i].aval.dtype) for i in sorted(history.varying)]
        operations = _Operations((history,), history.varying, traced.outputs, traced.jaxpr)
        snapshot = Snapshot(constants, literals, operations)
        if not signature.rules:
            return snapshot
        # A custom derivative rule captures values too, and shows them only when it is used.
        derivative_inputs = signature.rules, history.varying
        if history.derivative_inputs != derivative_inputs:
            history.derivative_key = _key_of_derivative(snapshot, x, *others)
            history.derivative_inputs = derivative_inputs
        return Snapshot(constants, literals, dataclasses.replace(operations, key=(history, history.derivative_key)))

    def __call__(self, *inputs: PyTree) -> PyTree:
        return self.operations(self.constants, self.literals, *inputs)

    @property
    def is_whole(self) -> bool:
        """Whether the snapshot can replace the function. A rule that closes over an argument needs its own trace."""
        return _LEAKS not in self.operations.key

    @property
    def key(self) -> Hashable:
        """A key that changes with anything that the function captures."""
        return self.operations, key_of((*self.constants, *self.literals))


def captures(function: Callable[..., PyTree], *inputs: PyTree) -> Hashable:
    """A static leaf to pass beside a function that is traced later, so that no stale program is reused."""
    arrays, skeleton = split((function, inputs[1:]))

    def call(x: PyTree, arrays: list[Array]) -> PyTree:
        function, others = skeleton.fill(arrays)
        return function(x, *others)

    return None if is_jitted(function) else Captures(Snapshot.of(call, inputs[0], arrays).key)


@dataclasses.dataclass(frozen=True)
class Captures:
    """A key as a single leaf."""

    key: Hashable


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A function that is traced later, and equals any other whose `Snapshot` has the same key."""

    key: Hashable
    function: Callable[..., Any] = dataclasses.field(compare=False)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def holds_users_code(tree: PyTree) -> bool:
    """Whether the tree holds a function, or a `Module` whose class is not ours."""

    def is_users(node: Any) -> bool:
        return isinstance(node, Module) and not is_ours(type(node))

    return any(is_users(node) or callable(node) for node in jax.tree.leaves(tree, is_leaf=is_users))


def _check_no_refs(traced: Traced) -> None:
    if any(isinstance(variable.aval, jax.ref.AbstractRef) for variable in traced.jaxpr.invars):
        raise TypeError(
            "fun uses a JAX ref from outside it, but a solver evaluates it at many points and in any order, so it must "
            "be pure. Read the ref first, as ref[...], and pass that in args. Return new values with has_aux=True."
        )


def _key_of_derivative(snapshot: Snapshot, x: PyTree, *others: PyTree) -> Hashable:
    """The key of the traced derivative in all the inputs if that exists, and otherwise in ``x`` alone."""

    def in_reverse(function: Callable[[PyTree], PyTree], at: PyTree) -> PyTree:
        output, pullback = jax.vjp(function, at)
        return pullback(output)

    def forward(function: Callable[[PyTree], PyTree], at: PyTree) -> PyTree:
        return jax.jvp(function, (at,), (at,))

    def derivative(mode: Callable[..., PyTree], in_all: bool, snapshot: Snapshot, x: PyTree, *others: PyTree) -> PyTree:
        varied, fixed = split(others, lambda leaf: in_all and is_inexact(leaf))

        def float_outputs(inputs: tuple[PyTree, list[Array]]) -> list[Array]:
            x, varied = inputs
            return _floats(snapshot(x, *fixed.fill(varied)))

        return mode(float_outputs, (x, varied))

    for in_all, mode in itertools.product((True, False), (in_reverse, forward)):
        errors: list[Failure] = []
        traced = attempt(functools.partial(derivative, mode, in_all), snapshot, x, *others, errors=errors)
        if traced is not None:
            signature = Signature.of(traced.jaxpr)
            return signature.operations, signature.literals, key_of(tuple(traced.constants))
        if any(issubclass(error.kind, UnexpectedTracerError) for error in errors):
            return _LEAKS
    return None


def _floats(tree: PyTree) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)]
