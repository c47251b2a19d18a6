"""Equations on which plain methods cycle, diverge or make a false claim."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxopt_lite as jl
from benchmarks import systems
from jaxopt_lite.terms import Box
from tests.roots.common import PRECISIONS, scalar

CUBIC_ROOT = min(np.roots([1, 0, -2, 2]).real)
in_both_precisions = pytest.mark.parametrize("dtype", PRECISIONS.values(), ids=PRECISIONS)


def assert_at(result, root, dtype):
    assert result.converged
    np.testing.assert_allclose(
        result.x, root, rtol=max(16 * np.finfo(dtype).eps, 1e-10), atol=1e-10 * np.all(root == 0)
    )


@in_both_precisions
@pytest.mark.parametrize("scale", [1e-12, 1.0, -1e12])
@pytest.mark.parametrize(
    ("name", "x0", "root"),
    [
        ("double", 1, 0),
        ("arctan", 10, 0),
        ("two_roots", 0, 2**0.5),
        ("two_roots", 2**0.5, 2**0.5),
        ("tiny", 1, 1e-7),
        ("logarithm", 1, np.exp(-12)),
        ("exponential", 50, np.log(2)),
    ],
)
def test_the_default_finds_the_root_at_any_scale(name, x0, root, scale, dtype):
    assert_at(scalar(name, x0, dtype, scale), root, dtype)


@in_both_precisions
def test_a_cycle_of_plain_newton_is_usually_left_and_its_minimum_never_claimed(dtype):
    results = [scalar("cycling", x0, dtype) for x0 in np.linspace(0, 2, 11)]

    assert all(result.converged == (abs(result.x - CUBIC_ROOT) < 1e-6) for result in results)
    assert sum(result.converged for result in results) >= 8


@in_both_precisions
def test_an_equation_is_solved_beside_the_rounding_errors_of_a_far_larger_one(dtype):
    def fun(x, c):
        return jnp.stack([1e12 * (x[0] * 0.7 + x[1] - c), 1e-12 * (x[1] ** 2 - 2)])

    for c in np.linspace(2, 5, 20):
        assert_at(jl.root(fun, np.full(2, 9, dtype), (float(c),)), np.array([(c - 2**0.5) / 0.7, 2**0.5]), dtype)


@in_both_precisions
@pytest.mark.parametrize("term", [None, Box(-5.0, 20.0)], ids=["free", "box"])
@pytest.mark.parametrize("scale", [1e-12, 1.0])
@pytest.mark.parametrize(
    "name", ["no_root", "nearly_a_root", "waves", "fading", "jump", "uneven_jump", "narrow", "pole"]
)
def test_a_point_that_is_no_root_is_not_claimed(name, scale, term, dtype):
    for x0 in 1.3, 2**0.5, 1e4 if name == "waves" else -3:
        result = scalar(name, x0, dtype, scale, term=term)

        assert result.status == jl.Status.STALLED
        assert result.steps < 2000
        assert result.optimality <= scalar(name, x0, dtype, scale, term=term, max_steps=0).optimality


@in_both_precisions
@pytest.mark.parametrize(
    ("name", "x0", "box", "root"),
    [
        ("ninth", 3, (-5, 20), 1),
        ("ninth", -5, (-5, 20), 1),
        ("irrational_ninth", 17, (-5, 20), 2**0.5),
        ("cycling", 0, (-5, 20), CUBIC_ROOT),
        ("logarithm", 0, (0, 20), np.exp(-12)),
        ("exponential", 1, (-1e30, 80), np.log(2)),
        ("two_roots", 1, (-5, 20), 2**0.5),  # from here on the ends make no bracket
        ("two_roots", -1, (0.5, np.inf), 2**0.5),
        ("arctan", 10, (0, 20), 0),
    ],
)
def test_one_variable_in_a_box(name, x0, box, root, dtype):
    assert_at(scalar(name, x0, dtype, term=Box(*map(float, box))), root, dtype)


@in_both_precisions
@pytest.mark.parametrize(
    ("name", "x0", "point"),
    [
        ("cos", 1, 0.7390851332151607),
        ("doubling", 0, -1),
        ("swapping", 1, 2**0.5),
        ("detour", 1.5, CUBIC_ROOT),
        ("clip", 3, 1),
    ],
)
def test_fixed_points(name, x0, point, dtype):
    assert_at(scalar(name, x0, dtype, solve=jl.fixed_point), point, dtype)


@in_both_precisions
def test_a_map_that_drifts_has_no_fixed_point_even_where_rounding_gives_it_one(dtype):
    assert not scalar("drift", 0, dtype, solve=jl.fixed_point).converged


def test_zero_memory_is_plain_iteration_and_fails_promptly():
    plain = {"solve": jl.fixed_point, "solver": jl.Anderson(memory=0), "history": lambda x: x, "max_steps": 100}
    result = scalar("cos", 1, np.float64, **plain)

    assert result.converged
    np.testing.assert_allclose(result.history.recorded[1:20], np.cos(result.history.recorded[:19]), rtol=1e-15)
    with pytest.warns(jl.ConvergenceWarning, match="STALLED after 5. steps.*may not contract"):
        scalar("doubling", 0, np.float64, on_failure="warn", **plain)


@pytest.mark.default_precision
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.grad])
def test_there_is_no_derivative_without_a_simple_root(mode):
    slope = jax.jit(mode(lambda c: jl.root(lambda x: x**2 - c, 1.0).x))

    assert slope(4.0) == pytest.approx(0.25)
    assert np.isnan([slope(0.0), slope(-1.0)]).all()


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 10])
def test_the_square_systems_of_more_garbow_and_hillstrom(size):
    chosen = [system for system in systems.square_mgh().values() if system.x0.size == size]
    ours = theirs = 0

    def family(x, which):
        return jax.lax.switch(which, [system.fun for system in chosen], x)

    fun = jax.jit(family)
    for which, system in enumerate(chosen):
        for x0 in system.starts():
            result = jl.root(family, x0, (np.int32(which),), on_failure="ignore")
            minpack = [scipy.optimize.root(fun, x0, which, method, tol=1e-13).x for method in ("hybr", "lm")]

            assert result.converged == (abs(fun(result.x, which)).max() < 1e-8)
            ours += result.converged
            theirs += any(abs(fun(x, which)).max() < 1e-8 for x in minpack)
    assert ours >= theirs + (size == 2)


def test_a_pivot_of_rounding_errors_does_not_lead_to_a_distant_false_root():
    system = systems.square_mgh()["variably_dimensioned-10"]
    starts = np.float32(system.x0 * np.linspace(1, 100, 100)[:, None])
    with jax.enable_x64(False):
        results = jax.vmap(lambda x0: jl.root(system.fun, x0, on_failure="ignore"))(starts)

    np.testing.assert_allclose(results.x[results.converged], 1, atol=1e-4)
    assert results.converged.mean() > 0.9


@pytest.mark.slow(keep=["float32"])
@in_both_precisions
def test_bratu_is_solved_below_its_fold_and_not_claimed_above(dtype):
    system = systems.bratu(20)
    below, above = (
        jl.root(system.fun, system.x0.astype(dtype), (c,), solver=jl.NewtonKrylov(), on_failure="ignore")
        for c in (6.0, 7.0)
    )

    assert below.converged
    assert below.x.max() == pytest.approx(0.797, abs=5e-3)  # the value of the continuous problem
    assert above.status == jl.Status.STALLED


@pytest.mark.default_precision
def test_a_fine_grid_in_float32_converges_although_its_residual_is_all_rounding():
    def residual(u, c):
        return jnp.diff(jnp.pad(u, 1), 2) * (u.size + 1) ** 2 + c * jnp.exp(u)

    for c in 0.5, 1.0, 2.0, 3.0:
        angle = scipy.optimize.brentq(lambda t, c=c: t - (2 * c) ** 0.5 * np.cosh(t / 4), 0, 4.8)

        np.testing.assert_allclose(
            jl.root(residual, np.zeros(299), (c,)).x[149], 2 * np.log(np.cosh(angle / 4)), rtol=3e-4
        )


@pytest.mark.default_precision
def test_implied_volatilities_in_float32_all_converge():
    system = systems.implied_volatilities(2000)
    solve = jax.vmap(lambda *args: jl.root(system.fun, 0.5, args, term=Box(*systems.VOLATILITIES)))
    result = solve(*map(jnp.asarray, system.args))

    assert result.converged.all()
    assert result.optimality.max() < 1e-6


@pytest.mark.default_precision
@pytest.mark.default_compiler
def test_an_ill_conditioned_root_is_claimed_in_float32():
    watson = systems.square_mgh()["watson-6"]  # whose condition number is 5e4
    x0, *_ = watson.starts()

    result = jl.root(watson.fun, np.array(x0, np.float32))

    with jax.enable_x64(True):
        expected = scipy.optimize.root(watson.fun, np.asarray(result.x, float), tol=1e-13).x
    assert result.converged
    np.testing.assert_allclose(result.x, expected, atol=1e-4)
