"""What a solve keeps alive, and what its compiled program plans to hold."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from jaxopt_lite._jax import compilation
from tests.common import each

QUICK = {"solver": jl.GradientDescent(0.25), "tol": 1e-6}
SOLVES = {
    "minimize": lambda data: jl.minimize(lambda x: jnp.mean((x - data) ** 2), 0.0, **QUICK),
    "default": lambda data: jl.minimize(lambda x: jnp.mean((x - data) ** 4), 0.0),
    "root": lambda data: jl.root(lambda x: jnp.mean(x - data), 0.0, tol=1e-6),
    "constraint": lambda data: jl.minimize(jnp.square, 0.0, (), jl.Constraint(lambda x: x - data, 0), tol=1e-6),
    "stochastic": lambda data: jl.minimize_stochastic(
        lambda x, rows: jnp.mean((x - jnp.asarray(data)[rows]) ** 2),
        0.0,
        np.arange(7),
        key=jax.random.key(0),
        solver=jl.SGD(0.1),
    ),
}


@pytest.mark.slow(keep=["*minimize*"])
@pytest.mark.parametrize("convert", [np.array, jnp.array])
@each(SOLVES)
def test_an_array_that_fun_closed_over_is_freed(solve, convert):
    data = convert([2.0] * 7)
    result, reference = solve(data), weakref.ref(data)
    del data
    gc.collect()

    assert (result.x, reference()) == (pytest.approx(2, abs=1e-3), None)


@pytest.mark.slow(keep=["minimize"])
@each(SOLVES)
def test_no_tracer_leaks(solve):
    gc.freeze()  # The check collects garbage after each trace, and need not visit older objects.
    with jax.checking_leaks():
        eager, jitted = solve(np.full(7, 2.0)), jax.jit(solve)(np.full(7, 2.0))

    assert [eager.x, jitted.x] == pytest.approx([2, 2], abs=1e-3)


@pytest.mark.skipif(not compilation._MAPS.exists(), reason="only Linux limits the memory maps")
def test_a_sweep_of_compilations_keeps_a_bounded_number_of_memory_maps(monkeypatch):
    def maps():
        return compilation._MAPS.read_bytes().count(b"\n")

    def solve(size):
        jl.minimize(lambda x: jnp.sum((x - 1) ** 2), np.zeros(size), **QUICK)
        return maps()

    monkeypatch.setattr(compilation, "_programs", {})
    monkeypatch.setattr(compilation, "_MIN_PROGRAMS", 1)
    first, second = solve(2), solve(3)
    monkeypatch.setattr(compilation, "_MAX_MAPS", first)

    assert max(map(solve, range(4, 10))) < second + 3 * (second - first)


def planned_bytes(function, *shapes):
    inputs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return jax.jit(function).lower(*inputs).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.default_precision
def test_the_check_of_many_rows_forms_no_matrix():
    def solve(times):
        rows = jl.Constraint(lambda x: jnp.interp(times, jnp.linspace(0, 1, 500), x), upper=1)
        return jl.minimize(lambda x: jnp.sum((x - 2) ** 2), np.zeros(500), (), rows, solver=jl.AugmentedLagrangian()).x

    assert planned_bytes(solve, (4_000_000,)) < 4_000_000 * 500 * 4 / 4


@pytest.mark.slow
@pytest.mark.default_precision
def test_the_gradient_of_a_batch_of_programs_holds_one_kkt_matrix_at_a_time():
    def total(q, P, A):
        return jnp.sum(jax.vmap(lambda q, P, A: jl.qp(P, q, A, upper=1, tol=1e-3).x)(q, P, A))

    shapes = (20_000, 100), (20_000, 100, 100), (20_000, 200, 100)

    assert planned_bytes(jax.grad(total), *shapes) < 20_000 * 300**2 * 4 / 2  # half of all the KKT matrices
