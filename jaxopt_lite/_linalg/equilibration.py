"""Scaling a matrix so that its rows and columns have about the same norm (Ruiz, 2001; Bradley and Murray, 2011)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import divide, finite_part, norm, or_one, sign_pattern, uniform_pattern
from .operators import Dense, LinearMap, Matrix, Operator, columns
from .spectrum import diagonal_scale

_EXTREME_POWER = 0.2  # a gradient is extreme beyond the largest float to this power
_PROBES = 6  # products in a sweep
_SWEEPS = 10  # each at least halves the logarithm of the ratio between two rows' norms
_NEIGHBOURS = 3  # the distance in the graph of a matrix over which known scales are passed on


class _SweepState(NamedTuple):
    scale: Array
    sweeps: Array
    is_needed: Array


def scaled(matvec: LinearMap, scale: Array) -> LinearMap:
    """``v ↦ D⁻¹AD⁻¹v`` with ``D = diag(scale)``: the same quadratic form in the variables ``scale·x``."""
    inverse = 1 / scale
    return lambda v: inverse * matvec(inverse * v)


def rough_scale(gradient: Array) -> Array:
    """A first scale, in which no curvature overflows or underflows. It is 1 unless a gradient entry is extreme."""
    magnitudes = abs(lax.stop_gradient(gradient))
    limit = jnp.finfo(gradient.dtype).max ** _EXTREME_POWER
    # The lower threshold is further out, since gradients are small near any solution.
    is_extreme = (magnitudes > limit) | ((magnitudes > 0) & (magnitudes < limit**-2))
    return jnp.where(is_extreme, jnp.sqrt(jnp.clip(magnitudes, limit**-2, limit**2)), 1)


def dense_equilibrated(matvec: LinearMap, first_scale: Array, eps: float) -> tuple[Array, Array]:
    """Form the matrix, scaled to a diagonal of ±1. Return it and the scale, which is 0 for a row of zeros."""
    matrix = columns(scaled(matvec, first_scale), first_scale)
    scale = diagonal_scale(matrix, eps)
    inverse = divide(1, scale)
    return matrix * inverse * inverse[:, None], scale * first_scale


def equilibrating_scale(matvec: LinearMap, like: Array, is_wanted: Any = True) -> Array:
    """The scale that gives all rows about the same norm. It is 1 if the first sweep finds that they have it."""

    def sweep(state: _SweepState) -> _SweepState:
        def add_probe(probe: Array, total: Array) -> Array:
            v = uniform_pattern(like, state.sweeps * _PROBES + probe)
            return total + abs(scaled(matvec, state.scale)(v))

        row_norms = finite_part(lax.fori_loop(0, _PROBES, add_probe, jnp.zeros_like(like)))
        is_needed = (state.sweeps > 0) | _are_uneven(row_norms)
        return _SweepState(state.scale * jnp.sqrt(or_one(is_needed * row_norms)), state.sweeps + 1, is_needed)

    start = _SweepState(jnp.ones_like(like), jnp.int32(0), jnp.bool_(is_wanted))
    return lax.while_loop(lambda state: state.is_needed & (state.sweeps < _SWEEPS), sweep, start).scale


def equilibrating_scales(
    matvec: LinearMap, transposed_matvec: LinearMap, like: Array, is_wanted: Any = True
) -> tuple[Array, Array]:
    """The row and column scales of any square ``A``, from the scale of the symmetric ``[[0, A], [Aᵀ, 0]]``."""

    def symmetric(v: Array) -> Array:
        return jnp.stack([matvec(v[1]), transposed_matvec(v[0])])

    both = equilibrating_scale(lambda v: symmetric(v.reshape(2, -1)).ravel(), jnp.tile(like, 2), is_wanted)
    return both[: like.size], both[like.size :]


def estimated_scale(matvec: LinearMap, first_scale: Array) -> Array:
    """Estimate the scale of `dense_equilibrated` from a few products."""
    scale = first_scale * equilibrating_scale(scaled(matvec, first_scale), first_scale)
    probe = 3**0.5 * uniform_pattern(scale, 0)  # of unit variance. Signs would cancel exactly in a difference stencil
    product = abs(scaled(matvec, scale)(probe))
    return jnp.where(product > 0, scale * jnp.sqrt(norm(product) / scale.size**0.5), 0)


def balanced_symmetric(matrix: Matrix, guess: Array, is_free: Array) -> Array:
    """The ``d`` for which ``diag(d)·A·diag(d)`` has rows of about unit norm, among its free rows and columns.

    An indefinite matrix has many such scalings. This one is near the guess, in which 0 stands for unknown.
    The scaled matrix is invariant to a rescaling of the unknowns, if the guess is rescaled with them.
    """
    root_diagonal = jnp.sqrt(abs(jnp.diagonal(matrix.entries))) if isinstance(matrix, Dense) else 0

    def fill_in(_: Any, d: Array) -> Array:
        return jnp.where(d > 0, d, divide(1, jnp.maximum(root_diagonal, matrix.magnitudes(d))))

    def sweep(_: Any, d: Array) -> Array:
        return d * lax.rsqrt(or_one(is_free * d * matrix.magnitudes(is_free * d)))

    d = or_one(lax.fori_loop(0, _NEIGHBOURS, fill_in, finite_part(guess)))
    if isinstance(matrix, Dense):
        return lax.fori_loop(0, _SWEEPS, sweep, d)
    return d / equilibrating_scale(matrix.scaled(is_free * d, is_free * d).times, d)


def balanced_general(matrix: Matrix, guess: Array, is_wanted: bool = True) -> tuple[Array, Array]:
    """The row and column factors that equilibrate any square matrix, near a guess for the rows (Sinkhorn, 1964).

    ``is_wanted=False`` leaves an `Operator` unscaled: scaling would spread the clustered eigenvalues of a contraction.
    """
    if not (is_wanted or isinstance(matrix, Dense)):
        return jnp.ones_like(guess), jnp.ones_like(guess)
    if not isinstance(matrix, Dense):
        rows, columns = equilibrating_scales(*matrix, guess)
        return 1 / rows, 1 / columns

    def sweep(_: Any, scales: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, _ = scales
        columns = 1 / or_one(matrix.T.magnitudes(rows))
        return 1 / or_one(matrix.magnitudes(columns)), columns

    return lax.fori_loop(0, _SWEEPS, sweep, (finite_part(guess), guess))


def balanced_similarity(matrix: Operator, like: Array) -> tuple[Array, Array]:
    """Row and column factors for the identity minus a contraction. They are inverses, so the eigenvalues stay.

    In good units such a matrix has a norm of at most 2, so it is left unscaled unless one probe shows more.
    """
    probe = sign_pattern(like)
    rows, columns = equilibrating_scales(*matrix, like, is_wanted=norm(matrix.times(probe)) > 2 * norm(probe))
    scale = jnp.sqrt(rows / columns)
    return 1 / scale, scale


def _are_uneven(norms: Array) -> Array:
    """Whether the nonzero norms differ from their geometric mean by over a factor of e. Sampling error is less."""
    is_nonzero = norms > 0
    logarithms = jnp.log(or_one(norms))
    deviations = is_nonzero * (logarithms - divide(jnp.sum(logarithms), jnp.sum(is_nonzero)))
    return jnp.sum(deviations**4) > jnp.sum(is_nonzero)  # the fourth power, so that a few outliers count
