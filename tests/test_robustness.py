"""The default rule on hard problems: a sample of ``python -m benchmarks robustness``, judged by SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso

import jaxopt_lite as jl
from benchmarks import mgh, nist, trials
from jaxopt_lite.terms import L1
from tests.common import DATA, needs_data

SOLVERS = dict.fromkeys(["jaxopt_lite.Newton", "jaxopt_lite.LBFGS"])


@pytest.mark.slow(keep=["powell_singular-float64"])
@pytest.mark.parametrize("precision", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["brown_badly_scaled", "powell_singular", "wood", "linear_rank_1"])
def test_badly_scaled_and_singular_problems_are_solved_and_recognised(name, precision):
    runs = trials.try_solvers(trials.from_mgh(mgh.PROBLEMS[name]), SOLVERS, precision)

    assert [(run.solved, run.false_claim) for run in runs] == [(True, False)] * 6
    # In float32 a singular minimum can look like a plateau, which is never claimed.
    assert sum(run.success for run in runs) >= (6 if precision is np.float64 else 3)


@pytest.mark.slow(keep=["MGH10-float32"])
@needs_data
@pytest.mark.parametrize("precision", [np.float64, np.float32])
@pytest.mark.parametrize("name", ["Rat43", "MGH10"])
def test_plateaus_and_endless_valleys_are_not_claimed(name, precision):
    runs = trials.try_solvers(trials.from_nist(nist.load(name, DATA / "nist")), SOLVERS, precision)

    assert any(run.solved for run in runs)
    assert not any(run.false_claim for run in runs)


def test_a_saddle_that_symmetry_hides_from_the_gradient():
    def fun(x):
        return x[0] ** 4 - x[0] ** 2 + jnp.sum(np.linspace(1, 2, 4) * jnp.cosh(x[1:] - 1))

    assert abs(jl.minimize(fun, np.zeros(5), solver=jl.LBFGS()).x[0]) == pytest.approx(0.5**0.5)


def test_an_inflection_of_high_order_is_not_claimed():
    """Along a valley through this point Brown's function is 1 − 22t⁹. Its curvature here is just above rounding."""
    residual = mgh.PROBLEMS["brown_almost_linear"].residual
    solve = jax.jit(lambda x0: jl.minimize(lambda x: jnp.sum(residual(x) ** 2), x0, solver=jl.Newton()))

    results = [solve(np.append(np.full(9, t), 11 - 10 * t)) for t in np.linspace(-0.02, -0.01, 200)]

    assert all(result.converged and result.value < 1e-20 for result in results)


def test_a_maximum_on_a_bound_that_exerts_no_force():
    assert jl.minimize(lambda x: x**4 - x**2, 0.0, term=jl.terms.NonNegative()).value == pytest.approx(-0.25)


@pytest.mark.slow(keep=["float64-*"])
@pytest.mark.parametrize(("dtype", "origin"), [(np.float32, 5000), (np.float64, 1.7e9)])
def test_newton_follows_a_slope_whose_curvature_is_below_rounding(dtype, origin):
    t, y = np.arange(31, dtype=dtype), (np.arange(31) / 2 + np.sin(np.arange(31))).astype(dtype)

    def fun(p):
        return jnp.sum((p[0] + p[1] * (origin + t) - y) ** 2)

    result = jl.minimize(fun, np.zeros(2, dtype), on_failure="ignore")

    assert result.x[1] == pytest.approx(np.polyfit(t, y, 1)[0], rel=1e-2)


def test_lasso_on_unscaled_features():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    reference = Lasso(1, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(X, y).coef_
    args = np.float32(X), np.float32(y)

    result = jl.minimize(lambda w, X, y: jnp.mean((X @ w - y) ** 2) / 2, np.zeros(10, np.float32), args, term=L1(1))

    np.testing.assert_allclose(result.x, reference, atol=2e-3)


def test_a_sum_of_squares_is_never_unbounded():
    assert jl.least_squares(lambda n: n * 1e-15 - 2, np.float32(1)).x == pytest.approx(2e15, rel=1e-5)


def test_a_plateau_is_left_by_a_near_move_and_not_for_a_far_asymptote():
    box = mgh.PROBLEMS["box_3d"]
    result = jl.least_squares(box.residual, 100 * box.x0)

    assert result.converged
    np.testing.assert_allclose(result.x, [1, 10, 1], rtol=1e-6)
