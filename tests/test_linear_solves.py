"""The backward solves, against NumPy on systems whose variables are badly scaled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_lite as jl
from jaxopt_lite._linalg import checked
from jaxopt_lite._linalg.equilibration import equilibrating_scale
from jaxopt_lite._linalg.factor import Structure, factor
from jaxopt_lite._linalg.operators import Dense, Operator
from jaxopt_lite._linalg.small import eliminate
from tests.common import Quadratic, quadratic

DTYPES = pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-8), (np.float32, 1e-3)])
N = 300  # beyond the size up to which the matrix is formed
COUPLINGS = {
    "dense": Quadratic.random(0, N).H,
    "chain": 2.1 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1),
    "none": np.eye(N),
}


@jax.jit
def directly(A, b):
    return checked.solve_semidefinite(Dense(A), b, float(jnp.finfo(b.dtype).eps))


@jax.jit
def iteratively(A, b):
    return checked.solve_semidefinite(
        Operator.symmetric(lambda v: A @ v), b, float(jnp.finfo(b.dtype).eps), None, len(b)
    )


@jax.jit
def gradient_of_projection(a, term):
    """Differentiate the second entry of the projection of ``a``."""
    return jax.grad(lambda a: jl.minimize(lambda x: jnp.sum((x - a) ** 2) / 2, jnp.zeros_like(a), term=term).x[1])(a)


@DTYPES
@pytest.mark.parametrize("coupling", COUPLINGS)
@pytest.mark.parametrize("scale", [np.geomspace(1e-3, 1e3, N), np.r_[1e5, np.ones(N - 1)]], ids=["spread", "outlier"])
def test_conjugate_gradients_are_invariant_to_the_scaling(scale, coupling, dtype, rtol):
    B = COUPLINGS[coupling]
    b = np.random.default_rng(0).normal(size=N)

    x = iteratively((B * scale * scale[:, None]).astype(dtype), (b * scale).astype(dtype))

    expected = np.linalg.solve(B, b)
    np.testing.assert_allclose(x * scale, expected, atol=rtol * abs(expected).max())


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_well_scaled_variables_are_left_alone_even_if_some_are_fixed(coupling):
    free = np.arange(N) % 3 > 0

    scale = equilibrating_scale(lambda v: 1e9 * free * (COUPLINGS[coupling] @ (free * v)), jnp.zeros(N))

    np.testing.assert_array_equal(scale, 1)


@pytest.mark.slow(keep=["box"])
@pytest.mark.parametrize("term", [None, jl.terms.Box(-1e6, 1e6)], ids=["free", "box"])
def test_the_gradient_of_a_large_and_badly_scaled_problem(term):
    B = COUPLINGS["dense"]
    scale = np.geomspace(1e-3, 1e3, N)
    H, b = B * scale * scale[:, None], scale * np.cos(np.arange(N))

    gradient = jax.grad(lambda b: scale @ jl.minimize(quadratic, np.zeros(N), (H, b), term=term).x)(b)

    np.testing.assert_allclose(gradient * scale, np.linalg.solve(B, np.ones(N)), atol=1e-7)


@pytest.mark.slow(keep=["*-float32-*"])
@DTYPES
@pytest.mark.parametrize("small", [1e-3, 1e-5, 1e-14])
def test_a_variable_that_is_nearly_normal_to_a_sphere_is_not_taken_for_badly_scaled(small, dtype, rtol):
    a = np.r_[3, np.full(N - 1, small)]

    radius = np.linalg.norm(a)
    expected = (np.eye(N)[1] - a[1] * a / radius**2) / radius
    np.testing.assert_allclose(gradient_of_projection(a.astype(dtype), jl.terms.L2Ball(1)), expected, atol=rtol)


@pytest.mark.slow(keep=["float64-*"])
@DTYPES
def test_a_variable_that_equations_fix_is_not_taken_for_badly_scaled(dtype, rtol):
    A = np.stack([np.ones(N), np.arange(N) > 0]).astype(dtype)

    gradient = gradient_of_projection(np.ones(N, dtype), jl.terms.Affine(A, np.ones(2, dtype)))

    np.testing.assert_allclose(gradient, np.eye(N)[1] - A[1] / (N - 1), atol=rtol)


@DTYPES
@settings(max_examples=30, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**16), signs=st.lists(st.sampled_from([1, 1, 1, 0, -1]), min_size=6, max_size=6))
def test_a_direct_solve_has_the_least_norm_for_any_signs_of_the_eigenvalues(dtype, rtol, seed, signs):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(6, 6)))[0]
    scale = 10 ** rng.uniform(-3, 3, 6)
    B = basis * (signs * rng.uniform(1, 3, 6)) @ basis.T
    b = B @ rng.normal(size=6)

    x = directly((B * scale * scale[:, None]).astype(dtype), (b * scale).astype(dtype))

    sizes = np.sqrt(abs(np.diag(B))) + (not any(signs))
    expected = np.linalg.pinv(B / sizes / sizes[:, None], 1e-10) @ (b / sizes) / sizes
    np.testing.assert_allclose(x * scale, expected, atol=rtol * abs(expected).max())


@DTYPES
@pytest.mark.parametrize("variables", [4, 40])
@pytest.mark.parametrize("structure", [Structure.SEMIDEFINITE, Structure.SYMMETRIC, Structure.GENERAL])
def test_a_factor_has_numpys_rank_inertia_and_solution(structure, variables, dtype, rtol):
    """The least eigenvalue of the reduced Hessian is positive, zero or negative."""
    rng = np.random.default_rng(0)
    rows = 2 * (structure is Structure.SYMMETRIC)
    basis = np.linalg.qr(rng.normal(size=(variables, variables)))[0]
    J = basis[:, variables - rows :].T
    mixing = basis if structure is Structure.GENERAL else np.eye(variables + rows)

    def matrix(least):
        H = basis * np.append(least, np.linspace(1, 2, variables - 1)) @ basis.T - 3 * J.T @ J
        return np.block([[H, J.T], [J, np.zeros((rows, rows))]]) @ mixing

    def factored(A, b):
        found = factor(Dense(A), structure, float(np.finfo(dtype).eps), variables)
        return found.is_singular, found.negatives(1e-3), found.solve(b).x, found.T.solve(b).x, found.uses_triangular

    A = np.stack([matrix(least) for least in (0.5, 0, -0.5)])
    b = rng.normal(size=variables + rows)
    is_singular, negatives, x, transposed, is_triangular = jax.jit(jax.vmap(factored, (0, None)))(
        A.astype(dtype), b.astype(dtype)
    )

    assert is_singular.tolist() == [False, True, False]
    assert negatives.tolist() == [rows, rows, rows + (structure is not Structure.GENERAL)]
    np.testing.assert_allclose(x[::2], np.linalg.solve(A[::2], b), atol=rtol)
    np.testing.assert_allclose(transposed[::2], np.linalg.solve(A[::2].mT, b), atol=rtol)
    assert is_triangular[0] == (variables > 32 or not rows)


def test_a_batch_of_second_derivatives_through_many_factors():
    """Batched triangular solves of this size can deadlock on two cores."""
    H = np.stack([Quadratic.random(seed, 40).H for seed in range(200)])

    def length(shift, H):
        return jnp.sum(jl.minimize(quadratic, np.zeros(40), (H + shift * np.eye(40), np.ones(40))).x ** 2)

    curvatures = jax.jit(jax.vmap(jax.grad(jax.grad(length)), (None, 0)))(0.0, H)

    np.testing.assert_allclose(curvatures, 6 * np.linalg.matrix_power(H, -4).sum((1, 2)), rtol=1e-6)


@given(seed=st.integers(0, 10**6))
def test_elimination_solves_the_free_equations(seed):
    H, b = Quadratic.random(seed)
    free = np.random.default_rng(seed).random(6) < 0.6
    expected = np.zeros(6)
    expected[free] = np.linalg.solve(H[free][:, free], b[free])

    np.testing.assert_allclose(jax.jit(eliminate)(H, b, free), expected, rtol=1e-9)
    assert np.isnan(jax.jit(eliminate)(-H, b, free))[free].all()
