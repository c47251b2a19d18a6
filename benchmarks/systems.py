"""Square systems of equations: those of Moré, Garbow and Hillstrom, and five from applications."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, ndtr

from benchmarks import mgh

FACTORS = (1, 10, 100)
VOLATILITIES = (0.01, 3.0)


class System(NamedTuple):
    """``fun(x, *args)`` is zero at the solution, or equals ``x`` if the system is a map."""

    fun: Callable[..., Array]
    x0: np.ndarray
    args: tuple[Any, ...] = ()

    def starts(self) -> Iterator[np.ndarray]:
        """The start times each factor. As in the paper, a start of zeros becomes the factor itself."""
        for factor in FACTORS:
            yield factor * self.x0 if self.x0.any() or factor == 1 else np.full_like(self.x0, factor)


def square_mgh() -> dict[str, System]:
    """The 22 systems that the paper solves, at its sizes, and its other three with as many residuals as variables."""

    def as_given(name: str, x0: Any = None) -> tuple[str, System]:
        problem = mgh.PROBLEMS[name]
        x0 = problem.x0 if x0 is None else np.asarray(x0, float)
        return f"{name}-{x0.size}", System(problem.residual, x0)

    def stationary(name: str, x0: Any = None) -> tuple[str, System]:
        """The paper makes a system of these from the gradient of half the sum of squares."""
        label, system = as_given(name, x0)
        return label, system._replace(fun=jax.grad(lambda x: mgh.PROBLEMS[name].value(x) / 2))

    names = """rosenbrock freudenstein_roth powell_badly_scaled helical_valley powell_singular extended_rosenbrock
        extended_powell_singular trigonometric discrete_boundary_value discrete_integral_equation broyden_tridiagonal
        broyden_banded"""
    return dict(
        [
            *map(as_given, names.split()),
            as_given("discrete_integral_equation", [-0.25]),
            *(as_given("brown_almost_linear", np.full(n, 0.5)) for n in (10, 30, 40)),
            *(as_given("chebyquad", np.arange(1, n + 1) / (n + 1)) for n in range(5, 10)),  # no root if n = 8
            *map(stationary, ["wood", "variably_dimensioned"]),
            *(stationary("watson", np.zeros(n)) for n in (6, 9)),
        ]
    )


def small() -> System:
    problem = mgh.PROBLEMS["broyden_tridiagonal"]
    return System(problem.residual, problem.x0)


def mispricing(volatility: Any, strike: Any, years: Any, price: Any, xp: Any = jnp, cdf: Any = ndtr) -> Array:
    """The price of a call by Black and Scholes, for a forward price of 1, less the given price."""
    deviation = volatility * xp.sqrt(years)
    d = deviation / 2 - xp.log(strike) / deviation
    return cdf(d) - strike * cdf(d - deviation) - price


def implied_volatilities(count: int, from_inflection: bool = False) -> System:
    """One equation for each row of the arguments. Strikes lie within two standard deviations of the forward price.

    Plain Newton diverges on some from the start of 0.5, but on none from the inflection (Manaster and Koehler, 1982).
    """
    rng = np.random.default_rng(0)
    truth, years = rng.uniform(0.1, 0.8, count), rng.uniform(0.1, 2, count)
    strike = np.exp(rng.uniform(-2, 2, count) * truth * np.sqrt(years))
    inflection = np.clip(np.sqrt(2 * abs(np.log(strike)) / years), *VOLATILITIES)
    x0 = inflection if from_inflection else np.full(count, 0.5)
    return System(mispricing, x0, (strike, years, np.asarray(mispricing(truth, strike, years, 0))))


def equilibrium_layer(batch: int, width: int) -> System:
    """The map ``tanh(zW + x)`` in float32, with Gaussian weights of spectral radius 0.9."""
    rng = np.random.default_rng(0)
    W, x = rng.normal(size=(width, width)) * 0.9 / width**0.5, rng.normal(size=(batch, width)) / 2
    args = W.astype(np.float32), x.astype(np.float32)
    return System(lambda z, W, x: jnp.tanh(z @ W + x), np.zeros((batch, width), np.float32), args)


def sinkhorn(points: int, epsilon: float = 0.01) -> System:
    """Sinkhorn's map on one potential, between two clouds in the unit square. It is blind to an added constant."""
    rng = np.random.default_rng(0)
    a, b = rng.uniform(size=(points, 2)), rng.beta(2, 5, size=(points, 2))

    def update(f: Array, cost: Array) -> Array:
        g = -epsilon * logsumexp((f[:, None] - cost) / epsilon, axis=0, b=1 / points)
        return -epsilon * logsumexp((g - cost) / epsilon, axis=1, b=1 / points)

    return System(update, np.zeros(points), (((a[:, None] - b) ** 2).sum(-1),))


def bratu(side: int, reaction: float = 6.0) -> System:
    """``Δu + reaction·exp(u) = 0`` on the unit square. It has no solution if ``reaction`` is over about 6.81."""

    def residual(u: Array, reaction: Array) -> Array:
        padded = jnp.pad(u, 1)
        neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return (neighbours - 4 * u) * (side + 1) ** 2 + reaction * jnp.exp(u)

    return System(residual, np.zeros((side, side)), (reaction,))
