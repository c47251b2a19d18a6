"""Probabilities from the scores of one-against-one machines."""

import numpy as np
from scipy.special import expit

from ._pairs import pair_table, pairs

FOLDS = 5

_NEWTON_STEPS = 100
_DECREMENT = 1e-12  # of the loss: a Newton step that promises less is not worth taking
_RIDGE = 1e-12  # relative to the Hessian's trace, for a pair whose scores are all the same
_MIN_PROBABILITY = 1e-7  # of a class within a pair, as in LIBSVM


def folds(labels: np.ndarray, weights: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """A fold for each sample, with those of each class that have some weight spread evenly."""
    return np.argsort(np.lexsort((random.permutation(len(labels)), labels, weights > 0))) % FOLDS


def platt(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the A and B with which its first class has the probability ``1 / (1 + exp(A·score + B))``.

    This is Platt's (1999) fit to a table of held-out scores, by Newton's method on all the pairs at once. Scores
    that are NaN are left out.
    """
    weights = weights / weights[weights > 0].mean()  # the smoothing below takes them as counts
    totals = np.bincount(labels, weights)
    weights, scores = weights * ~np.isnan(scores), np.nan_to_num(scores)
    (pair, is_first), (first, second) = pair_table(labels, len(totals)), pairs(len(totals))
    # Laplace's rule smooths the targets. A class's one extra count is shared among its pairs, whose doubts add up.
    extra = 1 / (len(totals) - 1)
    own = ((totals + extra) / (totals + 2 * extra))[labels]
    targets = np.where(is_first, own, 1 - own)

    def by_pair(table: np.ndarray) -> np.ndarray:
        return np.bincount(pair.ravel(), (weights * table).ravel(), len(first))

    def loss(A: np.ndarray, B: np.ndarray) -> np.ndarray:
        z = A[pair] * scores + B[pair]
        return by_pair(np.logaddexp(0, z) - (1 - targets) * z)

    A, B = np.zeros(len(first)), np.log((totals[second] + 1) / (totals[first] + 1))
    least, length = loss(A, B), np.ones(len(first))
    for _ in range(_NEWTON_STEPS):
        p = expit(-(A[pair] * scores + B[pair]))
        by_A, by_B = by_pair((targets - p) * scores), by_pair(targets - p)
        AA, AB, BB = (by_pair(p * (1 - p) * scores**power) for power in (2, 1, 0))
        determinant = AA * BB - AB**2 + _RIDGE * (AA + BB) ** 2 + np.finfo(float).tiny
        move_A, move_B = (AB * by_B - BB * by_A) / determinant, (AB * by_A - AA * by_B) / determinant
        if np.all(-length * (move_A * by_A + move_B * by_B) <= _DECREMENT * least):
            break
        trial = loss(A + length * move_A, B + length * move_B)
        taken = length * (trial < least)
        A, B, least = A + taken * move_A, B + taken * move_B, np.minimum(trial, least)
        length = np.where(taken > 0, 1, length / 2)
    return A, B


def coupled(of_first: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """The class probabilities ``p`` that best fit those of the pairs, ``r``. A class that is not present gets 0.

    They minimise ``ΣΣ (rⱼᵢpᵢ − rᵢⱼpⱼ)² = 2pᵀQp`` with ``Σp = 1`` (Wu, Lin and Weng, 2004).
    """
    first, second = pairs(len(is_present))
    r = np.zeros((len(of_first), len(is_present), len(is_present)))
    r[:, first, second] = np.clip(of_first, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    r[:, second, first] = 1 - r[:, first, second]
    r = r[:, is_present][:, :, is_present]
    Q = np.sum(r**2, axis=1)[:, None] * np.eye(r.shape[1]) - r * r.transpose(0, 2, 1)
    # At the solution Qp is a multiple of the ones, and so is (Q + 11ᵀ)p, whose matrix is never singular.
    p = np.zeros((len(r), len(is_present)))
    p[:, is_present] = np.maximum(np.linalg.solve(Q + 1, np.ones(r.shape[1])), np.finfo(float).eps)
    return p / p.sum(axis=1, keepdims=True)
