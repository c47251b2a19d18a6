"""Problems of Hock and Schittkowski (1981), by their numbers there, with the standard starts and the least values.

Each function takes the variables one by one, and returns the objective, the equations, and the rows that must be >= 0.
"""

from collections.abc import Callable, Sequence
from math import inf, pi, sqrt
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.numpy import cos, exp, log, sin

Formulas = Callable[..., tuple[Any, list[Any], list[Any]]]


class Problem(NamedTuple):
    formulas: Formulas
    x0: Sequence[float]
    value: float
    lower: Any = -inf
    upper: Any = inf

    def objective(self, x: Array) -> Array:
        value, _, _ = self.formulas(*x)
        return value

    def rows(self, x: Array) -> Array:
        _, equations, inequalities = self.formulas(*x)
        return jnp.stack(equations + inequalities)

    @property
    def row_upper(self) -> np.ndarray:
        """The rows' lower bounds are all 0."""
        _, equations, inequalities = self.formulas(*np.ones(len(self.x0)))
        return np.array([0] * len(equations) + [inf] * len(inequalities), float)

    def violation(self, x: Any) -> float:
        rows = self.rows(x)
        return float(np.max(np.hstack([0, -rows, rows - self.row_upper, self.lower - x, x - self.upper])))


def _rosenbrock(a: Any, b: Any) -> Any:
    return 100 * (b - a**2) ** 2 + (1 - a) ** 2


def _43(a: Any, b: Any, c: Any, d: Any) -> Any:
    value = a**2 + b**2 + 2 * c**2 + d**2 - 5 * a - 5 * b - 21 * c + 7 * d
    rows = [
        8 - a**2 - b**2 - c**2 - d**2 - a + b - c + d,
        10 - a**2 - 2 * b**2 - c**2 - 2 * d**2 + a + d,
        5 - 2 * a**2 - b**2 - c**2 - 2 * a + b + d,
    ]
    return value, [], rows


def _56(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> Any:
    rows = [a - 4.2 * sin(d) ** 2, b - 4.2 * sin(e) ** 2, c - 4.2 * sin(f) ** 2, a + 2 * b + 2 * c - 7.2 * sin(g) ** 2]
    return -a * b * c, rows, []


def _62(a: Any, b: Any, c: Any) -> Any:
    first = 255 * log((a + b + c + 0.03) / (0.09 * a + b + c + 0.03))
    others = 280 * log((b + c + 0.03) / (0.07 * b + c + 0.03)) + 290 * log((c + 0.03) / (0.13 * c + 0.03))
    return -32.174 * (first + others), [a + b + c - 1], []


def _72(a: Any, b: Any, c: Any, d: Any) -> Any:
    rows = [0.0401 - 4 / a - 2.25 / b - 1 / c - 0.25 / d, 0.010085 - 0.16 / a - 0.36 / b - 0.64 / c - 0.64 / d]
    return 1 + a + b + c + d, [], rows


def _73(a: Any, b: Any, c: Any, d: Any) -> Any:
    spread = jnp.sqrt(0.28 * a**2 + 0.19 * b**2 + 20.5 * c**2 + 0.62 * d**2)
    rows = [2.3 * a + 5.6 * b + 11.1 * c + 1.3 * d - 5, 12 * a + 11.9 * b + 41.8 * c + 52.1 * d - 21 - 1.645 * spread]
    return 24.55 * a + 26.75 * b + 39 * c + 40.5 * d, [a + b + c + d - 1], rows


def _74(limit: float, value: float) -> Problem:
    def formulas(a: Any, b: Any, c: Any, d: Any) -> Any:
        equations = [
            1000 * (sin(-c - 0.25) + sin(-d - 0.25)) + 894.8 - a,
            1000 * (sin(c - 0.25) + sin(c - d - 0.25)) + 894.8 - b,
            1000 * (sin(d - 0.25) + sin(d - c - 0.25)) + 1294.8,
        ]
        return 3 * a + 1e-6 * a**3 + 2 * b + 2e-6 / 3 * b**3, equations, [d - c + limit, c - d + limit]

    return Problem(formulas, [0] * 4, value, np.array([0, 0, -limit, -limit]), np.array([1200, 1200, limit, limit]))


def _77(a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    value = (a - 1) ** 2 + (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6
    return value, [a**2 * d + sin(d - e) - 2 * sqrt(2), b + c**4 * d**2 - 8 - sqrt(2)], []


def _rows_of_78(a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    return [a**2 + b**2 + c**2 + d**2 + e**2 - 10, b * c - 5 * d * e, a**3 + b**3 + 1]


def _79(a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    value = (a - 1) ** 2 + (a - b) ** 2 + (b - c) ** 2 + (c - d) ** 4 + (d - e) ** 4
    return value, [a + b**2 + c**3 - 2 - 3 * sqrt(2), b - c**2 + d + 2 - 2 * sqrt(2), a * e - 2], []


def _93(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> Any:
    first, second = a * d * (a + b + c), b * c * (a + 1.57 * b + d)
    value = 0.0204 * first + 0.0187 * second + 0.0607 * first * e**2 + 0.0437 * second * f**2
    return value, [], [0.001 * a * b * c * d * e * f - 2.07, 1 - 0.00062 * first * e**2 - 0.00058 * second * f**2]


def _100(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any) -> Any:
    value = (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6 + 7 * f**2 + g**4
    rows = [
        127 - 2 * a**2 - 3 * b**4 - c - 4 * d**2 - 5 * e,
        282 - 7 * a - 3 * b - 10 * c**2 - d + e,
        196 - 23 * a - b**2 - 6 * f**2 + 8 * g,
        -4 * a**2 - b**2 + 3 * a * b - 2 * c**2 - 5 * f + 11 * g,
    ]
    return value - 4 * f * g - 10 * f - 8 * g, [], rows


def _104(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> Any:
    value = 0.4 * (a / g) ** 0.67 + 0.4 * (b / h) ** 0.67 + 10 - a - b
    rows = [
        1 - 0.0588 * e * g - 0.1 * a,
        1 - 0.0588 * f * h - 0.1 * a - 0.1 * b,
        1 - 4 * c / e - 2 / (c**0.71 * e) - 0.0588 * g / c**1.3,
        1 - 4 * d / f - 2 / (d**0.71 * f) - 0.0588 * h / d**1.3,
    ]
    return value, [], [*rows, value - 1, 4.2 - value]


def _106(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> Any:
    rows = [
        1 - 0.0025 * (d + f),
        1 - 0.0025 * (e + g - d),
        1 - 0.01 * (h - e),
        a * f - 833.33252 * d - 100 * a + 83333.333,
        b * g - 1250 * e - b * d + 1250 * d,
        c * h - 1250000 - c * e + 2500 * e,
    ]
    return a + b + c, [], rows


_ENERGIES = np.array([-6.089, -17.164, -34.054, -5.914, -24.721, -14.986, -24.1, -10.708, -26.662, -22.179])


def _equilibrium(*amounts: Any) -> Any:
    (a, b, c, d, e, f, g, h, i, j), x = amounts, jnp.stack(amounts)
    rows = [a + 2 * b + 2 * c + f + j - 2, d + 2 * e + f + g - 1, c + g + h + 2 * i + j - 1]
    return x @ (_ENERGIES + log(x / x.sum())), rows, []


def _113(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any, i: Any, j: Any) -> Any:
    value = a**2 + b**2 + a * b - 14 * a - 16 * b + (c - 10) ** 2 + 4 * (d - 5) ** 2 + (e - 3) ** 2 + 2 * (f - 1) ** 2
    rows = [
        105 - 4 * a - 5 * b + 3 * g - 9 * h,
        -10 * a + 8 * b + 17 * g - 2 * h,
        8 * a - 2 * b - 5 * i + 2 * j + 12,
        -3 * (a - 2) ** 2 - 4 * (b - 3) ** 2 - 2 * c**2 + 7 * d + 120,
        -5 * a**2 - 8 * b - (c - 6) ** 2 + 2 * d + 40,
        -0.5 * (a - 8) ** 2 - 2 * (b - 4) ** 2 - 3 * e**2 + f + 30,
        -(a**2) - 2 * (b - 2) ** 2 + 2 * a * b - 14 * e + 6 * f,
        3 * a - 6 * b - 12 * (i - 8) ** 2 + 7 * j,
    ]
    return value + 5 * g**2 + 7 * (h - 11) ** 2 + 2 * (i - 10) ** 2 + (j - 7) ** 2 + 45, [], rows


_ANGLE, _BOX_OF_80 = np.arcsin(sqrt(1 / 4.2)), np.array([2.3, 2.3, 3.2, 3.2, 3.2])

PROBLEMS = {
    6: Problem(lambda a, b: ((1 - a) ** 2, [10 * (b - a**2)], []), [-1.2, 1], 0),
    7: Problem(lambda a, b: (log(1 + a**2) - b, [(1 + a**2) ** 2 + b**2 - 4], []), [2, 2], -sqrt(3)),
    8: Problem(lambda a, b: (0 * a - 1, [a**2 + b**2 - 25, a * b - 9], []), [2, 1], -1),
    9: Problem(lambda a, b: (sin(pi * a / 12) * cos(pi * b / 16), [4 * a - 3 * b], []), [0, 0], -0.5),
    10: Problem(lambda a, b: (a - b, [], [-3 * a**2 + 2 * a * b - b**2 + 1]), [-10, 10], -1),
    11: Problem(lambda a, b: ((a - 5) ** 2 + b**2 - 25, [], [b - a**2]), [4.9, 0.1], -8.498464223),
    12: Problem(lambda a, b: (a**2 / 2 + b**2 - a * b - 7 * a - 7 * b, [], [25 - 4 * a**2 - b**2]), [0, 0], -30),
    13: Problem(lambda a, b: ((a - 2) ** 2 + b**2, [], [(1 - a) ** 3 - b]), [-2, -2], 1, 0),
    14: Problem(
        lambda a, b: ((a - 2) ** 2 + (b - 1) ** 2, [a - 2 * b + 1], [1 - a**2 / 4 - b**2]), [2, 2], 9 - 2.875 * sqrt(7)
    ),
    15: Problem(
        lambda a, b: (_rosenbrock(a, b), [], [a * b - 1, a + b**2]), [-2, 1], 306.5, upper=np.array([0.5, inf])
    ),
    16: Problem(
        lambda a, b: (_rosenbrock(a, b), [], [a + b**2, a**2 + b]),
        [-2, 1],
        0.25,
        np.array([-0.5, -inf]),
        np.array([0.5, 1]),
    ),
    17: Problem(
        lambda a, b: (_rosenbrock(a, b), [], [b**2 - a, a**2 - b]),
        [-2, 1],
        1,
        np.array([-0.5, -inf]),
        np.array([0.5, 1]),
    ),
    18: Problem(lambda a, b: (a**2 / 100 + b**2, [], [a * b - 25, a**2 + b**2 - 25]), [2, 2], 5, np.array([2, 0]), 50),
    19: Problem(
        lambda a, b: (
            (a - 10) ** 3 + (b - 20) ** 3,
            [],
            [(a - 5) ** 2 + (b - 5) ** 2 - 100, 82.81 - (b - 5) ** 2 - (a - 6) ** 2],
        ),
        [20.1, 5.84],
        -6961.81388,
        np.array([13, 0]),
        100,
    ),
    22: Problem(lambda a, b: ((a - 2) ** 2 + (b - 1) ** 2, [], [2 - a - b, b - a**2]), [2, 2], 1),
    23: Problem(
        lambda a, b: (a**2 + b**2, [], [a + b - 1, a**2 + b**2 - 1, 9 * a**2 + b**2 - 9, a**2 - b, b**2 - a]),
        [3, 1],
        2,
        -50,
        50,
    ),
    24: Problem(
        lambda a, b: (
            ((a - 3) ** 2 - 9) * b**3 / (27 * sqrt(3)),
            [],
            [a / sqrt(3) - b, a + sqrt(3) * b, 6 - a - sqrt(3) * b],
        ),
        [1, 0.5],
        -1,
        0,
    ),
    26: Problem(lambda a, b, c: ((a - b) ** 2 + (b - c) ** 4, [(1 + b**2) * a + c**4 - 3], []), [-2.6, 2, 2], 0),
    27: Problem(lambda a, b, c: ((a - 1) ** 2 / 100 + (b - a**2) ** 2, [a + c**2 + 1], []), [2, 2, 2], 0.04),
    29: Problem(lambda a, b, c: (-a * b * c, [], [48 - a**2 - 2 * b**2 - 4 * c**2]), [1, 1, 1], -16 * sqrt(2)),
    30: Problem(lambda a, b, c: (a**2 + b**2 + c**2, [], [a**2 + b**2 - 1]), [1, 1, 1], 1, np.array([1, -10, -10]), 10),
    31: Problem(
        lambda a, b, c: (9 * a**2 + b**2 + 9 * c**2, [], [a * b - 1]),
        [1, 1, 1],
        6,
        np.array([-10, 1, -10]),
        np.array([10, 10, 1]),
    ),
    32: Problem(
        lambda a, b, c: ((a + 3 * b + c) ** 2 + 4 * (a - b) ** 2, [1 - a - b - c], [6 * b + 4 * c - a**3 - 3]),
        [0.1, 0.7, 0.2],
        1,
        0,
    ),
    33: Problem(
        lambda a, b, c: ((a - 1) * (a - 2) * (a - 3) + c, [], [c**2 - a**2 - b**2, a**2 + b**2 + c**2 - 4]),
        [0, 0, 3],
        sqrt(2) - 6,
        0,
        np.array([inf, inf, 5]),
    ),
    34: Problem(
        lambda a, b, c: (-a, [], [b - exp(a), c - exp(b)]),
        [0, 1.05, 2.9],
        -np.log(np.log(10)),
        0,
        np.array([100, 100, 10]),
    ),
    37: Problem(lambda a, b, c: (-a * b * c, [], [72 - a - 2 * b - 2 * c, a + 2 * b + 2 * c]), [10] * 3, -3456, 0, 42),
    39: Problem(lambda a, b, c, d: (-a, [b - a**3 - c**2, a**2 - b - d**2], []), [2] * 4, -1),
    40: Problem(lambda a, b, c, d: (-a * b * c * d, [a**3 + b**2 - 1, a**2 * d - c, d**2 - b], []), [0.8] * 4, -0.25),
    41: Problem(
        lambda a, b, c, d: (2 - a * b * c, [a + 2 * b + 2 * c - d], []), [2] * 4, 52 / 27, 0, np.array([1, 1, 1, 2])
    ),
    43: Problem(_43, [0] * 4, -44),
    46: Problem(
        lambda a, b, c, d, e: (
            (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6,
            [a**2 * d + sin(d - e) - 1, b + c**4 * d**2 - 2],
            [],
        ),
        [sqrt(2) / 2, 1.75, 0.5, 2, 2],
        0,
    ),
    56: Problem(_56, [1, 1, 1, _ANGLE, _ANGLE, _ANGLE, np.arcsin(sqrt(5 / 7.2))], -3.456),
    60: Problem(
        lambda a, b, c: ((a - 1) ** 2 + (a - b) ** 2 + (b - c) ** 4, [a * (1 + b**2) + c**4 - 4 - 3 * sqrt(2)], []),
        [2] * 3,
        0.0325682003,
        -10,
        10,
    ),
    61: Problem(
        lambda a, b, c: (
            4 * a**2 + 2 * b**2 + 2 * c**2 - 33 * a + 16 * b - 24 * c,
            [3 * a - 2 * b**2 - 7, 4 * a - c**2 - 11],
            [],
        ),
        [0] * 3,
        -143.6461422,
    ),
    62: Problem(_62, [0.7, 0.2, 0.1], -26272.51448, 0, 1),
    63: Problem(
        lambda a, b, c: (
            1000 - a**2 - 2 * b**2 - c**2 - a * b - a * c,
            [8 * a + 14 * b + 7 * c - 56, a**2 + b**2 + c**2 - 25],
            [],
        ),
        [2] * 3,
        961.7151721,
        0,
    ),
    64: Problem(
        lambda a, b, c: (
            5 * a + 50000 / a + 20 * b + 72000 / b + 10 * c + 144000 / c,
            [],
            [1 - 4 / a - 32 / b - 120 / c],
        ),
        [1] * 3,
        6299.842428,
        1e-5,
    ),
    65: Problem(
        lambda a, b, c: ((a - b) ** 2 + (a + b - 10) ** 2 / 9 + (c - 5) ** 2, [], [48 - a**2 - b**2 - c**2]),
        [-5, 5, 0],
        0.9535288567,
        -np.array([4.5, 4.5, 5]),
        np.array([4.5, 4.5, 5]),
    ),
    66: Problem(
        lambda a, b, c: (0.2 * c - 0.8 * a, [], [b - exp(a), c - exp(b)]),
        [0, 1.05, 2.9],
        0.5181632741,
        0,
        np.array([100, 100, 10]),
    ),
    71: Problem(
        lambda a, b, c, d: (a * d * (a + b + c) + c, [a**2 + b**2 + c**2 + d**2 - 40], [a * b * c * d - 25]),
        [1, 5, 5, 1],
        17.0140173,
        1,
        5,
    ),
    72: Problem(_72, [1] * 4, 727.67937, 0.001, 1e5 * np.arange(4, 0, -1)),
    73: Problem(_73, [1] * 4, 29.894378, 0),
    74: _74(0.55, 5126.4981),
    75: _74(0.48, 5174.4127),
    77: Problem(_77, [2] * 5, 0.24150513),
    78: Problem(lambda *x: (jnp.prod(jnp.stack(x)), _rows_of_78(*x), []), [-2, 1.5, 2, -1, -1], -2.91970041),
    79: Problem(_79, [2] * 5, 0.0787768209),
    80: Problem(
        lambda *x: (exp(jnp.prod(jnp.stack(x))), _rows_of_78(*x), []),
        [-2, 2, 2, -1, -1],
        0.0539498478,
        -_BOX_OF_80,
        _BOX_OF_80,
    ),
    93: Problem(_93, [5.54, 4.4, 12.02, 11.82, 0.702, 0.852], 135.075961, 0),
    100: Problem(_100, [1, 2, 0, 4, 0, 1, 1], 680.6300573),
    104: Problem(_104, [6, 3, 0.4, 0.2, 6, 6, 1, 0.5], 3.9511634396, 0.1, 10),
    106: Problem(
        _106,
        [5000, 5000, 5000, 200, 350, 150, 225, 425],
        7049.24802,
        np.array([100, 1000, 1000, *[10] * 5]),
        np.array([1e4] * 3 + [1000] * 5),
    ),
    111: Problem(lambda *x: _equilibrium(*map(exp, x)), [-2.3] * 10, -47.76109086, -100, 100),
    112: Problem(_equilibrium, [0.1] * 10, -47.76109086, 1e-6),
    113: Problem(_113, [2, 3, 5, 5, 1, 2, 7, 3, 6, 10], 24.3062091),
}
