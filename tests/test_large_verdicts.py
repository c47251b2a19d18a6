"""Problems too large to factor, which are quadratic but for one direction."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lite as jl

SIZE = 200
ALONG_THE_DIRECTION = {"square": 0, "cube": 1, "fourth power": 2, "asymptote": 3}

pytestmark = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def fun(x, rotation, centre, curvatures, weights):
    z = rotation @ (x - centre)
    t = z[0]
    return curvatures @ z[1:] ** 2 + weights @ jnp.stack([t**2, t**3, t**4, jnp.exp(-jnp.maximum(t, -50))])


def solves(shape, dtype):
    """Yield each result with its coordinate along the direction, which is an axis in every other problem."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rotation = np.linalg.qr(rng.normal(size=(SIZE, SIZE))).Q if seed % 2 else np.eye(SIZE)
        centre, start = rng.normal(size=(2, SIZE))
        start[0] = 10 ** rng.uniform(-4, 0)
        weights = 10 ** rng.uniform(-1, 1) * np.eye(4)[ALONG_THE_DIRECTION[shape]]
        args = tuple(arg.astype(dtype) for arg in (rotation, centre, rng.uniform(0.1, 1, SIZE - 1), weights))
        x0 = (centre + rotation.T @ start).astype(dtype)
        result = jl.minimize(fun, x0, args, max_steps=1100, on_failure="ignore")
        yield result, rotation[0] @ (result.x - centre)


def test_a_regular_minimum_is_claimed(dtype):
    for result, t in solves("square", dtype):
        assert result.converged
        assert abs(t) < (1e-8 if dtype is np.float64 else 1e-4)


def test_a_minimum_of_higher_order_is_mostly_claimed(dtype):
    claimed = [t for result, t in solves("fourth power", dtype) if result.converged]

    assert len(claimed) >= 9
    assert max(np.abs(claimed)) < np.finfo(dtype).eps ** 0.2


@pytest.mark.parametrize("shape", ["cube", "asymptote"])
def test_a_point_with_lower_values_beyond_is_not_claimed(shape, dtype):
    assert not any(result.converged for result, _ in solves(shape, dtype))
