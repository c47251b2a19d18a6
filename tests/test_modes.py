"""Functions that have only some modes of differentiation, against the same functions with all of them."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.integrate import solve_ivp

import jaxopt_lite as jl
from benchmarks import fits
from tests.common import central_difference, each

T = np.linspace(0, 2, 8)
Y = 2 * np.exp(-0.7 * T) + 0.05 * np.sin(7 * T)


def by_loop(z):
    """Taylor's series."""

    def add(state):
        k, term, total = state
        return k + 1, term * z / k, total + term

    return jax.lax.while_loop(lambda s: jnp.any(abs(s[1]) > 1e-20), add, (1, jnp.ones_like(z), jnp.zeros_like(z)))[2]


@jax.custom_vjp
def by_callback(z):
    return jax.pure_callback(np.exp, z, z)


by_callback.defvjp(
    lambda z: (by_callback(z), z), lambda z, g: (jax.pure_callback(lambda z, g: np.exp(z) * g, z, z, g),)
)

EXPONENTIALS = {"forward": by_loop, "reverse once": by_callback}


def residual(p, y, exp):
    return p[0] * exp(-p[1] * T) - y


def squares(p, y, exp):
    return jnp.sum(residual(p, y, exp) ** 2) / 2


@pytest.fixture(scope="module")
def truth():
    """The solution, its standard errors, and its Jacobian in the data."""

    def fit(y):
        return scipy.optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), T, y, xtol=1e-15, ftol=1e-15)

    x, matrix = fit(Y)
    return x, np.sqrt(np.diag(matrix)), central_difference(lambda y: fit(y)[0], Y, 1e-3)


@pytest.mark.slow(keep=["forward"])
@each(EXPONENTIALS)
def test_least_squares_with_its_errors_and_derivatives(exp, truth):
    x, errors, jacobian = truth

    def solution(y):
        return jl.least_squares(residual, np.ones(2), (y, exp)).x

    result = jl.least_squares(residual, np.ones(2), (Y, exp))

    np.testing.assert_allclose(result.x, x, rtol=1e-7)
    np.testing.assert_allclose(jl.covariance(residual, result, (Y, exp)).standard_errors, errors, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda y: solution(y)[1])(Y), jacobian[1], atol=1e-5)
    np.testing.assert_allclose(jax.jvp(solution, (Y,), (T,))[1], jacobian @ T, atol=1e-5)


@pytest.mark.slow(keep=["forward-Newton"])
@pytest.mark.parametrize(
    ("name", "solver"),
    [("forward", "Newton"), ("forward", "LBFGS"), ("reverse once", "NewtonCG"), ("reverse once", "ProximalGradient")],
)
def test_other_solvers_and_the_inverse_hessian(name, solver, truth):
    args, (x, *_) = (Y, EXPONENTIALS[name]), truth

    result = jl.minimize(squares, np.ones(2), args, solver=getattr(jl, solver)())

    np.testing.assert_allclose(result.x, x, rtol=1e-7)
    expected = np.linalg.inv(jax.hessian(squares)(x, Y, jnp.exp))
    np.testing.assert_allclose(jl.covariance(squares, result, args).matrix, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.default_precision
def test_differences_in_float32_with_a_bound():
    def solution(a):
        return jl.minimize(lambda x: jnp.sum(by_callback(x) - a * x), jnp.zeros(2), term=jl.terms.Box(upper=1)).x.sum()

    np.testing.assert_allclose(jax.grad(solution)(jnp.array([2.0, 5.0])), [0.5, 0], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("diff", [jl.Implicit(), jl.Unrolled()], ids=["implicit", "unrolled"])
def test_a_loop_that_only_a_parameter_enters(diff):
    def solution(a):
        return jl.minimize(lambda x: (x - by_loop(a)) ** 2, 0.0, tol=1e-10, diff=diff, max_steps=8).x

    assert jax.grad(solution)(1.0) == pytest.approx(np.e)


@pytest.mark.slow
def test_a_derivative_that_needs_a_third_one_is_nan():
    assert np.isnan(jax.grad(jax.grad(lambda a: jl.minimize(lambda x: by_callback(x) - a * x, 0.0).x))(2.0))


def test_a_callback_with_no_rule_for_vmap_runs_once_a_jacobian():
    calls, t = [], np.linspace(0, 1, 20)

    def check(p):
        calls.append(p)
        return np.True_

    def fitted(p):
        return jax.pure_callback(check, np.True_, jax.lax.stop_gradient(p)) * (jnp.polyval(p, t) - np.cos(t))

    result = jl.least_squares(fitted, jnp.zeros(6), tol=1e-9)

    np.testing.assert_allclose(result.x, np.polyfit(t, np.cos(t), 5), atol=1e-6)
    assert len(calls) <= result.evaluations / 3


@pytest.mark.slow
def test_batches_in_forward_mode():
    def loss(x, rows):
        return jnp.mean(by_loop(x) - rows * x)

    result = jl.minimize_stochastic(loss, 0.0, np.arange(1.0, 6.0), key=jax.random.key(0), batch_size=5, tol=1e-7)

    assert result.x == pytest.approx(np.log(3))


@pytest.mark.parametrize("fun", [lambda x: jax.pure_callback(np.cosh, x, x), lambda x: by_loop(by_callback(x))])
def test_no_mode_at_all_is_refused_before_anything_compiles(fun, compilations):
    refusal = pytest.raises(TypeError, match=r"neither in reverse mode nor in forward mode.*custom_vjp")

    with refusal, jax.check_tracer_leaks(False):  # That check replaces an error in a derivative with its own.
        jl.minimize(fun, np.zeros(()))

    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("adjoint", ["ForwardMode", "RecursiveCheckpointAdjoint"])
def test_an_ode_fit_agrees_with_scipy(adjoint):
    fun, x0, (observed,) = fits.ode(getattr(diffrax, adjoint)())

    def by_scipy(observed):
        def residual(k):
            def field(t, y):
                return (k[0] - k[1] * y[1]) * y[0], (k[2] * y[0] - k[3]) * y[1]

            return (
                solve_ivp(field, (0, 10), [2, 1], "DOP853", fits.TIMES, rtol=1e-13, atol=1e-13).y.T - observed
            ).ravel()

        x = scipy.optimize.least_squares(residual, x0).x
        for _ in range(6):  # Gauss–Newton steps, past where values can tell points apart
            jacobian = central_difference(residual, x, 1e-5)
            x = x - np.linalg.lstsq(jacobian, residual(x))[0]
        return x, np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian)) * np.sum(residual(x) ** 2) / (60 - 4))

    def first_rate(observed):
        result = jl.least_squares(fun, x0, (observed,))
        return result.x[0], result

    gradient, result = jax.grad(first_rate, has_aux=True)(observed)

    (x, errors), move = by_scipy(observed), 1e-3 * np.random.default_rng(0).normal(size=observed.shape)
    np.testing.assert_allclose(result.x, x, rtol=1e-6)
    np.testing.assert_allclose(jl.covariance(fun, result, (observed,)).standard_errors, errors, rtol=1e-6)
    change = (by_scipy(observed + move)[0] - by_scipy(observed - move)[0]) / 2
    assert np.sum(gradient * move) == pytest.approx(
        change[0], abs=1e-6 * np.linalg.norm(gradient) * np.linalg.norm(move)
    )
