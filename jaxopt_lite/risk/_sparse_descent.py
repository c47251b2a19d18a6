"""Coordinate descent on the columns of a sparse matrix, with Anderson extrapolation (Bertrand and Massias, 2021).

The loops go entry by entry, so they are only for a backend that `has_scalar_loops`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._data.arrays import entry, gather, or_one, sums, take, with_entry
from .._jax.backend import dot
from .._jax.control import in_turn, select
from .._jax.one_kernel import scalar_loop, together
from ._coordinates import minimiser
from ._design import SparseColumns

_CYCLE = 5  # sweeps between two extrapolations
_MAX_CYCLES = 60
_MOVE_ROUNDINGS = 2  # of a variable: a shorter move says nothing of its residual
_ROOM = 2  # variables for each row. A lasso seldom keeps more than one


class _Variable(NamedTuple):
    """Of the working set."""

    start: Array
    slope: Array  # at the start
    added: Array  # to the diagonal of the Hessian
    shift: Array
    column_sum: Array  # of the stored entries, weighted by the curvatures
    step: Array
    l1: Array
    lower: Array
    upper: Array


class _Position(NamedTuple):
    """The scores have changed by ``scores + level``."""

    x: Array
    scores: Array  # from the stored entries
    level: Array  # from the shifts
    total: Array  # of the whole change, weighted by the curvatures


class _Descent(NamedTuple):
    position: _Position
    violation: Array  # the largest residual that the last sweep met
    cycles: Array


@in_turn
def descend_on_columns(
    design: SparseColumns, curvatures: Array, added: Array, damping: Array, kinks: Any, point: Any, tol: Array
) -> tuple[Array, Array]:
    """The minimiser of the model on its working set, and whether it was found.

    The Hessian is ``Xᵀ·curvatures·X``, plus ``damping`` times its diagonal, plus ``added``.
    """
    working = kinks.working_set(point.x, point.gradient)
    places, count = _places(working, min(len(working), _ROOM * design.height))
    fits, all_curvatures, zero = count <= len(places), jnp.sum(curvatures), jnp.zeros_like(tol)
    count, spans = count * fits, gather(design.starts, places[:, None] + jnp.arange(2))
    start, slope, added, shift, kinks = take((point.x, point.gradient, added, design.shift, kinks), places)

    def add_sums(k: Array, table: Array) -> Array:
        *span, k = together(entry(spans, k), k)
        return with_entry(table, k, _column_products(design, span, jnp.zeros(2, tol.dtype), curvatures))

    column_sums, squares = scalar_loop(count, add_sums, jnp.zeros((len(places), 2), tol.dtype)).T
    diagonal = design.shifted_squares(shift, column_sums, squares, all_curvatures)
    added += damping * diagonal
    every = _Variable(start, slope, added, shift, column_sums, 1 / or_one(diagonal + added), *kinks)
    table = jnp.stack(every, axis=1)

    def visit(k: Array, old: _Descent) -> _Descent:
        (*span, k), (x, scores, level, total) = together(entry(spans, k), k), old.position
        *row, here = together(entry(table, k), entry(x, k))
        one = _Variable(*row)
        slope = one.slope + one.added * (here - one.start) + level * one.column_sum - one.shift * total
        (slope,) = _column_products(design, span, slope[None], curvatures, scores)
        there, _ = minimiser(here, slope, one.step, one.l1, one.lower, one.upper)
        x = lax.optimization_barrier(with_entry(x, k, there))
        (move,) = together(entry(x, k) - here)  # read back, so that the next loop waits for the write
        scores = _add_column(design, span, move, scores)
        total += move * (one.column_sum - one.shift * all_curvatures)
        new = _Position(x, scores, level - move * one.shift, total)
        residual = (abs(move) - _MOVE_ROUNDINGS * jnp.finfo(tol.dtype).eps * abs(here)) / one.step
        return old._replace(position=new, violation=jnp.maximum(old.violation, residual))

    def sweep(old: _Descent, _: None) -> tuple[_Descent, _Position]:
        new = scalar_loop(count * (old.violation > tol), visit, old._replace(violation=zero))
        return new, new.position

    def terms(position: _Position) -> tuple[Array, Array]:
        """Of the model's value, for each variable and for each row."""
        x, move = position.x, position.x - every.start
        by_variable = move * (every.slope + every.added * move / 2) + every.l1 * (abs(x) - abs(every.start))
        is_inside = (every.lower <= x) & (x <= every.upper)
        return jnp.where(is_inside, by_variable, jnp.inf), curvatures * (position.scores + position.level) ** 2 / 2

    def cycle(old: _Descent) -> _Descent:
        new, visited = lax.scan(sweep, old, length=_CYCLE)

        def the_lower() -> _Position:
            mixed = _extrapolated(old.position, visited)
            parts = (sums(list(pair), 0) for pair in zip(terms(mixed), terms(new.position), strict=True))
            mixed_value, last_value = map(sum, zip(*parts, strict=True))
            return select(mixed_value < last_value, mixed, new.position)

        return _Descent(lax.cond(new.violation > tol, the_lower, lambda: new.position), new.violation, old.cycles + 1)

    def going(old: _Descent) -> Array:
        return (old.violation > tol) & (old.cycles < _MAX_CYCLES)

    first = _Descent(_Position(every.start, jnp.zeros_like(curvatures), zero, zero), zero + jnp.inf, jnp.int32(0))
    last = lax.while_loop(going, cycle, first)
    used = jnp.where(jnp.arange(len(places)) < count, places, len(working))
    x = point.x.at[used].set(last.position.x, mode="drop")
    return x, fits & ~(last.violation > tol)


@in_turn
def times(design: SparseColumns, theta: Array) -> Array:
    """``design.times(theta)``, which skips the columns whose coefficients are zero."""

    def add(j: Array, scores: Array) -> Array:
        *span, j = together(entry(design.starts, j), entry(design.starts, j + 1), j)
        (factor,) = together(entry(theta, j))
        return _add_column(design, span, factor, scores)

    return scalar_loop(len(theta), add, jnp.full(design.height, -dot(design.shift, theta)))


def _extrapolated(first: _Position, visited: _Position) -> _Position:
    """The affine combination of the visited positions whose moves cancel best."""
    moves = visited.x - jnp.concatenate([first.x[None], visited.x[:-1]])
    gram = jnp.stack(sums([moves * move for move in moves], 1))
    ridge = jnp.finfo(gram.dtype).eps * jnp.trace(gram) * jnp.eye(_CYCLE, dtype=gram.dtype)
    weights = jnp.linalg.solve(gram + ridge, jnp.ones_like(gram[0]))
    weights /= jnp.sum(weights)
    # Measured from the last, a variable that has stayed on a kink stays exactly there.
    return jax.tree.map(lambda a: a[-1] + sum(weights[i] * (a[i] - a[-1]) for i in range(_CYCLE - 1)), visited)


def _places(mask: Array, room: int) -> tuple[Array, Array]:
    """The first places at which the mask is set, and the number of all of them."""

    def add(j: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        (places, count), (is_set,) = found, together(entry(mask, j))
        return with_entry(places, jnp.where(is_set, count, room), j), count + is_set

    # Whatever is not kept lands in one more entry.
    start = jnp.zeros(room + 1, jnp.int32), jnp.int32(0)
    places, count = scalar_loop(len(mask), add, start)
    return places[:-1], count


def _column_products(design: SparseColumns, span: list[Array], totals: Array, *vectors: Array) -> Array:
    """The first total plus a column's product with the vectors, and any second one plus that of its squares."""
    (_, rows, values), (first, end) = design.transposed, span

    def add_piece(i: Array, lanes: Array) -> Array:
        factors = math.prod(gather(vector, entry(rows, i)) for vector in vectors)
        return lanes + jnp.stack([entry(values, i) ** (k + 1) for k in range(len(totals))]) * factors

    lanes = jnp.pad(totals[:, None], [(0, 0), (0, values.shape[1] - 1)])
    return jnp.sum(lax.fori_loop(first, end, add_piece, lanes), axis=1)


def _add_column(design: SparseColumns, span: list[Array], factor: Array, scores: Array) -> Array:
    """The scores plus a multiple of the column's stored entries."""
    _, rows, values = design.transposed
    first, end = (rows.shape[1] * piece for piece in span)

    def add_entry(i: Array, scores: Array) -> Array:
        row = entry(rows.ravel(), i)
        return with_entry(scores, row, entry(scores, row) + factor * entry(values.ravel(), i))

    return lax.fori_loop(first, jnp.where(factor == 0, first, end), add_entry, scores)
