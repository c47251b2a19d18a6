"""Small problems on which a stopping rule is tempted to a false verdict or a wrong derivative."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse

import jaxopt_lite as jl
from benchmarks import mgh, systems, trials
from jaxopt_lite.terms import L1, Box, L2Ball, NonNegative

INF, QUIETLY = np.inf, {"on_failure": "ignore"}
in_both_precisions = pytest.mark.parametrize("dtype", [np.float64, np.float32])


@pytest.mark.slow(keep=["float32"])
@in_both_precisions
def test_a_disc_in_small_units(dtype):
    @jax.jit
    def solve(unit):
        disc = jl.Constraint(lambda x: jnp.sum((x / unit - jnp.array([1, 2])) ** 2), upper=1)
        return jl.minimize(lambda x: (3 * x[0] + 4 * x[1]) / unit, np.zeros(2, dtype), constraints=disc)

    for unit in np.geomspace(1, 1e-12, 13, dtype=dtype):
        result = solve(unit)

        assert result.converged
        assert result.value == pytest.approx(6, rel=1e-5)


@pytest.mark.slow(keep=["*-float32"])
@in_both_precisions
@pytest.mark.parametrize("terms", [1, 1000], ids=["steep", "faint"])
def test_a_program_with_a_ray_is_unbounded(terms, dtype):
    def program(rng):
        ray = np.append(rng.integers(-2, 3, 3), 1)
        root, A, q = rng.integers(-3, 4, (3, 4)), rng.integers(-3, 4, (3, 4)), terms * rng.integers(-3, 4, 4)
        root[:, -1] -= root @ ray
        q[-1] -= q @ ray + 1
        return root.T @ root, q, A * np.where(A @ ray > 0, -1, 1)[:, None], rng.integers(1, 5, 3)

    programs = [program(np.random.default_rng(seed)) for seed in range(200)]
    P, q, A, upper = (np.array(part, dtype) for part in zip(*programs, strict=True))
    status = jax.vmap(lambda P, q, A, upper: jl.qp(P, q, A, upper=upper).status)(P, q, A, upper)

    assert not np.any(status == jl.Status.CONVERGED)
    assert np.mean(status == jl.Status.UNBOUNDED) > (0.9 if dtype is np.float64 else 0.75)


@pytest.mark.default_precision
def test_a_huge_cost_does_not_hide_the_others():
    A = [[1, 0, 1, -1, 0, 0], [0, 1, 0, 0, -1, 0], [1, 0, 1, 0, 0, -1], [1, 1, 1, 0, 0, 0]]
    box = Box(0, [65, 120, 86, INF, INF, INF])

    assert jl.qp(None, [-7, -17, -19, 5e4, 5e4, 9999999], A, upper=[8, 42, 1, 7], term=box).value == pytest.approx(-121)


def whole(x):
    return x


SADDLES = {
    "concave": (lambda x: -x @ x, [0, 0, 0], [(jnp.sum, None, 10), (whole, 0, 100)], None, -100),
    "cosine": (lambda x: jnp.cos(x[0]), [0], [(whole, 0, 4)], None, -1),
    "ball": (lambda x: x[0] ** 2 - x[1] ** 2, [1, 0], [(lambda x: x[0], -1, 1)], L2Ball(1), -1),
    "large": (lambda x: x[1:] @ x[1:] - x[0] ** 2, np.eye(600)[1], [(lambda x: x @ x, None, 1)], None, -1),
}


@pytest.mark.default_precision
@pytest.mark.slow(keep=["cosine"])
@pytest.mark.parametrize("name", SADDLES)
def test_a_maximum_or_a_saddle_is_left(name):
    fun, x0, rows, term, least = SADDLES[name]

    result = jl.minimize(fun, np.float32(x0), constraints=[jl.Constraint(*row) for row in rows], term=term)

    assert result.value == pytest.approx(least, rel=1e-5)


@pytest.mark.default_precision
@pytest.mark.slow
def test_a_constraint_on_eigenvalues_is_not_smooth():
    rows, columns = np.triu_indices(20, 1)
    target = np.random.default_rng(0).uniform(-1, 1, len(rows))

    def eigenvalues(x):
        upper = jnp.zeros((20, 20)).at[rows, columns].set(x)
        return jnp.linalg.eigvalsh(upper + upper.T + jnp.eye(20))

    with pytest.warns(jl.ConvergenceWarning, match="smooth"):
        jl.minimize(lambda x: jnp.sum((x - target) ** 2), 0.01 * target, constraints=jl.Constraint(eigenvalues, 0))


@pytest.mark.default_precision
def test_a_small_level_is_met():
    row = jl.Constraint(lambda x: x[0] + 2 * x[1], 1e-5, 1e-5)

    result = jl.minimize(lambda x: x @ x, np.zeros(2), constraints=row, solver=jl.AugmentedLagrangian())

    np.testing.assert_allclose(result.x, [2e-6, 4e-6], rtol=1e-5)


@pytest.mark.default_precision
def test_rows_that_are_nearly_parallel_do_meet():
    result = jl.qp(np.eye(2), [0, 0], [[1, 1], [1, 1.0003]], [1, 2], [1, 2], **QUIETLY)

    assert result.status == jl.Status.STALLED or np.allclose(result.x, [-3332, 3333], rtol=2e-3)


def logistic(w, X, y):
    return jnp.mean(jnp.logaddexp(0, -y * (X @ w)))


def labelled_rows():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(400), rng.normal(size=(400, 19))])
    return X, np.sign(X @ rng.normal(size=20) / 4 + rng.logistic(size=400))


@pytest.mark.default_precision
def test_an_offset_in_the_data_is_no_minimum():
    X, y = labelled_rows()
    least = jl.minimize(logistic, np.zeros(20), (X, y)).value

    result = jl.minimize(logistic, np.zeros(20), (X + 1e4 * (np.arange(20) > 0), y), **QUIETLY)

    assert result.status == jl.Status.STALLED or result.value == pytest.approx(least, rel=1e-3)


@pytest.mark.default_precision
def test_a_column_that_separates_a_few_rows_leaves_no_minimum():
    X, y = labelled_rows()
    X[:, 1] = (y > 0) & (np.cumsum(y > 0) <= 10)

    with pytest.warns(jl.ConvergenceWarning, match="STALLED.*No minimum"):
        jl.minimize(logistic, np.zeros(20), (X, y))


def test_rounding_in_a_singular_quadratic_is_no_ray():
    for rng in map(np.random.default_rng, range(8)):
        A, b = rng.normal(size=(32, 64)) * np.geomspace(0.1, 10, 32)[:, None], rng.normal(size=32)

        result = jl.minimize(lambda x, H, c: x @ H @ x / 2 - c @ x, np.zeros(64), (A.T @ A, b @ A))

        assert result.value == pytest.approx(-b @ b / 2, rel=1e-9)
        assert abs(result.x).max() < 100


@pytest.mark.default_precision
def test_meyers_problem_from_afar():
    problem = mgh.PROBLEMS["meyer"]

    result = jl.minimize(lambda x: jnp.sum(problem.residual(x) ** 2), 100 * problem.x0, solver=jl.BFGS(), **QUIETLY)

    assert not result.converged or result.value == pytest.approx(87.9, rel=1e-2)


@pytest.mark.default_precision
def test_a_valley_of_rounding_errors_is_no_line_of_roots():
    system = systems.square_mgh()["watson-9"]
    starts = np.random.default_rng(0).normal(10, 0.01, (40, 9))

    results = jax.vmap(lambda x0: jl.root(system.fun, x0))(starts)

    assert np.all(abs(results.x[results.converged]) < 5)  # as all entries of the root are


@pytest.mark.default_precision
@pytest.mark.parametrize(
    ("fun", "x0", "term", "root"),
    [
        pytest.param(lambda x: x - 1e-20, 0.5, Box(0, 1), 1e-20, id="tiny"),
        pytest.param(lambda x: x**2 - 1e-30, 0.5, Box(0, 1), 1e-15, id="nearly double"),
        pytest.param(lambda x: x - 1, 0.0, Box(0, 1e30), 1, id="wide box"),
        pytest.param(lambda v: 1e-12 * jnp.expm1(v / 0.026) - 0.01, 0.0, None, 0.026 * np.log1p(1e10), id="diode"),
    ],
)
def test_a_root_of_any_size(fun, x0, term, root):
    assert jl.root(fun, x0, term=term).x == pytest.approx(root, rel=1e-5, abs=0)


def test_a_row_that_is_nearly_active_does_not_hold_the_derivative():
    def solution(w):
        return jl.minimize(lambda x: -x - w * jnp.log(1 - x**2), 0.0, constraints=jl.Constraint(whole, -1, 1)).x

    np.testing.assert_allclose(list(map(jax.jit(jax.grad(solution)), [1e-6, 1e-7])), -1, rtol=1e-5)


def test_the_derivative_at_a_kink_is_one_sided():
    def first(t):
        return jl.qp(np.array([[2.0, 1], [1, 2]]), jnp.stack([-t, t]), np.eye(2), lower=0).x[0]

    assert round(float(jax.grad(first)(0.0)), 9) in (0, 0.5)


@pytest.mark.default_precision
@pytest.mark.slow(keep=["bracket"])
@pytest.mark.parametrize(
    ("power", "x0", "term"), [(3, 0.5, Box(-1, 2)), (2, np.ones(300), None)], ids=["bracket", "large"]
)
def test_a_multiple_root_has_no_derivative(power, x0, term):
    assert not np.isfinite(jax.grad(lambda a: jl.root(lambda x: x**power - a, x0, term=term).x.sum())(0.0))


@pytest.mark.default_precision
@pytest.mark.slow
def test_adam_has_the_derivative_of_the_certified_support():
    X, y = labelled_rows()
    settings = {"solver": optax.adam(optax.exponential_decay(0.05, 100, 0.9)), "tol": None, "max_epochs": 2000}

    def by_adam(weight):
        loss, key = lambda w, rows: logistic(w, *rows), jax.random.key(0)
        return jl.minimize_stochastic(loss, np.zeros(20), (X, y), key=key, term=L1(weight), **settings).x

    def by_default(weight):
        return jl.minimize(logistic, np.zeros(20), (X, y), term=L1(weight)).x

    np.testing.assert_allclose(jax.jacfwd(by_adam)(0.02), jax.jacfwd(by_default)(0.02), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_dual_that_is_not_unique_gives_the_image_its_derivative():
    noisy = np.kron(np.eye(4), np.ones((16, 16))) + np.random.default_rng(0).normal(size=(64, 64)) / 5

    def roughness(weight):
        def image(p):
            across, down = jnp.pad(p[0], [(1, 1), (0, 0)]), jnp.pad(p[1], [(0, 0), (1, 1)])
            return noisy.astype(weight.dtype) + jnp.diff(across, axis=0) + jnp.diff(down, axis=1)

        start = jnp.zeros((63, 64), weight.dtype), jnp.zeros((64, 63), weight.dtype)
        return jnp.sum(
            image(jl.minimize(lambda p: jnp.sum(image(p) ** 2) / 2, start, term=Box(-weight, weight)).x) ** 3
        )

    assert jax.grad(roughness)(jnp.float32(0.1)) == pytest.approx(
        float(jax.grad(roughness)(jnp.float64(0.1))), rel=1e-2
    )


@pytest.mark.slow(keep=["float64"])
@in_both_precisions
def test_an_entropic_matching_is_sinkhorns(dtype):
    def by_sinkhorn(S):
        def balance(_, P):
            P /= P.sum(0)
            return P / P.sum(1, keepdims=True)

        return jax.lax.fori_loop(0, 200_000, balance, jnp.exp(S / 0.1))

    def by_constraints(S):
        sums = jl.Constraint(lambda P: jnp.stack([P.sum(0), P.sum(1)]), 1, 1)
        start = jnp.full_like(S, 0.25)
        return jl.minimize(lambda P: jnp.sum(0.1 * P * jnp.log(P) - S * P), start, (), sums, term=NonNegative()).x

    found, expected = (jax.jit(lambda S, f=f: jax.jvp(f, (S,), (S.T,))) for f in (by_constraints, by_sinkhorn))
    for S in np.random.default_rng(0).normal(size=(17, 4, 4)) / 2:
        np.testing.assert_allclose(found(S.astype(dtype)), expected(S), atol=1e-6 if dtype == np.float64 else 1e-3)


@pytest.mark.slow
def test_a_swing_up_by_multiple_shooting():
    def solve(dtype, stages=100, step=0.03):
        def defects(z):
            states, forces = z
            _, angle, speed, spin = states[:-1].T
            sin, cos = jnp.sin(angle), jnp.cos(angle)
            push = (forces + 0.3 * sin * (0.5 * spin**2 + 9.81 * cos)) / (1 + 0.3 * sin**2)
            rates = jnp.stack([speed, spin, push, -(push * cos + 9.81 * sin) / 0.5], axis=1)
            return states[1:] - states[:-1] - step * rates, states[0], states[-1] - goal

        goal = np.array([0, np.pi, 0, 0], dtype)
        start = np.linspace(0 * goal, goal, stages + 1, dtype=dtype), np.zeros(stages, dtype)
        return jl.minimize(lambda z: step * jnp.sum(z[1] ** 2), start, (), jl.Constraint(defects, 0, 0)).value

    assert solve(np.float32) == pytest.approx(float(solve(np.float64)), rel=1e-4)


@pytest.mark.default_precision
@pytest.mark.slow
def test_a_large_sparse_program():
    identity = scipy.sparse.eye_array(200_000)

    np.testing.assert_allclose(jl.qp(identity, -np.ones(200_000), identity, upper=0.5).x, 0.5, rtol=1e-5)


def test_a_solve_that_needs_the_second_stage_can_be_repeated():
    def quartic(x):
        return (x - 1) ** 4

    for _ in range(30):
        assert jl.minimize(quartic, 3.0).x == pytest.approx(1)


@pytest.mark.slow
def test_bounds_that_block_one_way_down_do_not_hide_another():
    def fun(x):
        return x[0] ** 2 + x[1] ** 2 + 10 * x[0] * x[1] - x[2] ** 2

    assert jl.minimize(fun, np.zeros(3), term=Box([0, 0, -1], [INF, INF, 1])).value == pytest.approx(-1)


@pytest.mark.parametrize(("kink", "drop"), [(0.0, 1.0), (1.0, 0.01)])
def test_a_start_on_a_concave_kink_is_no_minimum(kink, drop):
    result = jl.minimize(lambda x, kink, drop: (x - kink) ** 2 - drop * jax.nn.relu(x - kink), kink, (kink, drop))

    assert result.x == pytest.approx(kink + drop / 2)


def test_a_small_jump_is_no_root():
    assert not jl.root(lambda x: x - 1 + jnp.where(x > 1, 1e-5, -1e-5), 3.0, **QUIETLY).converged


@pytest.mark.slow(keep=["float64"])
@in_both_precisions
def test_an_infeasible_program_with_a_ray_is_not_unbounded(dtype):
    result = jl.qp(None, -np.ones(2, dtype), [[1, -1], [1, -1]], [1, None], [None, 0], **QUIETLY)

    assert result.status in (jl.Status.INFEASIBLE, jl.Status.STALLED)


@pytest.mark.default_precision
def test_a_point_that_has_come_back_from_afar_is_judged_by_its_own_size():
    result = jl.qp(None, [-1, 0], [[1, -1], [-1, 1.001]], upper=[0, 1], **QUIETLY)

    assert result.status == jl.Status.STALLED or np.allclose(result.x, 1000, rtol=1e-3)


@pytest.mark.slow
def test_an_inflection_at_a_start_of_zero_is_left():
    assert jl.minimize(lambda x: (x[0] - 1) ** 2 + x[1] ** 4 - x[1] ** 3, np.zeros(2)).value == pytest.approx(-27 / 256)


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_steep_valley_does_not_hide_its_floor():
    solve = jax.jit(lambda w: jl.minimize(lambda x: w * (x[1] - x[0]) ** 2 + (x[0] - 1) ** 2, np.array([3.0, 0])))

    for result in map(solve, np.geomspace(1e4, 1e8, 9)):
        assert not result.converged or np.allclose(result.x, 1, atol=3e-3)


@pytest.mark.slow(keep=["dense"])
@pytest.mark.default_precision
@pytest.mark.parametrize("size", [2, 300], ids=["dense", "matrix-free"])
def test_a_valley_that_bends_is_no_set_of_minima_if_its_floor_slopes(size):
    @jax.jit
    def solve(x0, weight, is_rosenbrock):
        def fun(x):
            rosenbrock = weight * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
            never_least = weight + x[0] ** 2 + (x[0] * x[1] - 1) ** 2
            return jnp.where(is_rosenbrock, rosenbrock, never_least) + jnp.sum((x[2:] - 1) ** 2)

        return jl.minimize(fun, jnp.pad(x0, (0, size - 2)))

    for x0 in np.array([[-1.2, 1], [2, 2], [3, -1]]):
        assert not solve(x0, 1.0, False).converged
        for result in (solve(x0, weight, True) for weight in [*np.geomspace(1e4, 1e11, 22).tolist(), 2610157.2]):
            assert not result.converged or np.allclose(result.x, 1, atol=3e-3)


@pytest.mark.slow
def test_a_faint_saddle_with_no_matrix_is_left():
    assert (
        jl.minimize(lambda x: 100 * jnp.sum(jnp.diff(x) ** 2) + 1e-3 * jnp.sum((x**2 - 1) ** 2), np.zeros(129)).value
        < 1e-12
    )


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_distant_wall_ends_a_ray():
    assert jl.minimize(lambda x: jnp.maximum(x - 1e7, 0) ** 2 - x, 0.0, **QUIETLY).status != jl.Status.UNBOUNDED


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_maximum_on_the_simplex_is_left():
    assert jl.minimize(lambda x: -x @ x, np.ones(3) / 3, term=jl.terms.Simplex()).value == pytest.approx(-1)


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_line_is_fitted_to_years():
    years = np.arange(2000.0, 2021)
    y = (years - 2000) / 2 + np.sin(years)

    np.testing.assert_allclose(
        jl.least_squares(lambda p: p[0] * years + p[1] - y, np.zeros(2)).x, np.polyfit(years, y, 1), rtol=1e-3
    )


@pytest.mark.slow
@in_both_precisions
def test_a_valley_that_curves_downhill_is_followed(dtype):
    """Peano's surface has a minimum at the origin along every straight line."""
    result = jl.minimize(lambda x: (x[1] - x[0] ** 2) * (x[1] - 2 * x[0] ** 2), np.zeros(2, dtype), **QUIETLY)

    assert result.status == jl.Status.UNBOUNDED


@pytest.mark.slow
@in_both_precisions
@pytest.mark.parametrize(("tail", "is_attained"), [(jax.nn.softplus, False), (lambda t: jnp.maximum(t, 0) ** 3, True)])
def test_a_plateau_is_a_solution_only_if_the_function_reaches_it(tail, is_attained, dtype):
    x0 = np.array([400, 400], dtype)

    minimum = jl.minimize(lambda x: tail(1 - x[0] - x[1]) + (x[0] - x[1]) ** 2, x0, **QUIETLY)
    root = jl.root(lambda x: jnp.stack([tail(1 - 2 * x[0]), x[1] - 2]), x0, **QUIETLY)

    assert minimum.converged == root.converged == is_attained


@pytest.mark.slow
def test_the_edge_of_a_plateau_is_a_solution():
    """Newton's method lands on it exactly, where JAX halves the slope of a maximum."""
    rows = np.random.default_rng(0).normal(size=(20, 6, 3))
    rows *= np.sign(rows.sum(axis=2, keepdims=True))

    results = jax.vmap(lambda A: jl.minimize(lambda w: jnp.sum(jnp.maximum(0, 1 - A @ w) ** 2), np.zeros(3)))(rows)

    assert results.converged.all()


@pytest.mark.slow
@pytest.mark.default_precision
def test_a_plateau_whose_other_end_overflows_is_no_solution():
    assert not jl.minimize(lambda x: jnp.exp(100 - x), 250.0, **QUIETLY).converged


@jax.jit
def quartic_with_l1(x0, linear, square, cube):
    return jl.minimize(lambda x: linear @ x + square @ x**2 + cube @ x**3 + jnp.sum(x**4), x0, term=L1(1))


@pytest.mark.parametrize(
    ("x0", "linear", "square", "cube", "solution"),
    [
        ([0, 0], [-1, 0], [-1, 1], [0, 0], [0.5**0.5, 0]),
        ([0, 0], [-1, -1], [-1, 1], [0, 0], [0.5**0.5, 0]),
        ([-0.5, 0.5], [-1, 0], [-0.5, 0], [0, 0], [0.5, 0]),
        ([0, 0], [-1, -1], [0, 0], [-1, 1], [0.75, 0]),
        ([0, 0], [-1, 1], [1, 0], [0, 0], [0, 0]),
    ],
)
def test_a_kink_with_a_zero_multiplier_does_not_hide_a_way_down(x0, linear, square, cube, solution):
    result = quartic_with_l1(*np.float64([x0, linear, square, cube]))

    assert result.converged
    np.testing.assert_allclose(result.x, solution, atol=1e-7)


@pytest.mark.parametrize("excess", np.geomspace(1e-15, 1e-3, 5))
def test_a_slope_that_just_beats_the_weight_sends_no_newton_step_astray(excess):
    result = quartic_with_l1(*np.float64([[0, 0], [-1 - excess, 0], [0, 0], [0, 0]]))

    assert result.converged
    assert result.value == pytest.approx(-3 * (excess / 4) ** (4 / 3), abs=1e-15)


@pytest.mark.slow
@in_both_precisions
@pytest.mark.parametrize("ridge", [0.0, 2.0])
def test_a_variable_that_stops_just_short_of_its_kink_does_not_hide_a_saddle(ridge, dtype):
    """Each slope equals the weight, so the origin is stationary. The value falls along (−1, −1, 0)."""

    def fun(x, ridge):
        return x[0] + x[1] - x[2] - 3 * x[0] * x[1] - (x[0] + x[1]) * x[2] - ridge / 2 * x @ x + jnp.sum(x**4)

    term = jl.terms.ElasticNet(*dtype([1, ridge]))
    for x0 in np.random.default_rng(0).uniform(0, 0.1, (12, 3)).astype(dtype):
        result = jl.minimize(fun, x0, (np.array(ridge, dtype),), term=term, **QUIETLY)

        assert result.converged
        assert result.value < -0.1


def test_a_zero_row_that_cannot_be_met_is_no_rounding_error():
    A = np.array([[0.0, 0, 0], [0, -1, 1], [-2, -2, 0]])
    lower, upper, q = np.array([[1.0, 1, 1], [1, 2, 1], [2, 0, 2]])

    general = jl.minimize(lambda x: q @ x, np.zeros(3), (), jl.Constraint(lambda x: A @ x, lower, upper), **QUIETLY)

    assert jl.qp(None, q, A, lower, upper, **QUIETLY).status == jl.Status.INFEASIBLE
    assert general.status in (jl.Status.INFEASIBLE, jl.Status.STALLED, jl.Status.MAX_STEPS)


@pytest.mark.parametrize(("square", "cube", "first", "least"), [(-2, 0, 0, -1), (0, -4 / 3, 0.1, -1 / 3)])
def test_a_saddle_or_an_inflection_in_one_of_many_variables_is_left(square, cube, first, least):
    def fun(x, square, cube):
        return jnp.sum((x[1:] - x[0] ** 2) ** 2) + square * x[0] ** 2 + cube * x[0] ** 3 + x[0] ** 4

    x0 = np.append(-first, np.random.default_rng(0).normal(size=139))

    assert jl.minimize(fun, x0, (float(square), float(cube))).value == pytest.approx(least)


@pytest.mark.slow(keep=["float32-*-2"])
@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize(("dtype", "least_weight"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_an_inflection_on_a_sphere_of_low_values_is_not_claimed(dtype, least_weight, size):
    def fun(x, units, axis, weight, offset):
        x *= units
        return (x @ x - 1) ** 2 + weight * ((axis @ x) ** 3 + offset)

    rng = np.random.default_rng(0)
    for weight, is_rotated in itertools.product(np.geomspace(least_weight, 1, 20), [False, True]):
        axis = np.eye(size)[0] + is_rotated * rng.normal(size=size)
        axis /= np.linalg.norm(axis)
        units = 2.0 ** rng.integers(-12, 13, size)
        x0 = (rng.normal(size=size) / units).astype(dtype)
        offset = 1 if weight == 1 else 0  # whose rounding error hides the start of the fall
        args = tuple(np.array(arg, dtype) for arg in (units, axis, weight, offset))
        result = jl.minimize(fun, x0, args, **QUIETLY)

        assert not result.converged or axis @ (units * result.x) < -0.9


@pytest.mark.slow
def test_a_fit_whose_parameters_cancel_on_their_way_to_infinity_is_not_claimed():
    case = trials.with_bounds(mgh.PROBLEMS["bard"])

    for x0 in case.starts.values():
        result = jl.least_squares(case.residual, x0, term=Box(*case.bounds), **QUIETLY)

        assert not result.converged or abs(result.x).max() < 1e3


def test_no_claim_is_made_far_above_the_start():
    def fun(x):
        return x[0] / 2 - x[1] + x[2] - x[2] ** 2 + jnp.sum(x**4)

    result = jl.minimize(fun, np.zeros(3), term=L1(1) + Box([0, -1, -INF], INF), **QUIETLY)

    assert result.value <= 0


def test_a_valley_is_not_claimed_far_along_its_asymptote():
    """From this start, Beale's function falls towards 0.226 as ``x₀ → −∞``. Its minimum is 0."""
    result = jl.least_squares(mgh.beale, np.full(2, 100.0), **QUIETLY)

    assert not result.converged or result.value < 1e-20
