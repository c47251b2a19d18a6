"""One suite holds every term to the properties of a prox, and to cvxpy's answer."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxopt_lite as jl
from jaxopt_lite.terms import (
    L1,
    Affine,
    Box,
    BoxHyperplane,
    ElasticNet,
    GroupLasso,
    L1Ball,
    L2Ball,
    NonNegative,
    NuclearNorm,
    Simplex,
    SquaredL2,
)
from tests.common import central_difference, each

ROW = np.array([0.5, 0, 2])
NORMAL = np.array([[1, -2, 0], [0.5, 1, -1]])
EQUATIONS = np.array([[1, 2, 0, -1, 0, 1], [0, 1, 1, 0, 3, -1], [1, 3, 1, -1, 3, 0]])  # the last is the others' sum
# Each term on a 2 × 3 array, with its penalty and its constraints for cvxpy.
TERMS = {
    "l1": (L1(ROW), lambda z: (cp.sum(cp.abs(z) @ ROW), [])),
    "box": (Box(-1, ROW), lambda z: (0, [z >= -1, z <= np.tile(ROW, (2, 1))])),
    "non_negative": (NonNegative(), lambda z: (0, [z >= 0])),
    "simplex": (Simplex(2), lambda z: (0, [z >= 0, cp.sum(z) == 2])),
    "simplices": (Simplex(ROW, axis=0), lambda z: (0, [z >= 0, cp.sum(z, axis=0) == ROW])),
    "box_plane": (
        BoxHyperplane(-1, 2, NORMAL, 3),
        lambda z: (0, [z >= -1, z <= 2, cp.sum(cp.multiply(NORMAL, z)) == 3]),
    ),
    "cone": (BoxHyperplane(0, np.inf, NORMAL, 0), lambda z: (0, [z >= 0, cp.sum(cp.multiply(NORMAL, z)) == 0])),
    "l1_ball": (L1Ball(3), lambda z: (0, [cp.sum(cp.abs(z)) <= 3])),
    "affine": (Affine(EQUATIONS, [1, 2, 3]), lambda z: (0, [EQUATIONS[:2] @ cp.vec(z, order="C") == [1, 2]])),
}
POLYHEDRAL = list(TERMS)
TERMS |= {
    "ridge": (SquaredL2(ROW), lambda z: (cp.sum(cp.square(z) @ ROW) / 2, [])),
    "elastic_net": (ElasticNet(ROW, 3), lambda z: (cp.sum(cp.abs(z) @ ROW) + 1.5 * cp.sum_squares(z), [])),
    "group_rows": (GroupLasso(4), lambda z: (4 * cp.sum(cp.norm(z, axis=1)), [])),
    "group_columns": (GroupLasso(ROW, axis=0), lambda z: (cp.norm(z, axis=0) @ ROW, [])),
    "nuclear": (NuclearNorm(3), lambda z: (3 * cp.normNuc(z), [])),
    "l2_ball": (L2Ball(4), lambda z: (0, [cp.norm(z, "fro") <= 4])),
}
points = arrays(float, (2, 3), elements=st.floats(-9, 9, allow_subnormal=False) | st.sampled_from([-1.0, 0.0, 2.0]))
prox = jax.jit(lambda term, x, step: term.prox(x, step))
jacobians = jax.jit(lambda term, x: [mode(term.prox)(x, 0.7) for mode in (jax.jacfwd, jax.jacrev)])


@each(TERMS)
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-7), (np.float32, 1e-5)])
def test_prox_matches_cvxpy(case, dtype, atol):
    term, describe = case
    for x in np.random.default_rng(0).normal(scale=2, size=(4, 2, 3)):
        z = cp.Variable((2, 3))
        penalty, constraints = describe(z)
        problem = cp.Problem(cp.Minimize(0.7 * penalty + cp.sum_squares(z - x) / 2), constraints)
        problem.solve(cp.OSQP if problem.is_qp() else cp.SCS, eps_abs=1e-10, eps_rel=1e-10)

        ours = prox(term, x.astype(dtype), 0.7)

        assert ours.dtype == dtype
        np.testing.assert_allclose(ours, z.value, atol=atol)
        assert term.value(ours) == pytest.approx(getattr(penalty, "value", 0), abs=10 * atol)
        assert not constraints or term.value(x - 10) == np.inf


@each(TERMS)
@given(x=points, y=points)
def test_prox_is_firmly_nonexpansive_and_lands_in_the_domain(case, x, y):
    p, q = (np.asarray(prox(case[0], point, 0.7)) for point in (x, y))

    assert np.sum((p - q) ** 2) <= np.sum((p - q) * (x - y)) + 1e-12
    assert np.isfinite(case[0].value(p))


@each(TERMS, *POLYHEDRAL)
@given(x=points)
def test_the_jacobian_is_a_projector_at_kinks_too(case, x):
    forward, reverse = (np.reshape(j, (6, 6)) for j in jacobians(case[0], x))

    np.testing.assert_allclose(forward, reverse, atol=1e-12)
    np.testing.assert_allclose(forward @ forward.T, forward, atol=1e-12)


@each(TERMS, *(name for name in TERMS if name not in POLYHEDRAL))
@given(x=points)
def test_the_jacobian_is_symmetric_and_between_zero_and_one_at_kinks_too(case, x):
    forward, reverse = (np.reshape(j, (6, 6)) for j in jacobians(case[0], x))

    np.testing.assert_allclose(forward, reverse, atol=1e-12)
    np.testing.assert_allclose(forward, forward.T, atol=1e-12)
    assert np.all(abs(np.linalg.eigvalsh(forward) - 0.5) <= 0.5 + 1e-12)


@each(TERMS, "ridge", "elastic_net", "group_columns", "nuclear", "affine")
def test_the_gradient_mapping_matches_its_definition(case):
    term = case[0]
    mapping = jax.jit(case[0]._gradient_mapping)
    for x, gradient in np.random.default_rng(0).normal(scale=2, size=(8, 2, 2, 3)):
        x = prox(term, x, 0.7)

        expected = (x - prox(term, x - 0.7 * gradient, 0.7)) / 0.7
        np.testing.assert_allclose(mapping(x, gradient, 0.7), expected, atol=1e-12)


@pytest.mark.parametrize(
    "build",
    [
        lambda p: L1(p[0]),
        lambda p: Box(-p[0], p[1]),
        lambda p: Simplex(p[0] + p[1]),
        lambda p: BoxHyperplane(-p[0], p[1], NORMAL + p[2], p[0] * p[1]),
        lambda p: ElasticNet(p[0], p[1]),
        lambda p: GroupLasso(p * 2, axis=0),
        lambda p: NuclearNorm(3 * p[1]),
        lambda p: L1Ball(3 * p[0]),
        lambda p: L2Ball(p[0]),
        lambda p: Affine(EQUATIONS + p[2], p),
    ],
)
def test_derivatives_in_the_point_and_the_parameters(build):
    function = jax.jit(lambda theta: build(theta[6:]).prox(theta[:6].reshape(2, 3), 0.7))
    theta = np.array([2, -1.5, 0.1, 0.93, 0.4, 1.7, 0.8, 1.1, 0.3])

    np.testing.assert_allclose(jax.jacrev(function)(theta), central_difference(function, theta, 1e-6), atol=1e-8)


@pytest.mark.default_precision
@pytest.mark.parametrize("term", [Simplex(), BoxHyperplane(0, 1, 1, 1)], ids=["simplex", "box_plane"])
def test_large_entries_keep_their_digits(term):
    np.testing.assert_array_equal(term.project([1e8, 1e8, 0]), [0.5, 0.5, 0])


@pytest.mark.default_precision
@pytest.mark.parametrize("scale", [1e20, 8e37])
def test_a_ball_takes_entries_whose_squares_overflow(scale):
    np.testing.assert_allclose(L2Ball(1).project([3 * scale, 4 * scale]), [0.6, 0.8], rtol=2e-7)
    np.testing.assert_array_equal(L1Ball(1).project([-4 * scale, 4 * scale]), [-0.5, 0.5])


@pytest.mark.parametrize("ball", [L1Ball, L2Ball])
@given(x=points)
def test_a_ball_of_radius_zero_is_a_point(ball, x):
    np.testing.assert_array_equal(prox(ball(0), x, 0.7), 0)
    np.testing.assert_array_equal(jacobians(ball(0), x), 0)


@pytest.mark.parametrize(
    ("term", "slope"),
    [(L2Ball(1), 1), (L1Ball(1), 1), (GroupLasso(1), 0), (GroupLasso(0), 1), (NuclearNorm(1), 0), (NuclearNorm(0), 1)],
)
def test_the_jacobian_at_zero(term, slope):
    for jacobian in jacobians(term, np.zeros((2, 3))):
        np.testing.assert_array_equal(jacobian.reshape(6, 6), slope * np.eye(6))


def test_the_nuclear_prox_has_two_derivatives_where_singular_values_tie():
    rng = np.random.default_rng(0)
    x = np.eye(5, 4) * [3, 3, 0, 0]
    directions = rng.normal(size=(5, 4, 2))

    def along(t):
        return NuclearNorm(1 + t[0]).prox(x + directions @ t, 1)

    def reference(t):
        u, values, vt = np.linalg.svd(x + directions @ t, full_matrices=False)
        return u * np.maximum(values - 1 - t[0], 0) @ vt

    second = central_difference(lambda t: central_difference(reference, t, 1e-4), [0, 0], 1e-4)
    np.testing.assert_allclose(jax.jit(jax.hessian(along))(np.zeros(2)), second, atol=1e-6)


def test_affine_does_not_mistake_a_small_equation_for_a_redundant_one():
    term = Affine([[1e-9, 0], [1e9, 1e9]], [1e-9, 3e9])

    np.testing.assert_allclose(prox(term, np.zeros(2, np.float32), 1), [1, 2], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda p: Box(p, 0),
        lambda p: BoxHyperplane(0, 1, 1, 3 * p),
        lambda p: L2Ball(-p),
        lambda p: Affine(np.ones((2, 2)), [0, p]),
    ],
)
def test_a_traced_set_that_is_empty_never_converges(build):
    def status(p):
        return jl.minimize(lambda x: x @ x, jnp.ones(2), term=build(p), tol=1e-3).status

    assert jax.jit(status)(1.0) == jl.Status.NONFINITE


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_a_long_simplex_projection_matches_the_sorted_formula(dtype, atol):
    x = np.random.default_rng(0).standard_cauchy(20_000).clip(-1e3, 3).astype(dtype)
    descending = np.sort(x.astype(float))[::-1]
    cut = np.max((np.cumsum(descending) - 50) / np.arange(1, x.size + 1))

    np.testing.assert_allclose(Simplex(50).project(x), np.maximum(x - cut, 0), atol=atol)


def test_l1_shrinks_the_modulus_of_a_complex_number():
    result = jl.minimize(
        lambda z: jnp.sum(jnp.abs(z - jnp.array([3 + 4j, 0.1j])) ** 2) / 2, np.zeros(2, complex), term=L1()
    )

    np.testing.assert_allclose(result.x, [2.4 + 3.2j, 0], atol=1e-8)


@pytest.mark.slow
def test_one_term_acts_on_a_tree_jointly_and_a_tree_of_terms_on_its_branches():
    def fun(x):
        return sum(jnp.sum((leaf - 1) ** 2) for leaf in jax.tree.leaves(x))

    x0 = {"joint": [np.zeros(3), 0.0], "rows": np.zeros((2, 5)), "free": 0.0}
    x = jl.minimize(fun, x0, term={"joint": Simplex(), "rows": Simplex(axis=1), "free": None}).x

    for found, expected in zip(jax.tree.leaves(x), [1, 0.25, 0.25, 0.2], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-8)


def test_subclasses_with_the_same_fields_are_not_confused():
    class Pull(jl.terms.Term):
        weight: float

        def prox(self, x, step):
            return x + step * self.weight

    class Push(Pull):
        def prox(self, x, step):
            return x - step * self.weight

    assert [prox(kind(1.0), 0.0, 1.0) for kind in (Pull, Push, Pull)] == [1, -1, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(1, 0), "empty"),
        (lambda: Box(np.nan), "lower must be"),
        (lambda: BoxHyperplane(0, 1, [1, 1], 3), "empty"),
        (lambda: BoxHyperplane(0, 1, 1, 3).project(np.zeros(2)), "empty"),
        (lambda: Simplex(-1), "empty"),
        (lambda: Affine([[1, 1], [2, 2]], [1, 1]), "empty"),
        (lambda: Affine([[1, 1]], [1, 1]), "one entry of b for each"),
        (lambda: Affine([1, 1], 1).project(np.zeros(3)), "a column for each of 3"),
        (lambda: L2Ball(-1), "radius must be"),
        (lambda: L1Ball([1, 2]), "single number"),
        (lambda: NuclearNorm().prox(np.zeros(3), 1), "one real matrix"),
        (lambda: GroupLasso(axis=2).prox(np.zeros(3), 1), "axis is 2"),
        (lambda: GroupLasso(ROW).prox(np.zeros((2, 3)), 1), "does not broadcast"),
        (lambda: L1(-1), "weight must be"),
        (lambda: Box({"a": 0}).project(0.0), "number or an array"),
    ],
)
def test_bad_parameters_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_float32_equations_keep_their_rank_for_a_float64_point():
    A = np.float32([[0.1, 0.7], [0.3, 2.1]])

    np.testing.assert_allclose(Affine(A, A[:, 0]).project(jnp.zeros(2)), [0.02, 0.14], atol=1e-7)


def test_a_large_equation_does_not_hide_a_contradiction():
    with pytest.raises(ValueError, match="contradict"):
        Affine([[1, 0, 0], [0, 1, 0], [0, 1, 0]], [1e6, 1, 2])


def test_a_masked_entry_projects_to_zero_on_a_simplex():
    np.testing.assert_allclose(Simplex().project(jnp.array([1, 0.5, -jnp.inf])), [0.75, 0.25, 0])
