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
from ..svm._batch import SMALL, batch_size
from ..svm._machines import Machine
from ._machine import Training
from ._padding import padded_size

_MANY_PAIRS = 100  # with fewer, a batch would not repay its compilation
_SMALLEST_BATCHED = 16  # rows
_THREADS = 2  # a small fit is mostly short operations, which XLA does not spread over the cores


class PairFits(NamedTuple):
    """A function is positive for the first class of its pair."""

    dual_coef: np.ndarray  # a table
    scores: np.ndarray  # a table, with NaN for a pair that found no model
    intercepts: np.ndarray
    steps: np.ndarray
    results: list[Result]  # the worst of each batch


class _Batch(NamedTuple):
    pairs: np.ndarray  # of one padded size
    rows: np.ndarray  # of each
    is_real: np.ndarray  # false for the repeats that pad them


@functools.lru_cache(maxsize=1)
def pairs(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the second class of each."""
    first, second = np.triu_indices(classes, 1)
    return first, second


def pair_table(labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Two tables: the pair that each entry belongs to, and whether its sample is of that pair's first class."""
    other, is_first = np.arange(classes - 1)[:, None], _is_first(labels, classes)
    first, second = np.where(is_first, labels, other), np.where(is_first, other + 1, labels)
    return first * (2 * classes - first - 3) // 2 + second - 1, is_first


def _is_first(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.arange(classes - 1)[:, None] >= labels


def fit_pairs(training: Training, machine: Machine, labels: np.ndarray, weights: np.ndarray) -> PairFits:
    """A class with no weight loses to any other, by a constant."""
    is_present = np.bincount(labels, weights) > 0
    first, second = pairs(len(is_present))
    intercepts, steps = is_present[first] - 1.0 * is_present[second], np.zeros(len(first), int)
    dual_coef = np.zeros((len(is_present) - 1, len(labels)))
    scores = np.where(_is_first(labels, len(is_present)) == is_present[labels], 1.0, -1.0)
    device = jax.config.jax_default_device  # which a new thread does not inherit

    def fit(batch: _Batch) -> Result:
        chosen, rows, is_real = batch
        is_first = labels[rows] == first[chosen, None]
        with jax.default_device(device):
            fits = training.fit(machine, rows, is_first, weights[rows] * is_real, is_real.sum(axis=1).max())
        entries = np.where(is_first, second[chosen, None] - 1, first[chosen, None])[is_real], rows[is_real]
        has_no_model = np.isin(fits.result.status, [Status.UNBOUNDED, Status.NONFINITE])[:, None]
        dual_coef[entries] = fits.dual_coef[is_real]
        scores[entries] = np.where(has_no_model, np.nan, fits.scores)[is_real]
        intercepts[chosen], steps[chosen] = fits.intercept, fits.result.steps
        return jax.tree.map(operator.itemgetter(fits.result.status.argmax()), fits.result)

    needed = np.flatnonzero(is_present[first] & is_present[second])
    may_stack = len(needed) >= _MANY_PAIRS and not scipy.sparse.issparse(training.X)
    results: list[Result] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for size, batches in _batches(labels, needed, may_stack, training.ladder):
            results += (pool.map if size <= SMALL and len(batches) > 1 else map)(fit, batches)
    return PairFits(dual_coef, scores, intercepts, steps, results)


def _batches(
    labels: np.ndarray, needed: np.ndarray, may_stack: bool, ladder: tuple[int, ...]
) -> Iterator[tuple[int, list[_Batch]]]:
    """Those of each size."""
    counts, by_class = np.bincount(labels), np.argsort(labels, kind="stable")
    starts, (first, second) = np.cumsum(counts) - counts, pairs(len(counts))

    def batch(chosen: np.ndarray, size: int) -> _Batch:
        one, other = first[chosen, None], second[chosen, None]
        length = counts[one] + counts[other]
        places = np.arange(size) % length
        places += np.where(places < counts[one], starts[one], starts[other] - counts[one])
        return _Batch(chosen, by_class[places].astype(np.int32), np.arange(size) < length)

    lengths, of_pair = np.unique(counts[first[needed]] + counts[second[needed]], return_inverse=True)
    sizes = np.array([_size(int(length), may_stack, ladder) for length in lengths], int)[of_pair]
    for size in np.unique(sizes).tolist():
        members, together = needed[sizes == size], batch_size(size) if may_stack else 1
        groups = np.resize(members, (-(-len(members) // together), together))  # the last repeats some of the first
        yield size, [batch(chosen, size) for chosen in groups]


def _size(rows: int, may_stack: bool, ladder: tuple[int, ...]) -> int:
    tight = max(power_of_two(rows), _SMALLEST_BATCHED)
    return tight if may_stack and batch_size(tight) > 1 else padded_size(rows, ladder)


def pair_sums(matrix: np.ndarray, table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """``matrix @ coefficients`` with a column for each pair, for samples in class order, ``counts`` of each."""
    ends, (first, second) = np.cumsum(counts), pairs(len(counts))
    by_class = np.stack([table[:, a:b] @ matrix[:, a:b].T for a, b in zip(ends - counts, ends, strict=True)])
    flat, others = by_class.reshape(-1, by_class.shape[-1]), len(counts) - 1
    return (flat.take(first * others + second - 1, axis=0) + flat.take(second * others + first, axis=0)).T


class Votes:
    """From the scores of the pairs to a score for each class."""

    def __init__(self, classes: int) -> None:
        first, second = pairs(classes)
        places = np.concatenate([first, second]), np.tile(np.arange(len(first)), 2)
        self.signs = scipy.sparse.csc_array((np.repeat([1.0, -1.0], len(first)), places))

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """The pairs that each class wins, plus its total score squeezed into (−⅓, ⅓) to break ties."""
        total, wins = (self.signs @ scores.T).T, (self.signs @ (scores.T >= 0)).T + np.arange(self.signs.shape[0])
        return wins + total / (3 * (np.abs(total) + 1))
