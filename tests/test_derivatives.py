"""The derivative rule, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jl
from benchmarks import bilevel
from benchmarks.objectives import chained_rosenbrock
from jaxopt_lite.terms import L1, Affine, Box, BoxHyperplane, NonNegative, NuclearNorm, Simplex
from tests.common import SOLVERS, Quadratic, central_difference, quadratic


class Ball(jl.terms.Term):
    """A user's set. It is curved, so the Jacobian of its prox is not a projector."""

    radius: float

    def value(self, x):
        return jnp.where(jnp.linalg.norm(x) <= self.radius, 0.0, jnp.inf)

    def prox(self, x, step):
        return x * self.radius / jnp.sqrt(jnp.maximum(x @ x, self.radius**2))


TERMS = {
    "free": lambda p: None,
    "l1": lambda p: L1(p),
    "box": lambda p: Box(-p, 2 * p),
    "non_negative": lambda p: NonNegative(),
    "simplex": lambda p: Simplex(4 * p),
    "box_plane": lambda p: BoxHyperplane(-p, 3 * p, jnp.array([1, 2, -1, 0.5]) + p, p),
    "ball": lambda p: Ball(p),
    "affine": lambda p: Affine(MIXING[:2] + p, [p, 1]),
}
ALL_SOLVERS = SOLVERS | {
    "fixed": jl.GradientDescent(0.2),
    "fista": jl.ProximalGradient(0.2),
    "marquardt": jl.LevenbergMarquardt(),
}
PAIRS = [
    *((solver, "free") for solver in ALL_SOLVERS if solver not in ("backtracking", "exact", "fixed", "fista")),
    ("lbfgs", "non_negative"),
    ("marquardt", "box"),
    *(("proximal", term) for term in TERMS if term != "free"),
    ("entropy", "simplex"),
]
ALL_SOLVERS["entropy"] = jl.MirrorDescent()
THETA = np.array([0.9, 1.3, 0.6])
MIXING = np.eye(4) + 0.2 * np.random.default_rng(0).normal(size=(4, 4))


def outputs(theta, solver, term, x0=0.1, **keywords):
    """x, value and aux of a solve that theta enters as an argument, through a closure and through the term."""

    def residual(x, scale):
        misfit = MIXING @ x + 0.3 * jnp.sin(theta[1] * x) - scale * jnp.array([3, -2, 0.2, 1.5])
        return jnp.append(misfit, 0.3 * x[0] * x[3]), theta[1] * x[0] ** 2

    start = jnp.full(4, x0)
    result = jl.least_squares(
        residual, start, (theta[0],), solver=solver, term=term(theta[2]), has_aux=True, **keywords
    )
    return jnp.append(result.x, jnp.array([result.value, result.aux]))


@pytest.mark.slow(keep=["lbfgs-free", "proximal-l1"])
@pytest.mark.parametrize(("solver", "term"), PAIRS)
def test_every_solver_and_term_in_both_modes_and_at_second_order(solver, term):
    def function(theta):
        return outputs(theta, ALL_SOLVERS[solver], TERMS[term], tol=1e-12)

    @jax.jit
    def derivatives(theta):
        def first(theta):
            value, pullback = jax.vjp(function, theta)
            reverse = jax.vmap(pullback)(jnp.eye(6))[0]
            return (value, reverse), (value, reverse)

        (forward, second), (value, reverse) = jax.jacfwd(first, has_aux=True)(theta)
        return value, forward, reverse, second

    _, forward, reverse, second = derivatives(THETA)

    expected = central_difference(lambda t: derivatives(t)[0], THETA, 1e-5)
    np.testing.assert_allclose(forward, expected, atol=2e-6)
    np.testing.assert_allclose(reverse, expected, atol=2e-6)
    np.testing.assert_allclose(second, central_difference(lambda t: derivatives(t)[2], THETA, 1e-5), atol=2e-5)


UNROLLED = [("fixed", "free"), ("wolfe", "free"), ("lbfgs", "box"), ("bfgs", "free"), ("newton", "free")]
UNROLLED += [("newton_cg", "free"), ("marquardt", "box"), ("proximal", "l1"), ("fista", "simplex")]


@pytest.mark.slow(keep=["wolfe-free"])
@pytest.mark.parametrize(("solver", "term"), UNROLLED)
def test_unrolled_is_the_derivative_of_the_finite_run(solver, term):
    def function(theta):
        x0 = theta[3] * jnp.array([1, 2, -3, 0.5])
        return jnp.sum(
            jnp.sin(outputs(theta, ALL_SOLVERS[solver], TERMS[term], x0, tol=0, max_steps=3, diff=jl.Unrolled()))
        )

    both, theta = jax.jit(jax.value_and_grad(function)), np.append(THETA, 0.15)

    np.testing.assert_allclose(both(theta)[1], central_difference(lambda t: both(t)[0], theta, 1e-6), atol=1e-7)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_unrolled_reaches_the_start_and_the_step_even_from_a_fixed_point(mode):
    def final(p):
        solver = jl.GradientDescent(p[1])
        return jl.minimize(lambda x: (x - p[2]) ** 2 / 2, p[0], solver=solver, tol=0, max_steps=9, diff=jl.Unrolled()).x

    jacobian = jax.jit(mode(final))
    for x0 in 5.0, 2.0:
        expected = [0.9**9, -9 * 0.9**8 * (x0 - 2), 1 - 0.9**9]
        np.testing.assert_allclose(jacobian(jnp.array([x0, 0.1, 2.0])), expected, atol=1e-12)


@pytest.mark.slow
def test_unrolled_ignores_rejected_trials_outside_the_domain():
    def solution(a):
        return jl.minimize(lambda x: a * x - jnp.sqrt(x), 1.0, solver=jl.LBFGS(), max_steps=50, diff=jl.Unrolled()).x

    np.testing.assert_allclose(jax.vmap(jax.grad(solution))(jnp.array([2.0, 4.0])), [-1 / 16, -1 / 128], rtol=1e-6)


@pytest.mark.slow
def test_a_low_rank_solution_at_second_order():
    target = np.diag([3.0, 3, 0, 0]) @ np.linalg.qr(MIXING)[0]

    def outputs(theta):
        def fun(x):
            return jnp.sum((1 + abs(MIXING)) * (x - target - theta[0] * MIXING) ** 2) / 2

        result = jl.minimize(fun, jnp.zeros((4, 4)), term=NuclearNorm(theta[1]), tol=1e-12)
        return jnp.append(result.x, result.value)

    def first(theta):
        value, tangent = jax.jvp(outputs, (theta,), (jnp.array([1.0, 0.5]),))
        return jnp.stack([value, tangent])

    derivatives, theta = jax.jit(lambda t: jax.jvp(first, (t,), (jnp.array([1.0, 0.5]),))), np.array([0.0, 1.5])
    found, tangents = derivatives(theta)

    assert np.linalg.matrix_rank(found[0, :-1].reshape(4, 4), tol=1e-10) == 2
    expected = central_difference(lambda t: derivatives(t)[0], theta, 1e-5) @ [1, 0.5]
    np.testing.assert_allclose([found[1], tangents[1]], expected, atol=2e-6)


def test_an_ill_conditioned_jacobian():
    H = np.diag([1, 1e-3, 1e-6])
    jacobian = jax.jacrev(lambda b: jl.minimize(quadratic, jnp.zeros(3), (H, b)).x)(jnp.ones(3))

    np.testing.assert_allclose(jacobian, np.diag([1, 1e3, 1e6]), rtol=1e-10)


@pytest.mark.slow(keep=["envelope", "lasso"])
@pytest.mark.parametrize(
    ("solve", "at", "expected"),
    [
        (lambda t: jl.minimize(lambda x, t: (x - t) ** 2 + t**2, 0.0, (t,)), 3.0, [1, 6, 2]),
        (lambda t: jl.minimize(lambda x: (x - 3) ** 2 / 2, 0.0, term=L1(t)), 1.0, [-1, 2, -1]),
        (lambda t: jl.minimize(lambda x: (x - 3) ** 2 / 2, 0.0, term=L1(t)), 4.0, [0, 0, 0]),
        (lambda t: jl.minimize(lambda x: (x - 3) ** 2, 0.0, term=Box(upper=t)), 1.0, [1, -4, 2]),
    ],
    ids=["envelope", "lasso", "lasso_at_zero", "bound"],
)
def test_closed_forms_for_x_and_for_the_value_twice(solve, at, expected):
    def slopes(t):
        _, pullback = jax.vjp(lambda t: (lambda r: (r.x, r.value))(solve(t)), t)
        slope = pullback((0.0, 1.0))[0]
        return slope, (pullback((1.0, 0.0))[0], slope)

    curvature, firsts = jax.jit(jax.grad(slopes, has_aux=True))(at)

    np.testing.assert_allclose([*firsts, curvature], expected, atol=1e-7)


@pytest.mark.slow
def test_third_order_inside_scan():
    def nested_logs(t):
        return jax.lax.scan(lambda t, _: (jl.minimize(lambda x: jnp.exp(x) - t * x, 0.0).x, None), t, length=2)[0]

    def third(function):
        return jax.jit(jax.jacfwd(jax.grad(jax.grad(function))))(5.0)

    assert third(nested_logs) == pytest.approx(float(third(lambda t: jnp.log(jnp.log(t)))), rel=1e-7)


def test_the_slope_of_the_value_needs_no_linear_solve():
    def program(field):
        def output(b):
            return getattr(
                jl.minimize(quadratic, jnp.zeros(2), (jnp.eye(2), b), solver=jl.LBFGS(), tol=1e-8), field
            ).sum()

        return jax.jit(jax.grad(output)).lower(jnp.ones(2)).as_text()

    assert "syevd" in program("x")
    assert "syevd" not in program("value")


def test_a_solve_cut_short_has_a_nan_derivative_unless_it_is_trusted():
    def loss(a, on_failure):
        result = jl.minimize(
            lambda x: chained_rosenbrock(x - a), jnp.zeros(2), tol=1e-8, max_steps=2, on_failure=on_failure
        )
        return result.x[0] + result.value

    with pytest.warns(jl.ConvergenceWarning):
        assert np.isnan(jax.grad(loss)(1.0, "warn"))
    assert np.isnan(jax.jit(jax.jacfwd(loss), static_argnums=1)(1.0, "warn"))
    assert np.isfinite(jax.grad(loss)(1.0, "ignore"))


def test_history_has_no_implicit_derivative_and_says_so():
    def first_value(t):
        return jl.minimize(lambda x: (x - t) ** 2, 0.0, tol=1e-8, max_steps=5, history=True).history.value[0]

    assert np.isnan(jax.grad(first_value)(1.0))


@pytest.mark.parametrize("bad", [-1.0, np.nan], ids=["unbounded", "nan"])
def test_one_failure_in_a_batch_spoils_only_itself(bad):
    curvatures = np.linspace(1, 2, 100)
    curvatures[7] = bad

    results, own, shared = batch_with_derivatives(curvatures, 3.0)

    np.testing.assert_array_equal(results.converged, np.arange(100) != 7)
    np.testing.assert_allclose(own, np.where(results.converged, -3 / curvatures**2, np.nan), rtol=1e-7)
    assert shared == pytest.approx(np.sum(np.delete(1 / curvatures, 7)))


@jax.jit
def batch_with_derivatives(curvatures, weight):
    solve = jax.vmap(lambda c, w: jl.minimize(lambda x: c * x**2 / 2 - w * x, 1.0, solver=jl.LBFGS()), (0, None))
    x, pullback, results = jax.vjp(lambda *p: (lambda r: (r.x, r))(solve(*p)), curvatures, weight, has_aux=True)
    return results, pullback(jnp.ones_like(x))[0], pullback(jnp.where(results.converged, 1.0, 0))[1]


@pytest.mark.slow(keep=["direct"])
@pytest.mark.parametrize("n", [4, 300], ids=["direct", "matrix_free"])
def test_a_singular_system_works_if_it_is_consistent_and_is_nan_if_not(n):
    A = np.random.default_rng(0).normal(size=(2, n))
    _, pullback = jax.vjp(lambda b: jl.minimize(lambda x: jnp.sum((A @ x - b) ** 2), jnp.zeros(n)).x, jnp.ones(2))

    np.testing.assert_allclose(pullback(A[0])[0], [1, 0], atol=1e-9)  # the solution fixes A @ x
    assert np.isnan(pullback(np.eye(n)[0])[0]).all()  # but not x itself


def test_a_backward_solve_that_runs_out_of_steps_is_nan():
    H, b = Quadratic.random(0, n=300, condition=1e3)

    @jax.jit
    def gradient(diff):
        return jax.grad(lambda b: jl.minimize(quadratic, jnp.zeros(300), (H, b), tol=1e-6, diff=diff).x[0])(b)

    np.testing.assert_allclose(gradient(jl.Implicit(max_steps=1000)), np.linalg.inv(H)[0], atol=1e-7)
    assert np.isnan(gradient(jl.Implicit(max_steps=5))).all()


@pytest.mark.slow
def test_a_cotangent_that_is_normal_to_the_face_gives_zero():
    target = np.random.default_rng(0).normal(size=300) / 100

    def total(target):
        return (
            jl.minimize(lambda x: jnp.sum(jnp.cosh(x - target)), jnp.zeros(300), term=Simplex(), tol=1e-9).x.sum() / 3
        )

    np.testing.assert_allclose(jax.grad(total)(target), 0, atol=1e-12)


def hyper_gradient(problem, dtype):
    train, held_out = jax.tree.map(lambda a: a.astype(dtype), (problem.train, problem.held_out))

    def loss(log_weight):
        weight = jnp.exp(log_weight)
        term = L1(weight) if problem.lasso else None
        return problem.loss(
            jl.minimize(problem.fun, jnp.zeros(problem.size, dtype), (weight, *train), term=term).x, *held_out
        )

    return jax.jit(jax.grad(loss))


@pytest.mark.slow(keep=["lasso32"])
@pytest.mark.parametrize(
    ("build", "dtype", "weights", "rtol"),
    [
        (bilevel.logistic_regression, np.float64, [1e-5, 1e-4, 1e-3, 1e-2], 1e-4),
        (bilevel.logistic_regression, np.float32, [1e-3, 1e-2], 1e-2),
        (bilevel.lasso, np.float64, [1e-5, 1e-4, 1e-3, 1e-2, 1e-1], 1e-4),
        (bilevel.lasso, np.float32, [1e-3, 1e-2, 1e-1], 1e-2),
        (lambda weight: bilevel.denoising(100_000, weight), np.float64, [5.0], 1e-4),
    ],
    ids=["logistic", "logistic32", "lasso", "lasso32", "large"],
)
def test_hyperparameter_gradients_at_default_settings(build, dtype, weights, rtol):
    gradient = hyper_gradient(build(weights[0]), dtype)

    for weight in weights:
        assert gradient(dtype(np.log(weight))) == pytest.approx(build(weight).reference(), rel=rtol)


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_simplex_layer_trains_in_float32():
    rng = np.random.default_rng(0)
    H, truth = np.float32(Quadratic.random(0, n=8, condition=10).H), rng.normal(size=(5, 8))
    optimiser = optax.adam(0.05)

    @jax.vmap
    def layer(scores):
        return jl.minimize(quadratic, jnp.ones(8), (H, scores), term=Simplex()).x

    @jax.jit
    def step(weights, state, inputs):
        target = jax.nn.softmax(inputs @ truth)
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((layer(inputs @ w) - target) ** 2))(weights)
        update, state = optimiser.update(gradient, state)
        return weights + update, state, loss

    weights = jnp.asarray(rng.normal(size=(5, 8)) / 3)
    state, losses = optimiser.init(weights), []
    for inputs in rng.normal(size=(100, 64, 5)):
        weights, state, loss = step(weights, state, inputs)
        losses.append(loss)

    assert np.isfinite(weights).all()
    assert np.mean(losses[-10:]) < losses[0] / 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "origin", "within_reach"),
    [(np.float32, 1000, True), (np.float32, 2e4, False), (np.float64, 1.7e9, False)],
)
def test_a_nearly_singular_system_is_right_or_nan_in_both_modes(dtype, origin, within_reach):
    t = np.arange(31, dtype=dtype)

    def residual(p, y):
        return p[0] + p[1] * (origin + t) - y

    def slopes(y):
        start, settings = np.zeros(2, dtype), {"args": (y,), "on_failure": "ignore"}
        squared = jl.minimize(lambda p, y: jnp.sum(residual(p, y) ** 2) / 2, start, **settings)
        return squared.x[1], jl.least_squares(residual, start, **settings).x[1]

    for squared, factored in jax.jit(lambda y: [mode(slopes)(y) for mode in (jax.jacfwd, jax.jacrev)])(np.sin(t)):
        np.testing.assert_allclose(squared[:5], (t[:5] - 15) / 2480 if within_reach else np.nan, rtol=0.02)
        np.testing.assert_allclose(factored[:5], (t[:5] - 15) / 2480, rtol=0.02)


def test_infinite_curvature_on_a_pinned_variable_spoils_nothing():
    def solution(a):
        return jl.minimize(lambda x: x[0] + x[0] ** 1.5 + (x[1] - a) ** 2, np.ones(2), term=NonNegative(), tol=1e-9).x

    np.testing.assert_allclose(jax.jacfwd(solution)(2.0), [0, 1])
