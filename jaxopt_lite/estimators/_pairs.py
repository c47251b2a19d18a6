"""One against one: a machine for each pair of classes, in LIBSVM's order and layout.

A *table* has a column for each sample, and in it an entry for each of the other classes, in their order.
"""

import functools
import operator
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse

from .._core.result import Result, Status
from .._data.padding import power_of_two
from ..svm._batch import MAX_SMALL_VARIABLES, batch_size
from ..svm._machines import Machine
from ._machine import Training
from ._padding import padded_size

_MIN_PAIRS_TO_STACK = 100  # with fewer pairs, a batch would not repay its compilation
_MIN_STACKED_ROWS = 16
_THREADS = 2  # a small fit is mostly short operations, which XLA does not spread over the cores


class PairFits(NamedTuple):
    """The fits of all the pairs. Each decision function is positive for the first class of its pair."""

    dual_coef: np.ndarray  # a table
    scores: np.ndarray  # a table, with NaN for a pair that found no model
    intercepts: np.ndarray
    steps: np.ndarray
    results: list[Result]  # the worst of each batch


class _Batch(NamedTuple):
    """Pairs of one padded size, which are fitted together."""

    pairs: np.ndarray
    rows: np.ndarray  # the indices of each pair's samples
    is_real: np.ndarray  # false for the repeats that pad them


@functools.lru_cache(maxsize=1)
def pairs(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the second class of each pair."""
    first, second = np.triu_indices(classes, 1)
    return first, second


def pair_table(labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two tables: the pair that each entry belongs to, and whether its sample is of that pair's first class."""
    other = np.arange(classes - 1)[:, None]
    is_first = _is_first(labels, classes)
    first = np.where(is_first, labels, other)
    second = np.where(is_first, other + 1, labels)
    pair = first * (2 * classes - first - 3) // 2 + second - 1  # the position of (first, second) in `pairs`
    return pair, is_first


def _is_first(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.arange(classes - 1)[:, None] >= labels


def fit_pairs(training: Training, machine: Machine, labels: np.ndarray, weights: np.ndarray) -> PairFits:
    """Fit every pair of classes. A class with no weight loses to any other, by a constant score."""
    is_present = np.bincount(labels, weights) > 0
    first, second = pairs(len(is_present))
    intercepts = is_present[first] - 1.0 * is_present[second]
    steps = np.zeros(len(first), int)
    dual_coef = np.zeros((len(is_present) - 1, len(labels)))
    scores = np.where(_is_first(labels, len(is_present)) == is_present[labels], 1.0, -1.0)
    device = jax.config.jax_default_device  # a new thread does not inherit this

    def fit(batch: _Batch) -> Result:
        chosen, rows, is_real = batch
        is_first = labels[rows] == first[chosen, None]
        with jax.default_device(device):
            fits = training.fit(machine, rows, is_first, weights[rows] * is_real, is_real.sum(axis=1).max())
        table_rows = np.where(is_first, second[chosen, None] - 1, first[chosen, None])
        entries = table_rows[is_real], rows[is_real]
        has_no_model = np.isin(fits.result.status, [Status.UNBOUNDED, Status.NONFINITE])[:, None]
        dual_coef[entries] = fits.dual_coef[is_real]
        scores[entries] = np.where(has_no_model, np.nan, fits.scores)[is_real]
        intercepts[chosen] = fits.intercept
        steps[chosen] = fits.result.steps
        worst = fits.result.status.argmax()
        return jax.tree.map(operator.itemgetter(worst), fits.result)

    needed = np.flatnonzero(is_present[first] & is_present[second])
    may_stack = len(needed) >= _MIN_PAIRS_TO_STACK and not scipy.sparse.issparse(training.X)
    results: list[Result] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for size, batches in _batches(labels, needed, may_stack, training.padded_sizes):
            uses_threads = size <= MAX_SMALL_VARIABLES and len(batches) > 1
            results += pool.map(fit, batches) if uses_threads else map(fit, batches)
    return PairFits(dual_coef, scores, intercepts, steps, results)


def _batches(
    labels: np.ndarray, needed: np.ndarray, may_stack: bool, padded_sizes: tuple[int, ...]
) -> Iterator[tuple[int, list[_Batch]]]:
    """Yield each padded size, with the batches of the needed pairs that have that size."""
    counts = np.bincount(labels)
    by_class = np.argsort(labels, kind="stable")
    starts = np.cumsum(counts) - counts
    first, second = pairs(len(counts))

    def batch(chosen: np.ndarray, size: int) -> _Batch:
        one = first[chosen, None]
        other = second[chosen, None]
        length = counts[one] + counts[other]
        positions = np.arange(size) % length
        positions += np.where(positions < counts[one], starts[one], starts[other] - counts[one])
        return _Batch(chosen, by_class[positions].astype(np.int32), np.arange(size) < length)

    lengths, length_index = np.unique(counts[first[needed]] + counts[second[needed]], return_inverse=True)
    sizes = np.array([_padded_pair_size(int(length), may_stack, padded_sizes) for length in lengths], int)[length_index]
    for size in np.unique(sizes).tolist():
        members = needed[sizes == size]
        per_batch = batch_size(size) if may_stack else 1
        batch_count = -(-len(members) // per_batch)
        groups = np.resize(members, (batch_count, per_batch))  # the last batch is filled with repeats from the first
        yield size, [batch(chosen, size) for chosen in groups]


def _padded_pair_size(rows: int, may_stack: bool, padded_sizes: tuple[int, ...]) -> int:
    stacked_size = max(power_of_two(rows), _MIN_STACKED_ROWS)
    return stacked_size if may_stack and batch_size(stacked_size) > 1 else padded_size(rows, padded_sizes)


def pair_sums(matrix: np.ndarray, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return ``matrix @ coefficients``, with a column for each pair.

    The coefficients are a table. Its samples are sorted by class, and ``counts`` says how many each class has.
    """
    first, second = pairs(len(counts))
    ends = np.cumsum(counts)
    by_class = np.stack([table[:, a:b] @ matrix[:, a:b].T for a, b in zip(ends - counts, ends, strict=True)])
    flat = by_class.reshape(-1, by_class.shape[-1])
    others = len(counts) - 1
    first_vs_second = first * others + second - 1
    second_vs_first = second * others + first
    return (flat.take(first_vs_second, axis=0) + flat.take(second_vs_first, axis=0)).T


class Votes:
    """The map from the scores of the pairs to a score for each class."""

    def __init__(self, classes: int) -> None:
        first, second = pairs(classes)
        positions = np.concatenate([first, second]), np.tile(np.arange(len(first)), 2)
        self.signs = scipy.sparse.csc_array((np.repeat([1.0, -1.0], len(first)), positions))

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """Count the pairs that each class wins, and add its total score, squeezed into (−⅓, ⅓), to break ties."""
        total = (self.signs @ scores.T).T
        # Class k is second in k pairs. Count those as won, and let the signs take off the ones that it lost.
        wins = (self.signs @ (scores.T >= 0)).T + np.arange(self.signs.shape[0])
        return wins + total / (3 * (np.abs(total) + 1))
