"""The one derivative rule: the implicit function theorem on the optimality condition."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .._data import checks
from .._data.arrays import inner
from .._jax.module import Module, PyTree, Skeleton, split
from .face import Face
from .problem import Problem

DIRECT_SIZE = 256  # up to this many variables the backward solve forms its matrix


class Implicit(Module):
    """Differentiate the solution through its optimality condition. This is the default.

    Memory does not grow with the steps, and the solve must have converged. Up to 256 variables the linear
    system is solved directly, and beyond by conjugate gradients. A solve that fails its check gives NaN.

    Args:
        tol: The relative residual that conjugate gradients aim for. None means ``eps^(2/3)``.
        max_steps: Their budget. None means ten times the number of variables, up to 100,000.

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


class Linearised(NamedTuple):
    """An optimality condition near a solution. Both functions are differentiated in the parameters alone."""

    condition: Callable[[Any, Array], PyTree]
    solve: Callable[[PyTree], Array]  # from the condition's tangent to the solution's; linear and checked
    envelope: Callable[[Any, Array], Array]  # has the derivative of the optimal value


class Optimality(Module):
    """What defines a solution. The leaves of this pytree are the parameters."""

    def aux(self, x: Array) -> PyTree:
        return None

    def linearised(self, x: Array, settings: Implicit) -> Linearised:
        raise NotImplementedError


class OnFace(Optimality):
    """``x = prox(x − s∇fun(x), s)``, the condition of every problem."""

    problem: Problem

    def aux(self, x: Array) -> PyTree:
        return self.problem.aux(x)

    def linearised(self, x: Array, settings: Implicit) -> Linearised:
        point = self.problem.evaluate(x)
        step = self.problem.mapping_step(point)

        def fixed_point_map(moved: OnFace, x: Array) -> Array:
            return moved.problem.prox(x - step * jax.grad(moved.problem.smooth)(x), step)

        def envelope(moved: OnFace, x: Array) -> Array:
            # x is carried along by the term's parameters: a moving bound moves the value.
            problem = moved.problem
            if problem.term is None:
                return problem.smooth(x)
            carried = problem.prox(x - step * point.gradient, step)
            return problem.smooth(x) + inner(point.gradient, carried) + problem.penalty(carried)

        face, direct = Face(self.problem, point, step, self.problem.hessian_product(x)), x.size <= DIRECT_SIZE
        solve = functools.partial(face.solve, direct=direct, tol=settings.tol, max_steps=settings.max_steps)
        return Linearised(fixed_point_map, solve, envelope)


def differentiable(
    optimality: Optimality, settings: Implicit, x: Array, value: Array, extras: PyTree, valid: Array
) -> tuple[Array, Array, PyTree, PyTree]:
    """``(x, value, aux, extras)``, with the derivatives of the first three as those of a solution.

    The derivatives of ``extras``, and all derivatives where ``valid`` is false, are NaN.
    """
    parameters, skeleton = split(optimality)
    return _solution(skeleton, parameters, *lax.stop_gradient((settings, x, value, extras)), valid)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bare(
    skeleton: Skeleton, parameters: Any, settings: Implicit, x: Array, value: Array, extras: Any, valid: Array
) -> tuple[Array, Array, PyTree, PyTree]:
    return x, value, skeleton.fill(parameters).aux(x), extras


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solution(skeleton: Skeleton, *inputs: Any) -> tuple[Array, Array, PyTree, PyTree]:
    """`_bare`, with a body whose derivative is right even without the rule.

    In JAX 0.10, reverse mode through ``scan`` replaces a ``custom_jvp`` by its body, which would make second
    derivatives zero. Rules inside a linear solve's matrix survive, so the body solves ``y − c·_bare = 0, c = 1``.
    """
    parameters, _, x, value, extras, _ = inputs

    def joined(x: Array, value: Array) -> Array:
        """``[x, value, 0]``. A concatenation would gather a sharded ``x``."""
        return jnp.where(jnp.arange(x.size + 2) == x.size, value, jnp.pad(x, (0, 2)))

    def shear(sign: int, v: Array) -> Array:
        x, value, *_ = _bare(skeleton, *inputs)
        return v + sign * v[-1] * joined(x, value)

    def solve_transposed(_: Any, v: Array) -> Array:
        return v.at[-1].add(jnp.sum(v * joined(x, value)))

    b = (jnp.arange(x.size + 2) == x.size + 1).astype(x.dtype)
    y = lax.custom_linear_solve(functools.partial(shear, -1), b, lambda _, v: shear(1, v), solve_transposed)
    return y[:-2], y[-2], skeleton.fill(parameters).aux(y[:-2]), extras


def _solution_jvp(skeleton: Skeleton, primals: Any, tangents: Any) -> tuple[Any, Any]:
    parameters, settings, *_, valid = primals
    # Everything below is a function of this x, so differentiating the rule again gives the higher orders.
    outputs = x, _, _, extras = _solution(skeleton, *primals)
    moving = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}
    # A failed member may hold NaN. The select keeps that from reaching parameters shared across a vmap.
    gated = {i: jnp.where(valid, t, 0) for i, t in moving.items()}

    def derivative(function: Callable[[Any, Array], PyTree], dx: Array | None = None) -> PyTree:
        def call(moved: dict[int, Array], x: Array) -> PyTree:
            return function(skeleton.fill([moved.get(i, p) for i, p in enumerate(parameters)]), x)

        start = {i: parameters[i] for i in moving}
        if dx is None:
            return jax.jvp(lambda moved: call(moved, x), (start,), (gated,))[1]
        return jax.jvp(call, (start, x), (gated, dx))[1]

    linearised = skeleton.fill(parameters).linearised(x, settings)
    dx = linearised.solve(derivative(linearised.condition))
    taint = sum((jnp.sum(_nan_unless_zero(t)).real.astype(x.dtype) for t in moving.values()), jnp.zeros((), x.dtype))

    def spoil(output: Array, tangent: Any, keep: Any) -> Any:
        if not jnp.issubdtype(output.dtype, jnp.inexact):
            return tangent
        spoiled = _nan_unless_zero(jnp.broadcast_to(taint, output.shape)).astype(output.dtype)
        return spoiled if keep is None else jnp.where(keep, tangent, spoiled)

    found = dx, derivative(linearised.envelope), derivative(lambda moved, x: moved.aux(x), dx)
    return outputs, (
        *jax.tree.map(lambda output, tangent: spoil(output, tangent, valid), outputs[:3], found),
        jax.tree.map(lambda output: spoil(output, None, None), extras),
    )


_bare.defjvp(_solution_jvp, symbolic_zeros=True)
_solution.defjvp(_solution_jvp, symbolic_zeros=True)


def _nan_unless_zero(tangent: Array) -> Array:
    """The linear map ``NaN·tangent``, except that zero stays zero, in forward and in reverse mode."""
    return lax.custom_linear_solve(lambda t: t, tangent, lambda _, t: jnp.where(t == 0, t, jnp.nan), symmetric=True)
