"""Quadratic programs: random ones, a control problem, and those of Maros and Mészáros (1999)."""

import csv
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io

_INFINITE = 1e19  # in the files


class Program(NamedTuple):
    """The arguments of `jl.qp`."""

    P: Any
    q: Any
    A: Any
    lower: Any
    upper: Any

    def value(self, x: Any) -> float:
        return float(x @ (self.P @ x) / 2 + self.q @ x)

    def violation(self, x: Any) -> float:
        return float(np.max(np.hstack([0, self.A @ x - self.upper, self.lower - self.A @ x])))

    def by_kind(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows that are equations, and the others that have a lower bound, or an upper. A batch has to agree."""
        lower, upper = (np.atleast_2d(bound)[0] for bound in (self.lower, self.upper))
        is_range = lower < upper
        masks = ~is_range, is_range & np.isfinite(lower), is_range & np.isfinite(upper)
        equations, below, above = map(np.flatnonzero, masks)
        return equations, below, above


def random(count: int, size: int, seed: int = 0) -> Program:
    """A batch that is strictly convex, with an inequality for each variable, and an equation for every fifth."""
    rng, equations = np.random.default_rng(seed), size // 5
    root, A = rng.normal(size=(count, size, size)), rng.normal(size=(count, equations + size, size))
    inside = np.einsum("bij,bj->bi", A, rng.normal(size=(count, size)))
    is_equation = np.arange(equations + size) < equations
    lower, upper = np.where(is_equation, inside, -np.inf), inside + ~is_equation * rng.uniform(size=inside.shape)
    return Program(root @ root.mT / size + np.eye(size) / 10, rng.normal(size=(count, size)), A, lower, upper)


def control(horizon: int = 50) -> Program:
    """Bring two coupled masses to rest with bounded forces. A time step has 2 forces, and then the next 4 states."""
    springs, step = np.array([[-2.0, 1], [1, -2]]), 0.2
    dynamics = np.eye(4) + step * np.block([[np.zeros((2, 2)), np.eye(2)], [springs, np.zeros((2, 2))]])
    now = np.hstack([step * np.eye(4, 2, -2), -np.eye(4)])
    motion = np.kron(np.eye(horizon), now) + np.kron(np.eye(horizon, k=-1), np.pad(dynamics, [(0, 0), (2, 0)]))
    targets = np.pad(-dynamics @ [2, -1, 0, 0], (0, 4 * horizon - 4))
    A, most = np.vstack([motion, np.kron(np.eye(horizon), np.eye(2, 6))]), np.ones(2 * horizon)
    P = np.diag(np.tile([0.1, 0.1, 1, 1, 1, 1], horizon))
    return Program(P, np.zeros(6 * horizon), A, np.hstack([targets, -most]), np.hstack([targets, most]))


def optima(folder: Path) -> dict[str, float]:
    with (folder / "qp" / "optima.csv").open() as file:
        return {row["name"]: float(row["value"]) for row in csv.DictReader(file)}


def maros_meszaros(name: str, folder: Path) -> Program:
    """The matrices are sparse, and the last rows of ``A`` are the bounds on the variables."""
    data = scipy.io.loadmat(folder / "qp" / f"{name}.mat", spmatrix=False)
    q, lower, upper = (data[key].astype(float).ravel() for key in "qlu")
    lower, upper = np.where(lower < -_INFINITE, -np.inf, lower), np.where(upper > _INFINITE, np.inf, upper)
    return Program(data["P"].astype(float), q, data["A"].astype(float), lower, upper)
