"""An eager call sees what its function captures now, and compiles only for a new computation."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jl

TARGET = 1.0


def solve(fun, *args):
    return float(jl.minimize(fun, 0.0, args, solver=jl.GradientDescent(0.25), tol=1e-9).x)


@dataclasses.dataclass
class Holder:  # which cannot be hashed
    target: float

    def __call__(self, x):
        return (x - self.target) ** 2


def to_global(x):
    return (x - TARGET) ** 2


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "a new jit"])
def test_a_global_that_changes(monkeypatch, wrap):
    found = []
    for target in (1.0, 2.0, -3.0):
        monkeypatch.setitem(globals(), "TARGET", target)
        found.append(wrap(lambda: jl.minimize(to_global, 0.0, solver=jl.GradientDescent(0.25), tol=1e-9).x)())

    np.testing.assert_allclose(found, [1, 2, -3], atol=1e-8)


def link(x):
    return jnp.sin(x)


def through_link(x):
    return (link(x) - 0.5) ** 2


def test_a_function_that_it_calls_is_replaced(monkeypatch):
    first = solve(through_link)
    monkeypatch.setitem(globals(), "link", lambda x: jnp.tanh(x))
    assert (first, solve(through_link)) == pytest.approx((np.arcsin(0.5), np.arctanh(0.5)))


def test_a_closure_sees_whatever_it_can_reach():
    parts, number = {"list": [1.0], "numpy": np.zeros(2), "jax": jnp.zeros(2)}, 0.0

    def fun(x, default=0.0):
        return (x - sum(parts["list"]) - parts["numpy"][1] - parts["jax"][1] - number - default) ** 2

    def expect(target):
        assert solve(fun) == pytest.approx(target)

    expect(1)
    parts["list"].append(1.0)
    expect(2)
    parts["numpy"][1] = 1
    expect(3)
    parts["jax"] = jnp.ones(2)
    expect(4)
    number = 1.0
    expect(5)
    fun.__defaults__ = (1.0,)
    expect(6)


def test_a_change_of_jaxs_settings_is_seen():
    def fun(x):
        return jnp.sum((x * jnp.ones((2, 2)) - jnp.ones(2)) ** 2) / 4

    assert solve(fun) == pytest.approx(1)
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="broadcast"):
        solve(fun)


def test_a_plain_function_as_the_loss_of_least_squares():
    weights = np.array([1.0, 1.0])

    def fit():
        return jl.least_squares(lambda x: x - jnp.array([0.0, 4.0]), 0.0, loss=loss).x

    def loss(r, _):
        return weights * r**2

    first, weights = fit(), np.array([1.0, 3.0])

    assert (first, fit()) == pytest.approx((2, 3))


@pytest.mark.parametrize("bind", [lambda holder: holder, lambda holder: holder.__call__], ids=["object", "method"])
def test_an_attribute_that_changes(bind):
    holder = Holder(1.0)
    first, holder.target = solve(bind(holder)), 2.0

    assert (first, solve(bind(holder))) == pytest.approx((1, 2))


def test_a_function_that_the_user_jitted_keeps_its_first_trace():
    holder = Holder(1.0)
    fun = jax.jit(holder.__call__)
    first, holder.target = solve(fun), 2.0

    assert (first, solve(fun)) == pytest.approx((1, 1))


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_fresh_lambdas_with_new_arrays_compile_nothing_and_are_not_kept(convert, compilations):
    def mean_of(data):
        return lambda x: jnp.mean(jax.nn.relu(x - data) ** 2 + jax.nn.relu(data - x) ** 2)

    first, second = convert([1.0, 2.0]), convert([5.0, 6.0])
    solve(mean_of(first))
    compilations.clear()
    found, reference = solve(mean_of(second)), weakref.ref(second)
    del second
    gc.collect()

    assert (found, compilations, reference()) == (pytest.approx(5.5), [], None)


def test_a_number_that_varies_compiles_once_more_and_no_further(compilations):
    def to(target):
        return lambda x: jnp.cosh(x - target) * 2.0

    solve(to(0.5)), solve(to(0.6))
    compilations.clear()

    assert [solve(to(target)) for target in (0.7, 0.5)] == pytest.approx([0.7, 0.5])
    assert not compilations


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", [float, int])
def test_an_array_that_is_changed_in_place(x64, dtype):
    data, key = np.array([1, 2], dtype), jax.random.key(0)

    def fun(x, *rows):
        return jnp.mean((x - data) ** 2)

    def solutions():
        settings = {"solver": jl.SGD(0.25), "max_epochs": 40, "key": key}
        given = jl.minimize(lambda x, data: jnp.mean((x - data) ** 2), 0.0, (data,), tol=1e-5).x
        return [jl.minimize(fun, 0.0, tol=1e-5).x, given, jl.minimize_stochastic(fun, 0.0, np.ones(1), **settings).x]

    with jax.enable_x64(x64):
        first, data[:] = solutions(), (5, 7)
        np.testing.assert_allclose([first, solutions()], [[1.5] * 3, [6] * 3], rtol=1e-6)


def test_lambdas_of_the_same_code_that_call_different_functions():
    def through(link):
        return lambda x: (link(x) - 0.5) ** 2

    assert [solve(through(link)) for link in (jnp.sin, jnp.tanh)] == pytest.approx([np.arcsin(0.5), np.arctanh(0.5)])


def test_values_inside_a_loop_a_callback_and_a_derivative_rule(compilations):
    holder = Holder(1.0)

    def in_loop(x):
        return jax.lax.fori_loop(0, 2, lambda _, x: x - holder.target / 2, x) ** 2

    def outside(x):
        return (x - jax.pure_callback(lambda: np.float64(holder.target), jax.ShapeDtypeStruct((), float))) ** 2

    def with_rule(x):
        @jax.custom_vjp
        def square(x):
            return jnp.sum((x - np.full(2, holder.target)) ** 2) / 2

        square.defvjp(lambda x: (square(x), x), lambda x, g: (g * jnp.sum(x - np.full(2, holder.target)),))
        return square(x)

    for holder.target in (1.0, 2.0):
        assert [solve(fun) for fun in (in_loop, outside, with_rule)] == pytest.approx([holder.target] * 3)
    compilations.clear()
    assert [solve(fun) for fun in (in_loop, outside, with_rule)] == pytest.approx([2] * 3)
    assert not compilations


def test_a_callback_of_an_earlier_solve_is_not_called_for_a_later_one():
    def sweep():
        def fun(x):
            return (x - jax.pure_callback(lambda: np.float64(holder.target), jax.ShapeDtypeStruct((), float))) ** 2

        holder = Holder(1.0)
        first, holder = solve(fun), Holder(2.0)
        return first, solve(fun)

    assert [*sweep(), *sweep()] == pytest.approx([1, 2, 1, 2])


def test_a_debug_callback_compiles_once(compilations):
    seen = []

    def fun(x):
        jax.debug.callback(seen.append, x)
        return (x - 1) ** 2

    solve(fun)
    compilations.clear(), seen.clear()

    assert (solve(fun), compilations, seen[0]) == (pytest.approx(1), [], 0)


@pytest.mark.slow
def test_a_rule_that_only_an_argument_passes_through():
    holder = Holder(1.0)
    scaled = jax.custom_jvp(lambda a: a)
    scaled.defjvp(lambda primals, tangents: (primals[0], holder.target * tangents[0]))

    def solution(a):
        return jl.minimize(lambda x, a: (x - scaled(a)) ** 2, 0.0, (a,), solver=jl.GradientDescent(0.25), tol=1e-9).x

    for holder.target in (1.0, 3.0):
        assert jax.grad(solution)(2.0) == pytest.approx(holder.target)


def test_a_stepper_notices_that_its_problem_has_changed():
    holder = Holder(1.0)
    stepper = jl.Stepper(holder, solver=jl.GradientDescent(0.25), tol=1e-9)
    state, holder.target = stepper.init(0.0), 2.0

    with pytest.raises(ValueError, match="another problem"):
        stepper.update(state)


@pytest.mark.slow
def test_the_functions_of_the_other_entry_points():
    holder, X, y = Holder(1.0), np.array([[0.0], [1.0]]), np.array([0.0, 1.0])

    def on_batch(x, rows):
        return jnp.mean((x - holder.target * rows) ** 2)

    def loss(prediction, y):
        return (prediction - holder.target * y) ** 2

    def kernel(x, z):
        return holder.target * x @ z

    for holder.target in (1.0, 2.0):
        mean = jl.minimize_stochastic(on_batch, 0.0, np.ones(4), key=jax.random.key(0), solver=jl.SGD(0.25)).x
        slope = jl.risk.fit(X, y, loss=loss, solver=jl.BFGS(), tol=1e-9).coef[0]
        machine = jl.svm.fit(X, y, C=10, kernel=kernel)
        assert (mean, slope, 2 / machine.alpha[0]) == pytest.approx((holder.target,) * 3)
        np.testing.assert_allclose(machine.decision_function(X), [-1, 1])


class Ridge(jl.terms.Term):
    def value(self, x):
        return TARGET * jnp.sum(x**2) / 2

    def prox(self, x, step):
        return x / (1 + step * TARGET)


class Stretched(jl.mirror.Map):
    def potential(self, x):
        return jnp.sum(x**2) / TARGET / 2

    def step(self, x, gradient, step_size, term):
        return x - TARGET * step_size * gradient


class Shifted(jl.losses.Squared):
    def __call__(self, prediction, y):
        return (prediction - TARGET * y) ** 2


class Offset(jl.losses.Squared):
    def __call__(self, prediction, y):
        return (prediction - y - TARGET) ** 2


class Scaled(jl.kernels.Kernel):
    def __call__(self, x, z):
        return TARGET * x @ z


def schedule(count):
    return TARGET / 8 + 0 * count


def to_one(x, *rows):
    return jnp.sum((x - 1) ** 2) / 2


def after_a_step(solver):
    return lambda: 8 * jl.minimize(to_one, 0.0, solver=solver, tol=0, max_steps=1).x


def stepped(stepper):
    return lambda: 8 * stepper.update(stepper.init(0.0)).x


def an_epoch(solver):
    return lambda: 8 * jl.minimize_stochastic(to_one, 0.0, ROWS, key=jax.random.key(0), solver=solver, max_epochs=1).x


ROWS, LABELS, PROXIMAL = (
    np.array([[-1.0], [1.0]]),
    np.array([-1.0, 1.0]),
    {"solver": jl.ProximalGradient(), "tol": 1e-9},
)
READERS = {
    "term": lambda: 1 / jl.minimize(to_one, 0.0, term=Ridge(), **PROXIMAL).x - 1,
    "penalty": lambda: 1 / jl.risk.fit(ROWS, LABELS, penalty=Ridge(), **PROXIMAL).coef[0] - 1,
    "loss of residuals": lambda: (
        jl.least_squares(lambda x: x - 1, 0.0, loss=Offset(), solver=jl.BFGS(), tol=1e-9).x - 1
    ),
    "loss of a model": lambda: jl.risk.fit(ROWS, LABELS, loss=Shifted(), **PROXIMAL).coef[0],
    "kernel": lambda: 0.5 / jl.svm.fit(ROWS, LABELS, C=10, kernel=Scaled()).alpha[0],
    "kernel of an estimator": lambda: 0.5 / jl.estimators.SVC(C=10, kernel=Scaled()).fit(ROWS, LABELS).dual_coef_[0, 1],
    "mirror map": after_a_step(jl.MirrorDescent(Stretched(), 1 / 8)),
    "schedule": an_epoch(jl.SGD(schedule)),
    "optax": after_a_step(optax.sgd(schedule)),
    "optax on batches": an_epoch(optax.sgd(schedule)),
    "stepper": stepped(jl.Stepper(to_one, solver=optax.sgd(schedule), tol=0)),
}


@pytest.mark.slow(keep=["term", "optax"])
@pytest.mark.parametrize("name", READERS)
def test_a_setting_that_reads_a_global_is_seen_afresh(name, monkeypatch, compilations):
    for target in (1.0, 2.0):
        monkeypatch.setitem(globals(), "TARGET", target)
        assert READERS[name]() == pytest.approx(target, rel=1e-6)
    compilations.clear()

    assert (READERS[name](), compilations) == (pytest.approx(2), [])


def test_a_change_of_the_default_generator_is_seen():
    def fun(x):
        return (x - jax.random.normal(jax.random.key(0))) ** 2

    for name in "threefry2x32", "rbg":
        with jax.default_prng_impl(name):
            assert solve(fun) == pytest.approx(jax.random.normal(jax.random.key(0)))


@pytest.mark.skipif(not hasattr(jax.config, "jax_custom_vjp3"), reason="this JAX has no such rules")
def test_a_custom_rule_of_the_new_style_compiles_once_and_is_seen_afresh(compilations):
    holder = Holder(1.0)
    jax.config.update("jax_custom_vjp3", True)
    try:

        def fun(x):
            square = jax.custom_vjp(lambda x: (x - holder.target) ** 2)
            square.defvjp(lambda x: (square(x), x), lambda x, g: (2 * g * (x - holder.target),))
            return square(x)

        first, holder.target = solve(fun), 2.0
        second = solve(fun)
        compilations.clear()
        assert ([first, second, solve(fun)], compilations) == (pytest.approx([1, 2, 2]), [])
    finally:
        jax.config.update("jax_custom_vjp3", False)


@pytest.mark.slow
@pytest.mark.default_precision
def test_an_array_that_a_term_reads_is_changed_in_place_after_a_gradient(monkeypatch):
    monkeypatch.setitem(globals(), "TARGET", np.ones(1))

    class Weighted(Ridge):
        def value(self, x):
            return jnp.sum(TARGET * x**2) / 2

    def solution(centre):
        return jl.minimize(lambda x: jnp.sum((x - centre) ** 2) / 2, np.zeros(1), term=Weighted(), tol=1e-6).x[0]

    for TARGET[0] in 1, 3:
        assert jax.value_and_grad(solution)(1.0) == pytest.approx([1 / (1 + TARGET[0])] * 2, rel=1e-4)
