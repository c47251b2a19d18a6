"""Ctrl-C stops an eager solve in its loop. Each solve would otherwise run for hours."""

import signal
import subprocess
import sys

import pytest

from tests.common import each

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# A short solve compiles everything first. The child says how many compilations the long one had.
PROGRAM = """
import signal, warnings
import jax, jax.numpy as jnp, numpy as np, optax, jaxopt_lite as jl
rng = np.random.default_rng(0)
X, y = rng.normal(size=(200_000, 4)), rng.integers(2, size=200_000)
def loss(w, rows):
    return jnp.mean(jnp.abs(rows[0] @ w - rows[1]))
adam = optax.adam(0.1)
stepper = jl.Stepper(loss, solver=adam, tol=0)
def solve(steps):
    jax.block_until_ready({call})
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
warnings.simplefilter("ignore")
solve(1)
compilations = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compilations.append(name))
try:
    print("running", flush=True)
    solve(10**9)
except KeyboardInterrupt:
    print("interrupted after", sum("backend_compile" in name for name in compilations), "compilations")
"""
CALLS = {
    "minimize": "jl.minimize(loss, np.ones(4), ((X, y),), solver=adam, tol=0, max_steps=steps)",
    "stepper": "stepper.update(stepper.init(np.ones(4), ((X, y),)), ((X, y),), steps=steps)",
    "stochastic": "jl.minimize_stochastic(loss, np.ones(4), (X, y), key=jax.random.key(0), solver=jl.SGD(0.1), "
    "max_epochs=steps)",
    "risk": "jl.risk.fit(X, y, solver=jl.SGD(0.01), tol=0, max_steps=steps)",
    "svm": "jl.svm.fit(X, y, C=1e3, kernel=jl.kernels.RBF(), max_steps=steps)",
}


@pytest.mark.slow(keep=["minimize"])
@each(CALLS)
def test_ctrl_c_is_heard_after_compilation(call):
    command = [sys.executable, "-c", PROGRAM.format(call=call)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(1)
            child.send_signal(signal.SIGINT)
            output, _ = child.communicate(timeout=120)  # against a hang; `python -m benchmarks overhead` times it
        finally:
            child.kill()

    assert output == "interrupted after 0 compilations\n"
