"""`qp` against cvxpy, certified values and the KKT conditions. Programs are padded, so that few are compiled."""

from functools import partial

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from benchmarks import programs
from benchmarks.programs import Program
from jaxopt_lite.terms import L1, Box
from tests.common import DATA, each, needs_data

INF = np.inf
SIZE, ROWS = 5, 6
in_both_precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def random_program(seed):
    return Program(*(a[0] for a in programs.random(1, SIZE, seed)))


def padded(P, q, A, lower, upper):
    """Pad a program with variables that are zero at the solution, and with free rows."""
    m, n = np.shape(A)
    P = np.pad(np.array(P, float), (0, SIZE - n)) + np.diag(np.arange(SIZE) >= n)
    q = np.pad(np.float64(q), (0, SIZE - n))
    A = np.pad(np.float64(A), [(0, ROWS - m), (0, SIZE - n)])
    lower = np.pad(np.array(lower, float), (0, ROWS - m), constant_values=-INF)
    upper = np.pad(np.array(upper, float), (0, ROWS - m), constant_values=INF)
    return Program(P, q, A, lower, upper)


@jax.jit
def solve_traced(program, low, high):
    return jl.qp(*program, term=Box(low, high))


by_interior_point = jax.jit(partial(jl.qp, solver=jl.InteriorPoint()))


def solve(program, dtype=np.float64, low=-INF, high=INF):
    return solve_traced(
        Program(*(np.asarray(a, dtype) for a in program)), *(np.full(SIZE, b, dtype) for b in (low, high))
    )


def by_cvxpy(program, low=-INF, high=INF, weight=0):
    P, q, A, lower, upper = program
    x = cp.Variable(len(q))
    sides = [(A @ x, lower, upper), (x, np.full(len(q), low), np.full(len(q), high))]
    rows = [e[i] >= b[i] for e, b, _ in sides for i in np.flatnonzero(b > -INF)]
    rows += [e[i] <= b[i] for e, _, b in sides for i in np.flatnonzero(b < INF)]
    objective = cp.quad_form(x, cp.psd_wrap((P + P.T) / 2)) / 2 + q @ x + (weight and weight * cp.norm1(x))
    problem = cp.Problem(cp.Minimize(objective), rows)
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return x.value, problem.value


@pytest.mark.slow(keep=["float64"])
@in_both_precisions
@given(seed=st.integers(0, 10**6), rank=st.integers(0, SIZE), decades=st.sampled_from([0, 3]))
def test_it_agrees_with_cvxpy_in_any_scaling(dtype, seed, rank, decades):
    rng = np.random.default_rng(seed)
    program = random_program(seed)
    program = program._replace(P=program.P[:, :rank] @ program.P[:rank])
    rows = 10.0 ** rng.uniform(-decades, decades, ROWS)
    cost = 10.0 ** rng.uniform(-2 * decades, 2 * decades)
    P, q, A, lower, upper = program

    result = solve((cost * P, cost * q, rows[:, None] * A, rows * lower, rows * upper), dtype, -9, 9)

    accuracy = 1e-8 if dtype == np.float64 else 2e-4
    assert result.converged and result.x.dtype == dtype
    assert result.value / cost == pytest.approx(by_cvxpy(program, -9, 9)[1], rel=accuracy, abs=accuracy)
    assert program.violation(np.float64(result.x)) < 10 * accuracy and abs(result.x).max() <= 9


@given(st.integers(0, 10**6))
def test_the_multipliers_are_exact_and_have_the_stated_sign(seed):
    P, q, A, _, upper = program = random_program(seed)
    result = solve(program)
    x, y = np.asarray(result.x), np.asarray(result.multipliers)

    np.testing.assert_allclose(P @ x + q + y @ A, 0, atol=1e-9)
    assert np.all(y[1:] >= 0) and np.all(y[upper - A @ x > 1e-7] == 0)
    assert result.violation == pytest.approx(program.violation(x), abs=1e-14)


VERDICTS = {
    "x >= 1 and x <= 0": (([[1]], [0], [[1], [1]], [1, -INF], [INF, 0]), jl.Status.INFEASIBLE),
    "equations that differ": ((np.eye(2), [1, 0], [[1, 1], [2, 2]], [1, 3], [1, 3]), jl.Status.INFEASIBLE),
    "a row of zeros": (([[1]], [1], [[0]], [1], [2]), jl.Status.INFEASIBLE),
    "traced bounds that cross": (([[1]], [1], [[1]], [2], [1]), jl.Status.INFEASIBLE),
    "no bound below": (([[0]], [1], [[1]], [-INF], [0]), jl.Status.UNBOUNDED),
    "a ray beside a large cost": ((np.zeros((2, 2)), [1e3, -1], np.eye(2), [1, 0], [2, INF]), jl.Status.UNBOUNDED),
    "a ray in a singular P": ((np.ones((2, 2)), [1, -1], [[1, 1]], [0], [1]), jl.Status.UNBOUNDED),
    "a traced saddle": ((np.diag([1, -1]), [0, 0], np.eye(2), [-1, -1], [1, 1]), jl.Status.STALLED),
    "traced NaN": (([[1]], [np.nan], [[1]], [0], [1]), jl.Status.NONFINITE),
    "a solution at zero": ((np.eye(2), [1, 0], np.eye(2), [0, 0], [INF, INF]), jl.Status.CONVERGED),
    "a far solution": (([[1e-6]], [-1], [[1]], [0], [INF]), jl.Status.CONVERGED),
    "no interior": ((np.eye(2), [1, 2], [[1, 1], [1, 1]], [1, -INF], [INF, 1]), jl.Status.CONVERGED),
    "no objective": ((np.zeros((2, 2)), [0, 0], [[1, 1], [1, -1]], [1, 2], [3, 2]), jl.Status.CONVERGED),
}


@in_both_precisions
@each(VERDICTS)
def test_the_status_is_the_truth(case, dtype):
    program, status = case

    assert jl.Status(int(solve(padded(*program), dtype).status)) == status


def test_a_bound_that_is_zero_but_for_rounding_sets_no_scale():
    result = solve(padded(np.zeros((2, 2)), [-1, -2], [[1, 0], [0, 1], [1, -1]], [0, 0, 1e-30], [1e6, 1e6, 1e-30]))

    assert result.converged and result.value == pytest.approx(-3e6) and result.steps < 20


def test_a_solution_that_is_far_beyond_the_start():
    flat = solve(padded(np.diag([1, 1e-10]), [1, 1], np.eye(2), [-INF, -INF], [1, 1]))

    assert flat.converged
    np.testing.assert_allclose(flat.x[:2], [-1, -1e10])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_solution_that_grows_from_row_to_row_is_no_certificate(sign):
    """Maximise the last entry subject to ``xᵢ <= 30·xᵢ₋₁``, or minimise it subject to ``xᵢ >= 30·xᵢ₋₁``."""
    A = np.eye(SIZE) - 30 * np.eye(SIZE, k=-1)
    b = np.eye(SIZE)[0]
    program = padded(np.zeros((SIZE, SIZE)), -sign * np.eye(SIZE)[-1], sign * A, np.full(SIZE, -INF), sign * b)

    assert solve(program, low=0).value == pytest.approx(-sign * 30**4)
    assert solve(program, np.float32, low=0).status not in (jl.Status.INFEASIBLE, jl.Status.UNBOUNDED)


@pytest.mark.slow
def test_saturated_control_takes_few_steps_from_any_distance():
    program = programs.control(15)
    is_equation = program.lower == program.upper

    for distance in 1, 1e2, 1e4:
        factors = np.where(is_equation, distance, 1)
        far = program._replace(lower=factors * program.lower, upper=factors * program.upper)
        result = by_interior_point(*far)

        assert result.converged and result.steps < 25
        np.testing.assert_allclose(far.P @ result.x + result.multipliers @ far.A, 0, atol=1e-8 * distance)
        assert far.violation(np.asarray(result.x)) < 1e-8 * distance


@pytest.mark.slow
def test_a_double_integrator_that_cannot_arrive_takes_few_steps():
    horizon = 30  # a time step has a force, and then the next position and velocity
    now, before = [[-0.5, 1, 0], [-1, 0, 1]], [[0, -1, -1], [0, 0, -1]]
    A = np.kron(np.eye(horizon), now) + np.kron(np.eye(horizon, k=-1), before)
    P = np.diag(np.tile([0.1, 1, 1], horizon))
    limit = np.tile([1, INF, INF], horizon)

    for position, max_steps in (200, 30), (1e3, 30), (1e4, 80):
        b = position * np.eye(2 * horizon)[0]
        result = by_interior_point(P, 0 * P[0], A, b, b, term=Box(-limit, limit))

        assert result.converged and result.steps < max_steps and result.x[0] == pytest.approx(-1)


def test_a_large_cost_does_not_hide_a_small_one():
    result = solve(padded(np.zeros((2, 2)), [1e6, -1], np.eye(2), [1, 0], [2, 1e6]), np.float32)

    assert not result.converged or result.x[1] == pytest.approx(1e6, rel=1e-4)


def outputs(program, low, high):
    result = jl.qp(*program, term=Box(low, high))
    return jnp.hstack([result.x, result.value])


along = jax.jit(lambda inputs, move: jax.jvp(outputs, inputs, move)[1])
jacobians = jax.jit(jax.jacrev(outputs, (0, 1, 2)))


@pytest.mark.parametrize("seed", range(4))
def test_derivatives_in_all_the_data_match_differences_of_cvxpy(seed):
    rng = np.random.default_rng(seed)
    inputs = random_program(seed), np.full(SIZE, -2.0), np.full(SIZE, 2.0)
    move = jax.tree.map(lambda a: rng.normal(size=a.shape), inputs)
    move[0].lower[0] = move[0].upper[0]  # the equation stays one
    ahead, behind = (
        np.hstack(by_cvxpy(*jax.tree.map(lambda a, d, h=h: a + h * d, inputs, move))) for h in (1e-4, -1e-4)
    )

    in_reverse = jax.tree.map(lambda J, d: np.tensordot(J, d, d.ndim), jacobians(*inputs), move)
    for found in along(inputs, move), sum(jax.tree.leaves(in_reverse)):
        np.testing.assert_allclose(found, (ahead - behind) / 2e-4, rtol=1e-4, atol=1e-4)


def test_the_same_equation_twice_leaves_x_its_derivative():
    program = padded(np.eye(2), [1, 0], [[1, 1], [1, 1]], [1, 1], [1, 1])
    free = np.full(SIZE, INF)

    by_program, _, _ = jacobians(program, -free, free)

    np.testing.assert_allclose(by_program.q[:2, :2], [[-0.5, 0.5], [0.5, -0.5]], atol=1e-9)
    np.testing.assert_allclose((by_program.lower + by_program.upper)[:2].sum(axis=1), 0.5)


@pytest.mark.default_precision
def test_a_layer_trains_in_float32():
    rng = np.random.default_rng(0)
    optimiser = optax.adam(3e-2)
    inputs = rng.normal(size=(100, 64, 8)).astype(np.float32)
    weights = {"root": jnp.eye(8), "in": jnp.array(rng.normal(size=(8, 8))), "A": jnp.array(rng.normal(size=(12, 8)))}

    def loss(weights, inputs):
        P = weights["root"] @ weights["root"].T + jnp.eye(8) / 100
        q = inputs @ weights["in"]
        x = jax.vmap(lambda q: jl.qp(P, q, weights["A"], upper=1).x)(q)
        return jnp.mean((x - jnp.clip(inputs, -0.5, 0.5)) ** 2)

    def step(state, inputs):
        value, gradient = jax.value_and_grad(loss)(state[0], inputs)
        updates, memory = optimiser.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), memory), value

    _, losses = jax.lax.scan(step, (weights, optimiser.init(weights)), inputs)

    assert np.isfinite(losses).all() and losses[-1] < losses[0] / 5


@pytest.mark.slow
def test_a_batch_that_needs_lapack_has_the_gradient_of_its_values():
    batch = programs.random(3, 40)

    def value(program):
        result = jl.qp(*program)
        return result.value, result

    gradient, result = jax.jit(jax.vmap(jax.grad(value, has_aux=True)))(batch)

    np.testing.assert_allclose(result.x[2], by_cvxpy(Program(*(a[2] for a in batch)))[0], atol=1e-7)
    np.testing.assert_allclose(gradient.q, result.x)
    np.testing.assert_allclose(gradient.lower + gradient.upper, -result.multipliers)


@needs_data
@pytest.mark.slow(keep=["QSHARE2B"])
@pytest.mark.parametrize("name", ["QBORE3D", "QCAPRI", "QFORPLAN", "QGROW22", "QSHARE2B"])  # badly scaled
def test_maros_and_meszaros(name):
    program = programs.maros_meszaros(name, DATA)
    result = jl.qp(*program)

    assert result.value == pytest.approx(programs.optima(DATA)[name], rel=1e-8)
    assert program.violation(np.asarray(result.x)) < 1e-6


def test_data_as_people_hold_it():
    P, q, A = np.array([[2, 1], [1, 2]]), np.array([-4, 0]), np.array([[1, 1], [0, 1]])
    forms = [
        (P, q, A, np.array([-INF, 0]), np.array([1, INF])),
        (P.tolist(), q.tolist(), A.tolist(), [None, 0], [1, None]),
        (pd.DataFrame(P), pd.Series(q), scipy.sparse.csc_array(A), pd.Series([-INF, 0]), pd.Series([1, INF])),
    ]
    for form in forms:
        result = jl.qp(*form)
        np.testing.assert_allclose(np.hstack([result.x, result.multipliers]), [1, 0, 2, -3], atol=1e-12)


def test_another_term_goes_to_the_augmented_lagrangian():
    program = random_program(0)
    result = jl.qp(*program._replace(A=scipy.sparse.csr_array(program.A)), term=L1(0.5))

    np.testing.assert_allclose(result.x, by_cvxpy(program, weight=0.5)[0], atol=1e-6)


@pytest.mark.parametrize("bounds", [{}, {"lower": None, "upper": None}], ids=["omitted", "None"])
def test_the_augmented_lagrangian_takes_rows_with_no_bounds(bounds):
    result = jax.eval_shape(lambda: jl.qp(np.eye(2), [1, 1], [[1, 1]], **bounds, solver=jl.AugmentedLagrangian()))

    assert result.multipliers.shape == (1,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lower": 3}, "lower=3.0 exceeds upper=1.0"),
        ({"upper": [1, 2]}, "each of the 1 rows of A"),
        ({"upper": np.nan}, "upper must be a number"),
        ({"A": None}, "A is None"),
        ({"A": [1, 1]}, "A must be a matrix with 2 columns"),
        ({"P": np.eye(3)}, r"P must have shape \(2, 2\)"),
        ({"q": [[1, 1]]}, "q must be a vector"),
        ({"q": [1, np.nan]}, "q holds NaN"),
        ({"P": np.diag([1, -1e-3])}, "not positive semidefinite"),
        ({"P": scipy.sparse.csr_array([[0, 1], [1, 0]])}, "not positive semidefinite"),
        ({"solver": jl.LBFGS()}, "LBFGS takes no constraints"),
        ({"solver": jl.InteriorPoint(), "term": L1()}, "only Box and NonNegative"),
        ({"solver": jl.InteriorPoint(), "P": None, "q": np.ones(10**5), "A": np.ones((1, 10**5))}, "will not fit"),
        ({"diff": jl.Unrolled(), "max_steps": 5}, "Unrolled does not take constraints"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(change, message, compilations):
    with pytest.raises(ValueError, match=message):
        jl.qp(**{"P": np.eye(2), "q": [1, 1], "A": [[1, 1]], "upper": 1} | change)

    assert not compilations
