"""The modes of differentiation that a function has, and rules that supply the missing ones.

Solvers ask for a gradient in reverse mode, and for Hessian products by reverse mode over that. A ``lax.while_loop`` has
only forward mode, a ``custom_vjp`` only reverse, and one round a callback or an ODE solver only one derivative.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.derivative import without_derivative
from .._data.arrays import divide, largest, or_one
from .._data.layout import Layout
from .._jax.autodiff import nonzero_tangents
from .._jax.backend import dot, standard_promotion
from .._jax.module import PyTree, split
from .._jax.tracing import Failure, Traced, attempt, equations
from .._linalg.operators import LinearMap, columns, transposed

Scalar = Callable[[Array], Array]
OfArrays = Callable[[list[Array]], Array]
Entries = dict[int, Array]  # for some of a list's arrays, by their positions


class Modes(enum.Enum):
    REVERSE_TWICE = "reverse mode over reverse mode, as most functions have"
    FORWARD_TWICE = "forward mode over the gradient"
    ONCE = "a gradient alone"

    @staticmethod
    def of(function: Callable[[Any, Array], Array], parameters: PyTree, x: Any) -> "Modes":
        """Find the modes of the scalar ``function(parameters, x)`` by tracing its derivatives."""

        def at(x: Array) -> Array:
            return function(parameters, x)

        curvature = attempt(lambda x: transposed(jax.grad(at), x)(x), x)
        if curvature is not None and _reaches_parameters(function, parameters, x, curvature):
            return Modes.REVERSE_TWICE
        hessian_product = _forward_product(_value_and_gradient(at, x), x)
        return Modes.ONCE if hessian_product is None else Modes.FORWARD_TWICE

    def eps(self, eps: float) -> float:
        """The relative error of a Hessian product, given that of the function."""
        return eps ** (2 / 3) if self is Modes.ONCE else eps


def _reaches_parameters(function: Callable[[Any, Array], Array], parameters: PyTree, x: Any, traced: Traced) -> bool:
    """Whether reverse mode works in the parameters too. A while loop that ``x`` does not enter can still stop it."""
    if not any(equation.primitive.name == "while" for equation in equations(traced.jaxpr)):
        return True
    floats, skeleton = split(parameters, lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating))
    return attempt(lambda x: jax.grad(lambda floats: function(skeleton.fill(floats), x))(floats), x) is not None


def with_all_modes(function: Callable[[Any, Array], Array], parameters: PyTree, x: Array, start: Array) -> Array:
    """``function(parameters, x)``, with two derivatives in either mode, and NaN for a third.

    ``start`` gives the scale of each variable, for finite differences.
    """
    return _value(*_on_arrays(function, parameters, x), lax.stop_gradient(start))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(function: OfArrays, arrays: list[Array], start: Array) -> Array:
    return function(arrays)


@functools.partial(_value.defjvp, symbolic_zeros=True)
@standard_promotion()
def _value_jvp(function: OfArrays, primals: Any, tangents: Any) -> tuple[Array, Array]:
    directions = nonzero_tangents(tangents[0])
    value, gradient = _partials(function, tuple(directions), *primals)
    return value, _directional_derivative(gradient, directions).astype(value.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _partials(
    function: OfArrays, positions: tuple[int, ...], arrays: list[Array], start: Array
) -> tuple[Array, Entries]:
    """The value, and the gradient in the arrays at these positions."""
    restricted, layout, z = _on_vector(function, positions, arrays)
    value, gradient = _value_and_gradient(restricted, z)(z)
    return value, layout.unravel(gradient)


@functools.partial(_partials.defjvp, symbolic_zeros=True)
@standard_promotion()
def _partials_jvp(function: OfArrays, wanted: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    arrays, start = primals
    directions = nonzero_tangents(tangents[0])
    positions = tuple(sorted({*wanted, *directions}))
    value, gradient = _partials(function, positions, arrays, start)
    restricted, layout, z = _on_vector(function, positions, lax.stop_gradient(arrays))
    scales = layout.ravel({i: _difference_scales(arrays[i], start if i == 0 else None) for i in positions})

    def hessian_product(_: Any, v: Array) -> Array:
        value_and_gradient = _value_and_gradient(restricted, z)
        exact = _forward_product(value_and_gradient, z)
        if exact is None:
            return _central_difference(value_and_gradient, z, lax.stop_gradient(scales), v)
        return exact(z, v)

    # A linear solve is JAX's way to give a linear map its transpose. Its matrix here serves only a third derivative.
    one = without_derivative(jnp.ones((), z.dtype), arrays)
    direction = layout.ravel({i: directions[i] if i in directions else jnp.zeros_like(arrays[i]) for i in positions})
    change = layout.unravel(lax.custom_linear_solve(lambda v: one * v, direction, hessian_product, symmetric=True))
    slope = _directional_derivative({i: gradient[i] for i in directions}, directions).astype(value.dtype)
    return (value, {i: gradient[i] for i in wanted}), (slope, {i: change[i] for i in wanted})


def has_both_modes(function: Callable[[Any, Array], Array], parameters: PyTree, x: Any) -> bool:
    """Whether the vector ``function(parameters, x)`` has a first derivative in both modes, in all of its floats."""
    floats, skeleton = split(parameters, lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating))

    def of_floats(floats: list[Array], x: Array) -> Array:
        return function(skeleton.fill(floats), x)

    def both(x: Array) -> Any:
        output, pullback = jax.vjp(of_floats, floats, x)
        return pullback(output), jax.jvp(of_floats, (floats, x), (floats, x))

    return attempt(both, x) is not None


def with_both_modes(function: Callable[[Any, Array], Array], parameters: PyTree, x: Array) -> Array:
    """The vector ``function(parameters, x)``, with one derivative in either mode, and NaN for a second."""
    return _vector(*_on_arrays(function, parameters, x))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _vector(function: OfArrays, arrays: list[Array]) -> Array:
    return function(arrays)


@functools.partial(_vector.defjvp, symbolic_zeros=True)
@standard_promotion()
def _vector_jvp(function: OfArrays, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (arrays,) = primals
    directions = nonzero_tangents(tangents[0])
    restricted, layout, z = _on_vector(function, tuple(directions), lax.stop_gradient(arrays))
    output = _vector(function, arrays)
    forward, backward = _jacobian_products(restricted, z, lax.stop_gradient(output))

    # As in `_partials_jvp`, but a solve must be square, so it acts on the inputs and the outputs joined.
    def solve(_: Any, v: Array) -> Array:
        return jnp.pad(forward(v[: z.size]).astype(z.dtype), (z.size, 0))

    def solve_transposed(_: Any, v: Array) -> Array:
        return jnp.pad(backward(v[z.size :].astype(output.dtype)), (0, output.size))

    one = without_derivative(jnp.ones((), z.dtype), arrays)
    direction = jnp.pad(layout.ravel(directions), (0, output.size))
    change = lax.custom_linear_solve(lambda v: one * v, direction, solve, solve_transposed)
    return output, change[z.size :].astype(output.dtype)


def _jacobian_products(function: LinearMap, z: Array, output: Array) -> tuple[LinearMap, LinearMap]:
    """The JVP and the VJP. One that is missing comes from the other, at worst through the dense Jacobian."""
    errors: list[Failure] = []
    backward = attempt(lambda u: transposed(function, z)(u), output, errors=errors)
    forward = attempt(lambda v: jax.jvp(function, (z,), (v,))[1], z, errors=errors)
    if backward is not None:
        forward = forward or attempt(lambda v: transposed(backward, output)(v), z)
        return forward or (lambda v: dot(v, columns(backward, output))), backward
    if forward is not None:
        return forward, lambda u: dot(u, columns(forward, z))
    raise _no_mode(errors)


def _on_arrays(function: Callable[[Any, Array], Array], parameters: PyTree, x: Array) -> tuple[OfArrays, list[Array]]:
    """Flatten ``x`` and then the parameters into one list of arrays. Return the function of that list, and the list."""
    arrays, skeleton = split((x, parameters))

    def of_arrays(arrays: list[Array]) -> Array:
        x, parameters = skeleton.fill(arrays)
        return function(parameters, x)

    return of_arrays, arrays


def _directional_derivative(gradient: Entries, directions: Entries) -> Array:
    layout = Layout.of(gradient)
    return jnp.sum(layout.ravel(gradient) * layout.ravel(directions))


def _on_vector(function: OfArrays, positions: tuple[int, ...], arrays: list[Array]) -> tuple[Scalar, Layout, Array]:
    """Ravel the arrays at these positions into one vector. Return the function of it, its layout, and the vector."""
    chosen = {i: arrays[i] for i in positions}
    layout = Layout.of(chosen)

    def restricted(z: Array) -> Array:
        entries = layout.unravel(z)
        return function([entries.get(i, array) for i, array in enumerate(arrays)])

    return restricted, layout, layout.ravel(chosen)


def _value_and_gradient(function: Scalar, z: Any) -> Traced:
    def forward(z: Array) -> tuple[Array, Array]:
        return function(z), columns(lambda v: jax.jvp(function, (z,), (v,))[1][None], z)[0].astype(z.dtype)

    errors: list[Failure] = []
    found = attempt(jax.value_and_grad(function), z, errors=errors) or attempt(forward, z, errors=errors)
    if found is None:
        raise _no_mode(errors)
    return found


def _no_mode(errors: list[Failure]) -> TypeError:
    in_reverse, *in_forward = (error.message.partition("\n")[0] for error in errors)
    return TypeError(
        "fun can be differentiated neither in reverse mode nor in forward mode. Give the part that JAX cannot "
        "differentiate, such as a callback, a jax.custom_vjp. A lax.while_loop cannot be mixed with one: give it "
        f"a fixed number of steps.\nReverse mode: {in_reverse}\nForward mode: {''.join(in_forward) or 'no rule'}"
    )


def _forward_product(value_and_gradient: Traced, z: Any) -> Traced | None:
    """The Hessian-vector product by forward mode over the gradient, or None if JAX cannot trace that."""
    return attempt(lambda z, v: jax.jvp(lambda z: value_and_gradient(z)[1], (z,), (v,))[1], z, z)


def _difference_scales(array: Array, start: Array | None) -> Array:
    """The scale of each entry, for finite differences. A variable that passes near zero keeps that of its start."""
    if start is not None:
        return jnp.maximum(abs(array), or_one(jnp.minimum(abs(start), 1)))
    size = jnp.where(array == 0, or_one(jnp.max(abs(array), initial=0)), abs(array))
    return lax.complex(size, size) if jnp.iscomplexobj(array) else size


def _central_difference(value_and_gradient: Traced, z: Array, scales: Array, v: Array) -> Array:
    """``Hv ≈ (∇f(z + hv) − ∇f(z − hv)) / 2h``, where no entry moves by more than about ``eps^(1/3)`` of its scale."""
    eps = max(jnp.finfo(z.dtype).eps, jnp.finfo(value_and_gradient.shapes[0].dtype).eps)
    longest = largest(v / scales)
    # With h rounded to a power of two, multiples of one v get different truncation errors. The residual check of a
    # linear solve can then detect those errors.
    h = jnp.exp2(jnp.round(jnp.log2(eps ** (1 / 3) / or_one(longest))))
    _, (ahead, behind) = lax.map(value_and_gradient, jnp.stack([z + h * v, z - h * v]))
    return divide(ahead - behind, 2 * h)
