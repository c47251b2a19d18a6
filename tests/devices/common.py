"""One data set, a solve on it through each entry point, and ways to shard it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jaxopt_lite as jl
from benchmarks.collectives import collectives, shapes

ROWS, FEATURES = 2400, 12  # more rows than any block of the SVM holds
WEIGHT = 0.1

_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, FEATURES))
Y = np.sign(X[:, 0] - X[:, 1] + 0.3 * _rng.normal(size=ROWS))

AXES = {"automatic": AxisType.Auto, "explicit": AxisType.Explicit}


def mesh(axes):
    """Four accelerators if there are that many, or else four simulated devices."""
    devices = jax.devices() if jax.device_count() >= 4 else jax.devices("cpu")
    return jax.make_mesh((4,), ("rows",), (axes,), devices=devices[:4])


def sharded(tree, mesh, *spec):
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(*spec)))


def gathers(program, rows, entries):
    """Whether a device ever holds ``entries`` numbers in an array with all the rows, or receives half that many."""
    hlo = program.as_text()
    held = any(rows in shape and math.prod(shape) >= entries for shape in shapes(hlo))
    return held or any(exchange.bytes >= 8 * entries // 2 for exchange in collectives(hlo))


def logistic(w, X, y, weight):
    return jnp.mean(jnp.logaddexp(0, -y * jnp.dot(X, w, precision="highest"))) + weight * jnp.sum(w**2) / 2


def residual(w, X, y, weight):
    return jnp.tanh(jnp.dot(X, w, precision="highest")) - y, weight * w


def minimize(weight, X, y, **options):
    return jl.minimize(logistic, jnp.zeros(FEATURES, X.dtype), (X, y, weight), **options).x


def least_squares(weight, X, y, **options):
    return jl.least_squares(residual, jnp.zeros(FEATURES, X.dtype), (X, y, weight), **options).x


def _batch_loss(w, batch, weight):
    return logistic(w, *batch, weight)


def stochastic(weight, X, y, **options):
    """The batches divide among four devices, but the rows that are left over do not divide the batches."""
    x0, options = jnp.zeros(FEATURES, X.dtype), {"key": jax.random.key(0), "batch_size": 70} | options
    return jl.minimize_stochastic(_batch_loss, x0, (X, y), (weight,), **options).x


def risk(weight, X, y, term=jl.terms.SquaredL2, loss=None, **options):
    model = jl.risk.fit(X, y, loss=loss or jl.losses.Logistic(), penalty=term(weight), **options)
    return jnp.append(model.coef, model.intercept)


def entropic(weight, X, y, **options):
    """Mirror descent on the simplex."""
    x0, term = jnp.full(FEATURES, 1 / FEATURES, X.dtype), jl.terms.Simplex()
    return jl.minimize(logistic, x0, (X, y, 10 * weight), solver=jl.MirrorDescent(), term=term, **options).x


def svm(weight, X, y, kernel=None, **options):
    """The scores of the training rows. The cache is small so that blocks are a small part of the data."""
    model = jl.svm.fit(X, y, C=weight, kernel=kernel or jl.kernels.RBF(0.05), cache_mb=1, **options)
    return model.decision_function(X)
