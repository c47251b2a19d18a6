"""Batched triangular solves can deadlock on two cores. A process of its own turns a hang into a failure."""

import subprocess
import sys

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, jaxopt_lite as jl

jax.config.update("jax_enable_x64", True)
rng, t = np.random.default_rng(0), np.linspace(0, 5, 60)
y = np.sin(t) + 0.1 * rng.normal(size=60)

def likelihood(p):
    factor = jnp.linalg.cholesky(jnp.exp(p[0] - (t[:, None] - t) ** 2 * jnp.exp(-p[1])) + jnp.exp(p[2]) * jnp.eye(60))
    z = jax.scipy.linalg.solve_triangular(factor, y - p[3], lower=True)
    return z @ z / 2 + jnp.sum(jnp.log(jnp.diagonal(factor)))

results = jax.vmap(lambda p: jl.minimize(likelihood, p, term=jl.terms.Box(-6, 4)))(rng.normal(size=(12, 4)))
assert results.converged.all() and np.ptp(results.value) < 1e-8, results
"""


def test_a_batch_of_gaussian_process_fits_ends():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)
