"""The 35 problems of Moré, Garbow and Hillstrom, as residual functions.

Testing Unconstrained Optimization Software, ACM TOMS 7 (1981), 17-41. The objective is the plain sum of
squares, with no factor of ½. Residuals have the dtype of ``x``.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

Residual = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Problem:
    """A residual, its standard start, its least sum of squares, and other known local minima."""

    name: str
    residual: Residual
    x0: np.ndarray
    minimum: float
    local_minima: tuple[float, ...]

    def value(self, x: Array) -> Array:
        return jnp.sum(self.residual(x) ** 2)


PROBLEMS: dict[str, Problem] = {}
"""By name, in the order of the paper."""


def _problem(x0: ArrayLike, minimum: float = 0.0, *local_minima: float) -> Callable[[Residual], Residual]:
    def register(residual: Residual) -> Residual:
        name = residual.__name__
        PROBLEMS[name] = Problem(name, residual, np.array(x0, float), minimum, local_minima)
        return residual

    return register


def _count(m: int, x: Array) -> Array:
    """1, ..., m in the dtype of x."""
    return jnp.arange(1, m + 1, dtype=x.dtype)


def _table(numbers: str, x: Array) -> Array:
    return jnp.asarray([float(number) for number in numbers.split()], x.dtype)


@_problem([-1.2, 1])
def rosenbrock(x: Array) -> Array:
    return extended_rosenbrock(x)


@_problem([0.5, -2], 0, 48.9842)
def freudenstein_roth(x: Array) -> Array:
    a, b = x
    return jnp.stack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


@_problem([0, 1])
def powell_badly_scaled(x: Array) -> Array:
    return jnp.stack([1e4 * x[0] * x[1] - 1, jnp.exp(-x[0]) + jnp.exp(-x[1]) - 1.0001])


@_problem([1, 1])
def brown_badly_scaled(x: Array) -> Array:
    return jnp.stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


@_problem([1, 1])
def beale(x: Array) -> Array:
    return jnp.stack([y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], 1)])


@_problem([0.3, 0.4], 124.362)
def jennrich_sampson(x: Array) -> Array:
    i = _count(10, x)
    return 2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])


@_problem([-1, 0, 0])
def helical_valley(x: Array) -> Array:
    # The paper's angle lies in [-1/4, 3/4) turns. arctan2 gives it without dividing by x[0].
    turns = jnp.arctan2(x[1], x[0]) / (2 * np.pi)
    theta = jnp.where(turns < -0.25, turns + 1, turns)
    return jnp.stack([10 * (x[2] - 10 * theta), 10 * (jnp.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]])


@_problem([1, 1, 1], 8.21487e-3, 17.4286)
def bard(x: Array) -> Array:
    y = _table(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.10 4.39", x)
    u = _count(15, x)
    v = 16 - u
    return y - x[0] - u / (v * x[1] + jnp.minimum(u, v) * x[2])


@_problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x: Array) -> Array:
    y = _table(".0009 .0044 .0175 .0540 .1295 .2420 .3521 .3989 .3521 .2420 .1295 .0540 .0175 .0044 .0009", x)
    t = (8 - _count(15, x)) / 2
    return x[0] * jnp.exp(-x[1] * (t - x[2]) ** 2 / 2) - y


@_problem([0.02, 4000, 250], 87.9458)
def meyer(x: Array) -> Array:
    y = _table("34780 28610 23650 19630 16370 13720 11540 9744 8261 7030 6005 5147 4427 3820 3307 2872", x)
    return x[0] * jnp.exp(x[1] / (45 + 5 * _count(16, x) + x[2])) - y


@_problem([5, 2.5, 0.15])
def gulf(x: Array) -> Array:
    t = _count(99, x) / 100
    y = 25 + (-50 * jnp.log(t)) ** (2 / 3)
    return jnp.exp(-(jnp.abs(y - x[1]) ** x[2]) / x[0]) - t


@_problem([0, 10, 20])
def box_3d(x: Array) -> Array:
    t = _count(10, x) / 10
    return jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (jnp.exp(-t) - jnp.exp(-10 * t))


@_problem([3, -1, 0, 1])
def powell_singular(x: Array) -> Array:
    return extended_powell_singular(x)


@_problem([-3, -1, -3, -1])
def wood(x: Array) -> Array:
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return jnp.stack([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@_problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4, 1.02734e-3)
def kowalik_osborne(x: Array) -> Array:
    y = _table(".1957 .1947 .1735 .1600 .0844 .0627 .0456 .0342 .0323 .0235 .0246", x)
    u = _table("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625", x)
    return y - x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


@_problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x: Array) -> Array:
    t = _count(20, x) / 5
    return (x[0] + t * x[1] - jnp.exp(t)) ** 2 + (x[2] + x[3] * jnp.sin(t) - jnp.cos(t)) ** 2


@_problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x: Array) -> Array:
    y = """.844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751 .718 .685 .658 .628 .603 .580
           .558 .538 .522 .506 .490 .478 .467 .457 .448 .438 .431 .424 .420 .414 .411 .406"""
    t = 10 * (_count(33, x) - 1)
    return _table(y, x) - x[0] - x[1] * jnp.exp(-t * x[3]) - x[2] * jnp.exp(-t * x[4])


@_problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs_exp6(x: Array) -> Array:
    t = _count(13, x) / 10
    y = jnp.exp(-t) - 5 * jnp.exp(-10 * t) + 3 * jnp.exp(-4 * t)
    return x[2] * jnp.exp(-t * x[0]) - x[3] * jnp.exp(-t * x[1]) + x[5] * jnp.exp(-t * x[4]) - y


@_problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x: Array) -> Array:
    y = """1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608 .655 .616 .606 .602
           .626 .651 .724 .649 .649 .694 .644 .624 .661 .612 .558 .533 .495 .500 .423 .395 .375
           .372 .391 .396 .405 .428 .429 .523 .562 .607 .653 .672 .708 .633 .668 .645 .632 .591
           .559 .597 .625 .739 .710 .729 .720 .636 .581 .428 .292 .162 .098 .054"""
    t = (_count(65, x) - 1) / 10
    peaks = x[1:4] * jnp.exp(-((t[:, None] - x[8:]) ** 2) * x[5:8])
    return _table(y, x) - x[0] * jnp.exp(-t * x[4]) - peaks.sum(axis=1)


@_problem(np.zeros(9), 1.39976e-6)
def watson(x: Array) -> Array:
    powers = jnp.asarray(np.vander(np.arange(1, 30) / 29, x.size, increasing=True), x.dtype)
    slope = powers[:, :-1] @ (_count(x.size - 1, x) * x[1:])
    return jnp.hstack([slope - (powers @ x) ** 2 - 1, x[0], x[1] - x[0] ** 2 - 1])


@_problem([-1.2, 1] * 5)
def extended_rosenbrock(x: Array) -> Array:
    a, b = x.reshape(-1, 2).T
    return jnp.hstack([10 * (b - a**2), 1 - a])


@_problem([3, -1, 0, 1] * 3)
def extended_powell_singular(x: Array) -> Array:
    a, b, c, d = x.reshape(-1, 4).T
    return jnp.hstack([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


@_problem(np.arange(1, 11), 7.08765e-5)
def penalty_1(x: Array) -> Array:
    return jnp.hstack([1e-5**0.5 * (x - 1), jnp.sum(x**2) - 0.25])


@_problem(np.full(10, 0.5), 2.93660e-4)
def penalty_2(x: Array) -> Array:
    i = _count(x.size, x)
    excess = jnp.exp(x / 10) - jnp.exp(i / 10)
    small = jnp.hstack([excess[1:] + excess[:-1], jnp.exp(x[1:] / 10) - float(np.exp(-0.1))])
    return jnp.hstack([x[0] - 0.2, 1e-5**0.5 * small, jnp.sum(i[::-1] * x**2) - 1])


@_problem(1 - np.arange(1, 11) / 10)
def variably_dimensioned(x: Array) -> Array:
    total = jnp.sum(_count(x.size, x) * (x - 1))
    return jnp.hstack([x - 1, total, total**2])


@_problem(np.full(10, 0.1), 0, 2.79506e-5)  # The local minimum is not in the paper; most solvers end there.
def trigonometric(x: Array) -> Array:
    return x.size - jnp.sum(jnp.cos(x)) + _count(x.size, x) * (1 - jnp.cos(x)) - jnp.sin(x)


@_problem(np.full(10, 0.5), 0, 1)
def brown_almost_linear(x: Array) -> Array:
    return jnp.hstack([x[:-1] + jnp.sum(x) - (x.size + 1), jnp.prod(x) - 1])


_GRID = np.arange(1, 11) / 11


@_problem(_GRID * (_GRID - 1))
def discrete_boundary_value(x: Array) -> Array:
    h = 1 / (x.size + 1)
    padded = jnp.pad(x, 1)
    return 2 * x - padded[:-2] - padded[2:] + h**2 * (x + h * _count(x.size, x) + 1) ** 3 / 2


@_problem(_GRID * (_GRID - 1))
def discrete_integral_equation(x: Array) -> Array:
    h = 1 / (x.size + 1)
    t = h * _count(x.size, x)
    green = jnp.minimum(t[:, None], t) * (1 - jnp.maximum(t[:, None], t))
    return x + h * green @ (x + t + 1) ** 3 / 2


@_problem(np.full(10, -1))
def broyden_tridiagonal(x: Array) -> Array:
    padded = jnp.pad(x, 1)
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


@_problem(np.full(10, -1))
def broyden_banded(x: Array) -> Array:
    band = jnp.asarray(sum(np.eye(x.size, k=k) for k in (-5, -4, -3, -2, -1, 1)), x.dtype)
    return x * (2 + 5 * x**2) + 1 - band @ (x * (1 + x))


_ROWS = 20  # Of the three linear problems, whose minima are formulas in it.


@_problem(np.ones(10), _ROWS - 10)
def linear_full_rank(x: Array) -> Array:
    return jnp.pad(x, (0, _ROWS - x.size)) - 2 * jnp.sum(x) / _ROWS - 1


@_problem(np.ones(10), _ROWS * (_ROWS - 1) / (2 * (2 * _ROWS + 1)))
def linear_rank_1(x: Array) -> Array:
    return _count(_ROWS, x) * jnp.sum(_count(x.size, x) * x) - 1


@_problem(np.ones(10), (_ROWS**2 + 3 * _ROWS - 6) / (2 * (2 * _ROWS - 3)))
def linear_rank_1_with_zeros(x: Array) -> Array:
    return jnp.pad(_count(_ROWS - 2, x), 1) * jnp.sum((_count(x.size, x) * x)[1:-1]) - 1


@_problem(np.arange(1, 9) / 9, 3.51687e-3)
def chebyquad(x: Array) -> Array:
    z = 2 * x - 1
    chebyshev = [jnp.ones_like(z), z]
    while len(chebyshev) <= x.size:
        chebyshev.append(2 * z * chebyshev[-1] - chebyshev[-2])
    integrals = [0 if i % 2 else -1 / (i**2 - 1) for i in range(1, x.size + 1)]
    return jnp.stack(chebyshev[1:]).mean(axis=1) - jnp.asarray(integrals, x.dtype)
