"""Every solver gives the same answer eagerly, under ``jit`` and under ``vmap``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxopt_lite as jl
from tests.common import SOLVERS, each, softplus_data, softplus_sum


@pytest.mark.slow(keep=["lbfgs"])
@each(SOLVERS)
def test_eager_jit_and_vmap_agree_with_scipy(solver):
    A, b = map(np.stack, zip(*map(softplus_data, range(3)), strict=True))

    def solution(A, b):
        return jl.minimize(softplus_sum, jnp.zeros(5), (A, b), solver=solver).x

    batch = jax.vmap(solution)(A, b)
    np.testing.assert_allclose(jax.jit(solution)(A[0], b[0]), solution(A[0], b[0]), atol=1e-12)
    for member, *args in zip(batch, A, b, strict=True):
        reference = scipy.optimize.root(jax.jit(jax.grad(softplus_sum)), np.zeros(5), tuple(args), tol=1e-13).x
        np.testing.assert_allclose(member, reference, atol=1e-7)
        np.testing.assert_allclose(solution(*args), reference, atol=1e-7)
