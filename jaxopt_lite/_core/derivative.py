"""The one derivative rule: the implicit function theorem on the optimality condition."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data import checks
from .._jax.autodiff import keeping_rule_in_scan, nonzero_tangents, partial_jvp
from .._jax.backend import standard_promotion
from .._jax.module import Module, PyTree, Skeleton, split
from .._jax.platform import platform, tracing_for
from .problem import Condition


class Implicit(Module):
    """Differentiate the solution through its optimality condition. This is the default.

    Memory does not grow with the steps, and the solve must have converged. Up to 256 variables the linear
    system is solved directly, and beyond by a Krylov method. A solve that fails its check gives NaN.

    Args:
        tol: The relative residual that the Krylov method aims for. None means ``eps^(2/3)``.
        max_steps: Its budget. None means ten times the number of variables, up to 100,000.

    >>> def solution(weight):
    ...     fun = lambda x: (x - 3) ** 2 / 2
    ...     return jl.minimize(fun, 0.0, term=jl.terms.L1(weight), diff=jl.Implicit()).x
    >>> round(float(jax.grad(solution)(1.0)), 3)
    -1.0
    """

    tol: Any = None
    max_steps: Any = None

    def __post_init__(self) -> None:
        if self.tol is not None:
            checks.assign(self, tol=checks.positive("Implicit's tol", self.tol))
        if self.max_steps is not None:
            checks.assign(self, max_steps=checks.positive("Implicit's max_steps", self.max_steps))


class Unrolled(Module):
    """Differentiate the steps themselves, which also reaches ``x0`` and step sizes.

    It needs a concrete ``max_steps`` and is valid for any finite run, converged or not. Checkpoints keep the
    memory to O(√max_steps) states.

    >>> def after_one_step(step):
    ...     solver = jl.GradientDescent(step)
    ...     return jl.minimize(jnp.square, 1.0, solver=solver, tol=0, max_steps=1, diff=jl.Unrolled()).x
    >>> float(jax.grad(after_one_step)(0.1))
    -2.0
    """


class Solution(NamedTuple):
    """The outputs that the rule differentiates."""

    unknowns: Array
    value: Array
    aux: PyTree
    history: PyTree  # has no implicit derivative, and so gets NaN


class _Static(NamedTuple):
    skeleton: Skeleton  # the condition without its arrays
    platform: str  # kept here since the solve may have returned before JAX calls the rule


def differentiable(condition: Condition, settings: Implicit, found: Solution, valid: Array) -> Solution:
    """Give a solver's solution its ``aux``, and the derivatives that the condition implies.

    All derivatives are NaN where ``valid`` is false.
    """
    parameters, skeleton = split(condition)
    return _solution(_Static(skeleton, platform()), parameters, *lax.stop_gradient((settings, found)), valid)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_found(static: _Static, parameters: Any, settings: Implicit, found: Solution, valid: Array) -> Solution:
    return found._replace(aux=static.skeleton.fill(parameters).aux(found.unknowns))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solution(static: _Static, parameters: Any, settings: Implicit, found: Solution, valid: Array) -> Solution:
    """`_as_found`, with a body whose derivative is right even where JAX drops the rule."""

    def with_rule() -> tuple[Array, Array]:
        solution = _as_found(static, parameters, settings, found, valid)
        return solution.unknowns, solution.value

    unknowns, value = keeping_rule_in_scan(with_rule, found.unknowns, found.value)
    return Solution(unknowns, value, static.skeleton.fill(parameters).aux(unknowns), found.history)


def _implicit_jvp(static: _Static, primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    with standard_promotion(), tracing_for(static.platform):
        return _solution_and_tangent(static, primals, tangents)


def _solution_and_tangent(static: _Static, primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    parameters, settings, _, valid = primals
    parameter_tangents, *_ = tangents
    # Everything below is a function of this solution, so differentiating the rule again gives the higher orders.
    solution = _solution(static, *primals)
    x = solution.unknowns
    nonzero = nonzero_tangents(parameter_tangents)
    # A failed member may hold NaN. The select keeps that from reaching parameters shared across a vmap.
    masked = {i: jnp.where(valid, tangent, 0) for i, tangent in nonzero.items()}

    def derivative(function: Callable[[Any, Array], PyTree], dx: Array | None = None) -> PyTree:
        """The JVP of ``function(condition, x)`` in the parameters, and in ``x`` too if ``dx`` is given."""

        def call(inputs: list[Any]) -> PyTree:
            *parameters, x = inputs
            return function(static.skeleton.fill(parameters), x)

        _, tangent = partial_jvp(call, [*parameters, x], masked if dx is None else masked | {len(parameters): dx})
        return tangent

    linearisation = static.skeleton.fill(parameters).linearise(x, settings.tol, settings.max_steps)
    dx = linearisation.solve(derivative(linearisation.residual))
    d_value = derivative(linearisation.envelope)
    d_aux = derivative(lambda condition, x: condition.aux(x), dx)

    undefined = _undefined(nonzero)

    def where_valid(output: Array, tangent: Any) -> Any:
        return jnp.where(valid, tangent, undefined(output)) if jnp.issubdtype(output.dtype, jnp.inexact) else tangent

    defined = jax.tree.map(where_valid, solution._replace(history=None), Solution(dx, d_value, d_aux, None))
    return solution, defined._replace(history=jax.tree.map(undefined, solution.history))


_as_found.defjvp(_implicit_jvp, symbolic_zeros=True)
_solution.defjvp(_implicit_jvp, symbolic_zeros=True)


def without_derivative(outputs: PyTree, inputs: PyTree) -> PyTree:
    """Give the outputs a derivative of NaN in the inputs, where ``stop_gradient`` would give a silent zero."""
    parameters, _ = split(inputs)
    return _without_derivative(lax.stop_gradient(outputs), parameters)


@jax.custom_jvp
def _without_derivative(outputs: PyTree, parameters: list[Array]) -> PyTree:
    return outputs


@functools.partial(_without_derivative.defjvp, symbolic_zeros=True)
@standard_promotion()
def _without_derivative_jvp(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    outputs, _ = primals
    _, parameter_tangents = tangents
    undefined = _undefined(nonzero_tangents(parameter_tangents))
    return _without_derivative(*primals), jax.tree.map(undefined, outputs)


def _undefined(tangents: dict[int, Array]) -> Callable[[Array], Array]:
    """Return a function that gives an output its tangent: NaN if any of these is not zero, and otherwise zero."""
    nan = sum((jnp.sum(_nan_unless_zero(t)).real.astype(jnp.float32) for t in tangents.values()), jnp.float32(0))
    return lambda output: _nan_unless_zero(jnp.broadcast_to(nan, output.shape).astype(output.dtype))


def _nan_unless_zero(tangent: Array) -> Array:
    """The linear map ``NaN·tangent``, except that zero stays zero, in forward and in reverse mode."""
    return lax.custom_linear_solve(lambda t: t, tangent, lambda _, t: jnp.where(t == 0, t, jnp.nan), symmetric=True)
