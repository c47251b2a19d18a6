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
from ._design import Scaling
from ._strips import sum_over_rows

_REGISTER = 16  # entries. A product is quickest on a whole number of vector registers


class DualPoint(NamedTuple):
    """Dual variables ``u``, one for each score. The loss's conjugate is finite at ``c·u`` for all ``0 <= c <= 1``."""

    gradient: Array  # Xᵀu
    slack: Callable[[Any], Array]  # c -> the mean of loss(z) + conjugate(c·u) − c·u·z, which is at least 0
    magnitude: Array  # of the terms that cancel in the slack and the gradient, which sets their rounding error


class Risk(Module):
    """The weighted mean of the loss over the rows. The affine map `scores` is the costly part."""

    design: Any  # a `Design`; only a `Dense` one has a `hessian`
    y: Array
    weights: Array  # which sum to 1
    loss: Any
    offset: Array | None = None  # shaped like the scores

    @property
    def couples_outputs(self) -> bool:
        return self.loss._couples_outputs

    def scores(self, theta: Array) -> Array:
        return self.with_offset(self.design.times(theta))

    def with_offset(self, z: Array) -> Array:
        """Add the offset, and cap the scores of rows with no weight, so that their loss cannot overflow."""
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
        """The Hessian in ``theta``, computed in ``dtype``. The design must be dense."""
        return self._softmax_hessian(z, dtype) if self.couples_outputs else self._block_diagonal_hessian(z, dtype)

    def _block_diagonal_hessian(self, z: Array, dtype: Any) -> Array:
        """``Xᵀ·diag(curvatures)·X`` for each output."""
        columns = self.design.columns
        outputs = z[0].size
        padding = -len(columns) % _REGISTER if devices(columns) == 1 else 0  # zeros are not worth sending

        def gram(part: Array, roots: Array) -> Array:
            factors = jnp.pad((part * roots).astype(dtype), [(0, padding), (0, 0)])
            return dot(factors, factors.T)[: len(part), : len(part)].astype(z.dtype)

        roots = jnp.sqrt(self.curvatures(z)).reshape(-1, outputs).T
        return _block_diagonal(lax.map(lambda root: sum_over_rows(gram, columns, 1, root, len(columns)), roots))

    def _softmax_hessian(self, z: Array, dtype: Any) -> Array:
        """``Σ weight·xxᵀ ⊗ (diag(p) − ppᵀ)`` over the rows, where ``p = softmax(z)``."""
        columns = self.design.columns
        outputs = z[0].size
        # An entry is a sum of x[i]·x[j]·p[a]·p[b], so only a quarter of them differ.
        i, j, feature_pairs = _pairs(len(columns))
        a, b, class_pairs = _pairs(outputs)

        def products(part: Array, p: Array) -> Array:
            part, p = part.astype(dtype), p.astype(dtype)
            return dot(part[i] * part[j], (p[a] * p[b]).T).astype(z.dtype)

        sums = sum_over_rows(products, columns, 1, jnp.sqrt(self.weights) * jax.nn.softmax(z).T, len(i) + len(a))
        # Each row of diag(p) − ppᵀ sums to zero, which gives the blocks on the diagonal without cancellation.
        between = sums[feature_pairs][..., class_pairs] * (1 - jnp.eye(outputs, dtype=z.dtype))
        within = _block_diagonal(between.sum(axis=3).transpose(2, 0, 1))
        return within - between.transpose(0, 2, 1, 3).reshape(within.shape)

    def hessian_product(self, z: Array, columns: Array | None) -> tuple[Callable[[Array], Array], Array]:
        """Return the Hessian's product and its diagonal, both valid only in the given columns."""
        design = self.design.restricted(columns)
        curvatures = self.curvatures(z)
        p = jax.nn.softmax(z) if self.couples_outputs else None

        def product(theta: Array) -> Array:
            v = design.times(theta)
            u = curvatures * v if p is None else by_row(self.weights, p) * (v - jnp.sum(p * v, axis=1, keepdims=True))
            return design.transposed_times(u)

        return product, design.squares(curvatures)

    def is_unbounded_at(self, z: Array) -> Array:
        """Whether the variables with the scores ``z`` are themselves a recession direction of the loss."""
        return self.scores_recede(z if self.offset is None else z - self.offset, 0)

    def gains(self, move: Array) -> Array:
        """How much a move of the scores raises each row's margin over each class. Zero if the loss has no rays."""
        gains = self.loss._recession_gains(move, self.y)
        gains = jnp.zeros_like(move) if gains is None else by_row(self.weights > 0, gains)
        return gains.reshape(len(move), -1)

    def scores_recede(self, move: Array, rtol: float) -> Array:
        """Whether the loss falls for ever along this move of the scores, to the relative tolerance ``rtol``."""
        gains = self.gains(move)
        return (jnp.max(gains) > 0) & (jnp.min(gains) >= -rtol * jnp.max(gains))

    def dual(self, theta: Array, z: Array, intercept: bool, slopes: Array | None = None) -> DualPoint:
        u = self.loss._slopes(z, self.y) if slopes is None else slopes
        u = self.loss._with_zero_sum(u, self.y, by_row(self.weights, jnp.ones_like(u))) if intercept else u

        def slack(c: Any) -> Array:
            return self.mean(self.loss._slack(z, self.y, c * u))

        magnitude = self.mean(jnp.abs(self.loss._values(z, self.y)))
        magnitude += self.mean(jnp.abs(u) * (jnp.abs(z) + jnp.sum(jnp.abs(theta), axis=0)))
        return DualPoint(self.design.transposed_times(by_row(self.weights, u)), slack, magnitude)


class Moments(Module):
    """The squared loss as its exact Taylor expansion about ``origin``, so that no evaluation reads the rows."""

    origin: Array
    origin_value: Array
    origin_gradient: Array
    gram: Array

    couples_outputs = False

    @staticmethod
    def of(risk: Risk, X: Array, scaling: Scaling, origin: Array, constant: Array) -> "Moments":
        """Expand about a constant prediction, straight from ``X``, so that the design is never stored."""
        z = risk.with_offset(jnp.broadcast_to(constant, risk.y.shape))
        slopes = by_row(risk.weights, risk.loss._slopes(z, risk.y)).reshape(len(z), -1)

        def products(part: Array, factors: Array) -> tuple[Array, Array]:
            columns = scaling.columns(part)
            return dot(columns * factors[0], columns.T), dot(columns, factors[1:].T)

        gram, gradient = sum_over_rows(products, X, 0, jnp.vstack([risk.weights, slopes.T]), len(origin))
        return Moments(origin, risk.value(z), gradient.reshape(origin.shape), gram)

    def scores(self, theta: Array) -> Array:
        return theta - self.origin

    def value(self, z: Array) -> Array:
        return self.origin_value + jnp.sum(z * (self.origin_gradient + self.gradient(z))) / 2

    def gradient(self, z: Array) -> Array:
        return self.origin_gradient + dot(self.gram, z)

    def hessian(self, z: Array, dtype: Any) -> Array:
        return _block_diagonal(jnp.broadcast_to(self.gram, (z[0].size, *self.gram.shape)))

    def is_unbounded_at(self, z: Array) -> Array:
        return jnp.bool_(False)

    def dual(self, theta: Array, z: Array, intercept: bool, slopes: Array | None = None) -> DualPoint:
        gradient = self.gradient(z)
        value = self.value(z)
        bias = gradient[-1] * intercept  # the mean residual, which the dual point leaves out
        bias_loss = jnp.sum(bias**2) / 2
        column_norms = jnp.sqrt(jnp.diagonal(self.gram))
        residual_bound = jnp.sqrt(2 * self.origin_value) + jnp.sum(by_row(column_norms, jnp.abs(z)))
        centred = gradient - jnp.multiply.outer(self.gram[-1], bias)
        return DualPoint(centred, lambda c: (1 - c) ** 2 * (value - bias_loss) + bias_loss, residual_bound**2)


def _pairs(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two members of each unordered pair, and a symmetric table of each pair's index."""
    first, second = np.triu_indices(size)
    table = np.zeros((size, size), int)
    table[first, second] = table[second, first] = np.arange(len(first))
    return first, second, table


def _block_diagonal(blocks: Array) -> Array:
    """Join a matrix for each output into one matrix on the ravelled variables."""
    outputs, size, _ = blocks.shape
    interleaved = blocks.transpose(1, 0, 2)[..., None] * jnp.eye(outputs, dtype=blocks.dtype)[:, None]
    return interleaved.reshape(size * outputs, -1)
