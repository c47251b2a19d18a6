"""A subclass of a built-in loss, term, kernel or map means what its methods say."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl
from jaxopt_lite.losses import Logistic, Multinomial, Poisson
from jaxopt_lite.terms import L1, SquaredL2

X = np.random.default_rng(0).normal(size=(40, 3))
COUNTS = np.digitize(X[:, 0] + np.sin(np.arange(40)), [-0.5, 0.5])


def doubled(base):
    class Doubled(base):
        def __call__(self, prediction, y):
            return 2 * super().__call__(prediction, y)

    return Doubled()


def test_a_subclass_that_changes_nothing_gives_the_same_model():
    class MyLogistic(Logistic):
        pass

    class MyL1(L1):
        pass

    y = np.where(COUNTS > 0, 7, 3)
    mine, theirs = (jl.risk.fit(X, y, loss=f(), penalty=g(0.05)) for f, g in [(MyLogistic, MyL1), (Logistic, L1)])

    chex.assert_trees_all_close(mine, theirs, atol=1e-12)
    assert set(mine.predict(X).tolist()) == {3, 7}
    assert jl.risk.lambda_max(X, COUNTS, penalty=MyL1()) == pytest.approx(
        abs(X.T @ (COUNTS - COUNTS.mean())).max() / 40
    )


@pytest.mark.slow(keep=["Logistic-y0"])
@pytest.mark.parametrize(
    ("base", "y"),
    [(Logistic, 1 * (COUNTS > 0)), (Poisson, COUNTS), (Multinomial, COUNTS)],
)
def test_a_redefined_loss_is_minimised_and_predicts_as_its_base_does(base, y):
    mine = jl.risk.fit(X, y, loss=doubled(base), penalty=SquaredL2(0.2))
    expected = jl.risk.fit(X, y, loss=base(), penalty=SquaredL2(0.1))

    np.testing.assert_allclose(mine.coef, expected.coef, atol=1e-6)
    np.testing.assert_allclose(mine.predict(X), expected.predict(X), rtol=1e-5)
    assert np.isnan(mine.gap)  # the base's conjugate does not hold for it


def test_a_redefined_term_loses_the_closed_forms_of_its_base():
    class PositiveL1(L1):
        def value(self, x):
            return jnp.where(jnp.all(x >= 0), super().value(x), jnp.inf)

        def prox(self, x, step):
            return jax.nn.relu(super().prox(x, step))

    orthogonal = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])

    model = jl.risk.fit(orthogonal, orthogonal @ [3, -2], penalty=PositiveL1(1))

    np.testing.assert_allclose(model.coef, [2, 0], atol=1e-7)
    with pytest.raises(ValueError, match=r"the penalty is .*PositiveL1"):
        jl.risk.lambda_max(X, COUNTS, penalty=PositiveL1())


@pytest.mark.slow(keep=["soft"])
@pytest.mark.parametrize("y", [1 + (COUNTS > 0), 1 + COUNTS / 2], ids=["labels", "soft"])
def test_a_redefined_loss_sees_y_as_it_was_given(y):
    class FromOne(Logistic):
        def __call__(self, prediction, y):
            return jax.nn.softplus(prediction) - (y - 1) * prediction

    model = jl.risk.fit(X, y, loss=FromOne())

    errors = jax.nn.sigmoid(model.decision_function(X)) - (y - 1)
    np.testing.assert_allclose([*X.T @ errors, errors.sum()], 0, atol=1e-6)


def test_a_redefined_kernel_and_a_redefined_mirror_step_are_used():
    class Laplace(jl.kernels.RBF):
        def __call__(self, x, z):
            return jnp.exp(-self.gamma * jnp.sum(jnp.abs(x - z)))

    class Damped(jl.mirror.Euclidean):
        def step(self, x, gradient, step_size, term):
            return super().step(x, gradient, step_size / 4, term)

    model = jl.svm.fit(X, COUNTS > 0, kernel=Laplace(0.5))
    matrix = np.exp(-0.5 * abs(X - X[:, None]).sum(2))

    np.testing.assert_allclose(model.decision_function(X), matrix @ model.dual_coef + model.intercept, atol=1e-12)
    assert jl.minimize(jnp.sum, 0.0, solver=jl.MirrorDescent(Damped(), 1.0), tol=0, max_steps=1).x == -0.25
