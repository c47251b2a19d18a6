"""A hashable description of a traced computation. Two traces have the same one only if they compute the same."""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Hashable
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from .tracing import unwrapped

_MAX_TOKENS = 4096  # in the cache. An eviction costs only a compilation
_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})  # parameters that are not traced yet


class Signature(NamedTuple):
    operations: Hashable
    literals: tuple[Hashable, ...]  # the values of the `float_literals`, which `operations` leaves out
    rules: tuple[Hashable, ...]  # a token for each derivative rule that may read more than the operations show

    @staticmethod
    def of(jaxpr: Jaxpr) -> "Signature":
        numbers = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        operations: list[Hashable] = [variable.aval for variable in numbers]
        rules: list[Hashable] = []

        def operand(atom: Any) -> Hashable:
            if not isinstance(atom, Literal):
                return numbers[atom]
            return atom.aval if is_float_literal(atom) else (atom.aval, _bytes(atom))

        for equation in jaxpr.eqns:
            settings = [(name, _key(value, rules)) for name, value in equation.params.items() if name not in _RULES]
            operations.append((equation.primitive, equation.ctx, *settings, *map(operand, equation.invars)))
            numbers |= {variable: (len(operations), i) for i, variable in enumerate(equation.outvars)}  # type: ignore[misc]
            if _has_capturing_rule(equation):
                rules.append(object())
        operations += [(a.aval, _bytes(a)) if isinstance(a, Literal) else numbers[a] for a in jaxpr.outvars]
        return Signature(_token(tuple(operations)), tuple(map(_bytes, float_literals(jaxpr))), tuple(rules))


def is_float_literal(atom: Any) -> bool:
    return isinstance(atom, Literal) and atom.aval.dtype.kind == "f"  # type: ignore[attr-defined]


def float_literals(jaxpr: Jaxpr) -> list[Any]:
    """The floats that are written into the operations, as every captured Python number is."""
    return [atom for equation in jaxpr.eqns for atom in equation.invars if is_float_literal(atom)]


def key_of(value: Any) -> Hashable:
    """A hashable key, which is equal only for interchangeable values."""
    return _key(value, [])


def _has_capturing_rule(equation: JaxprEqn) -> bool:
    """Whether a custom rule may close over values. JAX's own, such as that of ``relu``, read only their arguments."""
    if _RULES.isdisjoint(equation.params):
        return False
    return bool(equation.params["num_consts"]) or not _is_jaxs_own(unwrapped(equation.params["call_jaxpr"]))


def _is_jaxs_own(jaxpr: Jaxpr) -> bool:
    return (jaxpr.debug_info.func_filename or "").startswith(jax.__path__[0] + "/_src/")


@functools.lru_cache(maxsize=_MAX_TOKENS)
def _token(description: Hashable) -> Hashable:
    """A stand-in that is quick to hash and to compare."""
    return object()


_NESTED: weakref.WeakKeyDictionary[Jaxpr, Signature] = weakref.WeakKeyDictionary()


def _key(value: Any, rules: list[Hashable]) -> Any:
    """Return the key of an equation's parameter, and append a token to ``rules`` for each capturing rule in it."""
    primal = getattr(value, "traced", None)
    if isinstance(primal, jax.stages.Traced):  # a custom rule of the new style
        if not _is_jaxs_own(unwrapped(primal.jaxpr)):
            rules.append(object())
        return type(value), _key(primal.jaxpr, rules)
    jaxpr = unwrapped(value)
    if isinstance(jaxpr, Jaxpr):
        signature = _NESTED.get(jaxpr) or _NESTED.setdefault(jaxpr, Signature.of(jaxpr))
        rules += signature.rules
        return signature.operations, signature.literals, *map(key_of, getattr(value, "consts", ()))
    if isinstance(value, tuple):
        return tuple(_key(entry, rules) for entry in value)
    if isinstance(value, jax.Array):
        return Identity(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.ascontiguousarray(value)
        return array.dtype, np.shape(value), hashlib.sha256(array.tobytes()).digest()
    return _callback_key(value)


def _callback_key(value: Any) -> Any:
    """A callback that is defined inside ``fun`` is new in every trace. A compiled program goes on calling the old one.

    So the two count as equal only if they read the very same variables and arrays, whatever those may come to hold.
    """
    if isinstance(value, tuple):
        return tuple(map(_callback_key, value))
    if type(value).__name__ == "_FlatCallback":  # JAX's wrapper
        return _callback_key(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))
    if isinstance(value, functools.partial):
        return _callback_key((value.func, value.args, tuple(value.keywords.items())))
    if isinstance(value, FunctionType):
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).values())
        return value.__code__, id(value.__globals__), _callback_key((_cells(value), defaults))
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return type(value), value


def _cells(function: FunctionType) -> tuple[Any, ...]:
    cells = function.__closure__ or ()
    module = function.__globals__.get("__name__")
    if module == "jax._src.debugging":  # whose wrappers never change
        contents = (cell.cell_contents for cell in cells)
        return tuple(tuple(content.items()) if isinstance(content, dict) else content for content in contents)
    return () if module == "equinox._errors" else cells  # whose checks only raise, and hold a stack trace


def _bytes(literal: Any) -> bytes:
    return np.asarray(literal.val).tobytes()


@dataclasses.dataclass(eq=False)
class Identity:
    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value
