import numpy as np
import pytest
from scipy import special, stats
from sklearn.datasets import make_blobs

import jaxopt_lite as jl
from tests.common import each

Z = np.array([-800, -2, -0.3, 0, 0.4, 3, 80])
LABELS = np.array([1, 0, 1, 0, 0, 1, 1])
MARGINS = Z * (2 * LABELS - 1)

FORMULAS = {
    "squared": (jl.losses.Squared(), (Z - LABELS) ** 2 / 2),
    "huber": (jl.losses.Huber(1.5), special.huber(1.5, Z - LABELS)),
    "poisson": (jl.losses.Poisson(), np.where(Z < -700, -Z, -stats.poisson.logpmf(LABELS, np.exp(Z)))),
    "logistic": (jl.losses.Logistic(), -special.log_expit(MARGINS)),
    "hinge": (jl.losses.Hinge(), np.maximum(1 - MARGINS, 0)),
    "squared_hinge": (jl.losses.SquaredHinge(), np.maximum(1 - MARGINS, 0) ** 2),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@each(FORMULAS)
def test_a_loss_is_its_formula(case, dtype):
    values = case[0](dtype(Z), LABELS)

    assert values.dtype == dtype
    np.testing.assert_allclose(values, case[1], rtol=100 * np.finfo(dtype).eps)


def test_multinomial_is_the_negative_log_softmax_and_nan_for_a_label_out_of_range():
    scores = np.column_stack([Z, -Z, 0 * Z])

    expected = -special.log_softmax(scores, axis=1)[np.arange(len(Z)), LABELS]
    np.testing.assert_allclose(jl.losses.Multinomial()(scores, LABELS), expected, atol=1e-14)
    assert np.isnan(jl.losses.Multinomial()(scores[:3], [-1, 3, 0.5])).all()


def test_a_path_converges_when_one_class_has_nearly_all_the_weight():
    X, y = make_blobs(25, centers=3, random_state=0, cluster_std=20)
    problem = {"loss": jl.losses.Multinomial(), "penalty": jl.terms.SquaredL2(), "sample_weight": 1e9 ** (y == 0)}

    assert jl.risk.path(X, y, scales=np.geomspace(1, 1e-10, 25), **problem).result.converged.all()
