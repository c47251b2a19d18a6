"""A centre for data. Subtracting it keeps the digits that a large offset would take."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

_SAMPLE = 16  # rows in each of the two samples
_CANDIDATES = 256  # rows among which those with some weight are sought


def centre(data: Any, weights: Any = None) -> Any:
    """The weighted mean of the rows, clipped to the range of each of two samples of them.

    A constant column is then centred to exactly zero, and an outlier, which is in one sample at most, cannot drag the
    centre away from the other rows. NumPy data stays on the host, in its own precision.
    """
    xp = np if isinstance(data, np.ndarray) else jnp
    rows = np.random.default_rng(0).choice(len(data), min(_CANDIDATES, len(data)), replace=False)
    if weights is None:
        mean, chosen = xp.mean(data, axis=0), np.resize(rows, 2 * _SAMPLE)
    else:
        mean = xp.sum((data.T * (weights / xp.sum(weights))).T, axis=0)
        candidates = xp.append(rows, xp.argmax(weights))
        running_count = xp.cumsum(weights[candidates] > 0)
        ranks = np.arange(2 * _SAMPLE) % xp.maximum(running_count[-1], 1)
        chosen = candidates[xp.sum(running_count <= ranks[:, None], axis=1).clip(max=len(rows))]
    samples = data[chosen.reshape(2, _SAMPLE)]
    clipped = xp.clip(mean, samples.min(axis=1).max(axis=0), samples.max(axis=1).min(axis=0))
    return clipped if xp is np else lax.stop_gradient(clipped)
