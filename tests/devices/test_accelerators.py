"""What a GPU or a TPU needs of every solver, as far as that can be checked without one."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core.primitives import dot_general_p

import jaxopt_lite as jl
from benchmarks import accelerator, waits
from benchmarks.checks import ACCURACY, CHECKS
from benchmarks.collectives import shapes
from benchmarks.report import Options, Report
from jaxopt_lite._jax.platform import platform, tracing_for
from tests.common import SOLVERS, each
from tests.devices import common
from tests.devices.common import WEIGHT, X, Y

SOLVES = {
    **{name: partial(common.minimize, solver=solver) for name, solver in SOLVERS.items()},
    "levenberg_marquardt": common.least_squares,
    "sgd": partial(common.stochastic, solver=jl.SGD(0.1, momentum=0.5)),
    "svrg": common.stochastic,
    "optax": partial(common.stochastic, solver=optax.adam(1e-2)),
    "entropy": common.entropic,
    "ridge": common.risk,
    "lasso": partial(common.risk, term=jl.terms.L1, loss=jl.losses.Squared()),
    "svm": common.svm,
    "root": lambda weight, X, y: jl.root(jax.grad(common.logistic), X[0], (X, y, weight)).x,
    "fixed_point": lambda weight, X, y: jl.fixed_point(lambda w: weight * jnp.tanh(w @ X[:12]) + 1, X[0]).x,
    "qp": lambda weight, X, y: jl.qp(jnp.eye(12), X[0], X[1:5], upper=weight).x,
    "constraints": lambda weight, X, y: common.minimize(
        weight, X, y, constraints=jl.Constraint(lambda w, *_: w @ w, upper=weight), tol=1e-4
    ),
}
INPUTS = np.float32(WEIGHT), X.astype(np.float32), Y.astype(np.float32)


def faults(function, platforms=("cuda", "tpu")):
    """What is wrong with the function's code for a GPU and a TPU. A host callback makes the export itself fail."""
    with tracing_for(platforms[-1]), jax.default_matmul_precision(None):  # as the solve finds it
        text = jax.export.export(jax.jit(function), platforms=platforms)(*INPUTS).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    found = {
        "float64": "f64>" in text,
        "LAPACK": "lapack" in text,
        "a CPU's kernel": "xla_cpu_small_call" in text,
        "reduced precision": any("HIGHEST, HIGHEST" not in product for product in products),
    }
    return {fault for fault, is_found in found.items() if is_found}


def test_faults_are_noticed():
    assert faults(lambda _, X, y: np.float64(2) * (y @ X)) == {"float64", "reduced precision"}
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        faults(partial(common.minimize, on_failure="raise"), ["cpu"])


@pytest.mark.slow(keep=["lbfgs", "newton", "svrg", "lasso", "svm", "qp"])
@pytest.mark.default_precision
@each(SOLVES)
def test_a_solve_and_its_derivative_lower_for_cuda_and_tpu(solve):
    assert not faults(jax.value_and_grad(lambda *inputs: jnp.sum(solve(*inputs))))


@pytest.mark.slow(keep=["lbfgs", "sgd", "ridge"])
@pytest.mark.default_precision
@each(SOLVES)
def test_a_solve_makes_no_transfer(solve):
    inputs = jax.device_put(INPUTS)

    with jax.transfer_guard("disallow"):
        x = jax.jit(solve)(*inputs)

    assert np.isfinite(x).all() and np.any(x)


@pytest.mark.slow
def test_the_svm_takes_larger_pieces_on_an_accelerator_and_finds_the_same_model():
    def fit_on(backend):
        with tracing_for(backend):
            program = jax.jit(partial(common.svm, tol=1e-9)).lower(WEIGHT, X, Y).compile()
        return program(WEIGHT, X, Y), shapes(program.as_text())

    (expected, small), (scores, large) = fit_on("cpu"), fit_on("gpu")

    assert (2048, 64) in small - large and (len(X), 512) in large - small
    np.testing.assert_allclose(scores, expected, atol=1e-7, equal_nan=False)


def test_the_platform_is_that_of_committed_arrays_and_then_of_the_default_device(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cpu = jax.devices("cpu")[0]

    assert [platform(jnp.ones(2)), platform([np.ones(2), jax.device_put(1.0, cpu)])] == ["gpu", "cpu"]
    with jax.default_device(cpu):
        assert platform(jnp.ones(2)) == "cpu"


@pytest.fixture
def rounding_gpu(monkeypatch):
    """Trace for a GPU, which keeps so many bits of the factors of a float32 product unless it is asked for all."""

    def start(bits):
        def bind(left, right, **settings):
            if settings["precision"] != (jax.lax.Precision.HIGHEST,) * 2 and left.dtype == right.dtype == np.float32:
                left, right = (jax.lax.reduce_precision(factor, 8, bits) for factor in (left, right))
            return type(dot_general_p).bind(dot_general_p, left, right, **settings)

        monkeypatch.setattr(dot_general_p, "bind", bind, raising=False)
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield start
    jax.clear_caches()


@pytest.mark.slow(keep=["7"])
@pytest.mark.default_compiler
@pytest.mark.default_precision
@pytest.mark.parametrize("bits", [10, 7])
def test_the_readmes_lasso_converges_where_products_are_rounded(bits, rounding_gpu):
    X = np.random.default_rng(0).standard_normal((70, 5), np.float32)
    y, weights = 3 * X[:, 0] - 2 * X[:, 2], np.geomspace(0.01, 1, 64, dtype=np.float32)

    def lasso(weight):
        result = jl.minimize(lambda w: ((X @ w - y) ** 2).mean() / 2, jnp.zeros(5), term=jl.terms.L1(weight))
        return result.x[0], result

    def true_slope(x):
        free = X[:, x != 0].astype(float)
        return -np.linalg.solve(free.T @ free / 70, np.sign(x[x != 0]))[0]

    rounding_gpu(bits)
    slopes, results = jax.vmap(jax.grad(lasso, has_aux=True))(weights)

    assert results.converged.all()
    np.testing.assert_allclose(slopes, list(map(true_slope, np.asarray(results.x))), rtol=1e-4)


@pytest.mark.default_precision
def test_a_precision_that_the_user_chose_stands(rounding_gpu):
    row = np.float32([1.001])

    def value():
        return jl.minimize(lambda x: x @ row, np.ones(1), solver=jl.GradientDescent(1), tol=0, max_steps=0).value

    rounding_gpu(7)

    assert value() == row[0]
    with jax.default_matmul_precision("bfloat16"):
        assert value() == 1


@pytest.mark.slow(keep=["qp"])
@pytest.mark.parametrize("name", CHECKS)
def test_an_accelerators_program_has_the_right_answer_and_derivative(name, rounding_gpu):
    rounding_gpu(7)

    assert np.less_equal(CHECKS[name].errors("float32"), ACCURACY["float32"]).all()


@pytest.mark.slow
@pytest.mark.default_precision
def test_an_svm_seldom_waits_for_the_host():
    on_cpu, on_gpu = (waits.counted_fit(3000, 10, name) for name in ("cpu", "gpu"))

    assert on_gpu["waits"] < 1000 and on_cpu["waits"] > 10 * on_gpu["waits"]
    assert float(on_gpu["dual value"]) == pytest.approx(float(on_cpu["dual value"]), rel=1e-5)


@pytest.mark.slow
def test_the_suite_for_accelerators_runs_at_its_small_size(tmp_path):
    report = Report()
    options = Options(tmp_path, only=["one_class", "×", "programs"], solvers=["jaxopt_lite", "optax"], small=True)

    accelerator.run(options, report)

    assert report.content["svm.fit_one_class, float64"].startswith("right")
    assert all(row["warm ms"] for name in accelerator.races(options) for row in report.content[name])


@pytest.mark.default_precision
def test_a_custom_rule_is_traced_at_full_precision():
    times = jax.custom_vjp(jnp.matmul)
    times.defvjp(lambda X, w: (X @ w, (X, w)), lambda kept, g: (jnp.outer(g, kept[1]), g @ kept[0]))

    def solve(_, X, y):
        return jl.minimize(lambda w: jnp.sum((times(X, w) - y) ** 2), X[0], tol=1e-3).x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        text = jax.export.export(jax.jit(solve), platforms=["cuda"])(*INPUTS).mlir_module()

    assert text.count("stablehlo.dot_general") == text.count("HIGHEST, HIGHEST") > 0
