"""Projection onto a box cut by a hyperplane: the continuous quadratic knapsack problem."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import clip, divide, reductions
from .._jax.control import select, while_loop

_MAX_STEPS = 200


class _Search(NamedTuple):
    multiplier: Array
    low: Array
    high: Array
    done: Array
    steps: Array


def project(x: Array, lower: Any, upper: Any, normal: Any, offset: Any) -> Array:
    """The nearest point with ``lower <= x <= upper`` and ``normal·x = offset``: ``clip(x − μ·normal)`` for some μ."""
    lower, upper, normal = (jnp.zeros_like(x) + jnp.asarray(a, x.dtype) for a in (lower, upper, normal))
    fixed = lax.stop_gradient((lower, upper, normal, offset))

    def shift(_: int, found: tuple[Array, Array]) -> tuple[Array, Array]:
        shifted, total = found
        multiplier = _multiplier(shifted, *fixed)
        return shifted - multiplier * lax.stop_gradient(normal), total + multiplier

    # A large μ has too few digits for entries near the cut. The second pass starts from there and finds them.
    shifted, multiplier = lax.fori_loop(0, 2, shift, (lax.stop_gradient(x), jnp.zeros((), x.dtype)))

    # The search fixed which entries are free. One Newton step on μ is then exact, and so are its derivatives.
    moved = x - multiplier * normal
    shifted += moved - lax.stop_gradient(moved)
    inside = (lower < shifted) & (shifted < upper)
    # At a vertex, entries that just touch a bound take up a change in the offset.
    free = jnp.where(jnp.any(inside & (normal != 0)), inside, (lower <= shifted) & (shifted <= upper) & (lower < upper))
    point = jnp.where(free, shifted, clip(shifted, lower, upper))
    direction = jnp.where(free, normal, 0)
    total, slope = reductions([normal * point, direction * direction], [])
    point -= direction * divide(total - offset, slope)
    return lax.stop_gradient(clip(point, lower, upper)) + (point - lax.stop_gradient(point))


def _multiplier(x: Array, lower: Array, upper: Array, normal: Array, offset: Array) -> Array:
    """The root of the falling, piecewise linear ``normal·clip(x − μ·normal) − offset``.

    Newton's method, safeguarded by bisection (Cominetti, Mascarenhas and Silva, 2014). No sort is needed.
    """
    eps, moves = jnp.finfo(x.dtype).eps, normal != 0
    at_lower, at_upper = (x - lower) / normal, (x - upper) / normal
    enters = jnp.where(moves, jnp.minimum(at_lower, at_upper), jnp.inf)  # an entry is free between these two
    leaves = jnp.where(moves, jnp.maximum(at_lower, at_upper), -jnp.inf)

    def step(search: _Search) -> _Search:
        mu = search.multiplier
        parts = normal * clip(x - mu * normal, lower, upper)
        weight = normal * normal
        # The slope on either side of μ, and the next entry to come free on either side.
        total, size, above, below, rise, fall = reductions(
            [parts, abs(parts), weight * ((enters <= mu) & (mu < leaves)), weight * ((enters < mu) & (mu <= leaves))],
            [jnp.where(enters > mu, -enters, -jnp.inf), jnp.where(leaves < mu, leaves, -jnp.inf)],
        )
        excess = total - offset
        low, high, slope, edge = select(excess > 0, (mu, search.high, above, -rise), (search.low, mu, below, fall))
        newton = jnp.where(slope > 0, mu + excess / slope, edge)
        following = jnp.where((low < newton) & (newton < high), newton, low / 2 + high / 2)
        solved = (jnp.abs(excess) <= 2 * eps * size) | (newton == mu)
        done = solved | ~((low < following) & (following < high))
        return _Search(jnp.where(done, mu, following), low, high, done, search.steps + 1)

    inf = jnp.full((), jnp.inf, x.dtype)
    start = _Search(jnp.zeros_like(inf), -inf, inf, jnp.bool_(False), jnp.int32(0))
    return while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), step, start).multiplier
