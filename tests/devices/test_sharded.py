"""Four devices give the answer of one, and none of them ever holds the whole data."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from jaxopt_lite._api import chunks
from tests.common import each
from tests.devices import common
from tests.devices.common import AXES, FEATURES, ROWS, WEIGHT, X, Y, gathers, mesh, sharded

pytestmark = pytest.mark.several_devices

AUTOMATIC, EXPLICIT = AXES.values()

ENTRY_POINTS = {
    "minimize": partial(common.minimize, tol=1e-11),
    "least_squares": partial(common.least_squares, tol=1e-9),
    "stochastic": partial(common.stochastic, tol=1e-11),
    "entropy": partial(common.entropic, tol=1e-11),
    "ridge": partial(common.risk, tol=1e-11),
    "lasso": partial(common.risk, term=jl.terms.L1, loss=jl.losses.Squared(), tol=1e-11),
    "svm": common.svm,
}


def with_derivative(solve):
    def both(weight, *arrays):
        x, pullback = jax.vjp(lambda weight: solve(weight, *arrays), weight)
        return x, pullback(x)[0]

    return jax.jit(both)


def test_a_gather_is_noticed():
    rows = sharded(X, mesh(AUTOMATIC), "rows")

    assert gathers(jax.jit(jnp.linalg.qr).lower(rows).compile(), ROWS, X.size)


@pytest.mark.slow(keep=["minimize"])
@each(ENTRY_POINTS)
def test_rows_stay_sharded_through_a_solve_and_its_derivative(solve):
    expected = with_derivative(solve)(WEIGHT, X, Y)

    for axes in AXES.values():
        with jax.set_mesh(devices := mesh(axes)):
            inputs = sharded(WEIGHT, devices), *sharded((X, Y), devices, "rows")
            program = with_derivative(solve).lower(*inputs).compile()
            with jax.transfer_guard("disallow"):
                x, derivative = program(*inputs)

        assert not gathers(program, ROWS, X.size)
        np.testing.assert_allclose(x, expected[0], atol=1e-7, equal_nan=False)
        np.testing.assert_allclose(derivative, expected[1], rtol=1e-6, equal_nan=False)


SIZE = 1200  # so that the derivative's linear solve is iterative
TARGET = np.random.default_rng(1).normal(size=SIZE)


def coupled(x, target, weight):
    return jnp.sum(jnp.cosh(x - target)) + weight * (jnp.sum(x**2) + jnp.mean(x) ** 2)


@pytest.mark.slow
@each({"lbfgs": (jl.LBFGS(), None), "newton_cg": (jl.NewtonCG(), None), "prox": (jl.ProximalGradient(), jl.terms.L1())})
def test_parameters_stay_sharded_through_a_solve_and_its_derivative(method):
    def solve(weight, x0, target):
        return jl.minimize(coupled, x0, (target, weight), solver=method[0], term=method[1]).x

    expected = with_derivative(solve)(WEIGHT, 0 * TARGET, TARGET)

    for axes in AXES.values():
        with jax.set_mesh(devices := mesh(axes)):
            x0, target = sharded((0 * TARGET, TARGET), devices, "rows")
            program = with_derivative(solve).lower(WEIGHT, x0, target).compile()
            x, derivative = program(WEIGHT, x0, target)

        assert not gathers(program, SIZE, SIZE)
        assert x.sharding.is_equivalent_to(x0.sharding, 1)
        np.testing.assert_allclose(x, expected[0], atol=1e-7)
        np.testing.assert_allclose(derivative, expected[1], rtol=1e-6, equal_nan=False)


@each(AXES)
def test_each_leaf_of_x_is_sharded_as_in_x0(axes):
    def fun(x):
        return sum(jnp.sum((leaf - 1) ** 2) for leaf in x.values())

    specs = {"rows": ["rows"], "columns": [None, "rows"], "whole": []}
    x0 = {name: sharded(np.zeros((8, 8)), mesh(axes), *spec) for name, spec in specs.items()}
    x = jl.minimize(fun, x0, tol=1e-9).x

    for name, leaf in x.items():
        assert leaf.sharding.is_equivalent_to(x0[name].sharding, 2)
        np.testing.assert_allclose(leaf, 1)


def test_a_function_may_name_explicit_axes_under_an_eager_derivative():
    def fun(w, X, y, scale):
        return jnp.mean((jnp.dot(X, jax.sharding.reshard(w, jax.P()), out_sharding=jax.P("rows")) - scale * y) ** 2)

    with jax.set_mesh(devices := mesh(EXPLICIT)):
        x0, *data = sharded((np.zeros(FEATURES), X, Y), devices, "rows")
        slope = jax.grad(lambda scale: jl.minimize(fun, x0, (*data, scale), solver=jl.LBFGS(), tol=1e-9).x.sum())(2.0)

    np.testing.assert_allclose(slope, np.linalg.lstsq(X, Y)[0].sum())


def test_the_covariance_counts_only_real_residuals():
    """Ten penalty residuals do not divide among four devices."""

    def residual(w, X, y):
        return X @ w - y, w[:10]

    data = sharded((X, Y), mesh(EXPLICIT), "rows")
    result = jl.least_squares(residual, np.zeros(FEATURES), data, tol=1e-8)

    jacobian = np.vstack([X, np.eye(10, FEATURES)])
    expected = 2 * result.value / (ROWS + 10 - FEATURES) * np.linalg.inv(jacobian.T @ jacobian)
    np.testing.assert_allclose(jl.covariance(residual, result, data).matrix, expected, rtol=1e-8)


@each(AXES)
def test_a_full_gradient_in_chunks_leaves_the_rows_in_place(axes, monkeypatch):
    monkeypatch.setattr(chunks, "_WORKING_BYTES", 4000)

    def value(X, y):
        def loss(w, batch):
            return common.logistic(w, *batch, WEIGHT)

        return jl.minimize_stochastic(loss, X0, (X, y), key=jax.random.key(0), solver=jl.SGD(0.1), max_epochs=0).value

    X0, data = np.linspace(0, 1, FEATURES), sharded((X, Y), mesh(axes), "rows")
    program = jax.jit(value).lower(*data).compile()

    assert not gathers(program, ROWS, X.size)
    np.testing.assert_allclose(program(*data), common.logistic(X0, X, Y, WEIGHT), rtol=1e-12)


@each(AXES)
def test_a_nan_in_a_shard_is_refused(axes):
    bad = np.where(np.arange(ROWS)[:, None] % 1000 == 999, np.nan, X)

    with pytest.raises(ValueError, match="first in row 999"):
        jl.svm.fit(*sharded((bad, Y), mesh(axes), "rows"))
