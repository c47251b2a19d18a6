"""The modes of differentiation that a function has, and the others made from those.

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
from .._jax.tracing import Traced, attempt, equations
from .._linalg.operators import LinearMap, columns, transposed

Scalar = Callable[[Array], Array]
OfArrays = Callable[[list[Array]], Array]
Entries = dict[int, Array]  # for some of a list's arrays, by their places


class Modes(enum.Enum):
    REVERSE_TWICE = "reverse mode over reverse mode, as most functions have"
    FORWARD_TWICE = "forward mode over the gradient"
    ONCE = "a gradient alone"

    @staticmethod
    def of(function: Callable[[Any, Array], Array], parameters: PyTree, x: Any) -> "Modes":
        """Of the scalar ``function(parameters, x)``."""

        def at(x: Array) -> Array:
            return function(parameters, x)

        curvature = attempt(lambda x: transposed(jax.grad(at), x)(x), x)
        if curvature is not None and _reaches_parameters(function, parameters, x, curvature):
            return Modes.REVERSE_TWICE
        return Modes.ONCE if _forward_product(_value_and_gradient(at, x), x) is None else Modes.FORWARD_TWICE

    def eps(self, eps: float) -> float:
        """The relative error of a Hessian product, given that of the function."""
        return eps ** (2 / 3) if self is Modes.ONCE else eps


def _reaches_parameters(function: Callable[[Any, Array], Array], parameters: PyTree, x: Any, traced: Traced) -> bool:
    """Whether reverse mode does. A loop that ``x`` does not enter can still stop it."""
    if not any(equation.primitive.name == "while" for equation in equations(traced.jaxpr)):
        return True
    floats, skeleton = split(parameters, lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating))
    return attempt(lambda x: jax.grad(lambda floats: function(skeleton.fill(floats), x))(floats), x) is not None


def with_all_modes(function: Callable[[Any, Array], Array], parameters: PyTree, x: Array, start: Array) -> Array:
    """``function(parameters, x)``, with two derivatives in either mode, and NaN for a third.

    ``start`` gives the size of each variable, for differences.
    """
    return _value(*_on_arrays(function, parameters, x), lax.stop_gradient(start))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(function: OfArrays, arrays: list[Array], start: Array) -> Array:
    return function(arrays)


@functools.partial(_value.defjvp, symbolic_zeros=True)
@standard_promotion()
def _value_jvp(function: OfArrays, primals: Any, tangents: Any) -> tuple[Array, Array]:
    moves = nonzero_tangents(tangents[0])
    value, gradient = _slopes(function, tuple(moves), *primals)
    return value, _product(gradient, moves).astype(value.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _slopes(function: OfArrays, places: tuple[int, ...], arrays: list[Array], start: Array) -> tuple[Array, Entries]:
    """The value, and the gradient in the arrays at these places."""
    restricted, layout, z = _on_vector(function, places, arrays)
    value, gradient = _value_and_gradient(restricted, z)(z)
    return value, layout.unravel(gradient)


@functools.partial(_slopes.defjvp, symbolic_zeros=True)
@standard_promotion()
def _slopes_jvp(function: OfArrays, wanted: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    (arrays, start), moves = primals, nonzero_tangents(tangents[0])
    places = tuple(sorted({*wanted, *moves}))
    value, gradient = _slopes(function, places, arrays, start)
    restricted, layout, z = _on_vector(function, places, lax.stop_gradient(arrays))
    sizes = layout.ravel({i: _sizes(arrays[i], start if i == 0 else None) for i in places})

    def hessian_product(_: Any, v: Array) -> Array:
        both = _value_and_gradient(restricted, z)
        exact = _forward_product(both, z)
        return _by_differences(both, z, lax.stop_gradient(sizes), v) if exact is None else exact(z, v)

    # A linear solve is JAX's way to give a linear map its transpose. Its matrix here serves only a third derivative.
    one = without_derivative(jnp.ones((), z.dtype), arrays)
    move = layout.ravel({i: moves[i] if i in moves else jnp.zeros_like(arrays[i]) for i in places})
    change = layout.unravel(lax.custom_linear_solve(lambda v: one * v, move, hessian_product, symmetric=True))
    slope = _product({i: gradient[i] for i in moves}, moves).astype(value.dtype)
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
    (arrays,), moves = primals, nonzero_tangents(tangents[0])
    restricted, layout, z = _on_vector(function, tuple(moves), lax.stop_gradient(arrays))
    output = _vector(function, arrays)
    forward, backward = _jacobian_products(restricted, z, lax.stop_gradient(output))

    # As in `_slopes_jvp`, but a solve must be square, so it acts on the inputs and the outputs joined.
    def solve(_: Any, v: Array) -> Array:
        return jnp.pad(forward(v[: z.size]).astype(z.dtype), (z.size, 0))

    def solve_transposed(_: Any, v: Array) -> Array:
        return jnp.pad(backward(v[z.size :].astype(output.dtype)), (0, output.size))

    one, move = without_derivative(jnp.ones((), z.dtype), arrays), jnp.pad(layout.ravel(moves), (0, output.size))
    change = lax.custom_linear_solve(lambda v: one * v, move, solve, solve_transposed)
    return output, change[z.size :].astype(output.dtype)


def _jacobian_products(function: LinearMap, z: Array, output: Array) -> tuple[LinearMap, LinearMap]:
    """With the Jacobian and with its transpose. One that is missing comes from the other, at worst through a matrix."""
    errors: list[Exception] = []
    backward = attempt(lambda u: transposed(function, z)(u), output, errors=errors)
    forward = attempt(lambda v: jax.jvp(function, (z,), (v,))[1], z, errors=errors)
    if backward is not None:
        forward = forward or attempt(lambda v: transposed(backward, output)(v), z)
        return forward or (lambda v: dot(v, columns(backward, output))), backward
    if forward is not None:
        return forward, lambda u: dot(u, columns(forward, z))
    raise _no_mode(errors) from errors[0]


def _on_arrays(function: Callable[[Any, Array], Array], parameters: PyTree, x: Array) -> tuple[OfArrays, list[Array]]:
    """The function of one list, in which ``x`` comes first, and that list."""
    arrays, skeleton = split((x, parameters))

    def of_arrays(arrays: list[Array]) -> Array:
        x, parameters = skeleton.fill(arrays)
        return function(parameters, x)

    return of_arrays, arrays


def _product(gradient: Entries, moves: Entries) -> Array:
    layout = Layout.of(gradient)
    return jnp.sum(layout.ravel(gradient) * layout.ravel(moves))


def _on_vector(function: OfArrays, places: tuple[int, ...], arrays: list[Array]) -> tuple[Scalar, Layout, Array]:
    """The function of the arrays at these places, joined."""
    chosen = {i: arrays[i] for i in places}
    layout = Layout.of(chosen)

    def restricted(z: Array) -> Array:
        entries = layout.unravel(z)
        return function([entries.get(i, array) for i, array in enumerate(arrays)])

    return restricted, layout, layout.ravel(chosen)


def _value_and_gradient(function: Scalar, z: Any) -> Traced:
    def forward(z: Array) -> tuple[Array, Array]:
        return function(z), columns(lambda v: jax.jvp(function, (z,), (v,))[1][None], z)[0].astype(z.dtype)

    errors: list[Exception] = []
    found = attempt(jax.value_and_grad(function), z, errors=errors) or attempt(forward, z, errors=errors)
    if found is None:
        raise _no_mode(errors) from errors[0]
    return found


def _no_mode(errors: list[Exception]) -> TypeError:
    in_reverse, *in_forward = (str(error).partition("\n")[0] for error in errors)
    return TypeError(
        "fun can be differentiated neither in reverse mode nor in forward mode. Give the part that JAX cannot "
        "differentiate, such as a callback, a jax.custom_vjp. A lax.while_loop cannot be mixed with one: give it "
        f"a fixed number of steps.\nReverse mode: {in_reverse}\nForward mode: {''.join(in_forward) or 'no rule'}"
    )


def _forward_product(value_and_gradient: Traced, z: Any) -> Traced | None:
    return attempt(lambda z, v: jax.jvp(lambda z: value_and_gradient(z)[1], (z,), (v,))[1], z, z)


def _sizes(array: Array, start: Array | None) -> Array:
    """What a change in each entry is small beside. A variable that passes near zero keeps the size of its start."""
    if start is not None:
        return jnp.maximum(abs(array), or_one(jnp.minimum(abs(start), 1)))
    size = jnp.where(array == 0, or_one(jnp.max(abs(array), initial=0)), abs(array))
    return lax.complex(size, size) if jnp.iscomplexobj(array) else size


def _by_differences(value_and_gradient: Traced, z: Array, sizes: Array, v: Array) -> Array:
    """Central ones, in which no entry moves by more than about ``eps^(1/3)`` of its size."""
    eps = max(jnp.finfo(z.dtype).eps, jnp.finfo(value_and_gradient.shapes[0].dtype).eps)
    longest = largest(v / sizes)
    # Rounded to a power of two, the step differs between multiples of a vector. The check of a solve then sees errors.
    h = jnp.exp2(jnp.round(jnp.log2(eps ** (1 / 3) / or_one(longest))))
    _, (ahead, behind) = lax.map(value_and_gradient, jnp.stack([z + h * v, z - h * v]))
    return divide(ahead - behind, 2 * h)
