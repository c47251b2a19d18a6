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
    above: Array
    rest: Array


def split(x: Array, cut: Array, noise: Array | float = 0) -> Split:
    """``x`` as the sum of two matrices: what its singular values have above ``cut``, and the rest.

    The rest is ``W = xR``, for the symmetric ``R`` at which ``I − R`` and ``cut² − WᵀW`` are complementary. Only that
    equation is differentiated. Singular values up to ``noise`` count as zero.
    """
    if x.shape[0] < x.shape[1]:
        above, rest = split(x.T, cut, noise)
        return Split(above.T, rest.T)
    fixed = lax.stop_gradient(x)
    u, values, vt = jnp.linalg.svd(finite_part(fixed), full_matrices=False)  # LAPACK can spin for ever on inf
    values = jnp.where(values > noise, values, 0)
    unit = or_one(jnp.maximum(values[0], lax.stop_gradient(cut)))  # keeps the squares in range
    level, identity = or_one(cut / unit), jnp.eye(values.size, dtype=x.dtype)

    # In the singular basis every matrix is diagonal, and so the linearised equation acts entry by entry.
    base, change = u * (values / unit), dot(x - fixed, vt.T) / unit
    cross = dot(base.T, change)
    gram = jnp.diag((values / unit) ** 2) + cross + cross.T + dot(change.T, change)

    def complementarity(r: Array) -> Array:
        kept, slack = identity - r, level**2 * identity - dot(r, dot(gram, r))
        return dot(kept, slack) + dot(slack, kept)

    def solve_entrywise(linear: Callable[[Array], Array], b: Array) -> Array:
        def solve(matvec: Callable[[Array], Array], b: Array) -> Array:
            return divide(b, matvec(jnp.ones_like(b)))

        return lax.custom_linear_solve(linear, b, solve, solve)

    known = lax.stop_gradient(jnp.diag(jnp.where(values / unit > level, divide(level, values / unit), 1)))
    r = lax.custom_root(complementarity, known, lambda _, r: r, solve_entrywise)
    above, rest = (unit * dot(base + change, dot(share, vt)) for share in (identity - r, r))
    first_order = cut * dot(u, vt)  # which has the right derivative at a cut of zero
    return Split(jnp.where(cut > 0, above, x - first_order), jnp.where(cut > 0, rest, first_order))


@jax.custom_jvp
def nuclear_norm(x: Array) -> Array:
    """The sum of the singular values, differentiated among the matrices of the same rank."""
    return jnp.sum(jnp.linalg.svd(finite_part(x), compute_uv=False)) + jnp.sum(abs(x - finite_part(x)))


@nuclear_norm.defjvp
def _nuclear_norm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    values = jnp.linalg.svd(finite_part(lax.stop_gradient(x)), compute_uv=False)
    noise = _ZERO_ROUNDINGS * jnp.finfo(x.dtype).eps * jnp.sum(values)
    # Cut off below its least singular value, x is a multiple of its polar factor, which is the gradient.
    cut = or_one(jnp.min(jnp.where(values > noise, values, values[0]))) / 2
    return nuclear_norm(x), jnp.sum(split(x, cut, noise).rest / cut * dx)
