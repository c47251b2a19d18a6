"""Each use of JAX that carries no promise. If a new JAX breaks one, it shows here first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from jaxopt_lite._jax.autodiff import is_differentiated, keeping_rule_in_scan, with_derivative_of
from jaxopt_lite._jax.bundle import Bundler
from jaxopt_lite._jax.compilation import compiled_setup
from jaxopt_lite._jax.control import batch_any, when
from jaxopt_lite._jax.tracing import Traced, is_eager, is_traced, known_value


def test_a_value_is_known_under_grad_but_not_under_jit_or_vmap():
    seen = []

    def look(x):
        seen.append((is_eager(), is_traced(x), known_value(x)))
        return x

    look(2.0), jax.grad(look)(2.0), jax.jit(look)(2.0), jax.vmap(look)(jnp.ones(2))

    assert seen == [(True, False, 2), (False, True, 2), (False, True, None), (False, True, None)]


def test_a_traced_function_has_what_it_closes_over_as_leaves():
    def value(a):
        traced = Traced.of(lambda x: {"y": a * x}, jax.ShapeDtypeStruct((), float))
        return jax.tree.map(lambda leaf: 10 * leaf, traced)(3.0)["y"]

    assert jax.value_and_grad(value)(2.0) == (60, 30)


def test_batch_any_looks_across_nested_batches():
    flags = jnp.zeros((2, 3), bool)
    found = jax.vmap(jax.vmap(batch_any))

    assert not found(flags).any()
    assert found(flags.at[1, 2].set(True)).all()


def test_when_updates_only_the_members_that_ask_in_any_nesting_of_batches():
    def doubled(flag, x):
        return when(flag, lambda x: 2 * x, x)

    flags, x = np.array([[True, False], [False, False]]), np.ones(2)

    assert [doubled(flag, 1.0) for flag in flags[0]] == [2, 1]
    np.testing.assert_array_equal(jax.vmap(jax.vmap(doubled), (0, None))(flags, x), 1 + flags)
    np.testing.assert_array_equal(jax.vmap(jax.vmap(doubled, (None, 0)), (0, None))(flags[0], x), [[2, 2], [1, 1]])
    np.testing.assert_array_equal(jax.vmap(jax.grad(doubled, 1))(flags[0], x), [2, 1])


def test_a_rule_knows_whether_its_input_is_differentiated():
    def fun(a, b):
        return a * b, is_differentiated(b)

    assert [jax.grad(jax.jit(fun), i, has_aux=True)(1.0, 1.0)[1] for i in range(2)] == [False, True]


def test_another_function_can_supply_the_derivative():
    def square(x):
        return with_derivative_of(jnp.square, lambda x: jax.lax.stop_gradient(x**2), x)

    assert jax.value_and_grad(square)(jnp.array(3.0)) == (9, 6)


def test_a_custom_rule_survives_two_reverse_passes_through_scan():
    @jax.custom_jvp
    def as_found(x, known):
        return known

    @jax.custom_jvp
    def kept(x, known):
        return keeping_rule_in_scan(lambda: (known[None], as_found(x, known)), known[None], known)[1]

    def rule(primals, tangents):
        y = kept(*primals)
        return y, y * tangents[0]

    as_found.defjvp(rule)
    kept.defjvp(rule)

    def exp(x):
        return kept(x, jax.lax.stop_gradient(jnp.exp(x)))

    def in_scan(x):
        return jax.lax.scan(lambda x, _: (exp(x), None), x, length=1)[0]

    np.testing.assert_allclose(jax.grad(jax.grad(in_scan))(1.0), np.e)


def test_a_set_up_passes_on_static_leaves_and_does_not_copy_its_inputs():
    data = jnp.arange(3.0)

    output = compiled_setup(lambda x, name: {"data": x, "sum": x.sum(), "name": name}, data, "static")

    assert output["data"] is data
    assert (output["sum"], output["name"]) == (3, "static")


def test_a_bundle_joins_the_small_leaves_and_gives_them_back():
    tree = {"flag": True, "x": jnp.eye(2), "y": jnp.arange(3.0), "long": jnp.arange(5000.0), "key": jax.random.key(1)}
    bundler = Bundler(jax.eval_shape(lambda: tree))

    bundle = jax.jit(bundler.bundle)(tree)

    assert len(jax.tree.leaves(bundle)) == 4
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), bundler.tree(bundler.leaves(bundle)), tree))


@pytest.mark.several_devices
def test_all_bursts_of_a_solve_on_a_chosen_device_are_one_program(compilations):
    x0 = jax.device_put(np.linspace(1, 5, 1000), jax.devices()[-1])
    compilations.clear()

    result = jl.minimize(lambda x: jnp.sum(jnp.cosh(x)), x0, solver=jl.LBFGS(), tol=0, max_steps=12)

    assert (int(result.steps), result.x.devices()) == (12, x0.devices())
    assert len(compilations) == 2  # the other is the set-up
