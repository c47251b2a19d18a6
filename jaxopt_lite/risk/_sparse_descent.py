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
from .._linalg.mixing import mixing_coefficients
from ._bounded_l1 import BoundedL1
from ._coordinates import coordinate_step
from ._design import SparseColumns
from ._working_set import working_mask

_CYCLE = 5  # sweeps between two extrapolations
_MAX_CYCLES = 60
_MOVE_ROUNDINGS = 2  # a move below this·eps·|x| is rounding error, and does not count as a violation
_CAPACITY_PER_ROW = 2  # variables in the working set. A lasso seldom keeps more than one for each row


class _Variable(NamedTuple):
    """The constants of one variable of the working set, or of all of them."""

    start: Array
    slope: Array  # at the start
    ridge: Array  # added to the diagonal of the Hessian
    shift: Array
    column_sum: Array  # of the stored entries, weighted by the curvatures
    step: Array
    l1: Array
    lower: Array
    upper: Array


class _Position(NamedTuple):
    """An iterate. Since the start, its scores have changed by ``scores + offset``."""

    x: Array
    scores: Array  # from the stored entries
    offset: Array  # from the shifts
    total: Array  # of the whole change, weighted by the curvatures


class _State(NamedTuple):
    position: _Position
    violation: Array  # the largest residual that the last sweep met
    cycles: Array


@in_turn
def descend_on_columns(
    design: SparseColumns, curvatures: Array, ridge: Array, damping: Array, nonsmooth: BoundedL1, point: Any, tol: Array
) -> tuple[Array, Array]:
    """Minimise the model on its working set. Return the point, and whether it meets ``tol``.

    The Hessian is ``H + damping·diag(H) + diag(ridge)``, where ``H = Xᵀ·diag(curvatures)·X``.
    """
    working = working_mask(nonsmooth, point.x, point.gradient)
    indices, count = _nonzero(working, min(len(working), _CAPACITY_PER_ROW * design.height))
    fits = count <= len(indices)
    curvature_sum = jnp.sum(curvatures)
    zero = jnp.zeros_like(tol)
    count = count * fits  # a set that does not fit is left to the caller
    spans = gather(design.starts, indices[:, None] + jnp.arange(2))
    start, slope, ridge, shift, nonsmooth = take((point.x, point.gradient, ridge, design.shift, nonsmooth), indices)

    def add_sums(k: Array, table: Array) -> Array:
        *span, k = together(entry(spans, k), k)
        return with_entry(table, k, _column_products(design, span, jnp.zeros(2, tol.dtype), curvatures))

    column_sums, squares = scalar_loop(count, add_sums, jnp.zeros((len(indices), 2), tol.dtype)).T
    diagonal = design.shifted_squares(shift, column_sums, squares, curvature_sum)
    ridge += damping * diagonal
    every = _Variable(start, slope, ridge, shift, column_sums, 1 / or_one(diagonal + ridge), *nonsmooth)
    table = jnp.stack(every, axis=1)

    def update(k: Array, old: _State) -> _State:
        x, scores, offset, total = old.position
        *span, k = together(entry(spans, k), k)
        *row, x_k = together(entry(table, k), entry(x, k))
        one = _Variable(*row)
        slope = one.slope + one.ridge * (x_k - one.start) + offset * one.column_sum - one.shift * total
        (slope,) = _column_products(design, span, slope[None], curvatures, scores)
        new_x_k, _ = coordinate_step(x_k, slope, one.step, one.l1, one.lower, one.upper)
        x = lax.optimization_barrier(with_entry(x, k, new_x_k))
        (move,) = together(entry(x, k) - x_k)  # read back, so that the next loop waits for the write
        scores = _add_column(design, span, move, scores)
        total += move * (one.column_sum - one.shift * curvature_sum)
        new = _Position(x, scores, offset - move * one.shift, total)
        residual = (abs(move) - _MOVE_ROUNDINGS * jnp.finfo(tol.dtype).eps * abs(x_k)) / one.step
        return old._replace(position=new, violation=jnp.maximum(old.violation, residual))

    def sweep(old: _State, _: None) -> tuple[_State, _Position]:
        new = scalar_loop(count * (old.violation > tol), update, old._replace(violation=zero))
        return new, new.position

    def summands(position: _Position) -> tuple[Array, Array]:
        """The summands of the model's value: one for each variable, and one for each row."""
        x = position.x
        move = x - every.start
        by_variable = move * (every.slope + every.ridge * move / 2) + every.l1 * (abs(x) - abs(every.start))
        is_feasible = (every.lower <= x) & (x <= every.upper)
        by_variable = jnp.where(is_feasible, by_variable, jnp.inf)
        return by_variable, curvatures * (position.scores + position.offset) ** 2 / 2

    def cycle(old: _State) -> _State:
        new, iterates = lax.scan(sweep, old, length=_CYCLE)

        def extrapolated_if_lower() -> _Position:
            extrapolated = _anderson(old.position, iterates)
            pairs = zip(summands(extrapolated), summands(new.position), strict=True)
            over_variables, over_rows = (sums(list(pair), 0) for pair in pairs)
            extrapolated_value, last_value = map(sum, zip(over_variables, over_rows, strict=True))
            return select(extrapolated_value < last_value, extrapolated, new.position)

        position = lax.cond(new.violation > tol, extrapolated_if_lower, lambda: new.position)
        return _State(position, new.violation, old.cycles + 1)

    def going(old: _State) -> Array:
        return (old.violation > tol) & (old.cycles < _MAX_CYCLES)

    first = _State(_Position(every.start, jnp.zeros_like(curvatures), zero, zero), zero + jnp.inf, jnp.int32(0))
    last = lax.while_loop(going, cycle, first)
    used = jnp.where(jnp.arange(len(indices)) < count, indices, len(working))
    x = point.x.at[used].set(last.position.x, mode="drop")
    return x, fits & ~(last.violation > tol)


@in_turn
def times(design: SparseColumns, theta: Array) -> Array:
    """``design.times(theta)``, skipping the columns whose coefficients are zero."""

    def add(j: Array, scores: Array) -> Array:
        *span, j = together(entry(design.starts, j), entry(design.starts, j + 1), j)
        (factor,) = together(entry(theta, j))
        return _add_column(design, span, factor, scores)

    return scalar_loop(len(theta), add, jnp.full(design.height, -dot(design.shift, theta)))


def _anderson(first: _Position, iterates: _Position) -> _Position:
    """Mix the iterates with the weights that make the same mixture of their sweeps' moves shortest."""
    moves = iterates.x - jnp.concatenate([first.x[None], iterates.x[:-1]])
    changes = moves[-1] - moves[:-1]
    *gram, products = sums([changes * row for row in (*changes, moves[-1])], 1)
    gamma = mixing_coefficients(jnp.stack(gram), products, float(jnp.finfo(moves.dtype).eps))
    # Taking differences from the last iterate keeps a variable that has stayed at a kink exactly there.
    return jax.tree.map(lambda a: a[-1] - sum(gamma[i] * (a[-1] - a[i]) for i in range(_CYCLE - 1)), iterates)


def _nonzero(mask: Array, capacity: int) -> tuple[Array, Array]:
    """Return the first ``capacity`` indices at which the mask is set, and the count of all of them."""

    def add(j: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        indices, count = found
        (is_set,) = together(entry(mask, j))
        return with_entry(indices, jnp.where(is_set, count, capacity), j), count + is_set

    # An index that is not kept is written to a spare last entry.
    start = jnp.zeros(capacity + 1, jnp.int32), jnp.int32(0)
    indices, count = scalar_loop(len(mask), add, start)
    return indices[:-1], count


def _column_products(design: SparseColumns, span: list[Array], totals: Array, *vectors: Array) -> Array:
    """Return ``totals[k] + Σ column^(k + 1)·Π vectors`` for each ``k``, over the column's stored entries."""
    _, rows, values = design.transposed
    first, end = span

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
