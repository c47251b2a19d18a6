import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from benchmarks import nist
from tests.common import DATA, needs_data


def linear(x, A, b):
    return A @ x - b


@pytest.mark.slow(keep=["BoxBOD", "MGH09", "Thurber"])
@needs_data
@pytest.mark.parametrize("name", nist.MODELS)
def test_nist_certified_values_from_both_starts(name):
    problem = nist.load(name, DATA / "nist")

    for start in problem.starts:
        result = jl.least_squares(problem.residual, start)

        assert nist.digits(result.x, problem.certified) >= 6
        if name != "Lanczos1":  # its residual is rounding error
            errors = jl.covariance(problem.residual, result).standard_errors
            assert nist.digits(errors, problem.standard_deviations) >= 4


@pytest.mark.parametrize(("dtype", "condition", "rtol"), [(np.float64, 1e10, 1e-5), (np.float32, 1e4, 1e-2)])
def test_the_condition_number_is_not_squared(dtype, condition, rtol):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=shape))[0] for shape in [(20, 4), (4, 4)])
    A = left * np.geomspace(1 / condition, 1, 4) @ right

    result = jl.least_squares(linear, np.zeros(4, dtype), (A.astype(dtype), A.sum(1).astype(dtype)))

    np.testing.assert_allclose(result.x, 1, rtol=rtol)


@given(seed=st.integers(0, 10**6))
def test_bounds_match_scipys_active_set_method(seed):
    rng = np.random.default_rng(seed)
    A, b = rng.normal(size=(12, 6)) + 1, 3 * rng.normal(size=12)
    lower, upper = rng.choice([-np.inf, -0.3, 0], 6), rng.choice([np.inf, 0.2, 1], 6)
    reference = scipy.optimize.lsq_linear(A, b, (lower, upper), "bvls", tol=1e-14)

    result = jl.least_squares(linear, np.zeros(6), (A, b), term=jl.terms.Box(lower, upper))

    np.testing.assert_allclose(result.x, reference.x, atol=1e-8)
    assert result.value == pytest.approx(reference.cost)


def test_fewer_residuals_than_variables():
    result = jl.least_squares(lambda x: jnp.sum(x**2) - 1, jnp.array([1.0, 2.0, 3.0]))

    assert np.sum(result.x**2) == pytest.approx(1, abs=1e-10)


def test_a_tree_of_residuals_with_aux_under_vmap():
    def residual(p, target):
        return {"real": p["a"] - target, "complex": p["z"] - 1j * target}, p["a"] ** 2

    def solve(target):
        return jl.least_squares(residual, {"a": 0, "z": 0j}, (target,), has_aux=True)

    result = jax.vmap(solve)(jnp.array([2.0, 3.0]))

    np.testing.assert_allclose([result.x["a"], result.x["z"], result.aux], [[2, 3], [2j, 3j], [4, 9]], atol=1e-8)


def test_other_terms_get_another_solver():
    result = jl.least_squares(lambda x: x - jnp.array([3.0, 0.5]), jnp.zeros(2), term=jl.terms.L1(1))

    np.testing.assert_allclose(result.x, [2, 0], atol=1e-8)


def test_levenberg_marquardt_needs_residuals():
    with pytest.raises(ValueError, match="least_squares"):
        jl.minimize(jnp.square, 1.0, solver=jl.LevenbergMarquardt())
