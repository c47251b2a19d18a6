"""Projection onto a box cut by a hyperplane: the continuous quadratic knapsack problem."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._core.arrays import clip, divide, inner

_MAX_STEPS = 200


class _Search(NamedTuple):
    multiplier: Array
    low: Array
    high: Array
    done: Array
    steps: Array


def project(x: Array, lower: Any, upper: Any, normal: Any, offset: Any) -> Array:
    """The nearest point with ``lower <= x <= upper`` and ``normal·x = offset``: ``clip(x − μ·normal)`` for some μ."""
    lower, upper, normal = (jnp.broadcast_to(a, x.shape).astype(x.dtype) for a in (lower, upper, normal))
    fixed = lax.stop_gradient((lower, upper, normal, offset))

    def shift(_: int, found: tuple[Array, Array]) -> tuple[Array, Array]:
        multiplier = _multiplier(found[0], *fixed)
        return found[0] - multiplier * fixed[2], found[1] + multiplier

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
    point -= direction * divide(inner(normal, point) - offset, inner(direction, direction))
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
        excess = jnp.sum(parts) - offset
        up = excess > 0
        low, high = jnp.where(up, mu, search.low), jnp.where(up, search.high, mu)
        free = jnp.where(up, (enters <= mu) & (mu < leaves), (enters < mu) & (mu <= leaves))
        slope = jnp.sum(jnp.where(free, normal * normal, 0))
        # On a flat piece, go to the next entry that comes free.
        ahead = jnp.where(up, jnp.where(enters > mu, enters, jnp.inf), jnp.where(leaves < mu, -leaves, jnp.inf))
        newton = jnp.where(slope > 0, mu + excess / slope, jnp.where(up, 1, -1) * jnp.min(ahead))
        following = jnp.where((low < newton) & (newton < high), newton, low / 2 + high / 2)
        solved = (jnp.abs(excess) <= 2 * eps * jnp.sum(jnp.abs(parts))) | (newton == mu)
        done = solved | ~((low < following) & (following < high))
        return _Search(jnp.where(done, mu, following), low, high, done, search.steps + 1)

    inf = jnp.full((), jnp.inf, x.dtype)
    start = _Search(jnp.zeros_like(inf), -inf, inf, jnp.bool_(False), jnp.int32(0))
    return lax.while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), step, start).multiplier
