"""The contract of every minimiser, at default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from benchmarks.objectives import chained_rosenbrock
from tests.common import SOLVERS, softplus_data, softplus_sum

SHAPES = {
    "parabola": lambda x: jnp.sum((x - 5) ** 2),
    "rosenbrock": chained_rosenbrock,
    "exponential": lambda x: jnp.sum(jnp.exp(x) - x),
    "barrier": lambda x: jnp.sum(10 * x - jnp.log(x)),
    "cancelling": lambda x: jnp.sum(jnp.exp(x - 1) - x),
    "concave": lambda x: -jnp.sum(x**2),
    "linear": jnp.sum,
    "cubic": lambda x: jnp.sum(x**3),
    "root": lambda x: jnp.sum(jnp.sqrt(x)),
    "tiny_variable": lambda x: (x[0] - 1) ** 2 + jnp.cosh(1e9 * x[1] - 1),
    "kink": lambda x: jnp.sum(jnp.abs(x - jnp.pi)),
}


def family(x, which, scale, shift):
    """All the shapes as one function, so that each solver compiles once."""
    return scale * jax.lax.switch(which, list(SHAPES.values()), x) + shift


def solve(solver, shape, x0, scale=1.0, shift=0.0, dtype=np.float64, **keywords):
    args = np.int32(list(SHAPES).index(shape)), scale, shift
    return jl.minimize(family, np.full(2, x0, dtype), args, solver=solver, on_failure="ignore", **keywords)


pytestmark = [pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS), pytest.mark.default_compiler]


@pytest.mark.slow(keep=["*-lbfgs", "*-newton"])
@pytest.mark.parametrize("scale", [1e-10, 1.0, 1e10])
@pytest.mark.parametrize(
    ("shape", "x0", "solution"),
    [
        ("parabola", 0, 5),
        ("exponential", 50, 0),
        ("barrier", 1, 0.1),
        ("cancelling", 3, 1),
        ("rosenbrock", [-1.2, 1], 1),
    ],
)
def test_the_answer_does_not_depend_on_the_scale(solver, shape, x0, solution, scale):
    result = solve(solver, shape, x0, scale)

    assert result.converged
    np.testing.assert_allclose(result.x, solution, atol=1e-7)


@pytest.mark.slow(keep=["0.0-lbfgs", "10000.0-lbfgs", "100000000.0-lbfgs"])
@pytest.mark.parametrize("shift", [0.0, 1e4, 1e8])
def test_float32_follows_slopes_where_values_carry_nothing(solver, shift):
    result = solve(solver, "rosenbrock", [-1.2, 1], shift=shift, dtype=np.float32)

    assert result.converged
    assert result.x.dtype == result.value.dtype == np.float32
    np.testing.assert_allclose(result.x, 1, atol=1e-3)


def test_float32_survives_a_gradient_whose_square_overflows(solver):
    result = solve(solver, "exponential", 50, dtype=np.float32)

    assert result.converged
    np.testing.assert_allclose(result.x, 0, atol=1e-4)


@pytest.mark.parametrize("x0", [1.0, 1 + 1e-12])
def test_a_start_at_the_solution_converges_at_once(solver, x0):
    result = solve(solver, "rosenbrock", x0)

    assert result.converged
    assert result.steps <= 3


@pytest.mark.slow(keep=["float32-*-lbfgs", "float64-*-newton"])
@pytest.mark.parametrize(("shape", "x0"), [("concave", 1), ("linear", 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unbounded_problems_are_reported_promptly(solver, shape, x0, dtype):
    result = solve(solver, shape, x0, dtype=dtype)

    assert result.status == jl.Status.UNBOUNDED
    assert result.steps < 200
    assert np.isfinite(result.x).all()


@pytest.mark.parametrize(("shape", "x0"), [("barrier", -1), ("root", 0)], ids=["value", "gradient"])
def test_a_start_that_is_not_finite(solver, shape, x0):
    result = solve(solver, shape, x0)

    assert (result.status, result.steps) == (jl.Status.NONFINITE, 0)


@pytest.mark.parametrize(("shape", "x0"), [("concave", 0), ("cubic", 0), ("cubic", 1)])
def test_a_stationary_point_that_is_no_minimum_is_left_or_reported(solver, shape, x0):
    result = solve(solver, shape, x0)

    # A plain gradient method takes no escape move, and only an overshoot can carry it past the point.
    if isinstance(solver, jl.GradientDescent | jl.MirrorDescent) and result.value >= 0:
        assert result.status == jl.Status.STALLED
        np.testing.assert_allclose(result.x, 0, atol=1e-8)
    else:
        assert result.status == jl.Status.UNBOUNDED
        assert result.value < -1e50


def test_a_small_step_is_not_success(solver):
    result = solve(solver, "tiny_variable", [1, 0])

    assert result.converged
    np.testing.assert_allclose(result.x, [1, 1e-9], rtol=1e-6)


def test_a_kink_is_approached_but_not_mistaken_for_the_minimum(solver):
    result = solve(solver, "kink", [0, 1], max_steps=2000)

    assert result.status == (jl.Status.MAX_STEPS if result.steps == 2000 else jl.Status.STALLED)
    assert np.abs(result.x - np.pi).min() < 1e-3
    assert result.optimality == 1


@pytest.mark.parametrize("max_steps", [0, 1, 2, 5, 17])
def test_the_value_is_never_above_the_start(solver, max_steps):
    result = solve(solver, "rosenbrock", [-1.2, 1], max_steps=max_steps)

    assert (result.status, result.steps) == (jl.Status.MAX_STEPS, max_steps)
    assert result.value == pytest.approx(float(chained_rosenbrock(result.x)))
    assert result.value <= 24.2


@pytest.mark.slow(keep=["lbfgs", "newton", "proximal"])
def test_a_tolerance_is_absolute_and_one_out_of_reach_stalls(solver):
    args = tuple(a.astype(np.float32) for a in softplus_data(0))

    for tol in 1e-1, 1e-3, 1e-12:
        result = jl.minimize(softplus_sum, np.zeros(5, np.float32), args, solver=solver, tol=tol, on_failure="ignore")

        assert result.converged == (result.optimality <= tol)
        assert result.optimality == pytest.approx(np.abs(jax.grad(softplus_sum)(result.x, *args)).max(), abs=1e-6)
    assert result.status == jl.Status.STALLED
    assert result.steps < 300
    assert result.optimality < 1e-5


@pytest.mark.slow(keep=["lbfgs", "newton"])
@given(seed=st.integers(0, 10**6))
def test_no_restart_does_better(solver, seed):
    args = softplus_data(seed)
    first = jl.minimize(softplus_sum, jnp.zeros(5), args, solver=solver)
    again = jl.minimize(softplus_sum, first.x, args, solver=solver)

    assert again.converged
    assert again.steps <= 5
    assert again.value >= first.value * (1 - 1e-14)
