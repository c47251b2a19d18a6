"""Stepping, against `minimize`."""

import functools
import pickle
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jl
from jaxopt_lite.terms import L1, Box, Simplex
from tests.common import SOLVERS, Quadratic, each, quadratic

A = np.random.default_rng(0).normal(size=(9, 4))
B = np.sin(np.arange(9.0))
X0 = np.full(4, 0.25)


def residual(x, b):
    return A @ x + 0.3 * jnp.sin(A @ x) - b


def fun(x, b):
    return jnp.sum(residual(x, b) ** 2) / 2


CASES = {name: {"solver": solver} for name, solver in SOLVERS.items()} | {
    "fixed": {"solver": jl.GradientDescent(0.03)},
    "marquardt": {"solver": jl.LevenbergMarquardt(), "least_squares": True},
    "adam": {"solver": optax.adam(0.03)},
    "bounds": {"solver": jl.LBFGS(), "term": Box(0, 0.3)},
    "lasso": {"term": L1(0.5)},
    "entropy": {"solver": jl.MirrorDescent(), "term": Simplex()},
}


def stepper_of(case, tol):
    return jl.Stepper(residual if case.get("least_squares") else fun, tol=tol, **case)


def states(stepper, state, args):
    yield state
    while not state.done:
        state = stepper.update(state, args)
        yield state


def finished(stepper, state, args):
    return stepper.update(state, args, steps=10**6)


def identity(x):
    return x


# The default rule adds escape moves, so it runs with one solver of each kind that takes them, and two that do not.
RUNS = [(name, 1e-9) for name in CASES if name not in ("backtracking", "exact")]
RUNS += [(name, None) for name in ("lbfgs", "newton", "lasso", "fixed", "adam")]


@pytest.mark.slow(keep=["lbfgs-None", "lasso-1e-09"])
@pytest.mark.parametrize(("name", "tol"), RUNS)
def test_single_steps_give_the_iterates_and_the_evaluations_of_minimize(name, tol):
    case = CASES[name]
    keywords, stepper = {key: case[key] for key in case.keys() - {"least_squares"}}, stepper_of(case, tol)
    entry, function = (jl.least_squares, residual) if case.get("least_squares") else (jl.minimize, fun)
    expected = entry(function, X0, (B,), tol=tol, max_steps=2000, history=identity, **keywords)

    run = list(states(stepper, stepper.init(X0, (B,)), (B,)))

    assert [state.steps for state in run] == list(range(expected.steps + 1))
    np.testing.assert_allclose([state.x for state in run], expected.history.recorded[: len(run)], atol=1e-12)
    assert run[-1].evaluations == expected.evaluations
    chex.assert_trees_all_equal(finished(stepper, stepper.init(X0, (B,)), (B,)), run[-1])
    chex.assert_trees_all_equal(stepper.update(run[-1], (B,)), run[-1])


LBFGS = jl.Stepper(fun, solver=jl.LBFGS())


def test_a_state_pickled_midway_resumes_in_a_new_process(tmp_path):
    midway = LBFGS.update(LBFGS.init(X0, (B,)), (B,), steps=4)
    (tmp_path / "state").write_bytes(pickle.dumps(midway))
    program = f"""
import pickle, pathlib, jax
jax.config.update("jax_enable_x64", True)
from tests.test_stepper import B, LBFGS, finished
file = pathlib.Path({str(tmp_path / "state")!r})
file.write_bytes(pickle.dumps(finished(LBFGS, pickle.loads(file.read_bytes()), (B,))))
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)

    assert not midway.done
    resumed, expected = pickle.loads((tmp_path / "state").read_bytes()), finished(LBFGS, midway, (B,))
    assert (resumed.done, resumed.steps) == (True, expected.steps)
    np.testing.assert_allclose(resumed.x, expected.x, atol=1e-10)


@pytest.mark.slow(keep=["lbfgs"])
@each(SOLVERS, "lbfgs", "bfgs")
def test_a_warm_start_beats_a_restart_on_nearby_problems(solver):
    (H, b), stepper = Quadratic.random(0, n=8, condition=1e3), jl.Stepper(quadratic, solver=solver, tol=1e-6)
    state, warm_steps, cold_steps = finished(stepper, stepper.init(np.zeros(8), (H, b)), (H, b)), 0, 0

    for change in np.random.default_rng(1).normal(size=(5, 8)):
        args = H, b + change / 100
        cold_steps += finished(stepper, stepper.init(state.x, args), args).steps
        state = finished(stepper, stepper.init(state.x, args, warm=state), args)
        warm_steps += state.steps
        np.testing.assert_allclose(state.x, Quadratic(*args).solution, atol=3e-3)

    assert warm_steps < 0.8 * cold_steps


@pytest.mark.slow(keep=["marquardt"])
@each(CASES)
def test_a_warm_start_finds_the_new_solution(case):
    stepper = stepper_of(case, 1e-9)
    old, args = finished(stepper, stepper.init(X0, (B,)), (B,)), (B + 0.1 * A[:, 0],)

    warm, cold = (finished(stepper, stepper.init(X0, args, warm=warm), args) for warm in (old, None))

    assert warm.optimality <= 1e-9
    np.testing.assert_allclose(warm.x, cold.x, atol=1e-8)


def test_an_unfinished_state_is_max_steps_and_says_what_to_do():
    state = LBFGS.update(LBFGS.init(X0, (B,)), (B,), steps=2)

    with pytest.warns(jl.ConvergenceWarning, match="MAX_STEPS after 2 steps.*Call update"):
        result = LBFGS.result(state, (B,))

    chex.assert_trees_all_equal((result.x, result.value), (state.x, state.value))


def test_under_scan_vmap_and_grad_with_a_pytree_and_aux():
    stepper = jl.Stepper(lambda p, c: (jnp.cosh(p["x"] - c**2), 3 * p["x"]), tol=1e-10, has_aux=True)

    def aux(c, steps):
        state, _ = jax.lax.scan(
            lambda s, _: (stepper.update(s, (c,)), None), stepper.init({"x": 0}, (c,)), length=steps
        )
        return stepper.result(state, (c,)).aux

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(functools.partial(aux, steps=12))))(jnp.array([1.0, 1.5, 9]))

    np.testing.assert_allclose(values[:2], [3, 6.75])
    np.testing.assert_allclose(slopes, [6, 9, np.nan])  # the last has too far to go


def test_a_state_has_a_nan_derivative_and_not_a_silent_zero():
    def first_entry(b):
        return LBFGS.update(LBFGS.init(X0, (b,)), (b,), steps=100).x[0]

    assert np.isnan(jax.grad(first_entry)(B)).all()


def test_stepping_compiles_once(compilations):
    state = LBFGS.update(LBFGS.init(X0, (B,)), (B,))
    compilations.clear()

    LBFGS.update(LBFGS.update(state, (B,), steps=3), (B,))

    assert compilations == []


@pytest.mark.parametrize(("before", "after"), [(15, 25), (25, 15)])
def test_a_default_solver_starts_warm_on_data_of_another_size(before, after):
    rows = np.random.default_rng(0).normal(size=(25, 20))
    stepper, X = jl.Stepper(lambda w, X: jnp.sum((X @ w - 1) ** 2) + w @ w), rows[:after]
    state = stepper.update(stepper.init(np.zeros(20), (rows[:before],)), (rows[:before],), steps=200)

    state = stepper.update(stepper.init(state.x, (X,), warm=state), (X,), steps=200)

    exact = np.linalg.solve(X.T @ X + np.eye(20), X.sum(axis=0))
    np.testing.assert_allclose(stepper.result(state, (X,), on_failure="raise").x, exact, atol=1e-7)


MISUSES = {
    "other args": (lambda s: LBFGS.update(s, (B + 1,)), "state comes from another problem: fun, args"),
    "other args in result": (lambda s: LBFGS.result(s, (B + 1,)), "state comes from another problem: fun, args"),
    "other x": (lambda s: LBFGS.update(s._replace(x=s.x + 1), (B,)), "state.x was changed"),
    "other solver": (lambda s: jl.Stepper(fun, solver=jl.BFGS()).update(s, (B,)), "made by LBFGS, but this .* BFGS"),
    "other memory": (lambda s: jl.Stepper(fun, solver=jl.LBFGS(2)).update(s, (B,)), "state comes from another"),
    "other size": (lambda s: LBFGS.update(s, (B[:3],)), "state comes from another problem, or args"),
    "warm": (lambda s: jl.Stepper(fun, solver=jl.Newton()).init(X0, (B,), warm=s), "warm comes from another"),
    "no state": (lambda s: LBFGS.update(s.x, (B,)), "state must be what Stepper.init"),
    "steps": (lambda s: LBFGS.update(s, (B,), steps=-1), "steps must be a whole number"),
    "term": (
        lambda s: jl.Stepper(fun, solver=jl.Newton(), term=L1()).init(X0, (B,)),
        "Newton takes no term, but got L1",
    ),
    "batches": (lambda s: jl.Stepper(fun, solver=jl.SVRG()).init(X0, (B,)), "Use it with minimize_stochastic"),
}


@each(MISUSES)
def test_bad_input_is_named(misuse):
    call, message = misuse

    with pytest.raises((TypeError, ValueError), match=message):
        call(LBFGS.update(LBFGS.init(X0, (B,)), (B,)))


def test_a_deferred_check_takes_no_step_from_the_count():
    """An eager update compiles the second stage apart, and a jitted one has it inline."""
    stepper = jl.Stepper(lambda x: (x - 1) ** 4)
    eager = jitted = stepper.init(3.0)
    update = jax.jit(lambda state: stepper.update(state, steps=7))

    while not jitted.done:
        eager, jitted = stepper.update(eager, steps=7), update(jitted)

        assert (eager.steps, eager.done) == (jitted.steps, jitted.done)
    assert stepper.result(eager).x == pytest.approx(1)
