"""Solves that XLA may or may not be able to compile as one kernel. It prints a line of JSON for each.

A wrong choice aborts the process, so `tests/test_one_kernel.py` runs this in a process of its own.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lite as jl

rng = np.random.default_rng(0)
TALL, SQUARE = np.float32(rng.normal(size=(600, 8))), np.float32(np.eye(8) + rng.normal(size=(8, 8)) / 10)
TABLE = np.float32(rng.uniform(1, 2, size=(512, 512)))
TARGET = np.linspace(0.02, 0.23, 8, dtype=np.float32)  # sums to 1


def squares(r):
    return jnp.sum(abs(r) ** 2)


@jax.custom_jvp
def on_host(x):
    return jax.pure_callback(np.sinh, x, x)


on_host.defjvps(lambda dx, _, x: jnp.cosh(x) * dx)


def heavy(d):
    for _ in range(12):
        d = jnp.tanh(d) + jnp.sin(d) / 10
    return d


def row_chosen_by(d, table=TABLE):
    return jnp.asarray(table)[jnp.int32(d[0] > 1)]


# Each is least where its argument is zero.
PLAIN = {
    "elementwise": lambda d: jnp.sum(jnp.cosh(d)),
    "matrix times vector": lambda d: squares(TALL @ d) / 600,
    "one matrix, two vectors": lambda d: (squares(TALL @ d) + squares(TALL @ jnp.sin(d))) / 600,
    "largest sum": lambda d: jnp.mean(jnp.resize(d, 4088) ** 2),
    "much arithmetic": lambda d: jnp.mean(heavy(jnp.resize(d, 4088)) ** 2),
    "scan": lambda d: jax.lax.scan(lambda total, entry: (total + entry**2, None), 0.0, d)[0],
    "cond": lambda d: jax.lax.cond(d[0] > 0, squares, lambda d: d @ d, d),
    "row of a large table": lambda d: jnp.mean(row_chosen_by(d) * jnp.resize(d, 512) ** 2),
    "piece of a long vector": lambda d: jax.lax.dynamic_slice(TABLE.ravel(), [jnp.int32(d[0] > 1)], [8]) @ d**2,
}
AWKWARD = {
    "large sum": lambda d: jnp.sum((TALL * d) ** 2) / 600,
    "computed matrix": lambda d: squares((TALL * (2 + jnp.cos(d))) @ d) / 600,
    "matrix times matrix": lambda d: squares(TALL @ jnp.diag(d)) / 600,
    "row of a computed table": lambda d: row_chosen_by(d, TABLE * jnp.resize(d, 512) ** 2).mean(),
    "row of a larger table": lambda d: jnp.mean(row_chosen_by(d, np.tile(TABLE, (2, 1))) * jnp.resize(d, 512) ** 2),
    "scatter": lambda d: squares(d[jnp.array([0, 0, 3, 5, 1, 2, 7, 6, 4])]),
    "sort": lambda d: squares(jnp.sort(d)),
    "top k": lambda d: squares(jax.lax.top_k(d, 8)[0]),
    "cumulative sum": lambda d: squares(jnp.cumsum(d)),
    "fft": lambda d: squares(jnp.fft.fft(d).real) + squares(d),
    "convolution": lambda d: squares(jnp.convolve(d, jnp.array([1, 0.3]))),
    "lapack": lambda d: squares(jnp.linalg.solve(SQUARE + jnp.diag(d**2), d)),
    "callback": lambda d: squares(on_host(d)),
    "random": lambda d: squares(d * (1 + jax.random.uniform(jax.random.key(0), d.shape))),
    "bfloat16": lambda d: squares(d) + squares(jnp.bfloat16(SQUARE) @ jnp.bfloat16(d)).astype(d.dtype) / 100,
    "mixed product": lambda d: squares(jnp.dot(jnp.eye(8, dtype=jnp.int32), d)),
}


def solution(fun, target, **settings):
    settings = {"solver": jl.LBFGS(), "tol": 1e-5} | settings
    return jl.minimize(lambda x: fun(x - target), jnp.zeros(8), **settings).x


def in_batch(size):
    return lambda target: jax.vmap(lambda t: solution(squares, t))(jnp.tile(target, (size, 1)))


SOLVES = {name: lambda target, fun=fun: solution(fun, target) for name, fun in (PLAIN | AWKWARD).items()} | {
    "loops within the loop": lambda target: solution(squares, target, solver=None, term=jl.terms.Simplex()),
    "long memory": lambda target: solution(squares, target, solver=jl.LBFGS(600)),
    "small batch": in_batch(3),
    "large batch": in_batch(2000),
    "derivative": lambda target: jax.grad(lambda t: squares(solution(squares, t)) / 2)(target),
}

if __name__ == "__main__":
    for name, solve in SOLVES.items():
        lowered = jax.jit(solve).lower(TARGET)
        program = lowered.compile()
        error = float(np.abs(program(TARGET) - TARGET).max())
        is_asked, is_one_kernel = ("xla_cpu_small_call" in stage.as_text() for stage in (lowered, program))
        print(json.dumps([name, error, is_asked, is_one_kernel]), flush=True)
