"""`ActiveSet` against cvxpy and the KKT conditions, and the default's hand-over to the interior point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from benchmarks.programs import Program
from jaxopt_lite._linalg.basis import Basis
from jaxopt_lite.terms import L1, Box
from tests.constrained.test_qp import INF, ROWS, SIZE, by_cvxpy, in_both_precisions, padded, random_program


def solve(program, dtype=np.float64, low=-INF, high=INF, **settings):
    box = Box(*(np.full(SIZE, bound, dtype) for bound in (low, high)))
    program = (np.asarray(a, dtype) for a in program)
    return jl.qp(*program, term=box, **{"solver": jl.ActiveSet(), "on_failure": "ignore"} | settings)


def two_sided(seed):
    """A program with an equation, rows that are bounded on both sides, and a minimum far outside them."""
    program = random_program(seed)
    return program._replace(q=10 * program.q, lower=np.maximum(program.lower, program.upper - 2))


def test_the_basis_is_the_pseudoinverse_after_any_changes():
    rng = np.random.default_rng(0)
    basis, vectors = Basis.empty(jnp.zeros(SIZE)), np.zeros((SIZE, SIZE))

    for slot in rng.integers(SIZE, size=40):
        vectors[slot] = rng.normal(size=SIZE) * basis.is_free[slot]
        basis = basis.added(slot, basis.decompose(vectors[slot])) if basis.is_free[slot] else basis.dropped(slot)

        matrix, is_free = np.asarray(basis.matrix), np.asarray(basis.is_free)
        np.testing.assert_allclose(matrix[~is_free], np.linalg.pinv(vectors[~is_free]).T, atol=1e-10)
        np.testing.assert_allclose(matrix[is_free] @ matrix.T, np.eye(SIZE)[is_free], atol=1e-10)


@in_both_precisions
@given(seed=st.integers(0, 10**6), powers=st.sampled_from([0, 12]))
def test_it_agrees_with_cvxpy_in_any_units(dtype, seed, powers):
    rng = np.random.default_rng(seed)
    P, q, A, lower, upper = program = two_sided(seed)
    units, rows, cost = (2.0 ** rng.integers(-powers, powers + 1, size) for size in (SIZE, ROWS, None))
    scaled = cost * P * units * units[:, None], cost * q * units, rows[:, None] * A * units, rows * lower, rows * upper

    result = solve(scaled, dtype, -4 / units, 4 / units)

    assert result.converged and result.x.dtype == dtype
    np.testing.assert_allclose(
        result.x * units, by_cvxpy(program, -4, 4)[0], atol=1e-6 if dtype is np.float64 else 1e-3
    )


@given(st.integers(0, 10**6))
def test_the_multipliers_belong_to_the_bounds_that_hold(seed):
    P, q, A, lower, upper = program = two_sided(seed)
    result = solve(program)
    x, y = np.asarray(result.x), np.asarray(result.multipliers)

    np.testing.assert_allclose(P @ x + q + y @ A, 0, atol=1e-9)
    np.testing.assert_allclose((A @ x)[y != 0], np.where(y > 0, upper, lower)[y != 0], atol=1e-12)


@in_both_precisions
@pytest.mark.parametrize(
    ("A", "lower", "upper", "x"),
    [
        ([[1, 1], [2, 2]], [1, 2], [1, 2], [1, 0]),  # the same equation twice
        ([[1, 0], [0, 1], [1, 1], [1, 2]], [0, 0, 0, 0], [INF] * 4, [0, 0]),  # four rows through one vertex
        ([[1, 1], [1, 1]], [1, -INF], [INF, 1], [1, 0]),  # no interior
    ],
)
def test_dependent_rows_do_no_harm(A, lower, upper, x, dtype):
    result = solve(padded(np.eye(2), [1, 2], A, lower, upper), dtype)

    assert result.converged
    np.testing.assert_allclose(result.x[:2], x, atol=1e-6)


def test_a_contradiction_with_the_bounds_is_proved():
    program = padded(np.eye(2), [1, 0], [[1, 1]], [3], [INF])

    assert solve(program, high=1).status == jl.Status.INFEASIBLE
    assert solve(program, high=1.5).converged


def test_a_history_has_every_step_and_the_budget_counts_them():
    program = two_sided(0)
    result, recorded = solve(program), solve(program, history=True, max_steps=20)

    assert recorded.steps == result.steps > 2
    assert np.all(np.diff(recorded.history.value[1 : result.steps + 1]) >= 0)  # as the dual value does
    np.testing.assert_allclose(recorded.x, result.x, atol=1e-12)
    cut_short = solve(program, max_steps=2)
    assert cut_short.status == jl.Status.MAX_STEPS and cut_short.steps == 2


def test_the_default_tries_it_first_and_hands_over_what_it_cannot_finish():
    program = two_sided(0)
    steps = solve(program).steps
    assert solve(program, solver=None).steps == steps != solve(program, solver=jl.InteriorPoint()).steps

    infeasible = padded(np.eye(2), [1, 0], [[1, 1], [1, 1]], [3, -INF], [INF, 1])
    assert solve(infeasible, solver=None).status == jl.Status.INFEASIBLE


def test_each_member_of_a_batch_gets_the_method_that_it_needs():
    definite = two_sided(0)
    singular = definite._replace(P=definite.P[:, :2] @ definite.P[:2])
    batch = Program(*map(np.stack, zip(definite, singular, strict=True)))

    result = jax.vmap(lambda program: jl.qp(*program, tol=1e-9))(batch)

    assert result.converged.all() and result.steps[0] == solve(definite).steps
    np.testing.assert_allclose(result.value, [by_cvxpy(definite)[1], by_cvxpy(singular)[1]], rtol=1e-7)


def test_a_traced_singular_matrix_is_an_honest_failure():
    result = jax.jit(lambda P: jl.qp(P, [1, -1], solver=jl.ActiveSet(), tol=1e-6))(np.ones((2, 2)))

    assert result.status == jl.Status.STALLED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"P": None}, "ActiveSet needs a positive definite P"),
        ({"P": np.outer([0.1, 0.3], [0.1, 0.3])}, "ActiveSet needs a positive definite P"),
        ({"term": L1()}, "ActiveSet takes only Box and NonNegative"),
    ],
)
def test_a_program_that_it_cannot_take_is_refused_before_anything_compiles(change, message, compilations):
    with pytest.raises(ValueError, match=message):
        jl.qp(**{"P": np.eye(2), "q": [1, 1], "solver": jl.ActiveSet()} | change)

    assert not compilations


@pytest.mark.parametrize("constraints", [None, jl.Constraint(jnp.sum, 1, 1)])
def test_it_is_only_for_qp(constraints):
    with pytest.raises(ValueError, match="ActiveSet solves only quadratic programs"):
        jl.minimize(lambda x: x @ x, jnp.ones(2), constraints=constraints, solver=jl.ActiveSet())
