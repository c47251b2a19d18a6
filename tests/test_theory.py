"""The guarantees hold at every step on random problems, and some problem comes close to each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from jaxopt_lite import theory
from tests.common import Quadratic, quadratic

seeds = st.integers(0, 10**6)
N, T = 6, 40
STEPS = np.arange(T + 1)
ROUNDING = 1e-13


def family(x, A, centre, shape):
    """A sum of Huber, square and cosine terms. Its minimum is 0, at the centre."""
    r = A @ (x - centre)
    huber = jnp.where(abs(r) <= 1, r**2 / 2, abs(r) - 0.5)
    return jnp.sum(shape[0] * huber + shape[1] * r**2 / 2 + shape[2] * (1 - jnp.cos(r)))


def identity(x):
    return x


gradients = jax.jit(jax.vmap(jax.grad(family), (0, None, None, None)))


class Run:
    """T steps of 1/L from 0. A run that reaches a fixed point early stays there."""

    def __init__(self, method, A, centre, shape):
        args = A, np.asarray(centre, float), np.asarray(shape, float)
        singular = np.linalg.svd(A, compute_uv=False)
        self.L, self.sigma = sum(shape) * singular[0] ** 2, shape[1] * singular[-1] ** 2
        result = jl.minimize(family, np.zeros(N), args, solver=method(1 / self.L), tol=0, max_steps=T, history=identity)
        rows = np.minimum(STEPS, int(result.steps))
        self.gaps = np.asarray(result.history.value)[rows]
        self.distance = np.linalg.norm(centre)
        self.slopes = np.linalg.norm(gradients(np.asarray(result.history.recorded)[rows], *args), axis=1)

    @staticmethod
    def random(method, seed, kinds):
        rng = np.random.default_rng(seed)
        centre = rng.normal(size=N) * 10 ** rng.uniform(-1, 2)
        return Run(method, rng.normal(size=(N, N)), centre, rng.uniform(0.01, 1, 3) ** 2 * kinds)

    @staticmethod
    def on_a_ramp(method, distance):
        """Huber's function, on which these methods are slowest (Drori and Teboulle, 2014)."""
        return Run(method, np.eye(N), distance * np.eye(N)[0], [1, 0, 0])


@given(seed=seeds)
def test_the_least_gradient_without_convexity(seed):
    run = Run.random(jl.GradientDescent, seed, [1, 0, 1])

    assert np.all(-np.diff(run.gaps) >= run.slopes[:-1] ** 2 / (2 * run.L) - ROUNDING * run.gaps[0])
    assert np.all(np.minimum.accumulate(run.slopes) <= theory.gradient_norm_bound(STEPS, L=run.L, gap=run.gaps[0]))


@given(seed=seeds)
def test_the_convex_bound(seed):
    run = Run.random(jl.GradientDescent, seed, [1, 0, 0])

    assert np.all(run.gaps <= theory.convex_bound(STEPS, L=run.L, distance=run.distance))


@given(seed=seeds)
def test_the_strongly_convex_bound(seed):
    run = Run.random(jl.GradientDescent, seed, [1, 1, 0])

    assert np.all(run.gaps <= theory.strongly_convex_bound(STEPS, L=run.L, sigma=run.sigma, gap=run.gaps[0]))


@given(seed=seeds)
def test_the_accelerated_bound(seed):
    run = Run.random(jl.ProximalGradient, seed, [1, 0, 0])

    assert np.all(run.gaps <= theory.accelerated_bound(STEPS, L=run.L, distance=run.distance))


def test_each_gradient_bound_is_nearly_reached():
    short, long = (Run.on_a_ramp(jl.GradientDescent, distance) for distance in (T + 1, 2 * T + 1))
    narrow = Run(jl.GradientDescent, np.diag([0.1, 1, 1, 1, 1, 1]), np.eye(N)[0], [0, 1, 0])
    fast = Run.on_a_ramp(jl.ProximalGradient, T**2 / 3)

    shares = [
        short.slopes.min() / theory.gradient_norm_bound(T, L=1, gap=short.gaps[0]),
        long.gaps[T] / theory.convex_bound(T, L=1, distance=long.distance),
        narrow.gaps[T] / theory.strongly_convex_bound(T, L=1, sigma=0.01, gap=narrow.gaps[0]),
    ]
    np.testing.assert_allclose(shares, [np.sqrt(41 / 81), 40 / 81, 0.99**T])
    assert 1 / 4 < fast.gaps[T] / theory.accelerated_bound(T, L=1, distance=fast.distance) <= 1


@given(seed=seeds)
def test_the_mirror_bound(seed):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(N, N))
    best = rng.dirichlet(np.full(N, 0.3))
    centre = np.full(N, 1 / N)
    L = np.abs(A.T @ A).max()  # smoothness in the 1-norm, and so relative to the entropy, by Pinsker's inequality
    keywords = {"solver": jl.MirrorDescent(step=1 / L), "term": jl.terms.Simplex(), "tol": 0, "max_steps": T}
    gaps = jl.minimize(family, centre, (A, best, np.array([0.0, 1, 0])), history=True, **keywords).history.value
    divergence = jl.bregman(jl.mirror.Entropy().potential, best, centre)

    assert divergence == pytest.approx(scipy.special.rel_entr(best, centre).sum())
    assert divergence <= np.log(N)
    assert np.all(gaps <= theory.mirror_bound(STEPS, L=L, divergence=divergence))


@given(epsilon=st.floats(1e-6, 0.9))
def test_steps_needed_inverts_the_bounds(epsilon):
    linear = theory.steps_needed(theory.strongly_convex_bound, epsilon, L=1e9, sigma=1, gap=1)

    assert linear == np.ceil(np.log(epsilon) / np.log1p(-1e-9))
    assert theory.steps_needed(theory.mirror_bound, epsilon, L=np.pi, divergence=1) == np.ceil(np.pi / epsilon)


def test_the_edges_of_the_bounds():
    assert theory.steps_needed(theory.convex_bound, 1e-9, L=1, distance=0) == 0
    assert theory.strongly_convex_bound([0, 1], L=2, sigma=2, gap=3).tolist() == [3, 0]
    assert jax.jit(jax.grad(lambda L: theory.accelerated_bound(1, L=L, distance=2)))(1.0) == 2


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-14), (np.float32, 1e-6)])
@given(seed=seeds)
def test_curvature_is_exact_for_a_quadratic(dtype, atol, seed):
    H, b = map(dtype, Quadratic.random(seed))

    np.testing.assert_allclose(theory.curvature(quadratic, b, (H, b)), [1 / 30, 1], atol=atol)
    np.testing.assert_allclose(theory.curvature(quadratic, b, (-H, b)), [-1, 1], atol=atol)


def diagonal(x, weights):
    return jnp.sum(weights * x**2) / 2


@pytest.mark.default_precision
@pytest.mark.parametrize("weights", [np.geomspace(1e-6, 1, 3000), np.full(3000, 2.0), np.repeat([0, 1.0], 1500)])
def test_curvature_of_many_variables(weights):
    found = theory.curvature(diagonal, np.ones(3000), (weights,))

    np.testing.assert_allclose(found, [weights.min(), weights.max()], atol=1e-5 * weights.max())


def test_bregman_on_a_pytree_and_on_the_edge_of_the_domain():
    def f(tree):
        return jnp.sum(tree["a"] ** 2) + jnp.abs(tree["b"]) ** 2

    assert jl.bregman(f, {"a": np.array([1, 2]), "b": 1j}, {"a": np.array([4.0, 6]), "b": 2}) == pytest.approx(30)
    x, z = np.array([0, 0, 1]), np.array([0, 0.5, 0.5])
    assert jl.bregman(jl.mirror.Entropy().potential, x, z) == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.convex_bound(-1, L=1, distance=1), "steps must be"),
        (lambda: theory.convex_bound(1, L=0, distance=1), "L must be positive"),
        (lambda: theory.strongly_convex_bound(1, L=1, sigma=2, gap=1), "sigma / L must be at most 1"),
        (lambda: theory.steps_needed(theory.strongly_convex_bound, 0.1, L=1, sigma=0, gap=1), "still above"),
        (lambda: theory.steps_needed(theory.convex_bound, 0, L=1, distance=1), "epsilon must be"),
        (lambda: jl.bregman(jnp.sum, np.ones(2), np.ones(3)), "same structure and shapes"),
    ],
)
def test_bad_constants_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
