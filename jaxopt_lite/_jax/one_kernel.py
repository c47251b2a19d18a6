"""Small operations as one kernel. Launching each by itself costs a CPU more than their arithmetic.

XLA aborts the process if such a kernel holds an operation that it cannot compile in this way. So only known operations
on small arrays are marked, and only in the versions of JAX that are tested.
"""

import importlib
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from .autodiff import with_derivative_of
from .backend import IS_JAX_0_10
from .module import PyTree
from .platform import is_cpu
from .sharding import is_distributed
from .tracing import Traced

T = TypeVar("T")

_TESTED_VERSIONS = "0.10.2", "0.12.2"  # of JAX
_MAX_TERMS = 4095  # XLA hands a longer reduction, or a product along a longer axis, to a library
_MAX_ENTRIES = 2**15  # work on an array with more entries outweighs the launches
_MAX_SLICED = 2**18  # the limit for an array that is only sliced, as in the SVM. The kernel may copy it
_MAX_KEPT = 64  # XLA may optimise away an input of up to this many entries, such as the index into a single row

_DTYPES = frozenset(map(np.dtype, ["bool", "int32", "int64", "uint32", "uint64", "float32", "float64"]))
_ARITHMETIC = """
    abs add add_any and atan atan2 bitcast_convert_type ceil clamp convert_element_type cos cosh digamma div eq erf erfc
    exp expm1 floor ge gt integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg not one_minus_square
    or polynomial pow rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt
    square sub tan tanh xor
"""
_REDUCTIONS = "argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_MOVES = """
    broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice empty2 gather iota optimization_barrier pad
    platform_index reshape rev slice split squeeze stack stop_gradient tile transpose unstack
"""
_CALLS = "closed_call cond custom_jvp_call custom_vjp_call custom_vmap_call jit scan while xla_metadata_call"
_PLAIN, _REDUCING, _NESTING = (frozenset(names.split()) for names in (_ARITHMETIC + _MOVES, _REDUCTIONS, _CALLS))


def has_scalar_loops() -> bool:
    """Whether kernels can be marked. With several devices, XLA may add communication that the trace does not show."""
    return jax.__version__ in _TESTED_VERSIONS and is_cpu() and jax.device_count() == 1


def as_one_kernel(function: Callable[..., PyTree], *args: PyTree, in_turn: bool = False) -> PyTree:
    """``function(*args)``, for pytrees of arrays, compiled as one kernel if that is safe and quicker.

    With ``in_turn``, a ``vmap`` runs that kernel for one member after another.
    """
    if not has_scalar_loops() or is_distributed(args):
        return function(*args)
    traced = Traced.of(function, *args)
    if not _is_small(traced.jaxpr):
        return traced(*args)
    kernel = jax.custom_batching.sequential_vmap(_marked) if in_turn else _marked
    return with_derivative_of(operator.call, kernel, traced, *args)  # a derivative has other operations


def loop_as_one_kernel(loop: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`as_one_kernel`, for a loop. After JAX 0.10, XLA finds the small ones itself."""
    return as_one_kernel(loop, *args) if IS_JAX_0_10 else loop(*args)


def scalar_loop(count: Any, body: Callable[[Array, T], T], state: T) -> T:
    """``lax.fori_loop`` from 0, as one kernel, for a backend that `has_scalar_loops`. It then runs about as fast as C.

    The body may read and write single entries or short rows of large arrays. It has to need every large array that
    it is given, or XLA aborts, and it must not be put under ``vmap``.
    """
    args = jnp.int32(count), state
    loop = Traced.of(lambda count, state: lax.fori_loop(jnp.int32(0), count, body, state), *args)
    return _kernel(loop, args, max_kept=_MAX_KEPT)


def together(*reads: Array) -> tuple[Array, ...]:
    """The entries of these scalars and rows, of one dtype, read in one operation.

    The newest XLA splits a kernel up again if it holds independent operations on arrays of 256 kB or more, however
    little they read. So the body of a `scalar_loop` reads through a chain of these, each with an index from the last.
    """
    return jnp.unstack(lax.optimization_barrier(jnp.hstack(reads)))


def _kernel(traced: Traced, args: tuple[PyTree, ...], max_kept: float = math.inf) -> PyTree:
    """Run the function as one kernel. The function has to read every input with more than ``max_kept`` entries."""

    # XLA also aborts on an input that is not used. So the other inputs are outputs too. The first barrier keeps it from
    # putting constants in their place, and the second keeps JAX from dropping those outputs.
    def with_inputs(function: Traced, *args: PyTree) -> PyTree:
        return function(*args), [leaf for leaf in jax.tree.leaves((function, args)) if leaf.size <= max_kept]

    module = importlib.import_module("jax.experimental." + ("scheduling_groups" if IS_JAX_0_10 else "xla_metadata"))
    kernel = module.xla_metadata_call(with_inputs, xla_cpu_small_call="true", inlineable="false")
    output, _ = lax.optimization_barrier(kernel(*lax.optimization_barrier((traced, *args))))
    return output


@jax.custom_batching.custom_vmap
def _marked(traced: Traced, *args: PyTree) -> PyTree:
    return _kernel(traced, args)


@_marked.def_vmap
def _marked_in_batch(size: int, batched: Any, *args: PyTree) -> tuple[PyTree, PyTree]:
    """A batch has other operations and larger arrays, so its size is tested again."""
    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
    output = as_one_kernel(jax.vmap(operator.call, axes, axis_size=size), *args)
    return output, jax.tree.map(lambda _: True, output)


def _is_small(jaxpr: Jaxpr) -> bool:
    return not jaxpr.effects and all(map(_is_small_operation, jaxpr.eqns))


def _is_small_operation(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    arrays: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if not all(getattr(array, "dtype", None) in _DTYPES for array in arrays):
        return False
    if name in _NESTING:
        return all(map(_is_small, jaxprs_in_params(equation.params)))
    if name == "dot_general":
        _, batch_axes = equation.params["dimension_numbers"]
        return not any(batch_axes) and _is_small_product(*arrays)
    if name in _REDUCING:
        return all(array.size <= _MAX_TERMS for array in arrays)
    if name == "dynamic_slice":
        source, *_, piece = arrays
        return source.size <= _MAX_SLICED and _is_small_array(piece)
    return name in _PLAIN and all(map(_is_small_array, arrays))


def _is_small_array(array: Any) -> bool:
    return array.size <= _MAX_ENTRIES and max(array.shape, default=0) <= _MAX_TERMS


def _is_small_product(left: Any, right: Any, result: Any) -> bool:
    vector, matrix = sorted((left, right), key=lambda array: array.ndim)
    is_matrix_times_vector = vector.ndim <= 1 and matrix.ndim <= 2
    has_one_dtype = left.dtype == right.dtype == result.dtype and result.dtype.kind == "f"
    return is_matrix_times_vector and has_one_dtype and matrix.size <= _MAX_ENTRIES
