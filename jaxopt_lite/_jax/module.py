"""Immutable pytrees of settings, and the split of a pytree into traced and static leaves."""

import copy
import dataclasses
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import jax
import numpy as np

from .backend import standard_promotion

PyTree = Any
M = TypeVar("M")

_STATIC_TYPES = (int, bool, str, "int", "bool", "str", int | None, "int | None")
# Users call these methods themselves, perhaps with rank or dtype promotion switched off.
_CALLED_DIRECTLY = frozenset({"__call__", "value", "prox", "project", "potential"})


def static(**options: Any) -> Any:
    """A field that is part of a `Module`'s structure, whatever its type."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
class Module:
    """Subclassing makes a frozen dataclass and a pytree.

    Fields annotated ``int``, ``bool`` or ``str``, or declared with `static`, are
    part of the tree's structure. The others are its children.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if is_ours(cls):
            for name in _CALLED_DIRECTLY & vars(cls).keys():
                setattr(cls, name, standard_promotion()(vars(cls)[name]))
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        fixed = [f.name for f in fields if f.metadata.get("static", f.type in _STATIC_TYPES)]
        children = [f.name for f in fields if f.name not in fixed]

        def flatten(self: Module) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(self, name) for name in children], tuple(getattr(self, name) for name in fixed)

        def flatten_with_keys(self: Module) -> tuple[Any, tuple[Any, ...]]:
            values, structure = flatten(self)
            return list(zip(map(jax.tree_util.GetAttrKey, children), values, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], values: Any) -> Module:
            # JAX rebuilds trees around placeholders, so the checks in __post_init__ must not run.
            self = object.__new__(cls)
            vars(self).update(zip(fixed + children, (*structure, *values), strict=True))
            return self

        # register_dataclass would give classes with the same fields equal structures, and jit would mix them up.
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        if is_ours(cls):
            register_for_export(cls)


def is_ours(class_or_function: Any) -> bool:
    return class_or_function.__module__.startswith("jaxopt_lite.")


def register_for_export(cls: type) -> None:
    """Let ``jax.export`` serialise a function that takes or returns this pytree."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"{cls.__module__}.{cls.__qualname__}",
        serialize_auxdata=pickle.dumps,
        deserialize_auxdata=pickle.loads,
    )


def redefines(thing: Any, *methods: str) -> bool:
    """Whether the object's class overrides a base's implementation of one of these methods.

    The base's closed forms, such as a conjugate, then need not hold.
    """

    def implementations(name: str) -> int:
        found = [vars(base)[name] for base in type(thing).__mro__ if name in vars(base)]
        return sum(not getattr(method, "__isabstractmethod__", False) for method in found)

    return any(implementations(name) > 1 for name in methods)


def updated(module: M, **fields: Any) -> M:
    """A copy with other fields, which may be private. They are not checked."""
    new = copy.copy(module)
    vars(new).update(fields)
    return new


class Skeleton(NamedTuple):
    """A pytree with some of its leaves taken out."""

    treedef: Any
    rest: tuple[Any, ...]  # None marks a leaf that was taken
    types: tuple[type, ...]  # 1 == True, but they must not share a compilation

    def fill(self, leaves: Any) -> PyTree:
        taken = iter(leaves)
        return self.treedef.unflatten([next(taken) if leaf is None else leaf for leaf in self.rest])


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_inexact(leaf: Any) -> bool:
    return is_array(leaf) and jax.numpy.issubdtype(leaf.dtype, jax.numpy.inexact)


def is_weakly_typed(array: Any) -> bool:
    """Whether the array came from a Python number, and so takes the dtype of the other operand."""
    return getattr(array, "weak_type", False)


def form(tree: PyTree) -> Any:
    """The tree's structure, and the shapes of its leaves."""
    return jax.tree.structure(tree), tuple(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(tree))


def split(tree: PyTree, take: Callable[[Any], bool] = is_array) -> tuple[list[Any], Skeleton]:
    """Take out the leaves that JAX can trace."""
    leaves, treedef = jax.tree.flatten(tree)
    rest = tuple(None if take(leaf) else leaf for leaf in leaves)
    taken = [leaf for leaf, kept in zip(leaves, rest, strict=True) if kept is None]
    return taken, Skeleton(treedef, rest, tuple(map(type, rest)))


def frozen(tree: M) -> M:
    """``stop_gradient`` for a tree that may hold static leaves."""
    arrays, skeleton = split(tree)
    return skeleton.fill(jax.lax.stop_gradient(arrays))
