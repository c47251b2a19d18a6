"""The one centre that the models subtract."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxopt_lite._data.centring import centre


@given(seed=st.integers(0, 10**6), rows=st.sampled_from([10, 500]))
def test_it_is_the_mean_unless_outliers_drag_that_away(seed, rows):
    rng = np.random.default_rng(seed)
    clean, weights = 1e4 + rng.normal(size=rows), rng.uniform(size=rows)
    polluted = np.where(rng.permutation(rows) < rows / 10, 1e12, clean)
    data = np.column_stack([clean, rng.permutation(rows) < 0.4 * rows, np.full(rows, 0.1), polluted])

    for found in centre(data, weights), jax.jit(centre)(data, weights):
        np.testing.assert_allclose(found[:2], np.average(data[:, :2], 0, weights), rtol=1e-12)
        assert found[2] == 0.1
        assert abs(found[3] - 1e4) < 20


def test_rows_without_weight_do_not_count():
    assert centre(np.append(np.full(999, 1e30), 7.0), np.arange(1000) // 999) == 7
