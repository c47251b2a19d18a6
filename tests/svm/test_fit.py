import math
import pickle

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

import jaxopt_lite as jl
from jaxopt_lite.kernels import RBF, Linear, Polynomial, Precomputed
from tests.common import libsvm, needs_data


def blobs(seed=0, apart=1.0, features=3):
    rng = np.random.default_rng(seed)
    y = np.where(np.arange(40) < 20, -1, 1)
    return rng.normal(size=(40, features)) + apart * y[:, None] / 2, y


@pytest.mark.slow(keep=["svmguide1-*-float32"])
@needs_data
@pytest.mark.parametrize("x64", [False, True], ids=["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "scaled", "C", "gamma", "dual_value", "intercept", "right"),
    [
        ("heart_scale", False, 1, 1 / 13, 100.8773, -0.4245, None),
        ("svmguide1", False, 1, 0.25, 1061.5290, 0.4953, 2677),
        ("svmguide1", True, 2, 2, 595.5957, -0.0558, 3875),
    ],
)
def test_libsvms_optima(x64, name, scaled, C, gamma, dual_value, intercept, right):
    X, y = libsvm(name, None)
    scale = MinMaxScaler((-1, 1)).fit(X).transform if scaled else np.asarray

    with jax.enable_x64(x64):
        model = jl.svm.fit(scale(X), y, C=C, kernel=RBF(gamma))

        assert model.alpha.dtype == (np.float64 if x64 else np.float32)
        assert model.dual_value == pytest.approx(dual_value, rel=1e-4)
        assert model.intercept == pytest.approx(intercept, abs=2e-3)
        if right:
            tests, labels = libsvm(f"{name}.t", 4)
            assert abs(np.sum(model.predict(scale(tests)) == labels) - right) <= 2


def laplace(x, z):
    return jnp.exp(-jnp.sum(jnp.abs(x - z)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "settings"),
    [
        (Linear(), {"kernel": "linear"}),
        (RBF(0.05), {"gamma": 0.05}),
        (Polynomial(3, 0.1, 1), {"kernel": "poly", "gamma": 0.1, "coef0": 1}),
        (laplace, {"kernel": lambda X, Z: np.exp(-np.abs(X[:, None] - Z).sum(2))}),
    ],
    ids=["linear", "rbf", "polynomial", "function"],
)
def test_kernels_match_libsvm(kernel, settings):
    X, y = blobs(apart=0.3, features=20)
    new = blobs(1, features=20)[0]
    weights = np.linspace(0.1, 2, 40)
    reference = SVC(C=0.5, tol=1e-8, **settings).fit(X, y, weights)

    model = jl.svm.fit(X, y, C=0.5, kernel=kernel, sample_weight=weights, tol=1e-8)

    np.testing.assert_allclose(model.decision_function(new), reference.decision_function(new), atol=1e-5)
    np.testing.assert_array_equal(np.flatnonzero(model.support), np.sort(reference.support_))
    traced = jax.jit(jl.svm.Model.decision_function)(pickle.loads(pickle.dumps(model)), new)
    np.testing.assert_allclose(traced, model.decision_function(new), atol=1e-12)


@pytest.mark.slow
def test_a_precomputed_kernel_is_read_at_the_support_vectors_only():
    X, y = blobs()
    new = blobs(1)[0]
    model = jl.svm.fit(rbf_kernel(X, gamma=0.3), y, kernel=Precomputed(), tol=1e-8)

    matrix = np.where(model.support, rbf_kernel(new, X, gamma=0.3), np.nan)

    expected = SVC(gamma=0.3, tol=1e-8).fit(X, y).decision_function(new)
    assert not model.support.all()
    for predict in model.decision_function, jax.jit(model.decision_function):
        np.testing.assert_allclose(predict(matrix), expected, atol=1e-5)
    with pytest.raises(ValueError, match="X holds NaN"):
        model.decision_function(np.full_like(matrix, np.nan))


@pytest.mark.slow
@given(seed=st.integers(0, 10**6), C=st.sampled_from([0.01, 1.0, 100.0]), tol=st.sampled_from([0.5, 1e-3, 1e-8]))
def test_the_gap_is_the_primal_less_the_dual_and_tol_is_the_pair_violation(seed, C, tol):
    X, y = blobs(seed)
    model = jl.svm.fit(X, y, C=C, tol=tol)

    alpha = np.asarray(model.alpha)
    w = X.T @ np.asarray(model.dual_coef)
    primal = w @ w / 2 + C * np.maximum(1 - y * (X @ w + model.intercept), 0).sum()
    assert model.gap == pytest.approx(primal - (alpha.sum() - w @ w / 2), abs=1e-9 * primal)
    assert alpha.min() >= 0 and alpha.max() <= C and abs(alpha @ y) < 1e-12 * C
    residual = y - X @ w
    up = np.where(y > 0, alpha < C, alpha > 0)
    down = np.where(y > 0, alpha > 0, alpha < C)
    assert residual[up].max() - residual[down].min() <= tol + 1e-12


@pytest.mark.parametrize("seed", range(3))
def test_the_hard_margin_matches_cvxpys_primal_and_satisfies_kkt(seed):
    X, y = blobs(seed, apart=3.5)
    w = cp.Variable(3)
    b = cp.Variable()
    cp.Problem(cp.Minimize(cp.sum_squares(w)), [cp.multiply(y, X @ w + b) >= 1]).solve(
        cp.OSQP, eps_abs=1e-10, eps_rel=1e-10
    )

    model = jl.svm.fit(X, y, C=math.inf, tol=1e-9)

    np.testing.assert_allclose([*model.coef, model.intercept], [*w.value, b.value], atol=1e-6)
    margins = y * model.decision_function(X)
    assert margins.min() >= 1 - 1e-9 and model.alpha.min() >= 0
    np.testing.assert_allclose([model.alpha @ y, model.alpha @ (margins - 1), model.gap], 0, atol=1e-7)
    assert model.dual_value == pytest.approx(w.value @ w.value / 2)


def test_the_textbook_hard_margin_with_a_concrete_and_a_traced_c():
    def fit(C):
        return jl.svm.fit([[3, 3], [4, 3], [1, 1]], [1, 1, -1], C=C, tol=1e-9)

    for model in fit(math.inf), jax.jit(fit)(math.inf):
        np.testing.assert_allclose(
            [*model.alpha, *model.coef, model.intercept], [0.25, 0, 0.25, 0.5, 0.5, -2], atol=1e-8
        )


@pytest.mark.parametrize(
    "X", [[[0, 0], [1, 1], [0, 1], [1, 0]], [[0, 0], [1, 1], [1, 1], [5, 2]], [[0, 0], [3, 1], [1, 1], [2, 0]]]
)
def test_a_hard_margin_on_inseparable_data(X):
    with pytest.warns(jl.ConvergenceWarning, match="UNBOUNDED.*not separable.*finite C"):
        model = jl.svm.fit(X, [1, 1, 0, 0], C=math.inf)

    assert model.result.steps < 500


@pytest.mark.slow
@pytest.mark.default_precision
@pytest.mark.parametrize(("kernel", "features"), [(RBF(), 1), (RBF(0.05), 20), (Linear(), 1)])
def test_float32_far_from_the_origin(kernel, features):
    X = np.tile(np.arange(4.0)[:, None], features)
    y = [0, 0, 1, 1]
    near, far = (jl.svm.fit(X + shift, y, kernel=kernel) for shift in (0, 10_000))

    np.testing.assert_allclose(far.alpha, near.alpha, atol=1e-5)
    np.testing.assert_allclose(far.decision_function(X + 10_000), near.decision_function(X), atol=2e-3)


@pytest.mark.parametrize("seed", range(4))
def test_with_no_free_support_vector_the_intercept_is_libsvms(seed):
    X, y = blobs(seed)

    assert jl.svm.fit(X, y, C=1e-4).intercept == pytest.approx(SVC(C=1e-4, kernel="linear").fit(X, y).intercept_[0])


@pytest.mark.parametrize(("C", "apart"), [(1.0, 1.0), (math.inf, 3.5)])
def test_rows_of_weight_zero_are_left_out(C, apart):
    X, y = blobs(apart=apart)
    kept = np.arange(40) % 5 > 0
    reference = SVC(C=min(C, 1e6), kernel="linear", tol=1e-8).fit(X[kept], y[kept])

    model = jl.svm.fit(X, np.where(kept, y, -y), C=C, sample_weight=kept, tol=1e-9)

    np.testing.assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-4)
    assert set(np.flatnonzero(model.support)) == set(np.flatnonzero(kept)[reference.support_])


@pytest.mark.slow(keep=["asarray", "tolist", "DataFrame"])
@pytest.mark.parametrize("hold", [np.asarray, np.ndarray.tolist, pd.DataFrame, scipy.sparse.csr_matrix])
def test_each_kind_of_table_gives_the_same_model(hold):
    X, y = blobs()
    X = np.round(3 * X)
    order = np.random.default_rng(0).permutation(40)
    clean = jl.svm.fit(X[order], y[order], tol=1e-9)

    model = jl.svm.fit(hold(X.astype(int)), pd.Series(np.where(y > 0, 7, 2)), tol=1e-9)

    np.testing.assert_allclose(model.decision_function(hold(X)), clean.decision_function(X), atol=1e-7)
    np.testing.assert_array_equal(model.predict(X), np.where(clean.predict(X) > 0, 7, 2))


@pytest.mark.slow
def test_a_grid_under_vmap_equals_eager_fits_which_compile_once(compilations):
    X, y = blobs()

    class Own(jl.kernels.Kernel):
        gamma: float

        def __call__(self, x, z):
            return RBF(self.gamma)(x, z)

    def dual_value(C, gamma):
        return jl.svm.fit(X, y, C=C, kernel=Own(gamma)).dual_value

    dual_value(1e4, 0.01)  # hard enough to need both kinds of step
    compilations.clear()
    eager = [dual_value(1, 0.1)]
    eager.append(dual_value(5.0, 0.7))
    assert not compilations
    np.testing.assert_allclose(jax.vmap(dual_value)(jnp.array([1.0, 5.0]), jnp.array([0.1, 0.7])), eager, rtol=1e-6)


def test_a_warm_start_at_the_solution_takes_no_step():
    X, y = blobs()

    assert jl.svm.fit(X, y, init=jl.svm.fit(X, y)).result.steps == 0


@pytest.mark.slow
def test_the_dual_goes_to_minimize():
    X, y = blobs()
    fun, alpha0, term = jl.svm.dual(X, y, C=2, kernel=RBF(0.3))
    reference = SVC(C=2, gamma=0.3, tol=1e-8).fit(X, y)

    alpha = jl.minimize(fun, alpha0, term=term, solver=jl.ProjectedGradient()).x

    np.testing.assert_allclose(alpha[reference.support_], np.abs(reference.dual_coef_[0]), atol=1e-4)


def test_an_overflowing_kernel():
    X, y = blobs()
    with pytest.warns(jl.ConvergenceWarning, match="NONFINITE.*Scale"):
        jl.svm.fit(np.float32(1e6 * X), y, kernel=Polynomial(9))


def test_bad_traced_data_never_converges():
    X, y = blobs()
    status = jax.jit(lambda y, C: jl.svm.fit(X, y, C=C).result.status)

    statuses = [status(y, 1.0), status(0 * y, 1.0), status(np.arange(40) % 3, 1.0), status(y, -1.0)]
    assert statuses == [jl.Status.CONVERGED, *[jl.Status.NONFINITE] * 3]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"y": [1, 1, 1]}, "only one class"),
        ({"y": [0, 1, 2]}, "3 classes"),
        ({"y": [0, 1]}, "3 rows, so y"),
        ({"y": ["a", None, "a"]}, "y must be"),
        ({"sample_weight": [0, 1, 1]}, "class 0 is 0"),
        ({"sample_weight": [1, -1, 1]}, "sample_weight must be"),
        ({"X": [[0], [np.nan], [2]]}, "NaN or inf, first in row 1"),
        ({"X": scipy.sparse.csc_array([[0, 1], [1, np.nan], [np.inf, 0]])}, "NaN or inf, first in row 1"),
        ({"X": [0, 1, 2]}, "rows × features"),
        ({"C": 0}, "C must be positive"),
        ({"kernel": Precomputed()}, "square"),
        ({"X": 1 - np.eye(3), "kernel": Precomputed()}, "not positive semidefinite.*squared distances"),
        ({"X": np.tri(3), "kernel": Precomputed()}, "not symmetric"),
        ({"X": np.zeros((10**6, 1)), "y": np.arange(10**6) % 2, "solver": jl.ProjectedGradient()}, "will not fit"),
        ({"cache_mb": 0}, "cache_mb must be positive"),
        ({"solver": jl.LBFGS()}, "Use ProximalGradient"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        jl.svm.fit(**{"X": [[0], [1], [2]], "y": [0, 1, 1]} | keywords)
