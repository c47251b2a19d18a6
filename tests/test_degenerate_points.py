"""Starts at which the multipliers or the curvature vanish. A claim is judged by sampling the value round its point."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from jaxopt_lite.terms import Box, ElasticNet, GroupLasso, L1Ball, L2Ball, Simplex

INF = np.inf
DIRECTIONS = np.vstack(
    [list(itertools.product([-1, -0.5, 0, 0.5, 1], repeat=3)), np.random.default_rng(0).normal(size=(300, 3))]
)


def quartic(x, g, H, cubes, product):
    return x @ g + (x @ H * x).sum(-1) / 2 + x**3 @ cubes + product * x.prod(-1) + (x**4).sum(-1)


def quartic_with_slope(rng, x, slope):
    """Small whole coefficients, with no curvature at ``x`` from the fourth powers."""
    upper = np.triu(rng.integers(-2, 3, (3, 3)) * (rng.random((3, 3)) < 0.5))
    H = upper + np.triu(upper, 1).T - np.diag(12.0 * x**2)
    cubes, product = rng.choice([-1.0, 0, 0, 1], 3), rng.choice([0.0, 0, 3, -3])
    slope_of_rest = H @ x + 3 * cubes * x**2 + product * np.roll(x, 1) * np.roll(x, 2) + 4 * x**3
    return slope - slope_of_rest, H, cubes, product


def onto_simplex(x):
    shifts = (np.cumsum(-np.sort(-x), -1) - 1) / [1, 2, 3]
    return np.maximum(x - shifts.max(-1, keepdims=True), 0)


def onto_l1_ball(x):
    return np.where(abs(x).sum(-1, keepdims=True) > 1, np.sign(x) * onto_simplex(abs(x)), x)


def length(x):
    return np.linalg.norm(x, axis=-1)


ORIGIN, CORNER, EDGE = np.float64([[0, 0, 0], [1, 0, 0], [0.5, 0.5, 0]])
# The keywords, the starts, the slopes to draw from, the projection and the penalty.
KINKS = {
    "box": ({"term": Box(0, INF)}, [ORIGIN], [[0, 0, 0], [0, 0, 1]], lambda x: x.clip(0), lambda x: 0),
    "elastic net": (
        {"term": ElasticNet(1, np.float64([0, 0, 1])) + Box(np.float64([-INF, -1, 0]), 1)},
        [ORIGIN],
        [[1, -1, -1], [-1, 1, 0], [0.5, 1, -1]],
        lambda x: x.clip([-INF, -1, 0], 1),
        lambda x: abs(x).sum(-1) + x[..., 2] ** 2 / 2,
    ),
    "simplex": ({"term": Simplex()}, [CORNER, EDGE], [[1, 1, 1], [0, 0, 1]], onto_simplex, lambda x: 0),
    "l1 ball": ({"term": L1Ball(1)}, [CORNER], [[-1, 1, -1], [-1, 0, 1]], onto_l1_ball, lambda x: 0),
    "l2 ball": (
        {"term": L2Ball(1)},
        [CORNER],
        [[-1, 0, 0], [-1.875, 0, 0]],
        lambda x: x / np.maximum(length(x), 1)[..., None],
        lambda x: 0,
    ),
    "group": ({"term": GroupLasso(1)}, [ORIGIN], [[1, 0, 0], [0.6, -0.8, 0]], lambda x: x, length),
    "constraints": (
        {"constraints": jl.Constraint(lambda x, *_: x, lower=0)},
        [ORIGIN],
        [[0, 0, 0], [0, 0, 1]],
        lambda x: x.clip(0),
        lambda x: 0,
    ),
}


@pytest.mark.slow(keep=["elastic net"])
@pytest.mark.parametrize("name", KINKS)
def test_no_claim_at_a_kink_has_a_way_down_beside_it(name):
    keywords, starts, slopes, project, penalty = KINKS[name]
    solve = jax.jit(lambda x0, args: jl.minimize(quartic, x0, args, max_steps=500, **keywords))
    rng = np.random.default_rng(0)
    claims = 0

    for _ in range(200):
        x0 = rng.choice(starts)
        args = quartic_with_slope(rng, x0, rng.choice(slopes))
        result = solve(x0, args)
        x = project(np.asarray(result.x))
        nearby = [project(x + radius * DIRECTIONS) for radius in (1e-2, 1e-3)]
        falls = [quartic(x, *args) + penalty(x) - np.min(quartic(y, *args) + penalty(y)) for y in nearby]
        claims += bool(result.converged)

        assert not (result.converged and min(falls) > 1e-13)

    assert claims > (100 if name == "constraints" else 180)


@pytest.mark.parametrize(("cross", "is_minimum"), [(3.0, True), (-3.0, False)])
def test_an_indefinite_hessian_is_a_minimum_if_it_is_copositive(cross, is_minimum):
    result = jl.minimize(lambda x, cross: x @ x + cross * x[0] * x[1], np.zeros(2), (cross,), term=Box(0, 1))

    assert result.converged
    assert result.value == (0 if is_minimum else -1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_quartic_form_that_is_negative_in_a_narrow_cone_is_left(dtype):
    def fun(x, A, weights):
        return (x @ A) ** 4 @ weights + (x @ x) ** 3

    solve = jax.jit(lambda A, weights: jl.minimize(fun, jnp.zeros(3, dtype), (A, weights)))
    rng = np.random.default_rng(0)
    on_sphere = rng.normal(size=(5000, 3))
    on_sphere /= length(on_sphere)[:, None]
    claims = 0

    for _ in range(100):
        A, weights = rng.normal(size=(3, 5)), np.array([1, 1, 1, 1, -(rng.random() ** 2)])
        least = np.min((on_sphere @ A) ** 4 @ weights)
        result = solve(A.astype(dtype), weights.astype(dtype))
        claims += bool(result.converged)

        assert result.value < 0 or least > -0.01

    assert claims >= 97


@pytest.mark.parametrize(("wall", "tilt"), [(1e4, 1.0), (1.0, 1e-4)])
def test_an_inflection_on_a_sphere_in_many_variables_is_not_claimed(wall, tilt):
    def fun(x, wall, tilt):
        return wall * (x @ x - 1) ** 2 + tilt * x[0] ** 3 + 1

    for x0 in np.random.default_rng(0).normal(size=(4, 140)):
        x0[0] = 0
        result = jl.minimize(fun, x0, (wall, tilt), on_failure="ignore", max_steps=500)

        assert not result.converged or result.x[0] < -0.9


@pytest.mark.slow
def test_slight_negative_curvature_along_a_circle_is_followed():
    result = jl.minimize(lambda x: (x @ x - 1) ** 2 + 1e-8 * x.sum() + 1, np.ones(2), on_failure="ignore")

    assert not result.converged or result.x.sum() < -1.4


@pytest.mark.slow
def test_a_group_at_its_threshold_is_freed_whatever_the_signs_of_its_slope():
    slope = np.array([0.5, -0.5, 0.5, -0.5])
    result = jl.minimize(lambda x: slope @ x - x @ x + (x @ x) ** 2, np.zeros(4), term=GroupLasso(1))

    assert result.value == pytest.approx(-0.25)


@pytest.mark.slow
def test_a_cubic_whose_slope_is_lost_beside_a_multiplier_is_not_claimed():
    def fun(x):
        d = x - 0.25
        return -d.sum() + (d[1] - d[3]) ** 2 / 2 + d[1:].prod() + (d @ d) ** 2

    keywords = {"term": Box(0, INF), "constraints": jl.Constraint(jnp.sum, 1, 1), "on_failure": "ignore"}
    result = jl.minimize(fun, np.array([0, 0.25, 0.5, 0.25]), **keywords)

    assert not result.converged or result.value < -1e-6


def complete_matrix(fraction_of_largest_weight, **options):
    rng = np.random.default_rng(0)
    is_seen = rng.random((4, 4)) < 0.6
    seen = is_seen * rng.normal(size=(4, 4))
    term = jl.terms.NuclearNorm(fraction_of_largest_weight * np.linalg.norm(seen, 2))
    return jl.minimize(lambda x: jnp.sum((is_seen * x - seen) ** 2) / 2, np.zeros((4, 4)), term=term, **options)


@pytest.mark.slow
def test_matrix_completion_at_the_largest_useful_weight_ends_at_zero():
    result = complete_matrix(1.0)

    assert result.steps < 50
    np.testing.assert_allclose(result.x, 0, atol=1e-12)


@pytest.mark.slow
def test_steps_that_leave_the_value_as_it_is_do_not_each_pay_for_a_check():
    result = complete_matrix(1 - 4e-14, max_steps=5000, on_failure="ignore")

    assert result.evaluations < 50_000
    np.testing.assert_allclose(result.x, 0, atol=1e-12)


@pytest.mark.slow
def test_a_regular_solution_on_the_simplex_has_its_derivative():
    @jax.jit
    def solve(q, P, dq):
        return jax.jvp(
            lambda q: jl.minimize(lambda x: q @ x + x @ P @ x / 2, np.ones(4) / 4, term=Simplex()).x, [q], [dq]
        )

    rng = np.random.default_rng(0)
    for _ in range(300):
        root = rng.normal(size=(6, 4)) * 10 ** rng.uniform(-1, 1, 4)
        P, q, dq = root.T @ root, rng.normal(size=4), rng.normal(size=4)
        x, dx = map(np.asarray, solve(q, P, dq))
        ones = np.ones((1, np.count_nonzero(x)))
        kkt = np.block([[P[np.ix_(x > 0, x > 0)], ones.T], [ones, 0]])

        np.testing.assert_allclose(dx[x > 0], np.linalg.solve(kkt, np.append(-dq[x > 0], 0))[:-1], atol=1e-8)


def test_a_repeated_top_eigenvalue_gives_a_set_of_minima_on_the_ball():
    result = jl.minimize(lambda x: -(x**2) @ jnp.array([2.0, 2, 1]), np.float64([0, 0, 1]), term=L2Ball(1))

    assert result.converged
    assert result.value == pytest.approx(-2)


@pytest.mark.slow(keep=["float64"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_parabolic_valley_is_claimed_only_if_its_floor_is_level(dtype):
    def fun(x, fade, tilt):
        t = x[0] - 0.3
        return (x[1] - t**2) ** 2 + fade * jnp.exp(-jnp.maximum(t, -50)) + tilt * t

    solve = jax.jit(lambda x0, args: jl.minimize(fun, x0, args, max_steps=1100))
    for x0 in np.random.default_rng(0).normal(size=(8, 2)).astype(dtype):
        assert solve(x0, tuple(dtype([0, 0]))).converged
        assert not solve(x0, tuple(dtype([1, 0]))).converged
        assert not solve(x0, tuple(dtype([0, 1e-7]))).converged


def test_an_asymptote_along_a_rotated_parabola_is_not_claimed_in_any_units():
    def fun(x, rotation, units):
        t, y, z = rotation @ (units * x)
        return (y - t**2) ** 2 / 100 + z**2 + jnp.exp(-jnp.maximum(t, -50)) / 100

    solve = jax.jit(lambda x0, args: jl.minimize(fun, x0, args, max_steps=1100))
    for seed in range(100):
        rng = np.random.default_rng(seed)
        rotation = np.float32(np.linalg.qr(rng.normal(size=(3, 3))).Q)
        units = np.float32(2.0 ** rng.integers(-8, 9, 3))

        assert not solve(np.float32(rng.normal(size=3)) / units, (rotation, units)).converged


def test_a_low_rank_factorisation_is_claimed_at_the_value_of_the_truncated_svd():
    def misfit(factors, M):
        return ((factors[:10] @ factors[10:].T - M) ** 2).sum()

    for seed in range(15):
        rng = np.random.default_rng(seed)
        M = np.float32(rng.random((10, 3)) @ rng.random((3, 8)) + rng.normal(size=(10, 8)) / 20)
        result = jl.minimize(misfit, np.float32(rng.random((18, 3))), (M,))

        assert result.value == pytest.approx((np.linalg.svdvals(np.float64(M))[3:] ** 2).sum(), rel=1e-4)


@pytest.mark.slow(keep=["bounds0"])
@pytest.mark.parametrize("bounds", [{"term": Box(1, INF)}, {"constraints": jl.Constraint(lambda x, _: x, lower=1)}])
def test_a_logarithm_is_unbounded_and_a_fading_power_is_not(bounds):
    def fun(x, weights):
        return weights @ jnp.stack([-jnp.log(x[0]), x[0] ** -0.25]) + x[1]

    def status(*weights):
        return jl.minimize(fun, np.float32([2, 2]), (np.float32(weights),), on_failure="ignore", **bounds).status

    assert status(1, 0) == jl.Status.UNBOUNDED
    assert status(0, 1) in (jl.Status.STALLED, jl.Status.MAX_STEPS)


def test_fourth_and_sixth_powers_on_curved_constraints_are_claimed():
    """Problem 46 of Hock and Schittkowski."""

    def fun(x):
        return (x[0] - x[1]) ** 2 + (x[2] - 1) ** 2 + (x[3] - 1) ** 4 + (x[4] - 1) ** 6

    def rows(x):
        return jnp.array([x[0] ** 2 * x[3] + jnp.sin(x[3] - x[4]) - 1, x[1] + x[2] ** 4 * x[3] ** 2 - 2])

    result = jl.minimize(fun, np.array([0.5**0.5, 1.75, 0.5, 2, 2]), constraints=jl.Constraint(rows, 0, 0))

    np.testing.assert_allclose(result.x, 1, atol=1e-4)


def test_an_inflection_is_seen_from_a_start_that_is_tiny_by_chance():
    result = jl.minimize(lambda x: 1 + x[0] ** 5 + x[1] ** 2, np.float32([1e-4, 0.01]), on_failure="ignore")

    assert not result.converged


@pytest.mark.parametrize(("start", "bound", "solver"), [(100, 5e-6, None), (10, np.float32(5.4907969e-6), jl.LBFGS())])
def test_a_jacobian_from_the_wall_of_a_valley_certifies_nothing(start, bound, solver):
    def powell(x):
        return (1e4 * x[0] * x[1] - 1) ** 2 + (jnp.exp(-x).sum() - 1.0001) ** 2

    box = Box(-INF, np.array([bound, INF]))
    result = jl.minimize(powell, np.array([0.0, start]), term=box, solver=solver, on_failure="ignore")

    assert result.value < 1.1e-8
    assert not result.converged  # The floor falls towards 1e-8 as x[1] grows.


def test_an_inactive_constraint_certifies_no_point_of_a_falling_valley():
    def powell(x, k):
        return (k * x[0] * x[1] - 1) ** 2 + (jnp.exp(-x).sum() - 1 - 1 / k) ** 2

    positive = jl.Constraint(lambda x, k: x[1], lower=0.0)
    solve = jax.jit(lambda x0, k: jl.minimize(powell, x0, (k,), constraints=positive, max_steps=500))
    rng = np.random.default_rng(0)

    for k, t in zip(10 ** rng.uniform(4, 5, 200), rng.uniform(40, 60, 200), strict=True):
        result = solve(np.array([1 / (k * t), t]), k)

        assert not result.converged or result.value < 1e-3 / k**2  # The floor falls towards 1/k² as x[1] grows.


@pytest.mark.slow(keep=["0"])
@pytest.mark.parametrize("offset", [0, -100])
def test_a_sum_of_squares_is_not_unbounded_where_a_variable_has_run_away(offset):
    times = np.linspace(0, 4, 12, dtype=np.float32)

    def misfit(x):
        curve = x[0] / (1 + jnp.exp(-x[1] * (times - x[2]))) + x[3]
        return jnp.sum((curve - 2 / (1 + jnp.exp(-3 * (times - 2)))) ** 2) / 2 + offset

    solve = jax.jit(lambda x0: jl.minimize(misfit, x0))
    starts = np.vstack([[-10.2, -7.7, -5.7, 0.4], np.random.default_rng(0).normal(size=(1000, 4)).round(2) * 10])

    assert all(solve(x0).status != jl.Status.UNBOUNDED for x0 in np.float32(starts))
