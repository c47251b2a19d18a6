"""With no penalty, a fit is UNBOUNDED if a plane separates some of the rows, and otherwise CONVERGED."""

import functools

import numpy as np
import pytest
from scipy import optimize, sparse

import jaxopt_lite as jl
from jaxopt_lite import losses

from . import separation

FORMS = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])
LOSSES = pytest.mark.parametrize("loss", list(separation.LOSSES))


def statuses(families, loss, form, dtype):
    found = []
    for family in families:
        for seed in range(20):
            rng = np.random.default_rng(seed)
            clean, y = family(rng, loss)
            for X in clean, separation.with_outlier(rng, clean, dtype), separation.with_outlier(rng, clean, dtype, 100):
                model = jl.risk.fit(form(X.astype(dtype)), y, loss=separation.LOSSES[loss], on_failure="ignore")
                found.append(int(model.result.status))
    return np.array(found)


@pytest.mark.slow(keep=["*-float32-dense", "logistic-float64-sparse"])
@FORMS
@DTYPES
@LOSSES
def test_partly_separated_rows_are_told_from_overlapping_ones(loss, dtype, form):
    separated = statuses([separation.category, separation.threshold, separation.oblique], loss, form, dtype)
    overlapping = statuses([separation.overlapping, separation.nearly_separated], loss, form, dtype)

    assert jl.Status.CONVERGED not in separated
    assert jl.Status.UNBOUNDED not in overlapping
    assert np.mean(separated == jl.Status.UNBOUNDED) >= 0.95
    assert np.mean(overlapping == jl.Status.CONVERGED) >= 0.95


@DTYPES
def test_a_steep_fit_gets_the_verdict_of_a_linear_program(dtype):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(5000, 4)).astype(dtype)
        y = np.sign(X @ rng.normal(size=4) + 0.004 * rng.logistic(size=5000))
        margins = y[:, None] * np.c_[X, np.ones(5000)]
        is_separable = optimize.linprog(-margins.sum(axis=0), -margins, np.zeros(5000), bounds=(-1, 1)).fun < -1e-6

        model = jl.risk.fit(X, y, loss=losses.Logistic(), on_failure="ignore")

        assert model.result.status == (jl.Status.UNBOUNDED if is_separable else jl.Status.CONVERGED)


def test_a_penalty_or_a_bound_on_the_separating_column_alone_gives_a_fit():
    X, y = separation.category(np.random.default_rng(0), "logistic")
    on_it, on_another = np.eye(4)[1:3]

    def status(penalty):
        return jl.risk.fit(X, y, loss=losses.Logistic(), penalty=penalty, on_failure="ignore").result.status

    assert status(jl.terms.L1(1e-3 * on_it)) == jl.Status.CONVERGED
    assert status(jl.terms.Box(np.where(on_it, -5, -np.inf), np.inf)) == jl.Status.CONVERGED
    assert status(jl.terms.L1(1e-3 * on_another)) == jl.Status.UNBOUNDED


@FORMS
@pytest.mark.default_precision
@pytest.mark.parametrize("shift", [0, 20, 1000])
def test_an_outlier_deep_in_its_own_class_leaves_the_fit_alone(shift, form):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(120, 4))
        y = 2 * X[:, 0] + rng.logistic(size=120) > 0
        X[0, 0], y[0] = 10 ** rng.uniform(3, 12), True
        X[:, 0] += shift
        others = np.arange(120) > 0

        model = jl.risk.fit(form(X), y, loss=losses.Logistic())

        expected = jl.risk.fit(X, y, loss=losses.Logistic(), sample_weight=others)
        np.testing.assert_allclose(model.coef, expected.coef, atol=2e-3)


def test_a_path_that_ends_with_no_penalty_ends_unbounded():
    X, y = separation.category(np.random.default_rng(0), "logistic")

    path = jl.risk.path(X, y, loss=losses.Logistic(), penalty=jl.terms.L1(), scales=[0.01, 0], on_failure="ignore")

    assert path.result.status.tolist() == [jl.Status.CONVERGED, jl.Status.UNBOUNDED]


@pytest.mark.slow(keep=["none-dense"])
@FORMS
@pytest.mark.default_precision
@pytest.mark.parametrize("penalty", [None, jl.terms.L1(1e-3)], ids=["none", "L1"])
def test_a_softmax_with_an_outlier_is_right_or_stalls(penalty, form):
    fit = functools.partial(jl.risk.fit, loss=losses.Multinomial(), penalty=penalty, on_failure="ignore")
    claims = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(120, 4))
        y = np.argmax(X[:, :1] * [-2, 0, 2] + rng.gumbel(size=(120, 3)), axis=1)
        y[0] = 2
        expected = fit(form(X), y, sample_weight=np.arange(120) > 0).result.value * 119 / 120
        X[0, 0] = 10 ** rng.uniform(3, 14)

        result = fit(form(X), y).result

        claims += bool(result.converged)
        assert result.status == jl.Status.STALLED or (result.converged and abs(result.value - expected) < 1e-3)
    assert claims >= 15


@DTYPES
def test_a_penalised_poisson_fit_that_is_exact_converges(dtype):
    X, _ = separation.overlapping(np.random.default_rng(0), "poisson")

    model = jl.risk.fit(X.astype(dtype), np.full(len(X), 3), loss=losses.Poisson(), penalty=jl.terms.SquaredL2(0.1))

    assert model.result.converged
    np.testing.assert_allclose(model.predict(X), 3, rtol=1e-5)


@pytest.mark.default_precision
def test_an_outlier_that_the_first_step_saturates_leaves_the_fit_alone():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(120, 4))
        outlier = 10 ** rng.uniform(3, 12)
        offset = 3 * rng.normal(size=120)
        y = X[:, 0] + offset + rng.logistic(size=120) > 0
        y[0] = True
        fit = functools.partial(jl.risk.fit, y=y, loss=losses.Logistic(), offset=offset)
        expected = fit(X, sample_weight=np.arange(120) > 0).coef
        X[0, 0] = outlier

        assert expected[0] < 0 or np.allclose(fit(X).coef, expected, atol=2e-3)
