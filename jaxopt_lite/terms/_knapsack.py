"""Projection onto a box cut by a hyperplane: the continuous quadratic knapsack problem."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import clip, divide, reductions
from .._jax.control import select, while_loop

_MAX_STEPS = 200


class _Bracket(NamedTuple):
    multiplier: Array
    low: Array
    high: Array
    done: Array
    steps: Array


def project(x: Array, lower: Any, upper: Any, normal: Any, offset: Any) -> Array:
    """The nearest point with ``lower <= x <= upper`` and ``normal·x = offset``: ``clip(x − μ·normal)`` for some μ."""
    lower, upper, normal = (jnp.zeros_like(x) + jnp.asarray(a, x.dtype) for a in (lower, upper, normal))
    fixed = lax.stop_gradient((lower, upper, normal, offset))

    def refine(_: int, found: tuple[Array, Array]) -> tuple[Array, Array]:
        shifted, total = found
        multiplier = _multiplier(shifted, *fixed)
        return shifted - multiplier * lax.stop_gradient(normal), total + multiplier

    # A large μ is too coarse for the entries near a breakpoint, so a second pass refines it from the shifted point.
    shifted, multiplier = lax.fori_loop(0, 2, refine, (lax.stop_gradient(x), jnp.zeros((), x.dtype)))

    # The search fixed which entries are free. One Newton step on μ is then exact, and so are its derivatives.
    moved = x - multiplier * normal
    shifted += moved - lax.stop_gradient(moved)
    inside = (lower < shifted) & (shifted < upper)
    # At a vertex, entries that just touch a bound take up a change in the offset.
    inside_or_touching = (lower <= shifted) & (shifted <= upper) & (lower < upper)
    free = jnp.where(jnp.any(inside & (normal != 0)), inside, inside_or_touching)
    point = jnp.where(free, shifted, clip(shifted, lower, upper))
    direction = jnp.where(free, normal, 0)
    total, slope = reductions([normal * point, direction * direction], [])
    point -= direction * divide(total - offset, slope)
    # Clip away the rounding error, but keep the derivative.
    return lax.stop_gradient(clip(point, lower, upper)) + (point - lax.stop_gradient(point))


def _multiplier(x: Array, lower: Array, upper: Array, normal: Array, offset: Array) -> Array:
    """The root of the non-increasing, piecewise linear ``normal·clip(x − μ·normal) − offset``.

    Newton's method, safeguarded by bisection (Cominetti, Mascarenhas and Silva, 2014). No sort is needed.
    """
    eps = jnp.finfo(x.dtype).eps
    moves = normal != 0
    at_lower, at_upper = (x - lower) / normal, (x - upper) / normal
    # An entry is free while μ is between its two breakpoints.
    enters = jnp.where(moves, jnp.minimum(at_lower, at_upper), jnp.inf)
    leaves = jnp.where(moves, jnp.maximum(at_lower, at_upper), -jnp.inf)

    def step(bracket: _Bracket) -> _Bracket:
        mu = bracket.multiplier
        parts = normal * clip(x - mu * normal, lower, upper)
        weight = normal * normal
        is_free_right = (enters <= mu) & (mu < leaves)
        is_free_left = (enters < mu) & (mu <= leaves)
        # The one-sided slopes at μ, and on each side the nearest breakpoint at which an entry becomes free.
        total, magnitude, right_slope, left_slope, minus_right_break, left_break = reductions(
            [parts, abs(parts), weight * is_free_right, weight * is_free_left],
            [jnp.where(enters > mu, -enters, -jnp.inf), jnp.where(leaves < mu, leaves, -jnp.inf)],
        )
        excess = total - offset
        to_right = mu, bracket.high, right_slope, -minus_right_break
        to_left = bracket.low, mu, left_slope, left_break
        low, high, slope, next_break = select(excess > 0, to_right, to_left)
        newton = jnp.where(slope > 0, mu + excess / slope, next_break)
        following = jnp.where((low < newton) & (newton < high), newton, low / 2 + high / 2)
        solved = (jnp.abs(excess) <= 2 * eps * magnitude) | (newton == mu)
        done = solved | ~((low < following) & (following < high))
        return _Bracket(jnp.where(done, mu, following), low, high, done, bracket.steps + 1)

    inf = jnp.full((), jnp.inf, x.dtype)
    start = _Bracket(jnp.zeros_like(inf), -inf, inf, jnp.bool_(False), jnp.int32(0))
    return while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), step, start).multiplier
