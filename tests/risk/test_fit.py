import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, load_linnerud

import jaxopt_lite as jl
from jaxopt_lite.losses import Hinge, Logistic, Multinomial, Poisson, Squared
from jaxopt_lite.terms import L1, Box, ElasticNet, GroupLasso, NuclearNorm, Simplex, SquaredL2
from tests.common import each
from tests.risk.common import LOSSES, Reference, bundled, random

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")

CERTIFIED = {
    "ridge": (Squared(), SquaredL2(0.01)),
    "lasso": (Squared(), L1(0.02)),
    "elastic_net": (Squared(), ElasticNet(0.02, 0.01)),
    "huber": (LOSSES["huber"], L1(0.01)),
    "poisson": (Poisson(), ElasticNet(0.02, 0.01)),
    "logistic_l2": (Logistic(), SquaredL2(1e-3)),
    "logistic_l1": (Logistic(), L1(0.005)),
    "squared_hinge": (LOSSES["squared_hinge"], L1(0.005)),
    "svm": (Hinge(), SquaredL2(0.01)),
    "multinomial": (Multinomial(), SquaredL2(1e-3)),
    "multinomial_groups": (Multinomial(), GroupLasso(0.02)),
}


def assert_optimal(X, y, loss, penalty, held=None, tolerance=1e-8, solver=None, **problem):
    model = jl.risk.fit(X if held is None else held, y, loss=loss, penalty=penalty, solver=solver, **problem)
    reference = Reference(X, y, loss, penalty, **problem)
    value = reference.at(model.coef, model.intercept)

    assert model.result.converged
    assert value == pytest.approx(reference.minimum(), abs=tolerance)
    assert model.result.value == pytest.approx(value, abs=tolerance)
    return model


@pytest.mark.slow(keep=["poisson", "multinomial"])
@each(CERTIFIED)
def test_the_value_is_cvxpys_and_is_certified(problem):
    assert 0 <= assert_optimal(*bundled(problem[0]), *problem).gap < 1e-8


@pytest.mark.slow(keep=["logistic_l2"])
@pytest.mark.default_precision
@each(CERTIFIED, "lasso", "logistic_l2", "svm", "multinomial")
def test_float32(problem):
    model = assert_optimal(*bundled(problem[0]), *problem, tolerance=1e-5)

    assert model.coef.dtype == np.float32 and model.gap < 1e-3


@pytest.mark.slow(keep=["lasso"])
@each(CERTIFIED, "lasso", "poisson", "svm", "multinomial")
def test_sparse_rows_with_weights_and_no_intercept(problem):
    X, y, weights = random(problem[0], 0)
    X *= np.random.default_rng(0).random(X.shape) < 0.6

    model = assert_optimal(X, y, *problem, scipy.sparse.coo_array(X), intercept=False, sample_weight=weights)

    assert not np.any(model.intercept)
    np.testing.assert_allclose(model.decision_function(scipy.sparse.csc_matrix(X)), X @ model.coef, atol=1e-12)


@pytest.mark.slow(keep=["logistic_l1"])
@each(CERTIFIED)
@given(seed=st.integers(0, 10**6), steps=st.integers(0, 4), strength=st.floats(-2, 1))
def test_the_gap_bounds_the_suboptimality_of_a_solve_cut_short(problem, seed, steps, strength):
    loss = problem[0]
    penalty = jax.tree.map(lambda weight: weight * 10**strength, problem[1])
    X, y, weights = random(loss, seed)
    model = jl.risk.fit(X, y, loss=loss, penalty=penalty, sample_weight=weights, max_steps=steps, on_failure="ignore")
    reference = Reference(X, y, loss, penalty, sample_weight=weights)

    assert reference.at(model.coef, model.intercept) - reference.minimum() <= model.gap < np.inf


@pytest.mark.slow
@each({"box": Box(-0.1, 0.2), "simplex": Simplex(), "none": None})
def test_other_terms_are_solved_but_not_certified(penalty):
    assert np.isnan(assert_optimal(*random(Logistic(), 1)[:2], Logistic(), penalty).gap)


@pytest.mark.slow
@each({"groups": GroupLasso(20.0), "nuclear": NuclearNorm(20.0)})
def test_several_outputs_on_unscaled_columns(penalty):
    model = assert_optimal(*load_linnerud(return_X_y=True), Squared(), penalty, tolerance=1e-7)

    assert model.coef.shape == (3, 3) and model.gap < 1e-5


def test_lasso_zeros_are_exact_and_are_scikit_learns():
    X, y = bundled(Squared())
    expected = linear_model.Lasso(0.05, tol=1e-12).fit(X, y).coef_

    coef = jl.risk.fit(X, y, penalty=L1(0.05)).coef

    assert (expected == 0).any()
    np.testing.assert_allclose(coef, expected, rtol=1e-7, atol=0)


def test_wild_scales_and_origins_change_nothing():
    X, y = bundled(Squared())
    scales = np.geomspace(1e-8, 1e8, X.shape[1])

    model = jl.risk.fit(np.column_stack([(X + 1e4) * scales, np.full(len(X), 7.0)]), y)

    assert model.result.steps < 10
    np.testing.assert_allclose(model.coef[:-1] * scales, np.linalg.lstsq(X, y)[0], rtol=1e-8)


def test_more_features_than_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 600))

    assert np.count_nonzero(assert_optimal(X, X[:, :3].sum(axis=1), Squared(), L1(0.01)).coef) < 30


@pytest.mark.slow
@each({"lbfgs": jl.LBFGS(), "newton": jl.Newton(), "proximal": jl.ProximalGradient(), "svrg": jl.SVRG()})
def test_any_solver_on_request(solver):
    assert_optimal(*bundled(Logistic()), Logistic(), SquaredL2(0.05), solver=solver)


@each({"sgd": jl.SGD(0.05, average=True), "adam": optax.adam(1e-3)})
def test_stochastic_solvers_come_close_on_sparse_rows(solver):
    X, y = bundled(Logistic())
    options = {"loss": Logistic(), "penalty": SquaredL2(0.05), "solver": solver, "tol": 0}

    model = jl.risk.fit(scipy.sparse.csr_array(X), y, **options)

    assert model.result.steps == 100 and model.gap < 1e-3


def test_a_function_is_a_loss():
    X, y = bundled(Squared())

    model = jl.risk.fit(X, y, loss=lambda z, y: (z - y) ** 2, penalty=L1(0.1))

    assert np.isnan(model.gap)
    np.testing.assert_allclose(model.coef, linear_model.Lasso(0.05, tol=1e-12).fit(X, y).coef_, atol=1e-7)


@pytest.mark.slow
@each(CERTIFIED, "logistic_l1", "svm")
def test_a_warm_start_at_the_solution_ends_at_once(problem):
    X, y = bundled(problem[0])
    cold = jl.risk.fit(X, y, loss=problem[0], penalty=problem[1])

    warm = jl.risk.fit(X, y, loss=problem[0], penalty=problem[1], init=pickle.loads(pickle.dumps(cold)))

    assert warm.result.steps <= 1
    np.testing.assert_allclose(warm.coef, cold.coef, atol=1e-8)


def test_data_as_people_hold_it_and_new_settings_compile_nothing(compilations):
    X, y, _ = random(Logistic(), 2)
    X = X.round()
    labels = np.where(y, 7, 3)
    model = jl.risk.fit(X, labels, loss=Logistic(), penalty=L1(0.02))
    compilations.clear()

    for held in X.tolist(), X.astype(int), pd.DataFrame(X):
        again = jl.risk.fit(held, pd.Series(labels), loss=Logistic(), penalty=L1(0.02), sample_weight=[2] * len(y))
        np.testing.assert_allclose(again.coef, model.coef, atol=1e-12)
    jl.risk.fit(X, labels, loss=Logistic(), penalty=L1(1), max_steps=50)

    assert not compilations
    np.testing.assert_array_equal(model.predict(X), np.where(X @ model.coef + model.intercept > 0, 7, 3))


@pytest.mark.slow
def test_jit_and_vmap_with_traced_labels():
    X, y = bundled(Multinomial())

    def fit(weight, y):
        return jl.risk.fit(X, y, loss=Multinomial(3), penalty=SquaredL2(weight))

    models = jax.jit(jax.vmap(fit, (0, None)))(jnp.array([1e-3, 0.1]), y)

    for coef, weight in zip(models.coef, [1e-3, 0.1], strict=True):
        expected = linear_model.LogisticRegression(C=1 / weight / len(y), solver="newton-cg", tol=1e-12).fit(X, y)
        np.testing.assert_allclose(coef, expected.coef_.T, atol=1e-7)
    assert (models.predict(X) == y).mean() > 0.98


def test_history_records_the_users_variables():
    X, y = load_breast_cancer(return_X_y=True)

    model = jl.risk.fit(X, y, loss=Logistic(), penalty=SquaredL2(1e-3), history=lambda x: x[0], max_steps=50)

    history = model.result.history
    steps = model.result.steps
    assert np.all(np.diff(history.value[: steps + 1]) < 1e-15)
    np.testing.assert_allclose(history.recorded[steps], model.coef, rtol=1e-12)


@pytest.mark.parametrize("y", [[0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1]], ids=["wholly", "in part"])
def test_separable_classes_without_a_penalty_are_unbounded(y):
    with pytest.warns(jl.ConvergenceWarning, match="separable.*Add a penalty"):
        model = jl.risk.fit([[0], [1], [2], [2], [3], [4]] if y[2] else np.arange(6)[:, None], y, loss=Logistic())

    assert model.result.status == jl.Status.UNBOUNDED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": [[0], [np.nan], [2]]}, "NaN or inf, first in row 1"),
        ({"X": [0, 1, 2]}, "reshape"),
        ({"y": [0, 1]}, "3 rows"),
        ({"y": ["a", "b", "a"]}, "Encode it"),
        ({"y": [0, 1, 2], "loss": Logistic()}, "Multinomial"),
        ({"y": [0, 0.5, 1], "loss": Multinomial()}, "whole numbers"),
        ({"y": [0, -1, 1], "loss": Poisson()}, "y >= 0"),
        ({"loss": "logistic"}, "jl.losses.Logistic"),
        ({"loss": lambda z, y: jnp.mean((z - y) ** 2)}, "Leave the mean"),
        ({"loss": Hinge(), "penalty": L1()}, "SquaredHinge"),
        ({"penalty": 0.1}, "jl.terms.L1"),
        ({"penalty": L1([1, 2])}, "shape"),
        ({"penalty": L1(), "solver": jl.Newton()}, "ProximalGradient"),
        ({"sample_weight": [0, 0, 0]}, "every sample_weight is zero"),
        ({"sample_weight": [1, -1, 1]}, "sample_weight"),
        ({"init": np.zeros(1)}, "init must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jl.risk.fit(**{"X": [[0], [1], [2]], "y": [0, 1, 0]} | change)


@pytest.mark.slow(keep=["None"])
@pytest.mark.parametrize("penalty", [None, SquaredL2(1e-3)])
def test_a_sentinel_in_one_cell_costs_float32_no_digits(penalty):
    X, y, _ = random(Logistic(), 2)
    fitted = jl.risk.fit(X, y, loss=Logistic(), penalty=penalty)
    X[7, 0] = 1e4 * X[:, 0].std() * np.sign(fitted.coef[0]) * (2 * y[7] - 1)

    model = jl.risk.fit(np.float32(X), y, loss=Logistic(), penalty=penalty)

    reference = Reference(X, y, Logistic(), penalty)
    assert reference.at(model.coef, model.intercept) == pytest.approx(reference.minimum(), abs=1e-6)


def test_a_row_of_weight_zero_may_overflow():
    X, y, weights = random(Poisson(), 0)
    problem = {"loss": Poisson(), "penalty": SquaredL2(0.01), "sample_weight": weights}
    expected = jl.risk.fit(X, y, **problem)
    X[0] = 1e9 * expected.coef

    np.testing.assert_allclose(jl.risk.fit(X, y, **problem).coef, expected.coef, atol=1e-8)


def test_a_vector_of_weights_is_by_feature_even_with_as_many_outputs():
    X, y = load_linnerud(return_X_y=True)

    model = jl.risk.fit(X, y, penalty=L1([1e6, 0.01, 0.01]))

    assert not model.coef[0].any() and model.coef[1:].all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["repeated", "free"])
def test_a_wide_fit_that_keeps_more_variables_than_rows(kind):
    rng = np.random.default_rng(0)
    weights = np.full(600, 1e-3)
    X = np.tile(rng.normal(size=(60, 60)), 10)
    if kind == "free":
        X[:, :200] = rng.normal(size=(60, 4)) @ rng.normal(size=(4, 200))
        weights = 50 * weights * (np.arange(600) >= 200)

    assert_optimal(X, X[:, -3:].sum(axis=1) + rng.normal(size=60), Squared(), L1(weights))
