"""Functions that capture nothing, as their bytecode shows. They need no fresh trace."""

import dataclasses
import dis
import functools
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax

from .module import PyTree, is_array

_LIBRARIES = frozenset({"jax", "jaxlib", "math", "numpy", "optax"})  # which hold none of the user's values
_BUILTINS = frozenset({"abs", "dict", "enumerate", "len", "list", "map", "max", "min", "range", "sum", "tuple", "zip"})
_DEPTH = 4  # of the calls that are followed
_CODES = 512  # that are remembered


@dataclasses.dataclass(frozen=True)
class Sealed:
    """Equal to any function with the same code that calls the same functions."""

    key: Hashable
    function: Callable[..., Any] = dataclasses.field(compare=False)

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def sealed(function: Any, args: PyTree) -> Sealed | None:
    """None if the function may read anything but these arguments, or they may hold methods that do."""
    leaves, treedef = jax.tree.flatten(args)
    if "CustomNode" in str(treedef) or not all(is_array(leaf) or type(leaf) in (int, bool, str) for leaf in leaves):
        return None
    key = _key(function, _DEPTH) if isinstance(function, FunctionType) else None
    return None if key is None else Sealed(key, function)


def _key(value: Any, depth: int) -> Hashable:
    if isinstance(value, ModuleType):
        return value if value.__name__.partition(".")[0] in _LIBRARIES else None
    if not isinstance(value, FunctionType) or not depth:
        return None
    if value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value):
        return None
    names = _names(value.__code__)
    found = [_key(value.__globals__.get(name), depth - 1) for name in names if name not in _BUILTINS]
    is_shadowed = any(name in value.__globals__ for name in _BUILTINS.intersection(names))
    return None if is_shadowed or None in found else (value.__code__, id(value.__globals__), *found)


@functools.lru_cache(maxsize=_CODES)
def _names(code: CodeType) -> tuple[str, ...]:
    """The globals that it uses, in nested functions too. An import counts as one that is never found."""
    steps = list(dis.get_instructions(code))
    names = [step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_NAME"))]
    imports = ["import" for step in steps if step.opname == "IMPORT_NAME"]
    return (
        *names,
        *imports,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    )
