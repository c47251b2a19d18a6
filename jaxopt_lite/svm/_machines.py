"""The members of the SVM family. Each says how its labels and settings enter the one dual problem."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.result import Result, Status
from .._data import checks, tables
from .._data.arrays import counts
from .._jax.module import Module
from .._jax.tracing import known_value

_SUM_ROUNDINGS = 16  # two sums of the same weights may differ by this many eps
_FOR_MORE_CLASSES = "For more, use jl.estimators.SVC or NuSVC, which fit one pair at a time."


class Program(NamedTuple):
    """Minimise ``½βᵀKβ + linear·α``, where ``β = signs·α``, with ``0 <= α <= upper`` and fixed sums of ``β``.

    One total fixes the sum of all the variables. Two fix those of the positive and the negative ones.
    """

    signs: Array
    linear: Array
    upper: Array
    totals: Array
    is_valid: Any  # false for traced data that would have been refused


class Machine(Module):
    variables_per_row: ClassVar[int] = 1  # regression has two: for a prediction below y, then for one above
    has_labels: ClassVar[bool] = True
    is_regression: ClassVar[bool] = False
    starts_at_zero: ClassVar[bool] = True  # whether α = 0 is feasible
    sums_to_zero: ClassVar[bool] = True  # whether Σβ = 0, so that a linear model does not depend on the origin
    has_linear_term: ClassVar[bool] = True
    finds_margin: ClassVar[bool] = False  # whether the margin ρ is an unknown, by which the model is divided
    remedy: ClassVar[str] = "Use a smaller, finite C"  # the advice for an ill-conditioned dual

    def program(self, y: Array, weights: Array) -> Program:
        raise NotImplementedError

    def classes(self, y: Array) -> Array | None:
        return jnp.stack([jnp.min(y), jnp.max(y)])

    def check(self, y: Any, weights: Any) -> None:
        """Refuse labels and weights that are known, and do not suit these settings."""

    def explain(self, status: Status, result: Result) -> str:
        """Return the cause of a failure, and a remedy."""
        if status == Status.NONFINITE:
            return "The kernel matrix holds inf or NaN. Scale the features, or lower gamma or the degree."
        if status == Status.UNBOUNDED:
            return f"The classes are not separable with this kernel, within rounding. {self.remedy}, or scale X."
        if status == Status.STALLED:
            return f"Rounding keeps tol out of reach. {self.remedy}, scale the features, loosen tol or use float64."
        return f"The budget ran out. {self.remedy}, scale the features or raise max_steps."


def _checked_nu(nu: Any) -> Any:
    return checks.scalar("nu", nu, lambda nu: (nu > 0) & (nu <= 1), "above 0 and at most 1")


def _class_signs(y: Array, weights: Array) -> tuple[Array, Array]:
    """Return ±1 for each row, and whether there are exactly two classes, both with some weight."""
    negative = y == jnp.min(y)
    positive = y == jnp.max(y)
    has_weight = weights > 0
    others, negatives, positives = counts(negative == positive, negative & has_weight, positive & has_weight)
    signs = jnp.where(positive, 1, -1).astype(weights.dtype)
    return signs, (others == 0) & (negatives > 0) & (positives > 0)


def _plus_and_minus(total: Array) -> Array:
    return jnp.stack([total, -total])


class Classification(Machine):
    C: Any

    def __post_init__(self) -> None:
        checks.assign(self, C=checks.scalar("C", self.C, lambda c: c > 0, "positive (math.inf for a hard margin)"))

    def check(self, y: Any, weights: Any) -> None:
        tables.two_classes(y, weights, "The SVM", _FOR_MORE_CLASSES)

    def program(self, y: Array, weights: Array) -> Program:
        signs, is_valid = _class_signs(y, weights)
        soft = jnp.isfinite(self.C)  # inf·0 must appear neither here nor in the derivative
        upper = jnp.where(soft | (weights == 0), jnp.where(soft, self.C, 0) * weights, jnp.inf)
        return Program(signs, -jnp.ones_like(signs), upper, jnp.zeros(1, signs.dtype), is_valid & (self.C > 0))


class NuClassification(Machine):
    """The ν-SVC of Schölkopf, Smola, Williamson and Bartlett (2000), scaled as in LIBSVM."""

    nu: Any

    starts_at_zero = False
    has_linear_term = False
    finds_margin = True
    remedy = "Raise nu"

    def __post_init__(self) -> None:
        checks.assign(self, nu=_checked_nu(self.nu))

    def check(self, y: Any, weights: Any) -> None:
        tables.two_classes(y, weights, "The SVM", _FOR_MORE_CLASSES)
        nu, y, weights = map(known_value, (self.nu, y, weights))
        if nu is not None and y is not None and weights is not None:
            self.check_totals(np.bincount(y == y.max(), weights))

    def check_totals(self, totals: np.ndarray) -> None:
        """Refuse a nu that is too large for classes with these total weights."""
        nu = known_value(self.nu)
        limit = self.max_nu(totals)
        if nu > limit * (1 + np.finfo(np.float32).eps):
            raise ValueError(
                f"nu={nu:.6g} is infeasible: it can be at most {limit:.6g}, twice the smaller class's fraction of the "
                "weight of a pair of classes. Lower nu, or give that class more weight."
            )

    @staticmethod
    def max_nu(totals: np.ndarray) -> float:
        """Return the largest nu that is feasible for every pair of the classes that have some weight."""
        totals = totals[totals > 0]
        return float(2 / (1 + totals.max() / totals.min())) if len(totals) else 1.0

    def program(self, y: Array, weights: Array) -> Program:
        signs, is_valid = _class_signs(y, weights)
        total = self.nu * jnp.sum(weights) / 2
        smaller_class = jnp.minimum(jnp.sum(weights, where=signs > 0), jnp.sum(weights, where=signs < 0))
        is_feasible = (total > 0) & (total <= smaller_class * (1 + _SUM_ROUNDINGS * jnp.finfo(jnp.float32).eps))
        return Program(signs, jnp.zeros_like(signs), weights, _plus_and_minus(total), is_valid & is_feasible)


class Regression(Machine):
    C: Any
    epsilon: Any

    variables_per_row = 2
    is_regression = True

    def __post_init__(self) -> None:
        checks.assign(self, C=checks.positive("C", self.C), epsilon=checks.size("epsilon", self.epsilon))

    def classes(self, y: Array) -> None:
        return None

    def program(self, y: Array, weights: Array) -> Program:
        signs = jnp.repeat(jnp.array([1, -1], y.dtype), len(y))
        linear = self.epsilon - signs * jnp.tile(y, 2)
        upper = jnp.tile(self.C * weights, 2)
        is_valid = (self.C > 0) & (jnp.inf > self.C) & (self.epsilon >= 0)
        return Program(signs, linear, upper, jnp.zeros(1, y.dtype), is_valid)


class NuRegression(Regression):
    """ν-SVR (Schölkopf and others, 2000). ``epsilon`` is 0, and the tube's width is the multiplier of a second sum."""

    nu: Any

    starts_at_zero = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.assign(self, nu=_checked_nu(self.nu))

    def program(self, y: Array, weights: Array) -> Program:
        plain = super().program(y, weights)
        total = self.C * self.nu * jnp.sum(weights) / 2
        return plain._replace(totals=_plus_and_minus(total), is_valid=plain.is_valid & (self.nu > 0) & (self.nu <= 1))


class OneClass(Machine):
    """The one-class SVM of Schölkopf, Platt, Shawe-Taylor, Smola and Williamson (2001), scaled as in LIBSVM."""

    nu: Any

    starts_at_zero = False
    has_linear_term = False
    sums_to_zero = False
    has_labels = False
    remedy = "Raise nu"

    def __post_init__(self) -> None:
        checks.assign(self, nu=_checked_nu(self.nu))

    def classes(self, y: Array) -> Array:
        return jnp.array([-1, 1], jnp.int32)

    def program(self, y: Array, weights: Array) -> Program:
        ones = jnp.ones_like(weights)
        total = self.nu * jnp.sum(weights, keepdims=True)
        return Program(ones, jnp.zeros_like(ones), weights, total, (self.nu > 0) & (self.nu <= 1))
