"""Convergence guarantees as numbers, and the constants that they need.

``J`` is the objective, ``J*`` its minimum and ``T`` the number of steps, which may be an array. ``gap`` is
``J(x0) − J*``, and ``distance`` is from ``x0`` to a minimiser. Bounds are NumPy float64 unless an input is traced.
"""

import bisect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._data import checks, pytrees
from ._data.arrays import inner, norm, normalised
from ._data.layout import Layout
from ._jax.compilation import compiled
from ._jax.module import PyTree
from ._jax.tracing import is_traced, known_value
from ._linalg.operators import LinearMap, columns
from ._linalg.spectrum import EPS_MARGIN
from ._problems.objective import Objective

__all__ = [
    "accelerated_bound",
    "convex_bound",
    "curvature",
    "gradient_norm_bound",
    "mirror_bound",
    "steps_needed",
    "strongly_convex_bound",
]

_PRODUCTS = 1024  # the most Hessian-vector products that `curvature` spends
_BREAKDOWN_ROUNDINGS = 64


def curvature(fun: Callable[..., Any], x: PyTree, args: tuple[Any, ...] = ()) -> tuple[Array, Array]:
    """``(sigma, L)``: the least eigenvalue of the Hessian of ``fun(x, *args)``, and the largest in magnitude.

    These are local estimates: they are the constants of strong convexity and smoothness if ``fun`` is quadratic,
    and otherwise describe it only near ``x``. A negative ``sigma`` shows that ``fun`` is not convex. Up to 1,024
    variables they are exact to rounding. Beyond, they come from 1,024 Lanczos steps, so ``L`` may be too small,
    and ``sigma`` too large by up to about ``1e-5·L``.

    >>> sigma, L = jl.theory.curvature(lambda x: x[0] ** 2 + 5 * x[1] ** 2, jnp.zeros(2))
    >>> print(sigma, L)
    2.0 10.0
    """
    x, dtype, held = pytrees.variables(x)
    return compiled(_curvature, Objective.checked(fun, args, dtype, False, False, held=held).traced_for(x), x)


def _curvature(objective: Objective, x: PyTree) -> tuple[Array, Array]:
    problem = objective.problem(x, None)
    x = Layout.of(x).ravel(x)
    product = problem.hessian_product(x)
    matrix = columns(product, x) if x.size <= _PRODUCTS else _lanczos(product, x)
    eigenvalues = jnp.linalg.eigvalsh(matrix)
    sigma = jnp.min(eigenvalues)
    L = jnp.max(abs(eigenvalues))
    is_rounding_error = (sigma < 0) & (sigma >= -EPS_MARGIN * problem.hessian_eps * L)
    return jnp.where(is_rounding_error, 0, sigma), L


def _lanczos(product: LinearMap, like: Array) -> Array:
    """The Lanczos tridiagonal matrix. Its extreme eigenvalues converge even without reorthogonalisation."""
    start = normalised(jax.random.normal(jax.random.key(0), like.shape, like.dtype))

    def step(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        v, beta_v_previous = carry
        w = product(v) - beta_v_previous
        alpha = inner(v, w)
        residual = w - alpha * v
        # At a breakdown every eigenvalue has been found, and the remaining steps start again.
        rounding = _BREAKDOWN_ROUNDINGS * jnp.finfo(v.dtype).eps * (norm(beta_v_previous) + abs(alpha))
        beta = norm(residual) * (norm(residual) > rounding)
        v_next = jnp.where(beta == 0, start, normalised(residual))
        return (v_next, beta * v), (alpha, beta)

    _, (alpha, beta) = lax.scan(step, (start, jnp.zeros_like(start)), length=_PRODUCTS)
    return jnp.diag(alpha) + jnp.diag(beta[:-1], 1) + jnp.diag(beta[:-1], -1)


def gradient_norm_bound(steps: Any, *, L: Any, gap: Any) -> Any:
    """``√(2·L·gap / (T + 1))``, which bounds the least ``‖∇J‖`` in ``T`` gradient steps of ``1/L``, convex or not.

    >>> print(jl.theory.gradient_norm_bound(3, L=2, gap=1))
    1.0
    """
    xp, steps, L, gap = _checked(steps=steps, L=L, gap=gap)
    return xp.sqrt(2 * L * gap / (steps + 1))


def convex_bound(steps: Any, *, L: Any, distance: Any) -> Any:
    """``L·distance² / 2T``, which bounds ``J − J*`` after ``T`` gradient steps of ``1/L`` on a convex ``J``.

    >>> print(jl.theory.convex_bound([0, 1, 2], L=1, distance=2))
    [inf  2.  1.]
    """
    _, distance = _checked(distance=distance)
    return mirror_bound(steps, L=L, divergence=distance**2 / 2)


def strongly_convex_bound(steps: Any, *, L: Any, sigma: Any, gap: Any) -> Any:
    """``(1 − sigma/L)ᵀ·gap``, which bounds ``J − J*`` after ``T`` gradient steps of ``1/L`` on a strongly convex ``J``.

    >>> print(jl.theory.strongly_convex_bound(3, L=2, sigma=1, gap=8))
    1.0
    """
    xp, steps, L, sigma, gap = _checked(steps=steps, L=L, sigma=sigma, gap=gap)
    ratio = checks.require("sigma / L", sigma / L, lambda r: r <= 1, "at most 1")
    # The rounding of 1 − ratio would swamp a small ratio.
    by_logarithm = xp.exp(steps * xp.log1p(-xp.minimum(ratio, 0.5)))
    return gap * xp.where(ratio < 0.5, by_logarithm, (1 - ratio) ** steps)


def accelerated_bound(steps: Any, *, L: Any, distance: Any) -> Any:
    """``2·L·distance² / (T + 1)²``, which bounds ``J − J*`` after ``T`` accelerated steps of ``1/L`` on a convex ``J``.

    >>> print(jl.theory.accelerated_bound(3, L=2, distance=2))
    1.0
    """
    _, steps, L, distance = _checked(steps=steps, L=L, distance=distance)
    return 2 * L * (distance / (steps + 1)) ** 2


def mirror_bound(steps: Any, *, L: Any, divergence: Any) -> Any:
    """``L·divergence / T``, which bounds ``J − J*`` after ``T`` mirror steps of ``1/L`` on a convex ``J``.

    ``J`` must be ``L``-smooth relative to the map, and ``divergence`` is ``bregman(potential, minimiser, x0)``. For
    `Entropy` from the centre of a simplex of ``n`` entries, that is at most ``log n``.

    >>> print(jl.theory.mirror_bound(4, L=2, divergence=3))
    1.5
    """
    xp, steps, L, divergence = _checked(steps=steps, L=L, divergence=divergence)
    return L * divergence / xp.where(steps > 0, steps, 1) + xp.where((steps == 0) & (divergence > 0), np.inf, 0)


def steps_needed(bound: Callable[..., Any], epsilon: Any, **constants: Any) -> int:
    """The least ``T`` with ``bound(T, **constants) <= epsilon``, as a Python integer. ``bound`` must not rise.

    >>> jl.theory.steps_needed(jl.theory.convex_bound, 0.01, L=1, distance=2)
    200
    """
    epsilon = checks.positive("epsilon", epsilon)

    def enough(steps: int) -> bool:
        reached = known_value(bound(steps, **constants) <= epsilon)
        if reached is None or reached.ndim:
            raise ValueError("steps_needed takes single, concrete numbers. Call it outside jit and vmap.")
        return bool(reached)

    limit = 2**62
    if not enough(limit):
        raise ValueError(f"The bound is still above {epsilon} after {limit:.0e} steps. Raise epsilon, or check sigma.")
    return bisect.bisect_left(range(limit), True, key=enough)


def _checked(**constants: Any) -> tuple[Any, ...]:
    """Validate the constants. Return the array library to compute with, followed by them."""
    values = [checks.non_negative(name, value) for name, value in constants.items()]
    checks.require("L", constants.get("L", 1), lambda L: L > 0, "positive")
    if is_traced(values):
        return jnp, *values
    return np, *(np.asarray(value, float) for value in values)
