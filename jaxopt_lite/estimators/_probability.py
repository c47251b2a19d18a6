"""Probabilities from the scores of one-against-one machines."""

import numpy as np
from scipy.special import expit

from ._pairs import pair_table, pairs

FOLDS = 5

_MAX_NEWTON_STEPS = 100
_MIN_DECREMENT = 1e-12  # stop when a Newton step promises less than this fraction of the loss
_RIDGE = 1e-12  # relative to the Hessian's trace, for a pair whose scores are all the same
_MIN_PROBABILITY = 1e-7  # the floor on a class's probability within a pair, as in LIBSVM


def folds(labels: np.ndarray, weights: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Assign each sample to a random fold, stratified by class among the samples that have some weight."""
    order = np.lexsort((random.permutation(len(labels)), labels, weights > 0))
    return np.argsort(order) % FOLDS


def platt(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's A and B, with which its first class has the probability ``1 / (1 + exp(A·score + B))``.

    This is Platt's (1999) fit to a table of held-out scores, by Newton's method on all the pairs at once. Scores
    that are NaN are left out.
    """
    weights = weights / weights[weights > 0].mean()  # the smoothing below takes them as counts
    totals = np.bincount(labels, weights)
    weights = weights * ~np.isnan(scores)
    scores = np.nan_to_num(scores)
    pair, is_first = pair_table(labels, len(totals))
    first, second = pairs(len(totals))
    # Laplace's rule smooths the targets. A class's one pseudo-count is divided among its pairs, since coupling adds up
    # the probabilities that they give to the other classes.
    pseudo_count = 1 / (len(totals) - 1)
    own_target = ((totals + pseudo_count) / (totals + 2 * pseudo_count))[labels]
    targets = np.where(is_first, own_target, 1 - own_target)

    def by_pair(table: np.ndarray) -> np.ndarray:
        return np.bincount(pair.ravel(), (weights * table).ravel(), len(first))

    def loss(A: np.ndarray, B: np.ndarray) -> np.ndarray:
        z = A[pair] * scores + B[pair]
        return by_pair(np.logaddexp(0, z) - (1 - targets) * z)

    A = np.zeros(len(first))
    B = np.log((totals[second] + 1) / (totals[first] + 1))
    value = loss(A, B)
    length = np.ones(len(first))
    for _ in range(_MAX_NEWTON_STEPS):
        p = expit(-(A[pair] * scores + B[pair]))
        g_A = by_pair((targets - p) * scores)
        g_B = by_pair(targets - p)
        H_AA, H_AB, H_BB = (by_pair(p * (1 - p) * scores**power) for power in (2, 1, 0))
        determinant = H_AA * H_BB - H_AB**2 + _RIDGE * (H_AA + H_BB) ** 2 + np.finfo(float).tiny
        step_A = (H_AB * g_B - H_BB * g_A) / determinant
        step_B = (H_AB * g_A - H_AA * g_B) / determinant
        decrement = -length * (step_A * g_A + step_B * g_B)
        if np.all(decrement <= _MIN_DECREMENT * value):
            break
        # Backtrack: a pair whose loss does not decrease stays where it is, and halves its next step.
        trial = loss(A + length * step_A, B + length * step_B)
        taken = length * (trial < value)
        A = A + taken * step_A
        B = B + taken * step_B
        value = np.minimum(trial, value)
        length = np.where(taken > 0, 1, length / 2)
    return A, B


def coupled(pairwise: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Return the class probabilities ``p`` that best fit the pairwise ones, ``r``. An absent class gets 0.

    They minimise ``ΣΣ (rⱼᵢpᵢ − rᵢⱼpⱼ)² = 2pᵀQp`` with ``Σp = 1`` (Wu, Lin and Weng, 2004). ``pairwise`` holds the
    probability of each pair's first class.
    """
    first, second = pairs(len(is_present))
    r = np.zeros((len(pairwise), len(is_present), len(is_present)))
    r[:, first, second] = np.clip(pairwise, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    r[:, second, first] = 1 - r[:, first, second]
    r = r[:, is_present][:, :, is_present]
    Q = np.sum(r**2, axis=1)[:, None] * np.eye(r.shape[1]) - r * r.transpose(0, 2, 1)
    # At the solution Qp is a multiple of the ones, and so is (Q + 11ᵀ)p, whose matrix is never singular.
    p = np.zeros((len(r), len(is_present)))
    p[:, is_present] = np.maximum(np.linalg.solve(Q + 1, np.ones(r.shape[1])), np.finfo(float).eps)
    return p / p.sum(axis=1, keepdims=True)
