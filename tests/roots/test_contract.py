"""The contract of every solver of equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from jaxopt_lite.terms import L1, Box, NonNegative
from tests.common import each
from tests.roots.common import PRECISIONS, SOLVERS, layer, layer_data, layer_residual, layer_solution


@pytest.mark.default_compiler
@pytest.mark.slow(keep=["float32-*"])
@each(SOLVERS)
@pytest.mark.parametrize("dtype", PRECISIONS.values(), ids=PRECISIONS)
def test_the_answer_does_not_depend_on_the_scale_and_a_restart_keeps_it(solver, dtype):
    @given(seed=st.integers(0, 10**6), power=st.integers(-20, 20), sign=st.sampled_from([-1, 1]))
    def check(seed, power, sign):
        rows = 10.0 ** np.random.default_rng(seed).integers(-6, 7, 6) if solver != jl.Anderson() else np.ones(6)
        args = *layer_data(seed, dtype=dtype), (sign * 10.0**power * rows).astype(dtype)
        result = jl.root(layer_residual, np.zeros(6, dtype), args, solver=solver)
        again = jl.root(layer_residual, result.x, args, solver=solver)

        assert result.x.dtype == result.value.dtype == dtype
        for each_result in result, again:
            np.testing.assert_allclose(
                each_result.x, layer_solution(*args[:2]), atol=max(1e-9, 64 * np.finfo(dtype).eps)
            )

    check()


@each(SOLVERS)
def test_tolerances_budgets_and_history(solver):
    W, b = layer_data(0)

    def solve(tol, x0=0.0):
        keywords = {"tol": tol, "max_steps": 200, "history": True, "on_failure": "ignore"}
        return jl.fixed_point(layer, np.full(6, x0), (W, b), solver=solver, **keywords)

    for tol in 1e-1, 1e-4, 1e-12:
        result = solve(tol)
        residual = result.x - np.tanh(W @ result.x + b)

        assert result.converged
        assert result.history.optimality[result.steps] == result.optimality <= tol
        assert result.history.optimality[result.steps - 1] > tol
        assert result.optimality == pytest.approx(float(abs(residual).max()), abs=1e-15)
        assert result.value == pytest.approx(float(residual @ residual / 2), abs=1e-14 * tol)
    assert solve(1e-30).steps < 100
    assert (solve(1e-4, np.nan).status, solve(1e-4, np.nan).steps) == (jl.Status.NONFINITE, 0)


@pytest.mark.slow(keep=["anderson"])
@each(SOLVERS)
def test_a_batch_of_pytrees_within_bounds(solver):
    def image(x, c):
        return {"r": jnp.sqrt(c + x["r"]), "z": (x["z"] + 1j * x["r"]) / 2, "name": x["name"]}, x["r"] + 1

    def solve(c):
        x0, term = {"r": -3, "z": jnp.zeros(2, complex), "name": "held"}, {"r": NonNegative(), "z": None, "name": None}
        result = jl.fixed_point(image, x0, (c,), solver=solver, term=term, has_aux=True)
        assert result.x.pop("name") == "held"
        return result.x, result.aux, result.converged

    x, aux, converged = jax.jit(jax.vmap(solve))(jnp.array([2.0, 6.0, jnp.nan]))

    assert converged.tolist() == [True, True, False]
    np.testing.assert_allclose(x["r"][:2], [2, 3], atol=1e-9)
    np.testing.assert_allclose(x["z"][:2], [[2j, 2j], [3j, 3j]], atol=1e-9)
    np.testing.assert_allclose(aux[:2], [3, 4], atol=1e-9)


def test_krylov_solves_a_system_whose_eigenvalues_surround_zero():
    A, b = np.random.default_rng(0).normal(size=(40, 40)), np.ones(40)

    np.testing.assert_allclose(
        jl.root(lambda x: A @ x - b, np.zeros(40), solver=jl.NewtonKrylov()).x, np.linalg.solve(A, b), atol=1e-8
    )


@pytest.mark.parametrize("term", [None, Box(0, 1)])
def test_a_function_with_no_derivative_is_solved_and_says_what_it_lacks(term):
    def fun(x, c):
        return jax.pure_callback(lambda x, c: np.cos(x) - c * x, x, x, c)

    assert jl.root(fun, 0.5, (1.0,), term=term).x == pytest.approx(0.7390851332151607)
    # JAX's check for leaks would replace any error that is raised during a derivative with one of its own.
    with jax.check_tracer_leaks(False), pytest.raises(TypeError, match="neither in reverse mode nor in forward mode"):
        jax.grad(lambda c: jl.root(fun, 0.5, (c,), term=term).x)(1.0)


def test_progress_is_shown(capsys):
    jl.fixed_point(jnp.cos, 1.0, progress=True)
    jax.effects_barrier()

    assert "Anderson" in capsys.readouterr().err


BAD = {
    "too_many": (lambda: jl.root(lambda x: jnp.ones(3) * x[0], np.ones(2)), "3 for 2.*least_squares"),
    "aux": (lambda: jl.root(lambda x: (x, x), np.ones(2)), "has_aux=True"),
    "integers": (lambda: jl.root(lambda x: x > 0, 1.0), "floating-point"),
    "shape": (
        lambda: jl.fixed_point(lambda x: {"a": x["a"].T}, {"a": np.ones((2, 3))}),
        r"x\['a'\].*\(2, 3\) to \(3, 2\)",
    ),
    "structure": (lambda: jl.fixed_point(lambda x: [x], 1.0), "structure that it takes"),
    "complex": (lambda: jl.fixed_point(lambda x: 1j * x, 1.0), "complex start"),
    "minimiser": (lambda: jl.root(jnp.sin, 1.0, solver=jl.LBFGS()), "LBFGS is a minimiser"),
    "root_solver": (lambda: jl.minimize(jnp.sin, 1.0, solver=jl.Anderson()), "Anderson solves equations"),
    "term": (lambda: jl.root(jnp.sin, 1.0, term=L1(1)), "only Box and NonNegative.*L1"),
    "memory": (lambda: jl.Anderson(-1), "memory must be at least 0"),
    "too_large": (lambda: jl.root(jnp.sin, np.ones(10**6), solver=jl.Newton()), "Use NewtonKrylov"),
    "implicit": (lambda: jl.implicit(jnp.sum, np.ones(2)), "1 for 2"),
    "unrolled": (lambda: jl.implicit(jnp.sin, 0.0, diff=jl.Unrolled()), "no steps to unroll"),
}


@pytest.mark.parametrize(("call", "message"), BAD.values(), ids=BAD)
def test_bad_input_is_named_before_a_solve_compiles(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
