"""Branches that ``vmap`` can skip, and while loops that reverse mode can differentiate."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def anywhere(flag: Array) -> Array:
    """Whether the flag is set in any member of the enclosing ``vmap``s, so that a ``cond`` on it can skip."""
    return flag


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return anywhere(flag.any()), False


def when(flag: Array, update: Callable[[T], T], state: T) -> T:
    """``update(state)`` where the flag is set. Under ``vmap`` the work is skipped if no member needs it."""
    return lax.cond(anywhere(flag), lambda s: select(flag, update(s), s), lambda s: s, state)


def while_loop(going: Callable[[T], Array], body: Callable[[T], T], state: T, bound: int | None = None) -> T:
    """``lax.while_loop``; given a bound on the iterations, two checkpointed scans that store O(√bound) states."""
    pack, unpack = _packing(state)
    return unpack(_loop(lambda p: going(unpack(p)), lambda p: pack(body(unpack(p))), pack(state), bound))


def branching_loop(
    going: Callable[[T], Array],
    decide: Callable[[T], tuple[Array, T, Any]],
    on_true: Callable[[T, Any], T],
    on_false: Callable[[T, Any], T],
    state: T,
    bound: int | None,
) -> T:
    """A `while_loop` with two bodies. ``decide`` returns which to run, the state, and a second argument for it."""
    pack, unpack = _packing(state)

    def body(packed: Any) -> Any:
        state = unpack(packed)
        flag, decided, argument = decide(state)
        if any(a is not b for a, b in zip(*map(jax.tree.leaves, (state, decided)), strict=True)):
            packed = pack(decided)
        return lax.cond(flag, *(lambda p, f=f: pack(f(unpack(p), argument)) for f in (on_true, on_false)), packed)

    return unpack(_loop(lambda packed: going(unpack(packed)), body, pack(state), bound))


def _loop(going: Callable[[T], Array], body: Callable[[T], T], state: T, bound: int | None) -> T:
    if bound is None:
        return lax.while_loop(going, body, state)

    def repeat(update: Callable[[T], T]) -> Callable[[T], T]:
        iteration = jax.checkpoint(lambda s, _: (when(going(s), update, s), None), prevent_cse=False)

        def repeated(state: T) -> T:
            state, _ = lax.scan(iteration, state, length=math.isqrt(bound) + 1)
            return state

        return repeated

    return repeat(repeat(body))(state)


def _packing(state: T) -> tuple[Callable[[T], Any], Callable[[Any], T]]:
    """Carry a state's scalars as one vector for each dtype.

    XLA compiles and launches a kernel for every array in the carry, each with its own copy of the logic that
    they share. Packed, they take one.
    """
    leaves, treedef = jax.tree.flatten(state)
    dtypes = [jnp.result_type(leaf) for leaf in leaves]
    groups: dict[Any, list[int]] = {}
    for i, (leaf, dtype) in enumerate(zip(leaves, dtypes, strict=True)):
        if jnp.ndim(leaf) == 0 and isinstance(dtype, np.dtype):  # a random key stays as it is
            groups.setdefault(jnp.dtype("int32") if dtype.kind == "b" else dtype, []).append(i)

    def pack(state: T) -> Any:
        leaves: list[Any] = list(map(lax.convert_element_type, jax.tree.leaves(state), dtypes))
        vectors = []
        for dtype, members in groups.items():
            # Selects fuse with the logic before them. A concatenation of this many parts would not.
            vector = lax.full((len(members),), 0, dtype)
            for place, i in enumerate(members):
                entry = lax.broadcast(lax.convert_element_type(leaves[i], dtype), vector.shape)
                vector, leaves[i] = lax.select(np.arange(len(members)) == place, entry, vector), None
            vectors.append(vector)
        return leaves, vectors

    def unpack(packed: Any) -> T:
        arrays, vectors = packed
        leaves = list(arrays)
        for members, vector in zip(groups.values(), vectors, strict=True):
            for place, i in enumerate(members):
                leaves[i] = lax.convert_element_type(lax.index_in_dim(vector, place, keepdims=False), dtypes[i])
        return jax.tree.unflatten(treedef, leaves)

    return pack, unpack


def select(condition: Any, a: T, b: T) -> T:
    return jax.tree.map(lambda u, v: u if u is v else jnp.where(condition, u, v), a, b)


def strongly_typed(tree: T) -> T:
    """Arrays of the dtypes that a loop will carry, so that its output can be its next input without a new trace."""
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, jnp.result_type(leaf)), tree)
