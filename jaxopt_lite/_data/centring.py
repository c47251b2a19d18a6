"""A centre for data. Subtracting it keeps the digits that a large offset would take."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.backend import dot

_SAMPLE = 32  # rows
_CANDIDATES = 256  # rows among which those with some weight are sought
_MAX_DEVIATIONS = 4


def centre(data: Any, weights: Any = None) -> Any:
    """The weighted mean of the rows, kept within a few typical deviations of the median of a sample of them.

    A constant column is then centred to exactly zero, and outliers cannot drag the centre away from the other rows.
    NumPy data stays on the host, in its own precision.
    """
    xp, data = (np, data) if isinstance(data, np.ndarray) else (jnp, lax.stop_gradient(data))
    rows = np.random.default_rng(0).choice(len(data), min(_CANDIDATES, len(data)), replace=False)
    if weights is None:
        mean, sample = xp.mean(data, axis=0), data[rows[:_SAMPLE]]
    else:
        weights = weights if xp is np else lax.stop_gradient(weights)
        mean = (np.matmul if xp is np else dot)(weights / xp.sum(weights), data)
        candidates = xp.append(rows, xp.argmax(weights))
        running_count = xp.cumsum(weights[candidates] > 0)
        ranks = np.arange(min(_SAMPLE, len(rows))) % xp.maximum(running_count[-1], 1)
        sample = data[candidates[xp.sum(running_count <= ranks[:, None], axis=1).clip(max=len(rows))]]

    median = _nth_largest(xp, sample, len(sample) // 2)
    deviations = abs(sample - median)
    # The median of those that are not zero, as most are in a column of indicators. One alone may be an outlier.
    typical = _nth_largest(xp, deviations, (xp.count_nonzero(deviations, axis=0) + 1) // 2)
    return xp.clip(mean, median - _MAX_DEVIATIONS * typical, median + _MAX_DEVIATIONS * typical)


def _nth_largest(xp: Any, sample: Any, n: Any) -> Any:
    """Of each column, counting from 0. Comparing all pairs compiles and runs quicker than a sort."""
    larger = xp.sum(sample[:, None] > sample, axis=0)
    return xp.min(xp.where(larger <= n, sample, xp.inf), axis=0)
