"""Functions of singular values whose derivatives, unlike the SVD's own, stay right where the values tie."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, or_one
from .._jax.backend import dot

_ZERO_ROUNDINGS = 16  # a singular value below this·eps times their sum is zero


class Split(NamedTuple):
    thresholded: Array  # U·max(Σ − τ, 0)·Vᵀ
    clipped: Array  # U·min(Σ, τ)·Vᵀ


def split(x: Array, tau: Array, noise: Array | float = 0) -> Split:
    """Split ``x = UΣVᵀ`` into its singular value thresholding at ``τ`` and the remainder.

    The remainder is ``W = xR``, for the symmetric ``R`` at which ``I − R`` and ``τ² − WᵀW`` are complementary. Only
    that equation is differentiated. Singular values up to ``noise`` count as zero.
    """
    if x.shape[0] < x.shape[1]:
        thresholded, clipped = split(x.T, tau, noise)
        return Split(thresholded.T, clipped.T)
    fixed = lax.stop_gradient(x)
    u, values, vt = jnp.linalg.svd(finite_part(fixed), full_matrices=False)  # LAPACK can spin for ever on inf
    values = jnp.where(values > noise, values, 0)
    scale = or_one(jnp.maximum(values[0], lax.stop_gradient(tau)))  # keeps the squares in range
    scaled_tau = or_one(tau / scale)
    identity = jnp.eye(values.size, dtype=x.dtype)

    # In the singular basis every matrix is diagonal, and so the linearised equation acts entry by entry.
    base = u * (values / scale)
    change = dot(x - fixed, vt.T) / scale
    cross = dot(base.T, change)
    gram = jnp.diag((values / scale) ** 2) + cross + cross.T + dot(change.T, change)

    def complementarity(r: Array) -> Array:
        kept = identity - r
        slack = scaled_tau**2 * identity - dot(r, dot(gram, r))
        return dot(kept, slack) + dot(slack, kept)

    def solve_entrywise(linear: Callable[[Array], Array], b: Array) -> Array:
        def solve(matvec: Callable[[Array], Array], b: Array) -> Array:
            return divide(b, matvec(jnp.ones_like(b)))

        return lax.custom_linear_solve(linear, b, solve, solve)

    ratios = jnp.where(values / scale > scaled_tau, divide(scaled_tau, values / scale), 1)
    known_root = lax.stop_gradient(jnp.diag(ratios))
    r = lax.custom_root(complementarity, known_root, lambda _, r: r, solve_entrywise)
    thresholded, clipped = (scale * dot(base + change, dot(factor, vt)) for factor in (identity - r, r))
    first_order = tau * dot(u, vt)  # the remainder to first order in τ, which gives the derivative at τ = 0
    return Split(jnp.where(tau > 0, thresholded, x - first_order), jnp.where(tau > 0, clipped, first_order))


@jax.custom_jvp
def nuclear_norm(x: Array) -> Array:
    """The sum of the singular values, differentiated among the matrices of the same rank."""
    return jnp.sum(jnp.linalg.svd(finite_part(x), compute_uv=False)) + jnp.sum(abs(x - finite_part(x)))


@nuclear_norm.defjvp
def _nuclear_norm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    values = jnp.linalg.svd(finite_part(lax.stop_gradient(x)), compute_uv=False)
    noise = _ZERO_ROUNDINGS * jnp.finfo(x.dtype).eps * jnp.sum(values)
    # Clipped at a τ below its least nonzero singular value, x is τ times its polar factor, which is the gradient.
    tau = or_one(jnp.min(jnp.where(values > noise, values, values[0]))) / 2
    return nuclear_norm(x), jnp.sum(split(x, tau, noise).clipped / tau * dx)
