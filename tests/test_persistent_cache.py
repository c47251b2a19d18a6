"""A second process finds every program of a solve in JAX's persistent cache."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, jaxopt_lite as jl
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
X, y = np.sin(np.arange(60.0).reshape(20, 3) ** 2), np.arange(20) % 2
def fun(w, X, y):
    return jnp.mean((X @ w - y) ** 2)
jl.minimize(fun, np.zeros(3), (X, y), term=jl.terms.L1(0.01))
jax.jit(jax.grad(lambda y: jl.minimize(fun, np.zeros(3), (X, y), solver=jl.LBFGS(), tol=1e-4).x[0]))(np.float32(y))
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    def hits_and_misses(hash_seed):
        settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": hash_seed}
        return map(int, subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | settings).split())

    (first_hits, first_misses), (hits, misses) = hits_and_misses("1"), hits_and_misses("2")

    assert first_misses >= 3
    assert (hits, misses) == (first_hits + first_misses, 0)
