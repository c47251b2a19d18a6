"""``constraints=``. The hard cases are all quadratic in three variables, so each solver is compiled once for them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from benchmarks.hock_schittkowski import PROBLEMS
from jaxopt_lite.terms import L1, Box
from tests.common import each

INF = np.inf
SOLVERS = {"interior": jl.InteriorPoint(), "lagrangian": jl.AugmentedLagrangian()}
FREE = (0, 0, 0), (0, 0, 0), -INF, INF
CIRCLE = (1, 1, 0), (0, 0, 0), 2, 2


class Case(NamedTuple):
    """A function is ``squares·x² + slopes·x``, and a row is those two and then its bounds."""

    objective: Any
    rows: Any
    x0: Any
    expected: Any  # the solution, or a status
    low: Any = -INF

    def arrays(self, dtype, cost=1.0, row_scale=1.0):
        rows = (row_scale * np.array(part, dtype) for part in zip(*[*self.rows, FREE][:2], strict=True))
        return cost * np.array(self.objective, dtype), *rows, np.array(self.x0, dtype), np.full(3, self.low, dtype)


@functools.partial(jax.jit, static_argnums=0)
def solve(solver, objective, squares, slopes, lower, upper, x0, low):
    rows = jl.Constraint(lambda x: squares @ x**2 + slopes @ x, lower, upper)
    return jl.minimize(lambda x: objective[0] @ x**2 + objective[1] @ x, x0, (), rows, term=Box(low), solver=solver)


SUM = [(0, 0, 1), (1, 1, 0)]
NEAREST = [(1, 1, 1), (-2, 0, 0)]
CASES = {
    "circle": Case(SUM, [CIRCLE], [1, 0.5, 0], [-1, -1, 0]),
    "from the maximum": Case(SUM, [CIRCLE], [1, 1, 0], [-1, -1, 0]),
    "from a stationary point of the row": Case(SUM, [CIRCLE], [0, 0, 0], [-1, -1, 0]),
    "Maratos": Case([(2, 2, 1), (-1, 0, 0)], [((1, 1, 0), (0, 0, 0), 1, 1)], [np.cos(0.1), np.sin(0.1), 0], [1, 0, 0]),
    "Wächter and Biegler": Case(
        [(0, 0, 0), (1, 0, 0)],
        [((1, 0, 0), (0, -1, 0), 1, 1), ((0, 0, 0), (1, 0, -1), 0.5, 0.5)],
        [-2, 3, 1],
        [1, 0, 0.5],
        low=[-INF, 0, 0],
    ),
    "no objective": Case(
        [(0, 0, 0), (0, 0, 0)], [CIRCLE, ((0, 0, 0), (1, -1, 0), 0, 0)], [2, 1, 0], jl.Status.CONVERGED
    ),
    "from afar": Case(NEAREST, [((1, 1, 1), (0, 0, 0), -INF, 0.25)], [1e6, 1e6, 1e6], [0.5, 0, 0]),
    "the same equation twice": Case(SUM, [CIRCLE, CIRCLE], [1, 0.5, 0], [-1, -1, 0]),
    "a zero multiplier": Case(NEAREST, [((0, 0, 0), (1, 1, 0), -INF, 1)], [0, 0, 3], [1, 0, 0]),
    "no active row": Case(NEAREST, [((1, 1, 1), (0, 0, 0), -INF, 9)], [5, 5, 5], [1, 0, 0]),
    "x >= 1 and x <= 0": Case(
        NEAREST, [((0, 0, 0), (1, 0, 0), 1, INF), ((0, 0, 0), (1, 0, 0), -INF, 0)], [3, 1, 1], jl.Status.INFEASIBLE
    ),
    "a negative square": Case(SUM, [((1, 1, 1), (0, 0, 0), -1, -1)], [3, 1, 1], jl.Status.INFEASIBLE),
    "no bound below": Case(SUM, [((0, 0, 0), (1, -1, 0), 1, 1)], [3, 1, 1], jl.Status.UNBOUNDED),
    "NaN": Case(SUM, [CIRCLE], [np.nan, 1, 1], jl.Status.NONFINITE),
}


@each(CASES)
@pytest.mark.parametrize(("solver", "dtype"), [(s, d) for s in SOLVERS for d in ("float64", "float32")])
@pytest.mark.slow(keep=["interior-float64*"])
def test_hard_cases_in_any_scaling(case, solver, dtype):
    for cost, row_scale in (1, 1), (1e6, 1e-4), (1e-6, 1e4):
        result = solve(SOLVERS[solver], *case.arrays(dtype, cost, row_scale))

        if isinstance(case.expected, jl.Status):
            assert jl.Status(int(result.status)) == case.expected
        else:
            assert result.converged
            np.testing.assert_allclose(result.x, case.expected, atol=1e-7 if dtype == "float64" else 1e-3)


@each(SOLVERS)
def test_a_variable_that_stays_at_zero_does_not_hide_a_saddle(solver):
    case = Case([(3, 2, 1), (0, 0, 0)], [((1, 1, 1), (0, 0, 0), 1, 1)], [0.5, 0, 0], None)

    result = solve(solver, *case.arrays(float))

    assert result.converged and result.value == pytest.approx(1)


@pytest.mark.default_precision
def test_a_penalty_that_holds_x_at_zero_is_not_taken_for_infeasibility():
    def solution(square, target, weight):
        rows = jl.Constraint(lambda x: jnp.where(square, x @ x, x[0] + 2 * x[1]), target, target)
        return jl.minimize(lambda x: 1e-6 * x @ x, jnp.zeros(2), constraints=rows, term=L1(weight))

    results = jax.vmap(solution)(np.arange(4) == 2, np.array([1, 1e5, 1, 0.1]), np.array([100.0, 1, 1, 1]))

    assert not np.any(results.status == jl.Status.INFEASIBLE) and results.converged[0] and results.converged[3]
    np.testing.assert_allclose(results.value, [50, 5.25e4, 1, 0.05], rtol=1e-3)


@pytest.mark.slow(keep=["interior"])
@each(SOLVERS)
def test_rounding_in_the_constant_part_of_a_row_is_not_taken_for_infeasibility(solver):
    @jax.jit
    def nearest(A, offset, target, point):
        rows = jl.Constraint(lambda x: A @ (x + offset), target, target)
        return jl.minimize(lambda x: jnp.sum((x - point) ** 2), 0 * point, constraints=rows, solver=solver)

    rng = np.random.default_rng(0)
    for size in [1, 1e-3] * 10:
        A = rng.normal(size=(3, 5))
        offset, feasible, point = rng.normal(size=(3, 5)) * [[1e3], [size], [size]]
        result = nearest(*map(np.float32, (A, offset, A @ (offset + feasible), point)))

        assert result.status in (jl.Status.CONVERGED, jl.Status.STALLED)
        assert result.violation < 1e-2  # a few dozen times the rounding error of the target


@pytest.mark.slow(keep=["interior-float32"])
@pytest.mark.parametrize(("solver", "dtype"), [(s, d) for s in SOLVERS for d in ("float64", "float32")])
def test_the_steep_sides_of_a_valley_do_not_hide_its_slope(solver, dtype):
    @jax.jit
    def along(steepness, end):
        def valley(x):
            return steepness * (x[0] - x[1]) ** 2 / 2 - x[0]

        rows = jl.Constraint(lambda x: x[0], 0, end)
        return jl.minimize(valley, jnp.ones(2, dtype), constraints=rows, solver=SOLVERS[solver])

    assert not along(*np.array([1, INF], dtype)).converged
    for steepness, end in [(1e3, 1e3), (1e4, 100)] if dtype == "float32" else [(1e9, 2), (1e6, 1e4)]:
        assert along(*np.array([steepness, end], dtype)).value == pytest.approx(-end, rel=1e-4)


def test_a_bound_that_blocks_the_steepest_variable_is_not_taken_for_infeasibility():
    case = Case([(1, 1, 1), (0, 0, 0)], [((0, 0, 0), (-1, 1e-6, 0), 2, INF)], [0, 0, 0], None, low=[-1, 0, 0])

    result = solve(SOLVERS["lagrangian"], *case.arrays(float))

    np.testing.assert_allclose(result.x, [-1, 1e6, 0], rtol=1e-6, atol=1e-6)


def test_full_steps_are_not_rejected_near_a_curved_constraint():
    result = solve(jl.InteriorPoint(), *CASES["Maratos"].arrays(float))

    assert result.steps <= 6
    np.testing.assert_allclose(result.multipliers, [-1.5, 0], atol=1e-9)


@pytest.mark.slow(keep=["71"])
@pytest.mark.parametrize("number", [71, 106, 112])
def test_hock_and_schittkowski(number):
    problem = PROBLEMS[number]
    rows = jl.Constraint(problem.rows, 0, problem.row_upper)
    box = Box(problem.lower, problem.upper)
    result = jl.minimize(problem.objective, np.array(problem.x0), constraints=rows, term=box, history=lambda x: x)

    assert result.value == pytest.approx(problem.value, rel=1e-8) and problem.violation(result.x) < 1e-8
    visited = result.history.recorded[: result.steps + 1]
    assert np.all((problem.lower <= visited) & (visited <= problem.upper))


def on_ball(theta, **keywords):
    """The point of a ball that is nearest to (3, 4·theta[0]), with a copy of the constraint and one that is slack."""
    constraints = {
        "ball": jl.Constraint(lambda x, _: (x["a"] ** 2 + x["b"] ** 2) * jnp.ones(2), upper=theta[1] ** 2),
        "slack": jl.Constraint(lambda x, target: [x["a"] - target], upper=[10.0]),
    }
    result = jl.least_squares(
        lambda x, target: [x["a"] - 3, x["b"] - target], {"a": 0.0, "b": 0.0}, (4 * theta[0],), constraints, **keywords
    )
    return jnp.hstack([result.x["a"], result.x["b"], result.value, result.multipliers["ball"].sum()])


def on_ball_exactly(theta):
    target = jnp.array([3, 4 * theta[0]])
    radius = theta[1]
    distance = jnp.linalg.norm(target)
    return jnp.hstack([target * radius / distance, (distance - radius) ** 2 / 2, (distance / radius - 1) / 2])


@pytest.mark.slow(keep=["first"])
@each({"first": jax.jacrev, "second": jax.hessian})
def test_derivatives_of_x_value_and_multipliers(derivative):
    theta = jnp.array([1.0, 2.0])

    np.testing.assert_allclose(jax.jit(derivative(on_ball))(theta), derivative(on_ball_exactly)(theta), atol=1e-7)


@pytest.mark.slow
def test_a_large_problem_with_a_penalty_is_solved_and_differentiated_with_no_matrix():
    target = np.random.default_rng(0).normal(size=6000)

    def solution(total):
        rows = jl.Constraint(jnp.sum, total, total)
        result = jl.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, np.zeros(6000), (), rows, term=L1(0.5))
        return result.x, result.multipliers

    (x, y), (dx, dy) = jax.jit(lambda total: jax.jvp(solution, (total,), (1.0,)))(500.0)

    np.testing.assert_allclose(x, np.sign(target - y) * np.maximum(abs(target - y) - 0.5, 0), atol=1e-7)
    assert x.sum() == pytest.approx(500) and dy == pytest.approx(-1 / np.count_nonzero(x))
    np.testing.assert_allclose(dx, -dy * (x != 0), atol=1e-10)


@pytest.mark.slow
def test_a_constraint_that_has_only_forward_mode():
    def squares(x):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + x[s[0]] ** 2), (0, 0.0))[1]

    result = jl.minimize(jnp.sum, np.array([1, 0.5]), constraints=jl.Constraint(squares, 2, 2))

    np.testing.assert_allclose(np.hstack([result.x, result.multipliers]), [-1, -1, 0.5])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda: {"constraints": jl.Constraint(jnp.sum, 2, 1)}, "lower=2.0 exceeds upper=1.0"),
        (lambda: {"constraints": jl.Constraint(jnp.sum, np.nan)}, "lower must be a number"),
        (lambda: {"constraints": jl.Constraint(np.eye(2), 0)}, "must be a function"),
        (lambda: {"constraints": jl.Constraint(jnp.sin, np.zeros(3))}, "lower does not match"),
        (lambda: {"constraints": jl.Constraint(lambda x: x > 0, 1)}, "Return the quantity itself"),
        (lambda: {"constraints": {"type": "eq", "fun": jnp.sum}}, "must be a jl.Constraint"),
        (lambda: {"constraints": Box(0, 1)}, "goes in term="),
        (lambda: {"constraints": jl.Constraint(jnp.sum, 1), "solver": jl.Newton()}, "Newton takes no constraints"),
        (lambda: {"solver": jl.AugmentedLagrangian(jl.InteriorPoint())}, "InteriorPoint solves whole problems"),
        (lambda: {"solver": jl.InteriorPoint(), "x0": np.zeros(10**5)}, "will not fit"),
    ],
)
def test_bad_input_is_refused(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.minimize(**{"fun": jnp.sum, "x0": np.zeros(2)} | keywords())
