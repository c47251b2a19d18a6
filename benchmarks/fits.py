"""Least-squares problems as researchers have them: curves, an ODE, and bundle adjustment."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

TIMES = np.linspace(0, 10, 30)
CAMERA, POINT = 6, 3  # numbers for each


class Fit(NamedTuple):
    residual: Callable[..., Array]
    x0: np.ndarray
    args: tuple[Any, ...] = ()


def decay(p: Array, y: Array) -> Array:
    return p[0] * jnp.exp(-p[1] * TIMES) + p[2] - y


def curves(count: int) -> Fit:
    """Its ``args`` have a row for each curve."""
    rng = np.random.default_rng(0)
    height, rate, floor = rng.uniform([1, 0.3, -1], [4, 1.5, 1], (count, 3)).T[..., None]
    y = height * np.exp(-rate * TIMES) + floor + 0.05 * rng.normal(size=(count, len(TIMES)))
    return Fit(decay, np.array([2.0, 1.0, 0.0]), (y,))


def predation(t: Any, populations: Array, rates: Array) -> Array:
    """The equations of Lotka and Volterra."""
    prey, predators = populations
    return jnp.stack([(rates[0] - rates[1] * predators) * prey, (rates[2] * prey - rates[3]) * predators])


def ode(adjoint: Any, tol: float = 1e-10) -> Fit:
    import diffrax

    def residual(rates: Array, observed: Array) -> Array:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(predation),
            diffrax.Tsit5(),
            *(TIMES[0], TIMES[-1], 0.01, jnp.array([2.0, 1.0]), rates),
            saveat=diffrax.SaveAt(ts=jnp.asarray(TIMES)),
            stepsize_controller=diffrax.PIDController(rtol=tol, atol=tol),
            adjoint=adjoint,
            throw=False,
        )
        return (solution.ys - observed).ravel()

    exact = np.reshape(residual(jnp.array([1.0, 0.8, 0.5, 0.9]), jnp.zeros((len(TIMES), 2))), (-1, 2))
    return Fit(
        residual, np.array([1.1, 0.7, 0.6, 1.0]), (exact + np.random.default_rng(0).normal(0, 0.05, exact.shape),)
    )


def reprojection(x: Array, cameras: Array, points: Array, observed: Array, is_camera: Array) -> Array:
    """Each camera is a rotation, as its Gibbs vector, and a translation. ``is_camera`` has an entry for each."""
    poses, places = jnp.split(x, [CAMERA * len(is_camera)])
    pose, place = poses.reshape(-1, CAMERA)[cameras], places.reshape(-1, POINT)[points]
    axis, shift = pose[:, :3], pose[:, 3:]
    turn = jnp.cross(axis, place + jnp.cross(axis, place)) / (1 + jnp.sum(axis**2, axis=1, keepdims=True))
    seen = place + 2 * turn + shift
    return (500 * seen[:, :2] / seen[:, 2:] - observed).ravel()


def bundle(n_cameras: int, n_points: int, views: int = 5) -> Fit:
    """Each point is seen by so many cameras, with a pixel of noise. Nothing fixes the origin or the scale."""
    rng = np.random.default_rng(0)
    poses = rng.normal([0, 0, 0, 0, 0, 10], [0.2, 0.2, 0.2, 1, 1, 1], (n_cameras, CAMERA))
    truth = np.append(poses, rng.normal(size=(n_points, POINT)))
    cameras = rng.random((n_points, n_cameras)).argsort(axis=1)[:, :views].ravel()
    indices: Any = cameras, np.repeat(np.arange(n_points), views)
    noise, each = rng.normal(size=(len(cameras), 2)), np.ones(n_cameras)
    observed = np.reshape(reprojection(truth, *indices, noise, each), (-1, 2))  # type: ignore[arg-type, call-arg]
    return Fit(reprojection, truth + 0.03 * rng.normal(size=truth.size), (*indices, observed, each))


def bundle_colours(fit: Fit) -> tuple[np.ndarray, Callable[[np.ndarray], Any]]:
    """Nine directions, and a function from the Jacobian's products with them to the sparse Jacobian."""
    cameras, points, _, each = fit.args
    first_point = CAMERA * len(each)
    colours = np.append(np.arange(first_point) % CAMERA, CAMERA + np.arange(len(fit.x0) - first_point) % POINT)
    blocks = CAMERA * cameras[:, None] + np.arange(CAMERA), first_point + POINT * points[:, None] + np.arange(POINT)
    columns = np.repeat(np.hstack(blocks), 2, axis=0)
    starts, shape = np.arange(len(columns) + 1) * (CAMERA + POINT), (len(columns), len(fit.x0))

    def assemble(products: np.ndarray) -> Any:
        return scipy.sparse.csr_array((products.T.ravel(), columns.ravel(), starts), shape)

    return np.eye(CAMERA + POINT)[:, colours], assemble
