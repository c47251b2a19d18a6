"""Functions that return results and models survive ``jax.export``."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxopt_lite as jl
from tests.common import each

X = np.random.default_rng(0).normal(size=(12, 2))
WORDS = np.where(X[:, 0] > 0, "yes", "no")
FUNCTIONS = {
    "result": lambda c: jl.minimize(lambda x: jnp.cosh(x["a"] - c), {"a": 0.0}, tol=1e-6, max_steps=20, history=True),
    "risk": lambda c: jl.risk.fit(
        pd.DataFrame(X, columns=["a", "b"]), WORDS, loss=jl.losses.Logistic(), penalty=jl.terms.SquaredL2(c)
    ),
    "svm": lambda c: jl.svm.fit(X, WORDS, C=c, kernel=jl.kernels.RBF(0.5)),
}


@pytest.mark.slow(keep=["result"])
@each(FUNCTIONS)
def test_a_serialised_function_gives_the_same(function):
    restored = jax.export.deserialize(jax.export.export(jax.jit(function))(np.float64(1)).serialize())

    found, expected = restored.call(np.float64(2)), jax.jit(function)(np.float64(2))

    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for leaf, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(leaf, other, atol=1e-9)
