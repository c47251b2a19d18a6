"""``multipliers=``: few steps from a good start, and the right answer from any."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lite as jl
from jaxopt_lite.terms import L1, Box
from tests.constrained.test_active_set import solve, two_sided
from tests.constrained.test_qp import INF, ROWS, SIZE, by_cvxpy, padded

STAGES = 10


def control(state, x0=None, **settings):
    """Swing a pendulum upright, with a torque that saturates."""

    def dynamics(plan, state):
        angle, speed = jnp.vstack([state, plan["states"][:-1]]).T
        return plan["states"] - jnp.stack([angle + speed / 10, speed + (jnp.sin(angle) + plan["torques"]) / 10], 1)

    def cost(plan, state):
        return jnp.sum(plan["states"] ** 2) + jnp.sum(plan["torques"] ** 2) / 10

    x0 = x0 or {"states": np.zeros((STAGES, 2)), "torques": np.zeros(STAGES)}
    limits = {"states": None, "torques": Box(-1, 1)}
    return jl.minimize(cost, x0, (state,), {"dynamics": jl.Constraint(dynamics, 0, 0)}, term=limits, **settings)


def on_circle(x0, **settings):
    return jl.minimize(jnp.sum, np.array(x0), constraints=jl.Constraint(lambda x: x @ x, 2, 2), **settings)


@given(seed=st.integers(0, 10**6), is_linear=st.booleans())
def test_a_program_restarted_at_its_solution_takes_one_step(seed, is_linear):
    program = two_sided(seed)
    program = program._replace(P=program.P * (not is_linear))
    cold = solve(program, low=-4, high=4, solver=jl.InteriorPoint())

    warm = solve(program, low=-4, high=4, solver=jl.InteriorPoint(), x0=cold.x, multipliers=cold.multipliers)

    assert warm.converged and warm.steps <= 1
    np.testing.assert_allclose(warm.x, by_cvxpy(program, -4, 4)[0], atol=1e-6)


@given(seed=st.integers(0, 10**6), size=st.sampled_from([0, 1, 1e30]))
def test_any_start_gives_the_solution(seed, size):
    rng = np.random.default_rng(seed)
    program = two_sided(seed)

    result = solve(program, solver=None, x0=rng.normal(size=SIZE), multipliers=size * rng.normal(size=ROWS))

    assert result.converged
    np.testing.assert_allclose(result.x, by_cvxpy(program)[0], atol=1e-6)


def test_a_warm_start_hands_an_infeasible_program_on():
    program = padded(np.eye(2), [1, 0], [[1, 1], [1, 1]], [3, -INF], [INF, 1])

    assert solve(program, solver=None, multipliers=np.ones(ROWS)).status == jl.Status.INFEASIBLE


@pytest.mark.slow(keep=["qp"])
@pytest.mark.parametrize("entry", ["qp", "constraints"])
def test_a_start_far_along_a_ray_is_no_solution(entry):
    """The program's value falls by 1/16 for each unit along (1, 1, 1), which rounding nearly hides at the start."""
    P, q, A = 30 * (3 * np.eye(3) - 1), np.array([20, -20, -1 / 16]), np.array([[1.0, -2, 1]])
    rows = jl.Constraint(lambda x: A @ x, upper=1)

    for x0 in 10.0 ** np.arange(8, 13)[:, None] + np.array([1, 0, 2]):
        if entry == "qp":
            result = jl.qp(P, q, A, upper=1, x0=x0, multipliers=[0], on_failure="ignore")
        else:
            result = jl.minimize(lambda x: x @ (P @ x / 2 + q), x0, constraints=rows, on_failure="ignore")
        assert not result.converged


def test_with_no_rows_the_start_alone_shows_the_active_set():
    result = jl.qp(np.eye(3) + 1, [9, -9, 9], term=Box(-1, 1), x0=[-1, 1, -1])

    assert result.converged and result.steps <= 1 and result.x.tolist() == [-1, 1, -1]


def test_a_receding_horizon_takes_a_quarter_of_the_cold_steps():
    last = control(np.array([0.7, 0.1]))
    assert control(np.array([0.7, 0.1]), last.x, multipliers=last.multipliers).steps <= 1

    for _ in range(5):
        state = np.asarray(last.x["states"][0])
        cold, last = control(state), control(state, last.x, multipliers=last.multipliers)

        assert last.converged and 4 * last.steps <= cold.steps
        np.testing.assert_allclose(last.x["torques"], cold.x["torques"], atol=1e-8)


@pytest.mark.slow
def test_a_warm_start_at_a_maximum_is_not_claimed():
    np.testing.assert_allclose(on_circle([1.0, 1.0], multipliers=-0.5).x, [-1, -1], atol=1e-8)


@pytest.mark.slow
def test_the_augmented_lagrangian_starts_from_them():
    result = on_circle([-1.0, -1.0], multipliers=0.5, solver=jl.AugmentedLagrangian())

    assert result.converged and result.steps <= 1


@pytest.mark.slow
def test_a_traced_start_may_be_nan_and_has_no_derivative():
    def first_entry(q, multipliers):
        return jl.qp(np.eye(2), q, [[1, 1]], upper=1, multipliers=multipliers, solver=jl.ActiveSet(), tol=1e-9).x[0]

    in_q, in_start = jax.grad(first_entry, (0, 1))(np.array([-3.0, 0.0]), np.zeros(1))

    np.testing.assert_allclose(np.r_[in_q, in_start], [-0.5, 0.5, 0], atol=1e-9)
    assert jax.jit(first_entry)(np.array([-3.0, 0.0]), np.full(1, np.nan)) == pytest.approx(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.qp(np.eye(2), [1, 1], [[1, 1]], upper=1, multipliers=[1, 1]), r"multipliers .* shape \(1,\)"),
        (lambda: jl.qp(np.eye(2), [1, 1], [[1, 1]], upper=1, multipliers=[np.nan]), "multipliers must be finite"),
        (lambda: jl.qp(np.eye(2), [1, 1], multipliers=[1]), "there are no constraints"),
        (lambda: jl.least_squares(jnp.sin, np.ones(2), term=L1(), multipliers=[1]), "there are no constraints"),
        (lambda: on_circle([1.0, 0.0], multipliers=np.ones(2)), r"multipliers .* shape \(\)"),
        (lambda: control(np.zeros(2), multipliers=np.zeros((STAGES, 2))), "multipliers must have the structure"),
    ],
)
def test_multipliers_that_do_not_fit_are_refused_before_anything_compiles(call, message, compilations):
    with pytest.raises(ValueError, match=message):
        call()

    assert not compilations
