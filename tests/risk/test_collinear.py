"""Nearly collinear columns leave a direction that Newton's damping hides, but along which the risk still falls."""

import jax
import numpy as np
import pytest

import jaxopt_lite as jl

pytestmark = pytest.mark.default_precision


def design(difference):
    """Two columns, and the vector by a multiple of which they differ."""
    a, b = np.random.default_rng(0).normal(size=(2, 120))
    return np.float32(np.c_[a, a + difference * b]), np.float32(b)


def test_an_eager_fit_finds_the_huge_coefficients():
    np.testing.assert_allclose(jl.risk.fit(*design(1e-4)).coef, [-1e4, 1e4], rtol=1e-3)


def ridge_path(X, y, scales):
    return jl.risk.path(X, y, penalty=jl.terms.SquaredL2(), scales=scales).result.converged[-1]


@pytest.mark.parametrize(
    "converges",
    [
        lambda X, y: jl.risk.fit(X, y).result.converged,
        lambda X, y: jl.risk.fit(X, y + y[::-1] > 0, loss=jl.losses.Logistic()).result.converged,
        lambda X, y: ridge_path(X, y, [1, 0]),
    ],
    ids=["squared", "logistic", "path"],
)
def test_a_traced_fit_claims_collinear_columns_but_not_nearly_collinear_ones(converges):
    converges = jax.jit(converges)

    assert converges(*design(0)) and converges(*design(0.1))
    assert not converges(*design(1e-5))


def test_a_path_with_only_the_gram_matrix_does_not_claim_them_either():
    converges = jax.jit(ridge_path)

    assert converges(*design(0.1), np.float32([1, 0]))
    assert not converges(*design(1e-5), np.float32([1, 0]))
