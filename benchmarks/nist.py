"""The 27 nonlinear regressions of the NIST Statistical Reference Datasets: models, and a file parser."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

CERTIFIED_DIGITS = 11


def _saturation(b: Array, x: Array) -> Array:
    return -b[0] * jnp.expm1(-b[1] * x)


def _chwirut(b: Array, x: Array) -> Array:
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def _enso(b: Array, x: Array) -> Array:
    def cycle(period: Array | float, cosine: Array, sine: Array) -> Array:
        angle = 2 * np.pi * x / period
        return cosine * jnp.cos(angle) + sine * jnp.sin(angle)

    return b[0] + cycle(12, b[1], b[2]) + cycle(b[3], b[4], b[5]) + cycle(b[6], b[7], b[8])


def _gauss(b: Array, x: Array) -> Array:
    peaks = sum(b[i] * jnp.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * jnp.exp(-b[1] * x) + peaks


def _lanczos(b: Array, x: Array) -> Array:
    return jnp.exp(-x[:, None] * b[1::2]) @ b[::2]


def _rational(b: Array, x: Array) -> Array:
    """A ratio of polynomials of equal degree; the denominator's constant is 1."""
    degree = b.size // 2
    numerator = sum(b[i] * x**i for i in range(degree + 1))
    denominator = sum(b[degree + i] * x**i for i in range(1, degree + 1))
    return jnp.divide(numerator, 1 + denominator)


MODELS: dict[str, Callable[[Array, Array], Array]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Gauss3": _gauss,
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos1": _lanczos,
    "Lanczos2": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * jnp.exp(-b[2] * x[:, 1]),  # A model of log y.
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
    "Thurber": _rational,
}
"""``model(parameters, predictors)`` by the name of the file."""


@dataclass(frozen=True, eq=False)
class Problem:
    """The observations, the two starts (one per row) and the certified results of one file."""

    name: str
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    certified: np.ndarray
    standard_deviations: np.ndarray
    rss: float

    def residual(self, b: Array) -> Array:
        """Model less observations, in the dtype of ``b``."""
        b = jnp.asarray(b)
        return MODELS[self.name](b, jnp.asarray(self.x, b.dtype)) - jnp.asarray(self.y, b.dtype)

    def value(self, b: Array) -> Array:
        return jnp.sum(self.residual(b) ** 2)


def load(name: str, folder: Path) -> Problem:
    """Read ``folder/name.dat``."""
    header, _, body = (folder / f"{name}.dat").read_text().rpartition("\nData:")
    parameters = np.loadtxt(re.findall(r"^\s*b\d+\s*=(.*)$", header, re.MULTILINE))
    (rss,) = re.findall(r"Residual Sum of Squares:\s*(\S+)", header)
    rows = np.loadtxt(body.splitlines()[1:])
    return Problem(
        name,
        x=rows[:, 1:].squeeze(),
        y=np.log(rows[:, 0]) if name == "Nelson" else rows[:, 0],
        starts=parameters[:, :2].T.copy(),
        certified=parameters[:, 2],
        standard_deviations=parameters[:, 3],
        rss=float(rss),
    )


def digits(estimate: ArrayLike, certified: ArrayLike) -> float:
    """The significant digits to which the worst entry agrees, from 0 to ``CERTIFIED_DIGITS``."""
    error = np.max(np.abs(np.asarray(estimate, float) / np.asarray(certified) - 1))
    return float(-np.log10(max(error, 10.0**-CERTIFIED_DIGITS))) if error < 1 else 0.0
