"""All that a plain function can read, as its bytecode shows. While that stays the same, it needs no fresh trace."""

import dataclasses
import dis
import functools
import weakref
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any, TypeVar

import jax
import numpy as np

from .module import Module, PyTree, is_array, static
from .signature import Identity, key_of
from .tracing import is_jitted, is_traced

T = TypeVar("T")

_LIBRARIES = frozenset({"jax", "math", "optax"})  # which read none of the user's values. NumPy has a random state
_BUILTINS = frozenset({"abs", "dict", "enumerate", "len", "list", "map", "max", "min", "range", "sum", "tuple", "zip"})
_MAX_VALUES = 256  # that are looked at. Beyond these two limits a trace is quicker
_MAX_BYTES = 2**20  # of a NumPy array, which may have been changed in place
_CODES = 512  # that are remembered

_LAST: weakref.WeakKeyDictionary[Any, tuple[Hashable, Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Fingerprinted:
    """Equal to any function of the same code that reads the same values, for inputs of the same form."""

    key: Hashable
    function: FunctionType = dataclasses.field(compare=False)
    owner: Any = dataclasses.field(compare=False)  # with which its remembered trace is freed

    @staticmethod
    def of(function: Any, inputs: PyTree) -> "Fingerprinted | None":
        """None if the function, or a method of its inputs, may read something that cannot be seen."""
        if not isinstance(function, FunctionType):
            return None
        captured, given = _Reader(_contents), _Reader(jax.typeof)
        try:
            key = captured.read(function), given.read(inputs), _configuration.eval_shape()
        except _Opaque:
            return None
        return Fingerprinted(key, function, function if captured.holds_data else _Shared.by(function.__code__))

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def remembered(self, trace: Callable[[], T]) -> T:
        """``trace()``, or what it gave last time if nothing has changed since."""
        last = _LAST.get(self.owner)
        if last is None or last[0] != self.key:
            last = _LAST[self.owner] = self.key, trace()
        return last[1]


class _Shared:
    """The owner for all functions of one code, such as fresh lambdas, if they capture no data."""

    @staticmethod
    @functools.lru_cache(maxsize=_CODES)
    def by(code: CodeType) -> "_Shared":
        return _Shared()


class _Opaque(Exception):
    """A value may change, or act differently, in ways that cannot be seen."""


class _Reader:
    def __init__(self, describe_array: Callable[[Any], Hashable]) -> None:
        self.describe_array, self.left, self.holds_data = describe_array, _MAX_VALUES, False

    def read(self, value: Any) -> Hashable:
        self.left -= 1
        kind = type(value)
        if self.left < 0:
            raise _Opaque
        if kind in (bool, int, float, str, NoneType):
            return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
        if kind in (tuple, list, dict):
            return kind, *map(self.read, value.items() if kind is dict else value)
        self.holds_data |= kind not in (FunctionType, ModuleType)
        if is_array(value):
            return self.describe_array(value)
        if is_jitted(value) or (kind is ModuleType and value.__name__.partition(".")[0] in _LIBRARIES):
            return value
        if kind is FunctionType:
            return value.__code__, self.read(_reach(value))
        raise _Opaque


def _contents(array: Any) -> Hashable:
    if isinstance(array, jax.Array) and not is_traced(array):
        return key_of(array)
    if (
        (type(array) is np.ndarray or isinstance(array, np.generic))
        and array.nbytes <= _MAX_BYTES
        and array.dtype.kind in "biufc"
    ):
        return Identity(array), key_of(array)
    raise _Opaque


def _reach(function: FunctionType) -> tuple[Any, ...]:
    """Its globals, cells, defaults and attributes."""
    scope = function.__globals__
    try:
        found = [scope[name] for name in _names(function.__code__) if name in scope or name not in _BUILTINS]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except (KeyError, ValueError):  # another builtin, or an empty cell
        raise _Opaque from None
    return found, cells, function.__defaults__, function.__kwdefaults__, vars(function)


@functools.lru_cache(maxsize=_CODES)
def _names(code: CodeType) -> tuple[str, ...]:
    """The globals that it uses, in nested functions too. An import counts as one that is never found."""
    steps = list(dis.get_instructions(code))
    names = [step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME"))]
    imports = ["import" for step in steps if step.opname == "IMPORT_NAME"]
    nested = [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)]
    return tuple(dict.fromkeys([*names, *imports, *nested]))


class _Token(Module):
    mark: object = static()


@jax.jit
def _configuration() -> _Token:
    """A new one whenever JAX would trace again: under another precision, mesh or rule of promotion."""
    return _Token(object())
