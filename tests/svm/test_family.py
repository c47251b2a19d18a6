"""The nu and one-class machines, against LIBSVM and the theorems on nu."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.svm
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_iris
from sklearn.metrics.pairwise import rbf_kernel

import jaxopt_lite as jl
from jaxopt_lite.kernels import RBF
from tests.common import central_difference
from tests.svm.test_working_set import rings

MACHINES = ["NuSVC", "NuSVR", "OneClassSVM"]


def problem(machine, rows, seed=0):
    X, labels = rings(seed, rows)
    noise = np.random.default_rng(seed + 1).normal(size=rows)
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + noise / 5 if machine == "NuSVR" else labels


def fit(machine, X, y, **keywords):
    if machine == "OneClassSVM":
        return jl.svm.fit_one_class(X, **keywords)
    return (jl.svm.fit if machine == "NuSVC" else jl.svm.fit_regression)(X, y, **keywords)


def libsvms_values(machine, X, y, weights, new, **parameters):
    model = getattr(sklearn.svm, machine)(tol=1e-9, **parameters).fit(X, y, weights)
    return getattr(model, "decision_function", model.predict)(new)


@pytest.mark.slow(keep=["*-80-float64"])
@pytest.mark.parametrize(
    ("rows", "x64"), [(80, True), (80, False), (2500, True)], ids=["80-float64", "80-float32", "2500-float64"]
)
@pytest.mark.parametrize("machine", MACHINES)
def test_decision_values_are_libsvms(machine, rows, x64):
    X, y = problem(machine, rows)
    weights = np.linspace(0.5, 2, rows)
    with jax.enable_x64(x64):
        model = fit(machine, X, y, nu=0.35, kernel=RBF(0.5), sample_weight=weights, tol=1e-8 if x64 else 5e-5)
        values = model.decision_function(-X[:80])

    expected = libsvms_values(machine, X, y, weights, -X[:80], nu=0.35, gamma=0.5)
    np.testing.assert_allclose(values, expected, atol=1e-4 if x64 else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_a_named_solver_and_a_warm_start_find_the_same_model(machine):
    X, y = problem(machine, 80)
    keywords = {"nu": 0.4, "kernel": RBF(0.5), "tol": 1e-7}
    model = fit(machine, X, y, **keywords)

    named = fit(machine, X, y, solver=jl.ProjectedGradient(), **keywords)

    np.testing.assert_allclose(named.decision_function(X), model.decision_function(X), atol=1e-5)
    assert fit(machine, X, y, init=model, **keywords).result.steps == 0
    assert 0 <= model.gap < 1e-5


@pytest.mark.parametrize("machine", MACHINES)
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), nu=st.floats(0.05, 0.6))
def test_nu_is_between_the_fractions_at_the_bound_and_in_the_support(machine, seed, nu):
    X, y = problem(machine, 80, seed)
    model = fit(machine, X, y, nu=nu, kernel=RBF(1.0), sample_weight=np.ones(80), tol=1e-8)

    values = rbf_kernel(X, gamma=1.0) @ np.asarray(model.dual_coef) + float(model.intercept)
    if machine == "NuSVR":
        errors = np.abs(values - y) - np.abs(values - y)[np.asarray(model.support)].min()
    else:
        errors = 1 - y * values if machine == "NuSVC" else -values
    assert np.mean(errors > 1e-6) <= nu + 1e-9 and nu <= np.mean(errors > -1e-6) + 1e-9


@pytest.mark.slow(keep=["NuSVC"])
@pytest.mark.parametrize("machine", MACHINES)
def test_derivatives_in_nu_and_the_kernel(machine):
    X, y = problem(machine, 80)

    @jax.jit
    def outputs(theta):
        model = fit(machine, X, y, nu=theta[0], kernel=RBF(theta[1]), tol=1e-11)
        return jnp.hstack([model.decision_function(-X[:5]), model.intercept, model.dual_value])

    jacobian = jax.jit(jax.jacrev(outputs))
    for theta in np.array([[0.33, 0.5], [0.57, 0.01]]):
        np.testing.assert_allclose(jacobian(theta), central_difference(outputs, theta, 1e-7), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_where_the_intercept_jumps_only_the_derivative_in_nu_is_nan():
    X, y = problem("NuSVR", 80)

    @jax.jit
    def score(nu, gamma):
        return jl.svm.fit_regression(X, y, nu=nu, C=1e-3, kernel=RBF(gamma), tol=1e-11).predict(X[:1])[0]

    by_nu, by_gamma = jax.jit(jax.grad(score, (0, 1)))(0.5, 0.5)

    assert abs(score(0.5 + 1e-9, 0.5) - score(0.5 - 1e-9, 0.5)) > 1e-3 and np.isnan(by_nu)
    np.testing.assert_allclose(by_gamma, (score(0.5, 0.5 + 1e-6) - score(0.5, 0.5 - 1e-6)) / 2e-6, rtol=1e-5)


def test_small_weights_only_scale_a_one_class_model():
    X, _ = rings(rows=80)

    small, plain = (jl.svm.fit_one_class(X, kernel=RBF(0.5), sample_weight=weight) for weight in (1e-6, 1))

    np.testing.assert_allclose(1e6 * small.decision_function(X), plain.decision_function(X), atol=2e-3)
    assert plain.predict(X[:0]).shape == (0,)


def test_one_class_predicts_plus_one_inside_even_when_every_row_is_a_support_vector():
    X, _ = rings(rows=80)
    some, every = (
        jl.svm.fit_one_class(X, nu=nu, kernel=RBF(0.1), sample_weight=np.ones(80), tol=1e-8) for nu in (0.1, 1)
    )

    assert some.predict([[0, 0, 0], [9, 9, 9]]).tolist() == [1, -1]
    assert np.max(every.decision_function(X)) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("nu", [0.01, 0.02, 0.03, 0.05])
def test_a_nu_too_small_for_any_margin_is_not_claimed(nu):
    X, y = load_iris(return_X_y=True)
    with pytest.warns(jl.ConvergenceWarning, match="UNBOUNDED.*Raise nu"):
        model = jl.svm.fit(X[50:], y[50:], nu=nu)

    assert np.isfinite(model.coef).all()


def test_an_infeasible_traced_nu_never_converges():
    status = jax.jit(lambda nu: jl.svm.fit([[0], [1], [2]], [0, 1, 1], nu=nu).result.status)

    assert [status(0.5), status(0.9), status(0.0)] == [jl.Status.CONVERGED, *[jl.Status.NONFINITE] * 2]


@pytest.mark.parametrize(
    ("machine", "keywords", "message"),
    [
        ("NuSVC", {"nu": 0.9}, "nu=0.9 is infeasible: it can be at most 0.666667"),
        ("NuSVC", {"nu": 0.5, "C": 1.0}, "nu takes the place of C"),
        ("NuSVR", {"nu": 0.5, "epsilon": 0.1}, "nu takes the place of epsilon"),
        *((machine, {"nu": nu}, "nu must be above 0 and at most 1") for machine in MACHINES for nu in (0, 1.5)),
    ],
)
def test_bad_input_is_named(machine, keywords, message):
    with pytest.raises(ValueError, match=message):
        fit(machine, [[0], [1], [2]], [0, 1, 1], **keywords)
