"""Branches that ``vmap`` can skip, and while loops that reverse mode can differentiate."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .module import split
from .one_kernel import loop_as_one_kernel
from .platform import is_cpu

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def batch_max(number: Array) -> Array:
    """The maximum over all the members of the enclosing ``vmap``s."""
    return number


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: Any, number: Array) -> tuple[Array, bool]:
    return batch_max(number.max()), False


def batch_any(flag: Array) -> Array:
    """Whether the flag is set in any member of the enclosing ``vmap``s, so that a ``cond`` on it can skip."""
    return batch_max(flag)


@jax.custom_batching.custom_vmap
def _given_batch_any(flag: Array) -> Array:
    """The flag, given that `batch_any` holds. Outside ``vmap`` it must then be true, so a select on it is free."""
    return jnp.bool_(True)


@_given_batch_any.def_vmap
def _given_batch_any_rule(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return flag, True


def when(flag: Array, update: Callable[[T], T], state: T) -> T:
    """``update(state)`` where the flag is set. Under ``vmap`` the work is skipped if no member needs it."""
    return lax.cond(batch_any(flag), lambda s: select(_given_batch_any(flag), update(s), s), lambda s: s, state)


def in_turn(function: Callable[..., T]) -> Callable[..., T]:
    """Apply `sequentially` on a CPU only. An accelerator runs the members of a ``vmap`` together."""
    return lambda *args: (sequentially(function) if is_cpu() else function)(*args)


def sequentially(function: Callable[..., T]) -> Callable[..., T]:
    """Make a ``vmap`` call the function in a loop. Its arguments may hold static leaves."""

    def call(*args: Any) -> T:
        arrays, skeleton = split(args)
        return jax.custom_batching.sequential_vmap(lambda arrays: function(*skeleton.fill(arrays)))(arrays)

    return call


def while_loop(condition: Callable[[T], Array], body: Callable[[T], T], state: T, bound: int | None = None) -> T:
    """``lax.while_loop``, as one kernel if it is small.

    A bound on the iterations makes it two nested checkpointed scans, which store O(√bound) states for reverse mode.
    """
    state = strongly_typed(state)

    def step(state: T) -> T:
        return typed_like(state, body(state))

    if bound is None:
        return loop_as_one_kernel(functools.partial(lax.while_loop, condition, step), state)

    def repeat(update: Callable[[T], T]) -> Callable[[T], T]:
        iteration = jax.checkpoint(lambda s, _: (when(condition(s), update, s), None), prevent_cse=False)

        def repeated(state: T) -> T:
            state, _ = lax.scan(iteration, state, length=math.isqrt(bound) + 1)
            return state

        return repeated

    return repeat(repeat(step))(state)


def typed_like(model: T, tree: T) -> T:
    """The tree, with the dtypes of the model's leaves."""
    return jax.tree.map(lambda a, leaf: lax.convert_element_type(leaf, jnp.result_type(a)), model, tree)


def select(condition: Any, a: T, b: T) -> T:
    return jax.tree.map(lambda u, v: u if u is v else jnp.where(condition, u, v), a, b)


def strongly_typed(tree: T) -> T:
    """Remove weak types, so that a loop's output can be its next input without a new trace."""
    return typed_like(tree, tree)
