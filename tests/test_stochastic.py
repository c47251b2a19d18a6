"""Stochastic solvers, against hand-written updates, closed forms and their rates."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from sklearn.linear_model import Lasso

import jaxopt_lite as jl
from jaxopt_lite._api import chunks
from jaxopt_lite._solvers.stochastic.batches import Batches
from tests.common import central_difference

KEY = jax.random.key(0)
_rng = np.random.default_rng(0)
X = _rng.normal(size=(50, 4)) * [1, 2, 0.5, 1]
Y = X @ [1, -1, 0, 0.02] + 0.3 * _rng.normal(size=50)
SOLUTION = np.linalg.lstsq(X, Y)[0]


def squares(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2


def fit(data=(X, Y), dtype=np.float64, **keywords):
    keywords = {"key": KEY, "batch_size": 4} | keywords
    return jl.minimize_stochastic(squares, np.zeros(4, dtype), data, **keywords)


def mean_gaps(solver, epochs, loss=squares, least=None):
    """The mean over 200 keys of the gap after each epoch."""

    def values(key):
        keywords = {"solver": solver, "batch_size": 1, "max_epochs": epochs, "history": True}
        return jl.minimize_stochastic(loss, np.zeros(4), (X, Y), key=key, **keywords).history.value

    return np.mean(jax.vmap(values)(jax.random.split(KEY, 200)), axis=0) - (least or squares(SOLUTION, (X, Y)))


def test_averaged_sgd_meets_its_convex_rate():
    """With ``η = R / (G√T)`` the expected gap is at most ``RG/√T`` (Nemirovski and Yudin), on a loss with kinks."""

    def absolute(w, batch):
        return jnp.mean(abs(batch[0] @ w - batch[1]))

    # Least absolute deviations is a linear programme, of which this is the dual.
    dual = scipy.optimize.linprog(-Y, A_eq=X.T, b_eq=np.zeros(4), bounds=(-1, 1))
    R, G = np.linalg.norm(dual.eqlin.marginals), np.sqrt(np.mean(np.sum(X**2, axis=1)))
    bounds = {epochs: R * G / np.sqrt(50 * epochs) for epochs in (1, 8, 64)}
    ratios = [mean_gaps(jl.SGD(b / G**2, average=True), 64, absolute, -dual.fun / 50)[e] / b for e, b in bounds.items()]

    assert 1 >= ratios[0] >= ratios[1] >= ratios[2] > 0


def test_averaged_sgd_falls_as_one_over_the_steps_when_strongly_convex():
    sigma, L = np.linalg.eigvalsh(X.T @ X / 50)[0], np.max(np.sum(X**2, axis=1))
    gaps = mean_gaps(jl.SGD(lambda t: 1 / (L + sigma * t / 2), average=True), 64)

    assert np.all(gaps[1:] <= gaps[1] / np.arange(1, 65))


def test_svrg_converges_linearly():
    gaps = mean_gaps(jl.SVRG(0.5 / np.max(np.sum(X**2, axis=1))), 16)

    assert np.all(gaps[1:] <= 0.75 * gaps[:-1])


@pytest.mark.parametrize("batch_size", [3, 100])
def test_every_row_counts_once_in_an_epoch(batch_size):
    def loss(x, rows):
        return -jnp.mean(x[rows])

    solver = jl.SGD(min(batch_size, 10))
    result = jl.minimize_stochastic(loss, np.zeros(10), list(range(10)), key=KEY, solver=solver, batch_size=batch_size)

    np.testing.assert_allclose(result.x, 100)
    assert (result.status, result.steps, result.evaluations) == (jl.Status.MAX_STEPS, 100, 201)


def test_the_shuffle_is_uniform_over_permutations_and_leaves_no_neighbours():
    small = jax.jit(jax.vmap(Batches(None, None, KEY, 5, 1).order))(np.arange(24_000))
    permutations, counts = np.unique(small, axis=0, return_counts=True)
    large = np.asarray(jax.jit(Batches(None, None, KEY, 100_003, 1).order)(0))

    assert len(permutations) == 120
    assert scipy.stats.chisquare(counts).pvalue > 0.01
    np.testing.assert_array_equal(np.sort(large), np.arange(100_003))
    assert scipy.stats.chisquare(np.histogram2d(large[:-1], large[1:], 30)[0].ravel()).pvalue > 0.01


def test_the_key_alone_decides_the_run_and_tables_are_arrays():
    def run(data=(X, Y), key=KEY):
        return fit(data, solver=jl.SGD(0.05), key=key).x

    np.testing.assert_array_equal(run((X.tolist(), Y.tolist())), run())
    np.testing.assert_array_equal(run((pd.DataFrame(X), pd.Series(Y)), jax.random.PRNGKey(0)), run())
    assert not np.allclose(run(key=jax.random.key(1)), run())


def test_a_new_step_key_budget_or_tolerance_compiles_nothing(caplog):
    fit(solver=jl.SGD(0.05))
    key = jax.random.key(2)
    with jax.log_compiles():
        fit(solver=jl.SGD(0.01), key=key, max_epochs=7, tol=10.0)

    assert "Compiling" not in caplog.text


def test_a_diverging_step_ends_at_a_finite_point_with_advice():
    with pytest.warns(jl.ConvergenceWarning, match="NONFINITE.*smaller step size"):
        result = fit(solver=jl.SGD(30.0))

    assert np.isfinite([*result.x, result.value]).all()


def tree_loss(p, batch):
    return jnp.mean((batch["X"] @ p["w"] + p["b"] - batch["y"]) ** 2), p["b"] + len(batch["y"])


SCHEDULE = optax.linear_schedule(0, 0.05, 4)
MASKED = optax.chain(optax.adamw(SCHEDULE, weight_decay=0.5, mask={"w": True, "b": False}), optax.add_noise(1e-4, 1, 0))


@pytest.mark.default_precision
@pytest.mark.parametrize(
    ("solver", "optimiser", "average"),
    [(jl.SGD(SCHEDULE, 0.9, average=True), optax.sgd(SCHEDULE, 0.9), True), (MASKED, MASKED, False)],
    ids=["sgd", "optax"],
)
def test_steps_are_those_of_a_loop_with_optax(solver, optimiser, average):
    data, p = {"X": np.tile(X[0], (6, 1)), "y": np.ones(6)}, {"w": jnp.ones(4), "b": jnp.zeros(())}
    keywords = {"solver": solver, "batch_size": 2, "max_epochs": 3, "has_aux": True}
    result = jl.minimize_stochastic(tree_loss, p, data, key=KEY, **keywords)

    def step(carry, _):
        updates, state = optimiser.update(jax.grad(tree_loss, has_aux=True)(carry[0], data)[0], carry[1], carry[0])
        p = optax.apply_updates(carry[0], updates)
        return (p, state), p

    path = jax.lax.scan(step, (p, optimiser.init(p)), length=9)[1]
    for name, leaf in path.items():
        np.testing.assert_allclose(result.x[name], np.mean(leaf, axis=0) if average else leaf[-1], atol=1e-6)
    assert result.aux == result.x["b"] + 6


@pytest.mark.slow(keep=["svrg"])
@pytest.mark.parametrize(
    ("solver", "atol"),
    [
        (jl.SVRG(), 1e-10),
        (jl.SGD(optax.cosine_decay_schedule(0.01, 5000), momentum=0.8), 1e-3),
        (optax.adam(optax.cosine_decay_schedule(0.03, 5000)), 1e-3),
    ],
    ids=["svrg", "momentum", "adam"],
)
def test_a_penalty_keeps_its_weight_and_its_zeros(solver, atol):
    lasso = Lasso(0.2, fit_intercept=False, tol=1e-14).fit(X, Y).coef_
    result = fit(solver=solver, term=jl.terms.L1(0.2), batch_size=10, max_epochs=1000)

    np.testing.assert_allclose(result.x, lasso, atol=atol)
    np.testing.assert_array_equal(result.x[2:], 0)


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-7), (np.float32, 1e-4)])
def test_svrg_chooses_its_step_at_any_scale_and_with_an_outlying_row(dtype, atol):
    for scale, outlier in (1e-5, 1), (1, 1), (1e5, 1), (1, 8):
        weights = scale * np.append(outlier, np.ones(49))
        data = dtype(X * weights[:, None]), dtype(Y * weights)
        result = fit(data, dtype, batch_size=5, tol=None, max_epochs=5000)

        assert result.converged
        assert result.x.dtype == dtype
        np.testing.assert_allclose(result.x, np.linalg.lstsq(*data)[0], atol=atol)


def test_the_implicit_derivative_is_that_of_the_whole_data_in_chunks_too(monkeypatch):
    def loss(w, batch, ridge):
        return squares(w, batch) + ridge * jnp.sum(jnp.exp(jnp.outer(batch[1], 0 * w)) * w**2) / len(batch[1]) / 2

    def solution(ridge, y):
        return jl.minimize_stochastic(loss, np.zeros(4), (X, y), (ridge,), key=KEY, batch_size=8, tol=1e-12).x

    monkeypatch.setattr(chunks, "_WORKING_BYTES", 1)
    by_ridge, by_y = jax.jit(jax.jacrev(solution, (0, 1)))(1.0, Y)

    inverse = np.linalg.inv(X.T @ X / 50 + np.eye(4))
    np.testing.assert_allclose(by_y, inverse @ X.T / 50, atol=1e-10)
    np.testing.assert_allclose(by_ridge, -inverse @ inverse @ X.T @ Y / 50, atol=1e-10)


def test_the_memory_of_an_oversized_gradient_is_measured_once(monkeypatch):
    stored_bytes, sizes = chunks._stored_bytes, []

    def measure(*args):
        sizes.append(stored_bytes(*args))
        return sizes[-1]

    monkeypatch.setattr(chunks, "_stored_bytes", measure)
    monkeypatch.setattr(chunks, "_WORKING_BYTES", 1)

    def loss(w, batch):
        return jnp.mean(jnp.exp(batch[0] * w) ** 2)

    program = jax.make_jaxpr(lambda w: jl.minimize_stochastic(loss, w, (X, Y), key=KEY, solver=jl.SGD(0.1)).x)

    assert "prevent_cse" in str(program(np.zeros(4)))  # the checkpoint of a chunk
    assert len(sizes) == 1


@pytest.mark.slow
def test_unrolled_reaches_the_step_the_momentum_and_the_term():
    def value(theta):
        keywords = {"term": jl.terms.L1(theta[2]), "batch_size": 10, "max_epochs": 2, "diff": jl.Unrolled()}
        return fit(solver=jl.SGD(theta[0], theta[1]), **keywords).value

    both, theta = jax.jit(jax.value_and_grad(value)), np.array([0.03, 0.5, 0.1])

    np.testing.assert_allclose(both(theta)[1], central_difference(lambda t: both(t)[0], theta, 1e-6), atol=1e-7)


SHARDED = """
import sys, jax, numpy as np, jaxopt_lite as jl
assert "optax" not in sys.modules
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
X = np.random.default_rng(0).normal(size=(10, 3))
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    rows = jax.device_put(X, jax.NamedSharding(jax.make_mesh((2,), ("rows",), (kind,)), jax.P("rows")))
    loss, solver = lambda x, batch: ((x - batch) ** 2).mean(0).sum() / 2, jl.SGD(lambda t: 1 / (t + 1))
    x = jl.minimize_stochastic(loss, np.zeros(3), rows, key=jax.random.key(0), solver=solver, batch_size=5).x
    np.testing.assert_allclose(x, X.mean(0), atol=1e-5)
"""


@pytest.mark.slow
def test_data_may_be_sharded_by_rows_and_optax_is_not_imported():
    subprocess.run([sys.executable, "-c", SHARDED], check=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"data": (X, Y[1:])}, r"same number of rows, but data\[0\] has 50, data\[1\] has 49"),
        ({"data": [X.tolist(), Y.tolist()]}, "unequal lengths"),
        ({"data": (X, 1.0)}, "rows first"),
        ({"data": (X[:0], Y[:0])}, "empty"),
        ({"data": (scipy.sparse.csr_array(X), Y)}, "sparse"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a Python integer"),
        ({"max_epochs": -1}, "max_epochs must be"),
        ({"key": 0}, "jax.random.key"),
        ({"solver": jl.LBFGS()}, "solver must be jl.SGD"),
        ({"solver": optax.adam}, "solver must be jl.SGD"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**keywords)


def test_bad_solvers_are_named():
    with pytest.raises(TypeError, match="Use it with minimize_stochastic"):
        jl.minimize(jnp.square, 1.0, solver=jl.SVRG())
    with pytest.raises(ValueError, match="momentum must be"):
        jl.SGD(0.1, momentum=1)


def test_one_row_left_over_does_not_steer_the_momentum():
    solver = jl.SGD(0.02, momentum=0.9)

    result = jl.minimize_stochastic(squares, np.zeros(4), (X, Y), key=KEY, solver=solver, batch_size=49)

    assert result.value - squares(SOLUTION, (X, Y)) < 1e-5
