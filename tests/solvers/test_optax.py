"""optax's optimisers as solvers of `minimize`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jl
from jaxopt_lite.terms import L1, Box
from tests.common import Quadratic, each, quadratic

PROBLEM = Quadratic.random(0)
OPTIMISERS = {
    "momentum": optax.sgd(0.5, momentum=0.8),
    "adam": optax.adam(optax.exponential_decay(0.3, 100, 0.9)),
    "lbfgs": optax.lbfgs(),
}


def test_the_steps_are_those_of_optax_on_the_users_own_pytree():
    def fun(p):
        return jnp.sum(jnp.cosh(p["w"] - p["b"])) + p["b"] ** 2

    optimiser = optax.partition({"w": optax.adamw(0.1), "b": optax.sgd(0.05)}, {"w": "w", "b": "b"})
    x = x0 = {"w": jnp.arange(4.0).reshape(2, 2), "b": jnp.array(1.0)}
    state = optimiser.init(x)
    for _ in range(5):
        update, state = optimiser.update(jax.grad(fun)(x), state, x)
        x = optax.apply_updates(x, update)

    chex.assert_trees_all_close(jl.minimize(fun, x0, solver=optimiser, tol=0, max_steps=5).x, x, rtol=1e-12)


@pytest.mark.slow(keep=["lbfgs"])
@each(OPTIMISERS)
def test_the_default_rule_and_the_derivative(optimiser):
    def solution(b):
        return jl.minimize(quadratic, np.zeros(6), (PROBLEM.H, b), solver=optimiser).x

    x, tangent = jax.jit(lambda b: jax.jvp(solution, (b,), (b,)))(PROBLEM.b)

    np.testing.assert_allclose([x, tangent], [PROBLEM.solution] * 2, atol=1e-7)


@pytest.mark.slow(keep=["adam-l1"])
@pytest.mark.parametrize("term", [L1(1), Box(-1, 1)], ids=["l1", "box"])
@each(OPTIMISERS, "momentum", "adam")
def test_a_term_is_honoured_whatever_the_preconditioner(optimiser, term):
    curvatures, target = np.array([1, 0.5, 2]), np.array([3, -1, -0.75])
    result = jl.minimize(
        lambda x: jnp.sum(curvatures * (x - target) ** 2) / 2, np.zeros(3), solver=optimiser, term=term
    )

    np.testing.assert_allclose(result.x, term.prox(target, 1 / curvatures), atol=1e-7)


def test_a_step_that_diverges_is_reported_with_the_best_point():
    result = jl.minimize(jnp.square, 1.0, solver=optax.sgd(2.0), tol=1e-6, on_failure="ignore")

    assert (result.status, result.x) == (jl.Status.NONFINITE, 1)


def test_a_line_search_cannot_take_a_term():
    with pytest.raises(ValueError, match=r"line search.*takes no term"):
        jl.minimize(jnp.square, 1.0, solver=optax.lbfgs(), term=L1())


@pytest.mark.parametrize(("tol", "atol"), [(1e-4, 1e-4), (None, 3e-5)])
def test_momentum_that_swings_past_the_minimum_has_not_stalled(tol, atol):
    def solve(target):
        def fun(x):
            return jnp.sum(np.float32([1, 2, 3]) * jnp.cosh(x - target))

        return jl.minimize(fun, np.zeros(3, np.float32), solver=optax.adam(0.05), tol=tol)

    targets = np.linspace(0.5, 5, 40, dtype=np.float32)
    results = jax.vmap(solve)(targets)

    assert results.converged.all()
    np.testing.assert_allclose(results.x - targets[:, None], 0, atol=atol)


def test_a_schedule_that_is_zero_for_a_while_is_waited_for():
    optimiser = optax.sgd(optax.join_schedules([optax.constant_schedule(0.0), optax.constant_schedule(0.5)], [300]))

    result = jl.minimize(quadratic, np.zeros(6), PROBLEM, solver=optimiser, tol=1e-8)

    assert result.steps > 300
    np.testing.assert_allclose(result.x, PROBLEM.solution, atol=1e-6)


def test_an_optimiser_within_multi_steps_gets_the_value():
    optimiser = optax.MultiSteps(optax.polyak_sgd(f_min=PROBLEM.minimum), 30)

    result = jl.minimize(quadratic, np.zeros(6), PROBLEM, solver=optimiser, tol=1e-5)

    np.testing.assert_allclose(result.x, PROBLEM.solution, atol=1e-3)
