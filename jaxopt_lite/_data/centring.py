"""A robust centre for data. Subtracting it avoids the loss of precision from a large offset."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.backend import dot

_SAMPLED_ROWS = 32
_CANDIDATES = 256  # the sample is the first rows with some weight among this many random ones
_MAX_DEVIATIONS = 4


def centre(data: Any, weights: Any = None) -> Any:
    """Return the weighted mean of the rows, clipped to a few typical deviations from the median of a sample of them.

    A constant column is then centred to exactly zero, and outliers cannot drag the centre away from the other rows.
    NumPy data stays on the host, in its own precision.
    """
    xp = np if isinstance(data, np.ndarray) else jnp
    data = data if xp is np else lax.stop_gradient(data)
    if weights is None:
        mean = xp.mean(data, axis=0)
    else:
        weights = weights if xp is np else lax.stop_gradient(weights)
        mean = (np.matmul if xp is np else dot)(weights / xp.sum(weights), data)
    return clipped_to_sample(mean, data[sampled_rows(len(data), weights)])


def sampled_rows(count: int, weights: Any) -> Any:
    """Pick a few of the rows that have some weight, at random but always the same, with repeats if they are few."""
    rows = np.random.default_rng(0).choice(count, min(_CANDIDATES, count), replace=False)
    if weights is None:
        return rows[:_SAMPLED_ROWS]
    xp = np if isinstance(weights, np.ndarray) else jnp
    candidates = xp.append(rows, xp.argmax(weights))  # The heaviest row always has some weight.
    running_count = xp.cumsum(weights[candidates] > 0)
    ranks = np.arange(min(_SAMPLED_ROWS, len(rows))) % xp.maximum(running_count[-1], 1)
    return candidates[xp.sum(running_count <= ranks[:, None], axis=1).clip(max=len(rows))]


def clipped_to_sample(mean: Any, sample: Any) -> Any:
    """Clip each column's mean to a few typical deviations from the median of a sample of rows."""
    xp = np if isinstance(sample, np.ndarray) else jnp
    median = _nth_largest(xp, sample, len(sample) // 2)
    deviations = abs(sample - median)
    # Take the median of the non-zero deviations, since most are zero in an indicator. A lone one may be an outlier.
    typical = _nth_largest(xp, deviations, (xp.count_nonzero(deviations, axis=0) + 1) // 2)
    return xp.clip(mean, median - _MAX_DEVIATIONS * typical, median + _MAX_DEVIATIONS * typical)


def _nth_largest(xp: Any, sample: Any, n: Any) -> Any:
    """Return each column's n-th largest entry, from 0. Comparing all pairs compiles and runs quicker than a sort."""
    larger = xp.sum(sample[:, None] > sample, axis=0)
    return xp.min(xp.where(larger <= n, sample, xp.inf), axis=0)
