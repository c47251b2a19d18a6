"""The mean loss as a function of the standardised variables, with its derivatives and its dual."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._data.arrays import by_row
from .._jax.backend import dot
from .._jax.control import select
from .._jax.module import Module
from .._jax.sharding import devices
from ._design import Units
from ._strips import over_rows

_REGISTER = 16  # entries. A product is quickest on a whole number of vector registers


class DualPoint(NamedTuple):
    """Slopes ``u`` of the loss that are feasible in the dual, as are all the multiples ``c·u`` up to 1."""

    gradient: Array  # Xᵀu
    slack: Callable[[Any], Array]  # c -> the mean of loss(z) + conjugate(c·u) − c·u·z, which is at least 0
    size: Array  # of the numbers that cancel in it and in the gradient


class Risk(Module):
    """A sum over the rows. ``scores`` is the costly part, and is affine."""

    design: Any  # a `Design`; only a `Dense` one has a `hessian`
    y: Array
    weights: Array  # which sum to 1
    loss: Any
    offset: Array | None = None  # shaped like the scores

    @property
    def couples_outputs(self) -> bool:
        return self.loss._couples_outputs

    def scores(self, theta: Array) -> Array:
        return self.shifted(self.design.times(theta))

    def shifted(self, z: Array) -> Array:
        """With the offset, and capped in the rows that have no weight."""
        z = z if self.offset is None else z + self.offset
        return select(by_row(self.weights > 0, jnp.ones_like(z, bool)), z, self.loss._capped(z))

    def value(self, z: Array) -> Array:
        return self.mean(self.loss._values(z, self.y))

    def mean(self, values: Array) -> Array:
        return jnp.sum(by_row(self.weights, values))

    def gradient(self, z: Array) -> Array:
        return self.design.transposed_times(by_row(self.weights, self.loss._slopes(z, self.y)))

    def curvatures(self, z: Array) -> Array:
        return by_row(self.weights, self.loss._curvatures(z, self.y))

    def hessian(self, z: Array, dtype: Any) -> Array:
        """Of a dense design, computed in ``dtype``."""
        columns, outputs = self.design.columns, z[0].size
        if not self.couples_outputs:
            filling = -len(columns) % _REGISTER if devices(columns) == 1 else 0  # zeros are not worth sending

            def gram(part: Array, roots: Array) -> Array:
                factors = jnp.pad((part * roots).astype(dtype), [(0, filling), (0, 0)])
                return dot(factors, factors.T)[: len(part), : len(part)].astype(z.dtype)

            roots = jnp.sqrt(self.curvatures(z)).reshape(-1, outputs).T
            return _block_diagonal(lax.map(lambda root: over_rows(gram, columns, 1, root, len(columns)), roots))

        # An entry is a sum of x[i]·x[j]·p[a]·p[b], so only a quarter of them differ.
        (i, j, by_features), (a, b, by_classes) = _pairs(len(columns)), _pairs(outputs)

        def products(part: Array, p: Array) -> Array:
            part, p = part.astype(dtype), p.astype(dtype)
            return dot(part[i] * part[j], (p[a] * p[b]).T).astype(z.dtype)

        sums = over_rows(products, columns, 1, jnp.sqrt(self.weights) * jax.nn.softmax(z).T, len(i) + len(a))
        # Each row of diag(p) − ppᵀ sums to zero, which gives the blocks on the diagonal without cancellation.
        between = sums[by_features][..., by_classes] * (1 - jnp.eye(outputs, dtype=z.dtype))
        within = _block_diagonal(between.sum(axis=3).transpose(2, 0, 1))
        return within - between.transpose(0, 2, 1, 3).reshape(within.shape)

    def hessian_product(self, z: Array, columns: Array | None) -> tuple[Callable[[Array], Array], Array]:
        """Products with the Hessian, and its diagonal, both right only in the given columns."""
        design, curvatures = self.design.restricted(columns), self.curvatures(z)
        p = jax.nn.softmax(z) if self.couples_outputs else None

        def product(theta: Array) -> Array:
            v = design.times(theta)
            u = curvatures * v if p is None else by_row(self.weights, p) * (v - jnp.sum(p * v, axis=1, keepdims=True))
            return design.transposed_times(u)

        return product, design.squares(curvatures)

    def grows_for_ever(self, z: Array) -> Array:
        """Whether the loss falls for ever as the variables that have these scores are scaled up."""
        return self.scores_recede(z if self.offset is None else z - self.offset, 0)

    def scores_recede(self, move: Array, slack: float) -> Array:
        """Whether the loss falls for ever as the scores move this way, up to a relative ``slack``."""
        if (gains := self.loss._recession_gains(move, self.y)) is None:
            return jnp.bool_(False)
        gains = by_row(self.weights > 0, gains)
        return (jnp.max(gains) > 0) & (jnp.min(gains) >= -slack * jnp.max(gains))

    def is_ray(self, theta: Array, slack: float) -> Array:
        """Whether ``theta`` is a recession direction, with a ``slack`` relative to the terms of each row."""
        if (gains := self.loss._recession_gains(self.design.times(theta), self.y)) is None:
            return jnp.bool_(False)
        terms = self.design.absolute().times(abs(theta)).reshape(len(gains), -1).max(axis=1)
        return jnp.all(by_row(self.weights > 0, gains + slack * by_row(terms, jnp.ones_like(gains))) >= 0)

    def dual(self, theta: Array, z: Array, intercept: bool, slopes: Array | None = None) -> DualPoint:
        u = self.loss._slopes(z, self.y) if slopes is None else slopes
        u = self.loss._balanced(u, self.y, by_row(self.weights, jnp.ones_like(u))) if intercept else u

        def slack(c: Any) -> Array:
            return self.mean(self.loss._slack(z, self.y, c * u))

        size = self.mean(jnp.abs(self.loss._values(z, self.y)))
        size += self.mean(jnp.abs(u) * (jnp.abs(z) + jnp.sum(jnp.abs(theta), axis=0)))
        return DualPoint(self.design.transposed_times(by_row(self.weights, u)), slack, size)


class Moments(Module):
    """The squared loss by its expansion about one point, which is exact. Nothing here visits the rows."""

    origin: Array
    level: Array
    slopes: Array
    gram: Array

    couples_outputs = False

    @staticmethod
    def of(risk: Risk, X: Array, units: Units, origin: Array, level: Array) -> "Moments":
        """About a constant prediction. They come straight from ``X``, so that the design is never stored."""
        z = risk.shifted(jnp.broadcast_to(level, risk.y.shape))
        slopes = by_row(risk.weights, risk.loss._slopes(z, risk.y)).reshape(len(z), -1)

        def products(part: Array, factors: Array) -> tuple[Array, Array]:
            columns = units.columns(part)
            return dot(columns * factors[0], columns.T), dot(columns, factors[1:].T)

        gram, gradient = over_rows(products, X, 0, jnp.vstack([risk.weights, slopes.T]), len(origin))
        return Moments(origin, risk.value(z), gradient.reshape(origin.shape), gram)

    def scores(self, theta: Array) -> Array:
        return theta - self.origin

    def value(self, z: Array) -> Array:
        return self.level + jnp.sum(z * (self.slopes + self.gradient(z))) / 2

    def gradient(self, z: Array) -> Array:
        return self.slopes + dot(self.gram, z)

    def hessian(self, z: Array, dtype: Any) -> Array:
        return _block_diagonal(jnp.broadcast_to(self.gram, (z[0].size, *self.gram.shape)))

    def grows_for_ever(self, z: Array) -> Array:
        return jnp.bool_(False)

    def scores_recede(self, move: Array, slack: float) -> Array:
        return jnp.bool_(False)

    def is_ray(self, theta: Array, slack: float) -> Array:
        return jnp.bool_(False)

    def dual(self, theta: Array, z: Array, intercept: bool, slopes: Array | None = None) -> DualPoint:
        gradient, value = self.gradient(z), self.value(z)
        bias = gradient[-1] * intercept  # the mean residual, which the dual point leaves out
        spread = jnp.sum(bias**2) / 2
        lengths = jnp.sqrt(2 * self.level) + jnp.sum(by_row(jnp.sqrt(jnp.diagonal(self.gram)), jnp.abs(z)))
        balanced = gradient - jnp.multiply.outer(self.gram[-1], bias)
        return DualPoint(balanced, lambda c: (1 - c) ** 2 * (value - spread) + spread, lengths**2)


def _pairs(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two members of each unordered pair, and a table of the pairs' numbers."""
    (first, second), table = np.triu_indices(size), np.zeros((size, size), int)
    table[first, second] = table[second, first] = np.arange(len(first))
    return first, second, table


def _block_diagonal(blocks: Array) -> Array:
    """A matrix for each output, as one matrix on the ravelled variables."""
    outputs, size, _ = blocks.shape
    return (blocks.transpose(1, 0, 2)[..., None] * jnp.eye(outputs, dtype=blocks.dtype)[:, None]).reshape(
        size * outputs, -1
    )
