"""Constraint sets."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._core.term import Term
from .._data import checks
from .._data.arrays import as_array, clip, inner, like, log
from .._jax.module import PyTree, updated
from .._jax.tracing import known_value
from . import _bounds, _knapsack
from ._shapes import check_axis, check_broadcast

_INSIDE_ROUNDINGS = 64  # a relative violation up to this·eps counts as inside
_SUM_ROUNDINGS = 4  # the relative error allowed in normal·x, in multiples of eps


class _Set(Term):
    """The indicator of a convex set. A set that is empty projects to NaN."""

    @abstractmethod
    def project(self, x: Array) -> Array:
        """The point of the set that is nearest to ``x``."""
        raise NotImplementedError

    def _contains(self, x: Array, rtol: Any) -> Array:
        """Whether ``x`` is inside, up to the relative error ``rtol``."""
        raise NotImplementedError

    def value(self, x: Array) -> Array:
        x = as_array(x)
        is_inside = self._contains(x, _INSIDE_ROUNDINGS * jnp.finfo(x.dtype).eps)
        return like(x, jnp.where(is_inside, 0, jnp.inf))

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return self.project(x)

    def _check(self, x: Array) -> None:
        self._check_real(x)
        check_broadcast(self, x)

    def _check_real(self, x: Array) -> None:
        if jnp.iscomplexobj(x):
            raise TypeError(f"{type(self).__name__} needs real variables. Split x into real and imaginary parts.")

    def _into_domain(self, x: Array) -> Array:
        return self.project(x)

    def _penalty(self, x: Array) -> Array:
        return like(x, 0)


class _Bounds(_Set):
    _is_entrywise = True

    def _bounds(self, x: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def project(self, x: Array) -> Array:
        x = as_array(x)
        lower, upper = self._bounds(x)
        return jnp.where(lower <= upper, clip(x, lower, upper), jnp.nan)

    def _contains(self, x: Array, rtol: Any) -> Array:
        return _within(x, *self._bounds(x), rtol)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        lower, upper = self._bounds(x)
        return clip(gradient, (x - upper) / step, (x - lower) / step)

    def _plus(self, other: Term) -> Term | None:
        return _Intersection(self, other) if isinstance(other, _Bounds) else None

    def _entropic(self, logs: Array) -> tuple[Array, Array]:
        lower, upper = self._bounds(logs)
        log_lower, log_upper = log(lower), log(upper)
        is_nonempty = jnp.maximum(lower, 0) <= upper
        logs = jnp.where(is_nonempty, clip(logs, log_lower, log_upper), jnp.nan)
        # An active bound is returned exactly, since exp(log(bound)) would round.
        x = jnp.where(logs == log_lower, jnp.maximum(lower, 0), jnp.exp(logs))
        return jnp.where(logs == log_upper, upper, x), logs


class Box(_Bounds):
    """The set ``lower <= x <= upper``. None is no bound. For a pytree of variables a bound may be a matching pytree.

    >>> print(jl.terms.Box(0, 1).project(jnp.array([-1.0, 0.5, 2.0])))
    [0.  0.5 1. ]
    """

    lower: Any = -math.inf
    upper: Any = math.inf

    def __post_init__(self) -> None:
        _assign_bounds(self)

    def _bounds(self, x: Array) -> tuple[Array, Array]:
        if not (_bounds.is_one_array(self.lower) and _bounds.is_one_array(self.upper)):
            raise TypeError("For one array, each bound of a Box must be a number or an array, but one is a pytree.")
        return jnp.full_like(x, self.lower), jnp.full_like(x, self.upper)

    def _check(self, x: Array) -> None:
        super()._check(x)
        self._bounds(x)

    def _on_tree(self, x: PyTree) -> Term:
        lower = _bounds.joined("lower", self.lower, x)
        upper = _bounds.joined("upper", self.upper, x)
        return updated(self, lower=lower, upper=upper)


class NonNegative(_Bounds):
    """The set ``x >= 0``.

    >>> print(jl.terms.NonNegative().project(jnp.array([-1.0, 2.0])))
    [0. 2.]
    """

    def _bounds(self, x: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(x), jnp.full_like(x, jnp.inf)


class _Intersection(_Bounds):
    first: Any
    second: Any

    def __post_init__(self) -> None:
        for one, other in (self.first, self.second), (self.second, self.first):
            for box, other_box in itertools.product(_boxes(one), _boxes(other)):
                _bounds.check_order("sum of bounds", box.lower, other_box.upper)

    def _bounds(self, x: Array) -> tuple[Array, Array]:
        lower1, upper1 = self.first._bounds(x)
        lower2, upper2 = self.second._bounds(x)
        return jnp.where(lower1 >= lower2, lower1, lower2), jnp.where(upper1 <= upper2, upper1, upper2)

    def _check(self, x: Array) -> None:
        self.first._check(x)
        self.second._check(x)

    @property
    def _description(self) -> str:
        return f"{self.first._description} + {self.second._description}"


def _boxes(bounds: _Bounds) -> list[Box]:
    if isinstance(bounds, _Intersection):
        return _boxes(bounds.first) + _boxes(bounds.second)
    return [bounds if isinstance(bounds, Box) else Box(0)]


class Simplex(_Set):
    """The set ``x >= 0`` with ``x.sum(axis) == total``. With an axis it is a product of simplices.

    ``total`` broadcasts against ``x.sum(axis)``.

    >>> print(jl.terms.Simplex().project(jnp.array([1.0, 1.0, -5.0])))
    [0.5 0.5 0. ]
    """

    total: Any = 1.0
    axis: int | None = None

    def __post_init__(self) -> None:
        wanted = "finite and at least 0, or the set is empty"
        total = checks.require("Simplex's total", self.total, lambda t: (t >= 0) & (t < np.inf), wanted)
        checks.assign(self, total=total)

    def project(self, x: Array) -> Array:
        def one(total: Array, x: Array) -> Array:
            x = x - jax.lax.stop_gradient(jnp.max(x))
            x = jnp.where(x == -jnp.inf, -2 * total - 1, x)  # a masked entry, moved low enough to project to 0
            return jnp.where(total >= 0, _knapsack.project(x, 0, jnp.inf, 1, total), jnp.nan)

        return self._each(one, as_array(x))

    def _contains(self, x: Array, rtol: Any) -> Array:
        total = like(x, self.total)
        has_total = jnp.all(jnp.abs(jnp.sum(x, self.axis) - total) <= rtol * total)
        is_non_negative = jnp.all(jnp.min(x, self.axis) >= -rtol * total)
        return has_total & is_non_negative

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        def one(_: Array, x: Array, gradient: Array) -> Array:
            return _knapsack.project(gradient, -jnp.inf, x / step, 1, like(x, 0))

        return self._each(one, x, gradient)

    def _entropic(self, logs: Array) -> tuple[Array, Array]:
        log_p = self._each(lambda total, logs: jax.nn.log_softmax(jnp.where(total > 0, logs, 0)), logs)
        x = self._each(lambda total, log_p: jnp.where(total >= 0, total * jnp.exp(log_p), jnp.nan), log_p)
        log_x = self._each(lambda total, log_p: log_p + log(total), log_p)
        return x, log_x

    def _each(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Apply ``function(total, *arrays)`` to each simplex."""
        total = like(arrays[0], self.total)
        if self.axis is None:
            if total.size > 1:
                raise ValueError(f"Simplex has {total.size} totals but no axis. Name the axis that each sums over.")
            return function(total.reshape(()), *arrays)
        vectorised = jnp.vectorize(function, signature="()" + ",(n)" * len(arrays) + "->(n)")
        axis_last = [jnp.moveaxis(array, self.axis, -1) for array in arrays]
        return jnp.moveaxis(vectorised(total, *axis_last), -1, self.axis)

    def _check(self, x: Array) -> None:
        check_axis(self, x, self.axis)
        super()._check(jnp.sum(x, self.axis))

    def _plus(self, other: Term) -> Term | None:
        return _CappedSimplex(self, NonNegative() + other) if isinstance(other, _Bounds) else None


class _CappedSimplex(_Set):
    simplex: Simplex
    bounds: Any  # which include x >= 0

    def project(self, x: Array) -> Array:
        def one(total: Array, x: Array, lower: Array, upper: Array) -> Array:
            return BoxHyperplane(lower, upper, 1, total).project(x)

        x = as_array(x)
        return self.simplex._each(one, x, *self.bounds._bounds(x))

    def _contains(self, x: Array, rtol: Any) -> Array:
        return self.simplex._contains(x, rtol) & self.bounds._contains(x, rtol)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        def one(_: Array, gradient: Array, low: Array, high: Array) -> Array:
            return _knapsack.project(gradient, low, high, 1, like(x, 0))

        lower, upper = self.bounds._bounds(x)
        return self.simplex._each(one, gradient, (x - upper) / step, (x - lower) / step)

    def _check(self, x: Array) -> None:
        self.simplex._check(x)
        self.bounds._check(x)

    def _plus(self, other: Term) -> Term | None:
        return self.simplex._plus(self.bounds + other) if isinstance(other, _Bounds) else None

    @property
    def _description(self) -> str:
        return "Simplex + bounds"


class BoxHyperplane(_Set):
    """The set ``lower <= x <= upper`` with ``Σ normal·x == offset``, the feasible set of the SVM's dual.

    >>> term = jl.terms.BoxHyperplane(0, 1, normal=[1, -1], offset=0)
    >>> print(term.project(jnp.array([0.0, 1.0])))
    [0.5 0.5]
    """

    lower: Any
    upper: Any
    normal: Any
    offset: Any

    def __post_init__(self) -> None:
        _assign_bounds(self)
        normal = checks.require("BoxHyperplane's normal", self.normal, np.isfinite, "finite")
        offset = checks.scalar("BoxHyperplane's offset", self.offset, np.isfinite, "finite")
        checks.assign(self, normal=normal, offset=offset)
        shape = np.broadcast_shapes(*map(np.shape, (self.lower, self.upper, normal)))
        if math.prod(shape) > 1:  # scalars alone do not say how many variables there are
            self._refuse_if_empty(shape)

    def _refuse_if_empty(self, shape: tuple[int, ...]) -> None:
        parameters = [known_value(p) for p in (self.lower, self.upper, self.normal, self.offset)]
        if all(p is not None for p in parameters) and not _meets(np, shape, *parameters):
            raise ValueError(
                f"The BoxHyperplane is empty: no point of the box has normal·x = {known_value(self.offset)}. "
                "Widen the bounds or change the offset."
            )

    def _check(self, x: Array) -> None:
        super()._check(x)
        self._refuse_if_empty(x.shape)

    def project(self, x: Array) -> Array:
        x = as_array(x)
        self._check(x)
        parameters = [like(x, p) for p in (self.lower, self.upper, self.normal, self.offset)]
        return jnp.where(_meets(jnp, x.shape, *parameters), _knapsack.project(x, *parameters), jnp.nan)

    def _contains(self, x: Array, rtol: Any) -> Array:
        normal = like(x, self.normal)
        on_plane = jnp.abs(inner(normal, x) - self.offset) <= rtol * jnp.sum(jnp.abs(normal * x))
        return on_plane & _within(x, like(x, self.lower), like(x, self.upper), rtol)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        low = (x - self.upper) / step
        high = (x - self.lower) / step
        return _knapsack.project(gradient, low, high, self.normal, like(x, 0))


def _assign_bounds(term: Box | BoxHyperplane) -> None:
    name = type(term).__name__
    lower = _bounds.checked(name, "lower", term.lower)
    upper = _bounds.checked(name, "upper", term.upper)
    checks.assign(term, lower=lower, upper=upper)
    _bounds.check_order(name, lower, upper)


def _within(x: Array, lower: Array, upper: Array, rtol: Any) -> Array:
    margin = rtol * jnp.abs(x)
    return jnp.all((lower <= x + margin) & (x - margin <= upper))


def _meets(xp: Any, shape: tuple[int, ...], *parameters: Any) -> Any:
    """Whether the hyperplane meets the box, in NumPy or in JAX."""
    lower, upper, normal, offset = parameters
    ends = [xp.broadcast_to(normal * xp.where(normal == 0, 0, bound), shape) for bound in (lower, upper)]
    least, most = xp.minimum(*ends), xp.maximum(*ends)
    rtol = _SUM_ROUNDINGS * xp.finfo(least.dtype).eps
    minimum = xp.sum(least - rtol * abs(least))  # of normal·x over the box
    maximum = xp.sum(most + rtol * abs(most))
    return (minimum <= offset) & (offset <= maximum) & xp.all(lower <= upper)
