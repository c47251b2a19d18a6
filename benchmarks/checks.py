"""Each entry point on a problem whose answer and derivative are known. They take matrix products, as users' do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxopt_lite as jl

ACCURACY = {"float32": 1e-3, "float64": 1e-6}  # relative

_rng = np.random.default_rng(0)
_X = _rng.normal(size=(40, 4))
_Y = _X @ [1, 2, 3, 4] + _rng.normal(size=40)
_H, _B = _X.T @ _X / 40, _X.T @ _Y / 40
_ONES = np.ones(4)
_STEP = 1e-5  # of the differences


class Check(NamedTuple):
    """Two ways to the same number, as a function of ``t``: a solve, and a closed form in NumPy."""

    solve: Callable[[Array], Array]
    truth: Callable[[float], Any]
    is_jitted: bool = True

    def errors(self, dtype: str, t: float = 0.5) -> tuple[float, float]:
        """The relative errors of the answer and of its derivative."""
        with jax.enable_x64(dtype == "float64"):
            at, both = np.array(t, dtype), jax.value_and_grad(self.solve)
            value, slope = jax.jit(both)(at) if self.is_jitted else (self.solve(jnp.asarray(at)), both(at)[1])
        true_slope = (self.truth(t + _STEP) - self.truth(t - _STEP)) / (2 * _STEP)
        return abs(float(value) / self.truth(t) - 1), abs(float(slope) / true_slope - 1)


def _loss(w: Array, batch: Any, t: Any) -> Array:
    X, y = batch
    return jnp.mean((X @ w - y) ** 2) / 2 + t * w @ w / 2


def _residual(w: Array, t: Array) -> Any:
    return (_X @ w - _Y) / 40**0.5, jnp.sqrt(t) * w


def _gradient(w: Array, t: Array) -> Any:
    return _H @ w + t * w - _B


def _ridge(t: float) -> Any:
    return np.linalg.solve(_H + t * np.eye(4), _B)[0]


def _lasso(t: float) -> Any:
    """Every coefficient is positive."""
    return np.linalg.solve(_H, _B - t / 10)[0]


def _on_plane(t: float) -> Any:
    """With coefficients that sum to ``t``."""
    kkt = np.block([[_H, _ONES[:, None]], [_ONES, 0]])
    return np.linalg.solve(kkt, np.append(_B, t))[0]


def _stepped(t: Array) -> Array:
    stepper, args = jl.Stepper(_loss, solver=jl.LBFGS()), ((_X, _Y), t)
    return stepper.result(stepper.update(stepper.init(_ONES, args), args, steps=200), args).x[0]


def _variance(t: Array) -> Array:
    args = (_X, _Y), t
    return jl.covariance(_loss, jl.minimize(_loss, _ONES, args, tol=1e-4), args).matrix[0, 0]


def _stochastic(t: Array) -> Array:
    tol = ACCURACY[t.dtype.name] / 100
    return jl.minimize_stochastic(_loss, _ONES, (_X, _Y), (t,), key=jax.random.key(0), batch_size=8, tol=tol).x[0]


def _constrained(t: Array) -> Array:
    plane = jl.Constraint(lambda w: _ONES @ w, upper=t)
    return jl.minimize(lambda w: _loss(w, (_X, _Y), 0), _ONES, constraints=plane).x[0]


_WIDE = _rng.normal(size=(256, 64))  # large enough for a GPU's matrix units, which round by default


def _many_outputs(t: Array) -> Array:
    def loss(W: Array) -> Array:
        return jnp.sum((_WIDE @ W - _WIDE) ** 2) / 256 + t * jnp.sum(W**2)

    return jl.minimize(loss, jnp.zeros((64, 64)), tol=ACCURACY[t.dtype.name] / 100).x[0, 0]


def _of_many_outputs(t: float) -> Any:
    gram = _WIDE.T @ _WIDE / 256
    return np.linalg.solve(gram + t * np.eye(64), gram)[0, 0]


_PAIR = np.array([[0.0], [1.0]])  # whose kernel matrix has exp(−t) off its diagonal

CHECKS = {
    "minimize": Check(lambda t: jl.minimize(_loss, _ONES, ((_X, _Y), t)).x[0], _ridge),
    "eagerly, on matrices": Check(_many_outputs, _of_many_outputs, is_jitted=False),
    "with L1": Check(lambda t: jl.minimize(_loss, _ONES, ((_X, _Y), 0), term=jl.terms.L1(t / 10)).x[0], _lasso),
    "with constraints": Check(_constrained, _on_plane),
    "least_squares": Check(lambda t: jl.least_squares(_residual, _ONES, (t,)).x[0], _ridge),
    "root": Check(lambda t: jl.root(_gradient, _ONES, (t,)).x[0], _ridge),
    "fixed_point": Check(lambda t: jl.fixed_point(lambda w: w - _gradient(w, t) / 3, _ONES).x[0], _ridge),
    "qp": Check(lambda t: jl.qp(_H, -_B, _ONES[None], upper=t).x[0], _on_plane),
    "minimize_stochastic": Check(_stochastic, _ridge),
    "Stepper": Check(_stepped, _ridge),
    "covariance": Check(_variance, lambda t: np.linalg.inv(_H + t * np.eye(4))[0, 0]),
    "risk.fit": Check(lambda t: jl.risk.fit(_X, _Y, penalty=jl.terms.L1(t / 10), intercept=False).coef[0], _lasso),
    "svm.fit": Check(
        lambda t: jl.svm.fit(_PAIR, [0, 1], C=10, kernel=jl.kernels.RBF(t)).alpha[0], lambda t: 1 / (1 - np.exp(-t))
    ),
    "svm.fit_regression": Check(
        lambda t: jl.svm.fit_regression(_PAIR, [0, 1], C=10, kernel=jl.kernels.RBF(t)).alpha[0],
        lambda t: 0.4 / (1 - np.exp(-t)),
    ),
    "svm.fit_one_class": Check(
        lambda t: jl.svm.fit_one_class(_PAIR, kernel=jl.kernels.RBF(t)).intercept, lambda t: -(1 + np.exp(-t)) / 2
    ),
}
