"""Mirror descent and its maps, against closed forms and cvxpy."""

import math

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from jaxopt_lite.mirror import Burg, Entropy, Euclidean, PNorm
from jaxopt_lite.terms import L1, Box, L2Ball, NonNegative, Simplex
from tests.common import Quadratic, central_difference, each, quadratic

seeds = st.integers(0, 10**6)
CENTRE = np.full(6, 1 / 6)


def identity(x):
    return x


def iterates(solver, problem, x0=CENTRE):
    keywords = {"term": Simplex(), "tol": 0, "max_steps": 12, "history": identity}
    result = jl.minimize(quadratic, x0, tuple(problem), solver=solver, **keywords)
    return np.asarray(result.history.recorded)[: result.steps + 1]


def multiplicative(problem, steps, x=CENTRE):
    path = [x]
    for step in steps:
        weights = path[-1] * np.exp(-step * (problem.H @ path[-1] - problem.b))
        path.append(weights / weights.sum())
    return path


def decaying(t):
    return t / (1 + t**2)


@given(seed=seeds)
def test_euclidean_is_projected_gradient_step_for_step(seed):
    problem = Quadratic.random(seed)
    plain = iterates(jl.ProjectedGradient(0.1, accelerate=False), problem)

    np.testing.assert_allclose(iterates(jl.MirrorDescent(Euclidean(), 0.1), problem), plain, atol=1e-15)


@pytest.mark.parametrize(("step", "sizes"), [(0.7, [0.7] * 12), (decaying, decaying(np.arange(12)))])
@given(seed=seeds)
def test_entropy_is_the_multiplicative_update_from_the_rescaled_start(step, sizes, seed):
    problem, x0 = Quadratic.random(seed), np.array([5, 1, 1, 1e-30, 2, 1])
    found = iterates(jl.MirrorDescent(step=step), problem, x0)

    np.testing.assert_allclose(found, multiplicative(problem, sizes, x0 / 10), rtol=1e-6 if callable(step) else 1e-12)


def test_an_entry_that_underflows_comes_back():
    # The first step takes the first entry to exp(−1500). The gradient there is (−1500, 1500).
    problem = Quadratic(np.diag([3000.0, 3000, 0, 0, 0, 0]), np.array([1500, 1500, -1e9, -1e9, -1e9, -1e9]))
    path = iterates(jl.MirrorDescent(step=1.0), problem, np.array([0.75, 0.25, 1e-99, 1e-99, 1e-99, 1e-99]))

    np.testing.assert_array_equal(path[1:3, :2], [[0, 1], [1, 0]])


ENTROPY, BURG = (lambda z: cp.sum(-cp.entr(z) - z)), (lambda z: -cp.sum(cp.log(z)))
# Each map and term on a 2 × 3 array, with the potential, the penalty and the constraints for cvxpy.
STEPS = {
    "entropy_simplices": (Entropy(), Simplex([1, 3], axis=1), lambda z: (ENTROPY(z), [cp.sum(z, axis=1) == [1, 3]])),
    "entropy_orthant": (Entropy(), NonNegative(), lambda z: (ENTROPY(z), [])),
    "entropy_box": (Entropy(), Box(0.4, 0.7), lambda z: (ENTROPY(z), [z >= 0.4, z <= 0.7])),
    "burg_simplices": (Burg(), Simplex([1, 3], axis=1), lambda z: (BURG(z), [cp.sum(z, axis=1) == [1, 3]])),
    "burg_box": (Burg(), Box(0.4, 0.7), lambda z: (BURG(z), [z >= 0.4, z <= 0.7])),
    "p_norm": (PNorm(3), None, lambda z: (cp.pnorm(z, 3) ** 2 / 2, [])),
    "p_norm_l1": (PNorm(1.5), L1(2), lambda z: (cp.pnorm(z, 1.5) ** 2 / 2 + cp.sum(cp.abs(z)), [])),
    "p_norm_orthant": (PNorm(1.5), NonNegative(), lambda z: (cp.pnorm(z, 1.5) ** 2 / 2, [z >= 0])),
}


@each(STEPS)
def test_a_step_solves_the_mirror_subproblem(case):
    mirror, term, describe = case
    rng, z = np.random.default_rng(0), cp.Variable((2, 3))
    x, gradient = rng.uniform(0.2, 1, (2, 3)), rng.normal(scale=3, size=(2, 3))
    potential, constraints = describe(z)
    linear = cp.sum(cp.multiply(0.5 * gradient - np.asarray(jax.jit(jax.grad(mirror.potential))(x)), z))
    cp.Problem(cp.Minimize(potential + linear), constraints).solve(cp.SCS, eps_abs=1e-10, eps_rel=1e-10)
    step = jax.jit(lambda x, gradient: mirror.step(x, gradient, 0.5, term))

    np.testing.assert_allclose(step(x, gradient), z.value, atol=1e-7)
    np.testing.assert_allclose(step(x.astype(np.float32), gradient.astype(np.float32)), z.value, atol=1e-5)


def two_blocks(x, H, b, scale):
    return scale * (quadratic(x[0], H, b) + jnp.sum(x[1] * (jnp.log(x[1]) - b.reshape(2, 3))))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-7), (np.float32, 1e-4)])
@given(seed=seeds, scale=st.sampled_from([1e-10, 1, 1e10]))
def test_the_default_step_solves_on_a_simplex_and_the_orthant_at_any_scale(dtype, atol, seed, scale):
    H, b = Quadratic.random(seed)
    x0, term = [np.ones(6, dtype), np.zeros((2, 3), dtype)], [NonNegative(), Simplex(axis=1)]
    result = jl.minimize(two_blocks, x0, (dtype(H), dtype(b), dtype(scale)), solver=jl.MirrorDescent(), term=term)

    root = np.linalg.cholesky(H)
    assert result.converged
    np.testing.assert_allclose(result.x[0], scipy.optimize.nnls(root.T, np.linalg.solve(root, b))[0], atol=atol)
    np.testing.assert_allclose(result.x[1], scipy.special.softmax(b.reshape(2, 3), axis=1), atol=atol)


def test_burg_fits_a_poisson_model():
    rng = np.random.default_rng(0)
    A, truth = rng.uniform(size=(12, 3)), np.array([0.01, 1, 30])

    def fun(x):
        return jnp.sum(A @ x - A @ truth * jnp.log(A @ x))

    result = jl.minimize(fun, np.ones(3) / 3, solver=jl.MirrorDescent(Burg()), term=Simplex(truth.sum()), tol=1e-4)

    assert result.converged
    assert result.value == pytest.approx(float(fun(truth)), abs=1e-5)


def test_a_map_of_the_users_sees_the_shape_of_the_array():
    class LogDeterminant(jl.mirror.Map):
        def potential(self, x):
            return -jnp.linalg.slogdet(x)[1]

        def step(self, x, gradient, step_size, term):
            return jnp.linalg.inv(jnp.linalg.inv(x) + step_size * gradient)

    def fun(x):
        return jnp.sum(S * x) - 2 * jnp.sum(jnp.log(jnp.diag(jnp.linalg.cholesky(x))))

    S = Quadratic.random(0, n=3).H
    result = jl.minimize(fun, np.eye(3), solver=jl.MirrorDescent(LogDeterminant()), tol=1e-11)

    np.testing.assert_allclose(result.x, np.linalg.inv(S), atol=1e-7)


def test_the_search_in_burgs_step_is_differentiated():
    step = jax.jit(lambda theta: Burg().step(theta[:3], theta[3:6], theta[6], Simplex(theta[7])))
    theta = np.array([0.2, 0.5, 1, 3, -2, 0.1, 0.7, 2])

    np.testing.assert_allclose(jax.jit(jax.jacrev(step))(theta), central_difference(step, theta, 1e-6), atol=1e-8)


@pytest.mark.slow
def test_unrolled_reaches_the_start_the_step_and_the_total():
    def final(theta):
        keywords = {"term": Simplex(theta[2]), "tol": 0, "max_steps": 3, "diff": jl.Unrolled()}
        x0, solver = CENTRE + theta[0] * np.arange(6), jl.MirrorDescent(step=theta[1])
        return jl.minimize(quadratic, x0, tuple(Quadratic.random(0)), solver=solver, **keywords).x[1]

    both, theta = jax.jit(jax.value_and_grad(final)), np.array([0.1, 0.5, 2])

    np.testing.assert_allclose(both(theta)[1], central_difference(lambda t: both(t)[0], theta, 1e-6), atol=1e-8)


def test_a_diverging_step_ends_at_a_finite_point_with_advice():
    with pytest.warns(jl.ConvergenceWarning, match="NONFINITE.*smaller step"):
        result = jl.minimize(jnp.square, 1.0, solver=jl.MirrorDescent(PNorm(1.5), 100.0), tol=1e-6)

    assert result.x == 1


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tol", "atol"), [(np.float64, 1e-9, 1e-6), (np.float32, None, 1e-2)])
def test_the_hard_margin_classifier_is_the_default_solvers(dtype, tol, atol):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        y, weights = np.tile([-1, 1], 20), np.arange(40) % 7 > 0
        X = (rng.normal(size=(40, 3)) + 1.7 * y[:, None]).astype(dtype)
        ours, default = (
            jl.svm.fit(X, y, C=math.inf, sample_weight=weights, solver=solver, tol=tol)
            for solver in (jl.MirrorDescent(), None)
        )

        assert ours.result.converged
        np.testing.assert_array_equal(ours.support, default.support)
        np.testing.assert_allclose(ours.coef, default.coef, atol=atol)
        np.testing.assert_allclose(ours.intercept, default.intercept, atol=atol)
    with pytest.warns(jl.ConvergenceWarning, match="not separable"):
        jl.svm.fit(X, rng.permutation(y), C=math.inf, sample_weight=weights, solver=jl.MirrorDescent(), tol=tol)


@pytest.mark.parametrize(
    ("mirror", "x0", "term", "message"),
    [
        (Entropy(), [0.3, 0.7, 0], Simplex(), "cannot move an entry away from 0"),
        (Entropy(), [0, 5, 1], Simplex(), "cannot move an entry away from 0"),
        (Burg(), [1, -1, 1], NonNegative(), "cannot move an entry away from 0"),
        (Entropy(), [1, 1, 1], None, "needs Simplex, NonNegative or Box .* got no term"),
        (Burg(), [1, 1, 1], L2Ball(), "got L2Ball"),
        (PNorm(1.5), [1, 1, 1], Simplex(), "got Simplex"),
        (Entropy(), [1, 1, 1], Box(-1, 1), "goes below 0"),
        (Entropy, [1, 1, 1], Simplex(), "must be a map object"),
    ],
)
def test_what_a_map_cannot_do_is_refused(mirror, x0, term, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.minimize(jnp.sum, np.array(x0), solver=jl.MirrorDescent(mirror), term=term)


def test_an_entry_climbs_back_from_next_to_nothing():
    target, x0 = jnp.array([1, 0.5, 0.6, 0.3]), jnp.array([0.7, 0.25, 1e-138, 0.05])

    result = jl.minimize(lambda x: jnp.sum((x - target) ** 2), x0, solver=jl.MirrorDescent(), term=Simplex(), tol=1e-7)

    np.testing.assert_allclose(result.x, Simplex().project(target), atol=1e-6)
