import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from benchmarks import fits, least_squares, nist
from jaxopt_lite._linalg.small import gram_schmidt, jacobi
from jaxopt_lite.losses import Cauchy, Huber, SoftL1
from tests.common import DATA, central_difference, needs_data


def linear(x, A, b):
    return A @ x - b


# These repeat the form of another regression. The `robustness` benchmark runs them too.
REPEATS = "Chwirut2", "Misra1b", "Misra1c", "Misra1d", "Rat42", "Kirby2"


@pytest.mark.slow(keep=["BoxBOD", "MGH09", "Thurber"])
@needs_data
@pytest.mark.parametrize("name", [name for name in nist.MODELS if name not in REPEATS])
def test_nist_certified_values_from_both_starts(name):
    problem = nist.load(name, DATA / "nist")

    for start in problem.starts:
        result = jl.least_squares(problem.residual, start)

        assert nist.digits(result.x, problem.certified) >= 6
        if name != "Lanczos1":  # its residual is rounding error
            errors = jl.covariance(problem.residual, result).standard_errors
            assert nist.digits(errors, problem.standard_deviations) >= 4


@pytest.mark.slow(keep=["float32-*"])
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


def curve(p, y):
    return p[0] * jnp.exp(-p[1] * fits.TIMES) + p[2] - y


def with_outliers(seed):
    rng = np.random.default_rng(seed)
    return 3 * np.exp(-0.5 * fits.TIMES) + rng.normal(size=30) * np.where(rng.random(30) < 0.15, 2, 0.05)


@pytest.mark.slow(keep=["*huber"])
@pytest.mark.parametrize(("loss", "name"), [(Huber, "huber"), (SoftL1, "soft_l1"), (Cauchy, "cauchy")])
@given(seed=st.integers(0, 10**6), delta=st.sampled_from([0.05, 0.2, 1.0]))
def test_robust_fits_match_scipy(loss, name, seed, delta):
    y, x0, tolerances = with_outliers(seed), np.array([2.8, 0.6, 0]), dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)

    def in_numpy(p):
        return p[0] * np.exp(-p[1] * fits.TIMES) + p[2] - y

    reference = scipy.optimize.least_squares(in_numpy, x0, "cs", loss=name, f_scale=delta, **tolerances)

    result = jl.least_squares(curve, x0, (y,), loss=loss(delta))

    assert result.value == pytest.approx(reference.cost, rel=1e-6)
    np.testing.assert_allclose(result.x, reference.x, atol=1e-6)


@pytest.mark.slow
def test_a_robust_fit_is_differentiable_in_its_loss_and_a_bound():
    y = with_outliers(0)

    @jax.jit
    def fit(theta):
        return jl.least_squares(curve, np.ones(3), (y,), loss=SoftL1(theta[0]), term=jl.terms.Box(upper=theta[1])).x

    theta = np.array([0.1, 2.8])
    assert fit(theta)[0] == 2.8
    np.testing.assert_allclose(jax.jacobian(fit)(theta), central_difference(fit, theta, 1e-4), atol=1e-5)


@pytest.mark.slow
def test_robust_standard_errors_match_the_scatter_of_many_fits():
    rng = np.random.default_rng(0)
    A, noise = rng.normal(size=(60, 2)), rng.standard_t(2, (1000, 60))

    def fit(b):
        result = jl.least_squares(linear, np.zeros(2), (A, b), loss=Huber(), tol=1e-8)
        return result.x, jl.covariance(linear, result, (A, b), loss=Huber()).standard_errors

    x, errors = jax.vmap(fit)(noise)

    np.testing.assert_allclose(np.sqrt(np.mean(errors**2, axis=0)), np.std(x, axis=0), rtol=0.07)


def test_a_loss_for_classes_is_refused():
    with pytest.raises(TypeError, match="a loss for residuals"):
        jl.least_squares(jnp.sin, 1.0, loss=jl.losses.Logistic())


@pytest.mark.slow(keep=["float32*"])
@pytest.mark.parametrize(("dtype", "condition", "rtol"), [(np.float64, 1e10, 1e-4), (np.float32, 1e4, 1e-2)])
def test_the_condition_number_is_not_squared_in_the_derivative(dtype, condition, rtol):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=shape))[0] for shape in [(20, 4), (4, 4)])
    A = (left * np.geomspace(1 / condition, 1, 4) @ right).astype(dtype)

    found = jax.jacobian(lambda b: jl.least_squares(linear, np.zeros(4, dtype), (A, b)).x)(A.sum(1))

    expected = np.linalg.pinv(np.float64(A))
    np.testing.assert_allclose(found, expected, atol=rtol * abs(expected).max())


@pytest.mark.slow
def test_a_bundle_adjustment_is_matrix_free_and_reaches_scipys_value():
    fit = fits.bundle(10, 700)
    solve = jax.jit(lambda x0: jl.least_squares(fit.residual, x0, fit.args)).lower(fit.x0).compile()

    result = solve(fit.x0)

    best = least_squares.in_scipy(fit, is_large=True, is_batch=False)(1e-10)
    assert result.converged
    assert result.value == pytest.approx(float(np.sum(fit.residual(best, *fit.args) ** 2)) / 2, rel=1e-8)
    assert solve.memory_analysis().temp_size_in_bytes < 8 * fit.x0.size**2 / 2


@pytest.mark.slow
def test_matrix_free_steps_with_bounds_and_a_robust_loss():
    """A chain of springs, each pulled to a target."""
    target = 2 * np.sin(np.arange(1500) / 40) + np.random.default_rng(0).standard_t(2, 1500)

    def residual(x):
        return x - target, 3 * jnp.diff(x)

    x = jl.least_squares(residual, np.zeros(1500), loss=SoftL1(), term=jl.terms.Box(-1, 1)).x

    gradient = jax.grad(lambda x: sum(jnp.sum(jnp.sqrt(1 + r**2)) for r in residual(x)))(x)
    assert np.sum(abs(x) == 1) > 100
    np.testing.assert_allclose(np.clip(x - gradient, -1, 1), x, atol=1e-6)


@pytest.mark.parametrize("size", [200, 700])
def test_a_boundary_value_problem_that_is_too_ill_conditioned_for_conjugate_gradients(size):
    t = np.linspace(0, 1, size + 2)[1:-1]

    result = jl.least_squares(lambda u: jnp.diff(jnp.pad(u, 1), 2) / t[0] ** 2 + 1, np.zeros(size))

    np.testing.assert_allclose(result.x, t * (1 - t) / 2, atol=1e-8)
    assert result.steps < 30


@pytest.mark.parametrize("size", [3, 20])
def test_a_gpu_is_asked_for_no_square_buffer_of_the_jacobians_height(size):
    def fit(A):
        return jl.least_squares(linear, jnp.zeros(size), (A, 1.0), tol=1e-6).x

    program = jax.jit(jax.vmap(fit)).trace(np.ones((7, 1000, size))).lower(lowering_platforms=("cuda",)).as_text()

    assert "7x1000x" in program and "1000x1000" not in program


@given(size=st.sampled_from([1, 2, 5]), seed=st.integers(0, 10**6), rank=st.integers(1, 5))
def test_the_small_factorisations_match_lapack(size, seed, rank):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(9, rank)) @ rng.normal(size=(rank, size))

    triangle = jax.jit(gram_schmidt)(np.vstack([A.T, np.ones(9)]))[:-1]
    images, vectors = jax.jit(jacobi)(triangle)

    np.testing.assert_allclose(np.sort(np.linalg.norm(images, axis=1))[::-1], np.linalg.svdvals(A), atol=1e-7)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(size), atol=1e-12)
    np.testing.assert_allclose(vectors @ triangle, images, atol=1e-12)
