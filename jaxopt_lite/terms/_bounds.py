"""Lower and upper bounds as people write them: numbers, arrays, None, and pytrees of those."""

import contextlib
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from .._data import checks
from .._jax.module import PyTree, is_array
from .._jax.tracing import known_value

_ABSENT = {"lower": -math.inf, "upper": math.inf}


def checked(owner: str, side: str, bound: PyTree) -> PyTree:
    """Validate a bound. Return a float or an array if it can be one, and otherwise a pytree of those."""
    absent = _ABSENT[side]

    def check(path: Any, leaf: Any) -> Any:
        if path and callable(leaf):  # a model's pytree may hold functions, which take no bound
            return None
        name = f"{owner}'s {side}{keystr(path)}"
        wanted = "a number, or None for no bound"
        return checks.require(name, leaf, lambda v: ~np.isnan(v) & (v != -absent), wanted)

    bound = jax.tree.map(lambda leaf: absent if leaf is None else leaf, bound, is_leaf=lambda leaf: leaf is None)
    if isinstance(bound, list | tuple):
        with contextlib.suppress(TypeError, ValueError):  # its parts have different shapes, or one is refused below
            return check((), bound)
    return jax.tree.map_with_path(check, bound)


def check_order(owner: str, lower: PyTree, upper: PyTree) -> None:
    """Refuse bounds that are known to cross."""
    pairs = itertools.product(jax.tree.leaves_with_path(lower), jax.tree.leaves_with_path(upper))
    for (low_path, low), (high_path, high) in pairs:
        shorter, longer = sorted((low_path, high_path), key=len)
        if longer[: len(shorter)] != shorter:  # they bound different branches
            continue
        outer = low if low_path is shorter else high
        if low_path != high_path and np.ndim(outer):  # how an array spreads over a branch depends on x
            continue
        low, high = known_value(low), known_value(high)
        if low is not None and high is not None and np.any(low > high):
            place = f" at {keystr(longer)}" if longer else ""
            raise ValueError(
                f"The {owner} is empty{place}: lower={low} exceeds upper={high}. Swap them, or widen the bounds."
            )


def joined(side: str, bound: PyTree, x: PyTree) -> Any:
    """The bound for the arrays of ``x``, ravelled and joined if there are several."""
    size = sum(leaf.size for leaf in jax.tree.leaves(x))
    if is_one_array(bound) and (np.shape(bound) == (size,) or not _has_row_for_each_part(bound, x)):
        return bound
    parts = spread(f"Box's {side}", "x0", bound, x)
    return parts[0] if len(parts) == 1 else jnp.concatenate([jnp.ravel(part) for part in parts] or [np.zeros(0)])


def spread(name: str, whole: str, bound: PyTree, x: PyTree) -> list[Any]:
    """Broadcast a bound to each array of ``x``. An error calls the two ``name`` and ``whole``."""
    if x is None:
        return []
    try:
        if is_array(x):
            return [jnp.broadcast_to(jnp.asarray(bound, jnp.finfo(x.dtype).dtype), x.shape)]
        node: Any
        parts, node = jax.tree.flatten_with_path(x, is_leaf=lambda part: part is not x)
        if is_one_array(bound):
            bounds = list(bound) if _has_row_for_each_part(bound, x) else [bound] * len(parts)
        else:
            mixes_list_and_tuple = {type(x), type(bound)} == {list, tuple}
            bounds = node.flatten_up_to(type(x)(bound) if mixes_list_and_tuple else bound)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} does not match that part of {whole}: {error} "
            f"Give every branch of {whole} a bound that broadcasts to it, or None."
        ) from None
    arrays = []
    for (key, part), part_bound in zip(parts, bounds, strict=True):
        arrays += spread(name + keystr(key), whole, part_bound, part)
    return arrays


def is_one_array(bound: PyTree) -> bool:
    return is_array(bound) or isinstance(bound, int | float)


def _has_row_for_each_part(bound: Any, x: PyTree) -> bool:
    return isinstance(x, list | tuple) and np.shape(bound)[:1] == (len(x),)
