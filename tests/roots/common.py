"""Equations that several test files use. Those of one table are one function, so that each solver compiles once."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lite as jl

SOLVERS = {"newton": jl.Newton(), "krylov": jl.NewtonKrylov(), "anderson": jl.Anderson()}
PRECISIONS = {"float32": np.float32, "float64": np.float64}


def signed_root(x, power):
    return jnp.sign(x) * abs(x) ** (1 / power)


SCALARS = {
    "cycling": lambda x: x**3 - 2 * x + 2,
    "no_root": lambda x: x**2 + 1,
    "nearly_a_root": lambda x: x**2 + 1e-5,
    "waves": lambda x: jnp.sin(x) + 2,
    "fading": lambda x: jnp.exp(-x),
    "jump": lambda x: jnp.where(x > 0.3, 1, -1) + 0 * x,
    "uneven_jump": lambda x: jnp.floor(x) - 2.1,
    "narrow": lambda x: (x / 1e-5 - 1) ** 2 + 1,
    "pole": lambda x: 1 / (x * abs(x) - 2),
    "double": lambda x: x**2,
    "arctan": jnp.arctan,
    "two_roots": lambda x: x**2 - 2,
    "tiny": lambda x: x**2 - 1e-14,
    "exponential": lambda x: jnp.exp(x) - 2,
    "logarithm": lambda x: jnp.log(x) + 12,
    "ninth": lambda x: signed_root(x - 1, 9),
    "irrational_ninth": lambda x: signed_root(x * abs(x) - 2, 9),
    "cos": jnp.cos,
    "doubling": lambda x: 2 * x + 1,
    "drift": lambda x: x + 0.1,
    "swapping": lambda x: 2 / x,
    "detour": lambda x: x - (x**3 - 2 * x + 2) / 20,
    "clip": lambda x: jnp.clip(x, 0, 1),
}


def _family(x, which, scale):
    return scale * jax.lax.switch(which, list(SCALARS.values()), x)


def scalar(name, x0, dtype, scale=1.0, solve=jl.root, **keywords):
    args = np.int32(list(SCALARS).index(name)), scale
    return solve(_family, dtype(x0), args, **{"on_failure": "ignore"} | keywords)


def layer(x, W, b):
    return jnp.tanh(W @ x + b)


def layer_residual(x, W, b, scale=1.0):
    return scale * (x - layer(x, W, b))


def layer_data(seed, n=6, dtype=np.float64):
    """The map contracts by 0.9, and its Jacobian is far from symmetric."""
    rng = np.random.default_rng(seed)
    W = rng.normal(size=(n, n))
    return (0.9 * W / np.linalg.norm(W, 2)).astype(dtype), rng.normal(size=n).astype(dtype)


def layer_solution(W, b):
    x = np.zeros(len(b))
    for _ in range(400):
        x = np.tanh(W @ x + b)
    return x
