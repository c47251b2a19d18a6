"""Pytrees with leaves that cannot be optimised, bounds as pytrees, sums of terms, and JAX's strict settings."""

import dataclasses

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jl
from jaxopt_lite.terms import L1, Box, ElasticNet, L2Ball, NonNegative, Simplex, SquaredL2
from tests.common import central_difference

MASK = np.array([True, False, True])


def masked(p):
    return jnp.sum((p["link"](p["w"]) * p["mask"] - 1) ** 2) + 0 * jax.random.normal(p["key"]) * len(p["name"])


@pytest.mark.parametrize("key", [jax.random.key, jax.random.PRNGKey])
def test_leaves_that_cannot_be_optimised_come_back_as_they_came(key):
    x0 = {"w": np.zeros(3, int), "mask": MASK, "link": jnp.sinh, "name": "a", "key": key(0), "flag": True}

    result = jl.minimize(masked, x0, solver=jl.BFGS(), tol=1e-9, max_steps=50, history=masked)

    assert all(result.x[name] is x0[name] for name in x0.keys() - {"w"})
    np.testing.assert_allclose(result.x["w"], MASK * np.arcsinh(1), atol=1e-8)
    assert result.value == pytest.approx(1) == result.history.recorded[result.steps]
    assert "sinh" in repr(result)


@pytest.mark.slow
def test_held_leaves_in_the_other_entry_points():
    def loss(p, rows):
        return jnp.sum((p["link"](p["w"]) - rows) ** 2) / 2

    x0 = {"w": 0.0, "link": jnp.negative}
    rows = np.ones(4)
    stepper = jl.Stepper(loss, solver=jl.BFGS(), tol=1e-9)

    stepped = stepper.result(stepper.update(stepper.init(x0, (rows,)), (rows,), steps=20), (rows,))
    by_batches = jl.minimize_stochastic(loss, x0, rows, key=jax.random.key(0), solver=optax.sgd(0.1))

    assert stepped.x == by_batches.x | {"w": pytest.approx(-1)} and by_batches.x["w"] == pytest.approx(-1)
    assert jl.covariance(loss, stepped, (rows,)).standard_errors == {"w": pytest.approx(0.5), "link": None}
    with pytest.warns(jl.ConvergenceWarning, match="NONFINITE"):
        jl.minimize(loss, x0, (np.nan * rows,), solver=jl.BFGS(), tol=1e-9)


@dataclasses.dataclass
class Unregistered:
    w: np.ndarray


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x0": {"a": 0.0, "b": [Unregistered(np.ones(2))]}}, r"x0\['b'\]\[0\] is a Unregistered.*register"),
        ({"x0": {"a": np.ma.masked_equal([0.0, 1], 1)}}, r"x0\['a'\] is a masked array"),
        ({"args": (0.0, {"k": {1}})}, r"args\[1\]\['k'\] is a set"),
        ({"args": (np.array(["a"]),)}, r"args\[0\] holds <U1"),
        ({"fun": jax.value_and_grad(lambda x: x["a"].sum())}, "pass the function itself.*custom_vjp"),
        ({"term": Box({"b": 0})}, r"Box's lower does not match"),
        ({"term": Box(upper={"a": np.ones(3)})}, r"Box's upper\['a'\] does not match"),
        ({"solver": optax.lookahead(optax.sgd(0.1), 5, 0.5)}, "lookahead is not supported"),
        ({"solver": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1))}, "sam is not supported"),
        ({"solver": optax.contrib.sophia(0.1)}, "sophia is not supported"),
        ({"solver": optax.contrib.schedule_free_adamw(0.1)}, "schedule_free optimisers are not supported"),
    ],
)
def test_a_refusal_names_its_cause_before_anything_compiles(keywords, message, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.minimize(**{"fun": lambda x, *_: jnp.sum(x["a"] ** 2), "x0": {"a": np.ones(2)}} | keywords)

    assert not compilations


def test_a_line_search_on_batches_takes_no_term():
    with pytest.raises(ValueError, match=r"optax\.lbfgs, takes no term"):
        jl.minimize_stochastic(
            lambda x, rows: jnp.mean((x - rows) ** 2),
            *(0.0, np.ones(4)),
            key=jax.random.key(0),
            solver=optax.lbfgs(),
            term=L1(0.1),
        )


def to_targets(x):
    return jnp.sum((jax.flatten_util.ravel_pytree(x)[0] - np.array([-5, 5, -5, 5])) ** 2)


PAIR = np.zeros(2)


@pytest.mark.parametrize(
    ("x0", "term", "expected"),
    [
        (np.zeros(4), Box(0, None), [0, 5, 0, 5]),
        (np.zeros(4), Box([None, 0, -1, 0], [0, None, 0, 2]), [-5, 5, -1, 2]),
        ({"a": PAIR, "b": PAIR}, Box({"a": -1, "b": None}, {"a": [0, 2], "b": 3}), [-1, 2, -5, 3]),
        ({"a": PAIR, "b": [0.0, 0.0]}, Box({"a": None, "b": [-2, None]}, 4), [-5, 4, -2, 4]),
        ((PAIR, PAIR), Box((PAIR - 1, PAIR - 2), [1, 2]), [-1, 1, -2, 2]),
        ([np.zeros(3), 0.0], Box([np.full(3, -1), None], [0, 1, 2, 3]), [-1, 1, -1, 3]),
        ({"a": PAIR, "b": PAIR}, Box({"a": -1, "b": None}) + Box(-3, 2), [-1, 2, -3, 2]),
    ],
)
def test_bounds_as_none_and_as_pytrees(x0, term, expected):
    x = jl.minimize(to_targets, x0, term=term, solver=jl.LBFGS(), tol=1e-9).x

    np.testing.assert_allclose(jax.flatten_util.ravel_pytree(x)[0], expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box({"a": 0, "b": 2}, {"a": 1, "b": 1}), r"empty at \['b'\]"),
        (lambda: Box({"a": np.nan}), r"lower\['a'\] must be a number"),
        (lambda: NonNegative() + Box(upper=-1), "empty"),
        (lambda: L1() + L2Ball(), r"L1 \+ L2Ball has no exact prox.*constraints="),
        (lambda: Simplex() + L1(), "no exact prox"),
    ],
)
def test_bad_bounds_and_sums_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


SUMS = {
    "lasso in a box": (L1(0.5) + Box(0.1, 1), lambda z: (cp.norm1(z) / 2, [z >= 0.1, z <= 1])),
    "three": (
        NonNegative() + SquaredL2(2) + ElasticNet(0.2, 1) + Box(upper=0.4),
        lambda z: (1.5 * cp.sum_squares(z) + cp.norm1(z) / 5, [z >= 0, z <= 0.4]),
    ),
    "capped simplex": (Box(-1, 0.3) + Simplex(), lambda z: (0, [z >= 0, z <= 0.3, cp.sum(z) == 1])),
    "rows": (Simplex(axis=1) + Box(0.1, 0.5), lambda z: (0, [z >= 0.1, z <= 0.5, cp.sum(z, axis=1) == 1])),
}


@pytest.mark.slow(keep=["three"])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_terms_matches_cvxpy(name):
    term, in_cvxpy = SUMS[name]
    z = cp.Variable((2, 3))
    target = np.array([[2, 0.7, -1], [0.4, 0.45, 3]])
    penalty, constraints = in_cvxpy(z)
    best = cp.Problem(cp.Minimize(cp.sum_squares(z - target) / 2 + penalty), constraints).solve("CLARABEL")

    result = jl.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, np.zeros((2, 3)), term=term, tol=1e-9)

    np.testing.assert_allclose(result.x, z.value, atol=1e-5)
    np.testing.assert_allclose(term.prox(target, 1), z.value, atol=1e-5)
    assert result.value == pytest.approx(best, abs=1e-6)


@pytest.mark.slow
def test_a_bounded_lasso_as_a_model_and_its_derivatives():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 4)) * [1, 10, 1, 1]
    y = X @ [2, 0.03, -1, 0] + 0.1 * rng.normal(size=30)
    w = cp.Variable(4)
    value = cp.sum_squares(X @ w - y) / 60 + 0.1 * cp.norm1(w) + 0.05 * cp.sum_squares(w)
    cp.Problem(cp.Minimize(value), [w >= 0, w <= 1]).solve("CLARABEL")

    @jax.jit
    def fit(theta):
        return jl.risk.fit(X, y, penalty=ElasticNet(theta[0], 0.1) + Box(0, theta[1]), intercept=False)

    theta = np.array([0.1, 1])
    np.testing.assert_allclose(fit(theta).coef, w.value, atol=1e-6)
    assert fit(theta).gap < 1e-9
    expected = central_difference(lambda theta: fit(theta).coef, theta, 1e-4)
    np.testing.assert_allclose(jax.jacobian(lambda theta: fit(theta).coef)(theta), expected, atol=1e-6, equal_nan=False)


def test_a_batch_draws_one_bar(capsys):
    def solve(x0):
        return jl.minimize(lambda x: jnp.sum(jnp.cosh(x)), x0, solver=jl.BFGS(), tol=1e-9, progress=True)

    steps = jax.vmap(solve)(np.arange(16.0).reshape(8, 2)).steps.max()
    jax.effects_barrier()

    (bar,) = capsys.readouterr().err.rstrip("\n").split("\n")
    assert f"BFGS: {steps} steps" in bar.rpartition("\r")[2]


X = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
LABELS = np.arange(12) % 2
MULTINOMIAL = jl.losses.Multinomial()
STRICTLY = {
    "minimize": lambda a: jl.minimize(lambda x: jnp.sum((x - a) ** 2), np.zeros(2, np.float32), term=L1(0.1)).x,
    "least_squares": lambda a: jl.least_squares(lambda x: x - a, np.zeros(2, np.float32), loss=jl.losses.Huber()).x,
    # Without the ridge, the two classes' coefficients are not unique, and their derivative is NaN.
    "risk": lambda a: jl.risk.fit(X, LABELS, loss=MULTINOMIAL, penalty=ElasticNet(a / 50, 0.1)).decision_function(X),
    "svm": lambda a: jl.svm.fit(X, LABELS, kernel=jl.kernels.RBF(a)).decision_function(X),
    "parts": lambda a: (
        L1(a * np.ones(2, np.float32)).prox(X, 0.1)
        + Simplex(axis=1).project(a * X)
        + Box(np.zeros(2), a).project(X)
        + jl.terms.GroupLasso(a).prox(X, 0.1)
        + jl.terms.NuclearNorm(a).prox(X, 0.1)
        + jl.losses.Huber(a)(X, np.ones(2, int))
        + jl.kernels.RBF(a)(X[0], X[1])
    ),
}


@pytest.mark.slow(keep=["minimize"])
@pytest.mark.default_precision
@pytest.mark.parametrize("name", STRICTLY)
def test_strict_promotion_changes_nothing(name):
    both = jax.value_and_grad(lambda a: jnp.sum(STRICTLY[name](a) ** 2))
    expected = both(jnp.float32(1))

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        np.testing.assert_allclose(both(jnp.float32(1)), expected, rtol=1e-5, equal_nan=False)
