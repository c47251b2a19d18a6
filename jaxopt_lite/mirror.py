"""Mirror maps, which give `MirrorDescent` its geometry."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ._core.term import Term
from ._data import checks
from ._data.arrays import as_array, clip, divide, like, log, or_one
from ._jax.control import while_loop
from ._jax.module import Module, redefines
from .terms import L1, NonNegative, Simplex

__all__ = ["Burg", "Entropy", "Euclidean", "Map", "PNorm"]


class Map(Module):
    """A strictly convex potential ``h``, and the step that its Bregman divergence ``Δ`` defines.

    A subclass declares its parameters as annotated fields and defines `potential` and `step`. It is then a frozen
    dataclass and a pytree. Each call gets the variables of one term, in the shape that the term sees.

    >>> class Scaled(jl.mirror.Map):
    ...     scales: jax.Array
    ...     def potential(self, x):
    ...         return jnp.sum(self.scales * x**2) / 2
    ...     def step(self, x, gradient, step_size, term):
    ...         return x - step_size * gradient / self.scales
    >>> print(Scaled(jnp.array([1.0, 4.0])).step(jnp.zeros(2), jnp.ones(2), 1.0, None))
    [-1.   -0.25]
    """

    _positive: ClassVar[bool] = False  # whether its domain is x > 0, so that it cannot move an entry away from 0

    def potential(self, x: Array) -> Array:
        """``h(x)``."""
        raise NotImplementedError(f"{type(self).__name__} must define potential(self, x).")

    @abstractmethod
    def step(self, x: Array, gradient: Array, step_size: ArrayLike, term: Term | None) -> Array:
        """The ``z`` that minimises ``gradient·z + term(z) + Δ(z, x) / step_size``."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, x, gradient, step_size, term).")

    def _dual(self, x: Array) -> Array:
        """``∇h(x)``, up to a constant."""
        return jax.grad(self.potential)(x)

    def _move(self, x: Array, dual: Array, gradient: Array, step_size: Array, term: Term | None) -> tuple[Array, Array]:
        """Return the point that `step` gives, and its `_dual`."""
        moved = self.step(x, gradient, step_size, term)
        return moved, self._dual(moved)


class _DualMap(Map):
    """A map that steps from the dual point alone, which keeps its digits where ``x`` underflows."""

    def step(self, x: Array, gradient: Array, step_size: ArrayLike, term: Term | None = None) -> Array:
        x = as_array(x)
        step_size = like(x, step_size)
        moved, _ = self._from_dual(self._dual(x) - step_size * jnp.asarray(gradient, x.dtype), step_size, term)
        return moved

    def _move(self, x: Array, dual: Array, gradient: Array, step_size: Array, term: Term | None) -> tuple[Array, Array]:
        if redefines(self, "step"):
            return super()._move(x, dual, gradient, step_size, term)
        return self._from_dual(dual - step_size * gradient, step_size, term)

    def _from_dual(self, dual: Array, step_size: Array, term: Term | None) -> tuple[Array, Array]:
        """The ``z`` that minimises ``h(z) − dual·z + step_size·term(z)``, and its `_dual`."""
        raise NotImplementedError

    def _refusal(self, term: Term | None, takes: str) -> ValueError:
        got = "no term" if term is None else type(term).__name__
        return ValueError(
            f"The {type(self).__name__} map needs {takes}, but got {got}. Change the term, or use mirror.Euclidean()."
        )


class Euclidean(_DualMap):
    """``h = ½‖x‖²``. Its step is that of proximal gradient, ``prox(x − η·gradient, η)``, for any term or none.

    >>> print(jl.mirror.Euclidean().step(jnp.ones(2), jnp.array([1.0, 4.0]), 0.5, jl.terms.NonNegative()))
    [0.5 0. ]
    """

    def potential(self, x: Array) -> Array:
        x = as_array(x)
        return jnp.sum(jnp.real(x * jnp.conj(x))) / 2

    def _dual(self, x: Array) -> Array:
        return x

    def _from_dual(self, dual: Array, step_size: Array, term: Term | None) -> tuple[Array, Array]:
        x = dual if term is None else term.prox(dual, step_size)
        return x, x


class Entropy(_DualMap):
    """``h = Σ x·log x − x``. Its step is ``x·exp(−η·gradient)``, rescaled onto a `Simplex` or clipped to bounds.

    The solver keeps ``log x``, so no step overflows on a simplex, and an entry that underflows can come back.

    >>> gradient = jnp.log(jnp.array([1.0, 3.0]))
    >>> print(jl.mirror.Entropy().step(jnp.full(2, 0.5), gradient, 1.0, jl.terms.Simplex()).round(2))
    [0.75 0.25]
    """

    _positive = True

    def potential(self, x: Array) -> Array:
        x = as_array(x)
        return jnp.sum(jax.scipy.special.xlogy(x, x) - x)

    def _dual(self, x: Array) -> Array:
        return log(x)

    def _from_dual(self, dual: Array, step_size: Array, term: Term | None) -> tuple[Array, Array]:
        projected = None if term is None else term._entropic(dual)
        if projected is None:
            raise self._refusal(term, "Simplex, NonNegative or Box on every variable")
        return projected


class Burg(_DualMap):
    """``h = −Σ log x``, relative to which Poisson likelihoods are smooth. Its step is ``1 / (1/x + η·gradient)``.

    It takes a `Simplex` or bounds. A step so long that the subproblem has no minimiser gives ``inf``.

    >>> print(jl.mirror.Burg().step(jnp.ones(2), jnp.array([1.0, -0.5]), 1.0, jl.terms.NonNegative()))
    [0.5 2. ]
    """

    _positive = True

    def potential(self, x: Array) -> Array:
        return -jnp.sum(jnp.log(as_array(x)))

    def _dual(self, x: Array) -> Array:
        return jnp.where(x == 0, -jnp.inf, -divide(1, x))

    def _from_dual(self, dual: Array, step_size: Array, term: Term | None) -> tuple[Array, Array]:
        if isinstance(term, Simplex):
            x = term._each(_reciprocals_with_total, -dual)
        else:
            bounds = None if term is None else term._bounds(dual)
            if bounds is None:
                raise self._refusal(term, "Simplex, NonNegative or Box on every variable")
            x = clip(jnp.where(dual >= 0, jnp.inf, -divide(1, dual)), *bounds)
        return x, self._dual(x)


class _Iteration(NamedTuple):
    previous: Array
    mu: Array


def _reciprocals_with_total(total: Array, costs: Array) -> Array:
    """``1 / (costs + μ)``, with the ``μ`` at which all are positive and sum to ``total``."""
    costs = jnp.where(total > 0, costs, 0)
    costs = total * (costs - lax.stop_gradient(jnp.min(costs)))

    def newton(mu: Array, costs: Array) -> Array:
        # One over the sum is concave in μ, so from μ = 1 the steps rise to the root without overshooting.
        fractions = 1 / (costs + mu)
        return mu + (jnp.sum(fractions) - 1) * jnp.sum(fractions) / jnp.sum(fractions**2)

    fixed = lax.stop_gradient(costs)
    one = jnp.ones((), costs.dtype)

    def step(old: _Iteration) -> _Iteration:
        return _Iteration(previous=old.mu, mu=newton(old.mu, fixed))

    mu = while_loop(lambda i: i.mu > i.previous, step, _Iteration(previous=0 * one, mu=one)).previous
    return total / (costs + newton(newton(mu, costs), costs))  # these two steps carry the derivatives


class PNorm(_DualMap):
    """``h = ½‖x‖ₚ²``, for ``p > 1``. Near 1 it suits sparse solutions. It takes `L1`, `NonNegative` or no term.

    Its step is ``∇h*(∇h(x) − η·gradient)``, where ``h*`` is the same function for the exponent ``p / (p − 1)``.

    >>> print(jl.mirror.PNorm(1.5).step(jnp.zeros(2), jnp.array([-2.0, 0.0]), 1.0, None).round(3))
    [2. 0.]
    """

    p: Any

    def __post_init__(self) -> None:
        p = checks.scalar("PNorm's p", self.p, lambda p: (p > 1) & (p < np.inf), "finite and above 1")
        checks.assign(self, p=p)

    def potential(self, x: Array) -> Array:
        x = as_array(x)
        return jnp.sum(x * self._dual(x)) / 2

    def _dual(self, x: Array) -> Array:
        return _norm_gradient(x, like(x, self.p))

    def _from_dual(self, dual: Array, step_size: Array, term: Term | None) -> tuple[Array, Array]:
        # ∇h keeps signs and zeros, so these two terms act on the dual point just as their prox does.
        if not isinstance(term, L1 | NonNegative | None):
            raise self._refusal(term, "L1, NonNegative or no term")
        dual = dual if term is None else term.prox(dual, step_size)
        return _norm_gradient(dual, like(dual, self.p / (self.p - 1))), dual


def _norm_gradient(x: Array, p: Array) -> Array:
    """``∇½‖x‖ₚ² = sign(x)·|x|^(p−1)·‖x‖ₚ^(2−p)``, scaled so that no power overflows."""
    scale = or_one(lax.stop_gradient(jnp.max(abs(x))))
    magnitudes = abs(x) / scale
    powers = jnp.where(magnitudes == 0, magnitudes * (p == 2), or_one(magnitudes) ** (p - 1))
    return scale * jnp.where(x < 0, -powers, powers) * or_one(jnp.sum(magnitudes * powers)) ** (2 / p - 1)
