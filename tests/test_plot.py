"""What is drawn is read back from the axes, and compared with closed forms."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import jaxopt_lite as jl

STEPS = np.arange(9)
# The nearest rows of the two classes are (1, 1) and (3, 3), so the decision function is (x₀ + x₁ − 4)/2.
X = np.array([[3.0, 3.0], [4.0, 5.0], [1.0, 1.0], [-1.0, 0.0]])
Y = np.array([7, 7, 2, 2])


def bowl(x, floor):
    return x["a"] ** 2 + 2 * x["b"] ** 2 + floor


def descend(step=0.125, history=False, tol=0):
    """With the default step, ``a`` is 0.75ᵗ and ``b`` is 0.5ᵗ."""
    solver = jl.GradientDescent(step)
    return jl.minimize(bowl, {"a": 1.0, "b": 1.0}, (-5.0,), solver=solver, tol=tol, max_steps=8, history=history)


def identity(x):
    return x


@pytest.fixture
def run():
    return descend(history=identity)


@pytest.fixture
def svm():
    return jl.svm.fit(X, Y, C=math.inf, tol=1e-9)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def contours(ax):
    """The vertices of each contour line that was drawn, by level."""
    sets = [c for c in ax.collections if isinstance(c, ContourSet) and not c.filled]
    return {level: path.vertices for c in sets for level, path in zip(c.levels, c.get_paths(), strict=True)}


def points(ax, label):
    return next(c.get_offsets() for c in ax.collections if c.get_label() == label)


def test_convergence_draws_the_gap_under_its_bounds(run):
    bound = partial(jl.theory.strongly_convex_bound, L=8, sigma=2, gap=3)
    ax = jl.plot.convergence({"run": run}, f_star=-5, bounds={"function": bound, "array": bound(np.arange(99))})

    assert_allclose(ax.lines[0].get_xydata().T, [STEPS, 0.75 ** (2 * STEPS) + 2 * 0.25**STEPS])
    for line in ax.lines[1:]:
        assert_allclose(line.get_xydata().T, [STEPS, 3 * 0.75**STEPS])
    assert (ax.get_yscale(), ax.get_xlabel(), ax.get_ylabel()) == ("log", "steps", "value − minimum")
    assert legend(ax) == ["run", "function", "array"]


def test_convergence_measures_from_the_least_value_of_any_run(run):
    ax = jl.plot.convergence({"slow": descend(0.01, identity), "fast": run})

    slow, fast = (line.get_ydata() for line in ax.lines)
    assert_allclose([slow[0], fast[0]], 3 - 0.75**16 - 2 * 0.25**8)
    assert np.isnan(fast[-1]) and np.isfinite(slow).all()


def test_convergence_draws_optimality_by_evaluations_up_to_the_last_step():
    ax = jl.plot.convergence({"run": descend(history=identity, tol=1)}, x="evaluations", y="optimality")

    assert_allclose(ax.lines[0].get_xydata(), [[1, 4], [2, 2], [3, 1.125], [4, 0.84375]])


def test_a_second_call_on_the_same_axes_takes_a_new_colour_and_marker(run):
    ax = pyplot.subplots()[1]

    assert jl.plot.convergence({"one": run}, ax=ax) is jl.plot.convergence({"two": run}, ax=ax) is ax
    assert len({line.get_color() for line in ax.lines}) == len({line.get_marker() for line in ax.lines}) == 2
    assert len(pyplot.get_fignums()) == 1


@pytest.mark.parametrize("residual", [False, True])
def test_trajectory_draws_the_iterates_over_level_sets(run, residual):
    def fun(x, floor):
        return (2**0.5 * x["a"], 2 * x["b"]) if residual else bowl(x, floor)

    ax = jl.plot.trajectory(fun, {"run": run}, args=(0.0,))

    assert_allclose(ax.lines[0].get_xydata().T, [0.75**STEPS, 0.5**STEPS])
    assert (ax.get_xlabel(), ax.get_ylabel(), legend(ax)) == ("x['a']", "x['b']", ["run", "start"])
    assert len(contours(ax)) > 10
    for level, vertices in contours(ax).items():
        assert_allclose(vertices**2 @ [1, 2], level, atol=1e-4)


def test_trajectory_keeps_the_limits_set_and_skips_where_fun_is_undefined(run):
    ax = pyplot.subplots(subplot_kw={"xlim": (-3, 3)})[1]
    jl.plot.trajectory(lambda x: jnp.log(x["a"]) + x["b"], {"run": run}, ax=ax)

    drawn = np.concatenate(list(contours(ax).values()))[:, 0]
    assert ax.get_xlim() == (-3, 3) and drawn.min() > 0 and drawn.max() > 2


def test_decision_boundary_draws_the_margins_and_rings_the_support_vectors(svm):
    ax = jl.plot.decision_boundary(svm, pd.DataFrame(X, columns=["height", "weight"]), Y)

    assert sorted(contours(ax)) == [-1, 0, 1]
    for level, vertices in contours(ax).items():
        assert_allclose((vertices.sum(axis=1) - 4) / 2, level, atol=1e-6)
    assert_allclose(points(ax, "support vectors"), [[3, 3], [1, 1]])
    assert_allclose(points(ax, "class 2"), X[2:])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("height", "weight")


def test_decision_boundary_shades_each_class_where_it_is_predicted():
    rows = np.array([[0.0, 0.0], [4.0, 1.0], [1.0, 9.0]])
    labels = ["a", "b", "c"]
    ax = jl.plot.decision_boundary(LogisticRegression(C=100).fit(rows, labels), rows, labels)

    regions = [c.get_paths()[0] for c in ax.collections if isinstance(c, ContourSet)]
    np.testing.assert_array_equal([region.contains_points(rows) for region in regions], np.eye(3))
    assert legend(ax) == ["class a", "class b", "class c"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: jl.plot.convergence(run), "dict of results"),
        (lambda run: jl.plot.convergence({}), "dict of results"),
        (lambda run: jl.plot.convergence({"a": descend(history=False)}), "history=True"),
        (lambda run: jl.plot.convergence({"a": jax.tree.map(lambda a: np.stack([a, a]), run)}), "is a batch"),
        (lambda run: jl.plot.convergence({"a": run}, x="time"), '"steps" or "evaluations"'),
        (lambda run: jl.plot.convergence({"a": run}, f_star=0), "above every value"),
        (lambda run: jl.plot.convergence({"a": run}, f_star=math.nan), "f_star must be finite"),
        (lambda run: jl.plot.convergence({"a": run}, bounds=[1, 2]), "bounds must be a dict"),
        (lambda run: jl.plot.convergence({"a": run}, bounds={"b": 1.0}), "one entry for each step"),
        (lambda run: jl.plot.convergence({"a": run}, bounds={"b": [1]}, x="evaluations"), "counts steps"),
        (lambda run: jl.plot.trajectory(bowl, {"a": descend(history=True)}), "history=lambda x: x"),
        (lambda run: jl.plot.trajectory(bowl, {"a": jl.Result(**vars(run) | {"x": np.ones(3)})}), "has 3 entries"),
        (lambda run: jl.plot.decision_boundary(run, X, Y), "fitted classifier"),
        (lambda run: jl.plot.path(run), "jl.risk.path"),
    ],
)
def test_bad_runs_are_refused(run, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(run)


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [(X[:, :1], Y, "two columns"), (X[:3], Y[:3], "its training rows"), (X, Y + 0.5, "Pass a classifier")],
)
def test_rows_that_are_not_the_models_are_refused(svm, rows, labels, message):
    with pytest.raises(ValueError, match=message):
        jl.plot.decision_boundary(svm, rows, labels)


def test_a_run_that_lands_on_the_minimum_drops_to_the_axis():
    result = jl.minimize(lambda x: x**2, 1.0, solver=jl.GradientDescent(0.5), tol=0, max_steps=1, history=True)

    (drop,) = jl.plot.convergence({"one step": result}, f_star=0).patches

    assert (drop.xy1, drop.xy2) == ((0, 1), (1, 0))


def test_an_estimators_support_is_not_drawn_on_other_rows():
    with pytest.raises(ValueError, match="training rows"):
        jl.plot.decision_boundary(SVC().fit(X, Y), X[1:], Y[1:])
