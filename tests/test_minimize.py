"""The entry point: inputs, compilation, history, progress and failure."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.ode import odeint

import jaxopt_lite as jl
from benchmarks.objectives import chained_rosenbrock
from jaxopt_lite.line_search import Wolfe
from jaxopt_lite.terms import L1, Box, BoxHyperplane, NonNegative, Simplex
from tests.common import SOLVERS, each


def distance(x, target=3.0):
    return sum(jnp.sum(jnp.abs(leaf - target) ** 2) for leaf in jax.tree.leaves(x))


def test_python_integers_are_solved_as_floats_in_the_same_structure():
    x = jl.minimize(distance, {"a": 0, "b": [1, 2]}, (2.5,)).x

    assert jax.tree.map(float, x) == {"a": pytest.approx(2.5), "b": pytest.approx([2.5, 2.5])}


def test_each_leaf_keeps_its_dtype():
    x0 = {"single": np.zeros((2, 2), np.float32), "double": np.zeros(1), "complex": np.complex64(0)}
    x = jl.minimize(distance, x0, (0.1,)).x

    assert jax.tree.map(lambda a: (a.dtype, a.shape), x) == jax.tree.map(lambda a: (a.dtype, a.shape), x0)
    assert distance(x, 0.1) < 1e-10


@pytest.mark.slow(keep=["lbfgs"])
@each(SOLVERS, "lbfgs", "newton")
def test_complex_variables(solver):
    assert jl.minimize(distance, 0j, (1 + 2j,), solver=solver).x == pytest.approx(1 + 2j)


@pytest.mark.parametrize(
    ("size", "settings", "solver"),
    [
        (16, {}, jl.Newton()),
        (16, {"tol": 1e-6}, jl.BFGS()),
        (2, {"tol": 1e-6, "diff": jl.Unrolled()}, jl.Newton()),
        (17, {"tol": 1e-6}, jl.LBFGS()),
    ],
)
def test_the_default_solver_is_the_one_in_the_manual(size, settings, solver):
    default, named = (
        jl.minimize(chained_rosenbrock, np.zeros(size), solver=given, max_steps=500, **settings)
        for given in (None, solver)
    )

    assert default.converged
    np.testing.assert_array_equal(default.x, named.x)
    assert default.evaluations == named.evaluations


@pytest.mark.parametrize(
    ("rows", "columns", "solver"),
    [(20, 20, jl.BFGS()), (19, 20, jl.LBFGS()), (128, 128, jl.BFGS()), (129, 129, jl.LBFGS())],
)
@pytest.mark.parametrize("hidden", [False, True])
def test_the_default_solver_weighs_the_data(rows, columns, solver, hidden):
    X = np.random.default_rng(0).normal(size=(rows, columns))

    def ridge(w, X=X):
        return jnp.sum((X @ w - 1) ** 2) + w @ w

    fun, args = (jax.jit(ridge), ()) if hidden else (ridge, (X,))
    default, named = (jl.minimize(fun, np.zeros(columns), args, solver=given, tol=1e-8) for given in (None, solver))

    np.testing.assert_allclose(default.x, np.linalg.solve(X.T @ X + np.eye(columns), X.sum(axis=0)), atol=1e-7)
    np.testing.assert_array_equal(default.x, named.x)


def test_args_may_hold_tables_and_static_leaves():
    def fun(w, table, column, mode, link):
        assert (column, mode) == (1, "sum")
        return jnp.sum((link(w) - table[:, column]) ** 2)

    result = jl.minimize(fun, 0.0, (pd.DataFrame({"a": [0, 0], "b": [1, 3]}), 1, "sum", jnp.exp))

    assert result.x == pytest.approx(np.log(2))


def test_aux_is_taken_at_the_solution():
    result = jl.minimize(lambda x: ((x - 3) ** 2, {"twice": 2 * x, "count": 7}), 0.0, has_aux=True)

    assert result.aux == {"twice": pytest.approx(6), "count": 7}


@pytest.mark.slow
def test_an_objective_with_only_a_reverse_rule():
    def fun(rate):
        return (odeint(lambda y, t, k: -k * y, 1.0, jnp.array([0.0, 1.0]), rate)[1] - 0.5) ** 2

    assert jl.minimize(fun, 0.1, solver=jl.LBFGS()).x == pytest.approx(np.log(2), abs=1e-6)


def test_an_objective_with_only_one_derivative():
    @jax.custom_jvp
    def outside(x):
        return jax.pure_callback(np.cosh, x, x, vmap_method="sequential")

    outside.defjvps(lambda dx, _, x: dx * jax.pure_callback(np.sinh, x, x, vmap_method="sequential"))

    assert jl.minimize(lambda x: outside(x - 2), 0.0).x == pytest.approx(2, abs=1e-7)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_custom_rule_may_close_over_args(wrap):
    def fun(x, a):
        @jax.custom_vjp
        def square(x):
            return (x - a) ** 2

        square.defvjp(lambda x: (square(x), x), lambda x, g: (2 * g * (x - a),))
        return square(x)

    with jax.check_tracer_leaks(False):  # which refuses such a rule under any jit
        assert wrap(lambda a: jl.minimize(fun, 0.0, (a,), solver=jl.LBFGS(), tol=1e-9).x)(2.0) == pytest.approx(2)


def test_a_captured_array_that_changes_does_not_mix_two_problems():
    target = np.array([1.0, 2.0])

    def fun(x):
        return jnp.sum((x - target) ** 2)

    jl.minimize(fun, np.zeros(2), solver=jl.LBFGS(), tol=1e-9)
    target[:] = 5, -7

    assert jl.minimize(fun, np.zeros(2), solver=jl.LBFGS(), tol=1e-9).converged


def test_jax_can_look_for_inf_and_nan():
    with jax.debug_infs(True), jax.debug_nans(True):
        assert jl.minimize(distance, 0.0, solver=jl.LBFGS(), tol=1e-9).x == pytest.approx(3)


SETTINGS = {
    "step": lambda v: {"solver": jl.GradientDescent(v / 10)},
    "wolfe": lambda v: {"solver": jl.GradientDescent(Wolfe(c1=v / 100, c2=v / 4))},
    "weight": lambda v: {"term": L1(v)},
    "bounds": lambda v: {"term": Box(-v, v)},
}


@pytest.mark.slow(keep=["step", "wolfe"])
@each(SETTINGS)
def test_new_settings_compile_nothing(settings, compilations):
    def fun(x, target):
        return jnp.sum((x - target) ** 2)

    values = [1, 2.0, np.float64(1.5), jnp.asarray(3.0), jnp.ones(())]
    calls = [{"args": (1.0 * v,), "tol": v * 1e-6, "max_steps": 500 + i, **settings(v)} for i, v in enumerate(values)]
    for call in calls:  # Weakly typed arrays are cast on entry, which compiles once for the whole process.
        assert jl.minimize(distance, np.zeros(2), **call).converged
    jl.minimize(fun, np.zeros(2), **calls[0])
    assert compilations
    compilations.clear()
    for call in calls[1:]:
        assert jl.minimize(fun, np.zeros(2), **call).converged

    assert not compilations


def test_history_starts_at_x0_and_ends_in_nan():
    x0 = np.array([-1.2, 1])
    result = jl.minimize(chained_rosenbrock, x0, solver=jl.LBFGS(), max_steps=80, history=lambda x: {"first": x[0]})
    history, last = result.history, int(result.steps)

    assert (history.value[0], history.recorded["first"][0], history.evaluations[0]) == (pytest.approx(24.2), -1.2, 1)
    assert history.optimality[0] == pytest.approx(215.6)
    assert [a[last] for a in (history.value, history.optimality, history.evaluations)] == [
        result.value,
        result.optimality,
        result.evaluations,
    ]
    for column in jax.tree.leaves(history):
        np.testing.assert_array_equal(np.isnan(column), np.arange(81) > last)


def test_evaluations_are_counted():
    calls = []

    def fun(x):
        jax.debug.callback(lambda: calls.append(1))
        return chained_rosenbrock(x)

    result = jl.minimize(fun, np.array([-1.2, 1]), solver=jl.LBFGS(), tol=1e-6)
    jax.effects_barrier()

    assert result.steps < result.evaluations == len(calls)


def test_progress_shows_a_bar_and_costs_nothing_when_off(capsys):
    def solve(progress):
        return jl.minimize(chained_rosenbrock, jnp.zeros(2), tol=1e-6, progress=progress)

    result = solve(True)
    jax.effects_barrier()

    assert f"BFGS: {result.steps} steps" in capsys.readouterr().err
    assert "callback" in str(jax.make_jaxpr(solve, static_argnums=0)(True))
    assert "callback" not in str(jax.make_jaxpr(solve, static_argnums=0)(False))


def cut_short(x0=0.0, **keywords):
    return jl.minimize(chained_rosenbrock, jnp.full(2, x0), **{"tol": 1e-6, "max_steps": 2} | keywords)


def test_a_warning_gives_the_cause_and_points_at_the_caller():
    with pytest.warns(jl.ConvergenceWarning, match="MAX_STEPS after 2 steps.*Raise max_steps") as caught:
        result = cut_short()

    assert caught[0].filename == __file__
    assert repr(result).splitlines()[0] == "Result: MAX_STEPS"


@pytest.mark.parametrize(("x0", "message"), [(-1.0, "value of fun is nan"), (0.0, "gradient"), (np.nan, "x0 is not")])
def test_nonfinite_says_which(x0, message):
    with pytest.warns(jl.ConvergenceWarning, match=f"NONFINITE.*{message}"):
        jl.minimize(jnp.sqrt, x0, tol=1e-6)


def test_silence_with_ignore_with_tol_zero_and_under_vmap():
    with warnings.catch_warnings(action="error"):
        results = cut_short(on_failure="ignore"), cut_short(tol=0), jax.vmap(cut_short)(jnp.array([0.0, 1.0]))

    assert [r.converged.tolist() for r in results] == [False, False, [False, True]]
    assert repr(results[2]).startswith("Result: 1 CONVERGED, 1 MAX_STEPS")


def test_raise_eagerly_and_under_jit():
    with pytest.raises(jl.ConvergenceError) as caught:
        cut_short(on_failure="raise")
    assert caught.value.result.steps == 2

    jitted = jax.jit(lambda x0: cut_short(x0, on_failure="raise").x)
    np.testing.assert_array_equal(jitted(1.0), 1)
    with pytest.raises(Exception, match="MAX_STEPS"):
        jitted(0.0).block_until_ready()


@pytest.mark.parametrize("term", [lambda: Box(jnp.ones(()), 0), lambda: BoxHyperplane(0, jnp.ones(()), 1, 5)])
def test_an_empty_set_never_converges_under_jit(term):
    assert jax.jit(lambda: jl.minimize(distance, jnp.zeros(2), term=term(), tol=1e-3).status)() == jl.Status.NONFINITE


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fun": jnp.square}, "must return a scalar"),
        ({"fun": lambda x: (x.sum(), x)}, "has_aux=True"),
        ({"fun": lambda x: 1j * x.sum()}, "real floating-point"),
        ({"fun": 3}, "fun must be a function"),
        ({"has_aux": True}, "pair"),
        ({"args": jnp.ones(2)}, "args must be a tuple"),
        ({"args": (scipy.sparse.eye(2, format="csr"),)}, "neither traced nor hashed"),
        ({"x0": {}}, "x0 is empty"),
        ({"x0": np.zeros(0)}, "x0 is empty"),
        ({"x0": "zeros"}, "x0 must be"),
        ({"x0": {"a": 0, "b": 0}, "term": {"a": L1()}}, "term tree does not match"),
        ({"x0": [0, 0], "term": Simplex(axis=0)}, "has an axis"),
        ({"x0": 0j, "term": NonNegative()}, "needs real"),
        ({"term": NonNegative}, "with brackets"),
        ({"term": Box(np.zeros(3))}, "does not broadcast"),
        ({"term": Simplex(), "solver": jl.Newton()}, "Newton takes no term, but got Simplex. Use ProximalGradient"),
        ({"term": L1(), "solver": jl.LBFGS()}, "LBFGS takes only Box and NonNegative, but got L1"),
        ({"solver": "lbfgs"}, "solver must be"),
        ({"tol": -1}, "tol must be at least 0"),
        ({"tol": np.nan}, "tol must be at least 0"),
        ({"max_steps": -1}, "max_steps must be"),
        ({"max_steps": 2.5}, "max_steps must be"),
        ({"on_failure": "quiet"}, "on_failure must be"),
        ({"diff": jl.Unrolled()}, "Unrolled needs max_steps"),
        ({"x0": np.zeros(10**6), "history": lambda x: x}, "history.*smaller max_steps"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.minimize(**{"fun": distance, "x0": np.zeros(2)} | keywords)
