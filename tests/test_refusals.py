"""Input that would give a wrong answer or a raw error is refused, with the argument, the cause and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lite as jl

pytestmark = pytest.mark.default_precision

TIMES, KEY, QUICK = 1_700_000_000 + np.arange(50), jax.random.key(0), {"solver": jl.BFGS(), "tol": 1e-4}


def square(x, *args):
    return jnp.sum((x - 1) ** 2)


def slope_error(slope, times):
    return jnp.mean((slope * (times - times.mean()) - 2 * (jnp.arange(len(times)) - 24.5)) ** 2)


def on_batches(optimiser):
    return lambda: jl.minimize_stochastic(square, np.zeros(3), np.ones((8, 3)), key=KEY, solver=optimiser)


def reads_a_ref():
    ref = jax.new_ref(jnp.ones(2))
    return jl.minimize(lambda x: square(x - ref[...]), np.zeros(2))


MEAN_OF_EXAMPLES = optax.stateless(lambda gradients, _: -gradients.mean(axis=0))
REFUSED = {
    r"bounds=.*term=jl.terms.Box": lambda: jl.minimize(square, 0.0, bounds=[(0, 1)]),
    r"maxiter=.*max_steps": lambda: jl.root(square, 0.0, maxiter=3),
    r"neither lower nor upper.*Constraint\(fun, 0, 0\)": lambda: jl.Constraint(square),
    r"Constraint's fun.*lambda x, \*args": lambda: jl.minimize(square, 0.0, (1.0,), jl.Constraint(lambda x: x, 0)),
    r"fun uses a JAX ref.*pass that in args": reads_a_ref,
    r"10 classes.*jl.estimators.SVC": lambda: jl.svm.fit(np.eye(10), np.arange(10)),
    r"solver.*dpsgd.*each example": on_batches(optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)),
    r"solver returned updates of shapes \[\(\)\].*each example": on_batches(MEAN_OF_EXAMPLES),
    r"args\[0\] varies by 49.*Subtract its mean": lambda: jl.minimize(slope_error, 0.0, (TIMES,)),
    r"args\[0\] varies": lambda: jl.minimize(jax.jit(slope_error), 0.0, (jnp.asarray(TIMES),)),
    r"args.* varies by 49": lambda: jl.minimize(lambda x, t: slope_error(x, t + 3600), 0.0, (TIMES,)),
    r"data varies by 49": lambda: jl.minimize_stochastic(slope_error, 0.0, TIMES, key=KEY),
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_large_integers_serve_as_seeds_as_indices_and_after_a_subtraction():
    def fun(slope, times, seeds, places):
        noise = jax.vmap(lambda seed: jax.random.normal(jax.random.key(seed)))(seeds)
        return slope_error(slope, times - times[0]) + jnp.sum(noise[places % 50]) / 100

    assert jl.minimize(fun, 0.0, (TIMES, TIMES + 1, TIMES + 2), **QUICK).x == pytest.approx(2)
