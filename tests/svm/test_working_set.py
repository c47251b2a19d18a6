"""The default solver on more rows than one block holds, confirmed in float64 outside it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.datasets import load_svmlight_file
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import scale
from sklearn.svm import SVC, SVR

import jaxopt_lite as jl
from benchmarks import svm
from jaxopt_lite.kernels import RBF, Linear
from tests.common import DATA, libsvm, needs_data


def rings(seed=0, rows=1100, noise=0.5):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    return X, np.where((X**2).sum(axis=1) + noise * rng.normal(size=rows) > 2.4, 1, -1)


def violation(model, scores, y, C):
    """Return the KKT violation of the maximal violating pair, from decision values that were computed elsewhere."""
    beta = np.float64(model.dual_coef)
    residual = y - scores
    return residual[beta < np.maximum(y * C, 0)].max() - residual[beta > np.minimum(y * C, 0)].min()


@pytest.mark.slow(keep=["spambase-float32"])
@needs_data
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, np.float32) for name in svm.CASES), ("spambase", np.float64), ("magic04", np.float64)],
)
def test_libsvms_optima(name, dtype):
    case = svm.CASES[name]
    X, y = case.load(DATA)
    with jax.enable_x64(dtype is np.float64):
        model = jl.svm.fit(X, y, C=case.C, kernel=RBF(case.gamma))
        if case.file == "a9a":
            tests, labels = libsvm("a9a.t", 123)
            assert abs(np.sum(np.asarray(model.predict(tests)) == labels) - 13_853) <= 16

    found = svm.audit(case, X, y, np.float64(model.dual_coef))
    floor = min(4 * np.finfo(dtype).eps * (np.linalg.norm(model.alpha) + 1), 0.05)
    assert found.error <= 1e-4 and float(model.dual_value) == pytest.approx(case.optimum, rel=1e-4)
    assert found.violation <= max(1e-3, floor) + floor
    assert found.infeasibility <= np.finfo(dtype).eps


@pytest.mark.slow(keep=["float32"])
@needs_data
@pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
def test_regression_on_abalone(x64):
    X, y = libsvm("abalone", 8)
    with jax.enable_x64(x64):
        model = jl.svm.fit_regression(scale(X), y, C=10, kernel=RBF(0.125), epsilon=0.5)

        assert float(np.mean((model.predict(scale(X)) - y) ** 2)) == pytest.approx(4.2103, abs=2e-4)
        assert float(model.intercept) == pytest.approx(10.7791, abs=2e-3)


@needs_data
def test_sparse_text_is_not_made_dense():
    X, y = load_svmlight_file(str(DATA / "reuters.bz2"), n_features=9947, zero_based=False)
    X.indices, X.indptr = np.int32(X.indices), np.int32(X.indptr)
    reference = SVC(kernel="linear", tol=1e-6).fit(X, y)
    wide = scipy.sparse.hstack([X, scipy.sparse.csr_array((2000, 10**6))])  # 16 GB if it were dense

    model = jl.svm.fit(wide, y, tol=1e-6)

    np.testing.assert_allclose(model.decision_function(wide), reference.decision_function(X), atol=1e-4)


@settings(max_examples=12)
@given(seed=st.integers(0, 10**6), C=st.sampled_from([1e-3, 1.0, 1e5]), gamma=st.sampled_from([0.01, 0.3, 30.0]))
def test_the_kkt_conditions_hold_however_ill_conditioned(seed, C, gamma):
    X, y = rings(seed)
    model = jl.svm.fit(X, y, C=C, kernel=RBF(gamma), tol=1e-6)

    assert violation(model, rbf_kernel(X, gamma=gamma) @ np.asarray(model.dual_coef), y, C) <= 1.01e-6
    assert model.alpha.min() >= 0 and model.alpha.max() <= C and abs(model.dual_coef.sum()) < 1e-12 * C


def test_projected_gradient_agrees_and_so_does_a_grid_under_vmap():
    X, y = rings()
    Cs = np.array([0.1, 1, 1e4])
    gammas = np.array([1.0, 0.3, 0.05])

    models = jax.vmap(lambda C, gamma: jl.svm.fit(X, y, C=C, kernel=RBF(gamma), tol=1e-7))(Cs, gammas)
    scores = jax.vmap(lambda model: model.decision_function(X))(models)

    for i in range(3):
        solver = jl.ProjectedGradient() if i < 2 else None
        alone = jl.svm.fit(X, y, C=Cs[i], kernel=RBF(gammas[i]), solver=solver, tol=1e-6)
        np.testing.assert_allclose(scores[i], alone.decision_function(X), atol=1e-4)


def test_the_hard_margin_on_many_rows_and_on_unscaled_ones():
    X, _ = rings()
    y = np.where(X[:, 0] + X[:, 1] > 0.1, 1, -1)
    scales = np.array([1e3, 1, 1e-2])

    model = jl.svm.fit(X * scales, y, C=math.inf)

    assert violation(model, X * scales @ np.asarray(model.coef), y, np.where(y, np.inf, 0)) <= 1.01e-3
    with pytest.warns(jl.ConvergenceWarning, match="not separable"):
        assert jl.svm.fit(*rings(), C=math.inf).result.steps < 50


@pytest.mark.default_precision
@pytest.mark.parametrize("far", [0, 1])
def test_float32_with_many_unscaled_features(far):
    X, y = rings()
    X = np.float32(np.tile(X, 7) / 3 + 3000 * (np.arange(len(y)) % 2 == far)[:, None])  # two clusters, far apart

    model = jl.svm.fit(X, y, kernel=RBF(0.3))

    assert violation(model, rbf_kernel(np.float64(X), gamma=0.3) @ np.float64(model.dual_coef), y, 1) <= 1.01e-3


@pytest.mark.default_precision
def test_a_tolerance_below_rounding_stalls():
    with pytest.warns(jl.ConvergenceWarning, match="STALLED"):
        model = jl.svm.fit(*rings(), C=100, kernel=RBF(0.3), tol=1e-9)

    assert model.result.steps < 30 and model.result.optimality < 1e-3


@pytest.mark.parametrize(("solver", "epsilon"), [(None, 0.2), (None, 0.0), (jl.ProjectedGradient(), 0.2)])
def test_regression_matches_libsvm(solver, epsilon):
    X = rings(rows=300)[0]
    weights = np.linspace(0.1, 2, 300)
    y = 100 + np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2]
    reference = SVR(gamma=0.3, epsilon=epsilon, tol=1e-8).fit(X, y, weights)

    keywords = {"epsilon": epsilon, "kernel": RBF(0.3), "sample_weight": weights, "solver": solver, "tol": 1e-7}
    model = jl.svm.fit_regression(X, y, **keywords)

    np.testing.assert_allclose(model.predict(-X), reference.predict(-X), atol=1e-4)
    np.testing.assert_array_equal(model.alpha, np.abs(model.dual_coef))
    assert 0 <= model.gap < 1e-4


def test_a_warm_start_history_and_progress(capsys):
    X, y = rings()
    keywords = {"kernel": Linear(), "history": lambda alpha: alpha[0], "max_steps": 50, "progress": True}
    earlier = jl.svm.fit(X, y, C=2, **keywords)
    jax.effects_barrier()
    steps = int(earlier.result.steps)
    history = earlier.result.history

    assert "WorkingSet" in capsys.readouterr().err
    assert np.all(np.diff(history.value[: steps + 1]) <= 0) and np.isnan(history.value[steps + 1])
    assert (history.value[steps], history.recorded[steps]) == (-earlier.dual_value, earlier.alpha[0])
    later = jl.svm.fit(X, y, init=earlier)
    cold = jl.svm.fit(X, y)
    assert float(later.dual_value) == pytest.approx(float(cold.dual_value), rel=1e-6)


def test_neither_the_fit_nor_its_gradient_holds_the_kernel_matrix():
    def loss(gamma, X, y):
        return jnp.sum(jl.svm.fit(X, y, kernel=RBF(gamma)).decision_function(X))

    shapes = jax.ShapeDtypeStruct((100_000, 20), float), jax.ShapeDtypeStruct((100_000,), float)
    memory = jax.jit(jax.grad(loss)).lower(1.0, *shapes).compile().memory_analysis().temp_size_in_bytes

    assert memory < 8 * 100_000**2 / 100


@pytest.mark.parametrize("fault", ["clusters", "sentinel"])
def test_float32_rbf_keeps_its_digits_far_from_the_mean(fault):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 20)).astype(np.float32)
    y = np.sign(X[:, 0] + rng.normal(size=600))
    C, gamma = (100, 0.002) if fault == "clusters" else (1, 0.05)
    X[:, 1] += 270 * rng.choice([-1, 1], 600) if fault == "clusters" else 1e10 * (np.arange(600) == 3)

    model = jl.svm.fit(X, y, C=C, kernel=RBF(gamma))

    scores = np.exp(-gamma * cdist(X, X, "sqeuclidean")) @ np.float64(model.dual_coef)
    assert violation(model, scores, y, C) <= 1e-3 + 4 * np.finfo(np.float32).eps * np.linalg.norm(model.alpha)
