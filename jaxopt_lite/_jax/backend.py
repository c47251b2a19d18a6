"""JAX's configuration, the device's memory, and workarounds for its linear algebra."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .platform import is_cpu

IS_JAX_0_10 = jax.__version_info__ < (0, 11)

_CPU_BYTES = 16 * 2**30  # assumed, since a CPU reports no limit
_WORKING_COPIES = 4  # of a dense matrix, while it is factored


def checks_outputs() -> bool:
    """Whether JAX raises an error for any NaN or inf that a compiled function returns."""
    return bool(jax.config.jax_debug_nans or jax.config.jax_debug_infs)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Allow rank and dtype promotion in the library's code, whatever the user has set. This is also a decorator."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def fits_in_memory(entries: int, dtype: Any) -> bool:
    """Whether a dense matrix and its working copies fit on the device."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _CPU_BYTES)
    return _WORKING_COPIES * entries * np.dtype(dtype).itemsize <= limit


def dot(a: Array, b: Array) -> Array:
    """A matrix product at the dtype's full precision, which is not the default on GPUs and TPUs."""
    # Reverse mode in JAX 0.10 would store a copy of the matrix for every use of a branch.
    return _dot_on_cpu(a, b) if is_cpu() and not IS_JAX_0_10 else jnp.matmul(a, b, precision="highest")


@jax.jit
def _dot_on_cpu(a: Array, b: Array) -> Array:
    """A CPU has full precision by default. Asking for it makes XLA add the terms one by one, which is slow.

    The program may still be lowered for another platform.
    """
    plain = functools.partial(jnp.matmul, precision="default")
    precise = functools.partial(jnp.matmul, precision="highest")
    return lax.platform_dependent(a, b, cpu=plain, default=precise)


def one_at_a_time(factorisation: Callable[..., Any]) -> Callable[..., Any]:
    """Make a ``vmap`` on a CPU call the function in a loop. Batched triangular solves can deadlock on few cores."""
    return jax.custom_batching.sequential_vmap(factorisation) if is_cpu() else factorisation


def one_matrix_at_a_time(solve: Callable[[Any, Array], Array]) -> Callable[[Any, Array], Array]:
    """`one_at_a_time` for ``solve(matrix, b)``, except that right-hand sides for the same matrix go together."""
    if not is_cpu():
        return solve
    wrapped = jax.custom_batching.custom_vmap(solve)

    @wrapped.def_vmap
    def in_batch(size: int, batched: Any, matrix: Any, b: Array) -> tuple[Array, bool]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        if any(jax.tree.leaves(batched[0])):
            return jax.vmap(one_at_a_time(solve), axes)(matrix, b), True
        return one_matrix_at_a_time(jax.vmap(solve, (None, 0)))(matrix, b), True

    return wrapped


def computed_once(flag: Array) -> Array:
    """Put a barrier on a flag that many outputs use. XLA would otherwise compile a copy of its logic for each."""
    return lax.optimization_barrier(flag)
