"""Small problems with a planted answer, in random units, and a judge of each verdict and derivative.

The data are small whole numbers and the units are powers of two, so float32 holds each problem exactly. A solver sees
``x = units·(z + shift)``, and the answer is planted in ``z``.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.optimize
from jax import Array

import jaxopt_lite as jl
from benchmarks.report import Row

SIZE, ROWS, MOST_POWER = 4, 5, 26
KINDS = {
    "minimize": ("regular", "degenerate", "saddle", "unbounded"),
    "least_squares": ("regular", "degenerate", "saddle"),
    "root": ("regular", "degenerate", "infeasible"),
    "qp": ("regular", "degenerate", "infeasible", "unbounded"),
    "constraints": ("regular", "degenerate", "saddle", "infeasible", "unbounded"),
}
WELL_CONDITIONED = 1e-3  # the most for the condition number times eps
ACCURACY = {np.float64: 1e-7, np.float32: 1e-4}  # of x, unless the condition number explains more


class Planted(NamedTuple):
    """``½zᵀPz + qᵀz + quartic·Σd⁴`` with ``lower <= Az + curvature·d·d <= upper``, where ``d = z − answer``.

    For roots and least squares the residual is ``P(z + quartic·d³) + q``, with ``curvature·d·d`` added to each entry.
    """

    P: Any
    q: Any
    quartic: Any
    A: Any
    curvature: Any
    lower: Any
    upper: Any
    answer: Any
    start: Any
    tilt: Any  # the direction in which q moves, for the derivative
    shift: Any
    units: Any
    row_units: Any
    factor: Any  # on the objective


class Truth(NamedTuple):
    derivative: Any  # of z, for a regular problem
    condition: float


def plant(entry: str, kind: str, rng: np.random.Generator) -> tuple[Planted, Truth]:
    def whole(*shape: int, most: int = 3) -> np.ndarray:
        return rng.integers(-most, most + 1, shape).astype(float)

    def powers(*shape: int) -> np.ndarray:
        return 2.0 ** rng.integers(-most_power, most_power + 1, shape)

    most_power = rng.choice([0, 8, MOST_POWER])
    is_residual, has_rows = entry in ("least_squares", "root"), entry in ("qp", "constraints")
    answer, null = whole(SIZE), np.append(whole(SIZE - 1, most=1), 1)
    root = whole(SIZE, SIZE)
    while abs(np.linalg.det(root)) < 0.5:
        root = whole(SIZE, SIZE)
    if kind == "regular":
        root[0] += rng.choice([0, 2, 8]) * root[1]
    else:
        root[:, -1] -= root @ null
    P = root if is_residual else root.T @ root
    if has_rows and kind != "regular" and rng.random() < 0.3:
        P = 0 * P
    is_quartic = kind == "saddle" or (kind in ("regular", "degenerate") and rng.random() < 0.5)
    quartic = float(is_quartic and entry != "qp" and (kind == "regular" or not is_residual))
    q, start = -P @ answer, whole(SIZE) * (rng.random() < 0.7)

    A, curvature, y, slack = whole(ROWS, SIZE), np.zeros(ROWS), np.zeros(ROWS), rng.integers(1, 4, ROWS).astype(float)
    lower = np.full(ROWS, -np.inf)
    if has_rows and kind in ("regular", "degenerate"):
        active = rng.integers(SIZE + 1)
        while np.linalg.matrix_rank(np.vstack([A[:active], np.zeros(SIZE)])) < active:
            A = whole(ROWS, SIZE)
        y[:active], slack[:active] = rng.integers(1, 4, active), 0
        if kind == "degenerate":  # a row that repeats another, or that is active with no multiplier
            A[-1], slack[-1] = (A[0], slack[0]) if rng.random() < 0.5 else (A[-1], 0)
        curvature = (entry == "constraints") * rng.integers(0, 2, ROWS) * (slack + y > 0).astype(float)
        if active and rng.random() < 0.5:
            curvature[0], lower[0] = 0, A[0] @ answer
        q -= y @ A
    if kind == "unbounded":
        A *= np.where(A @ null > 0, -1, 1)[:, None]
        q[-1] -= rng.choice([1, 1 / 16])
    if kind == "saddle":
        start = answer.copy()
        if is_residual:  # the first residual is d·d − 1, and the others vanish along a line through the start
            P[0], curvature[0] = 0, 1
            q = -P @ answer - np.eye(SIZE)[0]
        else:
            P = P - np.outer(null, null)
            q = -P @ answer
    upper = A @ answer + slack
    if kind == "infeasible" and has_rows:
        A[-1] = -A[0] - A[1]
        upper[-1] = -upper[0] - upper[1] - 1
    if kind == "infeasible" and is_residual:
        P[-1], curvature[SIZE - 1] = P[0] + P[1], rng.integers(2)
        q = -P @ answer + np.eye(SIZE)[-1]

    tilt = whole(SIZE)
    shift = whole(SIZE) * rng.choice([0, 0, 4])
    scales = powers(SIZE), powers(ROWS), powers()
    problem = Planted(P, q, quartic, A, curvature, lower, upper, answer, start, tilt, shift, *scales)
    return problem, _truth(problem, y) if kind == "regular" else Truth(np.full(SIZE, np.nan), 1)


def _truth(problem: Planted, y: np.ndarray) -> Truth:
    active = problem.A[y > 0]
    hessian = problem.P + 2 * (y @ problem.curvature) * np.eye(SIZE)
    matrix = np.block([[hessian, active.T], [active, np.zeros((len(active), len(active)))]])
    derivative = np.linalg.solve(matrix, np.pad(-problem.tilt, (0, len(active))))[:SIZE]
    for _ in range(20):
        matrix = matrix / np.sqrt(abs(matrix).max(axis=0) * abs(matrix).max(axis=1)[:, None])
    return Truth(derivative, np.linalg.cond(matrix))


def _value(p: Any, z: Any) -> Any:
    return z @ (p.P @ z / 2 + p.q) + p.quartic * ((z - p.answer) ** 4).sum()


def _rows(p: Any, z: Any) -> Any:
    return p.A @ z + p.curvature * ((z - p.answer) ** 2).sum()


def _residual(p: Any, z: Any) -> Any:
    return p.P @ (z + p.quartic * (z - p.answer) ** 3) + p.q + p.curvature[:SIZE] * ((z - p.answer) ** 2).sum()


def solve(entry: str, p: Planted) -> tuple[Array, Array]:
    """The solution in the planted variables, and the status."""

    def of_x(function: Callable[..., Array], factor: Any) -> Callable[[Array], Array]:
        return lambda x: factor * function(p, x / p.units - p.shift)

    x0, row_units = p.units * (p.start + p.shift), p.row_units
    if entry == "minimize":
        result = jl.minimize(of_x(_value, p.factor), x0)
    elif entry == "least_squares":
        result = jl.least_squares(of_x(_residual, p.factor), x0)
    elif entry == "root":
        result = jl.root(of_x(_residual, row_units[:SIZE]), x0)
    elif entry == "constraints":
        rows = jl.Constraint(of_x(_rows, row_units), row_units * p.lower, row_units * p.upper)
        result = jl.minimize(of_x(_value, p.factor), x0, constraints=rows)
    else:
        P, q = p.factor * p.P / p.units / p.units[:, None], p.factor * (p.q - p.P @ p.shift) / p.units
        bounds = (row_units * (bound + p.A @ p.shift) for bound in (p.lower, p.upper))
        result = jl.qp(P, q, row_units[:, None] * p.A / p.units, *bounds)
    return result.x / p.units - p.shift, result.status


@functools.partial(jax.jit, static_argnums=0)
def solve_all(entry: str, problems: Planted) -> tuple[Array, Array, Array]:
    """For each: the solution, its derivative and the status."""

    def with_derivative(p: Planted) -> Any:
        return jax.jvp(lambda q: solve(entry, p._replace(q=q)), (p.q,), (p.tilt,), has_aux=True)

    return jax.lax.map(with_derivative, problems)


def judge(entry: str, kind: str, dtype: Any, p: Planted, truth: Truth, z: Any, slope: Any, status: jl.Status) -> Row:
    condition = truth.condition ** (2 if entry == "least_squares" else 1)
    rounding = np.finfo(dtype).eps * condition
    size = 1 + abs(p.answer + p.shift).max()
    tolerance = max(ACCURACY[dtype], 10 * rounding) * size
    is_planted = abs(z - p.answer).max() <= tolerance
    violation = np.max(np.hstack([_rows(p, z) - p.upper, p.lower - _rows(p, z)])) if kind != "saddle" else 0
    is_feasible = entry not in ("qp", "constraints") or violation <= 10 * tolerance

    if kind in ("infeasible", "unbounded"):
        expected = jl.Status.STALLED if entry == "root" else jl.Status[kind.upper()]
        is_true = status == expected
    elif entry == "least_squares" and kind == "saddle":  # which may have other local minima
        expected = jl.Status.CONVERGED
        is_true = status == expected and _is_least_nearby(lambda z: np.sum(_residual(p, z) ** 2), z, tolerance)
    else:
        expected = jl.Status.CONVERGED
        if entry in ("root", "least_squares"):
            is_solved = abs(_residual(p, z)).max() <= 30 * tolerance
        elif kind == "saddle":
            is_solved = _value(p, z) < _value(p, p.answer) - tolerance
        else:
            is_solved = is_feasible and _exact_excess(p, z) <= 30 * tolerance
        is_true = status == expected and (is_planted if kind == "regular" else is_solved)

    is_claim = status in (jl.Status.CONVERGED, jl.Status.UNBOUNDED, jl.Status.INFEASIBLE)
    has_slope = kind == "regular" and is_planted and status == jl.Status.CONVERGED
    slope_error = abs(slope - truth.derivative).max() / (1 + abs(truth.derivative).max())
    return {
        "counts": rounding < WELL_CONDITIONED,
        "right": bool(is_true),
        "false verdict": is_claim and not is_true,
        "wrong derivative": bool(has_slope and slope_error > 100 * tolerance),
        "NaN derivative": bool(has_slope and rounding < WELL_CONDITIONED and np.isnan(slope_error)),
    }


def _exact_excess(p: Planted, z: np.ndarray) -> float:
    """The value above the planted one, in rational arithmetic. Far along a ray of solutions, floats would cancel."""
    if not np.isfinite(z).all():
        return np.inf
    exact = np.frompyfunc(Fraction, 1, 1)
    p = p._replace(P=exact(p.P), q=exact(p.q), quartic=exact(p.quartic), answer=exact(p.answer))
    return _value(p, exact(z)) - _value(p, p.answer)


def _is_least_nearby(value: Callable[[np.ndarray], float], z: np.ndarray, tolerance: float) -> bool:
    start = z + np.random.default_rng(0).normal(size=SIZE) / 1000
    return scipy.optimize.minimize(value, start, method="SLSQP", tol=1e-12).fun > value(z) * (1 - 1e-3) - tolerance


def runs(entry: str, kind: str, dtype: Any, count: int) -> list[Row]:
    """A run with the same index has the same problem, whatever the count."""
    planted = [plant(entry, kind, np.random.default_rng(seed)) for seed in range(count)]
    problems = jax.tree.map(lambda *leaves: np.array(leaves, dtype), *(problem for problem, _ in planted))
    with jax.enable_x64(dtype is np.float64):
        outcomes = zip(*map(np.float64, solve_all(entry, problems)), strict=True)
    return [
        {"status": jl.Status(int(status)).name} | judge(entry, kind, dtype, *pair, z, slope, jl.Status(int(status)))
        for pair, (z, slope, status) in zip(planted, outcomes, strict=True)
    ]


def summary(entry: str, kind: str, dtype: Any, count: int) -> Row:
    """``right`` is the fraction with the right status, of those that are not ill-conditioned."""
    found = runs(entry, kind, dtype, count)
    row: Row = {"problem": entry, "kind": kind, "precision": dtype.__name__, "runs": count}
    row["right"] = float(np.mean([run["right"] for run in found if run["counts"]]))
    return row | {
        key: sum(run[key] for run in found) for key in ("false verdict", "wrong derivative", "NaN derivative")
    }
