"""A key for the user's code in a solve's settings: terms, mirror maps, schedules and optax's optimisers."""

import functools
from collections.abc import Callable, Hashable
from types import CellType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp

from .._core.blocks import blocks, whole
from .._data.layout import Layout
from .._jax.module import PyTree
from .._jax.snapshot import captures, holds_users_code
from .._solvers.stochastic.optax import one_update


def key(x: PyTree, term: PyTree, solver: Any, history: Any) -> Hashable:
    """Trace each piece that could read a value which has changed, on variables like ``x``."""
    solver = getattr(solver, "inner", solver)
    step, mirror, optimiser = (getattr(solver, name, None) for name in ("step", "mirror", "optimiser"))
    is_users_optimiser = optimiser is not None and not _is_all_optax(optimiser, set())
    return (
        holds_users_code(term) and _key(_use_term, x, term),
        holds_users_code(mirror) and _key(_use_mirror, x, term, mirror),
        callable(step) and _key(lambda x: step(jnp.int32(0)), x),
        is_users_optimiser and _key(lambda x: one_update(optimiser, x), x),
        callable(history) and _key(history, x),
    )


def _key(function: Callable[..., PyTree], *inputs: PyTree) -> Hashable:
    try:
        return captures(function, *inputs)
    except Exception:  # The solve itself will meet the same error, and explain it.
        return object()


def _use_term(x: PyTree, term: PyTree) -> PyTree:
    vector = Layout.of(x).ravel(x)
    joined = blocks(term, x)
    return joined and (joined.value(vector), joined.prox(vector, vector[0]))


def _use_mirror(x: PyTree, term: PyTree, mirror: Any) -> PyTree:
    vector = Layout.of(x).ravel(x)
    parts = (blocks(term, x) or whole(Layout.of(x)))._given_parts(vector)
    return [mirror._move(block, block, block, vector[0], term) for term, block in parts]


def _is_all_optax(value: Any, seen: set[int]) -> bool:
    """Whether the value holds only constants and optax's own functions, whose line searches are slow to trace."""
    if id(value) in seen or isinstance(value, int | float | str | type | jax.Array | None):
        return True
    seen.add(id(value))
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType) and value.__globals__["__name__"].startswith("optax."):
        parts = [cell.cell_contents for cell in value.__closure__ or () if not _is_empty(cell)]
    elif isinstance(value, tuple | list):
        parts = list(value)
    else:
        return False
    return all(_is_all_optax(part, seen) for part in parts)


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()
